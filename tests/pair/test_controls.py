"""Sleep and new weights, on either side."""

import asyncio
import threading

import pytest

from monoserve.connectors.nixl.link import Link
from tests.checkpoints import random_tokens
from tests.operate.traffic import in_background
from tests.pair.router import (
    BLOCKABLE,
    LASTING,
    PATH,
    Blocker,
    Growth,
    ask,
    send_prefill_request,
    tokens,
    wait_for_metric,
    wait_until_quiet,
)
from tests.servers import wait_until

PROMPT = random_tokens(70)


def read_for(consumer, reference, seed):
    prompt, growth = random_tokens(70, seed), Growth(consumer)
    assert tokens(consumer, ask(prompt)) == reference.greedy(prompt, 6)
    return growth.fetched


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_producer_that_sleeps_keeps_nobody_waiting(pair, reference, level):
    producer, consumer = pair(LASTING | BLOCKABLE, remote_prefill_timeout=3600)
    assert read_for(consumer, reference, 1) == 70
    earlier, blocker = send_prefill_request(producer, ask(PROMPT)), Blocker(producer)
    queued = in_background(read_for, consumer, reference, 2)
    wait_for_metric(producer, "num_requests_waiting", 1)
    producer.post(f"/sleep?level={level}")
    assert queued.result() == read_for(consumer, reference, 3) == 0
    growth = Growth(consumer)
    assert tokens(consumer, earlier) == reference.greedy(PROMPT, 6)
    assert growth.fetched == (0 if level else 70)
    blocker.leave()
    wait_until_quiet(producer)
    producer.post("/wake_up?tags=kv_cache")
    producer.post("/wake_up")
    assert read_for(consumer, reference, 4) == 70


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_consumer_that_sleeps_holds_no_lease_and_loses_no_request(pair, reference, level):
    producer, consumer = pair(LASTING, kv_load_failure_policy="fail", **BLOCKABLE)
    assert read_for(consumer, reference, 1) == 70
    blocker, kept = Blocker(consumer), in_background(tokens, consumer, ask(PROMPT))
    wait_for_metric(producer, "nixl_leased_blocks", 5)
    consumer.post(f"/sleep?level={level}")
    blocker.leave()
    wait_for_metric(consumer, "request_success_total abort", 1)
    later, growth = in_background(tokens, consumer, ask(random_tokens(90, 2))), Growth(consumer)
    wait_for_metric(consumer, "num_requests_waiting", 2)
    wait_until_quiet(producer)
    consumer.post("/wake_up")
    assert (kept.result(), later.result()) == (reference.greedy(PROMPT, 6), reference.greedy(random_tokens(90, 2), 6))
    assert growth.fetched == 90
    wait_until_quiet(producer, consumer)


def test_a_sleep_that_waits_sees_out_a_batch_whose_kv_is_on_its_way(pair, reference):
    producer, consumer = pair(BLOCKABLE)
    blocker, reply = Blocker(producer), in_background(consumer.post, PATH, ask([[5], PROMPT]))
    wait_for_metric(consumer, "generation_tokens_total", 6)
    sleep = in_background(consumer.post, "/sleep?mode=wait")
    with pytest.raises(TimeoutError):
        sleep.result(0.3)
    blocker.leave()
    assert reply.result()["choices"][1]["token_ids"] == reference.greedy(PROMPT, 6)
    assert sleep.result()["status"] == "sleeping"


def test_a_pause_that_waits_behind_leases_is_no_stall(start):
    producer = start(kv_role="producer", kv_lease_duration=3, num_gpu_blocks_override=8, stall_timeout=1.5)
    send_prefill_request(producer, ask(PROMPT))
    begun = in_background(producer.post, PATH, ask([[5], random_tokens(70, 1)]))
    wait_for_metric(producer, "request_success_total length", 2)
    queued = in_background(tokens, producer, ask(random_tokens(70, 2)))
    wait_for_metric(producer, "num_requests_waiting", 2)
    producer.post("/pause?mode=wait")
    producer.post("/resume")
    assert begun.result() and queued.result()


