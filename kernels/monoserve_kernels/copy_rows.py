"""Copies a matrix into every n-th row of another. Unlike torch's copy, it keeps PDL and needs no copy engine."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl


@jit("every")
def _copy_rows(target: Pointer, source: Pointer, every: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    release_next()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    wait_for_previous()
    tl.store(target + row * every * WIDTH + column, tl.load(source + row * WIDTH + column, mask=inside), mask=inside)


def _launch(target: Tensor, source: Tensor) -> None:
    rows, width = source.shape
    every = target.stride(0) // width
    launch(_copy_rows, (rows,), target=target, source=source, every=every, WIDTH=width, BLOCK=power_of_2(width))


def _twin(target: Tensor, source: Tensor) -> None:
    """Copies [rows, width]. `source` is contiguous, and the rows of `target` lie a multiple of the width apart."""
    target.copy_(source)


copy_rows = Operation(_launch, _twin)
