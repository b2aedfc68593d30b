"""The decode side: reads a prompt's KV from a producer, and applies the failure policy if that goes wrong."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial

from monoserve.connectors.nixl import messages as m
from monoserve.connectors.nixl.agents import Agents
from monoserve.connectors.nixl.handshake import Credentials
from monoserve.connectors.nixl.identity import Mismatch, Model, compare_traits, compare_weights
from monoserve.connectors.nixl.link import Link
from monoserve.connectors.nixl.params import FOR_CONSUMER, FOR_PRODUCER, Handover, read_handover
from monoserve.connectors.nixl.peers import Allowlist, Peers
from monoserve.connectors.nixl.reader import RemoteKVReader
from monoserve.connectors.nixl.routes import NO_PAGE, as_tables, count_pages
from monoserve.connectors.notices import Notices
from monoserve.connectors.protocol import EngineView, Exchange, ImageFile, Params, Prompt, WeightsId
from monoserve.connectors.roles import PoolUser, RequestHandler
from monoserve.core.errors import InvalidRequest, PeerError, TransferFailed
from monoserve.core.needs import Needs
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.core.settings import TransferSettings

log = logging.getLogger(__name__)

_NO_SAMPLE = SamplingParams(max_tokens=0, temperature=0)


class Consumer(RequestHandler, PoolUser):
    needs = Needs(checksum=True)
    keys = frozenset([FOR_CONSUMER])

    def __init__(self, settings: TransferSettings, model: Model, agents: Agents, credentials: Credentials) -> None:
        self._settings, self._model, self._agents, self._credentials = settings, model, agents, credentials
        self._allowlist = Allowlist(settings)
        self._notices = Notices()
        self._returns: set[asyncio.Task[None]] = set()
        self._starvation_timer: asyncio.TimerHandle | None = None
        self._has_pool = True

    def attach(self, engine: EngineView) -> None:
        self._engine, self._figures = engine, engine.metrics.transfers
        self._traits, self._block_size = self._model.traits(engine), engine.capacity.block_size
        self._agents.start(engine)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        make_reader = partial(RemoteKVReader, self._engine, self._agents, timeout_s=self._settings.kv_peer_timeout)
        self._peers = Peers(self._settings, self._credentials, make_reader, self._greet)
        try:
            yield
        finally:
            for task in self._returns:
                task.cancel()
            await self._peers.close()
            self.close()

    def close(self) -> None:
        self._agents.stop()

    def check(self, exchange: Exchange, num_prompts: int) -> None:
        if (handover := read_handover(exchange.params)) and len(handover.remote_leases) != num_prompts:
            message = f"kv_transfer_params are for {len(handover.remote_leases)} prompts, not for {num_prompts}"
            raise InvalidRequest(message, "kv_transfer_params")

    @contextmanager
    def attend(self, exchange: Exchange, prompts: Sequence[Prompt]) -> Iterator[None]:
        least = self._block_size + 1  # one block's tokens are not worth the round trips
        if not (handover := read_handover(exchange.params)):
            if self._settings.prefill_peer and not exchange.params.get(FOR_PRODUCER):
                least = max(least, self._settings.remote_prefill_min_tokens + 1)
                for prompt in prompts:
                    if (missing := prompt.count_missing()) >= least:
                        self._fetch(prompt, missing, partial(self._delegate, prompt))
            yield
            return
        unclaimed = set[str]()
        for prompt, lease_id in zip(prompts, handover.remote_leases, strict=True):
            if lease_id and self._engine.is_awake and (missing := prompt.count_missing()) >= least:
                unclaimed.add(lease_id)
                self._fetch(prompt, missing, partial(self._claim, prompt, handover, lease_id, unclaimed))
        self._give_back(handover, handover.lease_ids - unclaimed)
        try:
            yield
        finally:
            self._give_back(handover, unclaimed)

    def refused(self, params: Params) -> None:
        with suppress(InvalidRequest):
            if handover := read_handover(params):
                self._give_back(handover, handover.lease_ids)

    def starved(self) -> None:
        if not self._starvation_timer:
            self._starvation_timer = asyncio.get_running_loop().call_later(
                self._settings.kv_peer_timeout, self._end_starvation
            )

    async def release_pool(self) -> None:
        self._has_pool = False
        if closing := self._peers.close_links("this server is going to sleep"):
            await asyncio.wait(closing)  # UCX can abort a producer whose reader goes in the middle of a read
        await asyncio.wrap_future(self._agents.close())

    async def restore_pool(self) -> None:
        await asyncio.wrap_future(self._agents.open())
        self._has_pool = True

    def _greet(self, link: Link) -> None:
        """Logs whether a new link is usable. An unusable link stays open, to release leases or until weights change."""
        try:
            self._compare(link, link.hello.weights)
        except Mismatch as error:
            self._notices.warn(f"No KV can be read, because {error}")
        else:
            log.info("Linked to the prefill server at %s", link.url)

    def _compare(self, link: Link, weights: WeightsId | None) -> None:
        compare_traits(link.url, link.hello.traits, self._traits)
        if weights:
            compare_weights(link.url, weights, self._engine.weights, link.hello.model, self._model.name)

    def _fetch(self, prompt: Prompt, missing: int, work: Callable[[], Awaitable[None]]) -> None:
        async def by_policy() -> None:
            try:
                await work()
            except PeerError as error:
                self._figures.failed_reads += 1
                is_lasting = isinstance(error, Mismatch) and not error.passing
                if is_lasting or self._settings.kv_load_failure_policy == "fail":
                    self._notices.warn(f"A request has failed, because {error}")
                    raise TransferFailed(str(error)) from None
                self._notices.warn(f"A prompt is computed here, because {error}")

        self._engine.metrics.totals.external_queries += missing
        prompt.fetch(by_policy)

    async def _delegate(self, prompt: Prompt) -> None:
        request, patience_s = prompt.request, self._settings.remote_prefill_timeout
        deadline = time.monotonic() + patience_s
        tokens, params = list(request.prompt), request.first_token_params() or _NO_SAMPLE
        priority = min(max(request.priority, -(2**63)), 2**63 - 1)  # all that MessagePack holds
        images = list(map(ImageFile.of, request.images))
        can_send = all(each.file for each in images) and sum(len(each.file) for each in images) <= m.MAX_IMAGE_BYTES
        links, mismatches = await self._peers.reach_all() if can_send else ([], [])
        if links:  # among equally loaded peers, prompts that begin alike go to the same one, for its prefix cache
            turn = hash(tuple(tokens[: self._block_size])) % len(links)
            links = sorted(links[turn:] + links[:turn], key=lambda link: link.load)
        for link in links:
            if link is not links[0] and time.monotonic() > deadline:
                break
            with link.ticket() as ticket:
                salt, weights, adapter = request.cache_salt, self._engine.weights, request.adapter_digest
                ask = m.Prefill(ticket, tokens, params, salt, priority, weights, patience_s, adapter, images)
                try:
                    granted = await self._ask(link, ask)
                except Mismatch as error:
                    self._notices.warn(f"A peer is passed over, because {error}")
                    mismatches.append(error)
                except PeerError as error:
                    self._notices.warn(f"The prefill server at {link.url} took no prompt: {error}")
                else:
                    with _naming(link.url):
                        return await self._load(prompt, link, granted)
        if mismatches and len(mismatches) == len(self._settings.prefill_peer):
            raise min(mismatches, key=lambda mismatch: not mismatch.passing)
        self._figures.local_prefills += 1
        return None

    async def _claim(self, prompt: Prompt, handover: Handover, lease_id: str, unclaimed: set[str]) -> None:
        with _naming(_url_of(handover)):
            link = await self._link_for(handover)
            unclaimed.discard(lease_id)
            with link.ticket() as ticket:
                await self._load(prompt, link, await self._ask(link, m.Claim(ticket, lease_id)))

    async def _ask(self, link: Link, ask: m.Prefill | m.Claim) -> m.Granted:
        if isinstance(ask, m.Prefill):  # a lease is claimed even from a mismatched peer, or it could not be released
            self._compare(link, None)
        answer = await link.ask(ask)
        self._compare(link, answer.weights)
        if isinstance(answer, m.Refused):
            self._figures.declined_reads += isinstance(ask, m.Claim)
            raise PeerError(answer.reason)
        return answer

    async def _load(self, prompt: Prompt, link: Link, granted: m.Granted) -> None:
        own, theirs = self._engine.rank_pool.page_map, link.hello.regions[0]
        loadable = length = len(prompt.request.prompt)
        if own.snapshot_pages:  # its pages end at its last snapshot
            loadable = max(prompt.num_blocks - own.snapshot_pages, 0) // len(own.lookbacks) * own.page_tokens
        own_counts, their_counts = (count_pages(each, length, loadable) for each in (own, theirs.page_map))
        if granted.digest != prompt.digest() or len(granted.pages) != sum(their_counts):
            raise PeerError("the lease is for another prompt, or was computed with another adapter")
        if not all(0 <= page < theirs.num_pages for page in granted.pages):
            raise PeerError("the lease names pages that its pool lacks")
        if granted.sample and not 0 <= granted.sample.token < self._model.vocab_size:
            raise PeerError("its first token is not in the vocabulary")
        if targets := await prompt.reserve():  # another request may have left all of a recurrent model's pages here
            wanted = [targets.get(place, NO_PAGE) for place in range(sum(own_counts))]
            await link.read(as_tables(wanted, own_counts), as_tables(granted.pages, their_counts))
        if not await link.release(granted.ticket):
            self._figures.unconfirmed_reads += 1
            raise PeerError("the lease ended before the read did")
        prompt.loaded(_first_token(prompt.request, granted.sample))

    async def _link_for(self, handover: Handover) -> Link:
        try:
            async with asyncio.timeout(self._settings.kv_peer_timeout):
                await self._allowlist.check(handover.remote_host)
        except TimeoutError:
            raise PeerError("looking up the names of this server's peers takes too long") from None
        return await self._peers.link_to(_url_of(handover))

    def _give_back(self, handover: Handover, lease_ids: set[str]) -> None:
        async def give_back() -> None:
            with suppress(PeerError, InvalidRequest):  # the leases then expire
                link = await self._link_for(handover)
                for lease_id in lease_ids:
                    link.give_back(lease_id)

        if lease_ids:
            self._returns.add(task := asyncio.create_task(give_back()))
            task.add_done_callback(self._returns.remove)

    def _end_starvation(self) -> None:
        self._starvation_timer = None
        if not self._engine.is_starved:
            return
        # Two servers with both roles could each fill its pool with leases that the other renews and has no room for.
        self._engine.end_fetches()
        if self._figures.quarantined_blocks and self._has_pool:
            self._notices.warn("Stuck reads hold the pages that requests need, so NIXL is restarted to end them")
            self._peers.close_links("NIXL is being restarted")
            self._agents.close()
            self._agents.open().add_done_callback(_report_failure)


def _first_token(request: Request, sample: m.Sample | None) -> int | None:
    """Returns the producer's token if this request could have sampled it. A router may alter a prefill request."""
    if not sample or not (wanted := request.first_token_params()):
        return None
    if request.params.seed is None:
        wanted = replace(wanted, seed=sample.params.seed)
    return sample.token if sample.params == wanted else None


def _report_failure(opening: Future[list[m.Region]]) -> None:
    if error := opening.exception():
        log.error("NIXL could not start again, so no KV can be read until a sleep and a wake: %s", error)


def _url_of(handover: Handover) -> str:
    host = handover.remote_host
    return f"http://{f'[{host}]' if ':' in host else host}:{handover.remote_port}"


@contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except Mismatch:
        raise
    except PeerError as error:
        raise PeerError(f"its KV could not be read from the prefill server at {url}: {error}") from None
