"""Projects normalised or quantised inputs on the tensor cores, and then applies the gate or the residual sum."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, multiprocessors, prefetch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, TensorDescriptor, Value, ceil_div, jit, tl
from monoserve_kernels.products.activation import gated
from monoserve_kernels.products.projection import FITS_L2, Matrix, Projection, Tile

_BAND = 16  # a persistent kernel works through this many tiles of tokens together, so that their inputs stay in L2


@jit()
def accumulate(result: Value, inputs: Value, weights: Value, by_block: Value, step: Value) -> Value:
    """Adds the product of one tile of inputs and one tile of weights to `result`.

    For FP8 blocks, `by_block` holds a pointer to each token's first scale, the stride of those scales, and a pointer to
    the weights' first scale. For other formats it is None.
    """
    matrix = weights.reshape(result.shape[1], inputs.shape[1]).T  # one wide product is much faster than two narrow ones
    if by_block is None:
        result = tl.dot(inputs, matrix, result, input_precision="ieee")
    else:
        scale = tl.load(by_block[0] + step * by_block[1]) * tl.load(by_block[2] + step)
        result += tl.dot(inputs, matrix) * scale[:, None]
    return result


@jit()
def gate_halves(result: Value, GATE: tl.constexpr) -> Value:
    """Applies the gate to a tile that has the gate's columns on the left and the up projection's on the right."""
    gate, up = result.reshape(result.shape[0], 2, result.shape[1] // 2).permute(0, 2, 1).split()
    return gated(gate, up, GATE)


@jit()
def _compute_tile(
    x: Value, weight: Value, scales: Value, bias: Pointer, out: Value, token: Value, row: Value, KIND: tl.constexpr
) -> None:
    INPUTS: tl.constexpr = KIND[0]
    OUTPUTS: tl.constexpr = KIND[1]
    FORMAT: tl.constexpr = KIND[2]
    BLOCKED: tl.constexpr = FORMAT == "fp8_blocks"
    GATE: tl.constexpr = KIND[3]
    ADDED: tl.constexpr = KIND[4]
    STAGES: tl.constexpr = KIND[5]
    TOKENS: tl.constexpr = x.block_shape[0]
    PARTS: tl.constexpr = weight.block_shape[0]
    ROWS: tl.constexpr = weight.block_shape[1]
    COLUMNS: tl.constexpr = weight.block_shape[2]
    result = tl.zeros([TOKENS, PARTS * ROWS], tl.float32)
    if FORMAT != "dense":
        of_tokens = scales[0] + tl.minimum(token + tl.arange(0, TOKENS), scales[1] - 1)
    by_block = (of_tokens, scales[1], scales[2] + row // COLUMNS * (INPUTS // COLUMNS)) if BLOCKED else None
    for column in tl.range(0, INPUTS, COLUMNS, num_stages=STAGES if BLOCKED else None):  # scales are then pipelined too
        result = accumulate(result, x.load([token, column]), weight.load([0, row, column]), by_block, column // COLUMNS)
    i = tl.arange(0, PARTS * ROWS)[None, :]
    if FORMAT == "fp8_rows":
        result *= tl.load(of_tokens)[:, None] * tl.load(scales[2] + row + i, mask=row + i < OUTPUTS)
    if bias is not None:
        result += tl.load(bias + i // ROWS * OUTPUTS + row + i % ROWS, mask=row + i % ROWS < OUTPUTS)
    if GATE is not None:
        result = gate_halves(result, GATE)
    if ADDED and ROWS == 256 and tl.target_info.cuda_capability_geq(9, 0):  # shared memory has no room for a load
        out.atomic_add([token, row], result.to(out.dtype))
    else:
        if ADDED:
            result += out.load([token, row])
        out.store([token, row], result.to(out.dtype))


@jit("count", "padded")
def _matmul(
    x: Value,
    weight: Value,
    tensors: Value,  # pointers to the weight's tensors, of which `weight` describes the first
    x_scales: Pointer,
    bias: Pointer,
    out: Value,
    count: Value,
    padded: Value,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GATE: tl.constexpr,
    ADDED: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,  # the bytes of each row to prefetch into L2, which may be 0
    BAND: tl.constexpr,  # 0 gives each tile a program of its own
) -> None:
    release_next()
    KIND: tl.constexpr = (INPUTS, OUTPUTS, FORMAT, GATE, ADDED, STAGES)
    TOKENS: tl.constexpr = x.block_shape[0]
    ROWS: tl.constexpr = weight.block_shape[1]
    scales = None if FORMAT == "dense" else (x_scales, padded, tensors[1])
    if BAND == 0:
        row = tl.program_id(1) * ROWS
        if PREFETCH > 0 and tl.program_id(0) == 0:
            i = tl.arange(0, weight.block_shape[0] * ROWS)
            rows = i // ROWS * OUTPUTS + row + i % ROWS
            prefetch(tensors[0] + rows.to(tl.int64) * INPUTS, PREFETCH, row + i % ROWS < OUTPUTS)
        wait_for_previous()
        _compute_tile(x, weight, scales, bias, out, tl.program_id(0) * TOKENS, row, KIND)
    else:
        wait_for_previous()
        down, across = tl.cdiv(count, TOKENS), tl.cdiv(OUTPUTS, ROWS)
        for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
            first, place = tile // (BAND * across) * BAND, tile % (BAND * across)
            height = tl.minimum(down - first, BAND)
            token = (first + place % height) * TOKENS
            _compute_tile(x, weight, scales, bias, out, token, place // height * ROWS, KIND)


def matmul(x: Tensor, projection: Projection, out: Tensor, tile: Tile, x_scales: Tensor | None = None) -> None:
    """Launches the product. Every row must start on 16 bytes.

    An FP8 projection must have no gate, and scales by block need tiles that are one block long.
    """
    (padded, inputs), (count, outputs), weight = x.shape, out.shape, projection.weight
    rows, itemsize = weight.shape[0], x.itemsize
    parts, down, across = rows // outputs, ceil_div(count, tile.tokens), ceil_div(outputs, tile.rows)
    launch(
        _matmul,
        (min(down * across, multiprocessors(x.device)),) if tile.persistent else (down, across),
        x=describe_inputs(x, count, tile),
        weight=describe_weight(weight, outputs, [parts, tile.rows, tile.columns]),
        tensors=weight.tensors,
        x_scales=x_scales,
        bias=projection.bias,
        out=TensorDescriptor.from_tensor(out, [tile.tokens, tile.rows]),
        count=count,
        padded=padded,
        INPUTS=inputs,
        OUTPUTS=outputs,
        FORMAT=weight.format.name,
        GATE=projection.gate,
        ADDED=projection.added,
        STAGES=tile.stages,
        PREFETCH=inputs * itemsize if rows * inputs <= FITS_L2 else 0,
        BAND=_BAND if tile.persistent else 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def describe_inputs(x: Tensor, count: int, tile: Tile) -> Value:
    """TMA is far slower on rows beyond a descriptor's end, so this one extends as far as the inputs' buffer."""
    inputs = x.shape[1]
    room = (x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset())) // inputs
    rows = min(ceil_div(count, tile.tokens) * tile.tokens, room)
    return TensorDescriptor(x, [rows, inputs], [inputs, 1], [tile.tokens, tile.columns])


def describe_weight(weight: Matrix, outputs: int, block: list[int]) -> Value:
    """Returns a TMA descriptor of a weight's values as [parts, outputs, inputs]. A part is an expert or half a gate."""
    values = weight.tensors[0]
    width = values.shape[-1]
    return TensorDescriptor(
        values, [values.numel() // (outputs * width), outputs, width], [outputs * width, width, 1], block
    )
