"""The asynchronous face of the engine. All of it runs on the event loop's thread, so none of it needs a lock.

Every change to the scheduler is written `apply(scheduler.change(...))`. `apply` carries out the effects, and wakes the
engine loop if there is now work, so no caller has to remember either.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

from monoserve.connectors.protocol import Exchange
from monoserve.connectors.roles import BaseConnector
from monoserve.core.errors import NO_TOKEN_LEFT, Busy, EngineStopped, InvalidRequest, NoTokenLeft
from monoserve.core.outputs import FinishReason
from monoserve.core.plan import Plan
from monoserve.core.request import Request
from monoserve.engine.adapters import Adapters
from monoserve.engine.admission import Admission
from monoserve.engine.connections import Connections
from monoserve.engine.decodes import Decodes
from monoserve.engine.delivery import Subscribers
from monoserve.engine.generation import Generation
from monoserve.engine.loops import EngineLoop
from monoserve.engine.masking import Masking
from monoserve.engine.meter import Meter
from monoserve.engine.watchdog import Watchdog
from monoserve.observe import labels
from monoserve.observe.labels import label
from monoserve.observe.profiler import Profiler
from monoserve.runner.executor import Executor, Launched
from monoserve.scheduler.effects import Decode, Deliver, Effect
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import Sequence, State
from monoserve.text.transcript import Transcript

log = logging.getLogger(__name__)
T = TypeVar("T")

_QUIET_S = 0.1  # without a step, after which the next request is unlikely to come during a capture


class Engine:
    """Offers `generate` to callers, the `Steps` protocol to its loop, and ways to halt to its `Control`."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        adapters: Adapters,
        admission: Admission,
        loop: EngineLoop,
        meter: Meter,
        profiler: Profiler,
        stall_timeout_s: float,
        connectors: list[BaseConnector],
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.store = executor.control.weights
        self.adapters = adapters
        self.admission = admission
        self.meter = meter
        self.profiler = profiler
        self.watchdog = Watchdog(stall_timeout_s, profiler)
        self.connections = Connections(connectors, scheduler, executor, self.apply, stall_timeout_s)
        self.stopped = asyncio.Event()
        self.error: EngineStopped | None = None
        self._loop = loop
        self._subscribers = Subscribers()
        self._masking = Masking(executor.masks)
        self._decodes = Decodes(self._finish_decode)
        self._scheduling, self._holding = True, False
        self._has_work = asyncio.Event()
        self._changed = asyncio.Event()
        self._num_steps = 0

    @property
    def takes_work(self) -> bool:
        """True if a request that came now would not have to wait for an operator."""
        return self._scheduling and not self._holding

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.connections.running():
            task = asyncio.create_task(self._run())
            try:
                yield
            finally:
                self.fail("the server is shutting down")
                task.cancel()
                try:
                    await asyncio.wait([task])
                finally:  # an event loop that is ending may cancel the wait
                    self._masking.close()
                    self._decodes.close()

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            if type(effect) is Deliver:
                self._deliver(effect)
            elif type(effect) is Decode:
                self._decodes.start(effect)
            elif self.connections.connectors:
                self.connections.carry_out(effect)
        self._notify_work()

    # For callers

    @contextmanager
    def generate(
        self,
        requests: list[Request],
        names: tuple[str, ...] = (),
        exchange: Exchange | None = None,
        is_stream: bool = True,
    ) -> Iterator[Generation]:
        """Starts requests that `admission` made. Leaving the block, for whatever reason, aborts those still open.

        A stream gets its tokens as they come. Any other caller may get them late, which costs less.
        """
        self.check_alive()
        if (reason := self.store.why_no_tower) and any(request.images for request in requests):
            raise _without_tower(reason)
        is_attended = bool(self.connections.connectors)
        sequences, effects = self.scheduler.add(requests, looks_up=is_attended)
        self.apply(effects)
        if self._holding:
            self.apply(self.scheduler.hold(sequences))
        times = self.meter.arrived(sequences, is_stream)
        chunk_gaps = self.meter.metrics.token_gap if is_stream else None
        generation = Generation(sequences, names, times, self._end, chunk_gaps)
        self._subscribers.add(generation)
        self._masking.arrived(sequences)
        try:
            with self._attend(generation, exchange) if is_attended else nullcontext():
                yield generation
        finally:
            self._subscribers.remove(generation)
            for sequence in sequences:
                self._end(sequence, "abort")
                self._masking.left(sequence)
            self.meter.left(sequences)

    async def conclude(self, generation: Generation, exchange: Exchange, transcripts: list[Transcript]) -> bool:
        """Lets connectors finish the reply of a generation that is over. Returns whether `exchange.reply` goes out."""
        if any(transcript.finish_reason in ("abort", "error") for transcript in transcripts):
            return False
        for work in exchange.before_reply:  # after a stop string, the engine may have gone further than the reply
            outputs = [s.output[: t.num_tokens] for s, t in zip(generation.sequences, transcripts, strict=True)]
            await self.unless_stopped(work(outputs))
        return bool(exchange.reply)

    async def unless_stopped(self, work: Awaitable[T]) -> T:
        """Waits for work that needs the engine, but cancels it and raises if the engine ends first."""
        task, stopped = asyncio.ensure_future(work), asyncio.ensure_future(self.stopped.wait())
        try:
            await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
            if self.error and not task.done():
                raise self.error
            return task.result()
        finally:
            task.cancel()
            stopped.cancel()

    def check_alive(self) -> None:
        if self.error:
            raise self.error

    # For the engine loop

    @property
    def num_stages(self) -> int:
        return self.executor.capacity.num_stages

    async def wait_for_work(self) -> None:
        await asyncio.sleep(0)  # even a loop that spins must not shut out HTTP and the watchdog
        while not self._has_work.is_set():
            await self._has_work.wait()

    def plan(self) -> Plan | None:
        if not self._scheduling or self.profiler.is_due:
            return None
        with label("plan"):
            plan, effects = self.scheduler.plan()
            if plan:
                members = self.scheduler.in_flight[-1].members
                self.meter.planned(plan, members)
                self._masking.planned(members)
                self.profiler.step_planned(
                    lambda: self.executor.count_trace_events(plan, [each.num_planned for each in members])
                )
            self.apply(effects)
        return plan

    def launch(self, plan: Plan) -> Launched:
        self._num_steps += 1
        name = labels.labeller and f"step {self._num_steps}: {len(plan.rows)} rows, {sum(plan.num_tokens)} tokens"
        with label(name or ""), label("launch"):
            return self.executor.launch(plan, self.connections.tiers.fences(), masked=self._masking.launched())

    async def commit(self, launched: Launched) -> None:
        if launched.masked:
            await self._write_masks(launched)
        await self._subscribers.flusher.give_way_until(launched.landed)
        await self.executor.wait(launched)
        with label("commit"):
            self.apply(self.scheduler.commit(self.executor.result(launched)))
        self.profiler.step_landed()
        self.watchdog.feed()
        await self._subscribers.flusher.give_way_if_urgent()

    # For operators

    def abort(self, names: Collection[str] | None = None) -> int:
        """Ends the generations that have one of these names, or all, as `abort`. Returns how many there were."""
        named = [each for each in self._subscribers if names is None or any(name in names for name in each.names)]
        return sum(map(self.abort_generation, named))

    def abort_generation(self, generation: Generation) -> bool:
        """Ends a generation's open requests as `abort`. Returns whether it had any."""
        if ended := [s for s in generation.sequences if s.state not in (State.DRAINING, State.DONE)]:
            for sequence in ended:
                self._end(sequence, "abort")
            self._subscribers.deliver(Deliver(finished=dict.fromkeys(ended, "abort")), self.store.version)
        return bool(ended)

    async def finish_begun(self) -> None:
        """Returns when the generations that have begun are done. The others are held until `resume`."""
        self._holding = True
        others = [s for each in self._subscribers if not each.has_begun for s in each.sequences]
        for sequence in others:
            self.connections.end_fetch(sequence)
        self.apply(self.scheduler.hold(others))
        begun = [s for each in self._subscribers if each.has_begun for s in each.sequences]

        def is_done() -> bool:  # while they wait for a connector, the engine is not busy
            return not self._is_busy and (not self._scheduling or all(s.state is State.DONE for s in begun))

        await self._until(is_done)

    async def halt(self) -> None:
        """Plans nothing more until `resume`, and returns when the steps in flight have landed."""
        self._scheduling = False
        self._notify_work()
        await self._until(lambda: not self.scheduler.in_flight)

    def resume(self) -> None:
        self._scheduling, self._holding = True, False
        if reason := self.store.why_no_tower:
            for generation in [each for each in self._subscribers if any(it.images_end for it in each.sequences)]:
                self._reject(generation, _without_tower(reason))
        self.apply(self.scheduler.release_held())
        self.connections.resumed()

    def drop_kv(self) -> None:
        """Empties the pool and the tiers. The engine must have halted."""
        self.connections.kv_dropped()
        self.apply(self.scheduler.drop_kv())

    async def evict_kv(self) -> None:
        """Empties the pool into the tiers, as far as they have room. The engine must have halted."""
        self.connections.kv_dropped()
        self.apply(self.scheduler.preempt_all())
        await self.connections.evict_all()

    async def finish_profile(self) -> None:
        """Ends any profile at a shutdown, and waits until it is written or the engine has stopped."""
        if profile := self.profiler.stop("shutdown"):
            with suppress(EngineStopped):
                await self.unless_stopped(profile.done.wait())

    def fail(self, reason: str) -> None:
        self.error = self.error or EngineStopped(reason)
        self.stopped.set()
        self._changed.set()
        for generation in self._subscribers:
            generation.mailbox.fail(self.error)

    @property
    def _is_busy(self) -> bool:
        return self.scheduler.has_work if self._scheduling else bool(self.scheduler.in_flight)

    def _notify_work(self) -> None:
        self._changed.set()
        if not self._is_busy:
            self._has_work.clear()
        elif not self._has_work.is_set():
            self.watchdog.feed()  # the time without work was no stall
            self._has_work.set()

    def _attend(self, generation: Generation, exchange: Exchange | None) -> AbstractContextManager[None]:
        def enqueue(choices: list[Sequence], is_remote: bool) -> None:
            self.apply(self.scheduler.enqueue(choices, is_remote))
            if self._holding and not generation.has_begun:
                self.apply(self.scheduler.hold(choices))

        return self.connections.attend(
            generation, exchange, enqueue, partial(self._reject, generation), self.takes_work
        )

    async def _write_masks(self, launched: Launched) -> None:
        drafts = await self.executor.read_drafts(launched)
        for sequence, error in (await self._masking.write(launched.plan, drafts)).items():
            if generation := self._subscribers.of(sequence):
                self._reject(generation, error)
        with label("launch"):
            self.executor.masks_written(launched)

    def _deliver(self, news: Deliver) -> None:
        self.meter.committed(news)
        for sequence in self._subscribers.deliver(news, self.store.version):
            generation = self._subscribers.of(sequence)
            if generation and generation.on_growth and not generation.mailbox.error:
                try:
                    generation.on_growth(sequence.output[-1])
                except (Busy, InvalidRequest) as error:
                    self._reject(generation, error.with_traceback(None))
        for sequence, reason in news.finished.items():
            if reason == "error" and sequence.request.bans and (generation := self._subscribers.of(sequence)):
                self._reject(generation, NoTokenLeft(NO_TOKEN_LEFT))

    def _finish_decode(self, decode: Decode, result: bytes | Exception) -> None:
        if isinstance(result, Exception) and (generation := self._subscribers.of(decode.sequence)):
            self._reject(generation, result)
        self.apply(self.scheduler.finish_decode(decode, None if isinstance(result, Exception) else result))

    def _reject(self, generation: Generation, error: Exception) -> None:
        generation.mailbox.fail(error)
        for sequence in generation.sequences:
            self._end(sequence, "error")

    def _end(self, sequence: Sequence, reason: FinishReason) -> None:
        self.connections.ending(sequence)
        if sequence.state is not State.DONE:
            self.apply(self.scheduler.end(sequence))
        self.meter.ended(sequence, "error" if self.error else reason)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self.error and not condition():
            self._changed.clear()
            await self._changed.wait()
        self.check_alive()

    async def _capture_while_idle(self) -> None:
        """Captures the graphs that start-up left. Each takes the event loop for about as long as an eager step."""

        def is_idle() -> bool:
            return self.takes_work and not self._is_busy and self.profiler.state == "idle"

        num_steps = -1
        while self.executor.lacks_graphs:
            if num_steps == self._num_steps and is_idle():
                self.executor.capture_graph()
                await asyncio.sleep(0.002)  # a request takes several iterations of the event loop to reach the engine
            else:
                await self._until(is_idle)
                num_steps = self._num_steps
                await asyncio.sleep(_QUIET_S)

    async def _or_fail(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            if not self.error:
                log.exception("The engine has failed")
            self._break_down(f"the engine has failed: {error!r}")

    def _break_down(self, reason: str) -> None:
        self.fail(reason)
        self.executor.abandon(reason)

    async def _watch_ranks(self) -> None:
        if self.executor.others.count:
            reason = await asyncio.shield(asyncio.wrap_future(self.executor.others.lost))
            if not self.error:
                log.error("The engine has failed: %s", reason)
            self._break_down(f"the engine has failed: {reason}")

    async def _run_loop(self) -> None:
        await self._loop.run(self)
        raise RuntimeError("the engine loop returned")

    async def _run(self) -> None:
        watching = self.watchdog.watch(self.wait_for_work, self._break_down)
        metering, capturing = self.meter.run(self.wait_for_work), self._or_fail(self._capture_while_idle)
        helpers = [asyncio.create_task(each) for each in (watching, metering, capturing, self._watch_ranks())]
        try:
            await self._or_fail(self._run_loop)
        finally:
            for helper in helpers:
                helper.cancel()


def _without_tower(reason: str) -> InvalidRequest:
    return InvalidRequest(f"images are refused, because {reason}")
