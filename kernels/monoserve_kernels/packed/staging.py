"""What the two kernels in Gluon share: finding a tile's tokens, and passing its weights through shared memory.

The *buffers* are the words, the scales and any zero points, each with a *stage* for every step that may be on its way.
A *tile* is passed as its expert, the place of its first token, and the number of tokens from that one on.
"""

from __future__ import annotations

from typing import Any

from monoserve_kernels.operation import Value, constant_function, gl, jit
from monoserve_kernels.packed import tiles
from monoserve_kernels.pairs import Routing, locate_tile
from monoserve_kernels.rings import copy_async, view


@constant_function
def words_layout(slices: int, rows: int, warps: int) -> Any:
    """Gives each thread the words that hold its part of the left operand, out of [slices * rows, 4]."""
    bits = [[1 << bit, 0] for bit in range(4, (slices * rows).bit_length() - 1)]
    down, strips = (warps // slices).bit_length() - 1, (rows // 16).bit_length() - 1
    registers, lanes = [[8, 0], *bits[down:strips]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, bits[:down] + bits[strips:], [], [slices * rows, 4])


@constant_function
def tokens_layout(tokens: int, width: int, warps: int) -> Any:
    """Gives each thread runs of up to 16 bytes, out of [tokens, width]."""
    run = min(max(tokens * width // (32 * warps), 2), 8)
    across = min(width // run, 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@jit(in_gluon=True)
def uniform(number: Value) -> Value:
    """Tells ptxas that a warp's threads agree on a number. It otherwise keeps all that follows in their registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [number], gl.int32, True, 1)


@jit(in_gluon=True)
def load_counts(routing: Routing, S: gl.constexpr) -> Value:
    """Returns the experts' numbers and the lengths of their lists. Each warp has all, so that sums need no barrier."""
    each = gl.arange(0, S.experts, gl.BlockedLayout([max(S.experts // 32, 1)], [32], [gl.num_warps()], [0]))
    return each, gl.load(routing.counts + each, each < S.lists[0], 0)


@jit(in_gluon=True)
def tile_at(down: Value, known: Value, S: gl.constexpr) -> Value:
    """`known` is the result of `load_counts`, or else the number of tokens. The expert is -1 after the last tile."""
    if S.experts:
        expert, first, end = locate_tile(known[0], known[1], down, S.tokens)
        tile = uniform(expert), uniform(expert * S.lists[1] + first), uniform(end - first)
    else:
        tile = 0, down * S.tokens, known - down * S.tokens
    return tile


@jit(in_gluon=True)
def tokens_of(routing: Routing, tile: Value, i: Value, S: gl.constexpr) -> Value:
    """Returns the rows of the result at places i of a tile, with -1 for none."""
    if S.experts:
        rows = gl.load(routing.pairs + tile[1] + i, i < tile[2], -1)
    else:
        rows = gl.where(i < tile[2], tile[1] + i, -1)
    return rows


@jit(in_gluon=True)
def slice_of(routing: Routing, tile: Value, number: Value, S: gl.constexpr) -> Value:
    """Returns a slice's expert, its first input, and in a sum over experts its pair."""
    if S.sharers == S.slices:
        own = tile[0], number * S.columns, 0
    else:
        pair = tile[1] * S.top_k + gl.minimum(number // S.sharers, S.top_k - 1)
        own = gl.maximum(gl.load(routing.chosen + pair), 0), number % S.sharers * S.columns, pair
    return own


@jit(in_gluon=True)
def allocate(E: gl.constexpr, S: gl.constexpr) -> Value:
    HELD: gl.constexpr = S.slices * S.rows
    WORDS: gl.constexpr = [S.stages, S.columns // 32 * E.planes * HELD, 4]
    buffers: Value = (gl.allocate_shared_memory(gl.int32, WORDS, gl.SwizzledSharedLayout(4, 1, 1, [1, 0])),)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    for _ in gl.static_range(1 + E.has_zeros):
        buffers += (gl.allocate_shared_memory(gl.uint32, [S.stages, S.runs * HELD], FLAT),)
    return buffers


@jit(in_gluon=True)
def aim(weight: Value, routing: Routing, tile: Value, across: Value, E: gl.constexpr, S: gl.constexpr) -> Value:
    """Returns for each buffer the addresses that the first step copies from, and the inputs that they are for."""
    HELD: gl.constexpr = S.slices * S.rows
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [gl.num_warps(), 1], [1, 0])
    i = gl.arange(0, S.columns // 32 * E.planes * HELD, gl.SliceLayout(1, WORDS))[:, None]
    expert, first, _ = slice_of(routing, tile, i % HELD // S.rows, S)
    at = tiles.first_word(weight, tiles.row_of(expert, across, i % S.rows, S), E, S)
    at = at + (first * 2 * E.planes + i // HELD * 64) + gl.arange(0, 4, gl.SliceLayout(0, WORDS))[None, :]
    aimed: Value = ((at, first + i // (HELD * E.planes) * 32),)
    i = gl.arange(0, S.runs * HELD, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    expert, first, _ = slice_of(routing, tile, i % HELD // S.rows, S)
    row, first = tiles.row_of(expert, across, i % S.rows, S), first + i // HELD * (E.group * E.run)
    for kind in gl.static_range(1, 2 + E.has_zeros):
        aimed += ((tiles.first_scale(weight[kind], row, E, S) + tiles.scale_offset(weight[kind], first, E), first),)
    return aimed


@jit(in_gluon=True)
def copy_step(
    buffers: Value, stage: Value, aimed: Value, weight: Value, first: Value, E: gl.constexpr, S: gl.constexpr
) -> None:
    """Starts to copy the step that begins at input `first`. What lies beyond the last input becomes zeros."""
    room = S.inputs - first
    copy_async(buffers[0].index(stage), aimed[0][0] + first * 2 * E.planes, aimed[0][1] < room, ".cg")
    for i in gl.static_range(1, len(buffers)):
        copy_async(buffers[i].index(stage), aimed[i][0] + tiles.scale_offset(weight[i], first, E), aimed[i][1] < room)


@jit(in_gluon=True)
def _read(buffer: Value, stage: Value, PIECES: gl.constexpr, LAYOUT: gl.constexpr, WHICH: gl.constexpr) -> Value:
    """A stage has PIECES, each for all rows. LAYOUT may cover only a part of those, whose number is WHICH."""
    ROWS: gl.constexpr = LAYOUT.shape[0]
    PARTS: gl.constexpr = buffer.shape[1] // (PIECES * ROWS)
    COUNT: gl.constexpr = buffer.shape[0] * PIECES * PARTS
    pieces = view(buffer, buffer.dtype, [COUNT, ROWS, 4] if buffer.rank == 3 else [COUNT, ROWS], buffer.layout)
    loaded: Value = ()
    for i in gl.static_range(PIECES):
        piece = pieces.index((stage * PIECES + i) * PARTS + WHICH)
        loaded += (piece.load(LAYOUT) if buffer.rank == 3 else piece.load(gl.SliceLayout(1, LAYOUT))[:, None],)
    return loaded


@jit(in_gluon=True)
def read_step(
    buffers: Value, stage: Value, LAYOUT: gl.constexpr, WHICH: gl.constexpr, E: gl.constexpr, S: gl.constexpr
) -> Value:
    """Returns a step's planes chunk by chunk, its scales, and the places of its rows, for `widen_chunk`."""
    scales: Value = ()
    for i in gl.static_range(1, len(buffers)):
        scales += _read(buffers[i], stage, S.runs, LAYOUT, WHICH)
    planes = _read(buffers[0], stage, S.columns // 32 * E.planes, LAYOUT, WHICH)
    chunks: Value = ()
    for i in gl.static_range(0, len(planes), E.planes):
        chunks += ((planes[i], planes[i + E.planes - 1]),)
    return chunks, scales, gl.arange(0, LAYOUT.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
