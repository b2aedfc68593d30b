"""Closed-loop load on any server's streamed /v1/completions. Prints a line of JSON for each run of each workload.

Requests ignore EOS, and are greedy but for `sampled`. Prompts are fresh random token ids, so no prefix cache helps, and
each reply's usage is checked against what was asked. Each workload follows an untimed round of one short request for
each stream.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from bench.arguments import add_load_flags
from bench.client import Share, Target, Workload, run_share
from bench.probes import NO_ANSWER, HealthProbe, first_model

_THROUGHPUT = Workload(256, 128, 256, 1024, probe_health=True)
WORKLOADS = {
    "latency": Workload(1, 128, 256, 4),
    "chat": Workload(64, 1024, 256, 256),
    "throughput": _THROUGHPUT,
    "prefill": Workload(8, 4096, 1, 48),
    "sampled": replace(_THROUGHPUT, sampling={"temperature": 0.7, "top_p": 0.9, "top_k": 50}),
    "long": Workload(1, 32000, 256, 1),
    **{f"batch-{streams}": Workload(streams, 128, 256, streams) for streams in (2, 4, 8, 16)},
}
_PROBE_PAUSE_S = 0.02

Run = dict[str, Any]  # the figures of one run, by name


@contextmanager
def _clients(target: Target, workload: Workload) -> Iterator[list[Connection]]:
    processes = 4 if workload.streams >= 64 else 1  # one process cannot read that many streams as fast as they come
    share = replace(workload, streams=workload.streams // processes, requests=workload.requests // processes)
    # Forks of a process that has loaded aiohttp start in milliseconds. Each still imports the main module, so a command
    # that measures must not import anything heavy at its top.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.client"])
    with ExitStack() as stack:
        pipes = []
        for _ in range(processes):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                process = context.Process(target=run_share, args=(target, share, theirs))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield pipes


def _receive(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except EOFError:
        raise RuntimeError("a client process died") from None
    if isinstance(message, str):
        raise RuntimeError(message)
    return message


def _drive(target: Target, workload: Workload, health: HealthProbe, timeout: float) -> list[Share]:
    with _clients(target, workload) as pipes:
        for pipe in pipes:
            _receive(pipe)
        for pipe in pipes:
            pipe.send(None)
        deadline, shares = time.monotonic() + timeout, dict[Connection, Share]()
        while busy := [pipe for pipe in pipes if pipe not in shares]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the run took more than {timeout} s")
            if workload.probe_health:
                health.ask()
            done = wait(busy, _PROBE_PAUSE_S)
            shares |= {pipe: _receive(pipe) for pipe in busy if pipe in done}
    return list(shares.values())


def _p99_ms(seconds: list[float]) -> float | None:
    return round(1e3 * sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1], 3) if seconds else None


def measure(target: Target, workload: Workload, timeout: float = 600) -> Run:
    """One run. Raises RuntimeError if any request fails."""
    with closing(HealthProbe(target.url, timeout)) as health:
        shares = _drive(target, workload, health, timeout)
    if health.failure:
        print(f"/health was not timed: {health.failure}", file=sys.stderr)
    timings = [timing for share in shares for timing in share.timings]
    seconds = max(t.ended for t in timings) - min(t.sent for t in timings)
    decoding = statistics.median(t.ended - t.chunks[0] for t in timings)
    return {
        "seconds": round(seconds, 2),
        "output_tokens_per_s": round(len(timings) * workload.tokens_out / seconds, 1),
        "input_tokens_per_s": round(len(timings) * workload.tokens_in / seconds, 1),
        "first_token_ms": round(1e3 * statistics.median(t.chunks[0] - t.sent for t in timings), 2),
        "per_token_ms": round(1e3 * decoding / (workload.tokens_out - 1), 3) if workload.tokens_out > 1 else None,
        "gap_p99_ms": _p99_ms([gap for t in timings for gap in t.gaps()]),
        "health_p99_ms": None if health.failure else _p99_ms(health.seconds),
        # Near 1, the client is what was measured.
        "client_cpu": round(max(share.cpu_seconds for share in shares) / seconds, 2),
    }


def warm_up(target: Target, workload: Workload, timeout: float = 600) -> None:
    tokens_in, tokens_out = min(workload.tokens_in, 4096), min(workload.tokens_out, 16)
    measure(target, replace(workload, tokens_in=tokens_in, tokens_out=tokens_out, requests=workload.streams), timeout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--adapter", action="append", default=[], help="once for each; requests name them in turn")
    parser.add_argument("--api-key")
    add_load_flags(parser)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    headers = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    try:
        model = args.model or first_model(args.url, headers)
    except (*NO_ANSWER, RuntimeError) as error:
        sys.exit(f"{args.url}: {error}")
    target, failed = Target(args.url, model, headers, args.vocab_size, tuple(args.adapter)), False
    for name in args.workloads:
        try:
            warm_up(target, WORKLOADS[name], args.timeout)
            for _ in range(args.repeat):
                print(json.dumps({"workload": name} | measure(target, WORKLOADS[name], args.timeout)), flush=True)
        except RuntimeError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed = True
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
