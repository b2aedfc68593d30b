"""The packed formats: their layout, the choice of tiles, and each kernel with each encoding.

The interpreter runs only the plain kernel, which shares the layout, the widening and the addresses with the others.
"""

import itertools

import pytest
import torch

from monoserve_kernels.experts import mix
from monoserve_kernels.launch import compiling
from monoserve_kernels.operation import ceil_div
from monoserve_kernels.packed import choice
from monoserve_kernels.products.project import project
from monoserve_kernels.products.projection import Tile
from tests.kernels.cases import ints, map_tensors
from tests.kernels.projections import PACKED_FORMATS, assert_near, make_experts, make_packed_case, with_biases

BF16, FP16 = torch.bfloat16, torch.float16
KINDS = ["plain", "gated", "added"]


@pytest.fixture(autouse=True)
def forget_choices():
    """They are cached, and some tests here pretend to another card."""
    yield
    choice.for_tokens.cache_clear()
    choice._fitted.cache_clear()


def pretend(monkeypatch, card):
    for name in ("has_gluon", "is_hopper"):
        monkeypatch.setattr(choice, name, lambda: card == "hopper")
    choice.for_tokens.cache_clear()
    choice._fitted.cache_clear()


@pytest.mark.parametrize("form", PACKED_FORMATS)
def test_packing_loses_nothing_and_can_be_sliced(form):
    held, values = PACKED_FORMATS[form], torch.randn(48, 352)
    codes = held.encode(values)
    assert (held.decode(codes) - values).norm() < 0.13 * values.norm()
    every_code = torch.randint(256 // 16 ** (2 - held.code.planes), values.shape, dtype=torch.uint8)
    assert torch.equal(held.unpack(held.pack(codes._replace(codes=every_code))).codes, every_code)
    matrix = held.pack(codes)
    torch.testing.assert_close(matrix.dequantize(), held.decode(codes))
    assert torch.equal(matrix.view((slice(16, 32), slice(128, 352))).dequantize(), matrix.dequantize()[16:32, 128:])


@pytest.mark.parametrize("card", ["hopper", "ampere"])
def test_every_count_gets_a_tile_that_was_compiled_and_fits(monkeypatch, card):
    pretend(monkeypatch, card)
    shapes = [(400, 64), (1024, 1024), (6144, 4096), (4096, 12288), (24576, 4096), (8192, 16384), (151936, 8192)]
    for shape, held, limit in itertools.product(shapes, PACKED_FORMATS.values(), (100, 1000, 3000)):
        counts = [*range(1, 70), *range(70, limit, 37), limit]
        tiles = {count: choice.for_tokens(count, shape, True, held.encoding, 2, 132) for count in counts}
        tried = {choice.for_tokens(min(2**power, limit), shape, True, held.encoding, 2, 132) for power in range(13)}
        assert set(tiles.values()) <= tried
        for count, tile in tiles.items():
            assert (
                tile.stages >= 2
                and tile.stages * choice._stage_bytes(tile, held.encoding) <= (220 if card == "hopper" else 97) * 1024
            )
            across, steps = ceil_div(shape[0], tile.rows), ceil_div(shape[1], tile.columns)
            if tile.persistent and (splits := choice.splits_for(tile, count, across, steps, 132)) > 1:
                assert splits <= steps
                assert ceil_div(count, tile.tokens) * across * splits * tile.rows * tile.tokens <= choice.MOST_PARTIALS


@pytest.mark.parametrize(("form", "kind"), list(zip(PACKED_FORMATS, itertools.cycle(KINDS))))
def test_the_plain_kernel(all_kernels, device, dtype, monkeypatch, form, kind):
    monkeypatch.setattr(choice, "for_tokens", lambda *_: Tile(16, 64, 64, 2, slices=0))
    got, want = all_kernels(project, device, *make_packed_case(kind, 5, 160, 48, dtype, form))
    assert_near(got[2], want[2], dtype)


def mix_in_place(x, *rest):
    mix.mix_experts(x, *rest, x)


def check_experts(all_kernels, device, dtype, form, count, sizes):
    x, experts, own, scratch = make_experts(count, *sizes, dtype, form)
    live = count - max(count // 4, count == 2)
    x[live:] = torch.nan
    experts = with_biases(experts) if form == "mxfp4" else experts
    got, want = all_kernels(mix_in_place, device, x, experts, own, scratch, ints(1, fill=live), None)
    assert_near(got[0][:live], want[0][:live], dtype)
    assert got[0][live:].isnan().all()


@pytest.mark.parametrize(("form", "count"), [("nvfp4", 1), ("mxfp4", 28)])
def test_experts_in_float32(all_kernels, device, form, count):
    check_experts(all_kernels, device, torch.float32, form, count, (64, 32, 3, 2))


def check_counts(kind, counts, inputs, outputs, dtype, form):
    """Rows of `out` beyond the count must stay as they are, and a second run must give the same bits."""
    with torch.device("cuda"):
        torch.manual_seed(0)
        x, projection, out, scratch = make_packed_case(kind, max(counts) + 1, inputs, outputs, dtype, form)

    def widened(tensor):
        return tensor.float() if tensor.dtype == dtype else tensor

    want = out.float()
    project.twin(x.float(), map_tensors(widened, projection), want, map_tensors(widened, scratch))
    with compiling():
        for count in counts:
            project(x[:count], projection, out[:count], scratch)
    for count in counts:
        got, again = out.clone(), out.clone()
        for each in (got, again):
            project(x[:count], projection, each[:count], scratch)
        assert_near(got[:count], want[:count], dtype)
        assert torch.equal(got[count:], out[count:]) and torch.equal(got, again)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("form", "kind"), list(zip(PACKED_FORMATS, itertools.cycle(KINDS))))
def test_each_encoding_with_ragged_edges(form, kind, dtype):
    check_counts(kind, (2, 11, 50), 1376, 176, dtype, form)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "form"),
    [("plain", 4096, 6144, "int4"), ("gated", 2880, 12288, "mxfp4"), ("added", 12288, 4096, "int4-zeros")],
)
def test_every_row_of_the_tables(kind, inputs, outputs, form):
    check_counts(kind, (1, 5, 16, 21, 64, 80, 130, 288, 1024, 1100), inputs, outputs, BF16, form)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "form"), [("gated", "nvfp4"), ("added", "int4-64")])
