"""Runs an engine on its own thread and event loop, so that the caller's thread and loop are not affected."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import uvloop

from monoserve.core.errors import EngineStopped, StartupError, WrongState
from monoserve.core.settings import Settings
from monoserve.device.threads import on_this_device
from monoserve.engine.build import LoadedModel, load_model
from monoserve.offline.lifetime import HOSTS, serving

T = TypeVar("T")

_CLOSED = "this LLM has been closed, by its owner or because the main thread has ended"


class EngineThread:
    def __init__(self, settings: Settings) -> None:
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        self._is_closed = False
        self._lock = threading.Lock()  # keeps a call from being queued after the close, where it would never run
        self._process = os.getpid()
        self._waited_for = threading.local()
        HOSTS.add(self)
        loaded: Future[LoadedModel] = Future()
        arguments = settings, loaded, on_this_device()
        self._thread = threading.Thread(target=self._run, args=arguments, name="monoserve", daemon=True)
        self._thread.start()
        try:
            self.model = loaded.result()
        except BaseException:
            self.close(timeout=0)
            raise

    def submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        if os.getpid() != self._process:
            raise WrongState("an LLM does not survive a fork; make one in the process that uses it")
        if getattr(self._waited_for, "now", False):
            raise WrongState("the LLM cannot be used from inside the iterator that update_weights is reading")
        with self._lock:
            if self._is_closed:
                raise EngineStopped(_CLOSED)
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def call(self, work: Callable[[], T]) -> T:
        """Runs `work` on the engine's thread, and returns its result."""

        async def run() -> T:
            return work()

        return self.submit(run).result()

    @contextmanager
    def waiting_for_caller(self) -> Iterator[None]:
        """Makes calls from this thread fail while the engine waits for this thread, because they would deadlock."""
        self._waited_for.now = True
        try:
            yield
        finally:
            self._waited_for.now = False

    def close(self, timeout: float | None) -> None:
        if os.getpid() != self._process:
            return
        with self._lock, suppress(RuntimeError):  # the loop has ended
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if timeout != 0 and not getattr(self._waited_for, "now", False):
            self._thread.join(timeout)

    def _run(self, settings: Settings, loaded: Future[LoadedModel], use_device: Callable[[], None]) -> None:
        failure = None
        try:
            use_device()
            model = load_model(settings, is_offline=True)
        except BaseException as error:
            loaded.set_exception(error)
        else:
            try:
                self._loop.run_until_complete(self._serve(model, loaded))
            except StartupError as error:
                failure = error
            model.close()
            if failure:
                loaded.set_exception(failure)
        finally:
            self._loop.close()

    async def _serve(self, model: LoadedModel, loaded: Future[LoadedModel]) -> None:
        async with serving(model, _CLOSED):
            loaded.set_result(model)
            await self._closing.wait()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:  # each task ends with the engine's error
            await asyncio.wait(others)
        await self._loop.shutdown_default_executor()
