"""The log's two formats, and their set-up. Only the commands set logging up: a program that uses `LLM` keeps its own.

A record may carry `extra={"fields": {...}}`. Those become `name=value` pairs in a text line, and keys in a JSON line.
"""

import json
import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler

_ours = logging.getLogger("monoserve")
_WORD = re.compile(r"[\w/{}:.,+-]+", re.ASCII)


class _Formatter(logging.Formatter):
    converter = staticmethod(time.gmtime)
    default_time_format = "%Y-%m-%dT%H:%M:%S"
    default_msec_format = "%s.%03dZ"


class TextFormatter(_Formatter):
    """Indents later lines and escapes control characters, so that quoted text cannot forge an entry."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        source = "" if record.name.partition(".")[0] == _ours.name else f"{record.name}: "
        fields = "".join(f" {name}={_quoted(value)}" for name, value in getattr(record, "fields", {}).items())
        return f"{self.formatTime(record)} {record.levelname} {source}{record.message}{fields}"

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(_printable, super().format(record).split("\n")))


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": self.formatTime(record), "level": record.levelname, "logger": record.name}
        entry |= {"message": record.getMessage(), **getattr(record, "fields", {})}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)  # which is ASCII, so no reader finds a line break in it


def _quoted(value: object) -> str:
    return text if _WORD.fullmatch(text := str(value)) else json.dumps(text)


def _printable(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def configure(log_format: str, level: str) -> None:
    """Sends monoserve's records to stderr, with the libraries' warnings and any exception that ends the process."""
    handler, root = logging.StreamHandler(), logging.getLogger()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    root.addHandler(handler)
    _ours.setLevel(level.upper())
    root.setLevel(max(_ours.level, logging.WARNING))
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: _ours.critical("The process has failed", exc_info=error)


def take_over(library: str) -> None:
    """Removes the handler that a library has given itself, if `configure` has run. It would repeat each record."""
    if any(isinstance(handler.formatter, _Formatter) for handler in logging.getLogger().handlers):
        logging.getLogger(library).handlers.clear()


@contextmanager
def held_back() -> Iterator[None]:
    """Delays monoserve's records until the block ends. Reading the flags logs notes before the format is known."""
    _ours.addHandler(held := BufferingHandler(sys.maxsize))
    try:
        yield
    finally:
        _ours.removeHandler(held)
        for record in held.buffer:
            if _ours.isEnabledFor(record.levelno):
                _ours.handle(record)
