"""Reads safetensors files into device memory, several pieces at a time.

Pieces go through a few pinned buffers with plain reads. A mapped file would cost a page fault every few pages.
"""

import json
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from monoserve.core.errors import StartupError
from monoserve.device.memory import host_empty
from monoserve.device.streams import Stream
from monoserve.models.weight import Weight
from monoserve_kernels.fp8 import FP8

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "F8_E4M3": FP8}
_PIECE = 2**24  # bytes
_READERS = 8
_SCANNERS = 16


@dataclass(frozen=True)
class Stored:
    """Where a tensor is in a checkpoint."""

    path: Path
    offset: int
    dtype: str  # in safetensors' spelling
    shape: tuple[int, ...]
    scales: "Stored | None" = None

    def split(self, count: int) -> list["Stored"]:
        """Into equal matrices. One of an unknown type is refused later, so its offsets do not matter."""
        shape = (math.prod(self.shape[:-1]) // count, self.shape[-1])
        size = math.prod(shape) * DTYPES.get(self.dtype, FP8).itemsize
        return [replace(self, offset=self.offset + i * size, shape=shape) for i in range(count)]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def read(self) -> Tensor:
        data = torch.empty(self.num_bytes, dtype=torch.uint8)
        with _reading(self.path), self.path.open("rb") as file:
            _read_at(file.fileno(), self.offset, data.numpy().data)
        return data.view(DTYPES[self.dtype]).view(self.shape)


def index_shards(files: Sequence[Path]) -> dict[str, Stored]:
    index = {}
    for path in files:
        try:
            # For torch, it would map the file writable, which Linux refuses if that is larger than the memory.
            with safe_open(path, framework="numpy") as shard, path.open("rb") as file:
                # The library has checked the header against the file's size, but it does not tell the offsets.
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in shard.keys():  # noqa: SIM118
                    entry = header[name]
                    start = file.tell() + entry["data_offsets"][0]
                    index[name] = Stored(path, start, entry["dtype"], tuple(entry["shape"]))
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is not a whole safetensors file ({error}); fetch it again") from None
    return index


def read_into(targets: Iterable[tuple[Stored, Weight]], stream: Stream) -> None:
    """Returns when every weight is filled, each converted to its own form."""
    pieces: list[tuple[Stored, Weight, range]] = []
    for stored, weight in targets:
        height, rows = weight.block[0] if weight.block else 1, range(stored.shape[0])
        step = max(_PIECE // (_row_bytes(stored) * height), 1) * height
        pieces += [(stored, weight, rows[first : first + step]) for first in rows[::step]]
    sizes = [len(rows) * _row_bytes(stored) for stored, _, rows in pieces]
    reader = threading.local()

    def read(stored: Stored, weight: Weight, rows: range) -> int:
        if not hasattr(reader, "buffer"):
            reader.buffer = host_empty((max(sizes),), torch.uint8, weight.values.device)
        data = reader.buffer[: len(rows) * _row_bytes(stored)]
        with _reading(stored.path):
            _read_at(files[stored.path], stored.offset + rows.start * _row_bytes(stored), data.numpy().data)
        values = data.view(DTYPES[stored.dtype]).view(-1, *stored.shape[1:])
        scales = stored.scales.read() if stored.scales else None
        stream.run(lambda: weight.fill(values, scales, rows.start)).synchronize()
        return len(data)

    with ExitStack() as stack:
        files = _open_all([stored for stored, _, _ in pieces], stack)
        bar = stack.enter_context(
            tqdm(desc="Loading weights", total=sum(sizes), unit="B", unit_scale=True, leave=False)
        )
        for size in stack.enter_context(ThreadPoolExecutor(_READERS, "reader")).map(lambda p: read(*p), pieces):
            bar.update(size)


def largest_magnitudes(tensors: Sequence[Stored]) -> dict[Stored, float]:
    """Reads each tensor for its largest absolute value, which is NaN if any value is. The device has no part in it.

    Apart from the sign, the bits of floats are ordered as integers are, with infinity and then NaN on top. numpy finds
    the largest integer at the speed of memory, without the GIL and without torch's OpenMP threads.
    """
    pieces = [(stored, start) for stored in tensors for start in range(0, stored.num_bytes, _PIECE)]
    reader, largest = threading.local(), dict.fromkeys(tensors, 0)

    def scan(stored: Stored, start: int) -> int:
        if not hasattr(reader, "buffer"):
            reader.buffer = np.empty(_PIECE, np.uint8)
        data, size = reader.buffer[: stored.num_bytes - start], DTYPES[stored.dtype].itemsize
        with _reading(stored.path):
            _read_at(files[stored.path], stored.offset + start, data.data)
        # The top signed integer is the largest positive float, and the top unsigned one the largest negative float.
        return max(int(data.view(f"i{size}").max()), int(data.view(f"u{size}").max()) - 2 ** (8 * size - 1))

    with ExitStack() as stack:
        files = _open_all(tensors, stack)
        pool = stack.enter_context(ThreadPoolExecutor(min(os.cpu_count() or 1, _SCANNERS), "scanner"))
        for (stored, _), bits in zip(pieces, pool.map(lambda piece: scan(*piece), pieces), strict=True):
            largest[stored] = max(largest[stored], bits)
    return {stored: _float_of(bits, DTYPES[stored.dtype]) for stored, bits in largest.items()}


def _float_of(bits: int, dtype: torch.dtype) -> float:
    return float(torch.frombuffer(bytearray(bits.to_bytes(dtype.itemsize, "little")), dtype=dtype))


def _open_all(tensors: Iterable[Stored], stack: ExitStack) -> dict[Path, int]:
    files = {}
    for path in {stored.path for stored in tensors}:
        with _reading(path):
            files[path] = stack.enter_context(path.open("rb")).fileno()
    return files


def _row_bytes(stored: Stored) -> int:
    return math.prod(stored.shape[1:]) * DTYPES[stored.dtype].itemsize


def _read_at(file: int, offset: int, rest: memoryview) -> None:
    """The system may give less than it is asked for."""
    while rest:
        if not (count := os.preadv(file, [rest], offset)):
            raise OSError("it ends early")
        rest, offset = rest[count:], offset + count


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{path} could not be read ({error.strerror or error}); fetch it again") from None
