"""An engine on a thread and an event loop of its own, so that its caller's thread and loop are left as they are."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from monoserve.core.errors import EngineStopped
from monoserve.core.settings import Settings
from monoserve.engine.loading import LoadedModel, load_model

T = TypeVar("T")

_CLOSED = "this LLM has been closed"


class Host:
    def __init__(self, settings: Settings) -> None:
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        self._is_closed = False
        self._lock = threading.Lock()  # so that no call is queued behind the closing, where it would never run
        loaded: Future[LoadedModel] = Future()
        self._thread = threading.Thread(target=self._run, args=(settings, loaded), name="monoserve", daemon=True)
        self._thread.start()
        try:
            self.model = loaded.result()
        except BaseException:
            self.close(wait=False)
            raise

    def submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._lock:
            if self._is_closed:
                raise EngineStopped(_CLOSED)
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def call(self, work: Callable[[], T]) -> T:
        """Runs it on the engine's thread."""

        async def run() -> T:
            return work()

        return self.submit(run).result()

    def close(self, wait: bool) -> None:
        with self._lock, suppress(RuntimeError):  # the loop has ended
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if wait:
            self._thread.join()

    def _run(self, settings: Settings, loaded: Future[LoadedModel]) -> None:
        try:
            model = load_model(settings)
        except BaseException as error:
            loaded.set_exception(error)
        else:
            loaded.set_result(model)
            self._loop.run_until_complete(self._serve(model))
            model.control.close()
        finally:
            self._loop.close()

    async def _serve(self, model: LoadedModel) -> None:
        engine = model.engine
        async with engine.running():
            await self._closing.wait()
            if profile := engine.profiler.stop("shutdown"):
                with suppress(EngineStopped):
                    await engine.unless_stopped(profile.done.wait())
            engine.fail(_CLOSED)
        while others := asyncio.all_tasks() - {asyncio.current_task()}:  # each ends with that error
            await asyncio.wait(others)
        await self._loop.shutdown_default_executor()
