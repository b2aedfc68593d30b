"""Checks drafts: a token is sampled after each of a drafting member's tokens, and drafts stand while they equal those.

Sampling is a function of the logits, the seed and the position. So what stands is what one token a step would give.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.sampling.sample import NO_TOKEN, NOT_FINITE
from monoserve_kernels.state import Batch, Drafts, RequestTable, members

NO_DRAFT = -3  # as NO_TOKEN, but what came before it only filled the place of a draft


@jit("padded")
def _list_checks(checks: Batch, batch: Batch, drafts: Drafts, padded: Value, BLOCK: tl.constexpr) -> None:
    i = tl.arange(0, BLOCK)
    depth = tl.load(drafts.depth)
    extra = tl.load(drafts.members) * depth
    size = tl.load(batch.size) + extra
    is_drafting = i < tl.load(drafts.members) + extra
    member = tl.where(is_drafting, i // (depth + 1), i - extra)
    place = tl.where(is_drafting, i, tl.load(batch.last + member, mask=i < size, other=0))
    tl.store(checks.size, size)
    tl.store(checks.last + i, place, mask=i < padded)
    tl.store(checks.rows + i, tl.load(batch.rows + member, mask=i < size), mask=i < size)
    tl.store(checks.lengths + i, tl.load(batch.positions + place) + 1, mask=i < size)


def _launch_list(places: Tensor, checks: Batch, batch: Batch, drafts: Drafts) -> None:
    launch(_list_checks, (1,), checks, batch, drafts, len(places), power_of_2(len(checks.last)), pdl=False)


def _list_twin(places: Tensor, checks: Batch, batch: Batch, drafts: Drafts) -> None:
    """Makes `checks` a batch to sample, with a member for each token to draw. `places` is the front of its `last`."""
    rows, lasts = list[int](), list[int]()
    for member, (row, start, end) in enumerate(members(batch)):
        own = range(start if member < int(drafts.members) else end - 1, end)
        rows += [row] * len(own)
        lasts += own
    checks.size[0] = size = len(rows)
    places[:] = torch.tensor(lasts + [0] * (len(places) - size))
    checks.rows[:size] = torch.tensor(rows)
    checks.lengths[:size] = batch.positions[places[:size]] + 1


list_checks = Operation(_launch_list, _list_twin)


@jit()
def _accept(
    sampled: Pointer,
    batch: Batch,
    drafts: Drafts,
    table: RequestTable,
    NO_TOKEN: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    NO_DRAFT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    member = tl.program_id(0)
    if member < tl.load(batch.size):
        row = tl.load(batch.rows + member)
        depth = tl.where(member < tl.load(drafts.members), tl.load(drafts.depth), 0)
        drafted = tl.load(table.num_drafted + row)
        known = tl.load(table.num_tokens + row)
        i = tl.arange(0, DEPTH)
        at = member * (depth + 1) + i
        is_real = i < drafted
        stands = tl.load(sampled + at, mask=is_real) == tl.load(batch.tokens + at + 1, mask=is_real)
        stands &= is_real & (tl.load(sampled + at + 1, mask=is_real) != NOT_FINITE)
        accepted = tl.min(tl.where(stands, DEPTH, i))
        is_spoiled = tl.load(sampled + member * (depth + 1), mask=depth > 0, other=0) == NOT_FINITE
        computed = tl.load(batch.lengths + member) - depth + accepted - is_spoiled.to(tl.int32)
        tl.store(sampled + at + 1, tl.where(is_real, NO_TOKEN, NO_DRAFT), mask=(i >= accepted) & (i < depth))
        tl.store(table.num_computed + row, computed)
        tl.store(table.num_tokens + row, tl.maximum(known, computed + 1))
        tl.store(table.num_drafted + row, 0)


def _launch_accept(sampled: Tensor, batch: Batch, drafts: Drafts, table: RequestTable, max_depth: int) -> None:
    constants = (NO_TOKEN, NOT_FINITE, NO_DRAFT, power_of_2(max_depth))
    launch(_accept, (len(sampled),), sampled, batch, drafts, table, *constants, pdl=False, num_warps=1)


def _accept_twin(sampled: Tensor, batch: Batch, drafts: Drafts, table: RequestTable, max_depth: int) -> None:
    """Advances every member's row, and strikes from `sampled` all that follows a draft that fell.

    Rolling back is only that: KV beyond `num_computed` is never read, and `sample` has written over the drafts.

    A request must fail only where it would without drafts. So a draft after which the scores are not finite falls. And
    as a draft's NaN reaches the tokens before it, in attention, a member whose first scores are not finite stays put.
    """
    for member, (row, start, _) in enumerate(members(batch)):
        depth, drafted = int(drafts.depth) * (member < int(drafts.members)), int(table.num_drafted[row])
        at = start
        while at < start + drafted and sampled[at] == batch.tokens[at + 1] and sampled[at + 1] != NOT_FINITE:
            at += 1
        sampled[at + 1 : start + drafted + 1] = NO_TOKEN
        sampled[start + drafted + 1 : start + depth + 1] = NO_DRAFT
        is_spoiled = bool(depth and sampled[start] == NOT_FINITE)
        table.num_computed[row] = computed = int(batch.lengths[member]) - depth + at - start - is_spoiled
        table.num_tokens[row] = max(int(table.num_tokens[row]), computed + 1)
        table.num_drafted[row] = 0


accept_drafts = Operation(_launch_accept, _accept_twin)
