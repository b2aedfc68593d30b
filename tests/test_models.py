"""Each architecture and rope scaling against transformers, and checkpoints that must be refused."""

import json
import math
import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bench.checkpoint import write_checkpoint
from bench.shapes import SHAPES, as_published, shard_shapes
from monoserve.core.errors import StartupError
from monoserve.device.memory import free_and_total
from monoserve.device.streams import Streams
from monoserve.models import shards
from monoserve.models.codecs.codec import VALUES, Encoded
from monoserve.models.codecs.plain import FLOATS, PLAIN
from monoserve.models.config import check_same_model
from monoserve.models.registry import ARCHITECTURES, read_config
from monoserve.models.weight import Weight
from monoserve_kernels.formats.dense import dense
from tests.checkpoints import Reference, edit_json, make_checkpoint, random_tokens
from tests.engines import load, run, score
from tests.quantized import quantize_checkpoint, read_all, rewrite
from tests.shapes import assert_every_tensor_has_its_place, tensor_shapes

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 7e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}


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
    "mistral-window": ("Mistral", {"sliding_window": 48, "head_dim": 96}),
    "mistral-layer-types": ("Mistral", {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}),
    "qwen2-window": ("Qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3-moe": ("Qwen3Moe", {"head_dim": 64}),
    "qwen3-moe-partly": ("Qwen3Moe", {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False}),
    "mixtral": ("Mixtral", {"sliding_window": 100, "head_dim": 80}),
    "gpt-oss": ("GptOss", {"head_dim": 64, "num_attention_heads": 8, "num_key_value_heads": 1}),
    "gpt-oss-unsquare": ("GptOss", {"intermediate_size": 40, "attention_bias": False, "stored": torch.bfloat16}),
    "gemma3": ("Gemma3Text", {"head_dim": 256, "tie_word_embeddings": False, "rope_parameters": GEMMA_ROPES}),
    "qwen3.5": (
        "Qwen3_5Text",
        {"num_hidden_layers": 5, "layer_types": None, "linear_num_key_heads": 3, "attention_bias": True},
    ),
    "qwen3.5-moe": ("Qwen3_5MoeText", rope("yarn", **YARN, partial_rotary_factor=0.5) | {"tie_word_embeddings": True}),
    "ministral": (
        "Ministral",
        {"head_dim": 32, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gemma4": ("Gemma4Text", {"head_dim": 24, "global_head_dim": 40, "hidden_size_per_layer_input": 12}),
    "gemma4-plain": (
        "Gemma4Text",
        {"attention_k_eq_v": False, "enable_moe_block": False, "attention_bias": True, "rope_parameters": GEMMA_ROPES},
    ),
    "gemma4-unified": ("Gemma4UnifiedText", {"head_dim": 256, "global_head_dim": 512, "tie_word_embeddings": True}),
    "llama4-scout": ("Llama4Text", rope("llama3", **LLAMA3 | {"low_freq_factor": 4.0}) | {"moe_layers": [0, 1, 2, 3]}),
    "llama4-maverick": ("Llama4Text", {"use_qk_norm": False, "intermediate_size": 64, "attention_chunk_size": 128}),
    "llama4-unusual": (
        "Llama4Text",
        rope("yarn", **YARN)
        | {"num_experts_per_tok": 2, "attention_bias": True, "attn_temperature_tuning": False, "rms_norm_eps": 0.1}
        | {"layer_types": ["full_attention", "chunked_attention"] * 2},
    ),
    "ministral3": ("Ministral3", {}),
    "ministral3-window": ("Ministral3", {"sliding_window": 50}),
    "granite": ("Granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-dense-hybrid": ("GraniteMoeHybrid", {"tie_word_embeddings": True}),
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
        text = prompt + output.tokens
        theirs = reference.logprobs(text)[:-1]  # in one pass, where generating would take one for each token
        assert output.tokens == theirs[-20:].argmax(-1).tolist()
        ours = torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs])
        torch.testing.assert_close(ours, theirs[range(len(theirs)), text[1:]], atol=1e-4, rtol=0)


def check_half_precision(folder, dtype, device, prompts, floats=None, **settings):
    """Our logprobs are at most twice as far from fp32 as those of transformers in the same precision.

    transformers loads `floats`, if the checkpoint is quantised.
    """
    model = load(folder, device=device, dtype=dtype, **settings)
    # Requests end at different steps, so the batch passes through every size down to one.
    lengths = [45 - int(math.log(place, 1.15)) for place in range(1, len(prompts) + 1)]
    jobs = [{"prompt": p, "max_tokens": count, "logprobs": 5} for p, count in zip(prompts, lengths, strict=True)]
    [outputs] = run(model.engine, jobs)
    model.close()  # which makes room for the references
    exact, peer = Reference(floats or folder, device=device), Reference(floats or folder, getattr(torch, dtype), device)
    our_errors, peer_errors = [], []
    for prompt, output in zip(prompts, outputs, strict=True):
        top = torch.tensor([entry.top_tokens for entry in output.logprobs])
        assert top[:, 0].tolist() == output.tokens
        truth, theirs = (r.logprobs(prompt + output.tokens)[len(prompt) - 1 : -1].gather(1, top) for r in (exact, peer))
        our_errors.append(torch.tensor([entry.top_logprobs for entry in output.logprobs]) - truth)
        peer_errors.append(theirs - truth)
    ours, theirs = torch.cat(our_errors).abs(), torch.cat(peer_errors).abs()
    print(f"mean logprob error: ours {ours.mean():.4f}, transformers {theirs.mean():.4f}")
    last = our_errors[0][-8:].abs()  # the last few streams have kernels of their own
    if read_config(folder, {}).mixture:  # a close call between experts makes a rare, large error in either
        assert all(ours.quantile(share) <= 2 * theirs.quantile(share) for share in (0.5, 0.75))
        assert last.median() <= 2 * theirs.mean()
    else:
        assert max(ours.mean(), last.mean()) <= 2 * theirs.mean()
        assert ours.max() <= 2 * theirs.max()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "architecture",
    [
        "Qwen3",
        "Qwen3Moe",
        "Mixtral",
        "Gemma3Text",
        "Gemma4Text",
        "Granite",
        "Ministral3",
        "Qwen3_5Text",
        "GptOss",
        "Llama4Text",
    ],
)
def test_half_precision(tmp_path, device, dtype, architecture):
    folder = make_checkpoint(tmp_path, architecture, getattr(torch, dtype))
    if architecture in ("Gemma3Text", "GptOss") and dtype == "float16":
        with pytest.raises(StartupError, match="overflows --dtype float16"):
            load(folder, dtype=dtype)
        return
    lengths = (3, 90, 400, 20, 45, 150, 7, 250)  # enough that a close call between experts in one moves no quantile
    check_half_precision(folder, dtype, device, [random_tokens(length, length) for length in lengths])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "layers"), [("qwen3-0.6b", 28), ("qwen3-8b", 4), ("qwen3.5-9b", 4), ("gemma-4-26b-a4b", 2)]
)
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
    ours = newer.attention[0].rope
    assert (ours.rope_theta, ours.rope_type, newer.dtype) == (
        5000,
        "yarn",
        "float16",
    )


