"""Recurrent state in the whole engine. Logprobs are compared, since a token applied twice may change no greedy one."""

import itertools

import pytest
import torch

from monoserve.core.errors import StartupError
from monoserve.models.registry import read_config
from tests.checkpoints import Reference, make_checkpoint, random_tokens
from tests.engines import load, run
from tests.pair.conftest import all_logs, stack, start  # noqa: F401
from tests.pair.router import PATH, Growth, ask, send_prefill_request, tokens, wait_until_quiet
from tests.speculation.steps import LURE, assert_some_accepted_and_some_rejected, drafting, make_drafter, plain_outputs

SMALL = {"num_gpu_blocks_override": 120, "max_num_batched_tokens": 96, "max_num_seqs": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("recurrent"), "Qwen3_5Text")


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


def load_over_nan(folder, **settings):
    engine = load(folder, **SMALL | settings).engine
    engine.executor.copy_pages(lambda: engine.executor.pages.view(torch.uint8).fill_(255)).synchronize()
    return engine


def check(engine, reference, *rounds, max_tokens=10, **params):
    """Runs each round's prompts together, compares them with transformers, and returns their outputs by round."""
    jobs = [[{"prompt": each, "max_tokens": max_tokens, "logprobs": 0} | params for each in turn] for turn in rounds]
    outputs = run(engine, *jobs)
    for prompt, output in zip(itertools.chain(*rounds), itertools.chain(*outputs), strict=True):
        ours = torch.tensor([entry.logprob for entry in output.logprobs])
        torch.testing.assert_close(ours, reference.score(prompt + output.tokens)[-max_tokens:], atol=2e-4, rtol=0)
    return outputs


def hits(outputs):
    return [[output.num_cached for output in turn] for turn in outputs]


def test_each_kind_of_snapshot_is_hit_and_gives_the_same_answer(folder, reference, device):
    prompt, system = random_tokens(107), random_tokens(70, 1)
    reply = reference.greedy(prompt, 80)
    expected = [
        ([prompt], [0]),
        ([prompt, prompt], [96, 96]),  # further samples
        ([prompt[:-5] + random_tokens(30, 2)], [96]),  # a next turn without the reasoning, or the tokens that opened it
        ([prompt + reply + random_tokens(30, 3)], [160]),  # one that keeps the reply
        ([system + random_tokens(40, seed) for seed in (4, 5, 6)], [0, 64, 64]),
    ]
    engine = load_over_nan(folder, device=device)
    assert hits(check(engine, reference, *(turn for turn, _ in expected), max_tokens=80)) == [n for _, n in expected]


@pytest.mark.parametrize("loop", ["sync", "tests.loops:DeepLoop"])
def test_a_crowd_with_shared_prefixes_and_preemptions(folder, reference, device, loop):
    prompts = [[*random_tokens(150, seed % 2)[: 20 + 21 * seed], seed] for seed in range(7)] + [[1], [2], [3], [4]]
    engine = load_over_nan(folder, device=device, engine_loop=loop, num_gpu_blocks_override=40)
    [cached] = hits(check(engine, reference, prompts, max_tokens=70))
    assert engine.scheduler.table.num_preemptions and any(cached)


@pytest.mark.parametrize(("method", "depth"), [("ngram", 3), ("eagle3", 2), ("ngram", 20)])
def test_rejected_drafts_leave_no_trace_in_a_state_or_a_snapshot(folder, reference, device, tmp_path, method, depth):
    """Every third plan makes no drafts, so steps without them follow both accepted and rejected ones."""
    prompts, settings = [random_tokens(5), random_tokens(45)], drafting(make_drafter(method, folder, tmp_path), depth)
    engine = load_over_nan(folder, device=device, **settings)
    speculation, plans = engine.scheduler.speculation, itertools.count()
    plan = speculation.plan
    speculation.plan = lambda builder, decoding, *rest: plan(builder, decoding, *rest) if next(plans) % 3 else decoding
    plain = plain_outputs(folder, [{"prompt": each, "max_tokens": 110, "logit_bias": LURE} for each in prompts])
    turns = [prompt + output.tokens + [7] * 9 for prompt, output in zip(prompts, plain, strict=True)]
    _, cached = hits(check(engine, reference, prompts, turns, max_tokens=110, logit_bias=LURE))
    assert all(count > len(prompt) + 40 for prompt, count in zip(prompts, cached, strict=True))
    assert_some_accepted_and_some_rejected(engine)


def test_a_draft_model_with_recurrent_layers_is_refused(folder):
    with pytest.raises(StartupError, match="has recurrent layers, which a draft model must not have"):
        load(folder, speculative_config={"model": str(folder)})


@pytest.mark.parametrize("calls", [["/reset_prefix_cache"], ["/sleep?level=1", "/wake_up"]], ids=str)
def test_the_host_tier_brings_back_the_kv_and_one_snapshot(start, folder, reference, device, calls):  # noqa: F811
    server, prompt = start(folder, device=device, kv_offload_gb=0.01, **SMALL), random_tokens(200)
    reply = tokens(server, ask(prompt, 20))
    for call in calls:
        server.post(call)
    growth, turn = Growth(server), [*prompt, *reply, 5]
    assert tokens(server, ask(turn)) == reference.greedy(turn, 6)
    snapshot = server.model.engine.executor.capacity.recurrent.snapshot_pages
    assert (growth.fetched, growth["kv_offload_recalled_blocks_total"]) == (192, 12 + snapshot)
    wait_until_quiet(server)


def test_a_consumer_applies_each_token_once_even_if_it_alone_drafts(start, folder, reference):  # noqa: F811
    producer, drafts = start(folder, kv_role="producer", **SMALL), {"method": "ngram", "num_speculative_tokens": 12}
    consumer = start(folder, prefill_peer=producer.url, remote_prefill_min_tokens=0, speculative_config=drafts, **SMALL)
    cases = [(200, {}, 192), (199, {}, 176), (208, {"logprobs": None}, 192), (20, {}, 0), (150, {"n": 2}, 128)]
    for length, fields, fetched in cases:
        growth, prompt = Growth(consumer), random_tokens(length, length)
        body = ask(prompt, 12, **{"logprobs": 0} | fields)
        reply = consumer.post(PATH, send_prefill_request(producer, body) if length == 199 else body)
        for choice in reply["choices"]:
            assert choice["token_ids"] == reference.greedy(prompt, 12)
            if choice["logprobs"]:
                expected = reference.score(prompt + choice["token_ids"])[-12:].tolist()
                assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-4)
        assert (growth.fetched, growth.failed) == (fetched, 0)
    wait_until_quiet(producer, consumer)


def test_the_state_does_not_change_the_block_size(start, folder):  # noqa: F811
    """So two sides can differ in it only if they are told to, and then the error says so."""
    producer = start(folder, kv_role="producer", **SMALL | {"block_size": 32})
    consumer = start(folder, prefill_peer=producer.url, remote_prefill_min_tokens=0, **SMALL)
    assert "block size is 32 there and 16 here" in str(consumer.refusal(PATH, ask(random_tokens(100))))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim"),
        ({"linear_key_head_dim": 96}, "linear_key_head_dim"),
        ({"linear_num_key_heads": 2}, "multiple of its linear_num_key_heads"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"layer_types": ["full_attention"]}, "must name every layer"),
        ({"layer_types": ["linear_attention"] * 3}, "full_attention for at least one"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types"),
    ],
)
def test_other_arithmetic_is_refused_by_name(folder, overrides, words):
    with pytest.raises(StartupError, match=words):
        read_config(folder, overrides)
