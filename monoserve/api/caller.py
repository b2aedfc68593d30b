"""The client of one HTTP request: its tenant, its claim on the memory budget, its body and its reply.

Large bodies are parsed, and large replies encoded, on threads, so that they do not block the event loop.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from aiohttp import web

from monoserve.api import bodies
from monoserve.api.encoding import encode, pieces
from monoserve.api.errors import MAX_BODY_BYTES, BodyTooLarge, drop_locals
from monoserve.api.images import Images
from monoserve.api.large_json import JsonText
from monoserve.api.response_store import ResponseStore
from monoserve.api.service import Service, Throttle
from monoserve.api.wire import CompletionBody
from monoserve.core.memory_budget import Claim
from monoserve.core.piece_cache import PieceCache

T = TypeVar("T")

PIECE_BYTES = 2**16
BUFFER_BYTES = 5 * PIECE_BYTES  # one piece of a reply, its source data, and the bytes that the socket has not sent
SMALL_REPLY_BYTES = 2**17  # encoding a larger reply would block the event loop
_INLINE_BYTES = 2048  # a smaller body takes less time to handle than a round trip to a thread
# A batch tokenises a body within these limits, and the event loop does the rest. A template's time follows the
# number of objects, so fewer bodies go in each iteration if they have more than a small body could.
_MODEST_BYTES, _MODEST_BRACKETS, _FEW_BRACKETS = 2**14, 2**8, 2**6
# Parsing token ids holds the GIL, so a thread would only add its round trip. One body within these limits is parsed in
# each iteration of the event loop, or several that are short.
_INLINE_IDS, _SHORT_IDS, _INLINE_OTHERS = 2**16, 2**12, 2**8
# Bodies with more bytes, or more objects and arrays, share one thread, which leaves most of the GIL to other requests.
_HUGE_BYTES, _HUGE_BRACKETS = 2**20, 2**14
_BYTES_PER_CHOICE = 64  # one more choice costs as much time as this many bytes of body
_SMALL_PART_BYTES = 2**12
_OVERHEAD_BYTES = 2**14  # for the connection, the task and the other objects of any request


class Caller:
    def __init__(self, http: web.Request, service: Service, tenant: str) -> None:
        self.http = http
        self.service = service
        self.tenant = tenant
        self.claim = Claim(service.model.budget)
        self.overhead = _OVERHEAD_BYTES + header_bytes(http.raw_headers)  # memory apart from the body and the reply
        self.body_bytes = 0
        self._parts: list[bytes] = []  # the body, as it arrived
        self._threads: Executor | None = None  # where the body is prepared, unless that is the event loop
        self._work: Future[Any] | None = None  # the work that is running on a thread, if any

    @property
    def responses(self) -> ResponseStore:
        return self.service.responses.of(self.tenant)

    @property
    def pieces(self) -> PieceCache:
        return self.service.model.pieces.within(self.tenant.encode())

    def salted(self, cache_salt: str) -> str:
        """Returns the salt that keeps this tenant's prompts and images apart from those of others."""
        return f"{self.tenant}:{cache_salt}" if self.tenant else cache_salt

    @property
    def data(self) -> bytes:
        """The raw body. It is empty once `read` has returned."""
        return b"".join(self._parts)

    def close(self) -> None:
        """Releases the claim.

        A thread cannot be interrupted, so if one is still working, the release waits until it ends.
        """
        service, claim, self._parts = self.service, self.claim, []
        claim.is_abandoned = True
        if self._work:
            self._work.add_done_callback(lambda _: service.release(claim))
            self._work = None  # its error would refer back to this caller
        else:
            service.release(claim)

    async def receive(self) -> None:
        """Receives the body and claims memory as it arrives, so a stalled upload holds only what it has sent."""
        content, parts, overhead = self.http.content, self._parts, self.overhead
        while not parts or not content.at_eof():
            try:
                if parts:
                    await (
                        self.service.heavy_throttle.take()
                    )  # each further read copies and decompresses on the event loop
                part = await content.readany()
            except asyncio.CancelledError:
                await self._abandon()
                raise
            if parts and len(parts[-1]) < _SMALL_PART_BYTES:  # tiny parts would take many times their size
                parts[-1] += part
            else:
                parts.append(part)
            self.body_bytes += len(part)
            if self.body_bytes > self.service.max_body_bytes:
                raise BodyTooLarge(self.service.max_body_bytes)
            self.claim.resize(overhead + self.body_bytes)

    async def read(
        self,
        kind: type[bodies.B],
        prepare: Callable[[bodies.B], T],
        referenced_bytes: Callable[[bodies.B], int] | None = None,
        on_loop: Callable[[bodies.B], Awaitable[T]] | None = None,
    ) -> T:
        """Parses the body and returns `prepare(body)`. `prepare` may run on another thread, so it must not touch engine
        state.

        `referenced_bytes` returns the size of the stored data that a body refers to: a few bytes can name a long
        conversation. `on_loop` takes the place of `prepare` for a modest body, and must not tokenise on the event loop.
        """
        if not self._parts:
            await self.receive()
        # The thread that uses the body pops these, so a large body is also freed on that thread.
        texts: list[JsonText] = []
        parsed: list[bodies.B] = []

        def join() -> JsonText:
            self._parts = [data := self.data]
            return JsonText(data)

        def parse() -> int:
            """Parses the body, and returns the size of a plain body that would take as much work to prepare."""
            text = (texts.pop() if texts else join()).without_base64()
            if len(text.data) > MAX_BODY_BYTES:
                raise BodyTooLarge(MAX_BODY_BYTES, " apart from its images")
            self.claim.grow(text.parsed_size)
            body, id_bytes = bodies.parse(text, kind, self.pieces)
            parsed.append(body)
            self.service.adapter_for(body.model)  # an unknown name is refused before any other work
            is_packed = isinstance(body, CompletionBody) and not body.echo  # nothing will visit each of its ids
            referenced = referenced_bytes(body) if referenced_bytes else 0
            choices = _BYTES_PER_CHOICE * (getattr(body, "n", None) or 0)
            return self.body_bytes - id_bytes * is_packed + referenced + choices

        def work() -> T:
            if not parsed:
                parse()
            return prepare(parsed.pop())

        if not (is_huge := (size := self.body_bytes) > _HUGE_BYTES):
            texts.append(join())
            is_huge = size > _HUGE_BRACKETS and texts[0].num_brackets > _HUGE_BRACKETS
        is_modest = bool(on_loop) and size <= _MODEST_BYTES and texts[0].num_brackets <= _MODEST_BRACKETS
        if not is_huge and (throttle := self._inline_throttle(texts[0], is_modest)):
            await throttle.take()
            size = parse()
        elif referenced_bytes and not is_huge:
            size = await self._on_thread(self.service.bodies, parse)
        if size > _INLINE_BYTES:
            self._threads = self.service.huge_bodies if is_huge or size > _HUGE_BYTES else self.service.bodies
        if on_loop and is_modest and size <= self.body_bytes + _INLINE_BYTES:
            result = await on_loop(parsed.pop())
        else:
            result = await self.prepare(work)
        self._parts = []
        return result

    async def prepare(self, work: Callable[[], T]) -> T:
        """Runs work on the body that is being read: at once if the body is small, and otherwise on a thread."""
        return await self._on_thread(self._threads, work) if self._threads else work()

    async def prepare_with(self, images: Images, work: Callable[[], T]) -> T:
        """Fetches and opens the images of the body that has been read, and then runs `work` on a thread."""

        def open_and_work() -> T:
            images.open()
            return work()

        await images.fetch()
        return await self._on_thread(self.service.image_prompts, open_and_work)

    async def reply(self, make: Callable[[], Any], num_bytes: int, request_id: str = "") -> web.StreamResponse:
        """Sends the JSON value that `make` returns. `num_bytes` is an estimate of its encoded size."""

        def encode_lazily() -> Iterator[bytes]:
            yield from pieces(make())

        is_small = num_bytes <= SMALL_REPLY_BYTES
        rest = iter(()) if is_small else encode_lazily()
        return await self.send(encode(make()) if is_small else await self._next_piece(rest), rest, request_id)

    async def send(self, first: bytes, rest: Iterator[bytes], request_id: str = "") -> web.StreamResponse:
        """Sends JSON that comes in pieces, of which only the last may be shorter than PIECE_BYTES.

        A reply of several pieces has no Content-Length, and is written before the claim is released.
        """
        headers = {"Content-Type": "application/json"} | ({"X-Request-Id": request_id} if request_id else {})
        if len(first) < PIECE_BYTES:
            return web.Response(body=first, headers=headers)
        if not self.claim.has_started:  # a started job has already claimed memory for its reply
            self.claim.grow(len(first) + BUFFER_BYTES)
        await (response := web.StreamResponse(headers=headers)).prepare(self.http)
        await self.write(response, rest, first)
        await response.write_eof()
        return response

    async def write(self, response: web.StreamResponse, rest: Iterator[bytes], piece: bytes = b"") -> None:
        """Writes the pieces, producing each one only after the client has read the previous one."""
        try:
            while piece or (piece := await self._next_piece(rest)):
                # The transport copies whatever the socket does not accept.
                for start in range(0, len(piece), 2 * PIECE_BYTES):
                    await response.write(piece[start : start + 2 * PIECE_BYTES])
                piece = b""
        except Exception:
            if self.http.transport:  # nothing valid can follow half of a JSON value
                self.http.transport.abort()
            raise

    def _inline_throttle(self, text: JsonText, is_modest: bool) -> Throttle | None:
        """Returns the throttle for a body that is parsed on the event loop, and None for one that needs a thread."""
        if len(text.data) <= _INLINE_BYTES or (is_modest and text.num_brackets <= _FEW_BRACKETS):
            return self.service.light_throttle
        num_ids = text.counts[","]
        if not text.looks_like_ids or num_ids > _INLINE_IDS or sum(text.counts.values()) - num_ids > _INLINE_OTHERS:
            return self.service.heavy_throttle if is_modest else None
        return self.service.light_throttle if num_ids <= _SHORT_IDS else self.service.ids_throttle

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
        """Runs `work` on a thread. If the client disconnects before the work starts, it never runs."""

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
            await self._abandon()
            raise
        self._work = None
        return result

    async def _abandon(self) -> None:
        """Marks the claim as abandoned, and throttles the freeing of a huge body.

        A router that goes down drops all its requests at once, and freeing a gigabyte of bodies would block the event
        loop.
        """
        self.claim.is_abandoned = True
        if self._parts and self.body_bytes > _HUGE_BYTES:
            await self.service.heavy_throttle.take()


def header_bytes(headers: Iterable[tuple[bytes, bytes]]) -> int:
    """Returns the memory that headers take. aiohttp keeps each header twice, as bytes and as text."""
    return 2 * sum(map(len, itertools.chain(*headers)))


CALLER = web.RequestKey("caller", Caller)
