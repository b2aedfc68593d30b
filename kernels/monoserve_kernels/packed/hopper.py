"""The product of a packed matrix for many tokens on Hopper, where four warps multiply together.

A program takes *tasks* until none is left. Four warps, the *loader*, fill a ring with the weights and inputs of each
step, and go on to the next task while the last is written. Two *consumers* of four warps have half of the rows each,
and widen a chunk while the tensor cores multiply the one before.

A task is a tile, unless tiles are too few to fill the card evenly. Several tasks then *split* a tile's inputs, and the
last to finish adds up their sums, always in the same order.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch import Tensor

from monoserve_kernels.launch import launch, multiprocessors, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, gl, gluon, jit
from monoserve_kernels.packed import choice, staging, tiles
from monoserve_kernels.packed.tiles import Sizes
from monoserve_kernels.packed.widen import Encoding, factors_of
from monoserve_kernels.pairs import Routing
from monoserve_kernels.products.matmul import describe_inputs
from monoserve_kernels.products.projection import Tile
from monoserve_kernels.rings import (
    ampere,
    barrier,
    copy_async,
    copy_by_tma,
    done_with,
    hopper,
    new_ring,
    stage_to_fill,
    stage_to_read,
)

_MOST_SPLITS = gl and gl.constexpr(choice.MOST_SPLITS)


class Partials(NamedTuple):
    """Where the splits of a tile meet."""

    sums: Tensor  # flat, float32
    arrivals: Tensor  # a count for each consumer of each tile. They must start at zero, and the kernel resets them


@jit(in_gluon=True)
def _count_tasks(routing: Routing, count: Value, splits: Value, S: gl.constexpr) -> Value:
    """Returns the number of tasks, and what `_task_at` needs to know."""
    known = staging.load_counts(routing, S) if S.experts else count
    down = staging.uniform(gl.sum(gl.cdiv(known[1], S.tokens), 0)) if S.experts else gl.cdiv(count, S.tokens)
    return down * S.across * splits, known


@jit(in_gluon=True)
def _task_at(task: Value, known: Value, splits: Value, S: gl.constexpr) -> Value:
    """Returns a task's tile, that tile's place across the outputs, and the task's first step and end."""
    number, split = task // splits, task % splits
    tile = staging.tile_at(number // S.across, known, S)
    return tile, number % S.across, split * S.steps // splits, (split + 1) * S.steps // splits


@jit(in_gluon=True)
def _copy_weights(
    ring: Value, stage: Value, aimed: Value, weight: Value, first: Value, E: gl.constexpr, S: gl.constexpr
) -> None:
    staging.copy_step(ring[0][1], stage, aimed, weight, first, E, S)
    ampere.async_copy.mbarrier_arrive(ring[1].index(stage), increment_count=False)  # once a thread's copies have ended


@jit(in_gluon=True)
def _load(x: Value, given: Value, ring: Value, E: gl.constexpr, S: gl.constexpr) -> None:
    weight, routing, count, splits = given[0], given[2], given[5], given[6]
    LAYOUT: gl.constexpr = staging.tokens_layout(S.tokens, S.columns, 4)
    early = 0  # the steps whose weights are copied before the wait
    if not S.experts:
        tile, across, start, end = _task_at(gl.program_id(0), count, splits, S)
        aimed, early = staging.aim(weight, routing, tile, across, E, S), gl.minimum(end - start, S.stages)
        for stage in range(early):
            _copy_weights(ring, stage, aimed, weight, (start + stage) * S.columns, E, S)
    wait_for_previous()
    tasks, known = _count_tasks(routing, count, splits, S)
    n = 0
    for task in range(gl.program_id(0), tasks, gl.num_programs(0)):
        tile, across, start, end = _task_at(task, known, splits, S)
        aimed = staging.aim(weight, routing, tile, across, E, S)
        if S.experts:
            column = gl.arange(0, S.columns, gl.SliceLayout(0, LAYOUT))[None, :]
            pairs = staging.tokens_of(routing, tile, gl.arange(0, S.tokens, gl.SliceLayout(1, LAYOUT)), S)
            sources = gl.where(pairs < 0, -1, pairs // S.shared_by)[:, None]
        for first in range(start * S.columns, end * S.columns, S.columns):
            stage = stage_to_fill(ring, n)
            filled, inputs = ring[1].index(stage), ring[0][0].index(stage)
            if S.experts:
                at = x + first + column + sources.to(gl.int64) * S.inputs
                copy_async(inputs, at, (sources >= 0) & (column < S.inputs - first), ".cg")
            else:
                hopper.mbarrier.expect(filled, x.block_type.nbytes)
                copy_by_tma(x, [tile[1], first], filled, inputs)
            if n >= early:
                _copy_weights(ring, stage, aimed, weight, first, E, S)
            n += 1
    ampere.async_copy.commit_group()
    ampere.async_copy.wait_group(0)


@jit(in_gluon=True)
def _multiply(
    weight: Value, ring: Value, n: Value, task: Value, sums: Value, WHICH: gl.constexpr, KINDS: gl.constexpr
) -> Value:
    S: gl.constexpr = KINDS[1]
    WORDS: gl.constexpr = staging.words_layout(1, S.rows // 2, 4)
    for first in range(task[2] * S.columns, task[3] * S.columns, S.columns):
        gl.assume(n >= 0)
        stage, summing = stage_to_read(ring, n), sums
        chunks, scales, row = staging.read_step(ring[0][1], stage, WORDS, WHICH, KINDS[0], S)
        for chunk in gl.static_range(len(chunks)):
            left = tiles.widen_chunk(chunks[chunk], scales, weight, row, first, chunk, KINDS)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, sums.type.layout, 2), True)
            right = ring[0][0].index(stage).slice(0, sums.shape[1]).slice(32 * chunk, 32, 1).permute((1, 0))
            summing = hopper.warpgroup_mma(left, right, summing, is_async=True)
        # If a product were still running at the loop's end, ptxas would wait after every one.
        sums = hopper.warpgroup_mma_wait(0, (summing,))
        done_with(ring, n)
        n += 1
    return sums


@jit(in_gluon=True)
def _meet(sums: Value, partials: Partials, number: Value, splits: Value, WHICH: gl.constexpr, S: gl.constexpr) -> Value:
    """Leaves a split's sums for the others. Returns whether it is its tile's last, and if so the total."""
    ROWS: gl.constexpr = sums.shape[0]
    row = gl.arange(WHICH * ROWS, (WHICH + 1) * ROWS, gl.SliceLayout(1, sums.type.layout))[:, None]
    token = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
    offsets = token // 8 * (8 * S.rows) + row * 8 + token % 8  # so that a warp's sums lie together
    gl.store(partials.sums + number * (S.rows * S.tokens) + offsets, sums)
    barrier()  # one thread counts, and must publish the sums of all
    counter = partials.arrivals + number // splits * 2 + WHICH
    is_last = gl.atomic_add(counter, 1, sem="acq_rel") == splits - 1
    if is_last:
        gl.store(counter, 0)
        at = partials.sums + number // splits * splits * (S.rows * S.tokens) + offsets
        sums = gl.load(at, cache_modifier=".cg")
        for split in gl.static_range(1, _MOST_SPLITS):
            sums += gl.load(at + split * (S.rows * S.tokens), split < splits, 0.0, cache_modifier=".cg")
    return is_last, sums


@jit(in_gluon=True)
def _do_task(
    given: Value, ring: Value, n: Value, number: Value, task: Value, WHICH: gl.constexpr, KINDS: gl.constexpr
) -> None:
    """KINDS ends with the number of tokens to multiply by."""
    S: gl.constexpr = KINDS[1]
    TOKENS: gl.constexpr = KINDS[3]
    ROWS: gl.constexpr = S.rows // 2
    OUTPUTS: gl.constexpr = ROWS // S.parts
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16])
    STORED: gl.constexpr = staging.tokens_layout(TOKENS, OUTPUTS, 4)
    weight, bias, routing, partials, out, splits = given[0], given[1], given[2], given[3], given[4], given[6]
    row = tiles.row_of(task[0][0], task[1], WHICH * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))[:, None], S)
    factors = factors_of(weight, row, KINDS[0], KINDS[2])
    if bias is not None:
        biases = gl.load(bias + row)
    sums = _multiply(weight, ring, n, task, gl.zeros([ROWS, TOKENS], gl.float32, SUMS), WHICH, KINDS)
    is_last = True
    if partials is not None and splits > 1:
        is_last, sums = _meet(sums, partials, number, splits, WHICH, S)
    if is_last:
        tokens = staging.tokens_of(routing, task[0], gl.arange(0, TOKENS, gl.SliceLayout(1, STORED)), S)[:, None]
        sums *= factors
        if bias is not None:
            sums += biases
        outputs = (2 * task[1] + WHICH) * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(0, STORED))[None, :]
        result = gl.convert_layout(tiles.by_token(sums, S).to(KINDS[2]), STORED)
        tiles.write_tile(result, tiles.targets_of(out, tokens, outputs, S), S)


