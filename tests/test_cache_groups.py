"""Cache groups in the whole engine: how the pool is laid out, and sliding-window layers that give their pages back."""

from pathlib import Path

import pytest
import torch

from bench.shapes import SHAPES
from monoserve.core.cache import DRAFTER, AllTokens, Recurrent, Window
from monoserve.core.errors import StartupError
from monoserve.models.registry import parse_config
from monoserve.runner.cache_layout import lay_out_pool
from monoserve_kernels.attention.layer_kv import LayerKV
from tests.checkpoints import Reference, make_checkpoint, random_tokens
from tests.connectors.test_extending import Attic
from tests.engines import load, run
from tests.lora.adapters import assert_greedy
from tests.pair.conftest import all_logs, stack, start  # noqa: F401
from tests.pair.router import PATH, TO_PRODUCER, Growth, ask, send_prefill_request, tokens, wait_until_quiet
from tests.speculation.steps import LURE, counts, make_drafter

MODELS = {
    # One page table of full attention and three of sliding windows, each with two layers.
    "gemma3": (
        "Gemma3Text",
        {"num_hidden_layers": 8, "layer_types": [*["sliding_attention"] * 6, *["full_attention"] * 2]},
    ),
    # The same tables, but with two sizes of heads, and layers that share KV.
    "gemma4": ("Gemma4Text", {"enable_moe_block": False, "hidden_size_per_layer_input": 0}),
    "windows-only": ("Mistral", {"sliding_window": 33}),
}
SMALL = {"num_gpu_blocks_override": 20, "max_num_batched_tokens": 64, "max_num_seqs": 4}  # 320 tokens of every layer


@pytest.fixture(scope="module", params=MODELS)
def windowed(request, tmp_path_factory):
    architecture, options = MODELS[request.param]
    folder = make_checkpoint(tmp_path_factory.mktemp(request.param), architecture, **options)
    return folder, Reference(folder)


def layout_of(shape, drafter=None):
    config, own = (name and parse_config(SHAPES[name], {}, Path(name)) for name in (shape, drafter))
    states = config.delta_net and config.delta_net.shape(torch.bfloat16)
    return lay_out_pool(config, own.attention if own else (), 64, torch.bfloat16, states)


def test_a_recurrent_state_is_a_list_of_usual_pages():
    layout = layout_of("qwen3.5-9b")
    assert layout.page_bytes == 8 * 2**18
    assert [group.policy for group in layout.groups] == [AllTokens(), Recurrent(snapshot_pages=26, log_pages=5)]


def test_the_groups_of_real_shapes():
    plain, gemma, drafted = layout_of("qwen3-8b"), layout_of("gemma-3-27b"), layout_of("qwen3-8b", "qwen3-0.6b")
    assert [(group.policy, group.tables) for group in plain.groups] == [(AllTokens(), range(1))]
    assert [(group.policy, group.tables) for group in gemma.groups] == [
        (AllTokens(), range(1)),
        (Window(1024), range(1, 6)),
    ]
    assert [(group.name, group.tables) for group in drafted.groups] == [
        ("full attention", range(1)),
        (DRAFTER, range(1)),
    ]
    assert (plain.page_bytes, gemma.page_bytes, drafted.page_bytes) == (36 * 2**18, 11 * 2**19, (36 + 28) * 2**18)


@pytest.mark.parametrize(
    ("shape", "drafter"),
    [("gemma-3-27b", None), ("gemma-3-27b", "qwen3-0.6b"), ("qwen3-8b", "gemma-3-27b"), ("gemma-4-26b-a4b", None)],
)
def test_no_two_layers_overlap_in_a_page_and_each_head_is_one_run(shape, drafter):
    layout = layout_of(shape, drafter)
    for table in range(layout.num_tables):
        [size] = {place.spec.head_size for place in (*layout.served, *layout.drafter) if place.table == table}
        served, own = (
            [
                LayerKV(None, place.layout, place.first_row, None, None).rows_of(torch.zeros(64), torch.arange(64))
                for place in places
                if place.table == table
            ]
            for places in (layout.served, layout.drafter)
        )
        rows = torch.cat([each.flatten() for each in served + own])
        assert len(rows.unique()) == len(rows) and 0 <= rows.min() <= rows.max() < layout.page_size // size
        by_head = torch.stack(served).flatten(0, 2)
        assert by_head.max() < layout.served_size // size and (by_head.amax(0)[:-1] < by_head.amin(0)[1:]).all()


