"""Runs the experts of one token or a few as matrix-vector products, without the experts' lists of pairs.

The first kernel computes the gated up projections. The second computes the down projections and their weighted sum. The
first kernel releases the second only after its own PDL wait. The routing is complete by then, so the second kernel can
load its weights before it waits.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.formats.packed import Packed
from monoserve_kernels.fp8 import BLOCK
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.pairs import Routing
from monoserve_kernels.products.activation import gated
from monoserve_kernels.products.matvec import load_slab, multiply, products
from monoserve_kernels.products.norm import gain_of
from monoserve_kernels.products.projection import LONGEST_SLAB_ROW, Projection

_MOST_TOKENS = 2


@jit()
def _experts_up(
    x: Pointer,
    norm: Value,
    weight: Value,
    bias: Pointer,
    chosen: Pointer,
    shares: Pointer,  # None unless they multiply the inputs
    out: Pointer,
    FORMAT: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pair, column = tl.program_id(1), tl.arange(0, COLUMNS)[None, :]
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    wait_for_previous()
    release_next()
    expert = tl.load(chosen + pair)
    if expert >= 0:
        first = expert * 2 * OUTPUTS + tl.program_id(0) * ROWS
        rows = expert * 2 * OUTPUTS + tl.minimum(row, OUTPUTS - 1)
        slab = load_slab(weight, first, rows, column, (FORMAT, INPUTS, SIDE))
        up_slab = load_slab(weight, first + OUTPUTS, rows + OUTPUTS, column, (FORMAT, INPUTS, SIDE))
        if bias is not None:  # loaded before the first sum blocks the program
            biases = tl.load(bias + rows), tl.load(bias + rows + OUTPUTS)
        vector = tl.load(x + pair // TOP_K * INPUTS + column, mask=column < INPUTS, other=0.0).to(tl.float32)
        gain = gain_of(tl.load(norm.weight + column, mask=column < INPUTS, other=0.0), norm)
        scale = tl.rsqrt(tl.sum(vector * vector, 1) / INPUTS + norm.eps)
        if shares is not None:
            scale *= tl.load(shares + pair)
        vector *= gain
        gate, up = multiply(slab, vector, FORMAT) * scale, multiply(up_slab, vector, FORMAT) * scale
        if bias is not None:
            gate, up = gate + biases[0], up + biases[1]
        result = gated(gate, up, GATE)
        tl.store(out + pair * OUTPUTS + row, result, mask=row < OUTPUTS)


@jit()
def _experts_down(
    x: Pointer,
    weight: Value,
    bias: Pointer,
    routing: Routing,
    out: Pointer,
    ADDED: tl.constexpr,
    WEIGHS: tl.constexpr,
    FORMAT: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program computes the same few rows of all the experts that one token chose."""
    release_next()
    token, first, column = tl.program_id(1), tl.program_id(0) * ROWS, tl.arange(0, COLUMNS)[None, :]
    row, pair = first + tl.arange(0, ROWS), token * TOP_K
    starts: Value = ()
    shares: Value = ()
    for i in tl.static_range(TOP_K):
        starts += (tl.load(routing.chosen + pair + i) * OUTPUTS,)
        shares += (tl.load(routing.shares + pair + i) if WEIGHS else tl.full([], 1.0, tl.float32),)
    if starts[0] >= 0:
        slabs: Value = ()
        for i in tl.static_range(TOP_K):
            rows = starts[i] + tl.minimum(row, OUTPUTS - 1)
            slabs += (load_slab(weight, starts[i] + first, rows, column, (FORMAT, INPUTS, SIDE)),)
        if bias is not None:
            mixed_bias = tl.zeros([ROWS], tl.float32)
            for i in tl.static_range(TOP_K):
                mixed_bias += tl.load(bias + starts[i] + row, mask=row < OUTPUTS) * shares[i]
        wait_for_previous()
        held = tl.load(out + token * OUTPUTS + row, mask=row < OUTPUTS) if ADDED else 0.0
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for i in tl.static_range(TOP_K):
            vector = tl.load(x + (pair + i) * INPUTS + column, mask=column < INPUTS, other=0.0)
            total += products(slabs[i], vector * shares[i], FORMAT)
        if bias is not None:
            held += mixed_bias
        tl.store(out + token * OUTPUTS + row, held + tl.sum(total, 1), mask=row < OUTPUTS)
    else:
        wait_for_previous()


def suits_expert_matvec(x: Tensor, top_k: int, up: Projection, down: Projection, on_inputs: bool) -> bool:
    """Returns whether `expert_matvec` should run. Each token reads its own experts, so tokens must rarely share one."""
    # The packed kernel needs a 16-bit type, weighs results, and knows a sum by its several experts, with a warp each.
    suits_packed = x.itemsize == 2 and not on_inputs and 1 < top_k <= 16
    if not suits_packed and any(isinstance(each.weight.format, Packed) for each in (up, down)):
        return False
    experts, rows, inputs = up.weight.shape
    count, longest = power_of_2(len(x)), max(2 * inputs, power_of_2(top_k) * power_of_2(rows // 2))
    return (count == 1 or (count <= _MOST_TOKENS and 2 * count * top_k <= experts)) and longest <= LONGEST_SLAB_ROW


def expert_matvec(
    x: Tensor, up: Projection, down: Projection, routing: Routing, between: Tensor, out: Tensor, on_inputs: bool
) -> None:
    """`on_inputs` is that of the `Weighing`."""
    between = between[: len(x) * routing.chosen.shape[1]]
    for inputs, projection, into, launcher in (x, up, between, _launch_up), (between, down, out, _launch_down):
        if isinstance(held := projection.weight.format, Packed):
            held.project_chosen(inputs, projection, into, routing)
        else:
            launcher(inputs, projection, into, routing, on_inputs)


def _launch_up(x: Tensor, up: Projection, between: Tensor, routing: Routing, on_inputs: bool) -> None:
    (count, hidden), inner, top_k = x.shape, between.shape[1], routing.chosen.shape[1]
    rows, warps = up.weight.format.expert_slabs[0].fit(2, hidden)
    launch(
        _experts_up,
        (ceil_div(inner, rows), count * top_k),
        x=x,
        norm=up.norm,
        weight=up.weight.tensors,
        bias=up.bias,
        chosen=routing.chosen,
        shares=routing.shares if on_inputs else None,
        out=between,
        FORMAT=up.weight.format.name,
        TOP_K=top_k,
        INPUTS=hidden,
        OUTPUTS=inner,
        SIDE=BLOCK,
        GATE=up.gate,
        ROWS=rows,
        COLUMNS=power_of_2(hidden),
        num_warps=warps,
    )


def _launch_down(between: Tensor, down: Projection, out: Tensor, routing: Routing, on_inputs: bool) -> None:
    (count, hidden), inner, top_k = out.shape, between.shape[1], routing.chosen.shape[1]
    rows, warps = down.weight.format.expert_slabs[1].fit(top_k, inner)
    launch(
        _experts_down,
        (ceil_div(hidden, rows), count),
        x=between,
        weight=down.weight.tensors,
        bias=down.bias,
        routing=routing,
        out=out,
        ADDED=down.added,
        WEIGHS=not on_inputs,
        FORMAT=down.weight.format.name,
        TOP_K=top_k,
        INPUTS=inner,
        OUTPUTS=hidden,
        SIDE=BLOCK,
        ROWS=rows,
        COLUMNS=power_of_2(inner),
        num_warps=warps,
    )
