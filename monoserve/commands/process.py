"""Starts and ends a process that runs a model."""

import argparse
import gc
import os
import resource
import signal
import sys
import threading
from collections.abc import Coroutine
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from monoserve.core.flags import add_flags, parse_settings
from monoserve.core.heap import pace_collections
from monoserve.core.settings import Settings
from monoserve.device.context import create_context_early
from monoserve.observe import logs
from monoserve.observe.phases import end_phase
from monoserve.observe.spans import Spans

if TYPE_CHECKING:
    from monoserve.api.service import Service

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def read_settings(parser: argparse.ArgumentParser, arguments: list[str]) -> Settings:
    """Parses the flags of a model, and sets the log up as they say."""
    add_flags(parser)
    with logs.held_back():
        settings = parse_settings(parser, arguments)
        logs.configure(settings.observe.log_format, settings.observe.log_level)
    return settings


def load_service(settings: Settings) -> "Service":
    """Loads the model, and tunes the interpreter for running it."""
    prepare_interpreter()
    may_use_gpu = settings.model.device != "cpu" and create_context_early()
    gc.disable()  # imports leave little garbage, and searching for it takes about a seventh of their time

    endpoint = settings.server.otlp_traces_endpoint
    spans = Spans(endpoint) if endpoint else None

    from monoserve_kernels.launch import hash_triton_early

    if may_use_gpu:
        hash_triton_early()

    from monoserve.api.service import Service
    from monoserve.engine.build import load_model

    gc.freeze()  # or the next collection would walk all that was imported
    gc.enable()
    end_phase("imports")
    model = load_model(settings, owns_process=True)
    service = Service(model, settings.model_names, settings.source.model, settings.server, spans)
    pace_collections(service.model.budget)
    return service


def prepare_interpreter() -> None:
    from tqdm import tqdm

    with suppress(ValueError, OSError):  # each stream is a file descriptor, and the usual soft limit is 1024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    sys.setswitchinterval(2e-4)  # by default a thread waits 5 ms each time that it needs the GIL from a busy thread
    os.environ.setdefault("TEARDOWN_CUPTI", "1")  # otherwise every launch after a profile stays 0.2 ms slower
    tqdm.set_lock(threading.RLock())  # tqdm's default is a multiprocessing lock, which may start a tracker process


def run_loop(service: "Service", work: Coroutine[Any, Any, None]) -> None:
    import uvloop

    with closing(service.monitor):
        # uvloop.run would wait for threads on exit, and a thread may be tokenising or stuck on the device.
        uvloop.new_event_loop().run_until_complete(work)


def exit_now(status: int) -> NoReturn:
    """Exits without joining threads, so that no download and no stuck device can keep the process alive."""
    with suppress(OSError, RuntimeError):  # a closed pipe; or a signal that came in the middle of a write
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
