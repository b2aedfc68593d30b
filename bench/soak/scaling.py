"""Measures the host's cost at a usual queue length, prompt length and stream count, and at ten times each.

The cost is the CPU time of the server's event-loop thread, which on a GPU is what competes with launching. It omits
attention. Prints lines of JSON, and fails if the cost of a token, a request or a scrape grows by more than half.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import torch

from bench.adapters import write_adapter
from bench.checkpoint import write_checkpoint
from bench.harness.arguments import positive
from bench.harness.calls import TIMEOUT_S
from bench.harness.client import Request, Target, complete
from bench.harness.readings import show
from bench.harness.script import Body, random_body
from bench.harness.servers import Server, free_ports, raise_open_file_limit, start_all
from bench.soak.servers import ADAPTERS, MODEL, one_thread_server, shape_for

_TIMES = 10
_MOST_GROWTH = 1.5
_SHORT_PROMPT = 32
_LONG_STREAMS = 8
_SCRAPES = 40
_VOCAB_SIZE = 2000  # within that of the CPU's model


class Usual(NamedTuple):
    queue: int
    prompt: int
    streams: int
    rows: int  # requests that run while the queue waits
    tokens_out: int  # of a stream. A queued request has an eighth, and a long prompt twice as many


_USUAL = {"cpu": Usual(100, 200, 16, 16, 48), "cuda": Usual(500, 512, 100, 32, 128)}


def main_thread_seconds(pid: int) -> float:
    thread = Path(f"/proc/{pid}/task/{pid}")
    if (exact := thread / "schedstat").exists() and (nanoseconds := int(exact.read_text().split()[0])):
        return nanoseconds / 1e9
    fields = (thread / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Costs:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._seconds, self._counts = clock, dict[str, float](), Counter[str]()

    @contextmanager
    def charging(self, name: str, count: int) -> Iterator[None]:
        started = self._clock()
        yield
        self._seconds[name] = self._seconds.get(name, 0) + self._clock() - started
        self._counts[name] += count

    def microseconds(self) -> dict[str, float]:
        return {name: 1e6 * seconds / self._counts[name] for name, seconds in self._seconds.items()}


def show_growth(what: str, size: int, usual: Costs, tenfold: Costs) -> bool:
    """Prints how much each cost has grown, and returns whether all stayed within the limit."""
    verdicts = []
    for name, before in usual.microseconds().items():
        after = tenfold.microseconds()[name]
        ratio = round(after / before, 2) if before else None  # where the clock is coarse, more --seconds will help
        verdicts.append(ratio is not None and ratio <= _MOST_GROWTH)
        figures = {"sizes": [size, _TIMES * size], "host_us": [round(before, 2), round(after, 2)]}
        show(what, each=name, **figures, ratio=ratio, is_flat=verdicts[-1])
    return all(verdicts)


class Load:
    """Sends requests while the server is paused, so that they all begin together however slow the client is."""

    def __init__(self, session: aiohttp.ClientSession, server: Server, usual: Usual, models: list[str]) -> None:
        self._session, self._root, self._usual, self._models = session, server.root, usual, models
        self._target, self._rng = Target(server.url, MODEL, _VOCAB_SIZE), random.Random(0)

    async def queue(self, length: int, costs: Costs) -> None:
        tokens_out = self._usual.tokens_out // 8
        streams = await self._gather(self._prompts(length, _SHORT_PROMPT), tokens_out)
        with costs.charging("output token", length * tokens_out):
            await self._run(streams)
        streams = await self._gather(self._prompts(length, _SHORT_PROMPT), 1, costs.charging("arrival", length))
        with costs.charging("scrape of /metrics", _SCRAPES):
            for _ in range(_SCRAPES):
                await self._get("/metrics")
        with costs.charging("disconnect", length):
            for stream in self._rng.sample(streams, length):
                stream.cancel()
            await self._until_load(0, [])

    async def prompt(self, length: int, costs: Costs) -> None:
        prompts, tokens_out = self._prompts(_LONG_STREAMS, length), 2 * self._usual.tokens_out
        with costs.charging("prompt token", len(prompts) * length):
            await self._run(await self._gather(prompts, 1))
        streams = await self._gather(prompts, tokens_out)  # they are cached now, so all decode from the start
        with costs.charging("output token", len(prompts) * tokens_out):
            await self._run(streams)

    async def streams(self, count: int, costs: Costs) -> None:
        streams = await self._gather(self._prompts(count, _SHORT_PROMPT), self._usual.tokens_out)
        with costs.charging("output token", count * self._usual.tokens_out):
            await self._run(streams)

    def _prompts(self, count: int, length: int) -> list[Body]:
        return [random_body(_VOCAB_SIZE, length, 1, self._rng) for _ in range(count)]

    async def _gather(
        self, prompts: list[Body], tokens_out: int, arrivals: AbstractContextManager[None] | None = None
    ) -> list[asyncio.Task[None]]:
        await self._post("/pause?clear_cache=false")
        with arrivals or nullcontext():
            streams = [asyncio.create_task(self._stream(*each, tokens_out)) for each in enumerate(prompts)]
            await self._until_load(len(prompts), streams)
        return streams

    async def _run(self, streams: list[asyncio.Task[None]]) -> None:
        await self._post("/resume")
        await asyncio.gather(*streams)

    async def _stream(self, number: int, body: Body, tokens_out: int) -> None:
        fields = {"model": self._models[number % len(self._models)], "priority": number % 7, "max_tokens": tokens_out}
        await complete(self._session, self._target, Request.of(body | fields))

    async def _until_load(self, load: int, streams: list[asyncio.Task[None]]) -> None:
        async with asyncio.timeout(TIMEOUT_S):
            while json.loads(await self._get("/get_load"))["load"] != load:
                await asyncio.gather(asyncio.sleep(0.05), *filter(asyncio.Task.done, streams))  # raises for a refusal

    async def _get(self, path: str) -> bytes:
        async with self._session.get(self._root + path, raise_for_status=True) as response:
            return await response.read()

    async def _post(self, path: str) -> None:
        async with self._session.post(self._root + path, raise_for_status=True) as response:
            await response.read()


async def _repeat(work: Callable[[int, Costs], Awaitable[None]], size: int, pid: int, seconds: float) -> Costs:
    costs, deadline = Costs(partial(main_thread_seconds, pid)), time.monotonic() + seconds
    await work(size, costs)
    while time.monotonic() < deadline:
        await work(size, costs)
    return costs


async def _measure(args: argparse.Namespace, narrow: Server, wide: Server) -> bool:
    usual, models, verdicts = _USUAL[args.device], [MODEL, *ADAPTERS] if args.features else [MODEL], []
    # A connection for each request, or what the server pays for a new one would count only the first time.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session:
        for what, server in (("queue", narrow), ("prompt", wide), ("streams", wide)):
            work, size = getattr(Load(session, server, usual, models), what), getattr(usual, what)
            pid = min(server.pids())
            await _repeat(work, size, pid, 0)  # a warm-up
            costs = [await _repeat(work, times * size, pid, args.seconds) for times in (1, _TIMES)]
            verdicts.append(show_growth(what, size, *costs))
    return all(verdicts)


def _make_servers(args: argparse.Namespace, scratch: Path) -> list[Server]:
    """Returns a server with few rows, for the queue, and a server with a row for each stream."""
    usual, shape = _USUAL[args.device], shape_for(args.device) | {"num_hidden_layers": 2}
    write_checkpoint(scratch / "model", shape, weights=False)
    flags: list[object] = [scratch / "model", "--served-model-name", MODEL, "--load-format", "dummy"]
    flags += ["--device", args.device, "--engine-loop", "bench.engine.loops:SleepingLoop", "--max-model-len", 8192]
    if args.features:
        for seed, name in enumerate(ADAPTERS):
            write_adapter(scratch / name, shape, 8, seed)
        flags += ["--enable-lora", "--max-loras", len(ADAPTERS), "--lora-modules"]
        flags += [f"{name}={scratch / name}" for name in ADAPTERS]
        flags += ["--scheduling-policy", "priority", "--spec-method", "ngram", "--kv-offload-gb", 0.25]
    sizes = {"narrow": (usual.rows, 256), "wide": (_TIMES * usual.streams, 4 * _TIMES * usual.streams)}
    return [
        one_thread_server(
            name, port, args.results, [*flags, "--max-num-seqs", rows, "--num-gpu-blocks-override", blocks]
        )
        for (name, (rows, blocks)), port in zip(sizes.items(), free_ports(2), strict=True)
    ]


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add = parser.add_argument
    add("results", type=Path, help="a folder for the servers' logs")
    add("--device", choices=list(_USUAL), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--features", action="store_true", help="with adapters, priorities, prompt lookup and the host tier")
    add("--seconds", type=positive, default=2, help="for which each size is repeated (%(default)s)")
    args = parser.parse_args(arguments)
    raise_open_file_limit()
    with tempfile.TemporaryDirectory(prefix="scaling-") as scratch, ExitStack() as stack:
        start_all(servers := _make_servers(args, Path(scratch)), stack)
        return 0 if asyncio.run(_measure(args, *servers)) else 1
