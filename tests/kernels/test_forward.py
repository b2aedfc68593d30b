"""The kernels of the forward pass against their twins."""

import dataclasses
import itertools
import random

import pytest
import torch

from monoserve_kernels.attention.cut import cut_attention_work
from monoserve_kernels.attention.decode import decode_attention
from monoserve_kernels.attention.paged import paged_attention
from monoserve_kernels.attention.rope import QKNorm, rope_and_store
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.fp8 import FP8, as_stored
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.gate import apply_gates
from monoserve_kernels.products.layer_inputs import blend_inputs
from monoserve_kernels.products.norm import Join, rms_norm
from monoserve_kernels.products.projection import Norm
from monoserve_kernels.sampling.cap import cap_logits
from monoserve_kernels.scatter import scatter
from monoserve_kernels.upload import ROW, upload
from tests.kernels.cases import (
    TOLERANCE,
    assert_agree,
    assert_fp8_close,
    head_forms,
    ints,
    make_attention,
    make_step,
    map_tensors,
    run_both,
)

BATCHES = {
    "prefill": [(0, 150), (0, 1), (0, 64)],
    "decode": [(0, 1), (15, 1), (16, 1), (127, 1), (128, 1), (700, 1)],
    "mixed": [(300, 1), (70, 45), (191, 3), (128, 17), (33, 2)],
}


def test_scatter(device):
    assert_agree(scatter, device, ints(5000, fill=3), torch.randperm(5000)[:700], ints(700).random_(-99, 99))


@pytest.mark.parametrize("padding", [0, 600])
def test_gather_inputs(device, padding):
    batch, table = make_step([(0, 700), (31, 1), (20, 30)], padding=padding)
    for derived in batch[3:]:
        derived.fill_(-7)
    assert_agree(gather_inputs, device, batch.tokens, batch, table, 16)


@pytest.mark.parametrize("width", [40, 576, 4096])
@pytest.mark.parametrize(("offset", "added"), [(0.0, False), (1.0, True)])
def test_rms_norm(device, dtype, width, offset, added):
    x, out = torch.randn(2, 5, width).to(dtype)
    assert_agree(rms_norm, device, x, Norm(torch.randn(width).to(dtype), 1e-2, offset), out, added, dtype=dtype)


def test_rms_norm_with_a_factor(device, dtype):
    x, out, (weight, *_) = torch.randn(3, 5, 40).to(dtype)
    assert_agree(rms_norm, device, x, Norm(weight, 1e-2), out, True, torch.tensor([0.3]).to(dtype), dtype=dtype)


def test_rms_norm_of_two_normalised_branches(device, dtype):
    x, other, out = torch.randn(3, 5, 40).to(dtype)
    norm, own_norm, other_norm = (Norm(weight, 1e-2) for weight in torch.randn(3, 40).to(dtype))
    assert_agree(rms_norm, device, x, norm, out, True, None, Join(own_norm, 5 * other, other_norm), dtype=dtype)


def test_blend_inputs(device, dtype):
    projected, table, norm = torch.randn(4, 72).to(dtype), torch.randn(9, 72).to(dtype), torch.randn(24).to(dtype)
    args, results = (projected, Norm(norm, 1e-2), table, torch.tensor([8, 0, 3, 3]).int(), 4.5), []
    for operation in (blend_inputs.kernel, blend_inputs.twin):
        results.append(torch.ones(3, 7, 24, dtype=dtype, device=device))
        operation(*map_tensors(lambda tensor: tensor.to(device), args), results[-1][:, :4])
    torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_cap_logits(device, dtype):
    logits = (torch.randn(3, 2100) * torch.tensor([[0.1], [30], [3000]])).to(dtype)
    logits[2, 0] = torch.nan  # which must still fail its request
    assert_agree(cap_logits, device, logits, 30.0, dtype=dtype)


def test_rms_norm_into_some_columns_and_in_place(device, dtype):
    norm, results = Norm(torch.randn(40).to(dtype).to(device), 1e-2), []
    x = torch.randn(5, 40).to(dtype).to(device)
    for operation in (rms_norm.kernel, rms_norm.twin):
        results.append((wide := torch.ones(5, 120, dtype=dtype, device=device), own := x.clone()))
        operation(x, norm, wide[:, 40:80])
        operation(own, norm, own)
    torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(("width", "every"), [(40, 1), (576, 3), (4096, 4)])
