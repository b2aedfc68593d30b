"""Normalises and rotates queries and keys, and writes keys and values into the KV pool."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.attention.layer_kv import LayerKV
from monoserve_kernels.fp8 import as_stored, narrow, narrowed, reciprocal
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.products.norm import gain_of, normalized
from monoserve_kernels.state import Batch


class QKNorm(NamedTuple):
    query: Tensor  # [head size]
    key: Tensor
    eps: float
    offset: float = 0.0  # added to both weights


@jit("first_row")
def _rope_and_store(
    qkv: Pointer,
    cos_sin: Pointer,
    positions: Pointer,
    kv_indices: Pointer,
    pool: Pointer,
    first_row: Value,
    norm: Value,
    kv_scales: Pointer,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    KV_PARTS: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    RANKS: tl.constexpr,
    RANK: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """One program takes one token's KV head: GROUP queries, then the key and the value, as the rows of a tile.

    A head is loaded as two halves, `low` and `high`, in which the two elements of a pair have the same column.
    """
    release_next()
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    kv_index = tl.load(kv_indices + token).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    wait_for_previous()
    if kv_index >= 0:
        row = tl.arange(0, HEADS_BLOCK)[:, None]
        column = tl.arange(0, HALF_BLOCK)[None, :]
        in_half = column < DIM // 2
        inside = (row < GROUP + (2 if KV_PARTS else 0)) & in_half
        turns, to_high = in_half, DIM // 2
        if PAIRS < DIM // 2:
            turns = column < PAIRS
        if DISTANCE < DIM // 2:  # the elements after the last pair are divided between the halves too
            to_high = tl.where(column < DISTANCE, DISTANCE, DIM // 2 - DISTANCE)
            column = tl.where(column < DISTANCE, column, column + DISTANCE)
        is_query = row < GROUP
        part = (tl.minimum(row, GROUP) if KV_PARTS == 1 else row) + GROUP * (QUERY_STEP - 1)
        head = tl.where(is_query, (kv_head * GROUP + row) * QUERY_STEP, part * KV_HEADS + kv_head)
        source = qkv + (token * (GROUP * QUERY_STEP + KV_PARTS) * KV_HEADS + head) * DIM + column
        raw_low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        raw_high = tl.load(source + to_high, mask=inside, other=0.0).to(tl.float32)
        low, high = raw_low, raw_high
        if norm is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + norm.eps)[:, None]
            low *= scale * _norm_weights(norm, column, in_half, is_query)
            high *= scale * _norm_weights(norm, column + to_high, in_half, is_query)
            if NORMS_VALUES:
                raw_low *= scale
                raw_high *= scale
        angles = cos_sin + position * (2 * PAIRS) + column
        cos = tl.load(angles, mask=turns, other=1.0 if PAIRS < DIM // 2 else 0.0)
        sin = tl.load(angles + PAIRS, mask=turns, other=0.0)
        new_low = tl.where(row <= GROUP, low * cos - high * sin, raw_low)
        new_high = tl.where(row <= GROUP, high * cos + low * sin, raw_high)
        tl.store(source, new_low, mask=inside & is_query)
        tl.store(source + to_high, new_high, mask=inside & is_query)
        if kv_scales is not None:
            is_stored = (row >= GROUP) & (row < GROUP + 2)
            factor = reciprocal(tl.load(kv_scales + (row - GROUP) * KV_HEADS + kv_head, mask=is_stored, other=1.0))
            new_low *= factor
            new_high *= factor
        block = kv_index // BLOCK_SIZE
        if RANKS > 1:
            inside &= block % RANKS == RANK
        key = block // RANKS * PAGE_STRIDE + first_row + kv_head * HEAD_STRIDE + kv_index % BLOCK_SIZE
        target = pool + (key + (row - GROUP) * VALUE_STRIDE) * DIM + column
        tl.store(target, narrow(new_low, pool.dtype.element_ty), mask=inside & (row >= GROUP))
        tl.store(target + to_high, narrow(new_high, pool.dtype.element_ty), mask=inside & (row >= GROUP))


@jit()
def _norm_weights(norm: Value, column: Value, inside: Value, is_query: Value) -> Value:
    query = tl.load(norm.query + column, mask=inside, other=0.0)
    key = tl.load(norm.key + column, mask=inside, other=0.0)
    return gain_of(tl.where(is_query, query, key), norm)


def _launch(qkv: Tensor, cos_sin: Tensor, norm: QKNorm | None, batch: Batch, kv: LayerKV) -> None:
    (tokens, heads, dim), kv_heads = qkv.shape, kv.layout.kv_heads
    group = (heads // kv_heads - kv.form.kv_parts) // kv.form.query_step
    rows, columns = power_of_2(group + 2 * bool(kv.form.kv_parts)), power_of_2(dim // 2)
    launch(
        _rope_and_store,
        (tokens, kv_heads),
        qkv=qkv,
        cos_sin=cos_sin,
        positions=batch.positions,
        kv_indices=kv.indices,
        pool=as_stored(kv.pool),
        first_row=kv.first_row,
        norm=norm,
        kv_scales=kv.scales,
        **kv.layout.constants,
        DIM=dim,
        GROUP=group,
        **kv.form.constants(dim),
        RANKS=kv.interleave.ranks,
        RANK=kv.interleave.rank,
        HEADS_BLOCK=rows,
        HALF_BLOCK=columns,
        # Several warps would hold a small tile twice, and one copy could be read after the other is written.
        num_warps=min(max(rows * columns // 1024, 1), 8) if dim > 128 else 1,
    )


def _twin(qkv: Tensor, cos_sin: Tensor, norm: QKNorm | None, batch: Batch, kv: LayerKV) -> None:
    """Rotates the queries in place, and stores the rotated keys and the values.

    qkv: [tokens, heads, head size], in `kv.form`; there may be no query heads
    cos_sin: [positions, 2 * pairs] float32, the cosines first
    """
    kv_heads, block_size, form = kv.layout.kv_heads, kv.layout.block_size, kv.form
    real, all_queries = (kv.indices[: len(qkv)] >= 0).nonzero()[:, 0], form.queries(qkv, kv_heads)
    cos, sin = cos_sin[batch.positions[real], None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        pairs, distance = cos.shape[-1], form.distance or x.shape[-1] // 2
        low, between, high, rest = x.tensor_split([pairs, distance, distance + pairs], dim=-1)
        return torch.cat([low * cos - high * sin, between, high * cos + low * sin, rest], dim=-1)

    queries = all_queries[real]
    queries = rotate(normalized(queries.float(), norm.query, norm.eps, norm.offset) if norm else queries)
    all_queries[real] = queries.to(qkv.dtype)
    if not form.kv_parts:
        return
    given = qkv[real, -form.kv_parts * kv_heads :]
    keys, values = given[:, :kv_heads], given[:, -kv_heads:]
    if norm and form.norms_values:
        values = torch.nn.functional.rms_norm(values.float(), values.shape[-1:], eps=norm.eps)
    keys = rotate(normalized(keys.float(), norm.key, norm.eps, norm.offset) if norm else keys)
    exact, indices, (ranks, rank) = torch.cat([keys, values], dim=1), kv.indices[real], kv.interleave
    if ranks > 1:
        is_held = indices // block_size % ranks == rank
        exact, indices = exact[is_held], indices[is_held]
    rows = kv.rows_of(indices // (ranks * block_size), indices % block_size).flatten()
    new = narrowed(exact if kv.scales is None else exact * kv.scales.reciprocal().view(-1, 1), kv.pool.dtype)
    as_stored(kv.pool).index_copy_(0, rows, as_stored(new).flatten(0, 1))


rope_and_store = Operation(_launch, _twin)
