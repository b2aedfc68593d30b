"""Launches kernels, with programmatic dependent launch (PDL) where the card has it, and compiles them ahead of time.

From Hopper on, a kernel that is launched with PDL starts while the kernel before it, and perhaps several before that,
still run. Three rules keep this safe. Breaking one gives wrong results only now and then, so tests can miss it:

- Before it calls `wait_for_previous`, a kernel writes nothing, and reads only settled data, such as weights.
- At least one of its programs waits, even when there is no work, because the next kernel waits for this kernel alone.
- A kernel without PDL starts after all earlier kernels have ended, and so settles what they wrote. Each graph begins
  with such kernels: `gather_inputs`, `cut_attention_work` and torch's `index_select`. cuBLAS does not count as one.

Only decode attention and the delta net depart from the first rule. Their files say why that is safe.
"""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from monoserve_kernels.operation import Pointer, Value, jit, tl, triton

_instead: ContextVar[Callable[..., None] | None] = ContextVar("instead", default=None)  # of an ordinary launch
_spared = 0


@functools.cache
def has_pdl() -> bool:
    return bool(tl.target_info.cuda_capability_geq(9, 0))


@functools.cache
def is_hopper() -> bool:
    return has_pdl() and not tl.target_info.cuda_capability_geq(10, 0)


@functools.cache
def has_gluon() -> bool:
    """Gluon changes with each release of Triton, and leaves synchronisation to the kernel. So a release is listed only
    once the GPU tests have passed with it.
    """
    return is_hopper() and triton.__version__.startswith(("3.6.",))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Returns how many of them a kernel can count on."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) - _spared if device.type == "cuda" else 1


def spare_multiprocessors(count: int) -> None:
    """Leaves some to other streams' kernels. It cannot be undone, since scratch memory is sized by the rest."""
    global _spared
    _spared = max(_spared, count)
    multiprocessors.cache_clear()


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
    if (instead := _instead.get()) is None:
        # This is the call that `kernel[grid](...)` makes, without its closure and its further copy of the keywords.
        kernel.run(*args, grid=grid, warmup=False, **keywords)
    else:
        instead(kernel, grid, args, keywords)


def hash_triton_early() -> None:
    """Has a thread hash Triton's own files, which takes half a second, before the first look-up in its cache does."""
    if triton:
        hasher = ThreadPoolExecutor(1, "hasher")
        hasher.submit(triton.runtime.cache.triton_key)
        hasher.shutdown(wait=False)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def compiling() -> Iterator[None]:
    """Makes each launch in the block compile its kernel instead of running it.

    The kernels compile in parallel, and all are loaded when the block ends.
    """
    found: dict[Hashable, Any] = {}
    device = triton.runtime.driver.active.get_current_device()

    def warm_up(kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], keywords: dict[str, object]) -> None:
        variant, _ = _bind(kernel, device, args, keywords)
        if variant not in found:
            found[variant] = kernel.warmup(*args, grid=grid, **keywords)

    # Before Python 3.11.8, `ast.parse` raises SystemError if another thread parses in the middle of it. A finalizer
    # that the collector runs during the parse can let that thread in.
    with without_garbage_collection(), ThreadPoolExecutor(len(os.sched_getaffinity(0)), "compiler") as pool:
        with triton.AsyncCompileMode(pool), _launching_by(warm_up):
            yield
        kernels = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in found.values()}
        # Triton 3.6 builds a launcher in C for each kernel, which takes as long as compiling the kernel. Its public
        # calls build a launcher only while they load the kernel, so the private class fills the cache in parallel.
        list(pool.map(lambda kernel: triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata), kernels))
    # The kernels must load one at a time. All launchers are modules of one name, and a second load of one overwrites
    # the latest, so threads that load them at once can get each other's.
    for kernel in kernels:
        _ = kernel[1, 1, 1]  # indexing with a grid loads the kernel, and launches nothing


def repeating() -> AbstractContextManager[None]:
    """Makes launches cheaper in a block that repeats the same kernels many times, as capturing graphs does.

    Triton still picks the variant from each launch's arguments. Its other checks and its hooks run only the first time.
    """
    known: dict[Hashable, Any] = {}
    driver = triton.runtime.driver.active
    device = driver.get_current_device()

    def run(kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], keywords: dict[str, object]) -> None:
        variant, values = _bind(kernel, device, args, keywords)
        if built := known.get(variant):
            stream = driver.get_current_stream(device)
            built.run(*(*grid, 1, 1)[:3], stream, built.function, built.packed_metadata, None, None, None, *values)
        else:
            known[variant] = kernel.run(*args, grid=grid, warmup=False, **keywords)

    return _launching_by(run)


def _bind(
    kernel: Any, device: int, args: tuple[object, ...], keywords: dict[str, object]
) -> tuple[Hashable, Iterable[object]]:
    """Returns a key for the compiled variant that a launch needs, and the arguments in the kernel's order."""
    *_, binder = kernel.device_caches[device]
    bound, specialization, options = binder(*args, **keywords)
    return (kernel.fn, *specialization, *options.items()), bound.values()


@contextmanager
def _launching_by(instead: Callable[..., None]) -> Iterator[None]:
    token = _instead.set(instead)
    try:
        yield
    finally:
        _instead.reset(token)
