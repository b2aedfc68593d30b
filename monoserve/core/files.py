"""Reads the small files that users supply, with errors that name the file and the line."""

import io
import json
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from monoserve.core.errors import StartupError

# Text pasted from a web page or a word processor contains these characters, which YAML treats as letters.
_ODD_SPACE = re.compile("[\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]")
_CURLY_QUOTES = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")
_KEY_WITHOUT_SPACE = re.compile(r"(?m)^[\w.-]+(:\S|\uff1a)")


class Entry(NamedTuple):
    key: str
    line: int
    value: Any
    as_written: Any  # the same value with every scalar left as text


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """Returns a UTF-8 file's text, without a BOM and with line endings normalised to newlines."""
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
    """Returns the entries of a YAML file that holds one mapping.

    It walks the parser's nodes, because `yaml.safe_load` keeps neither an entry's line nor its text as written.
    """
    text = re.sub(r"(?m)^ *\t[ \t]*$", "", read_text(path))  # the parser refuses a blank line with a tab in it
    _check_typography(path, text)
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
        # The parser notices an unclosed quote or bracket only on a later line, so report both places.
        marks = [(error.context_mark, error.context), (error.problem_mark, error.problem)]
        problem = "; ".join(f"line {mark.line + 1}: {what}" for mark, what in marks if mark)
        place = error.problem_mark.index if error.problem_mark else 0
        if text[place : place + 1] == "\t":
            problem = f"line {_line_at(text, place)} has a tab; use spaces"
        elif (key := _KEY_WITHOUT_SPACE.search(text)) and key.start() <= place:  # the parser blames a later line
            problem = f"line {_line_at(text, key.start())} needs a plain colon and a space after its key"
    except yaml.reader.ReaderError as error:
        problem = f"line {_line_at(text, error.position)}: {error.reason}"
    except ValueError as error:  # the value looks like a date or a number, but is not a valid one
        problem = f"line {line}: {error}; put the value in quotes"
    except (LookupError, AttributeError):  # the parser trusts a tag such as !!bool
        problem = f"line {line}: the value does not fit its tag; remove the tag"
    raise StartupError(f"{path} is not valid YAML: {problem}")


def _check_typography(path: Path, text: str) -> None:
    """Refuses characters that only look like YAML's spaces and quotes. Inside a value or a comment they are allowed."""
    end = 0
    with suppress(yaml.YAMLError):  # `read_yaml` reports syntax errors
        for token in yaml.scan(_ODD_SPACE.sub(" ", text), yaml.SafeLoader):
            assert token.start_mark and token.end_mark  # only a token that the scanner did not make lacks them
            start = token.start_mark.index
            between = re.sub("#.*", lambda comment: " " * len(comment[0]), text[end:start])
            if odd := _ODD_SPACE.search(between):
                name, line = unicodedata.name(odd[0]).lower(), _line_at(text, end + odd.start())
                raise StartupError(f"{path}, line {line}: there is a {name} (U+{ord(odd[0]):04X}); type a plain space")
            if isinstance(token, yaml.ScalarToken) and token.plain and _CURLY_QUOTES.fullmatch(token.value):
                raise StartupError(f"{path}, line {_line_at(text, start)}: the quotes are curly; type straight ones")
            end = max(end, token.end_mark.index)


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
