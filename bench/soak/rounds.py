"""The course of a soak, once the servers run: expected answers, capacity, then rounds of traffic and faults."""

import argparse
import asyncio
import json
import random
from dataclasses import asdict

import aiohttp

from bench.harness.readings import show
from bench.soak.cases import TRAITS, Case, make_cases, settle_cases
from bench.soak.faults import Faults
from bench.soak.ledger import Kind, Ledger
from bench.soak.servers import Servers, block_size_for
from bench.soak.traffic import OCCURRENCES, Traffic
from bench.soak.verdicts import CARD_TOLERANCE, TOLERANCES, Checkpoint, Verdict, judge
from bench.soak.vitals import read_gauge, read_holds, read_metrics, sleep_and_wake, until_paired, watch_health

_CASES = 160
_OVERLOAD = 2
_ROUND_S = 60
_COUNTERS = {  # of the consumer, which show that its features were at work
    "preemptions": ["num_preemptions_total"],
    "prefix cache hits": ["prefix_cache_hits_total"],
    "reads from a producer": ["nixl_bytes_transferred_count"],
    "prompts that the producers failed": ["nixl_num_failed_transfers_total", "nixl_num_local_prefills_total"],
    "blocks from the host tier": ["kv_offload_recalled_blocks_total"],
    "accepted draft tokens": ["spec_decode_num_accepted_tokens_total"],
}


class Soak:
    def __init__(self, args: argparse.Namespace, servers: Servers) -> None:
        self.ledger = Ledger()
        self._args, self._servers, self._rng = args, servers, random.Random(args.seed)
        self._block_size = block_size_for(args.device)
        self._required = [*TRAITS, *OCCURRENCES, *_COUNTERS]
        self._checkpoints: list[Checkpoint] = []
        self._capacity = self._seconds = 0.0

    async def run(self) -> None:
        async with self._session() as session:
            rounds = asyncio.create_task(self._rounds(session))
            health = asyncio.create_task(watch_health(session, self._servers.consumer, self.ledger))
            done, pending = await asyncio.wait([rounds, health], return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            await asyncio.gather(*done)

    def report(self) -> list[Verdict]:
        """Writes soak.json with what is known so far, and returns the verdicts."""
        args, ledger = self._args, self.ledger
        tolerances = TOLERANCES | (CARD_TOLERANCE if args.whole_card else {})
        verdicts = [Verdict(self._seconds >= 60 * args.minutes, "seconds of traffic", f"{self._seconds:.0f}")]
        verdicts += judge(ledger, self._checkpoints, self._required, tolerances)
        content = {"device": args.device, "seed": args.seed, **self._rates()}
        content |= {"verdicts": [verdict._asdict() for verdict in verdicts], "problems": ledger.problems}
        content |= {"counts": ledger.counts, "longest_s": ledger.longest_s, "checkpoints": self._checkpoints}
        (args.results / "soak.json").write_text(json.dumps(content, indent=1))
        return verdicts

    def _session(self, keep_alive: bool = False) -> aiohttp.ClientSession:
        """Returns a session. Without keep-alive, no idle connection counts as a descriptor or outlives a restart."""
        connector = aiohttp.TCPConnector(limit=0, force_close=not keep_alive)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(self._args.deadline))

    async def _rounds(self, session: aiohttp.ClientSession) -> None:
        args, servers = self._args, self._servers
        faults = Faults(servers, session, self.ledger, args.deadline)
        self._required += faults.names
        traffic = await self._prepare(session)
        round_s = min(_ROUND_S, 60 * args.minutes / 2)
        while len(self._checkpoints) < 2 or self._seconds < 60 * args.minutes:
            async with self._session(keep_alive=True) as clients, asyncio.TaskGroup() as group:
                inflicting = group.create_task(faults.inflict(self._rng, round_s))
                self._seconds += await traffic.offer(clients, _OVERLOAD * self._capacity, inflicting)
            await faults.revive(servers.producer)
            await faults.revive(servers.victim)
            await self._take_checkpoint(session)
            self.report()
            if self.ledger.num_problems[Kind.HANG]:  # each further round would wait for its deadlines too
                return

    async def _prepare(self, session: aiohttp.ClientSession) -> Traffic:
        args, servers = self._args, self._servers
        cases = await settle_cases(session, servers.plain.root, make_cases(self._rng, _CASES, self._block_size))
        servers.plain.stop()
        listed = [
            {"name": each.name, "path": each.path, "body": each.body, "expected": asdict(each.expected)}
            for each in cases
        ]
        (args.results / "cases.json").write_text(json.dumps(listed))
        await asyncio.gather(
            *(self._warm_producer(session, case) for case in cases if case.traits & {"grammar", "echo"})
        )
        traffic = Traffic(servers, self.ledger, cases, args.seed, args.deadline)
        async with self._session(keep_alive=True) as clients:
            self._capacity = await traffic.measure_capacity(clients)
        show(
            "prepared", cases=len(cases), too_close_to_call=_CASES - len(cases), capacity_per_s=round(self._capacity, 1)
        )
        return traffic

    async def _warm_producer(self, session: aiohttp.ClientSession, case: Case) -> None:
        """Sends a case straight to the producer, which gets few, since some threads start only at their first use."""
        async with session.post(
            self._servers.producer.root + case.path, json=case.body, raise_for_status=True
        ) as response:
            await response.read()

    async def _take_checkpoint(self, session: aiohttp.ClientSession) -> None:
        servers, counts = self._servers, self.ledger.counts
        await self._pair(session)
        checkpoint = {server.name: await read_holds(session, server) for server in servers.soaked}
        checkpoint["consumer"]["partial_files"] = len(list(servers.states.glob(".*.partial")))
        for unread in servers.states.glob("*.safetensors"):
            unread.unlink()
        for server in (servers.consumer, servers.producer):  # only now, since it could free what was wrongly held
            await sleep_and_wake(session, server)
        await self._pair(session)
        for server in (servers.consumer, servers.producer):
            checkpoint[server.name] |= await read_gauge(session, server)
        self._checkpoints.append(checkpoint)
        metrics = await read_metrics(session, servers.consumer)
        for name, series in _COUNTERS.items():
            counts[name] = round(sum(metrics[each] for each in series))
        progress = {"traffic_s": round(self._seconds), "problems": self.ledger.num_problems.total()}
        gauges = {name: value for name, value in checkpoint["consumer"].items() if name.endswith("_mb")}
        show("round", number=len(self._checkpoints), **progress, **self._rates(), **gauges)

    async def _pair(self, session: aiohttp.ClientSession) -> None:
        with self.ledger.watching("reading from both producers again"):
            async with asyncio.timeout(self._args.deadline):
                await until_paired(session, self._servers, self._block_size)

    def _rates(self) -> dict[str, float]:
        offered = self.ledger.counts["offered"] / self._seconds if self._seconds else 0
        return {"capacity_per_s": round(self._capacity, 1), "offered_per_s": round(offered, 1)}
