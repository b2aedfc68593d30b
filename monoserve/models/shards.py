"""Reads safetensors files into device memory, several pieces at a time.

Plain reads bring the pieces into a few pinned buffers. A memory-mapped file would cost a page fault every few pages.

A checkpoint may have 60,000 tensors, and each system call and each call into torch hands the GIL to another thread. So
small pieces are taken in batches, which need only a few such calls unless their weights must be converted.
"""

import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from monoserve.core.errors import StartupError
from monoserve.device.memory import host_empty
from monoserve.device.streams import Stream
from monoserve.device.threads import on_this_device
from monoserve.models.codecs.codec import VALUES, Encoded, Header
from monoserve.models.codecs.plain import FLOATS
from monoserve.models.weight import Weight, fill_all
from monoserve_kernels.operation import ceil_div
from monoserve_kernels.products.projection import Region

DTYPES = FLOATS | {"U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_ALIGNMENT = 64  # bytes, of each tensor in a reader's buffer
_PIECE = 2**24  # bytes
_READERS = 8
_SCANNERS = 16

Arrangement = Callable[[Tensor], Tensor]  # makes the tensor that a name stands for of a run of a file. It is hashable


@dataclass(frozen=True)
class Stored:
    """Where a tensor is in a checkpoint."""

    path: Path
    offset: int
    dtype: str  # in safetensors' spelling
    shape: tuple[int, ...]  # in the file
    arrangement: Arrangement | None = None  # if the tensor is transposed there, or interleaved with another

    @property
    def header(self) -> Header:
        shape = _arranged_shape(self.arrangement, self.shape) if self.arrangement else self.shape
        return Header(DTYPES.get(self.dtype), shape, str(FLOATS.get(self.dtype, self.dtype)).removeprefix("torch."))

    @property
    def raw(self) -> "Stored":
        """The run of the file as it lies there, which interleaved tensors share."""
        return Stored(self.path, self.offset, self.dtype, self.shape) if self.arrangement else self

    @cached_property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def place(self) -> tuple[str, int]:
        return str(self.path), self.offset

    def split(self, count: int, shape: tuple[int, ...]) -> list["Stored"]:
        """Divides the tensor into parts of a shape. An unknown type is refused later, so its offsets do not matter."""
        size = math.prod(shape) * DTYPES.get(self.dtype, torch.uint8).itemsize
        return [replace(self, offset=self.offset + i * size, shape=shape) for i in range(count)]

    def rows_of(self, region: Region) -> "Stored":
        """Returns the whole rows that hold a slice of the tensor. They are one run of the file."""
        if not region:
            return self
        assert not self.arrangement, "its rows are no run of the file"
        rows, row_bytes = region[0], self.num_bytes // self.shape[0]
        return Stored(
            self.path, self.offset + rows.start * row_bytes, self.dtype, (rows.stop - rows.start, *self.shape[1:])
        )

    def read(self) -> Tensor:
        data = torch.empty(self.num_bytes, dtype=torch.uint8)
        with ExitStack() as stack:
            self.read_to(data.numpy().data, _open_all([self], stack))
        tensor = data.view(DTYPES[self.dtype]).view(self.shape)
        return self.arrangement(tensor) if self.arrangement else tensor

    def read_to(self, data: memoryview, files: Mapping[Path, int], start: int = 0) -> None:
        """Fills `data` from the file, beginning at the tensor's byte `start`."""
        with _reading(self.path):
            _read_at(files[self.path], self.offset + start, data)


class Piece(NamedTuple):
    """A region of one weight, which one thread reads and repacks."""

    source: Encoded[Stored]
    region: Region | None  # None is the whole weight
    slices: Mapping[str, tuple[Stored, Region]]  # by role: the stored rows to read, and the columns to take from them

    @classmethod
    def cut(cls, source: Encoded[Stored], weight: Weight) -> list["Piece"]:
        """Cuts the part of a weight that is held into pieces that fit a reader's buffer."""
        shape, num_bytes = weight.shape, source.tensors[VALUES].num_bytes
        # There may be thousands of small experts, and slicing each would slow the loading.
        if (num_bytes <= _PIECE and not weight.sides) or any(each.arrangement for each in source.tensors.values()):
            return [cls(source, None, {role: (stored, ()) for role, stored in source.tensors.items()})]
        cuts = source.codec.split(shape, _PIECE * math.prod(shape) // num_bytes, weight.row_step)
        return [
            cls.of(source, each, weight.widened(each, source.codec)) for cut in cuts for each in weight.regions(cut)
        ]

    @classmethod
    def of(cls, source: Encoded[Stored], region: Region, read: Region | None = None) -> "Piece":
        located = source.codec.locate(read or region, {role: stored.header for role, stored in source.tensors.items()})
        return cls(source, region, {role: (source.tensors[role].rows_of(at), at[1:]) for role, at in located.items()})

    @property
    def num_bytes(self) -> int:
        """The most room that it takes in a reader's buffer."""
        return sum(_aligned(rows.num_bytes) for rows, _ in self.slices.values())

    @property
    def runs(self) -> list[Stored]:
        return [rows.raw for rows, _ in self.slices.values()]

    @property
    def place(self) -> tuple[str, int]:
        return self.slices[VALUES][0].place


def read_pieces(pieces: Sequence[Piece], buffer: memoryview, files: Mapping[Path, int]) -> list[Encoded[Tensor]]:
    """Returns the slices that each piece's codec needs, as views of `buffer`. They are not yet arranged.

    Whole rows are read even for a few columns, because a system call for each row would cost more.
    """
    runs: list[list[Stored]] = []  # of tensors of one type that follow each other in a file
    for rows in sorted({rows for piece in pieces for rows in piece.runs}, key=lambda rows: rows.place):
        last = runs[-1][-1] if runs else None
        if last and (last.path, last.dtype, last.offset + last.num_bytes) == (rows.path, rows.dtype, rows.offset):
            runs[-1].append(rows)
        else:
            runs.append([rows])
    views: dict[Stored, Tensor] = {}
    for run in runs:
        size = sum(rows.num_bytes for rows in run)
        data, buffer = buffer[:size], buffer[_aligned(size) :]
        run[0].read_to(data, files)
        flat = torch.frombuffer(data, dtype=DTYPES[run[0].dtype])
        views.update(zip(run, torch.ops.aten.unflatten_dense_tensors(flat, [_like(r.shape) for r in run]), strict=True))

    def taken(rows: Stored, columns: Region) -> Tensor:
        return views[rows][:, *columns] if columns else views[rows.raw]

    return [Encoded(piece.source.codec, {role: taken(*at) for role, at in piece.slices.items()}) for piece in pieces]


def _arrange(piece: Piece, given: Encoded[Tensor], device: torch.device, sent: dict[Stored, Tensor]) -> Encoded[Tensor]:
    """Arranges tensors on the device, as a strided copy on the host is slow. `sent` has the runs that are there."""
    arranged = {}
    for role, (rows, _) in piece.slices.items():
        if rows.arrangement:
            if rows.raw not in sent:
                sent[rows.raw] = given.tensors[role].to(device, non_blocking=device.type == "cuda")
            arranged[role] = rows.arrangement(sent[rows.raw])
    return Encoded(given.codec, {**given.tensors, **arranged}) if arranged else given


@cache
def _arranged_shape(arrangement: Arrangement, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(arrangement(_like(shape)).shape)


@cache
def _like(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")


def index_shards(files: Sequence[Path]) -> dict[str, Stored]:
    """Reads the headers of safetensors files, and returns the place of each tensor."""
    index = {}
    for path in files:
        try:
            # With framework="pt" the file is mapped writable, which Linux refuses for a file larger than its memory.
            with safe_open(path, framework="numpy") as shard, path.open("rb") as file:
                # The library has checked the header against the file's size, but it does not expose the offsets.
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in shard.keys():  # noqa: SIM118
                    entry = header[name]
                    start = file.tell() + entry["data_offsets"][0]
                    index[name] = Stored(path, start, entry["dtype"], tuple(entry["shape"]))
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is not a whole safetensors file ({error}); fetch it again") from None
    return index


def read_into(targets: Sequence[tuple[Encoded[Stored], Weight]], stream: Stream) -> None:
    """Fills each weight from its place in the files, repacking on `stream`. Returns when all are filled."""
    targets = [(source, weight) for source, weight in targets if weight.is_held]
    pieces = [(piece, weight) for source, weight in targets for piece in Piece.cut(source, weight)]
    batches, sizes = list[list[tuple[Piece, Weight]]](), list[int]()
    for piece, weight in sorted(pieces, key=lambda pair: pair[0].place):
        size = piece.num_bytes
        if batches and piece.runs == batches[-1][-1][0].runs:  # interleaved weights are read once, in one batch
            size = 0
        elif not sizes or sizes[-1] + size > _PIECE:
            batches.append([])
            sizes.append(0)
        batches[-1].append((piece, weight))
        sizes[-1] += size
    reader = threading.local()

    def read(batch: list[tuple[Piece, Weight]]) -> None:
        if not hasattr(reader, "buffer"):
            reader.buffer = host_empty((max(sizes),), torch.uint8, batch[0][1].values.device).numpy().data
        encoded = read_pieces([piece for piece, _ in batch], reader.buffer, files)
        for (piece, weight), given in zip(batch, encoded, strict=True):
            weight.check_contents(given, piece.region)  # on the stream, an error would count as a fault of the device
        sent: dict[Stored, Tensor] = {}
        fills = (
            (weight, _arrange(piece, given, weight.values.device, sent), piece.region)
            for (piece, weight), given in zip(batch, encoded, strict=True)
        )  # lazy, so that the copies are queued on the stream
        stream.run(lambda: fill_all(fills)).synchronize()

    with ExitStack() as stack:
        files = _open_all([stored for source, _ in targets for stored in source.tensors.values()], stack)
        bar = stack.enter_context(
            tqdm(desc="Loading weights", total=sum(sizes), unit="B", unit_scale=True, leave=False, disable=None)
        )
        done = stack.enter_context(ThreadPoolExecutor(_READERS, "reader", on_this_device())).map(read, batches)
        for size, _ in zip(sizes, done, strict=True):
            bar.update(size)


def largest_magnitudes(tensors: Sequence[Stored]) -> dict[Stored, float]:
    """Returns the largest absolute value in each tensor of floats, or NaN if it holds one. The device is not used.

    Without the sign, the bits of floats sort as integers do, with infinity and then NaN on top. numpy finds the largest
    integer at the speed of memory, without the GIL and without torch's OpenMP threads.
    """
    reader, largest = threading.local(), dict.fromkeys((stored.raw for stored in tensors), 0)
    pieces = [(stored, start) for stored in largest for start in range(0, stored.num_bytes, _PIECE)]

    def scan(stored: Stored, start: int) -> int:
        if not hasattr(reader, "buffer"):
            reader.buffer = np.empty(_PIECE, np.uint8)
        data, size = reader.buffer[: stored.num_bytes - start], FLOATS[stored.dtype].itemsize
        stored.read_to(data.data, files, start)
        # The top signed integer is the largest positive float, and the top unsigned one the largest negative float.
        return max(int(data.view(f"i{size}").max()), int(data.view(f"u{size}").max()) - 2 ** (8 * size - 1))

    with ExitStack() as stack:
        files = _open_all(tensors, stack)
        pool = stack.enter_context(ThreadPoolExecutor(min(os.cpu_count() or 1, _SCANNERS), "scanner"))
        for (stored, _), bits in zip(pieces, pool.map(lambda piece: scan(*piece), pieces), strict=True):
            largest[stored] = max(largest[stored], bits)
    return {stored: _float_of(largest[stored.raw], FLOATS[stored.dtype]) for stored in tensors}


def _float_of(bits: int, dtype: torch.dtype) -> float:
    return float(torch.frombuffer(bytearray(bits.to_bytes(dtype.itemsize, "little")), dtype=dtype))


def _open_all(tensors: Iterable[Stored], stack: ExitStack) -> dict[Path, int]:
    files = {}
    for path in {stored.path for stored in tensors}:
        with _reading(path):
            files[path] = stack.enter_context(path.open("rb")).fileno()
    return files


def _aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def _read_at(file: int, offset: int, rest: memoryview) -> None:
    """Fills `rest` from a file. It loops, because one read may return fewer bytes than were asked for."""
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
