"""Copies pinned host memory to the device, with a kernel that reads it in place.

A copy engine is no faster, and is far slower while the driver uses that engine to wipe memory that was just freed.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, jit, tl

ROW = 256  # elements
_PROGRAMS = 64  # enough reads in flight to fill the bus


@jit("rows")
def _upload(target: Pointer, source: Pointer, rows: Value, ROW: tl.constexpr, TILE: tl.constexpr) -> None:
    for first in range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE):
        row = (first + tl.arange(0, TILE))[:, None]
        at = row.to(tl.int64) * ROW + tl.arange(0, ROW)[None, :]
        tl.store(target + at, tl.load(source + at, mask=row < rows), mask=row < rows)


def _launch(target: Tensor, source: Tensor) -> None:
    launch(
        _upload,
        (_PROGRAMS,),
        target=target,
        source=source,
        rows=len(target) // ROW,
        ROW=ROW,
        TILE=16,
        pdl=False,
        num_warps=8,
    )


def _twin(target: Tensor, source: Tensor) -> None:
    """Copies `source` to `target`. Both are int32 and have the same length, which is a multiple of ROW."""
    target.copy_(source)


upload = Operation(_launch, _twin)
