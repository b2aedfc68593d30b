"""Causal attention over the paged KV pool, for any mix of prompt chunks and decoding.

A block may hold anything beyond its sequence's end, NaN included, so both keys and values are masked there.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from monoserve_kernels.attention_work import ITEM_WIDTH, AttentionWork
from monoserve_kernels.operation import Operation, Pointer, TensorDescriptor, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.state import Batch, RequestTable, members


@jit("layer")
def _attend(
    qkv: Pointer,
    pool: Value,  # a descriptor of the pool as [every token of every head, DIM]
    out: Pointer,
    items: Pointer,
    counts: Pointer,
    partial_sums: Pointer,
    partial_weights: Pointer,
    blocks: Pointer,
    max_blocks: Value,
    layer: Value,
    scale: Value,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KV_TILE: tl.constexpr,
    ITEM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    row = tl.arange(0, ROWS)
    column = tl.arange(0, DIM_BLOCK)[None, :]
    head = kv_head * GROUP + row % GROUP
    for index in range(tl.program_id(1), tl.load(counts + WIDE), tl.num_programs(1)):
        item = items + index * ITEM
        token = tl.load(item) + row // GROUP
        count = tl.load(item + 1)
        position = tl.load(item + 2)
        own_blocks = blocks + tl.load(item + 3) * max_blocks
        low = tl.load(item + 4)
        high = tl.load(item + 5)
        real = row // GROUP < count
        inside = real[:, None] & (column < DIM)
        query = tl.load(qkv + (token * (GROUP + 2) * KV_HEADS + head)[:, None] * DIM + column, mask=inside, other=0.0)

        top = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees no key in its split stays zero
        total = tl.zeros([ROWS], tl.float32)
        weighted = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
        edge = tl.minimum(high, tl.maximum(low, (position + 1) // KV_TILE))  # earlier tiles are seen whole by all rows
        for masked in tl.static_range(2):
            for tile in range(edge if masked else low, high if masked else edge):
                first = tile * KV_TILE
                plane = (tl.load(own_blocks + first // BLOCK_SIZE) * LAYERS + layer) * 2 * KV_HEADS + kv_head
                at = plane * BLOCK_SIZE + first % BLOCK_SIZE
                scores = tl.dot(query, pool.load([at, 0]).T, input_precision="ieee")
                values = pool.load([at + KV_HEADS * BLOCK_SIZE, 0])
                if masked:
                    seen = first + tl.arange(0, KV_TILE)
                    scores = tl.where(seen[None, :] <= (position + row // GROUP)[:, None], scores, float("-inf"))
                    values = tl.where((seen < position + count)[:, None], values, 0.0)
                new_top = tl.maximum(top, tl.max(scores, 1) * scale)
                weights = tl.exp2(scores * scale - new_top[:, None])
                decay = tl.exp2(top - new_top)
                total = total * decay + tl.sum(weights, 1)
                weighted = tl.dot(weights.to(query.dtype), values, weighted * decay[:, None], input_precision="ieee")
                top = new_top

        total = tl.where(total == 0, 1.0, total)
        weighted /= total[:, None]
        target = out + (token * GROUP * KV_HEADS + head)[:, None] * DIM + column
        if WIDE or tl.load(item + 6) == 1:
            tl.store(target, weighted, mask=inside)
        else:
            part = (index * KV_HEADS + kv_head) * ROWS + row
            tl.store(partial_sums + part[:, None] * DIM + column, weighted, mask=inside)
            tl.store(partial_weights + part, top + tl.log2(total), mask=real)


@jit()
def _merge(
    out: Pointer,
    items: Pointer,
    counts: Pointer,
    merges: Pointer,
    partial_sums: Pointer,
    partial_weights: Pointer,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ITEM: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    if tl.program_id(1) < tl.load(counts + 2):
        first = tl.load(merges + tl.program_id(1))
        item = items + first * ITEM
        split = tl.arange(0, SPLITS)
        used = split < tl.load(item + 6)
        column = tl.arange(0, DIM_BLOCK)
        for i in range(tl.load(item + 1)):
            part = ((first + split) * KV_HEADS + head // GROUP) * ROWS + i * GROUP + head % GROUP
            weights = tl.load(partial_weights + part, mask=used, other=float("-inf"))
            inside = used[:, None] & (column < DIM)[None, :]
            sums = tl.load(partial_sums + part[:, None] * DIM + column[None, :], mask=inside, other=0.0)
            weights = tl.exp2(weights - tl.max(weights))
            merged = tl.sum(sums * weights[:, None], 0) / tl.sum(weights)
            tl.store(out + ((tl.load(item) + i) * GROUP * KV_HEADS + head) * DIM + column, merged, mask=column < DIM)


def _launch(
    qkv: Tensor, pool: Tensor, layer: int, batch: Batch, table: RequestTable, work: AttentionWork, out: Tensor
) -> None:
    _, layers, _, kv_heads, block_size, dim = pool.shape
    tokens, heads, _ = out.shape
    dim_block = max(16, power_of_2(dim))
    # A descriptor loads by TMA on Hopper and through plain pointers before it. Its row index is 32 bits.
    descriptor = TensorDescriptor.from_tensor(pool.view(-1, dim), [work.kv_tile, dim_block])

    def attend(items: Tensor, programs: int, rows: int, wide: int) -> None:
        _attend[(kv_heads, programs)](
            *(qkv, descriptor, out, items, work.counts, work.partial_sums, work.partial_weights),
            *(table.blocks, table.blocks.shape[1], layer, math.log2(math.e) / math.sqrt(dim)),
            *(layers, kv_heads, work.group, block_size, dim, dim_block, work.kv_tile, ITEM_WIDTH, rows, wide),
            num_warps=4,
            num_stages=2,
        )

    # The grids fit the usual batch, since even an idle program takes time; programs stride over any further items.
    if tokens > work.narrow_tokens:
        attend(work.wide, ceil_div(tokens, work.wide_tokens) + min(tokens // 16, 64), work.wide_rows, 1)
    attend(work.narrow, min(tokens, 256) + work.max_splits, work.narrow_rows, 0)
    _merge[(heads, min(tokens, work.max_splits))](
        *(out, work.narrow, work.counts, work.merges, work.partial_sums, work.partial_weights),
        *(kv_heads, work.group, dim, dim_block, ITEM_WIDTH, work.narrow_rows, power_of_2(work.max_splits)),
    )


def _twin(
    qkv: Tensor, pool: Tensor, layer: int, batch: Batch, table: RequestTable, work: AttentionWork, out: Tensor
) -> None:
    """`qkv` and `pool` are as `rope_and_store` left them; `out` is [tokens, query heads, head size]."""
    block_size = pool.shape[4]
    for member, (row, start, end) in enumerate(members(batch)):
        length = int(batch.lengths[member])
        held = pool[:, layer].index_select(0, table.blocks[row, : ceil_div(length, block_size)])
        keys, values = held.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :length].float()
        queries = qkv[None, start:end, : out.shape[1]].transpose(1, 2).float()
        visible = torch.ones(end - start, length, dtype=torch.bool, device=out.device).tril_(length - (end - start))
        attended = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        out[start:end] = attended[0].transpose(0, 1)


paged_attention = Operation(_launch, _twin)
