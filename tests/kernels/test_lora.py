"""Adapters on dense projections."""

import pytest
import torch

from monoserve_kernels.products.project import project_adapted
from tests.kernels.projections import KINDS, assert_near, make_case


def test_the_twins_add_each_tokens_own_adapter():
    x, projection, out, scratch, slots = make_case("stacked", 8, torch.float32)
    project_adapted(x, projection := projection._replace(norm=None), out, scratch, slots)
    for token, slot in enumerate(slots):
        a, b = projection.adapters.a[slot].chunk(3), projection.adapters.b[slot].split(KINDS["stacked"])
        merged = projection.weight.tensors[0] + (slot >= 0) * torch.cat(
            [second @ first for first, second in zip(a, b, strict=True)]
        )
        torch.testing.assert_close(out[token], merged @ x[token])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "rank"), [(1, 16), (150, 16), (5, 128)])
def test_adapters(all_kernels, device, dtype, kind, count, rank):
    got, want = all_kernels(project_adapted, device, *make_case(kind, count, dtype, rank))
    assert_near(got[2], want[2], dtype)


@pytest.mark.parametrize("kind", ["gated", "added"])
def test_adapters_over_fp8(all_kernels, device, kind):
    got, want = all_kernels(project_adapted, device, *make_case(kind, 7, torch.float16, form="rows"))
    assert_near(got[2], want[2], torch.float16, "rows")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["stacked", "gated", "added"])
@pytest.mark.parametrize(("count", "rank"), [(320, 16), (1100, 64), (40, 512)])
def test_adapters_at_a_real_size(all_kernels, kind, count, rank):
    case = make_case(kind, count, torch.bfloat16, rank, inputs=2048, widening=16)
    got, want = all_kernels(project_adapted, "cuda", *case)
    assert_near(got[2], want[2], torch.bfloat16)