@jit(in_gluon=True)
def _consume(given: Value, ring: Value, WHICH: gl.constexpr, E: gl.constexpr, S: gl.constexpr) -> None:
    DTYPE: gl.constexpr = given[4].dtype.element_ty
    # The last tile across may have no rows for the second consumer. Triton 3.6 fails if that branch is always taken.
    MAY_IDLE: gl.constexpr = WHICH == 1 and S.across > 1 and (S.parts * S.outputs - 1) % S.rows < S.rows // 2
    wait_for_previous()
    tasks, known = _count_tasks(given[2], given[5], given[6], S)
    n = 0
    for number in range(gl.program_id(0), tasks, gl.num_programs(0)):
        task = _task_at(number, known, given[6], S)
        if MAY_IDLE and task[1] == S.across - 1:
            for step in range(n, n + task[3] - task[2]):
                stage_to_read(ring, step)
                barrier()  # no warp may miss a stage
                done_with(ring, step)
        elif S.tokens > 64 and task[0][2] <= S.tokens // 2:  # the last tile of a matrix or an expert may be half empty
            _do_task(given, ring, n, number, task, WHICH, (E, S, DTYPE, S.tokens // 2))
        else:
            _do_task(given, ring, n, number, task, WHICH, (E, S, DTYPE, S.tokens))
        n += task[3] - task[2]


@jit("count", "splits", in_gluon=True)
def _packed_hopper(
    x: Value,  # a descriptor; with a routing, a pointer
    weight: Value,
    bias: Pointer,
    routing: Routing,
    partials: Partials,
    out: Pointer,
    count: Value,
    splits: Value,  # a constant if there are no partials
    E: gl.constexpr,
    S: gl.constexpr,
    REGISTERS: gl.constexpr,  # of a consumer's thread
) -> None:
    release_next()
    SHAPE: gl.constexpr = [S.stages, S.tokens, S.columns]
    inputs = gl.allocate_shared_memory(out.dtype.element_ty, SHAPE, gl.NVMMASharedLayout(128, 16))
    ring = new_ring((inputs, staging.allocate(E, S)), S.stages, 2, 128 + (routing is None))
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_load, (x, (weight, bias, routing, partials, out, count, splits), ring, E, S)),
            (_consume, ((weight, bias, routing, partials, out, count, splits), ring, gl.constexpr(0), E, S)),
            (_consume, ((weight, bias, routing, partials, out, count, splits), ring, gl.constexpr(1), E, S)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )


@functools.cache
def _inputs_layout() -> Any:
    return gl.NVMMASharedLayout(128, 16)


def launch_persistent(
    tasks: int, tile: Tile, encoding: Encoding, sizes: Sizes, partials: Partials | None, arguments: dict[str, Any]
) -> None:
    """`tasks` counts the tiles. Without `partials`, none is split."""
    x, count, together = arguments["x"], arguments["count"], choice.programs_together(tile, encoding)
    programs, partials = together * multiprocessors(x.device), partials if tile.tokens <= choice.WIDEST_SPLIT else None
    splits = choice.splits_for(tile, count, sizes.across, sizes.steps, programs) if partials else 1
    if not sizes.experts:
        plain = describe_inputs(x, count, tile)
        x = gluon.nvidia.hopper.TensorDescriptor(x, plain.shape, plain.strides, plain.block_shape, _inputs_layout())
    launch(
        _packed_hopper,
        (min(tasks * splits, programs),),
        **arguments | {"x": x},
        partials=partials,
        splits=splits if partials else gl.constexpr(1),
        REGISTERS=224 if together == 1 else 96,
        maxnreg=168 if together == 1 else 80,  # on average, with the loader's
    )
