"""Lists a batch's members and chunks for the delta net, and advances their checkpoints' positions, once a step."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from monoserve_kernels.delta_net.layout import FOLD, DeltaRows
from monoserve_kernels.delta_net.work import CHUNK, SHORT, DeltaWork, Item
from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Value, jit, power_of_2, tl
from monoserve_kernels.state import Batch, Drafts, members


@jit()
def _cut_members(
    batch: Batch,
    drafts: Value,
    rows: DeltaRows,
    work: DeltaWork,
    FOLD: tl.constexpr,
    SHORT: tl.constexpr,
    CHUNK: tl.constexpr,
    ITEM: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    i = tl.arange(0, MEMBERS)
    real = i < tl.load(batch.size)
    row = tl.load(batch.rows + i, mask=real, other=0)
    start = tl.load(batch.starts + i, mask=real, other=0)
    tokens = tl.load(batch.starts + i + 1, mask=real, other=0) - start
    end = tl.load(batch.lengths + i, mask=real, other=0)
    begin, confirmed = end - tokens, end
    if drafts is not None:
        confirmed = tl.where((i < tl.load(drafts.members)) & (tl.load(drafts.depth) > 0), begin, end)
    old, new = tl.load(rows.checkpoint_at + row, mask=real, other=0), confirmed // FOLD * FOLD
    snapshot = tl.load(rows.snapshot_at + row, mask=real, other=0)
    snapshot = tl.where((old < snapshot) & (snapshot <= new), snapshot, 0)

    is_long = tokens > SHORT
    longs = tl.cumsum(is_long.to(tl.int32), 0)
    items = tl.where(is_long, work.long + (longs - 1) * ITEM, work.short + (i - longs) * ITEM)
    fields = (row, start, begin, end, old, new, snapshot)
    for field in tl.static_range(ITEM):
        tl.store(items + field, fields[field], mask=real)
    tl.debug_barrier()  # several threads may read one row's position
    tl.store(rows.checkpoint_at + row, new, mask=real)

    bounds = (begin, tl.maximum(snapshot, begin), tl.maximum(new, begin), end)
    total = 0
    for part in tl.static_range(3):
        low, high = bounds[part], bounds[part + 1]
        count = tl.where(is_long, tl.cdiv(high - low, CHUNK), 0)
        chunks = work.chunks + 3 * (total + tl.cumsum(count, 0) - count)
        for j in range(tl.max(count)):
            tl.store(chunks + 3 * j, longs - 1, mask=j < count)
            tl.store(chunks + 3 * j + 1, low + j * CHUNK, mask=j < count)
            tl.store(chunks + 3 * j + 2, tl.minimum(low + (j + 1) * CHUNK, high), mask=j < count)
        total += tl.sum(count)
    tl.store(work.counts, tl.load(batch.size) - tl.max(longs))
    tl.store(work.counts + 1, tl.max(longs))
    tl.store(work.counts + 2, total)


def _launch(tokens: Tensor, batch: Batch, drafts: Drafts | None, rows: DeltaRows, work: DeltaWork) -> None:
    launch(
        _cut_members,
        (1,),
        batch=batch,
        drafts=drafts,
        rows=rows,
        work=work,
        FOLD=FOLD,
        SHORT=SHORT,
        CHUNK=CHUNK,
        ITEM=len(Item._fields),
        MEMBERS=power_of_2(len(batch.rows)),
        num_warps=8,
        pdl=False,
    )


def _twin(tokens: Tensor, batch: Batch, drafts: Drafts | None, rows: DeltaRows, work: DeltaWork) -> None:
    """`gather_inputs` must have run. Each layer must then run exactly once, to move its checkpoints.

    A drafting member's checkpoint takes in none of this step's tokens. Even the first is computed again if its logits
    are not finite. The layers read the lists before they wait, so a kernel without PDL must run between this and them.
    """
    short: list[Item] = []
    long: list[Item] = []
    for member, (row, start, stop) in enumerate(members(batch)):
        end = int(batch.lengths[member])
        begin = end - stop + start
        confirmed = begin if drafts and member < int(drafts.members) and int(drafts.depth) else end
        old, new, snapshot = int(rows.checkpoint_at[row]), confirmed // FOLD * FOLD, int(rows.snapshot_at[row])
        item = Item(row, start, begin, end, old, new, snapshot if old < snapshot <= new else 0)
        (long if stop - start > SHORT else short).append(item)
        rows.checkpoint_at[row] = new
    parts = [itertools.pairwise((i.begin, max(i.snapshot, i.begin), max(i.new, i.begin), i.end)) for i in long]
    chunks = [
        (index, first, min(first + CHUNK, high))
        for part in zip(*parts, strict=True)
        for index, (low, high) in enumerate(part)
        for first in range(low, high, CHUNK)
    ]
    work.counts.copy_(torch.tensor([len(short), len(long), len(chunks)]))
    for target, listed in ((work.short, short), (work.long, long), (work.chunks, chunks)):
        target[: len(listed)] = torch.tensor(listed).view(-1, target.shape[1])


cut_delta_work = Operation(_launch, _twin)
