"""gpt-oss's own checkpoint layouts, at start-up and in updates. test_models.py has its arithmetic."""

import pytest
import torch
from safetensors.torch import save

from monoserve.core.errors import StartupError
from monoserve.models import shards
from monoserve.models.registry import read_config
from tests.checkpoints import Reference, edit_json, make_checkpoint, random_tokens
from tests.engines import load, score
from tests.quantized import read_all, rewrite

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("gpt-oss") / "first", "GptOss")


@pytest.fixture(scope="module")
def second(first):
    return make_checkpoint(first.with_name("second"), "GptOss", seed=1)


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
def test_each_byte_is_read_once_and_an_expert_in_one_call(first, monkeypatch, piece):
    sizes, read_at, tensors = [], shards._read_at, read_all(first)
    monkeypatch.setattr(shards, "_PIECE", piece)
    monkeypatch.setattr(shards, "_read_at", lambda *args: (sizes.append(len(args[2])), read_at(*args)))
    engine = load(first).engine
    assert sum(sizes) == sum(tensor.nbytes for tensor in tensors.values())
    assert max(sizes) == tensors[f"{EXPERTS}.gate_up_proj"][0].nbytes or piece > 2**10
    assert_serves(engine, first)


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
    ],
)
def test_refused_configs(first, tmp_path, changes, message):
    (tmp_path / "config.json").write_text((first / "config.json").read_text())
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        read_config(tmp_path, {})
