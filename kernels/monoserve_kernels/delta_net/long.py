"""The layer for long members, in four kernels. Only the third takes a member's chunks in order.

With S the matrix before a chunk, and `since` and `until` each token's decay since the chunk's start and until its end:

    updates = solved (V - since (K S^T))
    outputs = since (Q S^T) + scores updates
    S = since[last] S + (until updates)^T K

`solved` and `scores` do not depend on S, so all chunks compute them at once. Rows beyond a chunk's end belong to other
members and may be NaN, so every load is masked. The grids fit the usual batch, and programs stride over further work.
Before it waits under PDL, a program reads only the work lists and what earlier steps wrote to the cells.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from monoserve_kernels.delta_net.cells import (
    find_checkpoint,
    find_log,
    first_columns,
    held_inputs,
    load_item,
    load_matrix,
    matrix_rows,
    new_inputs,
    replay,
    save_history,
)
from monoserve_kernels.delta_net.layout import DeltaInputs, DeltaRows, DeltaWeights
from monoserve_kernels.delta_net.pointwise import gated_norm, load_gate, load_taps, log_decay, slide, with_length
from monoserve_kernels.delta_net.tiles import Tiles
from monoserve_kernels.delta_net.work import CHUNK, DeltaWork, most_long
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, ceil_div, jit, tl

_USUAL_LONG = 8  # members


@jit()
def _load_chunk(work: DeltaWork, index: Value, S: tl.constexpr) -> Value:
    """Returns a chunk's member, its first position, that token's place in the batch, and its number of tokens."""
    at = work.chunks + 3 * index
    item, first = load_item(work.long, tl.load(at), S), tl.load(at + 1)
    return item, first, item.start + first - item.begin, tl.load(at + 2) - first


@jit()
def _tile(
    base: Pointer, token: Value, head: Value, column: Value, HEADS: tl.constexpr, SIZE: tl.constexpr, S: tl.constexpr
) -> Value:
    """Returns pointers to a chunk's rows of one head, in a tensor of [tokens, HEADS, SIZE]."""
    return base + (token * HEADS + head) * SIZE + (tl.arange(0, S.chunk)[:, None] * (HEADS * SIZE) + column[None, :])


