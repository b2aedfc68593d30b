"""Adds draft tokens to a plan, and takes back those that were rejected.

While drafts are in flight, a sequence's `num_planned` is an upper bound. Pages and limits go by that bound, so a step
writes no position that the sequence could not come to hold. Drafts get pages last, and only if the pool has some.
"""

from dataclasses import dataclass

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Drafting
from monoserve.core.speculation import DraftTally
from monoserve.scheduler.cache.manager import CacheManager
from monoserve.scheduler.plan_builder import PlanBuilder
from monoserve.scheduler.sequence import Sequence
from monoserve.scheduler.sharing import PrefixTree
from monoserve.scheduler.speculation.catch_up import CatchUps
from monoserve.scheduler.speculation.depth import AcceptanceRates, AdaptiveDepth, Candidates, deepest
from monoserve.scheduler.step_times import StepShape, StepTimes


@dataclass(frozen=True)
class DrafterTraits:
    max_length: int  # the drafter computes no position from here on
    catches_up: bool  # its KV falls behind in steps that do not draft
    is_adaptive: bool  # False means always drafting as deep as a step has room for
    fast_depths: tuple[int, int]  # beyond these, attention is slow: in a step without prefill, and in one with


class Speculation:
    def __init__(self, traits: DrafterTraits, times: StepTimes, capacity: Capacity, cache: CacheManager) -> None:
        self.tally = DraftTally([0] * capacity.max_depth, [0] * capacity.max_depth)
        self._traits, self._capacity, self._cache = traits, capacity, cache
        self._rates = AcceptanceRates()
        self._catch_ups = CatchUps(cache, capacity) if traits.catches_up else None
        lag_of = self._catch_ups.lag_of if self._catch_ups else lambda sequence: 0
        self._adaptive = AdaptiveDepth(self._rates, times.of_step, lag_of) if traits.is_adaptive else None

    def plan(
        self, builder: PlanBuilder, decoding: list[Sequence], tree: PrefixTree, prefill_tokens: int
    ) -> list[Sequence]:
        """Adds the sequences that draft to an empty plan, and returns the others."""
        self._rates.step += 1
        if self._adaptive and self._adaptive.is_resting:
            return decoding
        if not (candidates := self._candidates(decoding, prefill_tokens)):
            return decoding
        chosen, depth = self._adaptive.choose(candidates) if self._adaptive else deepest(candidates)
        members = [each for each in sorted(chosen) if self._reserve(each, each.num_planned + depth + 1, builder)]
        members = tree.sort(members)
        members, catch_ups = self._catch_ups.plan(members, self._rates.step) if self._catch_ups else (members, ())
        for sequence in members:
            sequence.drafts.in_flight += 1
            sequence.drafts.planned_in = self._rates.step
            builder.add(sequence, depth + 1)
        builder.drafting = Drafting(len(members), depth if members else 0, catch_ups)
        taken = set(members)
        return [sequence for sequence in decoding if sequence not in taken] if taken else decoding

    def committed(self, sequence: Sequence, depth: int, accepted: int, is_unmatched: bool) -> None:
        """Records a verified step, after its tokens have been added to the sequence."""
        sequence.num_planned -= depth - accepted
        sequence.drafts.in_flight -= 1
        self._rates.add(sequence, depth, accepted)
        if not is_unmatched:
            self.tally.add(depth, accepted)
        if self._catch_ups:
            self._catch_ups.committed(sequence)

    def failed(self, sequence: Sequence, depth: int) -> None:
        """Undoes a step whose logits were not finite, as the device has. The drafts may be the cause, so they stop."""
        sequence.num_planned -= depth + 1
        sequence.drafts.in_flight -= 1
        sequence.drafts.is_barred = True

    def _candidates(self, decoding: list[Sequence], prefill_tokens: int) -> Candidates | None:
        capacity, traits, rows = self._capacity, self._traits, len(decoding)
        spare = capacity.max_num_batched_tokens - rows
        room = min(capacity.max_verified - rows, spare - min(prefill_tokens, -(-spare // 2)))
        fast_depth = traits.fast_depths[bool(prefill_tokens)] if self._adaptive else capacity.max_depth
        max_depth = min(capacity.max_depth, fast_depth)
        if room <= 0 or max_depth <= 0:
            return None
        # A step's hidden states leave before the host knows which drafts were accepted, so they rule drafts out.
        able = [
            (sequence, most)
            for sequence in decoding
            if (most := min(sequence.last_position - 1, traits.max_length - 1) - sequence.num_planned) > 0
            and not (sequence.lacks_hidden_states or sequence.drafts.is_barred)
        ]
        context = sum([sequence.num_planned for sequence in decoding])
        return Candidates(able, room, max_depth, StepShape(rows, context, prefill_tokens)) if able else None

    def _reserve(self, sequence: Sequence, num_tokens: int, builder: PlanBuilder) -> bool:
        return num_tokens <= sequence.num_reserved or self._cache.reserve(sequence, num_tokens, builder.page_writes)
