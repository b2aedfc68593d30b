"""Launches plans on the streams, and reads their results back.

The device has one set of buffers; stream order keeps steps apart. The host has a slot for each step in flight.

A step with a grammar is queued in two halves. Its forward pass runs while the host makes its masks; its sampling, and
every later step, is queued once they are there. So the device never waits for the host inside a kernel.
"""

import itertools
import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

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
from monoserve.runner.graphs import Graphed, buckets
from monoserve.runner.resident_adapters import ResidentAdapters
from monoserve.runner.slot import Slot, read_logprobs
from monoserve.runner.step import Step
from monoserve.scheduler.ring import RING_STEPS
from monoserve_kernels.launch import compiling
from monoserve_kernels.sample import NOT_FINITE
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
    adapter_copies: dict[int, Adapter]  # by the device's slot
    is_adapted: bool
    landed: Event = field(init=False)  # once all of it is queued


class _Graphs(NamedTuple):
    forward: Graphed
    decode: Graphed
    sample: Graphed
    collect: Graphed

    @classmethod
    def of(cls, step: Step, adapted: bool) -> "_Graphs":
        parts = partial(step.forward, decoding=False), partial(step.forward, decoding=True), step.sample, step.collect
        return cls(*(Graphed(partial(part, adapted=adapted)) for part in parts))


class Runner:
    def __init__(self, step: Step, capacity: Capacity, streams: Streams) -> None:
        self.capacity = capacity
        self.device = step.sampled.device
        self.dtype = step.dtype
        self.step = step
        self.streams = streams
        self.capturing = threading.Lock()  # held while graphs are captured
        # A step in which no member has an adapter replays the graphs of a server that has none.
        variants = (False, True) if step.adapter_layout else (False,)
        self._graphs = {adapted: _Graphs.of(step, adapted) for adapted in variants}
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

    def follow_pool(self) -> None:
        """On the compute stream, after a wake: an exportable pool may have come back at another address."""
        if self._captured_pool not in (None, self.step.context.pool.data_ptr()):
            self._try_sizes()  # cuBLAS sets itself up for each thread, and cannot do that during a capture
            self._capture()

    def close(self) -> None:
        self.streams.close()
        if self.hidden_pool:
            self.hidden_pool.free()

    def launch(self, plan: Plan, after: Sequence[Event] = (), lacks_masks: bool = False) -> Launched:
        slot = self._free_slots.pop() if self._free_slots else Slot(self.capacity, self.device)
        starts = list(itertools.accumulate(plan.num_tokens, initial=0))
        self.step.state.stage(plan, starts, slot.staging)
        copies, is_adapted = self._resident.admit(plan), self._resident.is_adapted(plan)
        launched = Launched(plan, starts, self._logprobs_by_member(plan), slot, after, lacks_masks, copies, is_adapted)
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
        plan, slot = launched.plan, launched.slot
        sampled = slot.sampled.numpy()[: len(plan.rows)].tolist()
        logprobs = {
            member: tuple(read_logprobs(slot.logprobs, member, 1, count))
            for member, count in launched.num_logprobs.items()
            if sampled[member] >= 0
        }
        scored = {}
        for span in plan.prompt_spans:
            first = launched.starts[span.member] + span.offset
            scored[span.member] = read_logprobs(slot.prompt_logprobs, first, len(span.targets), span.num_logprobs)
        self._free_slots.append(slot)
        failed = [i for i, token in enumerate(sampled) if token == NOT_FINITE] if NOT_FINITE in sampled else []
        failed += [member for member, entries in scored.items() if any(math.isnan(e.logprob) for e in entries)]
        return StepResult([(token,) if token >= 0 else () for token in sampled], frozenset(failed), logprobs, scored)

    def trace_events(self, plan: Plan, lengths: Sequence[int]) -> int:
        """At most about how many events the step adds to a trace. The profiler cannot count them while it records."""
        layers, members, tokens = (
            self.step.num_layers * len(self._graphs) + len(self.step.hidden_layers),  # adapters double the launches
            len(plan.rows),
            sum(plan.num_tokens),
        )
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
        staging, size, num_tokens = launched.slot.staging, len(launched.plan.rows), launched.starts[-1]
        graphs = self._graphs[launched.is_adapted]

        def forward() -> None:
            # A kernel reads the changes from the slot. Sent on the copy stream, they would queue behind the download
            # of the step before, which waits for that step to end, and the GPU would idle between the two.
            with label("compute: forward"):
                if staging:
                    scatter(self.step.state.buffer, *staging.writes())
                for index, adapter in launched.adapter_copies.items():
                    copy_across(self.step.adapters[index], adapter.packed)
                (graphs.decode if num_tokens == size else graphs.forward)(num_tokens)

        for event in launched.fences:
            self.streams.compute.run(lambda: None, after=event)
        self.streams.compute.run(forward)

    def _queue_sampling(self, launched: Launched) -> None:
        step, plan, slot, starts = self.step, launched.plan, launched.slot, launched.starts
        size, num_tokens, graphs = len(plan.rows), starts[-1], self._graphs[launched.is_adapted]

        def sample() -> None:
            with label("compute: sample"):
                graphs.sample(size)
                for span in plan.prompt_spans:
                    first = starts[span.member] + span.offset
                    step.score_prompts(first, first + len(span.targets), launched.is_adapted)
            if capture := plan.capture:
                with label("compute: hidden states"):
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
        """Kernels differ by the power of two that a count rounds up to. cuBLAS gets its workspaces here too."""
        step = self.step.abridged()
        for adapted, count in itertools.product(self._graphs, _doubling(self.capacity.max_num_batched_tokens)):
            step.forward(count, decoding=False, adapted=adapted)
            step.score_prompts(0, count, adapted)
            if self.hidden_pool:
                step.collect(count, adapted)
        for adapted, count in itertools.product(self._graphs, _doubling(self.capacity.max_num_seqs)):
            step.forward(count, decoding=True, adapted=adapted)
            step.sample(count, adapted)

    def _capture(self) -> None:
        self._captured_pool = 0  # so that a capture that breaks off is never taken for a whole one
        todo: list[tuple[Graphed, int]] = []
        for graphs in self._graphs.values():
            for graphed in graphs:
                graphed.clear()
            by_tokens = (graphs.forward, graphs.collect) if self.hidden_pool else (graphs.forward,)
            todo += itertools.product(by_tokens, buckets(self.capacity.max_num_batched_tokens))
            todo += itertools.product((graphs.decode, graphs.sample), buckets(self.capacity.max_num_seqs))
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


def _doubling(limit: int) -> list[int]:
    return [min(2**power, limit) for power in range((limit - 1).bit_length() + 1)]
