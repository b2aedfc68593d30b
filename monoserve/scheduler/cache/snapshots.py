"""Snapshots in the prefix cache: how they are found, and how much of the pool they may keep.

A snapshot *at* a block is the recurrent state before that block's first token. Each of its pages is cached like a page
of the block before, in a page table of its own that no sequence has. So the pool and the tiers need not know of them.

A snapshot is as large as the KV of a thousand tokens or more, so snapshots could crowd whole contexts out. Each
kind has a share of the pool, beyond which its oldest are evicted next, and all kinds have one together. A context is
*long* if its KV is as large as a snapshot. A snapshot is *past* once its sequence has left a later one. Few of those
are used again.
"""

from collections import OrderedDict

from monoserve.core.cache import Recurrent
from monoserve.core.capacity import Capacity
from monoserve.scheduler.cache.pool import PagePool
from monoserve.scheduler.sequence import Sequence

# A short context's snapshot is minor if it is past, or if it saves very little.
_SHARES = {"minor": 1 / 8, "long and past": 1 / 4, "short": 1 / 2, "long": 1 / 2}
_TOTAL_SHARE = 3 / 4  # beyond it, the kinds give up as much as half of their shares, in the order above
_TINY = 4  # a context this many times shorter than a long one is cheap to compute again


class SnapshotCache:
    def __init__(self, capacity: Capacity, policy: Recurrent, pool: PagePool) -> None:
        first = len(capacity.policies)
        self.tables = range(first, first + policy.snapshot_pages)
        self._pool, self._least_long = pool, policy.snapshot_pages / first  # in blocks
        self._room = capacity.num_blocks // policy.snapshot_pages
        # The hashes of each snapshot's pages, the least recently used first. The pool may have evicted some.
        self._kept = {kind: OrderedDict[tuple[bytes, ...], None]() for kind in _SHARES}

    def hashes(self, sequence: Sequence, block: int) -> tuple[bytes, ...]:
        return sequence.hashes.of_tables(block - 1, self.tables)

    def find(self, sequence: Sequence, block: int) -> list[int | None]:
        return list(map(self._pool.by_hash.get, self.hashes(sequence, block)))

    def publish(self, sequence: Sequence, block: int, pages: list[int]) -> None:
        """Makes a snapshot's held pages findable. They are spare until `keep`."""
        [key], found = sequence.hashes.keys(block - 1, block, 0), self.find(sequence, block)
        for table, page_hash, page, cached in zip(self.tables, self.hashes(sequence, block), pages, found, strict=True):
            if cached is None:
                self._pool.publish(page, key._replace(hash=page_hash, parent=None, table=table), is_spare=True)

    def keep(self, sequence: Sequence, block: int, is_latest: bool) -> None:
        """Treats a snapshot as just used. `is_latest` says that the sequence has left no later one."""
        pool, hashes = self._pool, self.hashes(sequence, block)
        pool.touch(self.find(sequence, block))
        for kept in self._kept.values():
            kept.pop(hashes, None)
            while kept and next(iter(kept))[0] not in pool.by_hash:
                kept.popitem(last=False)
        if block >= self._least_long:
            kind = "long" if is_latest else "long and past"
        else:
            kind = "short" if is_latest and block * _TINY >= self._least_long else "minor"
        self._kept[kind][hashes] = None
        self._trim(kind, _SHARES[kind])
        for each, share in _SHARES.items():
            if sum(map(len, self._kept.values())) > self._room * _TOTAL_SHARE:
                self._trim(each, share / 2)

    def forget(self, sequence: Sequence, last: int) -> None:
        """Takes out every snapshot along the sequence's tokens, up to the one at this block."""
        for block in range(1, last + 1):
            self._pool.forget([page for page in self.find(sequence, block) if page is not None])

    def _trim(self, kind: str, share: float) -> None:
        """Gives up the oldest snapshot of a kind that has more than this share. A minor one is not worth a tier."""
        pool, kept = self._pool, self._kept[kind]
        if len(kept) > max(self._room * share, 2):
            pool.evict_next(map(pool.by_hash.get, kept.popitem(last=False)[0]), as_spare=kind == "minor")
