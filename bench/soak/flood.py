"""Floods one server with heavy requests, among ordinary ones, and follows its memory and its health checks."""

import argparse
import asyncio
import multiprocessing
import random
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import aiohttp

from bench.probes import HealthProbe
from bench.readings import show
from bench.soak.answers import compare, is_busy, read_answer
from bench.soak.cases import Case, make_cases
from bench.soak.heavy import WAVES, Heavy
from bench.soak.ledger import Kind, Ledger, Problem
from bench.soak.reference import settle_cases
from bench.soak.servers import Node, block_size_for
from bench.soak.traffic import NUM_CLIENTS
from bench.soak.verdicts import Wave
from bench.soak.vitals import read_metrics

_NUM_CLIENTS = 10 * NUM_CLIENTS
_NUM_CASES = 24
_GZIP = {"Content-Encoding": "gzip"}
_PROBE_PAUSE_S = 0.02
_AFTERWARDS_S = 3  # health is also timed while all the clients leave at once
_PATIENCE_S = 2, 40  # a client leaves after a time between these, so that the queue keeps changing
_DEAF_SHARE = 0.3  # of the clients, which read nothing of a reply


class Flood:
    def __init__(self, args: argparse.Namespace, node: Node, ledger: Ledger) -> None:
        self.waves: list[Wave] = []
        self._args, self._node, self._ledger, self._rng = args, node, ledger, random.Random(args.seed)

    async def run(self) -> None:
        """A wave of each kind, then one of all together."""
        kinds = {name: make(self._rng) for name, make in WAVES.items()}
        kinds["all together"] = [heavy for each in kinds.values() for heavy in each]
        connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            cases = make_cases(self._rng, _NUM_CASES, block_size_for(self._args.device))
            cases = await settle_cases(session, self._node.root, cases)
            self._idle_mb = _status_mb(self._node, "VmRSS")
            # In a process of its own, or the time that this one takes for its clients would count.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober:
                await asyncio.wrap_future(prober.submit(time_health, self._node.root, 0))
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
        node, counts = self._node, self._ledger.counts
        _forget_peak(node)
        before = counts["503 for a full budget"]
        probing = asyncio.wrap_future(prober.submit(time_health, node.root, self._args.wave_seconds + _AFTERWARDS_S))
        clients = [self._send_heavy(session, kinds) for _ in range(_NUM_CLIENTS)]
        tasks = [asyncio.create_task(client) for client in (*clients, self._send_ordinary(session, cases))]
        try:
            await asyncio.sleep(self._args.wave_seconds)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        seconds = sorted(await probing)
        with self._ledger.watching("request", f"after the wave of {name}"):
            async with asyncio.timeout(self._args.deadline):
                while (await read_metrics(session, node))["request_memory_usage_perc"] > 1 / 8:  # noqa: ASYNC110
                    await asyncio.sleep(0.5)  # an eighth may be cached grammars
                if not await self._ask(session, self._rng.choice(cases)):
                    raise Problem(Kind.SURPRISE, "the server is still busy")
        growth_mb = round(_status_mb(node, "VmHWM") - self._idle_mb)
        health_ms = [round(1000 * each, 1) for each in (seconds[len(seconds) * 99 // 100], seconds[-1])]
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
            response = await session.post(self._node.root + heavy.path, data=heavy.make(), headers=_GZIP)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
            return "refused while sending"  # the server does not inflate the rest of such a body, and so closes
        async with response:
            if (status := response.status) == 200:
                if self._rng.random() < _DEAF_SHARE:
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
        """Returns whether it was served. It passes the queue, so that it runs beside the heavy ones."""
        async with session.post(self._node.root + case.path, json=case.body | {"priority": -1}) as response:
            if is_busy(response.status, body := await response.read()):
                return False
        if response.status != 200:
            raise Problem(Kind.SURPRISE, f"a good request got {response.status} {body[:500]!r}")
        compare(read_answer(body, False), case.expected, case.body.get("stop", ""), is_whole=True, may_abort=False)
        return True


def time_health(root: str, duration_s: float) -> list[float]:
    end = time.monotonic() + duration_s
    with closing(HealthProbe(root, 60)) as probe:
        while time.monotonic() < end:
            probe.ask()
            time.sleep(_PROBE_PAUSE_S)
    if probe.failure:
        raise RuntimeError(f"/health failed: {probe.failure}")
    return probe.seconds


def _forget_peak(node: Node) -> None:
    Path(f"/proc/{node.server.pids()[0]}/clear_refs").write_text("5")


def _status_mb(node: Node, name: str) -> float:
    found = re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{node.server.pids()[0]}/status").read_text())
    assert found
    return int(found[1]) / 1024
