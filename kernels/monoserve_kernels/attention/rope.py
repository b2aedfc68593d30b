"""Normalises and rotates queries and keys, and writes keys and values into the KV pool."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.attention.layer_kv import LayerKV, MRope
from monoserve_kernels.fp8 import as_stored, narrow, narrowed, reciprocal
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.products.norm import gain_of, normalized
from monoserve_kernels.state import Batch


class QKNorm(NamedTuple):
    query: Tensor | None  # [head size]. None in both stands for weights of zero, which leaves the offset as the gain
    key: Tensor | None
    eps: float
    offset: float = 0.0  # added to both weights


class _NormScalars(NamedTuple):
    eps: float
    offset: float


def norm_arguments(norm: QKNorm | None) -> dict[str, Any]:
    """Returns the norm as keywords of a launch. Triton cannot compile a tuple that holds None."""
    if norm is None:
        return dict.fromkeys(["query_weights", "key_weights", "norm"])
    return {"query_weights": norm.query, "key_weights": norm.key, "norm": _NormScalars(norm.eps, norm.offset)}


@jit("first_row")
def _rope_and_store(
    qkv: Pointer,
    cos_sin: Pointer,
    positions: Pointer,
    kv_indices: Pointer,
    pool: Pointer,
    first_row: Value,
    query_weights: Pointer,
    key_weights: Pointer,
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
    AXES: tl.constexpr,  # of M-RoPE: the stride of `positions`, and the pairs of the height and of the width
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
    if AXES is not None:
        height = tl.load(positions + AXES[0] + token).to(tl.int64)
        width = tl.load(positions + 2 * AXES[0] + token).to(tl.int64)
    wait_for_previous()
    if kv_index >= 0:
        row = tl.arange(0, HEADS_BLOCK)[:, None]
        column = tl.arange(0, HALF_BLOCK)[None, :]
        in_half = column < DIM // 2
        inside = (row < GROUP + (2 if KV_PARTS else 0)) & in_half
        turns, to_high = in_half, DIM // 2
        if PAIRS < DIM // 2:
            turns = column < PAIRS
        if DISTANCE == 1:
            pair, column, to_high = column, 2 * column, 1
        elif DISTANCE < DIM // 2:  # the elements after the last pair are divided between the halves too
            to_high = tl.where(column < DISTANCE, DISTANCE, DIM // 2 - DISTANCE)
            column = tl.where(column < DISTANCE, column, column + DISTANCE)
        if DISTANCE > 1:
            pair = column
        is_query = row < GROUP
        part = (tl.minimum(row, GROUP) if KV_PARTS == 1 else row) + GROUP * (QUERY_STEP - 1)
        head = tl.where(is_query, (kv_head * GROUP + row) * QUERY_STEP, part * KV_HEADS + kv_head)
        source = qkv + (token * (GROUP * QUERY_STEP + KV_PARTS) * KV_HEADS + head) * DIM + column
        raw_low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        raw_high = tl.load(source + to_high, mask=inside, other=0.0).to(tl.float32)
        low, high = raw_low, raw_high
        if norm is not None:
            scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + norm.eps)[:, None]
            low *= scale * _gains(query_weights, key_weights, norm, column, in_half, is_query)
            high *= scale * _gains(query_weights, key_weights, norm, column + to_high, in_half, is_query)
            if NORMS_VALUES:
                raw_low *= scale
                raw_high *= scale
        if cos_sin is None:
            cos, sin = 1.0, 0.0
        else:
            angles = cos_sin + position * (2 * PAIRS) + pair
            cos, sin = _load_angles(angles, turns, PAIRS, DIM)
            if AXES is not None:  # whole rows load in vectors, which one row that is gathered from three would not
                for axis in tl.static_range(1, 3):
                    further = ((height if axis == 1 else width) - position) * (2 * PAIRS)
                    own_cos, own_sin = _load_angles(angles + further, turns, PAIRS, DIM)
                    is_own = (pair % 3 == axis) & (pair < 3 * AXES[axis])
                    cos, sin = tl.where(is_own, own_cos, cos), tl.where(is_own, own_sin, sin)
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
def _load_angles(at: Pointer, turns: Value, PAIRS: tl.constexpr, DIM: tl.constexpr) -> Value:
    cos = tl.load(at, mask=turns, other=1.0 if PAIRS < DIM // 2 else 0.0)
    return cos, tl.load(at + PAIRS, mask=turns, other=0.0)


@jit()
def _gains(of_queries: Pointer, of_keys: Pointer, norm: Value, column: Value, inside: Value, is_query: Value) -> Value:
    if of_queries is None:
        gain = norm.offset
    else:
        query = tl.load(of_queries + column, mask=inside, other=0.0)
        key = tl.load(of_keys + column, mask=inside, other=0.0)
        gain = gain_of(tl.where(is_query, query, key), norm)
    return gain


def _launch(qkv: Tensor, cos_sin: Tensor | None, norm: QKNorm | None, batch: Batch, kv: LayerKV) -> None:
    (tokens, heads, dim), kv_heads = qkv.shape, kv.layout.kv_heads
    group = (heads // kv_heads - kv.form.kv_parts) // kv.form.query_step
    rows, columns = power_of_2(group + 2 * bool(kv.form.kv_parts)), power_of_2(dim // 2)
    launch(
        _rope_and_store,
        (tokens, kv_heads),
        qkv=qkv,
        cos_sin=cos_sin,
        positions=kv.mrope.positions if kv.mrope else batch.positions,
        kv_indices=kv.indices,
        pool=as_stored(kv.pool),
        first_row=kv.first_row,
        **norm_arguments(norm),
        kv_scales=kv.scales,
        **kv.layout.constants,
        DIM=dim,
        GROUP=group,
        **kv.form.constants(dim),
        RANKS=kv.interleave.ranks,
        RANK=kv.interleave.rank,
        AXES=(kv.mrope.positions.stride(0), *kv.mrope[1:]) if kv.mrope else None,
        HEADS_BLOCK=rows,
        HALF_BLOCK=columns,
        # Several warps would hold a small tile twice, and one copy could be read after the other is written.
        num_warps=min(max(rows * columns // 1024, 1), 8) if dim > 128 else 1,
    )


def _angles_of(tokens: Tensor, cos_sin: Tensor, batch: Batch, mrope: MRope | None) -> Tensor:
    """Returns a row like those of `cos_sin` for each of these tokens of the batch."""
    if not mrope:
        return cos_sin[batch.positions[tokens]]
    angles, height, width = torch.unflatten(cos_sin[mrope.positions[:, tokens]], 2, (2, -1)).unbind()
    for first, own, pairs in (1, height, mrope.height_pairs), (2, width, mrope.width_pairs):
        angles[..., first : 3 * pairs : 3] = own[..., first : 3 * pairs : 3]
    return angles.flatten(1)


def _twin(qkv: Tensor, cos_sin: Tensor | None, norm: QKNorm | None, batch: Batch, kv: LayerKV) -> None:
    """Rotates the queries in place, and stores the rotated keys and the values.

    qkv: [tokens, heads, head size], in `kv.form`; there may be no query heads
    cos_sin: [positions, 2 * pairs] float32, the cosines first; None for a layer without rope
    """
    kv_heads, block_size, form = kv.layout.kv_heads, kv.layout.block_size, kv.form
    real, all_queries = (kv.indices[: len(qkv)] >= 0).nonzero()[:, 0], form.queries(qkv, kv_heads)
    angles = None if cos_sin is None else _angles_of(real, cos_sin, batch, kv.mrope)

    def turned(heads: Tensor, weight: Tensor | None) -> Tensor:
        x = heads.to(torch.float32, copy=True)
        if norm:
            x = normalized(x, x.new_zeros(x.shape[-1]) if weight is None else weight, norm.eps, norm.offset)
        if angles is not None:
            cos, sin = angles[:, None].chunk(2, dim=-1)
            pairs, distance = cos.shape[-1], form.distance or x.shape[-1] // 2
            step = 2 if distance == 1 else 1
            low, high = (x[..., first : first + step * pairs : step] for first in (0, distance))
            low[:], high[:] = low * cos - high * sin, high * cos + low * sin
        return x

    all_queries[real] = turned(all_queries[real], norm.query if norm else None).to(qkv.dtype)
    if not form.kv_parts:
        return
    given = qkv[real, -form.kv_parts * kv_heads :]
    keys, values = given[:, :kv_heads], given[:, -kv_heads:]
    if norm and form.norms_values:
        values = torch.nn.functional.rms_norm(values.float(), values.shape[-1:], eps=norm.eps)
    keys = turned(keys, norm.key if norm else None)
    exact, indices, (ranks, rank) = torch.cat([keys, values], dim=1), kv.indices[real], kv.interleave
    if ranks > 1:
        is_held = indices // block_size % ranks == rank
        exact, indices = exact[is_held], indices[is_held]
    rows = kv.rows_of(indices // (ranks * block_size), indices % block_size).flatten()
    new = narrowed(exact if kv.scales is None else exact * kv.scales.reciprocal().view(-1, 1), kv.pool.dtype)
    as_stored(kv.pool).index_copy_(0, rows, as_stored(new).flatten(0, 1))


rope_and_store = Operation(_launch, _twin)
