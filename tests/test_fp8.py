"""FP8 weights and KV against transformers, and quantisations that must be refused."""

import json

import pytest
import torch

from monoserve.core.errors import StartupError
from monoserve.models import shards
from monoserve_kernels import fp8
from tests.checkpoints import Reference, edit_json, make_checkpoint, random_tokens
from tests.engines import load, run, score
from tests.quantized import FORMATS, SIZES, compressed, quantize_checkpoint, read_all, rewrite, round_inputs, round_kv
from tests.speculation.steps import LURE, assert_some_accepted_and_some_rejected
from tests.whole import CROWD, CROWDED

PROMPTS = [random_tokens(length, length) for length in (1, 38, 301)]


def errors(engine, *references):
    """Ours against the first reference, and then each other one's."""
    texts, ours = score(engine, PROMPTS)
    truth, *others = (torch.cat([reference.score(text) for text in texts]) for reference in references)
    return [(logprobs - truth).abs() for logprobs in (ours, *others)]


def held_in_fp8(engine):
    return {name for name, weight in engine.store.weights.by_name.items() if weight.values.dtype == fp8.FP8}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("architecture", ["Llama", "Qwen3Moe"])
def test_a_cpu_dequantises(tmp_path, monkeypatch, caplog, architecture, form):
    monkeypatch.setattr(shards, "_PIECE", 2**12)
    sizes = {"hidden_size": 160, "intermediate_size": 300}  # ragged blocks
    folder, exact = quantize_checkpoint(make_checkpoint(tmp_path / "m", architecture, **sizes), form)
    [ours] = errors(load(folder).engine, Reference(exact))
    assert ours.max() < 1e-4
    assert "dequantised" in caplog.text


def test_transformers_reads_the_blocks_that_these_tests_write(tmp_path):
    folder, exact = quantize_checkpoint(make_checkpoint(tmp_path / "m", "Qwen3", **SIZES), "blocks")
    torch.testing.assert_close(Reference(folder).score(PROMPTS[1]), Reference(exact).score(PROMPTS[1]))


@pytest.mark.parametrize(
    ("architecture", "form"),
    [
        ("Qwen3", "blocks"),
        ("Gemma3Text", "whole"),
        ("Qwen3Moe", "blocks"),
        ("Mixtral", "rows"),
        ("Llama4Text", "rows"),
        ("Qwen3_5MoeText", "blocks"),
        ("Gemma4UnifiedText", "rows"),
    ],
)
def test_weights_and_activations(tmp_path, monkeypatch, with_fp8, device, architecture, form):
    """We are at most twice as far from the exact model as transformers is when it too rounds the activations."""
    monkeypatch.setattr(shards, "_PIECE", 2**14)
    folder, exact = quantize_checkpoint(make_checkpoint(tmp_path / "m", architecture, **SIZES), form)
    dtype = "float32" if device == "cpu" else "bfloat16"
    engine = load(folder, device=device, dtype=dtype, max_num_batched_tokens=298, max_num_seqs=4).engine
    assert held_in_fp8(engine) == {name for name, tensor in read_all(folder).items() if tensor.dtype == fp8.FP8}
    ours, theirs = errors(engine, Reference(exact), round_inputs(Reference(exact)))
    assert all(ours.quantile(share) <= 2 * theirs.quantile(share) for share in (0.5, 0.9))


@pytest.mark.parametrize(("architecture", "form"), [("Qwen3_5MoeText", "blocks"), ("Gemma4Text", "rows")])
def test_a_crowd_with_chunks_hits_preemptions_and_drafts(tmp_path, with_fp8, device, architecture, form):
    """The scales are in bfloat16, and each expert has its own modules, as in the published checkpoints."""
    plain = make_checkpoint(tmp_path / "m", architecture, **SIZES)
    folder, exact = quantize_checkpoint(plain, form, scale_dtype=torch.bfloat16)
    engine = load(folder, device=device, dtype="float32" if device == "cpu" else "bfloat16", **CROWDED).engine
    assert held_in_fp8(engine) == {name for name, tensor in read_all(folder).items() if tensor.dtype == fp8.FP8}
    [outputs] = run(engine, [{"prompt": each, "max_tokens": 60, "logprobs": 0, "logit_bias": LURE} for each in CROWD])
    texts = [prompt + output.tokens for prompt, output in zip(CROWD, outputs, strict=True)]
    references = Reference(exact), round_inputs(Reference(exact))
    truth, theirs = (torch.cat([each.score(text)[-60:] for text in texts]) for each in references)
    ours = torch.tensor([entry.logprob for output in outputs for entry in output.logprobs])
    for share in (0.5, 0.9):
        assert (ours - truth).abs().quantile(share) <= 2 * (theirs - truth).abs().quantile(share)
    assert engine.scheduler.table.num_preemptions and any(output.num_cached for output in outputs)
    assert_some_accepted_and_some_rejected(engine)


