"""Rewrites a JSON schema to use only the keywords that llguidance enforces, in time linear in the schema's size.

The result never allows a value that the original forbids. A keyword that cannot be rewritten that way is refused by
name, or dropped if the schema belongs to a non-strict tool. Annotations are dropped, and all references point into
`$defs`. Anything that only llguidance can validate, such as a regex's syntax, is left for diagnose.py in the trial
compilation.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from monoserve.core.errors import InvalidRequest
from monoserve.text.grammars import patterns
from monoserve.text.grammars.schemas import MAX_DEPTH, SET, Path, Schema, deeper, describe, resolve_references

MAX_BYTES = 2**20  # the limit for one schema, and for a request's whole grammar
_EXACT = 2**53  # llguidance holds numbers as doubles
_MAX_EXCLUSIVE = 8  # the most branches of a oneOf that are each combined with the negations of the others
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_TYPES = ("null", "boolean", "number", "string", "array", "object")
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_KEPT = {"type", "required", "minItems", "maxItems", "minLength", "maxLength", "multipleOf", *_INWARD}
_DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
_PLACES = {"minProperties": -1, "maxProperties": -1, "propertyNames": 1}  # before or after a schema's other keywords
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", *_DEPENDENCIES}
# Any other keyword is an annotation, or is read together with one of these.
_CONSTRAINTS = {
    *(*_KEPT, *_IN_PLACE, "const", "enum", "not", "format", "pattern", "$dynamicRef", "$recursiveRef"),
    *("items", "prefixItems", "contains", "uniqueItems", "unevaluatedItems", "properties", "patternProperties"),
    *("additionalProperties", "unevaluatedProperties", "minProperties", "maxProperties", "propertyNames"),
}


class _Unenforceable(Exception):
    """A keyword cannot be enforced. The message says why, and what to use instead."""


class _Place(NamedTuple):
    path: Path = ()
    depth: int = 1
    is_closed: bool = False  # an object that lists its properties allows no others, unless it says so


def rewrite(
    given: Schema | str, field: str, tool: str | None = None, strict: bool = True, closed: bool = False
) -> Schema:
    try:
        text = given.encode() if isinstance(given, str) else msgspec.json.encode(given)
        schema = msgspec.json.decode(text, type=Schema) if len(text) <= MAX_BYTES else None
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"the schema in {field} is not a JSON object: {error}", field) from None
    if schema is None:
        raise InvalidRequest(f"a schema in {field} is over the limit of {MAX_BYTES // 2**20} MiB", field)
    return _Rewriter(schema, text, field, tool, strict, closed).run()


class _Rewriter:
    def __init__(self, root: Schema, text: bytes, field: str, tool: str | None, strict: bool, closed: bool) -> None:
        self._root, self._field, self._tool, self._strict, self._closed = root, field, tool, strict, closed
        self._targets = resolve_references(root)
        self._shared = {id(target) for target in self._targets.values() if isinstance(target, dict)}
        self._numbers: dict[int, int] = {}  # each definition's number in `$defs`, by the id of the original
        self._definitions: list[tuple[Schema, Path]] = []
        self._tags: dict[int, set[str]] = {}  # properties that must be written, by the id of a union's branch
        self._rewritten: dict[int, Schema] = {}  # by the id of the original
        # Following references may visit a subschema many times, so all such traversals share this budget.
        self._steps = len(text) + 100_000
        self._has_one_of = b'"oneOf"' in text

    def run(self) -> Schema:
        schema = self._rewrite(self._root, _Place(is_closed=self._closed))
        definitions = {}
        for number, (original, path) in enumerate(self._definitions):  # the list grows during the loop
            definitions[str(number)] = self._rewrite(original, _Place(path, 1, self._closed))
        for branch, tags in self._tags.items():
            if (rewritten := self._rewritten.get(branch)) is not None:
                rewritten["required"] = [*rewritten.get("required", ()), *sorted(tags)]
        return schema | {"$defs": definitions} if definitions else schema

    def _inner(self, part: Any, place: _Place, name: str | None = None) -> Any:
        if not isinstance(part, dict):
            return part  # true or false; llguidance refuses anything else
        path = place.path if name is None else deeper(place.path, name)
        if id(part) in self._shared:
            return self._refer(part, path)
        if place.depth == MAX_DEPTH:
            raise _Unenforceable(f"the schema is over the limit of {MAX_DEPTH} levels; flatten it")
        return self._rewrite(part, _Place(path, place.depth + 1, place.is_closed))

    def _refer(self, part: Any, path: Path) -> Any:
        """Returns a `$ref` to a subschema that is needed more than once, and adds the subschema to `$defs`."""
        if not isinstance(part, dict):
            return part
        if part is self._root:
            return {"$ref": "#"}
        if id(part) not in self._numbers:
            self._numbers[id(part)] = len(self._definitions)
            self._definitions.append((part, path))
        return {"$ref": f"#/$defs/{self._numbers[id(part)]}"}

    def _rewrite(self, part: Schema, place: _Place) -> Schema:
        result: Schema = {}
        also: list[Any] = []
        # llguidance orders properties by the order of the keywords, so keep that order. propertyNames goes last,
        # because it modifies other keywords. Property counts go first, so that errors name them where they cannot be
        # enforced beside `properties`.
        for keyword in sorted(_constraints(part), key=lambda keyword: _PLACES.get(keyword, 0)):
            try:
                if keyword == "propertyNames":
                    result |= self._constrain_keys(part, result, place)
                elif (conditions := self._conditions(keyword, part, place)) is not None:
                    also += conditions
                else:
                    result |= self._translate(keyword, part, place)
            except _Unenforceable as error:
                if self._strict:
                    reason = describe(keyword, place.path, self._tool, str(error))
                    raise InvalidRequest(f"{self._field} cannot be enforced: {reason}", self._field) from None
        if place.is_closed and "properties" in part:
            result.setdefault("additionalProperties", False)
        if "pattern" not in result and len(also) == 1 and isinstance(also[0], dict) and also[0].keys() == {"pattern"}:
            result |= also.pop()
        self._rewritten[id(part)] = result = _tighten_bounds(result | {"allOf": also} if also else result)
        return result

    def _translate(self, keyword: str, part: Schema, place: _Place) -> Schema:
        """Returns the keywords that replace `keyword`."""
        value = part[keyword]
        match keyword, value:
            case (("const" | "enum"), _) if _has_huge_integer(value):
                raise _Unenforceable("it has an integer beyond 2^53; make that a string")
            case "$ref", _:
                if (target := self._targets.get(id(part))) is None:
                    raise _Unenforceable(f"{str(value)[:200]!r} is not within the schema")
                return self._refer(target, place.path) if isinstance(target, dict) else {} if target else {"enum": []}
            case "properties", dict():
                return {keyword: {name: self._inner(inner, place, name) for name, inner in value.items()}}
            case "patternProperties", dict():
                return {keyword: {pattern: self._inner(inner, place) for pattern, inner in value.items()}}
            case "items", list():  # a tuple, as drafts before 2020 write it
                rest = self._inner(part.get("additionalItems", True), place)
                return {"prefixItems": [self._inner(inner, place) for inner in value], "items": rest}
            case "additionalProperties", dict() if "propertyNames" in part:
                return {keyword: self._refer(value, place.path)}  # each key may get a copy
            case (("items" | "additionalProperties"), _):
                return {keyword: self._inner(value, place)}
            case (("anyOf" | "oneOf" | "prefixItems"), list()):
                return {keyword: [self._inner(inner, place) for inner in value]}
            case (("unevaluatedProperties" | "unevaluatedItems"), _):
                plain = "items" if keyword == "unevaluatedItems" else "additionalProperties"
                if plain in part or self._allows_all(value):
                    return {}
                if part.keys() & {*_IN_PLACE, "contains"}:
                    raise _Unenforceable(f"it stands beside a reference or a union; use `{plain}`")
                return {plain: self._inner(value, place)}
            case "minProperties", int() if value <= len(set(_names(part.get("required")))):
                return {}
            case "minProperties", int() if value > 1:  # a key that is written twice would count as two
                raise _Unenforceable("list the keys in `required`")
            case "maxProperties", int() if _lists_at_most(part, value):
                if part.get("additionalProperties") is False:
                    return {}
                if self._may_close(part):
                    return {"additionalProperties": False}
            case "uniqueItems", _:
                return self._mark_set(part) if value and part.get("maxItems") not in (0, 1) else {}
            case "contains", _ if part.get("minContains") == 0 and "maxContains" not in part:
                return {}
            case (("contains" | "$dynamicRef" | "$recursiveRef"), _):
                raise _Unenforceable("it is not supported")
        return {keyword: value}

    def _conditions(self, keyword: str, part: Schema, place: _Place) -> list[Any] | None:
        """Returns schemas whose intersection replaces `keyword`, or None if the keyword is not rewritten that way."""
        value, aside = part[keyword], place._replace(is_closed=False)
        match keyword, value:
            case "allOf", list():
                return [self._inner(inner, place) for inner in value]
            case "pattern", str():
                return [{"pattern": pattern} for pattern in patterns.split_lookaheads(value)]
            case "not", _:
                return [self._negation(value)]
            case "oneOf", list() if self._exclude_each_other(value, part.get("discriminator")):
                return [{"anyOf": [self._inner(inner, place) for inner in value]}]
            case "oneOf", list() if len(value) <= _MAX_EXCLUSIVE and all(
                _constraints(one) == ["required"] for one in value
            ):
                others = [[self._negation(other) for other in value if other is not one] for one in value]
                alone = [[self._inner(one, aside), *rest] for one, rest in zip(value, others, strict=True)]
                return [{"anyOf": [{"allOf": each} for each in alone]}]
            case "if", _:
                if self._allows_all(then := part.get("then", True)) & self._allows_all(other := part.get("else", True)):
                    return []
                cases = (
                    [self._negation(value), self._inner(other, aside)],
                    [self._inner(each, aside) for each in (value, then)],
                )
                return [{"anyOf": [{"allOf": case} for case in cases]}]
            case _, dict() if keyword in _DEPENDENCIES:
                needs = {
                    key: {"required": need} if isinstance(need, list) else self._inner(need, aside)
                    for key, need in value.items()
                }
                return [{"anyOf": [{"properties": {key: False}}, need]} for key, need in needs.items()]
        return None

    def _negation(self, part: Any, depth: int = 0) -> Any:
        """Returns the negation of a schema."""
        if isinstance(part, bool):
            return not part
        if not isinstance(part, dict) or depth == MAX_DEPTH:
            raise _Unenforceable("it is not a simple schema")
        ways: list[Any] = []
        for keyword in _constraints(part):
            match keyword, part[keyword]:
                case "type", str() | list() as kinds if "integer" not in _names(kinds):
                    ways += ({"type": kind} for kind in _TYPES if kind not in _names(kinds))
                case "required", list() as keys:
                    ways += ({"type": "object", "properties": {key: False}} for key in _names(keys))
                case "properties", dict() as properties:
                    for key, inner in properties.items():
                        wrong = {key: self._negation(inner, depth + 1)}
                        ways.append({"type": "object", "properties": wrong, "required": [key]})
                case ("const", _) | ("enum", list()):
                    ways += _other_values([part["const"]] if keyword == "const" else part["enum"])
                case _:
                    raise _Unenforceable(f"the opposite of this `{keyword}` cannot be written as a grammar")
        return {"anyOf": ways} if ways else False

    def _exclude_each_other(self, branches: list[Any], discriminator: Any) -> bool:
        """Returns whether a oneOf's branches differ in their constants, or in the constants of a property that all
        have.
        """
        parts = [self._followed(branch) for branch in branches]
        if self._are_distinct(parts):
            return True
        if not all(isinstance(part.get("properties"), dict) and part.get("type") == "object" for part in parts):
            return False
        self._spend(sum(len(_listed(part.get("required"))) for part in parts))
        required = [set(_names(part.get("required"))) for part in parts]
        named = _names(discriminator.get("propertyName")) if isinstance(discriminator, dict) else []
        for tag in (*named[:1], *sorted(set.intersection(*required))):
            if self._are_distinct([self._followed(part["properties"].get(tag)) for part in parts]):
                # A tag with a default is optional in the schema, but the discriminator needs it, so require it.
                for part, keys in zip(parts, required, strict=True):
                    if tag not in keys and isinstance(part.get("required", []), list):
                        self._tags.setdefault(id(part), set()).add(tag)
                return True
        return False

    def _are_distinct(self, parts: list[Schema]) -> bool:
        """Returns whether each schema allows only constants, and no two schemas share a constant."""
        self._spend(sum(len(_constants(part) or ()) + 1 for part in parts))
        lists = [_constants(part) or [{}] for part in parts]
        values = [value for constants in lists for value in constants]
        if any(isinstance(value, dict | list) for value in values) or _has_huge_integer(values):
            return False  # huge integers can be chosen so that their hashes collide
        return len(set(values)) == len(values)

    def _may_close(self, part: Schema) -> bool:
        """Returns whether unlisted keys may be forbidden, which is needed because llguidance cannot count keys beside
        optional properties.

        They may not if the schema has a oneOf: its branches could then appear to exclude each other although they do
        not.
        """
        return (
            not self._has_one_of
            and not part.keys() & {*_IN_PLACE, "additionalProperties", "unevaluatedProperties", "propertyNames"}
            and set(_names(part.get("required"))) < part["properties"].keys()
        )

    def _mark_set(self, part: Schema) -> Schema:
        """Returns the marker for a set.

        Duplicates are detected by their text, so each item must have only one encoding.
        """
        if part.keys() & {"prefixItems", "const", "enum"} or not all(
            map(_has_one_spelling, self._choices(part.get("items")))
        ):
            raise _Unenforceable("the items of a set must be strings, integers, booleans or null; use a list")
        return SET

    def _constrain_keys(self, part: Schema, result: Schema, place: _Place) -> Schema:
        choices = list(self._choices(part["propertyNames"]))
        if any(map(_allows_any_text, choices)):
            return {}
        others, listed, by_pattern = (
            result.get("additionalProperties", True),
            result.get("properties", {}),
            result.get("patternProperties", {}),
        )
        if not isinstance(listed, dict) or not isinstance(by_pattern, dict):
            return {}  # llguidance will refuse those
        if all(set(_constraints(each)) - {"type"} in ({"enum"}, {"const"}) for each in choices) and not by_pattern:
            if isinstance(others, dict) and others.keys() != {"$ref"}:
                raise _Unenforceable("give the values in `additionalProperties`")
            keys = dict.fromkeys(key for each in choices for key in _names(_constants(each)))
            kept = {key: inner for key, inner in listed.items() if key in keys}
            return {
                "properties": kept | {key: others for key in keys if key not in kept},
                "additionalProperties": False,
            }
        if listed or len(by_pattern) > 1 or (by_pattern and others is not True and others is not False):
            raise _Unenforceable("it stands beside other rules for keys; use `patternProperties` alone")
        [(pattern, value)] = by_pattern.items() or [(None, others)]
        regexes = [_key_regex(choice, pattern) for choice in choices]
        self._spend(sum(map(len, regexes)) // 8)
        either = regexes[0] if len(regexes) == 1 else "|".join(f"(?:{regex})" for regex in regexes)
        return {"patternProperties": {either: value}, "additionalProperties": False}

    def _followed(self, part: Any) -> Schema:
        """Follows bare references, and returns the schema at the end.

        A value that is not an object gives the empty schema.
        """
        while isinstance(part, dict):
            self._spend(len(part))
            if _constraints(part) != ["$ref"]:
                return part
            part = self._targets.get(id(part))
        return {}

    def _choices(self, part: Any) -> Iterator[Schema]:
        """Yields the alternatives of a schema, with bare references followed and bare unions flattened."""
        waiting = [part]
        while waiting:
            if (inner := waiting.pop()) is False:
                yield {"enum": []}
                continue
            choice = self._followed(inner)
            if _constraints(choice) == ["anyOf"] and isinstance(choice["anyOf"], list):
                self._spend(len(choice["anyOf"]))
                waiting += reversed(choice["anyOf"])
            else:
                self._spend(len(_listed(choice.get("enum"))) + len(_listed(choice.get("type"))))
                self._spend(len(pattern) if isinstance(pattern := choice.get("pattern"), str) else 0)
                yield choice

    def _allows_all(self, part: Any) -> bool:
        return part is True or (isinstance(part, dict) and not _constraints(part))

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _Unenforceable("its references run in a circle or branch too much; simplify it")


def _constraints(part: Any) -> list[str]:
    """Returns the keywords that constrain a value. A format that llguidance does not know is only an annotation."""
    if not isinstance(part, dict):
        return []
    return [key for key in part if key in _CONSTRAINTS and (key != "format" or part[key] in _FORMATS)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _names(value: Any) -> list[str]:
    return [each for each in _listed(value) if isinstance(each, str)]


def _lists_at_most(part: Schema, count: int) -> bool:
    listed = part.get("properties")
    return isinstance(listed, dict) and len(listed) <= count and "patternProperties" not in part


def _constants(part: Schema) -> list[Any] | None:
    return [part["const"]] if "const" in part else _listed(part["enum"]) if "enum" in part else None


def _has_one_spelling(part: Schema) -> bool:
    if (constants := _constants(part)) is not None:
        return all(isinstance(value, str | int | None) for value in constants)
    return "type" in part and all(kind in ("string", "integer", "boolean", "null") for kind in _listed(part["type"]))


def _allows_any_text(part: Schema) -> bool:
    constraints = set(_constraints(part)) - {"type"} - ({"minLength"} if part.get("minLength") == 0 else set())
    return not constraints and "string" in _listed(part.get("type", "string"))


def _key_regex(names: Schema, pattern: str | None) -> str:
    """Returns one regex for the keys that match both `names` and `pattern`, because llguidance cannot intersect two."""
    constraints, least, most = set(_constraints(names)), names.get("minLength", 0), names.get("maxLength")
    if constraints == {"type"} and names["type"] in ("integer", "number") and pattern is None:
        return "^(?:0|-?[1-9][0-9]*)$"  # keys are always strings, so the author must mean an integer in quotes
    regex = names.get("pattern", pattern)
    if regex is None and "format" in constraints:
        regex = patterns.KEY_FORMATS.get(names["format"])
        shortest, longest = patterns.KEY_LENGTHS.get(names["format"], (1, math.inf))
        least = 0 if isinstance(least, int) and least <= shortest else least
        most = None if isinstance(most, int) and most >= longest else most
    elif regex is None:
        regex = f"^{patterns.ANY}*$"
    is_simple = constraints <= {"type", "pattern", "format", "minLength", "maxLength"} and pattern in (None, regex)
    if (
        is_simple
        and "string" in _listed(names.get("type", "string"))
        and isinstance(regex, str)
        and isinstance(least, int)
        and isinstance(most, int | None)
    ):
        regex = regex if (least, most) == (0, None) else patterns.with_length(regex, least, most)
        if regex is not None:
            return regex
    raise _Unenforceable("give the keys as an enum, or as one pattern")


def _other_values(values: list[Any]) -> list[Schema]:
    """Returns schemas that together match every value but the given ones."""
    unlike = [patterns.other_than(value) for value in values if isinstance(value, str)]
    if None in unlike or not all(isinstance(value, str | bool | None) for value in values):
        raise _Unenforceable("only short strings, booleans and null can be ruled out")
    ways: list[Schema] = [{"const": each} for each in (None, True, False) if not any(each is one for one in values)]
    texts = {"type": "string", "allOf": [{"pattern": pattern} for pattern in unlike]}
    return [*ways, texts, {"type": ["number", "array", "object"]}]


def _tighten_bounds(part: Schema) -> Schema:
    bounds = {keyword: part[keyword] for keyword in _INWARD if type(part.get(keyword)) in (int, float)}
    for keyword, bound in bounds.items():
        inward = _INWARD[keyword]
        if abs(bound) > _EXACT:  # move the bound inward far enough that rounding cannot undo it
            part[keyword] = bound + inward * (int(abs(bound)) // 10**15)
        elif keyword.startswith("exclusive") and bound % 1 == 0:
            # llguidance lets 0 pass for a number above 0 and below 0.5, but not for one above 0.000001.
            opposite = (other for name, other in bounds.items() if _INWARD[name] != inward and abs(other) < _EXACT)
            if gaps := [gap for other in opposite if 0 < (gap := abs(other) - abs(bound)) < 1 and other * bound >= 0]:
                part[keyword] = float(f"{bound + inward * min(gaps) * 1e-6:.15g}")
    return part


def _has_huge_integer(value: Any) -> bool:
    values = [value]
    for each in values:
        values += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    return any(isinstance(each, int) and abs(each) > _EXACT for each in values)
