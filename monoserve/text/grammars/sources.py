"""Turns a request's structured output parameters into an llguidance grammar."""

import json
from typing import Any

import llguidance

from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import StructuredOutputsParams
from monoserve.text.grammars.rewrite import MAX_BYTES, rewrite
from monoserve.text.grammars.schemas import ORIGIN, Origin, Schema
from monoserve.text.grammars.trial import MAY_BE_GBNF

Source = dict[str, Any]  # {"json_schema": ...} or {"lark_grammar": ...}

# Allows indented JSON. Without a bound, a model that wants to write something else pads until its tokens run out.
_WHITESPACE = r"\x20|\n\x20{0,64}|\n\t{1,16}"
_KINDS = ("json", "regex", "choice", "grammar", "json_object")


def source_of(asked: StructuredOutputsParams, field: str, compact: bool) -> Source:
    """Returns the grammar for `asked`. `compact` is the server's default for disable_any_whitespace."""
    if asked.structural_tag is not None:
        raise InvalidRequest(f"{field}.structural_tag is not supported; use strict tools or a grammar", field)
    if sum(getattr(asked, kind) not in (None, False) for kind in _KINDS) != 1:
        raise InvalidRequest(f"{field} needs exactly one of {', '.join(_KINDS)}", field)
    if asked.choice is not None:
        if not asked.choice:
            raise InvalidRequest(f"{field}.choice is empty; list at least one text", field)
        texts = map(literal, asked.choice)
        # A lexeme, because a rule takes at most 2,000 alternatives.
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(texts)}
    if asked.regex is not None:
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(asked.regex, use_ascii='d') or '(?:)'}/"}
    if asked.grammar is not None:
        return {"lark_grammar": asked.grammar, MAY_BE_GBNF: True}
    schema = {"type": "object"} if asked.json is None else asked.json
    if asked.disable_any_whitespace is not None:
        compact = asked.disable_any_whitespace
    rewritten = rewrite(schema, field, closed=bool(asked.disable_additional_properties))
    return json_source(rewritten, asked.whitespace_pattern or ("" if compact else None))


def check_size(num_bytes: int, field: str) -> None:
    if num_bytes > MAX_BYTES:
        raise InvalidRequest(f"{field} makes a grammar over the limit of {MAX_BYTES // 2**20} MiB", field)


def literal(text: str) -> str:
    """Returns `text` as a string literal in llguidance's Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_source(rewritten: Schema, whitespace: str | None = None) -> Source:
    """Returns the grammar for a rewritten schema.

    `whitespace` is a regex for the text between two JSON tokens, or empty to allow none.
    """
    options = {"whitespace_flexible": False} if whitespace == "" else {"whitespace_pattern": whitespace or _WHITESPACE}
    return {"json_schema": rewritten | {"x-guidance": options}}


def loosened(source: Source) -> Source:
    """Returns the fallback for a source that is too costly to compile: a non-strict schema keeps only its type."""
    if Origin(*source.get(ORIGIN, ())).strict:
        return source
    return source | {
        "json_schema": {key: value for key, value in source["json_schema"].items() if key in ("type", "x-guidance")}
    }
