"""Floods one server with heavy requests, among ordinary ones, and tracks its memory and its health checks.

Each heavy request is at least ten times the size of the largest of its kind in the rounds.
"""

import argparse
import asyncio
import gzip
import itertools
import json
import multiprocessing
import random
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp

from bench.harness.calls import time_health
from bench.harness.readings import p99_ms, show, sizes_mib
from bench.harness.servers import Server
from bench.serving.responsive import heavy_schema, words
from bench.soak.answers import Json, compare, is_busy, read_answer
from bench.soak.cases import CHAT, COMPLETIONS, RESPONSES, Case, make_cases, settle_cases
from bench.soak.ledger import Kind, Ledger, Problem
from bench.soak.servers import FLOOD_CONTEXT, block_size_for
from bench.soak.traffic import NUM_CLIENTS
from bench.soak.verdicts import Wave
from bench.soak.vitals import read_metrics

_NUM_CLIENTS = 10 * NUM_CLIENTS
_NUM_CASES = 24
_GZIP = {"Content-Encoding": "gzip"}
_PROBE_PAUSE_S = 0.02
_AFTERWARDS_S = 3  # health is also timed while all the clients leave at once
_PATIENCE_S = 2, 40  # a client leaves after a time between these, so that the queue keeps changing
_NON_READING_SHARE = 0.3  # of the clients, which read nothing of a reply
_HUGE = 31 * 2**20  # just under the limit on a body
_HELLO: Json = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
_TOP = {"logprobs": True, "top_logprobs": 20, "max_tokens": 550, "ignore_eos": True}


class Heavy(NamedTuple):
    name: str
    path: str
    statuses: set[int]  # that it may get, besides 503
    make: Callable[[], bytes]  # its body, compressed


def _fixed(name: str, path: str, statuses: set[int], body: Json) -> Heavy:
    data = _pack(body)
    return Heavy(name, path, statuses, lambda: data)


def _pack(body: Json) -> bytes:
    return gzip.compress(json.dumps(body, separators=(",", ":")).encode(), compresslevel=1)


def large_bodies(rng: random.Random) -> list[Heavy]:
    ids, text = rng.choices(range(100, 2000), k=1000), " ".join(words(200))
    results = [{"role": "tool", "tool_call_id": "a", "content": "done"}]
    return [
        _fixed("31 MiB of padding", COMPLETIONS, {200}, {"prompt": "Hello", "user": " " * _HUGE}),
        _fixed("31 MiB of one digit", COMPLETIONS, {400}, {"prompt": "1" * _HUGE}),
        _fixed("the same to /tokenize", "/tokenize", {400}, {"prompt": "1" * _HUGE}),
        _fixed("6 million token ids", COMPLETIONS, {400}, {"prompt": ids * 6000}),
        _fixed("10 million arrays", COMPLETIONS, {400}, {"prompt": "Hello", "user": [[]] * 10**7}),
        _fixed("60,000 tool messages", CHAT, {400}, {"messages": _HELLO["messages"] + results * 60_000}),
        _fixed("2 MB to /tokenize", "/tokenize", {200}, {"prompt": text * 1500, "return_token_strs": True}),
        _fixed(
            "5 MB, truncated", RESPONSES, {200}, {"input": text * 4000, "truncate_prompt_tokens": 64, "max_tokens": 4}
        ),
    ]


def big_logprobs(rng: random.Random) -> list[Heavy]:
    scored = {"prompt": rng.choices(range(100, 2000), k=4000), "n": 16, "max_tokens": 0, "echo": True, "logprobs": 20}
    return [
        _fixed("16 choices of logprobs", CHAT, {200}, _HELLO | _TOP | {"n": 16}),
        _fixed("the same, streamed", CHAT, {200}, _HELLO | _TOP | {"n": 16, "stream": True}),
        _fixed("1,024 choices of logprobs", CHAT, {200, 400}, _HELLO | _TOP | {"n": 1024}),
        _fixed("16 scored prompts", COMPLETIONS, {200}, scored),
    ]


def heavy_schemas(rng: random.Random) -> list[Heavy]:
    serial = itertools.count()

    def doubling(levels: int) -> bytes:
        """Returns a request whose grammar doubles with each level. A new key keeps it out of every cache."""
        key = f"key{next(serial)}"
        inner = [{"$ref": f"#/$defs/level{level + 1}", "type": "object"} for level in range(levels)]
        defs: Json = {f"level{i}": {"properties": {key: each, "other": each}} for i, each in enumerate(inner)}
        schema = {"$defs": defs | {f"level{levels}": {"type": "object"}}, "$ref": "#/$defs/level0"}
        return _pack(_HELLO | {"structured_outputs": {"json": schema}})

    wide = [_pack(heavy_schema()) for _ in range(8)]
    return [
        Heavy("a schema of 12 doublings", CHAT, {200, 400}, lambda: doubling(12)),
        Heavy("a schema of 28 doublings", CHAT, {200, 400}, lambda: doubling(28)),
        Heavy("a schema of 6,000 alternatives", CHAT, {200, 400}, lambda: rng.choice(wide)),
    ]


