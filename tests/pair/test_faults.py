"""Seeded requests to a pair of processes, while each of them is killed and stopped and clients leave."""

import asyncio
import collections
import json
import random
import signal
import time

import aiohttp
import pytest

from tests.checkpoints import random_tokens
from tests.pair.router import PATH, ask, port_of, prefill_body, wait_until_quiet

REQUESTS, CLIENTS, NEW_TOKENS = 200, 8, 5
PATIENCE_S = 30
PEER_TIMEOUT_S, LEASE_S = 1.5, 2
BRIEF_S, LONG_S = 0.4, 2.5  # of a stop: under both of those, and over both
STYLES = {"direct": 34, "routed": 34, "no decode request": 4} | dict.fromkeys(
    ["leaves the prefill request", "leaves the decode request", "leaves before a token", "leaves mid-stream"], 7
)
FAULTS = [(role, stop_s) for role in ("producer", "consumer") for stop_s in (None, BRIEF_S, LONG_S)]


@pytest.fixture(scope="module")
def cases(reference):
    """Prompts of 2 to 8 blocks, many of which begin alike, and their right answers."""
    rng = random.Random(0)
    prompts = [
        random_tokens(rng.choice([0, 16, 40]), n % 4) + random_tokens(rng.randint(20, 85), 10 + n) for n in range(50)
    ]
    return [(prompt, reference.greedy(prompt, NEW_TOKENS)) for prompt in prompts]


class Node:
    """A server that is started again whenever it has died, as a supervisor would do."""

    def __init__(self, spawn):
        self._spawn, self.server = spawn, spawn(0)
        self.deaths = []  # signals
        self._turn = asyncio.Lock()

    async def revive(self):
        async with self._turn:
            if self.server.process.poll() is not None:
                self.deaths.append(-self.server.process.returncode)
                self.server = await asyncio.to_thread(self._spawn, port_of(self.server))

    async def has_died(self, server):
        """Its connections end a moment before the process does."""
        await asyncio.to_thread(server.process.wait, 10)


