"""Adds drafts to a plan, and takes back those that fell.

While drafts are in flight, a sequence's `num_planned` is an upper bound. Blocks and limits go by that, so a step writes
no position that the sequence could not come to hold. Drafts get blocks last, and only if the pool has some.
"""

from collections.abc import Callable
from dataclasses import dataclass

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Drafting
from monoserve.core.speculation import DraftTally
from monoserve.scheduler.acceptance import Acceptance
from monoserve.scheduler.blocks import BlockPool
from monoserve.scheduler.catch_up import CatchUps
from monoserve.scheduler.depth import AdaptiveDepth, Offer, StepShape, deepest
from monoserve.scheduler.sequence import Sequence
from monoserve.scheduler.sketch import Sketch


@dataclass(frozen=True)
class DrafterTraits:
    max_length: int  # the drafter computes no position from here on
    catches_up: bool  # it has KV of its own, which falls behind in steps that do not draft
    seconds: Callable[[StepShape], float] | None  # None is for always drafting as deep as a step has room for
    fast_depths: tuple[int, int]  # beyond which attention is slow: in a step without prompts, and in one with


class Speculation:
    def __init__(self, traits: DrafterTraits, capacity: Capacity, pool: BlockPool) -> None:
        self.tally = DraftTally([0] * capacity.max_depth, [0] * capacity.max_depth)
        self._traits, self._capacity, self._pool = traits, capacity, pool
        self._acceptance = Acceptance()
        self._catch_ups = CatchUps(pool, capacity) if traits.catches_up else None
        lag_of = self._catch_ups.lag_of if self._catch_ups else lambda sequence: 0
        self._adaptive = AdaptiveDepth(self._acceptance, traits.seconds, lag_of) if traits.seconds else None

    def plan(self, sketch: Sketch, decoding: list[Sequence], prompts: int) -> list[Sequence]:
        """Adds those that draft to an empty sketch, and returns the others. `prompts` is the tokens that may follow."""
        self._acceptance.step += 1
        if (self._adaptive and self._adaptive.is_resting) or not (offer := self._offer(decoding, prompts)):
            return decoding
        chosen, depth = self._adaptive.choose(offer) if self._adaptive else deepest(offer)
        members = [sequence for sequence in sorted(chosen) if self._reserve(sequence, depth, sketch)]
        members, catch_ups = self._catch_ups.plan(members, self._acceptance.step) if self._catch_ups else (members, ())
        for sequence in members:
            sequence.drafts.in_flight += 1
            sequence.drafts.planned_in = self._acceptance.step
            sketch.add(sequence, depth + 1)
        sketch.drafting = Drafting(len(members), depth if members else 0, catch_ups)
        taken = set(members)
        return [sequence for sequence in decoding if sequence not in taken] if taken else decoding

    def committed(self, sequence: Sequence, depth: int, accepted: int, is_unmatched: bool) -> None:
        """Once its tokens are in."""
        sequence.num_planned -= depth - accepted
        sequence.drafts.in_flight -= 1
        self._acceptance.add(sequence, depth, accepted)
        if not is_unmatched:
            self.tally.add(depth, accepted)
        if self._catch_ups:
            self._catch_ups.committed(sequence)

    def spoiled(self, sequence: Sequence, depth: int) -> None:
        """Its logits were not finite, and the device left its row as it was. The drafts may be to blame."""
        sequence.num_planned -= depth + 1
        sequence.drafts.in_flight -= 1
        sequence.drafts.is_barred = True

    def _offer(self, decoding: list[Sequence], prompts: int) -> Offer | None:
        capacity, traits, rows = self._capacity, self._traits, len(decoding)
        spare = capacity.max_num_batched_tokens - rows
        room = min(capacity.max_checks - rows, spare - min(prompts, -(-spare // 2)))
        max_depth = min(capacity.max_depth, traits.fast_depths[bool(prompts)] if self._adaptive else capacity.max_depth)
        if room <= 0 or max_depth <= 0:
            return None
        # The hidden states of a step leave before the host knows which drafts stood, so those who want them make none.
        able = [
            (sequence, most)
            for sequence in decoding
            if (most := min(sequence.last_position - 1, traits.max_length - 1) - sequence.num_planned) > 0
            and not (sequence.lacks_hidden_states or sequence.drafts.is_barred)
        ]
        context = sum([sequence.num_planned for sequence in decoding])
        return Offer(able, room, max_depth, StepShape(rows, context, prompts)) if able else None

    def _reserve(self, sequence: Sequence, depth: int, sketch: Sketch) -> bool:
        lacking = (sequence.num_planned + depth) // self._capacity.block_size + 1 - len(sequence.blocks)
        if lacking > 0:
            if (taken := self._pool.take(lacking)) is None:
                return False
            sketch.add_blocks(sequence, taken)
        return True
