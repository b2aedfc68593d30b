"""Computes the scores that a token was drawn from: adjusted, cut at the sampler's floor, divided by temperature."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, ceil_div, jit, tl
from monoserve_kernels.state import Batch, RequestTable, members


@jit()
def _process(
    logits: Pointer,
    scores: Pointer,
    batch: Batch,
    table: RequestTable,
    floors: Pointer,
    wanted: Pointer,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_previous()
    member = tl.program_id(1).to(tl.int64)
    if tl.load(wanted + member) >= 0:
        row = tl.load(batch.rows + member)
        tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        if tl.load(table.adjusted + row) != 0:
            x = tl.load(scores + member * VOCAB + tokens, mask=tokens < VOCAB)
        else:
            x = tl.load(logits + member * VOCAB + tokens, mask=tokens < VOCAB).to(tl.float32)
        temperature = tl.load(table.temperature + row)
        x = tl.where(x >= tl.load(floors + member), x / tl.where(temperature > 0, temperature, 1.0), float("-inf"))
        tl.store(scores + member * VOCAB + tokens, x, mask=tokens < VOCAB)


def _launch(logits: Tensor, scores: Tensor, batch: Batch, table: RequestTable, floors: Tensor, wanted: Tensor) -> None:
    count, vocab = logits.shape
    grid = (ceil_div(vocab, 4096), count)
    launch(
        _process,
        grid,
        logits=logits,
        scores=scores,
        batch=batch,
        table=table,
        floors=floors,
        wanted=wanted,
        VOCAB=vocab,
        BLOCK=4096,
        num_warps=8,
    )


def _twin(logits: Tensor, scores: Tensor, batch: Batch, table: RequestTable, floors: Tensor, wanted: Tensor) -> None:
    """Rewrites `scores` for the members that want logprobs. `floors` and `wanted` are as `sample` left them."""
    for member, (row, _, _) in enumerate(members(batch)):
        if wanted[member] >= 0:
            x = scores[member] if table.adjusted[row] else logits[member].float()
            scores[member] = torch.where(x >= floors[member], x / (float(table.temperature[row]) or 1), -torch.inf)


process_scores = Operation(_launch, _twin)
