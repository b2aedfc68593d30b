"""The cache manager: it alone matches prefixes, reserves pages, publishes them and frees those behind a window.

A sequence *resumes* at a block if every page table has the pages that its policy needs to compute that block: all
earlier ones, or only those of the window. Recurrent layers also need a snapshot at that block, which states.py sees to.
Prefix hits, loads from a tier and transfers to a peer all follow from that.

A table that keeps all tokens gets pages for the whole prompt at admission, since a prefill that stalled half-way would
hold memory and give nothing. A sliding-window table holds a bounded run of blocks, which moves along the sequence.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from monoserve.core.cache import Window
from monoserve.core.capacity import Capacity
from monoserve.core.plan import PageWrite
from monoserve.scheduler.cache.images import TowerOutputs
from monoserve.scheduler.cache.pool import PagePool
from monoserve.scheduler.cache.states import RecurrentStates
from monoserve.scheduler.effects import Effect, Load, PageToFill
from monoserve.scheduler.sequence import KVSource, Sequence

# Returns how many of these page hashes, from the first on, the tiers below the pool have.
TierLookup = Callable[[list[bytes]], int]


class Match(NamedTuple):
    """A sequence's longest cached prefix, in blocks."""

    blocks: int
    shared: int  # it would be this long if every sliding-window page and every snapshot were there
    most: int  # it would be this long if every block were cached


class Admitted(NamedTuple):
    load: Load | None  # None if the sequence can run at once


@dataclass(slots=True)
class PageTable:
    first: int  # the block that `pages` begins with
    pages: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass(slots=True)
class _Allocation:
    """The pages of a sequence that has a row."""

    tables: list[PageTable]
    era: int  # the pool's, when the pages were taken
    num_published: int  # blocks that have been offered to the prefix cache
    resume_points: tuple[int, ...]  # blocks at which later requests are likely to resume
    load: Load | None
    has_duplicates: bool = False  # it computed pages that the prefix cache had already


