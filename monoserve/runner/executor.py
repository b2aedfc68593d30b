"""The engine's only way to the device: it launches plans, reads their results, copies pages, and offers control.

The device has one set of buffers, and stream order keeps steps apart. The host has a set for each step in flight.

A step that needs masks is queued in two halves. Its forward pass runs while the host makes its masks. Its sampling, and
every later step, is queued once the masks are there. So the device never waits for the host inside a kernel.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Plan, StepResult
from monoserve.device.streams import Event, Streams
from monoserve.observe.phases import end_phase
from monoserve.runner.adapter_loader import AdapterLoader
from monoserve.runner.residency import Residency
from monoserve.runner.state import Staging
from monoserve.runner.weight_store import NamedTensors, Update, WeightStore
from monoserve.runner.worker import Step, Worker

__all__ = ["DeviceControl", "Executor", "Launched", "NamedTensors", "Update"]

# A thread that waits for the device reports a third of a millisecond late or more. That is half of a small model's
# step, and it would be added to every first token. So the event loop polls for this long first.
_POLL_S = 2e-3
_POLL_FOR_FIRST_S = 20e-3
_MOST_POLLED_TOKENS = 2048  # a larger step is long, and polling would keep the GIL from threads that parse and encode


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
    lacks_masks: bool
    drafted: Event = field(init=False)  # set when its forward pass is queued, if it shows its drafts
    landed: Event = field(init=False)  # set when all of it is queued

    @property
    def plan(self) -> Plan:
        return self.step.plan


class Executor:
    def __init__(
        self, worker: Worker, capacity: Capacity, streams: Streams, control: DeviceControl, connector_size: int
    ) -> None:
        """Connectors move the first `connector_size` elements of each page."""
        self.capacity, self.control = capacity, control
        self.device, self.dtype, self.masks = worker.device, worker.model.dtype, worker.head.masks
        self._worker, self._streams, self._connector_size = worker, streams, connector_size
        self._spare = [Staging(capacity, self.device) for _ in range(2)]
        self._unqueued: deque[Launched] = deque()  # the first has only its forward pass queued, and the rest nothing
        self._downloaded: Event | None = None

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

    def close(self) -> None:
        self._streams.close()
        if self._worker.hidden_pool:
            self._worker.hidden_pool.free()

    # Launch

    def launch(self, plan: Plan, after: Sequence[Event] = (), masked: Sequence[int] = ()) -> Launched:
        """Queues a step behind the events in `after`. `masked` has the members that need masks, in order."""
        worker, staging = self._worker, self._spare.pop() if self._spare else Staging(self.capacity, self.device)
        starts = list(itertools.accumulate(plan.num_tokens, initial=0))
        worker.model.state.stage(plan, starts, masked, staging)
        copies, is_adapted = worker.model.adapter_slots.admit(plan, self.control.adapters.packed)
        shows_drafts = bool(masked) and masked[0] < plan.drafting.members
        step = Step(plan, starts[-1], staging, worker.head.begin(plan), copies, is_adapted, shows_drafts)
        self._unqueued.append(launched := Launched(step, after, bool(masked)))
        if len(self._unqueued) == 1:
            self._queue_forward(launched)
            self._queue_ready()
        return launched

    async def read_drafts(self, launched: Launched) -> list[list[int]]:
        """Returns each drafting member's draft tokens, if masks depend on them. For the oldest step only."""
        if not launched.step.shows_drafts:
            return []
        await launched.drafted.wait(_POLL_S)
        drafting = launched.plan.drafting
        runs = self._worker.shown_drafts.numpy()[: drafting.members * (drafting.depth + 1)]
        return list(runs.reshape(drafting.members, -1)[:, 1:].tolist())

    def masks_written(self, launched: Launched) -> None:
        launched.lacks_masks = False
        self._queue_ready()

    # Result

    async def wait(self, launched: Launched) -> None:
        is_urgent = launched.plan.arrivals and launched.step.num_tokens <= _MOST_POLLED_TOKENS
        await launched.landed.wait(_POLL_FOR_FIRST_S if is_urgent else _POLL_S)

    def result(self, launched: Launched) -> StepResult:
        """Reads the result of a step that has been waited for."""
        self._spare.append(launched.step.staging)
        return launched.step.head.result()

    # Pages and hidden states, which only connectors touch

    @property
    def pages(self) -> Tensor:
        return self._worker.model.context.kv.pool[:, : self._connector_size]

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
        scored = plan.num_scored
        if self.device.type == "cpu":  # the twins loop over members, scored tokens, and groups of like length
            groups = {(count, -(-length // 16)) for count, length in zip(plan.num_tokens, lengths, strict=True)}
            return 1000 + layers * (500 + 260 * len(groups)) + 600 * plan.num_sampled + 120 * scored
        per_layer = 24 if graphs[False].forward.covers(sum(plan.num_tokens)) else 200
        return 600 + per_layer * layers + 4 * plan.num_sampled + 250 * bool(scored) + 3 * scored

    def _queue_ready(self) -> None:
        while self._unqueued and not self._unqueued[0].lacks_masks:
            self._queue_head(self._unqueued.popleft())
            if self._unqueued:
                self._queue_forward(self._unqueued[0])

    def _queue_forward(self, launched: Launched) -> None:
        compute, worker = self._streams.compute, self._worker
        for event in launched.fences:
            compute.run(lambda: None, after=event)
        if launched.step.shows_drafts:
            launched.drafted = compute.run(partial(worker.begin, launched.step))
        compute.run(partial(worker.forward, launched.step))

    def _queue_head(self, launched: Launched) -> None:
        streams, worker = self._streams, self._worker
        # The head overwrites what the download of the step before reads.
        computed = streams.compute.run(partial(worker.run_head, launched.step), after=self._downloaded)
        launched.landed = self._downloaded = streams.copy.run(partial(worker.download, launched.step), computed)
