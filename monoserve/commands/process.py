"""How a process that runs a model starts and ends."""

import os
import resource
import signal
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from monoserve.core.heap import pace_collections
from monoserve.core.settings import Settings

if TYPE_CHECKING:
    from monoserve.api.service import Service

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def load_service(settings: Settings) -> "Service":
    """Loads the model, and tunes the interpreter for running it."""
    _prepare()

    from monoserve.api.service import Service
    from monoserve.engine.loading import load_model

    service = Service(load_model(settings), settings.model_names, settings.source.model, settings.server)
    pace_collections(service.model.budget)
    return service


def _prepare() -> None:
    from tqdm import tqdm

    with suppress(ValueError, OSError):  # each stream is a file descriptor, and the usual soft limit is 1024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    sys.setswitchinterval(2e-4)  # by default a thread that needs the GIL waits 5 ms for a busy one, each time
    os.environ.setdefault("TEARDOWN_CUPTI", "1")  # or every launch after a profile would be 0.2 ms slower, for good
    tqdm.set_lock(threading.RLock())  # its own is of multiprocessing, which may start a child process to track it


def run_loop(work: Coroutine[Any, Any, None]) -> None:
    import uvloop

    # Not uvloop.run: on the way out it would wait for threads, and one may be tokenising or stuck on the device.
    uvloop.new_event_loop().run_until_complete(work)


def leave(status: int) -> NoReturn:
    """Exits without joining threads, so that no download and no stuck device can keep the process alive."""
    with suppress(OSError, RuntimeError):  # a closed pipe; or a signal that came in the middle of a write
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
