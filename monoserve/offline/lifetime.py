"""How the engine of an `LLM` or an `AsyncLLM` stops, when it is closed or when the process exits."""

import atexit
import threading
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from monoserve.engine.build import LoadedModel

_EXIT_TIMEOUT_S = 10


class Host(Protocol):
    """Runs an engine."""

    def close(self, timeout: float | None) -> None:
        """Stops the engine, and waits up to `timeout` for its memory to be freed. Any thread may call this."""


@asynccontextmanager
async def serving(model: LoadedModel, farewell: str) -> AsyncIterator[None]:
    """Runs the engine during the block. Requests that are open at its end fail with `farewell`."""
    engine = model.engine
    async with engine.running():
        try:
            yield
            await engine.finish_profile()
        finally:
            engine.fail(farewell)
            engine.abort()  # a reader may leave its generation only after the connectors and the memory are gone
    await model.control.until_idle()


def _close_all() -> None:
    for host in list(HOSTS):
        host.close(_EXIT_TIMEOUT_S)


HOSTS: weakref.WeakSet[Host] = weakref.WeakSet()  # closed at exit
# Ordinary exit handlers run too late: concurrent.futures takes no more work by then, and the engine needs it to stop.
# Only this private hook runs earlier.
getattr(threading, "_register_atexit", atexit.register)(_close_all)
