"""Drafts by prompt lookup: finds an earlier occurrence of a row's last few tokens, and copies what followed it."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.state import Drafts, RequestTable


@jit()
def _look_up(
    rows: Pointer,
    drafts: Drafts,
    table: RequestTable,
    max_tokens: Value,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    member = tl.program_id(0)
    if member < tl.load(drafts.members):
        row = tl.load(rows + member).to(tl.int64)
        tokens = table.tokens + row * max_tokens
        length = tl.load(table.num_tokens + row)
        # A match's size is in the high bits and its end in the low ones, so the maximum is the last of the longest.
        best = tl.zeros([TILE], tl.int64)
        for first in range(1, length, TILE):
            end = first + tl.arange(0, TILE)
            matches = end < length
            size = tl.zeros([TILE], tl.int64)
            for back in tl.static_range(1, LONGEST + 1):
                wanted = tl.load(tokens + length - back, mask=back <= length, other=-2)
                matches &= tl.load(tokens + end - back, mask=(end < length) & (end >= back), other=-1) == wanted
                size += matches.to(tl.int64)
            best = tl.maximum(best, (size << 32) + end)
        top = tl.max(best)
        is_found = top >> 32 >= SHORTEST
        start = tl.where(is_found, top.to(tl.int32), length - 1)
        depth = tl.load(drafts.depth)
        i = tl.arange(0, DEPTH)
        tl.store(tokens + length + i, tl.load(tokens + start + i % (length - start)), mask=i < depth)
        tl.store(table.num_drafted + row, tl.where(is_found, depth, 0))


def _launch(rows: Tensor, drafts: Drafts, table: RequestTable, shortest: int, longest: int, max_depth: int) -> None:
    launch(
        _look_up,
        (len(rows),),
        rows=rows,
        drafts=drafts,
        table=table,
        max_tokens=table.tokens.shape[1],
        SHORTEST=shortest,
        LONGEST=longest,
        DEPTH=power_of_2(max_depth),
        TILE=4096,
        pdl=False,
        num_warps=16,
    )


def _twin(rows: Tensor, drafts: Drafts, table: RequestTable, shortest: int, longest: int, max_depth: int) -> None:
    """Writes each drafting row's draft tokens after its own. The longest match wins, and then the latest.

    If too few tokens follow the match, they are repeated. The step's size is already fixed, so a row with no match
    repeats its last token as padding, and its `num_drafted` is 0.
    """
    depth = int(drafts.depth)
    for row in rows[: int(drafts.members)].tolist():
        length = int(table.num_tokens[row])
        tokens, start, found = table.tokens[row, :length], length - 1, 0
        for size in reversed(range(shortest, min(longest, length - 1) + 1)):
            if len(places := (tokens[:-1].unfold(0, size, 1) == tokens[-size:]).all(1).nonzero()):
                start, found = int(places[-1]) + size, depth
                break
        table.tokens[row, length : length + depth] = tokens[start : start + depth].repeat(depth)[:depth]
        table.num_drafted[row] = found


look_up_drafts = Operation(_launch, _twin)
