"""The XML tool call format of Qwen3-Coder. Strings are not quoted, so only the tool's schema gives a value's type.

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

from monoserve.text.grammars.inputs import INPUT, TEXT
from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import JSON_INPUT, NAME_INITIAL, CallSyntax, bare_name, enforced_schema, is_enforced
from monoserve.text.replies.free_text_rules import ANY_SPACE, Trigger, at_line_start, literal_steps, spaced_triggers
from monoserve.text.replies.hermes import CLOSE, OPEN
from monoserve.text.replies.json_text import quote, read_value
from monoserve.text.replies.rules import GAP, Rules, either
from monoserve.text.replies.scanner import Scanner, Wait
from monoserve.text.replies.schemas import ANNOTATIONS, Allowed, Budget, Parameters, plain_values
from monoserve.text.replies.spec import ReplySpec, Tool
from monoserve.text.replies.xml_values import (
    END_FUNCTION,
    END_PARAMETER,
    FUNCTION,
    KEY,
    PARAMETER,
    ValueReader,
    read_function_name,
    read_key,
    text_before_end,
    text_before_parameter,
)

_TAGS = (FUNCTION, PARAMETER, END_PARAMETER, END_FUNCTION)
# A grammar may care about every character of a tool's input, so only these exact texts frame it.
_BEFORE_INPUT, _AFTER_INPUT = f"{PARAMETER}{INPUT}>\n", f"\n{END_PARAMETER}\n{END_FUNCTION}"
_BEGINNINGS = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "number": tuple("-0123456789"),
    "integer": tuple("-0123456789"),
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
    bare_opener = FUNCTION
    is_bare_after_text = True
    markers = (OPEN, CLOSE)
    triggers = (
        *spaced_triggers(OPEN, *literal_steps(FUNCTION), NAME_INITIAL),
        Trigger((*literal_steps(FUNCTION), NAME_INITIAL), at_line_start),
        Trigger(
            (ANY_SPACE, *literal_steps(PARAMETER)), where=None, begins_call=False
        ),  # this would attach to the previous call
    )

    def read_block(self, scanner: Scanner, spec: ReplySpec) -> Wait[None]:
        is_marked = yield from scanner.accept(OPEN)
        yield from scanner.space()
        name = yield from read_function_name(scanner)
        tool = next((tool for tool in spec.tools if tool.name == name), None)
        if not tool and not (name and is_marked):
            return
        yield from scanner.space()
        if not (body := (yield from scanner.sees("{", PARAMETER, END_FUNCTION, CLOSE))):
            return
        scanner.call(name)
        if body == "{":
            yield from read_value(scanner, scanner.arguments)
            scanner.settle()
        elif tool and tool.input_grammar and (yield from scanner.accept(_BEFORE_INPUT)):
            yield from _read_input(scanner)
        else:
            scanner.settle()
            yield from _ArgumentsReader(scanner, spec, tool.parameters if tool else None).read()
        yield from scanner.close(END_FUNCTION)
        yield from scanner.close(CLOSE)

    def block_rule(self, rules: Rules, spec: ReplySpec) -> str:
        return f"{GAP} {literal(FUNCTION)} {self.triggered_rule(rules, spec)}"

    def triggered_rule(self, rules: Rules, spec: ReplySpec) -> str:
        calls = (literal(f"{bare_name(tool)}>\n") + " " + _body_rule(rules, tool, spec) for tool in spec.tools)
        return rules.rule(" | ".join(calls))


def _read_input(scanner: Scanner) -> Wait[None]:
    scanner.arguments(f'{{"{INPUT}": "')
    yield from scanner.until((_AFTER_INPUT,), lambda piece: scanner.arguments(quote(piece)[1:-1]))
    scanner.arguments('"}' if (yield from scanner.accept(_AFTER_INPUT)) else "")
    scanner.settle()


class _ArgumentsReader:
    """Turns the parameters of one call into a JSON object.

    The object is closed only if the call is closed, so that a truncated call never looks complete.
    """

    def __init__(self, scanner: Scanner, spec: ReplySpec, schema: Any) -> None:
        self._scanner = scanner
        self._spec = spec
        self._parameters = Parameters(schema, scanner.schema_budget)
        self._separator = "{"
        self._undecided: list[tuple[str, str]] = []  # keys and texts whose type a later parameter may decide

    def read(self) -> Wait[None]:
        scanner, is_constrained = self._scanner, is_enforced(self._spec)
        while (key := (yield from read_key(scanner))) is not None:
            if key or not is_constrained:  # see `_parameters_rule` for the empty key
                yield from self._read_parameter(key)
            scanner.settle()
            yield from scanner.space()
            if is_constrained:
                yield from self._skip_early_end()
        self._parameters.complete()
        for key, text in self._undecided:
            self._begin_member(key)
            scanner.arguments(_typed(text, self._parameters.allowed(key))[0])
        if (yield from scanner.sees(END_FUNCTION, CLOSE)):
            scanner.arguments("{}" if self._separator == "{" else "}")

    def _read_parameter(self, key: str) -> Wait[None]:
        scanner, parameters = self._scanner, self._parameters
        parameters.begin(key)
        allowed, pieces = parameters.allowed(key), list[str]()
        kinds = allowed.kinds
        reader = ValueReader(scanner, self._spec, parameters.key_status, is_free_text="string" in allowed.types)
        others = [line + start for kind in kinds for start in _BEGINNINGS.get(kind, ()) for line in ("", "\n")]

        def stream(piece: str) -> None:
            pieces.append(piece)
            scanner.arguments(quote(piece)[1:-1])

        if "string" in kinds and not (yield from scanner.sees(*others)):
            self._begin_member(key)
            scanner.arguments('"')
            scanner.arguments('"' if (yield from reader.read(stream)) else "")
            parameters.note(key, "".join(pieces))
            return
        is_whole = yield from reader.read(pieces.append)
        text = "".join(pieces)
        written, value = _typed(text, allowed) if is_whole else (text, text)
        if is_whole and parameters.has_branches and text in allowed and kinds != {"string"}:
            self._undecided.append((key, text))
        else:
            self._begin_member(key)
            scanner.arguments(written)
            parameters.note(key, value)

    def _begin_member(self, key: str) -> None:
        self._scanner.arguments(f"{self._separator}{quote(key)}: ")
        self._separator = ", "

    def _skip_early_end(self) -> Wait[None]:
        """Takes the tags that end a call, if the grammar has added a required parameter after them."""
        scanner = self._scanner
        mark = scanner.mark()
        for tag in (END_FUNCTION, CLOSE):
            yield from scanner.accept(tag)
            yield from scanner.space()
        if not (yield from scanner.sees(PARAMETER)):
            scanner.rewind(mark)


def _typed(text: str, allowed: Allowed) -> tuple[str, object]:
    """Returns the JSON for a value's text, and the value itself.

    If a string is allowed, the text is a string unless it is exactly a value of another allowed type.
    """
    may_be_string, written = "string" in allowed.kinds, text.strip()
    if may_be_string and (written != text or ("string", text) in allowed.values):
        return quote(text), text
    try:
        try:
            # Python refuses very long integers, and only the type of those matters here. NaN is refused.
            value = json.loads(written, parse_int=lambda digits: int(digits[:100]), parse_constant=int)
        except ValueError:  # the template shows the model Python's True and None
            if len(written) > _MAX_PYTHON_LITERAL or (may_be_string and written not in ("True", "False", "None")):
                return quote(text), text
            with warnings.catch_warnings(action="ignore"):  # they would put a model's text in the log
                value = ast.literal_eval(written)
            written = json.dumps(value, allow_nan=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return quote(text), text
    return (
        (quote(text), text) if may_be_string and (isinstance(value, str) or value not in allowed) else (written, value)
    )


def _end_rule(rules: Rules) -> str:
    return rules.rule(f"{literal(END_FUNCTION)} {GAP} {rules.marker(CLOSE)}")


def _body_rule(rules: Rules, tool: Tool, spec: ReplySpec) -> str:
    if tool.input_grammar:
        as_json = f"{JSON_INPUT} " + literal(f"\n{END_FUNCTION}")
        value = f"{literal(_BEFORE_INPUT)} {TEXT} {literal(_AFTER_INPUT)}"
        body = rules.tool_input(tool, as_json, f"VALUE\nVALUE: {value}", _AFTER_INPUT)
        return f"{body} {GAP} {rules.marker(CLOSE)}"
    schema, end = enforced_schema(tool, spec), _end_rule(rules)
    if not tool.strict and not spec.must_call:
        key = '/[^<>\\n]{1,64}/ ">\\n"'
        parameters = f"{literal(PARAMETER)} {key} ({text_before_parameter(rules)} {key})* {text_before_end(rules)}"
        return either(end, parameters, f'{rules.json(schema, tool)} "\\n" {end}')
    if not _is_native(schema):
        return f'{rules.json(schema, tool)} "\\n" {end}'
    return _parameters_rule(rules, tool, schema)


def _parameters_rule(rules: Rules, tool: Tool, schema: dict[str, Any]) -> str:
    """Returns the grammar rule for the parameters in the schema's order and the end of the call, built from the last
    parameter backwards.

    Any tag may be part of a string, so forbidding the wrong tag after a string would not steer the model: it would keep
    writing the string. The grammar therefore accepts either way to end a string, and then corrects the mistake. If the
    call ends too early, a required parameter follows it. If a parameter begins when none is left, its key is empty.
    """
    end = _end_rule(rules)
    keys, may_end = "", True  # what may follow `<parameter=`, and whether all the rest is optional
    for key, value in reversed(schema["properties"].items()):
        if plain_values(value, schema) is True:
            going_on = keys or f'">\\n" {end}'
            correction = "" if may_end else literal(f"\n{PARAMETER}") + f" {keys}"
            rest = either(f"{text_before_parameter(rules)} {going_on}", f"{text_before_end(rules)} {correction}")
        else:
            rest = f"{_value_rule(rules, tool, key, value, schema)} {_next_rule(keys, end, may_end)}"
        is_required = key in schema.get("required", ())
        own = literal(f"{key}>\n") + f" {rest}"
        keys, may_end = rules.rule(own if is_required or not keys else f"{own} | {keys}"), may_end and not is_required
    return _next_rule(keys, end, may_end)


def _next_rule(keys: str, end: str, may_end: bool) -> str:
    return either(*([f"{literal(PARAMETER)} {keys}"] if keys else []), *([end] if may_end else []))


def _is_native(schema: dict[str, Any]) -> bool:
    """Returns whether the XML format can enforce everything that the schema requires."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _OBJECT_KEYWORDS
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(key and KEY.fullmatch(key) and _is_native_value(value, schema) for key, value in properties.items())
        and not _OTHER_REFERENCE.search(json.dumps(schema))
    )


def _is_native_value(schema: Any, root: dict[str, Any]) -> bool:
    values = plain_values(schema, root)
    if isinstance(values, list):
        return not any(tag in (value or "") for value in values for tag in _TAGS)
    return values or "string" not in Parameters(root, Budget()).of_value(schema).kinds


def _value_rule(rules: Rules, tool: Tool, key: str, schema: dict[str, Any], root: dict[str, Any]) -> str:
    end = f"\n{END_PARAMETER}\n"
    values = plain_values(schema, root)
    if isinstance(values, list):
        return rules.lexeme(either(*(literal(("null" if value is None else value) + end) for value in values)))
    if '"$ref"' in json.dumps(schema):
        schema = schema | {key: root[key] for key in _DEFINITIONS if key in root}
    return f"{rules.json(schema, tool, key)} {literal(end)}"
