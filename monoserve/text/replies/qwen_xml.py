"""The calls of Qwen3-Coder. A string is written as it is, so only the tool's schema tells what type a value has.

    <tool_call>
    <function=name>
    <parameter=key>
    value
    </parameter>
    </function>
    </tool_call>

Where a grammar cannot enforce a schema in this syntax, the function's body is a JSON object instead.
"""

import ast
import json
import re
import warnings
from typing import Any

from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import BARE_NAME, CallSyntax, bare_name, enforced_schema
from monoserve.text.replies.feed import Feed, Wait
from monoserve.text.replies.form import Form, Tool
from monoserve.text.replies.hermes import CLOSE, OPEN
from monoserve.text.replies.json_text import quote, read_value
from monoserve.text.replies.rules import GAP, Rules, either
from monoserve.text.replies.schemas import ANNOTATIONS, parameter_types, plain_values, type_of, types

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_TAGS = (PARAMETER, END_PARAMETER, END_FUNCTION)
# Models do forget to close a parameter. Each of these has a newline, so none can lie inside a JSON string.
_VALUE_ENDS = (*(f"\n{tag}" for tag in _TAGS), f"{END_PARAMETER}\n")
_INLINE_VALUE_ENDS = (*(f"\n{tag}" for tag in _TAGS), END_PARAMETER)
_KEY = re.compile(r"[^<>\n]*")
_BEGINNINGS = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "number": tuple("-0123456789"),
    "object": ("{",),
    "array": ("[",),
}
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MAX_PYTHON_LITERAL = 10_000  # characters; Python's own parser is slow, and this runs on the event loop


class QwenXml(CallSyntax):
    name = "qwen3_coder"
    opener = OPEN
    other_openers = (FUNCTION,)
    markers = (OPEN, CLOSE)

    def read_block(self, feed: Feed, form: Form) -> Wait[None]:
        yield from feed.accept(OPEN)
        yield from feed.space()
        if not (yield from feed.accept(FUNCTION)):
            return
        name = yield from feed.collect(BARE_NAME)
        if not name or not (yield from feed.accept(">")):
            return
        feed.call(name)
        feed.settle()
        yield from feed.space()
        if (yield from feed.sees("{")):
            yield from read_value(feed, feed.arguments)
            feed.settle()
        else:
            yield from _read_parameters(feed, next((tool.parameters for tool in form.tools if tool.name == name), None))
        yield from feed.close(END_FUNCTION)
        yield from feed.close(CLOSE)

    def block_rule(self, rules: Rules, form: Form) -> str:
        calls = (
            literal(f"{FUNCTION}{bare_name(tool)}>\n") + " " + _body_rule(rules, tool, form) for tool in form.tools
        )
        return f"{GAP} {rules.rule(' | '.join(calls))} {literal(END_FUNCTION)} {GAP} {rules.marker(CLOSE)}"


def _read_parameters(feed: Feed, schema: Any) -> Wait[None]:
    """The object stays open unless the call is closed, so that a call which was cut short never looks whole."""
    before = "{"
    while (yield from feed.accept(PARAMETER)):
        key = yield from feed.collect(_KEY)
        if not (yield from feed.accept(">")):
            return
        feed.arguments(f"{before}{quote(key)}: ")
        before = ", "
        yield from _read_parameter(feed, parameter_types(schema, key))
        feed.settle()
        yield from feed.space()
    if (yield from feed.sees(END_FUNCTION, CLOSE)):
        feed.arguments("{}" if before == "{" else "}")


def _read_parameter(feed: Feed, kinds: frozenset[str]) -> Wait[None]:
    ends = _VALUE_ENDS if (yield from feed.accept("\n")) else _INLINE_VALUE_ENDS
    others = [beginning for kind in kinds for beginning in _BEGINNINGS.get(kind, ())]
    if "string" in kinds and not (yield from feed.sees(*others)):
        feed.arguments('"')
        if (yield from feed.until(ends, lambda piece: feed.arguments(quote(piece)[1:-1]))):
            feed.arguments('"')
    else:
        pieces: list[str] = []
        whole = yield from feed.until(ends, pieces.append)
        feed.arguments(_as_json("".join(pieces), kinds) if whole else "".join(pieces))
    yield from feed.accept("\n")
    yield from feed.accept(END_PARAMETER)


def _as_json(text: str, kinds: frozenset[str]) -> str:
    """The value as JSON, or as a string if it is none. The template shows the model True and None in Python's way."""
    spelt = text.strip()
    try:
        try:
            value = json.loads(spelt, parse_int=float, parse_constant=int)  # any number of digits, but no NaN
        except ValueError:
            with warnings.catch_warnings(action="ignore"):  # they would put a model's text in the log
                value = ast.literal_eval(spelt if len(spelt) <= _MAX_PYTHON_LITERAL else "")
            spelt = json.dumps(value, allow_nan=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return quote(text)
    return spelt if "string" not in kinds or type_of(value) in kinds else quote(text)


def _body_rule(rules: Rules, tool: Tool, form: Form) -> str:
    schema = enforced_schema(tool, form)
    if not tool.strict and not form.must_call:
        any_parameter = f'{literal(PARAMETER)} /[^<>\\n]{{1,64}}/ ">\\n" {_text_rule(rules)}'
        return either(f"({any_parameter})*", f'{rules.json(schema, tool)} "\\n"')
    if not _is_native(schema):
        return f'{rules.json(schema, tool)} "\\n"'
    return " ".join(
        rules.rule(literal(f"{PARAMETER}{key}>\n") + " " + _value_rule(rules, tool, key, value, schema))
        + ("" if key in schema.get("required", ()) else "?")
        for key, value in schema["properties"].items()
    )


def _is_native(schema: dict[str, Any]) -> bool:
    """Whether parameters can say all that the schema asks."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _OBJECT_KEYWORDS
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(_KEY.fullmatch(key) and _is_native_value(value, schema) for key, value in properties.items())
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    )


def _is_native_value(schema: Any, root: dict[str, Any]) -> bool:
    values = plain_values(schema, root)
    if isinstance(values, list):
        return not any(tag in (value or "") for value in values for tag in _TAGS)
    return values or "string" not in types(schema, root)


def _value_rule(rules: Rules, tool: Tool, key: str, schema: dict[str, Any], root: dict[str, Any]) -> str:
    end = f"\n{END_PARAMETER}\n"
    values = plain_values(schema, root)
    if isinstance(values, list):
        return rules.lexeme(either(*(literal(("null" if value is None else value) + end) for value in values)))
    if values:
        return _text_rule(rules)
    if '"$ref"' in json.dumps(schema):
        schema = schema | {key: root[key] for key in _DEFINITIONS if key in root}
    return f"{rules.json(schema, tool, key)} {literal(end)}"


def _text_rule(rules: Rules) -> str:
    return rules.lexeme(f"{rules.text(*_TAGS)}? " + literal(f"\n{END_PARAMETER}\n"))
