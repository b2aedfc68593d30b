"""A consumer takes the producer's first token only if it could have sampled that itself."""

import pytest

from monoserve.engine.prompt import AttendedPrompt
from tests.checkpoints import random_tokens
from tests.pair.router import LASTING, PATH, Growth, ask, prefill_body, send_prefill_request, tokens, wait_until_quiet

PROMPT = random_tokens(80)
SEEDED = {"temperature": 1.5, "seed": -3}
ALTERATIONS = [{"seed": 4}, {"seed": None}, {"top_k": 1}, {"logit_bias": {5: 100}}, {"min_tokens": 2}]
ALTERATIONS += [{name: 0.5} for name in ("temperature", "top_p", "min_p", "repetition_penalty")]


@pytest.fixture(params=["no proxy", "routed"])
def send(request, pair):
    """Returns the reply's choice, and how the consumer's metrics grew."""
    producer, consumer = pair(LASTING, kv_load_failure_policy="fail", enable_prefix_caching=False)

    def through(body):
        growth = Growth(consumer)
        [choice] = consumer.post(PATH, send_prefill_request(producer, body) if request.param == "routed" else body)[
            "choices"
        ]
        wait_until_quiet(producer, consumer)
        return choice, growth

    return through


def test_every_way_of_sampling_and_ending_gives_one_servers_reply(send, start):
    alone = start()
    [greedy] = alone.post(PATH, ask(PROMPT, 1))["choices"]
    first = greedy["token_ids"][0]
    for fields in [
        SEEDED,
        SEEDED | {"top_k": 10**30, "top_p": 0.9, "min_p": 0.01},
        {"logit_bias": {first: -100}},
        {"repetition_penalty": 50, "frequency_penalty": 2},
        {"max_tokens": 1},
        {"max_tokens": 2},
        {"stop_token_ids": [first]},
        {"stop": greedy["text"]},
        {"echo": True},
    ]:
        choice, growth = send(ask(PROMPT) | fields)
        assert [choice] == alone.post(PATH, ask(PROMPT) | fields)["choices"], fields
        assert (growth.fetched, growth.computed) == (80, 0), fields
    for fields in [
        {"max_tokens": 0, "echo": True},
        {"min_tokens": 1, "stop_token_ids": [first]},
        {"structured_outputs": {"choice": ["yes", "no"]}},
    ]:
        choice, growth = send(ask(PROMPT) | fields)
        assert [choice] == alone.post(PATH, ask(PROMPT) | fields)["choices"], fields
        assert (growth.fetched, growth.computed) == (79, 1), fields


def test_it_saves_a_step_and_is_counted_like_any_other(send):
    for max_tokens in (1, 6):
        _, growth = send(ask(PROMPT, max_tokens, temperature=1))
        assert (growth["generation_tokens_total"], growth["iteration_tokens_sum"]) == (max_tokens, max_tokens - 1)
        assert growth["time_to_first_token_seconds_count"] == growth["request_queue_time_seconds_count"] == 1
        assert growth["request_inference_time_seconds_sum"] <= growth["e2e_request_latency_seconds_sum"]
        assert (growth["request_num_preemptions_sum"], growth["request_success_total length"]) == (0, 1)


def test_a_prefill_request_that_samples_otherwise_gives_only_its_kv(pair, start):
    """The producer also goes on decoding, into the last page that it leases."""
    (producer, consumer), alone = pair(kv_load_failure_policy="fail"), start()
    body = ask(PROMPT[:70], 20, **SEEDED)
    output = tokens(alone, body)
    longer = ask(PROMPT[:70] + output)
    expected = tokens(alone, longer)
    for altered in ALTERATIONS:
        salt, growth = {"cache_salt": str(altered)}, Growth(consumer)
        handover = producer.post(PATH, prefill_body(body) | {"max_tokens": 20} | altered | salt)["kv_transfer_params"]
        decode_request = body | salt | {"kv_transfer_params": handover}
        assert (tokens(consumer, decode_request), growth.fetched) == (output, 69), altered
        assert (tokens(consumer, longer | salt), growth["prefix_cache_hits_total"]) == (expected, 80), altered


def test_without_a_proxy_the_consumers_own_seed_decides(pair, start):
    (_, consumer), alone = pair({"seed": 1}, seed=2), start(seed=2)
    bodies = [ask(random_tokens(80, seed), temperature=2) for seed in range(5)]
    assert [tokens(consumer, body) for body in bodies] == [tokens(alone, body) for body in bodies]


def test_behind_a_router_servers_do_not_repeat_each_others_draws(start):
    producers, consumer = [start(kv_role="producer") for _ in range(2)], start(kv_role="consumer")
    bodies, growth = [ask(PROMPT, 1, temperature=2, cache_salt=str(n)) for n in range(20)], Growth(consumer)
    drawn = [tokens(consumer, send_prefill_request(producers[n % 2], body)) for n, body in enumerate(bodies)]
    assert not growth.computed and drawn[::2] != drawn[1::2]


def test_choices_that_end_with_their_first_token_share_one_read(pair, start):
    (_, consumer), body = pair(), ask(PROMPT, 1, n=3, **SEEDED)
    growth = Growth(consumer)
    assert consumer.post(PATH, body)["choices"] == start().post(PATH, body)["choices"]
    assert (growth.fetched, growth.computed) == (80, 2 * 16)


def test_a_token_outside_the_vocabulary_never_reaches_the_device(pair, reference, monkeypatch, caplog):
    _, consumer = pair()
    monkeypatch.setattr(AttendedPrompt, "first_token", 10**6)
    assert tokens(consumer, ask(PROMPT)) == reference.greedy(PROMPT, 6)
    assert "not in the vocabulary" in caplog.text
