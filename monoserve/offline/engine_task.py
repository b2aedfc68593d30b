"""Runs an engine as a task on its caller's event loop. Loading the model and freeing its memory happen on threads."""

import asyncio
import contextvars
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from monoserve.core.errors import EngineStopped, WrongState
from monoserve.core.settings import Settings
from monoserve.device.threads import on_this_device, start_thread
from monoserve.engine.build import LoadedModel, load_model
from monoserve.offline.lifetime import HOSTS, serving

_CLOSED = "this AsyncLLM has been shut down"
_CANCELLED = "the event loop that ran this AsyncLLM has ended; make all its calls within one asyncio.run()"
_NUM_WORKERS = 4
_LOADING = threading.Lock()  # two loads at once would each count the other's memory as free


class EngineTask:
    """The engine starts on the event loop that first asks for it, and ends with that loop."""

    def __init__(self, settings: Settings) -> None:
        """Waits for the model, unless that would block an event loop."""
        self._use_device = on_this_device()
        # The loop's default executor is the caller's.
        self.workers = ThreadPoolExecutor(_NUM_WORKERS, "offline", self._use_device)
        self._error: Exception | None = None
        self._task: asyncio.Task[None] | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()  # settled: it runs, or it never will
        self._loaded, self._freed = Future[LoadedModel](), Future[None]()
        for outcome in (self._loaded, self._freed):  # so that a waiter's cancellation does not reach it
            outcome.set_running_or_notify_cancel()
        self._freeing = threading.Lock()  # taken once, and kept
        self._process = os.getpid()
        HOSTS.add(self)
        start_thread(self._loaded, lambda: _load(settings), self._use_device)
        if not _is_in_loop():
            try:
                self._loaded.result()
            except BaseException:
                self.close(timeout=0)
                raise

    @property
    def model(self) -> LoadedModel:
        """Blocks while the model loads."""
        return self._loaded.result()

    @property
    def error(self) -> BaseException | None:
        """Why the engine will run no more requests."""
        if self._error or not self._loaded.done():
            return self._error
        return self._loaded.exception() or self.model.engine.error

    async def running(self) -> LoadedModel:
        """Returns the model once its engine runs on this event loop."""
        loop = asyncio.get_running_loop()
        if not self._error:
            # A context of its own, or the engine would hold the first caller's context variables for ever.
            self._task = self._task or loop.create_task(self._serve(), context=contextvars.Context())
            if self._task.get_loop() is not loop or os.getpid() != self._process:
                raise WrongState("an AsyncLLM belongs to the process and the event loop that first used it")
            await self._settled.wait()
        if error := self.error:
            raise error
        return self.model

    def close(self, timeout: float | None) -> None:
        """Never blocks a running event loop, which awaits `freed` instead."""
        if os.getpid() != self._process:
            return
        self._error = self._error or EngineStopped(_CLOSED)
        may_block = timeout != 0 and not _is_in_loop()
        if not self._task or self._task.done() or (loop := self._task.get_loop()).is_closed():
            self._free()
        else:
            with suppress(RuntimeError):  # another thread has just closed or started the loop
                loop.call_soon_threadsafe(self._closing.set)
                if may_block and not loop.is_running():
                    loop.run_until_complete(asyncio.wait([self._task], timeout=timeout))
        if may_block:
            wait([self._freed], timeout)

    async def freed(self) -> None:
        await asyncio.wrap_future(self._freed)

    async def _serve(self) -> None:
        try:
            async with serving(await asyncio.wrap_future(self._loaded), _CLOSED):
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._error = self._error or error
        finally:
            self._error = self._error or EngineStopped(_CANCELLED)
            self._settled.set()
            self._free()
            if self._loaded.done():  # Ctrl-C must not wait for a download
                try:
                    await self.freed()
                except asyncio.CancelledError:  # the loop is ending, and what follows it may need the memory
                    wait([self._freed])
                    raise

    def _free(self) -> None:
        def free() -> None:
            self.workers.shutdown()  # one may be writing weights
            if not self._loaded.exception():
                self.model.close()

        if self._freeing.acquire(blocking=False):
            start_thread(self._freed, free, self._use_device)


def _load(settings: Settings) -> LoadedModel:
    with _LOADING:
        return load_model(settings, is_offline=True)


def _is_in_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
