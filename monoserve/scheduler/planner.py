"""Chooses the members of the next step, and how many tokens each computes.

- Decoding sequences are served first, then running prefills, then waiting ones, each in order. A later sequence never
  takes pages that an earlier one lacks.
- The pool holds any one request, so the first in order can always finish, by preempting the others. Pages that
  connectors hold can only delay that, since each such hold has a deadline.
- While the hidden-state ring has no room for a step, the sequences that want hidden states pause, and the others go on.
- A sequence whose adapter finds no slot is passed by others. One adapter's later arrivals may not pass it, so that a
  slot comes free.
"""

import itertools

from monoserve.core.capacity import Capacity
from monoserve.core.plan import MAX_ARRIVING_TOKENS
from monoserve.scheduler.cache.manager import CacheManager, Match
from monoserve.scheduler.effects import Effect
from monoserve.scheduler.hidden_ring import HiddenStateRing
from monoserve.scheduler.plan_builder import PlanBuilder
from monoserve.scheduler.sequence import Sequence, State
from monoserve.scheduler.speculation.drafts import Speculation
from monoserve.scheduler.table import SequenceTable

# While sequences decode, prefills join their steps in chunks. The step reads the weights anyway, and a small chunk
# stalls no stream for long.
_MIN_SHARE = 256  # prefill tokens in such a step
_BACKLOG_PARTS = 64  # the share is at least one such part of all the prefill tokens on hand
_ROUND = 256  # the step's size is a multiple of this, which fills a graph and whole tiles of a matrix product


