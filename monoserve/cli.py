"""The `monoserve` command. Heavy imports wait until the flags have been read."""

import argparse
import gc
import logging
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from monoserve import __version__
from monoserve.api.listener import bind, url_of
from monoserve.core.errors import EngineStopped, StartupError
from monoserve.core.flags import add_flags, parse_settings
from monoserve.core.settings import Settings

if TYPE_CHECKING:
    from monoserve.api.service import Service

log = logging.getLogger("monoserve")


def main() -> NoReturn:
    parser = argparse.ArgumentParser("monoserve", description="A language-model inference server.")
    parser.add_argument("--version", action="version", version=__version__)
    serve_parser = parser.add_subparsers(dest="command", required=True).add_parser(
        "serve", help="serve a model over the OpenAI API", usage="monoserve serve MODEL [flags]", allow_abbrev=False
    )
    add_flags(serve_parser)
    if sys.argv[1:2] != ["serve"]:
        parser.parse_args()  # prints the help, the version or an error, and exits

    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGINT):  # until the server takes them over, there is nothing to drain
        signal.signal(number, lambda *_: _exit(0))
    try:
        _serve(parse_settings(serve_parser, sys.argv[2:]))
    except (StartupError, EngineStopped) as error:
        log.error("monoserve: %s", error)
        _exit(1)
    _exit(0)


def _serve(settings: Settings) -> None:
    started = time.monotonic()
    listener = bind(settings.server.host, settings.server.port)
    log.info("Starting %s", settings.source.model)
    with suppress(ValueError, OSError):  # each stream is a file descriptor, and the usual soft limit is 1024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    sys.setswitchinterval(2e-4)  # by default a thread that needs the GIL waits 5 ms for a busy one, each time
    os.environ.setdefault("TEARDOWN_CUPTI", "1")  # or every launch after a profile would be 0.2 ms slower, for good

    import uvloop

    from monoserve.api.server import serve
    from monoserve.api.service import Service
    from monoserve.engine.loading import load_model

    service = Service(load_model(settings), settings.model_names, settings.source.model, settings.server)
    gc.freeze()  # a full collection would otherwise walk all of torch between two steps
    gc.set_threshold(20_000)  # tokens on their way out would set off a collection in every step
    # Not uvloop.run: on the way out it would wait for threads, and one may be tokenising or stuck on the device.
    uvloop.new_event_loop().run_until_complete(
        serve(
            service, settings.server, listener, lambda: _announce(service, time.monotonic() - started, url_of(listener))
        )
    )


def _announce(service: "Service", seconds: float, url: str) -> None:
    import torch

    runner = service.model.engine.runner
    capacity = runner.capacity
    device = torch.cuda.get_device_name() if runner.device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    lines = {
        "Model": f"{', '.join(service.names)} ({service.model.config.architecture})",
        "Device": f"{device}, {str(runner.dtype).removeprefix('torch.')}",
        "KV pool": f"{capacity.num_blocks * capacity.block_size:,} tokens in {capacity.num_blocks:,} blocks",
        "Context": f"{capacity.max_model_len:,} tokens",
        "Ready in": f"{seconds:.1f} s",
        "URL": f"{url}/v1",
    }
    print("\n".join(f"{name:<10}{value}" for name, value in lines.items()), flush=True)


def _exit(status: int) -> NoReturn:
    """Leaves without joining threads, so that no download and no stuck device can keep the process alive."""
    with suppress(OSError, RuntimeError):  # a closed pipe; or a signal that came in the middle of a write
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
