"""Compiles every kernel and captures every graph, so that no request waits for either. All on the compute stream."""

import itertools
import threading
from functools import partial

import torch
from tqdm import tqdm

from monoserve.core.capacity import Capacity
from monoserve.runner.graphs import Graphed
from monoserve.runner.host_buffers import Staging
from monoserve.runner.speculation.drafter import Drafter
from monoserve.runner.stages import Stages
from monoserve.runner.step import Step
from monoserve.runner.step_graphs import StepGraphs
from monoserve_kernels.launch import compiling
from monoserve_kernels.scatter import scatter
from monoserve_kernels.upload import upload


class WarmUp:
    def __init__(self, step: Step, stages: Stages, drafter: Drafter | None, capacity: Capacity) -> None:
        self.capturing = threading.Lock()  # held while graphs are captured
        self._step, self._stages, self._capacity = step, stages, capacity
        self._drafter_graphs = drafter.graphs if drafter else ()
        self._captured_pool: int | None = None  # its address in the graphs

    def compile(self, staging: Staging) -> None:
        buffer = self._step.state.buffer
        staging.write_one(0, 0)
        with compiling():
            scatter(buffer, *staging.writes())
            upload(buffer, staging.writes()[1])  # for a wake
            self._try_sizes()

    def capture(self) -> None:
        self._captured_pool = 0  # so that a capture that breaks off is never taken for a whole one
        todo: list[tuple[Graphed, int]] = []
        for graphed in itertools.chain(*self._stages.graphs.values(), self._drafter_graphs):
            graphed.clear()
            todo += [(graphed, size) for size in graphed.buckets]
        pool = torch.cuda.graph_pool_handle()
        with self.capturing:
            for graphed, size in tqdm(todo, "Capturing graphs", leave=False):
                graphed.capture(size, pool)
        self._captured_pool = self._step.context.kv.pool.data_ptr()

    def follow_pool(self) -> None:
        """After a wake: an exportable pool may have come back at another address."""
        if self._captured_pool not in (None, self._step.context.kv.pool.data_ptr()):
            self._try_sizes()  # cuBLAS sets itself up for each thread, and cannot do that during a capture
            self.capture()

    def _try_sizes(self) -> None:
        """cuBLAS gets its workspaces here too."""
        step, capacity = self._step.abridged(), self._capacity
        for adapted in self._stages.graphs:
            scoring = Graphed(partial(step.score_prompts, 0, adapted=adapted), capacity.max_num_batched_tokens)
            for graphed in (*StepGraphs.of(step, capacity, adapted, self._stages.finishes), scoring):
                graphed.try_sizes()
        for graphed in self._drafter_graphs:
            graphed.try_sizes()
