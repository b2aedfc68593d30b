"""Everyday schemas of tool arguments: from pydantic itself, from Zod itself, and in the style of MCP servers."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field, StringConstraints


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: set[Colour]


class Tagged(BaseModel):
    kind: Literal["tagged"] = "tagged"


class Leaf(BaseModel):
    op: Literal["leaf"]


class Not(BaseModel):
    op: Literal["not"]
    inner: Annotated["Leaf | Not", Field(discriminator="op")]


class Point(BaseModel, frozen=True):
    x: bool
    y: bool


PYDANTIC = {
    "path": pathlib.Path,
    "file_path": pydantic.FilePath,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "bytes": bytes,
    "base64": pydantic.Base64Str,
    "secret": pydantic.SecretStr,
    "url": pydantic.HttpUrl,
    "any_url": pydantic.AnyUrl,
    "ipv4": ipaddress.IPv4Address,
    "any_address": pydantic.IPvAnyAddress,
    "network": ipaddress.IPv4Network,
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
    "timedelta": datetime.timedelta,
    "decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, Field(max_digits=6, decimal_places=2)],
    "regex": re.Pattern,
    "json": pydantic.Json[list[int]],
    "set_of_str": set[str],
    "set_of_int": frozenset[int],
    "set_of_path": set[pathlib.Path] | None,
    "set_of_uuid": set[uuid.UUID],
    "set_of_enum": set[Colour],
    "set_of_literal": Annotated[set[Literal["r", "w", "x"]], Field(min_length=2)],
    "set_of_models": set[Point],
    "set_of_two": Annotated[set[str], Field(min_length=2, max_length=3)],
    "dict": dict[str, int],
    "dict_of_any": dict[str, Any],
    "dict_by_literal": dict[Literal["a", "b"], int],
    "dict_by_enum": dict[Colour, bool],
    "dict_by_int": dict[int, bool],
    "dict_by_uuid": dict[uuid.UUID, bool],
    "dict_by_date": dict[datetime.date, bool],
    "dict_by_url": dict[pydantic.HttpUrl, bool],
    "dict_by_any_url": dict[pydantic.AnyUrl, int],
    "dict_by_path": dict[pathlib.Path, bool],
    "dict_by_pattern": dict[Annotated[str, StringConstraints(pattern="^[a-z]+$")], bool],
    "dict_by_length": dict[Annotated[str, StringConstraints(min_length=1, max_length=3)], bool],
    "dict_of_sets": dict[str, set[int]],
    "dict_not_empty": Annotated[dict[str, bool], Field(min_length=1)],
    "tuple": tuple[int, str],
    "open_tuple": tuple[int, ...],
    "optional": int | None,
    "bounded": Annotated[float, Field(gt=0, le=1)],
    "union": Cat | Dog,
    "tagged": Annotated[Cat | Dog, Field(discriminator="kind")],
    "tagged_by_default": Annotated[Cat | Tagged, Field(discriminator="kind")],
    "tagged_recursive": Not,
    "any": Any,
}

_TEXT, _FLAG = {"type": "string"}, {"type": "boolean"}


def _record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


MCP = {
    "nullable": _TEXT | {"nullable": True},
    "encoded": _TEXT | {"contentEncoding": "base64", "contentMediaType": "image/png"},
    "int32": {"type": "integer", "format": "int32", "minimum": 0},
    "uri_reference": _TEXT | {"format": "uri-reference"},
    "extensions": _TEXT | {"x-order": 1, "deprecated": True, "example": "a", "markdownDescription": "b"},
    "not_hidden": _TEXT | {"pattern": r"^(?!\.)[a-z.]{1,8}$"},
    "not_blank": _TEXT | {"pattern": r"^(?!\s*$).+"},
    "escapes": _TEXT | {"pattern": r"^https?:\/\/[\w\-.]+\u002f[^]?$"},
    "not_a_value": {"type": "string", "enum": ["a", "b", "c"], "not": {"const": "b"}},
    "not_null": {"not": {"type": "null"}},
    "optional": {"anyOf": [{"not": {}}, _TEXT]},
    "not_unique": {"type": "array", "items": _TEXT, "uniqueItems": False},
    "labels": {"type": "array", "items": _TEXT, "uniqueItems": True, "minItems": 1},
    "pair": {"type": "array", "items": [_TEXT, _FLAG], "additionalItems": False},
    "string_keys": {"type": "object", "propertyNames": _TEXT, "additionalProperties": _TEXT},
    "variables": {"type": "object", "propertyNames": {"pattern": "^[A-Z_]+$"}, "additionalProperties": _TEXT},
    "one_or_many": {"oneOf": [_TEXT, {"type": "array", "items": _TEXT}]},
    "titled_enum": {"oneOf": [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]},
    "titled_numbers": {"type": "integer", "oneOf": [{"const": 1, "title": "Low"}, {"const": 2, "title": "High"}]},
    "tagged": {
        "oneOf": [{"$ref": "#/definitions/file"}, {"$ref": "#/definitions/link"}],
        "discriminator": {"propertyName": "type"},
    },
    "wrapped": {"allOf": [{"$ref": "#/definitions/file"}], "description": "A file."},
    "one_of_two_keys": {
        "type": "object",
        "properties": {"id": _TEXT, "name": _TEXT},
        "oneOf": [{"required": ["id"]}, {"required": ["name"]}],
    },
    "dependent": {"type": "object", "properties": {"a": _FLAG, "b": _FLAG}, "dependencies": {"a": ["b"]}},
    "conditional": _record(mode={"enum": ["a", "b"]})
    | {"if": {"properties": {"mode": {"const": "a"}}}, "then": _record(level=_FLAG)},
}
_DEFINITIONS = {"file": _record(type={"const": "file"}, path=_TEXT), "link": _record(type={"enum": ["link"]}, to=_TEXT)}
_DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#", "definitions": _DEFINITIONS}

MODELS = {name: pydantic.create_model("Arguments", value=(kind, ...)) for name, kind in PYDANTIC.items()}
CORPUS = (
    {f"pydantic {name}": model.model_json_schema() for name, model in MODELS.items()}
    | json.loads(pathlib.Path(__file__).with_name("zod.json").read_text())
    | {f"mcp {name}": _record(value=schema) | _DRAFT_7 for name, schema in MCP.items()}
)
