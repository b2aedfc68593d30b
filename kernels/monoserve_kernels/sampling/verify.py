"""Verifies draft tokens. The target samples after each of them, and accepts drafts for as long as they equal its own.

Sampling is a function of the logits, the seed and the position, so the accepted tokens are those of plain decoding.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.sampling.sample import NO_TOKEN, NOT_FINITE
from monoserve_kernels.state import Batch, Drafts, RequestTable, members

NO_DRAFT = -3  # like NO_TOKEN, but the input at this place was padding and not a draft token


@jit("padded")
def _list_verified(verified: Batch, batch: Batch, drafts: Drafts, padded: Value, BLOCK: tl.constexpr) -> None:
    i = tl.arange(0, BLOCK)
    depth = tl.load(drafts.depth)
    extra = tl.load(drafts.members) * depth
    size = tl.load(batch.size) + extra
    is_drafting = i < tl.load(drafts.members) + extra
    member = tl.where(is_drafting, i // (depth + 1), i - extra)
    place = tl.where(is_drafting, i, tl.load(batch.last + member, mask=i < size, other=0))
    tl.store(verified.size, size)
    tl.store(verified.last + i, place, mask=i < padded)
    tl.store(verified.rows + i, tl.load(batch.rows + member, mask=i < size), mask=i < size)
    tl.store(verified.lengths + i, tl.load(batch.positions + place) + 1, mask=i < size)


def _launch_list(places: Tensor, verified: Batch, batch: Batch, drafts: Drafts) -> None:
    launch(
        _list_verified,
        (1,),
        verified=verified,
        batch=batch,
        drafts=drafts,
        padded=len(places),
        BLOCK=power_of_2(len(verified.last)),
        pdl=False,
    )


def _list_twin(places: Tensor, verified: Batch, batch: Batch, drafts: Drafts) -> None:
    """Fills `verified`, a batch with a member for each token to sample. `places` is the front of `verified.last`."""
    rows, lasts = list[int](), list[int]()
    for member, (row, start, end) in enumerate(members(batch)):
        own = range(start if member < int(drafts.members) else end - 1, end)
        rows += [row] * len(own)
        lasts += own
    verified.size[0] = size = len(rows)
    places[:] = torch.tensor(lasts + [0] * (len(places) - size))
    verified.rows[:size] = torch.tensor(rows)
    verified.lengths[:size] = batch.positions[places[:size]] + 1


list_verified = Operation(_launch_list, _list_twin)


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
        is_accepted = tl.load(sampled + at, mask=is_real) == tl.load(batch.tokens + at + 1, mask=is_real)
        is_accepted &= is_real & (tl.load(sampled + at + 1, mask=is_real) != NOT_FINITE)
        accepted = tl.min(tl.where(is_accepted, DEPTH, i))
        is_spoiled = tl.load(sampled + member * (depth + 1), mask=depth > 0, other=0) == NOT_FINITE
        computed = tl.load(batch.lengths + member) - depth + accepted - is_spoiled.to(tl.int32)
        tl.store(sampled + at + 1, tl.where(is_real, NO_TOKEN, NO_DRAFT), mask=(i >= accepted) & (i < depth))
        tl.store(table.num_computed + row, computed)
        tl.store(table.num_tokens + row, tl.maximum(known, computed + 1))
        tl.store(table.num_drafted + row, 0)


def _launch_accept(sampled: Tensor, batch: Batch, drafts: Drafts, table: RequestTable, max_depth: int) -> None:
    launch(
        _accept,
        (len(sampled),),
        sampled=sampled,
        batch=batch,
        drafts=drafts,
        table=table,
        NO_TOKEN=NO_TOKEN,
        NOT_FINITE=NOT_FINITE,
        NO_DRAFT=NO_DRAFT,
        DEPTH=power_of_2(max_depth),
        pdl=False,
        num_warps=1,
    )


def _accept_twin(sampled: Tensor, batch: Batch, drafts: Drafts, table: RequestTable, max_depth: int) -> None:
    """Advances every member's row, and removes from `sampled` all that follows a rejected draft token.

    No other rollback is needed: KV beyond `num_computed` is never read, and `sample` has overwritten the drafts.

    A request must fail only where it would fail without drafts. So a draft token is rejected if the scores after it are
    not finite. In attention, a draft's NaN also reaches the tokens before it, so a drafting member whose first scores
    are not finite does not advance.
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
