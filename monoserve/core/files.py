"""Reading the small files that users supply, with errors that name the file and the line."""

import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from monoserve.core.errors import StartupError


class Entry(NamedTuple):
    key: str
    line: int
    value: Any
    as_written: Any  # with every scalar left as text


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


def read_yaml(path: Path) -> list[Entry]:
    """The entries of its one mapping."""
    text = re.sub(r"(?m)^ *\t[ \t]*$", "", read_text(path))  # the parser refuses a blank line with a tab in it
    entries, line = [], 1
    try:
        typed, plain = yaml.SafeLoader(text), yaml.BaseLoader("")
        root = typed.get_single_node()
        if root is None or root.value == "":
            return []
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must hold lines of `flag-name: value`; see line {root.start_mark.line + 1}")
        typed.flatten_mapping(root)
        for key, node in root.value:
            line = key.start_mark.line + 1
            entries.append(Entry(str(key.value), line, typed.construct_document(node), plain.construct_document(node)))
        return entries
    except yaml.MarkedYAMLError as error:
        # A quote or bracket that is left open is only noticed further down.
        marks = [(error.context_mark, error.context), (error.problem_mark, error.problem)]
        problem = "; ".join(f"line {mark.line + 1}: {what}" for mark, what in marks if mark)
    except yaml.reader.ReaderError as error:
        line += text.count("\n", 0, error.position)
        problem = f"line {line}: {error.reason}"
    except ValueError as error:  # something that looks like a date or a number, and is none
        problem = f"line {line}: {error}; put the value in quotes"
    except (LookupError, AttributeError):  # the parser trusts a tag such as !!bool
        problem = f"line {line}: the value does not fit its tag; remove the tag"
    raise StartupError(f"{path} is not valid YAML: {problem}")
