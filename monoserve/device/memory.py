"""Device memory, in a few arenas that are filled at start-up, and pinned host memory."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from monoserve.device.exportable import ExportableRange
from monoserve.device.virtual import CpuRange, CudaRange

GIB = 2**30

# Far more than any kernel needs. At 1 KiB, one more small buffer moved the rest and slowed a small model's step by 4%.
_ALIGNMENT = 2**16


class Arena:
    """Tensors with one purpose and one lifetime. On a GPU they share one range of CUDA virtual memory."""

    def __init__(self, device: torch.device, exportable: bool = False) -> None:
        """An exportable arena holds one tensor, which other processes can map, and which may move at a `restore`."""
        self.device = device
        self.num_bytes = 0
        self._range = CpuRange() if device.type == "cpu" else ExportableRange() if exportable else CudaRange()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        offset, size = self.num_bytes, math.prod(shape) * dtype.itemsize
        self.num_bytes += _aligned(size)
        tensor = self._range.take(offset, size).view(dtype).view(shape)
        if isinstance(self._range, ExportableRange):
            self._range.follower = tensor
        return tensor

    def pieces(self, size: int) -> Iterator[Tensor]:
        """Yields all of a GPU arena as bytes, in order. After a release, each piece is restored as it is reached."""
        assert isinstance(self._range, CudaRange)
        for start in range(0, self.num_bytes, size):
            yield self._range.take(start, min(size, self.num_bytes - start))

    def release(self) -> None:
        """Gives the memory back. The tensors keep their addresses, and must not be touched until `restore`."""
        self._range.release()

    def restore(self) -> None:
        """Takes memory again after a `release`. The tensors then hold garbage."""
        self._range.restore()

    def overlaid(self, *groups: Sequence[tuple[tuple[int, ...], torch.dtype]]) -> list[list[Tensor]]:
        """Allocates groups of tensors that all share the same memory, for use at different times."""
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
    """Allocates host memory that `device` can read in place, or copy to without making the host wait."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def copy_across(target: Tensor, source: Tensor) -> None:
    """Copies a contiguous tensor between the device and pinned host memory, on the current stream."""
    if target.is_cuda or source.is_cuda:
        target.copy_(source, non_blocking=True)
    else:  # torch would keep a second OpenMP team for this thread, which slows every step
        np.copyto(target.view(torch.uint8).numpy(), source.view(torch.uint8).numpy())


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        return total, total
    available = int(meminfo.read_text().split("MemAvailable:")[1].split()[0]) * 1024
    return int(min(available, container_room())), total


def container_room(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Returns the bytes left under the container's memory limit. Cached files count as free, as they can be dropped."""
    try:
        limit, used = (int((cgroup / f"memory.{name}").read_text()) for name in ("max", "current"))
        stats = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return limit - used + int(stats["active_file"]) + int(stats["inactive_file"])
    except (OSError, ValueError, KeyError):
        return float("inf")
