"""A projection of one token or a few, which is bound by reading the weights.

A program loads all of its weights into registers before it waits for its inputs, so memory stays busy between kernels.
FP8 weights are widened, and meet inputs that have not been rounded.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.fp8 import BLOCK
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.products.activation import gated
from monoserve_kernels.products.norm import gain_of
from monoserve_kernels.products.projection import Projection
from monoserve_kernels.products.tiles import Slab


@jit()
def load_slab(weight: Pointer, scales: Pointer, first: Value, row: Value, column: Value, SHAPE: tl.constexpr) -> Value:
    """Rows that lie in one block with the `first`, and their scales. SHAPE is the inputs, and the block's side or 0."""
    INPUTS: tl.constexpr = SHAPE[0]
    SIDE: tl.constexpr = SHAPE[1]
    COLUMNS: tl.constexpr = column.shape[1]
    at = weight + row[:, None].to(tl.int64) * INPUTS + column
    if scales is None:
        slab: Value = (tl.load(at, mask=column < INPUTS, other=0.0, eviction_policy="evict_first"),)
    else:
        # Eight to a thread, as the inputs are, or those would have to change hands through shared memory.
        values = tl.load(tl.max_contiguous(at, [1, 8]), mask=column < INPUTS, other=0.0, eviction_policy="evict_first")
        if SIDE:
            block = tl.arange(0, COLUMNS // SIDE)
            by_block = tl.load(scales + first // SIDE * (INPUTS // SIDE) + block, mask=block < INPUTS // SIDE, other=0)
            slab = (values, tl.broadcast_to(by_block[None, :, None], [1, COLUMNS // SIDE, SIDE]).reshape(1, COLUMNS))
        else:
            slab = (values, tl.load(scales + row))
    return slab


@jit()
def products(slab: Value, vector: Value) -> Value:
    """Element by element."""
    if len(slab) == 1:
        result = slab[0] * vector
    elif len(slab[1].shape) == 2:
        result = slab[0].to(tl.float32) * (vector * slab[1])
    else:
        result = slab[0].to(tl.float32) * vector * slab[1][:, None]
    return result


@jit()
def multiply(slab: Value, vector: Value) -> Value:
    if len(slab) == 2 and len(slab[1].shape) == 1:
        result = tl.sum(slab[0].to(tl.float32) * vector, 1) * slab[1]
    else:
        result = tl.sum(products(slab, vector), 1)
    return result


@jit("count")
def _matvec(
    x: Pointer,
    weight: Pointer,
    scales: Pointer,
    bias: Pointer,
    norm: Value,
    out: Pointer,
    count: Value,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    GATE: tl.constexpr,
    ADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    release_next()
    first = tl.program_id(0) * ROWS
    row = first + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    real = row < OUTPUTS
    row = tl.minimum(row, OUTPUTS - 1)
    inside = column < INPUTS
    slab = load_slab(weight, scales, first, row, column, (INPUTS, SIDE))
    if GATE is not None:
        up_slab = load_slab(weight, scales, OUTPUTS + first, OUTPUTS + row, column, (INPUTS, SIDE))
    if norm is not None:
        norm_weights = tl.load(norm.weight + column, mask=inside, other=0.0)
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
            vector *= gain_of(norm_weights, norm)
        result = multiply(slab, vector) * scale
        if bias is not None:
            result += tl.load(bias + row)
        if GATE is not None:
            up = multiply(up_slab, vector) * scale
            if bias is not None:
                up += tl.load(bias + OUTPUTS + row)
            result = gated(result, up, GATE)
        if ADDED:
            result += held
        tl.store(target, result, mask=real & (token < count))


def matvec(x: Tensor, projection: Projection, out: Tensor, slab: Slab) -> None:
    (count, inputs), outputs = x.shape, out.shape[1]
    columns = power_of_2(inputs)
    rows, warps = slab.fit(columns * (2 if projection.gate else 1))
    launch(
        _matvec,
        (ceil_div(outputs, rows),),
        *(x, projection.weight, projection.scales, projection.bias, projection.norm, out, count),
        *(inputs, outputs, BLOCK * projection.is_blocked, projection.gate, projection.added),
        *(power_of_2(count), rows, columns),
        num_warps=warps,
    )
