"""Publishes the cache changes of each turn of the event loop as one batch, and replays old batches on request.

No send blocks: ZMQ's own thread does the I/O, and drops batches for a subscriber that is too far behind. That
subscriber sees a gap in the batch numbers, and asks for a replay.
"""

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import msgspec
import zmq
import zmq.asyncio

from monoserve.connectors.events.wire import Config, Event, EventEncoder
from monoserve.connectors.interfaces import Address, without_zone
from monoserve.connectors.roles import CacheObserver
from monoserve.core.cache import CacheChange
from monoserve.core.errors import StartupError

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)

_END_OF_REPLAY = [b"", b"\xff" * 8, b""]
_REPLAYED_PER_TURN = 16  # of the event loop
_LINGER_MS = 500  # at a shutdown, for the last batch to leave
_MAX_INCOMING_BYTES = 4096
_HOSTS = {"*": "0.0.0.0", "localhost": "127.0.0.1", "lo": "127.0.0.1"}  # ZMQ's names for addresses


class Publisher(CacheObserver):
    def __init__(self, config: Config, server: Address, has_tenants: bool) -> None:
        """Binds the ports at once, so that a clash is reported before the weights are read."""
        listens = _listens(config.endpoint)
        endpoint = _confined(config.endpoint, server) if listens else config.endpoint
        replay = config.replay_endpoint and _confined(config.replay_endpoint, server)
        self._encoder, self._topic = EventEncoder(hides_salts=has_tenants), config.topic.encode()
        self._events: list[Event] = []
        self._kept: deque[tuple[bytes, bytes]] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._next_number = 0
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.PUB, socket_class=zmq.Socket)  # type: ignore[arg-type]
        self._router = self._context.socket(zmq.ROUTER)
        endpoint = self._open(self._socket, endpoint, config.hwm, listens)
        room = 2 * config.buffer_steps + 2  # a whole replay twice, since ZMQ counts what has left only in halves
        replay = replay and self._open(self._router, replay, room, listens=True)
        self._config = msgspec.structs.replace(config, endpoint=endpoint, replay_endpoint=replay)
        log.info("KV events go to %s, with prompts' tokens in them and no key to guard them", endpoint)

    def routes(self) -> Mapping[str, "Handler"]:
        from aiohttp import web  # imported here, since an LLM does not need aiohttp

        async def sources(_: web.Request) -> web.Response:
            return web.json_response({"0": msgspec.structs.asdict(self._config)})

        return {"/kv_event_sources": sources}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._serve_replays())
        try:
            yield
        finally:
            self._events += self._encoder.events(CacheChange("cleared", "", []))
            self._send()
            task.cancel()
            await asyncio.wait([task])
            self.close()

    def close(self) -> None:
        self._context.destroy()  # left to the garbage collector, this can hang

    def cache_changed(self, change: CacheChange) -> None:
        if not self._events:  # sent on the loop's next turn, after the step that evicted these has been launched
            asyncio.get_running_loop().call_soon(self._send)
        self._events += self._encoder.events(change)

    def _send(self) -> None:
        events, self._events = self._events, []
        if events and not self._socket.closed:
            batch = self._next_number.to_bytes(8, "big"), msgspec.msgpack.encode([time.time(), events, 0])
            self._next_number += 1
            self._kept.append(batch)
            self._socket.send_multipart([self._topic, *batch], zmq.DONTWAIT)

    async def _serve_replays(self) -> None:
        router = self._router
        while True:
            asker, *frames = await router.recv_multipart()
            await asyncio.sleep(0)  # yields to the loop, which `recv_multipart` does not if a message is waiting
            if len(frames) != 2 or frames[0] or len(frames[1]) != 8:
                continue
            skipped = int.from_bytes(frames[1], "big") - (self._next_number - len(self._kept))
            for count, batch in enumerate(list(self._kept)[max(skipped, 0) :], 1):
                await router.send_multipart([asker, b"", self._topic, *batch])
                if count % _REPLAYED_PER_TURN == 0:
                    await asyncio.sleep(0)
            await router.send_multipart([asker, b"", *_END_OF_REPLAY])

    def _open(self, socket: zmq.Socket[Any], endpoint: str, most_queued: int, listens: bool) -> str:
        """Binds or connects a socket. Returns the endpoint, with the actual port in place of a `*`."""
        socket.sndhwm, socket.maxmsgsize, socket.ipv6 = most_queued, _MAX_INCOMING_BYTES, "[" in endpoint
        # A peer that leaves during the shutdown is waited for as long as the linger said when the socket was bound,
        # whatever `close` is given later. By default that is for ever.
        socket.linger = _LINGER_MS
        try:
            (socket.bind if listens else socket.connect)(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise StartupError(f"--kv-events-config cannot use {endpoint!r}: {error.strerror}") from None
        return socket.getsockopt_string(zmq.LAST_ENDPOINT) if endpoint.endswith(":*") else endpoint


def _listens(endpoint: str) -> bool:
    """Returns whether to bind to an endpoint: by vLLM's rule, or because nobody could connect to its address."""
    return "*" in endpoint or "::" in endpoint or endpoint.startswith(("ipc://", "inproc://", "tcp://0.0.0.0:"))


def _confined(endpoint: str, server: Address) -> str:
    """Returns the endpoint to listen on, in which a wildcard has become the server's own address."""
    if not (parts := re.fullmatch(r"(?!ipc|inproc)(\w+)://(.*):([^:]*)", endpoint)):
        return endpoint
    scheme, host, port = parts.groups()
    address = None  # an interface's name has none
    with suppress(ValueError):
        address = without_zone(_HOSTS.get(host, host.strip("[]")))
    if address and (address.is_loopback or address == server):
        return endpoint
    if server.is_unspecified and not (address and address.version > server.version):
        return endpoint
    if address and address.is_unspecified:
        return f"{scheme}://{server if server.version == 4 else f'[{server}]'}:{port}"
    raise StartupError(
        f"--kv-events-config would listen on {endpoint}, where the server does not, and events hold prompts; write * "
        "for the host, start a server with that --host, or give the endpoint of an indexer to connect to"
    )
