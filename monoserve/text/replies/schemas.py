"""Infers a parameter's type from its tool's JSON schema, for a format whose values do not show their type.

The schema comes from the client, and may be any JSON. A part that cannot be understood allows every type, and so does
every part that is reached after the reply's step budget is spent.
"""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import and_
from typing import Any

from monoserve.text.grammars.schemas import MAX_DEPTH, pointed_at

ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object", list: "array"}
_ALL_TYPES = frozenset({*_TYPES.values(), "null"})
_STRING_KEYWORDS = frozenset({"pattern", "minLength", "maxLength"})
_MAX_VISITS = 100  # references may form a cycle, or branch without end
_STEPS_FOR_A_REPLY, _STEPS_FOR_A_PARAMETER = 50_000, 500
_MAX_PATTERN_PATHS = 10**6


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


@dataclass(frozen=True)
class Allowed:
    """A set of JSON values: every value of some types, plus some individual values."""

    types: frozenset[str] = frozenset()
    values: frozenset[tuple[str, Any]] = frozenset()  # each with its type, since True == 1

    @classmethod
    def listing(cls, values: list[Any]) -> "Allowed":
        """Returns the set of the listed values. A listed object or array allows every value of its type."""
        types = frozenset(type_of(value) for value in values if isinstance(value, dict | list))
        return cls(types, frozenset((type_of(value), value) for value in values if not isinstance(value, dict | list)))

    @property
    def kinds(self) -> frozenset[str]:
        """The types of which some value is allowed."""
        return self.types | {kind for kind, _ in self.values}

    def __contains__(self, value: object) -> bool:
        kind = type_of(value)
        return kind in self.types or (not isinstance(value, dict | list) and (kind, value) in self.values)

    def __or__(self, other: "Allowed") -> "Allowed":
        return Allowed(self.types | other.types, self.values | other.values)

    def __and__(self, other: "Allowed") -> "Allowed":
        shared = (each for each in self.values | other.values if each[1] in self and each[1] in other)
        return Allowed(self.types & other.types, frozenset(shared))


_ANY, _NOTHING, _STRING, _NULL = (Allowed(frozenset(types)) for types in (_ALL_TYPES, (), ["string"], ["null"]))


class KeyStatus(IntEnum):
    """How well a key fits a call's schema."""

    REFUSED = 0  # the schema forbids it, or the call has it already
    UNLISTED = 1  # the schema lists other keys, and says nothing of this one
    LISTED = 2
    REQUIRED = 3


@dataclass
class Budget:
    """The schema traversal steps that one reply has left. They are limited because this work runs on the event loop."""

    steps: int = _STEPS_FOR_A_REPLY


