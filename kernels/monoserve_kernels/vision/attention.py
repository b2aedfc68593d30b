"""Attention without a mask, within each of the sequences that are packed in a batch.

A head is multiplied in two parts whose sizes are powers of two, such as 64 + 16 for 72, since padding it to 128 would
nearly double the work. The second part may reach into the next head, where the queries are read as zeros.

The rows after a sequence may hold NaN, and no mask can undo a product with that. So the first tile of keys has
those that are left over from whole tiles, and is read by masked loads, even where the others come by TMA.

Softmax subtracts a running maximum only to keep its weights in range. bfloat16 has so much range that an offset taken
from the first tile serves for all the others, which saves an eighth of the time. If a later score exceeds that tile's
by about 125, the item is computed again with a running maximum.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monoserve_kernels.launch import is_hopper, launch, release_next, wait_for_previous
from monoserve_kernels.operation import (
    Operation,
    Pointer,
    TensorDescriptor,
    Value,
    ceil_div,
    constants,
    jit,
    power_of_2,
    tl,
)

QUERIES = 128  # of an item
_HEADROOM = {torch.bfloat16: 80}  # the first tile's largest weight is 2 to the minus this


class _Sizes(NamedTuple):
    width: int  # of all heads
    head: int
    main: int
    rest: int
    queries: int
    keys: int
    headroom: int


class _Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    by_tma: bool = False


_ON_HOPPER, _ELSEWHERE, _FOR_FLOAT32 = _Tile(64, 4, 3, None, True), _Tile(64, 8, 2), _Tile(16, 8, 1)


def list_items(sequences: Iterable[range]) -> NDArray[np.int32]:
    """Returns the kernel's work, given the rows of each sequence.

    The first row holds the number of items. Each later one has an item's first query, and its sequence's start and end.
    The longest sequences come first, so that short ones fill the last wave.
    """
    items = [
        (first, rows.start, rows.stop) for rows in sorted(sequences, key=len, reverse=True) for first in rows[::QUERIES]
    ]
    return np.array([(len(items), 0, 0), *items], np.int32)


def items_shape(rows: int, sequences: int) -> tuple[int, int]:
    """Returns the shape of a buffer that has room for the items of any batch within these bounds."""
    return 1 + rows // QUERIES + sequences, 3


@jit()
def _load_parts(heads: Pointer, is_real: Value, S: tl.constexpr) -> Value:
    """Loads both parts of the heads at a column of pointers. Without a second part, the first stands in for it."""
    column = tl.arange(0, S.main)[None, :]
    main = tl.load(heads + column, mask=(column < S.head) & is_real, other=0.0)
    rest = main
    if S.rest > 0:
        beyond = S.main + tl.arange(0, S.rest)[None, :]
        rest = tl.load(heads + beyond, mask=(beyond < S.head) & is_real, other=0.0)
    return main, rest


@jit()
def _copy_parts(tiles: Value, row: Value, column: Value, S: tl.constexpr) -> Value:
    main = tiles[0].load([row, column])
    rest = main
    if S.rest > 0:
        rest = tiles[1].load([row, column + S.main])
    return main, rest


@jit()
def _begin(S: tl.constexpr) -> Value:
    """Returns the state of a softmax in base 2: each row's offset and total, and both parts of its sum of values."""
    offset, total = tl.full([S.queries], float("-inf"), tl.float32), tl.zeros([S.queries], tl.float32)
    return offset, total, tl.zeros([S.queries, S.main], tl.float32), tl.zeros([S.queries, max(S.rest, 1)], tl.float32)


@jit()
def _take_keys(
    q: Value, k: Value, v: Value, is_real: Value, state: Value, scale: Value, S: tl.constexpr, RESCALES: tl.constexpr
) -> Value:
    offset, total, sums, rest_sums = state
    scores = tl.dot(q[0], k[0].T, input_precision="ieee")
    if S.rest > 0:
        scores = tl.dot(q[1], k[1].T, scores, input_precision="ieee")
    if is_real is not None:
        scores = tl.where(is_real, scores, float("-inf"))
    if RESCALES:
        offset = tl.maximum(offset, tl.max(scores, 1) * scale + S.headroom)
        decay = tl.exp2(state[0] - offset)
        total, sums, rest_sums = total * decay, sums * decay[:, None], rest_sums * decay[:, None]
    exact = tl.exp2(scores * scale - offset[:, None])
    weights = exact.to(q[0].dtype)
    if S.rest > 0:
        rest_sums = tl.dot(weights, v[1], rest_sums, input_precision="ieee")
    return offset, total + tl.sum(exact, 1), tl.dot(weights, v[0], sums, input_precision="ieee"), rest_sums


