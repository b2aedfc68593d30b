"""Rotates queries and keys in place, by angles that are given for each row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl


class HeadNorms(NamedTuple):
    """RMS norms of each head, before the rotation. The values have one too, without a weight."""

    weights: Tensor  # [2 * head size], for the queries and then the keys
    eps: float


@jit()
def _rotate(
    qkv: Pointer,
    turns: Pointer,
    norms: Value,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DISTANCE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    RUN_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
) -> None:
    release_next()
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head = tl.arange(0, HEAD_BLOCK)[:, None, None]
    run, pair = tl.arange(0, RUN_BLOCK)[None, :, None], tl.arange(0, PAIR_BLOCK)[None, None, :]
    column, is_pair = run * 2 * DISTANCE + pair, (run < SIZE // 2 // DISTANCE) & (pair < DISTANCE)
    at, inside = qkv + ((row * 3 + part) * HEADS + head) * SIZE + column, is_pair & (head < HEADS)
    wait_for_previous()
    first = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(at + DISTANCE, mask=inside, other=0.0).to(tl.float32)
    is_turned = is_pair & (part < 2)
    cos = tl.load(turns + row * SIZE + run * DISTANCE + pair, mask=is_turned, other=1.0)
    sin = tl.load(turns + row * SIZE + SIZE // 2 + run * DISTANCE + pair, mask=is_turned, other=0.0)
    if norms is not None:
        factor = tl.rsqrt(tl.sum(tl.sum(first * first + second * second, 2), 1) / SIZE + norms.eps)[:, None, None]
        first *= factor * tl.load(norms.weights + part * SIZE + column, mask=is_turned, other=1.0)
        second *= factor * tl.load(norms.weights + part * SIZE + column + DISTANCE, mask=is_turned, other=1.0)
    tl.debug_barrier()  # several warps may hold copies of a narrow row, and all must read before any writes
    tl.store(at, first * cos - second * sin, mask=inside)
    tl.store(at + DISTANCE, second * cos + first * sin, mask=inside)


def _launch(qkv: Tensor, turns: Tensor, distance: int, norms: HeadNorms | None = None) -> None:
    rows, _, heads, size = qkv.shape
    launch(
        _rotate,
        (rows, 3 if norms else 2),
        qkv=qkv,
        turns=turns,
        norms=norms,
        HEADS=heads,
        SIZE=size,
        DISTANCE=distance,
        HEAD_BLOCK=power_of_2(heads),
        RUN_BLOCK=power_of_2(size // 2 // distance),
        PAIR_BLOCK=power_of_2(distance),
        num_warps=8,
    )


def _twin(qkv: Tensor, turns: Tensor, distance: int, norms: HeadNorms | None = None) -> None:
    """`qkv` is [rows, 3, heads, size], and `turns` is float32 [rows, 2, size / 2]: each pair's cosine, and its sine.

    The two values of a pair lie `distance` apart, so a head consists of runs of twice that length.
    """
    size, queries_and_keys = qkv.shape[3], qkv[:, :2].float()
    if norms:
        qkv[:, 2] = torch.nn.functional.rms_norm(qkv[:, 2].float(), [size], eps=norms.eps)
        gains = norms.weights.view(2, 1, size)
        queries_and_keys = torch.nn.functional.rms_norm(queries_and_keys, [size], eps=norms.eps) * gains
    first, second = queries_and_keys.unflatten(3, (-1, 2, distance)).unbind(4)
    cos, sin = turns.view(len(qkv), 2, 1, 1, -1, distance).unbind(1)
    qkv[:, :2] = torch.stack([first * cos - second * sin, second * cos + first * sin], 4).flatten(3)


rotate_heads = Operation(_launch, _twin)
