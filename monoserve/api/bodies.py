"""Parses a request body into its struct. A null field counts as absent, and an unknown field is ignored."""

import re
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from monoserve.api.large_json import JsonText, TokenIds, check_values, decode_object, put_back, yielding_gil
from monoserve.api.unsupported import INSTEAD, UNSUPPORTED, UNSUPPORTED_IN_GENERATION
from monoserve.api.wire import Body, ClosedKeys, GenerationBody
from monoserve.core.errors import InvalidRequest
from monoserve.core.piece_cache import NO_CACHE, PieceCache

T = TypeVar("T")
B = TypeVar("B", bound=Body)
S = TypeVar("S", bound=Struct)

MAX_DEPTH = 200  # enough for the deepest schema, and safe for code that recurses into a value
# Present when a client serialises vLLM's class.
_VLLM_BACKEND_KEYS = ("_backend", "_backend_was_auto", "disable_fallback")


class _TransferOnly(Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"{}")


def parse(text: JsonText, kind: type[B], cache: PieceCache) -> tuple[B, int]:
    """Returns the body, and how many of its bytes were packed as token ids. `cache` is the tenant's scope."""
    fields = decode(text, cache)
    return read(fields, kind), sum(ids.num_bytes for ids in fields.values() if isinstance(ids, TokenIds))


def read(fields: dict[str, Any], kind: type[B]) -> B:
    """Makes the struct from decoded fields, and refuses those that must not be ignored."""
    lacking = UNSUPPORTED_IN_GENERATION if issubclass(kind, GenerationBody) else UNSUPPORTED
    for name in sorted((fields.keys() & lacking.keys()).difference(kind.__struct_fields__)):
        if not _has_no_effect(fields[name], lacking[name]):
            raise unsupported(name)
    for name in fields.keys() & kind.closed:
        _check_keys(fields[name], name, name, kind.closed)
    # Packed token ids skip the conversion, which would turn each id back into a Python object.
    packed = {name: value for name, value in fields.items() if isinstance(value, TokenIds)}
    with yielding_gil():
        body = convert(fields | dict.fromkeys(packed, ()), kind)
    for name in packed.keys() & kind.__struct_fields__:
        setattr(body, name, packed[name].packed)
    return body


def _has_no_effect(value: Any, harmless: tuple[Any, ...]) -> bool:
    for each in harmless:
        with suppress(msgspec.ValidationError):
            if value == each or msgspec.convert(value, type(each), strict=False) == each:
                return True
    return False


def _check_keys(value: Any, path: str, field: str, closed: ClosedKeys) -> None:
    for key, inner in value.items() if isinstance(value, dict) and path in closed else ():
        if inner is not None and key not in closed[path] and key not in _VLLM_BACKEND_KEYS:
            raise InvalidRequest(f"{path} has no key `{key}`; it takes {', '.join(closed[path])}", field)
        _check_keys(inner, f"{path}.{key}", field, closed)


def decode(text: JsonText, cache: PieceCache = NO_CACHE) -> dict[str, Any]:
    try:
        fields = _check_depth(decode_object(text, cache), text)
        fields = put_back(fields, text.lifted) if text.lifted else fields
    except RecursionError:
        raise InvalidRequest(f"the body nests objects and arrays more than {MAX_DEPTH} deep; flatten it") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"the body must be a JSON object in UTF-8: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


def decode_shallow(data: bytes) -> Any:
    """Decodes JSON that a body holds in a string.

    Raises ValueError if the JSON is invalid or too large, and RecursionError if it is too deep.
    """
    check_values(data)
    return _check_depth(msgspec.json.decode(data), JsonText(data))


def _check_depth(decoded: T, text: JsonText) -> T:
    """Raises RecursionError for nesting beyond MAX_DEPTH. msgspec raises only when the stack is nearly full."""
    if text.num_brackets <= MAX_DEPTH:
        return decoded
    level: list[Any] = [[decoded]]
    for _ in range(MAX_DEPTH + 1):
        inner = (value for outer in level for value in (outer.values() if type(outer) is dict else outer))
        if not (level := [value for value in inner if type(value) in (dict, list)]):
            return decoded
    raise RecursionError


def transfer_params(data: bytes) -> dict[str, Any]:
    """Returns the `kv_transfer_params` of a body, even if the rest of the body is invalid."""
    if b"kv_transfer_params" not in data:
        return {}
    try:
        return decode_object(JsonText(bytes(msgspec.json.decode(data, type=_TransferOnly).kv_transfer_params)))
    except (ValueError, RecursionError):
        return {}


def convert(fields: dict[str, Any], kind: type[S]) -> S:
    """Converts fields to a struct in lax mode, which accepts 4.0 or "4" as an integer and 0 as false, like vLLM."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise InvalidRequest(str(error).replace("`$.", "`"), named[1] if named else None) from None


def unsupported(field: str) -> InvalidRequest:
    hint = INSTEAD.get(field, "remove it")
    return InvalidRequest(
        f"monoserve does not support `{field}` here, and ignoring it would change the result; {hint}", field
    )
