"""The kernels that a model on several GPUs adds or changes, against their twins."""

import dataclasses

import pytest
import torch

from monoserve_kernels.attention.cut import cut_attention_work
from monoserve_kernels.attention.layer_kv import Interleave
from monoserve_kernels.attention.merge import merge_ranks
from monoserve_kernels.attention.paged import paged_attention
from monoserve_kernels.attention.rope import rope_and_store
from monoserve_kernels.attention.work import Parts
from monoserve_kernels.experts.mix import mix_experts
from monoserve_kernels.products.partial import add_onto, embed_slice
from monoserve_kernels.tails import advance_rows, read_tails, tail_width, write_tails
from tests.kernels.cases import TOLERANCE, assert_agree, ints, make_attention, make_step, run_both
from tests.kernels.projections import assert_near, make_experts

RANKS, BLOCK = 2, 16
MIXED = [(0, 1), (300, 1), (70, 45), (16, 3), (0, 20)]


def share_of(rank, kv, work):
    """Views a pool with blocks of RANKS * BLOCK tokens as one rank's, whose own block lies at an offset in each."""
    layout, first_row = kv.layout._replace(block_size=BLOCK), kv.first_row + rank * BLOCK
    kv = kv._replace(layout=layout, first_row=first_row, interleave=Interleave(RANKS, rank))
    totals = torch.full((len(kv.indices), work.parts.weights.shape[1]), torch.nan)
    work = dataclasses.replace(work, in_gluon=False, kv_tile=BLOCK, wide_keys=BLOCK, totals=totals)
    return kv._replace(sinks=None if rank else kv.sinks), work


@pytest.mark.parametrize(
    ("runs", "options"),
    [
        (MIXED, {}),
        (MIXED, {"window": 40, "sinks": True}),
        ([(0, 3), (70, 45)], {"window": 40, "images": [(0, 3), (5, 46)]}),
        ([(79, 1), (70, 25)], {"window": 40, "chunked": True}),
        ([(100, 1), (130, 1), (97, 1)], {"shared": [(0, 3, 0, 3)]}),
    ],
    ids=["mixed", "window", "images", "chunks", "shared"],
)
@pytest.mark.usefixtures("one_dtype_a_case")
def test_ranks_that_hold_blocks_in_turns_attend_as_one(device, dtype, runs, options):
    qkv, kv, batch, work, whole = make_attention(runs, 4, 1, 32, RANKS * BLOCK, dtype, **options)
    paged_attention.twin(qkv, kv, batch, work, whole)
    live, results = int(batch.live), []
    for rank in range(RANKS):
        own_kv, own_work = share_of(rank, kv, work)
        cut_attention_work.twin(batch.tokens, batch, own_work)
        results.append(run_both(paged_attention, device, qkv, own_kv, batch, own_work, torch.zeros_like(whole)))
    for by_rank in zip(*results, strict=True):  # the kernel's, and then the twin's
        sums = torch.stack([out.float() for *_, out in by_rank], 1).flatten(0, 1)
        weights = torch.stack([own.totals for *_, own, _ in by_rank], 1).flatten(0, 1)
        counting = torch.arange(len(whole), dtype=torch.int32)
        parts = Parts(torch.stack([counting * RANKS, counting * 0 + RANKS], 1), sums, weights)
        out, *_ = assert_agree(merge_ranks, device, torch.zeros_like(whole), parts, counting, batch.live, dtype=dtype)
        torch.testing.assert_close(out[:live], whole[:live], atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def test_a_rank_stores_only_its_own_blocks(device, dtype):
    qkv, kv, batch, work, _ = make_attention([(14, 25), (0, 2)], 4, 1, 32, RANKS * BLOCK, dtype)
    kv, angles = kv._replace(pool=torch.zeros_like(kv.pool)), torch.randn(41, 32)
    own = [share_of(rank, kv, work)[0] for rank in range(RANKS)]
    pools = [assert_agree(rope_and_store, device, qkv, angles, None, batch, each, dtype=dtype)[-1].pool for each in own]
    rope_and_store.twin(qkv, angles, None, batch, kv)
    torch.testing.assert_close(sum(pools), kv.pool, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.usefixtures("one_dtype_a_case")
def test_ranks_with_whole_experts_add_up_to_the_mixture(all_kernels, device, dtype, count):
    x, experts, own, scratch = make_experts(count, 96, 40, 6, 3, dtype)
    experts, whole, parts = experts._replace(down=experts.down._replace(added=False)), torch.zeros_like(x), []
    for held in (slice(0, 2), slice(2, 6)):
        up, down = (each._replace(weight=each.weight.view((held,))) for each in (experts.up, experts.down))
        part = experts._replace(up=up, down=down, weighing=experts.weighing._replace(first_held=held.start))
        lists = own.routing._replace(counts=own.routing.counts[held].clone(), pairs=own.routing.pairs[held].clone())
        got, _ = all_kernels(
            mix_experts, device, x, part, own._replace(routing=lists), scratch, None, None, x * torch.nan
        )
        parts.append(got[-1])
    mix_experts(x, experts, own, scratch, None, None, whole)
    assert_near(sum(parts), whole, dtype)


def test_tails_carry_tokens_and_drafts_but_no_unfinished_prefill(device):
    batch, table = make_step([(0, 2), (30, 1), (5, 9), (38, 2)])
    table.num_computed[batch.rows[:4]] = table.num_tokens[batch.rows[:4]] - ints(4, fill=1).index_fill(
        0, torch.tensor(2), 3
    )
    table.num_drafted[batch.rows[1]] = 2
    tails, *_ = assert_agree(read_tails, device, ints(5, tail_width(2), fill=-7), batch, table)
    empty = table._replace(
        **{name: getattr(table, name) * 0 for name in ("tokens", "num_tokens", "num_computed", "num_drafted")}
    )
    _, written = assert_agree(write_tails, device, tails, empty)
    row = batch.rows[1]
    assert torch.equal(written.tokens[row, 28:33], table.tokens[row, 28:33]) and written.num_drafted[row] == 2
    assert written.num_tokens[batch.rows[:4]].tolist() == [2, 31, 0, 40]


def test_advance_rows(device):
    batch, table = make_step([(0, 2), (30, 1)])
    *_, advanced = assert_agree(advance_rows, device, batch.rows, batch, table)
    assert advanced.num_computed[batch.rows[:2]].tolist() == [2, 31]


def test_the_ends_of_a_sum(device, dtype):
    out, weight = torch.randn(2, 5, 1080).to(dtype)
    assert_agree(embed_slice, device, out, weight, torch.tensor([15, 16, 20, 21, 0], dtype=torch.int32), 16)
    assert_agree(add_onto, device, out, weight, dtype=dtype)
