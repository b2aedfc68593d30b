"""Sends clients at the consumer: as fast as it serves them, to learn its capacity, or at a set rate."""

import asyncio
import random
import time

import aiohttp

from bench.soak.cases import Case
from bench.soak.clients import MANNERS, Client
from bench.soak.ledger import Ledger
from bench.soak.servers import QUEUE, Servers

NUM_CLIENTS = QUEUE // 2  # enough to fill every row, and too few to fill the queue
_CAPACITY_S = 6


class Traffic:
    def __init__(self, servers: Servers, ledger: Ledger, cases: list[Case], seed: int, deadline_s: float) -> None:
        self._servers, self._ledger, self._cases, self._deadline_s = servers, ledger, cases, deadline_s
        bulky = [case for case in cases if "echo" in case.traits]
        long = [case for case in cases if case.traits >= {"completion", "long prompt"} and "echo" not in case.traits]
        self._favourites = {"dawdle": cases + bulky * 8, "go_deaf": bulky or cases, "route": long}
        self._rng = random.Random(seed)

    async def measure_capacity(self, session: aiohttp.ClientSession) -> float:
        """Requests a second. The first and the last ones are left out, since the server is not full around them."""
        ends: list[float] = []

        def has_enough() -> bool:
            return len(ends) >= 4 * NUM_CLIENTS and ends[-1] > ends[NUM_CLIENTS] + _CAPACITY_S

        async def client() -> None:
            while not has_enough():
                is_served = await self.visit(session, self._rng.choice(self._cases), "behave")
                if is_served and not has_enough():
                    ends.append(time.monotonic())

        async with asyncio.timeout(_CAPACITY_S + 3 * self._deadline_s):
            await asyncio.gather(*(client() for _ in range(NUM_CLIENTS)))
        return (len(ends) - 1 - NUM_CLIENTS) / (ends[-1] - ends[NUM_CLIENTS])

    async def offer(self, session: aiohttp.ClientSession, rate: float, until: asyncio.Task[None]) -> float:
        """An open loop of `rate` whole requests a second, and the others on top. Returns its seconds, once all end."""
        rng, visits = self._rng, set[asyncio.Task[bool]]()
        started = due = time.monotonic()
        while not until.done():
            await asyncio.sleep(due - time.monotonic())
            while due <= time.monotonic():  # a late client catches up, so that a busy machine does not lower the rate
                [manner] = rng.choices(list(MANNERS), list(MANNERS.values()))
                case = rng.choice(self._favourites.get(manner, self._cases))
                visits.add(visit := asyncio.create_task(self.visit(session, case, manner)))
                visit.add_done_callback(visits.discard)
                if manner == "behave":
                    self._ledger.counts["offered"] += 1
                    due += rng.expovariate(rate)
        seconds = time.monotonic() - started
        await asyncio.gather(*visits)
        return seconds

    async def visit(self, session: aiohttp.ClientSession, case: Case, manner: str) -> bool:
        client = Client(self._servers, session, self._ledger, case, random.Random(self._rng.getrandbits(64)))
        with self._ledger.watching("request", f"{case.name}, {manner}, {client.extra}"):
            async with asyncio.timeout(self._deadline_s):
                return bool(await getattr(client, manner)())
        return False
