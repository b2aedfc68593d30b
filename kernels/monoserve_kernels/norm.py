"""Adds a layer's output to the residual stream and normalises the sum."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl


@jit()
def _add_rms_norm(
    x: Pointer, residual: Pointer, weight: Pointer, eps: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, mask=inside, other=0.0).to(tl.float32)
    total = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    total += tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale
    tl.store(residual + at, total, mask=inside)
    tl.store(x + at, normed, mask=inside)


def _launch(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    tokens, width = x.shape
    block = power_of_2(width)
    _add_rms_norm[(tokens,)](x, residual, weight, eps, width, block, num_warps=min(max(block // 512, 1), 16))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In torch, over the last dimension of a float32 tensor."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _twin(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """In place on both [tokens, width] tensors: `residual` becomes the sum, and `x` its norm."""
    total = x.float() + residual
    residual.copy_(total)
    x.copy_(rms_norm(total, weight, eps))


add_rms_norm = Operation(_launch, _twin)
