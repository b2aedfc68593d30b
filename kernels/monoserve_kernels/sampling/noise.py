"""Computes Gumbel noise from seed, position and token alone, so sampling has no state and a CPU draws the same."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.operation import Value, jit, tl


@jit()
def _mix(x: Value) -> Value:
    """Hashes 32 bits, with a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@jit()
def gumbel(seed_low: Value, seed_high: Value, position: Value, tokens: Value) -> Value:
    inner = _mix(_mix(seed_low.to(tl.uint32) + 0x3C6EF372) + position.to(tl.uint32))
    outer = _mix(_mix(seed_high.to(tl.uint32) ^ inner) + seed_low.to(tl.uint32))
    bits = _mix(_mix(tokens.to(tl.uint32) ^ inner) + outer)
    # Small draws win, and 1 - u would round away their digits, so they use a series. u = 1 would give -inf.
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -tl.log(tl.where(u < 0.02, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


def _mix_twin(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ (x >> 15)


def gumbel_twin(seed_low: Tensor, seed_high: Tensor, position: int, tokens: Tensor) -> Tensor:
    inner = _mix_twin(_mix_twin(seed_low.long() + 0x3C6EF372) + position)
    outer = _mix_twin(_mix_twin(seed_high.long() ^ inner) + seed_low.long())
    bits = _mix_twin(_mix_twin(tokens.long() ^ inner) + outer)
    u = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-u))
