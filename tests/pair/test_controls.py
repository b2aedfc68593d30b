"""Sleep and new weights, on either side."""

import pytest

from tests.checkpoints import random_tokens
from tests.operate.traffic import in_background
from tests.pair.legs import (
    BLOCKABLE,
    PATH,
    Blocker,
    Growth,
    ask,
    first_leg,
    tokens,
    wait_for_metric,
    wait_until_quiet,
)

PROMPT = random_tokens(70)
LASTING = {"kv_lease_duration": 3600}


def read_for(consumer, reference, seed):
    prompt, growth = random_tokens(70, seed), Growth(consumer)
    assert tokens(consumer, ask(prompt)) == reference.greedy(prompt, 6)
    return growth.fetched


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_producer_that_sleeps_keeps_nobody_waiting(pair, reference, level):
    producer, consumer = pair(LASTING | BLOCKABLE, remote_prefill_timeout=3600)
    assert read_for(consumer, reference, 1) == 64
    earlier, blocker = first_leg(producer, ask(PROMPT)), Blocker(producer)
    queued = in_background(read_for, consumer, reference, 2)
    wait_for_metric(producer, "num_requests_waiting", 1)
    producer.post(f"/sleep?level={level}")
    assert queued.result() == read_for(consumer, reference, 3) == 0
    growth = Growth(consumer)
    assert tokens(consumer, earlier) == reference.greedy(PROMPT, 6)
    assert growth.fetched == (0 if level else 64)
    blocker.leave()
    wait_until_quiet(producer)
    producer.post("/wake_up?tags=kv_cache")
    producer.post("/wake_up")
    assert read_for(consumer, reference, 4) == 64


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_consumer_that_sleeps_holds_no_lease_and_loses_no_request(pair, reference, level):
    producer, consumer = pair(LASTING, kv_load_failure_policy="fail", **BLOCKABLE)
    assert read_for(consumer, reference, 1) == 64
    blocker, kept = Blocker(consumer), in_background(tokens, consumer, ask(PROMPT))
    wait_for_metric(producer, "nixl_leased_blocks", 4)
    consumer.post(f"/sleep?level={level}")
    blocker.leave()
    wait_for_metric(consumer, "request_success_total abort", 1)
    later, growth = in_background(tokens, consumer, ask(random_tokens(90, 2))), Growth(consumer)
    wait_for_metric(consumer, "num_requests_waiting", 2)
    wait_until_quiet(producer)
    consumer.post("/wake_up")
    assert (kept.result(), later.result()) == (reference.greedy(PROMPT, 6), reference.greedy(random_tokens(90, 2), 6))
    assert growth.fetched == 80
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


@pytest.mark.parametrize("first", ["producer", "consumer"])
def test_no_kv_crosses_between_versions_of_the_weights(pair, trained, reference, trained_reference, caplog, first):
    producer, consumer = pair(LASTING)
    assert read_for(consumer, reference, 1) == 64
    earlier, update = first_leg(producer, ask(PROMPT)), {"model_path": str(trained), "weight_version": "v2"}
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
    assert read_for(consumer, trained_reference, 1) == 64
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