def long_prompts(rng: random.Random) -> list[Heavy]:
    length = FLOOD_CONTEXT - 192
    prompts = [rng.choices(range(100, 2000), k=length) for _ in range(64)]
    chat = {"messages": [{"role": "user", "content": " ".join(words(length // 6))[: length - 100]}]}
    return [
        _fixed("64 long prompts", COMPLETIONS, {200}, {"prompt": prompts, "max_tokens": 4}),
        _fixed("a long prompt, echoed 64 times", COMPLETIONS, {200}, {"prompt": prompts[0], "n": 64, "echo": True}),
        _fixed("a long chat", CHAT, {200}, _HELLO | chat),
    ]


WAVES = {
    "large bodies": large_bodies,
    "big logprob replies": big_logprobs,
    "heavy schemas": heavy_schemas,
    "long prompts": long_prompts,
}


class Flood:
    def __init__(self, args: argparse.Namespace, server: Server, ledger: Ledger) -> None:
        self.waves: list[Wave] = []
        self._args, self._server, self._ledger, self._rng = args, server, ledger, random.Random(args.seed)

    async def run(self) -> None:
        """Runs a wave of each kind, and then one of all kinds together."""
        kinds = {name: make(self._rng) for name, make in WAVES.items()}
        kinds["all together"] = [heavy for each in kinds.values() for heavy in each]
        connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            cases = make_cases(self._rng, _NUM_CASES, block_size_for(self._args.device))
            cases = await settle_cases(session, self._server.root, cases)
            self._idle_mb = _status_mb(self._server, "VmRSS")
            # /health is timed in a process of its own, or the time that this process spends on clients would count.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober:
                await asyncio.wrap_future(prober.submit(_time_health_for, self._server.port, 0))
                for name, heavies in kinds.items():
                    await self._wave(session, prober, name, heavies, cases)

    async def _wave(
        self,
        session: aiohttp.ClientSession,
        prober: ProcessPoolExecutor,
        name: str,
        kinds: list[Heavy],
        cases: list[Case],
    ) -> None:
        server, counts = self._server, self._ledger.counts
        _forget_peak(server)
        before = counts["503 for a full budget"]
        probing = asyncio.wrap_future(
            prober.submit(_time_health_for, server.port, self._args.wave_seconds + _AFTERWARDS_S)
        )
        clients = [self._send_heavy(session, kinds) for _ in range(_NUM_CLIENTS)]
        tasks = [asyncio.create_task(client) for client in (*clients, self._send_ordinary(session, cases))]
        try:
            await asyncio.sleep(self._args.wave_seconds)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        seconds = await probing
        with self._ledger.watching("request", f"after the wave of {name}"):
            async with asyncio.timeout(self._args.deadline):
                while (await read_metrics(session, server))["request_memory_usage_perc"] > 1 / 8:  # noqa: ASYNC110
                    await asyncio.sleep(0.5)  # an eighth may be cached grammars
                if not await self._ask(session, self._rng.choice(cases)):
                    raise Problem(Kind.SURPRISE, "the server is still busy")
        growth_mb = round(_status_mb(server, "VmHWM") - self._idle_mb)
        health_ms = round(p99_ms(seconds) or 0, 1), round(1000 * max(seconds), 1)
        self.waves.append(Wave(name, growth_mb, health_ms[0], health_ms[1], counts["503 for a full budget"] - before))
        show("wave", **self.waves[-1]._asdict())

    async def _send_heavy(self, session: aiohttp.ClientSession, kinds: list[Heavy]) -> None:
        rng, counts = self._rng, self._ledger.counts
        await asyncio.sleep(rng.uniform(0, 2))
        while True:
            heavy = rng.choice(kinds)
            with self._ledger.watching("heavy request", heavy.name), suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(*_PATIENCE_S)):
                    counts[f"{heavy.name}: {await self._post(session, heavy)}"] += 1
            await asyncio.sleep(1)  # as Retry-After asks

    async def _post(self, session: aiohttp.ClientSession, heavy: Heavy) -> int | str:
        """Returns the status."""
        try:
            response = await session.post(self._server.root + heavy.path, data=heavy.make(), headers=_GZIP)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
            return "refused while sending"  # the server does not inflate the rest of such a body, and so closes
        async with response:
            if (status := response.status) == 200:
                if self._rng.random() < _NON_READING_SHARE:
                    await asyncio.Future()
                async for _ in response.content.iter_any():
                    pass
            elif is_busy(status, body := await response.read()):
                self._ledger.counts["503 for a full budget"] += b"--request-memory-bytes" in body
                return status
            if status not in heavy.statuses:
                raise Problem(Kind.SURPRISE, f"it got {status} {body[:500]!r}" if status != 200 else "it got 200")
            return status

    async def _send_ordinary(self, session: aiohttp.ClientSession, cases: list[Case]) -> None:
        while True:
            case = self._rng.choice(cases)
            with self._ledger.watching("request in the flood", case.name):
                self._ledger.counts["answers compared in the flood"] += await self._ask(session, case)
            await asyncio.sleep(0.2)

    async def _ask(self, session: aiohttp.ClientSession, case: Case) -> bool:
        """Returns whether the case was served. Its priority passes the queue, so that it runs beside heavy requests."""
        async with session.post(self._server.root + case.path, json=case.body | {"priority": -1}) as response:
            if is_busy(response.status, body := await response.read()):
                return False
        if response.status != 200:
            raise Problem(Kind.SURPRISE, f"a good request got {response.status} {body[:500]!r}")
        compare(read_answer(body, False), case.expected, case.body.get("stop", ""), is_whole=True, may_abort=False)
        return True


def _time_health_for(port: int, seconds: float) -> list[float]:
    end = time.monotonic() + seconds
    return time_health(port, _PROBE_PAUSE_S, lambda: time.monotonic() >= end, 60)


def _forget_peak(server: Server) -> None:
    Path(f"/proc/{server.pids()[0]}/clear_refs").write_text("5")


def _status_mb(server: Server, name: str) -> float:
    return sizes_mib(f"/proc/{server.pids()[0]}/status")[name]
