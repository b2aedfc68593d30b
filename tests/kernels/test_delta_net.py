import dataclasses
import inspect
import itertools
from random import Random

import pytest
import torch
from torch.nn.functional import softplus

from monoserve_kernels.delta_net.copy_pages import copy_pages
from monoserve_kernels.delta_net.layout import DeltaShape
from monoserve_kernels.delta_net.tiles import Tiles
from tests.kernels.cases import TOLERANCE, assert_agree
from tests.kernels.delta_cases import Layer, make_tokens, make_weights, play, widths

SIZES = [1, 1, 2, 5, 8, 9, 15, 16, 17, 40, 64, 65, 150]


def by_transformers(shape, weights, tokens, dtype=torch.float32):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    qkv, z, b, a = tokens.to(dtype)[None].split(widths(shape), 2)
    mixed = inspect.unwrap(qwen.causal_conv1d_fn)(qkv.mT, weights.convolution.to(dtype), activation="silu").mT
    q, k, v = mixed.tensor_split([shape.key_heads * shape.key_size, 2 * shape.key_heads * shape.key_size], 2)
    group = shape.value_heads // shape.key_heads
    q, k = (x.unflatten(2, (shape.key_heads, -1)).repeat_interleave(group, 2) for x in (q, k))
    v, z = (x.unflatten(2, (shape.value_heads, -1)) for x in (v, z))
    g = -weights.a_log.exp() * softplus(a.float() + weights.dt_bias)
    recur = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)
    outputs, _ = recur(q, k, v, g=g, beta=b.sigmoid(), use_qk_l2norm_in_kernel=True)
    norm = qwen.Qwen3_5RMSNormGated(shape.value_size, weights.eps).requires_grad_(False)
    norm.weight.data = weights.norm.to(dtype)
    return norm(outputs, z)[0].flatten(1)


@pytest.mark.parametrize("max_depth", [0, 3, 32])
def test_twin_follows_transformers_through_any_schedule(max_depth):
    torch.manual_seed(max_depth)
    shape = DeltaShape(2, 6, 32, 16, torch.float32, max_depth)
    weights = make_weights(shape)
    for members in play([Layer(shape, weights, 3)], Random(max_depth), 40, SIZES):
        for sequence, got in members:
            want = by_transformers(shape, weights, sequence)[-len(got) :]
            torch.testing.assert_close(got, want, atol=3e-5, rtol=3e-5)


def assert_close(got, want, dtype, equal_nan=False):
    torch.testing.assert_close(got, want, atol=4 * TOLERANCE[dtype], rtol=4 * TOLERANCE[dtype], equal_nan=equal_nan)


def assert_same_saved(by_kernel, by_twin):
    for row in range(len(by_twin.rows.checkpoint_at)):
        assert_close(by_kernel.saved(row), by_twin.saved(row), by_twin.shape.dtype, equal_nan=True)


def follow_twin(shape, device, steps, rows=3):
    weights, random = make_weights(shape), Random(shape.max_depth)
    layers = [Layer(shape, weights, rows, "kernel", device), Layer(shape, weights, rows)]
    for members in play(layers, random, steps, SIZES):
        for _, got, want in members:
            assert_close(got, want, shape.dtype)
        assert_same_saved(*layers)


@pytest.mark.parametrize(("sizes", "max_depth"), [((1, 2, 16, 32), 0), ((1, 1, 32, 16), 7), ((1, 1, 16, 16), 32)])
def test_kernels_follow_the_twin_through_any_schedule(device, dtype, one_dtype_a_case, sizes, max_depth):
    follow_twin(DeltaShape(*sizes, dtype, max_depth), device, 14 if device == "cpu" else 60)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kind", "max_depth"), [(32, torch.bfloat16, 0), (48, torch.float16, 4), (16, torch.float32, 20)]
)
def test_kernels_follow_the_twin_at_real_sizes(heads, kind, max_depth):
    torch.manual_seed(0)
    follow_twin(DeltaShape(16, heads, 128, 128, kind, max_depth), "cuda", 12)


