"""How long a producer holds pages, and what a consumer does when they are gone."""

import threading
import time

import pytest

from monoserve.api.caller import Caller
from tests.checkpoints import random_tokens
from tests.operate.traffic import in_background
from tests.pair.router import (
    BLOCKABLE,
    LASTING,
    PATH,
    Blocker,
    Growth,
    ask,
    prefill_body,
    send_only,
    send_prefill_request,
    tokens,
    wait_for_metric,
    wait_until_quiet,
)
from tests.servers import wait_until

PROMPT = random_tokens(70)
EXPIRED, LEASED = "nixl_num_kv_expired_reqs_total", "nixl_leased_blocks"


def overwrite_pool(server):
    for seed in range(100, 103):
        tokens(server, ask(random_tokens(120, seed), 1))


def wait_for_turn(producer, consumer):
    """Waits until the consumer has claimed a lease, and lacks only a row."""
    wait_for_metric(producer, LEASED, 5)
    wait_for_metric(consumer, "num_requests_waiting_by_reason capacity", 1)


def test_an_unclaimed_lease_counts_as_used(start):
    producer = start(kv_role="producer", num_gpu_blocks_override=8, **LASTING)
    send_prefill_request(producer, ask(PROMPT))
    metrics = producer.metrics()
    assert (metrics["kv_cache_usage_perc"], metrics[LEASED], metrics["num_requests_running"]) == (5 / 8, 5, 0)


def test_prompts_wait_while_leases_fill_the_pool_and_that_is_no_stall(start, caplog):
    producer = start(kv_role="producer", kv_lease_duration=2, num_gpu_blocks_override=8, stall_timeout=1)
    send_prefill_request(producer, ask(PROMPT))
    second = in_background(send_prefill_request, producer, ask(random_tokens(70, 1)))
    wait_until(lambda: "leases fill the KV pool" in caplog.text)
    assert not producer.model.engine.scheduler.has_work  # or the loop would spin
    assert second.result()["kv_transfer_params"]["remote_leases"]
    assert producer.metrics()[EXPIRED] == 1 and producer.call("/health")[0] == 200


def test_a_prompt_that_queues_too_long_on_the_peer_is_computed_at_home(pair, reference, caplog):
    producer, consumer = pair(LASTING | {"num_gpu_blocks_override": 8}, remote_prefill_timeout=0.3)
    send_prefill_request(producer, ask(random_tokens(70, 1)))
    assert tokens(consumer, ask(PROMPT)) == reference.greedy(PROMPT, 6)
    assert "too busy" in caplog.text and consumer.metrics()["nixl_num_local_prefills_total"] == 1
    wait_for_metric(producer, "num_requests_waiting", 0)


def test_a_consumer_that_waits_for_its_turn_renews_its_own_lease_and_a_routers(pair, reference):
    producer, consumer = pair({"kv_lease_duration": 2.5}, kv_load_failure_policy="fail", **BLOCKABLE)
    blocker, prompts = Blocker(consumer), [PROMPT, random_tokens(70, 1)]
    bodies = [ask(prompts[0]), send_prefill_request(producer, ask(prompts[1]))]
    replies = [in_background(tokens, consumer, body) for body in bodies]
    wait_for_metric(consumer, "num_requests_waiting_by_reason capacity", 2)
    time.sleep(3)
    blocker.leave()
    assert [reply.result() for reply in replies] == [reference.greedy(prompt, 6) for prompt in prompts]
    wait_until_quiet(producer, consumer)
    assert (consumer.metrics()["external_prefix_cache_hits_total"], producer.metrics()[EXPIRED]) == (140, 0)


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_consumer_that_comes_after_the_lease_reads_nothing(pair, reference, policy):
    producer, consumer = pair({"kv_lease_duration": 0.1, "num_gpu_blocks_override": 8}, kv_load_failure_policy=policy)
    body, growth = send_prefill_request(producer, ask(PROMPT)), Growth(consumer)
    wait_for_metric(producer, EXPIRED, 1)
    overwrite_pool(producer)
    if policy == "fail":
        for stream in (False, True):
            status, message = consumer.refusal(PATH, body | {"stream": stream})
            assert status == 500 and "lease has ended" in message and producer.url in message
        assert growth["request_success_total error"] == 2
    else:
        assert tokens(consumer, body) == reference.greedy(PROMPT, 6)
    assert growth["nixl_num_declined_expired_reads_total"] == growth.failed > 0
    assert growth["nixl_bytes_transferred_count"] == 0
    wait_until_quiet(producer, consumer)


