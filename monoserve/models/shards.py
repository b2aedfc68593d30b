"""Reads safetensors files into device memory, several pieces at a time.

Pieces go through a few pinned buffers with plain reads. A mapped file would cost a page fault every few pages.
"""

import json
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from monoserve.core.errors import StartupError
from monoserve.device.memory import host_empty
from monoserve.device.streams import Stream

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_PIECE = 2**24  # bytes
_READERS = 8


@dataclass(frozen=True)
class Stored:
    """Where a tensor is in a checkpoint."""

    path: Path
    offset: int
    dtype: str  # in safetensors' spelling
    shape: tuple[int, ...]


def index_shards(files: Sequence[Path]) -> dict[str, Stored]:
    index = {}
    for path in files:
        try:
            with safe_open(path, framework="pt") as shard, path.open("rb") as file:
                # The library has checked the header against the file's size, but it does not tell the offsets.
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in shard.keys():  # noqa: SIM118
                    entry = header[name]
                    start = file.tell() + entry["data_offsets"][0]
                    index[name] = Stored(path, start, entry["dtype"], tuple(entry["shape"]))
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is not a whole safetensors file ({error}); fetch it again") from None
    return index


def read_into(targets: Iterable[tuple[Stored, Tensor]], stream: Stream) -> None:
    """Returns when every tensor is filled, each converted to its own dtype."""
    pieces: list[tuple[Stored, int, Tensor]] = []
    for stored, target in targets:
        parts = target.view(-1).split(_PIECE // DTYPES[stored.dtype].itemsize)
        pieces += [(stored, stored.offset + i * _PIECE, part) for i, part in enumerate(parts)]
    reader = threading.local()

    def read(stored: Stored, offset: int, target: Tensor) -> int:
        if not hasattr(reader, "buffer"):
            reader.buffer = host_empty((_PIECE,), torch.uint8, target.device)
        dtype = DTYPES[stored.dtype]
        data = reader.buffer[: len(target) * dtype.itemsize]
        try:
            if os.preadv(files[stored.path], [data.numpy()], offset) != len(data):
                raise OSError("it ends early")
        except OSError as error:
            raise StartupError(f"{stored.path} could not be read ({error}); fetch it again") from None
        stream.run(lambda: target.copy_(data.view(dtype), non_blocking=True)).synchronize()
        return target.nbytes

    total = sum(target.nbytes for _, _, target in pieces)
    with ExitStack() as stack:
        try:
            files = {path: stack.enter_context(path.open("rb")).fileno() for path in {p[0].path for p in pieces}}
        except OSError as error:
            raise StartupError(f"{error.filename} could not be read ({error.strerror}); fetch it again") from None
        bar = stack.enter_context(tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False))
        for size in stack.enter_context(ThreadPoolExecutor(_READERS, "reader")).map(lambda p: read(*p), pieces):
            bar.update(size)
