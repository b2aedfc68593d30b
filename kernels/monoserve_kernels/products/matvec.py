"""Projects one token or a few. The time goes into reading the weights.

With PDL, a program loads all of its weights into registers before it waits for its inputs, so the memory bus stays busy
between kernels. FP8 weights are widened, and the inputs are not rounded.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.fp8 import BLOCK
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.products.activation import gated
from monoserve_kernels.products.norm import gain_of
from monoserve_kernels.products.projection import Projection, Slab

_MOST_TOKENS = 4  # of a program. More tokens go to other programs, which read the same weights again


@jit()
def load_slab(weight: Value, first: Value, row: Value, column: Value, LAYOUT: tl.constexpr) -> Value:
    """Loads whole rows from a matrix's tensors, with their scales. The rows must lie in the same block as row `first`.

    LAYOUT is the format's name, the number of inputs, and the side of an FP8 block.
    """
    FORMAT: tl.constexpr = LAYOUT[0]
    INPUTS: tl.constexpr = LAYOUT[1]
    SIDE: tl.constexpr = LAYOUT[2]
    COLUMNS: tl.constexpr = column.shape[1]
    at = weight[0] + row[:, None].to(tl.int64) * INPUTS + column
    if FORMAT == "dense":
        slab: Value = (tl.load(at, mask=column < INPUTS, other=0.0, eviction_policy="evict_first"),)
    else:
        # Each thread takes eight weights, as it does inputs. Otherwise the inputs would pass through shared memory.
        values = tl.load(tl.max_contiguous(at, [1, 8]), mask=column < INPUTS, other=0.0, eviction_policy="evict_first")
        scales = weight[1]
        if FORMAT == "fp8_blocks":
            block = tl.arange(0, COLUMNS // SIDE)
            by_block = tl.load(scales + first // SIDE * (INPUTS // SIDE) + block, mask=block < INPUTS // SIDE, other=0)
            slab = (values, tl.broadcast_to(by_block[None, :, None], [1, COLUMNS // SIDE, SIDE]).reshape(1, COLUMNS))
        else:
            slab = (values, tl.load(scales + row))
    return slab


@jit()
def products(slab: Value, vector: Value, FORMAT: tl.constexpr) -> Value:
    """Multiplies each row of a slab by the vector, element by element."""
    if FORMAT == "dense":
        result = slab[0] * vector
    elif FORMAT == "fp8_blocks":
        result = slab[0].to(tl.float32) * (vector * slab[1])
    else:
        result = slab[0].to(tl.float32) * vector * slab[1][:, None]
    return result


@jit()
def multiply(slab: Value, vector: Value, FORMAT: tl.constexpr) -> Value:
    """Returns the dot product of each row of a slab with the vector."""
    if FORMAT == "fp8_rows":
        result = tl.sum(slab[0].to(tl.float32) * vector, 1) * slab[1]
    else:
        result = tl.sum(products(slab, vector, FORMAT), 1)
    return result


@jit("count")
def _matvec(
    x: Pointer,
    weight: Value,
    bias: Pointer,
    norm: Value,
    out: Pointer,
    count: Value,
    FORMAT: tl.constexpr,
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
    skipped = tl.program_id(1).to(tl.int64) * TOKENS
    x, out, count = x + skipped * INPUTS, out + skipped * OUTPUTS, count - skipped
    first = tl.program_id(0) * ROWS
    row = first + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    real = row < OUTPUTS
    row = tl.minimum(row, OUTPUTS - 1)
    inside = column < INPUTS
    slab = load_slab(weight, first, row, column, (FORMAT, INPUTS, SIDE))
    if GATE is not None:
        up_slab = load_slab(weight, OUTPUTS + first, OUTPUTS + row, column, (FORMAT, INPUTS, SIDE))
    if norm is not None:
        norm_weights = tl.load(norm.weight + column, mask=inside, other=0.0)
    if bias is not None:  # after the sums, each program would wait for memory once more
        biases = tl.load(bias + row)
        if GATE is not None:
            up_biases = tl.load(bias + OUTPUTS + row)
    wait_for_previous()

    vectors: Value = ()
    for token in tl.static_range(TOKENS):  # issue every load before the first sum blocks the program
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
        result = multiply(slab, vector, FORMAT) * scale
        if bias is not None:
            result += biases
        if GATE is not None:
            up = multiply(up_slab, vector, FORMAT) * scale
            if bias is not None:
                up += up_biases
            result = gated(result, up, GATE)
        if ADDED:
            result += held
        tl.store(target, result, mask=real & (token < count))


def matvec(x: Tensor, projection: Projection, out: Tensor, slab: Slab) -> None:
    (count, inputs), outputs = x.shape, out.shape[1]
    rows, warps = slab.fit(2 if projection.gate else 1, inputs)
    tokens = min(power_of_2(count), _MOST_TOKENS)
    launch(
        _matvec,
        (ceil_div(outputs, rows), ceil_div(count, tokens)),
        x=x,
        weight=projection.weight.tensors,
        bias=projection.bias,
        norm=projection.norm,
        out=out,
        count=count,
        FORMAT=projection.weight.format.name,
        INPUTS=inputs,
        OUTPUTS=outputs,
        SIDE=BLOCK,
        GATE=projection.gate,
        ADDED=projection.added,
        TOKENS=tokens,
        ROWS=rows,
        COLUMNS=power_of_2(inputs),
        num_warps=warps,
    )
