"""A projection of normalised inputs on Hopper's tensor cores, with the gate or the residual sum in its last stage."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch, multiprocessors, prefetch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, TensorDescriptor, Value, ceil_div, jit, tl
from monoserve_kernels.projection import Projection
from monoserve_kernels.tiles import SMALL, Tile

_BAND = 16  # tiles of tokens that take their turns together, so that their inputs stay in L2


@jit()
def _compute_tile(
    x: Value,
    weight: Value,
    bias: Pointer,
    out: Value,
    token: Value,
    row: Value,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ADDED: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = x.block_shape[0]
    PARTS: tl.constexpr = weight.block_shape[0]  # two if gated; one wide product is much faster than two narrow ones
    ROWS: tl.constexpr = weight.block_shape[1]
    COLUMNS: tl.constexpr = weight.block_shape[2]
    result = tl.zeros([TOKENS, PARTS * ROWS], tl.float32)
    for column in range(0, INPUTS, COLUMNS):
        result = tl.dot(x.load([token, column]), weight.load([0, row, column]).reshape(PARTS * ROWS, COLUMNS).T, result)
    if bias is not None:
        i = tl.arange(0, PARTS * ROWS)[None, :]
        result += tl.load(bias + i // ROWS * OUTPUTS + row + i % ROWS, mask=row + i % ROWS < OUTPUTS)
    if PARTS == 2:
        gate, up = result.reshape(TOKENS, 2, ROWS).permute(0, 2, 1).split()
        result = gate * tl.sigmoid(gate) * up
    if ADDED:
        result += out.load([token, row])
    out.store([token, row], result.to(out.dtype))


@jit("count")
def _matmul(
    x: Value,
    weight: Value,
    weight_start: Pointer,
    bias: Pointer,
    out: Value,
    count: Value,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ADDED: tl.constexpr,
    PREFETCH: tl.constexpr,
    BAND: tl.constexpr,  # 0 gives each tile a program of its own
) -> None:
    release_next()
    TOKENS: tl.constexpr = x.block_shape[0]
    ROWS: tl.constexpr = weight.block_shape[1]
    if BAND == 0:
        row = tl.program_id(1) * ROWS
        if PREFETCH and tl.program_id(0) == 0:
            i = tl.arange(0, weight.block_shape[0] * ROWS)
            rows = i // ROWS * OUTPUTS + row + i % ROWS
            prefetch(weight_start + rows.to(tl.int64) * INPUTS, INPUTS * 2, row + i % ROWS < OUTPUTS)
        wait_for_previous()
        _compute_tile(x, weight, bias, out, tl.program_id(0) * TOKENS, row, INPUTS, OUTPUTS, ADDED)
    else:
        wait_for_previous()
        down, across = tl.cdiv(count, TOKENS), tl.cdiv(OUTPUTS, ROWS)
        for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
            first, place = tile // (BAND * across) * BAND, tile % (BAND * across)
            height = tl.minimum(down - first, BAND)
            token = (first + place % height) * TOKENS
            _compute_tile(x, weight, bias, out, token, place // height * ROWS, INPUTS, OUTPUTS, ADDED)


def matmul(x: Tensor, projection: Projection, out: Tensor, tile: Tile) -> None:
    """For 16-bit types, with inputs and outputs in multiples of 8."""
    (count, inputs), outputs = x.shape, out.shape[1]
    parts = projection.weight.view(-1, outputs, inputs)
    down, across = ceil_div(count, tile.tokens), ceil_div(outputs, tile.rows)
    # TMA is far slower on rows beyond a descriptor's end, so this one goes on as far as the buffer does.
    room = (x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset())) // inputs
    launch(
        _matmul,
        (min(down * across, multiprocessors(x.device)),) if tile.persistent else (down, across),
        TensorDescriptor(x, [min(down * tile.tokens, room), inputs], [inputs, 1], [tile.tokens, tile.columns]),
        TensorDescriptor.from_tensor(parts, [len(parts), tile.rows, tile.columns]),
        *(projection.weight, projection.bias),
        TensorDescriptor.from_tensor(out, [tile.tokens, tile.rows]),
        *(count, inputs, outputs, projection.added, parts.numel() <= SMALL, _BAND * tile.persistent),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
