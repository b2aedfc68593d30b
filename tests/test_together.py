"""What tests/combinations leaves out: FP8 weights and offload with other features, and new weights."""

from dataclasses import dataclass, field

import pytest
import torch

from monoserve import LLM, SamplingParams
from monoserve.core.errors import InvalidRequest
from monoserve_kernels.formats.fp8 import Fp8
from tests.checkpoints import Reference, make_checkpoint, random_tokens
from tests.pair.conftest import spawn, stack, start  # noqa: F401
from tests.pair.router import Growth, ask, send_prefill_request, tokens
from tests.quantized import SIZES, quantize_checkpoint, read_all

pytestmark = pytest.mark.usefixtures("with_fp8")

SMALL = {"dtype": "float32", "block_size": 16, "max_num_batched_tokens": 64, "max_num_seqs": 2}
SMALL |= {"num_gpu_blocks_override": 64}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
PROMPT = random_tokens(90)
OFFLOAD = {"cpu_offload_gb": 100_000 / 2**30}


@dataclass
class Feature:
    architecture: str
    settings: dict = field(default_factory=dict)
    error: float = 1e-5  # of hidden states, relative to transformers'. Unrelated ones are 1.4 apart
    fetched: int = len(PROMPT)  # the tokens that a consumer does not compute


FEATURES = {
    "windows": Feature("Gemma3Text"),
    "recurrent": Feature("Qwen3_5MoeText", OFFLOAD, 1e-4, fetched=80),
    "shared-kv": Feature("Gemma4Text"),
    "shared-kv-fp8": Feature("Gemma4Text", {"quantization": "fp8", **OFFLOAD}, 0.6),  # six layers add up more error
    "fp8-weights": Feature("Qwen3", {"quantization": "fp8"}, 0.3),
    "offload": Feature("Qwen3", OFFLOAD),
    "all": Feature("Qwen3Moe", {"quantization": "fp8", "kv_cache_dtype": "fp8", **OFFLOAD}, 0.3),
}


@pytest.fixture(params=FEATURES.values(), ids=list(FEATURES))
def feature(request):
    return request.param


@pytest.fixture
def folder(feature, tmp_path):
    return make_checkpoint(tmp_path / "first", feature.architecture)


def answer(llm):
    [output] = llm.generate([PROMPT], GREEDY)[0].outputs
    return output.token_ids, output.cumulative_logprob


UPDATED = FEATURES | {
    "mixtral": Feature("Mixtral"),  # a trainer holds its experts under other names than its checkpoint does
    "recurrent-fp8": Feature("Qwen3_5Text", {"quantization": "fp8"}),
}


@pytest.mark.parametrize("feature", UPDATED.values(), ids=list(UPDATED))
def test_sleep_and_new_weights(feature, folder, tmp_path, device):
    trained = make_checkpoint(tmp_path / "trained", feature.architecture, seed=1)
    with LLM(trained, device=device, **SMALL, **feature.settings) as llm:
        after = answer(llm)
    with LLM(folder, device=device, **SMALL, **feature.settings) as llm:
        before = answer(llm)
        assert before != after
        for level in (1, 2):
            llm.sleep(level)
            assert llm.wake_up()
            assert answer(llm) == before
        llm.update_weights(Reference(trained).model.named_parameters())  # as a trainer holds them
        assert answer(llm) == after
        llm.sleep(1)
        llm.update_weights(read_all(folder))
        assert llm.wake_up()
        assert answer(llm) == before


def test_hidden_states(feature, folder, device):
    reference = Reference(folder)
    model, want = reference.model, reference.hidden_states(PROMPT)
    with LLM(folder, device=device, hidden_states_layers=[*range(want.shape[1])], **SMALL, **feature.settings) as llm:
        [output] = llm.generate([PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
    states = output.hidden_states.cpu()
    errors = (states - want).norm(dim=2) / want.norm(dim=2)
    assert errors.quantile(0.75, dim=0).max() < feature.error  # under FP8, a few tokens go to other experts
    # However they were rounded, the last layer's are the very ones that the logits came from.
    logits, cap = model.lm_head(model.model.norm(states[:-1, -1])), getattr(model.config, "final_logit_softcapping", 0)
    implied = (cap * (logits / cap).tanh() if cap else logits).log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    given = [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    assert (implied - torch.tensor(given)).abs().quantile(0.9) < 1e-4


def test_a_pair(feature, folder, start, spawn, device):  # noqa: F811
    begin, settings = spawn if device == "cuda" else start, {"device": device, **SMALL, **feature.settings}
    producer = begin(folder, kv_role="producer", **settings)
    consumer = begin(folder, prefill_peer=producer.url, remote_prefill_min_tokens=0, **settings)
    growth, want = Growth(consumer), tokens(producer, ask(PROMPT, cache_salt="alone"))
    assert tokens(consumer, ask(PROMPT)) == want
    assert tokens(consumer, send_prefill_request(producer, ask(PROMPT, cache_salt="routed"))) == want
    assert growth.fetched == 2 * feature.fetched


def test_a_pair_with_recurrent_state_and_fp8_weights(tmp_path, monkeypatch, start):  # noqa: F811
    """The consumer takes the first new token in a chunk. One server takes it alone, which would leave it unrounded."""
    monkeypatch.setattr(Fp8, "quantizes_inputs", lambda *_: True)
    feature = Feature("Qwen3_5Text", {"quantization": "fp8"}, fetched=80)
    test_a_pair(feature, make_checkpoint(tmp_path / "m", feature.architecture), start, None, "cpu")


@pytest.mark.parametrize(
    ("settings", "named"), [({"kv_cache_dtype": "fp8"}, "dtype is float8"), ({"quantization": "fp8"}, "checksum")]
)
def test_a_pair_that_differs_in_fp8_is_refused(start, settings, named):  # noqa: F811
    producer, consumer = start(kv_role="producer", **settings), start(kv_role="consumer", kv_load_failure_policy="fail")
    status, reply = consumer.call("/v1/completions", send_prefill_request(producer, ask(PROMPT)))
    assert status >= 400 and named in reply["error"]["message"]


@pytest.mark.parametrize("form", ["blocks", "rows"])
def test_an_fp8_checkpoint_takes_new_weights_in_either_form(tmp_path, form):
    first, _ = quantize_checkpoint(make_checkpoint(tmp_path / "a", "Qwen3Moe", **SIZES), form)
    second, _ = quantize_checkpoint(plain := make_checkpoint(tmp_path / "b", "Qwen3Moe", seed=1, **SIZES), form)
    with LLM(second, device="cpu", **SMALL) as llm:
        after = answer(llm)
    with LLM(first, device="cpu", **SMALL) as llm:
        before, stored = answer(llm), read_all(first)
        with pytest.raises(InvalidRequest, match="scales must come together"):
            llm.update_weights({name: tensor for name, tensor in stored.items() if tensor.dtype != torch.float32})
        llm.update_weights(read_all(plain))
        assert answer(llm) == after
        llm.update_weights(pair for pair in sorted(stored.items(), reverse=True))
        assert answer(llm) == before != after
