"""What rounding costs a real model, on a page of the Python language reference, which comes with Python."""

from pydoc_data.topics import topics

import pytest

from monoserve.core.settings import SourceSettings
from monoserve.models.checkpoint import Checkpoint
from monoserve_kernels import fp8
from tests.checkpoints import SMOLLM
from tests.engines import load, score
from tests.four_bit import held_packed, pack_checkpoint


def perplexity(folder=SMOLLM, **settings):
    return perplexity_of(load(folder, **settings))


def perplexity_of(model):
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


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "dtype"), [("w4a16", "bfloat16"), ("awq", "float16"), ("nvfp4", "bfloat16")])
def test_four_bits_have_the_perplexity_of_their_dequantised_copy(tmp_path, form, dtype):
    """A real model has outliers in its activations. Chunks of 1, 8 and 512 tokens go through different kernels."""
    source = Checkpoint(SMOLLM, SourceSettings(SMOLLM)).weight_files()[0].parent
    folder, exact = pack_checkpoint(source, form, parent=tmp_path)
    theirs = perplexity(exact, device="cuda")
    for chunk in (1, 8, 512):
        model = load(folder, device="cuda", dtype=dtype, max_num_batched_tokens=chunk, max_num_seqs=1)
        bits, ours = held_packed(model.engine), perplexity_of(model)
        model.close()
        print(f"in chunks of {chunk}, perplexity {theirs:.3f} becomes {ours:.3f}: {ours / theirs - 1:+.2%}")
        assert len(bits) == 30 * 7 and max(bits.values()) < 4.6
        assert ours == pytest.approx(theirs, rel=0.005)
