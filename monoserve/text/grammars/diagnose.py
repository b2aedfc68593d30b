"""Finds the keyword that llguidance refuses in a rewritten schema, because its errors give no location.

The search compiles parts of the schema many times, so it may only run inside a trial compilation.
"""

import json

from llguidance import LLMatcher

from monoserve.text.grammars.matchers import in_plain_words
from monoserve.text.grammars.schemas import Origin, Path, Schema, children, deeper, describe, pointed_at

# Removing a key here also removes its value, which would otherwise apply to more properties or items than before.
_FOLLOWERS = {"properties": "additionalProperties", "patternProperties": "additionalProperties", "prefixItems": "items"}


def relax_or_explain(schema: Schema, origin: Origin) -> str | None:
    """Returns why a strict schema does not compile. Removes keywords from a non-strict schema until it compiles."""
    while error := _error_of(schema, schema):
        part, its_path, error = _culprit(schema, origin.path, error)
        keywords = [keyword for keyword in part if keyword not in ("$defs", "x-guidance", "$comment")]
        # Try these last, because removing them often hides the real cause.
        keywords.sort(key=("type", "required").__contains__)
        guilty = next((each for each in keywords if not _error_of(_without(part, each), schema, part)), None)
        if origin.strict or not keywords:
            return describe(guilty or ", ".join(keywords), its_path, origin.tool, in_plain_words(error))
        if guilty == "oneOf" and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
            continue
        kept = _without(part, guilty or keywords[0])
        part.clear()
        part.update(kept)
    return None


def _culprit(root: Schema, path: Path, error: str) -> tuple[Schema, Path, str]:
    """Returns the innermost subschema that fails in the same way, with its path and its error."""
    part, seen = root, {id(root)}
    while True:
        referred = [(None, pointed_at(root, part["$ref"]))] if "$ref" in part else []
        for name, inner in (*children(part), *referred):
            if id(inner) in seen:
                continue
            seen.add(id(inner))
            # An unsatisfiable subschema is not an error in itself, because it may be optional.
            if (its := _error_of(inner, root)) and its.startswith("Unsatisfiable") == error.startswith("Unsatisfiable"):
                part, path, error = inner, path if name is None else deeper(path, name), its
                break
        else:
            return part, path, error


def _without(part: Schema, keyword: str) -> Schema:
    return {key: value for key, value in part.items() if key not in (keyword, _FOLLOWERS.get(keyword))}


def _error_of(part: Schema, root: Schema, replaced: Schema | None = None) -> str:
    """Returns llguidance's error for `part` alone, or "". References to `replaced` resolve to `part`."""
    schema = part
    if part is not root and replaced is not root:
        definitions = {name: part if each is replaced else each for name, each in root.get("$defs", {}).items()}
        schema = part | {"$defs": definitions}
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
