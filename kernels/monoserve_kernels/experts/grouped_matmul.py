"""Projects every pair by its own expert. A tile holds pairs of one expert, whose inputs the kernel gathers."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.formats.packed import Packed
from monoserve_kernels.launch import launch, multiprocessors, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.packed.matmul import packed_matmul
from monoserve_kernels.pairs import Routing, find_tile
from monoserve_kernels.products.activation import activated
from monoserve_kernels.products.matmul import accumulate, describe_weight, gate_halves
from monoserve_kernels.products.projection import Projection, Quantized
from monoserve_kernels.products.quantize import dequantize_inputs

_LEAST_PROGRAMS = 4  # for each multiprocessor


@jit("padded")
def _grouped_matmul(
    x: Pointer,
    weight: Value,
    x_scales: Pointer,
    tensors: Value,  # pointers to the weight's tensors, of which `weight` describes the first
    bias: Pointer,
    routing: Routing,
    out: Pointer,
    padded: Value,
    LISTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SHARED_BY: tl.constexpr,  # the pairs that read each row of the inputs
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    release_next()
    BLOCKED: tl.constexpr = FORMAT == "fp8_blocks"
    PARTS: tl.constexpr = weight.block_shape[0]
    ROWS: tl.constexpr = weight.block_shape[1]
    COLUMNS: tl.constexpr = weight.block_shape[2]
    ACROSS: tl.constexpr = (OUTPUTS + SPAN * ROWS - 1) // (SPAN * ROWS)
    wait_for_previous()
    expert, pairs = find_tile(routing, tl.program_id(0) // ACROSS, LISTS, EXPERTS, TOKENS)
    if expert >= 0:
        real, source = (pairs >= 0)[:, None], tl.maximum(pairs, 0) // SHARED_BY
        offset, i = tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROWS)[None, :]
        inputs_at = x + source[:, None].to(tl.int64) * INPUTS + offset
        for turn in tl.range(SPAN, flatten=True, num_stages=STAGES):
            row = (tl.program_id(0) % ACROSS * SPAN + turn) * ROWS
            first = expert * OUTPUTS + row
            by_block = None
            if BLOCKED:
                by_block = (x_scales + source, padded, tensors[1] + first // COLUMNS * (INPUTS // COLUMNS))
            result = tl.zeros([TOKENS, PARTS * ROWS], tl.float32)
            for column in tl.range(0, INPUTS, COLUMNS, num_stages=STAGES if BLOCKED else None):
                wanted = real if INPUTS % COLUMNS == 0 else real & (column + offset < INPUTS)
                inputs = tl.load(inputs_at + column, mask=wanted, other=0.0)
                weights = weight.load([expert * PARTS, row, column])
                result = accumulate(result, inputs, weights, by_block, column // COLUMNS)
            if FORMAT == "fp8_rows":
                result *= tl.load(x_scales + source)[:, None] * tl.load(tensors[1] + first + i, mask=row + i < OUTPUTS)
            if bias is not None:
                j = tl.arange(0, PARTS * ROWS)[None, :]
                bias_at = bias + (expert * PARTS + j // ROWS) * OUTPUTS + row + j % ROWS
                result += tl.load(bias_at, mask=row + j % ROWS < OUTPUTS)
            if GATE is not None:
                result = gate_halves(result, GATE)
            tl.store(out + pairs[:, None].to(tl.int64) * OUTPUTS + row + i, result, mask=real & (row + i < OUTPUTS))


def _launch(out: Tensor, x: Tensor | Quantized, projection: Projection, routing: Routing) -> None:
    values, x_scales, rows = x if isinstance(x, Quantized) else (x, None, x.shape[0])
    (pairs, outputs), (padded, inputs), top_k = out.shape, values.shape, routing.chosen.shape[1]
    weight, count, experts = projection.weight, pairs // top_k, projection.weight.shape[0]
    tile = weight.format.expert_tile(ceil_div(power_of_2(count) * top_k, experts), projection, out.itemsize)
    if isinstance(weight.format, Packed):
        unnormed = projection._replace(norm=None)
        packed_matmul(values, unnormed, out, weight.format.encoding, tile, routing=routing, listed=True)
        return
    # A longer program looks for its pairs less often, but there must be enough programs to fill the card evenly.
    across, enough = ceil_div(outputs, tile.rows), _LEAST_PROGRAMS * multiprocessors(out.device)
    span = max((n for n in range(2, tile.span + 1) if across % n == 0 and experts * across >= n * enough), default=1)
    launch(
        _grouped_matmul,
        (routing.most_tiles(count, tile.tokens) * across // span,),
        x=values,
        weight=describe_weight(weight, outputs, [2 if projection.gate else 1, tile.rows, tile.columns]),
        x_scales=x_scales,
        tensors=weight.tensors,
        bias=projection.bias,
        routing=routing,
        out=out,
        padded=padded,
        LISTS=tuple(routing.pairs.shape),
        EXPERTS=power_of_2(experts),
        SHARED_BY=pairs // rows,
        INPUTS=inputs,
        OUTPUTS=outputs,
        FORMAT=weight.format.name,
        GATE=projection.gate,
        TOKENS=tile.tokens,
        STAGES=tile.stages,
        SPAN=span,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _twin(out: Tensor, x: Tensor | Quantized, projection: Projection, routing: Routing) -> None:
    """Writes a row of `out` for each pair. `x` has a row for each pair or for each token.

    No norm is applied. The projection may have a gate only if its format `fuses_gate`.
    """
    inputs = dequantize_inputs(x) if isinstance(x, Quantized) else x
    for expert, pairs in routing.by_expert(len(out) // routing.chosen.shape[1]):
        weight = projection.weight.expert(expert).dequantize().to(inputs.dtype)
        product = inputs[pairs // (len(out) // len(inputs))] @ weight.T
        if projection.bias is not None:
            product += projection.bias[expert]
        out[pairs] = (activated(product, projection.gate) if projection.gate else product).to(out.dtype)


grouped_matmul = Operation(_launch, _twin)
