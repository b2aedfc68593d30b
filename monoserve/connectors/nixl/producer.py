"""The prefill side: computes prompts, for a router or for a linked consumer, and leases their pages."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from monoserve.connectors.nixl import messages as m
from monoserve.connectors.nixl.agents import Agents
from monoserve.connectors.nixl.handshake import Credentials
from monoserve.connectors.nixl.identity import Model
from monoserve.connectors.nixl.leases import Leases, new_lease_id
from monoserve.connectors.nixl.params import FOR_CONSUMER, FOR_PRODUCER, Handover
from monoserve.connectors.nixl.session import ProducerSession
from monoserve.connectors.notices import Notices
from monoserve.connectors.protocol import EngineView, Exchange, Prompt
from monoserve.connectors.roles import PoolUser, RequestHandler
from monoserve.core.errors import InvalidRequest, PeerError
from monoserve.core.needs import Needs
from monoserve.core.settings import TransferSettings

log = logging.getLogger(__name__)


class Producer(RequestHandler, PoolUser):
    needs = Needs(exportable_pool=True, checksum=True)
    keys = frozenset([FOR_PRODUCER])
    open_paths = frozenset([m.LINK_PATH])

    def __init__(self, settings: TransferSettings, model: Model, agents: Agents, credentials: Credentials) -> None:
        self._settings, self._model, self._agents, self._credentials = settings, model, agents, credentials
        self._sessions: dict[ProducerSession, web.Request] = {}
        self._prefill_requests: set[asyncio.Future[None]] = set()  # each ends with its request
        self._notices = Notices()

    def attach(self, engine: EngineView) -> None:
        self._engine, self._leases = engine, Leases(engine, self._settings.kv_lease_duration)
        self._regions: list[m.Region] | None = self._agents.start(engine)
        if engine.rank_pool.pages.is_cuda:
            log.info("The KV pool is a plain allocation, so that consumers can map it; a wake may capture graphs anew")

    def routes(self) -> Mapping[str, Handler]:
        return {m.LINK_PATH: self._serve_link}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._leases.end_all()
            self._cut_links()
            self.close()

    def close(self) -> None:
        self._agents.stop()

    def check(self, exchange: Exchange, num_prompts: int) -> None:
        if not exchange.params.get(FOR_PRODUCER):
            return
        if exchange.is_streamed:
            raise InvalidRequest(f"with {FOR_PRODUCER}, the reply cannot be streamed; drop `stream`", "stream")
        if exchange.params.get(FOR_CONSUMER):
            message = f"kv_transfer_params may set {FOR_PRODUCER} or {FOR_CONSUMER}, but not both"
            raise InvalidRequest(message, "kv_transfer_params")

    @contextmanager
    def attend(self, exchange: Exchange, prompts: Sequence[Prompt]) -> Iterator[None]:
        if not exchange.params.get(FOR_PRODUCER):
            yield
            return
        lease_ids, (host, port) = self._lease(prompts), exchange.address
        exchange.reply |= Handover(self._settings.kv_host or host, port, lease_ids).as_params()
        self._prefill_requests.add(ended := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            for lease_id in filter(None, lease_ids):
                (self._leases.renew if exchange.was_answered else self._leases.end)(lease_id)
            self._prefill_requests.remove(ended)
            ended.set_result(None)

    def starved(self) -> None:
        if self._leases:
            self._notices.warn(
                "New prompts wait, because leases fill the KV pool. They go on as consumers read their KV, or as "
                f"leases expire, {self._settings.kv_lease_duration:g} s after their last renewal (--kv-lease-duration)"
            )

    def paused(self) -> None:
        for session in self._sessions:
            session.refuse_prefills("it is paused or asleep")

    def kv_dropped(self) -> None:
        self._leases.end_all()
        self.paused()  # an update may take minutes

    async def release_pool(self) -> None:
        self._regions = None
        if late := await self._withdraw():
            log.warning("The consumer at %s has not let go of the KV pool; on this machine, that keeps it in use", late)
        await asyncio.wrap_future(self._agents.close())

    async def restore_pool(self) -> None:
        self._regions = await asyncio.wrap_future(self._agents.open())

    async def drain(self) -> None:
        self._regions = None
        for session in self._sessions:
            session.is_closing = True
            session.refuse_prefills("it is shutting down")
        while self._prefill_requests or self._leases:
            await (asyncio.wait(self._prefill_requests) if self._prefill_requests else self._leases.none_left.wait())
        await self._withdraw()

    def _lease(self, prompts: Sequence[Prompt]) -> list[str | None]:
        # The reply waits for all prompts, so their leases must leave room for any one choice to run.
        capacity, requests = self._engine.capacity, [prompt.request for prompt in prompts]
        needs = (
            capacity.pages_for(len(r.prompt) + r.max_tokens - 1) + capacity.image_pages(r.images) for r in requests
        )
        room = capacity.num_blocks - max(needs)
        # A lone choice's lease is on pages that it holds anyway, unless a window or a recurrent state moves on.
        moves_on = not capacity.keeps_everything and requests[0].max_tokens > 1
        needs_no_room = len(requests) == requests[0].params.n == 1 and not moves_on
        block_size = capacity.block_size  # a consumer computes that many tokens itself
        lease_ids: list[str | None] = []
        for prompt in prompts:
            lease_ids.append(None)
            if len(prompt.request.prompt) > block_size and (prompt.num_blocks <= room or needs_no_room):
                room -= prompt.num_blocks
                lease_ids[-1] = lease_id = new_lease_id()
                self._leases.begin_when_computed(lease_id, prompt)
        return lease_ids

    async def _serve_link(self, http: web.Request) -> web.StreamResponse:
        if "Origin" in http.headers:  # a browser lets any page open a WebSocket to any address
            raise web.HTTPForbidden(reason="a web page may not open a link")
        socket = web.WebSocketResponse(compress=False, max_msg_size=2 * m.PIECE_BYTES)
        if not socket.can_prepare(http):
            raise InvalidRequest("this route is a WebSocket, for another monoserve to open")
        if not (regions := self._regions):
            raise web.HTTPServiceUnavailable(reason="this server is asleep or shutting down")
        await socket.prepare(http)
        if not await self._admit(socket) or regions is not self._regions:
            return socket
        channel = m.Channel(socket)
        about = self._model.name, self._model.traits(self._engine), self._engine.weights
        channel.send(m.Hello(*about, self._settings.kv_lease_duration, regions))
        session = ProducerSession(self._engine, self._leases, channel)
        self._sessions[session] = http
        log.info("The consumer at %s has opened a link", http.remote)
        try:
            await session.serve()
        except msgspec.DecodeError as error:
            log.warning("The consumer at %s makes no sense, so its link is closed: %s", http.remote, error)
        finally:
            del self._sessions[session]
            log.info("The link to the consumer at %s has ended", http.remote)
        return socket

    async def _admit(self, socket: web.WebSocketResponse) -> bool:
        try:
            async with asyncio.timeout(self._settings.kv_peer_timeout):
                await self._credentials.admit_consumer(socket, self._settings.kv_host)
        except (PeerError, OSError, msgspec.DecodeError):  # the consumer logs why; a stranger must not fill this log
            return False
        return True

    async def _withdraw(self) -> str:
        """Ends all links. Returns the addresses of the consumers that did not answer."""
        for session in self._sessions:
            session.withdraw()
        if self._sessions:
            await asyncio.wait([session.ended for session in self._sessions], timeout=self._settings.kv_peer_timeout)
        late = ", ".join(str(http.remote) for http in self._sessions.values())
        self._cut_links()
        return late

    def _cut_links(self) -> None:
        for http in self._sessions.values():
            if http.transport:
                http.transport.abort()
