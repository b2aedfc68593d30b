"""What all calls share: the model, its names, the queue, the stored responses, and the threads for heavy work."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from aiohttp import web

from monoserve.api.errors import NotFound
from monoserve.api.queue import Queue
from monoserve.api.responses.store import ResponseStores
from monoserve.core.adapter import Adapter
from monoserve.core.heap import Trimmer
from monoserve.core.memory_budget import Claim
from monoserve.core.settings import ServerSettings
from monoserve.engine.loading import LoadedModel


class Turns:
    """Lets only so many tasks go on in each turn of the event loop, so that a burst of requests holds up neither steps
    nor health checks."""

    def __init__(self, count: int, rest: int = 0) -> None:
        """`rest` is the number of further turns that pass before the next tasks go on."""
        self._left, self._rest = asyncio.Semaphore(count), rest

    async def take(self) -> None:
        await self._left.acquire()
        self._release_after(self._rest)

    def _release_after(self, num_turns: int) -> None:
        release = partial(self._release_after, num_turns - 1) if num_turns else self._left.release
        asyncio.get_running_loop().call_soon(release)


class Service:
    def __init__(self, model: LoadedModel, names: tuple[str, ...], root: str, settings: ServerSettings) -> None:
        self.model = model
        self.names = names
        self.root = root  # the model as it was named on the command line
        self.settings = settings
        self.created = int(time.time())
        self.queue = Queue(settings.max_num_queued_reqs, model.engine.meter.metrics)
        self.responses = ResponseStores(settings.responses_store_bytes)
        self.bodies = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "bodies")
        self.huge_bodies = ThreadPoolExecutor(1, "huge-bodies")
        self.replies = ThreadPoolExecutor(1, "replies")  # spelling needs the GIL throughout, so more would gain nothing
        self._trimmer, self._trimming = Trimmer(model.budget), ThreadPoolExecutor(1, "trimmer")
        self.light_turns, self.heavy_turns = Turns(8), Turns(2)
        # Any request takes three turns to be answered, and should wait for no more than one of these on its way.
        self.long_turns = Turns(1, rest=3)

    def adapter_for(self, name: str | None) -> Adapter | None:
        """What a request's `model` chooses: None is the model itself."""
        if not name or name in self.names:
            return None
        adapters = self.model.engine.adapters
        if not (adapter := adapters.named(name)):
            served = [*self.names, *(each.id.name for each in adapters.loaded)]
            raise NotFound(f"the model {name!r} is not served here; use {' or '.join(served)}", "model")
        return adapter

    def release(self, claim: Claim) -> None:
        """Any thread may call this."""
        claim.release()
        if self._trimmer.is_due():
            self._trimming.submit(self._trimmer.check)


SERVICE = web.AppKey("service", Service)
