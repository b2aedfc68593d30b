"""Gathers a step's tokens, positions, places in the pool and adapters from the request table."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Value, jit, tl
from monoserve_kernels.state import Batch, ImageInputs, RequestTable, members


@jit()
def _complete_images(images: Value, i: Value, inside: Value, given: Value, position: Value, stride: Value) -> None:
    """Makes text of the tokens from `given` on, and gives `position` to each token that the host gave none."""
    is_text = inside & (i >= given)
    tl.store(images.places + i, -1, mask=is_text)
    tl.store(images.ahead + i, 0, mask=is_text)
    lacks = inside & (tl.load(images.positions + i, mask=inside & (i < given), other=-1) < 0)
    for axis in tl.static_range(3):
        tl.store(images.positions + (2 - axis) * stride + i, position, mask=lacks)


@jit("padded")
def _gather(
    batch: Batch,
    table: RequestTable,
    images: Value,
    padded: Value,
    max_tokens: Value,
    max_blocks: Value,
    table_stride: Value,
    indices_stride: Value,
    axis_stride: Value,
    TABLES: tl.constexpr,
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
        if images is not None:
            given, shift = tl.load(images.size), tl.load(images.shifts + row)
        tl.store(batch.lengths + member, computed + end - start)
        tl.store(batch.last + member, end - 1)
        for first in range(start, end, TILE):
            i = first + tl.arange(0, TILE)
            inside = i < end
            position = computed + i - start
            tl.store(batch.tokens + i, tl.load(table.tokens + row * max_tokens + position, mask=inside), mask=inside)
            tl.store(batch.positions + i, position, mask=inside)
            entry = table.pages + row * max_blocks + position // BLOCK_SIZE
            for t in tl.static_range(TABLES):
                page = tl.load(entry + t * table_stride, mask=inside, other=0)
                tl.store(
                    batch.kv_indices + t * indices_stride + i, page * BLOCK_SIZE + position % BLOCK_SIZE, mask=inside
                )
            tl.store(batch.adapter_slots + i, adapter, mask=inside)
            if images is not None:
                _complete_images(images, i, inside, given, position + shift, axis_stride)
    elif member == size:
        live = tl.load(batch.starts + size)
        tl.store(batch.live, live)
        for first in range(live, padded, TILE):
            i = first + tl.arange(0, TILE)
            tl.store(batch.tokens + i, 0, mask=i < padded)
            tl.store(batch.positions + i, 0, mask=i < padded)
            for t in tl.static_range(TABLES):
                tl.store(batch.kv_indices + t * indices_stride + i, -1, mask=i < padded)
            tl.store(batch.adapter_slots + i, -1, mask=i < padded)
            if images is not None:
                _complete_images(images, i, i < padded, 0, 0, axis_stride)


def _launch(
    tokens: Tensor, batch: Batch, table: RequestTable, block_size: int, images: ImageInputs | None = None
) -> None:
    launch(
        _gather,
        (min(len(tokens), len(batch.rows)) + 1,),  # one more program writes the padding
        batch=batch,
        table=table,
        images=images,
        padded=len(tokens),
        max_tokens=table.tokens.shape[1],
        max_blocks=table.pages.stride(1),
        table_stride=table.pages.stride(0),
        indices_stride=batch.kv_indices.stride(0),
        axis_stride=images.positions.stride(0) if images else None,
        TABLES=len(batch.kv_indices),
        BLOCK_SIZE=block_size,
        TILE=512,
        pdl=False,
    )


def _twin(
    tokens: Tensor, batch: Batch, table: RequestTable, block_size: int, images: ImageInputs | None = None
) -> None:
    """`tokens` is the part of `batch.tokens` that the step computes. Whatever the members do not fill is padding."""
    end = 0
    for member, (row, start, end) in enumerate(members(batch)):
        positions = table.num_computed[row] + torch.arange(end - start, device=tokens.device)
        batch.lengths[member] = positions[-1] + 1
        batch.last[member] = end - 1
        tokens[start:end] = table.tokens[row, positions]
        batch.positions[start:end] = positions
        pages = table.pages[: len(batch.kv_indices), row, positions // block_size]
        batch.kv_indices[:, start:end] = pages * block_size + positions % block_size
        batch.adapter_slots[start:end] = table.adapter_slot[row]
        if images:
            own = images.positions[:, start:end]
            lacks = (own[0] < 0) | (torch.arange(start, end, device=tokens.device) >= images.size)
            own[:] = torch.where(lacks, positions + images.shifts[row], own)
    batch.live[0] = end
    tokens[end:] = 0
    batch.positions[end : len(tokens)] = 0
    batch.kv_indices[:, end : len(tokens)] = batch.adapter_slots[end : len(tokens)] = -1
    if images:
        text = slice(min(int(images.size), end), len(tokens))
        images.places[text], images.ahead[text], images.positions[:, end : len(tokens)] = -1, 0, 0


gather_inputs = Operation(_launch, _twin)
