"""Keeps track of how far a draft model's KV reaches, and plans the tokens that it must compute before it can draft.

That KV has the target's block numbers, so it is shared as those are. Computing a position again does no harm.
"""

from monoserve.core.capacity import Capacity
from monoserve.core.plan import CatchUp
from monoserve.scheduler.blocks import BlockPool
from monoserve.scheduler.sequence import Sequence

_BEHIND = 2  # after a step that drafted, at most: the last draft and the token after it were never fed to the model


class CatchUps:
    def __init__(self, pool: BlockPool, capacity: Capacity) -> None:
        self._filled, self._block_size, self._budget = pool.drafter_filled, capacity.block_size, capacity.max_catch_up

    def lag_of(self, sequence: Sequence) -> int:
        """For a sequence that is about to decode: tokens up to the one that this step feeds, at most."""
        record, size = sequence.drafts, self._block_size
        index, end = record.num_caught_up // size, sequence.num_planned // size
        while index < end and sequence.blocks[index] in self._filled:
            index += 1
        record.num_caught_up = max(record.num_caught_up, index * size)
        return sequence.num_planned + 1 - record.num_caught_up

    def plan(self, chosen: list[Sequence], step: int) -> tuple[list[Sequence], tuple[CatchUp, ...]]:
        """Those of them that can draft in this step, and what the model computes first."""
        members = [sequence for sequence in chosen if sequence.drafts.planned_in == step - 1]
        catch_ups, further = [CatchUp(sequence.row, _BEHIND) for sequence in members], []
        budget = self._budget - _BEHIND * len(members)
        for sequence in chosen:
            record = sequence.drafts
            if record.in_flight or record.planned_in == step - 1 or not budget:  # the first: its length is not known
                continue
            lag = self.lag_of(sequence)
            if lag <= budget:
                members.append(sequence)
                catch_ups.append(CatchUp(sequence.row, lag))
            else:
                further.append(CatchUp(sequence.row, budget, record.num_caught_up))
            self._reach(sequence, record.num_caught_up + min(lag, budget))
            budget -= min(lag, budget)
        return members, (*catch_ups, *further)

    def committed(self, sequence: Sequence) -> None:
        """A step in which it drafted."""
        self._reach(sequence, sequence.num_tokens - _BEHIND)

    def _reach(self, sequence: Sequence, length: int) -> None:
        record, size = sequence.drafts, self._block_size
        self._filled.update(sequence.blocks[record.num_caught_up // size : length // size])
        record.num_caught_up = max(record.num_caught_up, length)
