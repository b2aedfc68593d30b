"""Launches plans on the streams, and reads their results back.

The device has one set of buffers; stream order keeps steps apart. The host has a slot for each step in flight.

A step with a grammar is queued in two halves. Its forward pass runs while the host makes its masks; its sampling, and
every later step, is queued once they are there. So the device never waits for the host inside a kernel.
"""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from monoserve.core.adapter import Adapter
from monoserve.core.capacity import Capacity
from monoserve.core.errors import StartupError
from monoserve.core.plan import Plan, StepResult
from monoserve.device.memory import copy_across
from monoserve.device.pinned import HostArray
from monoserve.device.streams import Event, Streams
from monoserve.observe.labels import label
from monoserve.runner.budget import GIB
from monoserve.runner.graphs import Graphed
from monoserve.runner.resident_adapters import ResidentAdapters
from monoserve.runner.results import read_result
from monoserve.runner.slot import Slot
from monoserve.runner.speculation.drafter import Drafter
from monoserve.runner.step import Step
from monoserve.runner.step_graphs import StepGraphs
from monoserve.scheduler.ring import RING_STEPS
from monoserve_kernels.launch import compiling
from monoserve_kernels.scatter import scatter
from monoserve_kernels.upload import upload

# Word from a thread that waits for the device comes a third of a millisecond late or more. That is half of a small
# model's step, and it would be added to every first token.
_POLL_S = 2e-3
_POLL_FOR_FIRST_S = 20e-3


@dataclass(slots=True)
class Launched:
    """A step in flight."""

    plan: Plan
    starts: list[int]  # where each member's tokens begin in the batch
    num_logprobs: dict[int, int]  # by member, for those that want any
    slot: Slot
    fences: Sequence[Event]
    lacks_masks: bool
    shows_drafts: bool  # the masks depend on them
    adapter_copies: dict[int, Adapter]  # by the device's slot
    is_adapted: bool
    drafted: Event = field(init=False)  # if it shows them, once its forward pass is queued
    landed: Event = field(init=False)  # once all of it is queued


