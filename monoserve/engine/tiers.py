"""The tiers below the pool: they are offered the pages that it evicts, and fill the loads that it asks of them."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable

from monoserve.connectors.roles import BaseConnector, Tier
from monoserve.device.streams import Event
from monoserve.runner.executor import Executor
from monoserve.scheduler.effects import Load

log = logging.getLogger(__name__)


def tiers_among(connectors: Iterable[BaseConnector]) -> list[Tier]:
    return [each for each in connectors if isinstance(each, Tier) and each.needs.evicted_blocks]


def count_in_tiers(tiers: list[Tier], hashes: list[bytes]) -> int:
    """Returns how many of these pages, from the first on, the tiers have. Each goes on where the one before ended."""
    count = 0
    for tier in tiers:
        if count < len(hashes):
            count += tier.count_blocks(hashes[count:])
    return count


class Tiers:
    def __init__(
        self, tiers: list[Tier], executor: Executor, finish_load: Callable[[Load, int], None], timeout_s: float
    ) -> None:
        self.below = tiers
        self._executor, self._finish_load, self._timeout_s = executor, finish_load, timeout_s
        self._fences: list[Event] = []
        self._loading: set[asyncio.Task[None]] = set()

    def fill(self, load: Load) -> None:
        self._loading.add(task := asyncio.create_task(self._fill(load)))
        task.add_done_callback(self._loading.remove)

    def fence(self, event: Event) -> None:
        self._fences = [*self.fences(), event]

    def fences(self) -> list[Event]:
        """Returns the pending copies that read reused pages, or that fill pages which already count as filled."""
        if self._fences:
            self._fences = [event for event in self._fences if not event.done()]
        return self._fences

    async def until_writable(self) -> None:
        for event in self.fences():
            await event.wait()

    async def until_idle(self) -> None:
        """Returns when no copy to or from the pool is left."""
        if self._loading:
            await asyncio.wait(self._loading)
        await self._executor.copy_pages(lambda: None).wait()

    def close(self) -> None:
        for task in self._loading:
            task.cancel()

    async def _fill(self, load: Load) -> None:
        hashes, pages, count = [each.hash for each in load.pages], [each.page for each in load.pages], 0
        try:
            async with asyncio.timeout(self._timeout_s):
                # The pages come table by table, so a tier that lacks the end of one may have the start of the next.
                tiers, num_exhausted = itertools.cycle(self.below), 0
                while count < len(pages) and num_exhausted < len(self.below):
                    count += (filled := await next(tiers).recall(hashes[count:], pages[count:]))
                    num_exhausted = 1 if filled else num_exhausted + 1
        except Exception:
            log.exception("A connector could not bring blocks back, so they are computed")
            # Its copies may yet land. If the stream itself is stuck, steps now are too, and the watchdog sees it.
            self.fence(self._executor.copy_pages(lambda: None))
        self._finish_load(load, count)
