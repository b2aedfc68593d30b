"""Makes a second grammar from one that has sets. It takes the same texts, and can be asked whether a set begins.

In it, a set may also hold one certain object. That has a raw DEL for its key, which llguidance allows in no string
that is not spelt out in a schema. So after a `[`, only a set accepts SET_PROBE, or else free text, which accepts
NOT_JSON too. This leaves references, unions and the syntax of tool calls to llguidance's own parser.
"""

import copy
from typing import Any

from monoserve.text.grammars.schemas import SET, Schema, all_parts

SET_PROBE = b'{"\x7f":null}'
NOT_JSON = SET_PROBE[:-1] + b"]"
_PROBE = {"const": {"\x7f": None}}
# Other arrays accept this, so that the probe survives where one is intersected with a set.
_LIKE_THE_PROBE = {"type": "object", "additionalProperties": {"type": "null"}}
_PLAIN_ESCAPES = '"\\bfnrt'


def with_probes(sources: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """None if there is no set. It also takes `\\u` out of the schemas that have one, so a string has one spelling."""
    places = [place for place, source in enumerate(sources) if _has_sets(source.get("json_schema", {}))]
    for place in places:
        sources[place]["json_schema"]["x-guidance"]["json_allowed_escapes"] = _PLAIN_ESCAPES
    if not places:
        return None
    probed = copy.deepcopy(sources)
    for part in (part for place in places for part in all_parts(probed[place]["json_schema"])):
        extra = _PROBE if _is_set(part) else _LIKE_THE_PROBE
        if isinstance(part.get("items"), dict):
            part["items"] = {"anyOf": [part["items"], extra]}
        if isinstance(part.get("prefixItems"), list):
            part["prefixItems"] = [{"anyOf": [item, extra]} for item in part["prefixItems"]]
    return probed


def _is_set(part: Schema) -> bool:
    return SET.items() <= part.items()


def _has_sets(schema: Schema) -> bool:
    return any(map(_is_set, all_parts(schema)))
