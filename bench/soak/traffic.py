"""The consumer's traffic: what one client does with a case, well or badly, and the rate at which clients arrive.

Whatever a client receives is compared with the expected answer.
"""

import asyncio
import json
import random
import time
from contextlib import closing
from pathlib import Path

import aiohttp
from safetensors import SafetensorError, safe_open

from bench.soak.answers import Answer, Json, compare, is_busy, read_answer
from bench.soak.cases import Case
from bench.soak.ledger import Kind, Ledger, Problem
from bench.soak.servers import CLIENT_TIMEOUT_S, QUEUE, Servers
from bench.soak.wire import MALFORMED, Wire, request_bytes

NUM_CLIENTS = QUEUE // 2  # enough to fill every row, and too few to fill the queue
_CAPACITY_S = 6
# The methods of Client, each with its percentage of the clients.
BEHAVIOURS = {
    "behave": 73,
    "route": 3,
    "leave_early": 6,
    "leave_midway": 6,
    "pause_reading": 3,
    "stop_reading": 2,
    "send_malformed": 7,
}
OCCURRENCES = (
    "streamed",
    "not streamed",
    "hidden states checked",
    "503 for a full queue",
    "aborted by an operator",
    "handed over as by a router",
    "lease abandoned",
    "left while sending",
    "left while waiting",
    "left in mid-stream",
    "stopped reading, and went on",
    "stopped reading for good",
    *MALFORMED,
)


