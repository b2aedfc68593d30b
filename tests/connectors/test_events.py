"""KV events, read over real sockets."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import msgspec
import pytest
import zmq

from monoserve.connectors.events.publisher import Publisher
from monoserve.connectors.events.wire import Config
from monoserve.core.cache import CacheChange
from tests.checkpoints import random_tokens
from tests.connectors.states import UNSAVED
from tests.connectors.subscriber import EVENTS, Subscriber, actual_caches
from tests.pair.router import PATH, ask, tokens, wait_until_quiet
from tests.servers import thread_server, wait_until

TIER = {"kv_offload_gb": 40 * 8192 / 2**30}


def test_the_form_of_each_event(start, stack):
    server, prompt = start(kv_events_config=EVENTS, num_gpu_blocks_override=3), random_tokens(40)
    subscriber = Subscriber(server, stack)
    tokens(server, ask(prompt[:17], 1, cache_salt="salt"))
    tokens(server, ask(prompt, 1, cache_salt="salt"))
    tokens(server, ask([1] * 17, 1))
    server.post("/reset_prefix_cache")
    subscriber.catch_up()
    first, second, removed, unsalted, cleared = subscriber.events
    [a], [b] = first["block_hashes"], second["block_hashes"]
    assert 2**32 < min(a, b) <= max(a, b) < 2**64
    common = {"type": "BlockStored", "block_size": 16, "lora_id": None, "lora_name": None, "medium": "GPU"}
    common |= {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
    assert first == common | {
        "block_hashes": [a],
        "parent_block_hash": None,
        "token_ids": prompt[:16],
        "extra_keys": [["salt"]],
    }
    assert second == common | {
        "block_hashes": [b],
        "parent_block_hash": a,
        "token_ids": prompt[16:32],
        "extra_keys": [None],
    }
    assert removed == {"type": "BlockRemoved", "block_hashes": [b], "medium": "GPU", "group_idx": 0}
    assert unsalted["extra_keys"] == [None] and cleared == {"type": "AllBlocksCleared"}


@pytest.mark.parametrize(("seed", "tier"), [(0, {}), (1, TIER)], ids=["pool", "both tiers"])
def test_a_subscriber_agrees_with_the_server_after_a_random_workload(start, stack, folder, trained, seed, tier):
    """Saved requests and prompt logprobs compute blocks that the cache has already, which is the hard case."""
    saving = {"hidden_states_dir": str(folder), "hidden_states_layers": 1}
    server = start(kv_events_config=EVENTS, num_gpu_blocks_override=24, max_num_batched_tokens=48, **saving, **tier)
    subscriber, rng, seen = Subscriber(server, stack), random.Random(seed), []
    calls = [
        [("/sleep?level=1", b""), ("/wake_up", b"")],
        [("/reset_prefix_cache", b"")],
        [("/reset_prefix_cache?reset_external=true", b"")],
        [("/update_weights_from_disk", {"model_path": str(trained)})],
    ]

    def make_body():
        prompt = random_tokens(rng.choice([16, 48, 70]), rng.randrange(3)) + random_tokens(
            rng.choice([0, 9, 48]), rng.randrange(5)
        )
        fields = rng.choice([{}, UNSAVED, UNSAVED, UNSAVED | {"n": 2}, UNSAVED | {"prompt_logprobs": 0}])
        return ask(prompt, rng.choice([1, 10, 20]), cache_salt=rng.choice(["", "", "a"]), **fields)

    def send(body):
        for choice in server.post(PATH, body)["choices"]:
            seen.append((body["cache_salt"], body["prompt"] + choice["token_ids"]))

    for call in [[], *rng.sample(calls, len(calls)), []]:
        with ThreadPoolExecutor(6) as threads:
            sent = [threads.submit(send, make_body()) for _ in range(24)]
            sent[8].result()
            for path, body in call:
                server.post(path, body)
            for each in sent:
                each.result()
                subscriber.read()
        wait_until_quiet(server)
        wait_until(lambda: subscriber.catch_up() == actual_caches(server, seen))
    assert all(subscriber.caches[medium] for medium in ("GPU", "CPU")[: 1 + bool(tier)])
    assert len(subscriber.counts) == (5 if tier else 3)
    late = Subscriber(server, stack)
    wait_until(lambda: late.catch_up() == subscriber.catch_up())

    # What the subscriber predicts is what a client gets.
    for salt, sequence in rng.sample(seen, 12):
        known, count = set.union(*subscriber.catch_up().values()), 0
        while (*filter(None, [salt]), *sequence[: count + 16]) in known and count + 16 <= len(sequence):
            count += 16
        reply = server.post(PATH, ask([*sequence[:count], 0], 1, cache_salt=salt, **UNSAVED))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == count


def test_a_sleep_removes_the_pools_blocks_alone(start, stack):
    server = start(kv_events_config=EVENTS, **TIER)
    subscriber = Subscriber(server, stack)
    tokens(server, ask(random_tokens(50), 1))
    before = subscriber.catch_up()
    server.post("/sleep?level=1")
    assert subscriber.catch_up() == {"GPU": set(), "CPU": before["GPU"]} and len(before["GPU"]) == 3


def test_replay_has_the_last_batches_and_ignores_nonsense(start, stack):
    server = start(kv_events_config=EVENTS | {"buffer_steps": 1100})
    subscriber = Subscriber(server, stack)
    for _ in range(1120):  # more than the 1,000 at which a ZMQ socket drops by default
        server.post("/reset_prefix_cache")
    with zmq.Context() as context, context.socket(zmq.DEALER) as rude:
        rude.connect(subscriber.source["replay_endpoint"])
        for frames in ([b""], [b"", b"1"], [b"a", b"b", b"c"], [b"", bytes(8)]):  # and it never reads
            rude.send_multipart(frames)
        for first, expected in ((0, range(20, 1120)), (1118, [1118, 1119]), (2**64 - 1, [])):
            assert [int.from_bytes(frames[1], "big") for frames in subscriber.replay(first)] == list(expected)


def test_a_subscriber_that_does_not_read_is_dropped_from_and_catches_up(start, stack, tmp_path):
    config = EVENTS | {"hwm": 1, "endpoint": f"ipc://{tmp_path}/events"}
    server = start(kv_events_config=config, max_num_batched_tokens=1024)
    subscriber, stuck = Subscriber(server, stack), stack.enter_context(zmq.Context()).socket(zmq.SUB)
    stack.enter_context(stuck)
    stuck.rcvhwm, stuck.rcvbuf = 1, 4096
    stuck.subscribe(b"")
    stuck.connect(config["endpoint"])
    seen = [("", random_tokens(1000, seed)) for seed in range(120)]
    for _, prompt in seen:
        tokens(server, ask(prompt, 1))
    assert subscriber.catch_up() == actual_caches(server, seen)
    received = 0
    while stuck.poll(200):
        received += bool(stuck.recv_multipart())
    assert 0 < received < subscriber.next_number


def test_it_connects_to_an_indexer_that_listens_and_clears_at_its_end(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", "0")
    with zmq.Context() as context, context.socket(zmq.SUB) as indexer:
        indexer.subscribe(b"")
        indexer.rcvtimeo = 60_000
        endpoint = f"tcp://127.0.0.1:{indexer.bind_to_random_port('tcp://127.0.0.1')}"
        with thread_server(tiny, kv_events_config={"enable_kv_cache_events": True, "endpoint": endpoint}) as server:
            while not indexer.poll(10):  # until the subscription has got through
                tokens(server, ask(random_tokens(17, time.monotonic_ns()), 1))
        events = []
        while not events or events[-1]["type"] == "BlockStored":
            events += msgspec.msgpack.decode(indexer.recv_multipart()[2])[1]
    assert len(events[0]["block_hashes"][0]) == 32 and events[-1] == {"type": "AllBlocksCleared"}


def test_subscribers_that_leave_during_the_shutdown_do_not_hold_it_up():
    """The last batch must be queued for a peer just as it leaves, so this race takes many rounds."""

    async def shut_down():
        publisher = Publisher(msgspec.convert(EVENTS, Config), ip_address("127.0.0.1"), has_tenants=False)
        async with publisher.running():
            context = zmq.Context()
            subscribers = [context.socket(zmq.SUB) for _ in range(8)]
            for subscriber in subscribers:
                subscriber.subscribe(b"")
                subscriber.connect(publisher._config.endpoint)
            while not subscribers[-1].poll(1):
                publisher.cache_changed(CacheChange("cleared", "", []))
                await asyncio.sleep(0)
            context.destroy(linger=0)

    done = []
    thread = threading.Thread(target=lambda: done.extend(asyncio.run(shut_down()) for _ in range(500)), daemon=True)
    thread.start()
    thread.join(120)
    assert len(done) == 500


def test_a_server_without_events_names_no_source(start):
    assert start(kv_events_config={"enable_kv_cache_events": False}).post("/kv_event_sources", None) == {}
