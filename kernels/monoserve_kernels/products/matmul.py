"""A projection of normalised or quantised inputs on the tensor cores, with the gate or the residual sum at its end."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, multiprocessors, prefetch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, TensorDescriptor, Value, ceil_div, jit, tl
from monoserve_kernels.products.activation import gated
from monoserve_kernels.products.projection import Projection
from monoserve_kernels.products.tiles import SMALL, Tile

_BAND = 16  # tiles of tokens that take their turns together, so that their inputs stay in L2


@jit()
def accumulate(result: Value, inputs: Value, weights: Value, by_block: Value, step: Value) -> Value:
    """`by_block` is None, or points at the first scales of the tokens, with their stride, and of the weights."""
    matrix = weights.reshape(result.shape[1], inputs.shape[1]).T  # one wide product is much faster than two narrow ones
    if by_block is None:
        result = tl.dot(inputs, matrix, result, input_precision="ieee")
    else:
        scale = tl.load(by_block[0] + step * by_block[1]) * tl.load(by_block[2] + step)
        result += tl.dot(inputs, matrix) * scale[:, None]
    return result


@jit()
def gate_halves(result: Value, GATE: tl.constexpr) -> Value:
    gate, up = result.reshape(result.shape[0], 2, result.shape[1] // 2).permute(0, 2, 1).split()
    return gated(gate, up, GATE)


@jit()
def _compute_tile(
    x: Value, weight: Value, scales: Value, bias: Pointer, out: Value, token: Value, row: Value, KIND: tl.constexpr
) -> None:
    INPUTS: tl.constexpr = KIND[0]
    OUTPUTS: tl.constexpr = KIND[1]
    BLOCKED: tl.constexpr = KIND[2]
    GATE: tl.constexpr = KIND[3]
    ADDED: tl.constexpr = KIND[4]
    STAGES: tl.constexpr = KIND[5]
    TOKENS: tl.constexpr = x.block_shape[0]
    PARTS: tl.constexpr = weight.block_shape[0]
    ROWS: tl.constexpr = weight.block_shape[1]
    COLUMNS: tl.constexpr = weight.block_shape[2]
    result = tl.zeros([TOKENS, PARTS * ROWS], tl.float32)
    if scales is not None:
        of_tokens = scales[0] + tl.minimum(token + tl.arange(0, TOKENS), scales[1] - 1)
    by_block = (of_tokens, scales[1], scales[2] + row // COLUMNS * (INPUTS // COLUMNS)) if BLOCKED else None
    for column in tl.range(0, INPUTS, COLUMNS, num_stages=STAGES if BLOCKED else None):  # scales are then pipelined too
        result = accumulate(result, x.load([token, column]), weight.load([0, row, column]), by_block, column // COLUMNS)
    i = tl.arange(0, PARTS * ROWS)[None, :]
    if scales is not None and not BLOCKED:
        result *= tl.load(of_tokens)[:, None] * tl.load(scales[2] + row + i, mask=row + i < OUTPUTS)
    if bias is not None:
        result += tl.load(bias + i // ROWS * OUTPUTS + row + i % ROWS, mask=row + i % ROWS < OUTPUTS)
    if GATE is not None:
        result = gate_halves(result, GATE)
    if ADDED and ROWS == 256 and tl.target_info.cuda_capability_geq(9, 0):  # shared memory has no room to load into
        out.atomic_add([token, row], result.to(out.dtype))
    else:
        if ADDED:
            result += out.load([token, row])
        out.store([token, row], result.to(out.dtype))


@jit("count", "padded")
def _matmul(
    x: Value,
    weight: Value,
    weight_start: Pointer,
    x_scales: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    out: Value,
    count: Value,
    padded: Value,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCKED: tl.constexpr,
    GATE: tl.constexpr,
    ADDED: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,  # the bytes of a row, or 0
    BAND: tl.constexpr,  # 0 gives each tile a program of its own
) -> None:
    release_next()
    KIND: tl.constexpr = (INPUTS, OUTPUTS, BLOCKED, GATE, ADDED, STAGES)
    TOKENS: tl.constexpr = x.block_shape[0]
    ROWS: tl.constexpr = weight.block_shape[1]
    scales = None if x_scales is None else (x_scales, padded, weight_scales)
    if BAND == 0:
        row = tl.program_id(1) * ROWS
        if PREFETCH > 0 and tl.program_id(0) == 0:
            i = tl.arange(0, weight.block_shape[0] * ROWS)
            rows = i // ROWS * OUTPUTS + row + i % ROWS
            prefetch(weight_start + rows.to(tl.int64) * INPUTS, PREFETCH, row + i % ROWS < OUTPUTS)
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
    """Every row must start on 16 bytes. FP8 has no gate, and scales by block need tiles that are a block long."""
    inputs, (count, outputs) = x.shape[1], out.shape
    parts = projection.weight.view(-1, outputs, inputs)
    down, across = ceil_div(count, tile.tokens), ceil_div(outputs, tile.rows)
    # TMA is far slower on rows beyond a descriptor's end, so this one goes on as far as the buffer does.
    room = (x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset())) // inputs
    launch(
        _matmul,
        (min(down * across, multiprocessors(x.device)),) if tile.persistent else (down, across),
        TensorDescriptor(x, [min(down * tile.tokens, room), inputs], [inputs, 1], [tile.tokens, tile.columns]),
        TensorDescriptor.from_tensor(parts, [len(parts), tile.rows, tile.columns]),
        *(projection.weight, x_scales, projection.scales, projection.bias),
        TensorDescriptor.from_tensor(out, [tile.tokens, tile.rows]),
        *(count, len(x), inputs, outputs, projection.is_blocked, projection.gate, projection.added),
        *(tile.stages, inputs * x.itemsize * (parts.numel() <= SMALL), _BAND * tile.persistent),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
