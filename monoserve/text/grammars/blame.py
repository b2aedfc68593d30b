"""Finds the keyword that llguidance refuses in a rewritten schema, since its errors do not say where they are.

It compiles parts of the schema again and again, so only a trial may call it.
"""

import json

from llguidance import LLMatcher

from monoserve.text.grammars.matchers import in_plain_words
from monoserve.text.grammars.schemas import Origin, Path, Schema, children, deeper, describe, pointed_at

# Without the first, the second would apply to more of a value.
_FOLLOWERS = {"properties": "additionalProperties", "patternProperties": "additionalProperties", "prefixItems": "items"}


def mend_or_blame(schema: Schema, origin: Origin) -> str | None:
    """Says why a strict schema does not compile. Any other loses keywords until it does."""
    while error := _error_of(schema, schema):
        part, its_path, error = _culprit(schema, origin.path, error)
        keywords = [keyword for keyword in part if keyword not in ("$defs", "x-guidance", "$comment")]
        keywords.sort(key=("type", "required").__contains__)  # without its type, a part often just asks less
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
    """The innermost part that fails in the same way."""
    part, seen = root, {id(root)}
    while True:
        referred = [(None, pointed_at(root, part["$ref"]))] if "$ref" in part else []
        for name, inner in (*children(part), *referred):
            if id(inner) in seen:
                continue
            seen.add(id(inner))
            # A part that nothing matches is no fault in itself: it may be optional.
            if (its := _error_of(inner, root)) and its.startswith("Unsatisfiable") == error.startswith("Unsatisfiable"):
                part, path, error = inner, path if name is None else deeper(path, name), its
                break
        else:
            return part, path, error


def _without(part: Schema, keyword: str) -> Schema:
    return {key: value for key, value in part.items() if key not in (keyword, _FOLLOWERS.get(keyword))}


def _error_of(part: Schema, root: Schema, replaced: Schema | None = None) -> str:
    """Of the part alone. References that lead back to `replaced` find `part` there."""
    schema = part
    if part is not root and replaced is not root:
        definitions = {name: part if each is replaced else each for name, each in root.get("$defs", {}).items()}
        schema = part | {"$defs": definitions}
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
