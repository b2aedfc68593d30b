"""Flags, PEFT folders, and what is refused."""

import argparse
import json
import shutil
from contextlib import nullcontext

import pytest
import torch

from monoserve import LLM, LoRARequest
from monoserve.core.adapter import AdapterSource
from monoserve.core.errors import InvalidRequest, NotEnoughMemory, StartupError, UnknownAdapter
from monoserve.core.flags import add_flags, parse_settings
from monoserve.device import pinned
from tests.checkpoints import edit_json, make_checkpoint
from tests.engines import load
from tests.lora.adapters import CONFIG, TENSORS, edit_tensors, make_adapter, serving
from tests.quantized import read_all

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def reader(model, dtype):
    adapters = load(model, enable_lora=True, dtype=dtype).engine.adapters
    return lambda folder, name="x": adapters.read(AdapterSource(name, str(folder)), 1).result()


@pytest.fixture(scope="module")
def read(tiny):
    return reader(tiny, "float16")


@pytest.fixture(scope="module")
def read_in_float32(tiny):
    return reader(tiny, "float32")


@pytest.fixture
def copy(folders, tmp_path):
    return shutil.copytree(folders["a"], tmp_path / "copy")


def test_lora_modules_as_pairs_as_json_and_in_yaml(tiny, folders, tmp_path, monkeypatch):
    def sources(*arguments):
        add_flags(parser := argparse.ArgumentParser())
        settings = parse_settings(parser, [str(tiny), "--enable-lora", *arguments]).adapters
        assert settings.allow_runtime_lora_updating
        return [each.source for each in load(tiny, **vars(settings)).engine.adapters.loaded]

    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    pair, described = f"a={folders['a']}", {"name": "b=c", "path": str(folders["b"]), "base_model_name": "org/base"}
    expected = [AdapterSource("a", str(folders["a"])), AdapterSource(**described)]
    assert sources("--max-cpu-loras", "1", "--lora-modules", pair, json.dumps(described)) == expected
    (tmp_path / "c.yaml").write_text(f"lora-modules:\n  - {pair}\n  - {json.dumps(described)}\n")
    assert sources("--config", str(tmp_path / "c.yaml")) == expected


@pytest.mark.parametrize(
    ("modules", "settings", "message"),
    [
        (["a={a}"], {"enable_lora": False}, "needs --enable-lora"),
        (["{a}"], {}, "NAME=PATH"),
        (['{{"name": "a"}}'], {}, "missing required field `path`"),
        (["={a}"], {}, "1 to 256 printable"),
        (["a,b={a}"], {}, "no comma"),
        (["a="], {}, "path is a folder"),
        (["a={a}", "a={b}"], {}, "'a' has already been loaded"),
        (["m={a}"], {"served_model_name": "m"}, "name of the model itself"),
        (["a={a}/nowhere"], {}, "'a' cannot be loaded: .*nowhere is not a folder"),
        (["b={b}"], {"max_lora_rank": 12}, "is 16, but --max-lora-rank is 12"),
    ],
)
def test_bad_lora_modules_stop_the_start(tiny, folders, modules, settings, message):
    with pytest.raises(StartupError, match=message):
        load(tiny, **{"enable_lora": True, "lora_modules": [each.format(**folders) for each in modules]} | settings)


def test_a_hub_name(tiny, folders, tmp_path, monkeypatch, read):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cached = tmp_path / "models--org--adapter"
    shutil.copytree(folders["a"], cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    [adapter] = load(tiny, download_dir=str(tmp_path), **serving({"x": "org/adapter"})).engine.adapters.loaded
    assert adapter.id.digest == read(folders["a"]).id.digest
    with pytest.raises(StartupError, match="could not be fetched from Hugging Face"):
        load(tiny, download_dir=str(tmp_path), **serving({"x": "org/other"}))


def test_what_other_trainers_add_changes_nothing(read, folders, copy):
    edit_json(copy / CONFIG, lora_dtype="bfloat16", merge_weights=True)

    def wrapped(name):
        return "_orig_mod." + name.replace(".mlp", "._checkpoint_wrapped_module.mlp").replace(
            ".weight", ".default.weight"
        )

    edit_tensors(copy, lambda tensors: {wrapped(name): tensor for name, tensor in tensors.items()})
    assert read(copy).id.digest == read(folders["a"]).id.digest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "lora_only"}, "bias to 'lora_only'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights to 'pissa_niter_4'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"peft_type": "IA3", "feedforward_modules": ["x"]}, "peft_type to 'IA3'"),
        ({"an_option_of_next_year": 2}, "an_option_of_next_year.*remove that if"),
        ({"lora_alpha": None}, "null for lora_alpha"),
        ({"rank_pattern": {"a{99999999999999999999}": 1}}, "no regular expression"),
        ({"r": 0}, r"\$\.r"),
        ({"r": 5}, r"down_proj are \[4, 96\] and \[64, 4\], but .* \[5, 96\] and \[64, 5\]"),
        ({"rank_pattern": {"q_proj": 17}}, "q_proj is 17, but --max-lora-rank is 16"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"lora_alpha": 1e7}, "not all finite in float16"),
    ],
)
def test_refused_options(read, copy, changes, message):
    edit_json(copy / CONFIG, **changes)
    with pytest.raises(InvalidRequest, match=f"'x' cannot be loaded: .*{message}"):
        read(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {A: t[A] * torch.nan}, "q_proj are not all finite"),
        (lambda t: t | {B: t[B][:32]}, r"\[32, 4\], but .* \[64, 4\]; is it for another model"),
        (lambda t: t | {A: t[A].int()}, "I32 .* not a matrix of floats"),
        (lambda t: t | {A: t[A][None]}, "not a matrix of floats"),
        (lambda t: {A: t[A]}, "only one of lora_A and lora_B"),
        (lambda t: t | {f"{Q}.lora_magnitude_vector": t[A][0]}, "lora_magnitude_vector"),
        (lambda t: {name.replace("layers.1", "layers.2"): t[name] for name in t}, r"layers\.2.* no linear layer"),
        (lambda t: t | {name.removeprefix("base_model.model."): t[name] for name in (A, B)}, "twice"),
        (lambda t: {}, "no weights"),
    ],
)
def test_refused_tensors(read, copy, change, message):
    edit_tensors(copy, change)
    with pytest.raises(InvalidRequest, match=message):
        read(copy)


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_the_head_and_the_embedding_are_refused(read, tiny, tmp_path, module):
    with pytest.raises(InvalidRequest, match=f"changes {module}: it holds {module}.lora_"):
        read(make_adapter(tmp_path, tiny, target_modules=["q_proj", module]))


