"""Which pages move, and when none do."""

import numpy as np
import pytest

from monoserve import LLM, SamplingParams
from monoserve.connectors.nixl.agent import Timing
from monoserve.connectors.nixl.reader import Bandwidth
from monoserve.connectors.nixl.routes import merge_runs
from tests.checkpoints import random_tokens
from tests.operate.traffic import in_background
from tests.pair.router import LASTING, PATH, Growth, ask, send_prefill_request, tokens, wait_until_quiet

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4


def test_only_a_prompt_with_enough_uncached_tokens_goes_to_the_peer(start, reference):
    producer = start(kv_role="producer")
    consumer, long = start(prefill_peer=producer.url + "/v1/"), random_tokens(600)
    for prompt, read in [(random_tokens(256, 1), 0), (long[:257], 257), (long[:512], 0), (random_tokens(600, 2), 600)]:
        growth = Growth(consumer)
        assert tokens(consumer, ask(prompt)) == reference.greedy(prompt, 6)
        assert growth.fetched == read


def test_missing_pages_are_matched_by_position_and_read_as_one_run(pair, reference, caplog):
    (producer, consumer), prompt = pair(remote_prefill_min_tokens=50), random_tokens(170)
    tokens(consumer, ask(prompt[:50], 1))
    growth = Growth(consumer)
    reply = consumer.post(PATH, ask(prompt))
    assert reply["choices"][0]["token_ids"] == reference.greedy(prompt, 6)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 48
    assert (growth["nixl_bytes_transferred_sum"], growth["nixl_num_descriptors_sum"]) == (8 * BLOCK_BYTES, 1)
    assert growth["external_prefix_cache_queries_total"] == growth["external_prefix_cache_hits_total"] == 170 - 48
    assert 0 < growth["nixl_post_time_seconds_sum"] <= growth["nixl_xfer_time_seconds_sum"]
    assert f"KV from {producer.url} moves at" in caplog.text and "TCP" not in caplog.text


def test_runs_need_neighbours_in_both_pools():
    runs = np.array([[4, 11, 1], [3, 10, 1], [9, 12, 1], [10, 14, 1], [11, 15, 1]])
    assert merge_runs(runs).tolist() == [[3, 10, 2], [9, 12, 1], [10, 14, 2]]


@pytest.mark.parametrize("caching", [True, False])
def test_a_crowd_on_small_pools_is_served_right(pair, reference, caching):
    sizes = {"num_gpu_blocks_override": 14, "enable_prefix_caching": caching, "max_num_batched_tokens": 48}
    producer, consumer = pair(sizes, kv_load_failure_policy="fail", **sizes)
    prompts = [random_tokens(40, n % 3) + random_tokens(6 * n, n) for n in range(12)]
    replies = [in_background(consumer.post, PATH, ask(prompt, 20, n=2)) for prompt in prompts]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert [choice["token_ids"] for choice in reply.result()["choices"]] == [reference.greedy(prompt, 20)] * 2
    metrics = consumer.metrics()
    assert metrics["external_prefix_cache_hits_total"] > 250 and metrics["num_preemptions_total"]
    assert not metrics["nixl_num_local_prefills_total"]
    wait_until_quiet(producer, consumer)


@pytest.mark.parametrize(("routed", "read"), [(False, 6 * 70), (True, 70)])
def test_a_batch_larger_than_the_producers_pool_does_not_wait_for_itself(pair, reference, routed, read):
    producer, consumer = pair({"num_gpu_blocks_override": 14, "kv_lease_duration": 3600})
    prompts = [[5], *(random_tokens(70, n) for n in range(6))]
    body, growth = send_prefill_request(producer, ask(prompts)) if routed else ask(prompts), Growth(consumer)
    got = [choice["token_ids"] for choice in consumer.post(PATH, body)["choices"]]
    assert got == [reference.greedy(prompt, 6) for prompt in prompts]
    assert growth.fetched == read
    wait_until_quiet(producer, consumer)


def test_a_prompt_that_is_scored_is_computed_where_it_is_asked(pair, reference):
    (producer, consumer), prompt = pair(LASTING), random_tokens(70)
    body = ask(prompt, 1, echo=True, logprobs=0)
    for sent in (body, send_prefill_request(producer, body)):
        scores = consumer.post(PATH, sent)["choices"][0]["logprobs"]["token_logprobs"][1:70]
        assert scores == pytest.approx(reference.score(prompt).tolist(), abs=1e-4)
    wait_until_quiet(producer, consumer)


def test_a_stream_and_an_odd_priority_pass_through(pair, reference):
    (_, consumer), prompt = pair(), random_tokens(70)
    growth, events = Growth(consumer), consumer.post(PATH, ask(prompt, stream=True, priority=10**30))
    assert [token for event in events for token in event["choices"][0]["token_ids"]] == reference.greedy(prompt, 6)
    assert growth.fetched == 70


def test_a_server_with_both_roles_can_take_either_request_or_both(start, reference):
    one, other = (start(kv_role="both", enable_prefix_caching=False, kv_lease_duration=3600) for _ in range(2))
    for first, second in [(one, other), (other, one), (one, one)]:
        prompt, growth = random_tokens(70), Growth(second)
        assert tokens(second, send_prefill_request(first, ask(prompt))) == reference.greedy(prompt, 6)
        assert growth.fetched == 70
    wait_until_quiet(one, other)


def test_the_offline_llm_can_have_a_prefill_peer(start, tiny, reference):
    class OwnParams(SamplingParams):
        pass

    producer, prompt = start(kv_role="producer"), random_tokens(300)
    with LLM(tiny, device="cpu", block_size=16, num_gpu_blocks_override=64, prefill_peer=producer.url) as llm:
        [output] = llm.generate(prompt, OwnParams(temperature=0, max_tokens=6), use_tqdm=False)
        assert llm._model.engine.meter.metrics.totals.fetched_tokens == 300
    assert list(output.outputs[0].token_ids) == reference.greedy(prompt, 6)


@pytest.mark.parametrize(
    ("between_gpus", "reads", "warnings"),
    [
        (True, [(600e6, 1.5), (600e6, 1.5)], 1),
        (True, [(600e6, 0.001), (600e6, 1.5)], 0),
        (True, [(1e6, 0.005)], 0),
        (False, [(600e6, 1.5)], 0),
    ],
)
def test_gpu_memory_at_tcp_speed_is_warned_of_once(caplog, between_gpus, reads, warnings):
    bandwidth = Bandwidth("http://p", between_gpus)
    for size, seconds in reads:
        bandwidth.add(Timing(0, seconds, 1, size))
    assert caplog.text.count("probably goes over TCP") == warnings
