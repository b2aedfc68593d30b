"""Chooses the members of the next step, and how many tokens each computes.

- Decoding sequences are served first. Then come the prefills, running or waiting, each at its turn.
- The pool holds any one request, so the first in order can always finish, by preempting the others. Pages that
  connectors hold can only delay that, since each such hold has a deadline.
- While the hidden-state ring has no room for a step, the sequences that want hidden states pause, and the others go on.
- A prefill stops before an image that the tower has not encoded, and later prompts pass it meanwhile.
- If decoding leaves too few tokens for an image that must be computed whole, some of it sits out one step.
"""

from collections.abc import Iterable, Iterator

from monoserve.core.capacity import Capacity
from monoserve.core.plan import PageWrite
from monoserve.scheduler.admitter import Admitter
from monoserve.scheduler.cache.manager import CacheManager
from monoserve.scheduler.effects import Effect
from monoserve.scheduler.encodes import EncodePlanner, TowerTraits
from monoserve.scheduler.hidden_ring import HiddenStateRing
from monoserve.scheduler.micro_batches import MicroBatches
from monoserve.scheduler.plan_builder import PlanBuilder
from monoserve.scheduler.room import TILE, Room
from monoserve.scheduler.sequence import Sequence, State, Turn
from monoserve.scheduler.speculation.drafts import Speculation
from monoserve.scheduler.step_times import StepTimes
from monoserve.scheduler.table import SequenceTable
from monoserve.scheduler.turns import running_turn