def test_a_crowd_decodes_like_the_twin(device, dtype):
    """The rows begin at position 0, before the first checkpoint, and on both sides of later ones."""
    sizes = (1, 2, 16, 32) if device == "cpu" else (16, 32, 128, 128)
    shape, lengths = DeltaShape(*sizes, dtype), [0, 13, 30, 31, 32, 45]
    weights = make_weights(shape)
    layers = [Layer(shape, weights, len(lengths), "kernel", device), Layer(shape, weights, len(lengths))]
    prompts = [(row, 0, make_tokens(shape, length)) for row, length in enumerate(lengths) if length]
    for layer in layers:
        layer.rows.snapshot_at[1:4] = torch.tensor([16, 32, 48])
        layer.step(prompts)
    padding = Tiles().crowd_cells // shape.value_heads  # a graph's size chooses the kernels
    for step in range(5 if device == "cpu" else 19):
        members = [(row, length + step, make_tokens(shape, 1)) for row, length in enumerate(lengths)]
        assert_close(*(layer.step(members, padding=padding, decoding=step != 3) for layer in layers), dtype)
        assert_same_saved(*layers)
    assert layers[0].work.probes.isfinite().all(), "the crowd's kernels did not run"
    for layer in layers:
        layer.arrive(0, 32, source=2)
    resumed = [(0, 32, make_tokens(shape, 1))]
    assert_close(*(layer.step(resumed, padding=padding, decoding=True) for layer in layers), dtype)


def test_more_members_than_programs_in_a_large_pool(device):
    """The kernels' side also has a longer log, which must not change what is saved."""
    shape = DeltaShape(1, 1, 16, 16, torch.float32)
    weights, rows = make_weights(shape), 10
    deeper = dataclasses.replace(shape, max_depth=5)
    layers = [Layer(deeper, weights, rows, "kernel", device, pool_bytes=2**31 + 2**30), Layer(shape, weights, rows)]
    for layer in layers:
        layer.rows.snapshot_at[::4] = 16
    for computed, count in ((0, 17), (17, 1)):
        members = [(row, computed, make_tokens(shape, count)) for row in range(rows)]
        assert_close(*(layer.step(members) for layer in layers), shape.dtype)
    assert_same_saved(*layers)


def test_kernels_are_as_exact_as_transformers(device, dtype):
    """The first token repeats, is fully learnt and hardly decays, which is the worst case for a chunk's triangle."""
    shape = DeltaShape(1, 2, 32, 32, dtype)
    weights = make_weights(shape)._replace(a_log=torch.tensor([-9.0, -3.0]))
    tokens = make_tokens(shape, 150)
    tokens[0, -4:-2] = 4  # beta is nearly 1
    tokens[1:70] = tokens[0]
    layer = Layer(shape, weights, 1, "kernel", device)
    cuts = itertools.pairwise([0, 140, 146, 147, 150])
    got = torch.cat([layer.step([(0, low, tokens[low:high])])[0] for low, high in cuts])
    exact = by_transformers(shape, weights, tokens)
    coarse = torch.bfloat16 if dtype == torch.float16 else dtype  # along the repeats, products cost float16 three bits
    for part, kind in ((slice(70), coarse), (slice(70, None), dtype)):
        theirs = by_transformers(shape, weights, tokens, kind)
        error, their_error = ((x - exact)[part].square().mean().sqrt() for x in (got, theirs))
        assert error <= 2 * their_error + 4e-6


def test_copy_pages(device):
    pool = torch.randint(256, (6, 20_000), dtype=torch.uint8)
    pairs = torch.tensor([[4, 0], [4, 5], [1, 2]], dtype=torch.int32)
    copied, *_ = assert_agree(copy_pages, device, pool, 17_000, pairs)
    assert torch.equal(copied[:, :17_000], pool[[4, 1, 1, 3, 4, 4], :17_000])
    assert torch.equal(copied[:, 17_000:], pool[:, 17_000:])


@pytest.mark.parametrize(("sizes", "words"), [((2, 4, 96, 128), "not 96"), ((2, 3, 16, 16), "multiple")])
def test_odd_shapes_are_refused(sizes, words):
    with pytest.raises(ValueError, match=words):
        DeltaShape(*sizes, torch.float32)
