"""The pool's pages: who holds each one, and which of them the prefix cache can find.

A page is free, held, or idle but findable by its hash. Only a full page whose step has landed gets a hash. It is never
written again, so any number of sequences may hold it. A partly filled page has one writer, who only appends, so a
connector may read what is there already. Only a drafter's KV is ever computed again in place, and no output depends on
that.

Idle pages are evicted in the order in which they were released. A sequence releases its last block first, so a page is
evicted no later than its parent, without which it is useless. Subscribers to KV events rely on that: they drop a block
whose parent they do not know. Sliding-window pages, which are released from the front, and snapshots are exceptions.

A long prefill leaves many sliding-window pages behind, from which few requests will ever resume. Those are *spare*, as
are snapshots of that kind: beyond a small share of the pool they are evicted first, and so push no whole context out.

Pages with a tower's output are cached and evicted like the others, but connectors never hear of them.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from monoserve.core.cache import IMAGES, BlockKey, Kind
from monoserve.scheduler.effects import Effect, PagesChanged

_SPARE_SHARE = 16  # one part in this many


class PagePool:
    def __init__(self, num_pages: int, effects: list[Effect]) -> None:
        self.holders = [0] * num_pages
        self.free = list(reversed(range(num_pages)))  # a stack, since on a CPU a page never used takes no memory
        self.cached: OrderedDict[int, None] = OrderedDict()  # idle pages; the first is the next to be evicted
        self.spare: OrderedDict[int, None] = OrderedDict()  # likewise
        self.by_hash: dict[bytes, int] = {}
        self.tainted: set[int] = set()  # held pages whose KV is not to be trusted
        self.drafter_filled: set[int] = set()  # pages in which a draft model has computed its part
        self.era = 0  # grows when the whole prefix cache is emptied
        self.num_moves = 0  # grows when pages are taken or released
        self._keys: dict[int, BlockKey] = {}
        self._spare_when_idle: set[int] = set()
        self._effects = effects

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.cached) + len(self.spare)

    def take(self, count: int, hits: Sequence[int] = ()) -> list[int] | None:
        """Holds the pages in `hits`, and returns `count` empty ones. If there are too few, it holds none."""
        holders = self.holders
        idle = [page for page in hits if not holders[page]]
        if count + len(idle) > self.num_available:
            return None
        self.num_moves += 1
        for page in idle:
            self.cached.pop(page, None)
        for page in hits:
            holders[page] += 1
        if self._spare_when_idle:
            for page in self._spare_when_idle.intersection(hits):
                self.spare.pop(page, None)
                self._spare_when_idle.remove(page)
        # Sorted, so that neighbours in the sequence are neighbours in the pool, and can be transferred as one.
        pages = sorted([self.free.pop() if self.free else self._evict() for _ in range(count)])
        for page in pages:
            holders[page] = 1
        self.drafter_filled.difference_update(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Adds a holder to pages that are held."""
        for page in pages:
            assert self.holders[page] > 0
            self.holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        """Removes a holder from each page, beginning with the last."""
        self.num_moves += 1
        holders = self.holders
        for page in reversed(pages):
            left = holders[page] = holders[page] - 1
            if left:
                assert left > 0
                continue
            if page in self._keys:
                (self.spare if page in self._spare_when_idle else self.cached)[page] = None
            else:
                self.tainted.discard(page)
                self.free.append(page)

    def publish(self, page: int, key: BlockKey, is_spare: bool) -> None:
        """Makes a held page findable. No other page may have that hash."""
        assert key.hash not in self.by_hash
        self.by_hash[key.hash], self._keys[page] = page, key
        if is_spare:
            self._spare_when_idle.add(page)
        self._report("stored", page, key, False)

    def touch(self, pages: Sequence[int | None]) -> None:
        """Treats findable pages as if they had just been used. None of them is spare any longer."""
        for page in reversed(pages):
            if page is not None:
                self._spare_when_idle.discard(page)
                if not self.holders[page]:
                    self.spare.pop(page, None)
                    self.cached[page] = None
                    self.cached.move_to_end(page)

    def evict_next(self, pages: Iterable[int | None], as_spare: bool) -> None:
        """Puts those of these pages that are idle first in the order of eviction, or first among the spare ones."""
        for page in pages:
            if page is not None and page in self.cached:
                if as_spare:
                    self.spare[page] = self.cached.pop(page)
                    self._spare_when_idle.add(page)
                (self.spare if as_spare else self.cached).move_to_end(page, last=False)

    def next_evictions(self, count: int) -> dict[int, BlockKey]:
        """Returns the pages that taking `count` would evict, in that order, but for the spare ones."""
        count -= len(self.free) + self._num_excess_spare
        pages = itertools.islice(self.cached, max(count, 0))
        return {page: key for page in pages if (key := self._keys[page]).table != IMAGES}

    def forget(self, pages: Iterable[int]) -> None:
        """Takes pages whose KV is not to be trusted out of the prefix cache."""
        for page in pages:
            if page in self._keys:
                self._remove("forgotten", page)
            if self.holders[page]:
                self.tainted.add(page)
            else:
                self.cached.pop(page, None)
                self.spare.pop(page, None)
                self.free.append(page)

    def evict_all(self) -> None:
        """Evicts every findable page. Those that are held stay with their holders."""
        held = [page for page in reversed(self._keys) if self.holders[page]]
        for page in [*self.spare, *self.cached, *held]:
            self._remove("evicted", page)
        self._empty()

    def forget_all(self) -> None:
        self.by_hash.clear()
        self._keys.clear()
        self._spare_when_idle.clear()
        self._effects.append(PagesChanged("cleared", {}))
        self._empty()

    @property
    def _num_excess_spare(self) -> int:
        return max(len(self.spare) - len(self.holders) // _SPARE_SHARE, 0)

    def _empty(self) -> None:
        self.free += [*self.spare, *self.cached]
        self.spare.clear()
        self.cached.clear()
        self.era += 1

    def _evict(self) -> int:
        takes_spare = self.spare and (self._num_excess_spare or not self.cached)
        page, _ = (self.spare if takes_spare else self.cached).popitem(last=False)
        self._remove("evicted", page)
        return page

    def _remove(self, kind: Kind, page: int) -> None:
        key = self._keys.pop(page)
        del self.by_hash[key.hash]
        self._report(kind, page, key, page in self._spare_when_idle)
        self._spare_when_idle.discard(page)

    def _report(self, kind: Kind, page: int, key: BlockKey, are_spare: bool) -> None:
        if key.table == IMAGES:
            return
        last = self._effects[-1] if self._effects else None
        if isinstance(last, PagesChanged) and last.kind == kind and last.are_spare == are_spare:
            last.pages[page] = key
        else:
            self._effects.append(PagesChanged(kind, {page: key}, are_spare))
