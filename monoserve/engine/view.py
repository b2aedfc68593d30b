"""The engine as connectors see it. It implements `connectors.protocol.EngineView`."""

import asyncio
import itertools
from collections.abc import Callable, Sequence

import msgspec
from torch import Tensor

from monoserve.connectors.protocol import ONE_GPU_ONLY, ImageFile, Prompt, WeightsId
from monoserve.core.cache import BlockKey, CacheChange
from monoserve.core.capacity import Capacity
from monoserve.core.errors import InvalidRequest, StartupError, UnknownAdapter
from monoserve.core.images import PlacedImage
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.core.sampling import SamplingParams
from monoserve.device.streams import Event
from monoserve.engine.engine import Engine
from monoserve.media.reader import ImageReader
from monoserve.observe.metrics import Metrics
from monoserve.ranks.others import OtherRanks
from monoserve.runner.executor import RankPool
from monoserve.scheduler.hidden_ring import HiddenSpan


class View:
    def __init__(self, engine: Engine, images: ImageReader | None, budget: MemoryBudget) -> None:
        self._images, self._budget = images, budget
        self._engine, self._scheduler, self._executor = engine, engine.scheduler, engine.executor

    @property
    def capacity(self) -> Capacity:
        return self._executor.capacity

    @property
    def metrics(self) -> Metrics:
        return self._engine.meter.metrics

    @property
    def weights(self) -> WeightsId:
        return WeightsId(self._engine.store.version, self._engine.store.checksum)

    @property
    def is_awake(self) -> bool:
        return self._engine.takes_work

    @property
    def is_starved(self) -> bool:
        return self._scheduler.is_starved

    @property
    def backlog(self) -> int:
        return self._scheduler.table.backlog

    def end_fetches(self) -> None:
        self._engine.connections.end_fetches()

    async def prefill(
        self,
        tokens: list[int],
        params: SamplingParams,
        salt: str,
        priority: int,
        attend: Callable[[Prompt], None],
        adapter_digest: bytes = b"",
        images: Sequence[ImageFile] = (),
    ) -> None:
        adapter = self._engine.adapters.with_digest(adapter_digest) if adapter_digest else None
        if adapter_digest and not adapter:
            raise UnknownAdapter("it has no adapter of that name with those weights")
        placed = await asyncio.to_thread(self._open, images, salt) if images else ()
        requests = self._engine.admission.admit(
            [tokens], params, priority=priority, cache_salt=salt, adapter=adapter, images=placed
        )
        with self._engine.generate(requests, exchange=None) as generation:
            attend(self._engine.connections.prompt_of(generation.sequences[0]))
            async for _ in generation:
                pass

    def _open(self, images: Sequence[ImageFile], salt: str) -> tuple[PlacedImage, ...]:
        """Decodes nothing. The engine does that for the images that its caches lack."""
        if not self._images:
            raise InvalidRequest("it takes no images")
        placed = []
        for number, (file, options, runs) in enumerate(images, 1):
            given = msgspec.json.decode(options or b"{}")
            image = self._images.open(file, f"image {number}", salt, given, Claim(self._budget))
            placed.append(PlacedImage(image, tuple(itertools.starmap(range, runs))))
        return tuple(placed)

    @property
    def pool(self) -> Tensor:
        if self.other_ranks.count:
            raise StartupError(ONE_GPU_ONLY)
        return self._executor.pages

    @property
    def rank_pool(self) -> RankPool:
        return self._executor.pool

    @property
    def other_ranks(self) -> OtherRanks:
        return self._executor.others

    def share(self, blocks: list[int]) -> None:
        self._scheduler.share_pages(blocks)

    def release(self, blocks: list[int]) -> None:
        self._engine.apply(self._scheduler.release_pages(blocks))

    def find(self, block_hash: bytes) -> int | None:
        return self._scheduler.cache.pool.by_hash.get(block_hash)

    def next_evictions(self, count: int) -> dict[int, BlockKey]:
        return self._scheduler.cache.pool.next_evictions(count)

    def transfer(self, work: Callable[[], object]) -> Event:
        return self._executor.copy_pages(work)

    def fence(self, event: Event) -> None:
        self._engine.connections.tiers.fence(event)

    def announce(self, change: CacheChange) -> None:
        self._engine.connections.announce(change)

    @property
    def hidden_pool(self) -> Tensor:
        if (states := self._executor.hidden_states) is None:
            raise RuntimeError("a connector that reads hidden states must name them in its `needs`")
        return states

    @property
    def hidden_usage(self) -> float:
        return ring.usage if (ring := self._scheduler.ring) else 0

    def release_span(self, span: HiddenSpan) -> None:
        self._engine.apply(self._scheduler.release_spans([span]))
