"""gpt-oss's own checkpoint layouts, at start-up and in updates. test_models.py has its arithmetic."""

import pytest
import torch
from safetensors.torch import save
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bench.checkpoint import write_checkpoint
from bench.shapes import SHAPES
from monoserve.core.errors import StartupError
from monoserve.models import shards
from monoserve.models.registry import read_config
from monoserve_kernels.formats.packed import Mxfp4
from tests.checkpoints import Reference, edit_json, make_checkpoint, random_tokens
from tests.engines import load, score
from tests.quantized import read_all, rewrite
from tests.test_models import check_half_precision

EXPERTS = "model.layers.0.mlp.experts"
MXFP4 = SHAPES["gpt-oss-20b"]["quantization_config"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("gpt-oss") / "first", "GptOss")


@pytest.fixture(scope="module")
def second(first):
    return make_checkpoint(first.with_name("second"), "GptOss", seed=1)


def dequantized(folder, target, device="cpu"):
    """Writes the floats that transformers makes of an MXFP4 checkpoint."""
    tensors = read_all(folder)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = (tensors.pop(f"{name}_{part}").to(device) for part in ("blocks", "scales"))
        tensors[name] = convert_moe_packed_tensors(blocks, scales).cpu()
    return rewrite(folder, target, tensors, quantization_config=...)


def in_mxfp4(source, seed):
    """Returns a checkpoint whose experts are random bytes, so that nothing of ours has a say, and its floats."""
    tensors, generator = read_all(source), torch.Generator().manual_seed(seed)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, options = (experts, outputs, inputs // 32), {"dtype": torch.uint8, "generator": generator}
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, **options)
    folder = rewrite(source, source.with_name(f"mxfp4-{seed}"), tensors, quantization_config=MXFP4)
    return folder, dequantized(folder, source.with_name(f"floats-{seed}"))


@pytest.fixture(scope="module")
def mxfp4(first):
    """As in the real model, the rows are no whole number of the device's chunks."""
    source = make_checkpoint(first.with_name("wider"), "GptOss", hidden_size=192, intermediate_size=64)
    return [in_mxfp4(source, seed) for seed in (0, 1)]


def assert_serves(engine, reference):
    [text], ours = score(engine, [random_tokens(70)], max_tokens=4)
    torch.testing.assert_close(ours, Reference(reference).score(text), atol=1e-4, rtol=0)


@pytest.mark.parametrize("route", ["disk", "body", "tensors"])
def test_an_update_has_transformers_names(first, second, tmp_path, device, route):
    engine, model = load(first, device=device).engine, Reference(second).model
    if route == "tensors":
        engine.store.write(model.to(device).named_parameters())
    else:
        (body := tmp_path / "body").write_bytes(save(model.state_dict()))
        engine.store.read(engine.store.check_pushed(body) if route == "body" else engine.store.check_named(str(second)))
    assert_serves(engine, second)


@pytest.mark.parametrize("piece", [2**10, 2**24])
@pytest.mark.parametrize("ending", ["", "_blocks"])
def test_each_byte_is_read_once_and_an_expert_in_one_call(first, mxfp4, monkeypatch, piece, ending):
    folder, reference = mxfp4[0] if ending else (first, first)
    sizes, read_at, tensors = [], shards._read_at, read_all(folder)
    monkeypatch.setattr(shards, "_PIECE", piece)
    monkeypatch.setattr(shards, "_read_at", lambda *args: (sizes.append(len(args[2])), read_at(*args)))
    engine = load(folder).engine
    assert sum(sizes) == sum(tensor.nbytes for tensor in tensors.values())
    assert max(sizes) == tensors[f"{EXPERTS}.gate_up_proj{ending}"][0].nbytes or piece > 2**10
    assert_serves(engine, reference)


def test_mxfp4_is_held_packed_and_equals_transformers_dequantisation(mxfp4, device, with_packed):
    folder, floats = mxfp4[0]
    held = load(folder, device=device, dtype="bfloat16", enforce_eager=True).engine.store.weights.by_name
    theirs = read_all(floats)
    gate_up, down = theirs[f"{EXPERTS}.gate_up_proj"].mT, theirs[f"{EXPERTS}.down_proj"].mT
    for part, wanted in {"gate": gate_up[:, 0::2], "up": gate_up[:, 1::2], "down": down}.items():
        ours = [held[f"{EXPERTS}.{expert}.{part}_proj.weight"].matrix for expert in range(len(wanted))]
        assert torch.equal(torch.stack([matrix.dequantize() for matrix in ours]).cpu(), wanted.float())
    assert {name for name in held if held[name].matrix.format == Mxfp4()} == {
        name for name in held if ".experts." in name and name.endswith(".weight")
    }


