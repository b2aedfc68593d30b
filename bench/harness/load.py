"""Runs a workload against a server's streamed /v1/completions, from client processes, and reduces it to figures."""

import asyncio
import json
import multiprocessing
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import aiohttp

from bench.harness.calls import TIMEOUT_S, HealthProbe
from bench.harness.readings import p99_ms
from bench.workloads import Body, Workload

_PROBE_PAUSE_S = 0.02

Run = dict[str, Any]  # the figures of one run, by name


@dataclass(frozen=True)
class Target:
    url: str  # up to and including /v1
    model: str
    vocab_size: int
    headers: dict[str, str] = field(default_factory=dict)
    adapters: tuple[str, ...] = ()  # if there are any, requests name them in turn instead of the model


class Request(NamedTuple):
    """A streamed completion, which is encoded before the clock starts."""

    data: bytes
    tokens_in: int
    tokens_out: int

    @classmethod
    def of(cls, body: Body) -> "Request":
        data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        return cls(data, len(body["prompt"]), body["max_tokens"])


class Timing(NamedTuple):
    """One request. Its times are on the monotonic clock, which all processes of a machine share."""

    sent: float
    chunks: list[float]
    ended: float
    tokens_in: int
    tokens_out: int


class _Share(NamedTuple):
    """What one client process has measured."""

    timings: list[Timing]
    cpu_seconds: float


def measure(target: Target, workload: Workload, timeout: float = TIMEOUT_S) -> Run:
    """Runs the workload once and returns its figures. Raises RuntimeError if any request fails."""
    with closing(HealthProbe(target.url, timeout)) as health:
        shares = _drive(target, workload, health, timeout)
    if health.failure:
        print(f"/health was not timed: {health.failure}", file=sys.stderr)
    timings = [timing for share in shares for timing in share.timings]
    seconds = max(t.ended for t in timings) - min(t.sent for t in timings)
    per_token = [(t.ended - t.chunks[0]) / (t.tokens_out - 1) for t in timings if t.tokens_out > 1]
    return {
        "seconds": round(seconds, 2),
        "output_tokens_per_s": round(sum(t.tokens_out for t in timings) / seconds, 1),
        "input_tokens_per_s": round(sum(t.tokens_in for t in timings) / seconds, 1),
        "first_token_ms": round(1e3 * statistics.median(t.chunks[0] - t.sent for t in timings), 2),
        "per_token_ms": round(1e3 * statistics.median(per_token), 3) if per_token else None,
        "gap_p99_ms": p99_ms([later - earlier for t in timings for earlier, later in pairwise(t.chunks)]),
        "health_p99_ms": None if health.failure else p99_ms(health.seconds),
        # A value near 1 means that the client was the bottleneck, and not the server.
        "client_cpu": round(max(share.cpu_seconds for share in shares) / seconds, 2),
    }


def warm_up(target: Target, workload: Workload, timeout: float = TIMEOUT_S) -> None:
    measure(target, workload.shortened(), timeout)


def _drive(target: Target, workload: Workload, health: HealthProbe, timeout: float) -> list[_Share]:
    """Starts the clients together once all are ready, and probes /health until all have finished."""
    with _clients(target, workload) as pipes:
        for pipe in pipes:
            _receive(pipe)
        for pipe in pipes:
            pipe.send(None)
        deadline, shares = time.monotonic() + timeout, dict[Connection, _Share]()
        while busy := [pipe for pipe in pipes if pipe not in shares]:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the run took more than {timeout} s")
            if workload.probe_health:
                health.ask()
            done = wait(busy, _PROBE_PAUSE_S)
            shares |= {pipe: _receive(pipe) for pipe in busy if pipe in done}
    return list(shares.values())


@contextmanager
def _clients(target: Target, workload: Workload) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # forks of a process that has loaded aiohttp start in milliseconds
    with ExitStack() as stack:
        pipes = []
        for share in workload.shares():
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


def _run_client(target: Target, workload: Workload, parent: Connection) -> None:
    """Tells the parent that it is ready, and waits for the signal to start. Sends back a _Share, or an error's text."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process
    requests = make_requests(target, workload)
    parent.send(None)
    parent.recv()
    cpu = time.process_time()
    try:
        timings = asyncio.run(_send_all(target, workload.streams, requests))
    except RuntimeError as error:
        parent.send(str(error))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        parent.send(f"{type(error).__name__}: {error}")
    else:
        parent.send(_Share(timings, time.process_time() - cpu))


def make_requests(target: Target, workload: Workload) -> list[Request]:
    models = cycle(target.adapters or [target.model])
    return [Request.of(body | {"model": next(models)}) for body in workload.bodies(target.vocab_size)]


async def _send_all(target: Target, streams: int, requests: list[Request]) -> list[Timing]:
    unsent = iter(requests)
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()  # the parent keeps the deadline
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:

        async def stream() -> list[Timing]:
            return [await complete(session, target, request) for request in unsent]

        parts = await asyncio.gather(*(stream() for _ in range(streams)))
    return [timing for part in parts for timing in part]


async def complete(session: aiohttp.ClientSession, target: Target, request: Request) -> Timing:
    """Sends one request and times its chunks. Raises RuntimeError unless the reply's usage is what was asked for."""
    headers = {"Content-Type": "application/json"} | target.headers
    sent, chunks, received = time.monotonic(), list[float](), bytearray()
    async with session.post(f"{target.url}/completions", data=request.data, headers=headers) as response:
        if response.status != 200:
            hint = f"; prompt ids go up to --vocab-size, now {target.vocab_size}" if response.status == 400 else ""
            raise RuntimeError(f"the server answered {response.status}: {await response.text()}{hint}")
        async for data in response.content.iter_any():
            received += data
            if b'"text"' in (data if chunks else received):
                chunks.append(time.monotonic())
    ended = time.monotonic()
    if not chunks or received.count(b"data:") < 2:
        raise RuntimeError(f"asked for a stream of text, but got {bytes(received[:300])!r}")
    last_event = json.loads(received.rsplit(b"data:", 2)[-2])  # only this one is parsed, to keep the client light
    usage = last_event.get("usage") or {}
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (request.tokens_in, request.tokens_out):
        asked = f"{request.tokens_in} tokens in and {request.tokens_out} out"
        raise RuntimeError(f"asked for {asked}, but the stream ended with {last_event}")
    return Timing(sent, chunks, ended, request.tokens_in, request.tokens_out)
