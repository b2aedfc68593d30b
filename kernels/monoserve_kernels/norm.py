"""RMS norm."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl
from monoserve_kernels.projection import Norm


@jit()
def _rms_norm(x: Pointer, norm: Value, out: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    release_next()
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(norm.weight + column, mask=inside, other=0.0)
    wait_for_previous()
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + norm.eps) * gain, mask=inside)


def _launch(x: Tensor, norm: Norm, out: Tensor) -> None:
    tokens, width = x.shape
    block = power_of_2(width)
    launch(_rms_norm, (tokens,), x, norm, out, width, block, num_warps=min(max(block // 512, 1), 8))


def normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In torch, over the last dimension of a float32 tensor."""
    return torch.nn.functional.rms_norm(x, weight.shape, weight.float(), eps)


def _twin(x: Tensor, norm: Norm, out: Tensor) -> None:
    out.copy_(normalized(x.float(), *norm))


rms_norm = Operation(_launch, _twin)
