"""Scans streamed JSON. The functions find where a value ends, and pass it on even if it is not valid."""

import json
import re
from collections.abc import Container

from monoserve.text.replies.scanner import Scanner, Sink, Wait

_IN_STRING = {mark: re.compile(rf"[^{mark}\\]*") for mark in "\"'"}
_BETWEEN = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4})', re.I)
_ENCODER = json.JSONEncoder(ensure_ascii=False)  # json.dumps would build one for every token
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


def quote(text: str) -> str:
    return _ENCODER.encode(text)


def is_json_object(text: str) -> bool:
    try:
        # Accepts integers of any length, but not NaN.
        return isinstance(json.loads(text, parse_int=float, parse_constant=int), dict)
    except (ValueError, RecursionError):
        return False


def read_call(scanner: Scanner, known: Container[str] | None = None) -> Wait[bool]:
    """Parses {"name": ..., "arguments": ...}, and returns whether it was a call.

    If no marker announced the call, `known` holds the quoted names of the tools, and parsing stops early for any other
    object.
    """
    name: str | None = None
    early: list[str] = []  # arguments that came before the name
    begun = False
    more = yield from scanner.accept("{")
    while more:
        key = (yield from _read_word(scanner))[1:-1]
        if not key or (known is not None and not begun and key not in _CALL_KEYS):
            return begun
        yield from scanner.space()
        if not (yield from scanner.accept(":")):
            return begun
        yield from scanner.space()
        if key == "name" and name is None:
            word = yield from _read_word(scanner)
            name = _unquote(word)
            if not name or (known is not None and word not in known):
                return False
        elif key not in _ARGUMENT_KEYS or begun:
            yield from read_value(scanner, lambda _: None)
        elif not (yield from scanner.sees("{", "[", '"', "null")):
            return False
        elif name is None:
            early.clear()
            yield from read_arguments(scanner, early.append)
        else:
            scanner.call(name)
            yield from read_arguments(scanner, scanner.arguments)
            scanner.settle()
            begun = True
        yield from scanner.space()
        more = yield from scanner.accept(",", "}")
        if name and not begun and (early or more == "}"):
            scanner.call(name)
            scanner.arguments("".join(early or ["{}"]))
            scanner.settle()
            begun = True
        if more == "}":
            if begun:
                scanner.settle()
            break
    return begun


def read_arguments(scanner: Scanner, sink: Sink) -> Wait[None]:
    """Passes a call's arguments to `sink`, decoding them first if they are given as a JSON string."""
    if (yield from scanner.accept("null", '""')):
        sink("{}")
    elif (yield from scanner.accept('"')):
        yield from read_string(scanner, sink, decode=True)
    else:
        yield from read_value(scanner, sink)


def read_value(scanner: Scanner, sink: Sink) -> Wait[None]:
    """Passes one JSON value to `sink` as written. An unclosed value ends at a `<`, where a closing marker may begin."""
    if not (yield from scanner.sees('"', "{", "[")):
        yield from scanner.stream(_SCALAR, sink)
        return
    depth = 0
    while sign := (yield from scanner.accept('"', "{", "[", "}", "]")):
        sink(sign)
        if sign != '"':
            depth += 1 if sign in "{[" else -1
        elif (yield from read_string(scanner, sink, decode=False)):
            sink('"')
        if depth == 0:
            return
        yield from scanner.stream(_BETWEEN, sink)


def _read_word(scanner: Scanner) -> Wait[str]:
    """Returns the next string with its quotes, or "" if no complete string comes next."""
    yield from scanner.space()
    pieces: list[str] = []
    if (yield from scanner.accept('"')) and (yield from read_string(scanner, pieces.append, decode=False)):
        return f'"{"".join(pieces)}"'
    return ""


def read_string(scanner: Scanner, sink: Sink, decode: bool, mark: str = '"') -> Wait[bool]:
    """Reads a string after its opening quote, which is `mark`, and returns whether the closing quote came."""
    while True:
        yield from scanner.stream(_IN_STRING[mark], sink)
        if not (yield from scanner.sees("\\")):
            return bool((yield from scanner.accept(mark)))
        ahead = yield from scanner.peek(2)
        if decode and ahead == "\\u":
            ahead = yield from scanner.peek(6)
            if not _ESCAPE.match(ahead):
                ahead = yield from scanner.peek(12)
        # Half a surrogate pair stays an escape, since it could not be sent as UTF-8.
        escape = scanner.take(match.end() if (match := _ESCAPE.match(ahead)) else 2)
        decoded = decode and (mark if escape[1:] == mark else _unquote(f'"{escape}"'))
        sink(decoded or escape)


def _unquote(word: str) -> str:
    """Returns the text of a JSON string, or "" if the string is invalid."""
    try:
        text: str = json.loads(word)
        text.encode()
    except ValueError:
        return ""
    return text
