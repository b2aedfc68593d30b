"""Reading the small files that users supply, with errors that name the file."""

import io
import json
from pathlib import Path
from typing import Any

from monoserve.core.errors import StartupError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """Without a BOM, and with every line ending in a plain newline."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path} is not UTF-8 text: line {line}; save it as UTF-8") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(f"{path} is not valid JSON: line {error.lineno}: {error.msg}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
