"""Normalises and rotates queries and keys, and writes keys and values into the KV pool."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.fp8 import as_stored, narrow, narrowed, reciprocal
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.products.norm import gain_of, normalized
from monoserve_kernels.state import Batch, pool_rows


class QKNorm(NamedTuple):
    query: Tensor  # [head size]
    key: Tensor
    eps: float
    offset: float = 0.0  # added to both weights


@jit("layer")
def _rope_and_store(
    qkv: Pointer,
    cos_sin: Pointer,
    positions: Pointer,
    kv_indices: Pointer,
    pool: Pointer,
    layer: Value,
    norm: Value,
    kv_scales: Pointer,
    LAYERS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """One program takes one token's KV head: GROUP queries, then the key and the value, as the rows of a tile."""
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
        inside = (row < GROUP + 2) & in_half
        is_query = row < GROUP
        head = tl.where(is_query, kv_head * GROUP + row, row * KV_HEADS + kv_head)
        source = qkv + (token * (GROUP + 2) * KV_HEADS + head) * DIM + column
        raw_low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        raw_high = tl.load(source + DIM // 2, mask=inside, other=0.0).to(tl.float32)
        low, high = raw_low, raw_high
        if norm is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + norm.eps)[:, None]
            low *= scale * _norm_weights(norm, column, in_half, is_query)
            high *= scale * _norm_weights(norm, column + DIM // 2, in_half, is_query)
        angles = cos_sin + position * DIM + column
        cos = tl.load(angles, mask=in_half, other=0.0)
        sin = tl.load(angles + DIM // 2, mask=in_half, other=0.0)
        new_low = tl.where(row <= GROUP, low * cos - high * sin, raw_low)
        new_high = tl.where(row <= GROUP, high * cos + low * sin, raw_high)
        tl.store(source, new_low, mask=inside & is_query)
        tl.store(source + DIM // 2, new_high, mask=inside & is_query)
        if kv_scales is not None:
            is_stored = (row >= GROUP) & (row < GROUP + 2)
            factor = reciprocal(tl.load(kv_scales + (row - GROUP) * KV_HEADS + kv_head, mask=is_stored, other=1.0))
            new_low *= factor
            new_high *= factor
        plane = ((kv_index // BLOCK_SIZE * LAYERS + layer) * 2 + row - GROUP) * KV_HEADS + kv_head
        target = pool + (plane * BLOCK_SIZE + kv_index % BLOCK_SIZE) * DIM + column
        tl.store(target, narrow(new_low, pool.dtype.element_ty), mask=inside & (row >= GROUP))
        tl.store(target + DIM // 2, narrow(new_high, pool.dtype.element_ty), mask=inside & (row >= GROUP))


@jit()
def _norm_weights(norm: Value, column: Value, inside: Value, is_query: Value) -> Value:
    query = tl.load(norm.query + column, mask=inside, other=0.0)
    key = tl.load(norm.key + column, mask=inside, other=0.0)
    return gain_of(tl.where(is_query, query, key), norm)


def _launch(
    qkv: Tensor,
    cos_sin: Tensor,
    norm: QKNorm | None,
    batch: Batch,
    pool: Tensor,
    layer: int,
    kv_scales: Tensor | None = None,
) -> None:
    _, layers, _, kv_heads, block_size, dim = pool.shape
    tokens, heads, _ = qkv.shape
    group = heads // kv_heads - 2
    # One warp: with more, a small tile is held twice, and one copy could be read after the other is written.
    launch(
        _rope_and_store,
        (tokens, kv_heads),
        *(qkv, cos_sin, batch.positions, batch.kv_indices, as_stored(pool), layer, norm, kv_scales),
        *(layers, kv_heads, block_size, dim, group, power_of_2(group + 2), power_of_2(dim // 2)),
        num_warps=1,
    )


def _twin(
    qkv: Tensor,
    cos_sin: Tensor,
    norm: QKNorm | None,
    batch: Batch,
    pool: Tensor,
    layer: int,
    kv_scales: Tensor | None = None,
) -> None:
    """Rotates the queries in place.

    qkv: [tokens, query heads + 2 * KV heads, head size]; there may be no query heads
    cos_sin: [positions, head size] float32, the cosines first
    pool: [blocks, layers, K/V, KV heads, block size, head size]
    kv_scales: [K/V, KV heads] float32, all positive. Keys and values are divided by these before they are stored
    """
    kv_heads, block_size, dim = pool.shape[3:]
    real, heads = (batch.kv_indices[: len(qkv)] >= 0).nonzero()[:, 0], qkv.shape[1] - 2 * kv_heads
    queries, keys, values = qkv[real].split([heads, kv_heads, kv_heads], dim=1)
    cos, sin = cos_sin[batch.positions[real], None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    queries = rotate(normalized(queries.float(), norm.query, norm.eps, norm.offset) if norm else queries)
    qkv[real, :heads] = queries.to(qkv.dtype)
    keys = rotate(normalized(keys.float(), norm.key, norm.eps, norm.offset) if norm else keys)
    kv_indices = batch.kv_indices[real]
    rows = pool_rows(pool, layer, kv_indices // block_size, kv_indices % block_size).flatten()
    exact = torch.cat([keys, values], dim=1)
    new = narrowed(exact if kv_scales is None else exact * kv_scales.reciprocal().view(-1, 1), pool.dtype)
    as_stored(pool).view(-1, dim).index_copy_(0, rows, as_stored(new).view(-1, dim))


rope_and_store = Operation(_launch, _twin)
