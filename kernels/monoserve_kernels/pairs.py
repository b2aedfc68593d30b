"""Where tokens are routed. A *pair* is a token and one of its experts.

For a grouped product, each expert gets a list of its pairs. The order within a list varies, and changes no result.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.operation import Value, jit, tl
from monoserve_kernels.products.projection import Empty
from monoserve_kernels.state import places_by_value

ELSEWHERE = -2  # another rank holds the chosen expert


class Routing(NamedTuple):
    chosen: Tensor  # [tokens, top k]: the chosen experts among those held, -1 for padding, or ELSEWHERE
    shares: Tensor  # [tokens, top k] float32: the routing weight of each chosen expert
    # The experts' lists, which only the kernels use. The counts must start at zero, and `combine` resets them.
    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, tokens]

    @classmethod
    def allocate(cls, empty: Empty, tokens: int, experts: int, top_k: int) -> Routing:
        chosen, shares = empty((tokens, top_k), torch.int32), empty((tokens, top_k), torch.float32)
        return cls(chosen, shares, empty((experts,), torch.int32), empty((experts, tokens), torch.int32))

    def most_tiles(self, count: int, tile: int) -> int:
        """Returns the most tiles of `tile` pairs that any routing of `count` tokens can need."""
        pairs = count * self.chosen.shape[1]
        return min(pairs, (pairs + self.counts.shape[0] * (tile - 1)) // tile)

    def by_expert(self, count: int) -> list[tuple[int, Tensor]]:
        """Returns each chosen expert with its pairs. Only the twins call this, since it reads the routing."""
        return places_by_value(self.chosen[:count].flatten())


@jit()
def locate_tile(each: Value, counts: Value, index: Value, TILE: tl.constexpr) -> Value:
    """Returns a tile's expert or -1, the place of its first pair in that expert's list, and the list's length."""
    tiles = tl.cdiv(counts, TILE)
    place = index - (tl.cumsum(tiles, 0) - tiles)
    is_it = (place >= 0) & (place < tiles)
    # Every sum costs a barrier, so one sum finds the expert, the offset and the count. 20 bits hold a token count.
    packed = (each + 1).to(tl.int64) << 40 | (place * TILE).to(tl.int64) << 20 | counts
    found = tl.sum(tl.where(is_it, packed, 0))
    return (found >> 40).to(tl.int32) - 1, (found >> 20 & 0xFFFFF).to(tl.int32), (found & 0xFFFFF).to(tl.int32)


@jit()
def find_tile(routing: Routing, index: Value, LISTS: tl.constexpr, EXPERTS: tl.constexpr, TILE: tl.constexpr) -> Value:
    """Returns the expert and the pairs of a tile, with -1 for none. LISTS is the shape of `routing.pairs`."""
    each = tl.arange(0, EXPERTS)
    expert, first, end = locate_tile(each, tl.load(routing.counts + each, mask=each < LISTS[0], other=0), index, TILE)
    i = first + tl.arange(0, TILE)
    return expert, tl.load(routing.pairs + expert * LISTS[1] + i, mask=i < end, other=-1)
