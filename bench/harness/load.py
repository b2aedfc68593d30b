"""Runs a workload against a server, from client processes, and reduces it to figures."""

import asyncio
import multiprocessing
import random
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, pairwise, repeat
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import aiohttp

from bench.harness.calls import TIMEOUT_S, HealthProbe
from bench.harness.client import Queue, Target, Timing, send_all
from bench.harness.readings import p99_ms
from bench.harness.script import Lane, Prompts, Script
from bench.workloads import Workload

_PROBE_PAUSE_S = 0.02
_CLIENTS, _MANY_STREAMS = 4, 32  # one process cannot read that many streams as fast as they come

Run = dict[str, Any]  # the figures of one run, by name
# Calls its argument, which lasts as long as the run, and returns figures of its own. No client is in its process.
Watcher = Callable[[Callable[[], None]], Run]


class _Share(NamedTuple):
    """What one client process has measured."""

    timings: list[Timing]
    cpu_seconds: float


def measure(
    target: Target,
    workload: Workload,
    timeout: float = TIMEOUT_S,
    seed: str | None = None,
    watcher: Watcher | None = None,
) -> Run:
    """Runs the workload once and returns its figures. Raises RuntimeError if any request fails.

    The same seed gives the same prompts, so a server must not get it twice. Without one, the prompts are fresh.
    """
    script = workload.script(Prompts(target.vocab_size, random.Random(seed)))
    with closing(HealthProbe(target.url, timeout)) as health:
        shares, watched = _play(target, script, timeout, health if workload.probe_health else None, watcher)
    if health.failure:
        print(f"/health was not timed: {health.failure}", file=sys.stderr)
    timings = [timing for share in shares for timing in share.timings]
    seconds = max(t.ended for t in timings) - min(t.sent for t in timings)
    per_token = [(t.ended - t.chunks[0]) / (t.tokens_out - 1) for t in timings if t.tokens_out > 1]
    return watched | {
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(t.tokens_in for t in timings),
        "output_tokens_per_s": round(sum(t.tokens_out for t in timings) / seconds, 1),
        "input_tokens_per_s": round(sum(t.tokens_in for t in timings) / seconds, 1),
        **{
            tag: _first_token_ms([t for t in timings if t.tag == tag])
            for tag in sorted({t.tag for t in timings})
            if tag
        },
        "first_token_ms": _first_token_ms(timings),
        "first_token_p99_ms": p99_ms([t.chunks[0] - t.sent for t in timings]),
        "mean_reply_ms": round(1e3 * statistics.mean(t.ended - t.sent for t in timings), 1),
        "per_token_ms": round(1e3 * statistics.median(per_token), 3) if per_token else None,
        "gap_p99_ms": p99_ms([later - earlier for t in timings for earlier, later in pairwise(t.chunks)]),
        "health_p99_ms": None if health.failure else p99_ms(health.seconds) or watched.get("health_p99_ms"),
        # A value near 1 means that the client was the bottleneck, and not the server.
        "client_cpu": round(max(share.cpu_seconds for share in shares) / seconds, 2),
    }


def _first_token_ms(timings: list[Timing]) -> float:
    return round(1e3 * statistics.median(t.chunks[0] - t.sent for t in timings), 2)


def warm_up(target: Target, workload: Workload, timeout: float = TIMEOUT_S) -> None:
    _play(target, workload.script(Prompts(target.vocab_size, random.Random())).shortened(), timeout, None)


def deal(target: Target, lanes: list[Lane]) -> list[list[Queue]]:
    """Encodes the requests, and returns the queues of each client process. A lane of many streams is split."""
    streams = sum(lane.streams for lane in lanes if lane.bodies[0].get("stream", True))
    clients = _CLIENTS if streams >= _MANY_STREAMS else 1
    models, queues = cycle(target.adapters or [target.model]), []
    for lane in lanes:
        bodies = [body | {"model": next(models)} for body in lane.bodies]
        if "messages" in bodies[0] and not lane.is_whole:
            queues.append(Queue([], bodies, 1, lane.start_s))
            continue
        requests = [target.spell(body, tag) for body, tag in zip(bodies, lane.tags or repeat(""), strict=False)]
        parts = min(clients, lane.streams)
        for part in range(parts):
            queues.append(Queue(requests[part::parts], [], len(range(part, lane.streams, parts)), lane.start_s))
    return [queues[client::clients] for client in range(clients)]


def _play(
    target: Target, script: Script, timeout: float, health: HealthProbe | None, watcher: Watcher | None = None
) -> tuple[list[_Share], Run]:
    """Returns what the clients have measured, and what the watcher has."""
    queues = deal(target, script.lanes)  # first, so that the card does not idle between the primer and the run
    if script.primer:
        _play(target, Script([Lane([script.primer])]), timeout, None)
    with _clients(target, queues) as pipes:
        for pipe in pipes:
            _receive(pipe)
        if watcher is None:
            return _drive(pipes, timeout, health), {}
        shares: list[_Share] = []
        return shares, watcher(lambda: shares.extend(_drive(pipes, timeout, health)))


def _drive(pipes: list[Connection], timeout: float, health: HealthProbe | None) -> list[_Share]:
    """Starts the ready clients together, and probes /health until all have finished."""
    for pipe in pipes:
        pipe.send(None)
    deadline, shares = time.monotonic() + timeout, dict[Connection, _Share]()
    while busy := [pipe for pipe in pipes if pipe not in shares]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the run took more than {timeout} s")
        if health:
            health.ask()
        done = wait(busy, _PROBE_PAUSE_S)
        shares |= {pipe: _receive(pipe) for pipe in busy if pipe in done}
    return list(shares.values())


@contextmanager
def _clients(target: Target, queues: list[list[Queue]]) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # forks of a process that has loaded aiohttp start in milliseconds
    with ExitStack() as stack:
        pipes = []
        for share in queues:
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                process = context.Process(target=_run_client, args=(target, share, theirs))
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


def _run_client(target: Target, queues: list[Queue], parent: Connection) -> None:
    """Tells the parent that it is ready, and waits for the signal to start. Sends back a _Share, or an error's text."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process
    parent.send(None)
    parent.recv()
    cpu = time.process_time()
    try:
        timings = asyncio.run(send_all(target, queues))
    except RuntimeError as error:
        parent.send(str(error))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        parent.send(f"{type(error).__name__}: {error}")
    else:
        parent.send(_Share(timings, time.process_time() - cpu))
