"""Gives waiting sequences their turns, and at their turns a row and pages.

- A sequence is *ranked*: it is matched against the prefix cache and the leaders, to find how much it must compute. If
  that puts it right behind a waiting leader, it is ranked again when the leader gets a row.
- A sequence whose next block a leader with a row is computing (n > 1, a shared prompt) *follows*: it lets those blocks
  land first, and keeps a row in reserve meanwhile. It does not hold up those behind it.
- No sequence takes pages that one with an earlier turn lacks.
- A sequence whose adapter finds no slot is passed by others. One adapter's later arrivals may not pass it, so that a
  slot comes free.
"""

import math

from monoserve.core.plan import MAX_ARRIVING_TOKENS
from monoserve.scheduler.cache.manager import CacheManager, Match
from monoserve.scheduler.effects import Effect
from monoserve.scheduler.sequence import KVSource, Sequence, State, Turn
from monoserve.scheduler.table import SequenceTable
from monoserve.scheduler.turns import end_of_group, following_turn, waiting_turn

# Only the front of a long queue is ranked, and the rest waits in order of arrival. That bounds the memory for hashes,
# and how stale a match can be.
_MAX_RANKED = 2**12
_MAX_RANKED_TOKENS = 2**22
_MAX_RANKED_AT_ONCE = 2**9  # a few milliseconds of the event loop


