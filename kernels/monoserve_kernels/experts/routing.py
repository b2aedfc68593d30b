"""Routes each token to its top-k experts, and sums the experts' results."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, ceil_div, jit, power_of_2, tl
from monoserve_kernels.pairs import ELSEWHERE, Routing


class Weighing(NamedTuple):
    """How the router's logits become the weights of the chosen experts, beyond the softmax."""

    renormalize: bool  # whether the weights of a token's experts are scaled to add up to one
    logit_scale: float = 1.0  # positive
    gains: Tensor | None = None  # [experts]: multiplies each expert's weight, last of all
    first_held: int = 0  # the expert that the routing's lists begin with. Other ranks may hold those beside them
    on_inputs: bool = False  # a weight is the sigmoid of its logit instead, and multiplies the expert's inputs


@jit()
def _route(
    logits: Pointer,
    live: Pointer,
    gains: Pointer,
    routing: Routing,
    LISTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    LOGIT_SCALE: tl.constexpr,
    LISTED: tl.constexpr,
    FIRST_HELD: tl.constexpr,
    ELSEWHERE: tl.constexpr,
    LOGITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    release_next()
    token, each, choice = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, CHOICES)
    is_live = True if live is None else token < tl.load(live)
    wait_for_previous()
    scores = tl.load(logits + token * LOGITS + each, mask=each < LOGITS, other=float("-inf")).to(tl.float32)
    if LOGIT_SCALE != 1:
        scores *= LOGIT_SCALE
    # The keys are integers that sort as the scores do. Even with NaN scores, the chosen experts exist and differ.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(each < LOGITS, tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), 1 - 2**31), -(2**31))
    chosen, best = tl.zeros([CHOICES], tl.int32), tl.zeros([CHOICES], tl.int32)
    for i in tl.static_range(TOP_K):
        key = tl.max(keys)
        expert = tl.min(tl.where(keys == key, each, EXPERTS))
        chosen, best = tl.where(choice == i, expert, chosen), tl.where(choice == i, key, best)
        keys = tl.where(each == expert, -(2**31), keys)
    top, real = tl.max(scores), choice < TOP_K
    best_scores = tl.where(best < 0, best ^ 0x7FFFFFFF, best).to(tl.float32, bitcast=True)
    shares = tl.sigmoid(best_scores) if SIGMOID else tl.exp(best_scores - top)
    if RENORMALIZE:
        shares /= tl.sum(tl.where(real, shares, 0.0))
    elif not SIGMOID:
        shares /= tl.sum(tl.exp(scores - top))
    if gains is not None:
        shares *= tl.load(gains + chosen).to(tl.float32)
    pair, is_held = token * TOP_K + choice, real
    if LISTS[0] < LOGITS:
        is_held &= (chosen >= FIRST_HELD) & (chosen < FIRST_HELD + LISTS[0])
        chosen = tl.where(is_held, chosen - FIRST_HELD, ELSEWHERE)
    tl.store(routing.chosen + pair, tl.where(is_live, chosen, -1), mask=real)
    tl.store(routing.shares + pair, shares, mask=real)
    if LISTED:
        place = tl.atomic_add(routing.counts + chosen, 1, mask=is_held & is_live, sem="relaxed")
        tl.store(routing.pairs + chosen * LISTS[1] + place, pair, mask=is_held & is_live)


def _launch_route(logits: Tensor, live: Tensor | None, weighing: Weighing, listed: bool, routing: Routing) -> None:
    (count, experts), top_k = logits.shape, routing.chosen.shape[1]
    launch(
        _route,
        (count,),
        logits=logits,
        live=live,
        gains=weighing.gains,
        routing=routing,
        LISTS=tuple(routing.pairs.shape),
        TOP_K=top_k,
        RENORMALIZE=weighing.renormalize,
        SIGMOID=weighing.on_inputs,
        LOGIT_SCALE=weighing.logit_scale,
        LISTED=listed,
        FIRST_HELD=weighing.first_held,
        ELSEWHERE=ELSEWHERE,
        LOGITS=experts,
        EXPERTS=power_of_2(experts),
        CHOICES=power_of_2(top_k),
        num_warps=1,
    )


