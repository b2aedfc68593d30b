"""Finding a checkpoint's tower, reading its tensors, and keeping them through updates. No image is encoded here."""

import json
import re
import shutil
import warnings

import peft
import pytest
import torch
import transformers

from monoserve import LLM, SamplingParams
from monoserve.core.errors import StartupError
from monoserve.core.flags import make_settings
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import arithmetic_of
from monoserve.models.find_vision import with_vision
from monoserve.models.matching import check_tensors
from monoserve.models.registry import read_config
from tests import four_bit
from tests.checkpoints import edit_json, random_tokens
from tests.engines import load, run
from tests.images.checkpoints import FAMILIES, make_seeing
from tests.lora.adapters import edit_tensors, serving, write_adapter
from tests.quantized import FORMATS, read_all, rewrite

SMALL = {"num_gpu_blocks_override": 128, "max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 128}
PROMPT = random_tokens(60, vocab=300)


def found(folder, **options):
    settings = make_settings({"model": str(folder)} | options)
    config = read_config(folder, settings.model.hf_overrides)
    return with_vision(config, Checkpoint(str(folder), settings.source), settings)


def store_of(folder, **options):
    return load(folder, **SMALL | options).engine.store


def split(tensors):
    """Returns the decoder's tensors and the tower's, for a checkpoint or for one of transformers' models."""
    text = {name: each for name, each in tensors.items() if any(map(name.count, ("language_", "text_", "lm_head")))}
    return text, {name: each for name, each in tensors.items() if name not in text}


def assert_has_tower(store, tensors):
    theirs = {name.removeprefix("model."): tensor for name, tensor in split(tensors)[1].items()}
    assert store.weights.tower == theirs.keys() and not store.missing and not store.why_no_tower
    for name, tensor in theirs.items():
        torch.testing.assert_close(store.weights.by_name[name].values.cpu(), torch.atleast_1d(tensor), msg=name)


def assert_scores_as(engine, model, **job):
    [[output]] = run(engine, [{"prompt": PROMPT, "max_tokens": 4, "logprobs": 0} | job])
    with torch.no_grad():
        theirs = model(torch.tensor([PROMPT + output.tokens[:-1]])).logits[0, -4:].log_softmax(-1).max(-1)
    assert output.tokens == theirs.indices.tolist()
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(theirs.values.tolist(), abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_and_a_trainer_give_the_whole_model(seeing, image_reference, family):
    engine, model = load(seeing(family), **SMALL).engine, image_reference(family).model
    assert_has_tower(engine.store, model.state_dict())
    for weight in engine.store.weights.by_name.values():
        weight.values.data.zero_()
    assert engine.store.write(model.state_dict().items()) == engine.store.weights.by_name.keys()
    assert_has_tower(engine.store, model.state_dict())
    assert_scores_as(engine, model)


def test_siglip_as_transformers_4_saved_it(seeing, image_reference, tmp_path):
    tensors = read_all(seeing("gemma3")) | {"vision_tower.head.probe": torch.ones(1, 1, 144)}
    tensors["vision_tower.embeddings.position_ids"] = torch.arange(64)[None]
    tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}
    store = store_of(rewrite(seeing("gemma3"), tmp_path / "older", tensors))
    assert_has_tower(store, image_reference("gemma3").model.state_dict())


def in_blocks(name, experts):
    """Returns fused experts in FP8 as Qwen publishes them, and the values that those stand for."""
    tensors, exact = zip(*(four_bit.fp8(expert, (16, 16)) for expert in experts), strict=True)
    values, scales = (torch.stack([each[key] for each in tensors]).mT for key in ("weight", "weight_scale"))
    return {name: values, f"{name}_scale_inv": scales}, torch.stack(exact)


def with_one_scale(name, experts):
    """Returns them as ModelOpt stores them."""
    tensors, exact = four_bit.fp8(rows := experts.flatten(0, 1), rows.shape)
    stored = {name: tensors["weight"].view_as(experts).mT, f"{name}_weight_scale": tensors["weight_scale"]}
    return stored, exact.view_as(experts)


STACKINGS = {
    "upright": lambda name, experts: ({}, experts),
    "transposed": lambda name, experts: ({name: experts.mT}, experts),
    "blocks": in_blocks,
    "one scale": with_one_scale,
}


# An inner size of 32 makes gate_up_proj square, and one of 64 down_proj.
@pytest.mark.parametrize(
    ("form", "inner_size"),
    [("upright", 32), ("transposed", 32), ("transposed", 64), ("blocks", 48), ("blocks", 32), ("one scale", 48)],
)
def test_the_experts_of_qwen3_vl_either_way_round(tmp_path, form, inner_size):
    saved = make_seeing(tmp_path / "saved", "qwen3_vl_moe", text={"moe_intermediate_size": inner_size})
    model = transformers.AutoModelForImageTextToText.from_pretrained(saved)
    tensors, config = model.state_dict(), {}
    for name in [name for name in tensors if ".experts." in name]:
        stored, exact = STACKINGS[form](name, tensors[name])
        tensors[name].copy_(exact)
        tensors |= stored
    if form == "one scale":
        config["quantization_config"] = {"quant_algo": "FP8", "ignore": ["*self_attn*"]}
    elif form == "blocks":
        ignored = ["visual", "self_attn", "lm_head"]
        config["quantization_config"] = FORMATS["blocks"] | {"weight_block_size": [16, 16], "ignored_layers": ignored}
    engine = load(rewrite(saved, tmp_path / form, tensors, **config), language_model_only=True, **SMALL).engine
    assert_scores_as(engine, model)
    if inner_size != 48:  # a trainer's tensors come one at a time
        with pytest.raises(StartupError, match="whether its inputs or its outputs come first"):
            check_tensors(engine.store.weights, tensors.items())


@pytest.mark.parametrize(("family", "section"), [("qwen3_vl", (24, 20, 20)), ("qwen3_5", (11, 11, 10))])
def test_mrope_has_a_default_and_outlasts_a_new_scaling(seeing, tmp_path, family, section):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 2}}
    raw = json.loads((seeing(family) / "config.json").read_text())
    given = raw["text_config"]["rope_parameters"].pop("mrope_section")
    (tmp_path / "config.json").write_text(json.dumps(raw))
    assert read_config(tmp_path, {}).attention[0].rope.mrope_section == section
    assert read_config(seeing(family), yarn).attention[0].rope.mrope_section == tuple(given)


