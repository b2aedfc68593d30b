"""Plans steps and commits their results, in the same order, with any number of steps in flight between.

Only the methods of `Scheduler` change its state, and each returns the effects that its caller must carry out. Others
may read `table`, `cache`, `ring` and the sequences, but never write to them.

`table` knows where each sequence is, `cache` owns the pages, the planner chooses the members of a step, and the
committer applies their results.
"""

import itertools
from collections import deque
from collections.abc import Iterable

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Plan, StepResult
from monoserve.core.request import Request
from monoserve.core.settings import SchedulerSettings
from monoserve.scheduler.cache.manager import CacheManager, TierLookup
from monoserve.scheduler.committer import Committer
from monoserve.scheduler.effects import Decode, Deliver, Effect, HiddenStates, Load, PoolMoved, Starved
from monoserve.scheduler.encodes import TowerTraits
from monoserve.scheduler.hidden_ring import HiddenSpan, HiddenStateRing
from monoserve.scheduler.plan_builder import PlanBuilder
from monoserve.scheduler.planner import Planner
from monoserve.scheduler.sequence import HiddenCapture, KVSource, Sequence, State
from monoserve.scheduler.speculation.drafts import DrafterTraits, Speculation
from monoserve.scheduler.step_times import StepTimes
from monoserve.scheduler.table import SequenceTable


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        settings: SchedulerSettings,
        times: StepTimes,
        captures: bool = False,
        adapter_slots: int = 0,
        drafter: DrafterTraits | None = None,
        tier_lookup: TierLookup | None = None,
        tower: TowerTraits | None = None,
    ) -> None:
        self._effects: list[Effect] = []  # of the call that is under way
        self.cache = CacheManager(capacity, settings.enable_prefix_caching, tier_lookup, self._effects)
        self.ring = HiddenStateRing(capacity.max_num_batched_tokens) if captures else None
        self.speculation = Speculation(drafter, times, capacity, self.cache) if drafter else None
        self.table = SequenceTable(capacity, self.cache, settings, adapter_slots)
        self.in_flight: deque[PlanBuilder] = deque()  # the oldest first
        parts = self.table, self.cache, self.ring, self.speculation
        self._planner = Planner(capacity, times, *parts, tower, self._effects)
        self._committer = Committer(self.table, self.cache, capacity.block_size, self.speculation, self._effects)
        # The last plan found that all wait for connectors or for pixels, and nothing has changed since.
        self._is_blocked = False
        self._has_tiers, self._num_moves = tier_lookup is not None, 0

    @property
    def has_work(self) -> bool:
        table = self.table
        return bool(self.in_flight or ((table.running or table.loaded or table.waiting) and not self._is_blocked))

    @property
    def is_starved(self) -> bool:
        """True if sequences wait, none holds a page, and yet there are too few pages."""
        planner = self._planner
        return self._is_blocked and not (self.table.loading or planner.is_throttled or planner.awaits_pixels)

    # Steps

    def plan(self) -> tuple[Plan | None, list[Effect]]:
        """The plan is None if nothing can run until a step is committed, a request is added or a connector acts."""
        planner = self._planner
        builder, effects = planner.plan(sum([bool(step.members) for step in self.in_flight])), self._changed()
        if builder.members or builder.encode:
            self.in_flight.append(builder)
            return builder.build(), effects
        is_idle = not self.in_flight and planner.is_exhausted
        self._is_blocked = is_idle and bool(self.table.waiting or planner.is_throttled or planner.awaits_pixels)
        return None, [*effects, Starved()] if self.is_starved else effects

    def commit(self, result: StepResult) -> list[Effect]:
        """Takes the result of the oldest step in flight."""
        step = self.in_flight.popleft()
        self._effects.append(self._committer.commit(step, result))
        if step.held:
            self.cache.pool.release(step.held)
        if step.run:
            step.run.holders = len(step.hidden_spans)  # the step's own hold passes to its spans
            self._effects.append(HiddenStates(step.hidden_spans))
        return self._changed()

    # Requests

    def add(self, requests: Iterable[Request], looks_up: bool = False) -> tuple[list[Sequence], list[Effect]]:
        """Adds the requests of one caller. With `looks_up`, they stay out of the queue until `enqueue`."""
        sequences = [self.table.add(request, looks_up) for request in requests]
        for earlier, sequence in itertools.pairwise(sequences):
            sequence.hashes.share(earlier.hashes)
        return sequences, self._changed()

    def end(self, sequence: Sequence) -> list[Effect]:
        self.table.end(sequence)
        return self._changed()

    def finish_decode(self, decode: Decode, pixels: bytes | None) -> list[Effect]:
        """Without pixels, the next sequence that has this image asks for them again, so end the one that asked."""
        decode.output.pixels, decode.output.is_decoding = None if decode.output.is_encoded else pixels, False
        return self._changed()

    def hold(self, sequences: Iterable[Sequence]) -> list[Effect]:
        """Keeps waiting and loading sequences from running until `release_held`."""
        self.table.hold(sequences)
        return self._changed()

    def release_held(self) -> list[Effect]:
        self.table.release_held()
        return self._changed()

    # Connectors

    def export_prompt(self, sequence: Sequence) -> None:
        """Asks for an `Export` once the sequence's prompt has been computed."""
        sequence.exports_prompt = True

    def capture(self, sequence: Sequence, num_tokens: int) -> None:
        """Asks for `HiddenStates` of the sequence's first tokens. The sequence must not be in the queue yet."""
        sequence.capture = HiddenCapture(max(num_tokens, sequence.capture.wanted if sequence.capture else 0))

    def enqueue(self, choices: list[Sequence], is_remote: bool) -> list[Effect]:
        """Queues a prompt's choices, or takes an earlier promise of remote KV back.

        With `is_remote`, the first choice gets a `Load` at its turn, and the others then hit the prefix cache.
        """
        self.table.enqueue(choices[0], KVSource.REMOTE if is_remote else KVSource.TIERS)
        for sequence in choices[1:]:
            if sequence.state is State.REMOTE_LOOKUP:
                self.table.enqueue(sequence, KVSource.TIERS)
        return self._changed()

    def finish_load(self, load: Load, num_filled: int, first_token: int | None = None) -> list[Effect]:
        """Ends a load whose first `num_filled` pages hold the right KV, for certain. The rest is computed."""
        sequence = load.sequence
        if not self.cache.end_load(load):
            return self._changed()
        if not self.cache.resume_after(load, num_filled, has_next_token=first_token is not None):
            self.table.enqueue(sequence, KVSource.NONE)
            return self._changed()
        self.table.loaded.append(sequence)
        if first_token is not None:
            assert not sequence.output and num_filled == len(load.pages)
            sequence.begin()
            self._committer.extend(sequence, (first_token,), None, news := Deliver())
            self._effects.append(news)
            if news.finished:
                self.table.end(sequence)
        return self._changed()

    def share_pages(self, pages: list[int]) -> None:
        self.cache.pool.share(pages)

    def release_pages(self, pages: list[int]) -> list[Effect]:
        self.cache.pool.release(pages)
        return self._changed()

    def share_span(self, span: HiddenSpan) -> None:
        span.run.holders += 1

    def release_spans(self, spans: Iterable[HiddenSpan]) -> list[Effect]:
        assert self.ring
        for span in spans:
            self.ring.release(span.run)
        return self._changed()

    # Operators

    def preempt_all(self) -> list[Effect]:
        """Sends every sequence back to the queue with its tokens. No step may be in flight."""
        assert not self.in_flight
        self.table.preempt_all()
        return self._changed()

    def reset_prefix_cache(self, evicts: bool) -> list[Effect]:
        """Empties the prefix cache. Tiers below the pool keep what it `evicts`, and otherwise drop their own too."""
        (self.cache.pool.evict_all if evicts else self.cache.pool.forget_all)()
        return self._changed()

    def drop_kv(self) -> list[Effect]:
        """Leaves no page held by a sequence, and none cached."""
        effects = self.preempt_all() + self.reset_prefix_cache(evicts=False)
        for sequence in itertools.chain(self.table.waiting, self.table.held):
            if not sequence.output:  # or what is told of one prompt could come from two versions of the weights
                sequence.prompt_logprobs.clear()
                if sequence.capture:
                    sequence.capture.planned = 0
        return effects

    def _changed(self) -> list[Effect]:
        """Ends every call that changes the state. Any change may let a blocked sequence run."""
        self._is_blocked = False
        effects = self._effects.copy()
        self._effects.clear()
        if self._has_tiers and self._num_moves != self.cache.pool.num_moves:
            self._num_moves = self.cache.pool.num_moves
            effects.append(PoolMoved())
        return effects
