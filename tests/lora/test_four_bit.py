"""Adapters on 4-bit weights, against peft on the dequantised ones."""

import pytest

from monoserve.core.errors import StartupError
from tests.checkpoints import random_tokens
from tests.engines import load, run
from tests.four_bit import make_packable, pack_checkpoint, with_head
from tests.lora.adapters import make_adapter, reference_for, serving

PROMPT = random_tokens(90)


def test_an_adapter_and_the_base_model_share_steps(tmp_path, with_packed, device):
    """The adapter has a copy of the quantised head, which must be recognised."""
    sparse = make_packable(tmp_path / "m", "Qwen3Moe")
    folder, exact = pack_checkpoint(sparse, "w4a16-zeros", with_head)
    adapters = {"a": make_adapter(tmp_path / "a", exact, with_copies=True)}
    engine = load(folder, device=device, max_num_batched_tokens=64, max_num_seqs=2, **serving(adapters)).engine
    names = ["a", None]
    jobs = [
        {"prompt": PROMPT, "max_tokens": 4, "logprobs": 0, "adapter": name and engine.adapters.named(name)}
        for name in names
    ]
    for name, output in zip(names, run(engine, jobs)[0], strict=True):
        theirs = reference_for(exact, adapters.get(name)).score(PROMPT + output.tokens)[-4:]
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(theirs.tolist(), abs=2e-4)
    with pytest.raises(StartupError, match="it changes lm_head"):
        load(folder, **serving({"b": make_adapter(tmp_path / "b", sparse, with_copies=True)}))
