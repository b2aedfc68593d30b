"""Each architecture and rope scaling against transformers, and checkpoints that must be refused."""

import json
import math
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.checkpoint import SHAPES, write_checkpoint
from monoserve.core.errors import StartupError
from monoserve.device.streams import Streams
from monoserve.models import shards
from monoserve.models.config import read_config
from tests.checkpoints import Reference, edit_json, make_checkpoint, random_tokens
from tests.engines import load, run

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **values}}


MODELS = {
    "llama-biases-tied": ("Llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("Llama", rope("llama3", **LLAMA3) | {"stored": torch.bfloat16}),
    "llama-linear": ("Llama", rope("linear", factor=3.0) | {"num_key_value_heads": 4}),
    "llama-dynamic": ("Llama", rope("dynamic", factor=2.0)),
    "mistral": ("Mistral", {"sliding_window": None, "head_dim": 24, "stored": torch.float16}),
    "qwen2": ("Qwen2", {"num_key_value_heads": 1}),
    "qwen2-yarn": ("Qwen2", rope("yarn", **YARN)),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": ("Qwen3", rope("yarn", **YARN, beta_fast=8, truncate=False, mscale=2.0, mscale_all_dim=1.0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_transformers(tmp_path, device, name):
    architecture, options = MODELS[name]
    folder = make_checkpoint(tmp_path, architecture, **options)
    assert len(list(folder.glob("*.safetensors"))) > 1
    reference, prompts = Reference(folder), [random_tokens(length, length) for length in (1, 37, 300)]
    engine = load(folder, device=device, max_num_batched_tokens=128).engine
    [outputs] = run(engine, [{"prompt": p, "max_tokens": 20, "logprobs": 0, "prompt_logprobs": 0} for p in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.tokens == reference.greedy(prompt, 20)
        ours = torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs])
        torch.testing.assert_close(ours, reference.score(prompt + output.tokens), atol=1e-4, rtol=0)


def check_half_precision(folder, dtype, device, prompts, **settings):
    """Our logprobs are at most twice as far from fp32 as those of transformers in the same precision."""
    engine = load(folder, device=device, dtype=dtype, **settings).engine
    # The crowd thins from step to step, and so passes through every size of batch down to one.
    lengths = [45 - int(math.log(place, 1.15)) for place in range(1, len(prompts) + 1)]
    jobs = [{"prompt": p, "max_tokens": count, "logprobs": 5} for p, count in zip(prompts, lengths, strict=True)]
    [outputs] = run(engine, jobs)
    exact, peer = Reference(folder, device=device), Reference(folder, getattr(torch, dtype), device)
    our_errors, peer_errors = [], []
    for prompt, output in zip(prompts, outputs, strict=True):
        top = torch.tensor([entry.top_tokens for entry in output.logprobs])
        assert top[:, 0].tolist() == output.tokens
        truth, theirs = (r.logprobs(prompt + output.tokens)[len(prompt) - 1 : -1].gather(1, top) for r in (exact, peer))
        our_errors.append(torch.tensor([entry.top_logprobs for entry in output.logprobs]) - truth)
        peer_errors.append(theirs - truth)
    ours, theirs = torch.cat(our_errors).abs(), torch.cat(peer_errors).abs()
    print(f"mean logprob error: ours {ours.mean():.4f}, transformers {theirs.mean():.4f}")
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()
    assert our_errors[0][-8:].abs().mean() <= 2 * theirs.mean(), "the last few streams have kernels of their own"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(tmp_path, device, dtype):
    folder = make_checkpoint(tmp_path, "Qwen3", getattr(torch, dtype))
    check_half_precision(folder, dtype, device, [random_tokens(length, length) for length in (3, 90, 400)])


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "layers"), [("qwen3-0.6b", 28), ("qwen3-8b", 4)])
def test_real_shapes(tmp_path, shape, layers):
    write_checkpoint(tmp_path, SHAPES[shape] | {"num_hidden_layers": layers})
    prompts = [random_tokens(length, length, 150000) for length in (1000, 5, 64, 129, 1, 3000, *range(6, 156))]
    check_half_precision(tmp_path, "bfloat16", "cuda", prompts, block_size=64, max_num_batched_tokens=4096)


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_the_older_config_form_gives_the_same_model(editable, key):
    edit_json(editable / "config.json", dtype="float16", **rope("yarn", **YARN))
    newer = read_config(editable, {})
    older = {"rope_theta": 5000, "rope_scaling": {key: "yarn", **YARN}, "torch_dtype": "float16"}
    edit_json(editable / "config.json", rope_parameters=..., dtype=..., **older)
    assert read_config(editable, {}) == newer
    assert (newer.rope.rope_theta, newer.rope.rope_type, newer.dtype) == (5000, "yarn", "float16")


def test_overrides_in_either_form(editable):
    edit_json(editable / "config.json", **rope("llama3", **LLAMA3))

    def overridden(**overrides):
        config = read_config(editable, overrides)
        return config.rope.rope_type, config.rope.rope_theta, config.rope.factor, config.max_positions

    assert overridden(rope_theta=7) == ("llama3", 7, 8, 1024)
    assert overridden(rope_parameters={"factor": 2}) == ("llama3", 5000, 2, 1024)
    assert overridden(rope_scaling={"type": "yarn", "factor": 4}) == ("yarn", 5000, 4, 4096)
    assert overridden(rope_scaling=None, max_position_embeddings=99) == ("default", 5000, None, 99)