def test_pages_that_were_reused_before_the_read_reach_neither_the_client_nor_the_cache(pair, reference):
    producer, consumer = pair({"num_gpu_blocks_override": 8}, **BLOCKABLE)
    blocker, growth = Blocker(consumer), Growth(consumer)
    reply = in_background(tokens, consumer, ask(PROMPT))
    wait_for_turn(producer, consumer)
    producer.post("/reset_prefix_cache?reset_running_requests=true")
    overwrite_pool(producer)
    blocker.leave()
    assert reply.result() == reference.greedy(PROMPT, 6)
    assert growth["nixl_bytes_transferred_count"] == growth["nixl_num_failed_notifications_total"] == 1
    assert producer.metrics()["nixl_num_notifications_after_expiry_total"] == 1
    assert tokens(consumer, ask(PROMPT)) == reference.greedy(PROMPT, 6)
    assert (growth.fetched, growth["prefix_cache_hits_total"]) == (0, 64)


def test_a_client_that_leaves_before_the_reply_is_sent_frees_its_pages_at_once(start, monkeypatch):
    producer, has_left = start(kv_role="producer", **LASTING), threading.Event()
    reply = Caller.reply  # it makes a large reply on a thread
    monkeypatch.setattr(Caller, "reply", lambda it, make, *_: reply(it, lambda: has_left.wait(60) and make(), 10**7))
    connection = send_only(producer, prefill_body(ask(PROMPT)))
    wait_for_metric(producer, LEASED, 5)
    connection.close()
    wait_until_quiet(producer)
    has_left.set()


def test_an_aborted_prefill_request_hands_nothing_over(start):
    producer = start(kv_role="producer", **LASTING, **BLOCKABLE)
    reply = in_background(producer.post, PATH, prefill_body(ask(PROMPT)) | {"max_tokens": 900})
    wait_for_metric(producer, LEASED, 5)
    producer.post("/abort_requests")
    assert "kv_transfer_params" not in reply.result()
    wait_until_quiet(producer)


def test_a_client_that_leaves_the_consumer_frees_the_producer_too(pair):
    producer, consumer = pair(LASTING | BLOCKABLE, **BLOCKABLE)
    for blocked, routed in [(producer, False), (consumer, False), (consumer, True)]:
        body = send_prefill_request(producer, ask(PROMPT)) if routed else ask(PROMPT)
        blocker, connection = Blocker(blocked), send_only(consumer, body)
        wait_for_metric(blocked, "num_requests_waiting_by_reason capacity", 1)
        if blocked is producer:
            assert consumer.metrics()["num_requests_kv_fetch_by_stage waiting_to_start"] == 1
        connection.close()
        wait_until(lambda: not (metrics := producer.metrics())[LEASED] and not metrics["num_requests_waiting"])
        assert blocked.metrics()["num_requests_running"] == 1
        blocker.leave()
        wait_until_quiet(producer, consumer)


def test_a_decode_request_that_is_refused_frees_the_producer(pair):
    producer, consumer = pair(LASTING)
    for fault in ({"max_tokens": 10**6}, {"temperature": "warm"}, {"model": "another"}):
        assert consumer.refusal(PATH, send_prefill_request(producer, ask(PROMPT)) | fault)[0] in (400, 404)
        wait_until_quiet(producer)


def test_a_prefill_request_does_not_wait_for_its_own_lease(start):
    producer = start(kv_role="producer", num_gpu_blocks_override=8, enable_prefix_caching=False, **LASTING)
    assert send_prefill_request(producer, ask(PROMPT, n=2))["kv_transfer_params"]["remote_leases"] == [None]


def test_a_prompt_whose_step_hangs_on_the_peer_is_computed_at_home(pair, reference):
    producer, consumer = pair(remote_prefill_timeout=0.5)
    producer.model.engine.executor._streams.compute.run((goes_on := threading.Event()).wait)
    try:
        assert tokens(consumer, ask(PROMPT)) == reference.greedy(PROMPT, 6)
    finally:
        goes_on.set()
    wait_until_quiet(producer, consumer)


def test_two_servers_whose_pools_are_full_of_leases_for_each_other_go_on(start, reference):
    one, other = (start(kv_role="both", num_gpu_blocks_override=8, kv_peer_timeout=0.5, **LASTING) for _ in range(2))
    prompts = [random_tokens(100, seed) for seed in (1, 2)]
    bodies = [send_prefill_request(server, ask(prompt)) for server, prompt in zip((one, other), prompts, strict=True)]
    replies = [in_background(tokens, server, body) for server, body in zip((other, one), bodies, strict=True)]
    assert [reply.result(60) for reply in replies] == [reference.greedy(prompt, 6) for prompt in prompts]
    wait_until_quiet(one, other)
