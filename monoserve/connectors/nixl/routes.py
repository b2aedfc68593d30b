"""Works out which bytes of which of a producer's ranks fill the pages of one of this server's ranks.

The two servers may divide the model differently, so the common ground is the model itself: a layer, a head and a run of
tokens. That is matched once for a link. Each read then only adds the numbers of its pages.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monoserve.core.errors import PeerError
from monoserve.core.page_map import LayerKV, PageMap, States
from monoserve_kernels.operation import ceil_div

# A prompt's pages: a list for each page table, by block, and then a list of one for each page of a snapshot.
Tables = list[list[int]]
Runs = NDArray[np.int64]  # [runs, 3]: the offset in the source's pool, that in the target's, and the length, in bytes
NO_PAGE = -1  # a target that is filled already


class _Route(NamedTuple):
    """Bytes that go from one of the producer's pages to one of ours."""

    table: int
    phase: int  # which of our pages within one of theirs, if theirs stand for more tokens
    rank: int
    their_table: int
    step: int  # which of their pages within one of ours, if ours stand for more
    source: int
    target: int
    size: int


def count_pages(layout: PageMap, num_tokens: int, num_loadable: int) -> list[int]:
    """Returns the lengths of a prompt's `Tables`, as the cache manager exports them."""
    end, last = ceil_div(num_loadable, layout.page_tokens), (num_tokens - 1) // layout.page_tokens
    counts = [end - (0 if lookback is None else max(last - lookback, 0)) for lookback in layout.lookbacks]
    return counts + [min(end, 1)] * layout.snapshot_pages


def as_tables(pages: Sequence[int], counts: Sequence[int]) -> Tables:
    return [part.tolist() for part in np.split(np.array(pages, np.int64), np.cumsum(counts)[:-1])]


class Routes:
    def __init__(self, own: PageMap, theirs: Sequence[PageMap], rank: int) -> None:
        """`rank` is ours. Where several of their ranks have a head, it spreads the readers over them."""
        self._own, self._theirs, self._rank = own, theirs, rank
        self._tokens = own.page_tokens, theirs[0].page_tokens
        served = self._whole_pages() or [*self._kv(), *self._states()]
        head = [_Route(0, 0, 0, 0, 0, theirs[0].served_bytes, own.served_bytes, own.head_bytes)]
        self._routes = _joined(served + head * has_same_head(own, theirs[0]))

    def runs(self, targets: Tables, sources: Tables, stride: int, their_strides: Sequence[int]) -> dict[int, Runs]:
        """Returns what to read from each of their ranks. Neighbours are joined, as NIXL is slow with many runs."""
        (ours, theirs), found = self._tokens, defaultdict(list)
        wanted, given = ([np.array(table, np.int64) for table in tables] for tables in (targets, sources))
        for route in self._routes:
            blocks = np.arange(route.phase, len(wanted[route.table]), max(theirs // ours, 1))
            their_blocks = blocks * ours // theirs + route.step
            is_read = (wanted[route.table][blocks] != NO_PAGE) & (their_blocks < len(given[route.their_table]))
            source = given[route.their_table][their_blocks[is_read]] * their_strides[route.rank] + route.source
            target = wanted[route.table][blocks[is_read]] * stride + route.target
            if len(target):
                found[route.rank].append(np.stack([source, target, np.full_like(target, route.size)], 1))
        return {rank: merge_runs(np.concatenate(runs)) for rank, runs in found.items()}

    def _whole_pages(self) -> list[_Route]:
        """If one of their ranks has pages like ours, each is one run, together with any room that it leaves empty."""

        def meaning(layout: PageMap) -> object:
            return layout.block_size, layout.turn, layout.lookbacks, layout.snapshot_pages, layout.layers, layout.states

        if not (alike := [rank for rank, each in enumerate(self._theirs) if meaning(each) == meaning(self._own)]):
            return []
        rank, tables = alike[self._rank % len(alike)], range(len(self._own.lookbacks) + self._own.snapshot_pages)
        size = min(self._own.served_bytes, self._theirs[rank].served_bytes)
        return [_Route(table, 0, rank, table, 0, 0, 0, size) for table in tables]

    def _kv(self) -> Iterator[_Route]:
        (ours, theirs), own_block, their_block = self._tokens, self._own.block_size, self._theirs[0].block_size
        holders = defaultdict[tuple[int, int, int], list[tuple[int, LayerKV]]](list)
        for rank, layout in enumerate(self._theirs):
            for kv in layout.layers:
                for head in range(*kv.heads):
                    holders[kv.layer, head, layout.turn[1]].append((rank, kv))
        count, first = min(own_block, their_block), self._own.turn[1] * own_block
        pieces = [(phase, at) for phase in range(max(theirs // ours, 1)) for at in range(0, own_block, count)]
        for kv in self._own.layers:
            for head in range(*kv.heads):
                for phase, at in pieces:
                    step, token = divmod(phase * ours + first + at, theirs)
                    turn, their_at = divmod(token, their_block)
                    if not (found := holders.get((kv.layer, head, turn))):
                        raise PeerError(f"none of its ranks has KV head {head} of layer {kv.layer}")
                    rank, other = found[self._rank % len(found)]
                    for part in range(2):  # the keys, and the values
                        source = _offset(other, head, part * their_block + their_at)
                        target = _offset(kv, head, part * own_block + at)
                        yield _Route(kv.table, phase, rank, other.table, step, source, target, count * kv.token_bytes)

    def _states(self) -> Iterator[_Route]:
        if not (own := self._own.states):
            return
        holders = {
            cell: (rank, len(layout.lookbacks) + page, offset)
            for rank, layout in enumerate(self._theirs)
            for cell, page, offset in (_cells(layout.states) if layout.states else ())
        }
        for cell, page, target in _cells(own):
            if cell not in holders:
                raise PeerError(f"none of its ranks has the recurrent state of layer {cell[0]}, head {cell[1]}")
            rank, their_table, source = holders[cell]
            yield _Route(len(self._own.lookbacks) + page, 0, rank, their_table, 0, source, target, own.cell_bytes)


def has_same_head(own: PageMap, theirs: PageMap) -> bool:
    """Returns whether the KV of an EAGLE head can be read from the producer's rank 0."""
    return bool(own.head_bytes) and (own.head_bytes, own.page_tokens) == (theirs.head_bytes, theirs.page_tokens)


def merge_runs(runs: Runs) -> Runs:
    runs = runs[runs[:, 1].argsort()]
    continues = (runs[1:, :2] == runs[:-1, :2] + runs[:-1, 2:]).all(1)
    firsts = np.flatnonzero(np.concatenate([[True], ~continues]))
    return np.column_stack([runs[firsts, :2], np.add.reduceat(runs[:, 2], firsts)])


def _offset(kv: LayerKV, head: int, row: int) -> int:
    return kv.offset + (head - kv.heads[0]) * kv.head_stride + row * kv.token_bytes


def _cells(states: States) -> Iterator[tuple[tuple[int, int], int, int]]:
    """Yields the layer and the head of each cell, its page in the snapshot, and its offset."""
    cells = ((layer, head) for layer in range(*states.layers) for head in range(*states.heads))
    for index, cell in enumerate(cells):
        yield cell, index // states.cells, index % states.cells * states.cell_bytes


def _joined(routes: list[_Route]) -> list[_Route]:
    joined: list[_Route] = []
    for route in sorted(routes):
        last = joined[-1] if joined else None
        if last and route[:7] == (*last[:5], last.source + last.size, last.target + last.size):
            joined[-1] = last._replace(size=last.size + route.size)
        else:
            joined.append(route)
    return joined
