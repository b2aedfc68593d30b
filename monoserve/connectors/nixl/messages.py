"""The messages of a link, in MessagePack. A ticket is the consumer's number for one prompt's transfer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, TypeVar

import msgspec
from aiohttp import ClientWebSocketResponse, WSMsgType, web
from msgspec import Meta, Struct

from monoserve.connectors.protocol import ImageFile, WeightsId
from monoserve.core.page_map import PageMap
from monoserve.core.sampling import SamplingParams

T = TypeVar("T")
Socket = ClientWebSocketResponse | web.WebSocketResponse

PROTOCOL = 8  # raise it with any change here, or in what a page's bytes mean
LINK_PATH = "/kv/link"
MAX_MESSAGE_BYTES = 2**25
MAX_IMAGE_BYTES = 3 * 2**23  # in one message; a consumer computes a prompt with more itself
# A message goes in WebSocket frames of this size, and ends with a shorter one. Anyone may open the socket, and a limit
# on frames that fitted whole prompts would let strangers fill the producer's memory before they had proved anything.
PIECE_BYTES = 2**16


class Greeting(Struct):
    """The part of the producer's first message that no version may change."""

    protocol: int


class Challenge(Greeting):
    """The producer's first message. With `needs_proof`, a `Proof` and a `Verdict` follow; see handshake.py."""

    nonce: bytes
    needs_proof: bool
    has_tenants: bool


class Proof(Struct):
    nonce: bytes
    addresses: list[str]  # the producer as the consumer reached it; empty for a --prefill-peer
    macs: list[bytes]  # one for each of the consumer's keys


class Verdict(Struct):
    mac: bytes
    refusal: str


class Region(Struct):
    """Describes one rank's pool, so that NIXL can read it."""

    agent: str
    metadata: bytes
    address: int
    num_pages: int
    page_stride: int  # in bytes
    page_map: PageMap
    gpu: int | None
    exported: bytes  # the handle of a pool on a GPU, for `map_exported`


class Hello(Struct):
    """The producer's first message to a consumer that it has admitted."""

    model: str
    traits: dict[str, str]
    weights: WeightsId
    lease_s: float
    regions: Annotated[list[Region], Meta(min_length=1)]  # by rank


class Sample(Struct):
    """A prompt's first token, and the parameters that it was sampled with."""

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
    patience_s: float  # how long the prefill may go without progress
    adapter_digest: bytes  # empty for the base model
    images: list[ImageFile] = []


class Claim(_Message):
    """Claims a lease whose id a router has passed on."""

    ticket: int
    lease: str


class Release(_Message):
    """Ends a ticket's prefill or lease, at whatever stage it is."""

    ticket: int


class Ping(_Message):
    """Renews the leases of all open tickets."""


class Granted(_Message):
    ticket: int
    weights: WeightsId
    digest: bytes
    pages: list[int]
    sample: Sample | None


class Refused(_Message):
    ticket: int
    weights: WeightsId | None  # the producer's, if they may be the cause
    reason: str


class Released(_Message):
    ticket: int
    was_held: bool


class Pong(_Message):
    backlog: int  # tokens to compute, not counting this link's prompts


class Withdraw(_Message):
    """The pool is about to be released. The consumer closes the link once it no longer reads or maps the pool."""


Ask = Prefill | Claim | Release | Ping
Answer = Granted | Refused | Released | Pong | Withdraw


async def send(socket: Socket, message: Struct) -> None:
    data = msgspec.msgpack.encode(message)
    for start in range(0, len(data) + 1, PIECE_BYTES):
        await socket.send_bytes(data[start : start + PIECE_BYTES])


async def receive(socket: Socket, kind: type[T], most_bytes: int = MAX_MESSAGE_BYTES) -> T:
    """Raises ConnectionResetError if the connection ends first, and DecodeError if the message is of another kind."""
    return msgspec.msgpack.decode(await _receive_bytes(socket, most_bytes), type=kind)


async def _receive_bytes(socket: Socket, most_bytes: int) -> bytearray:
    data = bytearray()
    while (frame := await socket.receive()).type is WSMsgType.BINARY:
        data += frame.data
        if len(data) > most_bytes:
            raise msgspec.DecodeError(f"a message is longer than {most_bytes:,} bytes")
        if len(frame.data) != PIECE_BYTES:
            return data
    raise ConnectionResetError


class Channel:
    """Sends messages in order from a queue, so that a peer that does not read blocks no caller."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._outbox: asyncio.Queue[Struct] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write())

    def send(self, message: Struct) -> None:
        self._outbox.put_nowait(message)

    async def frames(self) -> AsyncIterator[bytearray]:
        """Yields whole messages, and ends when the connection does."""
        with suppress(ConnectionResetError):
            while True:
                yield await _receive_bytes(self._socket, MAX_MESSAGE_BYTES)

    def stop(self) -> None:
        self._writer.cancel()

    async def _write(self) -> None:
        with suppress(OSError):  # `frames` also sees that the connection has ended
            while True:
                await send(self._socket, await self._outbox.get())