@pytest.mark.parametrize("source", ["blocks", "flag"])
def test_one_token_at_a_time_is_exact(tmp_path, with_fp8, device, source):
    plain = make_checkpoint(tmp_path / "m", "Qwen3", **SIZES)
    folder, exact = quantize_checkpoint(plain, "rows" if source == "flag" else source)
    given = {"model": str(plain), "quantization": "fp8"} if source == "flag" else {}
    engine = load(folder, device=device, max_num_batched_tokens=1, **given).engine
    [text], ours = score(engine, PROMPTS[1:2])
    assert len(held_in_fp8(engine)) == 14
    torch.testing.assert_close(ours, Reference(exact).score(text), atol=1e-3 if source == "flag" else 1e-4, rtol=0)


def test_a_delta_nets_rates_may_come_in_fp8_too(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.quantized.NEVER_QUANTIZED", ())
    folder, exact = quantize_checkpoint(make_checkpoint(tmp_path / "m", "Qwen3_5Text"), "rows")
    [ours] = errors(load(folder).engine, Reference(exact))
    assert ours.max() < 1e-4


def write_modelopt(folder, algorithm, where, excluded=("lm_head",)):
    """In one of the three ways in which ModelOpt's releases have described a checkpoint."""
    producer, config = {"producer": {"name": "modelopt", "version": "0.31.0"}}, ...
    if where == "file":
        settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}
        (folder / "hf_quant_config.json").write_text(json.dumps(producer | {"quantization": settings}))
    else:
        config = producer | {"quant_algo": algorithm, "kv_cache_scheme": "FP8", "ignore": excluded}
        config |= {"quant_method": "modelopt"} if where == "config" else {}
    edit_json(folder / "config.json", quantization_config=config)


@pytest.mark.parametrize(
    ("algorithm", "form", "where", "flag"),
    [
        ("FP8", "whole", "file", None),
        ("FP8", "whole", "config without a method", "modelopt"),
        ("FP8_PER_CHANNEL_PER_TOKEN", "rows", "config", None),
    ],
)
def test_modelopt_fp8_is_served_as_fp8(tmp_path, with_fp8, device, algorithm, form, where, flag):
    kept = tuple(f"1.self_attn.{part}_proj.weight" for part in "qkvo")
    folder, exact = quantize_checkpoint(make_checkpoint(tmp_path / "m"), form, keep=kept)
    write_modelopt(folder, algorithm, where, ["lm_head", "model.layers.1.self_attn*"])
    engine = load(folder, device=device, quantization=flag, max_num_batched_tokens=1).engine
    assert held_in_fp8(engine) == {name for name, tensor in read_all(folder).items() if tensor.dtype == fp8.FP8}
    [text], ours = score(engine, PROMPTS[:1])
    torch.testing.assert_close(ours, Reference(exact).score(text), atol=1e-4, rtol=0)


@pytest.mark.parametrize("where", ["file", "config", "config without a method"])
@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "W4A16_AWQ", "MIXED_PRECISION"])
def test_modelopts_other_algorithms_are_refused_by_name(tiny, editable, algorithm, where):
    write_modelopt(editable, algorithm, where)
    with pytest.raises(StartupError, match=f"modelopt to {algorithm}"):
        load(editable, load_format="dummy")
    with pytest.raises(StartupError, match=f"modelopt to {algorithm}"):
        load(tiny, speculative_config={"model": str(editable)})


def test_modelopt_may_leave_the_weights_alone(editable, with_fp8):
    write_modelopt(editable, None, "file")
    assert not held_in_fp8(load(editable).engine)