def test_an_overriding_factor_needs_a_scaling_to_apply_to(tiny):
    with pytest.raises(StartupError, match="rope_type"):
        read_config(tiny, {"rope_scaling": {"factor": 4}})


def test_a_missing_rope_theta_is_announced(editable, caplog):
    edit_json(editable / "config.json", rope_parameters=...)
    assert read_config(editable, {}).rope.rope_theta == 10000
    assert "no rope_theta" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*LlamaForCausalLM, Mistral.*Qwen2.*Qwen3"),
        (rope("longrope", factor=2), "llama3 and yarn.*longrope"),
        (rope("linear"), "needs a `factor`"),
        ({"rope_parameters": ..., "rope_scaling": {"factor": 2}}, "rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_act": "gelu"}, "only silu"),
        ({"rms_norm_eps": ...}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "multiple of the KV heads"),
        ({"tie_word_embeddings": True}, "differs from it"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "no place .* model.layers.1"),
        ({"intermediate_size": 128}, r"gate_proj.*\[96, 64\].*\[128, 64\]"),
    ],
)
def test_refused_configs(editable, changes, message):
    edit_json(editable / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(editable)


def test_an_untied_model_needs_its_head(editable):
    shard = (
        editable / json.loads((editable / "model.safetensors.index.json").read_text())["weight_map"]["lm_head.weight"]
    )
    save_file({name: tensor.clone() for name, tensor in load_file(shard).items() if name != "lm_head.weight"}, shard)
    with pytest.raises(StartupError, match=r"lacks lm_head\.weight"):
        load(editable)


def test_a_tied_head_may_be_stored_twice(tiny, editable):
    model = Reference(tiny).model
    model.lm_head.weight.data = model.get_input_embeddings().weight.data.clone()
    model.save_pretrained(editable, max_shard_size="150KB")
    [[output]] = run(load(editable, hf_overrides={"tie_word_embeddings": True}).engine, [{"prompt": [1, 2]}])
    assert output.tokens == Reference(editable).greedy([1, 2], 16)


def test_broken_and_missing_shards(editable):
    shard = min(editable.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(StartupError, match=f"{shard.name} is not a whole"):
        load(editable)
    shard.unlink()
    with pytest.raises(StartupError, match=f"has no {shard.name}"):
        load(editable)
    [[output]] = run(load(editable, load_format="dummy").engine, [{"prompt": [1], "max_tokens": 3}])
    assert len(output.tokens) == 3


def test_weights_are_read_in_pieces_and_converted(tmp_path, monkeypatch, device):
    monkeypatch.setattr(shards, "_PIECE", 64)
    stored = {str(dtype): torch.randn(7, 31).to(dtype) for dtype in shards.DTYPES.values()}
    save_file(stored, tmp_path / "model.safetensors")
    index = shards.index_shards([tmp_path / "model.safetensors"])
    read = {name: torch.empty(7, 31, device=device) for name in stored}
    targets, stream = [(index[name], read[name]) for name in stored], Streams.on(torch.device(device)).copy
    shards.read_into(targets, stream)
    assert all(torch.equal(read[name].cpu(), stored[name].float()) for name in stored)
    os.truncate(tmp_path / "model.safetensors", 900)
    with pytest.raises(StartupError, match="ends early"):
        shards.read_into(targets, stream)


def test_the_context_stays_within_a_sliding_window(tmp_path, caplog):
    folder = make_checkpoint(tmp_path, "Mistral", sliding_window=48)
    [[output]] = run(load(folder).engine, [{"prompt": [5, 6, 7], "max_tokens": None}])
    assert output.tokens == Reference(folder).greedy([5, 6, 7], 45)
    assert "sliding window of 48" in caplog.text
    with pytest.raises(StartupError, match="sliding window"):
        load(folder, max_model_len=49)


def test_the_context_shrinks_to_the_pool_unless_it_was_asked_for(tiny, caplog):
    block_bytes = 2 * 2 * 2 * 16 * 16 * 4
    capacity = load(
        tiny, num_gpu_blocks_override=None, kv_cache_memory_bytes=5 * block_bytes + 9
    ).engine.runner.capacity
    assert (capacity.num_blocks, capacity.max_model_len) == (5, 80)
    assert "80 tokens, not the model's 1,024" in caplog.text
    with pytest.raises(StartupError, match="80 tokens, too few for --max-model-len 81"):
        load(tiny, num_gpu_blocks_override=5, max_model_len=81)
    with pytest.raises(StartupError, match="beyond the model's 1024"):
        load(tiny, max_model_len=1025)
    with pytest.raises(StartupError, match="too few for any request"):
        load(tiny, num_gpu_blocks_override=None, kv_cache_memory_bytes=100)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"eos_token_id": 7}),
        ("config.json", {"eos_token_id": [3, 7]}),
        ("generation_config.json", {"eos_token_id": 7}),
        ("generation_config.json", {"eos_token_id": [7, 3]}),
        ("tokenizer_config.json", {"eos_token": {"content": "("}}),
    ],
)
def test_every_eos_stops_unless_ignored(editable, file, changes):
    edit_json(editable / file, **changes)
    job = {"prompt": [1], "max_tokens": 3, "logit_bias": {7: 100}}
    [[stopped, ignored]] = run(load(editable).engine, [job | {"ignore_eos": False}, job])
    assert (stopped.tokens, stopped.finish_reason) == ([7], "stop")
    assert (ignored.tokens, ignored.finish_reason) == ([7, 7, 7], "length")
