"""Parses large JSON bodies without blocking the event loop for long.

A parser holds the GIL while it creates objects, which stalls every stream. So the number of values in a body is
limited. Lists of token ids are exempt, because they are parsed into arrays one slice at a time, and slices that
were seen before come from the piece cache. Images in base64 are lifted out first, and decoded one at a time.
"""

import re
import secrets
import struct
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from monoserve.core.errors import InvalidRequest
from monoserve.core.piece_cache import NO_CACHE, PieceCache
from monoserve.core.request import pack_tokens

MAX_VALUES = 2**18
_SLICE = 2**13  # bytes; the event loop may have to wait for one slice before each of its callbacks
_SCANNED_SLICE = 2**18
_TINY, _MAX_GROWTH = 2048, 32  # a body this small is not scanned; the worst case is assumed
_BYTES_PER_ID = 16  # at most, with its comma and any indentation
_LONG_CALL_S = 0.01
_BYTES_BY_DELIMITER = {",": 64, ":": 128, "[": 128, "{": 192}  # memory of the objects that each delimiter implies
_LONG_STRING = 2**14  # bytes
_WORD_START, _BACKSLASH = re.compile(rb"[0-9A-Za-z]|\\?/"), ord("\\")  # a JPEG's base64 begins with a slash
_WIDE_ESCAPE = re.compile(rb"\\u([^0]|0[^0]|00[^0-7])")  # some encoders escape the ASCII + and = of base64
_LIFTED = secrets.token_hex(16)  # with a number after it, this stands for a lifted string. No client can guess it
_ID_LIST = msgspec.json.Decoder(list[int], strict=False)


class TokenIds(NamedTuple):
    """Validated token ids, as one array or a list of arrays."""

    packed: Sequence[Any]
    num_commas: int
    num_bytes: int  # as JSON


class JsonText:
    """Unparsed JSON, and what its delimiters tell of it. Those inside strings count too, as a string may hold JSON."""

    def __init__(self, data: bytes, lifted: Sequence[memoryview] = ()) -> None:
        self.data = data
        self.lifted = lifted  # strings, with their quotes, for which `data` has only stand-ins
        self.lifted_bytes = sum(map(len, lifted))
        self._counts: dict[str, int] = {}

    def without_base64(self) -> "JsonText":
        """Lifts out the long strings of ASCII without spaces, so that no later pass has to read them."""
        if len(self.data) < _LONG_STRING or not (words := [*_long_words(self.data)]):
            return self
        view, rest, done = memoryview(self.data), list[bytes | memoryview](), 0
        for number, word in enumerate(words):
            rest += [view[done : word.start], f'"{_LIFTED}{number}"'.encode()]
            done = word.stop
        return JsonText(b"".join([*rest, view[done:]]), [view[word] for word in words])

    @property
    def counts(self) -> dict[str, int]:
        """Not a `cached_property`: in Python 3.11, that makes the event loop wait while a thread scans another body."""
        if not self._counts:
            codes = np.frombuffer(self.data, np.uint8)
            slices = [codes[start : start + _SCANNED_SLICE] for start in range(0, len(codes), _SCANNED_SLICE)]
            for delimiter in _BYTES_BY_DELIMITER:  # `bytes.count` takes ten times as long
                self._counts[delimiter] = sum(int(np.count_nonzero(each == ord(delimiter))) for each in slices)
        return self._counts

    @property
    def num_brackets(self) -> int:
        if len(self.data) <= _TINY:
            return self.data.count(b"[") + self.data.count(b"{")
        return self.counts["["] + self.counts["{"]

    @property
    def looks_like_ids(self) -> bool:
        """Whether it has the commas of a long list of token ids."""
        return len(self.data) > _TINY and len(self.data) <= _BYTES_PER_ID * self.counts[","]

    @property
    def parsed_size(self) -> int:
        """An upper bound on the memory that it takes once parsed."""
        if len(data := self.data) <= _TINY:
            return _MAX_GROWTH * len(data) + self.lifted_bytes
        has_escapes = b"\\" in data and any(b"\\u" in piece or piece.endswith(b"\\") for piece in _slices(data))
        # One wide character makes Python store the whole string with four bytes a character.
        width = 4 if has_escapes or not data.isascii() else 1
        objects = sum(count * _BYTES_BY_DELIMITER[delimiter] for delimiter, count in self.counts.items())
        return objects + width * len(data) + self.lifted_bytes


