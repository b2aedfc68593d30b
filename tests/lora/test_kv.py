"""KV of one adapter never serves another: in the prefix cache, the host tier, KV events and a pair."""

import pytest

from tests.checkpoints import random_tokens
from tests.connectors.subscriber import EVENTS, Subscriber
from tests.lora.adapters import assert_greedy, reference_for, serving
from tests.pair.router import PATH, Growth, ask, send_prefill_request, tokens, wait_until_quiet
from tests.servers import wait_until

PROMPT = random_tokens(50)


@pytest.fixture
def check(tiny, folders):
    """Sends a body, checks the output, and returns how many tokens were cached and how many were fetched."""

    def send(server, body):
        growth, reply = Growth(server), server.post(PATH, body)
        reference = reference_for(tiny, folders.get(body["model"]))
        assert_greedy(reference, body["prompt"], reply["choices"][0]["token_ids"])
        return growth["prompt_tokens_cached_total"], growth.fetched

    return send


def test_the_prefix_cache_and_the_host_tier(start, folders, check, device):
    server = start(device=device, kv_offload_gb=0.001, **serving(folders))
    bodies = [ask(PROMPT, model=name) for name in ("m", "a", "b")]
    assert [check(server, body) for body in bodies] == [(0, 0)] * 3
    assert [check(server, body) for body in bodies] == [(48, 0)] * 3
    server.post("/sleep?level=1")
    server.post("/wake_up")
    assert [check(server, body) for body in (ask(PROMPT, model="c"), *bodies)] == [(0, 0)] + [(0, 48)] * 3


def test_events_name_the_adapter(start, stack, folders):
    server = start(kv_events_config=EVENTS, **serving(folders | {"twin": folders["a"]}))
    subscriber = Subscriber(server, stack)
    for fields in ({"model": "a"}, {"model": "twin"}, {"model": "b", "cache_salt": "salt"}, {"cache_salt": "a"}):
        tokens(server, ask(PROMPT[:33], 1, **fields))
    subscriber.catch_up()
    assert len(subscriber.held["GPU"]) == 8
    assert [(event["lora_name"], event["lora_id"], event["extra_keys"]) for event in subscriber.events] == [
        ("a", 1, [["a"], ["a"]]),
        ("twin", 4, [["twin"], ["twin"]]),
        ("b", 2, [["b", "salt"], ["b"]]),
        (None, None, [["a"], None]),
    ]


@pytest.fixture
def producer(start, folders):
    """It has a as the consumer does, other weights under the name b, and no c."""
    return start(kv_role="producer", **serving({"b": folders["c"], "a": folders["a"]}, max_lora_rank=32))


def test_a_prefill_peer_is_used_only_for_the_same_weights(start, producer, folders, check, caplog):
    consumer = start(prefill_peer=producer.url, remote_prefill_min_tokens=0, **serving(folders))
    assert [check(consumer, ask(PROMPT, model=name))[1] for name in ("m", "a", "b", "c")] == [50, 50, 0, 0]
    assert "no adapter of that name with those weights" in caplog.text
    assert consumer.metrics()["nixl_num_local_prefills_total"] == 2
    wait_until_quiet(producer, consumer)


def test_a_peer_without_adapters_is_passed_over_for_one_that_has_them(start, producer, folders, check, caplog):
    caplog.set_level("INFO", "monoserve")
    peers = [start(kv_role="producer").url, producer.url]
    consumer = start(prefill_peer=peers, remote_prefill_min_tokens=0, **serving(folders))
    wait_until(lambda: caplog.text.count("Linked to") == 2)  # a prompt waits for the first link alone
    assert [check(consumer, ask(random_tokens(50, seed), model="a"))[1] for seed in range(4)] == [50] * 4


def test_a_routers_prefill_request_is_used_only_if_it_ran_on_the_same_weights(start, producer, folders, check):
    consumer = start(kv_role="consumer", **serving(folders))
    cases = [("a", "a", 50), ("b", "b", 0), ("b", "c", 0), ("m", "a", 0), ("a", "m", 0)]
    for seed, (first, second, fetched) in enumerate(cases):
        body = send_prefill_request(producer, ask(random_tokens(50, seed), model=first)) | {"model": second}
        assert check(consumer, body) == (0, fetched)
    assert consumer.metrics()["nixl_num_failed_transfers_total"] == 4
    wait_until_quiet(producer, consumer)