def test_a_pause_that_waits_keeps_the_choices_of_a_loading_prompt_together(pair, reference, monkeypatch):
    (_, consumer), may_read, read = pair(engine_loop="tests.loops:CrawlingLoop"), threading.Event(), Link.read

    async def delayed(*arguments):
        await asyncio.to_thread(may_read.wait, 60)
        await read(*arguments)

    monkeypatch.setattr(Link, "read", delayed)
    blocker, reply = Blocker(consumer), in_background(consumer.post, PATH, ask(PROMPT, n=2))
    wait_for_metric(consumer, "num_requests_kv_fetch_by_stage in_progress", 1)
    pause = in_background(consumer.post, "/pause?mode=wait")
    wait_until(lambda: not consumer.model.engine.takes_work)
    may_read.set()
    wait_for_metric(consumer, "num_requests_kv_fetch_by_stage in_progress", 0)
    blocker.leave()
    pause.result()
    assert consumer.metrics()["num_requests_waiting"] == 2
    consumer.post("/resume")
    assert [choice["token_ids"] for choice in reply.result()["choices"]] == [reference.greedy(PROMPT, 6)] * 2


def test_a_decode_request_that_finds_the_consumer_asleep_frees_the_producer(pair, reference):
    producer, consumer = pair(LASTING, kv_load_failure_policy="fail")
    consumer.post("/sleep")
    reply = in_background(tokens, consumer, send_prefill_request(producer, ask(PROMPT)))
    wait_until_quiet(producer)
    consumer.post("/wake_up")
    assert reply.result() == reference.greedy(PROMPT, 6)


def test_the_checksum_changes_with_the_version_and_sees_a_reordering(start):
    store = start(kv_role="producer").model.engine.store
    name = "model.layers.0.self_attn.k_proj.weight"
    weight, seen = store.weights.by_name[name].values.clone(), [store.checksum]
    for reordered in (weight.flip(0), weight.roll(2, 1), weight):
        store.write([(name, reordered)])
        assert store.checksum == seen[-1]
        store.advance(None)
        seen.append(store.checksum)
    assert len(set(seen)) == 3 and seen[0] == seen[-1]


@pytest.mark.parametrize("first", ["producer", "consumer"])
def test_no_kv_crosses_between_versions_of_the_weights(pair, trained, reference, trained_reference, caplog, first):
    producer, consumer = pair(LASTING)
    assert read_for(consumer, reference, 1) == 70
    earlier, update = send_prefill_request(producer, ask(PROMPT)), {"model_path": str(trained), "weight_version": "v2"}
    one, other = (producer, consumer) if first == "producer" else (consumer, producer)
    one.post("/update_weights_from_disk", update)
    meanwhile = reference if one is producer else trained_reference
    assert read_for(consumer, meanwhile, 2) == 0
    assert tokens(consumer, earlier) == meanwhile.greedy(PROMPT, 6)
    assert (
        "the weights version is {} there and {} here".format(*["v2", "default"][:: 1 if one is producer else -1])
        in caplog.text
    )
    other.post("/update_weights_from_disk", update)
    assert read_for(consumer, trained_reference, 1) == 70
    wait_until_quiet(producer, consumer)


def test_other_weights_under_the_same_version_are_noticed(pair, tiny, trained, reference):
    producer, consumer = pair()
    for server, folder in ((producer, trained), (consumer, tiny)):
        server.post("/update_weights_from_disk", {"model_path": str(folder), "weight_version": "latest"})
    assert read_for(consumer, reference, 1) == 0


def test_a_lease_in_hand_is_not_read_after_the_consumers_own_update(pair, trained, trained_reference):
    producer, consumer = pair(LASTING, **BLOCKABLE)
    blocker, reply = Blocker(consumer), in_background(tokens, consumer, ask(PROMPT))
    wait_for_metric(consumer, "num_requests_waiting_by_reason capacity", 1)
    consumer.post("/update_weights_from_disk", {"model_path": str(trained)})
    blocker.leave()
    assert reply.result() == trained_reference.greedy(PROMPT, 6)
    wait_until_quiet(producer, consumer)
