"""The handshake, the choice of a peer, and peers that come and go."""

import asyncio
import signal
import threading
import time

import pytest
from aiohttp import web

from monoserve.api.listener import bind, url_of
from monoserve.connectors.nixl import handshake, messages, peers
from tests.checkpoints import make_checkpoint, random_tokens
from tests.operate.traffic import in_background
from tests.pair.router import (
    BLOCKABLE,
    LASTING,
    PATH,
    Blocker,
    Growth,
    ask,
    port_of,
    send_only,
    send_prefill_request,
    tokens,
    wait_for_metric,
    wait_until_quiet,
)
from tests.servers import is_readable, wait_until

PROMPT = random_tokens(70)


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"block_size": 32}, "block size is 32 there and 16 here"),
        ({"dtype": "float16"}, "dtype is float16 there and float32 here"),
        ({"hf_overrides": {"rope_theta": 5.0}}, "the model's rope_theta is 5.0 there and 10000.0 here"),
        ("layout", "the model's kv_heads is 4 there and 2 here"),
        ("weights", "the model is {trained} (checksum "),
    ],
)
def test_a_mismatch_fails_the_request_and_names_both_values(pair, tiny, trained, tmp_path, caplog, difference, named):
    if isinstance(difference, str):
        difference = {
            "folder": trained if difference == "weights" else make_checkpoint(tmp_path, num_key_value_heads=4)
        }
    producer, consumer = pair(difference | LASTING)
    wait_until(lambda: named.format(trained=trained) in caplog.text)  # before any request
    for body in (ask(PROMPT), ask(PROMPT, stream=True), send_prefill_request(producer, ask(PROMPT))):
        status, message = consumer.refusal(PATH, body)
        assert status == 500 and named.format(trained=trained) in message
        assert "checksum" not in message or f"there and {tiny} (checksum " in message
    wait_until_quiet(producer, consumer)
    assert tokens(consumer, ask([5])) and tokens(producer, ask([5]))


def test_another_protocol_version_is_named(pair, monkeypatch):
    async def greet(socket):
        await messages.send(socket, messages.Greeting(99))

    monkeypatch.setattr(handshake.Credentials, "admit_consumer", lambda _, socket, kv_host: greet(socket))
    producer, consumer = pair()
    for body in (ask(PROMPT), send_prefill_request(producer, ask(PROMPT))):
        assert f"the protocol version is 99 there and {messages.PROTOCOL} here" in consumer.refusal(PATH, body)[1]


def test_one_checkpoint_at_two_paths_is_one_model(pair, editable):
    _, consumer = pair({"folder": editable})
    growth = Growth(consumer)
    tokens(consumer, ask(PROMPT))
    assert growth.fetched == 70


def test_peers_that_cannot_help_are_passed_over(start, reference, caplog):
    with bind("127.0.0.1", 0) as closed:
        useless = [url_of(closed), start().url, start(kv_role="producer", block_size=32).url]
        settings = {"remote_prefill_min_tokens": 0, "kv_load_failure_policy": "fail"}
        without = start(prefill_peer=useless, **settings)
        assert tokens(without, ask(PROMPT)) == reference.greedy(PROMPT, 6)
        assert without.metrics()["nixl_num_local_prefills_total"] == 1
        assert "there is no connection" in caplog.text and "--kv-role producer" in caplog.text
        good = start(kv_role="producer")
        consumer = start(prefill_peer=[*useless, good.url], **settings)
        wait_until(lambda: f"Linked to the prefill server at {good.url}" in caplog.text)
        for seed in range(6):
            tokens(consumer, ask(random_tokens(70, seed)))
        assert consumer.metrics()["external_prefix_cache_hits_total"] == 6 * 70


def test_a_prompt_goes_to_the_least_loaded_peer(start, caplog):
    producers = [start(kv_role="producer", **BLOCKABLE) for _ in range(2)]
    consumer = start(prefill_peer=[producer.url for producer in producers], remote_prefill_min_tokens=0)
    wait_until(lambda: caplog.text.count("Linked to") == 2)

    def prompts_of_each():
        return [producer.metrics()["request_prompt_tokens_count"] for producer in producers]

    for seed in range(12):
        tokens(consumer, ask(random_tokens(70, seed), 1))
    assert min(prompts_of_each()) > 0
    for busy in (0, 1):  # with the work of others, which the consumer can only have been told of
        blocker, queued = Blocker(producers[busy]), send_only(producers[busy], ask(random_tokens(900, 99)))
        wait_for_metric(producers[busy], "num_requests_waiting", 1)
        time.sleep(peers._FRESH_S)
        expected = prompts_of_each()
        expected[1 - busy] += 6
        for seed in range(6):
            tokens(consumer, ask(random_tokens(70, 100 + 10 * busy + seed), 1))
        assert prompts_of_each() == expected
        queued.close()
        blocker.leave()
        wait_until_quiet(*producers)


