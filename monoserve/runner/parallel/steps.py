"""Runs rank 0's plans on another rank. Its executor queues the same work in the same order, and reads no result."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from monoserve.core.plan import Plan
from monoserve.device.threads import on_this_device
from monoserve.ranks.answering import Answerer, in_line
from monoserve.runner.executor import Executor, Launched


class RankSteps:
    def __init__(self, executor: Executor, answerer: Answerer) -> None:
        self._executor, self._answerer = executor, answerer
        self._unqueued: deque[Launched] = deque()
        self._waiter = ThreadPoolExecutor(1, "landings", on_this_device())

    @in_line
    def launch(self, plan: Plan, copies: list[int], masked: list[int]) -> None:
        self._unqueued.append(self._executor.launch(plan, self._executor.pool.unfinished(copies), masked))
        self._wait_for_queued()

    @in_line
    def set_masks(self, places: list[int], data: bytes) -> None:
        self._executor.masks[places] = np.frombuffer(data, np.uint32).reshape(len(places), -1)

    @in_line
    def masks_written(self) -> None:
        self._executor.masks_written(self._unqueued[0])
        self._wait_for_queued()

    def _wait_for_queued(self) -> None:
        while self._unqueued and not self._unqueued[0].masked:
            self._waiter.submit(self._land, self._unqueued.popleft())

    def _land(self, launched: Launched) -> None:
        try:
            launched.landed.synchronize()
            self._executor.discard(launched)
        except Exception as error:
            self._answerer.fail(error)
