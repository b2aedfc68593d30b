"""What FP8 costs a real model, on a page of the Python language reference, which comes with Python."""

from pydoc_data.topics import topics

import pytest

from monoserve_kernels import fp8
from tests.checkpoints import SMOLLM
from tests.engines import load, score


def perplexity(**settings):
    model = load(SMOLLM, **settings)
    page = model.tokenizer.encode(" ".join(topics["objects"].split()), False)[:800]
    assert len(page) == 800
    return float((-score(model.engine, [page], 1)[1][:-1].mean()).exp())


@pytest.fixture(scope="module")
def plain():
    return perplexity()


@pytest.mark.parametrize(
    ("settings", "as_on_a_gpu"),
    [({"quantization": "fp8"}, False), ({"quantization": "fp8"}, True), ({"kv_cache_dtype": "fp8"}, False)],
    ids=["weights", "weights-and-activations", "kv"],
)
def test_fp8_raises_perplexity_by_under_3_percent(monkeypatch, plain, settings, as_on_a_gpu):
    monkeypatch.setattr(fp8, "has_fp8", lambda device: as_on_a_gpu)
    rounded = perplexity(**settings)
    print(f"perplexity {plain:.3f} becomes {rounded:.3f}: {rounded / plain - 1:+.2%}")
    assert rounded != plain and rounded < 1.03 * plain