def test_overrides_in_either_form(editable):
    edit_json(editable / "config.json", **rope("llama3", **LLAMA3))

    def overridden(**overrides):
        config = read_config(editable, overrides)
        rope = config.attention[0].rope
        return rope.rope_type, rope.rope_theta, rope.factor, config.max_positions

    assert overridden(rope_theta=7) == ("llama3", 7, 8, 1024)
    assert overridden(rope_parameters={"factor": 2}) == ("llama3", 5000, 2, 1024)
    assert overridden(rope_scaling={"type": "yarn", "factor": 4}) == ("yarn", 5000, 4, 4096)
    assert overridden(rope_scaling=None, max_position_embeddings=99) == ("default", 5000, None, 99)


def test_an_overriding_factor_needs_a_scaling_to_apply_to(tiny):
    with pytest.raises(StartupError, match="rope_type"):
        read_config(tiny, {"rope_scaling": {"factor": 4}})


@pytest.mark.parametrize(
    ("keys", "amplitude"),
    [
        ({"attn_factor": 0.8782488562869419}, 1.0),  # DeepSeek's value, which undoes the usual 1 + 0.1 ln 4
        ({"attn_factor": 0.8782488562869419, "attention_factor": 1.0}, 1.0),
        ({"attn_factor": 1.5, "apply_yarn_scaling": False}, 1.5),
    ],
)
def test_yarns_attn_factor_multiplies_the_amplitude(editable, keys, amplitude):
    """transformers ignores the key, so the reference is given the amplitude that should result."""
    edit_json(editable / "config.json", **rope("yarn", **YARN, **keys))
    [text], ours = score(load(editable).engine, [random_tokens(60)])
    edit_json(editable / "config.json", **rope("yarn", **YARN, attention_factor=amplitude))
    torch.testing.assert_close(ours, Reference(editable).score(text), atol=1e-4, rtol=0)


