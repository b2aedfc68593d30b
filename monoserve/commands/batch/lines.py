"""Reads and validates a batch's input file, and tracks which lines are done."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from monoserve.core.errors import StartupError

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")  # as they read in UTF-8 with surrogateescape
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Line(NamedTuple):
    number: int
    custom_id: str | None = None  # unique among the lines
    url: str = ""
    body: bytes = b""
    error_code: str = ""  # set if the line is invalid and cannot be sent
    error_message: str = ""


class Lines:
    """The input's lines, in a temporary database on disk, because there may be millions.

    The file is read only once, so it may be a pipe.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, url, body, code, message)"
        )
        number = 0
        try:
            with path.open(encoding="utf-8", errors="surrogateescape") as file:
                for number, text in enumerate(file, 1):
                    if number == 1 and text.startswith(_UTF16_MARKS):
                        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8")
                    if text := text.lstrip("\ufeff").strip():  # concatenated files have a BOM each
                        self._add(_parse(number, text))
            self._database.commit()
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise StartupError(f"cannot make a working copy of {path}: {error}; set TMPDIR to a roomy folder") from None
        if not self.count:
            raise StartupError(f"{path} is empty; it must have one request on each line")
        self._is_done = bytearray(number + 1)

    def close(self) -> None:
        self._database.close()

    def numbered(self, number: int) -> Line | None:
        return next(self._select("number = ?", number), None)

    def named(self, custom_id: str | None) -> Line | None:
        return next(self._select("custom_id = ?", custom_id), None)

    def mark_done(self, line: Line) -> None:
        self._is_done[line.number] = True

    def is_done(self, line: Line) -> bool:
        return bool(self._is_done[line.number])

    def left(self, *, bad: bool) -> Iterator[Line]:
        return (line for line in self._select("(code != '') = ?", bad) if not self.is_done(line))

    def _select(self, condition: str, value: object) -> Iterator[Line]:
        return map(Line._make, self._database.execute(f"SELECT * FROM lines WHERE {condition}", [value]))

    def _add(self, line: Line) -> None:
        if first := self.named(line.custom_id):
            # The failure omits the id, or a lookup by id could return this failure for the first line.
            message = f"the custom_id {line.custom_id!r} is on line {first.number} already; give each request its own"
            line = Line(line.number, error_code="duplicate_custom_id", error_message=message)
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", line)
        self.count += 1


def _parse(number: int, text: str) -> Line:
    def bad(code: str, message: str, custom_id: str | None = None) -> Line:
        return Line(number, custom_id, error_code=code, error_message=message)

    try:
        fields = msgspec.json.decode(text.encode(), type=dict[str, Any])
        encoded_body = msgspec.json.encode(body := fields.get("body"))
    except UnicodeError:
        return bad("invalid_json_line", "it is not UTF-8 text; save the file as UTF-8")
    except (ValueError, RecursionError) as error:
        return bad("invalid_json_line", *_diagnose(text, error))
    custom_id, url = fields.get("custom_id"), fields.get("url")
    if not isinstance(custom_id, str) or not custom_id:
        return bad("invalid_custom_id", "it needs a custom_id, a string that no other request has")
    if fields.get("method") not in ("POST", None):
        return bad("invalid_method", "the method must be POST", custom_id)
    if url not in _URLS:
        return bad("invalid_url", f"the url must be one of {', '.join(_URLS)}", custom_id)
    if not isinstance(body, dict):
        return bad("invalid_body", "it needs a body, the request as a JSON object", custom_id)
    if _is_true(body.get("stream")):
        return bad("invalid_body", "a batch cannot stream; drop `stream`", custom_id)
    return Line(number, custom_id, url, encoded_body)


def _is_true(value: object) -> bool:
    """Reads a boolean as the routes do, where 1 and "true" are true. The routes refuse values that are not booleans."""
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        return False


def _diagnose(text: str, error: Exception) -> tuple[str, str | None]:
    """Returns why a line is not strict JSON, and its custom_id if Python's more lenient parser can read the line."""
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            name = fields.get("custom_id")
            custom_id = name if name and isinstance(name, str) and not _SURROGATE.search(name) else None
            if half := _SURROGATE.search(json.dumps(fields, ensure_ascii=False)):
                return f"{half[0]!a} is a lone surrogate, or half of a character; complete or remove it", custom_id
            return "it has NaN, Infinity or a number too large for a float; write a finite number", custom_id
    return f"each line must be one whole JSON object: {error}", None