class Parameters:
    """The parameters of one call. Those that have been parsed narrow down which branches of the schema can apply."""

    def __init__(self, root: Any, budget: Budget) -> None:
        self._root = root if isinstance(root, dict) else {}
        self._budget = budget
        self._keys: set[str] = set()
        self._values: dict[str, Any] = {}
        self._is_complete = False
        self._allowed: dict[int, Allowed] = {}  # by the id of a schema
        self._fits: dict[int, bool] = {}
        self.has_branches = False  # whether a result has depended on other parameters

    def begin(self, key: str) -> None:
        self._keys.add(key)
        self._budget.steps += _STEPS_FOR_A_PARAMETER

    def note(self, key: str, value: object) -> None:
        self._values[key] = value
        self._fits.clear()

    def complete(self) -> None:
        """Records that no more keys will come, which rules out the branches that require other keys."""
        self._is_complete = True
        self._fits.clear()

    def allowed(self, key: str) -> Allowed:
        """Returns the values that a parameter may have. A parameter that the schema forbids or omits is a string."""
        allowed = self._of_key(self._root, key, {}, 0)
        return allowed if allowed and allowed != _NOTHING else _STRING

    def key_status(self, key: str) -> KeyStatus:
        allowed = _NOTHING if key in self._keys else self._of_key(self._root, key, {}, 0)
        if allowed == _NOTHING:
            return KeyStatus.REFUSED
        if key in self._names(self._root, "required"):
            return KeyStatus.REQUIRED
        return KeyStatus.UNLISTED if allowed is None else KeyStatus.LISTED

    def of_value(self, schema: Any, depth: int = 0) -> Allowed:
        """Returns the values that one of the root's subschemas allows."""
        if not isinstance(schema, dict):
            return _NOTHING if schema is False else _ANY
        if id(schema) in self._allowed or not self._step(depth):
            return self._allowed.get(id(schema), _ANY)
        self._allowed[id(schema)] = _ANY  # the answer for a cycle
        parts = [self._of_own_keywords(schema), *(self.of_value(part, depth + 1) for part in self._all_of(schema))]
        for branches in self._unions(schema):
            parts.append(self._union([self.of_value(branch, depth + 1) for branch in branches]) or _ANY)
        allowed = self._intersection(parts) or _ANY
        self._allowed[id(schema)] = allowed | _NULL if schema.get("nullable") is True else allowed
        return self._allowed[id(schema)]

    def _of_own_keywords(self, schema: dict[str, Any]) -> Allowed:
        types = self._names(schema, "type")
        if schema.keys() <= _STRING_KEYWORDS | ANNOTATIONS and not _STRING_KEYWORDS.isdisjoint(schema):
            types = {"string"}
        types |= {"integer"} if "number" in types else set()
        allowed = Allowed(frozenset(types)) if types and types <= _ALL_TYPES else _ANY
        values = self._spend_on(_values(schema))
        return allowed & Allowed.listing(values) if values else allowed

    def _of_key(self, schema: Any, key: str, known: dict[int, Allowed | None], depth: int) -> Allowed | None:
        """Returns the values that an object's schema allows for a key, or None if the schema does not mention
        the key.
        """
        if not isinstance(schema, dict) or id(schema) in known:
            return known.get(id(schema))
        if not self._step(depth):
            return _ANY
        known[id(schema)] = None  # the answer for a cycle
        parts = [self._of_own_key(schema, key)]
        parts += [self._of_key(part, key, known, depth + 1) for part in self._all_of(schema)]
        for branches in (*self._unions(schema), *self._conditions(schema, depth)):
            self.has_branches = True
            fitting = [branch for branch in branches if self._fit(branch, depth + 1)] or branches
            answers = [self._of_key(branch, key, known, depth + 1) for branch in fitting]
            allowed = self._union(answers)
            parts.append(None if allowed == _NOTHING and None in answers else allowed)
        allowed = self._intersection(parts)
        if allowed is None and "unevaluatedProperties" in schema:
            allowed = self.of_value(schema["unevaluatedProperties"])
        known[id(schema)] = allowed
        return allowed

    def _of_own_key(self, schema: dict[str, Any], key: str) -> Allowed | None:
        properties = _mapping(schema.get("properties"))
        sure = [self.of_value(properties[key])] if key in properties else []
        perhaps: list[Allowed] = []
        for pattern, value in _mapping(schema.get("patternProperties")).items():
            if not self._step(0):
                return self._intersection(sure) or _ANY
            if (matches := self._matches(pattern, key)) is not False:
                (sure if matches else perhaps).append(self.of_value(value))
        if sure:
            return self._intersection(sure)
        others = [self.of_value(schema["additionalProperties"])] if "additionalProperties" in schema else []
        return self._union(perhaps + others)

    def _fit(self, schema: Any, depth: int) -> bool:
        """Returns whether the parameters parsed so far can satisfy an object's schema."""
        if not isinstance(schema, dict):
            return schema is not False
        if id(schema) in self._fits or not self._step(depth):
            return self._fits.get(id(schema), True)
        self._fits[id(schema)] = True  # the answer for a cycle
        self._budget.steps -= len(self._values)
        fits = self._fits[id(schema)] = (
            all(value in (self._of_own_key(schema, key) or _ANY) for key, value in self._values.items())
            and (not self._is_complete or self._names(schema, "required") <= self._keys)
            and all(self._fit(part, depth + 1) for part in self._all_of(schema))
            and all(any(self._fit(branch, depth + 1) for branch in branches) for branches in self._unions(schema))
        )
        return fits

    def _all_of(self, schema: dict[str, Any]) -> list[Any]:
        referred = []
        if isinstance(reference := schema.get("$ref"), str):
            self._budget.steps -= len(reference) // 16
            referred.append(_resolve(reference, self._root))
        return referred + self._spend_on(schema.get("allOf"))

    def _unions(self, schema: dict[str, Any]) -> list[list[Any]]:
        return [branches for keyword in ("anyOf", "oneOf") if (branches := self._spend_on(schema.get(keyword)))]

    def _conditions(self, schema: dict[str, Any], depth: int) -> Iterator[list[Any]]:
        """Yields the subschemas that depend on other parameters, each group as the branches of a union."""
        if "if" in schema:
            if not self._fit(schema["if"], depth + 1):
                yield [schema.get("else")]
            elif _mapping(_mapping(schema["if"]).get("properties")).keys() <= self._values.keys():
                yield [schema.get("then")]
            else:
                yield [schema.get("then"), schema.get("else")]
        for keyword in ("dependentSchemas", "dependencies"):
            for key, dependent in _mapping(schema.get(keyword)).items():
                if not self._step(depth):
                    return
                yield [dependent] if key in self._keys else [dependent, None]

    def _union(self, parts: Iterable[Allowed | None]) -> Allowed | None:
        if len(said := self._said(parts)) < 2:
            return said[0] if said else None
        types = frozenset(kind for part in said for kind in part.types)
        return Allowed(types, frozenset(value for part in said for value in part.values))

    def _intersection(self, parts: Iterable[Allowed | None]) -> Allowed | None:
        return reduce(and_, said) if (said := self._said(parts)) else None

    def _said(self, parts: Iterable[Allowed | None]) -> list[Allowed]:
        """Returns the parts that are not None, and charges the budget for combining them."""
        said = [part for part in parts if part is not None]
        if len(said) < 2:
            return said
        self._budget.steps -= sum(len(part.values) for part in said)
        return said if self._budget.steps >= 0 else [_ANY]

    def _matches(self, pattern: str, key: str) -> bool | None:
        """Returns whether the pattern matches the key, or None if matching could be slow.

        Python's regexes backtrack, and cannot be interrupted.
        """
        if len(pattern) > 200 or re.search(r"\)[*+{]|\(\?(?!:)", pattern):
            return None
        repeats = sum(map(pattern.count, "*+{")) + (not pattern.startswith("^") or "|" in pattern)
        paths = math.comb(len(key) + repeats, repeats) * 2 ** sum(map(pattern.count, "?|"))
        if paths * (len(key) + 1) > _MAX_PATTERN_PATHS:
            return None
        self._budget.steps -= len(pattern) + paths * len(key) // 100
        try:
            with warnings.catch_warnings(action="ignore"):  # they would put a client's text in the log
                return bool(re.search(pattern, key))
        except (re.error, OverflowError):
            return None

    def _step(self, depth: int) -> bool:
        if self._budget.steps <= 0 or depth >= MAX_DEPTH:
            return False
        self._budget.steps -= 1
        return True

    def _names(self, schema: dict[str, Any], keyword: str) -> set[str]:
        return {name for name in self._spend_on(schema.get(keyword)) if isinstance(name, str)}

    def _spend_on(self, value: Any) -> list[Any]:
        """Returns a keyword's value as a list, and charges the budget for it. Returns [] if the budget is too small."""
        items = [] if value is None else _listed(value)
        if len(items) > max(self._budget.steps, 0):
            return []
        self._budget.steps -= len(items)
        return items


