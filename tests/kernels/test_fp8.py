"""FP8 projections, at token counts that are and are not multiples of the scales' alignment."""

import pytest
import torch

from monoserve_kernels import fp8
from monoserve_kernels.products.project import feed_forward, project
from monoserve_kernels.products.projection import Quantized
from monoserve_kernels.products.quantize import quantize
from tests.kernels.cases import assert_agree
from tests.kernels.projections import assert_near, make_norm, make_scratch, make_weight

FORMS = ["rows", "blocks"]


@pytest.mark.parametrize(("width", "runs"), [(144, 1), (384, 3), (4224, 33), (4224, 1)])
@pytest.mark.parametrize("before", ["nothing", "norm", "silu", "gelu"])
def test_quantize(device, dtype, width, runs, before):
    gate = before if before in ("silu", "gelu") else None
    x = torch.randn(5, width * (2 if gate else 1)) * torch.tensor([1, 30, 0, 0.01, 1])[:, None]
    out = Quantized(torch.ones(8, width).to(fp8.FP8), torch.ones(runs, 8), 5)
    assert_agree(quantize, device, x.to(dtype), make_norm(width, dtype) if before == "norm" else None, gate, out)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 7])
def test_the_twin_is_a_linear_layer_but_for_rounding(form, count):
    projection, x = make_weight([256], 384, torch.float32, form, bias=torch.randn(256)), torch.randn(count, 384)
    values, scales = projection.weight.tensors
    scales = scales if form == "rows" else torch.kron(scales, torch.ones(128, 128))
    want = x @ (values.float() * scales).T + projection.bias
    project.twin(x, projection, out := torch.empty(count, 256), make_scratch(count, 384, 1, torch.float32))
    assert (out - want).norm() / want.norm() < (1e-6 if count == 1 else 0.03)


def check(all_kernels, device, dtype, form, count, hidden, inner):
    bias = torch.randn(2 * inner).to(dtype)
    up = make_weight([inner, inner], hidden, dtype, form, bias=bias, norm=make_norm(hidden, dtype), gate="gelu")
    down = make_weight([hidden], inner, dtype, form, added=True)
    x, out = torch.randn(2, count, hidden).to(dtype)
    between, scratch = torch.zeros(count, inner, dtype=dtype), make_scratch(count, hidden, inner, dtype)
    got, want = all_kernels(feed_forward, device, x, up, down, between, out, scratch, None)
    assert_near(got[4], want[4], dtype, form if count > 1 else "plain")
    got, want = all_kernels(project, device, x, up, between, scratch)
    assert_near(got[2], want[2], dtype, form if count > 1 else "plain")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 3, 66])
def test_projections(all_kernels, device, dtype, form, count):
    check(all_kernels, device, dtype, form, count, *((144, 80) if form == "rows" else (384, 256)))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 2, 5, 127, 256, 257, 512, 1101])
def test_every_row_of_the_tables(all_kernels, form, count):
    check(all_kernels, "cuda", torch.bfloat16, form, count, 1024, 3072)
    check(all_kernels, "cuda", torch.bfloat16, form, count, 2048, 512)
