"""A prompt as connectors see it, and the task that fetches its KV."""

import asyncio
from collections.abc import Awaitable, Callable

from monoserve.core.request import Request
from monoserve.engine.tiers import Tiers
from monoserve.scheduler.ring import HiddenSpan
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import Sequence


class AttendedPrompt:
    """The `Prompt` of `connectors.protocol`. The first choice stands for all."""

    def __init__(
        self,
        choices: list[Sequence],
        scheduler: Scheduler,
        tiers: Tiers,
        offer: Callable[[list[Sequence], int], None],
        loaded: Callable[[Sequence, int | None], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self.choices, self.first = choices, choices[0]
        self.work: Callable[[], Awaitable[None]] | None = None  # until it starts
        self.task: asyncio.Task[None] | None = None  # while it may still call `loaded`
        self._scheduler, self._tiers, self._offer, self._loaded, self._fail = scheduler, tiers, offer, loaded, fail
        self._captors: list[tuple[Callable[[int, HiddenSpan], None], bool]] = []
        self._receivers: list[Callable[[list[int]], None]] = []
        self._turn = asyncio.Event()

    @property
    def request(self) -> Request:
        return self.first.request

    @property
    def num_blocks(self) -> int:
        return self.first.num_prompt_blocks

    @property
    def progress(self) -> int:
        return self.first.num_planned + self.first.num_computed

    @property
    def first_token(self) -> int | None:
        return self.first.output[0] if self.first.output else None

    def count_missing(self) -> int:
        if not self._can_load:
            return 0
        return len(self.request.prompt) - self._scheduler.prefixes.count_found(self.first)

    def digest(self) -> bytes:
        return self.first.prompt_hash()

    def keep(self, receive: Callable[[list[int]], None]) -> None:
        self.first.keeps_prompt = True
        self._receivers.append(receive)

    def capture(self, receive: Callable[[int, HiddenSpan], None], with_output: bool = False) -> None:
        if not self._scheduler.ring:
            raise RuntimeError("a connector that captures hidden states must name them in its `needs`")
        self._captors.append((receive, with_output))
        self.work = None
        wanted = len(self.request.prompt) + (max(self.request.max_tokens - 1, 0) if with_output else 0)
        for sequence in self.choices if with_output else [self.first]:
            sequence.num_wanted = max(sequence.num_wanted, wanted)

    def fail(self, error: Exception) -> None:
        self._fail(error)

    def fetch(self, work: Callable[[], Awaitable[None]]) -> None:
        if self._can_load:
            self.work = self.work or work

    async def reserve(self) -> dict[int, int]:
        self._offer(self.choices, self.num_blocks)
        await self._turn.wait()
        await self._tiers.until_writable()
        return {place: self.first.blocks[place] for place in range(self.first.num_published, self.num_blocks)}

    def loaded(self, first_token: int | None = None) -> None:
        if self.task:
            self.task = None
            self._loaded(self.first, first_token)

    def start(self) -> None:
        """Starts the fetch, or queues the prompt if it has none."""

        async def run(work: Callable[[], Awaitable[None]]) -> None:
            try:
                await work()
            except Exception as error:
                self.task = None
                self._fail(error)
            self.end_fetch()

        work, self.work = self.work, None
        if work:
            self.task = asyncio.create_task(run(work))
        else:
            self._offer(self.choices, 0)

    def take_turn(self) -> None:
        self._turn.set()

    def hand_over(self, blocks: list[int]) -> None:
        for receive in self._receivers:
            self._scheduler.pool.share(blocks)
            receive(blocks)

    def hand_over_span(self, choice: int, span: HiddenSpan) -> None:
        for receive, with_output in self._captors:
            part = span if with_output else span.before(0 if choice else len(self.request.prompt))
            if part.num_tokens:
                part.run.holders += 1
                receive(choice, part)

    def end_fetch(self) -> None:
        """What has not been loaded by now is computed."""
        if task := self.task:
            self.task = None
            task.cancel()
            self._offer(self.choices, 0)

    @property
    def _can_load(self) -> bool:
        return not (self.first.lacks_prompt_logprobs or self.first.lacks_hidden_states)