class Runner:
    def __init__(self, step: Step, drafter: Drafter | None, capacity: Capacity, streams: Streams) -> None:
        self.capacity = capacity
        self.device = step.sampled.device
        self.dtype = step.dtype
        self.step = step
        self.drafter = drafter
        self.streams = streams
        self.capturing = threading.Lock()  # held while graphs are captured
        # A step in which no member has an adapter replays the graphs of a server that has none.
        variants = (False, True) if step.adapter_layout else (False,)
        self._always_finishes = bool(drafter and drafter.needs_last_layer)
        self._finishes = self._always_finishes or step.num_layers in step.hidden_layers
        self._graphs = {adapted: StepGraphs.of(step, capacity, adapted, self._finishes) for adapted in variants}
        self._resident = ResidentAdapters()
        self.hidden_pool = None if step.hidden is None else _make_hidden_pool(step.hidden)
        self._free_slots = [Slot(capacity, self.device) for _ in range(2)]
        self._num_logprobs: dict[int, int] = {}  # by row
        self._unqueued: deque[Launched] = deque()  # the first has only its forward pass queued, and the rest nothing
        self._downloaded: Event | None = None
        self._captured_pool: int | None = None  # its address in the graphs

    def prepare(self, graphs: bool) -> None:
        """Compiles every kernel and captures every graph, so that no request waits for either."""
        self.streams.compute.run(self.initialize).synchronize()
        if self.device.type == "cuda":
            self.streams.compute.run(self._compile).synchronize()
            if graphs:
                self.streams.compute.run(self._capture).synchronize()

    def initialize(self) -> None:
        """On the compute stream, while the step's buffers hold garbage and no sequence has a row."""
        self._resident.clear()
        self.step.initialize()
        if self.drafter:
            self.drafter.initialize()

    def follow_pool(self) -> None:
        """On the compute stream, after a wake: an exportable pool may have come back at another address."""
        if self._captured_pool not in (None, self.step.context.pool.data_ptr()):
            self._try_sizes()  # cuBLAS sets itself up for each thread, and cannot do that during a capture
            self._capture()

    def close(self) -> None:
        self.streams.close()
        if self.hidden_pool:
            self.hidden_pool.free()

    def launch(self, plan: Plan, after: Sequence[Event] = (), masked: Sequence[int] = ()) -> Launched:
        """`masked` has the members that sample under a grammar, in order."""
        slot = self._free_slots.pop() if self._free_slots else Slot(self.capacity, self.device)
        starts = list(itertools.accumulate(plan.num_tokens, initial=0))
        self.step.state.stage(plan, starts, slot.staging)
        copies, is_adapted = self._resident.admit(plan), self._resident.is_adapted(plan)
        logprobs, shows_drafts = self._logprobs_by_member(plan), bool(masked) and masked[0] < plan.drafting.members
        launched = Launched(plan, starts, logprobs, slot, after, bool(masked), shows_drafts, copies, is_adapted)
        self._unqueued.append(launched)
        if len(self._unqueued) == 1:
            self._queue_forward(launched)
            self._queue_ready()
        return launched

    def masks_written(self, launched: Launched) -> None:
        launched.lacks_masks = False
        self._queue_ready()

    async def wait(self, launched: Launched) -> None:
        await launched.landed.wait(_POLL_FOR_FIRST_S if launched.plan.arrivals else _POLL_S)

    def result(self, launched: Launched) -> StepResult:
        """Of a step that has been waited for."""
        self._free_slots.append(launched.slot)
        return read_result(launched.plan, launched.slot, launched.starts, launched.num_logprobs)

    async def read_drafts(self, launched: Launched) -> list[list[int]]:
        """Of each drafting member, for the oldest step in flight. It must have been launched with `shows_drafts`."""
        await launched.drafted.wait(_POLL_S)
        drafting = launched.plan.drafting
        runs = launched.slot.drafts.numpy()[: drafting.members * (drafting.depth + 1)].reshape(drafting.members, -1)
        return list(runs[:, 1:].tolist())

    def trace_events(self, plan: Plan, lengths: Sequence[int]) -> int:
        """At most about how many events the step adds to a trace. The profiler cannot count them while it records."""
        layers, members, tokens = (
            self.step.num_layers * len(self._graphs) + len(self.step.hidden_layers),  # adapters double the launches
            plan.num_sampled,
            sum(plan.num_tokens),
        )
        if self.drafter:
            layers += (plan.drafting.depth + 1) * (self.drafter.num_layers + 1)
        scored = sum(len(span.targets) for span in plan.prompt_spans)
        if self.device.type == "cpu":  # the twins loop over members, scored tokens, and groups of like length
            groups = len({(count, -(-length // 16)) for count, length in zip(plan.num_tokens, lengths, strict=True)})
            return 1000 + layers * (500 + 260 * groups) + 600 * members + 120 * scored
        per_layer = 24 if self._graphs[False].forward.covers(tokens) else 200
        return 600 + per_layer * layers + 4 * members + 250 * len(plan.prompt_spans) + 3 * scored

    def _queue_ready(self) -> None:
        while self._unqueued and not self._unqueued[0].lacks_masks:
            self._queue_sampling(self._unqueued.popleft())
            if self._unqueued:
                self._queue_forward(self._unqueued[0])

    def _queue_forward(self, launched: Launched) -> None:
        step, plan, slot, num_tokens = self.step, launched.plan, launched.slot, launched.starts[-1]

        def begin() -> None:
            # A kernel reads the changes from the slot. Sent on the copy stream, they would queue behind the download
            # of the step before, which waits for that step to end, and the GPU would idle between the two.
            if slot.staging:
                scatter(step.state.buffer, *slot.staging.writes())
            if self.drafter and (plan.drafting.members or plan.drafting.catch_ups):
                with label("compute: draft"):
                    self.drafter.draft(plan.drafting)

        def show_drafts() -> None:
            begin()
            count = plan.first_sampled(plan.drafting.members)
            copy_across(slot.drafts[:count], step.context.gather(num_tokens, attends=False)[:count])

        def forward() -> None:
            with label("compute: forward"):
                if not launched.shows_drafts:
                    begin()
                for index, adapter in launched.adapter_copies.items():
                    copy_across(step.adapters[index], adapter.packed)
                self._graphs[launched.is_adapted].forward_for(plan, num_tokens, step.narrow_tokens)(num_tokens)

        for event in launched.fences:
            self.streams.compute.run(lambda: None, after=event)
        if launched.shows_drafts:
            launched.drafted = self.streams.compute.run(show_drafts)
        self.streams.compute.run(forward)

    def _queue_sampling(self, launched: Launched) -> None:
        step, plan, slot, starts = self.step, launched.plan, launched.slot, launched.starts
        size, num_tokens, graphs = plan.num_sampled, starts[-1], self._graphs[launched.is_adapted]

        def sample() -> None:
            with label("compute: sample"):
                (graphs.check if plan.drafting.members else graphs.sample)(size)
                for span in plan.prompt_spans:
                    first = starts[span.member] + span.offset
                    step.score_prompts(first, first + len(span.targets), launched.is_adapted)
            if self.drafter:
                with label("compute: draft"):
                    if self._always_finishes:
                        graphs.finish(num_tokens)
                    self.drafter.follow(num_tokens)
            if capture := plan.capture:
                with label("compute: hidden states"):
                    if self._finishes and not self._always_finishes:
                        graphs.finish(capture.first + capture.count)
                    graphs.collect(capture.first + capture.count)

        def download() -> None:
            with label("copy: download"):
                slot.sampled[:size].copy_(step.sampled[:size], non_blocking=True)
                if launched.num_logprobs:
                    slot.logprobs[:size].copy_(step.logprobs[:size], non_blocking=True)
                if plan.prompt_spans:
                    slot.prompt_logprobs[:num_tokens].copy_(step.prompt_logprobs[:num_tokens], non_blocking=True)
                if capture := plan.capture:
                    assert self.hidden_pool and step.hidden is not None
                    target = self.hidden_pool.tensor.narrow(0, capture.target, capture.count)
                    copy_across(target, step.hidden.narrow(0, capture.first, capture.count))

        sampled = self.streams.compute.run(sample, after=self._downloaded)  # it overwrites what that download reads
        launched.landed = self._downloaded = self.streams.copy.run(download, after=sampled)

    def _logprobs_by_member(self, plan: Plan) -> dict[int, int]:
        by_row = self._num_logprobs
        for arrival in plan.arrivals:
            by_row.pop(arrival.row, None)
            if (count := arrival.request.params.logprobs) is not None:
                by_row[arrival.row] = count
        return {member: by_row[row] for member, row in enumerate(plan.rows) if row in by_row} if by_row else {}

    def _compile(self) -> None:
        buffer, staging = self.step.state.buffer, self._free_slots[0].staging
        staging.write_one(0, 0)
        with compiling():
            scatter(buffer, *staging.writes())
            upload(buffer, staging.writes()[1])  # for a wake
            self._try_sizes()

    def _try_sizes(self) -> None:
        """cuBLAS gets its workspaces here too."""
        step = self.step.abridged()
        for adapted in self._graphs:
            scoring = Graphed(partial(step.score_prompts, 0, adapted=adapted), self.capacity.max_num_batched_tokens)
            for graphed in (*StepGraphs.of(step, self.capacity, adapted, self._finishes), scoring):
                graphed.try_sizes()
        for graphed in self.drafter.graphs if self.drafter else ():
            graphed.try_sizes()

    def _capture(self) -> None:
        self._captured_pool = 0  # so that a capture that breaks off is never taken for a whole one
        todo: list[tuple[Graphed, int]] = []
        for graphed in itertools.chain(*self._graphs.values(), self.drafter.graphs if self.drafter else ()):
            graphed.clear()
            todo += [(graphed, size) for size in graphed.buckets]
        pool = torch.cuda.graph_pool_handle()
        with self.capturing:
            for graphed, size in tqdm(todo, "Capturing graphs", leave=False):
                graphed.capture(size, pool)
        self._captured_pool = self.step.context.pool.data_ptr()


def _make_hidden_pool(hidden: Tensor) -> HostArray:
    try:
        return HostArray((RING_STEPS * len(hidden), *hidden.shape[1:]), hidden.dtype, hidden.device)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"hidden states need {RING_STEPS * hidden.nbytes / GIB:.1f} GiB of pinned host memory, which is not free; "
            "name fewer layers, or lower --max-num-batched-tokens"
        ) from None
