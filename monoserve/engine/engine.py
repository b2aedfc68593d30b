"""The asynchronous face of the engine. All of it runs on the event loop's thread, so none of it needs a lock."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from monoserve.core.errors import EngineStopped, GenerationFailed
from monoserve.core.outputs import Delta
from monoserve.core.plan import Plan
from monoserve.core.request import Request
from monoserve.engine.admission import Admission
from monoserve.engine.delivery import Courier, Mailbox
from monoserve.engine.loops import EngineLoop
from monoserve.runner.runner import Launched, Runner
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

_NOT_FINITE = "the model's logits were not finite for this request; if it runs in float16, try --dtype bfloat16"


class Generation:
    """Yields lists of (index of the request, delta) until every request has finished or been aborted."""

    def __init__(self, sequences: list[Sequence], mailbox: Mailbox, abort: Callable[[Sequence], None]) -> None:
        self._open = dict(enumerate(sequences))
        self._mailbox = mailbox
        self._abort = abort

    def abort(self, index: int) -> None:
        if sequence := self._open.pop(index, None):
            self._abort(sequence)

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[tuple[int, Delta]]:
        if not self._open:
            raise StopAsyncIteration
        deltas = [(index, delta) for index, delta in await self._mailbox.take() if index in self._open]
        for index, delta in deltas:
            if delta.finish_reason == "error":
                raise GenerationFailed(_NOT_FINITE)
            if delta.finish_reason:
                del self._open[index]
        return deltas


class Engine:
    """Offers `generate` to callers, and the `Steps` protocol to its loop."""

    def __init__(
        self, scheduler: Scheduler, runner: Runner, admission: Admission, loop: EngineLoop, stall_timeout_s: float
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.admission = admission
        self.stopped = asyncio.Event()
        self.error: EngineStopped | None = None
        self._loop = loop
        self._stall_timeout_s = stall_timeout_s
        self._readers: dict[Sequence, tuple[Mailbox, int]] = {}
        self._courier = Courier()
        self._has_work = asyncio.Event()
        self._last_progress = 0.0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._run())
        try:
            yield
        finally:
            self._stop("the server is shutting down")
            task.cancel()
            await asyncio.wait([task])

    @contextmanager
    def generate(self, requests: list[Request]) -> Iterator[Generation]:
        """Starts requests that `admission` made. Leaving the block, for whatever reason, aborts those still open."""
        if self.error:
            raise self.error
        if not self.scheduler.has_work:
            self._last_progress = time.monotonic()
        mailbox, sequences = Mailbox(), [self.scheduler.add(request) for request in requests]
        self._readers |= {sequence: (mailbox, index) for index, sequence in enumerate(sequences)}
        self._has_work.set()
        try:
            yield Generation(sequences, mailbox, self.scheduler.abort)
        finally:
            for sequence in sequences:
                self.scheduler.abort(sequence)
                del self._readers[sequence]

    async def wait_for_work(self) -> None:
        await asyncio.sleep(0)  # even a loop that spins must not shut out HTTP and the watchdog
        while not self.scheduler.has_work:
            self._has_work.clear()
            await self._has_work.wait()

    def plan(self) -> Plan | None:
        return self.scheduler.plan()

    def launch(self, plan: Plan) -> Launched:
        return self.runner.launch(plan)

    async def commit(self, launched: Launched) -> None:
        await asyncio.sleep(0)  # when the device is ahead of the host, nothing else here would yield
        # A busy event loop keeps the GIL from the thread that waits for the device, so look between the readers' turns.
        while self._courier.busy and (self._courier.overdue or not launched.landed.done()):  # noqa: ASYNC110
            await asyncio.sleep(0)
        result = await self.runner.result(launched)
        self._last_progress = time.monotonic()
        for sequence, delta in self.scheduler.commit(result):
            mailbox, index = self._readers[sequence]
            mailbox.deltas.append((index, delta))
            urgent = len(sequence.output) == len(delta.tokens) or delta.finish_reason is not None
            if urgent or len(mailbox.deltas) == 1:  # else it is on its way to its reader already
                self._courier.post(mailbox, urgent)

    async def _run(self) -> None:
        watchdog = asyncio.create_task(self._watch())
        try:
            await self._loop.run(self)
            raise RuntimeError("the engine loop returned")
        except Exception as error:
            log.exception("The engine has failed")
            self._stop(f"the engine has failed: {error!r}")
        finally:
            watchdog.cancel()

    async def _watch(self) -> None:
        while True:
            await self.wait_for_work()
            left = self._last_progress + self._stall_timeout_s - time.monotonic()
            if left <= 0:
                self._stop(f"the engine has stalled: no step finished in {self._stall_timeout_s:g} s (--stall-timeout)")
                return
            await asyncio.sleep(left)

    def _stop(self, reason: str) -> None:
        self.error = self.error or EngineStopped(reason)
        self.stopped.set()
        for mailbox, _ in self._readers.values():
            mailbox.error = self.error
            mailbox.wake()