def test_a_producer_that_restarts_is_picked_up_at_once(spawn, start, reference):
    producer = spawn(kv_role="producer")
    consumer = start(prefill_peer=producer.url, remote_prefill_min_tokens=0)

    def read_for(seed, make_body=ask):
        prompt, growth = random_tokens(70, seed), Growth(consumer)
        assert tokens(consumer, make_body(prompt)) == reference.greedy(prompt, 6)
        return growth.fetched

    assert read_for(1) == 70
    stale = send_prefill_request(producer, ask(PROMPT))
    producer.process.kill()
    producer.process.wait()
    assert read_for(2) == 0
    producer = spawn(kv_role="producer", port=port_of(producer))
    assert read_for(0, lambda _: stale) == 0
    assert read_for(3) == read_for(4, lambda prompt: send_prefill_request(producer, ask(prompt))) == 70
    wait_until_quiet(producer, consumer)


def test_prompts_that_wait_on_a_producer_come_home_when_it_dies(spawn, start, reference):
    producer = spawn(kv_role="producer", **BLOCKABLE)
    patient = {"kv_peer_timeout": 3600, "remote_prefill_timeout": 3600}
    consumer = start(prefill_peer=producer.url, remote_prefill_min_tokens=0, **patient)
    blocker, prompts = Blocker(producer), [random_tokens(20, seed) for seed in range(30)]
    reply = in_background(consumer.post, PATH, ask(prompts, 1))
    wait_for_metric(producer, "num_requests_waiting", 30)
    [link] = consumer.model.engine.connections.connectors[0]._peers._links.values()
    assert len(link.closed._callbacks) < 5, "each answer would cost time for every prompt that waits"
    producer.process.kill()
    assert [choice["token_ids"] for choice in reply.result()["choices"]] == [reference.greedy(p, 1) for p in prompts]
    blocker.leave()


def test_a_consumer_that_dies_leaves_no_lease_and_its_successor_is_served(spawn, start, reference):
    producer = start(kv_role="producer", kv_lease_duration=3600)
    settings = {"prefill_peer": producer.url, "remote_prefill_min_tokens": 0}
    consumer = spawn(**settings, **BLOCKABLE)
    tokens(consumer, ask(random_tokens(70, 1)))
    clients = Blocker(consumer), send_only(consumer, ask(PROMPT))
    wait_for_metric(producer, "nixl_leased_blocks", 5)
    consumer.process.kill()
    consumer.process.wait()
    wait_until_quiet(producer)
    del clients
    consumer = spawn(port=port_of(consumer), **settings)
    assert tokens(consumer, ask(PROMPT)) == reference.greedy(PROMPT, 6)
    assert consumer.metrics()["external_prefix_cache_hits_total"] == 70


def test_a_producer_told_to_stop_first_lets_what_it_owes_be_read(spawn, start, reference):
    producer = spawn(kv_role="producer", kv_lease_duration=3600, shutdown_timeout=3600, **BLOCKABLE)
    consumer = start(prefill_peer=producer.url, remote_prefill_min_tokens=0, kv_load_failure_policy="fail")
    tokens(consumer, ask(random_tokens(70, 1)))
    blocker, body, growth = (
        Blocker(producer),
        in_background(send_prefill_request, producer, ask(PROMPT)),
        Growth(consumer),
    )
    wait_for_metric(producer, "num_requests_waiting", 1)
    producer.process.send_signal(signal.SIGTERM)
    seeds = iter(range(2, 10**6))
    wait_until(
        lambda: tokens(consumer, ask(random_tokens(70, next(seeds)))) and growth["nixl_num_local_prefills_total"]
    )
    blocker.leave()
    assert tokens(consumer, body.result()) == reference.greedy(PROMPT, 6)
    assert producer.process.wait(60) == 0


def test_a_peer_that_was_slow_to_fail_is_not_waited_for_again(start, reference, caplog):
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        consumer = start(prefill_peer=url_of(listener), remote_prefill_min_tokens=0, kv_peer_timeout=3600)
        with listener.accept()[0]:
            time.sleep(2 * peers._PROMPT_S)
        while "cannot be used" not in caplog.text:  # aiohttp tries a second time by itself
            if is_readable(listener, 0.1) and "cannot be used" not in caplog.text:
                listener.accept()[0].close()
        assert tokens(consumer, ask(PROMPT)) == reference.greedy(PROMPT, 6)


@pytest.mark.parametrize("behaviour", ["redirect", "garbage", "silence", "text"])
def test_a_peer_that_misbehaves_only_costs_a_recompute(start, reference, behaviour):
    good, listener, stop = start(kv_role="producer"), bind("127.0.0.1", 0), threading.Event()
    listener.listen()

    async def link(request):
        if behaviour == "redirect":
            raise web.HTTPTemporaryRedirect(good.url + messages.LINK_PATH)
        await (socket := web.WebSocketResponse()).prepare(request)
        if behaviour != "silence":
            await (socket.send_bytes(b"\xc1junk") if behaviour == "garbage" else socket.send_str("hello"))
        await socket.receive()
        return socket

    async def serve():
        (app := web.Application()).router.add_get(messages.LINK_PATH, link)
        await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
        await web.SockSite(runner, listener).start()
        await asyncio.to_thread(stop.wait)
        await runner.cleanup()

    url, served = url_of(listener), in_background(asyncio.run, serve())
    try:
        consumer = start(prefill_peer=url, remote_prefill_min_tokens=0, kv_peer_timeout=0.5)
        assert tokens(consumer, ask(PROMPT)) == reference.greedy(PROMPT, 6)
        assert consumer.metrics()["nixl_num_local_prefills_total"] == 1
    finally:
        stop.set()
        served.result()
