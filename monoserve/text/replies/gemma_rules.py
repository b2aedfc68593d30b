"""Builds the grammar for the arguments of a Gemma 4 call from a rewritten schema.

llguidance enforces schemas only on JSON. So the strings, arrays and objects that Gemma spells in its own way get rules
here, as far as their keywords are simple. Every other value is left to llguidance, and is written as JSON in its place.
For numbers, booleans and null the two spellings are the same.
"""

import json
import re
from typing import Any

from monoserve.text.grammars.inputs import INPUT, STRING, TEXT
from monoserve.text.grammars.schemas import Path, Schema, all_parts, deeper, pointed_at
from monoserve.text.grammars.sources import literal
from monoserve.text.replies.calls import enforced_schema
from monoserve.text.replies.gemma_values import NOT_IN_KEY, QUOTE
from monoserve.text.replies.rules import Rules, either
from monoserve.text.replies.schemas import type_of
from monoserve.text.replies.spec import ReplySpec, Tool

_TYPES = ("string", "array", "object", "number", "integer", "boolean", "null")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SIMPLE = {"type", "pattern", "format", "items", "properties", "required", "additionalProperties"}
_SIMPLE |= {*_COUNTS, *_OF_NUMBERS}
_MAX_BRANCHES = 200  # properties, alternatives or definitions; llguidance limits a rule's width and a chain's length
_MAX_COUNT = 2**20
_KEY_WORD = rf"""[^{NOT_IN_KEY} \t\r"']+"""
_BARE_KEY = f"{_KEY_WORD}( {_KEY_WORD})*"
_JSON_STRING = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00[01][0-9a-f])*"/'


def arguments_rule(rules: Rules, tool: Tool, spec: ReplySpec) -> str:
    if tool.input_grammar:
        return f'"{{{INPUT}:" {_input_rule(rules, tool)} "}}"'
    schema = enforced_schema(tool, spec)
    # In a part that is embedded alone, a reference to the root would mean that part. And if a long chain of references
    # is too costly to compile, only an embedded schema can be loosened.
    if any(part.get("$ref") == "#" for part in all_parts(schema)) or len(schema.get("$defs", ())) > _MAX_BRANCHES:
        return rules.json(schema, tool)
    return _Builder(rules, tool, schema).build()


def _input_rule(rules: Rules, tool: Tool) -> str:
    mark = rules.marker(QUOTE)
    as_text = f"VALUE\nVALUE: {mark} {TEXT} {mark}" if mark == literal(QUOTE) else f"{mark} VALUE {mark}\nVALUE: {TEXT}"
    return rules.tool_input(tool, STRING, as_text, QUOTE)