def plain_values(schema: Any, root: Any) -> list[str | None] | bool:
    """Returns the values of a schema that allows only strings and null, or True if it allows any string.

    Returns False for any other schema.
    """
    values: list[str | None] = []
    free = False
    for choice in _alternatives(schema, root):
        kinds, listed = _listed(choice.get("type", ["string", "null"])), _values(choice)
        if len(choice.keys() - ANNOTATIONS - {"type"}) > (listed is not None):
            return False
        if listed is None and "type" in choice and all(kind in ("string", "null") for kind in kinds):
            free = free or "string" in kinds
            listed = [None] * ("null" in kinds)
        if listed is None or any(type_of(one) not in kinds or not isinstance(one, str | None) for one in listed):
            return False
        values += listed
    return free or values or False


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """Returns the alternatives of a schema, with references followed and unions flattened.

    Keywords beside a reference or a union are copied to each branch. A branch that is not reached through `$ref` or
    `anyOf` alone keeps a marker keyword, so that `plain_values` never accepts it.
    """
    found: list[dict[str, Any]] = []
    waiting = [schema]
    for _ in range(_MAX_VISITS):
        if not waiting:
            return found
        choice = waiting.pop()
        if not isinstance(choice, dict):
            found.append({})
            continue
        key = next((key for key in ("$ref", "anyOf", "oneOf", "allOf") if choice.get(key)), None)
        if key is None:
            found.append(choice)
            continue
        beside = {name: value for name, value in choice.items() if name != key and name not in ANNOTATIONS}
        if beside or key in ("oneOf", "allOf"):
            beside["allOf"] = []
        branches = [_resolve(choice[key], root)] if key == "$ref" else _listed(choice[key])[:_MAX_VISITS]
        waiting += [{**beside, **(branch if isinstance(branch, dict) else {})} for branch in reversed(branches)]
    return [{}]


def _resolve(reference: Any, root: Any) -> Any:
    return pointed_at(root, reference) if str(reference).partition("/")[0] == "#" else None


def _values(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else _listed(schema["enum"]) if "enum" in schema else None


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