@pytest.mark.parametrize(
    ("family", "overrides", "named"),
    [
        ("qwen3_vl", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("idefics3", {"text_config": {"model_type": "mistral"}}, "is a mistral"),
    ],
)
def test_a_decoder_that_would_be_computed_wrongly(seeing, family, overrides, named):
    with pytest.raises(StartupError, match=named):
        read_config(seeing(family), overrides)


@pytest.mark.parametrize("options", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}])
def test_without_images_the_tower_takes_no_memory(seeing, options, caplog):
    model = load(seeing("qwen3_vl"), **SMALL | options)
    assert not any("visual" in name for name in model.engine.store.weights.by_name)
    assert next(iter(options)).replace("_", "-") in model.config.why_no_images and "Only text" not in caplog.text


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (without("visual"), {}, "has no tensors for its tower"),
        (without("merger.norm.bias"), {}, "lacks visual.merger.norm.bias"),
        (lambda tensors: tensors | {"model.visual.gate.weight": torch.ones(1)}, {}, "no place .* for visual.gate"),
        (None, {}, "preprocessor_config.json"),
        (dict, {"hf_overrides": {"vision_config": {"intermediate_size": 8}}}, r"calls for \[8, 144\]"),
        (dict, {"hf_overrides": {"vision_config": {"hidden_act": "relu"}}}, "hidden_act"),
        (dict, {"hf_overrides": {"rope_scaling": {"mrope_interleaved": False}}}, "mrope_interleaved"),
    ],
)
def test_whatever_stands_in_the_way_of_images_leaves_text(
    seeing, image_reference, tmp_path, caplog, change, options, reason
):
    folder = rewrite(seeing("qwen3_vl"), tmp_path / "model", (change or dict)(read_all(seeing("qwen3_vl"))))
    if not change:
        (folder / "preprocessor_config.json").unlink()
    model = load(folder, **SMALL | options)
    assert (
        not model.config.vision and caplog.text.count(f"Only text is served, because {model.config.why_no_images}") == 1
    )
    assert re.search(reason, model.config.why_no_images)
    assert_scores_as(model.engine, image_reference("qwen3_vl").model)


def test_a_mistyped_option_for_the_processor_stops_start_up(seeing):
    with pytest.raises(StartupError, match="no option `zoom`"):
        load(seeing("qwen3_vl"), mm_processor_kwargs={"zoom": 2})


