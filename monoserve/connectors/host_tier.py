"""Keeps the pages that the KV pool evicts in pinned host memory, and brings them back.

Every copy runs on the transfer stream, whose order makes locks unnecessary: a place in host memory counts as filled, or
as free again, from the moment the copy is queued. Pages are copied shortly before their eviction, so that a step seldom
waits.

With several GPUs, each rank keeps its own part of a page, at the same place of its own host memory.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager

import torch

from monoserve.connectors.protocol import EngineView
from monoserve.connectors.roles import Tier
from monoserve.core.cache import CPU, GPU, BlockKey, CacheChange
from monoserve.core.errors import StartupError
from monoserve.device.memory import GIB, copy_across, free_and_total
from monoserve.device.pinned import HostArray
from monoserve.device.streams import Event
from monoserve.observe.labels import label
from monoserve.ranks.answering import in_line
from monoserve.runner.pool import RankPool

log = logging.getLogger(__name__)

Pairs = list[tuple[int, int]]  # the target and the source of each page

_AHEAD_STEPS = 2  # pages are copied ahead if this many of the largest steps would evict them
# The GPU's copy engine finishes what one stream has queued before it turns to another, so a step's tokens wait for a
# whole batch: about 0.6 ms.
_BATCH_BYTES = 2**25
# A load's last bytes are not awaited: they take 2 ms, about as long as the host needs to wake and launch a step.
_TAIL_BYTES = 3 * 2**25


class HostPages:
    """One rank's host memory, and its copies."""

    def __init__(self, pool: RankPool) -> None:
        self._pool = pool
        self._memory: HostArray | None = None

    def page_bytes(self) -> int:
        return self._pool.pages[0].nbytes

    def allocate(self, count: int, size_gib: float) -> None:
        pages = self._pool.pages
        try:
            self._memory = HostArray((count, *pages.shape[1:]), pages.dtype, pages.device)
        except torch.OutOfMemoryError:
            raise StartupError(f"--kv-offload-gb {size_gib:g} is more than the host has free; lower it") from None

    def free(self) -> None:
        if self._memory:
            self._memory.free()

    @in_line
    def copy(self, to_host: bool, pairs: Pairs) -> Future[None]:
        return self._pool.copy_for_rank_0(self.copier(to_host, pairs))

    def copier(self, to_host: bool, pairs: Pairs) -> Callable[[], None]:
        assert self._memory
        host, pool = self._memory.tensor, self._pool.pages
        name, target, source = ("offload", host, pool) if to_host else ("recall", pool, host)

        def work() -> None:
            with label(f"transfer: {name}"):
                for to, origin in pairs:
                    copy_across(target[to], source[origin])

        return work


