"""A checkpoint's scales for an FP8 KV cache: against transformers, and through updates, sleep and NIXL."""

import pytest
import torch
from safetensors.torch import save

from monoserve import LLM, SamplingParams
from monoserve.core.errors import StartupError
from tests.checkpoints import Reference, make_checkpoint, random_tokens
from tests.engines import load, score
from tests.operate.traffic import complete
from tests.pair.conftest import stack, start  # noqa: F401
from tests.pair.router import ask, send_prefill_request, tokens
from tests.quantized import read_all, rewrite, round_kv
from tests.servers import thread_server

PROMPT = random_tokens(70)
SMALL = {"kv_cache_dtype": "fp8", "max_num_seqs": 2, "max_num_batched_tokens": 48}
BY_HEAD = torch.tensor([[[11.0, 23.0], [37.0, 19.0]], [[29.0, 13.0], [17.0, 41.0]]])  # layer, K/V, KV head
BY_LAYER = BY_HEAD[:, :, :1]


def named(scales, key="k_scale", value="v_scale"):
    return {
        f"model.layers.{layer}.self_attn.{name}": scales[layer, part].clone().squeeze()
        for layer in range(2)
        for part, name in enumerate((key, value))
    }


@pytest.fixture(scope="module")
def large(tiny, tmp_path_factory):
    """It computes what `tiny` does, but with keys and values far beyond FP8's 448. It has no scales."""
    factors = {"k_proj": 2**10, "v_proj": 2**10, "q_proj": 2**-10, "o_proj": 2**-10}
    tensors = {name: tensor * factors.get(name.split(".")[-2], 1) for name, tensor in read_all(tiny).items()}
    return rewrite(tiny, tmp_path_factory.mktemp("kv") / "large", tensors)


@pytest.fixture(scope="module")
def scaled(large):
    return rewrite(large, large.with_name("scaled"), read_all(large) | named(BY_HEAD))


@pytest.mark.parametrize(
    ("scales", "names"),
    [
        pytest.param(BY_HEAD, (), id="compressed-tensors"),
        pytest.param(BY_LAYER, ("k_proj.k_scale", "v_proj.v_scale"), id="modelopt"),
        pytest.param(BY_LAYER, ("k_proj.output_scale", "v_proj.output_scale"), id="older"),
        pytest.param(BY_LAYER, ("attn.k_scale", "attn.v_scale"), id="vllm"),
        pytest.param(BY_LAYER[:, [0, 0]], ("kv_scale", "kv_scale"), id="shared"),
    ],
)
def test_scales_are_applied_in_each_spelling(large, tmp_path, device, scales, names):
    folder = rewrite(large, tmp_path / "m", read_all(large) | named(scales, *names))
    [text], ours = score(load(folder, device=device, **SMALL).engine, [PROMPT])
    rounded, exact = round_kv(Reference(large), scales).score(text), Reference(large).score(text)
    assert (ours - exact).abs().mean() < 0.1
    assert (ours - rounded).abs().mean() < (exact - rounded).abs().mean() / 10


def test_a_cache_in_the_models_dtype_needs_no_scales(scaled, reference):
    [text], ours = score(load(scaled).engine, [PROMPT])
    torch.testing.assert_close(ours, reference.score(text), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layer", "tensor", "message"),
    [
        (1, torch.tensor(0.0), "finite and positive"),
        (1, torch.tensor([1.0, torch.nan]), "finite and positive"),
        (1, torch.tensor(1e300, dtype=torch.float64), "finite and positive"),
        (1, torch.ones(3), "each of the 2 KV heads"),
        (1, torch.tensor(1), "not a float"),
        (2, torch.tensor(1.0), "no layer"),
    ],
)
def test_scales_that_cannot_be_applied_are_refused(tiny, tmp_path, layer, tensor, message):
    folder = rewrite(tiny, tmp_path / "m", read_all(tiny) | {f"model.layers.{layer}.self_attn.v_scale": tensor})
    with pytest.raises(StartupError, match=message):
        load(folder, **SMALL)


def test_scales_through_sleep_and_updates(large, scaled, reference, device):
    with thread_server(scaled, device=device, **SMALL) as server:

        def scored():
            reply = complete(server, PROMPT, max_tokens=5, echo=True, logprobs=0)
            return reply["choices"][0]["logprobs"]["token_logprobs"][1:]

        first = scored()
        assert (torch.tensor(first[:-5]) - reference.score(PROMPT)).abs().mean() < 0.1
        for level in (1, 2):
            server.post(f"/sleep?level={level}")
            server.post("/wake_up")
            assert scored() == first
        server.post("/sleep?level=2")
        server.post("/update_weights", save(read_all(large)))  # as from a trainer, which has no scales
        server.post("/wake_up")
        assert scored() == first
        assert server.refusal("/update_weights", save(read_all(large) | named(BY_HEAD * torch.inf)))[0] == 400
        assert scored() == first
        server.post("/update_weights_from_disk", {"model_path": str(large)})  # as if it had been started on that
        assert (torch.tensor(scored()[:-5]) - reference.score(PROMPT)).abs().mean() > 0.3
        server.post("/update_weights?complete=true", save(named(BY_HEAD)))
        assert scored() == first


def test_an_llm_takes_scales_with_its_weights(large, scaled):
    def answer(llm):
        return llm.generate([PROMPT], SamplingParams(temperature=0, logprobs=0))[0].outputs[0].cumulative_logprob

    settings = {"device": "cpu", "enable_prefix_caching": False, "num_gpu_blocks_override": 16, **SMALL}
    with LLM(scaled, **settings) as served, LLM(large, **settings) as updated:
        assert answer(updated) != answer(served)
        updated.update_weights(read_all(scaled))
        assert answer(updated) == answer(served)


def test_a_draft_model_has_scales_of_its_own(scaled, device):
    engine = load(scaled, device=device, speculative_config={"model": str(scaled), "adaptive": False}, **SMALL).engine
    score(engine, [PROMPT], max_tokens=20)
    tally = engine.scheduler.speculation.tally
    assert sum(tally.accepted) > 0.8 * sum(tally.drafted)


def test_a_pair_shares_kv_only_under_the_same_scales(large, scaled, start):  # noqa: F811
    producer = start(scaled, kv_role="producer", **SMALL)
    consumer = start(large, kv_role="consumer", kv_load_failure_policy="fail", **SMALL)
    status, reply = consumer.call("/v1/completions", send_prefill_request(producer, ask(PROMPT)))
    assert status >= 400 and "checksum" in reply["error"]["message"]
    consumer = start(scaled, kv_role="consumer", kv_load_failure_policy="fail", **SMALL)
    assert tokens(consumer, send_prefill_request(producer, ask(PROMPT))) == tokens(producer, ask(PROMPT))


def test_a_layer_that_shares_kv_reads_it_with_the_scales_of_the_layer_that_stored_it(tmp_path, device):
    plain = make_checkpoint(tmp_path / "plain", "Gemma4Text", enable_moe_block=False)
    scales = torch.linspace(0.01, 0.2, 12).view(6, 2, 1)
    given = {
        f"model.layers.{i}.self_attn.{part}_scale": scales[i, j].clone()
        for i in range(6)
        for j, part in enumerate("kv")
    }
    folder = rewrite(plain, tmp_path / "scaled", read_all(plain) | given)
    [text], ours = score(load(folder, device=device, **SMALL).engine, [PROMPT])
    rounded, exact = round_kv(Reference(plain), scales[[0, 1, 2, 3, 3, 2]]).score(text), Reference(plain).score(text)
    assert (ours - rounded).abs().mean() < (exact - rounded).abs().mean() / 10
