"""The `kv_transfer_params` that a router carries from a producer to a consumer. Anyone could have written them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from monoserve.connectors.protocol import Params
from monoserve.core.errors import InvalidRequest
from monoserve.core.sampling import MAX_CHOICES

FOR_PRODUCER, FOR_CONSUMER = "do_remote_decode", "do_remote_prefill"

WORD = r"\A(?:[A-Za-z0-9_.-]{1,255}|[0-9A-Fa-f:.]{2,45})\Z"  # a name, a lease id or an address, and no more of a URL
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


def read_handover(params: Params) -> Handover | None:
    if not params.get(FOR_CONSUMER):
        return None
    try:
        return msgspec.convert(params, Handover)
    except msgspec.ValidationError as error:
        message = f"kv_transfer_params must be those that a monoserve prefill server gave: {error}"
        raise InvalidRequest(message, "kv_transfer_params") from None
