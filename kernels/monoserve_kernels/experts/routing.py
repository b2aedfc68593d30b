"""Chooses each token's experts, and sums what they return. A *pair* is a token and one of its choices.

For a grouped product, each expert gets a list of its pairs. Their order is left to chance, and changes no result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.state import places_by_value


class Routing(NamedTuple):
    chosen: Tensor  # [tokens, top k]: experts; -1 for padding
    shares: Tensor  # [tokens, top k] float32: the weight of each in the sum
    # The kernels' lists, which the twins do without. The counts must start at zero, and `combine` leaves them so.
    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, tokens]

    @classmethod
    def allocate(
        cls, empty: Callable[[tuple[int, ...], torch.dtype], Tensor], tokens: int, experts: int, top_k: int
    ) -> Routing:
        chosen, shares = empty((tokens, top_k), torch.int32), empty((tokens, top_k), torch.float32)
        return cls(chosen, shares, empty((experts,), torch.int32), empty((experts, tokens), torch.int32))

    def most_tiles(self, count: int, tile: int) -> int:
        pairs = count * self.chosen.shape[1]
        return min(pairs, (pairs + len(self.counts) * (tile - 1)) // tile)

    def by_expert(self, count: int) -> list[tuple[int, Tensor]]:
        """For the twins."""
        return places_by_value(self.chosen[:count].flatten())


@jit()
def find_tile(routing: Routing, index: Value, LISTS: tl.constexpr, EXPERTS: tl.constexpr, TILE: tl.constexpr) -> Value:
    """The expert of a tile, and its pairs; -1 where there is none. LISTS is the shape of `routing.pairs`."""
    each = tl.arange(0, EXPERTS)
    counts = tl.load(routing.counts + each, mask=each < LISTS[0], other=0)
    tiles = tl.cdiv(counts, TILE)
    place = index - (tl.cumsum(tiles, 0) - tiles)
    is_it = (place >= 0) & (place < tiles)
    # One sum for all three, since each costs a barrier: 20 bits are enough for a count of tokens.
    packed = (each + 1).to(tl.int64) << 40 | (place * TILE).to(tl.int64) << 20 | counts
    found = tl.sum(tl.where(is_it, packed, 0))
    expert, i = (found >> 40).to(tl.int32) - 1, (found >> 20 & 0xFFFFF).to(tl.int32) + tl.arange(0, TILE)
    return expert, tl.load(routing.pairs + expert * LISTS[1] + i, mask=i < (found & 0xFFFFF), other=-1)


@jit()
def _route(
    logits: Pointer,
    live: Pointer,
    routing: Routing,
    LISTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    LISTED: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    release_next()
    token, each, choice = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, CHOICES)
    is_live = True if live is None else token < tl.load(live)
    wait_for_previous()
    scores = tl.load(logits + token * LISTS[0] + each, mask=each < LISTS[0], other=float("-inf")).to(tl.float32)
    # Integers that sort as the scores do. Whatever those are, NaN included, the choices are real and distinct.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(each < LISTS[0], tl.maximum(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), 1 - 2**31), -(2**31))
    chosen, best = tl.zeros([CHOICES], tl.int32), tl.zeros([CHOICES], tl.int32)
    for i in tl.static_range(TOP_K):
        key = tl.max(keys)
        expert = tl.min(tl.where(keys == key, each, EXPERTS))
        chosen, best = tl.where(choice == i, expert, chosen), tl.where(choice == i, key, best)
        keys = tl.where(each == expert, -(2**31), keys)
    top, real = tl.max(scores), choice < TOP_K
    shares = tl.exp(tl.where(best < 0, best ^ 0x7FFFFFFF, best).to(tl.float32, bitcast=True) - top)
    shares /= tl.sum(tl.where(real, shares, 0.0)) if RENORMALIZE else tl.sum(tl.exp(scores - top))
    pair = token * TOP_K + choice
    tl.store(routing.chosen + pair, tl.where(is_live, chosen, -1), mask=real)
    tl.store(routing.shares + pair, shares, mask=real)
    if LISTED:
        place = tl.atomic_add(routing.counts + chosen, 1, mask=real & is_live, sem="relaxed")
        tl.store(routing.pairs + chosen * LISTS[1] + place, pair, mask=real & is_live)


def _launch_route(logits: Tensor, live: Tensor | None, renormalize: bool, listed: bool, routing: Routing) -> None:
    (count, experts), top_k = logits.shape, routing.chosen.shape[1]
    launch(
        _route,
        (count,),
        *(logits, live, routing, tuple(routing.pairs.shape), top_k, renormalize, listed),
        *(power_of_2(experts), power_of_2(top_k)),
        num_warps=1,
    )


def _route_twin(logits: Tensor, live: Tensor | None, renormalize: bool, listed: bool, routing: Routing) -> None:
    """Tokens from `live` on, if it is given, are padding. Of equal scores, the first wins."""
    count = len(logits)
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.chosen.shape[1]]
    shares = logits.float().softmax(1).gather(1, chosen)
    routing.chosen[:count] = chosen
    routing.shares[:count] = shares / shares.sum(1, keepdim=True) if renormalize else shares
    if live is not None:
        routing.chosen[int(live) : count] = -1


@jit()
def _combine(
    results: Pointer,
    routing: Routing,
    out: Pointer,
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
    total = tl.load(out + token * WIDTH + column, mask=inside).to(tl.float32)
    for i in tl.static_range(TOP_K):
        pair = token * TOP_K + i
        total += tl.load(results + pair * WIDTH + column, mask=inside) * tl.load(routing.shares + pair)
    tl.store(out + token * WIDTH + column, total, mask=inside & (tl.load(routing.chosen + token * TOP_K) >= 0))


def _launch_combine(results: Tensor, routing: Routing, out: Tensor) -> None:
    (count, width), top_k = out.shape, routing.chosen.shape[1]
    launch(_combine, (count, ceil_div(width, 1024)), results, routing, out, len(routing.counts), top_k, width, 1024)


def _combine_twin(results: Tensor, routing: Routing, out: Tensor) -> None:
    """Adds each token's pairs of `results`, [pairs, width], to its row of `out`."""
    live = int((routing.chosen[: len(out), 0] >= 0).sum())
    out[:live] += (results.view(len(out), -1, out.shape[1])[:live] * routing.shares[:live, :, None]).sum(1)


route = Operation(_launch_route, _route_twin)
combine = Operation(_launch_combine, _combine_twin)