def _route_twin(logits: Tensor, live: Tensor | None, weighing: Weighing, listed: bool, routing: Routing) -> None:
    """Chooses each token's experts; on a tie, the first wins. If `live` is given, tokens from it on are padding."""
    count = len(logits)
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen.shape[1]]
    scores = logits.float() * weighing.logit_scale
    shares = (scores.sigmoid() if weighing.on_inputs else scores.softmax(1)).gather(1, chosen)
    held = chosen - weighing.first_held
    routing.chosen[:count] = held.where((held >= 0) & (held < len(routing.counts)), ELSEWHERE)
    routing.shares[:count] = shares / shares.sum(1, keepdim=True) if weighing.renormalize else shares
    if weighing.gains is not None:
        routing.shares[:count] *= weighing.gains[chosen]
    if live is not None:
        routing.chosen[int(live) : count] = -1


@jit()
def _weigh_pairs(
    x: Pointer, shares: Pointer, out: Pointer, SHARED_BY: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    release_next()
    wait_for_previous()
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + pair // SHARED_BY * WIDTH + column, mask=column < WIDTH, other=0.0)
    tl.store(out + pair * WIDTH + column, values * tl.load(shares + pair), mask=column < WIDTH)


def _launch_weigh(x: Tensor, routing: Routing, out: Tensor) -> None:
    pairs, width = out.shape
    grid = pairs, ceil_div(width, 1024)
    launch(_weigh_pairs, grid, x=x, shares=routing.shares, out=out, SHARED_BY=pairs // len(x), WIDTH=width, BLOCK=1024)


def _weigh_twin(x: Tensor, routing: Routing, out: Tensor) -> None:
    """Writes each pair's row of `x` times its weight. `x` has a row for each token, or is `out` itself."""
    out.copy_(x.repeat_interleave(len(out) // len(x), 0) * routing.shares.view(-1, 1)[: len(out)])


@jit()
def _combine(
    results: Pointer,
    routing: Routing,
    out: Pointer,
    ADDED: tl.constexpr,
    HOLDS_ALL: tl.constexpr,
    WEIGHS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    wait_for_previous()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if token + tl.program_id(1) == 0:
        for first in tl.static_range(0, EXPERTS, BLOCK):
            tl.store(routing.counts + first + column, 0, mask=first + column < EXPERTS)
    inside = column < WIDTH
    total = (
        tl.load(out + token * WIDTH + column, mask=inside).to(tl.float32) if ADDED else tl.zeros([BLOCK], tl.float32)
    )
    for i in tl.static_range(TOP_K):
        pair = token * TOP_K + i
        is_computed = inside if HOLDS_ALL else inside & (tl.load(routing.chosen + pair) >= 0)
        result = tl.load(results + pair * WIDTH + column, mask=is_computed, other=0.0)
        total += result * tl.load(routing.shares + pair) if WEIGHS else result
    tl.store(out + token * WIDTH + column, total, mask=inside & (tl.load(routing.chosen + token * TOP_K) != -1))


def _launch_combine(
    results: Tensor, routing: Routing, out: Tensor, added: bool, holds_all: bool = True, weighs: bool = True
) -> None:
    (count, width), top_k = out.shape, routing.chosen.shape[1]
    launch(
        _combine,
        (count, ceil_div(width, 1024)),
        results=results,
        routing=routing,
        out=out,
        ADDED=added,
        HOLDS_ALL=holds_all,
        WEIGHS=weighs,
        EXPERTS=routing.counts.shape[0],
        TOP_K=top_k,
        WIDTH=width,
        BLOCK=1024,
    )


def _combine_twin(
    results: Tensor, routing: Routing, out: Tensor, added: bool, holds_all: bool = True, weighs: bool = True
) -> None:
    """Writes or adds the sum of each token's rows of `results`, [pairs, width], to its row of `out`."""
    live = int((routing.chosen[: len(out), 0] != -1).sum())
    weighted = results.view(len(out), -1, out.shape[1])[:live].float()
    if weighs:
        weighted = weighted * routing.shares[:live, :, None]
    total = (weighted if holds_all else weighted.where(routing.chosen[:live, :, None] >= 0, 0)).sum(1)
    (out[:live].add_ if added else out[:live].copy_)(total)


route = Operation(_launch_route, _route_twin)
weigh_pairs = Operation(_launch_weigh, _weigh_twin)
combine = Operation(_launch_combine, _combine_twin)
