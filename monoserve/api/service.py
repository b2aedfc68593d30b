"""The state that all requests share: the model, its names, the queue, stored responses, and threads for heavy work."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

from aiohttp import web

from monoserve.api.errors import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, NotFound
from monoserve.api.image_decoder import ImageDecoder
from monoserve.api.monitor import Monitor
from monoserve.api.piece_batcher import PieceBatcher
from monoserve.api.response_store import ResponseStores
from monoserve.core.adapter import Adapter
from monoserve.core.errors import Busy, InvalidRequest
from monoserve.core.heap import Trimmer, note_ended_request
from monoserve.core.memory_budget import Claim
from monoserve.core.settings import ServerSettings
from monoserve.engine.build import LoadedModel
from monoserve.observe.metrics import Metrics
from monoserve.observe.spans import Spans


class Queue:
    """Counts the choices that wait or run, so that an overloaded server refuses requests quickly instead of growing.

    Only the event loop's thread may use it.
    """

    def __init__(self, limit: int, metrics: Metrics) -> None:
        self.limit = limit
        self.metrics = metrics
        self.length = 0
        self.num_requests = 0  # the HTTP requests that those choices belong to


class Reservation:
    """One request's share of the queue. It starts empty, and is released when the `with` block ends."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.size = 0

    def __enter__(self) -> Self:
        self._queue.num_requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.length -= self.size
        self._queue.num_requests -= 1

    def grow(self, size: int) -> None:
        """Grows the reservation to `size` choices in total."""
        queue = self._queue
        limit = f"{queue.limit} (--max-num-queued-reqs)"
        if size > queue.limit:
            raise InvalidRequest(f"{size} choices are over this server's limit of {limit}; split the request", "n")
        if queue.length + size - self.size > queue.limit:
            queue.metrics.queue_refusals += 1
            raise Busy(f"the server is busy: the choices that wait or run would be over {limit}; try again soon")
        queue.length += size - self.size
        self.size = size


class Throttle:
    """Limits how many tasks proceed in each iteration of the event loop, so that a burst of requests delays neither
    steps nor health checks.
    """

    def __init__(self, count: int, rest: int = 0) -> None:
        """`rest` is the number of extra iterations that pass before the next tasks proceed."""
        self._left, self._rest = asyncio.Semaphore(count), rest

    async def take(self) -> None:
        await self._left.acquire()
        self._release_after(self._rest)

    def _release_after(self, num_iterations: int) -> None:
        release = partial(self._release_after, num_iterations - 1) if num_iterations else self._left.release
        asyncio.get_running_loop().call_soon(release)


class Service:
    def __init__(
        self,
        model: LoadedModel,
        names: tuple[str, ...],
        root: str,
        settings: ServerSettings,
        spans: Spans | None = None,
    ) -> None:
        self.model = model
        self.names = names
        self.root = root  # the model as it was named on the command line
        self.settings = settings
        self.created = int(time.time())
        self.queue = Queue(settings.max_num_queued_reqs, model.engine.meter.metrics)
        self.monitor = Monitor(model.engine.meter.metrics, names[0], settings.enable_log_requests, spans)
        self.responses = ResponseStores(settings.responses_store_bytes)
        self.bodies = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "bodies")
        self.huge_bodies = ThreadPoolExecutor(1, "huge-bodies")
        self.max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if model.images else MAX_BODY_BYTES
        # Of these threads' work, only hashing frees the GIL for long, so more of them would not help.
        self.image_prompts = ThreadPoolExecutor(4, "image-prompts")
        self.image_decoder = ImageDecoder()
        self.batcher = PieceBatcher(model.tokenizer.encoder, model.budget)
        self.replies = ThreadPoolExecutor(1, "replies")  # encoding holds the GIL, so more threads would not help
        self._trimmer, self._trimming = Trimmer(model.budget), ThreadPoolExecutor(1, "trimmer")
        self.light_throttle, self.heavy_throttle, self.ids_throttle = Throttle(8), Throttle(2), Throttle(1)
        # Answering any request takes three iterations, during which it should wait for at most one long task.
        self.long_throttle = Throttle(1, rest=3)

    def adapter_for(self, name: str | None) -> Adapter | None:
        """Returns the adapter that a request's `model` field names, or None for the base model."""
        if not name or name in self.names:
            return None
        adapters = self.model.engine.adapters
        if not (adapter := adapters.named(name)):
            served = [*self.names, *(each.id.name for each in adapters.loaded)]
            raise NotFound(f"the model {name!r} is not served here; use {' or '.join(served)}", "model")
        return adapter

    def release(self, claim: Claim) -> None:
        """Releases a request's claim, and trims the heap when due. Any thread may call this."""
        claim.release()
        note_ended_request()
        if self._trimmer.is_due():
            self._trimming.submit(self._trimmer.check)


SERVICE = web.AppKey("service", Service)