def _long_words(data: bytes) -> Iterator[slice]:
    """Finds strings without reading what lies between them. No letter, digit or slash may follow a closing quote, so a
    quote before one either opens a string or is escaped.
    """
    place = _LONG_STRING
    while (end := data.find(b'"', place)) >= 0:
        start = data.rfind(b'"', 0, place)
        is_string = (
            start > 0 and _WORD_START.match(data, start + 1) and _BACKSLASH not in (data[start - 1], data[end - 1])
        )
        if is_string and end - start > _LONG_STRING and _is_word(data, start, end):
            yield slice(start, end + 1)
        place = end + _LONG_STRING


def _is_word(data: bytes, start: int, end: int) -> bool:
    pieces = (data[place : min(place + _SCANNED_SLICE + 4, end)] for place in range(start, end, _SCANNED_SLICE))
    return all(
        b" " not in each and each.isascii() and not (b"\\" in each and _WIDE_ESCAPE.search(each)) for each in pieces
    )


def put_back(value: Any, lifted: Sequence[memoryview]) -> Any:
    """Returns a decoded value with the lifted strings in place of their stand-ins."""
    if type(value) is dict:
        return {put_back(key, lifted): put_back(inner, lifted) for key, inner in value.items()}
    if type(value) is list:
        return [put_back(inner, lifted) for inner in value]
    if type(value) is not str or not value.startswith(_LIFTED):
        return value
    with yielding_gil():
        return msgspec.json.decode(lifted[int(value.removeprefix(_LIFTED))])


def parsed_size(data: bytes) -> int:
    return JsonText(data).parsed_size


def decode_object(text: JsonText, cache: PieceCache = NO_CACHE) -> dict[str, Any]:
    """Decodes a JSON object. Long lists of token ids are returned as `TokenIds`.

    `cache` is the tenant's scope, within which the object's own `cache_salt` chooses one.
    """
    is_large = len(data := text.data) > MAX_VALUES
    if not (is_large or text.looks_like_ids):
        return msgspec.json.decode(data, type=dict[str, Any])
    count = _count_values(data) if is_large and sum(text.counts.values()) > MAX_VALUES else 0
    with yielding_gil():
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    cache = cache.within(b"ids" + bytes(fields.get("cache_salt", b"")))
    ids = {
        "prompt": _token_ids(fields.get("prompt", msgspec.Raw()), cache, may_nest=True),
        "token_ids": _token_ids(fields.get("token_ids", msgspec.Raw()), cache, may_nest=False),
        "tokens": _token_ids(fields.get("tokens", msgspec.Raw()), NO_CACHE, may_nest=False),
    }
    count -= min(bytes(fields.get("allowed_token_ids", b"")).count(b","), MAX_VALUES)  # Gemma has so many tokens
    _check_count(count - sum(each.num_commas for each in ids.values() if each))
    with yielding_gil():
        return {name: ids.get(name) or _decode_field(raw) for name, raw in fields.items()}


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


def _token_ids(raw: msgspec.Raw, cache: PieceCache, may_nest: bool) -> TokenIds | None:
    """Packs a list of token ids, or a list of such lists if `may_nest`. Returns None for any other value."""
    if not _is_array(raw) or b'"' in (text := bytes(memoryview(raw)[1:-1])) or b"{" in text:
        return None
    try:
        if b"[" not in text:
            ids = _pack(text, cache)
            return TokenIds(ids, max(len(ids) - 1, 0), len(text))
        if not may_nest:
            return None
        *rows, rest = (part.partition(b"[") for part in text.split(b"]"))
        if any(before.strip() not in (b"", b",") for before, _, _ in [*rows, rest]) or not all(row[1] for row in rows):
            return None
        lists = [_pack(row[2], cache) for row in rows]
        return TokenIds(lists, sum(max(len(ids), 1) for ids in lists) - 1, len(text))
    except (msgspec.DecodeError, struct.error):
        return None


def _pack(numbers: bytes, cache: PieceCache) -> "array[int]":
    """Lists that begin alike are cut alike, so they share all pieces before their first difference."""
    ids, start = array("i"), 0
    while (end := numbers.find(b",", start + _SLICE)) > 0:
        piece, start = numbers[start:end], end + 1
        ids += cache.tokens([piece], len(ids), partial(map, _parse_ids))[0]
    ids += _parse_ids(numbers[start:])
    return ids


def _parse_ids(numbers: bytes) -> "array[int]":
    return pack_tokens(_ID_LIST.decode(b"[%b]" % numbers))
