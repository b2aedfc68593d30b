"""Address ranges whose memory can be given back and taken again, while tensors and graphs keep their addresses."""

import contextlib
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

from monoserve.device.driver import as_bytes, checked


class CudaRange:
    """CUDA virtual memory. Touching it while it is released is a fault that the process does not survive."""

    def __init__(self) -> None:
        from cuda.bindings import driver

        _, total = torch.cuda.mem_get_info()  # this also makes the context
        self._driver = driver
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = torch.cuda.current_device()
        # This lets a network card write to the memory, as it does to a consumer's pool.
        with_rdma = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
        self._kind.allocFlags.gpuDirectRDMACapable = checked(
            driver.cuDeviceGetAttribute(with_rdma, self._kind.location.id)
        )
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._page: int = checked(driver.cuMemGetAllocationGranularity(self._kind, recommended))
        self._size = total // self._page * self._page
        self.address = int(checked(driver.cuMemAddressReserve(self._size, 0, 0, 0)))
        self._used = 0
        self._mapped = [0]  # in a list, for the finalizer to see
        weakref.finalize(self, _free, driver, self.address, self._size, self._mapped).atexit = False

    def take(self, offset: int, size: int) -> Tensor:
        if offset + size > self._size:
            raise torch.OutOfMemoryError("more than the whole card")
        self._used = max(self._used, offset + size)
        self._map_up_to(offset + size)
        return as_bytes(self, self.address + offset, size)

    def release(self) -> None:
        _unmap(self._driver, self.address, self._mapped)

    def restore(self) -> None:
        self._map_up_to(self._used)

    def _map_up_to(self, end: int) -> None:
        driver, start = self._driver, self._mapped[0]
        size = -(-end // self._page) * self._page - start
        if size <= 0:
            return
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = self._kind.location.type, self._kind.location.id
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with contextlib.ExitStack() as undo:
            handle = checked(driver.cuMemCreate(size, self._kind, 0))
            try:
                checked(driver.cuMemMap(self.address + start, size, 0, handle, 0))
            finally:
                checked(driver.cuMemRelease(handle))  # the mapping now holds the memory
            undo.callback(driver.cuMemUnmap, self.address + start, size)
            checked(driver.cuMemSetAccess(self.address + start, size, [access], 1))  # its page tables take memory too
            undo.pop_all()
        self._mapped[0] += size


class CpuRange:
    """Anonymous mappings. After a release they read as zeros, and take memory again only where they are written."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def take(self, offset: int, size: int) -> Tensor:
        self._mappings.append(anonymous_memory(size))
        return torch.frombuffer(self._mappings[-1], dtype=torch.uint8)

    def release(self) -> None:
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def restore(self) -> None:
        pass


def anonymous_memory(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise torch.OutOfMemoryError(str(error)) from None


def _unmap(driver: Any, address: int, mapped: list[int]) -> None:
    if mapped[0]:
        torch.cuda.synchronize()  # unmapping does not wait for kernels that use the memory
        checked(driver.cuMemUnmap(address, mapped[0]))
        mapped[0] = 0


def _free(driver: Any, address: int, size: int, mapped: list[int]) -> None:
    _unmap(driver, address, mapped)
    checked(driver.cuMemAddressFree(address, size))
