"""The engine's only way to the device: it launches plans, reads their results, copies pages, and offers control.

The device has one set of buffers, and stream order keeps steps apart. The host has a set for each step in flight.

A step that needs masks is queued in two halves. Its forward pass runs while the host makes its masks. Its sampling, and
every later step that needs its tokens, is queued once the masks are there. So the device never waits for the host
inside a kernel.

A step's images are queued at once, ahead of any halves that wait. The tower shares no buffer with the passes.

With several GPUs, each rank has an executor. That of rank 0 passes its calls on to the others, before it acts itself.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import Thread
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Encode, Plan, StepResult
from monoserve.device.collectives import Mesh
from monoserve.device.streams import Event, Streams
from monoserve.observe.labels import label
from monoserve.observe.phases import end_phase
from monoserve.ranks.others import ALONE, OtherRanks
from monoserve.runner.adapter_loader import AdapterLoader
from monoserve.runner.encoder import Staged
from monoserve.runner.pipeline import Parcel, Pipeline
from monoserve.runner.pool import CopyEverywhere, RankPool
from monoserve.runner.residency import Residency
from monoserve.runner.state import Staging
from monoserve.runner.weight_store import Update, WeightStore
from monoserve.runner.weight_transfer import NamedTensors
from monoserve.runner.worker import Step, Worker

__all__ = ["DeviceControl", "Executor", "Launched", "NamedTensors", "RankPool", "Update"]

# A thread that waits for the device reports a third of a millisecond late or more. That is half of a small model's
# step, and it would be added to every first token. So the event loop polls for this long first.
_POLL_S = 2e-3
_POLL_FOR_FIRST_S = 20e-3
_MOST_POLLED_TOKENS = 2048  # a larger step is long, and polling would keep the GIL from threads that parse and encode
_ABORT_S = 10


class DeviceControl(NamedTuple):
    """What operators change between steps. The calls block."""

    residency: Residency
    weights: WeightStore
    adapters: AdapterLoader


@dataclass(slots=True)
class Launched:
    """A step in flight. An engine loop only passes it from `launch` to `commit`."""

    step: Step
    fences: Sequence[Event]
    masked: Sequence[int]  # the members whose masks are still to be written
    images: Staged | None = None
    has_started: bool = False
    has_forward: bool = False  # its forward pass is queued
    received: Parcel | None = None  # from the stage before
    outcome: Parcel | None = None  # from the last stage
    drafted: Event = field(init=False)  # set when its forward pass is queued, if it shows its drafts
    landed: Event = field(init=False)  # set when all of it is queued

    @property
    def plan(self) -> Plan:
        return self.step.plan


class Executor:
    def __init__(
        self,
        worker: Worker,
        capacity: Capacity,
        streams: Streams,
        control: DeviceControl,
        pool: RankPool,
        mesh: Mesh,
        pipeline: Pipeline | None,
    ) -> None:
        self.capacity, self.control, self.pool, self.others = capacity, control, pool, ALONE
        self.device, self.dtype, self.masks = worker.device, worker.model.dtype, worker.head.masks
        self.synchronize = streams.synchronize
        self._worker, self._streams, self._share = worker, streams, worker.model.share
        self._mesh, self._pipeline = mesh, pipeline
        self._spare = [Staging(capacity, self.device) for _ in range(capacity.num_stages + 1)]
        self._unqueued: deque[Launched] = deque()  # the steps whose heads are not queued yet
        self._downloaded: Event | None = None
        self._roll_call = torch.zeros(1, device=self.device)  # a sum over it waits for all ranks of the stage
        self._aborting: Thread | None = None

    def lead(self, others: OtherRanks) -> None:
        """Makes this the executor of rank 0, once all ranks are ready."""
        self.others = self.control.residency.others = self.control.adapters.others = others
        self.control.weights.lead(others, self._mesh.everyone)

    def prepare(self, graphs: bool, is_enough: Callable[[], bool]) -> None:
        """Makes the device ready for the first step. It needs the weights' addresses, but not their values.

        The graphs that are left once `is_enough` are captured by `capture_graph`, or by the first step that needs them.
        """
        compute, worker = self._streams.compute, self._worker
        compute.run(worker.initialize).synchronize()
        end_phase("memory")
        if self.device.type == "cuda":
            compute.run(partial(worker.compile, self._spare[0])).synchronize()
            end_phase("kernels")
            if graphs:
                compute.run(partial(worker.capture, is_enough)).synchronize()
                end_phase("graphs")

    @property
    def lacks_graphs(self) -> bool:
        return bool(self._worker.missing_graphs())

    def capture_graph(self) -> None:
        """Captures one missing graph, if there is any. All memory must be resident."""
        for graphed, size in self._worker.missing_graphs()[:1]:
            self._streams.compute.run(partial(graphed.capture, size))

    def abandon(self, reason: str) -> None:
        """Gives up any other ranks, and frees the device from waiting for them."""
        if self.others.count:
            self.others.lose(reason)
            self._aborting = self._aborting or self._mesh.close()

    def end_ranks(self) -> None:
        """Ends the other ranks, and this one's collectives. It blocks."""
        if self.others.count:
            self.others.close()
            self.abandon("the engine is closed")
            self._worker.drop_graphs()
            assert self._aborting
            self._aborting.join(_ABORT_S)

    def close(self) -> None:
        self.end_ranks()
        self._streams.close()
        if self._worker.hidden_pool:
            self._worker.hidden_pool.free()

    # Launch

    def launch(self, plan: Plan, after: Sequence[Event] = (), masked: Sequence[int] = ()) -> Launched:
        """Queues a step behind the events in `after`. `masked` has the members that need masks, in order."""
        if self.others.count:
            after = self._hand_over(plan, after, masked)
        worker, staging = self._worker, self._spare.pop() if self._spare else Staging(self.capacity, self.device)
        starts = list(itertools.accumulate(plan.num_tokens, initial=0))
        if plan.rows:
            worker.model.state.stage(plan, starts, masked, staging)
        copies, is_adapted = worker.model.adapter_slots.admit(plan, self.control.adapters.packed)
        shows_drafts = bool(masked) and masked[0] < plan.drafting.members and not self._share.rank
        step = Step(plan, starts[-1], staging, worker.head.begin(plan), copies, is_adapted, shows_drafts)
        launched = Launched(step, after, masked)
        if plan.encode:
            self._queue_images(launched, plan.encode)
        if plan.rows:
            self._unqueued.append(launched)
            self._queue_ready()
        return launched

    async def read_drafts(self, launched: Launched) -> list[list[int]]:
        """Returns each drafting member's draft tokens, if masks depend on them. For the oldest step only."""
        if not launched.step.shows_drafts:
            return []
        await launched.drafted.wait(_POLL_S)
        self.others.check_alive()
        drafting = launched.plan.drafting
        runs = launched.step.staging.shown_drafts.numpy()[: drafting.members * (drafting.depth + 1)]
        return list(runs.reshape(drafting.members, -1)[:, 1:].tolist())

    def masks_written(self, launched: Launched) -> None:
        if self.others.count and not self._share.samples:
            first = launched.plan.first_sampled
            places = [place for member in launched.masked for place in range(first(member), first(member + 1))]
            self.others.tell("steps.set_masks", places, self.masks[places].tobytes(), rank=self._share.sampling_rank)
        self.others.tell("steps.masks_written")
        launched.masked = ()
        self._queue_ready()

    def _hand_over(self, plan: Plan, after: Sequence[Event], masked: Sequence[int]) -> list[Event]:
        """Has the other ranks launch the plan. Each waits only for its own part of a copy, so this returns rank 0's."""
        self.others.check_alive()
        with label("hand over"):
            copies = [event.number for event in after if isinstance(event, CopyEverywhere)]
            self.others.tell("steps.launch", plan, copies, masked)
        return [event.own if isinstance(event, CopyEverywhere) else event for event in after]

    # Result

    async def wait(self, launched: Launched) -> None:
        is_urgent = launched.plan.arrivals and launched.step.num_tokens <= _MOST_POLLED_TOKENS
        await launched.landed.wait(_POLL_FOR_FIRST_S if is_urgent else _POLL_S)

    def result(self, launched: Launched) -> StepResult:
        """Reads the result of a step that has been waited for."""
        self.others.check_alive()  # an aborted collective leaves garbage
        if not launched.plan.rows:
            self.discard(launched)
            return StepResult(())
        self._take_back(launched)
        if self._pipeline:  # now, or an EAGLE head's KV would be missing from pages that are cached or exported
            self._pipeline.adopt(self._pipeline.count_after(launched.plan), self._worker.adopt)
        return launched.step.head.result()

    def discard(self, launched: Launched) -> None:
        """Takes the place of `result` on the other ranks. Any thread may call it."""
        self._take_back(launched)
        launched.step.head.discard()

    def _take_back(self, launched: Launched) -> None:
        self._spare.append(launched.step.staging)
        if launched.images and self._worker.encoder:
            self._worker.encoder.done(launched.images)

    # Pages and hidden states, which only connectors touch

    @property
    def pages(self) -> Tensor:
        return self.pool.pages

    @property
    def hidden_states(self) -> Tensor | None:
        return pool.tensor if (pool := self._worker.hidden_pool) else None

    def copy_pages(self, work: Callable[[], object]) -> Event:
        """Queues copies into or out of `pages` on the transfer stream."""
        return self._streams.transfer.run(work)

    def count_trace_events(self, plan: Plan, lengths: Sequence[int]) -> int:
        """Estimates from above how many events a step adds to a trace, which the profiler cannot count itself."""
        model, graphs, drafter = self._worker.model, self._worker.graphs, self._worker.drafter
        layers = model.num_layers * len(graphs) + len(model.hidden_layers)  # adapters double the launches
        if drafter:
            layers += (plan.drafting.depth + 1) * (drafter.num_layers + 1)
        if encode := plan.encode:
            layers += (encode.end_block - encode.first_block + 2) * sum(each.shape.tiles for each in encode.images)
        scored = plan.num_scored
        if self.device.type == "cpu":  # the twins loop over members, scored tokens, and groups of like length
            groups = {(count, -(-length // 16)) for count, length in zip(plan.num_tokens, lengths, strict=True)}
            return 1000 + layers * (500 + 260 * len(groups)) + 600 * plan.num_sampled + 120 * scored
        per_layer = 24 if graphs[False].forward.covers(sum(plan.num_tokens)) else 200
        return 600 + per_layer * layers + 4 * plan.num_sampled + 250 * bool(scored) + 3 * scored

    def _queue_ready(self) -> None:
        while unqueued := self._unqueued:
            for index, launched in enumerate(unqueued):
                if not launched.has_started:
                    if index > launched.plan.lag:
                        break
                    self._start(launched)
            if not unqueued[0].has_forward:
                self._queue_forward(unqueued[0])
            if unqueued[0].masked:
                return
            self._queue_head(unqueued.popleft())

    def _queue_images(self, launched: Launched, encode: Encode) -> None:
        compute, encoder = self._streams.compute, self._worker.encoder
        for event in launched.fences:
            compute.run(lambda: None, after=event)
        if not encoder:  # this is a later stage
            launched.landed = compute.run(lambda: None)
            return
        launched.images = encoder.stage(encode)
        launched.landed = compute.run(partial(encoder.run, launched.images))
        if self._share.tp > 1 and not launched.plan.rows:  # rank 0 may give the pages away once the step has landed
            launched.landed = compute.run(partial(self._mesh.stage.all_reduce, self._roll_call))

    def _start(self, launched: Launched) -> None:
        """Queues what need not wait for the heads of the steps that this one lags behind."""
        launched.has_started = True
        if pipeline := self._pipeline:
            if not self._share.is_first:
                launched.received = pipeline.receive(launched.plan)
            if not self._share.is_last:
                pipeline.adopt(launched.plan.lag, self._worker.adopt)
                self._queue_forward(launched)
                launched.outcome = pipeline.send(launched.plan)

    def _queue_forward(self, launched: Launched) -> None:
        compute, worker, launched.has_forward = self._streams.compute, self._worker, True
        for event in launched.fences:
            compute.run(lambda: None, after=event)
        if self._pipeline and launched.received:
            self._pipeline.unpack(launched.received)
        if launched.step.shows_drafts:
            launched.drafted = compute.run(partial(worker.begin, launched.step))
        compute.run(partial(worker.forward, launched.step))

    def _queue_head(self, launched: Launched) -> None:
        streams, worker, computed = self._streams, self._worker, None
        if self._share.is_last:  # the head overwrites what the download of the step before reads
            computed = streams.compute.run(partial(worker.run_head, launched.step), after=self._downloaded)
        if pipeline := self._pipeline:
            outcome = launched.outcome or pipeline.pack_outcome(launched.plan)
            pipeline.return_outcome(outcome, worker.results(launched.step))
        launched.landed = self._downloaded = streams.copy.run(partial(worker.download, launched.step), computed)
