"""Finds the pages that a step's members have in common, so that attention reads them once.

Two sequences hold the same page only through the prefix cache. So that page is full, it lies before the queries of
both, and what the two share is settled when the later one starts. The first page table stands for all that keep all
tokens: if it has the same page for a block, the others have the same KV there.
"""

import bisect
import itertools

from monoserve.core.cache import AllTokens
from monoserve.core.capacity import Capacity
from monoserve.core.plan import SharedRun
from monoserve.scheduler.cache.manager import CacheManager
from monoserve.scheduler.sequence import Sequence

# All in tokens. A run costs each of its members a partial result, and a step with runs takes more launches.
_MIN_LENGTH = 256
_MIN_RUN_SAVING = 2048
_MIN_STEP_SAVING = 32768
_MIN_SAVED_SHARE = 1 / 3  # of all that the members would read. L2 serves fewer repeats while the rest streams in


class PrefixTree:
    """The running sequences, sorted by their pages. Those that share a prefix are then neighbours, at every depth."""

    def __init__(self, capacity: Capacity, cache: CacheManager) -> None:
        self._cache, self._block_size, self._max_shared = cache, capacity.block_size, capacity.max_shared
        self._can_share = isinstance(capacity.policies[0], AllTokens)
        self._sequences: list[Sequence] = []
        self._pages: list[list[int]] = []
        self._common = [0]  # the blocks that each shares with the one before it, and a last 0
        self._places: dict[Sequence, int] | None = {}  # empty while nothing is shared, and None when out of date
        self._last: tuple[list[Sequence], tuple[SharedRun, ...]] = ([], ())  # most steps repeat the one before

    def add(self, sequence: Sequence) -> None:
        pages = self._cache.page_tables(sequence)[0].pages if self._can_share else []
        at = bisect.bisect(self._pages, pages)
        before, after = self._pages[at - 1] if at else [], self._pages[at] if at < len(self._pages) else []
        self._common[at : at + 1] = self._count_common(before, pages), self._count_common(pages, after)
        self._sequences.insert(at, sequence)
        self._pages.insert(at, pages)
        self._forget_order()

    def remove(self, sequence: Sequence) -> None:
        at = self._sequences.index(sequence)
        del self._sequences[at], self._pages[at]
        self._common[at : at + 2] = [min(self._common[at : at + 2])]
        self._forget_order()

    def sort(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns running sequences in the order in which `find_runs` finds the most."""
        return sorted(sequences, key=places.__getitem__) if (places := self._find_places()) else sequences

    def find_runs(self, members: list[Sequence], num_tokens: list[int]) -> tuple[SharedRun, ...]:
        """Returns the runs that are worth reading once. Each comes after the runs that lead up to it."""
        if not (places := self._find_places()):
            return ()
        if self._last[0] == members and sum(num_tokens) == len(members):
            return self._last[1]
        neighbours = itertools.pairwise([places[member] for member in members])
        common = [min(self._common[a + 1 : b + 1] if a < b else self._common[b + 1 : a + 1]) for a, b in neighbours]
        starts = list(itertools.accumulate(num_tokens, initial=0))
        runs: list[SharedRun] = []
        path: list[SharedRun] = []
        room, saved = self._max_shared, 0
        for first, end, blocks in reversed(_branches(common)):
            while path and end <= path[-1].first_member:
                path.pop()
            low = path[-1].end_block if path else 0
            length, tokens = (blocks - low) * self._block_size, starts[end] - starts[first]
            if length >= _MIN_LENGTH and (saving := length * (end - first - 1)) >= _MIN_RUN_SAVING and tokens <= room:
                path.append(SharedRun(first, end, low, blocks))
                runs.append(path[-1])
                room, saved = room - tokens, saved + saving
        total = sum(member.num_planned for member in members)
        found = tuple(runs) if saved >= max(_MIN_STEP_SAVING, _MIN_SAVED_SHARE * total) else ()
        self._last = members.copy(), found
        return found

    def _forget_order(self) -> None:
        """Also lets go of the last step's members, which an idle server would otherwise keep in memory."""
        self._places, self._last = None, ([], ())

    def _find_places(self) -> dict[Sequence, int]:
        if self._places is None:
            self._places = dict(zip(self._sequences, itertools.count())) if any(self._common) else {}
        return self._places

    def _count_common(self, one: list[int], other: list[int]) -> int:
        """Returns how many blocks the two begin with alike, or 0 if those are too few for a run."""
        if one[:1] != other[:1]:
            return 0
        ends = range(1, min(len(one), len(other)) + 1)
        blocks = bisect.bisect(ends, False, key=lambda end: one[:end] != other[:end])
        return blocks if blocks * self._block_size >= _MIN_LENGTH else 0


def _branches(common: list[int]) -> list[tuple[int, int, int]]:
    """Returns the first member, the end member and the shared blocks of each branch, after those within it."""
    branches, unfinished = [], [(0, 0)]
    for end, blocks in enumerate([*common, 0], 1):
        first = end - 1
        while unfinished[-1][1] > blocks:
            first, shared = unfinished.pop()
            branches.append((first, end, shared))
        if unfinished[-1][1] < blocks:
            unfinished.append((first, blocks))
    return branches
