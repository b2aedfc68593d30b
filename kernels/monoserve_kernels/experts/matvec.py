"""The experts of one token or a few, as `matvec` would run them: no lists, and the weighted sum in the second kernel.

The first kernel lets the second start only once it has waited itself. The routing is whole by then, so the second can
load its weights before it waits.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.experts.routing import Routing
from monoserve_kernels.fp8 import BLOCK
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.products import tiles
from monoserve_kernels.products.activation import gated
from monoserve_kernels.products.matvec import load_slab, multiply, products
from monoserve_kernels.products.norm import gain_of
from monoserve_kernels.products.projection import Projection


@jit()
def _experts_up(
    x: Pointer,
    norm: Value,
    weight: Pointer,
    scales: Pointer,
    chosen: Pointer,
    out: Pointer,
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
        first, rows = (
            expert * 2 * OUTPUTS + tl.program_id(0) * ROWS,
            expert * 2 * OUTPUTS + tl.minimum(row, OUTPUTS - 1),
        )
        slab = load_slab(weight, scales, first, rows, column, (INPUTS, SIDE))
        up_slab = load_slab(weight, scales, first + OUTPUTS, rows + OUTPUTS, column, (INPUTS, SIDE))
        vector = tl.load(x + pair // TOP_K * INPUTS + column, mask=column < INPUTS, other=0.0).to(tl.float32)
        gain = gain_of(tl.load(norm.weight + column, mask=column < INPUTS, other=0.0), norm)
        scale = tl.rsqrt(tl.sum(vector * vector, 1) / INPUTS + norm.eps)
        vector *= gain
        result = gated(multiply(slab, vector) * scale, multiply(up_slab, vector) * scale, GATE)
        tl.store(out + pair * OUTPUTS + row, result, mask=row < OUTPUTS)


@jit()
def _experts_down(
    x: Pointer,
    weight: Pointer,
    scales: Pointer,
    routing: Routing,
    out: Pointer,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program has the same few rows of all of a token's experts."""
    release_next()
    token, first, column = tl.program_id(1), tl.program_id(0) * ROWS, tl.arange(0, COLUMNS)[None, :]
    row, pair = first + tl.arange(0, ROWS), token * TOP_K
    starts: Value = ()
    shares: Value = ()
    for i in tl.static_range(TOP_K):
        starts += (tl.load(routing.chosen + pair + i) * OUTPUTS,)
        shares += (tl.load(routing.shares + pair + i),)
    if starts[0] >= 0:
        slabs: Value = ()
        for i in tl.static_range(TOP_K):
            rows = starts[i] + tl.minimum(row, OUTPUTS - 1)
            slabs += (load_slab(weight, scales, starts[i] + first, rows, column, (INPUTS, SIDE)),)
        wait_for_previous()
        held = tl.load(out + token * OUTPUTS + row, mask=row < OUTPUTS)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for i in tl.static_range(TOP_K):
            vector = tl.load(x + (pair + i) * INPUTS + column, mask=column < INPUTS, other=0.0)
            total += products(slabs[i], vector * shares[i])
        tl.store(out + token * OUTPUTS + row, held + tl.sum(total, 1), mask=row < OUTPUTS)
    else:
        wait_for_previous()


def expert_matvec(x: Tensor, up: Projection, down: Projection, routing: Routing, between: Tensor, out: Tensor) -> None:
    (count, hidden), inner, top_k = x.shape, between.shape[1], routing.chosen.shape[1]
    up_slab, down_slab = tiles.EXPERT_SLABS
    rows, warps = up_slab.fit(2 * power_of_2(hidden))
    launch(
        _experts_up,
        (ceil_div(inner, rows), count * top_k),
        *(x, up.norm, up.weight, up.scales, routing.chosen, between),
        *(top_k, hidden, inner, BLOCK * up.is_blocked, up.gate, rows, power_of_2(hidden)),
        num_warps=warps,
    )
    rows, warps = down_slab.fit(power_of_2(top_k) * power_of_2(inner))
    launch(
        _experts_down,
        (ceil_div(hidden, rows), count),
        *(between, down.weight, down.scales, routing, out),
        *(top_k, inner, hidden, BLOCK * down.is_blocked, rows, power_of_2(inner)),
        num_warps=warps,
    )
