"""RMS norm."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.products.projection import Norm


class Join(NamedTuple):
    """Replaces the input x of a norm by own_norm(x) + other_norm(other)."""

    own_norm: Norm
    other: Tensor
    other_norm: Norm


@jit()
def gain_of(weights: Value, norm: Value) -> Value:
    """Returns the factors that a norm multiplies by, given the loaded values of its weight."""
    return weights.to(tl.float32) + norm.offset


@jit()
def _normalize(values: Value, weights: Value, norm: Value, WIDTH: tl.constexpr) -> Value:
    exact = values.to(tl.float32)
    return exact * tl.rsqrt(tl.sum(exact * exact) / WIDTH + norm.eps) * gain_of(weights, norm)


@jit()
def _rms_norm(
    x: Pointer,
    norm: Value,
    out: Pointer,
    factor: Pointer,
    join: Value,
    ADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    row = tl.program_id(0).to(tl.int64)
    at = row * STRIDE + column
    weights = tl.load(norm.weight + column, mask=inside, other=0.0)
    if join is not None:
        own_weights = tl.load(join.own_norm.weight + column, mask=inside, other=0.0)
        other_weights = tl.load(join.other_norm.weight + column, mask=inside, other=0.0)
    if factor is not None:
        scalar = tl.load(factor).to(tl.float32)
    wait_for_previous()
    values = tl.load(x + row * WIDTH + column, mask=inside, other=0.0)
    if ADDED:
        held = tl.load(out + at, mask=inside)
    if join is not None:
        other = tl.load(join.other + row * WIDTH + column, mask=inside, other=0.0)
        values = _normalize(values, own_weights, join.own_norm, WIDTH)
        values += _normalize(other, other_weights, join.other_norm, WIDTH)
    result = _normalize(values, weights, norm, WIDTH)
    if ADDED:
        result += held
    if factor is not None:
        result *= scalar
    tl.store(out + at, result, mask=inside)


def _launch(
    x: Tensor, norm: Norm, out: Tensor, added: bool = False, factor: Tensor | None = None, join: Join | None = None
) -> None:
    tokens, width = x.shape
    block = power_of_2(width)
    launch(
        _rms_norm,
        (tokens,),
        x=x,
        norm=norm,
        out=out,
        factor=factor,
        join=join,
        ADDED=added,
        STRIDE=out.stride(0),
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 8),
    )


def normalized(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Returns the RMS norm of a float32 tensor over its last dimension, computed in torch."""
    gain = weight.float() + offset if offset else weight.float()
    return torch.nn.functional.rms_norm(x, weight.shape, gain, eps)


def _twin(
    x: Tensor, norm: Norm, out: Tensor, added: bool = False, factor: Tensor | None = None, join: Join | None = None
) -> None:
    """Writes or adds the norm of `x` to `out`, which may be `x` itself or some columns of a wider matrix.

    `factor` has one element, which multiplies the whole result, after the sum.
    """
    values = x.float()
    if join:
        values = normalized(values, *join.own_norm) + normalized(join.other.float(), *join.other_norm)
    result = normalized(values, *norm)
    if added:
        result += out
    out.copy_(result if factor is None else result * factor)


rms_norm = Operation(_launch, _twin)
