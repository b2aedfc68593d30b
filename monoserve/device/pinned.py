"""Large pinned host allocations of exactly the size asked for. torch's allocator would round up to a power of two."""

import math
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from monoserve.device.driver import checked
from monoserve.device.memory import free_and_total
from monoserve.device.virtual import CpuRange, anonymous_memory

_THREADS = 8


class PinnedBytes:
    """Faults huge pages in on several threads and then registers them: several times faster than cudaHostAlloc."""

    def __init__(self, size: int) -> None:
        from cuda.bindings import driver

        _check_room(size)
        memory = anonymous_memory(size)
        memory.madvise(mmap.MADV_DONTFORK)  # a fork, such as a trainer's data loader, would copy every pinned page
        with suppress(OSError):  # a kernel without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        with ThreadPoolExecutor(_THREADS, "pinner") as threads:
            pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
            list(threads.map(lambda part: np.copyto(part, 0), np.array_split(pages, _THREADS)))
        self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        torch.cuda.synchronize()  # the driver needs the context to be this thread's
        checked(driver.cuMemHostRegister(self.tensor.data_ptr(), size, 0))
        self.free = weakref.finalize(self, _unpin, driver, self.tensor, memory)
        self.free.atexit = False


class HostArray:
    """Host memory that `device` copies to and from without making the host wait. For a CPU, it need not be pinned."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        size = math.prod(shape) * dtype.itemsize
        self._owner: PinnedBytes | CpuRange
        if device.type == "cuda":
            self._owner = PinnedBytes(size)
            memory = self._owner.tensor
        else:
            _check_room(size)
            self._owner = CpuRange()
            memory = self._owner.take(0, size)
        self.tensor = memory.view(dtype).view(shape)

    def free(self) -> None:
        if isinstance(self._owner, PinnedBytes):
            self._owner.free()
        else:
            self._owner.release()


def _check_room(size: int) -> None:
    # Faulting in more memory than is free raises no error: the kernel kills the process instead.
    if size > free_and_total(torch.device("cpu"))[0]:
        raise torch.OutOfMemoryError("more than the host has free")


def _unpin(driver: Any, tensor: torch.Tensor, memory: mmap.mmap) -> None:
    torch.cuda.synchronize()
    checked(driver.cuMemHostUnregister(tensor.data_ptr()))
    memory.madvise(mmap.MADV_DONTNEED)
