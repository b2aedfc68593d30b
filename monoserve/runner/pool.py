"""One rank's part of the KV pool, as monoserve's own connectors see it. A page has the same number on every rank."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from monoserve.core.page_map import PageMap
from monoserve.device.streams import Event, Stream
from monoserve.device.threads import on_this_device
from monoserve.models.kv_cache import KVCache


@dataclass(frozen=True)
class CopyEverywhere:
    """The event of a copy that every rank makes. It has ended only once all of them say so."""

    own: Event
    number: int
    others: Future[Any]

    def done(self) -> bool:
        return self.own.done() and self.others.done()

    def synchronize(self) -> None:
        self.own.synchronize()
        self.others.result()

    async def wait(self, poll_s: float = 0) -> None:
        await self.own.wait(poll_s)
        await asyncio.shield(asyncio.wrap_future(self.others))


class RankPool:
    def __init__(self, kv: KVCache, connector_size: int, page_map: PageMap, transfer: Stream) -> None:
        """Connectors move the first `connector_size` elements of each page."""
        self.page_map, self.transfer = page_map, transfer
        self._kv, self._connector_size = kv, connector_size
        self._numbers = itertools.count()
        self._copies: dict[int, Event] = {}  # those under way, on a rank other than 0
        self._waiter = ThreadPoolExecutor(1, "copies", on_this_device())

    @property
    def pages(self) -> Tensor:
        return self._kv.pool[:, : self._connector_size]

    def copy_with_others(self, work: Callable[[], object], others: Future[Any]) -> Event:
        """Queues rank 0's part of a copy. `others` is the call that has them `copy_for_rank_0`."""
        return CopyEverywhere(self.transfer.run(work), next(self._numbers), others)

    def copy_for_rank_0(self, work: Callable[[], object]) -> Future[None]:
        """Queues this rank's part of a copy. All ranks count these alike, so that a step can name one to wait for."""
        number = next(self._numbers)
        self._copies[number] = event = self.transfer.run(work)
        (done := self._waiter.submit(event.synchronize)).add_done_callback(lambda _: self._copies.pop(number))
        return done

    def unfinished(self, numbers: list[int]) -> list[Event]:
        return list(filter(None, map(self._copies.get, numbers)))
