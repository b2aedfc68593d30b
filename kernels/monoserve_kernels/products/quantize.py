"""Quantises the inputs of a projection to FP8, in one pass with the norm or the activation that comes before it."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.fp8 import BLOCK, LARGEST, SMALLEST_SCALE, as_stored, dequantized, narrow, quantized
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.products.activation import activated, gated
from monoserve_kernels.products.norm import gain_of, normalized
from monoserve_kernels.products.projection import Gate, Norm, Quantized

_PIECE = 2048  # the columns of one program, if it does not need the whole row


@jit("padded")
def _quantize(
    x: Pointer,
    norm: Value,
    values: Pointer,
    scales: Pointer,
    padded: Value,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    LARGEST: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
) -> None:
    release_next()
    token = tl.program_id(0).to(tl.int64)
    run = tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    column = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    inside = column < WIDTH
    if norm is not None:
        weights = tl.load(norm.weight + column, mask=inside, other=0.0)
    wait_for_previous()
    if GATE is not None:
        at = x + token * 2 * WIDTH + column
        gate, up = tl.load(at, mask=inside, other=0.0), tl.load(at + WIDTH, mask=inside, other=0.0)
        exact = gated(gate.to(tl.float32), up.to(tl.float32), GATE)
    else:
        exact = tl.load(x + token * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    if norm is not None:
        exact *= tl.rsqrt(tl.sum(exact * exact) / WIDTH + norm.eps) * gain_of(weights, norm)
    scale = tl.maximum(tl.max(tl.abs(exact), 1) / LARGEST, SMALLEST_SCALE)
    tl.store(scales + run * padded + token, scale, mask=run * RUN < WIDTH)
    tl.store(values + token * WIDTH + column, narrow(exact * (1 / scale)[:, None], tl.uint8), mask=inside)


def _launch(x: Tensor, norm: Norm | None, gate: Gate | None, out: Quantized) -> None:
    (padded, width), by_row = out.values.shape, out.scales.shape[0] == 1
    columns = power_of_2(width if by_row or norm else min(width, _PIECE))
    run = columns if by_row else BLOCK
    launch(
        _quantize,
        (out.tokens, ceil_div(width, columns)),
        x=x,
        norm=norm,
        values=as_stored(out.values),
        scales=out.scales,
        padded=padded,
        GATE=gate,
        WIDTH=width,
        RUNS=columns // run,
        RUN=run,
        LARGEST=LARGEST,
        SMALLEST_SCALE=SMALLEST_SCALE,
        num_warps=min(max(columns // 1024, 1), 16),
    )


def _twin(x: Tensor, norm: Norm | None, gate: Gate | None, out: Quantized) -> None:
    """Quantises `x`, with a scale for each row or each run of BLOCK. With a gate, `x` holds both of its halves."""
    exact = activated(x, gate) if gate else x.float()
    run = out.values.shape[1] // len(out.scales)
    values, scales = quantized(normalized(exact, *norm) if norm else exact, (1, run))
    out.values[: len(x)], out.scales[:, : len(x)] = values, scales.T


quantize = Operation(_launch, _twin)


def dequantize_inputs(x: Quantized) -> Tensor:
    """Returns the float32 values that quantised inputs stand for, without the padding."""
    run = x.values.shape[1] // len(x.scales)
    return dequantized(x.values[: x.tokens], x.scales.T[: x.tokens], (1, run))
