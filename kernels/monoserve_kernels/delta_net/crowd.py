"""The layer for a step in which many members decode one token each, without drafts.

short.py forms each head's matrix, which takes longer than reading it. But one token needs only two products with the
matrix: its update and its output are each the checkpoint times a *probe*, plus a *rest* that comes from the token and
the log. So one kernel makes the probes and the rests, and a second does little but read the checkpoints. It forms a
matrix only when the checkpoint moves.

Only earlier steps wrote the checkpoints and the log's earlier entries, so under PDL both read them before they wait.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from monoserve_kernels.delta_net.cells import (
    find_checkpoint,
    find_short,
    load_entries,
    load_matrix,
    matrix_rows,
    prefetch_matrix,
    replay,
    save_history,
)
from monoserve_kernels.delta_net.layout import DeltaInputs, DeltaRows, DeltaWeights
from monoserve_kernels.delta_net.one_token import load_convolution, take_token
from monoserve_kernels.delta_net.pointwise import gated_norm, load_gate
from monoserve_kernels.delta_net.tiles import Tiles
from monoserve_kernels.delta_net.work import DeltaWork
from monoserve_kernels.launch import launch, multiprocessors, release_next, wait_for_previous
from monoserve_kernels.operation import Pointer, Value, jit, tl


@jit("layer")
def _make_probes(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: Pointer,
    rows: DeltaRows,
    work: DeltaWork,
    layer: Value,
    S: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    release_next()
    K: tl.constexpr = S.key_size
    V: tl.constexpr = S.value_size
    index, key, value = tl.program_id(0), tl.arange(0, K), tl.arange(0, V)
    if index >= tl.load(work.counts) * S.value_heads:
        wait_for_previous()
        return
    item, head, _cell, checkpoint, log = find_short(pool, rows, work, layer, index, S)
    taps, windows = load_convolution(weights, checkpoint, log, item, head, S)
    keys, updates, until, checkpoint_decay = load_entries(log, item.old, item.begin, value, S)
    gate = load_gate(weights, head)
    wait_for_previous()

    q, k, v, decay, beta, _ = take_token(inputs, taps, windows, gate, log, item.start, item.begin, head, S)
    if index < PREFETCH:  # memory would be idle until the next kernel has room
        prefetch_matrix(checkpoint, item, S)
    # With M for the matrix before the token, the update is beta (v - decay M k), and the output is
    # decay M q + (q . k) update.
    overlap, for_update = tl.sum(q * k), -beta * decay * k
    probes, rests = (for_update, decay * q + overlap * for_update), (beta * v, overlap * beta * v)
    for which in tl.static_range(2):
        logged = tl.sum(updates * (until * tl.sum(keys * probes[which][None, :], 1))[:, None], 0)
        at = work.probes + (2 * index + which) * (K + V)
        tl.store(at + key, checkpoint_decay * probes[which])
        tl.store(at + K + value, rests[which] + logged)


@jit("layer")
def _apply_probes(
    out: Pointer,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: Pointer,
    rows: DeltaRows,
    work: DeltaWork,
    layer: Value,
    S: tl.constexpr,
    FOLD_ROWS: tl.constexpr,
) -> None:
    release_next()
    K: tl.constexpr = S.key_size
    V: tl.constexpr = S.value_size
    index, value = tl.program_id(0), tl.arange(0, V)
    if index >= tl.load(work.counts) * S.value_heads:
        wait_for_previous()
        return
    item, head, cell, checkpoint, log = find_short(pool, rows, work, layer, index, S)
    # With a row cut into runs, 8 threads share it and not 32, so its sum takes fewer shuffles.
    RUN: tl.constexpr = min(K, 32)
    key = tl.arange(0, K // RUN)[None, :, None] * RUN + tl.arange(0, RUN)[None, None, :]
    elements = checkpoint.matrix + (value[:, None, None] * K + key)
    matrix = tl.load(elements, mask=item.old > 0, other=0.0, eviction_policy="evict_first")
    gain = tl.load(weights.norm + value)
    wait_for_previous()

    z = tl.load(inputs.z + item.start * S.z_stride + head * V + value)
    for_update = work.probes + 2 * index * (K + V)
    for_result = for_update + K + V
    update_probe, update = tl.load(for_update + key), tl.load(for_update + K + value)
    result_probe, result = tl.load(for_result + key), tl.load(for_result + K + value)
    update += tl.sum(tl.sum(matrix * update_probe, 1), 1)
    result += tl.sum(tl.sum(matrix * result_probe, 1), 1)
    tl.store(log.updates + item.begin % S.log_entries * V + value, update)
    tl.store(out + (item.start * S.value_heads + head) * V + value, gated_norm(result, z, gain, weights.eps, S))

    if item.new > item.old:  # this token has filled the log
        snapshot = find_checkpoint(pool, rows.snapshot_pages, item, cell, S)
        tl.debug_barrier()  # other threads wrote its update
        for first in tl.range(0, V, FOLD_ROWS, disable_licm=True):
            part = first + tl.arange(0, FOLD_ROWS)
            folded = replay(load_matrix(checkpoint, item, part, S), log, item.old, item.new, part, S)
            tl.debug_barrier()  # several threads may have loaded one element
            tl.store(matrix_rows(checkpoint, part, S), folded)
            if item.snapshot > 0:
                tl.store(matrix_rows(snapshot, part, S), folded)
        save_history(checkpoint, item.new, inputs.qkv, log, item, head, S)
        if item.snapshot > 0:
            save_history(snapshot, item.new, inputs.qkv, log, item, head, S)


def step_crowd(out: Tensor, work: DeltaWork, arguments: dict[str, Any], tiles: Tiles) -> None:
    sizes = arguments["S"]
    grid = (min(len(out), len(work.short)) * sizes.value_heads,)
    launch(
        _make_probes,
        grid,
        **arguments,
        PREFETCH=tiles.probe_prefetch * multiprocessors(out.device),
        num_warps=tiles.probe_warps,
        maxnreg=tiles.probe_registers,
    )
    launch(
        _apply_probes,
        grid,
        out=out,
        **arguments,
        FOLD_ROWS=min(tiles.fold_rows, sizes.value_size),
        num_warps=tiles.crowd_warps,
        maxnreg=tiles.crowd_registers,
        num_stages=1,
    )
