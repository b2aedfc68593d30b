"""Scans streamed JSON. The functions find where a value ends, and pass it on even if it is not valid."""

import json
import re
from collections.abc import Container

from monoserve.text.replies.feed import Feed, Sink, Wait

_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4})', re.I)
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_json_object(text: str) -> bool:
    try:
        # Accepts integers of any length, but not NaN.
        return isinstance(json.loads(text, parse_int=float, parse_constant=int), dict)
    except (ValueError, RecursionError):
        return False


def read_call(feed: Feed, known: Container[str] | None = None) -> Wait[bool]:
    """Parses {"name": ..., "arguments": ...}, and returns whether it was a call.

    If no marker announced the call, `known` holds the quoted names of the tools, and parsing stops early for any other
    object.
    """
    name: str | None = None
    early: list[str] = []  # arguments that came before the name
    begun = False
    more = yield from feed.accept("{")
    while more:
        key = (yield from _read_word(feed))[1:-1]
        if not key or (known is not None and not begun and key not in _CALL_KEYS):
            return begun
        yield from feed.space()
        if not (yield from feed.accept(":")):
            return begun
        yield from feed.space()
        if key == "name" and name is None:
            word = yield from _read_word(feed)
            name = _unquote(word)
            if not name or (known is not None and word not in known):
                return False
        elif key not in _ARGUMENT_KEYS or begun:
            yield from read_value(feed, lambda _: None)
        elif not (yield from feed.sees("{", "[", '"', "null")):
            return False
        elif name is None:
            early.clear()
            yield from read_arguments(feed, early.append)
        else:
            feed.call(name)
            yield from read_arguments(feed, feed.arguments)
            feed.settle()
            begun = True
        yield from feed.space()
        more = yield from feed.accept(",", "}")
        if name and not begun and (early or more == "}"):
            feed.call(name)
            feed.arguments("".join(early or ["{}"]))
            feed.settle()
            begun = True
        if more == "}":
            if begun:
                feed.settle()
            break
    return begun


def read_arguments(feed: Feed, sink: Sink) -> Wait[None]:
    """Passes a call's arguments to `sink`, decoding them first if they are given as a JSON string."""
    if (yield from feed.accept("null", '""')):
        sink("{}")
    elif (yield from feed.accept('"')):
        yield from _read_string(feed, sink, decode=True)
    else:
        yield from read_value(feed, sink)


def read_value(feed: Feed, sink: Sink) -> Wait[None]:
    """Passes one JSON value to `sink` as written. An unclosed value ends at a `<`, where a closing marker may begin."""
    if not (yield from feed.sees('"', "{", "[")):
        yield from feed.stream(_SCALAR, sink)
        return
    depth = 0
    while sign := (yield from feed.accept('"', "{", "[", "}", "]")):
        sink(sign)
        if sign != '"':
            depth += 1 if sign in "{[" else -1
        elif (yield from _read_string(feed, sink, decode=False)):
            sink('"')
        if depth == 0:
            return
        yield from feed.stream(_BETWEEN, sink)


def _read_word(feed: Feed) -> Wait[str]:
    """Returns the next string with its quotes, or "" if no complete string comes next."""
    yield from feed.space()
    pieces: list[str] = []
    if (yield from feed.accept('"')) and (yield from _read_string(feed, pieces.append, decode=False)):
        return f'"{"".join(pieces)}"'
    return ""


def _read_string(feed: Feed, sink: Sink, decode: bool) -> Wait[bool]:
    """Reads a string after its opening quote, and returns whether the closing quote came."""
    while True:
        yield from feed.stream(_IN_STRING, sink)
        if not (yield from feed.sees("\\")):
            return bool((yield from feed.accept('"')))
        ahead = yield from feed.peek(2)
        if decode and ahead == "\\u":
            ahead = yield from feed.peek(6)
            if not _ESCAPE.match(ahead):
                ahead = yield from feed.peek(12)
        # Half a surrogate pair stays an escape, since it could not be sent as UTF-8.
        escape = feed.take(match.end() if (match := _ESCAPE.match(ahead)) else 2)
        sink((decode and _unquote(f'"{escape}"')) or escape)


def _unquote(word: str) -> str:
    """Returns the text of a JSON string, or "" if the string is invalid."""
    try:
        text: str = json.loads(word)
        text.encode()
    except ValueError:
        return ""
    return text
