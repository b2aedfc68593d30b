"""From the bytes of a body to its struct. A field that is null counts as absent, and an unknown one is ignored."""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from monoserve.api.large_json import TokenIds, check_values, count_brackets, decode_object, giving_way
from monoserve.api.unsupported import INSTEAD, UNSUPPORTED, UNSUPPORTED_IN_GENERATION
from monoserve.api.wire import Body, GenerationBody
from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import StructuredOutputsParams

T = TypeVar("T")
B = TypeVar("B", bound=Body)
S = TypeVar("S", bound=Struct)

MAX_DEPTH = 200  # room for the deepest schema, and little enough for code that recurses into a value
# The others are in a dump of vLLM's own class, and only choose its backend.
_STRUCTURED_OUTPUTS_KEYS = {
    *StructuredOutputsParams.__annotations__,
    "_backend",
    "_backend_was_auto",
    "disable_fallback",
}


class _TransferOnly(Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"{}")


def parse(data: bytes, kind: type[B]) -> B:
    fields = decode(data)
    lacking = UNSUPPORTED_IN_GENERATION if issubclass(kind, GenerationBody) else UNSUPPORTED
    for name in sorted((fields.keys() & lacking.keys()).difference(kind.__struct_fields__)):
        if fields[name] not in lacking[name]:
            raise unsupported(name)
    if isinstance(asked := fields.get("structured_outputs"), dict):
        for name in sorted(asked.keys() - _STRUCTURED_OUTPUTS_KEYS):
            if asked[name] is not None:
                known = ", ".join(StructuredOutputsParams.__annotations__)
                raise InvalidRequest(f"structured_outputs has no key `{name}`; it takes {known}", "structured_outputs")
    # Converting them would make an object of each id again.
    packed = {name: value.packed for name, value in fields.items() if isinstance(value, TokenIds)}
    with giving_way(data):
        body = convert(fields | dict.fromkeys(packed, ()), kind)
    for name in packed.keys() & kind.__struct_fields__:
        setattr(body, name, packed[name])
    return body


def decode(data: bytes) -> dict[str, Any]:
    try:
        fields = _check_depth(decode_object(data), data)
    except RecursionError:
        raise InvalidRequest(f"the body nests objects and arrays more than {MAX_DEPTH} deep; flatten it") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"the body must be a JSON object in UTF-8: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


def decode_shallow(data: bytes) -> Any:
    """For JSON within a body's string. Raises ValueError if it is broken or too large, or RecursionError."""
    check_values(data)
    return _check_depth(msgspec.json.decode(data), data)


def _check_depth(decoded: T, data: bytes) -> T:
    """Raises RecursionError beyond MAX_DEPTH. msgspec does so only when the stack is all but used up."""
    if count_brackets(data) <= MAX_DEPTH:
        return decoded
    level: list[Any] = [[decoded]]
    for _ in range(MAX_DEPTH + 1):
        inner = (value for outer in level for value in (outer.values() if type(outer) is dict else outer))
        if not (level := [value for value in inner if type(value) in (dict, list)]):
            return decoded
    raise RecursionError


def transfer_params(data: bytes) -> dict[str, Any]:
    """Of a body that may be wrong in every other way."""
    if b"kv_transfer_params" not in data:
        return {}
    try:
        return decode_object(bytes(msgspec.json.decode(data, type=_TransferOnly).kv_transfer_params))
    except (ValueError, RecursionError):
        return {}


def convert(fields: dict[str, Any], kind: type[S]) -> S:
    """In lax mode, which takes 4.0 or "4" for an integer and 0 for false, as vLLM does."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise InvalidRequest(str(error).replace("`$.", "`"), named[1] if named else None) from None


def unsupported(field: str) -> InvalidRequest:
    cure = INSTEAD.get(field, "remove it")
    return InvalidRequest(
        f"monoserve does not support `{field}` here, and ignoring it would change the result; {cure}", field
    )
