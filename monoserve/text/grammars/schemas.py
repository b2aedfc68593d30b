"""Navigates a JSON schema: lists its subschemas, resolves its references, and describes locations for errors."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

Schema = dict[str, Any]
Path = tuple[str, ...]  # names of properties, from the outside in

MAX_DEPTH = 64
SET = {"$comment": "set"}  # marks uniqueItems in a rewritten schema; llguidance ignores it, and sets.py enforces it
ORIGIN = "origin"  # the key under which a source holds its Origin; llguidance ignores it
_MAX_URI = 2048
_SHOWN_NAMES = 8


class Origin(NamedTuple):
    """The tool that a schema belongs to, if any."""

    tool: str | None = None
    strict: bool = True  # if False, keywords that cannot be enforced are dropped
    path: Path = ()  # the schema's location in the tool's parameters


def deeper(path: Path, name: str) -> Path:
    return (*path[1 - _SHOWN_NAMES :], name)


def describe(keyword: str, path: Path, tool: str | None, reason: str) -> str:
    """Returns a message that says which keyword cannot be enforced, and where."""
    place = f"the property {'.'.join(name[:80] for name in path)!r}" if path else "the root"
    return f"`{keyword}` at {place}{'' if tool is None else f' of the tool {tool!r}'}: {reason}"


def children(schema: Schema) -> Iterator[tuple[str | None, Schema]]:
    """Yields the direct subschemas of a rewritten schema that are objects, each with its property's name or None."""
    for keyword, value in schema.items():
        if keyword in ("properties", "patternProperties") and isinstance(value, dict):
            pairs = [(name if keyword == "properties" else None, inner) for name, inner in value.items()]
        elif keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"):
            pairs = [(None, inner) for inner in (value if isinstance(value, list) else [value])]
        else:
            continue
        yield from ((name, inner) for name, inner in pairs if isinstance(inner, dict))


def all_parts(schema: Schema) -> list[Schema]:
    """Returns a rewritten schema and all its subschemas."""
    parts = [schema, *(each for each in schema.get("$defs", {}).values() if isinstance(each, dict))]
    for part in parts:
        parts += (inner for _, inner in children(part))
    return parts


def pointed_at(target: Any, reference: str) -> Any:
    """Returns the value that a reference's JSON pointer selects in `target`, or None."""
    try:
        for step in unquote(reference.partition("#")[2]).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def resolve_references(root: Schema) -> dict[int, Any]:
    """Maps the id of each subschema that has a `$ref` to its target, or to None if the target is outside the schema."""
    named: dict[tuple[str, str], Any] = {("", ""): root}  # by URI and anchor
    referring = []
    found: list[tuple[Any, str]] = [(root, "")]
    while found:
        part, base = found.pop()
        if isinstance(part, dict):
            if isinstance(name := part.get("$id", part.get("id") if part is root else None), str):
                base, anchor = _locate(base, name)
                named.setdefault((base, anchor), part)
            if isinstance(name := part.get("$anchor"), str):
                named[base, name] = part
            if isinstance(part.get("$ref"), str):
                referring.append((part, base))
        values = part.values() if isinstance(part, dict) else part
        found += ((inner, base) for inner in values if isinstance(inner, dict | list))
    targets = {}
    for part, base in referring:
        uri, anchor = _locate(base, part["$ref"])
        is_pointer = anchor.startswith("/")
        targets[id(part)] = pointed_at(named.get((uri, "")), f"#{anchor}") if is_pointer else named.get((uri, anchor))
    return targets


def _locate(base: str, reference: str) -> tuple[str, str]:
    uri, _, anchor = reference.partition("#")
    try:
        return (urljoin(base, uri)[:_MAX_URI] if uri else base), anchor
    except ValueError:
        return uri[:_MAX_URI], anchor