def test_mxfp4_in_half_precision(mxfp4, device, with_packed):
    (folder, floats), prompts = mxfp4[0], [random_tokens(length, length) for length in (3, 90, 200, 20, 45, 7)]
    check_half_precision(folder, "bfloat16", device, prompts, floats)


@pytest.mark.gpu
def test_the_real_shape(tmp_path):
    write_checkpoint(folder := tmp_path / "mxfp4", SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 2})
    prompts = [random_tokens(length, length, 150000) for length in (1000, 5, 64, 129, 1, 2000, *range(6, 156))]
    floats = dequantized(folder, tmp_path / "floats", "cuda")
    check_half_precision(folder, "bfloat16", "cuda", prompts, floats, block_size=64, max_num_batched_tokens=4096)


@pytest.mark.parametrize("route", ["disk", "body", "tensors"])
def test_an_update_in_mxfp4(mxfp4, with_packed, route):
    (old, _), (new, floats) = mxfp4
    engine = load(old).engine
    if route == "tensors":
        engine.store.write(read_all(new).items())
    else:
        body = new / "model.safetensors"
        engine.store.read(engine.store.check_pushed(body) if route == "body" else engine.store.check_named(str(new)))
    assert_serves(engine, floats)


def test_updates_that_do_not_fit_mxfp4_are_refused(mxfp4):
    folder, floats = mxfp4[0]
    store, tensors = load(folder).engine.store, read_all(folder)
    blocks, scales = f"{EXPERTS}.gate_up_proj_blocks", f"{EXPERTS}.gate_up_proj_scales"
    for update, message in [
        ({f"{EXPERTS}.down_proj": read_all(floats)[f"{EXPERTS}.down_proj"]}, "MXFP4 of gpt-oss.*does not round"),
        ({blocks: tensors[blocks]}, "blocks and scales must come together"),
        ({blocks: tensors[blocks].flatten(2)}, r"should be \[6 experts, outputs, blocks, 16\]"),
        ({blocks: tensors[blocks], scales: tensors[scales] | 128}, r"scales of .* reach 2 \*\* 124"),
    ]:
        with pytest.raises(StartupError, match=message):
            store.write(update.items())
    with pytest.raises(StartupError, match="does not round"):
        store.check_named(str(floats))


def test_floats_under_a_config_that_still_says_mxfp4(mxfp4, tmp_path):
    floats = mxfp4[0][1]
    folder = rewrite(floats, tmp_path / "stale", read_all(floats), quantization_config=MXFP4)
    assert_serves(load(folder).engine, floats)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gate_up_proj", lambda tensor: tensor.mT, r"experts.0.gate_proj.weight is float32 \[32, 128\].*\[64, 64\]"),
        ("gate_up_proj", lambda tensor: tensor[:, :, 1:], r"should be \[6 experts, inputs, outputs\]"),
        ("down_proj", lambda tensor: tensor[1:], r"should be \[6 experts, inputs, outputs\]"),
        ("gate_up_proj_bias", lambda tensor: tensor[0], r"gate_up_proj_bias is float32 \[128\].*\[6, 128\]"),
    ],
)
def test_experts_of_another_shape_are_refused(first, tmp_path, name, change, message):
    tensors = read_all(first)
    wrong = {f"{EXPERTS}.{name}": change(tensors[f"{EXPERTS}.{name}"])}
    with pytest.raises(StartupError, match=message):
        load(rewrite(first, tmp_path / "wrong", tensors | wrong))
    with pytest.raises(StartupError, match=message):
        load(first).engine.store.write(wrong.items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swiglu_limit": 10.0}, "swiglu_limit 10.0; only 7.0"),
        ({"swiglu_alpha": 1.0}, "swiglu_alpha 1.0; only 1.702"),
        ({"rope_parameters": ..., "rope_theta": 150000}, "no rope_scaling"),
        ({"architectures": ..., "model_type": ...}, "no architectures or model_type"),  # as in the folder original/
    ],
)
def test_refused_configs(first, tmp_path, changes, message):
    (tmp_path / "config.json").write_text((first / "config.json").read_text())
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        read_config(tmp_path, {})
