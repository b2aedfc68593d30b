"""What start-up takes and refuses, and a wake without the drafter's files."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from monoserve.core.errors import StartupError
from tests.checkpoints import VOCAB, edit_json, make_checkpoint, write_sentencepiece
from tests.engines import generate, load, run
from tests.speculation.drafts import make_head
from tests.speculation.steps import JOBS, SMALL, counts, drafting, make_drafter, plain_outputs
from tests.test_engine import assert_same


def refusal(tiny, config, **settings):
    with pytest.raises(StartupError) as caught:
        load(tiny, speculative_config=config, **SMALL | settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "medusa"}, "no method 'medusa'; choose from ngram, draft_model, eagle3"),
        ({"method": "qwen3_next_mtp"}, "qwen3_next_mtp, but MTP heads are not loaded; drop the flag"),
        ({"method": ["ngram"]}, "no method ['ngram']"),
        ({"method": "draft_model"}, "needs a model that drafts"),
        ({"method": "eagle3"}, "needs a model that drafts"),
        ({"num_speculative_tokens": 2}, "needs a model that drafts, or the method ngram"),
        ({"method": "ngram", "model": "other"}, "ngram takes no model"),
        ({"method": "ngram", "quantization": "fp8"}, "ngram takes no model, revision or quantization"),
        ({"model": "other", "quantization": "awq"}, "quantization"),
        ({"method": "ngram", "disable_by_batch_size": 8}, "follows the load by itself; drop disable_by_batch_size"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_tokens": 33}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_min is above"),
        ({"method": "ngram", "adaptive": "sometimes"}, "adaptive"),
        ({"method": "ngram", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size"),
        ({"method": "ngram", "speculative_token_tree": "[]"}, "speculative_token_tree"),
    ],
)
def test_a_bad_config(tiny, config, message):
    said = refusal(tiny, config)
    assert message in said and "--speculative-config" in said


@pytest.mark.parametrize(
    ("shorthand", "message"),
    [
        ({"spec_method": "eagle3"}, "--spec-method is eagle3, but --speculative-config says ngram"),
        ({"spec_model": "other"}, "--spec-model is other, but --speculative-config says ngram"),
        ({"spec_tokens": 3}, "--spec-tokens is 3, but --speculative-config says 2"),
    ],
)
def test_a_shorthand_that_contradicts_the_config(tiny, shorthand, message):
    assert message in refusal(tiny, {"method": "ngram", "model": "ngram", "num_speculative_tokens": 2}, **shorthand)


def test_shorthands_alone_and_a_method_left_to_the_model(tiny, drafter):
    named = {"spec_model": drafter["model"]} if drafter["model"] else {"spec_method": "ngram"}
    engine = load(tiny, spec_tokens=2, speculative_config={"adaptive": False}, **SMALL, **named).engine
    run(engine, JOBS[:1])
    assert [count > 0 for count in engine.scheduler.speculation.tally.drafted] == [True, True]


def test_a_head_drafts_as_deep_as_it_was_trained_to(tiny, tmp_path):
    make_head(tiny, tmp_path, speculators_config={"proposal_methods": [{"speculative_tokens": 5}]})
    engine = load(tiny, speculative_config={"model": str(tmp_path), "adaptive": False}, **SMALL).engine
    run(engine, JOBS[:1])
    assert [count > 0 for count in engine.scheduler.speculation.tally.drafted] == [True] * 5


def test_none_is_no_config(tiny):
    assert load(tiny, speculative_config=None).engine.scheduler.speculation is None


def test_a_head_that_is_named_as_the_model_drafts_for_the_one_that_it_names(tiny, head, tmp_path):
    make_head(tiny, tmp_path, speculators_config={"verifier": {"name_or_path": str(tiny)}})
    engine = load(tmp_path, speculative_config={"adaptive": False}, **SMALL).engine
    assert_same(*run(engine, JOBS[:1])[0], *plain_outputs(tiny, JOBS[:1]))
    assert counts(engine)[0] and f'model_name="{tmp_path}"' in engine.meter.metrics.exposition().decode()
    assert "serve the model that it was trained for" in refusal(head, {})


def test_a_model_for_another_method(tiny, head):
    assert "must be in the format of speculators" in refusal(tiny, {"method": "eagle3", "model": str(tiny)})
    assert "is for the method eagle3, not draft_model" in refusal(tiny, {"method": "draft_model", "model": str(head)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": {"hidden_size": 32}}, "is for another model: its hidden_size is 32, and the served one's 64"),
        ({"layers": {"vocab_size": 512}}, "is for another model: its vocab_size is 512, and the served one's 400"),
        ({"layers": {"model_type": "gemma3_text"}}, "a head's are llama or qwen3"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 3]}, "layers [0, 3]; they must differ, and run from 0 to 2"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 1]}, "layers [1, 1]; they must differ"),
        ({"speculators_model_type": "dflash"}, "is for the method dflash"),
        ({"transformer_layer_config": None}, "transformer_layer_config"),
        ({"quantization_config": {"quant_method": "fp8"}}, "an EAGLE-3 head cannot be quantised"),
        ({"fc_norm": True}, "cannot draft: the checkpoint lacks model.fc_norm.0.weight"),
    ],
)
def test_a_head_that_does_not_fit(tiny, tmp_path, options, message):
    assert message in refusal(tiny, {"model": str(make_head(tiny, tmp_path, **options))})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("d2t", None, "has a vocabulary of its own, and no d2t"),
        ("d2t", lambda offsets: offsets[:-1], "does not give 300 distinct tokens"),
        ("d2t", lambda offsets: offsets + VOCAB, "does not give 300 distinct tokens"),
        ("d2t", lambda offsets: offsets - VOCAB, "does not give 300 distinct tokens"),
        ("d2t", lambda offsets: -torch.arange(len(offsets)), "does not give 300 distinct tokens"),
        ("fc.weight", None, "cannot draft: the checkpoint lacks model.fc.weight"),
        ("fc.weight", lambda weight: weight[:, :64].clone(), "cannot draft: model.fc.weight is float32 [64, 64]"),
    ],
    ids=["no-d2t", "short-d2t", "high-d2t", "low-d2t", "repeating-d2t", "no-fc", "narrow-fc"],
)
def test_a_head_with_bad_weights(tiny, tmp_path, name, change, message):
    weights = load_file(path := make_head(tiny, tmp_path) / "model.safetensors")
    old = weights.pop(name)
    save_file(weights | ({name: change(old)} if change else {}), path)
    said = refusal(tiny, {"model": str(tmp_path)})
    assert message in said and str(tmp_path) in said


def test_a_draft_model_with_another_tokenizer(tiny, editable):
    assert "a draft model must share its tokenizer" in refusal(tiny, {"model": str(write_sentencepiece(editable))})


def test_the_same_tokenizer_written_otherwise_is_taken(tiny, editable):
    path = editable / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=7))
    run(engine := load(tiny, **drafting({"model": str(editable)})).engine, JOBS[:1])
    drafted, accepted = counts(engine)
    assert accepted == drafted > 0


def test_a_draft_model_that_lacks_files(tiny, editable):
    config = {"model": str(editable)}
    edit_json(editable / "config.json", num_hidden_layers=3)
    assert f"{editable} cannot draft: the checkpoint lacks model.layers.2" in refusal(tiny, config)
    for path in editable.glob("model*"):
        path.unlink()
    said = refusal(tiny, config)
    assert str(editable) in said and "safetensors" in said
    (editable / "config.json").unlink()
    said = refusal(tiny, config)
    assert str(editable) in said and "config.json" in said
    shutil.rmtree(editable)
    assert str(editable) in refusal(tiny, config)


def test_fp8_kv_with_a_drafter_whose_heads_are_too_small(tiny, tmp_path):
    folder = make_checkpoint(tmp_path, head_dim=24)
    assert "and the drafter's is 24" in refusal(tiny, {"model": str(folder)}, kv_cache_dtype="fp8")


@pytest.mark.parametrize("kind", ["draft_model", "eagle3"])
def test_a_level_2_wake_without_the_drafters_files_still_answers(tiny, tmp_path, caplog, device, kind):
    model = load(tiny, device=device, **drafting(make_drafter(kind, tiny, tmp_path / "drafter")))

    async def main():
        async with model.engine.running():
            await model.control.sleep(2, "keep")
            shutil.rmtree(tmp_path / "drafter")
            assert await model.control.wake() == []
            return await asyncio.gather(*(generate(model.engine, **job) for job in JOBS[1:4]))

    for output, plain in zip(asyncio.run(main()), plain_outputs(tiny, JOBS[1:4]), strict=True):
        assert_same(output, plain)
    assert counts(model.engine)[0] > 0
    assert "Drafts will be of no use" in caplog.text
