"""Cuts a batch into attention's work items, once a step, on the device.

A member whose queries fit one *narrow* tile, as in decode, is bound by reading KV, and gets split-KV: the batch's
reading is divided into even shares, and a member with more than one share is split. Rounding up can add an item for
each member, so there are `max_splits` shares for one member and one fewer for each further member, down to half. The
members that are split then have at most `max_splits` items between them, which the buffers rely on.

Any other member, as in prefill, is bound by arithmetic, and gets a *wide* tile for each run of queries. Sliding-window
layers have work items of their own, which leave out the tiles before the window.

An item is ITEM_WIDTH integers: first token in the batch, tokens, first position, table row, first KV tile, end KV tile,
the number of splits of its member, and, if there are several, its place among the partial results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.state import Batch, members

ITEM_WIDTH = 8


@dataclass(frozen=True)
class AttentionWork:
    group: int  # query heads per KV head; a tile's rows are (token, head of the group) pairs
    scale: float  # of the scores
    window: int  # a token sees this many, itself included; 0 for all
    all_narrow: bool  # a promise: no member has more tokens than a narrow tile
    narrow_rows: int
    wide_rows: int
    kv_tile: int  # tokens of KV read at a time; divides the block size
    max_splits: int
    counts: Tensor  # [3]: narrow items, wide items, merges
    narrow: Tensor  # [items, ITEM_WIDTH]
    wide: Tensor
    merges: Tensor  # [max_splits / 2]: the first narrow item of each member that was split
    partial_sums: Tensor  # [max_splits, KV heads, narrow_rows, head size] float32, each normalised
    partial_weights: Tensor  # [max_splits, KV heads, narrow_rows] float32: log2 of each softmax denominator

    @classmethod
    def allocate(
        cls,
        empty: Callable[[tuple[int, ...], torch.dtype], Tensor],
        *,
        heads: int,
        kv_heads: int,
        head_size: int,
        block_size: int,
        dtype: torch.dtype,
        max_members: int,
        max_tokens: int,
        multiprocessors: int,
        scale: float | None = None,
        window: int = 0,
        most_tokens: int = 0,
    ) -> AttentionWork:
        """With `most_tokens`, all tiles are narrow, and hold that many tokens, but no more than a wide tile does."""
        group = heads // kv_heads
        roomy = head_size <= 128 and dtype.itemsize == 2  # else full tiles overflow shared memory
        wide_rows = max(64 if roomy else 32, power_of_2(group))
        narrow_rows = min(max(16, power_of_2(group * max(most_tokens, 1))), wide_rows)
        max_splits = min(64, max(4 * multiprocessors // kv_heads, 1))  # four programs fit a multiprocessor
        return cls(
            group=group,
            scale=scale or head_size**-0.5,
            window=window,
            all_narrow=bool(most_tokens),
            narrow_rows=narrow_rows,
            wide_rows=wide_rows,
            kv_tile=min(block_size, 64 if roomy else 32 if head_size * dtype.itemsize <= 512 else 16),
            max_splits=max_splits,
            counts=empty((3,), torch.int32),
            narrow=empty((max_members + max_splits, ITEM_WIDTH), torch.int32),
            wide=empty((max_members + max_tokens // (wide_rows // group), ITEM_WIDTH), torch.int32),
            merges=empty((ceil_div(max_splits, 2),), torch.int32),
            partial_sums=empty((max_splits, kv_heads, narrow_rows, head_size), torch.float32),
            partial_weights=empty((max_splits, kv_heads, narrow_rows), torch.float32),
        )

    @property
    def narrow_tokens(self) -> int:
        return self.narrow_rows // self.group

    @property
    def wide_tokens(self) -> int:
        return self.wide_rows // self.group

    def first_tile(self, position: int) -> int:
        """Returns the first KV tile that a query at this position sees."""
        return max(position - self.window + 1, 0) // self.kv_tile if self.window else 0


@jit()
def _first_tile(position: Value, WINDOW: tl.constexpr, KV_TILE: tl.constexpr) -> Value:
    return tl.maximum(position - WINDOW + 1, 0) // KV_TILE if WINDOW else 0


@jit()
def _write_items(
    at: Pointer, mask: Value, token: Value, count: Value, position: Value, row: Value, low: Value, high: Value, n: Value
) -> None:
    tl.store(at, token, mask=mask)
    tl.store(at + 1, count, mask=mask)
    tl.store(at + 2, position, mask=mask)
    tl.store(at + 3, row, mask=mask)
    tl.store(at + 4, low, mask=mask)
    tl.store(at + 5, high, mask=mask)
    tl.store(at + 6, n, mask=mask)


@jit()
def _cut(
    batch: Batch,
    counts: Pointer,
    narrow: Pointer,
    wide: Pointer,
    merges: Pointer,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    KV_TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ITEM: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    """Every program sizes up the whole batch, to learn where its own member's items go."""
    member = tl.program_id(0)
    size = tl.load(batch.size)
    i = tl.arange(0, MEMBERS)
    tokens = tl.load(batch.starts + i + 1, mask=i < size, other=0) - tl.load(batch.starts + i, mask=i < size, other=0)
    lengths = tl.load(batch.lengths + i, mask=i < size, other=0)
    kv_tiles = tl.where(tokens <= NARROW, tl.cdiv(lengths, KV_TILE) - _first_tile(lengths - tokens, WINDOW, KV_TILE), 0)
    shares = tl.maximum(MAX_SPLITS + 1 - tl.sum((kv_tiles > 0).to(tl.int32)), (MAX_SPLITS + 1) // 2)
    share = tl.maximum(tl.cdiv(tl.sum(kv_tiles), shares), 1)
    splits = tl.cdiv(kv_tiles, share)
    is_split = (splits > 1).to(tl.int32)
    wide_tiles = tl.where(tokens > NARROW, tl.cdiv(tokens, WIDE), 0)
    if member == 0:
        tl.store(counts, tl.sum(splits))
        tl.store(counts + 1, tl.sum(wide_tiles))
        tl.store(counts + 2, tl.sum(is_split))
    if member < size:
        row = tl.load(batch.rows + member)
        start = tl.load(batch.starts + member)
        count = tl.load(batch.starts + member + 1) - start
        length = tl.load(batch.lengths + member)
        j = tl.arange(0, 64)
        if count <= NARROW:
            first = tl.sum(tl.where(i < member, splits, 0))
            low = _first_tile(length - count, WINDOW, KV_TILE)
            span = tl.cdiv(length, KV_TILE) - low
            n = tl.cdiv(span, share)
            at = narrow + (first + j) * ITEM
            _write_items(
                at, j < n, start, count, length - count, row, low + j * span // n, low + (j + 1) * span // n, n
            )
            tl.store(at + 7, tl.sum(tl.where(i < member, splits * is_split, 0)) + j, mask=j < n)
            tl.store(merges + tl.sum(tl.where(i < member, is_split, 0)), first, mask=n > 1)
        else:
            first = tl.sum(tl.where(i < member, wide_tiles, 0))
            n = tl.cdiv(count, WIDE)
            for done in range(0, n, 64):
                skip = (n - 1 - done - j) * WIDE  # the tile with the most KV to read goes first
                held = tl.minimum(count - skip, WIDE)
                position = length - count + skip
                lows, highs = _first_tile(position, WINDOW, KV_TILE), tl.cdiv(position + held, KV_TILE)
                at = wide + (first + done + j) * ITEM
                _write_items(at, done + j < n, start + skip, held, position, row, lows, highs, 1)


def _launch(tokens: Tensor, batch: Batch, work: AttentionWork) -> None:
    launch(
        _cut,
        (min(len(tokens), len(batch.rows)),),
        batch=batch,
        counts=work.counts,
        narrow=work.narrow,
        wide=work.wide,
        merges=work.merges,
        NARROW=work.narrow_tokens,
        WIDE=work.wide_tokens,
        KV_TILE=work.kv_tile,
        WINDOW=work.window,
        MAX_SPLITS=work.max_splits,
        ITEM=ITEM_WIDTH,
        MEMBERS=power_of_2(len(batch.rows)),
        pdl=False,
    )


def _twin(tokens: Tensor, batch: Batch, work: AttentionWork) -> None:
    """`gather_inputs` must have run, with the same `tokens`."""
    runs = [(row, start, end - start, int(batch.lengths[i])) for i, (row, start, end) in enumerate(members(batch))]
    kv_tiles = [
        ceil_div(length, work.kv_tile) - work.first_tile(length - count)
        for _, _, count, length in runs
        if count <= work.narrow_tokens
    ]
    shares = max(work.max_splits + 1 - len(kv_tiles), (work.max_splits + 1) // 2)
    share = max(ceil_div(sum(kv_tiles), shares), 1)
    narrow: list[tuple[int, ...]] = []
    wide: list[tuple[int, ...]] = []
    merges, place = [], 0
    for row, start, count, length in runs:
        if count <= work.narrow_tokens:
            low = work.first_tile(length - count)
            span = ceil_div(length, work.kv_tile) - low
            n = ceil_div(span, share)
            merges += [len(narrow)] if n > 1 else []
            for j in range(n):
                bounds = low + j * span // n, low + (j + 1) * span // n
                narrow.append((start, count, length - count, row, *bounds, n, place + j))
            place += n if n > 1 else 0
        else:
            for skip in reversed(range(0, count, work.wide_tokens)):
                held, position = min(count - skip, work.wide_tokens), length - count + skip
                bounds = work.first_tile(position), ceil_div(position + held, work.kv_tile)
                wide.append((start + skip, held, position, row, *bounds, 1))
    work.counts.copy_(torch.tensor([len(narrow), len(wide), len(merges)]))
    work.narrow[: len(narrow)] = torch.tensor(narrow).view(-1, ITEM_WIDTH)
    work.wide[: len(wide), :7] = torch.tensor(wide).view(-1, 7)
    work.merges[: len(merges)] = torch.tensor(merges)


cut_attention_work = Operation(_launch, _twin)
