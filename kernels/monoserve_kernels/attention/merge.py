"""Where an item's result goes, and the merge of the parts of those tokens that several items or ranks served."""

from __future__ import annotations

import math

from torch import Tensor

from monoserve_kernels.attention.work import AttentionWork, Parts
from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl


@jit()
def place_of(parts: Parts, token: Value, real: Value, part: Value) -> Value:
    """Returns where `write_result` puts each token's result."""
    return tl.load(parts.of_tokens + 2 * token, mask=real & (part >= 0), other=token) + tl.maximum(part, 0)


@jit()
def sink_of(sinks: Pointer, head: Value, real: Value, part: Value) -> Value:
    """Returns the logit, in base 2, with which an item's online softmax starts. Its weight starts as 1.

    Each token has either a whole result or one part numbered 0, so the sink counts once. The other parts get a logit
    that their first key decays to nothing.
    """
    return tl.where(part <= 0, tl.load(sinks + head, mask=real, other=0.0).to(tl.float32) * 1.4426950408889634, -1e30)


@jit()
def write_result(
    out: Pointer,
    parts: Parts,
    part: Value,
    at: Value,  # of each row: its place times the number of heads, plus its head
    real: Value,
    column: Value,
    result: Value,
    log_total: Value,
    DIM: tl.constexpr,
) -> None:
    inside = real[:, None] & (column < DIM)
    if part < 0:
        tl.store(out + at[:, None] * DIM + column, result, mask=inside)
    else:
        tl.store(parts.sums + at[:, None] * DIM + column, result, mask=inside)
        tl.store(parts.weights + at, log_total, mask=real)


@jit()
def _merge(
    out: Pointer,
    totals: Pointer,
    count: Pointer,
    merges: Pointer,
    parts: Parts,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ABREAST: tl.constexpr,  # heads of one program
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,  # read at a time
) -> None:
    release_next()
    head = (tl.program_id(0) * ABREAST + tl.arange(0, ABREAST))[:, None, None]
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    for index in tl.range(tl.program_id(1), tl.load(count), tl.num_programs(1), num_stages=1):
        token = tl.load(merges + index)
        first = tl.load(parts.of_tokens + 2 * token)
        end = first + tl.load(parts.of_tokens + 2 * token + 1)
        wait_for_previous()
        top = tl.full([ABREAST, 1, 1], -1e30, tl.float32)
        total = tl.full([ABREAST, 1, 1], 1.0, tl.float32)  # the first part decays this to 0
        merged = tl.zeros([ABREAST, 1, COLUMNS], tl.float32)
        for done in tl.range(first, end, PARTS, num_stages=1):
            place = done + tl.arange(0, PARTS)[None, :, None]
            at, used = place * HEADS + head, (place < end) & (head < HEADS)
            weights = tl.load(parts.weights + at, mask=used, other=float("-inf"))
            sums = tl.load(parts.sums + at * DIM + column, mask=used & (column < DIM), other=0.0)
            new_top = tl.maximum(top, tl.max(weights, 1, keep_dims=True))
            weights, decay, top = tl.exp2(weights - new_top), tl.exp2(top - new_top), new_top
            merged = merged * decay + tl.sum(sums * weights, 1, keep_dims=True)
            total = total * decay + tl.sum(weights, 1, keep_dims=True)
        tl.store(out + (token * HEADS + head) * DIM + column, merged / total, mask=(head < HEADS) & (column < DIM))
        if totals is not None:
            tl.store(totals + token * HEADS + head, top + tl.log2(total), mask=(head < HEADS) & (tl.program_id(2) == 0))
    if tl.program_id(1) == 0:
        wait_for_previous()


def merge_parts(out: Tensor, work: AttentionWork, all_narrow: bool) -> None:
    """Narrow items alone leave few tokens with many parts. Wide ones may leave many tokens with few parts."""
    at_once = min(power_of_2(work.max_splits), 64) if all_narrow else 0
    _launch(out, work.parts, work.merges, work.counts[2:], work.totals, at_once)


def _launch(
    out: Tensor, parts: Parts, merges: Tensor, count: Tensor, totals: Tensor | None = None, many: int = 0
) -> None:
    tokens, heads, dim = out.shape
    # Either way each sum stays within a warp, and needs no barrier.
    abreast, columns, at_once, most = (1, 32, many, 32) if many else (4, 128, 8, 128)
    launch(
        _merge,
        (ceil_div(heads, abreast), min(tokens, most), ceil_div(dim, columns)),
        out=out,
        totals=totals,
        count=count,
        merges=merges,
        parts=parts,
        HEADS=heads,
        DIM=dim,
        ABREAST=abreast,
        COLUMNS=columns,
        PARTS=at_once,
        num_warps=abreast,
    )


def _launch_ranks(out: Tensor, parts: Parts, counting: Tensor, live: Tensor) -> None:
    _launch(out, parts, counting, live)


def _ranks_twin(out: Tensor, parts: Parts, counting: Tensor, live: Tensor) -> None:
    """Merges one part from each rank, for the first `live` tokens. `counting` holds 0, 1, 2 and so on."""
    count, ranks = int(live), int(parts.of_tokens[0, 1])
    sums, weights = (each[: count * ranks].unflatten(0, (count, ranks)) for each in (parts.sums, parts.weights))
    out[:count] = ((weights * math.log(2)).softmax(1)[..., None] * sums).sum(1)


merge_ranks = Operation(_launch_ranks, _ranks_twin)
