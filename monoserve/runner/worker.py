"""One device's work in a step, from top to bottom, and the graphs that it replays.

`begin`, `forward` and `run_head` run on the compute stream, and `download` on the copy stream. None of them waits for
the device. Every kernel is compiled at start-up, so that no request waits for that.

With several GPUs, only the first stage encodes images, only the last runs the head, and only rank 0 drafts and
downloads.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from monoserve.core.capacity import Capacity
from monoserve.core.errors import StartupError
from monoserve.core.plan import Plan
from monoserve.device.memory import GIB, copy_across
from monoserve.device.pinned import HostArray
from monoserve.observe.labels import label
from monoserve.runner.encoder import ImageEncoder
from monoserve.runner.graphs import Graphed
from monoserve.runner.head import Head, HeadStep
from monoserve.runner.model_runner import ModelRunner
from monoserve.runner.speculation.drafter import Drafter
from monoserve.runner.state import Staging
from monoserve.scheduler.hidden_ring import RING_STEPS
from monoserve_kernels.launch import compiling
from monoserve_kernels.scatter import scatter
from monoserve_kernels.upload import upload


@dataclass(slots=True)
class Step:
    """A plan, encoded for the device."""

    plan: Plan
    num_tokens: int
    staging: Staging
    head: HeadStep
    adapter_copies: dict[int, Tensor]  # by slot
    is_adapted: bool  # a member has an adapter
    shows_drafts: bool  # the host needs the draft tokens, since a grammar's masks depend on them


class _Graphs(NamedTuple):
    forward: Graphed  # the first three are one pass: for any members, for those of one token, and for drafting ones
    decode: Graphed
    narrow: Graphed
    finish: Graphed
    collect: Graphed


class Worker:
    def __init__(
        self, model: ModelRunner, head: Head, drafter: Drafter | None, encoder: ImageEncoder | None, capacity: Capacity
    ) -> None:
        self.model, self.head, self.drafter, self.encoder = model, head, drafter, encoder
        self.device = model.logits.device
        self._share = share = model.share
        self.hidden_pool = None if model.hidden is None or share.rank else _pin_hidden_pool(model.hidden)
        self.capturing = threading.Lock()  # held while a graph is captured
        self._captured_pool: int | None = None  # the pool's address in the graphs
        # Whether the last layer's output is needed for all tokens: in every step, and in any step.
        self._always_finishes = model.num_layers in model.drafter_layers
        self._finishes = share.is_last and (self._always_finishes or model.num_layers in model.hidden_layers)
        self._collects = share.samples and bool(model.hidden_layers)
        self._share_tails = Graphed(model.share_tails, capacity.max_num_seqs if share.num_ranks > 1 else 0)
        tokens, verified = capacity.max_num_batched_tokens, capacity.max_verified if capacity.max_depth else 0
        # By whether a member has an adapter. If none has, the graphs are those of a server without adapters.
        self.graphs = {
            adapted: _Graphs(
                Graphed(partial(model.forward, decoding=False, adapted=adapted), tokens),
                Graphed(partial(model.forward, decoding=True, adapted=adapted), capacity.max_num_seqs),
                Graphed(partial(model.forward_narrow, adapted=adapted), verified),
                Graphed(partial(model.finish_all, adapted=adapted), tokens if self._finishes else 0),
                Graphed(model.collect, tokens if self._collects else 0),
            )
            for adapted in model.variants
        }

    # A step

    def begin(self, step: Step) -> None:
        """Applies the plan's changes to the device's state, and drafts."""
        model, plan = self.model, step.plan
        # A kernel reads the changes from the host. Sent on the copy stream, they would queue behind the download of the
        # step before, which waits for that step to end, and the GPU would idle between the two steps.
        if step.staging:
            with label("compute: changes"):
                scatter(model.state.buffer, *step.staging.writes())
        if plan.arrivals and (count := sum(len(arrival.restores) for arrival in plan.arrivals)):
            with label("compute: snapshots"):
                model.context.kv.restore(model.state.restores[:count])
        if self.drafter and (plan.drafting.members or plan.drafting.catch_ups):
            with label("compute: draft"):
                self.drafter.draft(plan.drafting)
        if plan.drafting.members and self._share.num_ranks > 1:
            (self._share_tails if self._share.is_first else model.adopt_tails)(plan.drafting.members)
        if step.shows_drafts:
            count, tokens = plan.first_sampled(plan.drafting.members), model.context.kv.gather(step.num_tokens, False)
            copy_across(step.staging.shown_drafts[:count], tokens[:count])

    def forward(self, step: Step) -> None:
        plan, num_tokens, graphs = step.plan, step.num_tokens, self.graphs[step.is_adapted]
        if not step.shows_drafts:  # otherwise `begin` was queued apart, so that the host can wait for it alone
            self.begin(step)
        with label("compute: forward"):
            for slot, packed in step.adapter_copies.items():
                copy_across(self.model.adapter_weights[slot], packed)
            if plan.shared or plan.image_chunks:  # only this graph has wide tiles, and takes a tower's output
                graphs.forward(num_tokens)
            elif num_tokens == len(plan.rows):
                graphs.decode(num_tokens)
            elif num_tokens == plan.num_sampled and plan.drafting.depth < self.model.narrow_tokens:
                graphs.narrow(num_tokens)
            else:
                graphs.forward(num_tokens)

    def run_head(self, step: Step) -> None:
        """Runs the head, and then what needs the last layer's output for all tokens, which would spoil the logits."""
        graphs = self.graphs[step.is_adapted]
        with label("compute: sample"):
            step.head.run(step.is_adapted)
            if self._share.num_ranks > 1:
                self._share_tails(len(step.plan.rows))
        if self.drafter or self._always_finishes:
            with label("compute: draft"):
                if self._always_finishes:
                    graphs.finish(step.num_tokens)
                if self.drafter:
                    self.drafter.follow(step.num_tokens)
        if capture := step.plan.capture:
            with label("compute: hidden states"):
                if self._finishes and not self._always_finishes:
                    graphs.finish(capture.first + capture.count)
                if self._collects:
                    graphs.collect(capture.first + capture.count)

    def adopt(self, plan: Plan) -> None:
        """Takes the place of `run_head` in an earlier stage, once the last one's outcome is here."""
        self.model.adopt_tails(len(plan.rows))
        if self.drafter:
            with label("compute: draft"):
                self.drafter.follow(sum(plan.num_tokens))

    def results(self, step: Step) -> list[Tensor]:
        """Returns what `download` reads."""
        return [on_device for _, on_device in step.head.downloads()] + self._captured(step.plan)

    def download(self, step: Step) -> None:
        if self._share.rank:
            return
        with label("copy: download"):
            for on_host, on_device in step.head.downloads():
                on_host.copy_(on_device, non_blocking=True)
            if capture := step.plan.capture:
                assert self.hidden_pool
                target = self.hidden_pool.tensor.narrow(0, capture.target, capture.count)
                copy_across(target, *self._captured(step.plan))

    def _captured(self, plan: Plan) -> list[Tensor]:
        hidden, capture = self.model.hidden, plan.capture
        return [hidden.narrow(0, capture.first, capture.count)] if capture and hidden is not None else []

    # Start-up and waking, on the compute stream

    def initialize(self) -> None:
        """Sets the buffers up. They hold garbage before this, and no sequence has a row."""
        self.model.initialize()
        if self.drafter:
            self.drafter.initialize()
        if self.encoder:
            self.encoder.initialize()

    def compile(self, staging: Staging) -> None:
        buffer = self.model.state.buffer
        staging.write_one(0, 0)
        with compiling():
            scatter(buffer, *staging.writes())
            upload(buffer, staging.writes()[1])  # for a wake
            if (kv := self.model.context.kv).recurrent:
                kv.restore(self.model.state.restores[:1])
            if self._share.pp > 1:
                self.model.adopt_tails(1)
            self._try_sizes()

    def capture(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Turns graphs on, and captures them until `is_enough`."""
        self._captured_pool = 0  # so that a capture that breaks off is never taken for a whole one
        pool = torch.cuda.graph_pool_handle()
        for graphed in self._all_graphs():
            graphed.enable(pool, self.capturing)
        for graphed, size in tqdm(self.missing_graphs(), "Capturing graphs", leave=False, disable=None):
            if is_enough():
                break
            graphed.capture(size)
        self._captured_pool = self.model.context.kv.pool.data_ptr()

    def missing_graphs(self) -> list[tuple[Graphed, int]]:
        """The smallest come first, since their steps have the least time to hide a capture in."""
        missing = [(graphed, size) for graphed in self._all_graphs() for size in graphed.missing]
        return sorted(missing, key=lambda each: each[1])

    def drop_graphs(self) -> None:
        for graphed in self._all_graphs():
            graphed.drop()

    def follow_pool(self) -> None:
        """Captures the graphs anew if a wake has brought an exportable pool back at another address."""
        if self._captured_pool not in (None, self.model.context.kv.pool.data_ptr()):
            self._try_sizes()  # cuBLAS sets itself up for each thread, and cannot do that during a capture
            self.capture()

    def _try_sizes(self) -> None:
        """Launches every kernel once. cuBLAS gets its workspaces here too."""
        with self.model.abridged():
            for graphed in self._all_graphs():
                graphed.try_sizes()

    def _all_graphs(self) -> list[Graphed]:
        own = [graphed for graphs in self.graphs.values() for graphed in graphs]
        head = self.head.graphs if self._share.is_last else ()
        others = [graphed for part in (self.drafter, self.encoder) if part for graphed in part.graphs]
        return [*own, self._share_tails, *head, *others]


def _pin_hidden_pool(hidden: Tensor) -> HostArray:
    try:
        return HostArray((RING_STEPS * len(hidden), *hidden.shape[1:]), hidden.dtype, hidden.device)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"hidden states need {RING_STEPS * hidden.nbytes / GIB:.1f} GiB of pinned host memory, which is not free; "
            "name fewer layers, or lower --max-num-batched-tokens"
        ) from None
