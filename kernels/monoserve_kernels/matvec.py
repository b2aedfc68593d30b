"""A projection of one token or a few, which is bound by reading the weights.

A program loads all of its weights into registers before it waits for its inputs, so memory stays busy between kernels.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.projection import Projection
from monoserve_kernels.tiles import Slab


@jit("count")
def _matvec(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    norm: Value,
    out: Pointer,
    count: Value,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    release_next()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    real = row < OUTPUTS
    row = tl.minimum(row, OUTPUTS - 1)
    inside = column < INPUTS
    at = weight + row[:, None].to(tl.int64) * INPUTS + column
    slab = tl.load(at, mask=inside, other=0.0, eviction_policy="evict_first")
    if GATED:
        up_slab = tl.load(at + OUTPUTS * INPUTS, mask=inside, other=0.0, eviction_policy="evict_first")
    if norm is not None:
        gain = tl.load(norm.weight + column, mask=inside, other=0.0)
    wait_for_previous()

    vectors: Value = ()
    for token in tl.static_range(TOKENS):  # every load is under way before the first sum holds up the program
        vectors += (tl.load(x + token * INPUTS + column, mask=inside & (token < count), other=0.0),)
    for token in tl.static_range(TOKENS):
        target = out + token * OUTPUTS + row
        if ADDED:
            held = tl.load(target, mask=token < count)
        vector = vectors[token].to(tl.float32)
        scale = 1.0
        if norm is not None:
            scale = tl.rsqrt(tl.sum(vector * vector, 1) / INPUTS + norm.eps)
            vector *= gain
        result = tl.sum(slab * vector, 1) * scale
        if bias is not None:
            result += tl.load(bias + row)
        if GATED:
            up = tl.sum(up_slab * vector, 1) * scale
            if bias is not None:
                up += tl.load(bias + OUTPUTS + row)
            result *= tl.sigmoid(result) * up
        if ADDED:
            result += held
        tl.store(target, result, mask=real & (token < count))


def matvec(x: Tensor, projection: Projection, out: Tensor, slab: Slab) -> None:
    (count, inputs), outputs = x.shape, out.shape[1]
    columns = power_of_2(inputs)
    per_row = columns * (1 + projection.gated)
    rows = min(max(slab.weights // per_row, 1), 16)
    launch(
        _matvec,
        (ceil_div(outputs, rows),),
        *(x, projection.weight, projection.bias, projection.norm, out, count),
        *(inputs, outputs, projection.gated, projection.added, power_of_2(count), rows, columns),
        num_warps=min(slab.warps * ceil_div(per_row, slab.weights), 16),
    )
