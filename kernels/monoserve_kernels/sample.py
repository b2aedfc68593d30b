"""Chooses each member's next token without a sort, and appends it to the member's row.

min_p, top_k and top_p, in that order, each raise a floor under the scores; tokens that tie with the floor stay. The
token is the argmax of the surviving scores plus Gumbel noise, which a rounding error in the logits rarely changes.
"""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.noise import gumbel, gumbel_twin
from monoserve_kernels.operation import Operation, Pointer, Value, jit, tl
from monoserve_kernels.state import Batch, RequestTable, members

NO_TOKEN = -1  # the member is still inside its prompt
NOT_FINITE = -2  # its scores hold NaN or +inf, or nothing but -inf


@jit()
def load_scores(scores: Pointer, tokens: Value, VOCAB: tl.constexpr) -> Value:
    return tl.load(scores + tokens, mask=tokens < VOCAB, other=float("-inf")).to(tl.float32)


@jit()
def best_of_lanes(values: Value, tokens: Value, VOCAB: tl.constexpr) -> Value:
    """The highest value, and the lowest token that has it."""
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, tokens, VOCAB - 1))


@jit()
def _weigh(
    scores: Pointer, pivot: Value, top: Value, sharpness: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> Value:
    """The sum of exp((score - top) * sharpness) from `pivot` up, and the scores nearest to it on each side."""
    weight = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        x = load_scores(scores, first + tl.arange(0, BLOCK), VOCAB)
        kept = x >= pivot
        weight += tl.where(kept, tl.exp((tl.maximum(x, pivot) - top) * sharpness), 0.0)
        above = tl.where(kept, tl.minimum(above, x), above)
        below = tl.where(kept, below, tl.maximum(below, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@jit()
def _raise_floor(
    scores: Pointer, floor: Value, top: Value, sharpness: Value, needed: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> Value:
    """The highest floor that keeps the `needed` weight. Each round moves a bound onto a real score, so it ends."""
    ceiling = top
    while floor < ceiling:
        pivot = floor * 0.5 + ceiling * 0.5
        pivot = tl.where(pivot > floor, tl.minimum(pivot, ceiling), ceiling)
        weight, above, below = _weigh(scores, pivot, top, sharpness, VOCAB, BLOCK)
        floor = tl.where(weight >= needed, above, floor)
        ceiling = tl.where(weight >= needed, ceiling, below)
    return floor


@jit()
def _choose(
    scores: Pointer, table: RequestTable, row: Value, position: Value, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> Value:
    """The token, and whether the scores were fit to choose from."""
    lane = tl.arange(0, BLOCK)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    lowest = tl.full([BLOCK], float("inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        x = load_scores(scores, first + lane, VOCAB)
        x = tl.where(x == x, x, float("inf"))
        best_tokens = tl.where(x > best, first + lane, best_tokens)
        best = tl.maximum(best, x)
        lowest = tl.where(x > float("-inf"), tl.minimum(lowest, x), lowest)
    top, token = best_of_lanes(best, best_tokens, VOCAB)
    finite = tl.abs(top) < float("inf")

    temperature = tl.load(table.temperature + row)
    top_k = tl.load(table.top_k + row)
    if finite & (temperature > 0) & (top_k != 1):
        sharpness = 1 / temperature
        floor = tl.min(lowest)
        min_p = tl.load(table.min_p + row)
        if min_p > 0:
            floor = tl.minimum(top, tl.maximum(floor, top + temperature * tl.log(min_p)))
        if top_k > 0:
            floor = _raise_floor(scores, floor, top, 0.0, top_k.to(tl.float32), VOCAB, BLOCK)  # every token weighs 1
        top_p = tl.load(table.top_p + row)
        needed = float("inf")
        if top_p < 1:
            total, _, _ = _weigh(scores, floor, top, sharpness, VOCAB, BLOCK)
            needed = top_p * total
            floor = _raise_floor(scores, floor, top, sharpness, needed, VOCAB, BLOCK)
        if needed > 1:  # else the greedy token, which weighs 1, is enough by itself
            seed_low = tl.load(table.seed_low + row)
            seed_high = tl.load(table.seed_high + row)
            best = tl.full([BLOCK], float("-inf"), tl.float32)
            for first in range(0, VOCAB, BLOCK):
                x = load_scores(scores, first + lane, VOCAB)
                noisy = (x - top) * sharpness + gumbel(seed_low, seed_high, position, first + lane)
                noisy = tl.where(x >= floor, noisy, float("-inf"))
                best_tokens = tl.where(noisy > best, first + lane, best_tokens)
                best = tl.maximum(best, noisy)
            _, token = best_of_lanes(best, best_tokens, VOCAB)
    return token, finite


@jit()
def _sample(
    logits: Pointer,
    scores: Pointer,
    batch: Batch,
    table: RequestTable,
    sampled: Pointer,
    wanted: Pointer,
    max_tokens: Value,
    NO_TOKEN: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    member = tl.program_id(0).to(tl.int64)
    if member < tl.load(batch.size):
        row = tl.load(batch.rows + member).to(tl.int64)
        length = tl.load(batch.lengths + member)
        due = length == tl.load(table.num_tokens + row)
        if tl.load(table.adjusted + row) != 0:
            token, finite = _choose(scores + member * VOCAB, table, row, length, VOCAB, BLOCK)
        else:
            token, finite = _choose(logits + member * VOCAB, table, row, length, VOCAB, BLOCK)
        tl.store(table.num_computed + row, length)
        tl.store(table.tokens + row * max_tokens + length, tl.where(finite, token, 0), mask=due)
        tl.store(table.num_tokens + row, length + 1, mask=due)
        tl.store(sampled + member, tl.where(finite, tl.where(due, token, NO_TOKEN), NOT_FINITE))
        tl.store(wanted + member, tl.where(finite & due, tl.load(table.num_logprobs + row), -1))
    else:
        tl.store(wanted + member, -1)


def _launch(logits: Tensor, scores: Tensor, batch: Batch, table: RequestTable, sampled: Tensor, wanted: Tensor) -> None:
    count, vocab = logits.shape
    constants = (table.tokens.shape[1], NO_TOKEN, NOT_FINITE, vocab, 4096)
    _sample[(count,)](logits, scores, batch, table, sampled, wanted, *constants, num_warps=16)


def _choose_twin(x: Tensor, table: RequestTable, row: int, position: int) -> int:
    temperature, top_k, top_p = table.temperature[row], int(table.top_k[row]), table.top_p[row]
    if temperature == 0 or top_k == 1:
        return int(x.argmax())
    top = x.max()
    kept = x[x >= top + temperature * table.min_p[row].log()]
    if 0 < top_k < len(kept):
        kept = kept[kept >= kept.topk(top_k).values[-1]]
    if top_p < 1:
        kept = kept.sort(descending=True).values
        running = ((kept - top) / temperature).exp().double().cumsum(0)
        if top_p * running[-1] <= 1:
            return int(x.argmax())
        kept = kept[: int((running < top_p * running[-1]).sum()) + 1]
    tokens = (x >= kept.min()).nonzero()[:, 0]
    noise = gumbel_twin(table.seed_low[row], table.seed_high[row], position, tokens)
    return int(tokens[((x[tokens] - top) / temperature + noise).argmax()])


def _twin(logits: Tensor, scores: Tensor, batch: Batch, table: RequestTable, sampled: Tensor, wanted: Tensor) -> None:
    """Fills `sampled` with a token, NO_TOKEN or NOT_FINITE for each member, and `wanted` for `top_logprobs`.

    A row that is NOT_FINITE still gains a valid token, because a later step may already be queued to read it.
    """
    wanted[: len(logits)] = -1
    for member, (row, _, _) in enumerate(members(batch)):
        x = scores[member] if table.adjusted[row] else logits[member].float()
        finite = bool(x.max().isfinite())
        length = int(batch.lengths[member])
        table.num_computed[row] = length
        token = NO_TOKEN
        if length == table.num_tokens[row]:
            token = _choose_twin(x, table, row, length) if finite else 0
            table.tokens[row, length] = token
            table.num_tokens[row] = length + 1
            wanted[member] = table.num_logprobs[row] if finite else -1
        sampled[member] = token if finite else NOT_FINITE


sample = Operation(_launch, _twin)
