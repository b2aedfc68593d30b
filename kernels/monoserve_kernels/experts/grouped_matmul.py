"""A projection of every pair by its own expert. Each tile holds pairs of one expert, gathered where they lie."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.experts.routing import Routing, find_tile
from monoserve_kernels.fp8 import exact_weight
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, TensorDescriptor, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.products import tiles
from monoserve_kernels.products.activation import activated
from monoserve_kernels.products.matmul import accumulate, gate_halves
from monoserve_kernels.products.projection import Projection
from monoserve_kernels.products.quantize import Quantized


@jit("padded")
def _grouped_matmul(
    x: Pointer,
    weight: Value,
    x_scales: Pointer,
    weight_scales: Pointer,
    routing: Routing,
    out: Pointer,
    padded: Value,
    LISTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARED_BY: tl.constexpr,  # pairs to a row of the inputs
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCKED: tl.constexpr,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    release_next()
    PARTS: tl.constexpr = weight.block_shape[0]
    ROWS: tl.constexpr = weight.block_shape[1]
    COLUMNS: tl.constexpr = weight.block_shape[2]
    ACROSS: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    wait_for_previous()
    expert, pairs = find_tile(routing, tl.program_id(0) // ACROSS, LISTS, EXPERTS, TOKENS)
    if expert >= 0:
        row, real = tl.program_id(0) % ACROSS * ROWS, (pairs >= 0)[:, None]
        source = tl.maximum(pairs, 0) // SHARED_BY
        first = expert * OUTPUTS + row
        by_block = (
            (x_scales + source, padded, weight_scales + first // COLUMNS * (INPUTS // COLUMNS)) if BLOCKED else None
        )
        offset = tl.arange(0, COLUMNS)[None, :]
        inputs_at = x + source[:, None].to(tl.int64) * INPUTS + offset
        result = tl.zeros([TOKENS, PARTS * ROWS], tl.float32)
        for column in tl.range(0, INPUTS, COLUMNS, num_stages=STAGES if BLOCKED else None):
            wanted = real if INPUTS % COLUMNS == 0 else real & (column + offset < INPUTS)
            inputs = tl.load(inputs_at + column, mask=wanted, other=0.0)
            result = accumulate(result, inputs, weight.load([expert * PARTS, row, column]), by_block, column // COLUMNS)
        i = tl.arange(0, ROWS)[None, :]
        if x_scales is not None and not BLOCKED:
            result *= tl.load(x_scales + source)[:, None] * tl.load(weight_scales + first + i, mask=row + i < OUTPUTS)
        if GATE is not None:
            result = gate_halves(result, GATE)
        tl.store(out + pairs[:, None].to(tl.int64) * OUTPUTS + row + i, result, mask=real & (row + i < OUTPUTS))


def _launch(out: Tensor, x: Tensor | Quantized, projection: Projection, routing: Routing) -> None:
    values, x_scales, rows = x if isinstance(x, Quantized) else (x, None, len(x))
    (pairs, outputs), inputs, top_k = out.shape, values.shape[1], routing.chosen.shape[1]
    tile = tiles.choose_for_experts(pairs // top_k, top_k, projection)
    block = [2 if projection.gate else 1, tile.rows, tile.columns]
    launch(
        _grouped_matmul,
        (routing.most_tiles(pairs // top_k, tile.tokens) * ceil_div(outputs, tile.rows),),
        *(values, TensorDescriptor.from_tensor(projection.weight.view(-1, outputs, inputs), block)),
        *(x_scales, projection.scales, routing, out, len(values), tuple(routing.pairs.shape)),
        *(power_of_2(len(routing.counts)), pairs // rows, inputs, outputs),
        *(projection.is_blocked, projection.gate, tile.tokens, tile.stages),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _twin(out: Tensor, x: Tensor | Quantized, projection: Projection, routing: Routing) -> None:
    """`out` has a row for each pair, and `x` for each pair or each token. No norm is applied, and FP8 has no gate."""
    inputs, scales = x.exact() if isinstance(x, Quantized) else x, projection.scales
    for expert, pairs in routing.by_expert(len(out) // routing.chosen.shape[1]):
        weight = projection.weight[expert]
        weight = weight if scales is None else exact_weight(weight, scales[expert])
        product = inputs[pairs // (len(out) // len(inputs))] @ weight.T
        out[pairs] = (activated(product, projection.gate) if projection.gate else product).to(out.dtype)


grouped_matmul = Operation(_launch, _twin)
