"""Mixtures of experts: the path for a few tokens and the grouped one, in each format, with adapters and padding."""

import pytest
import torch

from monoserve_kernels.experts import grouped_matmul
from monoserve_kernels.experts.mix import mix_experts
from monoserve_kernels.experts.routing import Weighing, route
from monoserve_kernels.pairs import Routing
from tests.kernels.cases import ints, run_both
from tests.kernels.projections import assert_near, make_experts, make_norm, make_slots, with_biases


@pytest.mark.parametrize(("experts", "top_k", "renormalize"), [(128, 8, True), (6, 3, False), (2, 2, True)])
def test_route(device, dtype, experts, top_k, renormalize):
    logits = (2 * torch.randn(9, experts)).round().to(dtype) + 0.5  # with many ties
    logits[1], logits[2] = torch.nan, -torch.inf
    routing = Routing.allocate(lambda shape, dtype: torch.zeros(shape, dtype=dtype), 9, experts, top_k)
    weighing = Weighing(renormalize, 0.3, torch.randn(experts).to(dtype)) if experts == 6 else Weighing(renormalize)
    (*_, got), (*_, want) = run_both(route, device, logits, ints(1, fill=7), weighing, True, routing)
    assert torch.equal(got.chosen, want.chosen)
    torch.testing.assert_close(got.shares, want.shares, equal_nan=True)
    listed = {expert: sorted(got.pairs[expert, :count].tolist()) for expert, count in enumerate(got.counts) if count}
    assert listed == {expert: pairs.tolist() for expert, pairs in want.by_expert(9)}


def mix_in_place(x, *rest):
    mix_experts(x, *rest, x)


def check(all_kernels, device, dtype, count, sizes, form="plain", rank=0, biased=False):
    x, experts, own, scratch = make_experts(count, *sizes, dtype, form, rank)
    experts = with_biases(experts) if biased else experts
    live = count - max(count // 4, count == 2)
    x[live:] = torch.nan  # a CPU's bf16 product may leak this into the row before, unless widths are multiples of 32
    slots = make_slots(count) if rank else None
    got, want = all_kernels(mix_in_place, device, x, experts, own, scratch, ints(1, fill=live), slots)
    assert_near(got[0][:live], want[0][:live], dtype, form)
    assert (want[0][:live] - x[:live]).float().norm() > 0.1 * x[:live].float().norm()
    assert got[0][live:].isnan().all() and not got[2].routing.counts.any()


@pytest.mark.parametrize("count", [1, 2, 9, 70])
def test_experts(all_kernels, device, dtype, count):
    check(all_kernels, device, dtype, count, (96, 40, 24 if count < 70 else 6, 3))


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_experts_with_a_norm_and_an_output_of_their_own(all_kernels, device, dtype, count):
    x, experts, own, scratch = make_experts(count, 96, 40, 6, 2, dtype)
    up, down = experts.up._replace(norm=make_norm(96, dtype), gate="gelu"), experts.down._replace(added=False)
    experts, out = experts._replace(up=up, down=down), torch.full_like(x, torch.nan)
    got, want = all_kernels(mix_experts, device, x, experts, own, scratch, None, None, out)
    assert_near(got[-1], want[-1], dtype)
    assert torch.equal(got[0], x)


@pytest.mark.parametrize(
    ("count", "form", "rank"), [(1, "plain", 0), (9, "plain", 0), (5, "rows", 0), (5, "plain", 16)]
)
@pytest.mark.usefixtures("one_dtype_a_case")
def test_experts_with_biases_and_a_clamped_gate(all_kernels, device, dtype, count, form, rank):
    check(all_kernels, device, dtype, count, (96, 48, 4, 2), form, rank, biased=True)


def check_weighed_inputs(all_kernels, device, dtype, count, sizes, form="plain", rank=0):
    x, experts, own, scratch = make_experts(count, *sizes, dtype, form, rank)
    x[:, : sizes[2]] -= 2.5  # the sigmoids are then far from 1
    experts, slots = experts._replace(weighing=Weighing(False, on_inputs=True)), make_slots(count) if rank else None
    got, want = all_kernels(mix_in_place, device, x, experts, own, scratch, None, slots)
    assert_near(got[0], want[0], dtype, form)


@pytest.mark.parametrize(("count", "form", "top_k"), [(1, "plain", 1), (5, "plain", 2), (5, "rows", 2)])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_weights_that_multiply_the_inputs(all_kernels, device, dtype, count, form, top_k):
    check_weighed_inputs(all_kernels, device, dtype, count, (96, 48, 4, top_k), form)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "rank"), [("plain", 0), ("rows", 0), ("int4", 0), ("nvfp4", 0), ("plain", 16)])
@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (2, 2), (300, 1)])
def test_weights_that_multiply_the_inputs_in_each_format(all_kernels, form, rank, count, top_k):
    check_weighed_inputs(all_kernels, "cuda", torch.bfloat16, count, (1280, 384, 16, top_k), form, rank)


@pytest.mark.parametrize("form", ["rows", "blocks"])
@pytest.mark.parametrize("count", [1, 11])
def test_experts_in_fp8(all_kernels, device, form, count):
    check(all_kernels, device, torch.float16, count, (80, 48, 8, 3) if form == "rows" else (256, 384, 3, 2), form)


@pytest.mark.parametrize("form", ["rows", "blocks"])
def test_a_program_takes_several_tiles_of_rows(all_kernels, device, monkeypatch, form):
    monkeypatch.setattr(grouped_matmul, "_LEAST_PROGRAMS", 0)
    check(all_kernels, device, torch.float16, 20, (512, 384, 3, 2), form)


@pytest.mark.parametrize(
    ("count", "form", "rank"), [(1, "plain", 16), (30, "plain", 32), (130, "plain", 16), (7, "rows", 16)]
)
@pytest.mark.usefixtures("one_dtype_a_case")
def test_experts_with_adapters(all_kernels, device, dtype, count, form, rank):
    check(all_kernels, device, dtype, count, (160, 48, 4, 2), form, rank)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "rank"), [("plain", 0), ("rows", 0), ("blocks", 0), ("plain", 16)])
@pytest.mark.parametrize("count", [1, 16, 64, 250, 1100])
def test_every_row_of_the_tables(all_kernels, form, rank, count):
    check(all_kernels, "cuda", torch.bfloat16, count, (1024, 384, 32, 8), form, rank)