class Client:
    def __init__(
        self, servers: Servers, session: aiohttp.ClientSession, ledger: Ledger, case: Case, rng: random.Random
    ) -> None:
        self._servers, self._session, self._ledger, self._case, self._rng = servers, session, ledger, case, rng
        self._counts, self._port, self._mark = ledger.counts, servers.consumer.port, ledger.mark()
        self._saves = rng.random() < 0.1
        self.extra: Json = {"stream": rng.random() < 0.6, "kv_transfer_params": {"save_hidden_states": self._saves}}
        if rng.random() < 0.4:  # so that the prompt is in no cache, though the case has come before
            self.extra["cache_salt"] = f"{rng.getrandbits(64):x}"

    async def behave(self) -> bool:
        """Sends the case and reads its whole reply. Returns whether it was served."""
        case = self._case
        async with self._session.post(self._servers.consumer.root + case.path, json=case.body | self.extra) as response:
            answer = self._judge(response.status, await response.read(), is_whole=True)
        if not answer:
            return False
        if any(choice.finish_reason == "abort" for choice in answer.choices.values()):
            self._counts["aborted by an operator"] += 1
            return True
        self._counts.update([*case.traits, "streamed" if self.extra["stream"] else "not streamed"])
        if self._saves:
            self._check_states(Path(answer.kv_transfer_params["hidden_states_path"]))
        return True

    async def route(self) -> None:
        """Acts as a router, and sometimes omits the decode request. The case must be a completion."""
        case = self._case
        prefill_fields = {"stream": False, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        url = self._servers.producer.root + case.path
        async with self._session.post(url, json=case.body | self.extra | prefill_fields) as response:
            _require_success(response.status, body := await response.read())
        self.extra["kv_transfer_params"] |= read_answer(body, is_stream=False).kv_transfer_params
        if self._rng.random() < 0.25:
            self._counts["lease abandoned"] += 1
        else:
            self._counts.update(["handed over as by a router"] * await self.behave())

    async def leave_early(self) -> None:
        data, rng = self._request(), self._rng
        with closing(self._wire()) as wire:
            if rng.random() < 0.3:
                if rng.random() < 0.5:  # the server answers this before any handler runs
                    data = data.replace(b"1.0\r\n", b"1.1\r\nHost: x\r\nExpect: 100-continue\r\n", 1)
                await wire.send(self._port, data[: rng.randrange(len(data))])
                self._counts["left while sending"] += 1
                return
            await wire.send(self._port, data)
            await wire.read_for(10 ** rng.uniform(-3.5, 0.5))  # from before it is parsed to the end of a long queue
        status, body = wire.reply()
        if body and self.extra["stream"]:
            self._judge(status, body, is_whole=False)
        self._counts["left while waiting"] += not body

    async def leave_midway(self) -> None:
        self.extra["stream"] = True
        with closing(self._wire()) as wire:
            await wire.send(self._port, self._request())
            await wire.read_until(b"data: ", self._rng.randint(1, 12))
        if answer := self._judge(*wire.reply(), is_whole=False):
            self._counts["left in mid-stream"] += not all(choice.finish_reason for choice in answer.choices.values())

    async def pause_reading(self) -> None:
        await self._read_after(self._rng.uniform(0.1, CLIENT_TIMEOUT_S / 4), "stopped reading, and went on")

    async def stop_reading(self) -> None:
        await self._read_after(CLIENT_TIMEOUT_S + 2, "stopped reading for good")

    async def send_malformed(self) -> None:
        spoil, statuses = MALFORMED[name := self._rng.choice(list(MALFORMED))]
        with closing(Wire()) as wire:
            await wire.send(self._port, data := spoil(self._case, self._rng))
            await wire.read_until()
        if not is_busy(*(reply := wire.reply())):
            if reply[0] not in statuses:
                raise Problem(Kind.SURPRISE, f"{name}, ending in {data[-200:]!r}, got {reply!r:.500}")
            self._counts[name] += 1

    async def _read_after(self, seconds: float, name: str) -> None:
        self.extra["stream"] = True
        with closing(Wire()) as wire:
            wire.set_buffer(2**13)
            await wire.send(self._port, self._request())
            await wire.read_until(b"data: ")
            if wire.reply()[0] == 200:
                await asyncio.sleep(seconds)
                wire.set_buffer(2**20)
                await wire.read_until()
        was_cut_off = wire.was_reset and seconds > CLIENT_TIMEOUT_S
        if self._judge(*wire.reply(), is_whole=not was_cut_off):
            self._counts.update([name, *["cut off for not reading"] * was_cut_off])

    def _request(self) -> bytes:
        return request_bytes(self._case.path, json.dumps(self._case.body | self.extra).encode())

    def _wire(self) -> Wire:
        wire = Wire()
        if self._rng.random() < 0.5:
            wire.end_with_reset()
        return wire

    def _judge(self, status: int, body: bytes, is_whole: bool) -> Answer | None:
        """Checks a reply and returns its answer, or None if the server was busy."""
        if is_busy(status, body):
            self._counts["503 for a full queue"] += 1
            return None
        _require_success(status, body)
        answer, may_abort = read_answer(body, self.extra["stream"]), self._ledger.has_aborted_since(self._mark)
        compare(answer, self._case.expected, self._case.body.get("stop", ""), is_whole=is_whole, may_abort=may_abort)
        self._counts["answers compared"] += 1
        return answer

    def _check_states(self, path: Path) -> None:
        try:
            with safe_open(path, "np") as file:
                states, tokens = file.get_tensor("hidden_states"), file.get_tensor("token_ids")
        except SafetensorError as error:
            raise Problem(Kind.WRONG_TEXT, f"its hidden states cannot be read: {error}") from None
        path.unlink()
        earlier = self._case.states = states if self._case.states is None else self._case.states
        if len(states) != len(tokens) or states.shape != earlier.shape or not abs(states - earlier).max() < 1e-3:
            raise Problem(Kind.WRONG_TEXT, "its hidden states are not those that it had the first time")
        self._counts["hidden states checked"] += 1


def _require_success(status: int, body: bytes) -> None:
    if is_busy(status, body) or status != 200:
        raise Problem(Kind.SURPRISE, f"a good request got {status} {body[:500]!r}")


class Traffic:
    def __init__(self, servers: Servers, ledger: Ledger, cases: list[Case], seed: int, deadline_s: float) -> None:
        self._servers, self._ledger, self._cases, self._deadline_s = servers, ledger, cases, deadline_s
        bulky = [case for case in cases if "echo" in case.traits]
        long = [case for case in cases if case.traits >= {"completion", "long prompt"} and "echo" not in case.traits]
        self._favourites = {"pause_reading": cases + bulky * 8, "stop_reading": bulky or cases, "route": long}
        self._rng = random.Random(seed)

    async def measure_capacity(self, session: aiohttp.ClientSession) -> float:
        """Returns the requests served a second. It omits the first and last, around which the server is not full."""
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
        """Starts `rate` well-behaved clients a second, and the others on top, in an open loop until `until` is done.

        Returns the seconds that the loop ran, once all its clients have ended.
        """
        rng, visits = self._rng, set[asyncio.Task[bool]]()
        started = due = time.monotonic()
        while not until.done():
            await asyncio.sleep(due - time.monotonic())
            while due <= time.monotonic():  # a late client catches up, so that a busy machine does not lower the rate
                [behaviour] = rng.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
                case = rng.choice(self._favourites.get(behaviour, self._cases))
                visits.add(visit := asyncio.create_task(self.visit(session, case, behaviour)))
                visit.add_done_callback(visits.discard)
                if behaviour == "behave":
                    self._ledger.counts["offered"] += 1
                    due += rng.expovariate(rate)
        seconds = time.monotonic() - started
        await asyncio.gather(*visits)
        return seconds

    async def visit(self, session: aiohttp.ClientSession, case: Case, behaviour: str) -> bool:
        client = Client(self._servers, session, self._ledger, case, random.Random(self._rng.getrandbits(64)))
        with self._ledger.watching("request", f"{case.name}, {behaviour}, {client.extra}"):
            async with asyncio.timeout(self._deadline_s):
                return bool(await getattr(client, behaviour)())
        return False