@pytest.mark.parametrize("options", [{"with_copies": True}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=str)
def test_untouched_copies_of_the_embedding_and_the_head_are_skipped(read, tiny, tmp_path, options):
    folder = make_adapter(tmp_path, tiny, **options)
    with_copies = read(folder)
    edit_tensors(folder, lambda tensors: {name: t for name, t in tensors.items() if ".lora_" in name})
    assert with_copies.id.digest == read(folder).id.digest


@pytest.mark.parametrize("module", ["lm_head", "model.embed_tokens"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda copy: copy.bfloat16().float(), None),  # a trainer held the model in a narrower type
        (lambda copy: copy.half(), None),
        (lambda copy: copy.index_fill(0, torch.tensor(399), 0), "other values"),
        (lambda copy: copy * (1 + 2**-14), "other values"),  # too little for a 16-bit type to show everywhere
        (lambda copy: torch.cat([copy, copy[:2]]), r"\[402, 64\], and the model's \[400, 64\]"),
    ],
)
def test_a_copy_may_be_rounded_but_not_changed(read_in_float32, reference, copy, module, change, reason):
    changed = change(reference.model.get_parameter(f"{module}.weight").detach())
    edit_tensors(copy, lambda tensors: tensors | {f"base_model.model.{module}.weight": changed})
    with (
        pytest.raises(InvalidRequest, match=f"changes {module.split('.')[-1]}: .*{reason}") if reason else nullcontext()
    ):
        read_in_float32(copy)


def test_copies_are_compared_with_the_latest_weights_even_in_a_sleep(tmp_path, device):
    first, second = (make_checkpoint(tmp_path / f"m{seed}", seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    old, new = (make_adapter(base / "adapter", base, with_copies=True) for base in (first, second))
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 16}
    with LLM(first, device=device, enable_lora=True, **settings) as llm:
        llm.update_weights(read_all(second))
        llm.sleep(2)
        llm.enqueue("a", lora_request=LoRARequest("new", 1, str(new)))
        with pytest.raises(InvalidRequest, match="other values"):
            llm.enqueue("a", lora_request=LoRARequest("old", 2, str(old)))


def test_broken_and_missing_files(read, copy):
    (copy / TENSORS).write_bytes((copy / TENSORS).read_bytes()[:-10])
    with pytest.raises(InvalidRequest, match="not a whole safetensors file"):
        read(copy)
    (copy / CONFIG).write_text("{")
    with pytest.raises(InvalidRequest, match="not valid JSON"):
        read(copy)
    (copy / TENSORS).rename(copy / "adapter_model.bin")
    with pytest.raises(InvalidRequest, match="safetensors files only"):
        read(copy)
    (copy / CONFIG).unlink()
    with pytest.raises(UnknownAdapter, match=f"has no {CONFIG}"):
        read(copy)


def test_too_little_host_memory(read, folders, monkeypatch):
    monkeypatch.setattr(pinned, "free_and_total", lambda device: (0, 0))
    with pytest.raises(NotEnoughMemory, match="unload another"):
        read(folders["a"])


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_an_adapter_of_a_model_with_an_image_encoder(read, folders, copy, prefix):
    def rename(tensors):
        tower = {name.replace("model.layers", "model.vision_tower.layers"): tensors[name] for name in (A, B)}
        return tower | {name.replace("model.layers", f"{prefix}.layers"): tensors[name] for name in tensors}

    edit_tensors(copy, rename)
    edit_json(copy / CONFIG, init_lora_weights="gaussian", lora_dropout=0.1, an_option_of_next_year=None)
    ours, original = read(copy), read(folders["a"])
    assert torch.equal(ours.packed, original.packed) and ours.packed.any()


def test_the_digest_follows_the_name_and_the_weights_but_not_the_server(read, tiny, folders, copy):
    [padded] = load(tiny, **serving({"x": copy}, max_lora_rank=64)).engine.adapters.loaded
    digests = [padded.id.digest, read(copy, name="y").id.digest]
    assert digests[0] == read(folders["a"]).id.digest
    edit_json(copy / CONFIG, lora_alpha=7)
    digests.append(read(copy).id.digest)
    edit_tensors(copy, lambda tensors: tensors | {A: -tensors[A]})
    assert len({*digests, read(copy).id.digest}) == 4
