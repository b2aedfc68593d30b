"""A prompt as connectors see it, and the task with which one of them fetches its KV."""

import asyncio
from collections.abc import Awaitable, Callable

from monoserve.core.request import Request
from monoserve.engine.tiers import Tiers
from monoserve.scheduler.effects import Effect, Load
from monoserve.scheduler.hidden_ring import HiddenSpan
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import Sequence

Apply = Callable[[list[Effect]], None]
Enqueue = Callable[[list[Sequence], bool], None]  # as `Scheduler.enqueue`


class AttendedPrompt:
    """Implements `connectors.protocol.Prompt`. The first choice stands for all."""

    def __init__(
        self,
        choices: list[Sequence],
        scheduler: Scheduler,
        tiers: Tiers,
        apply: Apply,
        enqueue: Enqueue,
        fail: Callable[[Exception], None],
    ) -> None:
        self.choices, self.first = choices, choices[0]
        self.work: Callable[[], Awaitable[None]] | None = None  # the fetch, until it starts
        self._task: asyncio.Task[None] | None = None  # the fetch, while it may still call `loaded`
        self._load: Load | None = None  # the pages that the fetch is to fill, until they are given back
        self._has_load = asyncio.Event()
        self._scheduler, self._tiers, self._apply, self._enqueue, self._fail = scheduler, tiers, apply, enqueue, fail
        self._span_receivers: list[tuple[Callable[[int, HiddenSpan], None], bool]] = []
        self._page_receivers: list[Callable[[list[int]], None]] = []

    # For connectors

    @property
    def request(self) -> Request:
        return self.first.request

    @property
    def num_blocks(self) -> int:
        return self._scheduler.cache.count_exported(len(self.request.prompt))

    @property
    def progress(self) -> int:
        return self.first.num_planned + self.first.num_computed

    @property
    def first_token(self) -> int | None:
        return self.first.output[0] if self.first.output else None

    def count_missing(self) -> int:
        cache = self._scheduler.cache
        return cache.count_loadable(len(self.request.prompt)) - cache.count_cached(self.first) if self._can_load else 0

    def digest(self) -> bytes:
        return self.first.hashes.of_prompt()

    def keep(self, receive: Callable[[list[int]], None]) -> None:
        self._scheduler.export_prompt(self.first)
        self._page_receivers.append(receive)

    def capture(self, receive: Callable[[int, HiddenSpan], None], with_output: bool = False) -> None:
        if not self._scheduler.ring:
            raise RuntimeError("a connector that captures hidden states must name them in its `needs`")
        self._span_receivers.append((receive, with_output))
        self.work = None
        wanted = len(self.request.prompt) + (max(self.request.max_tokens - 1, 0) if with_output else 0)
        for sequence in self.choices if with_output else [self.first]:
            self._scheduler.capture(sequence, wanted)

    def fail(self, error: Exception) -> None:
        self._fail(error)

    def fetch(self, work: Callable[[], Awaitable[None]]) -> None:
        if self._can_load:
            self.work = self.work or work

    async def reserve(self) -> dict[int, int]:
        self._enqueue(self.choices, True)
        await self._has_load.wait()
        await self._tiers.until_writable()
        assert self._load
        return {each.place: each.page for each in self._load.pages}

    def loaded(self, first_token: int | None = None) -> None:
        if not self._task:
            return
        if not (load := self._load):
            raise RuntimeError("a fetch must call `reserve` before `loaded`")
        self._task = self._load = None
        self._apply(self._scheduler.finish_load(load, len(load.pages), first_token))

    # For the engine

    def start(self) -> None:
        """Starts the fetch, or queues the prompt if it has none."""

        async def run(work: Callable[[], Awaitable[None]]) -> None:
            try:
                await work()
            except Exception as error:
                self._task = None
                self._fail(error)
            self.end_fetch()

        work, self.work = self.work, None
        if work:
            self._task = asyncio.create_task(run(work))
        else:
            self._enqueue(self.choices, False)

    def fill(self, load: Load) -> None:
        self._load = load
        self._has_load.set()

    def end_fetch(self) -> None:
        """Cancels the fetch. Whatever has not been loaded by now comes from the tiers, or is computed."""
        task, load, self._task, self._load = self._task, self._load, None, None
        if task:
            task.cancel()
            self._enqueue(self.choices, False)
        if load:
            self._apply(self._scheduler.finish_load(load, 0))

    def export(self, pages: list[int]) -> None:
        for receive in self._page_receivers:
            self._scheduler.share_pages(pages)
            receive(pages)

    def export_span(self, choice: int, span: HiddenSpan) -> None:
        for receive, with_output in self._span_receivers:
            part = span if with_output else span.before(0 if choice else len(self.request.prompt))
            if part.num_tokens:
                self._scheduler.share_span(part)
                receive(choice, part)

    @property
    def _can_load(self) -> bool:
        return not (self.first.lacks_prompt_logprobs or self.first.lacks_hidden_states)
