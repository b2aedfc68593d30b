"""Qwen3.5 and Gemma 4 as they are published, with their encoders, and with every part that a text model can have."""

import pytest
import torch

from tests.checkpoints import Reference, random_tokens
from tests.engines import load, run
from tests.pair.conftest import spawn, stack, start  # noqa: F401
from tests.pair.router import PATH, Growth, ask
from tests.speculation.steps import LURE, assert_some_accepted_and_some_rejected
from tests.whole import CROWD, CROWDED, FAMILIES, make_whole


@pytest.fixture(scope="module", params=FAMILIES)
def whole(request, tmp_path_factory):
    folder, text = make_whole(tmp_path_factory.mktemp(request.param), request.param)
    return folder, Reference(text)


def test_a_crowd_with_chunks_hits_preemptions_and_drafts(whole, device):
    folder, reference = whole
    engine = load(folder, device=device, **CROWDED).engine
    [outputs] = run(engine, [{"prompt": each, "max_tokens": 60, "logprobs": 0, "logit_bias": LURE} for each in CROWD])
    for prompt, output in zip(CROWD, outputs, strict=True):
        ours = torch.tensor([entry.logprob for entry in output.logprobs])
        torch.testing.assert_close(ours, reference.score(prompt + output.tokens)[-60:], atol=2e-4, rtol=0)
    assert engine.scheduler.table.num_preemptions and any(output.num_cached for output in outputs)
    assert_some_accepted_and_some_rejected(engine)


def test_a_pair_gives_transformers_logprobs(whole, start, spawn, device):  # noqa: F811
    """Few tokens follow the last snapshot, so an error in its last inputs to the convolution has no time to fade."""
    (folder, reference), prompt, begin = whole, random_tokens(104), spawn if device == "cuda" else start
    settings = {"device": device, "max_num_batched_tokens": 48, "max_num_seqs": 2}
    producer = begin(folder, kv_role="producer", **settings)
    consumer = begin(folder, prefill_peer=producer.url, remote_prefill_min_tokens=0, **settings)
    growth, [choice] = Growth(consumer), consumer.post(PATH, ask(prompt, logprobs=0))["choices"]
    expected = reference.score(prompt + choice["token_ids"])[-6:].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-4)
    assert growth.fetched >= 96 and not growth.failed
