"""Stands between the engine and its connectors, and tells each event to those whose role it concerns."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

from monoserve.connectors.build import KEY_CURES
from monoserve.connectors.protocol import Exchange, Params
from monoserve.connectors.roles import BaseConnector, CacheObserver, PoolUser, RequestHandler
from monoserve.core.cache import GPU, CacheChange
from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.engine.generation import Generation
from monoserve.engine.prompt import Apply, AttendedPrompt, Enqueue
from monoserve.engine.tiers import Tiers, tiers_among
from monoserve.runner.executor import Executor
from monoserve.scheduler.effects import Effect, Export, HiddenStates, Load, PagesChanged, PoolMoved, Starved
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler


class Connections:
    def __init__(
        self, connectors: list[BaseConnector], scheduler: Scheduler, executor: Executor, apply: Apply, timeout_s: float
    ) -> None:
        self.connectors = connectors
        self.handlers = [each for each in connectors if isinstance(each, RequestHandler)]
        self.tiers = Tiers(tiers_among(connectors), executor, self._finish_load, timeout_s)
        self._pool_users = [each for each in connectors if isinstance(each, PoolUser)]
        self._observers = [each for each in connectors if isinstance(each, CacheObserver)]
        self._scheduler, self._apply = scheduler, apply
        self._prompts: dict[Sequence, AttendedPrompt] = {}  # by first choice
        self._capturing: dict[Sequence, tuple[AttendedPrompt, int]] = {}  # with the index of that choice
        self._asleep: dict[AttendedPrompt, None] = {}  # their fetches wait for the engine to go on, in order

    # The server's life

    def routes(self) -> dict[str, "Handler"]:
        return {path: handler for connector in self.connectors for path, handler in connector.routes().items()}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for connector in self.connectors:
                try:
                    await stack.enter_async_context(connector.running())
                except Exception as error:
                    raise StartupError(
                        f"the connector {type(connector).__name__} could not start: {error!r}"
                    ) from error
            stack.callback(self.tiers.close)
            yield

    async def drain(self) -> None:
        await asyncio.gather(*(connector.drain() for connector in self.connectors))

    # Requests

    def acts_on(self, key: str) -> bool:
        """Returns whether any connector acts on this key of `kv_transfer_params`."""
        return any(key in handler.keys for handler in self.handlers)

    def check(self, exchange: Exchange, num_prompts: int) -> None:
        """Raises InvalidRequest if the connectors cannot do as asked. Any thread may call this."""
        params = exchange.params
        for key, cure in KEY_CURES.items():
            if params.get(key) and not self.acts_on(key):
                raise InvalidRequest(f"kv_transfer_params sets {key}, which needs {cure}", "kv_transfer_params")
        if not self.connectors and any(params.values()):
            raise InvalidRequest("this server has no connector to act on kv_transfer_params", "kv_transfer_params")
        for handler in self.handlers:
            handler.check(exchange, num_prompts)

    def refused(self, params: Params) -> None:
        for handler in self.handlers:
            handler.refused(params)

    @contextmanager
    def attend(
        self,
        generation: Generation,
        exchange: Exchange | None,
        enqueue: Enqueue,
        fail: Callable[[Exception], None],
        is_awake: bool,
    ) -> Iterator[None]:
        """Shows a generation's prompts to the connectors, if there is an exchange, and then queues or fetches them."""
        sequences, n = generation.sequences, generation.sequences[0].request.params.n
        prompts = [
            AttendedPrompt(sequences[first : first + n], self._scheduler, self.tiers, self._apply, enqueue, fail)
            for first in range(0, len(sequences), n)
        ]
        self._prompts |= {prompt.first: prompt for prompt in prompts}
        with ExitStack() as stack:
            stack.callback(self._forget, prompts)
            for handler in self.handlers if exchange else ():
                assert exchange
                stack.enter_context(handler.attend(exchange, prompts))
            for prompt in prompts:
                self._capturing |= {s: (prompt, choice) for choice, s in enumerate(prompt.choices) if s.capture}
                generation.is_fetching |= prompt.work is not None
                if prompt.work and not is_awake:
                    self._asleep[prompt] = None
                else:
                    prompt.start()
            yield

    def prompt_of(self, first_choice: Sequence) -> AttendedPrompt:
        return self._prompts[first_choice]

    def ending(self, sequence: Sequence) -> None:
        """Ends the fetch of a sequence that is about to be aborted."""
        if prompt := self._prompts.get(sequence):
            self._asleep.pop(prompt, None)
            prompt.end_fetch()

    def end_fetch(self, sequence: Sequence) -> None:
        if prompt := self._prompts.get(sequence):
            prompt.end_fetch()

    def end_fetches(self) -> None:
        for prompt in self._prompts.values():
            prompt.end_fetch()

    # The scheduler's effects

    def carry_out(self, effect: Effect) -> None:
        match effect:
            case PagesChanged(kind, pages, are_spare):
                for tier in self.tiers.below if kind == "evicted" else ():
                    if tier.takes_spare_pages or not are_spare:
                        tier.evicting(pages)
                self.announce(CacheChange(kind, GPU, list(pages.values())))
            case PoolMoved():
                for tier in self.tiers.below:
                    tier.pool_moved()
            case Load():
                (self._prompts[effect.sequence] if effect.is_remote else self.tiers).fill(effect)
            case Export(sequence, pages):
                self._prompts[sequence].export(pages)
                self._apply(self._scheduler.release_pages(pages))
            case HiddenStates(spans):
                for sequence, span in spans:
                    if found := self._capturing.get(sequence):
                        found[0].export_span(found[1], span)
                self._apply(self._scheduler.release_spans(span for _, span in spans))
            case Starved():
                for user in self._pool_users:
                    user.starved()

    def announce(self, change: CacheChange) -> None:
        if change.keys or change.kind == "cleared":
            for observer in self._observers:
                observer.cache_changed(change)

    # Operators

    def paused(self) -> None:
        self.end_fetches()  # or their leases would fill a peer's pool for as long as the pause lasts
        for user in self._pool_users:
            user.paused()

    def resumed(self) -> None:
        asleep, self._asleep = self._asleep, {}
        for prompt in asleep:
            prompt.start()

    def kv_dropped(self) -> None:
        self.end_fetches()
        for user in self._pool_users:
            user.kv_dropped()

    async def evict_all(self) -> None:
        """Moves the prefix cache to the tiers. With none, nothing is left anywhere, and one event says so."""
        await asyncio.gather(*(tier.spill() for tier in self.tiers.below))
        self._apply(self._scheduler.reset_prefix_cache(evicts=bool(self.tiers.below)))

    async def release_pool(self) -> None:
        await self._tell_pool_users(lambda user: user.release_pool())

    async def restore_pool(self) -> None:
        await self._tell_pool_users(lambda user: user.restore_pool())

    async def _tell_pool_users(self, event: Callable[[PoolUser], Awaitable[None]]) -> None:
        await asyncio.gather(*map(event, self._pool_users))

    def _finish_load(self, load: Load, num_filled: int) -> None:
        self._apply(self._scheduler.finish_load(load, num_filled))

    def _forget(self, prompts: list[AttendedPrompt]) -> None:
        for prompt in prompts:
            self.ending(prompt.first)
            del self._prompts[prompt.first]
            for sequence in prompt.choices:
                self._capturing.pop(sequence, None)
