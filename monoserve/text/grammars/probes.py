"""Derives a second grammar that accepts the same texts, and can be asked whether a set (uniqueItems) begins.

In the second grammar, a set may also hold one special object, the probe. The probe's key is a raw DEL, which llguidance
allows only in strings that a schema spells out. So after a `[`, SET_PROBE is accepted only by a set or by free text,
and only free text also accepts NOT_JSON. This leaves references, unions and tool call syntax to llguidance's own
parser.
"""

import copy
from typing import Any

from monoserve.text.grammars.schemas import SET, Schema, all_parts

SET_PROBE = b'{"\x7f":null}'
NOT_JSON = SET_PROBE[:-1] + b"]"
_PROBE = {"const": {"\x7f": None}}
# Other arrays accept this item, so that the probe survives where such an array is intersected with a set.
_LIKE_THE_PROBE = {"type": "object", "additionalProperties": {"type": "null"}}
_PLAIN_ESCAPES = '"\\bfnrt'


def with_probes(sources: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """Returns the sources with probes added, or None if they have no set.

    Also forbids `\\u` escapes in the original schemas that have a set, so that each string has only one encoding.
    """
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