class Planner:
    def __init__(
        self,
        capacity: Capacity,
        table: SequenceTable,
        cache: CacheManager,
        ring: HiddenStateRing | None,
        speculation: Speculation | None,
        effects: list[Effect],
    ) -> None:
        self.is_throttled = False  # the last plan found no room in the ring
        self.tried_admitting = False  # in the last plan, all running sequences had pages without a preemption
        self._is_queue_stuck = False  # the last plan had room for prefills, and yet some went on waiting
        # The place in the order of the last sequence that found too few pages, and how many there were.
        self._short: tuple[tuple[int, int] | None, int] = (None, 0)
        self._capacity, self._table, self._cache = capacity, table, cache
        self._ring, self._speculation, self._effects = ring, speculation, effects

    def plan(self) -> PlanBuilder:
        """Returns a plan with no members if nothing can run."""
        builder = PlanBuilder(self._capacity.max_num_batched_tokens)
        self.is_throttled = self._ring is not None and not self._ring.has_room
        decoding, prefilling = self._sort_running(builder)
        self._add_decoding(builder, decoding, prefilling)
        self._add_prefills(builder, prefilling)
        if self.tried_admitting:
            self._admit_waiting(builder)
        if self._ring:
            builder.add_capture(self._ring)
        self._is_queue_stuck = bool(builder.budget and self._table.waiting)
        return builder

    def _sort_running(self, builder: PlanBuilder) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences with one pending token and those with several. Each has a page for its next token."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        is_short, preemptions, is_throttled = False, self._table.num_preemptions, self.is_throttled
        for sequence in self._table.running:  # a preemption takes from the end, which only ends this loop sooner
            if count := 0 if is_throttled and sequence.lacks_hidden_states else sequence.num_pending:
                if sequence.num_planned < sequence.num_reserved or self._grow(sequence, builder):
                    (decoding if count == 1 else prefilling).append(sequence)
                else:
                    is_short = True
        self.tried_admitting = not is_short and preemptions == self._table.num_preemptions
        return decoding, prefilling

    def _grow(self, sequence: Sequence, builder: PlanBuilder) -> bool:
        """Reserves pages for the sequence's next token, by preempting the last in order if it must."""
        while not self._cache.reserve(sequence, sequence.num_planned + 1, builder.page_writes):
            if self._table.num_leaving:  # pages are on their way back, so one more victim could be one too many
                return False
            if sequence.num_planned >= self._cache.max_reserved(sequence):  # its window moves when a step lands
                return False
            self._table.preempt(self._table.running[-1])
            if sequence.state is not State.RUNNING:
                return False
        return True

    def _add_decoding(self, builder: PlanBuilder, decoding: list[Sequence], prefilling: list[Sequence]) -> None:
        """Adds all decoding sequences, and leaves prefills their share. A step has a token's room for every row."""
        waiting, loaded = self._table.waiting, self._table.loaded
        pending = sum([sequence.num_pending for sequence in prefilling])
        if self._speculation:
            prefill_tokens = pending + len(loaded) + (0 if self._is_queue_stuck else waiting.num_tokens)
            decoding = self._speculation.plan(builder, decoding, self._table.tree, min(prefill_tokens, _MIN_SHARE))
        builder.add_decoding(self._table.tree.sort(decoding))
        builder.shared = self._table.tree.find_runs(builder.members, builder.num_tokens)
        if builder.members and (prefilling or waiting or loaded):
            taken = sum(builder.num_tokens)
            total = taken + max(_MIN_SHARE, (pending + waiting.num_tokens) // _BACKLOG_PARTS)
            builder.budget = min(builder.budget, -(-total // _ROUND) * _ROUND - taken)

    def _add_prefills(self, builder: PlanBuilder, prefilling: list[Sequence]) -> None:
        for sequence in prefilling:
            if builder.budget:
                self._cache.reserve(sequence, sequence.num_tokens, builder.page_writes)  # for its sliding windows
                builder.add_prefill(sequence)
        for sequence in list(self._table.loaded):
            if builder.budget and not self._is_paused(sequence):
                self._start(sequence, builder)

    def _admit_waiting(self, builder: PlanBuilder) -> None:
        table, waiting, slots = self._table, self._table.waiting, self._table.adapter_slots
        if not (waiting and builder.budget and table.free_rows):
            return
        # A sequence whose next block another is computing (n > 1, a shared prompt) lets that block land first, and
        # keeps a row in reserve meanwhile. It does not hold up those behind it.
        active = itertools.chain(table.running, table.loading)
        coming = self._cache.next_hashes(
            itertools.filterfalse(self._is_paused, active) if self.is_throttled else active
        )
        followers: list[Sequence] = []
        seen, overtaking = 0, None
        while builder.budget and len(followers) < len(table.free_rows) and seen < MAX_ARRIVING_TOKENS:
            if not (sequence := waiting.pop(capturing_too=not self.is_throttled, adapters=overtaking)):
                break
            if not slots.has_room_for(sequence.adapter_digest):
                waiting.put_back(sequence)
                overtaking = slots.may_overtake(sequence.order[0])
                continue
            if builder.members and self._is_still_short(sequence):
                waiting.put_back(sequence)
                break
            seen += sequence.num_tokens
            match = self._cache.match(sequence)
            if match.next_hash and match.next_hash in coming:
                followers.append(sequence)
            elif self._admit(sequence, match, builder):
                coming |= self._cache.next_hashes([sequence])
            else:
                waiting.put_back(sequence)
                break
        for sequence in followers:
            waiting.put_back(sequence)

    def _admit(self, sequence: Sequence, match: Match, builder: PlanBuilder) -> bool:
        if (admitted := self._cache.admit(sequence, match)) is None:
            self._short = sequence.order, self._cache.pool.num_available
            return False
        self._short = None, 0
        self._table.take_row(sequence, loads=admitted.load is not None)
        if admitted.load:
            self._effects.append(admitted.load)
        else:
            self._start(sequence, builder)
        return True

    def _start(self, sequence: Sequence, builder: PlanBuilder) -> None:
        self._table.start(sequence)
        builder.add_arrival(sequence, self._cache.page_tables(sequence))

    def _is_still_short(self, sequence: Sequence) -> bool:
        """Returns True if no page has come free since this sequence last found too few.

        Matching a long prefix again in every step would cost more than the rest of the plan.
        """
        return sequence.order == self._short[0] and self._cache.pool.num_available <= self._short[1]

    def _is_paused(self, sequence: Sequence) -> bool:
        return self.is_throttled and sequence.lacks_hidden_states
