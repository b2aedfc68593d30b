"""What is said over a link, in MessagePack. A ticket is the consumer's number for its dealings over one prompt."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from aiohttp import ClientWebSocketResponse, WSMsgType, web
from msgspec import Struct

from monoserve.connectors.protocol import WeightsId
from monoserve.core.sampling import SamplingParams

PROTOCOL = 4  # raise it with any change here, or in what a block's bytes mean
LINK_PATH = "/kv/link"
MAX_MESSAGE_BYTES = 2**25


class Greeting(Struct):
    """The part of a `Hello` that no version may change."""

    protocol: int


class Region(Struct):
    """A pool, as NIXL reads it."""

    agent: str
    metadata: bytes
    address: int
    num_blocks: int
    block_bytes: int  # more than the model's layers take, if an EAGLE head's follow them
    gpu: int | None
    exported: bytes  # a GPU's, for `map_exported`


class Hello(Greeting):
    """The producer's first message."""

    model: str
    traits: dict[str, str]
    weights: WeightsId
    lease_s: float
    region: Region


class Sample(Struct):
    """A prompt's first token, and how it was chosen."""

    token: int
    params: SamplingParams


class _Message(Struct, tag=True):
    pass


class Prefill(_Message):
    ticket: int
    tokens: list[int]
    params: SamplingParams
    salt: str
    priority: int
    weights: WeightsId
    patience_s: float  # with no progress
    adapter_digest: bytes  # empty for the base model


class Claim(_Message):
    """Of a lease that a router has carried over."""

    ticket: int
    lease: str


class Release(_Message):
    """Ends a ticket, however far it has come."""

    ticket: int


class Ping(_Message):
    """Renews the leases of all open tickets."""


class Granted(_Message):
    ticket: int
    weights: WeightsId
    digest: bytes
    blocks: list[int]
    sample: Sample | None


class Refused(_Message):
    ticket: int
    weights: WeightsId | None  # if they may be the cause
    reason: str


class Released(_Message):
    ticket: int
    was_held: bool


class Pong(_Message):
    backlog: int  # tokens to compute, but for this link's own


class Withdraw(_Message):
    """The pool is going. The consumer closes the link once it no longer reads or maps it."""


Ask = Prefill | Claim | Release | Ping
Answer = Granted | Refused | Released | Pong | Withdraw


class Channel:
    """Sends in order and without waiting, so that a peer that does not read holds nobody up."""

    def __init__(self, socket: ClientWebSocketResponse | web.WebSocketResponse) -> None:
        self._socket = socket
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write())

    def send(self, message: Struct) -> None:
        self._outbox.put_nowait(msgspec.msgpack.encode(message))

    async def frames(self) -> AsyncIterator[bytes]:
        """Ends when the connection does."""
        while (frame := await self._socket.receive()).type is WSMsgType.BINARY:
            yield frame.data

    def stop(self) -> None:
        self._writer.cancel()

    async def _write(self) -> None:
        with suppress(OSError):  # the reader sees the end too
            while True:
                await self._socket.send_bytes(await self._outbox.get())
