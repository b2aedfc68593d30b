"""Gathers a step's tokens, positions, places in the pool and adapters from the request table."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Value, jit, tl
from monoserve_kernels.state import Batch, RequestTable, members


@jit("padded")
def _gather(
    batch: Batch,
    table: RequestTable,
    padded: Value,
    max_tokens: Value,
    max_blocks: Value,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    member = tl.program_id(0)
    size = tl.load(batch.size)
    if member < size:
        row = tl.load(batch.rows + member).to(tl.int64)
        start = tl.load(batch.starts + member)
        end = tl.load(batch.starts + member + 1)
        computed = tl.load(table.num_computed + row)
        adapter = tl.load(table.adapter_slot + row)
        tl.store(batch.lengths + member, computed + end - start)
        tl.store(batch.last + member, end - 1)
        for first in range(start, end, TILE):
            i = first + tl.arange(0, TILE)
            inside = i < end
            position = computed + i - start
            block = tl.load(table.blocks + row * max_blocks + position // BLOCK_SIZE, mask=inside, other=0)
            tl.store(batch.tokens + i, tl.load(table.tokens + row * max_tokens + position, mask=inside), mask=inside)
            tl.store(batch.positions + i, position, mask=inside)
            tl.store(batch.kv_indices + i, block * BLOCK_SIZE + position % BLOCK_SIZE, mask=inside)
            tl.store(batch.adapter_slots + i, adapter, mask=inside)
    elif member == size:
        live = tl.load(batch.starts + size)
        tl.store(batch.live, live)
        for first in range(live, padded, TILE):
            i = first + tl.arange(0, TILE)
            tl.store(batch.tokens + i, 0, mask=i < padded)
            tl.store(batch.positions + i, 0, mask=i < padded)
            tl.store(batch.kv_indices + i, -1, mask=i < padded)
            tl.store(batch.adapter_slots + i, -1, mask=i < padded)


def _launch(tokens: Tensor, batch: Batch, table: RequestTable, block_size: int) -> None:
    padded = tokens.shape[0]
    grid = (min(padded, batch.rows.shape[0]) + 1,)  # one more program writes the padding
    widths = (table.tokens.shape[1], table.blocks.shape[1])
    launch(_gather, grid, batch, table, padded, *widths, block_size, 512, pdl=False)


def _twin(tokens: Tensor, batch: Batch, table: RequestTable, block_size: int) -> None:
    """`tokens` is the front of `batch.tokens` that the step computes; what the members leave of it is padding."""
    end = 0
    for member, (row, start, end) in enumerate(members(batch)):
        positions = table.num_computed[row] + torch.arange(end - start, device=tokens.device)
        batch.lengths[member] = positions[-1] + 1
        batch.last[member] = end - 1
        tokens[start:end] = table.tokens[row, positions]
        batch.positions[start:end] = positions
        batch.kv_indices[start:end] = table.blocks[row, positions // block_size] * block_size + positions % block_size
        batch.adapter_slots[start:end] = table.adapter_slot[row]
    batch.live[0] = end
    tokens[end:] = 0
    batch.positions[end : len(tokens)] = 0
    batch.kv_indices[end : len(tokens)] = batch.adapter_slots[end : len(tokens)] = -1


gather_inputs = Operation(_launch, _twin)
