"""Drafts on the decode side of a pair, whether or not the prefill side has the drafter."""

import itertools
import json

import pytest
import torch

from tests.checkpoints import random_tokens
from tests.pair.router import Growth, ask, send_prefill_request, tokens, wait_until_quiet
from tests.speculation.drafts import make_head
from tests.speculation.steps import make_drafter

PROMPT = random_tokens(70)
LIKELY = {"logit_bias": {"5": 6, "6": 6}}  # so that any drafter is often right
DRAFTED, ACCEPTED = "spec_decode_num_draft_tokens_total", "spec_decode_num_accepted_tokens_total"


@pytest.mark.parametrize(
    ("method", "on_both"), [("ngram", False), ("draft_model", True), ("eagle3", False), ("eagle3", True)]
)
def test_greedy_output_is_that_of_one_plain_server(start, pair, tiny, tmp_path, reference, caplog, method, on_both):
    """Only an EAGLE head changes the part of the producer's pages that is read."""
    drafting = {"speculative_config": make_drafter(method, tiny, tmp_path / "drafter") | {"adaptive": False}}
    (producer, consumer), plain = pair(drafting if on_both else None, **drafting), start()
    consumer.model.engine.executor._worker.model.context.kv.pool.fill_(float("nan"))
    growth = Growth(consumer)
    assert tokens(consumer, ask(PROMPT, 30)) == reference.greedy(PROMPT, 30)
    for seed, fields in enumerate([{}, {"logprobs": 0}], 1):
        body = ask(random_tokens(64, seed), 30, **LIKELY, **fields)
        assert tokens(consumer, send_prefill_request(producer, body)) == tokens(plain, body)
    assert growth.fetched == 70 + 64 + 63 and 0 < growth[ACCEPTED] < growth[DRAFTED]
    assert ("lacks this server's EAGLE-3 head" in caplog.text) == (method == "eagle3" and not on_both)
    wait_until_quiet(producer, consumer)


def test_a_heads_kv_comes_along_with_the_prompts(start, pair, tiny, tmp_path):
    drafting = {"speculative_config": {"model": str(make_head(tiny, tmp_path)), "adaptive": False}}
    pools = []
    for server in (start(**drafting), pair(drafting, **drafting)[1]):
        tokens(server, ask(PROMPT, 2))
        kv = server.model.engine.executor._worker.drafter.passes.context.kv.of_layer(0)
        pools.append(kv.pool[kv.rows_of(torch.arange(4)[:, None], torch.arange(16))])
    assert pools[0].abs().min() > 0 and pools[0].allclose(pools[1], atol=1e-5)


def test_a_plain_consumer_reads_from_a_producer_with_a_head(pair, tiny, tmp_path, reference):
    _, consumer = pair({"speculative_config": {"model": str(make_head(tiny, tmp_path))}})
    growth = Growth(consumer)
    assert tokens(consumer, ask(PROMPT, 10)) == reference.greedy(PROMPT, 10) and growth.fetched == len(PROMPT)


@pytest.mark.gpu
@pytest.mark.parametrize("on_both", [False, True])
def test_a_head_on_one_card_through_a_sleep(spawn, start, tiny, tmp_path, on_both):
    config = json.dumps({"model": str(make_head(tiny, tmp_path)), "adaptive": False})
    small = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 64}
    producer = spawn(kv_role="producer", speculative_config=config if on_both else "{}", **small)
    consumer = spawn(prefill_peer=producer.url, remote_prefill_min_tokens=0, speculative_config=config, **small)
    plain, growth = start(), Growth(consumer)
    for seed in range(2):
        body = ask(random_tokens(70, seed), 30, **LIKELY)
        assert tokens(consumer, body) == tokens(plain, body)
        for path, server in itertools.product(["/sleep?level=2", "/wake_up"], [producer, consumer]) if not seed else ():
            server.post(path)
    assert growth.fetched == 140 and 0 < growth[ACCEPTED] < growth[DRAFTED]
