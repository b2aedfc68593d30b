"""What makes a large body safe to parse.

A parser holds the GIL, and so stops every stream, for as long as it makes objects. A body may therefore have only so
many values, apart from its lists of token ids, which are parsed a slice at a time.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from monoserve.core.errors import InvalidRequest

MAX_VALUES = 2**18
_SLICE = 2**18  # bytes
_BYTES_BY_SIGN = {b",": 64, b":": 128, b"[": 128, b"{": 192}  # of the objects that each sign stands for


def parsed_size(data: bytes) -> int:
    """The memory that it may take once parsed. Signs within strings count too, since a string may hold JSON."""
    size = 0
    for piece in _slices(data):
        size += sum(piece.count(sign) * each for sign, each in _BYTES_BY_SIGN.items())
    # One wide character makes a whole string take four bytes for each.
    return size + len(data) * (1 if data.isascii() and b"\\u" not in data else 4)


def decode_object(data: bytes) -> dict[str, Any]:
    if len(data) <= MAX_VALUES:
        return msgspec.json.decode(data, type=dict[str, Any])
    count = _count_values(data)
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    numbers = {name: text for name in ("prompt", "tokens") if _is_numbers(text := bytes(fields.get(name, b"")))}
    _check_count(count - sum(piece.count(b",") for text in numbers.values() for piece in _slices(text)))
    return {
        name: _decode_numbers(numbers[name]) if name in numbers else msgspec.json.decode(text)
        for name, text in fields.items()
    }


def check_values(data: bytes) -> None:
    if len(data) > MAX_VALUES:
        _check_count(_count_values(data))


def _count_values(data: bytes) -> int:
    """Stops at once if there are too many keys, objects or arrays."""
    commas = containers = keys = 0
    for signs in _outside_strings(data):
        commas, keys = commas + signs.count(b","), keys + signs.count(b":")
        containers += signs.count(b"[") + signs.count(b"{")
        _check_count(max(keys, containers))
    return commas + containers


def _check_count(count: int) -> None:
    if count > MAX_VALUES:
        raise InvalidRequest(f"the body has over {MAX_VALUES:,} JSON values, apart from token ids; split the request")


def _slices(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _SLICE] for start in range(0, len(data), _SLICE))


def _outside_strings(data: bytes) -> Iterator[bytes]:
    is_inside, backslash = False, b""  # where the slice before has left off
    for piece in _slices(data):
        piece = (backslash + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = piece.split(b'"')
        yield b"".join(parts[is_inside::2])
        is_inside, backslash = is_inside != (len(parts) % 2 == 0), b"\\" * piece.endswith(b"\\")


def _is_numbers(text: bytes) -> bool:
    return text.startswith(b"[") and b'"' not in text and b"{" not in text


def _decode_numbers(text: bytes) -> Any:
    """Of lists that hold no string and no object. Each slice ends at a comma, and gets the brackets that it lacks."""
    found: list[Any] = []
    start = depth = 0
    while start < len(text):
        end = comma if (comma := text.find(b",", start + _SLICE)) > 0 else len(text)
        piece = text[start:end]
        depth_after = depth + piece.count(b"[") - piece.count(b"]")
        whole, more = found, msgspec.json.decode(b"[" * (depth + 1) + piece + b"]" * (depth_after + 1))
        for _ in range(depth):  # the first list at each level continues the last one so far
            unfinished = whole[-1]
            whole += more[1:]
            whole, more = unfinished, more[0]
        whole += more
        start, depth = end + 1, depth_after
    return found[0]