class CacheManager:
    def __init__(
        self, capacity: Capacity, is_caching: bool, tier_lookup: TierLookup | None, effects: list[Effect]
    ) -> None:
        self.pool = PagePool(capacity.num_blocks, effects)
        self._block_size, self._is_caching = capacity.block_size, is_caching
        self._tier_lookup = tier_lookup if is_caching else None
        self._tables = range(len(capacity.policies))
        self._lookbacks = {
            table: policy.lookback(capacity.block_size)
            for table, policy in enumerate(capacity.policies)
            if isinstance(policy, Window)
        }
        self._all_token_tables = [table for table in self._tables if table not in self._lookbacks]
        self._max_held = capacity.max_window_blocks
        self._held: dict[Sequence, _Allocation] = {}
        policy = capacity.recurrent
        assert not (policy and self._lookbacks), "a window could move past the snapshot that a peer is to resume from"
        self.states = RecurrentStates(capacity, policy, self.pool, is_caching) if policy else None
        self.images = TowerOutputs(capacity.fixed, self.pool, is_caching) if capacity.fixed else None

    # Matching

    def match(self, sequence: Sequence) -> Match:
        def first_miss(table: int, first: int, end: int) -> int:
            pages = self._find(sequence, table, first, end)
            return first + pages.index(None) if None in pages else end

        most = self._max_shared(sequence)
        blocks, shared = self._longest_prefix(sequence, most, first_miss)
        return Match(blocks, shared, most)

    def count_cached(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's tokens the pool and the tiers could supply now."""
        return (
            self._match_with_tiers(sequence) if self._tier_lookup else self.match(sequence).blocks
        ) * self._block_size

    def count_loadable(self, num_tokens: int) -> int:
        """Returns how many of a prompt's tokens need not be computed once its exported pages have been loaded."""
        return self.states.end_block(num_tokens) * self._block_size if self.states else num_tokens

    def promise(self, leader: Sequence, after: int, upto: int) -> int:
        """Returns the last block up to `upto` at which waiting for a leader lets a sequence resume, or else `after`."""
        if self.states:
            return self.states.promise(leader, after, upto)
        return upto if leader.num_computed // self._block_size <= after else after

    def _match_with_tiers(self, sequence: Sequence) -> int:
        """A loaded page becomes the sequence's own, so the tiers may supply even the last block."""
        lookup, shareable = self._tier_lookup, self._max_shared(sequence)

        def first_miss(table: int, first: int, end: int) -> int:
            hashes = enumerate(sequence.hashes.of_blocks(first, end, table), first)
            lacking = {block: each for block, each in hashes if block >= shareable or each not in self.pool.by_hash}
            found = lookup(list(lacking.values())) if lookup and lacking else 0
            return [*lacking, end][found]

        most = min(sequence.max_skipped, self.count_loadable(sequence.num_tokens)) // self._block_size
        return self._longest_prefix(sequence, most, first_miss)[0]

    def _longest_prefix(
        self, sequence: Sequence, end: int, first_miss: Callable[[int, int, int], int]
    ) -> tuple[int, int]:
        """Returns the longest prefix that all tables can resume after, and the longest that all-token tables can."""
        for table in self._all_token_tables:
            end = first_miss(table, 0, end)
        shared, checked = end, -1
        while checked != end:  # a miss inside a window rules out every prefix that goes past the missing block
            checked = end
            for table in self._lookbacks:
                end = first_miss(table, self._first_needed(sequence, table, end * self._block_size), end)
        if self.states:
            while end and any(first_miss(table, end - 1, end) < end for table in self.states.snapshots.tables):
                end -= 1
        return end, shared

    def _find(self, sequence: Sequence, table: int, first: int, end: int) -> list[int | None]:
        """Returns the cached page of each of these blocks."""
        return list(map(self.pool.by_hash.get, sequence.hashes.of_blocks(first, end, table))) if first < end else []

    def _max_shared(self, sequence: Sequence) -> int:
        """The last token is always computed, and its KV must not be written to a page that others may hold."""
        most = min(sequence.max_skipped, sequence.num_tokens - 1, self.count_loadable(sequence.num_tokens))
        return most // self._block_size if self._is_caching else 0

    def _first_needed(self, sequence: Sequence, table: int, num_tokens: int) -> int:
        """Returns a table's first block that the sequence needs if it has the KV of this many tokens."""
        if table not in self._lookbacks:
            return 0
        return max(min(num_tokens, sequence.num_tokens - 1) // self._block_size - self._lookbacks[table], 0)

    # Reserving

    def admit(self, sequence: Sequence, match: Match) -> Admitted | None:
        """Gives a waiting sequence its prefix hits and empty pages, or returns None if there are too few pages."""
        size, is_remote = self._block_size, sequence.source is KVSource.REMOTE
        cached = resumed = match.blocks * size
        asks_tiers = bool(self._tier_lookup) and sequence.source is KVSource.TIERS
        if is_remote:
            resumed = self.count_loadable(sequence.num_tokens)
        elif asks_tiers:
            resumed = self._match_with_tiers(sequence) * size
        brings_token = is_remote and sequence.request.max_tokens > 1  # a peer may send the first token with the KV
        end, shareable = -(-(sequence.num_tokens + brings_token) // size), self._max_shared(sequence)

        found: list[tuple[int, list[int | None], int]] = []  # each table's first block, cached pages and length
        hits: list[int] = []
        num_pages, shared_end = 0, min(resumed // size, shareable)
        for table in self._tables:
            first = self._first_needed(sequence, table, resumed)
            pages = self._find(sequence, table, first, shared_end)  # a load fills the gaps among these
            found.append((first, pages, length := min(end - first, self._max_held.get(table, end))))
            hits += [page for page in pages if page is not None]
            num_pages += length
        snapshot: list[int | None] = []
        if states := self.states:
            if resumed:
                snapshot = states.snapshots.find(sequence, resumed // size)
            hits += [page for page in snapshot if page is not None]
            num_pages += len(snapshot) + states.count_new(sequence, resumed // size)
        images = self.images if sequence.request.images else None
        outputs = images.find(sequence, cached) if images else {}  # not from `resumed` on, since a load may fail
        for output in outputs.values():
            hits += output.pages
            num_pages += len(output.hashes)
        if (empty := self.pool.take(num_pages - len(hits), hits)) is None:
            return None

        rest, tables = iter(empty), []
        for first, pages, length in found:
            own = [next(rest) if page is None else page for page in pages]
            tables.append(PageTable(first, own + list(itertools.islice(rest, length - len(own)))))
        source = [next(rest) if page is None else page for page in snapshot]
        if images:
            images.admit(sequence, outputs, rest)
        if states:
            states.admit(sequence, resumed // size, match.shared, source, list(rest))
        load = None
        if is_remote or resumed > cached:
            load = self._start_load(sequence, tables, source, set(empty), resumed, is_remote)
        # The next turn of a chat resumes at the prompt's end, or a few tokens before it if the template rewrites those.
        last = (len(sequence.request.prompt) - 1) // size
        points = (match.blocks, match.shared, resumed // size, last - 1, last, last + 1)
        self._held[sequence] = _Allocation(tables, self.pool.era, match.blocks, points, load)
        sequence.num_computed = sequence.num_planned = cached
        sequence.num_reserved = min([first + length for first, _, length in found]) * size
        sequence.source = KVSource.TIERS
        if not sequence.has_begun:
            sequence.hits.cached, sequence.hits.loaded = cached, 0
            if asks_tiers:
                sequence.hits.tier_queries = sequence.num_tokens - cached
        return Admitted(load)

    def max_reserved(self, sequence: Sequence) -> float:
        """Returns how many tokens may have pages before the sequence's windows have to move on."""
        tables = self._held[sequence].tables
        ends = [tables[table].first + most for table, most in self._max_held.items()]
        return min(ends, default=float("inf")) * self._block_size

    def reserve(self, sequence: Sequence, num_tokens: int, writes: list[PageWrite]) -> bool:
        """Takes pages, a block at a time, until this many tokens have them. Returns whether it got that far."""
        tables, size = self._held[sequence].tables, self._block_size
        end = min(num_tokens, self.max_reserved(sequence)) if self._max_held else num_tokens
        while sequence.num_reserved < end:
            block = sequence.num_reserved // size
            lacking = [index for index, table in enumerate(tables) if table.end == block]
            if (pages := self.pool.take(len(lacking))) is None:
                break
            for index, page in zip(lacking, pages, strict=True):
                tables[index].pages.append(page)
                writes.append(PageWrite(sequence.row, index, block, (page,)))
            sequence.num_reserved += size
        return sequence.num_reserved >= num_tokens

    def page_tables(self, sequence: Sequence) -> list[PageTable]:
        """Returns the sequence's tables, for reading only. A sequence without a row has none."""
        return held.tables if (held := self._held.get(sequence)) else []

    # Loading and exporting

    def _start_load(
        self,
        sequence: Sequence,
        tables: list[PageTable],
        snapshot: list[int],
        empty: set[int],
        num_tokens: int,
        is_remote: bool,
    ) -> Load:
        pages, place, hits_end, end = [], 0, 0, -(-num_tokens // self._block_size)
        for index, table in enumerate([*tables, *[PageTable(end - 1, [page]) for page in snapshot]]):
            hashes = [b""] * (end - table.first) if is_remote else sequence.hashes.of_blocks(table.first, end, index)
            for block, (page, page_hash) in enumerate(zip(table.pages, hashes, strict=False), table.first):
                if page in empty:
                    pages.append(PageToFill(page, block, place, page_hash))
                else:
                    hits_end = max(hits_end, (block + 1) * self._block_size)
                place += 1
        self.pool.share([each.page for each in pages])
        return Load(sequence, is_remote, pages, num_tokens, hits_end)

    def end_load(self, load: Load) -> bool:
        """Releases a load's hold on its pages. Returns whether its sequence still waits for them."""
        self.pool.release([each.page for each in load.pages])
        return (held := self._held.get(load.sequence)) is not None and held.load is load

    def resume_after(self, load: Load, num_filled: int, has_next_token: bool) -> bool:
        """Counts a load's first `num_filled` pages as computed, or returns False if the sequence cannot go on so.

        That is when a window is incomplete, when a snapshot is, or when a prefix hit lies beyond a gap: no step may
        write to that page.
        """
        sequence, held = load.sequence, self._held[load.sequence]
        usable = sequence.num_tokens - (not has_next_token)  # without the next token, a step must still give logits
        unfilled = [each.block * self._block_size for each in load.pages[num_filled:]]
        resumed = min(load.num_tokens, usable, *unfilled)
        if any(self._first_needed(sequence, table, resumed) < held.tables[table].first for table in self._lookbacks):
            return False
        if resumed < load.hits_end or (self.states and unfilled):
            return False
        if self.states:
            self.states.loaded(sequence)
        if not sequence.has_begun:
            sequence.hits.loaded, sequence.hits.is_from_tiers = resumed - sequence.num_computed, not load.is_remote
        sequence.num_planned = sequence.num_computed = resumed
        held.load, held.num_published = None, 0
        self.publish(sequence)
        return True

    def count_exported(self, num_tokens: int) -> int:
        """Returns how many pages `export` gives for a prompt of this length."""
        blocks = -(-self.count_loadable(num_tokens) // self._block_size)
        snapshot = len(self.states.snapshots.tables) if self.states and blocks else 0
        return sum(min(blocks, self._lookbacks.get(table, blocks) + 1) for table in self._tables) + snapshot

    def export(self, sequence: Sequence) -> list[int]:
        """Holds and returns the pages from which another server can resume a prompt that has just been computed."""
        pages, end = [], -(-self.count_loadable(sequence.num_tokens) // self._block_size)
        for index, table in enumerate(self._held[sequence].tables):
            first = self._first_needed(sequence, index, sequence.num_tokens)
            assert first >= table.first
            pages += table.pages[first - table.first : end - table.first]
        self.pool.share(pages)
        return pages + self.states.export(sequence) if self.states else pages

    # Publishing and freeing

    def publish(self, sequence: Sequence) -> None:
        """Offers the blocks that the sequence has filled to the prefix cache."""
        pool, held = self.pool, self._held[sequence]
        # The originals of its duplicates may have been evicted, and nobody could then find the blocks after them.
        start = 0 if held.has_duplicates else held.num_published
        end = held.num_published = sequence.num_computed // self._block_size
        if pool.tainted and any(not pool.tainted.isdisjoint(table.pages) for table in held.tables):
            held.era = -1  # its KV rests on pages that a failure has taken out
        if self.states:
            self.states.publish(sequence, self._may_publish(held))
        if not self._may_publish(held):
            return
        for index, table in enumerate(held.tables):
            first, lookback = max(start, table.first), self._lookbacks.get(index)
            cached = self._find(sequence, index, first, end)
            first_new = first + cached.index(None) if None in cached else end
            keys = sequence.hashes.keys(first_new, end, index)
            for block, found in enumerate(cached, first):
                if found == (page := table.pages[block - table.first]):
                    continue
                is_spare = lookback is not None and not any(0 < at - block <= lookback for at in held.resume_points)
                if found is None:
                    pool.publish(page, keys[block - first_new], is_spare)
                else:
                    held.has_duplicates = True
                    if lookback is not None and not is_spare:
                        pool.touch([found])

    def _may_publish(self, held: _Allocation) -> bool:
        return self._is_caching and held.era == self.pool.era

    def move_on(self, sequence: Sequence) -> None:
        """Follows a sequence that has filled a block, and frees the pages behind its windows and of its images.

        Steps in flight begin at `num_computed`, so none of them reads those.
        """
        if self.states:
            self.states.filled_block(sequence)
        if self.images:
            self.images.move_on(sequence)
        for index, lookback in self._lookbacks.items():
            table = self._held[sequence].tables[index]
            if (count := sequence.num_computed // self._block_size - lookback - table.first) > 0:
                self.pool.release(table.pages[count - 1 :: -1])
                del table.pages[:count]
                table.first += count

    def release(self, sequence: Sequence) -> None:
        """Gives up all the sequence's pages."""
        if self._held[sequence].has_duplicates or self.states:
            self.publish(sequence)
        held, sequence.num_reserved = self._held.pop(sequence), 0
        if self.states:
            self.states.release(sequence, self._may_publish(held))
        if self.images:
            self.images.release(sequence)
        if len(held.tables) == 1:
            self.pool.release(held.tables[0].pages)
        else:
            by_block = sorted(entry for table in held.tables for entry in enumerate(table.pages, table.first))
            self.pool.release([page for _, page in by_block])
        if not self._is_caching:
            return
        # The originals of duplicates must outlast the blocks that follow them.
        for index in self._all_token_tables if held.has_duplicates else ():
            self.pool.touch(self._find(sequence, index, 0, held.num_published))
        # The pages that a later request would resume from are as recent as the rest, without which they are useless.
        for index, lookback in self._lookbacks.items():
            for end in sorted({min(point, held.num_published) for point in (*held.resume_points, held.num_published)}):
                self.pool.touch(self._find(sequence, index, max(end - lookback, 0), end))

    def forget(self, sequence: Sequence) -> None:
        """Takes the KV of a sequence whose logits were not finite out of the prefix cache."""
        held = self._held[sequence]
        for index, table in enumerate(held.tables):
            behind = self._find(sequence, index, 0, table.first)
            self.pool.forget([*(page for page in behind if page is not None), *table.pages])
        held.has_duplicates = False
        if self.states:
            self.states.forget(sequence)
        if self.images:
            self.images.forget(sequence)
