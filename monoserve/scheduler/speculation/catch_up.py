"""Tracks how far a draft model's KV reaches, and plans the tokens that it must compute before it can draft.

That KV lies in the pages of the first page table, so prefix hits share it. Computing a position again does no harm.
"""

from monoserve.core.capacity import Capacity
from monoserve.core.plan import CatchUp
from monoserve.scheduler.cache.manager import CacheManager
from monoserve.scheduler.sequence import Sequence

_BEHIND = 2  # the most after a step that drafted: the last draft and the token after it were never fed to the model


class CatchUps:
    def __init__(self, cache: CacheManager, capacity: Capacity) -> None:
        self._cache, self._filled = cache, cache.pool.drafter_filled
        self._block_size, self._budget = capacity.block_size, capacity.max_catch_up

    def lag_of(self, sequence: Sequence) -> int:
        """Returns at most how many tokens the draft model lacks, up to the one that the next step feeds."""
        record, size, pages = sequence.drafts, self._block_size, self._cache.page_tables(sequence)[0].pages
        block, end = record.num_caught_up // size, sequence.num_planned // size
        while block < end and pages[block] in self._filled:
            block += 1
        record.num_caught_up = max(record.num_caught_up, block * size)
        return sequence.num_planned + 1 - record.num_caught_up

    def plan(self, chosen: list[Sequence], step: int) -> tuple[list[Sequence], tuple[CatchUp, ...]]:
        """Returns the chosen sequences that can draft in this step, and what the draft model computes first."""
        # These drafted in their latest step. In a pipeline, that need not be the step before this one.
        members = [
            each
            for each in chosen
            if each.drafts.planned_in == step - 1 or 0 < each.drafts.in_flight == each.steps_in_flight
        ]
        catch_ups, further = [CatchUp(sequence.row, _BEHIND) for sequence in members], []
        budget = self._budget - _BEHIND * len(members)
        for sequence in chosen:
            record = sequence.drafts
            if record.in_flight or record.planned_in == step - 1 or not budget:  # in flight, its length is not known
                continue
            lag = self.lag_of(sequence)
            if lag <= budget:
                members.append(sequence)
                catch_ups.append(CatchUp(sequence.row, lag))
            else:
                further.append(CatchUp(sequence.row, budget, record.num_caught_up))
            self._advance(sequence, record.num_caught_up + min(lag, budget))
            budget -= min(lag, budget)
        return members, (*catch_ups, *further)

    def committed(self, sequence: Sequence) -> None:
        """Records a landed step in which the sequence drafted."""
        self._advance(sequence, sequence.num_tokens - _BEHIND)

    def _advance(self, sequence: Sequence, length: int) -> None:
        record, size = sequence.drafts, self._block_size
        self._filled.update(self._cache.page_tables(sequence)[0].pages[record.num_caught_up // size : length // size])
        record.num_caught_up = max(record.num_caught_up, length)