def test_a_request_runs_in_a_pool_too_small_for_all_its_tokens_and_its_next_turn_hits(windowed, device):
    (folder, reference), prompt = windowed, random_tokens(500)
    engine = load(folder, device=device, **SMALL).engine
    engine.executor.copy_pages(lambda: engine.executor.pages.fill_(torch.nan)).synchronize()
    reply = reference.greedy(prompt, 60)
    turns = [prompt, prompt + reply + random_tokens(30, 1), [*prompt, *reply, *random_tokens(25, 1), *[7] * 20]]
    outputs = run(engine, *([{"prompt": turn, "max_tokens": 60, "logprobs": 0}] for turn in turns))
    assert [output.num_cached for [output] in outputs] == [0, 544, 576]
    for turn, [output] in zip(turns, outputs, strict=True):
        assert_greedy(reference, turn, output.tokens)
        ours = torch.tensor([entry.logprob for entry in output.logprobs])
        torch.testing.assert_close(ours, reference.score(turn + output.tokens)[-60:], atol=1e-4, rtol=0)
    assert not engine.scheduler.table.num_preemptions


def test_idle_contexts_stay_cached_while_a_long_prompt_churns_through_window_pages(windowed):
    """The contexts fill a quarter of the pool. The prompt leaves more window pages behind than the rest could hold."""
    (folder, reference), churn = windowed, {"prompt": random_tokens(800), "max_tokens": 1}
    engine = load(folder, **SMALL | {"num_gpu_blocks_override": 32}).engine
    jobs = [{"prompt": random_tokens(65, seed), "max_tokens": 2} for seed in (1, 2)]
    *_, again = run(engine, jobs, [churn], jobs)
    assert [output.num_cached for output in again] == [64, 64]
    assert_greedy(reference, jobs[0]["prompt"], again[0].tokens)


def test_a_context_that_the_pool_cannot_hold_is_refused(windowed):
    with pytest.raises(StartupError, match=r"would hold \d+ tokens, too few for --max-model-len 1000"):
        load(windowed[0], num_gpu_blocks_override=3, max_model_len=1000)


