"""Finding one's way in a JSON schema: its subschemas, its references, and the words for a place in it."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

Schema = dict[str, Any]
Path = tuple[str, ...]  # names of properties, from the outside in

MAX_DEPTH = 64
SET = {"$comment": "set"}  # stands for uniqueItems in a rewritten schema: llguidance ignores it, and sets.py does not
ORIGIN = "origin"  # the key of a source that holds its Origin; llguidance ignores it
_MAX_URI = 2048
_SHOWN_NAMES = 8


class Origin(NamedTuple):
    """Whose schema it is."""

    tool: str | None = None
    strict: bool = True  # if not, what cannot be enforced is left out
    path: Path = ()  # where it lies in the tool's parameters


def deeper(path: Path, name: str) -> Path:
    return (*path[1 - _SHOWN_NAMES :], name)


def describe(keyword: str, path: Path, tool: str | None, reason: str) -> str:
    """Says what cannot be enforced, and where."""
    place = f"the property {'.'.join(name[:80] for name in path)!r}" if path else "the root"
    return f"`{keyword}` at {place}{'' if tool is None else f' of the tool {tool!r}'}: {reason}"


def children(schema: Schema) -> Iterator[tuple[str | None, Schema]]:
    """The subschemas of a rewritten schema that are objects, each with the name of its property if it has one."""
    for keyword, value in schema.items():
        if keyword in ("properties", "patternProperties") and isinstance(value, dict):
            pairs = [(name if keyword == "properties" else None, inner) for name, inner in value.items()]
        elif keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"):
            pairs = [(None, inner) for inner in (value if isinstance(value, list) else [value])]
        else:
            continue
        yield from ((name, inner) for name, inner in pairs if isinstance(inner, dict))


def all_parts(schema: Schema) -> list[Schema]:
    """A rewritten schema and all its subschemas."""
    parts = [schema, *(each for each in schema.get("$defs", {}).values() if isinstance(each, dict))]
    for part in parts:
        parts += (inner for _, inner in children(part))
    return parts


def pointed_at(target: Any, reference: str) -> Any:
    """None if there is nothing at that place."""
    try:
        for step in unquote(reference.partition("#")[2]).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target


def resolve_references(root: Schema) -> dict[int, Any]:
    """For the id of each part that has a `$ref`, what that leads to, or None if it is not within the schema."""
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
