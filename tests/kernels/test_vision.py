"""The kernels of the image towers."""

import itertools

import pytest
import torch

from monoserve_kernels.launch import is_hopper
from monoserve_kernels.vision import attention
from monoserve_kernels.vision.attention import attend_fully, list_items
from monoserve_kernels.vision.embed import sum_rows
from monoserve_kernels.vision.layer_norm import Affine, layer_norm
from monoserve_kernels.vision.pages import ImagePages, overlay_output, store_output
from monoserve_kernels.vision.patches import PatchForm, cut_patches
from monoserve_kernels.vision.pool import Pooling, pool_rows
from monoserve_kernels.vision.rope import HeadNorms, rotate_heads
from tests.kernels.cases import assert_agree


def randn(dtype, *shape):
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize("on_hopper", [False, True])
@pytest.mark.parametrize("size", [8, 64, 72, 88])
def test_attention_stays_within_each_sequence(device, dtype, one_dtype_a_case, monkeypatch, size, on_hopper):
    if on_hopper and device != "cpu" and not is_hopper():
        pytest.skip("needs Hopper")
    monkeypatch.setattr(attention, "is_hopper", lambda: on_hopper)
    lengths = [1, 130, 5] if device == "cpu" else [1, 130, 5, 577, 256, 4100, *[3] * 200]
    starts = list(itertools.accumulate((length + 2 for length in lengths), initial=0))
    sequences = [range(start, start + length) for start, length in zip(starts, lengths, strict=False)]
    qkv = torch.full((starts[-1], 3, 2, size), torch.nan, dtype=dtype)  # as padding may be
    for rows in sequences:
        qkv[rows] = randn(dtype, len(rows), 3, 2, size)
    items = torch.cat([torch.from_numpy(list_items(sequences)), torch.tensor([[0, 0, 3]], dtype=torch.int32)])
    result, *_ = assert_agree(attend_fully, device, qkv, items, 0.2, dtype=dtype)
    q, k, v = qkv[sequences[1]].double().permute(1, 2, 0, 3)
    expected = ((0.2 * q @ k.mT).softmax(-1) @ v).transpose(0, 1)
    torch.testing.assert_close(result[sequences[1], 0].double(), expected, atol=0.02, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter reports the overflow
@pytest.mark.parametrize("lead", [-500, 60, 120, 135, 500])
def test_attention_survives_scores_far_from_those_of_its_first_tile(device, monkeypatch, lead):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # the interpreter has no bf16, but that range
    monkeypatch.setitem(attention._HEADROOM, dtype, attention._HEADROOM[torch.bfloat16])
    qkv = randn(dtype, 70, 3, 1, 72)
    qkv[:, :2, :, 0] = 0
    qkv[3, 0, :, 0], qkv[40:, 1, :, 0] = 8, lead
    assert_agree(attend_fully, device, qkv, torch.from_numpy(list_items([range(70)])), 1 / 8, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("width", "has_plus", "keeps_sum"), [(40, True, True), (1152, True, False), (4608, False, False)]
)
def test_layer_norm(device, dtype, width, has_plus, keeps_sum):
    x, out = randn(dtype, 3, width) + 3, randn(dtype, 3, width)
    norm = Affine(randn(dtype, width), randn(dtype, width), 1e-2)
    assert_agree(layer_norm, device, x, norm, out, out if has_plus else None, keeps_sum, dtype=dtype)


@pytest.mark.parametrize(
    ("size", "distance", "is_normed"), [(72, 36, False), (72, 18, True), (88, 1, False), (8, 2, True)]
)
def test_rope(device, dtype, size, distance, is_normed):
    angles = 10 * torch.randn(3, size // 2)
    turns = torch.stack([angles.cos(), angles.sin()], 1)
    norms = HeadNorms(randn(dtype, 2 * size), 1e-2) if is_normed else None
    assert_agree(rotate_heads, device, randn(dtype, 3, 3, 3, size), turns, distance, norms, dtype=dtype)


@pytest.mark.parametrize("terms", [1, 4])
def test_sums_of_a_tables_rows(device, dtype, terms):
    indices, shares = torch.randint(9, (3, terms), dtype=torch.int32), torch.rand(3, terms)
    assert_agree(sum_rows, device, randn(dtype, 9, 1152), indices, shares, randn(dtype, 3, 1152), dtype=dtype)


@pytest.mark.parametrize(("size", "frames", "channels_last"), [(16, 2, False), (14, 1, False), (16, 1, True)])
def test_patches_are_cut_and_normalised(device, dtype, size, frames, channels_last):
    form = PatchForm(size, (0.4, 0.5, 0.6), (0.3, 0.4, 0.5), frames, channels_last)
    pixels = torch.randint(256, (5 * 3 * size**2,), dtype=torch.uint8)  # an image of one patch, and one of four
    sources = torch.tensor([[0, 3 * size], [9 * size**2 + 3 * size, 6 * size]], dtype=torch.int32)
    assert_agree(cut_patches, device, pixels, sources, form, randn(dtype, 2, form.width), dtype=dtype)


@pytest.mark.parametrize("kind", ["gain", "standardised", "plain"])
def test_pooling_does_not_overflow(device, dtype, kind):
    pooling = {
        "gain": Pooling(1e-6, gain=randn(dtype, 72)),
        "standardised": Pooling(1e-6, 34.0, 1000 * randn(dtype, 72), randn(dtype, 72)),
        "plain": Pooling(1e-6, 34.0),
    }[kind]
    x = 10_000 * randn(dtype, 2 if kind == "plain" else 18, 72)
    *_, out = assert_agree(pool_rows, device, x, pooling, randn(dtype, 2, 72), dtype=dtype)
    assert out.isfinite().all()


@pytest.mark.parametrize("output", [0, 1])
@pytest.mark.parametrize("operation", [store_output, overlay_output], ids=["store", "overlay"])
def test_output_moves_between_rows_and_their_places(device, dtype, operation, output):
    pages = ImagePages(randn(dtype, 4, 256), tokens=3, outputs=2)
    places = torch.tensor([7, -1, 0, 11, 5], dtype=torch.int32)  # the last is beyond the rows
    assert_agree(operation, device, randn(dtype, 4, 40), places, pages, output, dtype=dtype)
