"""The two ends of a sum over ranks: a rank's part of the embeddings, and the addition of a sum to the residual."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl

_BLOCK = 1024


@jit()
def _embed_slice(
    out: Pointer, weight: Pointer, tokens: Pointer, first: Value, count: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    place, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(tokens + place).to(tl.int64) - first
    values = tl.load(weight + row * WIDTH + column, mask=(column < WIDTH) & (row >= 0) & (row < count), other=0.0)
    tl.store(out + place * WIDTH + column, values, mask=column < WIDTH)


def _launch_embed(out: Tensor, weight: Tensor, tokens: Tensor, first: int) -> None:
    count, width = weight.shape
    sizes = {"first": first, "count": count, "WIDTH": width, "BLOCK": power_of_2(width)}
    launch(_embed_slice, (len(tokens),), out=out, weight=weight, tokens=tokens, **sizes, pdl=False)


def _embed_twin(out: Tensor, weight: Tensor, tokens: Tensor, first: int) -> None:
    """`weight` has the embeddings of the tokens from `first` on. Any other token gets zeros."""
    is_held = (tokens >= first) & (tokens < first + len(weight))
    out.zero_()[is_held] = weight[tokens[is_held] - first]


@jit("size")
def _add_onto(out: Pointer, x: Pointer, size: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    release_next()
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < size.to(tl.int64) * WIDTH
    wait_for_previous()
    tl.store(out + i, tl.load(out + i, mask=inside).to(tl.float32) + tl.load(x + i, mask=inside), mask=inside)


def _launch_add(out: Tensor, x: Tensor) -> None:
    launch(_add_onto, (ceil_div(out.numel(), _BLOCK),), out=out, x=x, size=len(out), WIDTH=out.shape[1], BLOCK=_BLOCK)


def _add_twin(out: Tensor, x: Tensor) -> None:
    """Both are contiguous matrices. Unlike torch's sum, the kernel lets the next one load its weights meanwhile."""
    out += x


embed_slice = Operation(_launch_embed, _embed_twin)
add_onto = Operation(_launch_add, _add_twin)
