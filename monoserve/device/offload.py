"""Weights that stay in pinned host memory, where the GPU reads them in place."""

import math

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.device.pinned import HostArray


class Offload:
    def __init__(self, device: torch.device, num_bytes: int) -> None:
        self.room = num_bytes
        self.num_bytes = 0
        self._device = device
        self._arrays: list[HostArray] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """Allocates an unpadded host tensor that the device can read, or returns None if there is no room left."""
        size = math.prod(shape) * dtype.itemsize
        if size > self.room:
            return None
        try:
            self._arrays.append(array := HostArray((size,), torch.uint8, self._device))
        except torch.OutOfMemoryError:
            raise StartupError(
                f"the host has room for only {self.num_bytes / 2**30:.1f} GiB of weights; lower --cpu-offload-gb"
            ) from None
        self.room, self.num_bytes = self.room - size, self.num_bytes + size
        return (_seen_from_gpu(array) if self._device.type == "cuda" else array.tensor).view(dtype).view(shape)

    def free(self) -> None:
        for array in self._arrays:
            array.free()


def _seen_from_gpu(array: HostArray) -> Tensor:
    try:
        import cupy
    except ImportError:
        major = (torch.version.cuda or "13").split(".")[0]
        raise StartupError(f"--cpu-offload-gb needs CuPy: pip install cupy-cuda{major}x") from None
    size, address = len(array.tensor), cupy.cuda.runtime.pointerGetAttributes(array.tensor.data_ptr()).devicePointer
    memory = cupy.cuda.UnownedMemory(address, size, array, torch.cuda.current_device())
    return torch.as_tensor(cupy.ndarray(size, "uint8", cupy.cuda.MemoryPointer(memory, 0)), device="cuda")
