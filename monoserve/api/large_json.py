"""Parses large JSON bodies without blocking the event loop for long.

A parser holds the GIL while it creates objects, which stalls every stream. So the number of values in a body is
limited. Lists of token ids are exempt, because they are parsed into arrays one slice at a time.
"""

import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from monoserve.core.errors import InvalidRequest

MAX_VALUES = 2**18
_SLICE = 2**15  # bytes; the event loop may have to wait for one slice before each of its callbacks
_TINY, _MAX_GROWTH = 2048, 32  # a body this small is not scanned; the worst case is assumed
_LONG_CALL_S = 0.01
_BYTES_BY_DELIMITER = {b",": 64, b":": 128, b"[": 128, b"{": 192}  # memory of the objects that each delimiter implies


class TokenIds(NamedTuple):
    """Validated token ids, as one array or a list of arrays."""

    packed: Sequence[Any]
    num_commas: int


def parsed_size(data: bytes) -> int:
    """Returns an upper bound on the memory that JSON takes once parsed.

    Delimiters inside strings count too, because a string may hold JSON.
    """
    if len(data) <= _TINY:
        return _MAX_GROWTH * len(data)
    size, is_narrow = 0, True
    for piece in _slices(data):
        size += sum(piece.count(delimiter) * each for delimiter, each in _BYTES_BY_DELIMITER.items())
        is_narrow = is_narrow and piece.isascii() and b"\\u" not in piece and not piece.endswith(b"\\")
    # One wide character makes Python store the whole string with four bytes a character.
    return size + len(data) * (1 if is_narrow else 4)


def count_brackets(data: bytes) -> int:
    return sum(map(count_brackets, _slices(data))) if len(data) > _SLICE else data.count(b"[") + data.count(b"{")


def decode_object(data: bytes) -> dict[str, Any]:
    """Decodes a JSON object. In a large body, lists of token ids are returned as `TokenIds`."""
    if len(data) <= MAX_VALUES:
        return msgspec.json.decode(data, type=dict[str, Any])
    count = _count_values(data)
    with yielding_gil():
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    ids = {
        name: found
        for name in ("prompt", "tokens")
        if (found := _token_ids(fields.get(name, msgspec.Raw()), name == "prompt"))
    }
    _check_count(count - sum(each.num_commas for each in ids.values()))
    with yielding_gil():
        return {name: ids.get(name) or _decode_field(text) for name, text in fields.items()}


def _decode_field(text: msgspec.Raw) -> Any:
    """Decodes one field. A long array, such as the messages, is decoded one item at a time."""
    if len(text) <= _SLICE or not _is_array(text):
        return msgspec.json.decode(text)
    return [msgspec.json.decode(item) for item in msgspec.json.decode(text, type=list[msgspec.Raw])]


def _is_array(text: msgspec.Raw) -> bool:
    return bytes(memoryview(text)[:1]) == b"["


@contextmanager
def yielding_gil() -> Iterator[None]:
    """Sleeps after a long call that held the GIL.

    The event loop needs the GIL many times for one request, and without this pause it would also have to wait through
    the next long call.
    """
    started = time.thread_time()
    yield
    if (seconds := time.thread_time() - started) > _LONG_CALL_S:
        time.sleep(seconds / 2)


def check_values(data: bytes) -> None:
    if len(data) > MAX_VALUES:
        _check_count(_count_values(data))


def _count_values(data: bytes) -> int:
    """Counts the values in JSON text. Raises as soon as there are too many keys, objects or arrays."""
    commas = containers = keys = 0
    for delimiters in _outside_strings(data):
        commas, keys = commas + delimiters.count(b","), keys + delimiters.count(b":")
        containers += delimiters.count(b"[") + delimiters.count(b"{")
        _check_count(max(keys, containers))
    return commas + containers


def _check_count(count: int) -> None:
    if count > MAX_VALUES:
        raise InvalidRequest(f"the body has over {MAX_VALUES:,} JSON values, apart from token ids; split the request")


def _slices(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _SLICE] for start in range(0, len(data), _SLICE))


def _outside_strings(data: bytes) -> Iterator[bytes]:
    is_inside, backslash = False, b""  # the state at the end of the previous slice
    for piece in _slices(data):
        piece = (backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = piece.split(b'"')
        yield b"".join(parts[is_inside::2])
        is_inside, backslash = is_inside != (len(parts) % 2 == 0), b"\\" * piece.endswith(b"\\")


def _token_ids(raw: msgspec.Raw, may_nest: bool) -> TokenIds | None:
    """Packs a list of token ids, or a list of such lists if `may_nest`. Returns None for any other value."""
    if not _is_array(raw) or b'"' in (text := bytes(memoryview(raw)[1:-1])) or b"{" in text:
        return None
    try:
        if b"[" not in text:
            ids = _pack(text)
            return TokenIds(ids, max(len(ids) - 1, 0))
        if not may_nest:
            return None
        *rows, rest = (part.partition(b"[") for part in text.split(b"]"))
        if any(before.strip() not in (b"", b",") for before, _, _ in [*rows, rest]) or not all(row[1] for row in rows):
            return None
        lists = [_pack(row[2]) for row in rows]
        return TokenIds(lists, sum(max(len(ids), 1) for ids in lists) - 1)
    except (msgspec.DecodeError, OverflowError):
        return None


def _pack(numbers: bytes) -> "array[int]":
    ids, start = array("i"), 0
    while start < len(numbers):
        end = comma if (comma := numbers.find(b",", start + _SLICE)) > 0 else len(numbers)
        ids.fromlist(msgspec.json.decode(b"[%b]" % numbers[start:end], type=list[int], strict=False))
        start = end + 1
    return ids
