"""What rank 0 and the other ranks say to each other: frames of MessagePack, over one socket for each machine.

A frame's header has its length and a rank, which is the receiver of a call or the sender of an answer.
"""

import socket
import struct
from array import array
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from monoserve.core.settings import SourceSettings

LOOPBACK = "127.0.0.1"
EVERY_RANK = -1
NO_ANSWER = 0  # the number of a call that wants none, and of the news that a rank has ended
LONGEST_WAIT_S = 1e6  # --stall-timeout may be infinite, which no library's timeout can be
JOIN_S = 600  # for the machines to meet, and for a new process to answer for the first time

_HEADER = struct.Struct("<Ii")
_TOKENS = 1  # the extension type of an array of token ids


class Call(Struct, array_like=True):
    number: int
    method: str  # such as "residency.release"
    arguments: Raw


class Answer(Struct, array_like=True):
    number: int
    value: Raw = Raw(msgspec.msgpack.encode(None))
    error: str = ""  # the name of a class in `core.errors`
    message: str = ""


class Join(Struct):
    """The first message of another machine. Rank 0 answers with a refusal, which is empty if all is well."""

    node_rank: int
    agreed: dict[str, str]  # what all machines must have in common


class Node(Struct):
    """What the process that starts one machine's ranks must know."""

    ranks: list[int]
    source: SourceSettings  # the machine's own, since it has a token and names a cache
    log_format: str


class Frame(NamedTuple):
    rank: int
    body: bytes

    def __bytes__(self) -> bytes:
        return framed(self.rank, self.body)


def framed(rank: int, body: bytes) -> bytes:
    return _HEADER.pack(len(body), rank) + body


def _encode_tokens(value: object) -> object:
    if isinstance(value, array) and value.typecode == "i":
        return msgspec.msgpack.Ext(_TOKENS, value.tobytes())
    raise NotImplementedError(f"a {type(value).__name__} cannot be sent to other ranks")


def _decode_tokens(code: int, data: memoryview) -> object:
    return array("i", bytes(data))


encode = partial(msgspec.msgpack.encode, enc_hook=_encode_tokens)


def decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind, ext_hook=_decode_tokens)


def receive(link: socket.socket, most_bytes: int = 2**32) -> Frame:
    """Raises OSError if the link ends first."""
    size, rank = _HEADER.unpack(_read(link, _HEADER.size))
    if size > most_bytes:
        raise ConnectionError("the message is too long")
    return Frame(rank, _read(link, size))


def send(link: socket.socket, rank: int, message: object) -> None:
    link.sendall(framed(rank, encode(message)))


def _read(link: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        parts.append(link.recv(min(size, 2**22), socket.MSG_WAITALL))
        if not parts[-1]:
            raise ConnectionResetError("the link has ended")
        size -= len(parts[-1])
    return b"".join(parts)
