"""The `kv_transfer_params` that a router carries from a producer to a consumer. They are untrusted input."""

import secrets
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from monoserve.connectors.protocol import Params
from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import MAX_CHOICES

FOR_PRODUCER, FOR_CONSUMER = "do_remote_decode", "do_remote_prefill"

WORD = r"\A(?:[A-Za-z0-9_.-]{1,255}|[0-9A-Fa-f:.]{2,45})\Z"  # a name, a lease id or an address, but no URL syntax
_Text = Annotated[str, Meta(pattern=WORD)]


class Handover(Struct):
    remote_host: _Text
    remote_port: Annotated[int, Meta(ge=1, le=65535)]
    remote_leases: Annotated[list[_Text | None], Meta(max_length=MAX_CHOICES)]  # for each prompt, if it has one

    @property
    def lease_ids(self) -> set[str]:
        return set(filter(None, self.remote_leases))

    def as_params(self) -> dict[str, Any]:
        return {FOR_CONSUMER: True, FOR_PRODUCER: False, "transfer_mode": "pull", **msgspec.structs.asdict(self)}


def prefill_request_sampling(params: Params, seed: int | None, min_tokens: int | None) -> dict[str, int]:
    """Returns the changes to a router's prefill request that let a consumer pass its first token on."""
    if not params.get(FOR_PRODUCER):
        return {}
    changes = {}
    if seed in (None, -1):  # or servers with the same --seed would repeat each other's draws
        changes["seed"] = secrets.randbits(64)
    if min_tokens == 1:  # routers add this, and it masks stop tokens that the client allows
        changes["min_tokens"] = 0
    return changes


def read_handover(params: Params) -> Handover | None:
    if not params.get(FOR_CONSUMER):
        return None
    try:
        return msgspec.convert(params, Handover)
    except msgspec.ValidationError as error:
        message = f"kv_transfer_params must be those that a monoserve prefill server gave: {error}"
        raise InvalidRequest(message, "kv_transfer_params") from None
