"""GPU memory that another process can map. UCX can read another process's CUDA virtual memory only over TCP."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monoserve.device.driver import as_bytes, checked

_HANDLE_BYTES = 64


class ExportableRange:
    """One plain allocation. The driver frees it only once no other process has it mapped.

    CUDA does not guarantee even that, so before a `release`, wait for the processes that still answer to unmap it.
    """

    def __init__(self) -> None:
        self.follower: Tensor | None = None  # each `restore` points this tensor at the new memory
        self._size = 0
        self._allocation: _Allocation | None = None

    def take(self, offset: int, size: int) -> Tensor:
        assert not self._size
        self._size = size
        self._allocation = _Allocation(size)
        return as_bytes(self._allocation, self._allocation.address, size)

    def release(self) -> None:
        if self._allocation:
            self._allocation.free()
            self._allocation = None

    def restore(self) -> None:
        if self._allocation or self.follower is None:
            return
        self._allocation = _Allocation(self._size)
        memory = as_bytes(self._allocation, self._allocation.address, self._size)
        self.follower.set_(memory.view(self.follower.dtype).view(self.follower.shape))  # type: ignore[call-overload]


class _Allocation:
    def __init__(self, size: int) -> None:
        self.address = int(checked(_driver().cuMemAlloc(size)))
        self.free = weakref.finalize(self, _free, self.address)
        self.free.atexit = False


def export(tensor: Tensor) -> bytes:
    """Returns the IPC handle of a tensor in an `ExportableRange`, which is valid only on this machine."""
    handle = checked(_driver().cuIpcGetMemHandle(tensor.data_ptr()))
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


def map_exported(exported: bytes) -> Callable[[], object] | None:
    """Maps another process's memory. Returns a function that unmaps it, or None if it cannot be mapped here."""
    if len(exported) != _HANDLE_BYTES:
        return None
    driver = _driver()
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported, _HANDLE_BYTES)
    status, address = driver.cuIpcOpenMemHandle(handle, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    return (lambda: driver.cuIpcCloseMemHandle(address)) if status.name == "CUDA_SUCCESS" else None


def _driver() -> Any:
    from cuda.bindings import driver

    torch.cuda.mem_get_info()  # this also gives the thread the CUDA context
    return driver


def _free(address: int) -> None:
    torch.cuda.synchronize()
    checked(_driver().cuMemFree(address))
