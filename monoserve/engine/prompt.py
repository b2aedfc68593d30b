"""A prompt as connectors see it, and the task that fetches its KV."""

import asyncio
from collections.abc import Awaitable, Callable

from monoserve.core.request import Request
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import Sequence


class AttendedPrompt:
    """The `Prompt` of `connectors.protocol`. The first choice stands for all."""

    def __init__(
        self,
        choices: list[Sequence],
        scheduler: Scheduler,
        offer: Callable[[list[Sequence], int], None],
        loaded: Callable[[Sequence, int | None], None],
    ) -> None:
        self.first = choices[0]
        self.work: Callable[[], Awaitable[None]] | None = None  # until it starts
        self.task: asyncio.Task[None] | None = None  # while it may still call `loaded`
        self._choices, self._scheduler, self._offer, self._loaded = choices, scheduler, offer, loaded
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
        if self.first.lacks_prompt_logprobs:
            return 0
        return len(self.request.prompt) - self._scheduler.count_cached(self.first)

    def digest(self) -> bytes:
        return self.first.prompt_hash()

    def keep(self, receive: Callable[[list[int]], None]) -> None:
        self.first.keeps_prompt = True
        self._receivers.append(receive)

    def fetch(self, work: Callable[[], Awaitable[None]]) -> None:
        if not self.first.lacks_prompt_logprobs:
            self.work = self.work or work

    async def reserve(self) -> dict[int, int]:
        self._offer(self._choices, self.num_blocks)
        await self._turn.wait()
        return {place: self.first.blocks[place] for place in range(self.first.num_published, self.num_blocks)}

    def loaded(self, first_token: int | None = None) -> None:
        if self.task:
            self.task = None
            self._loaded(self.first, first_token)

    def start(self, fail: Callable[[Exception], None]) -> None:
        """Starts the fetch, or queues the prompt if it has none."""

        async def run(work: Callable[[], Awaitable[None]]) -> None:
            try:
                await work()
            except Exception as error:
                self.task = None
                fail(error)
            self.end_fetch()

        work, self.work = self.work, None
        if work:
            self.task = asyncio.create_task(run(work))
        else:
            self._offer(self._choices, 0)

    def take_turn(self) -> None:
        self._turn.set()

    def hand_over(self, blocks: list[int]) -> None:
        for receive in self._receivers:
            self._scheduler.pool.share(blocks)
            receive(blocks)

    def end_fetch(self) -> None:
        """What has not been loaded by now is computed."""
        if task := self.task:
            self.task = None
            task.cancel()
            self._offer(self._choices, 0)
