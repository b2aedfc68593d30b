"""Writes hidden states to a safetensors file or a tensor. Every call blocks, and calls to one sink never overlap.

A file is written as its rows come, since holding a long request's rows would take memory without bound. safetensors'
own writer needs them all at once, so the format is spelled out here: a length, a JSON header, then the tensors.
"""

import errno
import json
import os
import struct
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from monoserve.core.errors import DiskFull, SaveFailed
from monoserve.core.private_files import open_private

Bytes = NDArray[np.uint8]  # [token, byte]

_HEADER_BYTES = 4096  # kept free until the number of tokens is known; the rows then begin on a page of the file
_MAX_PIECES = 1024  # in one system call
_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class Layout(NamedTuple):
    layers: tuple[int, ...]
    hidden_size: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return len(self.layers) * self.hidden_size * self.dtype.itemsize


class Sink(Protocol):
    def write(self, position: int, pieces: list[Bytes]) -> None:
        """Writes rows, which follow those written before or begin again at position 0."""

    def finish(self, tokens: Sequence[int]) -> str | torch.Tensor:
        """Returns the file's path or the tensor, without any rows beyond these tokens."""

    def discard(self) -> None:
        """Removes all that was written, even after `finish`."""


class FileSink:
    """Writes a safetensors file, which is open only during a call: a thousand requests could use up `ulimit -n`."""

    def __init__(self, folder: Path, layout: Layout, with_lock_file: bool) -> None:
        self._path = f"{folder}/{(name := uuid.uuid4().hex)}.safetensors"
        self._partial = f"{folder}/.{name}.partial"
        self._folder, self._layout, self._with_lock_file = folder, layout, with_lock_file
        self._exists = False

    def write(self, position: int, pieces: list[Bytes]) -> None:
        with self._or_discard(), self._open() as file:
            _write_all(file, _HEADER_BYTES + position * self._layout.token_bytes, [p.data.cast("B") for p in pieces])

    def finish(self, tokens: Sequence[int]) -> str:
        size, ids = len(tokens) * self._layout.token_bytes, np.array(tokens, "<i8")
        with self._or_discard():
            with self._open() as file:
                _write_all(file, _HEADER_BYTES + size, [ids.data.cast("B")])
                os.ftruncate(file, _HEADER_BYTES + size + ids.nbytes)
                _write_all(file, 0, [memoryview(self._header(len(tokens)))])
            if self._with_lock_file:
                os.close(open_private(f"{self._path}.lock", os.O_WRONLY | os.O_CREAT))
            os.rename(self._partial, self._path)
        return self._path

    def discard(self) -> None:
        for path in (self._partial, self._path, f"{self._path}.lock") if self._exists else ():
            with suppress(OSError):
                os.unlink(path)

    def _header(self, count: int) -> bytes:
        (layers, hidden_size, dtype), size = self._layout, count * self._layout.token_bytes
        states = {"dtype": _DTYPES[dtype], "shape": [count, len(layers), hidden_size], "data_offsets": [0, size]}
        ids = {"dtype": "I64", "shape": [count], "data_offsets": [size, size + 8 * count]}
        about = {"layers": ",".join(map(str, layers))}
        text = json.dumps({"__metadata__": about, "hidden_states": states, "token_ids": ids}).encode()
        room = _HEADER_BYTES - 8
        assert len(text) <= room
        return struct.pack("<Q", room) + text.ljust(room)

    @contextmanager
    def _open(self) -> Iterator[int]:
        # The file is never created twice: if someone had deleted it meanwhile, the earlier rows would read as zeros.
        file = open_private(self._partial, os.O_WRONLY | (0 if self._exists else os.O_CREAT | os.O_EXCL))
        self._exists = True
        try:
            yield file
        finally:
            os.close(file)  # a network file system may report a full disk only here

    @contextmanager
    def _or_discard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.discard()
            kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else SaveFailed
            raise kind(f"the hidden states could not be written to {self._folder}: {error.strerror}") from None


class TensorSink:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._parts: list[Bytes] = []

    def write(self, position: int, pieces: list[Bytes]) -> None:
        self._parts = [*(self._parts if position else ()), np.concatenate(pieces)]

    def finish(self, tokens: Sequence[int]) -> torch.Tensor:
        (layers, hidden_size, dtype), parts, self._parts = self._layout, self._parts, []
        rows = (parts[0] if len(parts) == 1 else np.concatenate(parts))[: len(tokens)]
        return torch.from_numpy(rows).view(dtype).view(len(tokens), len(layers), hidden_size)

    def discard(self) -> None:
        self._parts = []


def _write_all(file: int, offset: int, pieces: list[memoryview]) -> None:
    """Writes all the pieces, in as many calls as it takes, since `pwritev` may write only a part."""
    first = 0
    while first < len(pieces):
        taken = os.pwritev(file, pieces[first : first + _MAX_PIECES], offset)
        offset += taken
        while first < len(pieces) and taken >= len(pieces[first]):
            taken -= len(pieces[first])
            first += 1
        if taken:
            pieces[first] = pieces[first][taken:]
