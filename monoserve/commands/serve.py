"""`monoserve serve`."""

import argparse
import logging
import signal
from typing import TYPE_CHECKING

from monoserve.api.listener import bind, load_certificate, url_of
from monoserve.commands.node import run_headless
from monoserve.commands.process import STOP_SIGNALS, exit_now, load_service, read_settings, run_loop
from monoserve.core.capacity import Capacity
from monoserve.observe.phases import end_phase, phase_seconds

if TYPE_CHECKING:
    from monoserve.api.service import Service

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    for number in STOP_SIGNALS:  # until the server installs its own handlers, there is nothing to drain
        signal.signal(number, lambda *_: exit_now(0))
    parser = argparse.ArgumentParser("monoserve serve", usage="monoserve serve MODEL [flags]", allow_abbrev=False)
    settings = read_settings(parser, arguments)
    if settings.parallel.node_rank:
        run_headless(settings)
        return

    listener = bind(settings.server.host, settings.server.port)
    tls = load_certificate(settings.server)

    from monoserve.api.access import Access

    access = Access(settings.server, listener.getsockname()[0])
    log.info("Starting %s", settings.source.model)
    service = load_service(settings)
    service.model.grammars.helper.start()

    from monoserve.api.server import serve
    from monoserve.connectors.nixl.params import FOR_PRODUCER

    if tls and service.model.engine.connections.acts_on(FOR_PRODUCER):
        log.warning("Consumers reach a producer over plain HTTP; drop --ssl-certfile from this producer")

    def ready() -> None:
        end_phase("server")
        phases = phase_seconds()
        log.info("Start-up, in seconds: %s", ", ".join(f"{name} {seconds:.2f}" for name, seconds in phases.items()))
        summary = _summary(service, sum(phases.values()), url_of(listener, tls))
        if settings.observe.log_format == "json":  # a container's log has stdout too, and must be JSON throughout
            log.info("Ready", extra={"fields": {name.lower().replace(" ", "_"): summary[name] for name in summary}})
        else:
            log.info("Ready at %s", summary["URL"])
            print("\n".join(f"{name:<10}{value}" for name, value in summary.items()), flush=True)

    run_loop(service, serve(service, access, listener, tls, ready))


def _summary(service: "Service", seconds: float, url: str) -> dict[str, str]:
    import torch

    executor = service.model.engine.executor
    capacity = executor.capacity
    device = (
        torch.cuda.get_device_name() if executor.device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    if (ranks := service.model.settings.parallel.num_ranks) > 1:
        device = f"{ranks} ranks, each on {device}"
    return {
        "Model": f"{', '.join(service.names)} ({service.model.config.architecture})",
        "Device": f"{device}, {str(executor.dtype).removeprefix('torch.')}",
        "KV pool": _describe_pool(capacity),
        "Context": f"{capacity.max_model_len:,} tokens",
        "Ready in": f"{seconds:.1f} s",
        "URL": f"{url}/v1",
    }


def _describe_pool(capacity: Capacity) -> str:
    tables, longest = len(capacity.policies), capacity.max_model_len
    size = f"{capacity.num_blocks // tables * capacity.block_size:,} tokens in {capacity.num_blocks:,} blocks"
    if capacity.keeps_everything:
        return size
    contexts = f"{capacity.num_blocks // capacity.pages_for(longest):,} full contexts"
    if not (policy := capacity.recurrent):
        return f"{size}; with sliding windows, {contexts}"
    state = (policy.snapshot_pages + policy.log_pages) * capacity.block_size // tables
    return f"{size}; {contexts}, and each request's recurrent state takes the room of {state:,} tokens"
