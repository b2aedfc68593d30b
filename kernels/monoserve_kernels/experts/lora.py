"""Adds each pair's own LoRA adapter to its expert's projection, with both products in one kernel.

A program handles one slot in one tile of an expert's pairs. That gives enough programs to fill the card without
splitting either product, so the result of the first product stays in registers. The matrices are too thin for TMA: on
an H100, loading either or both with TMA was no faster.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, jit, power_of_2, tl
from monoserve_kernels.pairs import Routing, find_tile
from monoserve_kernels.products.lora import expanded
from monoserve_kernels.products.projection import Adapters
from monoserve_kernels.state import places_by_value


@jit()
def _adapt_experts(
    x: Pointer,
    a: Pointer,
    b: Pointer,
    slots: Pointer,
    routing: Routing,
    out: Pointer,
    LISTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED_BY: tl.constexpr,  # the pairs that read each row of the inputs
    SLOT_SIZES: tl.constexpr,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # the outputs of one part
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    release_next()
    wait_for_previous()
    slot, part = tl.program_id(1), tl.program_id(2)
    expert, pairs = find_tile(routing, tl.program_id(0), LISTS, EXPERTS, TOKENS)
    mine = tl.load(slots + pairs // TOP_K, mask=pairs >= 0, other=-1) == slot
    if tl.max(mine.to(tl.int32)) > 0:
        matrix, pair = expert * PARTS + part, pairs.to(tl.int64)[:, None]
        rank, offset = tl.arange(0, RANK), tl.arange(0, STEP)
        shrunk = tl.zeros([TOKENS, RANK], tl.float32)
        for first in range(0, INPUTS, STEP):
            column = (first + offset)[None, :]
            inputs = tl.load(x + pair // SHARED_BY * INPUTS + column, mask=mine[:, None] & (column < INPUTS), other=0.0)
            at = a + slot.to(tl.int64) * SLOT_SIZES[0] + (matrix * RANK + rank)[:, None] * INPUTS + column
            weights = tl.load(at, mask=column < INPUTS, other=0.0)
            shrunk = tl.dot(inputs, weights.T, shrunk, input_precision="ieee")
        small = shrunk.to(out.dtype.element_ty)
        for first in tl.range(0, OUTPUTS, STEP, num_stages=3):
            row = first + offset
            at = b + slot.to(tl.int64) * SLOT_SIZES[1] + (matrix * OUTPUTS + row)[:, None] * RANK + rank[None, :]
            weights = tl.load(at, mask=(row < OUTPUTS)[:, None], other=0.0)
            target = out + (pair * PARTS + part) * OUTPUTS + row[None, :]
            inside = mine[:, None] & (row < OUTPUTS)[None, :]
            delta = tl.dot(small, weights.T, input_precision="ieee")
            tl.store(target, tl.load(target, mask=inside) + delta, mask=inside)


def _launch(x: Tensor, adapters: Adapters, slots: Tensor, routing: Routing, out: Tensor) -> None:
    (a, b, parts), top_k = adapters, routing.chosen.shape[1]
    pairs, (rows, inputs), (num_slots, experts, _, rank) = out.shape[0], x.shape, b.shape
    count = pairs // top_k
    tokens = 64 if power_of_2(count) * top_k >= 64 * experts and rank <= 64 else 16
    step = max(min(128, 8192 // (rank * x.itemsize)), 16)
    launch(
        _adapt_experts,
        (routing.most_tiles(count, tokens), num_slots, len(parts)),
        x=x,
        a=a,
        b=b,
        slots=slots,
        routing=routing,
        out=out,
        LISTS=tuple(routing.pairs.shape),
        EXPERTS=power_of_2(experts),
        TOP_K=top_k,
        SHARED_BY=pairs // rows,
        SLOT_SIZES=(a.stride(0), b.stride(0)),
        PARTS=len(parts),
        INPUTS=inputs,
        OUTPUTS=parts[0],
        RANK=rank,
        TOKENS=tokens,
        STEP=step,
        num_warps=4 if tokens > 16 or rank > 64 else 2,
        num_stages=3,
    )


def _twin(x: Tensor, adapters: Adapters, slots: Tensor, routing: Routing, out: Tensor) -> None:
    """Adds the adapters to `out`, the ungated result of `grouped_matmul` on `x`. `slots` has a slot or -1 by token."""
    top_k = routing.chosen.shape[1]
    for expert, pairs in routing.by_expert(len(out) // top_k):
        for slot, places in places_by_value(slots[pairs // top_k]):
            mine = pairs[places]
            shrunk = x[mine // (len(out) // len(x))] @ adapters.a[slot, expert].T
            out[mine] = (out[mine] + expanded(shrunk, adapters.b[slot, expert], adapters.parts)).to(out.dtype)


adapt_experts = Operation(_launch, _twin)