@jit()
def _take_masked(
    q: Value, keys: Pointer, first: Value, end: Value, state: Value, scale: Value, S: tl.constexpr
) -> Value:
    key = first + tl.arange(0, S.keys)
    heads = keys + key[:, None].to(tl.int64) * (3 * S.width)
    k, v = _load_parts(heads, key[:, None] < end, S), _load_parts(heads + S.width, key[:, None] < end, S)
    return _take_keys(q, k, v, key[None, :] < end, state, scale, S, True)


@jit()
def _attend_fully(
    qkv: Pointer, main_tiles: Value, rest_tiles: Value, items: Pointer, scale: Value, S: tl.constexpr
) -> None:
    """The tiles are TMA's descriptors of `qkv`, or None.

    A task is an item for one head. Tasks go head by head, since all heads of a long sequence would not fit in L2.
    """
    release_next()
    wait_for_previous()
    count = tl.load(items)
    # Addresses that were computed ahead of this loop would stay in registers, and spill.
    for task in tl.range(tl.program_id(0), count * (S.width // S.head), tl.num_programs(0), disable_licm=True):
        item, head = items + 3 + task % count * 3, task // count * S.head
        query, start, end = tl.load(item) + tl.arange(0, S.queries)[:, None], tl.load(item + 1), tl.load(item + 2)
        own, keys = qkv + query.to(tl.int64) * (3 * S.width) + head, qkv + S.width + head
        q = _load_parts(own, query < end, S)
        second = start + (end - start - 1) % S.keys + 1
        state = _take_masked(q, keys, start, second, _begin(S), scale, S)
        for first in range(second, end, S.keys):
            if main_tiles is None:
                heads = keys + (first + tl.arange(0, S.keys))[:, None].to(tl.int64) * (3 * S.width)
                k, v = _load_parts(heads, True, S), _load_parts(heads + S.width, True, S)
            else:
                k = _copy_parts((main_tiles, rest_tiles), first, S.width + head, S)
                v = _copy_parts((main_tiles, rest_tiles), first, 2 * S.width + head, S)
            state = _take_keys(q, k, v, None, state, scale, S, S.headroom == 0)
        if S.headroom > 0:
            if tl.max(state[1]) > 1e30:  # which leaves room for values up to 3e8
                state = _begin(S)
                for first in tl.range(start, end, S.keys, num_stages=1):
                    state = _take_masked(q, keys, first, end, state, scale, S)
        factor, column = 1 / state[1][:, None], tl.arange(0, S.main)[None, :]
        tl.store(own + column, state[2] * factor, mask=(query < end) & (column < S.head))
        if S.rest > 0:
            beyond = S.main + tl.arange(0, S.rest)[None, :]
            tl.store(own + beyond, state[3] * factor, mask=(query < end) & (beyond < S.head))


def _launch(qkv: Tensor, items: Tensor, scale: float) -> None:
    rows, _, heads, size = qkv.shape
    main = max(power_of_2(size + 1) // 2, 16)
    rest = max(power_of_2(size - main), 16) if size > main else 0
    tile = _FOR_FLOAT32 if qkv.itemsize == 4 else _ON_HOPPER if is_hopper() else _ELSEWHERE
    flat = qkv.flatten(1)
    launch(
        _attend_fully,
        (ceil_div(rows, QUERIES) * heads,),
        qkv=qkv,
        main_tiles=TensorDescriptor.from_tensor(flat, [tile.keys, main]) if tile.by_tma else None,
        rest_tiles=TensorDescriptor.from_tensor(flat, [tile.keys, rest]) if tile.by_tma and rest else None,
        items=items,
        scale=scale * math.log2(math.e),
        S=constants(_Sizes(heads * size, size, main, rest, QUERIES, tile.keys, _HEADROOM.get(qkv.dtype, 0))),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )


def _twin(qkv: Tensor, items: Tensor, scale: float) -> None:
    """Replaces the queries in `qkv`, [rows, 3, heads, a multiple of 8], by what they attend to.

    `items` begins with the result of `list_items`. Rows that are in no sequence are neither read nor written.
    """
    for first, start, end in items[1 : 1 + int(items[0, 0])].tolist():
        if first == start:
            q, k, v = qkv[None, start:end].permute(2, 0, 3, 1, 4)
            q.copy_(torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale))


attend_fully = Operation(_launch, _twin)
