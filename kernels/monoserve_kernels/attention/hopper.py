"""Wide items on Hopper. It is written in Gluon, since Triton cannot overlap softmax with the products.

Each multiprocessor has one program, which takes items until none is left. One warp of it, the *loader*, fills a ring of
KV tiles by TMA. Two *consumers* of four warps have 64 rows each, so that one's products run while the other does its
softmax. A head of 512 has too many sums for one consumer's registers, so there both have the same rows, and half of
the columns each. FP8 tiles go to rings of their own first, from which a *widener* fills those of the consumers.

A tile of the ring is made of the pool's KV tiles, which are called *pieces* here. A page may hold NaN beyond its
sequence's end, and no mask can undo a product with that. So the last piece is read from before its start, where TMA
gives zeros, and ends with the sequence's last token.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from monoserve_kernels.attention.layer_kv import LayerKV, key_row
from monoserve_kernels.attention.merge import place_of, sink_of, write_result
from monoserve_kernels.attention.window import last_hidden
from monoserve_kernels.attention.work import AttentionWork, Parts
from monoserve_kernels.fp8 import widen
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, gl, gluon, jit, power_of_2
from monoserve_kernels.rings import (
    barrier,
    copy_by_tma,
    done_with,
    hopper,
    new_ring,
    stage_to_fill,
    stage_to_read,
    view,
)

_STRIP = 64  # columns that one TMA copy can take, with the swizzle that the tensor cores read fastest
_STAGES = 2  # of each ring


class _Sizes(NamedTuple):
    kv_heads: int
    block_size: int
    page_stride: int
    head_stride: int
    value_stride: int
    group: int
    query_step: int
    kv_parts: int
    dim: int
    window: int
    chunked: bool
    item: int
    holds_queries: bool  # in registers, which saves reading shared memory


@jit(in_gluon=True)
def _meet() -> None:
    """Both consumers meet at a barrier of the hardware's. Triton uses the lowest numbers itself."""
    gl.inline_asm_elementwise("bar.sync 8, 256; mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@jit(in_gluon=True)
def _load_tile(
    pieces: Value, ring: Value, n: Value, pages: Pointer, head_row: Value, first: Value, end: Value, S: gl.constexpr
) -> None:
    PIECE: gl.constexpr = pieces.block_shape[1]
    STRIP: gl.constexpr = pieces.block_shape[2]
    DOWN: gl.constexpr = ring[0].shape[1] // PIECE
    ACROSS: gl.constexpr = ring[0].shape[2] // STRIP
    # The tensor cores want a tile strip by strip, and each strip from top to bottom.
    targets = view(ring[0], pieces.dtype, [ring[0].shape[0] * ACROSS * DOWN, 1, PIECE, STRIP], pieces.layout)
    rows: Value = ()
    for i in gl.static_range(DOWN):
        position = gl.minimum(first + i * PIECE, end - 1)
        rows += (key_row(pages, position, head_row, S.page_stride, S.block_size),)
    stage = stage_to_fill(ring, n)
    filled = ring[1].index(stage)
    hopper.mbarrier.expect(filled, DOWN * ACROSS * pieces.block_type.nbytes)
    for i in gl.static_range(DOWN):
        shift = gl.minimum(end - first - (i + 1) * PIECE, 0)
        for j in gl.static_range(ACROSS):
            target = targets.index((stage * ACROSS + j) * DOWN + i)
            copy_by_tma(pieces, [rows[i] // PIECE, shift, j * STRIP], filled, target)


@jit(in_gluon=True)
def _keys_of(item: Pointer, PIECE: gl.constexpr) -> Value:
    """Returns the positions of an item's first key and of the end of its keys."""
    return gl.load(item + 4) * PIECE, gl.minimum(gl.load(item + 5) * PIECE, gl.load(item + 7))


@jit(in_gluon=True)
def _pass_task(numbers: Value, turn: Value, task: Value) -> None:
    stage = stage_to_fill(numbers, turn)
    numbers[0].store(gl.full([1], task, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    hopper.mbarrier.arrive(numbers[1].index(stage))


@jit(in_gluon=True)
def _hear_task(numbers: Value, turn: Value) -> Value:
    stage_to_read(numbers, turn)
    task = gl.max(numbers[0].load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    barrier()
    done_with(numbers, turn)
    return task


@jit(in_gluon=True)
def _load(
    pieces: Value, rings: Value, items: Pointer, counter: Pointer, tasks: Value, tables: Value, S: gl.constexpr
) -> None:
    """A task is an item for one KV head. The loader draws the next task, and passes its number to the consumers."""
    keys, values, numbers = rings
    pages, max_blocks, first_row = tables
    task, n, turn = gl.program_id(0), 0, 1
    _pass_task(numbers, gl.to_tensor(0), task)
    while task < tasks:
        item = items + task // S.kv_heads * S.item
        own_pages = pages + gl.load(item + 3) * max_blocks
        head_row = first_row + task % S.kv_heads * S.head_stride
        low, end = _keys_of(item, pieces.block_shape[1])
        for first in range(low, end, keys[0].shape[1]):
            _load_tile(pieces, keys, n, own_pages, head_row, first, end, S)
            _load_tile(pieces, values, n, own_pages, head_row + S.value_stride, first, end, S)
            n += 1
        drawn = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, mask=drawn == tasks - 1)  # one draw follows each task, so this was the launch's last
        task = drawn + gl.num_programs(0)
        _pass_task(numbers, turn, task)
        turn += 1


@jit(in_gluon=True)
def _widen_tile(stored: Value, ring: Value, n: Value) -> None:
    source, target = stored[0].index(stage_to_read(stored, n)), ring[0].index(stage_to_fill(ring, n))
    ROWS: gl.constexpr = max(32 * 32 * gl.num_warps() // source.shape[1], 8)  # as many as there are registers for
    ACROSS: gl.constexpr = gl.num_warps() // min(ROWS // 4, gl.num_warps())
    HELD: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps() // ACROSS, ACROSS], [1, 0])
    for i in gl.static_range(source.shape[0] // ROWS):
        target.slice(i * ROWS, ROWS).store(widen(source.slice(i * ROWS, ROWS).load(HELD), target.dtype, True))
    hopper.fence_async_shared()
    barrier()
    done_with(stored, n)
    hopper.mbarrier.arrive(ring[1].index(n % ring[1].shape[0]))


@jit(in_gluon=True)
def _widen(stored: Value, rings: Value, items: Pointer, tasks: Value, PIECE: gl.constexpr, S: gl.constexpr) -> None:
    task, n, turn = _hear_task(rings[2], gl.to_tensor(0)), 0, 1
    while task < tasks:
        low, end = _keys_of(items + task // S.kv_heads * S.item, PIECE)
        for _ in range(low, end, rings[0][0].shape[1]):
            _widen_tile(stored[0], rings[0], n)
            _widen_tile(stored[1], rings[1], n)
            n += 1
        task = _hear_task(rings[2], turn)
        turn += 1


@jit(in_gluon=True)
def _weigh(
    scores: Value,
    first: Value,
    bounds: Value,
    ahead: Value,
    scale: Value,
    top: Value,
    PIECE: gl.constexpr,
    S: gl.constexpr,
) -> Value:
    """Returns a tile's softmax weights, the new maxima, and the decay of what came before. All are in base 2."""
    position, last, end, row = bounds
    KEYS: gl.constexpr = scores.shape[1]
    is_edge = first + KEYS > gl.minimum(position + 1, end)
    if S.window:
        is_edge |= first <= last_hidden(last, S.window, S.chunked)
    if is_edge:
        # A thread's columns differ from its neighbours' in two bits alone. With those on the other side of each
        # comparison, the columns are constants; otherwise they would be kept in registers, and spill.
        column = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        column, origin = column & ~6, first + (column & 6)
        asking = (position + row // S.group)[:, None]
        tail, shift = end // PIECE * PIECE, PIECE - end % PIECE  # the last piece's keys lie this much further right
        furthest = asking if ahead is None else asking + ahead[:, None]
        before = column <= gl.minimum(furthest, tail - 1) - origin
        after = column <= gl.minimum(furthest, end - 1) + shift - origin
        if S.window:
            hidden = last_hidden(asking, S.window, S.chunked)
            before &= column > hidden - origin
            after &= column >= gl.maximum(hidden + 1, tail) + shift - origin
        else:
            after &= column >= tail + shift - origin
        scores = gl.where(before | after, scores, float("-inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - new_top[:, None]), new_top, gl.exp2(top - new_top)


@jit(in_gluon=True)
def _take_task(inputs: Value, numbers: Value, turn: Value, row: Value, column: Value, S: gl.constexpr) -> Value:
    """Returns a consumer's next task, with this part of its queries, which arrives while the last result is written."""
    qkv, items, tasks, task = inputs[0], inputs[3], inputs[4], _hear_task(numbers, turn)
    item = items + task // S.kv_heads * S.item
    start, count = gl.load(item, mask=task < tasks, other=0), gl.load(item + 1, mask=task < tasks, other=0)
    head = (start + row // S.group) * (S.group * S.query_step + S.kv_parts) * S.kv_heads
    head = head + task % S.kv_heads * (S.group * S.query_step) + row % S.group * S.query_step
    inside = (row < count * S.group) & (column < S.dim)
    return task, gl.load(qkv + head * S.dim + column, mask=inside, other=0.0, cache_modifier=".cg")


@jit(in_gluon=True)
def _consume(
    inputs: Value, rings: Value, queries: Value, PIECE: gl.constexpr, S: gl.constexpr, WHICH: gl.constexpr
) -> None:
    out, parts, items, tasks, all_scale, kv_scales, sinks, all_ahead = inputs[1:]
    keys, values, numbers = rings
    KEYS: gl.constexpr = keys[0].shape[1]
    DIM_BLOCK: gl.constexpr = keys[0].shape[2]
    HALVES: gl.constexpr = 3 - queries.shape[0]  # of the columns
    COLUMNS: gl.constexpr = DIM_BLOCK // HALVES
    FIRST_ROW: gl.constexpr = 64 * WHICH * (2 - HALVES)
    HALF: gl.constexpr = WHICH * (HALVES - 1)
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    LOADED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    BY_SUM: gl.constexpr = gl.SliceLayout(1, SUMS)
    query = queries.index(FIRST_ROW // 64)
    halves = view(values[0], query.dtype, [values[0].shape[0] * HALVES, KEYS, COLUMNS], query.layout)
    own_queries = view(queries, query.dtype, [2, 64, COLUMNS], query.layout).index(WHICH)
    no_scores = gl.zeros([64, KEYS], gl.float32, SCORES)
    row = FIRST_ROW + gl.arange(0, 64, gl.SliceLayout(1, LOADED))[:, None]
    column = HALF * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LOADED))[None, :]

    task, loaded = _take_task(inputs, numbers, gl.to_tensor(0), row, column, S)
    n, turn = 0, 1
    while task < tasks:
        item, kv_head = items + task // S.kv_heads * S.item, task % S.kv_heads
        start, count, position = gl.load(item), gl.load(item + 1), gl.load(item + 2)
        low, end = _keys_of(item, PIECE)
        if count * S.group <= FIRST_ROW:
            for _ in range(low, end, KEYS):
                stage_to_read(keys, n)
                done_with(keys, n)
                stage_to_read(values, n)
                done_with(values, n)
                n += 1
            task, loaded = _take_task(inputs, numbers, turn, row, column, S)
        else:
            if HALVES == 2:  # the other consumer may still be reading the queries of the task before
                _meet()
            own_queries.store(loaded)
            hopper.fence_async_shared()
            if HALVES == 2:
                _meet()
            else:
                barrier()
            scale = all_scale if kv_scales is None else all_scale * gl.load(kv_scales + kv_head)
            q = query.load(gl.DotOperandLayout(0, SCORES, 2)) if S.holds_queries else query

            bounds = (position, position + count - 1, end, FIRST_ROW + gl.arange(0, 64, gl.SliceLayout(1, SCORES)))
            ahead = (
                None
                if all_ahead is None
                else gl.load(all_ahead + start + bounds[3] // S.group, mask=bounds[3] < count * S.group, other=0)
            )
            top = gl.full([64], -1e30, gl.float32, gl.SliceLayout(1, SCORES))  # finite, for a row that sees no key
            if sinks is not None:
                head = kv_head * S.group + bounds[3] % S.group
                top = sink_of(sinks, head, bounds[3] < count * S.group, gl.load(item + 6))
            tile = keys[0].index(stage_to_read(keys, n)).permute((1, 0))
            scores = hopper.warpgroup_mma(q, tile, no_scores, use_acc=False, is_async=True)
            scores = hopper.warpgroup_mma_wait(0, (scores,))
            done_with(keys, n)
            exact, top, first_decay = _weigh(scores, low, bounds, ahead, scale, top, PIECE, S)
            total = gl.sum(exact, 1)
            if sinks is not None:
                total += first_decay
            weights = gl.convert_layout(exact.to(query.dtype), WEIGHTS)
            sums = gl.zeros([64, COLUMNS], gl.float32, SUMS)

            # The next tile's scores and the last tile's values are multiplied together, and softmax follows the first.
            for first in range(low + KEYS, end, KEYS):
                tile = keys[0].index(stage_to_read(keys, n + 1)).permute((1, 0))
                coming = hopper.warpgroup_mma(q, tile, no_scores, use_acc=False, is_async=True)
                half = halves.index(stage_to_read(values, n) * HALVES + HALF)
                summing = hopper.warpgroup_mma(weights, half, sums, is_async=True)
                scores = hopper.warpgroup_mma_wait(1, (coming,))
                done_with(keys, n + 1)
                exact, top, decay = _weigh(scores, first, bounds, ahead, scale, top, PIECE, S)
                total = total * decay + gl.sum(exact, 1)
                stage_to_read(values, n)  # only for its branch, or ptxas would move the next wait above the softmax
                sums, weights, exact = hopper.warpgroup_mma_wait(0, (summing, weights, exact))
                done_with(values, n)
                weights = gl.convert_layout(exact.to(query.dtype), WEIGHTS)
                sums *= gl.convert_layout(decay, BY_SUM)[:, None]
                n += 1
            half = halves.index(stage_to_read(values, n) * HALVES + HALF)
            summing = hopper.warpgroup_mma(weights, half, sums, is_async=True)
            task, loaded = _take_task(inputs, numbers, turn, row, column, S)

            own = FIRST_ROW + gl.arange(0, 64, BY_SUM)
            real, part = own < count * S.group, gl.load(item + 6)
            at = (place_of(parts, start + own // S.group, real, part) * S.kv_heads + kv_head) * S.group + own % S.group
            total = gl.convert_layout(gl.where(total == 0, 1.0, total), BY_SUM)
            log_total = gl.convert_layout(top, BY_SUM) + gl.log2(total)
            factor = (1.0 if kv_scales is None else gl.load(kv_scales + S.kv_heads + kv_head)) / total
            sums, weights = hopper.warpgroup_mma_wait(0, (summing, weights))
            done_with(values, n)
            n += 1
            columns = HALF * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS))[None, :]
            write_result(out, parts, part, at, real, columns, sums * factor[:, None], log_total, S.dim)
        turn += 1


@jit("first_row", in_gluon=True)
def _attend_wide(
    qkv: Pointer,
    pieces: Value,  # the pool's descriptor
    out: Pointer,
    items: Pointer,
    counts: Pointer,
    parts: Parts,
    pages: Pointer,
    max_blocks: Value,
    first_row: Value,
    scale: Value,
    kv_scales: Pointer,
    sinks: Pointer,
    ahead: Pointer,
    S: gl.constexpr,
    ROWS: gl.constexpr,
    KEYS: gl.constexpr,
    DIM_BLOCK: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    tasks = gl.load(counts + 1) * S.kv_heads
    if gl.program_id(0) >= gl.maximum(tasks, 1):  # at once, since this program keeps narrow ones off its multiprocessor
        return
    PIECE: gl.constexpr = pieces.block_shape[1]
    DTYPE: gl.constexpr = qkv.dtype.element_ty
    IS_FP8: gl.constexpr = pieces.dtype != DTYPE
    TILES: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    queries = gl.allocate_shared_memory(DTYPE, [ROWS // 64, 64, DIM_BLOCK], TILES)
    keys = new_ring(gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, DIM_BLOCK], TILES), STAGES, 2)
    values = new_ring(gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, DIM_BLOCK], TILES), STAGES, 2)
    numbers = new_ring(gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])), 1, 2 + IS_FP8)
    rings, inputs = (keys, values, numbers), (qkv, out, parts, items, tasks, scale, kv_scales, sinks, ahead)
    loaded = rings
    if IS_FP8:
        SHAPE: gl.constexpr = [STAGES if DIM_BLOCK <= 128 else 1, KEYS, DIM_BLOCK]  # what room the queries leave
        BYTES: gl.constexpr = gl.NVMMASharedLayout(64, 8)
        stored_keys = new_ring(gl.allocate_shared_memory(pieces.dtype, SHAPE, BYTES), SHAPE[0], 1)
        loaded = (stored_keys, new_ring(gl.allocate_shared_memory(pieces.dtype, SHAPE, BYTES), SHAPE[0], 1), numbers)
    hopper.fence_async_shared()
    wait_for_previous()
    release_next()
    tables = (pages, max_blocks, first_row)
    if IS_FP8:
        gl.warp_specialize(
            [
                (_consume, (inputs, rings, queries, PIECE, S, gl.constexpr(0))),
                (_consume, (inputs, rings, queries, PIECE, S, gl.constexpr(1))),
                (_widen, (loaded, rings, items, tasks, PIECE, S)),
                (_load, (pieces, loaded, items, counts + 3, tasks, tables, S)),
            ],
            [4, 4 if DIM_BLOCK <= 128 else 2, 1],  # wider heads need all the registers that two warps leave them
            [208, 56, 40] if DIM_BLOCK <= 128 else [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (inputs, rings, queries, PIECE, S, gl.constexpr(0))),
                (_consume, (inputs, rings, queries, PIECE, S, gl.constexpr(1))),
                (_load, (pieces, loaded, items, counts + 3, tasks, tables, S)),
            ],
            [4, 1],
            [232, 40],
        )


@functools.cache
def _piece_layout(itemsize: int) -> Any:
    return gl.NVMMASharedLayout(_STRIP * itemsize, 8 * itemsize, rank=3)


def attend_wide(kv: LayerKV, work: AttentionWork, arguments: dict[str, Any]) -> None:
    """`arguments` are those of the Triton kernels."""
    (rows, dim), piece = kv.pool.shape, work.kv_tile
    shape, strides = [rows // piece, piece, dim], [piece * dim, dim, 1]
    names = "qkv", "out", "counts", "parts", "pages", "max_blocks", "first_row", "scale", "kv_scales", "sinks"
    layout, has_room = _piece_layout(kv.pool.itemsize), dim <= 128 and kv.pool.itemsize == 2
    heads = work.group, kv.form.query_step, kv.form.kv_parts
    launch(
        _attend_wide,
        (work.wide_programs,),
        **{name: arguments[name] for name in names},
        pieces=gluon.nvidia.hopper.TensorDescriptor(arguments["pool"], shape, strides, [1, piece, _STRIP], layout),
        items=work.wide,
        ahead=work.ahead,
        S=gl.constexpr(_Sizes(*kv.layout, *heads, dim, work.window, work.chunked, work.wide.shape[1], has_room)),
        ROWS=work.wide_rows,
        KEYS=work.wide_keys,
        DIM_BLOCK=power_of_2(dim),
        STAGES=_STAGES,
        num_warps=4,
    )