@jit()
def _convolve_head(
    out: Pointer, source: Value, chunk: Value, length: Value, STRIDE: tl.constexpr, S: tl.constexpr, RUN: tl.constexpr
) -> None:
    """Convolves a chunk's queries, keys or values of one head, and scales each to `length` if there is one.

    Each row of a tile slides over RUN tokens, so that a thread loads and widens an input once, not once for each tap.
    """
    qkv, taps, channel, column = source
    checkpoint, log, item, first, count = chunk
    weights = load_taps(taps + column * S.taps, S)
    run = tl.arange(0, S.chunk // RUN)[:, None] * RUN
    window: Value = ()
    for tap in tl.static_range(tl.constexpr(S.taps - 1)):
        row = run - (S.taps - 1) + tap
        held = held_inputs(checkpoint, log, item, first + row, S) + channel
        at = tl.where(first + row < item.begin, held, qkv + row * S.qkv_stride)
        window += (tl.load(at + column, mask=(first + row >= 0) & (row < count), other=0.0),)
    news: Value = ()
    for step in tl.static_range(RUN):  # a load could not be moved before an earlier store
        news += (tl.load(qkv + (run + step) * S.qkv_stride + column, mask=run + step < count, other=0.0),)
    for step in tl.static_range(RUN):
        x, window = slide(weights, window, news[step])
        if length is not None:
            x = with_length(x, length)
        tl.store(out + (run + step) * STRIDE + column, x, mask=run + step < count)


@jit("layer")
def _convolve(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: Pointer,
    rows: DeltaRows,
    work: DeltaWork,
    layer: Value,
    S: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Writes `q`, `k` and `v`. The first axis of the grid runs over the heads of all three."""
    release_next()
    K: tl.constexpr = S.key_size
    V: tl.constexpr = S.value_size
    kind, key_head = tl.program_id(0) // S.key_heads, tl.program_id(0) % S.key_heads
    head = tl.where(kind < 2, key_head * (S.value_heads // S.key_heads), tl.program_id(0) - 2 * S.key_heads)
    cell, key, value = layer * S.value_heads + head, tl.arange(0, K), tl.arange(0, V)
    columns = first_columns(head, S)
    column = tl.where(kind == 0, columns[0], tl.where(kind == 1, columns[1], columns[2]))
    channel = tl.minimum(kind, 2) * K
    for index in tl.range(tl.program_id(1), tl.load(work.counts + 2), tl.num_programs(1), disable_licm=True):
        item, first, token, count = _load_chunk(work, index, S)
        checkpoint = find_checkpoint(pool, rows.checkpoint_pages, item, cell, S)
        chunk = (checkpoint, find_log(pool, rows.log_pages, item, cell, S), item, first, count)
        wait_for_previous()
        qkv, taps = inputs.qkv + token * S.qkv_stride + column, weights.convolution + column * S.taps
        if kind < 2:
            out = tl.where(kind == 0, work.q, work.k) + (token * S.key_heads + key_head) * K
            length = tl.where(kind == 0, K**-0.5, 1.0)
            _convolve_head(out, (qkv, taps, channel, key), chunk, length, S.key_heads * K, S, RUN)
        else:
            out = work.v + (token * S.value_heads + head) * V
            _convolve_head(out, (qkv, taps, channel, value), chunk, None, S.value_heads * V, S, RUN)
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait_for_previous()


@jit()
def _invert(lower: Value, S: tl.constexpr) -> Value:
    """Returns the inverse of the identity plus a strictly lower triangle.

    Each round joins the inverses of pairs of blocks on the diagonal. A power series would take as many products, but
    its terms grow huge and cancel where keys repeat. Here no element of a block's inverse is above 1.
    """
    row, column = tl.arange(0, S.chunk)[:, None], tl.arange(0, S.chunk)[None, :]
    apart = row ^ column  # its highest bit is the size of the blocks that an element joins
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(lower.dtype)
    size = 2
    while size < S.chunk:
        joining = tl.where((apart >= size) & (apart < 2 * size), lower, 0.0)
        half = tl.dot(joining, inverse, input_precision="ieee").to(lower.dtype)
        inverse -= tl.dot(inverse, half, input_precision="ieee").to(lower.dtype)
        size *= 2
    return inverse


@jit()
def _solve(inputs: DeltaInputs, weights: DeltaWeights, work: Value, max_tokens: Value, S: tl.constexpr) -> None:
    """Writes `solved`, `scores` and `decays`."""
    release_next()
    K: tl.constexpr = S.key_size
    dtype: tl.constexpr = work.k.dtype.element_ty
    IS_EXACT: tl.constexpr = dtype == tl.float32
    STEP: tl.constexpr = 16 if IS_EXACT else K  # an exact product holds its operands in registers
    CHUNK: tl.constexpr = S.chunk
    head = tl.program_id(0)
    key_head, gate = head // (S.value_heads // S.key_heads), load_gate(weights, head)
    i = tl.arange(0, S.chunk)
    for index in tl.range(tl.program_id(1), tl.load(work.counts + 2), tl.num_programs(1), disable_licm=True):
        _, _, token, count = _load_chunk(work, index, S)
        real = i < count
        wait_for_previous()
        a = tl.load(inputs.a + (token + i) * S.a_stride + head, mask=real, other=0.0)
        b = tl.load(inputs.b + (token + i) * S.b_stride + head, mask=real, other=0.0)
        qk, kk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
        for low in range(0, K, STEP):
            key = low + tl.arange(0, STEP)
            q = tl.load(_tile(work.q, token, key_head, key, S.key_heads, K, S), real[:, None], 0.0)
            k = tl.load(_tile(work.k, token, key_head, key, S.key_heads, K, S), real[:, None], 0.0)
            qk, kk = tl.dot(q, k.T, qk, input_precision="ieee"), tl.dot(k, k.T, kk, input_precision="ieee")

        # These sums can reach thousands, and their differences must still be as exact as the activations.
        g = tl.where(real, log_decay(a, gate), 0.0).to(tl.float64 if IS_EXACT else tl.float32)
        total = tl.cumsum(g, 0)
        decays = work.decays + (head * max_tokens + token + i) * 2
        tl.store(decays, tl.exp(total.to(tl.float32)), mask=real)
        tl.store(decays + 1, tl.exp((tl.min(total) - total).to(tl.float32)), mask=real)
        between = tl.exp(tl.where(i[:, None] >= i[None, :], (total[:, None] - total[None, :]).to(tl.float32), -1e30))

        tl.store(_tile(work.scores, token, head, i, S.value_heads, S.chunk, S), between * qk, mask=real[:, None])
        beta = tl.sigmoid(b.to(tl.float32))
        lower = tl.where(i[:, None] > i[None, :], beta[:, None] * between * kk, 0.0)
        solved = _invert(lower.to(dtype), S) * beta[None, :]
        tl.store(_tile(work.solved, token, head, i, S.value_heads, S.chunk, S), solved, mask=real[:, None])
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait_for_previous()


@jit("layer")
def _scan(
    out: Pointer,
    pool: Pointer,
    rows: DeltaRows,
    work: Value,
    layer: Value,
    max_tokens: Value,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Carries ROWS rows of a matrix through a member's chunks. Writes the outputs, the matrices and the log's updates.

    Everything is transposed, to [ROWS, tokens], so that each product's result is the next one's left operand and stays
    in registers.
    """
    release_next()
    K: tl.constexpr = S.key_size
    V: tl.constexpr = S.value_size
    HEADS: tl.constexpr = S.value_heads
    dtype: tl.constexpr = work.k.dtype.element_ty
    head, value = tl.program_id(0) // (V // ROWS), tl.program_id(0) % (V // ROWS) * ROWS + tl.arange(0, ROWS)
    key_head, cell = head // (HEADS // S.key_heads), layer * HEADS + head
    i, key = tl.arange(0, S.chunk), tl.arange(0, K)
    for index in tl.range(tl.program_id(1), tl.load(work.counts + 1), tl.num_programs(1), disable_licm=True):
        item = load_item(work.long, index, S)
        log = find_log(pool, rows.log_pages, item, cell, S)
        matrix = load_matrix(find_checkpoint(pool, rows.checkpoint_pages, item, cell, S), item, value, S)
        wait_for_previous()
        low = item.old
        for part in tl.range(3, disable_licm=True):  # up to the snapshot, to the new checkpoint, and to the end
            high = tl.where(part == 0, tl.maximum(item.snapshot, low), tl.where(part == 1, item.new, item.end))
            logged = tl.minimum(high, item.begin)
            for first in tl.range(low, logged, S.fold, num_stages=1, disable_licm=True):
                matrix = replay(matrix, log, first, logged, value, S)
            tl.debug_barrier()  # what follows overwrites parts of the cells that other threads have read

            for first in tl.range(tl.maximum(low, item.begin), high, S.chunk, num_stages=STAGES):
                token, count = item.start + first - item.begin, tl.minimum(high - first, S.chunk)
                real = i[:, None] < count
                decays = work.decays + (head * max_tokens + token) * 2
                since, until = tl.load(decays + i[:, None] * 2 + tl.arange(0, 2), real, 0.0).split()
                whole = tl.load(decays + (count - 1) * 2)

                # Each tile is loaded just before its use. In float32, shared memory cannot hold them all.
                before = matrix.to(dtype)
                k = tl.load(_tile(work.k, token, key_head, key, S.key_heads, K, S), real, 0.0)
                recalled = (tl.dot(before, k.T, input_precision="ieee") * -since[None, :]).to(dtype)
                q = tl.load(_tile(work.q, token, key_head, key, S.key_heads, K, S), real, 0.0)
                outputs = tl.dot(before, q.T, input_precision="ieee") * since[None, :]
                v = tl.load(_tile(work.v, token, head, value, HEADS, V, S), real, 0.0)
                solved = tl.load(_tile(work.solved, token, head, i, HEADS, S.chunk, S), real, 0.0)
                # Subtracting first would save a product, but Triton would then prefetch `v` into registers.
                updates = tl.dot(v.T, solved.T, input_precision="ieee")
                updates = tl.dot(recalled, solved.T, updates, input_precision="ieee")
                scores = tl.load(_tile(work.scores, token, head, i, HEADS, S.chunk, S), real, 0.0)
                outputs = tl.dot(updates.to(dtype), scores.T, outputs, input_precision="ieee")
                tl.store(_tile(out, token, head, value, HEADS, V, S), outputs.to(out.dtype.element_ty).T, mask=real)
                if part == 2:
                    entries = log.updates + ((first + i) % S.log_entries * V)[:, None] + value[None, :]
                    tl.store(entries, updates.to(dtype).T, mask=real)
                matrix = tl.dot((updates * until[None, :]).to(dtype), k, matrix * whole, input_precision="ieee")

            if (part < 2) & (high > item.old):
                pages = tl.where(part == 0, rows.snapshot_pages, rows.checkpoint_pages)
                tl.store(matrix_rows(find_checkpoint(pool, pages, item, cell, S), value, S), matrix)
            low = high
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait_for_previous()


@jit("layer")
def _finish(
    out: Pointer,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: Pointer,
    rows: DeltaRows,
    work: DeltaWork,
    layer: Value,
    S: tl.constexpr,
) -> None:
    """Applies the gated norm. A member's last chunk also writes those parts of its cells that all of `_scan`'s or
    `_convolve`'s programs had to read first: the convolution's inputs, and the log's keys and decays.
    """
    release_next()
    K: tl.constexpr = S.key_size
    V: tl.constexpr = S.value_size
    head = tl.program_id(0)
    i, value = tl.arange(0, S.chunk), tl.arange(0, V)
    for index in tl.range(tl.program_id(1), tl.load(work.counts + 2), tl.num_programs(1), disable_licm=True):
        item, first, token, count = _load_chunk(work, index, S)
        real = i < count
        gain = tl.load(weights.norm + value)[None, :]
        wait_for_previous()
        at = _tile(out, token, head, value, S.value_heads, V, S)
        z = tl.load(inputs.z + (token + i)[:, None] * S.z_stride + head * V + value[None, :], real[:, None], 0.0)
        x = tl.load(at, real[:, None], 0.0).to(tl.float32)
        tl.store(at, gated_norm(x, z, gain, weights.eps, S), mask=real[:, None])

        if first + count == item.end:
            cell = layer * S.value_heads + head
            log = find_log(pool, rows.log_pages, item, cell, S)
            for which in tl.static_range(2):
                saved = (item.snapshot, item.new)[which]
                if saved > item.old:
                    target = find_checkpoint(pool, (rows.snapshot_pages, rows.checkpoint_pages)[which], item, cell, S)
                    save_history(target, saved, inputs.qkv, log, item, head, S)
            tl.debug_barrier()  # the ring of inputs has been read, and is now overwritten
            channel = tl.arange(0, S.channel_tile)[None, :]
            for low in range(tl.maximum(item.end - S.log_inputs, item.begin), item.end, S.taps):
                position = low + tl.arange(0, S.taps)[:, None]
                inside = (position < item.end) & (channel < S.channels)
                recent = tl.load(new_inputs(inputs.qkv, item, head, position, channel, S), mask=inside)
                tl.store(log.inputs + position % S.log_inputs * S.channels + channel, recent, mask=inside)
            if first >= item.new:
                entry, key = (first + i) % S.log_entries, tl.arange(0, K)
                key_head = head // (S.value_heads // S.key_heads)
                keys = tl.load(_tile(work.k, token, key_head, key, S.key_heads, K, S), mask=real[:, None])
                tl.store(log.keys + entry[:, None] * K + key[None, :], keys, mask=real[:, None])
                a = tl.load(inputs.a + (token + i) * S.a_stride + head, mask=real, other=0.0)
                tl.store(log.decays + entry, log_decay(a, load_gate(weights, head)), mask=real)
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait_for_previous()


def step_long(out: Tensor, work: DeltaWork, arguments: dict[str, Any], tiles: Tiles) -> None:
    members = min(most_long(len(out), len(work.long)), _USUAL_LONG)
    if not members:
        return
    sizes, chunks, max_tokens = arguments["S"], ceil_div(len(out), CHUNK) + members, work.decays.shape[1]
    heads, scan_rows = sizes.value_heads, min(tiles.scan_rows, sizes.value_size)

    def some(*names: str) -> dict[str, Any]:
        return {name: arguments[name] for name in (*names, "work", "S")}

    launch(
        _convolve,
        (2 * sizes.key_heads + heads, chunks),
        **arguments,
        RUN=tiles.convolve_run,
        num_warps=tiles.convolve_warps,
        num_stages=1,
    )
    launch(
        _solve,
        (heads, chunks),
        **some("inputs", "weights"),
        max_tokens=max_tokens,
        num_warps=tiles.solve_warps,
        maxnreg=tiles.solve_registers,
        num_stages=1,
    )
    launch(
        _scan,
        (heads * sizes.value_size // scan_rows, members),
        out=out,
        **some("pool", "rows", "layer"),
        max_tokens=max_tokens,
        ROWS=scan_rows,
        STAGES=tiles.scan_stages,
        num_warps=tiles.scan_warps,
        num_stages=1,
    )
    launch(_finish, (heads, chunks), out=out, **arguments, num_warps=tiles.finish_warps, num_stages=1)
