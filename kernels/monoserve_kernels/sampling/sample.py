"""Chooses each member's next token without a sort, and appends it to the member's row.

min_p, top_k and top_p, in that order, each raise a floor under the scores; tokens that tie with the floor stay. The
token is the argmax of the surviving scores plus Gumbel noise, which a rounding error in the logits rarely changes.

Many programs read the vocabulary once, to find the maximum of each segment. A segment whose maximum is under the floor
is not read again. The maxima are scores too, so a floor that is found among the maxima alone is a safe first guess.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.sampling.noise import gumbel, gumbel_twin
from monoserve_kernels.state import Batch, RequestTable, members

NO_TOKEN = -1  # the member is still in prefill
NOT_FINITE = -2  # its scores hold NaN or +inf, or nothing but -inf
_SEGMENT = 128  # tokens
_TILE = 64  # segments read at a time


class Segments(NamedTuple):
    """Scratch memory of the sampling kernels."""

    maxima: Tensor  # [members, segments] float32; +inf stands for NaN
    live: Tensor  # [members, segments] int32: a list of the segments that reach the floor
    floors: Tensor  # [members] float32, left for `process_scores`; -inf where nothing is filtered

    @classmethod
    def allocate(cls, empty: Callable[[tuple[int, ...], torch.dtype], Tensor], rows: int, vocab: int) -> Segments:
        shape = (rows, power_of_2(ceil_div(vocab, _SEGMENT)))
        return cls(empty(shape, torch.float32), empty(shape, torch.int32), empty((rows,), torch.float32))


@jit()
def _load(source: Value, tokens: Value, VOCAB: tl.constexpr) -> Value:
    """Loads the tokens' scores. `source` holds a member's logits, its adjusted scores, and whether to use those."""
    logits, scores, adjusted = source
    raw = tl.load(logits + tokens, mask=(tokens < VOCAB) & ~adjusted, other=float("-inf"))
    changed = tl.load(scores + tokens, mask=(tokens < VOCAB) & adjusted, other=float("-inf"))
    return tl.where(adjusted, changed, raw.to(tl.float32))


@jit()
def _find_maxima(
    logits: Pointer,
    scores: Pointer,
    batch: Batch,
    adjusted: Pointer,
    maxima: Pointer,
    VOCAB: tl.constexpr,
    SEGMENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    release_next()
    member = tl.program_id(1).to(tl.int64)
    real = member < tl.load(batch.size)
    is_adjusted = tl.load(adjusted + tl.load(batch.rows + member, mask=real, other=0)) != 0
    wait_for_previous()
    if real:
        segment = tl.program_id(0) * TILE + tl.arange(0, TILE)
        tokens = segment[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
        x = _load((logits + member * VOCAB, scores + member * VOCAB, is_adjusted), tokens, VOCAB)
        peaks = tl.max(tl.where(x == x, x, float("inf")), 1)
        tl.store(maxima + member * SEGMENTS + segment, peaks, mask=segment < SEGMENTS)


@jit()
def best_of_lanes(values: Value, tokens: Value, VOCAB: tl.constexpr) -> Value:
    """Returns the highest value, and the lowest token that has it."""
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, tokens, VOCAB - 1))


@jit()
def _list_live(maxima: Value, floor: Value, live: Pointer) -> Value:
    reaches = (maxima >= floor).to(tl.int32)
    tl.debug_barrier()  # threads read each other's entries, of the previous list and of this one
    tl.store(live + tl.cumsum(reaches) - 1, tl.arange(0, maxima.shape[0]), mask=reaches != 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@jit()
def _live_tokens(live: Pointer, first: Value, count: Value, SIZES: tl.constexpr) -> Value:
    """Returns a tile of tokens from the list of live segments. Past the list's end, they lie beyond the vocabulary."""
    place = first + tl.arange(0, SIZES[2])
    segment = tl.load(live + place, mask=place < count, other=SIZES[0] // SIZES[1] + 1)
    return segment[:, None] * SIZES[1] + tl.arange(0, SIZES[1])[None, :]


@jit()
def _split(x: Value, pivot: Value, top: Value, sharpness: Value) -> Value:
    """Returns the sum of exp((score - top) * sharpness) from `pivot` up, and the nearest score on each side of it.

    With a sharpness of 0 the sum is a count.
    """
    kept = x >= pivot
    weight = tl.sum(tl.where(kept, tl.exp((tl.maximum(x, pivot) - top) * sharpness), 0.0))
    return weight, tl.min(tl.where(kept, x, float("inf"))), tl.max(tl.where(kept, float("-inf"), x))


@jit()
def _weigh(among: Value, pivot: Value, top: Value, sharpness: Value, SIZES: tl.constexpr) -> Value:
    """Applies `_split` to the maxima alone, or to all scores in a list of segments."""
    if len(among) == 1:
        weight, above, below = _split(among[0], pivot, top, sharpness)
    else:
        source, live, count = among
        weight, above, below = 0.0, float("inf"), float("-inf")
        for first in range(0, count, SIZES[2]):
            x = _load(source, _live_tokens(live, first, count, SIZES), SIZES[0])
            more, least, most = _split(x, pivot, top, sharpness)
            weight, above, below = weight + more, tl.minimum(above, least), tl.maximum(below, most)
    return weight, above, below


@jit()
def _raise_floor(among: Value, floor: Value, top: Value, sharpness: Value, needed: Value, SIZES: tl.constexpr) -> Value:
    """Bisects for the highest floor that keeps the `needed` weight. A bound always moves to a score, so this ends."""
    ceiling = top
    while floor < ceiling:
        pivot = floor * 0.5 + ceiling * 0.5
        pivot = tl.where(pivot > floor, tl.minimum(pivot, ceiling), ceiling)
        weight, above, below = _weigh(among, pivot, top, sharpness, SIZES)
        floor = tl.where(weight >= needed, above, floor)
        ceiling = tl.where(weight >= needed, ceiling, below)
    return floor


@jit()
def _draw(
    source: Value,
    maxima: Value,
    top: Value,
    live: Pointer,
    table: RequestTable,
    row: Value,
    position: Value,
    SIZES: tl.constexpr,  # vocabulary, segment, tile
) -> Value:
    """Returns the sampled token and the floor. The token is -1 if top_p leaves only the greedy one."""
    temperature = tl.load(table.temperature + row)
    sharpness = 1 / temperature
    # The noise spans under 26, so a score 40 temperatures below the top cannot win, and it weighs nothing.
    min_p = tl.load(table.min_p + row)
    depth = tl.maximum(tl.log(tl.maximum(min_p, 1e-30)), -40.0)
    floor = tl.minimum(top, tl.maximum(top + temperature * depth, -3e38))
    top_k = tl.load(table.top_k + row).to(tl.float32)
    if top_k > 0:
        floor = _raise_floor((maxima,), floor, top, 0.0, top_k, SIZES)  # every token weighs 1
    count = _list_live(maxima, floor, live)
    if top_k > 0:
        floor = _raise_floor((source, live, count), floor, top, 0.0, top_k, SIZES)
    top_p = tl.load(table.top_p + row)
    needed = float("inf")
    if top_p < 1:
        total, _, _ = _weigh((source, live, count), floor, top, sharpness, SIZES)
        needed = top_p * total
        if count > SIZES[2]:
            floor = _raise_floor((maxima,), floor, top, sharpness, needed, SIZES)
            count = _list_live(maxima, floor, live)
        floor = _raise_floor((source, live, count), floor, top, sharpness, needed, SIZES)
    token = -1
    if needed > 1:  # else the greedy token, which weighs 1, is enough by itself
        seed_low = tl.load(table.seed_low + row)
        seed_high = tl.load(table.seed_high + row)
        best = tl.full([SIZES[2], SIZES[1]], float("-inf"), tl.float32)
        best_tokens = tl.zeros([SIZES[2], SIZES[1]], tl.int32)
        for first in range(0, count, SIZES[2]):
            tokens = _live_tokens(live, first, count, SIZES)
            x = _load(source, tokens, SIZES[0])
            noisy = (x - top) * sharpness + gumbel(seed_low, seed_high, position, tokens)
            noisy = tl.where(x >= floor, noisy, float("-inf"))
            best_tokens = tl.where(noisy > best, tokens, best_tokens)
            best = tl.maximum(best, noisy)
        _, token = best_of_lanes(best, best_tokens, SIZES[0])
    return token, tl.where((min_p > 0) | (top_k > 0) | (top_p < 1), floor, float("-inf"))


@jit()
def _sample(
    logits: Pointer,
    scores: Pointer,
    batch: Batch,
    table: RequestTable,
    segments: Segments,
    sampled: Pointer,
    wanted: Pointer,
    max_tokens: Value,
    ADVANCE: tl.constexpr,
    NO_TOKEN: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    VOCAB: tl.constexpr,
    SEGMENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    release_next()
    member = tl.program_id(0).to(tl.int64)
    if member < tl.load(batch.size):
        row = tl.load(batch.rows + member).to(tl.int64)
        length = tl.load(batch.lengths + member)
        due = length >= tl.load(table.num_tokens + row)
        source = (logits + member * VOCAB, scores + member * VOCAB, tl.load(table.adjusted + row) != 0)
        has_temperature = tl.load(table.temperature + row) > 0
        is_random = has_temperature & (tl.load(table.top_k + row) != 1)
        num_logprobs = tl.load(table.num_logprobs + row)
        wait_for_previous()
        segment = tl.arange(0, SEGMENTS)
        maxima = tl.load(segments.maxima + member * SEGMENTS + segment, segment * SEGMENT < VOCAB, float("-inf"))
        top, best_segment = best_of_lanes(maxima, segment, SEGMENTS)
        finite = tl.abs(top) < float("inf")
        tokens = best_segment * SEGMENT + tl.arange(0, SEGMENT)
        token = tl.min(tl.where(_load(source, tokens, VOCAB) == top, tokens, VOCAB - 1))
        floor = tl.where(has_temperature, top, float("-inf"))
        if finite & due & is_random:
            live = segments.live + member * SEGMENTS
            drawn, floor = _draw(source, maxima, top, live, table, row, length, (VOCAB, SEGMENT, TILE))
            token = tl.where(drawn < 0, token, drawn)
        tl.store(segments.floors + member, floor)
        tl.store(table.tokens + row * max_tokens + length, tl.where(finite, token, 0), mask=due)
        if ADVANCE:
            tl.store(table.num_computed + row, length)
            tl.store(table.num_tokens + row, length + 1, mask=due)
        tl.store(sampled + member, tl.where(finite, tl.where(due, token, NO_TOKEN), NOT_FINITE))
        tl.store(wanted + member, tl.where(finite & due, num_logprobs, -1))
    else:
        wait_for_previous()
        tl.store(wanted + member, -1)


def _launch(
    logits: Tensor,
    scores: Tensor,
    batch: Batch,
    table: RequestTable,
    segments: Segments,
    sampled: Tensor,
    wanted: Tensor,
    advance: bool = True,
) -> None:
    count, vocab = logits.shape
    launch(
        _find_maxima,
        (ceil_div(vocab, _SEGMENT * _TILE), count),
        logits=logits,
        scores=scores,
        batch=batch,
        adjusted=table.adjusted,
        maxima=segments.maxima,
        VOCAB=vocab,
        SEGMENT=_SEGMENT,
        SEGMENTS=segments.maxima.shape[1],
        TILE=_TILE,
        num_warps=8,
    )
    launch(
        _sample,
        (count,),
        logits=logits,
        scores=scores,
        batch=batch,
        table=table,
        segments=segments,
        sampled=sampled,
        wanted=wanted,
        max_tokens=table.tokens.shape[1],
        ADVANCE=advance,
        NO_TOKEN=NO_TOKEN,
        NOT_FINITE=NOT_FINITE,
        VOCAB=vocab,
        SEGMENT=_SEGMENT,
        SEGMENTS=segments.maxima.shape[1],
        TILE=_TILE,
        num_warps=8,
    )


def _choose_twin(x: Tensor, table: RequestTable, row: int, position: int) -> tuple[int, float]:
    """Returns the token and the floor."""
    temperature, top_k, top_p = table.temperature[row], int(table.top_k[row]), table.top_p[row]
    top = x.max()
    if temperature == 0 or top_k == 1:
        return int(x.argmax()), float(top) if temperature else -torch.inf
    kept = x[x >= top + temperature * table.min_p[row].log()]
    if 0 < top_k < len(kept):
        kept = kept[kept >= kept.topk(top_k).values[-1]]
    if top_p < 1:
        kept = kept.sort(descending=True).values
        running = ((kept - top) / temperature).exp().double().cumsum(0)
        if top_p * running[-1] <= 1:
            return int(x.argmax()), float(top)
        kept = kept[: int((running < top_p * running[-1]).sum()) + 1]
    tokens = (x >= kept.min()).nonzero()[:, 0]
    noise = gumbel_twin(table.seed_low[row], table.seed_high[row], position, tokens)
    return int(tokens[((x[tokens] - top) / temperature + noise).argmax()]), float(kept.min())


def _twin(
    logits: Tensor,
    scores: Tensor,
    batch: Batch,
    table: RequestTable,
    segments: Segments,
    sampled: Tensor,
    wanted: Tensor,
    advance: bool = True,
) -> None:
    """Fills `sampled` with a token, NO_TOKEN or NOT_FINITE for each member, and `wanted` for `top_logprobs`.

    A row that is NOT_FINITE still gains a valid token, because a later step may already be queued to read it.
    Without `advance` the token is written but not counted, and several members may share one row.
    """
    wanted[: len(logits)] = -1
    for member, (row, _, _) in enumerate(members(batch)):
        x = scores[member] if table.adjusted[row] else logits[member].float()
        finite = bool(x.max().isfinite())
        length = int(batch.lengths[member])
        token = NO_TOKEN
        if length >= table.num_tokens[row]:
            token, segments.floors[member] = _choose_twin(x, table, row, length) if finite else (0, 0)
            table.tokens[row, length] = token
            wanted[member] = table.num_logprobs[row] if finite else -1
        if advance:
            table.num_computed[row], table.num_tokens[row] = length, max(int(table.num_tokens[row]), length + 1)
        sampled[member] = token if finite else NOT_FINITE


sample = Operation(_launch, _twin)