class Run:
    def __init__(self, session, producer, consumer, reads_stall):
        self.reads_stall = reads_stall
        self.session, self.nodes = session, {"producer": producer, "consumer": consumer}
        self.producer, self.consumer = producer, consumer
        self.seen = collections.Counter()
        self.longest_s = 0

    async def request(self, style, prompt, expected, delay_s):
        body = ask(prompt, NEW_TOKENS, stream=True)
        if style == "leaves the prefill request":
            await self.leave(self.send_prefill_request(body), delay_s)
            return
        if style in ("routed", "no decode request", "leaves the decode request"):
            body |= await self.send_prefill_request(body)
        if style in ("leaves the decode request", "leaves before a token"):
            await self.leave(self.stream(body), delay_s)
        elif style == "leaves mid-stream":
            got = await self.stream(body | {"max_tokens": 100}, enough=1)
            assert got[:NEW_TOKENS] == expected[: len(got)]
        elif style != "no decode request":
            assert await self.stream(body) == expected
            self.seen["right"] += 1

    async def leave(self, call, delay_s):
        try:
            await asyncio.wait_for(call, delay_s)
        except TimeoutError:
            self.seen["left"] += 1

    async def send_prefill_request(self, body):
        server = self.producer.server
        try:
            async with self.session.post(server.url + PATH, json=prefill_body(body), raise_for_status=True) as response:
                return {"kv_transfer_params": (await response.json())["kv_transfer_params"]}
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
            await self.producer.has_died(server)
            return {}

    async def stream(self, body, enough=10**6):
        """The consumer may fail a request only by being killed, and then it is sent again."""
        while True:
            server, got = self.consumer.server, []
            try:
                async with self.session.post(server.url + PATH, json=body, raise_for_status=True) as response:
                    async for line in response.content:
                        if line.startswith(b"data: {"):
                            got += json.loads(line[6:])["choices"][0]["token_ids"]
                        if len(got) >= enough:
                            break
                return got
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                await self.consumer.has_died(server)
                assert server.process.returncode == -signal.SIGKILL
                await asyncio.shield(self.consumer.revive())

    async def inflict(self, role, stop_s):
        node, consumer = self.nodes[role], self.consumer.server
        await node.revive()
        await self.until_leases_wait()
        if stop_s is None:
            if role == "consumer":
                await self.count_reads()
            node.server.process.kill()
            await node.has_died(node.server)
            await node.revive()
            return
        node.server.process.send_signal(signal.SIGSTOP)
        if self.reads_stall and role == "producer":
            await self.catch_a_read(node.server.process)
        await asyncio.sleep(stop_s)
        if role == "producer":
            self.seen["quarantined"] += (await asyncio.to_thread(consumer.metrics))["nixl_quarantined_blocks"]
        node.server.process.send_signal(signal.SIGCONT)

    async def catch_a_read(self, stopped):
        """Lets the producer go on and stops it again, until that happens in the middle of a read."""
        for _ in range(30):
            await asyncio.sleep(0.1)
            metrics = await asyncio.to_thread(self.consumer.server.metrics)
            if metrics["num_requests_kv_fetch_by_stage in_progress"]:
                return
            stopped.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.01)
            stopped.send_signal(signal.SIGSTOP)

    async def until_leases_wait(self):
        """So that a fault finds reads about to begin."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            if (await asyncio.to_thread(self.consumer.server.metrics))["num_requests_waiting_by_reason capacity"] > 1:
                return

    async def count_reads(self):
        metrics = await asyncio.to_thread(self.consumer.server.metrics)
        self.seen["reads"] += metrics["nixl_bytes_transferred_count"]
        self.seen["failed reads"] += metrics["nixl_num_failed_transfers_total"]

    async def play(self, rng, cases):
        styles = rng.choices(list(STYLES), list(STYLES.values()), k=REQUESTS)
        script = collections.deque(
            (style, *rng.choice(cases), rng.choice([0.002, 0.01, 0.03, 0.1])) for style in styles
        )
        faults = FAULTS + [("producer", LONG_S)] * self.reads_stall  # a second try to catch a read
        faults, gap = rng.sample(faults, len(faults)), REQUESTS // (len(faults) + 1)
        allowed = asyncio.Semaphore(2 * gap)  # so that the requests are not used up while a server restarts

        async def client():
            while await allowed.acquire() and script:
                request, started = script.popleft(), time.monotonic()
                await asyncio.wait_for(self.request(*request), PATIENCE_S)
                self.longest_s = max(self.longest_s, time.monotonic() - started)

        async def saboteur():
            for number, fault in enumerate(faults, 1):
                while len(script) > REQUESTS - number * gap:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                await self.inflict(*fault)
                for _ in range(gap):
                    allowed.release()

        async def supervisor():
            while script:
                await self.producer.revive()
                await asyncio.sleep(0.1)

        async with asyncio.TaskGroup() as tasks:
            for work in [saboteur(), supervisor(), *(client() for _ in range(CLIENTS))]:
                tasks.create_task(work)
        await self.producer.revive()
        await self.count_reads()


@pytest.mark.parametrize(("transport", "seed"), [(None, 1), ("tcp", 2)])
def test_every_request_that_stays_ends_right_and_no_page_is_left_held(spawn, cases, device, transport, seed):
    common = {"device": device, "kv_peer_timeout": PEER_TIMEOUT_S, "max_num_batched_tokens": 128}
    common["transport"] = transport and transport + ",cuda_copy" * (device == "cuda")
    producer = Node(
        lambda port: spawn(
            port=port, kv_role="producer", kv_lease_duration=LEASE_S, num_gpu_blocks_override=28, **common
        )
    )
    sizes = {"num_gpu_blocks_override": 40, "max_num_seqs": 2, "remote_prefill_min_tokens": 16}
    consumer = Node(lambda port: spawn(port=port, prefill_peer=producer.server.url, **sizes, **common))

    async def main():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
            await (run := Run(session, producer, consumer, bool(transport))).play(random.Random(seed), cases)
        return run

    run = asyncio.run(main())
    wait_until_quiet(producer.server, consumer.server)
    print(f"{dict(run.seen)}; deaths: {producer.deaths}, {consumer.deaths}; longest request {run.longest_s:.1f} s")
    assert run.seen["right"] > REQUESTS / 2 and run.seen["reads"] > REQUESTS / 8
    assert run.seen["failed reads"] and run.seen["left"]
    by_ucx = [signal.SIGABRT] if transport else []
    assert [death for death in producer.deaths if death not in by_ucx] == consumer.deaths == [signal.SIGKILL]
    assert run.seen["quarantined"] or transport is None
