"""Attention without a mask, within each of the sequences that are packed in a batch.

A head is multiplied in two parts whose sizes are powers of two, such as 64 + 16 for 72, since padding it to 128 would
nearly double the work. The second part may reach into the next head, where the queries are read as zeros.

The rows after a sequence may hold NaN, and no mask can undo a product with that. So the keys that are left over
from whole tiles are read by masked loads, even where the others come by TMA.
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
from monoserve_kernels.operation import Operation, Pointer, TensorDescriptor, Value, ceil_div, jit, power_of_2, tl

QUERIES = 128  # of an item


class _Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    by_tma: bool = False


_ON_HOPPER, _ELSEWHERE, _FOR_FLOAT32 = _Tile(64, 8, 3, 128, True), _Tile(64, 8, 2), _Tile(16, 8, 1)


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
def _load_parts(heads: Pointer, is_real: Value, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr) -> Value:
    """Loads both parts of the heads at a column of pointers. Without a second part, the first stands in for it."""
    column = tl.arange(0, MAIN)[None, :]
    main = tl.load(heads + column, mask=(column < SIZE) & is_real, other=0.0)
    rest = main
    if REST > 0:
        beyond = MAIN + tl.arange(0, REST)[None, :]
        rest = tl.load(heads + beyond, mask=(beyond < SIZE) & is_real, other=0.0)
    return main, rest


@jit()
def _copy_parts(tiles: Value, row: Value, column: Value, MAIN: tl.constexpr, REST: tl.constexpr) -> Value:
    main = tiles[0].load([row, column])
    rest = main
    if REST > 0:
        rest = tiles[1].load([row, column + MAIN])
    return main, rest


@jit()
def _take_keys(q: Value, k: Value, v: Value, is_real: Value, state: Value, scale: Value, REST: tl.constexpr) -> Value:
    """Adds a tile of keys to the running softmax, which is in base 2."""
    top, total, sums, rest_sums = state
    scores = tl.dot(q[0], k[0].T, input_precision="ieee")
    if REST > 0:
        scores = tl.dot(q[1], k[1].T, scores, input_precision="ieee")
    if is_real is not None:
        scores = tl.where(is_real, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    exact, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    total = total * decay + tl.sum(exact, 1)
    weights = exact.to(q[0].dtype)
    sums *= decay[:, None]
    if REST > 0:
        rest_sums = tl.dot(weights, v[1], rest_sums * decay[:, None], input_precision="ieee")
    return new_top, total, tl.dot(weights, v[0], sums, input_precision="ieee"), rest_sums


@jit()
def _attend_fully(
    qkv: Pointer,
    main_tiles: Value,  # descriptors of `qkv`, or None
    rest_tiles: Value,
    items: Pointer,
    scale: Value,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    release_next()
    wait_for_previous()
    WIDTH: tl.constexpr = HEADS * SIZE
    for task in range(tl.program_id(0), tl.load(items) * HEADS, tl.num_programs(0)):
        item, head = items + 3 + task // HEADS * 3, task % HEADS * SIZE
        query, start, end = tl.load(item) + tl.arange(0, QUERIES)[:, None], tl.load(item + 1), tl.load(item + 2)
        own = qkv + query.to(tl.int64) * (3 * WIDTH) + head
        q = _load_parts(own, query < end, SIZE, MAIN, REST)
        state = (
            tl.full([QUERIES], float("-inf"), tl.float32),
            tl.zeros([QUERIES], tl.float32),
            tl.zeros([QUERIES, MAIN], tl.float32),
            tl.zeros([QUERIES, max(REST, 1)], tl.float32),
        )
        key, left_over = tl.arange(0, KEYS), end - (end - start) % KEYS
        keys = qkv + WIDTH + head + key[:, None] * (3 * WIDTH)
        if left_over < end:
            is_real = left_over + key < end
            last_keys = keys + left_over.to(tl.int64) * (3 * WIDTH)
            last_k = _load_parts(last_keys, is_real[:, None], SIZE, MAIN, REST)
            last_v = _load_parts(last_keys + WIDTH, is_real[:, None], SIZE, MAIN, REST)
            state = _take_keys(q, last_k, last_v, is_real[None, :], state, scale, REST)
        for first in range(start, left_over, KEYS):
            if main_tiles is None:
                next_keys = keys + tl.cast(first, tl.int64) * (3 * WIDTH)
                k = _load_parts(next_keys, True, SIZE, MAIN, REST)
                v = _load_parts(next_keys + WIDTH, True, SIZE, MAIN, REST)
            else:
                k = _copy_parts((main_tiles, rest_tiles), first, WIDTH + head, MAIN, REST)
                v = _copy_parts((main_tiles, rest_tiles), first, 2 * WIDTH + head, MAIN, REST)
            state = _take_keys(q, k, v, None, state, scale, REST)
        factor, column = 1 / state[1][:, None], tl.arange(0, MAIN)[None, :]
        tl.store(own + column, state[2] * factor, mask=(query < end) & (column < SIZE))
        if REST > 0:
            beyond = MAIN + tl.arange(0, REST)[None, :]
            tl.store(own + beyond, state[3] * factor, mask=(query < end) & (beyond < SIZE))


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
        HEADS=heads,
        SIZE=size,
        MAIN=main,
        REST=rest,
        QUERIES=QUERIES,
        KEYS=tile.keys,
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
