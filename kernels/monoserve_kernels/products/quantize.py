"""Makes the FP8 inputs of a projection, in one pass with the norm or the activation that comes before it."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from monoserve_kernels.fp8 import BLOCK, LARGEST, SMALLEST_SCALE, as_stored, dequantized, narrow, quantized
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.products.activation import activated, gated
from monoserve_kernels.products.norm import gain_of, normalized
from monoserve_kernels.products.projection import Gate, Norm, Projection, Scratch

_ALIGNMENT = 4  # tokens: cuBLAS wants each run's scales to start on 16 bytes
_PIECE = 2048  # columns for a program, where it need not see the whole row


class Quantized(NamedTuple):
    """Both have rows up to the next multiple of the alignment; those beyond `tokens` hold anything."""

    values: Tensor  # [padded tokens, inputs]
    scales: Tensor  # [runs, padded tokens]: a run is a whole row, or BLOCK inputs if the weight is blocked
    tokens: int

    def exact(self) -> Tensor:
        run = self.values.shape[1] // len(self.scales)
        return dequantized(self.values[: self.tokens], self.scales.T[: self.tokens], (1, run))


def room(tokens: int, inputs: int) -> tuple[int, int]:
    """The elements that `Scratch.quantized` and `Scratch.scales` need."""
    padded = ceil_div(tokens, _ALIGNMENT) * _ALIGNMENT
    return padded * inputs, padded * ceil_div(inputs, BLOCK)


def inputs_for(projection: Projection, x: Tensor, scratch: Scratch, gate: Gate | None = None) -> Quantized:
    """With a `gate`, `x` is the two halves that give the inputs."""
    assert scratch.quantized is not None and scratch.scales is not None
    padded, inputs = ceil_div(len(x), _ALIGNMENT) * _ALIGNMENT, projection.weight.shape[-1]
    runs = inputs // BLOCK if projection.is_blocked else 1
    values, scales = scratch.quantized[: padded * inputs], scratch.scales[: runs * padded]
    quantize(x, projection.norm, gate, out := Quantized(values.view(-1, inputs), scales.view(runs, -1), len(x)))
    return out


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
    (padded, width), by_row = out.values.shape, len(out.scales) == 1
    columns = power_of_2(width if by_row or norm else min(width, _PIECE))
    run = columns if by_row else BLOCK
    launch(
        _quantize,
        (len(x), ceil_div(width, columns)),
        *(x, norm, as_stored(out.values), out.scales, padded),
        *(gate, width, columns // run, run, LARGEST, SMALLEST_SCALE),
        num_warps=min(max(columns // 1024, 1), 16),
    )


def _twin(x: Tensor, norm: Norm | None, gate: Gate | None, out: Quantized) -> None:
    exact = activated(x, gate) if gate else x.float()
    run = out.values.shape[1] // len(out.scales)
    values, scales = quantized(normalized(exact, *norm) if norm else exact, (1, run))
    out.values[: len(x)], out.scales[:, : len(x)] = values, scales.T


quantize = Operation(_launch, _twin)
