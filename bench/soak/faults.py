"""What operators and failing machines do to the servers. A round has each fault once, in four lanes side by side."""

import asyncio
import random
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import aiohttp

from bench.harness.servers import Server
from bench.soak.answers import Json, is_busy
from bench.soak.ledger import Kind, Ledger, Problem
from bench.soak.servers import ADAPTERS, PEER_TIMEOUT_S, Servers
from bench.soak.vitals import read_metrics

Fault = Callable[[random.Random], Awaitable[None]]

_BUSY_LOOK_S = 5  # the longest wait for a moment at which a peer holds pages


class Faults:
    def __init__(self, servers: Servers, session: aiohttp.ClientSession, ledger: Ledger, deadline_s: float) -> None:
        self._servers, self._session, self._ledger, self._deadline_s = servers, session, ledger, deadline_s
        consumer, producer, victim = servers.soaked
        controls: dict[str, Fault] = {
            f"sleep {level}, {mode}": partial(self._sleep, consumer, level, mode)
            for level in range(3)
            for mode in ("keep", "wait", "abort")
        }
        controls |= {"pause": partial(self._pause, consumer), "abort all": self._abort, "new weights": self._update}
        on_producer: dict[str, Fault] = {
            f"producer sleeps {level}": partial(self._sleep, producer, level, "keep") for level in range(3)
        }
        on_producer["producer stopped briefly"] = partial(self._freeze, producer, PEER_TIMEOUT_S / 4)
        on_producer["producer stopped until given up"] = partial(self._freeze, producer, PEER_TIMEOUT_S * 2)
        self._lanes: list[tuple[Server, dict[str, Fault]]] = [
            (consumer, controls),
            (consumer, {"profile": self._profile, "cache reset": self._reset, "adapter reloaded": self._reload}),
            (producer, on_producer),
            (victim, {"peer killed": partial(self._kill, victim)}),
        ]
        self.names = [name for _, lane in self._lanes for name in lane]

    async def inflict(self, rng: random.Random, seconds: float) -> None:
        """Causes each fault once, at a random moment. Returns after `seconds`, or later if a fault lasts longer."""
        lanes = [self._lane(server, lane, random.Random(rng.getrandbits(64)), seconds) for server, lane in self._lanes]
        await asyncio.gather(asyncio.sleep(seconds), *lanes)

    async def revive(self, server: Server) -> None:
        if not server.pids():
            self._ledger.problem(Kind.EXIT, server.log_tail())
            with self._ledger.watching("restart", server.name):
                await self._restart(server)

    async def _lane(self, server: Server, lane: dict[str, Fault], rng: random.Random, seconds: float) -> None:
        started = time.monotonic()
        moments = sorted(rng.uniform(0, 0.8 * seconds) for _ in lane)
        for moment, name in zip(moments, rng.sample(list(lane), len(lane)), strict=True):
            await asyncio.sleep(started + moment - time.monotonic())
            if server is not self._servers.consumer:
                await self.revive(server)
            with self._ledger.watching(name):
                await lane[name](rng)
                self._ledger.counts[name] += 1

    async def _post(self, server: Server, path: str, body: Json | None = None) -> aiohttp.ClientResponse:
        async with self._session.post(server.root + path, json=body or {}) as response:
            if is_busy(response.status, text := await response.read()) or response.status != 200:
                raise Problem(Kind.SURPRISE, f"{path} got {response.status} {text[:500]!r}")
            return response

    async def _sleep(self, server: Server, level: int, mode: str, rng: random.Random) -> None:
        try:
            with self._ledger.aborting() if mode == "abort" else nullcontext():
                await self._post(server, "/sleep", {"level": level, "mode": mode})
            await asyncio.sleep(rng.uniform(0, 0.6))
            if rng.random() < 0.3:
                await self._post(server, "/wake_up", {"tags": [rng.choice(["weights", "kv_cache"])]})
        finally:
            reply = await (await self._post(server, "/wake_up")).json()
        if reply["status"] != "awake":
            raise Problem(Kind.SURPRISE, f"the wake answered {reply}")

    async def _pause(self, server: Server, rng: random.Random) -> None:
        await self._post(server, "/pause", {"clear_cache": rng.random() < 0.5})
        await asyncio.sleep(rng.uniform(0, 0.6))
        await self._post(server, "/resume")

    async def _abort(self, rng: random.Random) -> None:
        with self._ledger.aborting():
            await self._post(self._servers.consumer, "/abort_requests")

    async def _update(self, rng: random.Random) -> None:
        """Loads the same weights under the same version, so that expected answers and peers stay valid."""
        body = {"model_path": str(self._servers.checkpoint), "weight_version": "default"}
        await self._post(self._servers.consumer, "/update_weights_from_disk", body)

    async def _reset(self, rng: random.Random) -> None:
        body = {flag: rng.random() < 0.5 for flag in ("reset_running_requests", "reset_external")}
        await self._post(self._servers.consumer, "/reset_prefix_cache", body)

    async def _reload(self, rng: random.Random) -> None:
        name = rng.choice(ADAPTERS)
        body = {"lora_name": name, "lora_path": str(self._servers.scratch / name), "load_inplace": True}
        await self._post(self._servers.consumer, "/v1/load_lora_adapter", body)

    async def _profile(self, rng: random.Random) -> None:
        path = f"/profile?steps={rng.randint(2, 20)}&seconds={self._deadline_s / 2}"
        report = await (await self._post(self._servers.consumer, path)).json()
        if not report["steps"]:
            raise Problem(Kind.SURPRISE, f"it recorded no step: {report}")
        await asyncio.to_thread(Path(report["trace"]).unlink)

    async def _until_holding(self, server: Server) -> None:
        deadline = time.monotonic() + _BUSY_LOOK_S
        while time.monotonic() < deadline and not (await read_metrics(self._session, server))["kv_cache_usage_perc"]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _freeze(self, server: Server, seconds: float, rng: random.Random) -> None:
        await self._until_holding(server)
        server.send(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            server.send(signal.SIGCONT)

    async def _kill(self, server: Server, rng: random.Random) -> None:
        await self._until_holding(server)
        if rng.random() < 0.5:  # requests and reads pile up on it first
            server.send(signal.SIGSTOP)
            await asyncio.sleep(PEER_TIMEOUT_S / 4)
        server.send(signal.SIGKILL)
        await self._restart(server)

    async def _restart(self, server: Server) -> None:
        async with asyncio.timeout(self._deadline_s):
            while server.pids():  # noqa: ASYNC110 (`stop` would wait for this too, but hold up the traffic)
                await asyncio.sleep(0.1)
        server.stop()
        server.launch()
        await asyncio.to_thread(server.wait_for_answer, self._deadline_s)
