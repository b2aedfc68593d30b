"""Fails an engine that has work but finishes no step."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from monoserve.observe.profiler import Profiler


class Watchdog:
    def __init__(self, timeout_s: float, profiler: Profiler) -> None:
        self.timeout_s = timeout_s
        self._profiler = profiler
        self._fed_at = 0.0

    def feed(self) -> None:
        self._fed_at = time.monotonic()

    async def watch(self, wait_for_work: Callable[[], Awaitable[None]], fail: Callable[[str], None]) -> None:
        # The end of the timeout is waited for by itself. An AsyncLLM's caller may have blocked the event loop for all
        # of the rest, and the engine then needs a moment to commit the step that landed long ago.
        grace_s, had_grace = min(self.timeout_s / 10, 1), False
        while True:
            await wait_for_work()
            # The profiler blocks every thread for a moment when it starts and stops, which is not a stall.
            left = max(self._fed_at, self._profiler.paused_until) + self.timeout_s - time.monotonic()
            if left <= 0 and had_grace:
                fail(f"the engine has stalled: no step finished in {self.timeout_s:g} s (--stall-timeout)")
                return
            had_grace = left <= grace_s
            await asyncio.sleep(grace_s if had_grace else left - grace_s)
