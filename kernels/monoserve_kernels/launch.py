"""Launches kernels, with programmatic dependent launch (PDL) where the card has it, and compiles them ahead of time.

From Hopper on, a kernel that is launched with PDL starts while the kernel before it, and perhaps several before that,
still run. Three rules keep this safe. Breaking one gives wrong results only now and then, so tests can miss it:

- Before it calls `wait_for_previous`, a kernel writes nothing, and reads only settled data, such as weights.
- At least one of its programs waits, even when there is no work, because the next kernel waits for this kernel alone.
- A kernel without PDL starts after all earlier kernels have ended, and so settles what they wrote. Each graph begins
  with such kernels: `gather_inputs`, `cut_attention_work` and torch's `index_select`. cuBLAS does not count as one.

Only decode attention departs from the first rule. Its file, under attention/, says why that is safe.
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
    """Lets the next kernel start, once every program of this kernel has made this call."""
    if tl.target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_launch_dependents()


@jit()
def wait_for_previous() -> None:
    if tl.target_info.cuda_capability_geq(9, 0):
        tl.extra.cuda.gdc_wait()


@jit()
def prefetch(starts: Pointer, BYTES: tl.constexpr, mask: Value) -> None:
    """Prefetches `BYTES` bytes at each pointer into L2. The pointers and `BYTES` must be multiples of 16."""
    if tl.target_info.cuda_capability_geq(9, 0):
        # Triton copies a small tensor to several threads, and each would prefetch. Padding to 128 elements avoids that.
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


def launch(kernel: Any, grid: tuple[int, ...], *args: object, pdl: bool = True, **keywords: object) -> None:
    """Launches a kernel. `keywords` go to Triton: the kernel's arguments by name, and options such as `num_warps`."""
    keywords["launch_pdl"] = pdl and has_pdl()
    # The kernels are tuned and tested with fused multiply-adds, which are no longer the default from Triton 3.10 on.
    keywords["enable_fp_fusion"] = True
    if (found := _compiling.get()) is None:
        # This is the call that `kernel[grid](...)` makes, without its closure and its further copy of the keywords.
        kernel.run(*args, grid=grid, warmup=False, **keywords)
    else:
        found.add(kernel.warmup(*args, grid=grid, **keywords))


@contextmanager
def compiling() -> Iterator[None]:
    """Makes each launch in the block compile its kernel instead of running it.

    The kernels compile in parallel, and all are loaded when the block ends.
    """
    found: set[Any] = set()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "compiler") as pool:
        with triton.AsyncCompileMode(pool):
            token = _compiling.set(found)
            try:
                yield
            finally:
                _compiling.reset(token)
        kernels = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in found}
        # Triton 3.6 builds a launcher in C for each kernel, which takes as long as compiling the kernel. Its public
        # calls build a launcher only while they load the kernel, so the private class fills the cache in parallel.
        list(pool.map(lambda kernel: triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata), kernels))
    # The kernels must load one at a time. All launchers are modules of one name, and a second load of one overwrites
    # the latest, so threads that load them at once can get each other's.
    for kernel in kernels:
        _ = kernel[1, 1, 1]  # indexing with a grid loads the kernel, and launches nothing
