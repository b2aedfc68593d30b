"""Log entries that quoted text cannot forge."""

import logging


class Formatter(logging.Formatter):
    """Formats log entries so that quoted text cannot forge one: later lines are indented, and control characters
    escaped.
    """

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(_printable, super().format(record).split("\n")))


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
