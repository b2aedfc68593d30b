"""Runs an engine on its own thread and event loop, so that the caller's thread and loop are not affected."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import uvloop

from monoserve.core.errors import EngineStopped, StartupError, WrongState
from monoserve.core.settings import Settings
from monoserve.engine.build import LoadedModel, load_model

T = TypeVar("T")

_CLOSED = "this LLM has been closed, by its owner or because the main thread has ended"
_EXIT_TIMEOUT_S = 10


def _refuse_log_settings(settings: Settings) -> None:
    for group, name in [
        (settings.observe, "log_format"),
        (settings.observe, "log_level"),
        (settings.server, "enable_log_requests"),
        (settings.server, "otlp_traces_endpoint"),
    ]:
        if getattr(group, name) != getattr(type(group), name):
            cure = "set up Python's logger `monoserve`, and read a request's times from RequestOutput.metrics"
            raise StartupError(f"{name} is for the commands; in a program, {cure}")


class EngineThread:
    def __init__(self, settings: Settings) -> None:
        _refuse_log_settings(settings)
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        self._is_closed = False
        self._lock = threading.Lock()  # keeps a call from being queued after the close, where it would never run
        self._process = os.getpid()
        self._waited_for = threading.local()
        _ENGINE_THREADS.add(self)
        loaded: Future[LoadedModel] = Future()
        self._thread = threading.Thread(target=self._run, args=(settings, loaded), name="monoserve", daemon=True)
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

    def _run(self, settings: Settings, loaded: Future[LoadedModel]) -> None:
        failure = None
        try:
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
        engine = model.engine
        async with engine.running():
            loaded.set_result(model)
            await self._closing.wait()
            await engine.finish_profile()
            engine.fail(_CLOSED)
        while others := asyncio.all_tasks() - {asyncio.current_task()}:  # each task ends with the engine's error
            await asyncio.wait(others)
        await self._loop.shutdown_default_executor()


def _close_all() -> None:
    for engine_thread in list(_ENGINE_THREADS):
        engine_thread.close(_EXIT_TIMEOUT_S)


_ENGINE_THREADS: weakref.WeakSet[EngineThread] = weakref.WeakSet()
# Ordinary exit handlers run too late: concurrent.futures takes no more work by then, and the engine needs it to stop.
# Only this private hook runs earlier.
getattr(threading, "_register_atexit", atexit.register)(_close_all)
