"""The delta net kernels' tile sizes. `python -m bench delta --sweep` times the alternatives."""

from __future__ import annotations

from typing import NamedTuple

import torch

from monoserve_kernels.launch import is_hopper


class Tiles(NamedTuple):
    """The defaults are for Hopper and a 16-bit type. Registers are the most that a thread may have."""

    short_warps: int = 4
    short_registers: int = 255
    short_programs: int = 2  # for each multiprocessor
    short_prefetch: int = 1  # 1 if a program prefetches its next matrix into L2
    crowd_cells: int = 1024  # members times value heads. With fewer, short.py's one kernel is the faster
    probe_warps: int = 1
    probe_registers: int = 168
    probe_prefetch: int = 1  # matrices for each multiprocessor
    crowd_warps: int = 8  # with 4, Triton moves the whole matrix through shared memory
    crowd_registers: int = 128  # two programs then fit on a multiprocessor
    fold_rows: int = 64
    convolve_run: int = 8  # the consecutive tokens of a thread
    convolve_warps: int = 4
    solve_warps: int = 4
    solve_registers: int = 168  # three programs then fit on a multiprocessor
    scan_rows: int = 64  # of the matrix. With fewer, Hopper cannot use wgmma
    scan_warps: int = 4
    scan_stages: int = 3
    finish_warps: int = 8


def choose_tiles(dtype: torch.dtype) -> Tiles:
    if dtype != torch.float32 and is_hopper():
        return Tiles()
    # Without wgmma, both operands of a product need registers.
    tiles = Tiles(short_warps=8, solve_registers=255, scan_warps=8, scan_stages=2)
    return tiles._replace(solve_warps=8, scan_rows=16, scan_stages=1) if dtype == torch.float32 else tiles
