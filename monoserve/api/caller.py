"""A client during one HTTP request: its tenant, its share of the memory budget, its body and its reply.

Whatever is large is parsed or encoded on a thread, so that it does not hold up the event loop.
"""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from aiohttp import web

from monoserve.api import bodies
from monoserve.api.encoding import encode, pieces
from monoserve.api.errors import MAX_BODY_BYTES, drop_locals
from monoserve.api.large_json import count_brackets, parsed_size
from monoserve.api.responses.store import ResponseStore
from monoserve.api.service import Service
from monoserve.core.memory_budget import Claim

T = TypeVar("T")

PIECE_BYTES = 2**16
BUFFER_BYTES = 5 * PIECE_BYTES  # a piece of a reply, what it was made from, and what the socket has not taken
SMALL_REPLY_BYTES = 2**17  # spelling out more would hold up the event loop
_INLINE_BYTES = 2048  # a smaller body is dealt with in less time than a thread takes to answer
# Bodies with more bytes, or more objects and arrays, take turns, and so leave most of the GIL to the others.
_HUGE_BYTES, _HUGE_BRACKETS = 2**20, 2**14
_BYTES_PER_CHOICE = 64  # of a body, that take as long to deal with as one more choice does
_SMALL_PART_BYTES = 2**12
_OVERHEAD_BYTES = 2**14  # of the connection, the task and the objects around any request


