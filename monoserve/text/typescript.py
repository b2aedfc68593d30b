"""Writes tools in the TypeScript-like notation that gpt-oss was trained on.

The output equals that of OpenAI's harmony library, including its uneven quotes and indents. Like the library, it shows
a schema as `any` unless it has a `type` or a `oneOf`, and passes over a keyword whose value has the wrong type.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from monoserve.text.template_sandbox import Cost

T = TypeVar("T")
_LINE_END = re.compile(r"\r?\n")
_STRING_OR_EXPONENT = re.compile(r'("(?:[^"\\]++|\\.)*+")|e(?=[0-9])')
_SCALARS = {"number": "number", "integer": "number", "boolean": "boolean"}


def write_namespace(functions: list[dict[str, Any]], cost: Cost) -> str:
    """Takes the `function` of each tool."""
    lines = (line for function in functions for line in _function(function, cost))
    return f"namespace functions {{\n\n{_join(lines, cost)}}} // namespace functions"


def _function(function: dict[str, Any], cost: Cost) -> Iterator[str]:
    lines = _LINE_END.split(function.get("description", ""))
    yield from (f"// {line}\n" for line in (lines if lines[-1] else lines[:-1]))
    argument = f"_: {_type(function['parameters'], '', cost)}" if "parameters" in function else ""
    yield f"type {function['name']} = ({argument}) => any;\n\n"


def _type(schema: object, indent: str, cost: Cost) -> str:
    cost.step()
    if not isinstance(schema, dict):
        return "any"
    if (variants := _get(schema, "oneOf", list)) is not None:
        lines = (_variant(each, _get(each, "description", str), indent, cost, quotes_enums=True) for each in variants)
        return _join((f"\n{line}" for line in lines), cost)
    if kinds := _texts(schema, "type"):
        return " | ".join("number" if kind == "integer" else kind for kind in kinds)
    match kind := _get(schema, "type", str) or "":
        case "object":
            return _join(_object(schema, indent, cost), cost)
        case "array":
            return cost.hold(f"{_type(schema['items'], indent, cost)}[]") if "items" in schema else "Array<any>"
        case "string":
            return " | ".join(f'"{choice}"' for choice in _texts(schema, "enum")) or "string"
    return _SCALARS.get(kind, "any")


def _object(schema: dict[str, Any], indent: str, cost: Cost) -> Iterator[str]:
    yield from _comment(_get(schema, "description", str), indent)
    yield "{\n"
    required = set(_texts(schema, "required"))
    for key, value in (_get(schema, "properties", dict) or {}).items():
        name = f"{indent}{key}{'' if key in required else '?'}:"
        yield from _property(name, value if isinstance(value, dict) else {}, indent, cost)
    yield f"{indent}}}"


def _property(name: str, schema: dict[str, Any], indent: str, cost: Cost) -> Iterator[str]:
    is_union, description, default = "oneOf" in schema, _get(schema, "description", str), _default(schema)
    if (title := _get(schema, "title", str)) is not None:
        yield f"{indent}// {title}\n{indent}//\n"
    yield from _comment(None if is_union else description, indent)
    if _get(schema, "examples", list):
        yield f"{indent}// Examples:\n"
        yield from (f'{indent}// - "{example}"\n' for example in _texts(schema, "examples"))
    if (variants := _get(schema, "oneOf", list)) is None:
        remark = f" // {default}" if default and not is_union else ""
        yield f"{name} {_nullable_type(schema, indent + '    ', cost)},{remark}\n"
        return
    own = [_get(variant, "description", str) for variant in variants]
    above = None if own[:1] == [description] else description
    yield from _comment(above, indent)
    yield from _comment(default, indent)
    yield f"{name}\n"
    for place, (variant, text) in enumerate(zip(variants, own, strict=True)):
        is_shown = text != description and (place > 0 or above is None)
        yield f"{_variant(variant, text if is_shown else None, indent, cost)}\n"
    yield f"{indent},\n"


def _variant(schema: object, description: str | None, indent: str, cost: Cost, quotes_enums: bool = False) -> str:
    remarks = [text for text in (description, _default(schema, quotes_enums)) if text is not None]
    line = f"{indent} | {_nullable_type(schema, indent + '   ', cost)}"
    return f"{line} // {' '.join(remarks)}" if remarks else line


def _nullable_type(schema: object, indent: str, cost: Cost) -> str:
    text = _type(schema, indent, cost)
    return f"{text} | null" if _get(schema, "nullable", bool) and "null" not in text else text


def _default(schema: object, quotes_enums: bool = False) -> str | None:
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    value, is_enum = schema["default"], bool(_get(schema, "enum", list))
    if not isinstance(value, str) or (is_enum and quotes_enums):
        text = msgspec.json.encode(value).decode()
        return "default: " + _STRING_OR_EXPONENT.sub(lambda found: found[1] or "e+", text)  # the library writes 1e+21
    return f"default: {value}" if is_enum else f'default: "{value}"'


def _comment(text: str | None, indent: str) -> list[str]:
    return [] if text is None else [f"{indent}// {text}\n"]


def _get(schema: object, key: str, kind: type[T]) -> T | None:
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None


def _texts(schema: dict[str, Any], key: str) -> list[str]:
    return [item for item in _get(schema, key, list) or () if isinstance(item, str)]


def _join(pieces: Iterable[str], cost: Cost) -> str:
    """Counts each piece before the next is made, since indents make a deep schema hundreds of times longer."""
    return "".join(map(cost.hold, pieces))
