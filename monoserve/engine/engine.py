"""The asynchronous face of the engine. All of it runs on the event loop's thread, so none of it needs a lock."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from typing import TypeVar

from monoserve.connectors.protocol import Connector, Exchange
from monoserve.core.errors import Busy, EngineStopped, InvalidRequest
from monoserve.core.outputs import Delta, FinishReason
from monoserve.core.plan import Plan
from monoserve.core.request import Request
from monoserve.engine.adapters import Adapters
from monoserve.engine.admission import Admission
from monoserve.engine.connections import Connections
from monoserve.engine.generation import Generation
from monoserve.engine.loops import EngineLoop
from monoserve.engine.masking import Masking
from monoserve.engine.meter import Meter
from monoserve.engine.readers import Readers
from monoserve.engine.tiers import Tiers
from monoserve.engine.watchdog import Watchdog
from monoserve.observe import labels
from monoserve.observe.labels import label
from monoserve.observe.profiler import Profiler
from monoserve.runner.launched import Launched
from monoserve.runner.runner import Runner
from monoserve.runner.trace_size import count_trace_events
from monoserve.runner.weight_store import WeightStore
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import Sequence, State

log = logging.getLogger(__name__)
T = TypeVar("T")


class Engine:
    """Offers `generate` to callers, the `Steps` protocol to its loop, and ways to halt to its `Control`."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        store: WeightStore,
        adapters: Adapters,
        admission: Admission,
        loop: EngineLoop,
        meter: Meter,
        profiler: Profiler,
        stall_timeout_s: float,
        connectors: list[Connector],
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.store = store
        self.adapters = adapters
        self.admission = admission
        self.meter = meter
        self.profiler = profiler
        self.watchdog = Watchdog(stall_timeout_s, profiler)
        self.stopped = asyncio.Event()
        self.error: EngineStopped | None = None
        self._loop = loop
        self._readers = Readers()
        self._masking = Masking(runner.step.masks)
        self._scheduling, self._holding = True, False
        self._has_work = asyncio.Event()
        self._progressed = asyncio.Event()
        self._num_steps = 0
        self.tiers = Tiers(scheduler, connectors, runner.streams.transfer, self.stir, stall_timeout_s)
        self.connections = Connections(self, connectors)

    @property
    def takes_work(self) -> bool:
        """A request that came now would not have to wait for an operator."""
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
                self.tiers.close()
                await asyncio.wait([task])
                self._masking.close()

    @contextmanager
    def generate(
        self, requests: list[Request], names: tuple[str, ...] = (), exchange: Exchange | None = None
    ) -> Iterator[Generation]:
        """Starts requests that `admission` made. Leaving the block, for whatever reason, aborts those still open."""
        self.check_alive()
        self.stir()
        is_attended = bool(self.connections.connectors)
        sequences = [self.scheduler.roster.add(request, seeking=is_attended) for request in requests]
        for earlier, sequence in itertools.pairwise(sequences):
            sequence.share_hashes(earlier)
        if self._holding:
            self.scheduler.roster.hold(sequences)
        generation = Generation(sequences, names, self._end)
        self._readers.add(generation)
        self.meter.arrived(sequences)
        self._masking.arrived(sequences)
        try:
            with self.connections.attend(generation, exchange) if is_attended else nullcontext():
                yield generation
        finally:
            self._readers.remove(generation)
            for sequence in sequences:
                self._end(sequence, "abort")
                self._masking.left(sequence)
            self.meter.left(sequences)

    async def wait_for_work(self) -> None:
        await asyncio.sleep(0)  # even a loop that spins must not shut out HTTP and the watchdog
        while not self._is_busy:
            self._progressed.set()
            self._has_work.clear()
            await self._has_work.wait()

    def plan(self) -> Plan | None:
        if not self._scheduling or self.profiler.is_due:
            return None
        with label("plan"):
            if plan := self.scheduler.plan():
                members = self.scheduler.in_flight[-1].members
                self.meter.planned(plan, members)
                self._masking.planned(members)
                self.profiler.step_planned(lambda: count_trace_events(self.runner, plan, members))
            self.tiers.settle()
            self.connections.planned()
        return plan

    def launch(self, plan: Plan) -> Launched:
        self._num_steps += 1
        name = labels.labeller and f"step {self._num_steps}: {len(plan.rows)} rows, {sum(plan.num_tokens)} tokens"
        with label(name or ""), label("launch"):
            return self.runner.launch(plan, self.tiers.fences(), masked=self._masking.launched())

    async def commit(self, launched: Launched) -> None:
        if launched.lacks_masks:
            await self._write_masks(launched)
        await self._readers.give_way_until(launched.landed)
        await self.runner.wait(launched)
        with label("commit"):
            self._deliver(self.scheduler.commit(self.runner.result(launched)))
        self.profiler.step_landed()
        self.watchdog.feed()
        self._progressed.set()
        await self._readers.give_way_if_urgent()

    def offer(self, generation: Generation, choices: list[Sequence], num_blocks: int) -> None:
        self.stir()
        self.scheduler.roster.offer(choices, num_blocks)
        if self._holding and not generation.has_begun:
            self.scheduler.roster.hold(choices)

    def loaded(self, sequence: Sequence, first_token: int | None) -> None:
        self.stir()
        if delta := self.scheduler.loaded(sequence, first_token):
            self._deliver([(sequence, delta)])

    def reject(self, generation: Generation, error: Exception) -> None:
        generation.mailbox.fail(error)
        for sequence in generation.sequences:
            self._end(sequence, "error")

    def stir(self) -> None:
        """Call it before any change that could give the scheduler work."""
        if not self._is_busy:
            self.watchdog.feed()
        self._has_work.set()
        self.tiers.settle_soon()

    def drop_kv(self) -> None:
        self.connections.kv_dropped()
        self.scheduler.drop_kv()
        self.tiers.settle()

    async def evict_kv(self) -> None:
        """As `drop_kv`, but a tier below the pool keeps what it has room for."""
        self.connections.kv_dropped()
        self.scheduler.roster.preempt_all()
        await self.tiers.evict_all()

    def abort(self, names: Collection[str] | None = None) -> int:
        """Ends the generations that have one of these names, or all, as `abort`. Returns how many there were."""
        count = 0
        for generation in self._readers:
            ended = [s for s in generation.sequences if s.state not in (State.DRAINING, State.DONE)]
            if ended and (names is None or any(name in names for name in generation.names)):
                count += 1
                for sequence in ended:
                    self._end(sequence, "abort")
                deltas = [(s, Delta((), finish_reason="abort", num_cached=s.num_cached or 0)) for s in ended]
                self._readers.deliver(deltas, self.store.version)
        return count

    async def finish_begun(self) -> None:
        """Returns when the generations that have begun are done. The others are held until `resume`."""
        self._holding = True
        self.stir()
        others = [s for each in self._readers if not each.has_begun for s in each.sequences]
        for sequence in others:
            self.connections.end_fetch(sequence)
        self.scheduler.roster.hold(others)
        begun = [s for each in self._readers if each.has_begun for s in each.sequences]

        def is_done() -> bool:  # while they wait for a connector, the engine is not busy
            return not self._is_busy and (not self._scheduling or all(s.state is State.DONE for s in begun))

        await self._until(is_done)

    async def halt(self) -> None:
        """Plans nothing more until `resume`, and returns when the steps in flight have landed."""
        self._scheduling = False
        await self._until(lambda: not self.scheduler.in_flight)

    def resume(self) -> None:
        self.stir()
        self._scheduling, self._holding = True, False
        self.scheduler.roster.release_held()
        self.connections.resumed()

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

    async def finish_profile(self) -> None:
        """For a shutdown: ends any profile, and waits until it is written or the engine has stopped."""
        if profile := self.profiler.stop("shutdown"):
            with suppress(EngineStopped):
                await self.unless_stopped(profile.done.wait())

    def check_alive(self) -> None:
        if self.error:
            raise self.error

    def fail(self, reason: str) -> None:
        self.error = self.error or EngineStopped(reason)
        self.stopped.set()
        self._progressed.set()
        for generation in self._readers:
            generation.mailbox.fail(self.error)

    @property
    def _is_busy(self) -> bool:
        return self.scheduler.has_work if self._scheduling else bool(self.scheduler.in_flight)

    async def _write_masks(self, launched: Launched) -> None:
        drafts = await self.runner.read_drafts(launched) if launched.shows_drafts else []
        for sequence, error in (await self._masking.write(launched.plan, drafts)).items():
            if generation := self._readers.of(sequence):
                self.reject(generation, error)
        with label("launch"):
            self.runner.masks_written(launched)

    def _deliver(self, deltas: list[tuple[Sequence, Delta]]) -> None:
        self.tiers.settle()
        self.connections.committed()
        self.meter.committed(deltas)
        for sequence in self._readers.deliver(deltas, self.store.version):
            if (generation := self._readers.of(sequence)) and generation.on_growth and not generation.mailbox.error:
                try:
                    generation.on_growth(sequence.output[-1])
                except (Busy, InvalidRequest) as error:
                    self.reject(generation, error.with_traceback(None))

    def _end(self, sequence: Sequence, reason: FinishReason) -> None:
        self.stir()
        self.connections.ended(sequence)
        self.scheduler.roster.end(sequence)
        self.meter.ended(sequence, "error" if self.error else reason)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self.error and not condition():
            self._progressed.clear()
            await self._progressed.wait()
        self.check_alive()

    async def _run(self) -> None:
        watching, metering = self.watchdog.watch(self.wait_for_work, self.fail), self.meter.run(self.wait_for_work)
        helpers = [asyncio.create_task(watching), asyncio.create_task(metering)]
        try:
            await self._loop.run(self)
            raise RuntimeError("the engine loop returned")
        except Exception as error:
            log.exception("The engine has failed")
            self.fail(f"the engine has failed: {error!r}")
        finally:
            for helper in helpers:
                helper.cancel()
