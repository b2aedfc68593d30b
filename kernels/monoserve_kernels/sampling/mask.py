"""Masks the tokens that a grammar or a thinking budget forbids, after any bias and penalties.

The kernel reads the masks from pinned host memory, since one bit for each token is too little to be worth a copy.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, ceil_div, jit, tl
from monoserve_kernels.state import MASKED, PENALIZED, Batch, RequestTable, members

_WORDS = 256  # for each program


@jit()
def _mask(
    logits: Pointer,
    scores: Pointer,
    batch: Batch,
    table: RequestTable,
    masks: Pointer,
    PENALIZED: tl.constexpr,
    MASKED: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    release_next()
    member = tl.program_id(1).to(tl.int64)
    real = member < tl.load(batch.size)
    row = tl.load(batch.rows + member, mask=real, other=0).to(tl.int64)
    flags = tl.load(table.adjusted + row, mask=real, other=0)
    if flags & MASKED != 0:
        due = tl.load(batch.lengths + member) >= tl.load(table.num_tokens + row)
        word = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
        bits = tl.load(masks + member * WIDTH + word, mask=(word < WIDTH) & due, other=-1)
        wait_for_previous()
        bit = tl.arange(0, 32)[None, :]
        tokens = word[:, None] * 32 + bit
        if flags & PENALIZED != 0:
            x = tl.load(scores + member * VOCAB + tokens, mask=tokens < VOCAB)
        else:
            x = tl.load(logits + member * VOCAB + tokens, mask=tokens < VOCAB).to(tl.float32)
        kept = ((bits[:, None] >> bit) & 1 != 0) | (x != x)
        tl.store(scores + member * VOCAB + tokens, tl.where(kept, x, float("-inf")), mask=tokens < VOCAB)
    elif tl.program_id(0) + member == 0:
        wait_for_previous()


def _launch(logits: Tensor, scores: Tensor, batch: Batch, table: RequestTable, masks: Tensor) -> None:
    count, vocab = logits.shape
    launch(
        _mask,
        (ceil_div(masks.shape[1], _WORDS), count),
        logits=logits,
        scores=scores,
        batch=batch,
        table=table,
        masks=masks,
        PENALIZED=PENALIZED,
        MASKED=MASKED,
        VOCAB=vocab,
        WIDTH=masks.shape[1],
        WORDS=_WORDS,
        num_warps=8,
    )


def _twin(logits: Tensor, scores: Tensor, batch: Batch, table: RequestTable, masks: Tensor) -> None:
    """Writes masked rows to `scores`. `masks` is [members, words] int32; token t is bit t % 32 of word t // 32.

    A member that is still in prefill has no mask yet, and keeps every token. A NaN is kept, to fail its request.
    """
    for member, (row, _, _) in enumerate(members(batch)):
        if not table.adjusted[row] & MASKED:
            continue
        x = scores[member] if table.adjusted[row] & PENALIZED else scores[member].copy_(logits[member])
        if batch.lengths[member] >= table.num_tokens[row]:
            keep_allowed(x, masks[member])


def keep_allowed(x: Tensor, mask: Tensor) -> None:
    """Applies one mask to one row of scores. For twins."""
    bits = mask[:, None] >> torch.arange(32, dtype=torch.int32) & 1
    x.masked_fill_((bits.view(-1)[: len(x)] == 0) & ~x.isnan(), -torch.inf)


mask_logits = Operation(_launch, _twin)
