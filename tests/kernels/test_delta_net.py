import inspect
from random import Random

import pytest
import torch
from torch.nn.functional import softplus

from monoserve_kernels.delta_net.copy_pages import copy_pages
from monoserve_kernels.delta_net.layout import DeltaShape
from tests.kernels.cases import assert_agree
from tests.kernels.delta_cases import Layer, make_weights, play, widths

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
