"""Which tokens each constrained choice may take next, as a bit for each token."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from monoserve.core.errors import Busy, GrammarFailed, InvalidRequest
from monoserve.core.request import Request
from monoserve.text.grammars.grammar import PARSER_ROOM, Grammar, Lexer
from monoserve.text.grammars.matchers import DEAD_END, growth_of, is_dead_end, reason_of
from monoserve.text.grammars.sets import SetTracker

_MAX_THREADS = 4  # most masks take microseconds, and waking more threads costs more than they save
_RECOVERY_S = 0.5  # of one step, for renewing spoilt grammars and for bringing their guides back to where they were
_REPLAY = 64  # tokens at a time, since that holds the GIL
# Memory grows only as fast as masks are computed, so the guides are measured in turn, for a share of that time.
_MEASURING_SHARE = 1 / 16
_NEGLIGIBLE_S = 5e-3  # masks that take no longer add no more to a lexer than the room that it has claimed


class Guide:
    """One choice's place in its grammar. It follows the output, so a preemption leaves nothing to restore."""

    matcher: LLMatcher
    sets: SetTracker | None
    lexer: Lexer  # the matcher is a copy of its start

    def __init__(self, request: Request, output: Sequence[int]) -> None:
        assert request.grammar
        self.grammar: Grammar = request.grammar
        self.request = request
        self.output = output
        self.num_seen: int | None = None  # tokens of the output; None until it has a matcher of its own
        self.can_roll_back = True  # llguidance cannot do that for every grammar, and does not tell beforehand
        self.measured_at_s = 0.0  # by the mask writer's clock
        self._claim = self.grammar.new_claim()  # for what passes `bytes_per_choice`
        self._stops: tuple[NDArray[np.int64], NDArray[np.uint32]] | None = None

    def begin(self) -> None:
        lexer = self.grammar.lexer
        self.matcher, self.sets, self.lexer, self.num_seen = lexer.start.deep_copy(), lexer.new_tracker(), lexer, 0

    def note_failure(self) -> None:
        self.lexer.is_spoilt = True
        self.grammar.on_change()

    def measure(self, now_s: float) -> None:
        """Claims the memory that the matcher has gained. Raises as `Claim.grow` does."""
        growth = growth_of(self.matcher, self.sets.matcher) if self.sets else growth_of(self.matcher)
        claimed = self.lexer.claim.size
        self.measured_at_s = self.lexer.measured_at_s = now_s
        try:
            self.lexer.charge(growth.lexer_bytes)
        except (Busy, InvalidRequest):
            self.note_failure()  # so that the lexer is freed with its requests
            raise
        if self.lexer.claim.size > claimed:
            self.grammar.on_change()
        self._claim.grow_to(growth.parser_bytes + (self.sets.num_bytes if self.sets else 0) - PARSER_ROOM)

    def begin_again(self, spare_s: float) -> bool:
        """Follows the output anew, on a lexer that has not failed. It gives up if that takes too long."""
        grammar, deadline = self.grammar, time.thread_time() + spare_s
        if grammar.lexer.is_spoilt:
            if grammar.lexer.build_s > spare_s:
                return False
            grammar.renew()
        matcher = grammar.lexer.start.deep_copy()
        for first in range(0, len(self.output), _REPLAY):
            if time.thread_time() > deadline:
                return False
            matcher.consume_tokens(list(self.output[first : first + _REPLAY]))
        self.matcher, self.sets, self.lexer = matcher, grammar.lexer.new_tracker(), grammar.lexer
        return True

    def keep_sets(self, mask: NDArray[np.uint32]) -> str | None:
        """Masks the tokens that lead to a duplicate in a set. Returns why, if the choice cannot go on."""
        if not self.sets:
            return None
        if not self.sets.follow(self.output):
            self.note_failure()
            return "its sets have become too much work to follow"
        self.sets.restrict(mask)
        return None if mask.any() else DEAD_END

    def settle_stops(self, mask: NDArray[np.uint32], matcher: LLMatcher, num_drafts: int) -> None:
        """A stop token may come once the text could end and has its `min_tokens`, or when no other token may."""
        params, length = self.request.params, len(self.output) + num_drafts
        is_early = params.ignore_eos or length < params.min_tokens
        if not is_early and not params.stop_token_ids:
            return  # llguidance does the same for EOS
        may_end = matcher.is_accepting()
        if not may_end and not params.stop_token_ids:
            return
        places, bits = self._stops = self._stops or _bits(self.request.stop_tokens)
        allowed = mask[places]
        mask[places] = allowed & ~bits
        if not mask.any():
            mask[places] = allowed
        if may_end and length >= params.min_tokens:
            places, bits = _bits(params.stop_token_ids) if params.ignore_eos else self._stops
            mask[places] |= bits


class Due(NamedTuple):
    guide: Guide
    row: int  # of the masks: for its next token. Those after each of its drafts follow
    drafts: Sequence[int] = ()


