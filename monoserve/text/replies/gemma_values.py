"""Translates the arguments of a Gemma 4 call into JSON as they stream.

They differ from JSON in two ways: keys have no quotes, and a string stands between two QUOTE markers with nothing
escaped. The model also slips into JSON's and Python's spellings, and a grammar falls back on JSON, so any key or value
may be written in those too.
"""

import re

from monoserve.text.replies.json_text import quote, read_string
from monoserve.text.replies.scanner import SPACE, Scanner, Sink, Wait

QUOTE = '<|"|>'
NOT_IN_KEY = r":=,<{}\[\]\n"  # the body of a character class
_QUOTES = (QUOTE, '"', "'")
_KEY = re.compile(f"[^{NOT_IN_KEY}]*")
_WORD = re.compile(r"[^,<{}\[\]\n]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON = {"None": "null", "True": "true", "False": "false"}  # the first templates show the model None
_CLOSERS = {"{": "}", "[": "]"}


def read_object(scanner: Scanner) -> Wait[None]:
    """Emits the object that comes next as a call's arguments, and settles what it understands.

    It stops at the first text that does not fit, and leaves the JSON open, so that a broken call never looks complete.
    """
    closers: list[str] = []  # a list and not recursion, because the model chooses the depth
    while True:
        if opener := (yield from scanner.accept(*_CLOSERS)):
            closers.append(_CLOSERS[opener])
            _emit(scanner, opener)
        elif not (yield from _read_scalar(scanner)):
            return
        separator = "" if opener else ", "
        while True:
            yield from scanner.space()
            has_comma = yield from scanner.accept(",")
            yield from scanner.space()
            if not (yield from scanner.accept(closers[-1])):
                break
            _emit(scanner, closers.pop())
            if not closers:
                return
            separator = ", "
        if separator and not has_comma:
            return
        if closers[-1] == "]":
            _emit(scanner, separator)
        elif (key := (yield from _read_key(scanner))) is None:
            return
        else:
            _emit(scanner, f"{separator}{quote(key)}: ")
            yield from scanner.space()


def _emit(scanner: Scanner, text: str) -> None:
    scanner.arguments(text)
    scanner.settle()


def _read_key(scanner: Scanner) -> Wait[str | None]:
    """Takes a key and the sign after it. Returns None if either is missing."""
    pieces: list[str] = []
    if mark := (yield from scanner.accept(*_QUOTES)):
        yield from _read_quoted(scanner, mark, pieces.append)
        yield from scanner.space()
    else:
        pieces.append((yield from scanner.collect(_KEY)).rstrip(SPACE))
    return "".join(pieces) if (yield from scanner.accept(":", "=")) else None


def _read_scalar(scanner: Scanner) -> Wait[bool]:
    """Emits a value that is neither an object nor an array, and returns whether there was a whole one."""
    if mark := (yield from scanner.accept(*_QUOTES)):
        scanner.arguments('"')
        is_closed = yield from _read_quoted(scanner, mark, lambda piece: scanner.arguments(quote(piece)[1:-1]))
        _emit(scanner, '"' if is_closed else "")
        return is_closed
    if not (word := (yield from scanner.collect(_WORD)).rstrip(SPACE)):
        return False
    is_whole = bool((yield from scanner.peek()))
    word = _PYTHON.get(word, word)
    _emit(scanner, quote(word) if is_whole and not _SCALAR.fullmatch(word) else word)
    return is_whole


def _read_quoted(scanner: Scanner, mark: str, sink: Sink) -> Wait[bool]:
    """Passes a string's text to `sink`, from after its opening `mark`. Returns whether the closing one came."""
    if mark != QUOTE:
        return (yield from read_string(scanner, sink, decode=True, mark=mark))
    yield from scanner.until((QUOTE,), sink)
    return bool((yield from scanner.accept(QUOTE)))
