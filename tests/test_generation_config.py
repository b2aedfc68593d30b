"""Each key of generation_config.json that changes a result is honoured or refused by name."""

import json
import re

import pytest
import transformers

from monoserve.core.errors import StartupError
from monoserve.core.settings import TextSettings
from monoserve.text.generation_config import GenerationConfig
from tests.checkpoints import EOS, VOCAB, edit_json, random_tokens
from tests.pair.router import ask, tokens
from tests.servers import thread_server

HONOURED = """do_sample temperature top_k top_p min_p repetition_penalty max_new_tokens min_new_tokens stop_strings
suppress_tokens eos_token_id"""
REFUSED = {
    "num_beams": 4,
    "num_beam_groups": 2,
    "num_return_sequences": 2,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "typical_p": 0.9,
    "top_h": 0.4,
    "epsilon_cutoff": 3e-4,
    "eta_cutoff": 3e-4,
    "guidance_scale": 2,
    "no_repeat_ngram_size": 3,
    "encoder_no_repeat_ngram_size": 3,
    "encoder_repetition_penalty": 1.2,
    "bad_words_ids": [[5]],
    "begin_suppress_tokens": [5],
    "sequence_bias": [[[5], 1.0]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "force_words_ids": [[5]],
    "constraints": ["a"],
    "min_length": 50,
    "max_time": 3,
    "token_healing": True,
    "exponential_decay_length_penalty": [10, 1.5],
    "watermarking_config": {"bias": 2.0},
}
NO_CHOICE_OF_TOKENS = """max_length early_stopping length_penalty diversity_penalty low_memory renormalize_logits
remove_invalid_values pad_token_id bos_token_id decoder_start_token_id transformers_version _from_model_config"""
MACHINERY = re.compile(
    "cache|compile|assistant|lookbehind|lookup|matching|speculation|mtp|output|return_|batch|prefill"
)


@pytest.fixture
def defaults(tmp_path):
    def read(stored, given=None, **settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(stored))
        return GenerationConfig(tmp_path, TextSettings(**settings), VOCAB).sampling_params(given or {}, 16, 100)

    return read


def test_every_key_of_transformers_has_been_judged():
    keys = {key for key in transformers.GenerationConfig().to_dict() if not MACHINERY.search(key)}
    assert not keys - {*HONOURED.split(), *REFUSED, *NO_CHOICE_OF_TOKENS.split()}


@pytest.mark.parametrize("key", REFUSED)
def test_a_key_that_cannot_be_honoured_is_refused_with_a_way_out(defaults, key):
    stored = {key: REFUSED[key], "top_k": 7}
    with pytest.raises(StartupError, match=rf"generation_config\.json sets {key},") as refusal:
        defaults(stored)
    way_out = json.loads(str(refusal.value).partition("--override-generation-config ")[2].strip("'"))
    assert defaults(stored, override_generation_config=way_out).top_k == 7
    assert defaults(stored, generation_config="vllm").top_k == 0
    with pytest.raises(StartupError, match=f"^--override-generation-config sets {key},"):
        defaults({}, override_generation_config=stored)


def test_what_ordinary_checkpoints_have_is_accepted(defaults):
    written_out = transformers.GenerationConfig._get_default_generation_params()
    usual = {"do_sample": True, "max_length": 4096, "cache_implementation": "hybrid", "chat_format": "chatml"}
    assert defaults(written_out | usual | {"suppress_tokens": []}) == defaults({"top_k": 50})


def test_do_sample_false_is_greedy_unless_someone_asks_for_a_temperature(defaults):
    stored = {"do_sample": False, "temperature": 0.6}
    assert (defaults(stored).temperature, defaults(stored, {"temperature": 1.5}).temperature) == (0, 1.5)
    for override, expected in [({"do_sample": True}, 0.6), ({"temperature": 0.9}, 0.9), ({"top_k": 3}, 0)]:
        assert defaults(stored, override_generation_config=override).temperature == expected
    assert defaults({"temperature": 0.6}, override_generation_config={"do_sample": False}).temperature == 0


def test_a_server_follows_the_file(editable, reference):
    prompt = random_tokens(5)
    edit_json(editable / "generation_config.json", do_sample=False, min_new_tokens=3, stop_strings=" 12c" * 5)
    with thread_server(editable) as server:

        def reply(**fields):
            body = {"prompt": prompt, "return_token_ids": True} | fields
            return server.post("/v1/completions", body)["choices"][0]["token_ids"]

        assert reply(ignore_eos=True) == reference.greedy(prompt, 16)
        ending = {"logit_bias": {EOS: 100}}
        assert [len(reply(**ending | more)) for more in ({}, {"min_tokens": 0}, {"max_tokens": 2})] == [4, 1, 2]
        assert [len(reply(logit_bias={0x12C: 100}, stop=stop)) for stop in (None, "other")] == [5, 16]


def test_suppressed_tokens_are_never_chosen_unless_a_request_gives_them_a_bias(editable, reference):
    """Gemma 4's 12B model suppresses the tokens that end an image and a sound, which it would otherwise write."""
    prompt = random_tokens(5)
    suppressed = [*dict.fromkeys(reference.greedy(prompt, 4)), VOCAB]
    edit_json(editable / "generation_config.json", suppress_tokens=suppressed)
    with thread_server(editable) as server:
        for biases, left in [({}, suppressed), ({"7": -1}, suppressed), ({str(suppressed[0]): 0}, suppressed[1:])]:
            assert tokens(server, ask(prompt, logit_bias=biases)) == reference.greedy(prompt, 6, suppress_tokens=left)


def test_suppressed_tokens_can_be_turned_off(defaults):
    stored = {"suppress_tokens": [5]}
    assert defaults(stored).logit_bias == {5: -100}
    for settings in ({"generation_config": "vllm"}, {"override_generation_config": {"suppress_tokens": None}}):
        assert not defaults(stored, **settings).logit_bias


def test_numbers_may_be_quoted_and_an_error_names_the_source_of_the_value(defaults, tmp_path):
    made = defaults({}, {"max_tokens": 99}, override_generation_config={"temperature": "0.5", "max_new_tokens": "7"})
    assert (made.temperature, made.max_tokens) == (0.5, 7)
    for bad in ({"temperature": "warm"}, {"top_p": 3}, {"eos_token_id": "end"}):
        with pytest.raises(StartupError, match=f"^--override-generation-config is not usable.*{min(bad)}"):
            defaults({"top_k": 5}, override_generation_config=bad)
        with pytest.raises(StartupError, match=f"^{re.escape(str(tmp_path))}/generation_config.json is not usable"):
            defaults(bad, override_generation_config={"top_k": 5})
    assert defaults({"top_p": 3}, override_generation_config={"top_p": 0.5}).top_p == 0.5
