"""Device memory, in a few arenas that are filled at start-up, and pinned host memory."""

import itertools
import math
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 1024


class Arena:
    """Tensors with one purpose and one lifetime. On a GPU they share one range of CUDA virtual memory."""

    def __init__(self, device: torch.device) -> None:
        self._range = _VirtualRange(torch.cuda.mem_get_info()[1]) if device.type == "cuda" else None
        self.num_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        offset, size = self.num_bytes, math.prod(shape) * dtype.itemsize
        self.num_bytes += _aligned(size)
        if self._range is None:
            return torch.empty(shape, dtype=dtype)
        self._range.map_up_to(self.num_bytes)
        return torch.as_tensor(_Span(self._range, offset, size), device="cuda").view(dtype).view(shape)

    def overlaid(self, *groups: Sequence[tuple[tuple[int, ...], torch.dtype]]) -> list[list[Tensor]]:
        """Groups of tensors that all lie on the same memory, for use at different times."""
        sizes = [[math.prod(shape) * dtype.itemsize for shape, dtype in group] for group in groups]
        memory = self.empty((max(sum(map(_aligned, group)) for group in sizes),), torch.uint8)
        overlays = []
        for group, group_sizes in zip(groups, sizes, strict=True):
            starts = itertools.accumulate(map(_aligned, group_sizes), initial=0)
            places = zip(starts, group_sizes, group, strict=False)
            overlays.append([memory[at : at + size].view(dtype).view(shape) for at, size, (shape, dtype) in places])
        return overlays


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def host_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can read in place, or copy to without making the host wait."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        return total, total
    return int(meminfo.read_text().split("MemAvailable:")[1].split()[0]) * 1024, total


class _VirtualRange:
    def __init__(self, size: int) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = torch.cuda.current_device()
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._page: int = _checked(driver.cuMemGetAllocationGranularity(self._kind, recommended))
        self._size = size // self._page * self._page
        self.address = int(_checked(driver.cuMemAddressReserve(self._size, 0, 0, 0)))
        self._ends = [0]  # of each mapping
        weakref.finalize(self, _free_range, driver, self.address, self._size, self._ends).atexit = False

    def map_up_to(self, end: int) -> None:
        driver, start = self._driver, self._ends[-1]
        size = -(-end // self._page) * self._page - start
        if size == 0:
            return
        if end > self._size:
            raise torch.OutOfMemoryError("more than the whole card")
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = self._kind.location.type, self._kind.location.id
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        handle = _checked(driver.cuMemCreate(size, self._kind, 0))
        _checked(driver.cuMemMap(self.address + start, size, 0, handle, 0))
        _checked(driver.cuMemRelease(handle))  # the mapping now holds the memory
        self._ends.append(start + size)
        _checked(driver.cuMemSetAccess(self.address + start, size, [access], 1))


class _Span:
    """Shows part of a range to torch. The tensor holds this, and so keeps the range mapped."""

    def __init__(self, owner: _VirtualRange, offset: int, size: int) -> None:
        self._owner = owner
        data = (owner.address + offset, False)
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}


def _free_range(driver: Any, address: int, size: int, ends: list[int]) -> None:
    torch.cuda.synchronize()  # unmapping does not wait for kernels that use the memory
    if ends[-1]:
        _checked(driver.cuMemUnmap(address, ends[-1]))
    _checked(driver.cuMemAddressFree(address, size))


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(status.name)
    if status.name != "CUDA_SUCCESS":
        raise RuntimeError(f"a CUDA virtual memory call failed with {status.name}")
    return values[0] if values else None
