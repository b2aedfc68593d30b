"""Encodes JSON replies and server-sent events: in one call if they are small, and otherwise in pieces."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from aiohttp import web

Json = dict[str, Any]
T = TypeVar("T")

TOKEN_ID_BYTES = 8  # the most that one token id takes in a reply

_LINE_ENDS = re.compile(b"\xc2\x85|\xe2\x80[\xa8\xa9]")  # JSON allows them, but some clients split lines at them
GAP = msgspec.Raw(b"\0")  # marks a place in encoded JSON, which never holds this byte


class LazyList:
    """A JSON list whose entries are built only while it is encoded, `batch` at a time. Entries may hold lazy lists."""

    __slots__ = ("batch", "convert", "items")  # not a dataclass, which msgspec would encode as an object

    def __init__(self, items: Sequence[Any], convert: Callable[[Any], Any] = int, batch: int = 2**11) -> None:
        self.items, self.convert, self.batch = items, convert, batch

    def batches(self) -> Iterator[list[Any]]:
        for start in range(0, len(self.items), self.batch):
            yield list(map(self.convert, self.items[start : start + self.batch]))


class JoinedList(LazyList):
    """A lazy list each of whose items is converted to a whole batch of entries."""

    __slots__ = ()

    def batches(self) -> Iterator[list[Any]]:
        return filter(None, map(self.convert, self.items))


def joined_list(parts: Sequence[T], convert: Callable[[T], list[Any]]) -> LazyList | list[Any]:
    """Returns a JoinedList, or for a single part its entries, which are quicker to encode."""
    return convert(parts[0]) if len(parts) == 1 else JoinedList(parts, convert)


def _all_entries(lazy: LazyList) -> list[Any]:
    return list(itertools.chain.from_iterable(lazy.batches()))


encode = msgspec.json.Encoder(enc_hook=_all_entries).encode


def json_response(content: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(content), status=status, content_type="application/json")


def event(content: Json) -> bytes:
    """Encodes a server-sent event."""
    return b"data: %b\n\n" % _one_line(encode(content))


def in_event(value: Any) -> bytes:
    """Encodes a value for a gap in an event."""
    return _one_line(encode(value))


def named_event(content: Json) -> bytes:
    return _name_line(content) + event(content)


def pieces(content: Any, inside: slice = slice(None)) -> Iterator[bytes]:
    """Yields the output of `encode` in pieces, holding at most one batch of each lazy list in memory."""
    lists: list[LazyList] = []

    def leave_gap(lazy: LazyList) -> msgspec.Raw:
        lists.append(lazy)
        return GAP

    *heads, tail = msgspec.json.encode(content, enc_hook=leave_gap)[inside].split(bytes(GAP))
    for head, lazy in zip(heads, lists, strict=True):
        yield head + b"["
        for number, batch in enumerate(lazy.batches()):
            if number:
                yield b","
            yield from pieces(batch, inside=slice(1, -1))
        yield b"]"
    yield tail


def event_pieces(content: Json, is_named: bool) -> Iterator[bytes]:
    yield (_name_line(content) if is_named else b"") + b"data: "
    yield from map(_one_line, pieces(content))
    yield b"\n\n"


def _name_line(content: Json) -> bytes:
    return b"event: %b\n" % content["type"].encode()


def _one_line(data: bytes) -> bytes:
    return data if data.isascii() else _LINE_ENDS.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data)