class Caller:
    def __init__(self, http: web.Request, service: Service, tenant: str) -> None:
        self.http = http
        self.service = service
        self.tenant = tenant
        self.claim = Claim(service.model.budget)
        self.overhead = _OVERHEAD_BYTES + header_bytes(http.raw_headers)  # all but its body and its reply
        self.body_bytes = 0
        self._parts: list[bytes] = []  # of the body
        self._work: Future[Any] | None = None  # on a thread

    @property
    def responses(self) -> ResponseStore:
        return self.service.responses.of(self.tenant)

    @property
    def data(self) -> bytes:
        """The body, until it has been read."""
        return b"".join(self._parts)

    def close(self) -> None:
        """A thread cannot be interrupted, so its memory counts until it notices that the client has left."""
        service, claim, self._parts = self.service, self.claim, []
        claim.is_abandoned = True
        if self._work:
            self._work.add_done_callback(lambda _: service.release(claim))
        else:
            service.release(claim)

    async def receive(self) -> None:
        """A body counts as it arrives, so that an upload which stalls holds no more than it has sent."""
        content, parts, overhead = self.http.content, self._parts, self.overhead
        while not parts or not content.at_eof():
            try:
                if parts:
                    await self.service.heavy_turns.take()  # reading on copies and inflates more, on the event loop
                part = await content.readany()
            except asyncio.CancelledError:
                await self._leave_in_turn()
                raise
            if parts and len(parts[-1]) < _SMALL_PART_BYTES:  # tiny parts would take many times their size
                parts[-1] += part
            else:
                parts.append(part)
            self.body_bytes += len(part)
            if self.body_bytes > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, self.body_bytes)
            self.claim.resize(overhead + self.body_bytes)

    async def read(
        self,
        kind: type[bodies.B],
        prepare: Callable[[bodies.B], T],
        recalled_bytes: Callable[[bodies.B], int] | None = None,
    ) -> T:
        """Parses the body and runs `prepare` on it. That may be on another thread, so it must touch no engine state.

        `recalled_bytes` is for a body that names more than it holds, as a few bytes can name a long conversation.
        """
        if not self._parts:
            await self.receive()
        parsed: list[bodies.B] = []  # the thread that uses the body takes it, so that a large one is freed there too

        def parse() -> int:
            """Returns the size of a plain body that is as much work as this one."""
            self._parts = [data := self.data]
            self.claim.grow(parsed_size(data))
            parsed.append(body := bodies.parse(data, kind))
            self.service.adapter_for(body.model)  # an unknown name is refused before any other work
            recalled = recalled_bytes(body) if recalled_bytes else 0
            return len(data) + recalled + _BYTES_PER_CHOICE * (getattr(body, "n", None) or 0)

        def work() -> T:
            if not parsed:
                parse()
            return prepare(parsed.pop())

        size = self.body_bytes
        is_huge = size > _HUGE_BYTES or (
            size > _HUGE_BRACKETS and sum(map(count_brackets, self._parts)) > _HUGE_BRACKETS
        )
        if size <= _INLINE_BYTES:
            await self.service.light_turns.take()
            size = parse()
        elif recalled_bytes and not is_huge:
            size = await self._on_thread(self.service.bodies, parse)
        threads = self.service.huge_bodies if is_huge or size > _HUGE_BYTES else self.service.bodies
        result = work() if size <= _INLINE_BYTES else await self._on_thread(threads, work)
        self._parts = []
        return result

    async def reply(self, make: Callable[[], Any], num_bytes: int, request_id: str = "") -> web.StreamResponse:
        """Answers with the JSON that `make` gives, which takes about `num_bytes`."""

        def spell() -> Iterator[bytes]:
            yield from pieces(make())

        is_small = num_bytes <= SMALL_REPLY_BYTES
        rest = iter(()) if is_small else spell()
        return await self.send(encode(make()) if is_small else await self._next_piece(rest), rest, request_id)

    async def send(self, first: bytes, rest: Iterator[bytes], request_id: str = "") -> web.StreamResponse:
        """Answers with JSON in pieces, of which only the last may be short. What does not fit in one is written before
        the claim is given back, and has no Content-Length."""
        headers = {"Content-Type": "application/json"} | ({"X-Request-Id": request_id} if request_id else {})
        if len(first) < PIECE_BYTES:
            return web.Response(body=first, headers=headers)
        if not self.claim.has_started:  # a job has claimed room for its reply
            self.claim.grow(len(first) + BUFFER_BYTES)
        await (response := web.StreamResponse(headers=headers)).prepare(self.http)
        await self.write(response, rest, first)
        await response.write_eof()
        return response

    async def write(self, response: web.StreamResponse, rest: Iterator[bytes], piece: bytes = b"") -> None:
        """Each piece is made only when the client has taken the one before."""
        try:
            while piece or (piece := await self._next_piece(rest)):
                for start in range(0, len(piece), 2 * PIECE_BYTES):  # the transport copies what the socket leaves
                    await response.write(piece[start : start + 2 * PIECE_BYTES])
                piece = b""
        except Exception:
            if self.http.transport:  # nothing valid can follow half of a JSON value
                self.http.transport.abort()
            raise

    async def _next_piece(self, rest: Iterator[bytes]) -> bytes:
        def gather() -> bytes:
            parts, size = [], 0
            for part in rest:
                parts.append(part)
                if (size := size + len(part)) >= PIECE_BYTES:
                    break
            return b"".join(parts)

        return await self._on_thread(self.service.replies, gather)

    async def _on_thread(self, threads: Executor, work: Callable[[], T]) -> T:
        """Work that has not begun is dropped if the client leaves."""

        def run() -> T:
            try:
                return work()
            except Exception as error:
                drop_locals(error)
                raise

        self._work = threads.submit(run)
        try:
            result: T = await asyncio.wrap_future(self._work)
        except asyncio.CancelledError:
            await self._leave_in_turn()
            raise
        self._work = None
        return result

    async def _leave_in_turn(self) -> None:
        """A router that goes away takes all its requests at once, and freeing a gigabyte of bodies takes long."""
        self.claim.is_abandoned = True
        if self._parts and self.body_bytes > _HUGE_BYTES:
            await self.service.heavy_turns.take()


def header_bytes(headers: Iterable[tuple[bytes, bytes]]) -> int:
    """aiohttp keeps them as bytes and as text."""
    return 2 * sum(map(len, itertools.chain(*headers)))


CALLER = web.RequestKey("caller", Caller)