class _Builder:
    def __init__(self, rules: Rules, tool: Tool, root: Schema) -> None:
        self._rules, self._tool, self._root = rules, tool, root
        self._referred: dict[str, str] = {}  # the rule for each reference
        self._waiting: list[tuple[str, Path]] = []  # references whose rules have no body yet
        self._embedded: dict[str, str] = {}

    def build(self) -> str:
        rule = self._value({key: value for key, value in self._root.items() if key != "$defs"}, ())
        for reference, path in self._waiting:  # the list grows during the loop
            self._rules.complete(self._referred[reference], self._value(pointed_at(self._root, reference), path))
        return rule

    def _value(self, schema: Any, path: Path) -> str:
        if schema is True or schema == {}:
            return self._anything()
        match schema:
            case {"$ref": str(reference), **rest} if not rest:
                if reference not in self._referred:
                    self._referred[reference] = self._rules.declare()
                    self._waiting.append((reference, path))
                return self._referred[reference]
            case {"allOf": [only], **rest} if not rest:
                return self._value(only, path)
            case {"anyOf": [*branches], **rest} if not rest and _are_possible(branches):
                return self._rules.rule(" | ".join(self._value(branch, path) for branch in branches))
            case {"const": value, **rest} if rest.keys() <= {"type"}:
                return self._constants([value], schema, path)
            case {"enum": [_, *_] as values, **rest} if rest.keys() <= {"type"}:
                return self._constants(values, schema, path)
            case dict() if schema.keys() <= _SIMPLE and _types(schema) and _has_plain_counts(schema):
                return self._typed(schema, path)
        return self._json(schema, path)

    def _anything(self) -> str:
        if "" not in self._referred:
            self._referred[""] = self._rules.declare()
            self._rules.complete(self._referred[""], self._typed({}, ()))
        return self._referred[""]

    def _typed(self, schema: Schema, path: Path) -> str:
        kinds, builders = _types(schema), {"string": self._string, "array": self._array, "object": self._object}
        own = {kind: rule for kind in kinds if kind in builders and (rule := builders[kind](schema, path))}
        others = [kind for kind in kinds if kind not in own]
        return self._rules.rule(" | ".join([*own.values(), *self._json_if(others, schema | {"type": others}, path)]))

    def _constants(self, values: list[Any], schema: Schema, path: Path) -> str:
        kinds = _types(schema)
        texts = [value for value in values if isinstance(value, str) and QUOTE not in value]
        others = [value for value in values if not isinstance(value, str) or QUOTE in value]
        if "string" not in kinds or not any(texts) or any(type_of(value) not in kinds for value in others):
            return self._json(schema, path)
        listed = self._rules.lexeme(" | ".join(map(literal, filter(None, texts))))
        own = self._quoted(listed, may_be_empty="" in texts)
        return self._rules.rule(" | ".join([own, *self._json_if(others, {"enum": others}, path)]))

    def _string(self, schema: Schema, path: Path) -> str | None:
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if "pattern" in schema or "format" in schema or most == 0:
            return None
        text = self._rules.text(QUOTE)
        if (least, most) == (0, ""):  # only JSON can spell a string that holds the marker
            return either(self._quoted(text, may_be_empty=True), self._rules.lexeme(_JSON_STRING))
        return self._quoted(self._rules.lexeme(f"{text} & /(?s:.){{{least},{most}}}/"), may_be_empty=not least)

    def _quoted(self, text: str, may_be_empty: bool) -> str:
        return f"{self._rules.marker(QUOTE)} {self._rules.text_then(text, QUOTE, may_be_empty)}"

    def _array(self, schema: Schema, path: Path) -> str | None:
        least, most, items = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", True)
        if most == 0 or not _are_possible([items]):
            return None
        item = self._value(items, path)
        more = self._rules.rule(f'"," {item}')
        repeats = "" if most == 1 else f"{more}{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f'"[" ({item} {repeats}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, path: Path) -> str | None:
        """Orders the properties by name, as the template does in the tool's definition and in earlier calls.

        Beside listed properties, other keys are allowed only if the schema asks for them.
        """
        rules, properties, required = self._rules, schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", not properties)
        if not _has_plain_keys(properties, required) or not (others is False or _are_possible([others])):
            return None
        first = rest = ""  # the remaining members, if none has been written yet, and if one has
        if others is not False:
            member = rules.rule(f"{self._other_key(properties)} {self._value(others, path)}")
            rest = rules.rule(f'("," {member})*')
            first = f"{member} {rest}"
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f"{literal(f'{key}:')} {self._value(properties[key], deeper(path, key))}"
            is_required = key in required
            first = rules.rule(f"{member} {rest}" + ("" if is_required or not first else f" | {first}"))
            rest = rules.rule(f'("," {member}){"" if is_required else "?"} {rest}')
        return f'"{{" {f"({first})?" if first and not required else first} "}}"'

    def _other_key(self, listed: Schema) -> str:
        bare = f'/{_BARE_KEY}/ ":"'
        if listed:
            return self._rules.lexeme(f"({bare}) & ~{either(*(literal(f'{key}:') for key in listed))}")
        return either(self._rules.lexeme(bare), f'{self._string({}, ())} ":"')

    def _json_if(self, is_needed: object, schema: Schema, path: Path) -> list[str]:
        return [self._json(schema, path)] if is_needed else []

    def _json(self, schema: Any, path: Path) -> str:
        if (text := json.dumps(schema)) not in self._embedded:
            definitions = {"$defs": self._root["$defs"]} if '"$ref"' in text and "$defs" in self._root else {}
            alone = schema if isinstance(schema, dict) else {"allOf": [schema]}
            self._embedded[text] = self._rules.json(alone | definitions, self._tool, *path)
        return self._embedded[text]


def _types(schema: Schema) -> list[str]:
    """Returns the types that a schema names, or [] if it names them wrongly."""
    named = schema.get("type", list(_TYPES))
    kinds = named if isinstance(named, list) else [named]
    return kinds if all(kind in _TYPES for kind in kinds) else []


def _has_plain_counts(schema: Schema) -> bool:
    if not all(type(count := schema.get(name, 0)) is int and 0 <= count <= _MAX_COUNT for name in _COUNTS):
        return False
    return all(schema.get(f"min{of}", 0) <= schema.get(f"max{of}", _MAX_COUNT) for of in ("Length", "Items"))


def _has_plain_keys(properties: Any, required: Any) -> bool:
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(re.fullmatch(_BARE_KEY, key) for key in properties)
        and (not properties or _are_possible([*properties.values()]))
    )


def _are_possible(schemas: list[Any]) -> bool:
    """Returns whether there are a few schemas, none of which plainly forbids every value.

    llguidance refuses such a schema by itself, but passes over it as an optional part of a larger one.
    """
    return 0 < len(schemas) <= _MAX_BRANCHES and all(
        each is True or (isinstance(each, dict) and each.get("enum") != [] and each.get("allOf") != [False])
        for each in schemas
    )