def test_copy_rows(device, dtype, width, every):
    source, results = torch.randn(5, width).to(dtype).to(device), []
    for operation in (copy_rows.kernel, copy_rows.twin):
        results.append(torch.ones(6, every, width, dtype=dtype, device=device))
        operation(results[-1][:5, -1], source)
    assert torch.equal(*results)


@pytest.mark.parametrize("width", [24, 1536])
@pytest.mark.parametrize("gate", ["silu", "gelu", "clamped"])
def test_activate(device, dtype, width, gate):
    gate_up = (4 * torch.randn(3, 2 * width)).to(dtype)
    assert_agree(activate, device, gate_up, gate, torch.zeros(3, width, dtype=dtype), dtype=dtype)


@pytest.mark.parametrize(("opening", "added"), [("sigmoid", False), ("sigmoid", True), ("gelu", False)])
def test_apply_gates(device, dtype, opening, added):
    values, held, whole = (torch.randn(3, *shape).to(dtype).to(device) for shape in ([1080], [1080], [8, 360]))
    for gates in (whole[:, 1:6:2], whole[:, :1, :1].expand(-1, -1, 1080)):  # a gate for each value, and for each token
        results = held.clone(), held.clone()
        for operation, out in zip((apply_gates.kernel, apply_gates.twin), results, strict=True):
            operation(values if added else out, gates, opening, out, added)
        torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "normed"), [(9, 3, 64, False), (8, 2, 128, True), (2, 2, 24, True), (0, 2, 32, True)]
)
def test_rope_and_store(device, dtype, heads, kv_heads, size, normed):
    qkv, kv, batch, *_ = make_attention([(14, 5), (0, 2), (40, 1)], heads or kv_heads, kv_heads, size, 16, dtype)
    qkv = qkv if heads else qkv[:, kv_heads:].contiguous()
    kv.indices[3] = -1
    norm = QKNorm(*torch.randn(2, size).to(dtype), 1e-2) if normed else None
    assert_agree(rope_and_store, device, qkv, torch.randn(41, size), norm, batch, kv, dtype=dtype)


def check_cut(device, batch, work):
    for filled in (work.counts, work.narrow, work.wide, work.merges, work.parts.of_tokens):
        filled.fill_(-7)
    work = dataclasses.replace(work, parts=work.parts._replace(sums=work.parts.sums[:, :0]))  # quicker to compare
    assert_agree(cut_attention_work, device, batch.tokens, batch, work)


@pytest.mark.parametrize("runs", [*BATCHES.values(), [(5, 2100), (9000, 1)]], ids=[*BATCHES, "long"])
@pytest.mark.parametrize("window", [0, 100])
def test_cut_attention_work(device, runs, window):
    *_, batch, work, _ = make_attention(runs, 8, 2, 16, 16, torch.float16, window=window)
    check_cut(device, batch, work)


def grow_tree(rng, block_size, most_members, most_blocks):
    """Returns the (computed, new) pairs of a random prefix tree's members, and its shared runs."""
    runs, shared = [], []

    def branch(members, low):
        if members == 1:
            runs.append((low * block_size + rng.choice([0, 5, 63, 64, 200]), rng.choice([1, 1, 1, 3, 5, 21])))
            return
        high = low + rng.randint(1, most_blocks)
        shared.append((len(runs), len(runs) + members, low, high))
        cuts = sorted(rng.sample(range(1, members), rng.randint(1, members - 1) if low else 1))
        for first, end in itertools.pairwise([0, *cuts, members]):
            branch(end - first, high)

    for members in rng.sample([1, 1, 3, most_members], 4):
        branch(members, 0)
    return runs, shared


@pytest.mark.parametrize(
    ("shape", "fp8"),
    [((8, 2, 128, 64), False), ((7, 1, 64, 16), False), ((2, 2, 24, 128), False), ((4, 1, 128, 64), True)],
    ids=str,
)
@pytest.mark.usefixtures("one_dtype_a_case")
def test_attention_reads_shared_runs_through_their_first_member(device, dtype, shape, fp8):
    for seed in range(1 if device == "cpu" else 6):
        most = (6, 2) if device == "cpu" else (40, 9)
        runs, shared = grow_tree(random.Random(f"{shape} {seed}"), shape[3], *most)
        *_, batch, work, _ = make_attention(runs, *shape, dtype, shared=shared, fp8=fp8)
        check_cut(device, batch, work)
        check_attention(device, dtype, runs, *shape, shared=shared, fp8=fp8)


