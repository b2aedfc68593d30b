"""The product of a packed matrix warp by warp: for few tokens on Hopper, and for any number on other cards.

A program keeps several steps on their way into shared memory, and with PDL starts on them before it waits for its
inputs. Few tokens give few tiles, so the warps then divide the inputs into *slices*, and add up their sums at the end.

With a routing but no lists, it does the work of `experts/matvec.py`, and releases the next kernel as that does. A gated
matrix then has a tile for each pair. A plain one has a tile for each token, whose experts lie in different slices.
"""

from __future__ import annotations

from typing import Any

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, gl, jit
from monoserve_kernels.packed import staging, tiles
from monoserve_kernels.packed.widen import factors_of
from monoserve_kernels.pairs import Routing
from monoserve_kernels.products.norm import gain_of
from monoserve_kernels.products.projection import Norm
from monoserve_kernels.rings import ampere, barrier, copy_async, view


@jit(in_gluon=True)
def _aim_inputs(x: Pointer, routing: Routing, tile: Value, S: gl.constexpr) -> Value:
    """Returns the first step's addresses as [slices * tokens, columns], their inputs, and which tokens exist."""
    LAYOUT: gl.constexpr = staging.tokens_layout(S.slices * S.tokens, S.columns, gl.num_warps())
    i = gl.arange(0, S.slices * S.tokens, gl.SliceLayout(1, LAYOUT))[:, None]
    _, first, pair = staging.slice_of(routing, tile, i // S.tokens, S)
    column = first + gl.arange(0, S.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    token = staging.tokens_of(routing, tile, i % S.tokens, S)
    source = token // S.shared_by if S.sharers == S.slices else pair
    return x + source.to(gl.int64) * S.inputs + column, column, token >= 0


@jit(in_gluon=True)
def _inputs_from(aimed: Value, first: Value, S: gl.constexpr) -> Value:
    return aimed[0] + first, aimed[2] & (aimed[1] < S.inputs - first)


@jit(in_gluon=True)
def _store_normalized(inputs: Value, aimed: Value, gains: Value, norm: Value, S: gl.constexpr) -> None:
    """Fills a stage for every step with the norm of the inputs."""
    loaded: Value = ()
    for step in gl.static_range(S.steps):
        at, is_inside = _inputs_from(aimed, step * S.slices * S.columns, S)
        loaded += (gl.load(at, is_inside, 0.0).to(gl.float32),)
    squares = loaded[0] * loaded[0]
    for step in gl.static_range(1, S.steps):
        squares += loaded[step] * loaded[step]
    token = gl.arange(0, S.slices * S.tokens, gl.SliceLayout(1, squares.type.layout))[:, None] % S.tokens
    by_slice = gl.sum(squares, 1)[:, None]
    total = gl.zeros_like(by_slice)
    for each in gl.static_range(S.tokens):
        total = gl.where(token == each, gl.sum(gl.where(token == each, by_slice, 0.0), 0)[None, :], total)
    scale = gl.rsqrt(total / S.inputs + norm.eps)
    for step in gl.static_range(S.steps):
        inputs.index(step).store((loaded[step] * scale * gain_of(gains[step], norm)).to(inputs.dtype))


@jit(in_gluon=True)
def _load_ends(given: Value, tile: Value, across: Value, LAYOUT: gl.constexpr, KINDS: gl.constexpr) -> Value:
    """Returns the factor and the term that each slice's sums need, as [slices, rows]."""
    S: gl.constexpr = KINDS[1]
    weight, bias, routing = given[0], given[1], given[2]
    number = gl.arange(0, S.slices, gl.SliceLayout(1, LAYOUT))[:, None]
    expert, _, pair = staging.slice_of(routing, tile, number, S)
    rows = tiles.row_of(expert, across, gl.arange(0, S.rows, gl.SliceLayout(0, LAYOUT))[None, :], S)
    share = gl.full([1, 1], 1.0, gl.float32, LAYOUT)
    if S.sharers != S.slices:
        share = gl.load(routing.shares + pair, number // S.sharers < S.top_k, 0.0)
    return share, factors_of(weight, rows, KINDS[0], KINDS[2]), 0.0 if bias is None else gl.load(bias + rows)


@jit("count", in_gluon=True)
def _packed_sliced(
    x: Pointer,
    weight: Value,
    bias: Pointer,
    norm: Value,
    routing: Routing,
    out: Pointer,
    count: Value,
    E: gl.constexpr,
    S: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.dtype.element_ty
    STRIDE: gl.constexpr = S.sharers * S.columns
    AHEAD: gl.constexpr = S.stages if S.stages == S.steps else S.stages - 1
    SLOTS: gl.constexpr = S.stages if norm is None else S.steps
    WAITS_FIRST: gl.constexpr = routing is not None and S.sharers == S.slices
    ADDS_HELD: gl.constexpr = S.added and S.tokens <= 16
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [S.slices, gl.num_warps() // S.slices, 1], [1, 16, 8])
    WORDS: gl.constexpr = staging.words_layout(S.slices, S.rows, gl.num_warps())
    STORED: gl.constexpr = staging.tokens_layout(S.tokens, S.rows // S.parts, gl.num_warps())
    PHASES: gl.constexpr = min(S.tokens, 8)
    SHAPE: gl.constexpr = [SLOTS, S.slices * S.tokens, S.columns]
    inputs = gl.allocate_shared_memory(DTYPE, SHAPE, gl.SwizzledSharedLayout(8, 1, PHASES, [1, 0]))
    buffers = staging.allocate(E, S)
    down, across = gl.program_id(0) // S.across, gl.program_id(0) % S.across
    if WAITS_FIRST and not S.experts:
        wait_for_previous()
    release_next()
    if S.experts:
        wait_for_previous()
        tile = staging.tile_at(down, staging.load_counts(routing, S), S)
        if tile[0] < 0:
            return
    elif routing is None:
        tile = staging.tile_at(down, count, S)
    else:
        expert = gl.load(routing.chosen + down * (1 if WAITS_FIRST else S.top_k))
        tile = gl.maximum(expert, 0), down, gl.where(expert < 0, 0, 1)
    aimed = staging.aim(weight, routing, tile, across, E, S)
    for step in gl.static_range(AHEAD):
        staging.copy_step(buffers, step, aimed, weight, step * STRIDE, E, S)
        if norm is not None:
            ampere.async_copy.commit_group()
    aimed_inputs = _aim_inputs(x, routing, tile, S)
    gains: Value = ()
    if norm is not None:
        for first in gl.static_range(0, S.steps * STRIDE, STRIDE):
            gains += (gl.load(norm.weight + aimed_inputs[1] + first, aimed_inputs[1] < S.inputs - first, 0.0),)
    share, factors, biases = _load_ends((weight, bias, routing), tile, across, gl.SliceLayout(2, SUMS), (E, S, DTYPE))
    if not WAITS_FIRST:
        wait_for_previous()

    tokens = staging.tokens_of(routing, tile, gl.arange(0, S.tokens, gl.SliceLayout(1, STORED)), S)[:, None]
    outputs = across * (S.rows // S.parts) + gl.arange(0, S.rows // S.parts, gl.SliceLayout(0, STORED))[None, :]
    if ADDS_HELD:  # there are registers to spare, and at the end the load would be waited for
        targets = tiles.targets_of(out, tokens, outputs, S)
        held = gl.load(targets[0], targets[1])
    if norm is None:
        for step in gl.static_range(AHEAD):
            at, is_inside = _inputs_from(aimed_inputs, step * STRIDE, S)
            copy_async(inputs.index(step), at, is_inside)
            ampere.async_copy.commit_group()
    else:
        _store_normalized(inputs, aimed_inputs, gains, norm, S)
    BY_SLICE: gl.constexpr = gl.SwizzledSharedLayout(8, 1, PHASES, [2, 1, 0])
    by_slice = view(inputs, DTYPE, [SLOTS, S.slices, S.tokens, S.columns], BY_SLICE)
    sums = gl.zeros([S.slices, S.rows, S.tokens], gl.float32, SUMS)
    stage, free = 0, AHEAD
    for step in range(S.steps):
        ampere.async_copy.wait_group(AHEAD - 1)
        barrier()  # all copies of this step have arrived, and all warps have left the stage of the step before
        chunks, scales, row = staging.read_step(buffers, stage, WORDS, 0, E, S)
        for chunk in gl.static_range(len(chunks)):
            left = tiles.widen_chunk(chunks[chunk], scales, weight, row, step * STRIDE, chunk, (E, S, DTYPE))
            left = gl.convert_layout(left.reshape(S.slices, S.rows, 32), gl.DotOperandLayout(0, SUMS, 2), True)
            right = by_slice.index(stage if norm is None else step).slice(32 * chunk, 32, 2).permute((0, 2, 1))
            sums = ampere.mma_v2(left, right.load(gl.DotOperandLayout(1, SUMS, 2)), sums)
            if chunk == 0:
                if S.steps > AHEAD and step + AHEAD < S.steps:  # Triton 3.6 fails if the branch is never taken
                    staging.copy_step(buffers, free, aimed, weight, (step + AHEAD) * STRIDE, E, S)
                    if norm is None:
                        coming = _inputs_from(aimed_inputs, (step + AHEAD) * STRIDE, S)
                        copy_async(inputs.index(free), coming[0], coming[1])
                ampere.async_copy.commit_group()
        stage, free = gl.where(stage == S.stages - 1, 0, stage + 1), stage
    sums *= (factors * share)[:, :, None]
    if bias is not None:
        sums += (biases * share / S.sharers)[:, :, None]
    result = gl.convert_layout(tiles.by_token(gl.sum(sums, 0), S), STORED)
    if ADDS_HELD:
        gl.store(targets[0], result + held, targets[1])
    else:
        tiles.write_tile(result, tiles.targets_of(out, tokens, outputs, S), S)


def launch_sliced(tasks: int, norm: Norm | None, arguments: dict[str, Any]) -> None:
    launch(_packed_sliced, (tasks,), **arguments, norm=norm)
