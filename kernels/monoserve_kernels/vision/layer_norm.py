"""LayerNorm, with the residual sum that comes before it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


@jit()
def _layer_norm(
    x: Pointer,
    norm: Value,
    out: Pointer,
    plus: Pointer,
    KEEPS_SUM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    weight, bias = tl.load(norm.weight + column, mask=inside), tl.load(norm.bias + column, mask=inside)
    wait_for_previous()
    values = tl.load(x + at, mask=inside, other=0.0)
    if plus is not None:
        values += tl.load(plus + at, mask=inside, other=0.0)
    if KEEPS_SUM:
        tl.store(x + at, values, mask=inside)
    exact = values.to(tl.float32)
    centred = tl.where(inside, exact - tl.sum(exact) / WIDTH, 0.0)
    tl.store(out + at, centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + norm.eps) * weight + bias, mask=inside)


def _launch(x: Tensor, norm: Affine, out: Tensor, plus: Tensor | None = None, keeps_sum: bool = False) -> None:
    rows, width = x.shape
    block = power_of_2(width)
    # With more warps than this, several would hold copies of a narrow row, and one could write before another reads.
    warps = min(max(block // 512, 1), 8)
    launch(_layer_norm, (rows,), x, norm, out, plus, KEEPS_SUM=keeps_sum, WIDTH=width, BLOCK=block, num_warps=warps)


def _twin(x: Tensor, norm: Affine, out: Tensor, plus: Tensor | None = None, keeps_sum: bool = False) -> None:
    """Writes the norm of `x` + `plus` to `out`, which may be either of them. With `keeps_sum`, `x` gets that sum."""
    if plus is not None:
        x = x.add_(plus) if keeps_sum else x + plus
    out.copy_(torch.nn.functional.layer_norm(x, x.shape[1:], *norm))


layer_norm = Operation(_launch, _twin)