@pytest.mark.parametrize("window", [0, 600])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_a_short_chunk_on_a_long_context_is_split(device, dtype, window):
    work = check_attention(device, dtype, [(1500, 24)], 4, 1, 64, 64, window=window)
    assert work.counts[1] >= 4 and work.counts[2] == 24


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "fp8"), [(0, False), (333, False), (0, True)])
@pytest.mark.parametrize(
    "shape", [(28, 4, 128, 64), (4, 4, 64, 16), (6, 2, 96, 128), (8, 2, 256, 64), (16, 2, 512, 32)], ids=str
)
def test_wide_tiles_at_every_alignment(shape, window, fp8):
    """The chunks begin and end on both sides of each edge of a page and of a tile, and the longest is split."""
    edges = [(computed, new) for computed in (0, 63, 64, 127, 129, 500) for new in (17, 64, 65, 193)]
    for runs in (edges, [(3000, 40), (1, 700)]):
        check_attention("cuda", torch.bfloat16, runs, *shape, window=window, fp8=fp8)


def check_attention(device, dtype, runs, *shape, **options):
    by_kernel, by_twin = run_both(paged_attention, device, *make_attention(runs, *shape, dtype, **options))
    torch.testing.assert_close(by_kernel[4], by_twin[4], atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    assert by_twin[4].isfinite().all()
    return by_kernel[3]


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("shape", [(8, 2, 128, 64), (3, 1, 64, 16), (2, 2, 24, 128), (20, 1, 16, 32)], ids=str)
@pytest.mark.usefixtures("one_dtype_a_case")
def test_attention_ignores_nan_beyond_each_sequence(device, dtype, name, shape):
    work = check_attention(device, dtype, BATCHES[name], *shape)
    assert work.counts[2] > 0 or name == "prefill", "split-KV should be in play"


@pytest.mark.parametrize(("heads", "most", "window"), [(8, 5, 0), (16, 8, 0), (2, 12, 0), (8, 3, 100)])
@pytest.mark.parametrize("streams", [1, 12])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_attention_with_narrow_tiles_for_drafts(device, dtype, heads, most, window, streams):
    most = min(most, 64 // heads) if dtype == torch.float32 else most  # its tiles are half the size
    runs = [(190 + 31 * i, most if i % 3 < 2 else 1) for i in range(streams)]
    work = check_attention(device, dtype, runs, heads, 2, 128 if heads == 8 else 32, 64, window=window, most=most)
    assert work.counts[1] == 0 and work.counts[2] >= min(streams, 5)


def check_decode_attention(device, dtype, lengths, heads, kv_heads, size, block_size, normed=True, **options):
    qkv, kv, batch, work, out = make_attention(
        [(length, 1) for length in lengths], heads, kv_heads, size, block_size, dtype, **options
    )
    at, is_fp8 = kv.indices[: len(lengths)], kv.pool.dtype == FP8
    if kv.form.kv_parts:
        as_stored(kv.pool)[kv.rows_of(at // block_size, at % block_size)] = 127 if is_fp8 else torch.nan
    angles = 7 * torch.rand(max(lengths) + 1, kv.form.pairs or size // 2)
    norm = QKNorm(*(1 + torch.randn(2, size) / 4).to(dtype), 1e-2, 0.25 if options else 0.0) if normed else None
    args = (qkv, torch.cat([angles.cos(), angles.sin()], 1), norm, kv, batch, work, out)
    by_kernel, by_twin = run_both(decode_attention, device, *args)
    compared = [(by_kernel[0], by_twin[0]), (by_kernel[6], by_twin[6])]
    if is_fp8:
        assert_fp8_close(by_kernel[3].pool, by_twin[3].pool)
    else:
        compared.append((by_kernel[3].pool, by_twin[3].pool))
    for got, want in compared:
        torch.testing.assert_close(got, want, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True)
    assert by_twin[6].isfinite().all()
    return by_kernel[5]


@pytest.mark.parametrize(
    "shape", [(8, 2, 128, 64, True), (3, 1, 64, 16, False), (2, 2, 24, 128, True), (20, 1, 16, 32, False)], ids=str
)
@pytest.mark.parametrize("longest", [300, 4300])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_decode_attention(device, dtype, shape, longest):
    work = check_decode_attention(device, dtype, [0, 15, 16, 63, 64, 127, 128, longest], *shape)
    assert work.counts[2] > 0, "split-KV should be in play"


@pytest.mark.parametrize(
    ("size", "window", "fp8"), [(64, 1, False), (96, 70, False), (256, 128, False), (96, 0, True), (256, 150, True)]
)
@pytest.mark.usefixtures("one_dtype_a_case")
def test_windows_head_sizes_and_fp8(device, dtype, size, window, fp8):
    check_attention(device, dtype, BATCHES["mixed"], 4, 2, size, 64, window=window, fp8=fp8)
    check_decode_attention(device, dtype, [0, 63, 64, 69, 70, 191, 400], 4, 2, size, 64, window=window, fp8=fp8)


@pytest.mark.parametrize(("window", "fp8"), [(0, False), (128, True)])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_a_sink_counts_once_however_the_kv_is_split(device, dtype, window, fp8):
    """The twin splits nothing. The last chunk's first token sees no key of its last split."""
    options = {"window": window, "fp8": fp8, "scales": 0.5 + torch.rand(2, 2) if fp8 else None, "sinks": True}
    runs = [(0, 20), (0, 1), (300, 1), (520, 12), (63, 4)]
    assert check_attention(device, dtype, runs, 6, 2, 64, 64, **options).counts[:3].all()
    assert check_decode_attention(device, dtype, [0, 63, 64, 300], 6, 2, 64, 64, False, **options).counts[2]


def test_a_sink_counts_once_beside_shared_runs(device):
    runs, shared = [(260, 1), (256, 3), (130, 20), (9, 1)], [(0, 3, 0, 2), (0, 2, 2, 4)]
    check_attention(device, torch.float16, runs, 4, 1, 64, 64, shared=shared, sinks=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "fp8"), [(0, False), (128, False), (0, True)])
def test_sinks_at_a_real_size(window, fp8):
    shape, options = (64, 8, 64, 64), {"window": window, "fp8": fp8, "sinks": True}
    check_attention("cuda", torch.bfloat16, [(0, 300), (3000, 24), (127, 65), (900, 1), (5, 2)], *shape, **options)
    for lengths in ([0, 127, 128, 5000], range(100, 300)):
        check_decode_attention("cuda", torch.bfloat16, lengths, *shape, False, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_a_rank_with_few_kv_heads_splits_them_further(kv_heads):
    shape, options = (8 * kv_heads, kv_heads, 128, 64), {"most_splits": 512}
    assert check_decode_attention("cuda", torch.bfloat16, [40000], *shape, **options).counts[0] > 128
    check_decode_attention("cuda", torch.bfloat16, [0, 20000, *range(3000, 3020)], *shape, **options)
    runs, shared = [(9000, 1), (8700, 1), (8192, 30), (20000, 1), (0, 200)], [(0, 3, 0, 128)]
    check_attention("cuda", torch.bfloat16, runs, *shape, shared=shared, **options)


def check_head_form(device, dtype, name, heads, kv_heads, size, fp8):
    form, scales = head_forms(size)[name], 0.5 + torch.rand(2, kv_heads) if fp8 else None
    shape, options = (heads, kv_heads, size, 64), {"form": form, "fp8": fp8, "scales": scales}
    qkv, kv, batch, *_ = make_attention([(14, 3), (0, 2)], *shape, dtype, **options)
    angles, norm = torch.randn(17, 2 * form.pairs or size), QKNorm(*torch.randn(2, size).to(dtype), 1e-2, 1.0)
    assert_agree(rope_and_store, device, qkv, angles, norm, batch, kv, dtype=dtype)
    assert check_attention(device, dtype, [(40, 21), (70, 1)], *shape, **options).counts[:2].all()
    check_decode_attention(device, dtype, [0, 64, 150], *shape, **options)


@pytest.mark.parametrize("name", head_forms(0))
@pytest.mark.parametrize(("size", "fp8"), [(24, False), (48, True)])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_head_forms(device, dtype, name, size, fp8):
    check_head_form(device, dtype, name, 6, 2, size, fp8)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "case",
    [("gated", 24, 4, 256), ("normed-values", 16, 8, 256), ("keys-as-values", 16, 2, 512), ("shared-kv", 8, 1, 512)],
    ids=str,
)
def test_head_forms_at_real_sizes(case, fp8):
    check_head_form("cuda", torch.bfloat16, *case, fp8)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "block_size"), [(16, 64), (32, 32), (64, 64), (128, 16), (128, 64), (512, 64)])
def test_fp8_is_widened_to_bfloat16_in_tiles_of_every_shape(size, block_size):
    check_attention("cuda", torch.bfloat16, BATCHES["mixed"], 4, 2, size, block_size, fp8=True)
    check_decode_attention("cuda", torch.bfloat16, [0, 63, 64, 400], 4, 2, size, block_size, fp8=True)


@pytest.mark.parametrize("kv_heads", [1, 3])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_fp8_with_a_scale_for_the_keys_and_the_values_of_each_head(device, dtype, kv_heads):
    scales = torch.tensor([[0.37, 1.41, 0.83], [1.23, 0.61, 0.29]])[:, :kv_heads].contiguous()
    shape, options = (2 * kv_heads, kv_heads, 32, 64), {"fp8": True, "scales": scales}
    qkv, kv, batch, *_ = make_attention([(14, 5), (0, 2)], *shape, dtype, **options)
    assert_agree(rope_and_store, device, qkv, torch.randn(19, 32), None, batch, kv, dtype=dtype)
    assert check_attention(device, dtype, [(70, 45), (400, 1), (3, 2)], *shape, **options).counts[:3].all()
    check_decode_attention(device, dtype, [0, 63, 64, 400], *shape, **options)


def test_fp8_keys_and_values_saturate(device):
    qkv, kv, batch, *_ = make_attention([(14, 25)], 2, 2, 64, 16, torch.float32, fp8=True)
    qkv *= 10 ** torch.linspace(-4, 4, 64)
    pool = assert_agree(
        rope_and_store,
        device,
        qkv / 1,
        torch.eye(64)[[0] * 41],
        QKNorm(*torch.rand(2, 64), 1e-2, 1.0),
        batch,
        kv,
    )[4].pool
    assert pool.float().nan_to_num().max() == 448


def test_attention_with_more_items_than_programs(device):
    work = check_attention(device, torch.float16, [(3, 5)] * 130 + [(2, 1)] * 330, 4, 1, 16, 16)
    assert work.counts.tolist() == [330, 130, 0, 0]


def test_attention_when_a_split_is_wholly_in_the_future_of_a_query(device):
    work = check_attention(device, torch.float32, [(30, 16)], 1, 1, 16, 16)
    assert work.counts.tolist() == [3, 0, 16, 0]


def test_decode_attention_with_as_many_merges_as_there_can_be(device):
    work = check_decode_attention(device, torch.float16, [256] * 31 + [0], 1, 1, 16, 16)
    assert work.counts.tolist() == [63, 0, 31, 0]


@pytest.mark.parametrize("max_splits", [1, 2, 3, 27, 64])
def test_partial_results_fit_their_buffers(max_splits):
    rng = random.Random(max_splits)
    *_, batch, work, _ = make_attention([(0, 1)] * 80, 1, 1, 16, 16, torch.float16)
    work, most = dataclasses.replace(work, max_splits=max_splits), 0
    for _ in range(300):
        batch.size[0] = size = rng.randint(1, max_splits + 16)
        usual = rng.randint(1, 3000)
        batch.lengths[:size] = torch.tensor([1 if rng.random() < 0.2 else usual for _ in range(size)])
        cut_attention_work.twin(batch.tokens, batch, work)
        most = max(most, int((work.narrow[: work.counts[0], 6] >= 0).sum()))
    assert max_splits - 1 <= most <= max_splits


def test_decode_attention_in_a_crowd(device):
    """From 128 members up it takes smaller tiles."""
    check_decode_attention(device, torch.float16, [*range(127), 1000], 2, 1, 16, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[32000], [1100] * 64, range(100, 400)], ids=["long", "chat", "crowd"])
def test_decode_attention_at_a_real_size(lengths):
    check_decode_attention("cuda", torch.bfloat16, lengths, 32, 8, 128, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("runs", [[(32000, 1)], [(1000, 2000), *[(900, 1)] * 70]], ids=["long", "busy"])
def test_attention_at_a_real_size(runs):
    check_attention("cuda", torch.bfloat16, runs, 32, 8, 128, 64)


@pytest.mark.parametrize("rows", [1, 1061])
def test_upload(device, rows):
    source, target = torch.randint(2**31 - 1, ((rows + 1) * ROW,)).int(), ints((rows + 1) * ROW).to(device)
    upload.kernel(target[:-ROW], source if device == "cpu" else source.pin_memory())
    assert torch.equal(target.cpu(), torch.cat([source[:-ROW], ints(ROW)]))
