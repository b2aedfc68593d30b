"""A consumer's end of one link. It pings while any ticket is open, so that a silent producer ends every wait on it."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from aiohttp import ClientWebSocketResponse

from monoserve.connectors.nixl import messages as m
from monoserve.connectors.nixl.reader import RemoteKVReader
from monoserve.connectors.nixl.routes import Tables
from monoserve.core.errors import PeerError

log = logging.getLogger(__name__)

_ANSWERS = msgspec.msgpack.Decoder(m.Answer)
_PINGS = 4  # in one lease duration or peer timeout, whichever is shorter


async def hang_up(socket: ClientWebSocketResponse) -> None:
    """Closes a socket, waiting at most a second, since a stopped producer would never answer."""
    with suppress(TimeoutError):
        async with asyncio.timeout(1):
            await socket.close()


class Link:
    def __init__(
        self, url: str, socket: ClientWebSocketResponse, hello: m.Hello, reader: RemoteKVReader, timeout_s: float
    ) -> None:
        self.url, self.hello = url, hello
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[str] = self._loop.create_future()  # its result is the reason
        self.pinged_at = -math.inf
        self.is_silent = False  # the link was closed because a ping went unanswered
        self._socket, self._channel, self._reader, self._timeout_s = socket, m.Channel(socket), reader, timeout_s
        self._numbers = itertools.count()
        self._tickets: set[int] = set()
        self._answers: dict[int, asyncio.Future[m.Answer | None]] = {}  # by ticket; None if the link ends first
        self._others_tokens = self._own_tokens = 0
        self._pong: asyncio.Future[None] | None = None
        self._next_ping: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: self._channel.stop())  # even if it is cancelled before it has begun

    @property
    def is_pinged(self) -> bool:
        return self._pong is not None

    @property
    def load(self) -> float:
        """The tokens that the producer has yet to compute, or infinity while a ping is unanswered."""
        return math.inf if self.is_pinged else self._others_tokens + self._own_tokens

    @contextmanager
    def ticket(self) -> Iterator[int]:
        """Opens a ticket. Leaving the `with` block, for whatever reason, ends the ticket's prefill or lease."""
        self._tickets.add(ticket := next(self._numbers))
        self._keep_pinging()
        try:
            yield ticket
        finally:
            if ticket in self._tickets:
                self._tickets.remove(ticket)
                self._channel.send(m.Release(ticket))

    def give_back(self, lease_id: str) -> None:
        with self.ticket() as ticket:
            self._channel.send(m.Claim(ticket, lease_id))

    async def ask(self, ask: m.Prefill | m.Claim) -> m.Granted | m.Refused:
        num_tokens = len(ask.tokens) if isinstance(ask, m.Prefill) else 0
        self._own_tokens += num_tokens
        try:
            answer = await self._call(ask)
        finally:
            self._own_tokens -= num_tokens
        if not isinstance(answer, m.Granted | m.Refused):
            raise PeerError("its answer makes no sense")
        return answer

    async def read(self, targets: Tables, sources: Tables) -> None:
        self._check_open()
        await self._reader.read(targets, sources, self.closed, self.close)

    async def release(self, ticket: int) -> bool:
        """Releases a ticket's lease, and returns whether it was still valid."""
        answer = await self._call(m.Release(ticket))
        self._tickets.remove(ticket)
        return isinstance(answer, m.Released) and answer.was_held

    def ping(self) -> asyncio.Future[None]:
        """Pings the producer. The future completes with the answer, and never if there is none."""
        if not self._pong:
            self._pong, self.pinged_at = self._loop.create_future(), time.monotonic()
            alarm = self._loop.call_later(self._timeout_s, self._give_up)
            self._pong.add_done_callback(lambda _: alarm.cancel())
            self._channel.send(m.Ping())
        return self._pong

    def close(self, reason: str) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)
            log.warning("The link to the prefill server at %s has ended: %s", self.url, reason)
            self._detached = self._reader.detach()  # now, so that it cannot come after a later link's first read
            for ticket in self._answers:
                self._settle(ticket, None)

    def _give_up(self) -> None:
        self.is_silent = True
        self.close(f"it has not answered for {self._timeout_s:g} s (--kv-peer-timeout)")

    def _check_open(self) -> None:
        if self.closed.done():
            raise PeerError(self.closed.result())

    async def _call(self, ask: m.Prefill | m.Claim | m.Release) -> m.Answer:
        self._check_open()
        self._answers[ask.ticket] = self._loop.create_future()
        self._channel.send(ask)
        try:
            # Not a wait on `closed` as well: removing each waiter from that future would scan all the others.
            answer = await self._answers[ask.ticket]
        finally:
            del self._answers[ask.ticket]
        if answer is None:
            raise PeerError(self.closed.result())
        return answer

    def _settle(self, ticket: int, answer: m.Answer | None) -> None:
        if (waiting := self._answers.get(ticket)) and not waiting.done():  # otherwise nobody waits for it any more
            waiting.set_result(answer)

    def _keep_pinging(self) -> None:
        def tick() -> None:
            self._next_ping = None
            if self._tickets and not self.closed.done():
                self.ping()
                self._keep_pinging()

        if not self._next_ping:
            self._next_ping = self._loop.call_later(min(self._timeout_s, self.hello.lease_s) / _PINGS, tick)

    async def _run(self) -> None:
        listening = asyncio.create_task(self._listen())
        try:
            await asyncio.wait([self.closed])
            # A producer on its way to sleep takes the end of the connection to mean that its pool is unmapped.
            await asyncio.wait([self._detached], timeout=self._timeout_s)
        finally:
            listening.cancel()
            await hang_up(self._socket)

    async def _listen(self) -> None:
        with suppress(msgspec.DecodeError):
            async for frame in self._channel.frames():
                answer = _ANSWERS.decode(frame)
                if isinstance(answer, m.Withdraw):
                    self.close("it is going to sleep or shutting down")
                elif isinstance(answer, m.Pong):
                    self._others_tokens, pong, self._pong = answer.backlog, self._pong, None
                    if pong:
                        pong.set_result(None)
                else:
                    self._settle(answer.ticket, answer)
        self.close("the connection was lost")
