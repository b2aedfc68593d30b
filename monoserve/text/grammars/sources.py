"""From what a request asks of its text to one of llguidance's grammars."""

import json
from collections.abc import Iterator
from typing import Any

import llguidance
import msgspec

from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import StructuredOutputsParams

Source = dict[str, Any]  # {"json_schema": ...} or {"lark_grammar": ...}

MAX_SCHEMA_DEPTH = 64
MAX_GRAMMAR_BYTES = 2**20

# Room for indented JSON. Without a bound, a model that wants to say something else pads until its tokens run out.
_WHITESPACE = r"\x20|\n\x20{0,64}|\n\t{1,16}"
_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")


def source_of(asked: StructuredOutputsParams, field: str, compact: bool) -> Source:
    """`compact` is the server's default for disable_any_whitespace."""
    if asked.structural_tag is not None:
        raise InvalidRequest(f"{field}.structural_tag is not supported; use strict tools or a grammar", field)
    if sum(getattr(asked, kind) not in (None, False) for kind in _KINDS) != 1:
        raise InvalidRequest(f"{field} needs exactly one of {', '.join(_KINDS)}", field)
    if asked.choice is not None:
        if not asked.choice:
            raise InvalidRequest(f"{field}.choice is empty; list at least one text", field)
        texts = (json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") for text in asked.choice)
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(texts)}  # a rule takes 2,000 at most
    if asked.regex is not None:
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(asked.regex, use_ascii='d') or '(?:)'}/"}
    if asked.grammar is not None:
        return _grammar_source(asked.grammar, field)
    schema = _read_schema({"type": "object"} if asked.json is None else asked.json, field)
    if asked.disable_additional_properties:
        for part in _subschemas(schema, field):
            if "properties" in part:
                part.setdefault("additionalProperties", False)
    if asked.disable_any_whitespace is not None:
        compact = asked.disable_any_whitespace
    return json_source(schema, field, asked.whitespace_pattern or ("" if compact else None))


def json_source(schema: Any, field: str, whitespace: str | None = None) -> Source:
    """`whitespace` is a regex for what may stand between two of JSON's tokens; empty for nothing."""
    if not isinstance(schema, dict):
        raise InvalidRequest(f"a schema in {field} must be a JSON object", field)
    for part in _subschemas(schema, field):
        # llguidance would count a key that is written twice as two.
        least, required = part.get("minProperties"), part.get("required")
        if isinstance(least, int) and least > max(1, len(required) if isinstance(required, list) else 0):
            raise InvalidRequest(f"minProperties in {field} cannot be enforced; list the keys in `required`", field)
    # These replace any that the schema brings, since some of llguidance's options make a grammar weaker.
    options = {"whitespace_flexible": False} if whitespace == "" else {"whitespace_pattern": whitespace or _WHITESPACE}
    return {"json_schema": schema | {"x-guidance": options}}


def check_size(size: int, field: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"{field} makes a grammar over the limit of {MAX_GRAMMAR_BYTES // 2**20} MiB", field)


def _grammar_source(text: str, field: str) -> Source:
    check_size(len(text), field)
    try:
        return {"lark_grammar": llguidance.grammar_from("grammar", text)}
    except ValueError as error:
        raise InvalidRequest(f"{field}.grammar is neither Lark nor GBNF: {str(error)[:500]}", field) from None


def _read_schema(schema: dict[str, Any] | str, field: str) -> Any:
    """A copy."""
    try:
        return msgspec.json.decode(schema if isinstance(schema, str) else msgspec.json.encode(schema))
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"the schema in {field} is not JSON: {error}", field) from None


def _subschemas(schema: Any, field: str) -> Iterator[dict[str, Any]]:
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        if not (parts := [part for part in level if isinstance(part, dict)]):
            return
        yield from parts
        level = []
        for key, value in (item for part in parts for item in part.items()):
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                level += value.values()
            elif key in _SCHEMAS:
                level += value if isinstance(value, list) else [value]
    raise InvalidRequest(f"the schema in {field} is over the limit of {MAX_SCHEMA_DEPTH} levels; flatten it", field)
