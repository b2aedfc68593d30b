"""Times sleeping, waking and profiling on a GPU, over HTTP, against a server that it starts. Prints lines of JSON.

Memory is as the driver counts it for the whole card, so nothing else may use the card.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from bench.harness.arguments import add_folders, positive
from bench.harness.calls import DEFAULT_PORT, DEFAULT_URL, post, read_metric
from bench.harness.client import Target
from bench.harness.load import measure, warm_up
from bench.harness.readings import show, spread, timed_ms, used_mb
from bench.harness.servers import Server
from bench.workloads import WORKLOADS

_post = partial(post, DEFAULT_PORT)
_BARE_CONTEXT = "import torch; torch.cuda.mem_get_info(); print(flush=True); input()"


def bare_context_mb() -> float:
    before = used_mb()
    with subprocess.Popen([sys.executable, "-c", _BARE_CONTEXT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bare:
        assert bare.stdout
        bare.stdout.readline()
        size = used_mb() - before
        bare.communicate(b"\n")
    return round(size, 1)


def bare_copy_ms(size: int) -> list[float]:
    import torch

    host = torch.empty(size, dtype=torch.uint8, pin_memory=True).fill_(1)
    card = torch.empty_like(host, device="cuda")
    times = [timed_ms(lambda: card.copy_(host)) for _ in range(6)][1:]
    card.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    return times


def answer() -> Any:
    """Returns a fixed request's choices. A new salt prevents a prefix hit, so that the steps are the same each time."""
    body = {"prompt": list(range(1000, 1300)), "max_tokens": 32, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    return _post("/v1/completions", body | {"return_token_ids": True, "cache_salt": str(time.time_ns())})["choices"]


@contextmanager
def decoding(streams: int) -> Iterator[None]:
    body = {"prompt": [[1000 + i] * 128 for i in range(streams)], "max_tokens": 1200 + 30000 // (streams or 1)}
    with ThreadPoolExecutor(1) as thread:
        reply = (
            thread.submit(_post, "/v1/completions", body | {"temperature": 0, "ignore_eos": True}) if streams else None
        )
        time.sleep(1.5 if streams else 0)
        try:
            yield
        finally:
            aborted = _post("/abort_requests")["aborted"]
        if reply and not aborted:
            raise RuntimeError(f"the load ended before the measurement did: {reply.exception()}")


def level_0(cycles: int) -> None:
    for streams in (0, 1, 64):
        sleeps, wakes = [], []
        with decoding(streams):
            for _ in range(cycles):
                sleeps.append(timed_ms(lambda: _post("/sleep?level=0")))
                wakes.append(timed_ms(lambda: _post("/wake_up")))
                time.sleep(0.037)
        show("level 0", streams=streams, sleep_ms=spread(sleeps), wake_ms=spread(wakes))


def deep_sleep(level: int, cycles: int, others_mb: float) -> None:
    expected, sleeps, wakes, card, host, same = answer(), [], [], [], [], 0
    for _ in range(cycles):
        sleeps.append(timed_ms(lambda: _post(f"/sleep?level={level}")))
        card.append(round(used_mb() - others_mb, 1))
        host.append(round(read_metric(DEFAULT_PORT, "process_resident_memory_bytes") / 1e6, 1))
        wakes.append(timed_ms(lambda: _post("/wake_up")))
        same += answer() == expected
    times = {"first_sleep_ms": sleeps[0], "later_sleep_ms": spread(sleeps[1:]), "wake_ms": spread(wakes)}
    show(f"level {level}", **times, gpu_mb=card, host_mb=host, same_tokens_and_logprobs=f"{same} of {cycles}")


def profiles(model: str) -> None:
    def latency() -> float:
        warm_up(target := Target(DEFAULT_URL, model, 150000), WORKLOADS["latency"])
        return float(measure(target, WORKLOADS["latency"])["per_token_ms"])

    before = latency()
    for streams in (1, 256):
        with decoding(streams):
            report = _post(f"/profile?seconds=30&prefix={streams}-streams")
        del report["summary"]["top_kernels"][3:]
        show("profile", streams=streams, **report)
    show("ms a token", before_any_profile=before, after=latency())


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add_folders(parser, "the server's log and the traces")
    parser.add_argument("--cycles", type=positive, default=20)
    args = parser.parse_args(arguments)
    size = sum(path.stat().st_size for path in args.checkpoint.glob("*.safetensors"))
    if not size or args.cycles < 2:
        parser.error("this needs a checkpoint with weights, and at least 2 cycles")
    show("bare", context_mb=bare_context_mb(), copy_gb=round(size / 1e9, 2), copy_ms=spread(bare_copy_ms(size)))
    others_mb, folder = used_mb(), f"--profiler-config.torch_profiler_dir={args.results}"
    with Server.monoserve(DEFAULT_PORT, args.results / "server.log", args.checkpoint, folder) as server:
        server.start()
        level_0(args.cycles)
        deep_sleep(1, args.cycles, others_mb)
        update_ms = timed_ms(lambda: _post("/update_weights_from_disk", {"model_path": str(args.checkpoint)}))
        show("update from disk", ms=update_ms, next_sleep_ms=timed_ms(lambda: _post("/sleep?level=1")))
        _post("/wake_up")
        deep_sleep(2, 3, others_mb)
        profiles(server.model)