def test_the_tiles_of_other_cards(monkeypatch, kind, form):
    pretend(monkeypatch, "ampere")
    check_counts(kind, (1, 8, 21, 100, 200, 400, 1100), 2080, 2064, BF16, form)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("card", "form", "dtype", "count"),
    [
        *(("hopper", "mxfp4", BF16, count) for count in (1, 2, 7, 32, 64, 128, 700)),
        *[("hopper", "int4-zeros", FP16, 1), ("hopper", "nvfp4", BF16, 1), ("hopper", "fp8-weights", BF16, 300)],
        *[("ampere", "int4", BF16, 1), ("ampere", "mxfp4", BF16, 64), ("ampere", "nvfp4", FP16, 700)],
    ],
)
def test_experts(all_kernels, monkeypatch, card, form, dtype, count):
    if card != "hopper":
        pretend(monkeypatch, card)
    torch.manual_seed(0)
    check_experts(all_kernels, "cuda", dtype, form, count, (544, 352, 12, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size"), [(BF16, 3e7), (FP16, 6e4)])
@pytest.mark.parametrize("kind", ["plain", "added"])
def test_outliers_do_not_overflow(all_kernels, dtype, size, kind):
    """The products of single inputs, and the inputs times the norm's gain, are beyond float16."""
    for count in (1, 50):
        x, projection, *rest = make_packed_case(kind, count, 1376, 176, dtype, "int4")
        x[:, 7], x[:, 900] = size, -size
        if projection.norm:
            projection.norm.weight[7] = 9
        got, want = all_kernels(project, "cuda", x, projection, *rest)
        assert_near(got[2], want[2], dtype)


@pytest.mark.gpu
def test_a_single_expert_keeps_its_routing_weight(all_kernels):
    x, *rest = make_experts(1, 64, 32, 4, 1, BF16, "int4", renormalize=False)
    got, want = all_kernels(mix_in_place, "cuda", x, *rest, None, None)
    assert_near(got[0], want[0], BF16)