def test_what_the_checkpoint_left_alone_is_not_rounded(tmp_path, with_fp8):
    kept = ("0.self_attn.k_proj.weight", "1.mlp.down_proj.weight")
    folder, exact = quantize_checkpoint(make_checkpoint(tmp_path / "m", **SIZES), "rows", keep=kept)
    ignore = ["lm_head", "model.layers.0.self_attn.k_proj", r"re:.*\.1\.mlp\.down"]
    edit_json(folder / "config.json", quantization_config=FORMATS["rows"] | {"ignore": ignore})
    engine = load(folder, max_num_batched_tokens=1).engine
    [text], ours = score(engine, PROMPTS[1:2])
    torch.testing.assert_close(ours, Reference(exact).score(text), atol=1e-4, rtol=0)
    assert len(held_in_fp8(engine)) == 14 - 4  # queries and values are stacked with the keys


def test_a_config_that_disagrees_with_its_files_is_announced(tmp_path, caplog):
    kept = ("w1.weight", "w2.weight", "w3.weight")
    folder, _ = quantize_checkpoint(make_checkpoint(tmp_path / "m", "Mixtral"), "rows", keep=kept)
    load(folder, hf_overrides={"quantization_config": FORMATS["rows"] | {"ignore": [r"re:.*mlp\.experts"]}})
    assert "disagree" not in caplog.text
    load(folder)
    assert "disagree on whether 24 weights" in caplog.text


@pytest.mark.parametrize("architecture", ["Qwen3", "Gemma3Text", "Gemma4UnifiedText"])
def test_kv(tmp_path, device, architecture):
    folder = make_checkpoint(tmp_path, architecture, head_dim=96)
    engine = load(folder, device=device, kv_cache_dtype="fp8", max_num_batched_tokens=128).engine
    ours, unrounded = errors(engine, round_kv(Reference(folder)), Reference(folder))
    assert engine.executor._worker.model.context.kv.pool.itemsize == 1
    assert ours.mean() < unrounded.mean() / 10  # not nothing: a value near the middle between two may go to either


def test_fp8_kv_holds_more_tokens(tiny):
    sizes = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2**20, "dtype": "bfloat16"}
    plain, small = (load(tiny, kv_cache_dtype=kind, **sizes).engine.executor.capacity for kind in ("auto", "fp8"))
    assert small.num_blocks == 2 * plain.num_blocks


@pytest.mark.parametrize("form", ["blocks", "rows"])
def test_dummy_weights(tmp_path, with_fp8, form):
    folder = make_checkpoint(tmp_path, "Qwen3Moe", **SIZES)
    engine = load(folder, load_format="dummy", hf_overrides={"quantization_config": FORMATS[form]}).engine
    [[output]] = run(engine, [{"prompt": PROMPTS[1], "max_tokens": 3}])
    assert len(output.tokens) == 3 and held_in_fp8(engine)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *[({"quant_method": name}, f"quantised with {name}") for name in ("hqq", "bitsandbytes", "modelopt")],
        (compressed("channel", type="int"), "int8 by channel"),
        (compressed("tensor_group", num_bits=4), "float4"),
        (compressed("channel") | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed("channel") | {"ignore": ["re:("]}, "no regex"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ("fp8", "not usable"),
    ],
)
def test_other_quantisations_are_refused_by_name(tiny, config, message):
    with pytest.raises(StartupError, match=message):
        load(tiny, hf_overrides={"quantization_config": config})


def test_refused_flags(tiny, tmp_path):
    with pytest.raises(StartupError, match="--quantization awq is not supported"):
        load(tiny, quantization="awq")
    with pytest.raises(StartupError, match=r"--kv-cache-dtype fp8 needs heads .* not 24"):
        load(make_checkpoint(tmp_path, head_dim=24), kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("weight_scale", None, "without scales"),
        ("weight", None, "must come together"),
        ("weight_scale", torch.ones(3, 1), r"scales of .*up_proj.* \[3, 1\]"),
        ("weight_scale_inv", torch.ones(96, 1), "given twice"),
        ("weight", torch.ones(2, 48, 64), r"\[2, 48, 64\]"),
    ],
)
def test_missing_and_misshapen_scales(tmp_path, name, tensor, message):
    folder, _ = quantize_checkpoint(make_checkpoint(tmp_path / "m"), "rows")
    tensors = read_all(folder) | {f"model.layers.1.mlp.up_proj.{name}": tensor}
    with pytest.raises(StartupError, match=message):
        load(rewrite(folder, tmp_path / "broken", {name: t for name, t in tensors.items() if t is not None}))
