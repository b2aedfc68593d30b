"""Attention for images (M-RoPE, tokens that see later ones) and for Llama 4 (chunks, and its forms of rope)."""

import random

import pytest
import torch

from monoserve_kernels.attention.decode import decode_attention
from monoserve_kernels.attention.form import HeadForm
from monoserve_kernels.attention.layer_kv import MRope
from monoserve_kernels.attention.paged import paged_attention
from monoserve_kernels.attention.rope import QKNorm, rope_and_store
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.state import ImageInputs
from tests.kernels.cases import TOLERANCE, assert_agree, ints, make_attention, make_step, run_both
from tests.kernels.test_forward import check_attention, check_cut, check_decode_attention

REAL_SHAPES = [(32, 16, 128, 64), (40, 8, 128, 16), (8, 4, 256, 64), (16, 2, 512, 32)]


@pytest.mark.parametrize("given", [0, 6])
def test_gather_completes_what_the_host_wrote_of_images(device, given):
    batch, table = make_step([(30, 1), (20, 4), (9, 3)], padding=2)
    images = ImageInputs(ints(1, fill=given), ints(6), ints(10, fill=77), ints(10, fill=5), ints(3, 10, fill=99))
    images.shifts[batch.rows[:3]] = torch.tensor([-10, -2, 0]).int()
    images.positions[:, 1:3] = torch.tensor([[7, 7], [7, 8], [9, 7]])
    images.positions[0, [0, 3, 4, 5]] = -1
    *_, done = assert_agree(gather_inputs, device, batch.tokens, batch, table, 16, images)
    expected = torch.tensor([20, 18, 19, 20, 21, 9, 10, 11, 0, 0]).repeat(3, 1)
    expected[:, 1:3] = images.positions[:, 1:3] if given else expected[:, 1:3]
    *_, again = assert_agree(gather_inputs, device, batch.tokens, batch, table, 16, done)
    for each in (done, again):
        assert each.positions.tolist() == expected.tolist()
        assert each.places.tolist() == [77] * given + [-1] * (10 - given)
        assert each.ahead.tolist() == [5] * given + [0] * (10 - given)


def cos_sin_of(angles):
    return torch.cat([angles.cos(), angles.sin()], 1)


def check_decode(device, dtype, *args):
    got, want = run_both(decode_attention, device, *args)
    for a, b in (got[3].pool, want[3].pool), (got[6], want[6]):
        torch.testing.assert_close(a, b, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True)


