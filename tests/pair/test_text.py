"""A pair gives one server's text, in fp32 and with blocks of the usual size."""

import itertools

import pytest

from tests.checkpoints import SMOLLM, random_tokens
from tests.pair.router import PATH, Growth, ask, send_prefill_request, wait_until_quiet
from tests.servers import thread_server

SIZES = {"block_size": 64, "num_gpu_blocks_override": 64, "max_num_batched_tokens": 96}
STORY = random_tokens(270)
SALTS = map(str, itertools.count())


@pytest.fixture(scope="module")
def servers(tiny):
    with (
        thread_server(tiny, **SIZES) as alone,
        thread_server(tiny, kv_role="producer", **SIZES) as producer,
        thread_server(tiny, prefill_peer=producer.url, remote_prefill_min_tokens=0, **SIZES) as consumer,
    ):
        yield alone, producer, consumer


@pytest.fixture(params=["no proxy", "routed"])
def check(request, servers):
    """Compares the pair with one server, and returns the tokens that the consumer read and that it computed."""
    (alone, producer, consumer), salt = servers, next(SALTS)

    def compare(length, **fields):
        body, growth = ask(STORY[:length], 5, **fields), Growth(consumer)
        expected = alone.post(PATH, body)["choices"]
        body["cache_salt"] = salt
        got = consumer.post(PATH, send_prefill_request(producer, body) if request.param == "routed" else body)[
            "choices"
        ]
        assert [(c["text"], c["token_ids"]) for c in got] == [(c["text"], c["token_ids"]) for c in expected]
        for ours, theirs in zip(got, expected, strict=True) if "logprobs" in fields else ():
            assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs["logprobs"]["token_logprobs"], abs=1e-3)
        wait_until_quiet(producer, consumer)
        assert not growth.failed and not producer.metrics()["nixl_num_kv_expired_reqs_total"]
        return growth.fetched, growth.computed

    return compare


@pytest.mark.parametrize("length", [1, 63, 64])
def test_a_prompt_of_one_block_stays(check, length):
    assert check(length, logprobs=0) == (0, length)


@pytest.mark.parametrize("length", [65, 127, 128, 129, 270])
def test_prompts_around_block_boundaries_and_in_chunks(check, length):
    assert check(length) == (length, 0)


@pytest.mark.parametrize("length", [65, 127, 128, 129, 270])
def test_logprobs_come_from_one_token_computed_on_the_consumer(check, length):
    assert check(length, logprobs=0) == (length - 1, 1)


def test_partial_and_full_hits_on_the_consumer(check):
    assert check(70) == (70, 0)
    assert check(200) == (136, 0)
    assert check(200, logprobs=0) == (0, 8)
    assert check(192, logprobs=0) == (0, 64)
    assert check(193, logprobs=0) == (0, 1)


def test_choices_share_one_read(check):
    assert check(140, n=3, temperature=1, seed=5) == (140, 2 * 12)
    assert check(270, n=2, temperature=1, seed=5, logprobs=0) == (269 - 128, 1 + 14)


def test_a_real_model_between_two_processes(spawn, start):
    producer = spawn(SMOLLM, kv_role="producer", enable_prefix_caching=False, **SIZES)
    consumer = start(SMOLLM, prefill_peer=producer.url, remote_prefill_min_tokens=0, **SIZES)
    body = ask(" ".join(f"On day {day} the keeper counted {3 * day} ships." for day in range(1, 7)))
    reply = consumer.post(PATH, body)
    assert reply["choices"] == producer.post(PATH, body)["choices"]
    assert consumer.metrics()["external_prefix_cache_hits_total"] == reply["usage"]["prompt_tokens"]