def test_keys_that_change_nothing_are_accepted(tiny):
    scaling = {"type": "yarn", **YARN}
    inert = {"finetuned": True, "attn_factor": 1, "extrapolation_factor": 1, "mrope_section": [2, 3, 3], "later": None}
    others = {
        "layer_types": ["full_attention", "attention"],
        "is_causal": True,
        "logit_scale": 1,
        "per_layer_config": {},
    }
    assert read_config(tiny, others | {"rope_scaling": scaling | inert}) == read_config(tiny, {"rope_scaling": scaling})


def test_dual_chunk_attention_is_served_as_far_as_it_is_ordinary_attention(tiny):
    assert read_config(tiny, {"dual_chunk_attention_config": {"chunk_size": 256, "local_size": 8}}).max_positions == 256


def test_a_missing_rope_theta_is_announced(editable, caplog):
    edit_json(editable / "config.json", rope_parameters=...)
    assert read_config(editable, {}).attention[0].rope.rope_theta == 10000
    assert "no rope_theta" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*LlamaForCausalLM, .*Mistral.*Qwen3Moe"),
        (rope("longrope", factor=2), "llama3 and yarn.*longrope"),
        (rope("linear"), "needs a `factor`"),
        ({"rope_parameters": ..., "rope_scaling": {"factor": 2}}, "rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        (rope("yarn", **YARN, extrapolation_factor=0.5), "extrapolation_factor"),
        (rope("yarn", **YARN, attn_factor=0.5, attention_factor=1.0), "attention_factor is 1.0, but attn_factor"),
        (rope("yarn", **YARN, llama_4_scaling_beta=0.1), "does not apply llama_4_scaling_beta"),
        (rope("dynamic", factor=1.0, alpha=1000.0), "does not apply alpha"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, r"layer_types .* \[0, 1\] slide"),
        ({"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"transformers_weights": "ema.safetensors"}, "transformers_weights"),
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


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("Llama", {"rope_theta": 5.0}, "rope_theta 5.0, and the served one 10000"),
        ("Llama", {"mlp_bias": True}, "mlp_bias True"),
        ("Llama", {"rms_norm_eps": 0.1}, "norm_eps 0.1"),
        ("Llama", {"num_hidden_layers": 3}, "num_layers 3"),
        ("Mistral", {"sliding_window": 8}, "window 8"),
        ("Ministral3", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta 0.1"),
        ("Granite", {"residual_multiplier": 0.5}, "residual_multiplier 0.5"),
        ("Qwen3Moe", {"norm_topk_prob": False}, "renormalize=False"),
        ("Gemma4Text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30"),
        ("Gemma4Text", {"num_kv_shared_layers": 1}, "kv_from"),
        ("Gemma3Text", {"query_pre_attn_scalar": 4}, "scale 0.5"),
        ("Gemma3Text", {"rope_local_base_freq": 5.0}, r"rope_theta 5.0 in layers \[0, 2\]"),
        ("Gemma3Text", {"layer_types": ["sliding_attention"] * 3}, "window 40, and the served one 40 in layers"),
    ],
)
def test_a_config_with_other_arithmetic_is_another_model(tmp_path, architecture, changes, message):
    served = read_config(make_checkpoint(tmp_path, architecture), {})
    with pytest.raises(StartupError, match=message):
        check_same_model(served, read_config(tmp_path, changes))


def test_one_model_may_be_spelled_in_several_ways(tmp_path):
    served = read_config(make_checkpoint(tmp_path, "Qwen3"), {})
    unused = {"sliding_window": 8, "max_window_layers": None, "layer_types": None, "attention_bias": None}
    check_same_model(served, read_config(tmp_path, unused | {"max_position_embeddings": 99, "dtype": "float16"}))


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
    monkeypatch.setattr(
        os, "preadv", lambda file, into, at, read=os.preadv: read(file, [into[0][:50]], at)
    )  # as FUSE may
    stored = {str(dtype): torch.randn(7, 31).to(dtype) for dtype in FLOATS.values()}
    save_file(stored, tmp_path / "model.safetensors")
    index = shards.index_shards([tmp_path / "model.safetensors"])
    read = {name: torch.empty(7, 31, device=device) for name in stored}
    targets = [(Encoded(PLAIN, {VALUES: index[name]}), Weight(dense(read[name]))) for name in stored]
    stream = Streams.on(torch.device(device)).copy
    shards.read_into(targets, stream)
    assert all(torch.equal(read[name].cpu(), stored[name].float()) for name in stored)
    os.truncate(tmp_path / "model.safetensors", 900)
    with pytest.raises(StartupError, match="ends early"):
        shards.read_into(targets, stream)


def test_a_file_may_be_larger_than_the_hosts_memory(tmp_path):
    size = 2 * free_and_total(torch.device("cpu"))[1]
    header = json.dumps({"w": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)  # a hole, which takes no room
    assert shards.index_shards([path])["w"].shape == (size // 2,)
    path.unlink()


def test_gemma_3_with_images_is_served_as_text(tmp_path):
    text = make_checkpoint(tmp_path / "text", "Gemma3Text", rope_parameters=GEMMA_ROPES)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=Reference(text).model.config, vision_config=vision)
    whole, folder = transformers.Gemma3ForConditionalGeneration(config), tmp_path / "whole"
    whole.model.language_model.load_state_dict(Reference(text).model.model.state_dict())
    whole.save_pretrained(folder)
    prompt = random_tokens(90)
    [[output]] = run(load(folder, tokenizer=str(text)).engine, [{"prompt": prompt, "logprobs": 0}])
    ours = torch.tensor([entry.logprob for entry in output.logprobs])
    torch.testing.assert_close(ours, Reference(text).score(prompt + output.tokens)[-16:], atol=1e-4, rtol=0)


def test_encoders_and_mtp_heads_are_passed_over(tiny, tmp_path):
    tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in read_all(tiny).items()}
    beside = ["model.visual.blocks.0.norm1.bias", "model.audio_tower.a.weight", "mtp.layers.0.self_attn.k_scale"]
    folder = rewrite(tiny, tmp_path / "whole", tensors | {name: torch.ones(1) for name in beside})
    whole, text = (score(load(each, kv_cache_dtype="fp8").engine, [[1, 2]])[1] for each in (folder, tiny))
    assert torch.equal(whole, text)


def add_vision_tower(text, folder):
    """Writes a Mistral 3 checkpoint around a text model. Returns the whole model."""
    model = Reference(text).model
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Mistral3Config(text_config=model.config, vision_config=vision, tie_word_embeddings=False)
    whole = transformers.Mistral3ForConditionalGeneration(config).eval()
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    whole.save_pretrained(folder)
    return whole


@pytest.mark.parametrize("architecture", ["Mistral", "Ministral3"])
def test_mistral_3_is_served_as_text_under_both_tensor_layouts(tmp_path, architecture):
    text = make_checkpoint(tmp_path / "text", architecture)
    whole = add_vision_tower(text, published := tmp_path / "published")
    edit_json(published / "config.json", sliding_window=7)  # not the text model's
    in_memory = rewrite(published, tmp_path / "in_memory", whole.state_dict())
    for folder, prefix in ((published, "language_model.model."), (in_memory, "model.language_model.")):
        assert f"{prefix}norm.weight" in read_all(folder)
        [tokens], ours = score(load(folder, tokenizer=str(text)).engine, [random_tokens(90)])
        theirs = whole(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)
        torch.testing.assert_close(ours, theirs[range(len(ours)), tokens[1:]], atol=1e-4, rtol=0)
    with pytest.raises(StartupError, match=r"text_config .* is a qwen2"):
        read_config(published, {"text_config": {"model_type": "qwen2"}})


def test_mistral_3_with_another_text_model_is_another_model(tiny):
    mistral = {"architectures": ["Mistral3ForConditionalGeneration"], "sliding_window": None}
    scaled = {"text_config": {"model_type": "ministral3"}, "rope_parameters": {"llama_4_scaling_beta": 0.1}}
    with pytest.raises(StartupError, match=r"llama_4_scaling_beta 0\.1, and the served one None"):
        check_same_model(read_config(tiny, mistral), read_config(tiny, mistral | scaled))


def test_ministral_3_in_its_published_fp8_format(tmp_path):
    rounded, exact = quantize_checkpoint(make_checkpoint(tmp_path / "text", "Ministral3"), "whole")
    add_vision_tower(exact, whole := tmp_path / "whole")
    tensors = read_all(whole)
    for name, tensor in read_all(rounded).items():
        name = name.replace("weight_scale", "weight_scale_inv").replace("input_scale", "activation_scale")
        tensors[f"language_model.{name}"] = tensor
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    fp8["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    folder = rewrite(whole, tmp_path / "fp8", tensors, quantization_config=fp8)
    [tokens], ours = score(load(folder, tokenizer=str(exact)).engine, [random_tokens(90)])
    torch.testing.assert_close(ours, Reference(exact).score(tokens), atol=1e-4, rtol=0)


def test_the_published_granite_gives_transformers_tokens():
    name, chat = "ibm-granite/granite-4.0-350m", [{"role": "user", "content": "What is the capital of France?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(chat, add_generation_prompt=True)
    engine = load(name, max_model_len=128, max_num_seqs=1, num_gpu_blocks_override=8).engine
    [text], ours = score(engine, [prompt["input_ids"]], max_tokens=8)
    theirs = Reference(name).logprobs(text)[:-1]
    assert text[-8:] == theirs[-8:].argmax(-1).tolist()
    torch.testing.assert_close(ours, theirs[range(len(theirs)), text[1:]], atol=2e-3, rtol=0)


GEMMA4_26B = {key: value for key, value in SHAPES["gemma-4-26b-a4b"].items() if key != "architectures"}
GEMMA4_DENSE = GEMMA4_26B | {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}
GEMMA4_31B = GEMMA4_DENSE | {"num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504}
GEMMA4_31B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
GEMMA4_E2B = GEMMA4_DENSE | {"num_hidden_layers": 35, "hidden_size": 1536, "intermediate_size": 6144}
GEMMA4_E2B |= {"num_attention_heads": 8, "num_key_value_heads": 1, "attention_k_eq_v": False}
GEMMA4_E2B |= {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
GEMMA4_E2B |= {"layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7}


@pytest.mark.parametrize("step", [1, 2], ids=["scout", "maverick"])
def test_every_tensor_of_a_whole_llama_4_has_its_place(step):
    """transformers' defaults are Scout's sizes."""
    text = transformers.Llama4TextConfig(num_hidden_layers=4).to_dict() | {"interleave_moe_layer_step": step}
    text = {key: value for key, value in text.items() if key not in ("layer_types", "moe_layers")}
    raw = {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4"}
    raw |= {"text_config": text | {"no_rope_layers": []}}
    shapes = tensor_shapes(raw)
    raw["text_config"]["attn_temperature_tuning"] = 4
    ours = assert_every_tensor_has_its_place(raw, shapes)
    assert [(spec.window, spec.rotates) for spec in ours.attention] == [(8192, True)] * 3 + [(None, False)]


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("Gemma4", "gemma4", GEMMA4_26B),
        ("Gemma4", "gemma4", GEMMA4_31B),
        ("Gemma4", "gemma4", GEMMA4_E2B),
        ("Gemma4Unified", "gemma4_unified", GEMMA4_DENSE),
    ],
    ids=["26b", "31b", "e2b", "unified"],
)
def test_every_tensor_of_a_whole_gemma_4_has_its_place_under_both_forms_of_config(tmp_path, name, kind, text):
    published = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": kind}
    published |= {"text_config": text | {"model_type": f"{kind}_text"}, "vision_config": {}, "audio_config": {}}
    ours = assert_every_tensor_has_its_place(published)
    transformers.AutoConfig.for_model(**published).save_pretrained(tmp_path)
    assert "global_head_dim" not in json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert read_config(tmp_path, {}) == ours
    assert {spec.head_size for spec in ours.attention} == {256, 512}


def test_the_benchmarks_gemma_4_has_transformers_tensors():
    raw = SHAPES["gemma-4-26b-a4b"]
    ours = {name: shape for shard in shard_shapes(raw) for name, shape in shard.items()}
    assert ours | {"lm_head.weight": ours["model.embed_tokens.weight"]} == tensor_shapes(raw)


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "gpt-oss-120b"])
def test_the_benchmarks_gpt_oss_has_transformers_tensors_and_each_has_its_place(shape):
    raw = {key: value for key, value in SHAPES[shape].items() if key != "quantization_config"}
    assert {name: size for shard in shard_shapes(raw) for name, size in shard.items()} == tensor_shapes(raw)
    assert [spec.window for spec in assert_every_tensor_has_its_place(raw).attention[:3]] == [128, None, 128]


@pytest.mark.parametrize("shape", ["qwen3.5-9b", "qwen3.5-35b-a3b"])
def test_every_tensor_of_a_whole_qwen3_5_has_its_place_with_experts_stacked_or_not(shape):
    raw = as_published(SHAPES[shape] | {"num_hidden_layers": 8})
    theirs = tensor_shapes(raw)
    assert any(name.startswith("model.visual.") for name in theirs)
    config = assert_every_tensor_has_its_place(raw, theirs | {"mtp.fc.weight": (4096, 8192)})
    assert config.delta_net.layers == (0, 1, 2, 4, 5, 6)
    benchmarks = {
        name: size for shard in shard_shapes(SHAPES[shape] | raw["text_config"]) for name, size in shard.items()
    }
    assert_every_tensor_has_its_place(raw, benchmarks)


QWEN35_SIZES = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads linear_num_value_heads"
# The keys of published configs that the benchmarks' lack.
QWEN35_KEYS = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": [], "mtp_num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("like", "sizes", "others"),
    [
        ("qwen3.5-9b", (24, 1024, 8, 2, 16), {"intermediate_size": 3584, "tie_word_embeddings": True}),
        ("qwen3.5-9b", (64, 5120, 24, 4, 48), {"intermediate_size": 17408}),
        (
            "qwen3.5-35b-a3b",
            (48, 3072, 32, 2, 64),
            {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
        ),
    ],
    ids=["0.8b", "27b", "122b-a10b"],
)
def test_every_tensor_of_qwen3_5s_other_sizes_has_its_place(like, sizes, others):
    text = SHAPES[like] | QWEN35_KEYS | dict(zip(QWEN35_SIZES.split(), sizes, strict=True)) | others
    config = assert_every_tensor_has_its_place(as_published(text))
    assert len(config.delta_net.layers) == 3 * len(config.attention)


def test_the_keys_and_values_of_a_layer_that_shares_kv_are_passed_over():
    raw = GEMMA4_E2B | {"architectures": ["Gemma4ForCausalLM"]}
    modules = {"k_proj": (512, 1536), "v_proj": (512, 1536), "k_norm": (512,)}
    unused = {f"model.layers.34.self_attn.{name}.weight": shape for name, shape in modules.items()}
    assert_every_tensor_has_its_place(raw, (shapes := tensor_shapes(raw)) | unused)
    with pytest.raises(StartupError, match=r"no place .*layers\.34\.self_attn\.v_norm"):
        assert_every_tensor_has_its_place(raw, shapes | {"model.layers.34.self_attn.v_norm.weight": (512,)})


def test_an_unknown_architecture_is_refused_before_its_weights_download(editable, monkeypatch):
    asked = []
    for shard in editable.glob("*.safetensors"):
        shard.unlink()
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, allow_patterns, **_: asked.extend(allow_patterns) or editable
    )
    for architecture, message, downloads in [("Qwen9", "not supported", False), ("Llama", "has no model-", True)]:
        edit_json(editable / "config.json", architectures=[f"{architecture}ForCausalLM"])
        with pytest.raises(StartupError, match=message):
            load("org/model")
        assert any(file.endswith(".safetensors") for file in asked) == downloads


def test_gemma_3_in_the_older_and_shorter_config_form(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    older = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    older["sliding_window"] = 7  # not the text model's
    (tmp_path / "config.json").write_text(json.dumps(older | {"eos_token_id": [1, 106]}))
    ours = read_config(tmp_path, {})
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "layer_types" in (tmp_path / "config.json").read_text()
    assert read_config(tmp_path, {}) == ours
    assert (ours.attention[5].rope.factor, ours.attention[0].rope.factor, ours.max_positions) == (8, None, 131072)
    assert [spec.window for spec in ours.attention if spec.window] == [1024] * 29


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("Gemma3Text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("Gemma3Text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("Gemma3Text", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("Gemma3Text", {"rope_parameters": {"sliding_attention": {"type": "linear", "factor": 2}}}, "sliding layers"),
        ("Gemma4Text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("Gemma4Text", {"num_kv_shared_layers": 6}, "assistant checkpoint"),
        ("Gemma4Text", {"per_layer_config": {"2": {"head_dim": 32}}}, "layer 5 share the KV"),
        ("Gemma4Text", {"per_layer_config": {"2": {"rms_norm_eps": 0.1}}}, "rms_norm_eps.*per_layer_config"),
        ("Gemma4Text", {"per_layer_config": {"6": {}}}, "no layer's number"),
        ("Gemma4Text", {"top_k_experts": None}, "enable_moe_block needs"),
        ("Gemma4Text", rope("default", partial_rotary_factor=0.5), "needs proportional rope"),
        ("Gemma4Text", rope("proportional", partial_rotary_factor=0.01), "rotates 0 of a head's 32"),
        ("Gemma4UnifiedText", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("GraniteMoeHybrid", {"layer_types": ["attention", "mamba"]}, "Mamba layers"),
        ("GraniteMoeHybrid", {"layer_types": ...}, "Mamba layers"),
        ("GraniteMoeHybrid", {"num_local_experts": 4}, "with experts"),
        ("GraniteMoeHybrid", {"position_embedding_type": "nope"}, "NoPE"),
        ("Ministral3", rope("yarn", **YARN), "llama_4_scaling_beta"),
        ("Qwen2", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("Mistral", {"rope_parameters": GEMMA_ROPES}, "a rope of their own"),
        ("Mixtral", {"sliding_window": 8, "layer_types": ["full_attention"] * 2}, "layer_types"),
        (
            "Qwen3Moe",
            {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["full_attention"] * 2},
            "layer_types",
        ),
        ("Mixtral", {"num_experts_per_tok": 5}, "5 of 4 experts"),
        ("Mixtral", {"num_local_experts": 5}, "lacks .*experts.4"),
        ("Mixtral", {"sliding_window": "wide"}, "sliding_window"),
        ("Qwen3Moe", {"moe_intermediate_size": ...}, "moe_intermediate_size"),
    ],
)
def test_what_each_family_refuses(tmp_path, architecture, changes, message):
    edit_json(make_checkpoint(tmp_path, architecture) / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("architecture", ["Qwen3Moe", "Mixtral"])
def test_experts_may_be_stored_as_one_tensor(tmp_path, architecture):
    reference = Reference(make_checkpoint(tmp_path, architecture))
    separate = read_all(tmp_path)
    for old in tmp_path.glob("model*"):
        old.unlink()
    save_file(stored := reference.model.state_dict(), tmp_path / "model.safetensors")
    assert any(tensor.dim() == 3 for tensor in stored.values())
    [[output]] = run(load(tmp_path).engine, [{"prompt": [1, 2]}])
    assert output.tokens == reference.greedy([1, 2], 16)
    save_file(stored | separate, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match="given twice"):
        load(tmp_path)


def test_the_context_shrinks_to_the_pool_unless_it_was_asked_for(tiny, caplog):
    block_bytes = 2 * 2 * 2 * 16 * 16 * 4
    capacity = load(
        tiny, num_gpu_blocks_override=None, kv_cache_memory_bytes=5 * block_bytes + 9
    ).engine.executor.capacity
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


def test_the_manuals_new_architecture(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs/models.md").read_text()
    exec(manual.split("```python")[1].split("```")[0], family := {"__name__": __name__})
    monkeypatch.setitem(ARCHITECTURES, "SeedOssForCausalLM", family["ARCHITECTURES"]["SeedOssForCausalLM"])
    folder = make_checkpoint(tmp_path, "SeedOss", head_dim=32, pad_token_id=None)
    [text], ours = score(load(folder).engine, [random_tokens(30)])
    torch.testing.assert_close(ours, Reference(folder).score(text), atol=1e-4, rtol=0)