@pytest.mark.parametrize(
    ("size", "form", "section"),
    [(128, HeadForm(), (24, 20, 20)), (256, HeadForm(query_step=2, pairs=32, distance=32), (11, 11, 10))],
    ids=["qwen3-vl", "qwen3.5"],
)
@pytest.mark.usefixtures("one_dtype_a_case")
def test_each_pair_turns_by_its_own_axis(device, dtype, size, form, section):
    qkv, kv, batch, work, out = make_attention([(70, 1), (3, 1), (40, 1)], 4, 1, size, 64, dtype, form=form)
    angles, norm = 7 * torch.rand(71, sum(section)), QKNorm(*(1 + torch.randn(2, size) / 4).to(dtype), 1e-2)
    positions = ints(3, len(qkv)).random_(71)
    with_axes = kv._replace(mrope=MRope(positions, *section[1:]))
    got = assert_agree(rope_and_store, device, qkv, cos_sin_of(angles), norm, batch, with_axes, dtype=dtype)
    check_decode(device, dtype, qkv, cos_sin_of(angles), norm, with_axes, batch, work, out)

    axes = ([0, 1, 2] * section[2] + [0, 1] * (section[1] - section[2]) + [0] * section[0])[: sum(section)]
    by_token = angles.gather(0, positions[axes].T.long())
    rope_and_store.twin(qkv, cos_sin_of(by_token), norm, batch._replace(positions=torch.arange(len(qkv))), kv)
    torch.testing.assert_close(got[0], qkv, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("size", "rotates", "normed", "fp8"),
    [(128, True, True, False), (24, True, False, False), (128, False, False, False), (32, False, True, True)],
)
@pytest.mark.usefixtures("one_dtype_a_case")
def test_adjacent_pairs_a_norm_without_weights_and_no_rope(device, dtype, size, rotates, normed, fp8):
    options = {"form": HeadForm(distance=1), "fp8": fp8}
    qkv, kv, batch, work, out = make_attention([(70, 1), (0, 1)], 5, 1, size, 64, dtype, **options)
    angles, norm = 7 * torch.rand(71, size // 2) * rotates, QKNorm(None, None, 1e-2, 0.8) if normed else None
    cos_sin = cos_sin_of(angles) if rotates else None
    got, *_ = assert_agree(rope_and_store, device, qkv, cos_sin, norm, batch, kv, dtype=dtype)
    if not fp8:
        check_decode(device, dtype, qkv, cos_sin, norm, kv, batch, work, out)

    queries = torch.view_as_complex(qkv[0, :5].float().view(5, -1, 2)) * torch.exp(1j * angles[70])
    queries = torch.view_as_real(queries).flatten(1)
    expected = 0.8 * torch.nn.functional.rms_norm(queries, [size], eps=1e-2) if normed else queries
    torch.testing.assert_close(got[0, :5].float(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(("window", "chunked"), [(0, False), (20, False), (20, True)])
def test_the_twin_sees_the_keys_that_transformers_masks_show(window, chunked):
    """With equal scores and a value that marks each key, a result shows which keys its token saw."""
    from transformers import masking_utils as masks

    images = [] if chunked else [(0, 5), (7, 33)]  # the first one began before the chunk
    options = {"window": window, "chunked": chunked, "images": images}
    qkv, kv, batch, work, out = make_attention([(27, 37)], 1, 1, 64, 16, torch.float32, padding=0, **options)
    keys, blocks = torch.arange(64), torch.full((1, 64), -1)
    kv.pool[kv.rows_of(kv.pages[batch.rows[0], keys // 16], keys % 16)[:, 1, 0]] = torch.eye(64)
    paged_attention.twin(0 * qkv, kv, batch, work, out)

    for index, (first, end) in enumerate(images):
        blocks[0, 27 + first : 27 + end] = index
    at = 0, 0, keys[27:, None], keys
    expected = masks.causal_mask_function(*at) | ((blocks[0, at[2]] == blocks) & (blocks >= 0))
    if window:
        expected &= (masks.chunked_overlay(window, ints(1)) if chunked else masks.sliding_window_overlay(window))(*at)
    assert torch.equal(out[:, 0] > 0, expected)


def check_cut_and_attention(device, dtype, runs, *shape, **options):
    *_, batch, work, _ = make_attention(runs, *shape, dtype, **options)
    check_cut(device, batch, work)
    return check_attention(device, dtype, runs, *shape, **options)


@pytest.mark.parametrize(("window", "fp8"), [(0, True), (40, False)])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_images_are_seen_both_ways(device, dtype, window, fp8):
    """A narrow tile has the end of an image, and the wide tiles of a split chunk reach past their own keys."""
    runs, images = [(90, 1), (126, 4), (250, 90)], [(1, 4), (5, 9), (11, 95)]
    work = check_cut_and_attention(device, dtype, runs, 2, 1, 32, 64, window=window, fp8=fp8, images=images)
    assert work.counts[:3].all()


@pytest.mark.parametrize("chunk", [100, 200])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_a_token_sees_only_its_own_chunk(device, dtype, chunk):
    runs, options = [(199, 1), (397, 5), (370, 20), (180, 45)], {"window": chunk, "chunked": True}
    assert check_cut_and_attention(device, dtype, runs, 2, 1, 32, 64, **options).counts[:3].all()
    check_decode_attention(device, dtype, [0, chunk - 1, chunk, 2 * chunk - 1, 330], 2, 1, 32, 64, **options)


def test_no_item_is_empty_however_chunks_and_images_fall():
    """Hopper's kernel would wait for ever."""
    rng, were_split = random.Random(0), 0
    for _ in range(60):
        runs = [(rng.randrange(3000), rng.choice([1, 3, 20, 70, 300])) for _ in range(rng.randint(1, 2))]
        options = {"window": rng.choice([100, 1000, 1024]), "chunked": rng.random() < 0.8}
        *_, work, _ = make_attention(runs, 4, 1, 16, 64, torch.float16, images=[(0, runs[0][1])], **options)
        for items, count in (work.narrow, work.counts[0]), (work.wide, work.counts[1]):
            assert (items[:count, 4] < items[:count, 5]).all()
        were_split += bool((work.wide[: work.counts[1], 6] > 0).any())
    assert were_split > 10


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "fp8"), [(0, False), (200, False), (1024, True)])
@pytest.mark.parametrize("shape", REAL_SHAPES, ids=str)
def test_images_at_every_alignment(shape, window, fp8):
    """Images begin with a chunk or inside it, and end with it or before it, on both sides of the edges of tiles."""
    runs, images, start = [], [], 0
    for index, computed in enumerate((0, 63, 64, 129, 500)):
        for new in (3, 64, 65, 281):
            runs.append((computed, new))
            images.append((start + index % 2 * (new // 3), start + new - index // 3))
            start += new
    for case, own in (runs, images), ([(3000, 300)], [(0, 20), (22, 278)]), ([(70, 200)], []):
        check_cut_and_attention("cuda", torch.bfloat16, case, *shape, window=window, fp8=fp8, images=own)


@pytest.mark.gpu
@pytest.mark.parametrize(("chunk", "fp8"), [(100, False), (1024, False), (1024, True)])
@pytest.mark.parametrize("shape", REAL_SHAPES[1:3], ids=str)
def test_chunks_at_every_alignment(shape, chunk, fp8):
    options = {"window": chunk, "chunked": True, "fp8": fp8}
    edges = [(computed, new) for computed in (0, chunk - 65, chunk - 1, chunk, chunk + 1) for new in (2, 65, 193)]
    for runs in (edges, [(2 * chunk - 60, 40)], [(2 * chunk - 30, 60), (3 * chunk - 40, 30)]):
        check_cut_and_attention("cuda", torch.bfloat16, runs, *shape, **options)
    for lengths in ([0, chunk - 1, chunk, chunk + 64, 3 * chunk - 1], range(chunk - 70, chunk + 70)):
        check_decode_attention("cuda", torch.bfloat16, lengths, *shape, **options)
