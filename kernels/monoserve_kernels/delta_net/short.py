"""The whole layer for short members, in one kernel. The time goes into reading the checkpoints.

A program holds one head's matrix in registers. It adds the log to the checkpoint with one product, and then takes the
member's tokens one by one. Only earlier steps wrote those cells, so under PDL it reads them before it waits.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from monoserve_kernels.delta_net.cells import (
    find_checkpoint,
    find_short,
    load_item,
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
def _step_short(
    out: Pointer,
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
    V: tl.constexpr = S.value_size
    value = tl.arange(0, V)
    total = tl.load(work.counts) * S.value_heads
    for index in tl.range(tl.program_id(0), total, tl.num_programs(0), disable_licm=True):
        item, head, cell, checkpoint, log = find_short(pool, rows, work, layer, index, S)
        taps, windows = load_convolution(weights, checkpoint, log, item, head, S)
        gain, gate = tl.load(weights.norm + value), load_gate(weights, head)
        matrix = replay(load_matrix(checkpoint, item, value, S), log, item.old, item.begin, value, S)

        # A multiprocessor has registers for only two matrices, so memory would be idle while both programs compute.
        following = index + tl.num_programs(0)
        if PREFETCH and following < total:
            other = load_item(work.short, following // S.value_heads, S)
            other_cell = layer * S.value_heads + following % S.value_heads
            prefetch_matrix(find_checkpoint(pool, rows.checkpoint_pages, other, other_cell, S), other, S)
        wait_for_previous()

        for low in tl.range(item.old, item.end, S.fold, disable_licm=True):
            if S.log_entries > S.fold:  # accepted drafts can leave more than FOLD entries
                if (item.old < low) & (low < item.begin):
                    matrix = replay(matrix, log, low, item.begin, value, S)
            tl.debug_barrier()  # the tokens overwrite parts of the log that other threads have read
            high = low + S.fold
            for position in tl.range(tl.maximum(low, item.begin), tl.minimum(high, item.end), disable_licm=True):
                token = item.start + position - item.begin
                z = tl.load(inputs.z + token * S.z_stride + head * V + value)
                q, k, v, decay, beta, windows = take_token(inputs, taps, windows, gate, log, token, position, head, S)
                matrix *= decay
                update = beta * (v - tl.sum(matrix * k[None, :], 1))
                matrix += update[:, None] * k[None, :]
                result = gated_norm(tl.sum(matrix * q[None, :], 1), z, gain, weights.eps, S)
                tl.store(out + (token * S.value_heads + head) * V + value, result)
                tl.store(log.updates + position % S.log_entries * V + value, update)
            for which in tl.static_range(2):
                if high == (item.snapshot, item.new)[which]:
                    target = find_checkpoint(pool, (rows.snapshot_pages, rows.checkpoint_pages)[which], item, cell, S)
                    tl.store(matrix_rows(target, value, S), matrix)
                    save_history(target, high, inputs.qkv, log, item, head, S)
    if tl.program_id(0) == 0:
        wait_for_previous()


def step_short(out: Tensor, work: DeltaWork, arguments: dict[str, Any], tiles: Tiles) -> None:
    most = min(len(out), len(work.short)) * arguments["S"].value_heads
    launch(
        _step_short,
        (min(most, tiles.short_programs * multiprocessors(out.device)),),
        out=out,
        **arguments,
        PREFETCH=bool(tiles.short_prefetch),
        num_warps=tiles.short_warps,
        maxnreg=tiles.short_registers,
        num_stages=1,
    )
