"""The host tier. A page of the tiny model is 8 KiB."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from monoserve import LLM, SamplingParams
from monoserve.connectors import host_tier
from tests.checkpoints import random_tokens
from tests.lora.adapters import assert_greedy
from tests.pair.router import PATH, Growth, ask, send_only, tokens, wait_for_metric, wait_until_quiet
from tests.servers import wait_until


def blocks(count):
    return count * 8192 / 2**30


@pytest.fixture
def tiered(start):
    defaults = {"num_gpu_blocks_override": 16, "kv_offload_gb": blocks(64), "max_num_batched_tokens": 32}
    return lambda **settings: start(**defaults | settings)


@pytest.fixture
def slow_copies(monkeypatch):
    """Delays the copies, so that anything that does not wait for a copy gets ahead of it."""
    copy = host_tier.copy_across

    def slow(target, source):
        torch.cuda._sleep(5_000_000) if target.is_cuda or source.is_cuda else time.sleep(0.003)
        copy(target, source)

    monkeypatch.setattr(host_tier, "copy_across", slow)
    monkeypatch.setattr(host_tier, "_TAIL_BYTES", 3 * 8192)


def push_out(server):
    server.post(PATH, ask(random_tokens(255, seed=random.getrandbits(32)), 1))


def recalled(server, prompt, reference, **fields):
    """Checks the output, and returns how many tokens came from the tier or a peer."""
    growth, reply = Growth(server), server.post(PATH, ask(prompt, **fields))
    assert [choice["token_ids"] for choice in reply["choices"]] == [reference.greedy(prompt, 6)] * fields.get("n", 1)
    from_tier = growth.fetched if growth["kv_offload_recalled_blocks_total"] else 0
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= from_tier
    assert growth["external_prefix_cache_queries_total"] >= growth.fetched
    return growth.fetched


def test_an_evicted_prompt_comes_back(tiered, reference, device, slow_copies):
    server = tiered(device=device)
    for length, expected in [(15, 0), (16, 15), (17, 16), (100, 96), (160, 159)]:
        assert recalled(server, prompt := random_tokens(length, length), reference) == 0
        for _ in range(1 + (length == 160)):  # the second time, the tier has its pages already
            push_out(server)
            assert recalled(server, prompt, reference) == expected
    wait_until_quiet(server)


def test_the_pool_is_asked_first_and_the_tier_for_the_rest(tiered, reference):
    server, prompt = tiered(), random_tokens(200)
    tokens(server, ask(prompt, 1))
    tokens(server, ask(random_tokens(8 * 16, seed=1), 1))  # takes the four free pages, and the prompt's last four
    assert recalled(server, prompt, reference) == 4 * 16
    assert recalled(server, prompt, reference) == 0


def test_choices_share_one_recall_and_salts_share_none(tiered, reference):
    server, prompt = tiered(), random_tokens(100)
    tokens(server, ask(prompt, cache_salt="a"))
    push_out(server)
    assert recalled(server, prompt, reference, cache_salt="b") == 0
    assert recalled(server, prompt, reference, cache_salt="a", n=3) == 96


def test_prompt_logprobs_are_computed(tiered, reference):
    server, prompt = tiered(), random_tokens(100)
    tokens(server, ask(prompt))
    push_out(server)
    scores = server.post(PATH, ask(prompt, 0, echo=True, logprobs=0))["choices"][0]["logprobs"]["token_logprobs"]
    torch.testing.assert_close(torch.tensor(scores[1:]), reference.score(prompt), atol=1e-4, rtol=0)


def test_a_full_tier_keeps_the_beginning_of_what_left_last(tiered, reference):
    server, old, new = tiered(kv_offload_gb=blocks(4)), random_tokens(100), random_tokens(100, seed=1)
    for prompt in (old, new):
        tokens(server, ask(prompt))
    server.post("/reset_prefix_cache")
    assert server.metrics()["kv_offload_cached_blocks"] == server.metrics()["kv_offload_capacity_blocks"] == 4
    assert (recalled(server, new, reference), recalled(server, old, reference)) == (64, 0)


def test_nothing_is_copied_while_the_pool_has_room(tiered):
    server = tiered(num_gpu_blocks_override=64)
    tokens(server, ask(random_tokens(200)))
    assert server.metrics()["kv_offload_stored_blocks_total"] == 0
    for seed in range(1, 6):
        tokens(server, ask(random_tokens(200, seed)))
    wait_until(lambda: server.metrics()["kv_offload_stored_blocks_total"] > 6 * 12 - 64 + 1)  # ahead of their eviction


@pytest.mark.parametrize("size", [1, 5, 200])
def test_right_tokens_under_pressure(tiered, reference, device, slow_copies, size):
    server, rng = tiered(device=device, kv_offload_gb=blocks(size)), random.Random(size)
    prompts = [random_tokens(96, seed)[: rng.choice([32, 50, 96])] for seed in rng.choices(range(6), k=18)]
    with ThreadPoolExecutor(6) as threads:
        outputs = list(threads.map(lambda prompt: tokens(server, ask(prompt, 24)), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == 24
        assert_greedy(reference, prompt, output)
    metrics = server.metrics()
    assert metrics["num_preemptions_total"] and (size < 200 or metrics["kv_offload_recalled_blocks_total"] > 8)
    wait_until_quiet(server)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (["/sleep?level=1", "/wake_up"], 96),
        (["/reset_prefix_cache"], 96),
        (["/reset_prefix_cache?reset_running_requests=true"], 96),
        (["/sleep?level=1", "/sleep?level=2", "/wake_up"], 0),
        (["/reset_prefix_cache", "/reset_prefix_cache?reset_external=true"], 0),
        (["/reset_prefix_cache", "/pause?clear_cache=true", "/resume"], 0),
    ],
    ids=str,
)
def test_what_it_survives(tiered, reference, device, slow_copies, calls, expected):
    server, prompt = tiered(device=device), random_tokens(100)
    tokens(server, ask(prompt))
    for call in calls:
        server.post(call)
    assert recalled(server, prompt, reference) == expected


@pytest.mark.parametrize("asleep", [False, True])
def test_it_does_not_survive_new_weights(tiered, trained, trained_reference, device, asleep):
    server, prompt = tiered(device=device), random_tokens(100)
    tokens(server, ask(prompt))
    server.post("/sleep?level=1" if asleep else "/reset_prefix_cache")
    assert server.metrics()["kv_offload_cached_blocks"] == 6
    server.post("/update_weights_from_disk", {"model_path": str(trained)})
    server.post("/wake_up")
    assert recalled(server, prompt, trained_reference) == 0


def test_a_request_that_slept_goes_on_from_the_tier(tiered, reference, device):
    server, prompt = tiered(device=device, engine_loop="tests.loops:CrawlingLoop"), random_tokens(100)
    with ThreadPoolExecutor(1) as thread:
        output = thread.submit(tokens, server, ask(prompt, 60))
        wait_until(lambda: server.metrics()["generation_tokens_total"])
        server.post("/sleep?level=1")
        server.post("/wake_up")
        assert output.result() == reference.greedy(prompt, 60)
    assert server.metrics()["kv_offload_recalled_blocks_total"] >= 6
    assert server.metrics()["iteration_tokens_sum"] < 160 + 16


@pytest.fixture
def held_recall(tiered):
    """A server with a request for a prompt whose recall cannot land until the gate is set."""
    server, prompt, gate = tiered(), random_tokens(100), threading.Event()
    tokens(server, ask(prompt))
    server.post("/reset_prefix_cache")
    server.model.engine.executor._streams.transfer.run(gate.wait)
    connection = send_only(server, ask(prompt))
    wait_for_metric(server, "num_requests_kv_fetch_by_stage in_progress", 1)
    # The gauge rises a turn of the event loop before the copies are queued, and tests queue work behind those.
    wait_until(lambda: server.model.engine.connections.tiers.below[0]._num_loads)
    yield server, prompt, connection, gate
    gate.set()


def test_steps_go_on_during_a_recall_and_its_pages_outlast_its_request(held_recall, reference):
    server, prompt, connection, gate = held_recall
    assert tokens(server, ask([1, 2])) == reference.greedy([1, 2], 6)
    connection.close()
    wait_for_metric(server, "kv_cache_usage_perc", 6 / 16)
    gate.set()
    wait_until_quiet(server)
    assert recalled(server, prompt, reference) == 96


def test_a_recall_that_lands_after_new_weights_is_not_used(held_recall, trained, trained_reference):
    server, prompt, connection, gate = held_recall
    server.post("/update_weights_from_disk", {"model_path": str(trained)})
    assert json.load(connection.getresponse())["choices"][0]["token_ids"] == trained_reference.greedy(prompt, 6)
    gate.set()
    wait_until_quiet(server)
    assert recalled(server, prompt, trained_reference) == 0


def test_a_recall_is_not_taken_for_the_later_one_of_its_request(held_recall, reference):
    (server, prompt, connection, gate), second = held_recall, threading.Event()
    try:
        server.model.engine.executor._streams.transfer.run(second.wait)
        server.post("/reset_prefix_cache?reset_running_requests=true")
        wait_for_metric(server, "kv_cache_usage_perc", (6 + 7) / 16)
        gate.set()
        wait_for_metric(server, "kv_offload_recalled_blocks_total", 6)
        assert server.metrics()["num_requests_kv_fetch_by_stage in_progress"] == 1
    finally:
        second.set()
    assert json.load(connection.getresponse())["choices"][0]["token_ids"] == reference.greedy(prompt, 6)


def test_a_sleep_keeps_the_pool_until_a_recall_has_landed(held_recall):
    server, *_, gate = held_recall
    with ThreadPoolExecutor(1) as thread:
        slept = thread.submit(server.post, "/sleep?level=2")
        wait_for_metric(server, "kv_offload_cached_blocks", 0)
        assert not wait([slept], timeout=0.5).done and "kv_cache" not in server.model.control.waiting_for
        gate.set()
        slept.result()


def test_a_peers_kv_does_not_land_on_pages_that_are_still_leaving(tiered, start, reference, monkeypatch):
    copy = host_tier.copy_across
    monkeypatch.setattr(host_tier, "copy_across", lambda *tensors: time.sleep(0.03) or copy(*tensors))
    server, prompt = (
        tiered(prefill_peer=start(kv_role="producer").url, remote_prefill_min_tokens=200),
        random_tokens(100),
    )
    tokens(server, ask(prompt))
    assert recalled(server, random_tokens(240, seed=1), reference) == 240
    assert recalled(server, prompt, reference) == 96


def test_pages_behind_logits_that_are_not_finite_leave_the_tier_too(tiered, reference):
    server, prompt = tiered(), random_tokens(100)
    tokens(server, ask(prompt))
    server.post("/reset_prefix_cache")
    [tier] = server.model.engine.connections.connectors
    tier._own._memory.tensor.fill_(torch.nan)
    assert server.refusal(PATH, ask(prompt))[0] == 500
    assert recalled(server, prompt, reference) == 0


def test_a_peer_is_asked_only_for_what_the_tier_lacks_much_of(tiered, start, reference):
    producer = start(kv_role="producer", num_gpu_blocks_override=16, kv_offload_gb=blocks(64))
    server, prompt = tiered(prefill_peer=producer.url, remote_prefill_min_tokens=32), random_tokens(100)
    assert recalled(server, prompt, reference) == 100
    for each in (server, producer):
        each.post("/reset_prefix_cache")
    growth = Growth(producer)
    assert recalled(server, prompt, reference) == 96 and growth["prompt_tokens_total"] == 0
    server.post("/reset_prefix_cache?reset_external=true")
    assert recalled(server, prompt, reference) == 100 and (growth.fetched, growth.computed) == (96, 4)


def test_an_llm_has_one_too(tiny):
    with LLM(tiny, device="cpu", block_size=16, num_gpu_blocks_override=16, kv_offload_gb=0.01) as llm:
        found = []
        for reset_connector in (False, True, False):
            found += llm.generate([random_tokens(100)], SamplingParams(temperature=0))
            llm.reset_prefix_cache(reset_connector=reset_connector)
    assert [output.num_cached_tokens for output in found] == [0, 96, 0] and found[0].outputs == found[1].outputs