class HostTier(Tier):
    takes_spare_pages = False

    def __init__(self, size_gib: float, num_machines: int = 1) -> None:
        """The size is that of all ranks together."""
        self._size_gib, self._num_machines = size_gib, num_machines
        self._places: OrderedDict[bytes, tuple[int, BlockKey]] = OrderedDict()  # by hash, in the order of eviction
        self._leaving: dict[int, tuple[int, Event]] = {}  # by page of the pool: the number and event of its last copy
        self._num_loads = 0
        self._moved = asyncio.Event()

    def attach(self, engine: EngineView) -> None:
        self._engine, self._figures, capacity = engine, engine.metrics.host_tier, engine.capacity
        self._own, self._others = HostPages(engine.rank_pool), engine.other_ranks
        sizes = [self._own.page_bytes(), *self._others.call("host_tier.page_bytes", returns=int).result()]
        page_bytes = sum(sizes)
        if not (count := int(self._size_gib * GIB) // page_bytes):
            raise StartupError(f"--kv-offload-gb {self._size_gib:g} is less than one page, of {page_bytes:,} bytes")
        if count * page_bytes // self._num_machines > free_and_total(torch.device("cpu"))[0]:  # or each would find room
            raise StartupError(f"--kv-offload-gb {self._size_gib:g} is more than the host has free; lower it")
        with self._others.alongside("host_tier.allocate", count, self._size_gib):
            self._own.allocate(count, self._size_gib)
        self._size = self._figures.capacity = count
        self._free = list(reversed(range(count)))
        tables = len(capacity.policies)
        self._ahead = min(capacity.pages_for(_AHEAD_STEPS * capacity.max_num_batched_tokens), count // 2)
        self._batch, self._tail = max(_BATCH_BYTES // max(sizes), 1), _TAIL_BYTES // max(sizes)
        log.info(
            "The host tier holds %s tokens in %s pages", f"{count // tables * capacity.block_size:,}", f"{count:,}"
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._copy_ahead())
        try:
            yield
        finally:
            task.cancel()

    def close(self) -> None:
        if hasattr(self, "_own"):
            self._own.free()

    def pool_moved(self) -> None:
        self._moved.set()

    def evicting(self, blocks: Mapping[int, BlockKey]) -> None:
        self._store(list(blocks.items())[-self._size :])
        if copies := [self._leaving.pop(page) for page in blocks if page in self._leaving]:
            self._engine.fence(max(copies, key=lambda copy: copy[0])[1])

    async def spill(self) -> None:
        await self._store_slowly(
            list(self._engine.next_evictions(self._engine.capacity.num_blocks).values())[-self._size :]
        )

    def count_blocks(self, hashes: Sequence[bytes]) -> int:
        count = next((index for index, each in enumerate(hashes) if each not in self._places), len(hashes))
        for page_hash in reversed(hashes[:count]):  # so that making room in the pool does not push these out
            self._places.move_to_end(page_hash)
        return count

    async def recall(self, hashes: Sequence[bytes], blocks: Sequence[int]) -> int:
        if not (count := self.count_blocks(hashes)):
            return 0
        pairs = [(page, self._places[each][0]) for each, page in zip(hashes[:count], blocks, strict=False)]
        split = max(count - self._tail, 0)
        head, tail = self._copy(False, pairs[:split]), self._copy(False, pairs[split:])
        self._num_loads += 1
        try:
            await head.wait()
        finally:
            self._num_loads -= 1
            self._moved.set()
        self._engine.fence(tail)
        self._figures.recalled += count
        return count

    def cache_changed(self, change: CacheChange) -> None:
        if change.kind == "cleared":
            self._places.clear()
            self._free, self._figures.held = list(reversed(range(self._size))), 0
        elif change.kind == "forgotten" and change.medium == GPU:
            keys = [key for key in change.keys if key.hash in self._places]
            self._free += [self._places.pop(key.hash)[0] for key in keys]
            self._figures.held = len(self._places)
            self._engine.announce(CacheChange("forgotten", CPU, keys))

    async def _copy_ahead(self) -> None:
        while True:
            await self._moved.wait()
            self._moved.clear()
            while not self._num_loads and (keys := self._due()):  # loads go first, since requests wait for them
                await self._store_slowly(keys[: self._batch])

    def _due(self) -> list[BlockKey]:
        return [key for key in self._engine.next_evictions(self._ahead).values() if key.hash not in self._places]

    async def _store_slowly(self, keys: list[BlockKey]) -> None:
        for first in range(0, len(keys), self._batch):
            found = [(self._engine.find(key.hash), key) for key in keys[first : first + self._batch]]
            if copy := self._store([(page, key) for page, key in found if page is not None]):
                await copy.wait()

    def _store(self, pages: list[tuple[int, BlockKey]]) -> Event | None:
        """Copies pages to the host. They come in the order of their eviction, and leave this tier in the same order."""
        places, pairs, stored, evicted = self._places, [], [], []
        for _, key in pages:  # first, or one of these pages could push another out
            if key.hash in places:
                places.move_to_end(key.hash)
        for page, key in pages:
            if key.hash in places:
                places.move_to_end(key.hash)
                continue
            if not self._free:
                place, old = places.popitem(last=False)[1]
                self._free.append(place)
                evicted.append(old)
            places[key.hash] = (place := self._free.pop(), key)
            pairs.append((place, page))
            stored.append(key)
        if not pairs:
            return None
        copy = self._copy(True, pairs)
        self._leaving |= dict.fromkeys((page for _, page in pairs), (self._figures.stored, copy))
        self._figures.held = len(places)
        self._figures.stored += len(stored)
        self._engine.announce(CacheChange("evicted", CPU, evicted))
        self._engine.announce(CacheChange("stored", CPU, stored[::-1]))
        return copy

    def _copy(self, to_host: bool, pairs: Pairs) -> Event:
        work = self._own.copier(to_host, pairs)
        if not self._others.count:
            return self._engine.transfer(work)
        return self._engine.rank_pool.copy_with_others(work, self._others.call("host_tier.copy", to_host, pairs))