@pytest.mark.parametrize("loop", ["sync", "tests.loops:DeepLoop"])
def test_a_crowd_with_shared_prefixes_and_preemptions(windowed, device, loop):
    folder, reference = windowed
    prompts = [[*random_tokens(150, seed % 2)[: 20 + 21 * seed], seed] for seed in range(7)] + [[1], [2], [3], [4]]
    engine = load(
        folder,
        device=device,
        engine_loop=loop,
        **SMALL | {"num_gpu_blocks_override": 9},
    ).engine
    [outputs] = run(engine, [{"prompt": prompt, "max_tokens": 70} for prompt in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output.tokens) == 70
        assert_greedy(reference, prompt, output.tokens)
    assert engine.scheduler.table.num_preemptions and any(output.num_cached for output in outputs)


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3"])
def test_drafts_change_no_token(windowed, device, tmp_path, method):
    folder, jobs = (
        windowed[0],
        [{"prompt": random_tokens(n, n), "max_tokens": 60, "logit_bias": LURE} for n in (5, 130)],
    )
    config = make_drafter(method, folder, tmp_path / "drafter") | {"adaptive": False}
    engine = load(folder, device=device, speculative_config=config, **SMALL).engine
    expected = [output.tokens for output in run(load(folder).engine, jobs)[0]]
    assert [[output.tokens for output in outputs] for outputs in run(engine, jobs, jobs)] == [expected] * 2
    drafted, accepted = counts(engine)
    assert 0 < accepted < drafted


@pytest.mark.parametrize("calls", [["/reset_prefix_cache"], ["/sleep?level=1", "/wake_up"]], ids=str)
def test_the_host_tier_brings_a_context_back_without_what_lies_behind_its_windows(start, windowed, device, calls):  # noqa: F811
    (folder, reference), prompt = windowed, random_tokens(400)
    server = start(folder, device=device, kv_offload_gb=0.01, **SMALL)
    reply = tokens(server, ask(prompt, 20))
    for call in calls:
        server.post(call)
    growth, turn = Growth(server), [*prompt, *reply, 5]
    assert tokens(server, ask(turn)) == reference.greedy(turn, 6)
    assert growth.fetched == 416
    assert growth["kv_offload_recalled_blocks_total"] == (26 + 3 * 3 if "gemma" in folder.name else 2)
    wait_until_quiet(server)


class Front(Attic):
    """Keeps the blocks of a prompt that counts upwards, as far as token 64."""

    def evicting(self, blocks):
        super().evicting({page: key for page, key in blocks.items() if key.tokens[0] < 64})


class Back(Attic):
    def evicting(self, blocks):
        super().evicting({page: key for page, key in blocks.items() if key.tokens[0] >= 64})


@pytest.mark.parametrize(
    ("tiers", "length", "kept"),
    [(["Attic"], 300, 130), (["Front", "Back"], 81, 81)],
    ids=["one is offered the pages far behind a window too", "two have a part each"],
)
def test_users_tiers_bring_a_context_back(start, windowed, tiers, length, kept):  # noqa: F811
    (folder, reference), prompt = windowed, list(range(length))
    server = start(folder, connector=[f"{__name__}:{name}" for name in tiers], **SMALL)
    tokens(server, ask(prompt))
    server.post("/reset_prefix_cache")
    growth = Growth(server)
    assert tokens(server, ask(prompt[:kept])) == reference.greedy(prompt[:kept], 6)
    assert growth.fetched == kept // 16 * 16


def test_a_prefill_request_that_decodes_on_does_not_wait_for_its_own_lease(start, windowed):  # noqa: F811
    folder, pages = windowed[0], 10 if "gemma" in windowed[0].name else 4
    producer = start(folder, kv_role="producer", **SMALL | {"num_gpu_blocks_override": pages})
    prompt = random_tokens(min(producer.model.engine.executor.capacity.max_model_len, 400) - 80)
    producer.post(PATH, ask(prompt, 80) | {"kv_transfer_params": TO_PRODUCER})
    assert producer.metrics()["num_preemptions_total"] == 0


def test_prefill_on_one_server_and_decode_on_another(start, windowed):  # noqa: F811
    folder, reference = windowed
    producer = start(folder, kv_role="producer", **SMALL)
    consumer = start(folder, prefill_peer=producer.url, remote_prefill_min_tokens=0, **SMALL)
    for length, fields in [(400, {}), (401, {"logprobs": 0}), (416, {"logprobs": 0}), (20, {}), (399, {"n": 2})]:
        growth, prompt = Growth(consumer), random_tokens(length, length)
        body = ask(prompt, 40, **fields)
        reply = consumer.post(PATH, send_prefill_request(producer, body) if length == 401 else body)
        assert {tuple(choice["token_ids"]) for choice in reply["choices"]} == {tuple(reference.greedy(prompt, 40))}
        assert growth.fetched == length - ("logprobs" in fields) and not growth.failed
    wait_until_quiet(producer, consumer)


def test_a_drafter_on_the_decode_side_alone(start, windowed, tmp_path):  # noqa: F811
    """Without a full-attention layer, the drafter makes the first page table keep all tokens, which the peer lacks."""
    (folder, reference), prompt = windowed, random_tokens(100)
    producer, config = start(folder, kv_role="producer"), make_drafter("eagle3", folder, tmp_path / "head")
    consumer = start(folder, prefill_peer=producer.url, remote_prefill_min_tokens=0, speculative_config=config)
    if "gemma" in folder.name:
        assert tokens(consumer, ask(prompt, 20)) == reference.greedy(prompt, 20)
        assert consumer.metrics()["prompt_tokens_by_source_total external_kv_transfer"] == 100
    else:
        assert "the last 33 tokens there and all tokens here" in str(consumer.refusal(PATH, ask(prompt)))