class Admitter:
    def __init__(self, block_size: int, table: SequenceTable, cache: CacheManager, effects: list[Effect]) -> None:
        self._block_size, self._table, self._cache, self._effects = block_size, table, cache, effects
        self._waiting, self._leaders = table.waiting, table.leaders
        # The place in the order of the last sequence that found too few pages, and how many there were.
        self._short: tuple[tuple[int, int] | None, int] = (None, 0)
        # These hold for one plan.
        self._is_throttled = self._is_busy = self._is_stopped = False
        self._allowance = 0  # tokens of prompts that may still be looked at
        self._overtaking: dict[bytes, tuple[float, int]] | None = None

    @property
    def is_cut_short(self) -> bool:
        """True if this plan has used its allowance up, so that the next one might admit more."""
        return self._allowance <= 0 and not self._is_stopped and bool(self._waiting)

    def begin_plan(self, is_throttled: bool, is_busy: bool) -> None:
        """`is_throttled` says that the ring has no room, and `is_busy` that the step has members in any case."""
        self._is_throttled, self._is_busy, self._is_stopped = is_throttled, is_busy, False
        self._allowance, self._overtaking = MAX_ARRIVING_TOKENS, None
        self._release_followers()
        self._rank_arrivals()

    def admit_next(self, before: Turn | None, images_too: bool) -> Sequence | None:
        """Returns the next sequence that can run at once, with its row and pages, if its turn comes before this one.

        Those that it meets on the way begin to load, or to follow. Unless `images_too`, it passes over those that
        need the tower.
        """
        table, waiting = self._table, self._waiting
        while self._allowance > 0 and not self._is_stopped and table.free_rows:
            if not (sequence := waiting.pop(before, not self._is_throttled, self._overtaking, images_too)):
                break
            if not table.adapter_slots.has_room_for(sequence.adapter_digest):
                waiting.put_back(sequence)
                self._overtaking = table.adapter_slots.may_overtake(sequence.order[0])
                continue
            if self._lacks_row(sequence) or (self._is_busy and self._is_still_short(sequence)):
                self._stop_at(sequence)
                break
            self._allowance -= sequence.num_tokens
            match = self._cache.match(sequence)
            if self._follow(sequence, match):
                continue
            if not self._admit(sequence, match):
                self._stop_at(sequence)
                break
            if sequence.state is State.RUNNING:
                return sequence
        return None

    def _rank_arrivals(self) -> None:
        waiting, allowance = self._waiting, MAX_ARRIVING_TOKENS
        for _ in range(min(_MAX_RANKED_AT_ONCE, _MAX_RANKED - waiting.num_ranked)):
            if allowance <= 0 or waiting.num_ranked_tokens >= _MAX_RANKED_TOKENS:
                break
            if not (sequence := waiting.pop_unranked()):
                break
            allowance -= sequence.num_tokens
            self._rank(sequence)

    def _rank_those_behind(self, turn: Turn) -> None:
        """Ranks those that went right behind a leader with this turn, which has now got a row.

        A long leader may start well before its turn. They would still wait for that, with nearly all their KV cached.
        """
        end, behind = end_of_group(turn), []
        while sequence := self._waiting.pop(end, not self._is_throttled, self._overtaking):
            behind.append(sequence)
        for sequence in behind:
            self._leaders.remove(sequence)  # or it would follow itself
            self._rank(sequence)

    def _rank(self, sequence: Sequence) -> None:
        """Puts a popped sequence back with its turn."""
        match = self._cache.match(sequence)
        leaders, size = self._leaders.after(sequence, match), self._block_size
        uncached = 1 if sequence.source is KVSource.REMOTE else sequence.num_tokens - match.blocks * size
        turn = waiting_turn(sequence, uncached, size)
        if leaders:  # it never waits longer for a leader than it would for a turn of its own
            self._cache.promise(leaders[-1], match.blocks, match.blocks + len(leaders))
            turn = min(turn, following_turn(sequence, leaders[-1], max(uncached - len(leaders) * size, 1), size))
        self._waiting.rank(sequence, turn, uncached)
        self._waiting.put_back(sequence)
        self._leaders.add(sequence, match.blocks + len(leaders))

    def _rank_again(self, sequence: Sequence, uncached: int) -> None:
        """Takes note of how much a popped sequence turns out to have left. That never makes its turn later."""
        self._waiting.rank(sequence, min(sequence.turn, waiting_turn(sequence, uncached, self._block_size)), uncached)

    def _follow(self, sequence: Sequence, match: Match) -> bool:
        """Sets the sequence aside and returns True if a leader is about to compute its next block."""
        leaders, size = self._leaders.after(sequence, match), self._block_size
        if not (leaders and self._is_leading(leader := leaders[0])):
            return False
        if (end := self._cache.promise(leader, match.blocks, match.blocks + leaders.count(leader))) == match.blocks:
            return False
        turn_alone = waiting_turn(sequence, sequence.num_tokens - match.blocks * size, size)
        self._waiting.follow(sequence, leader, end * size, turn_alone)
        return True

    def _release_followers(self) -> None:
        waiting = self._waiting
        for leader in list(waiting.followers):
            is_leading = self._is_leading(leader)
            for sequence, num_shared in waiting.pop_followers(leader, leader.num_computed if is_leading else math.inf):
                if is_leading:  # it is now a short prompt
                    self._rank_again(sequence, sequence.num_tokens - num_shared)
                waiting.put_back(sequence)

    def _admit(self, sequence: Sequence, match: Match) -> bool:
        if (admitted := self._cache.admit(sequence, match)) is None:
            self._short = sequence.order, self._cache.pool.num_available
            return False
        self._short, queued_turn = (None, 0), sequence.turn
        if sequence.has_begun:  # a preemption must not make its turn later, or it could starve
            self._rank_again(sequence, sequence.num_pending)
        else:  # it may have lost the leader or the prefix hits that made it seem short, and short prompts must pass it
            turn = waiting_turn(sequence, sequence.num_pending, self._block_size)
            self._waiting.rank(sequence, turn, sequence.num_pending)
        self._leaders.add(sequence, match.blocks)
        self._table.take_row(sequence, loads=admitted.load is not None)
        self._rank_those_behind(queued_turn)
        if admitted.load:
            self._effects.append(admitted.load)
        return True

    def _stop_at(self, sequence: Sequence) -> None:
        self._waiting.put_back(sequence)
        self._is_stopped = True

    def _is_leading(self, leader: Sequence) -> bool:
        is_paused = self._is_throttled and leader.lacks_hidden_states
        return leader.state in (State.RUNNING, State.LOADING) and not is_paused

    def _lacks_row(self, sequence: Sequence) -> bool:
        """Returns True if all free rows are in reserve for the followers of leaders whose turn came first."""
        followers = self._waiting.followers
        reserved = sum([len(followers[leader].heap) for leader in followers if leader.turn < sequence.turn])
        return reserved >= len(self._table.free_rows)

    def _is_still_short(self, sequence: Sequence) -> bool:
        """Returns True if no page has come free since this sequence last found too few.

        Matching a long prefix again in every step would cost more than the rest of the plan.
        """
        return sequence.order == self._short[0] and self._cache.pool.num_available <= self._short[1]