class MaskWriter:
    """Use it from one thread, while no output of the guides changes. The work itself is done without the GIL."""

    def __init__(self, masks: NDArray[np.uint32]) -> None:
        """`masks` is [rows, words]. Token t is bit t % 32 of word t // 32."""
        self._masks = masks
        self._executor = LLExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
        self._spare_s = _RECOVERY_S
        self._clock_s = 0.0  # the time that all masks have taken
        self._measuring_s = 0.0  # the time that measuring guides has taken

    def write(self, due: Sequence[Due]) -> dict[int, Exception]:
        """Returns the guides that have failed, by their place, with the errors for their requests."""
        started, news = time.perf_counter(), []
        for guide, _, _ in due:
            if guide.num_seen is None:
                guide.begin()
            if guide.num_seen != len(guide.output):
                *earlier, token = guide.output[guide.num_seen :]
                if earlier:
                    guide.matcher.consume_tokens(earlier)
                news.append((guide.matcher, token))
                guide.num_seen = len(guide.output)
        if news:
            self._executor.consume_token_par(news)
        self._compute([(guide.matcher, row) for guide, row, _ in due])
        failed: dict[int, Exception] = {}
        self._spare_s = _RECOVERY_S
        for place, (guide, row, _) in enumerate(due):
            # The mask of a failed matcher allows EOS, which would pass for a proper end.
            if guide.matcher.is_error() and (error := self._recover(guide, row)):
                failed[place] = error
            elif reason := guide.keep_sets(self._masks[row]):
                failed[place] = _failure(reason)
            else:
                guide.settle_stops(self._masks[row], guide.matcher, 0)
        self._look_ahead([each for place, each in enumerate(due) if each.drafts and place not in failed])
        self._clock_s += time.perf_counter() - started
        return self._measure_some(due) | failed

    def retire(self, guide: Guide) -> None:
        """Measures a guide that has left, since its lexer may stay in the cache."""
        if guide.num_seen is not None and self._clock_s - guide.lexer.measured_at_s > _NEGLIGIBLE_S:
            self._measure(guide)

    def _measure_some(self, due: Sequence[Due]) -> dict[int, Exception]:
        failed: dict[int, Exception] = {}
        allowed_s = self._clock_s * _MEASURING_SHARE
        if self._measuring_s < allowed_s:
            for place in sorted(range(len(due)), key=lambda place: due[place].guide.measured_at_s):
                started = time.perf_counter()
                if error := self._measure(due[place].guide):
                    failed[place] = error
                self._measuring_s += time.perf_counter() - started
                if self._measuring_s >= allowed_s:
                    break
            self._measuring_s = max(self._measuring_s, allowed_s)  # time that was not needed is not saved up
        return failed

    def _measure(self, guide: Guide) -> Exception | None:
        try:
            guide.measure(self._clock_s)
        except (Busy, InvalidRequest) as error:
            return _for_want_of_memory(error)
        return None

    def _recover(self, guide: Guide, row: int) -> Exception | None:
        """The fault may be another request's. One that comes again on a sound lexer is the guide's own."""
        if not is_dead_end(guide.matcher):
            guide.note_failure()
            started = time.monotonic()
            try:
                if self._spare_s > 0 and guide.begin_again(self._spare_s):
                    self._compute([(guide.matcher, row)])  # it counts too: this may be the mask that was too much work
                    if not guide.matcher.is_error():
                        return None
                    guide.note_failure()
            except (Busy, InvalidRequest) as error:
                return _for_want_of_memory(error)
            finally:
                self._spare_s -= time.monotonic() - started
        return _failure(reason_of(guide.matcher))

    def _look_ahead(self, due: list[Due]) -> None:
        """Follows drafts while they are allowed. The mask after the last is empty, which makes that draft fall."""
        ahead = [
            (each, each.guide.matcher if each.guide.can_roll_back else each.guide.matcher.deep_copy()) for each in due
        ]
        depths = dict.fromkeys((each.guide for each in due), 0)
        for depth in range(1, len(due[0].drafts) + 1 if due else 0):
            for each, _ in ahead:
                self._masks[each.row + depth] = 0
            if not (ahead := [(each, matcher) for each, matcher in ahead if self._goes_on(each, depth - 1)]):
                break
            self._executor.consume_token_par([(matcher, each.drafts[depth - 1]) for each, matcher in ahead])
            self._compute([(matcher, each.row + depth) for each, matcher in ahead])
            for (guide, row, _), matcher in ahead:
                depths[guide] = depth
                if matcher.is_error():  # only if a step gets there without drafts is the request failed
                    self._masks[row + depth] = 0
                else:
                    if guide.sets:
                        guide.sets.restrict(self._masks[row + depth])
                    guide.settle_stops(self._masks[row + depth], matcher, depth)
        for guide, depth in depths.items():
            if depth and guide.can_roll_back and not guide.matcher.rollback(depth):
                guide.can_roll_back, guide.num_seen = False, None

    def _goes_on(self, due: Due, index: int) -> bool:
        token = due.drafts[index]
        is_allowed = self._masks[due.row + index, token // 32] >> token % 32 & 1
        if (sets := due.guide.sets) and not sets.stays_outside(token):
            return False  # a tracker cannot be rolled back
        return bool(is_allowed) and token not in due.guide.request.stop_tokens

    def _compute(self, work: list[tuple[LLMatcher, int]]) -> None:
        masks = self._masks
        self._executor.unsafe_compute_mask_ptr(work, masks.ctypes.data, masks.strides[0], len(masks))


def _failure(reason: str) -> GrammarFailed:
    return GrammarFailed(f"the grammar could not be followed to its end: {reason}")


def _for_want_of_memory(error: Busy | InvalidRequest) -> Exception:
    """A new error, since the traceback of the budget's own would keep the grammar alive."""
    return Busy(str(error)) if isinstance(error, Busy) else _failure(str(error))


def _bits(tokens: Sequence[int] | frozenset[int]) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    words: dict[int, int] = {}
    for token in tokens:
        words[token // 32] = words.get(token // 32, 0) | 1 << token % 32
    return np.array(list(words), np.int64), np.array(list(words.values()), np.uint32)
