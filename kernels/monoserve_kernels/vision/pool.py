"""Averages groups of rows, and takes the RMS norm of each average.

All that lies between is float32, since Gemma 4's scaled averages are too large for float16.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl


class Pooling(NamedTuple):
    """The result is rms_norm((average * factor - shift) * scale) * (1 + gain)."""

    eps: float
    factor: float = 1.0
    shift: Tensor | None = None
    scale: Tensor | None = None  # given together with `shift`
    gain: Tensor | None = None


@jit()
def _pool_rows(
    x: Pointer, pooling: Value, out: Pointer, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    release_next()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, values = column < WIDTH, tl.zeros([BLOCK], tl.float32)
    wait_for_previous()
    for member in range(GROUP):
        values += tl.load(x + (row * GROUP + member) * WIDTH + column, mask=inside, other=0.0)
    values *= pooling.factor / GROUP
    if pooling.shift is not None:
        values -= tl.load(pooling.shift + column, mask=inside, other=0.0)
        values *= tl.load(pooling.scale + column, mask=inside, other=0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + pooling.eps)
    if pooling.gain is not None:
        values *= 1 + tl.load(pooling.gain + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values, mask=inside)


def _launch(x: Tensor, pooling: Pooling, out: Tensor) -> None:
    rows, width = out.shape
    launch(_pool_rows, (rows,), x, pooling, out, GROUP=len(x) // rows, WIDTH=width, BLOCK=power_of_2(width))


def _twin(x: Tensor, pooling: Pooling, out: Tensor) -> None:
    """Each row of `out` stands for as many consecutive rows of `x` as their lengths imply."""
    values = x.unflatten(0, (len(out), -1)).mean(1, dtype=torch.float32) * pooling.factor
    if pooling.shift is not None and pooling.scale is not None:
        values = (values - pooling.shift) * pooling.scale
    gain = None if pooling.gain is None else 1 + pooling.gain.float()
    out.copy_(torch.nn.functional.rms_norm(values, values.shape[1:], gain, pooling.eps))


pool_rows = Operation(_launch, _twin)