class Planner:
    def __init__(
        self,
        capacity: Capacity,
        times: StepTimes,
        table: SequenceTable,
        cache: CacheManager,
        ring: HiddenStateRing | None,
        speculation: Speculation | None,
        tower: TowerTraits | None,
        effects: list[Effect],
    ) -> None:
        self.is_throttled = False  # the last plan found no room in the ring
        self._may_admit = False  # in the last plan, all running sequences had pages without a preemption
        self._is_queue_stuck = False  # the last plan had room for prefills, and yet some went on waiting
        self._capacity, self._times, self._table, self._cache = capacity, times, table, cache
        self._ring, self._speculation = ring, speculation
        self._admitter = Admitter(capacity.block_size, table, cache, effects)
        self._micro_batches = MicroBatches(capacity.num_stages) if capacity.num_stages > 1 else None
        self._encodes = EncodePlanner(tower, cache.images, cache.pool, effects) if tower and cache.images else None
        self._lacking: tuple[Sequence, int] | None = None
        self._unsent_writes: list[PageWrite] = []  # of a plan that had no members

    @property
    def awaits_pixels(self) -> bool:
        return bool(self._encodes and self._encodes.awaits_pixels)

    @property
    def is_exhausted(self) -> bool:
        """True if the last plan tried all that there is, so that another would find no more."""
        return self._may_admit and not self._admitter.is_cut_short

    def plan(self, in_flight: int) -> PlanBuilder:
        """Returns a plan with no members and no images if nothing can run. `in_flight` counts steps with members."""
        table, builder = self._table, PlanBuilder(self._capacity.max_num_batched_tokens)
        self.is_throttled = self._ring is not None and not self._ring.has_room
        if self._unsent_writes:
            rows = {sequence.row for sequence in table.running}
            builder.page_writes += [write for write in self._unsent_writes if write.row in rows]
        if self._encodes:
            self._encodes.begin_plan()
        batches = self._micro_batches
        running = self._without_resting(batches, in_flight) if batches else table.running
        decoding, prefilling = self._sort_running(builder, running)
        prefilling += [each for each in table.loaded if not (self.is_throttled and each.lacks_hidden_states)]
        if table.waiting:
            self._admitter.begin_plan(self.is_throttled, is_busy=bool(decoding or prefilling))
        pending = sum([sequence.num_pending for sequence in prefilling])
        lacking, self._lacking = self._lacking, None
        if lacking and lacking[0] in prefilling:  # the last step's decoding left too few tokens for a whole image
            decoding = decoding[: builder.budget - lacking[1]]
        if batches:
            builder.lag = batches.lag_of(decoding, in_flight)
        self._add_decoding(builder, decoding, pending, may_draft=not lacking)
        has_room = bool(builder.budget)
        if prefilling or (table.waiting and table.free_rows):
            room = Room(self._times, builder, self._capacity.block_size, pending + table.waiting.num_uncached)
            self._add_prefills(builder, room, prefilling)
            has_room, self._lacking = bool(room.tokens), room.lacking
        if self._ring:
            builder.add_capture(self._ring)
        self._is_queue_stuck = has_room and bool(table.waiting)
        self._unsent_writes = [] if builder.members else builder.page_writes
        if builder.members:
            if batches:
                batches.planned(builder.members)
            if states := self._cache.states:
                builder.snapshots += states.plan_replies()
            table.clock += max(self._capacity.max_num_batched_tokens - builder.budget, TILE)
        return builder

    def _without_resting(self, batches: MicroBatches, in_flight: int) -> Iterator[Sequence]:
        """Leaves out the decoding sequences that belong to another step of the pipeline."""
        table, is_throttled = self._table, self.is_throttled
        able = [each for each in table.running if not (is_throttled and each.lacks_hidden_states)]
        decoding = [each for each in able if each.num_pending == 1]
        has_prefills = table.loaded or (table.waiting and table.free_rows) or any(each.num_pending > 1 for each in able)
        resting = {*decoding}.difference(batches.choose(decoding, in_flight, bool(has_prefills)))
        return (each for each in table.running if each not in resting)

    def _sort_running(self, builder: PlanBuilder, running: Iterable[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences with one pending token and those with several. Each has pages for its least chunk."""
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        is_short, preemptions, is_throttled = False, self._table.num_preemptions, self.is_throttled
        for sequence in running:  # a preemption takes from the end, which only ends this loop sooner
            if count := 0 if is_throttled and sequence.lacks_hidden_states else sequence.num_pending:
                end = sequence.num_planned + 1
                if end <= sequence.images_end and self._capacity.max_unbroken:
                    end = sequence.unbroken_run(end - 1).stop
                if end <= sequence.num_reserved or self._grow(sequence, end, builder):
                    (decoding if count == 1 else prefilling).append(sequence)
                else:
                    is_short = True
        self._may_admit = not is_short and preemptions == self._table.num_preemptions
        return decoding, prefilling

    def _grow(self, sequence: Sequence, num_tokens: int, builder: PlanBuilder) -> bool:
        """Reserves pages for this many of the sequence's tokens, by preempting the last in order if it must."""
        while not self._cache.reserve(sequence, num_tokens, builder.page_writes):
            if self._table.num_leaving:  # pages are on their way back, so one more victim could be one too many
                return False
            if num_tokens > self._cache.max_reserved(sequence):  # its window moves when a step lands
                return False
            self._table.preempt(self._table.running[-1])
            if sequence.state is not State.RUNNING:
                return False
        return True

    def _add_decoding(self, builder: PlanBuilder, decoding: list[Sequence], pending: int, may_draft: bool) -> None:
        """Adds the step's decoding sequences. A step has a token's room for every row."""
        if self._speculation and may_draft:
            prefill_tokens = pending + (0 if self._is_queue_stuck else self._table.waiting.num_tokens)
            decoding = self._speculation.plan(builder, decoding, self._table.tree, min(prefill_tokens, TILE))
        builder.add_decoding(self._table.tree.sort(decoding))
        builder.shared = self._table.tree.find_runs(builder.members, builder.num_tokens)

    def _add_prefills(self, builder: PlanBuilder, room: Room, prefilling: list[Sequence]) -> None:
        """Serves the sequences that have a row and those of the queue, each at its turn, until the step is full."""
        turns = sorted([(self._turn_of(sequence), sequence) for sequence in prefilling], reverse=True)
        arriving: list[tuple[Sequence, int]] = []
        is_passed, num_decoded = False, sum(builder.num_tokens)
        if self._encodes:
            self._encodes.go_on(room.tower_s)
        while room.tokens:
            before, images_too = turns[-1][0] if turns else None, not (self._encodes and self._encodes.is_behind)
            if self._may_admit and (sequence := self._admitter.admit_next(before, images_too)):
                is_passed, is_new = True, True
            elif turns:
                _, sequence = turns.pop()
                is_new = sequence.state is State.LOADING
            else:
                break
            if not is_new:
                if is_passed:  # whoever has passed this prefill must not wait for a long step of it
                    room.shorten()
                self._cache.reserve(sequence, sequence.num_tokens, builder.page_writes)  # for its sliding windows
            if not (count := self._take_chunk(builder, room, sequence)):
                if is_new:
                    self._table.postpone(sequence)
                continue
            if is_new:
                self._table.start(sequence)
                arriving.append((sequence, count))
            else:
                self._note_images(builder, sequence, count)
                builder.add(sequence, count)
            sequence.waits_since += count + num_decoded
        for sequence, count in arriving:
            state = self._cache.states.start(sequence) if self._cache.states else ([], [])
            self._note_images(builder, sequence, count)
            builder.add_arrival(sequence, count, self._cache.page_tables(sequence), *state)
        if self._encodes:
            self._encodes.end_plan(builder)

    def _take_chunk(self, builder: PlanBuilder, room: Room, sequence: Sequence) -> int:
        """Returns how many tokens of a prefill the step gets, and plans the images and the snapshot that they pass."""
        states, has_images = self._cache.states, sequence.num_planned < sequence.images_end
        most = states.max_chunk(sequence) if states else sequence.num_pending
        if has_images:
            assert self._encodes
            if not (most := min(most, self._encodes.reach(sequence, room.tokens, room.tower_s))):
                return 0
        count = room.take(sequence, most, keeps_images_whole=has_images and self._capacity.max_unbroken > 0)
        if states and count:
            builder.snapshots += states.plan_chunk(sequence, count)
        return count

    def _note_images(self, builder: PlanBuilder, sequence: Sequence, count: int) -> None:
        if self._encodes and sequence.num_planned < sequence.images_end:
            builder.image_chunks.append(self._encodes.chunk_of(sequence, len(builder.members), count))

    def _turn_of(self, sequence: Sequence) -> Turn:
        """A leader goes at the turn of its followers if that is earlier, since they cannot go without it."""
        turn, followers = running_turn(sequence), self._table.waiting.followers.get(sequence)
        return min(turn, followers.turn) if followers else turn