def test_a_text_model_has_no_tower_to_miss(tiny, caplog):
    assert found(tiny) == read_config(tiny, {}) and not caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_dummy_weights_need_only_the_config(seeing, tmp_path, family):
    shutil.copy(seeing(family) / "config.json", tmp_path)
    vision = found(tmp_path, load_format="dummy").vision
    assert vision.tower == found(seeing(family)).vision.tower and vision.processor.largest.num_tokens


def test_a_random_tower_does_not_serve_real_weights(seeing):
    overrides = {"vision_config": {"num_hidden_layers": 1}}
    store = store_of(seeing("llama4"), load_format="dummy", hf_overrides=overrides)
    gains = [each.values for name, each in store.weights.by_name.items() if re.match(r"vision.*norm\w*\.weight", name)]
    assert len(gains) == 4 and all((gain - 1).abs().max() < 0.2 for gain in gains) and not store.why_no_tower
    text, tower = split(read_all(seeing("llama4")))
    store.write(text.items())
    assert not store.missing and "multi_modal_projector.linear_1.weight" in store.why_no_tower
    store.write(without("layers.1.")(tower).items())
    assert not store.why_no_tower


@pytest.mark.parametrize(
    ("form", "tower_too"),
    [("awq", False), *((form, True) for form in ("awq", "gptq", "w4a16", "modelopt", "fp8-blocks"))],
)
def test_a_quantised_checkpoint_may_have_its_tower_either_way(seeing, tmp_path, with_packed, form, tower_too):
    def chosen(module):
        return four_bit.is_usual(module) and ("text_model" in module or (tower_too and "fc2" not in module))

    folder, exact = four_bit.pack_checkpoint(seeing("idefics3"), form, chosen, parent=tmp_path)
    store = store_of(folder)
    assert any(weight.codec for weight in store.weights.by_name.values())
    assert_has_tower(store, read_all(exact))
    lose_weights(store)
    store.write(split(read_all(folder))[0].items())
    assert_has_tower(store, read_all(exact))


@pytest.mark.parametrize(("algorithm", "is_served"), [("W4A16_NVFP4", True), ("INT8", False)])
def test_mixed_precision_in_the_tower(seeing, tmp_path, algorithm, is_served):
    layers = {
        "model.text_model.layers.0.mlp.up_proj": "W4A16_NVFP4",
        "model.connector.modality_projection.proj": algorithm,
    }
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    config["quantized_layers"] = {name: {"quant_algo": each, "group_size": 16} for name, each in layers.items()}
    folder, _ = four_bit.pack_checkpoint(seeing("idefics3"), "modelopt", layers.__contains__, config, parent=tmp_path)
    assert bool(store_of(folder).weights.tower) == is_served


def test_rounding_to_fp8_leaves_the_tower_alone(seeing, with_fp8):
    store = store_of(seeing("qwen3_vl"), quantization="fp8")
    assert any(weight.values.element_size() == 1 for weight in store.weights.by_name.values())
    assert_has_tower(store, read_all(seeing("qwen3_vl")))


def lose_weights(store):
    """As a sleep at level 2 does."""
    store.forget()
    for weight in store.weights.by_name.values():
        if weight.values.is_floating_point():
            weight.values.data.fill_(torch.nan)


def test_a_trainer_of_the_decoder_alone_keeps_the_tower_through_deep_sleeps(seeing, image_reference, device):
    old, new = (image_reference("gemma4_e", seed).model for seed in (0, 1))
    text, tower = split(new.state_dict())
    projector = {name: tensor for name, tensor in tower.items() if "embed_vision" in name}
    greedy = SamplingParams(temperature=0, max_tokens=1)
    expected = new(torch.tensor([PROMPT])).logits[0, -1].argmax().item()
    with LLM(seeing("gemma4_e"), device=device, dtype="float32", enforce_eager=True, **SMALL) as llm:
        store = llm._model.engine.store

        def cycle(update):
            llm.sleep(2)
            llm.update_weights(update)
            assert llm.wake_up() and llm.generate([PROMPT], greedy)[0].outputs[0].token_ids == [expected]

        cycle(text)
        assert_has_tower(store, old.state_dict())
        cycle(text | projector)
        assert_has_tower(store, old.state_dict() | projector)
        cycle(text)  # the files no longer have the served projector
        assert store.why_no_tower.count("embed_vision") == 1 and "vision_tower" not in store.why_no_tower
        llm.update_weights(projector)
        assert_has_tower(store, old.state_dict() | projector)


