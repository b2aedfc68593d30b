"""Launches kernels, chained to one another where the card allows, and compiles them ahead of time.

From Hopper on, a chained kernel starts while the one before it still runs, and perhaps several before that. Each one
keeps three rules, and breaking any of them gives wrong results only now and then:

- Before `wait_for_previous` it writes nothing, and reads only what is settled, such as weights.
- At least one of its programs waits, even when there is no work. The next kernel waits for this one alone.
- A kernel that is not chained starts after all before it have ended, and so settles what those wrote. Each
  graph begins with some: `gather_inputs`, `cut_attention_work`, torch's `index_select`. cuBLAS does not count.

Narrow attention alone departs from the first rule; `attention.py` says why that is safe.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from monoserve_kernels.operation import Pointer, Value, jit, tl, triton

_compiling: ContextVar[set[Any] | None] = ContextVar("compiling", default=None)


@functools.cache
def has_pdl() -> bool:
    return bool(tl.target_info.cuda_capability_geq(9, 0))


@functools.cache
def is_hopper() -> bool:
    return has_pdl() and not tl.target_info.cuda_capability_geq(10, 0)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 1


@jit()
def release_next() -> None:
    """The next kernel may start once every program of this one has come here."""
    if tl.target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()


@jit()
def wait_for_previous() -> None:
    if tl.target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()


@jit()
def prefetch(starts: Pointer, BYTES: tl.constexpr, mask: Value) -> None:
    """Asks for a run of memory at each pointer to be brought into L2. Both are in multiples of 16 bytes."""
    if tl.target_info.cuda_capability_geq(9, 0):
        # A small tensor is held by several threads at once, and each would ask. Padding gives each of 128 its own.
        COPIES: tl.constexpr = max(128 // starts.shape[0], 1)
        wanted = (tl.arange(0, COPIES) == 0)[:, None] & mask[None, :]
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
            "=r,l,r",
            [starts[None, :], tl.where(wanted, BYTES, 0)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


def launch(kernel: Any, grid: tuple[int, ...], *args: object, pdl: bool = True, **options: object) -> None:
    found = _compiling.get()
    # The kernels are tuned and tested with fused multiply-adds, which are no longer the default from Triton 3.10 on.
    options |= {"launch_pdl": pdl and has_pdl(), "enable_fp_fusion": True}
    compiled = kernel.run(*args, grid=grid, warmup=found is not None, **options)
    if found is not None:
        found.add(compiled)


@contextmanager
def compiling() -> Iterator[None]:
    """Inside, a launch runs nothing. The kernels compile side by side, and are loaded by the end."""
    found: set[Any] = set()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "compiler") as pool:
        with triton.AsyncCompileMode(pool):
            token = _compiling.set(found)
            try:
                yield
            finally:
                _compiling.reset(token)
        kernels = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in found}
        # Triton 3.6 builds a launcher in C for each kernel, which takes as long again, so they are built side by side.
        list(pool.map(lambda kernel: triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata), kernels))
    # Those only filled the cache. All launchers are modules of one name, and loading one for a second time overwrites
    # the latest: threads that load them at once can be handed each other's.
    for kernel in kernels:
        _ = kernel.run
