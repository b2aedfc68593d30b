"""Norm, rope, the KV write and attention in one kernel, for a step whose members have one token each and share nothing.

The pool is read only where earlier steps wrote it, so under PDL a program loads a tile before it waits for its query.
The new token's key and value are never read back from the pool: the online softmax starts with them. The one
exception is a layer that shares an earlier layer's KV. That layer may still be writing the new token's row when this
kernel starts, so the row is left out of the early tile, and is read after the wait, past the L1 cache.

No token may be an image's. So M-RoPE's three positions are equal, and no token sees a later one.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.attention.layer_kv import LayerKV, key_row
from monoserve_kernels.attention.merge import merge_parts, place_of, sink_of, write_result
from monoserve_kernels.attention.paged import (
    add_tile,
    attention_arguments,
    holds_two_tiles,
    needs_eight_warps,
    paged_attention,
)
from monoserve_kernels.attention.rope import QKNorm, norm_arguments, rope_and_store
from monoserve_kernels.attention.window import last_hidden
from monoserve_kernels.attention.work import AttentionWork, Parts
from monoserve_kernels.fp8 import narrow, reciprocal, widen
from monoserve_kernels.launch import is_hopper, launch, prefetch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.products.norm import gain_of
from monoserve_kernels.state import Batch

_CROWD = 128  # members from which tiles are smaller, so that more of the many short programs run at once
_MANY_PROGRAMS = 512  # which do not all fit on the card at once with four warps each


@jit()
def _rotation(cos_sin: Pointer, norm: Value, weights: Pointer, column: Value, ROPE: tl.constexpr) -> Value:
    """Returns the factors of an element and of its partner. ROPE is the head size, the pairs and their distance."""
    DIM: tl.constexpr = ROPE[0]
    PAIRS: tl.constexpr = ROPE[1]
    DISTANCE: tl.constexpr = ROPE[2]
    inside = column < DIM
    if cos_sin is None:
        own, other = 1.0, 0.0
    else:
        low = column % 2 == 0 if DISTANCE == 1 else column < DISTANCE
        pair = column // 2 if DISTANCE == 1 else tl.where(low, column, column - DISTANCE)
        turns = pair < PAIRS if PAIRS < DIM // 2 else inside
        own = tl.load(cos_sin + pair, mask=turns, other=1.0 if PAIRS < DIM // 2 else 0.0)
        other = tl.load(cos_sin + PAIRS + pair, mask=turns, other=0.0) * tl.where(low, -1.0, 1.0)
    if weights is not None:
        own *= gain_of(tl.load(weights + column, mask=inside, other=0.0), norm)
        other *= gain_of(tl.load(weights + _partner(column, DISTANCE), mask=inside, other=0.0), norm)
    elif norm is not None:
        own, other = own * norm.offset, other * norm.offset
    return own, other


@jit()
def _partner(column: Value, DISTANCE: tl.constexpr) -> Value:
    return column ^ 1 if DISTANCE == 1 else (column + DISTANCE) % (2 * DISTANCE)


@jit()
def _load_with_partners(at: Pointer, column: Value, inside: Value, DISTANCE: tl.constexpr) -> Value:
    x = tl.load(at + column, mask=inside, other=0.0)
    if DISTANCE == 1:  # neighbours are in one thread's registers, and would load one by one
        even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
        partners = tl.join(odd, even).reshape(x.shape)
    else:
        partners = tl.load(at + _partner(column, DISTANCE), mask=inside, other=0.0)
    return x, partners


@jit()
def _rotate(x: Value, partner: Value, rotation: Value, norm: Value, DIM: tl.constexpr) -> Value:
    exact = x.to(tl.float32)
    rotated = exact * rotation[0] + partner * rotation[1]
    if norm is not None:
        rotated *= tl.rsqrt(tl.sum(exact * exact, 1) / DIM + norm.eps)[:, None]
    return rotated


@jit("first_row")
def _decode(
    qkv: Pointer,
    cos_sin: Pointer,
    rope_positions: Pointer,  # None if they are the items' positions
    query_weights: Pointer,
    key_weights: Pointer,
    norm: Value,
    pool: Pointer,
    tiles: Value,  # the pool's descriptor
    out: Pointer,
    items: Pointer,
    counts: Pointer,
    parts: Parts,
    pages: Pointer,
    max_blocks: Value,
    first_row: Value,
    scale: Value,
    kv_scales: Pointer,
    sinks: Pointer,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    KV_PARTS: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ITEM_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    ITEM: tl.constexpr,
    ROWS: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    release_next()
    kv_head = tl.program_id(0)
    head_row = first_row + kv_head * HEAD_STRIDE
    index = tl.program_id(1)
    item = items + index * ITEM
    token = tl.load(item)
    position = tl.load(item + 2)
    own_pages = pages + tl.load(item + 3) * max_blocks
    low = tl.load(item + 4) * (ITEM_TILE // KV_TILE)
    last = tl.minimum(tl.load(item + 5) * ITEM_TILE - 1, position) // KV_TILE
    part = tl.load(item + 6)
    if index < tl.load(counts):
        place = place_of(parts, token, True, part)
        rope_position = position if rope_positions is None else tl.load(rope_positions + token)
        row = tl.arange(0, ROWS)
        column = tl.arange(0, DIM_BLOCK)[None, :]
        in_head = column < DIM
        inside = (row < GROUP)[:, None] & in_head

        # The last tile is loaded through a mask, so that nothing is read beyond the sequence's end.
        start = last * KV_TILE
        key_at = pool + key_row(own_pages, start, head_row, PAGE_STRIDE, BLOCK_SIZE).to(tl.int64) * DIM + column
        value_at = key_at + VALUE_STRIDE * DIM
        offset = tl.arange(0, KV_TILE)
        old = start + offset < position
        if WINDOW:
            old &= start + offset > last_hidden(position, WINDOW, CHUNKED)
        last_values = tl.load(value_at + offset[:, None] * DIM, mask=old[:, None] & in_head, other=0)
        last_keys = tl.load(key_at + offset[:, None] * DIM, mask=old[:, None] & in_head, other=0)
        angles = None if cos_sin is None else cos_sin + rope_position.to(tl.int64) * (2 * PAIRS)
        query_rotation = _rotation(angles, norm, query_weights, column, (DIM, PAIRS, DISTANCE))
        if KV_PARTS:
            key_rotation = _rotation(angles, norm, key_weights, column, (DIM, PAIRS, DISTANCE))
        if kv_scales is not None:
            key_scale = tl.load(kv_scales + kv_head)
            value_scale = tl.load(kv_scales + KV_HEADS + kv_head)
            scale *= key_scale
        if sinks is not None:
            sink = sink_of(sinks, kv_head * GROUP + row, row < GROUP, part)
        wait_for_previous()

        heads = qkv + token * (GROUP * QUERY_STEP + KV_PARTS) * KV_HEADS * DIM
        queries_at = heads + (kv_head * GROUP + row)[:, None] * (QUERY_STEP * DIM)
        new_at = heads + (GROUP * QUERY_STEP * KV_HEADS + kv_head) * DIM
        query, query_partner = _load_with_partners(queries_at, column, inside, DISTANCE)
        if KV_PARTS:
            key, key_partner = _load_with_partners(new_at, column, in_head, DISTANCE)
            value = tl.load(new_at + (KV_PARTS - 1) * KV_HEADS * DIM + column, mask=in_head, other=0.0)
        if PREFETCH:  # the loop's first tile. Memory is idle now; before the wait, this would slow the projections
            early = tl.full([2], low * KV_TILE, tl.int32)
            rows = key_row(own_pages, early, head_row, PAGE_STRIDE, BLOCK_SIZE) + tl.arange(0, 2) * VALUE_STRIDE
            starts = pool + rows.to(tl.int64) * DIM
            prefetch(starts, KV_TILE * DIM * pool.dtype.element_ty.primitive_bitwidth // 8, early < start)
        query = _rotate(query, query_partner, query_rotation, norm, DIM).to(query.dtype)
        if KV_PARTS:
            key = _rotate(key, key_partner, key_rotation, norm, DIM)
            if NORMS_VALUES:
                value = value.to(tl.float32)
                value *= tl.rsqrt(tl.sum(value * value, 1) / DIM + norm.eps)[:, None]
            if kv_scales is not None:
                key *= reciprocal(key_scale)
                value = value.to(tl.float32) * reciprocal(value_scale)
            key = narrow(key, pool.dtype.element_ty)
            value = narrow(value, pool.dtype.element_ty)
        has_new = position < start + KV_TILE
        if KV_PARTS:
            tl.store(key_at + (position - start) * DIM, key, mask=in_head & has_new)
            tl.store(value_at + (position - start) * DIM, value, mask=in_head & has_new)
        else:
            key = tl.load(key_at + (position - start) * DIM, mask=in_head & has_new, other=0, cache_modifier=".cg")
            value = tl.load(value_at + (position - start) * DIM, mask=in_head & has_new, other=0, cache_modifier=".cg")
        key, value = widen(key, query.dtype, False), widen(value, query.dtype, False)

        top = tl.where(has_new, tl.sum(query.to(tl.float32) * key, 1) * scale, -1e30)
        total = tl.zeros([ROWS], tl.float32) + has_new.to(tl.float32)
        weighted = tl.zeros([ROWS, DIM_BLOCK], tl.float32) + tl.where(has_new, value, 0.0)
        if sinks is not None:
            new_top = tl.maximum(top, sink)
            decay = tl.exp2(top - new_top)
            top, total, weighted = new_top, total * decay + tl.exp2(sink - new_top), weighted * decay[:, None]
        top, total, weighted = add_tile(query, last_keys, last_values, old[None, :], scale, top, total, weighted)
        for tile in range(low, last):
            at = key_row(own_pages, tile * KV_TILE, head_row, PAGE_STRIDE, BLOCK_SIZE)
            keys = tiles.load([at, 0])
            values = tiles.load([at + VALUE_STRIDE, 0])
            visible = (tile * KV_TILE + offset > last_hidden(position, WINDOW, CHUNKED))[None, :] if WINDOW else None
            top, total, weighted = add_tile(query, keys, values, visible, scale, top, total, weighted)

        weighted /= total[:, None]
        if kv_scales is not None:
            weighted *= value_scale
        target = (place * KV_HEADS + kv_head) * GROUP + row
        write_result(out, parts, part, target, row < GROUP, column, weighted, top + tl.log2(total), DIM)
    elif index == 0:
        wait_for_previous()


def _launch(
    qkv: Tensor,
    cos_sin: Tensor | None,
    norm: QKNorm | None,
    kv: LayerKV,
    batch: Batch,
    work: AttentionWork,
    out: Tensor,
) -> None:
    kv_tile, warps, prefetching = (32, 1, False) if len(out) >= _CROWD else (64, 2, True)
    if (sums := work.narrow_rows * out.shape[2] * qkv.itemsize) > 4096:  # larger sums need more registers
        is_crowded = len(out) * power_of_2(kv.layout.kv_heads) >= _MANY_PROGRAMS
        warps = 2 if is_crowded and sums <= 8192 and is_hopper() else 4
    # Four warps spill a head of 512. Eight fill a multiprocessor's registers, so their one program must read ahead.
    is_alone = out.shape[2] > 256
    launch(
        _decode,
        (kv.layout.kv_heads, min(len(out) + work.max_splits, len(work.narrow))),
        **attention_arguments(qkv, kv, work, out, min(kv_tile, work.kv_tile)),
        **kv.form.constants(out.shape[2]),
        cos_sin=cos_sin,
        rope_positions=kv.mrope.positions if kv.mrope else None,
        **norm_arguments(norm),
        items=work.narrow,
        ITEM_TILE=work.kv_tile,
        ROWS=work.narrow_rows,
        PREFETCH=prefetching,
        num_warps=8 if is_alone or needs_eight_warps(kv) else warps,
        num_stages=5 if is_alone and holds_two_tiles(kv) else 2,
    )
    merge_parts(out, work, all_narrow=True)


def _twin(
    qkv: Tensor,
    cos_sin: Tensor | None,
    norm: QKNorm | None,
    kv: LayerKV,
    batch: Batch,
    work: AttentionWork,
    out: Tensor,
) -> None:
    qkv = qkv.clone()
    if kv.mrope:
        kv = kv._replace(mrope=kv.mrope._replace(height_pairs=0, width_pairs=0))
    rope_and_store.twin(qkv, cos_sin, norm, batch, kv)
    paged_attention.twin(qkv, kv, batch, work, out)


decode_attention = Operation(_launch, _twin)