def test_files_that_have_changed_do_not_restore_the_tower(seeing, tmp_path):
    store = store_of(folder := shutil.copytree(seeing("qwen3_vl"), tmp_path / "model"))
    shutil.copy(seeing("qwen3_vl", 1) / "model.safetensors", folder)
    lose_weights(store)
    assert not store.why_no_tower  # requests wait for the weights, with images or without
    store.write(split(read_all(folder))[0].items())
    assert not store.missing and "visual" in store.why_no_tower
    store.read(store.check_named(None))
    assert_has_tower(store, read_all(folder))


def test_an_update_in_parts_holds_steps_back_until_it_ends(seeing):
    store, (text, tower) = store_of(seeing("qwen3_vl")), split(read_all(seeing("qwen3_vl", 1)))
    written = store.write_part(tower.items())
    assert store.missing
    store.confirm(written | store.write_part(text.items()))
    assert_has_tower(store, tower)


def test_another_checkpoint_may_lack_the_tower_but_not_have_another_kind(seeing, tmp_path):
    store, other = store_of(seeing("qwen3_vl")), seeing("qwen3_vl", 1)
    vision = json.loads((other / "config.json").read_text())["vision_config"]
    tensors, changed = read_all(other), vision | {"num_heads": 3}
    for name, kept, config, error in (
        ("heads", tensors, changed, "tower's num_attention_heads 3, and the served one 2"),
        ("part", without("merger")(tensors), vision, "lacks visual.deepstack"),
    ):
        with pytest.raises(StartupError, match=error):
            store.check_named(str(rewrite(other, tmp_path / name, kept, vision_config=config)))
    store.read(store.check_named(str(rewrite(other, tmp_path / "text", split(tensors)[0], vision_config=changed))))
    lose_weights(store)
    store.refill()
    assert_has_tower(store, read_all(seeing("qwen3_vl")))
    respelled = vision | {"rope_parameters": {"rope_type": "default"}}
    store.read(store.check_named(str(rewrite(other, tmp_path / "whole", tensors, vision_config=respelled))))
    assert_has_tower(store, tensors)


def test_a_bound_may_be_infinite(seeing):
    weights, name = store_of(seeing("gemma4_e")).weights, "model.vision_tower.encoder.layers.0.mlp.up_proj.input_min"
    check_tensors(weights, [(name, torch.tensor(-torch.inf))])
    with pytest.raises(StartupError, match="not finite"):
        check_tensors(weights, [(name, torch.tensor(torch.nan))])


def test_peers_compare_their_towers(seeing, tmp_path):
    folder = shutil.copytree(seeing("qwen3_vl"), tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", image_mean=[0, 0, 0])
    ours, heads = arithmetic_of(found(seeing("qwen3_vl"))), {"vision_config": {"num_heads": 3}}
    for other, differing in (
        (found(folder), "image processor"),
        (found(folder, hf_overrides=heads), "tower's num_attention_heads"),
        (found(folder, language_model_only=True), "tower"),
    ):
        assert next(name for name in ours if str(ours[name]) != str(arithmetic_of(other).get(name))) == differing


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "llama4"])
def test_an_adapter_that_changes_the_tower_is_marked_and_serves_text(seeing, tmp_path, family):
    model = transformers.AutoModelForImageTextToText.from_pretrained(seeing(family))
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "qkv", "o_proj"], init_lora_weights=False)
    with warnings.catch_warnings(action="ignore"):
        peft.get_peft_model(model, config).save_pretrained(tmp_path / "both")
    shutil.copytree(tmp_path / "both", tmp_path / "text")
    edit_tensors(
        tmp_path / "text", lambda every: every | {k: 0 * v for k, v in split(every)[1].items() if "lora_B" in k}
    )
    engine = load(seeing(family), **serving({name: tmp_path / name for name in ("both", "text")}, **SMALL)).engine
    assert [engine.adapters.named(name).changes_tower for name in ("both", "text")] == [True, False]
    assert_scores_as(engine, model, adapter=engine.adapters.named("both"))


def test_an_adapter_of_square_stacked_experts_is_refused(tmp_path):
    base = make_seeing(tmp_path / "base", "qwen3_vl_moe", text={"moe_intermediate_size": 64})
    experts = "model.language_model.layers.0.mlp.experts"
    tensors = {f"{experts}.lora_A.weight": torch.ones(6, 64), f"{experts}.lora_B.weight": torch.ones(64, 6)}
    with pytest.raises(StartupError, match="either way round"):
        load(base, **serving({"a": write_adapter(tmp_path / "a", tensors, r=1)}, **SMALL))
