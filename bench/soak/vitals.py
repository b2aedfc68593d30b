"""Observes the servers: their health while they work, what they hold at rest, and their logs."""

import asyncio
import re
import time
import uuid

import aiohttp

from bench.harness.calls import parse_metrics
from bench.harness.servers import Server
from bench.soak.cases import COMPLETIONS
from bench.soak.ledger import Kind, Ledger, Problem
from bench.soak.servers import Servers

Vitals = dict[str, float]

HOLDS = (
    "kv_cache_usage_perc",
    "nixl_leased_blocks",
    "nixl_quarantined_blocks",
    "hidden_states_pool_usage_perc",
    "num_requests_running",
    "num_requests_waiting",
)
_RELEASE_S = 20  # well over a lease's duration
_ALARMING = re.compile(
    r"Traceback \(most recent|Exception ignored|never retrieved|never awaited|destroyed but it is pending"
    r"|Fatal Python error|Caught signal|terminate called"
)


async def read_metrics(session: aiohttp.ClientSession, server: Server) -> Vitals:
    async with session.get(f"{server.root}/metrics", raise_for_status=True) as response:
        return parse_metrics(await response.text())


async def watch_health(session: aiohttp.ClientSession, server: Server, ledger: Ledger) -> None:
    """Checks /health twice a second, and returns only if the server is gone."""
    while server.pids():
        with ledger.watching("health"):
            async with session.get(f"{server.root}/health") as response:
                if response.status != 200:
                    raise Problem(Kind.SERVER_ERROR, f"{response.status} {await response.text()}")
        await asyncio.sleep(0.5)
    ledger.problem(Kind.EXIT, server.log_tail())


async def until_paired(session: aiohttp.ClientSession, servers: Servers, block_size: int) -> None:
    """Returns once the consumer has read KV from each producer, so that it has the same links at each checkpoint."""
    unread = {servers.producer, servers.victim}

    async def counts() -> tuple[float, dict[Server, float]]:
        prefilled = {server: (await read_metrics(session, server))["prompt_tokens_total"] for server in unread}
        return (await read_metrics(session, servers.consumer))["nixl_bytes_transferred_count"], prefilled

    while unread:
        body = {"prompt": uuid.uuid4().hex * (block_size // 4), "kv_transfer_params": {"save_hidden_states": False}}
        reads, prefilled = await counts()
        async with session.post(servers.consumer.root + COMPLETIONS, json=body, raise_for_status=True) as response:
            await response.read()
        if (now := await counts())[0] > reads:
            unread -= {server for server in unread if now[1][server] > prefilled[server]}


async def read_holds(session: aiohttp.ClientSession, server: Server) -> Vitals:
    """Returns the metrics of what the server still holds, after giving its leases time to expire."""
    deadline = time.monotonic() + _RELEASE_S
    while True:
        metrics = await read_metrics(session, server)
        if not any(metrics[name] for name in HOLDS) or time.monotonic() > deadline:
            return {name: metrics[name] for name in HOLDS}
        await asyncio.sleep(0.5)


async def sleep_and_wake(session: aiohttp.ClientSession, server: Server) -> None:
    """Runs a level 1 sleep, since the last sleep decides whether a server holds a host copy of its weights."""
    for path in ("/sleep?level=1", "/wake_up"):
        async with session.post(server.root + path, raise_for_status=True) as response:
            await response.read()


async def read_gauge(session: aiohttp.ClientSession, server: Server) -> Vitals:
    await asyncio.sleep(0.5)  # for the connections that have just been closed
    async with session.get(f"{server.root}/gauge", raise_for_status=True) as response:
        return dict(await response.json())


def scan_log(server: Server, ledger: Ledger) -> None:
    text = server.log.read_text(errors="replace") if server.log.exists() else ""
    for found in _ALARMING.finditer(text):
        ledger.problem(Kind.TRACEBACK, f"{server.log}: {text[max(found.start() - 200, 0) : found.start() + 1500]}")
