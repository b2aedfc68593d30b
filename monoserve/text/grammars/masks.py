"""Computes token masks: one bit for each token, set if a constrained choice may sample that token next."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from monoserve.core.errors import Busy, GrammarFailed, InvalidRequest
from monoserve.core.request import Request
from monoserve.text.grammars.grammar import PARSER_HEADROOM, Grammar, Lexer
from monoserve.text.grammars.matchers import DEAD_END, growth_of, is_dead_end, reason_of
from monoserve.text.grammars.sets import SetTracker

_MAX_THREADS = 4  # most masks take microseconds, and waking more threads costs more than they save
_RECOVERY_S = 0.5  # time in one step for rebuilding failed grammars and replaying their outputs
_REPLAY = 64  # tokens to replay at a time, because replaying holds the GIL
# Memory grows only while masks are computed, so grammar states are measured in rotation, for this share of that time.
_MEASURING_SHARE = 1 / 16
_NEGLIGIBLE_S = 5e-3  # in this much mask time, a lexer cannot outgrow the headroom that it has claimed


class GrammarState:
    """One choice's position in its grammar.

    It is derived from the output, so a preemption leaves nothing to restore.
    """

    matcher: LLMatcher
    sets: SetTracker | None
    lexer: Lexer  # `matcher` is a copy of this lexer's start matcher

    def __init__(self, request: Request, output: Sequence[int]) -> None:
        assert request.grammar
        self.grammar: Grammar = request.grammar
        self.request = request
        self.output = output
        self.num_seen: int | None = None  # output tokens consumed; None until `begin` creates the matcher
        self.can_roll_back = True  # llguidance cannot roll back every grammar, and does not say so in advance
        self.measured_at_s = 0.0  # on the MaskWriter's clock
        self._claim = self.grammar.new_claim()  # for growth beyond `bytes_per_choice`
        self._stops: tuple[NDArray[np.int64], NDArray[np.uint32]] | None = None

    def begin(self) -> None:
        lexer = self.grammar.lexer
        self.matcher, self.sets, self.lexer, self.num_seen = lexer.start.deep_copy(), lexer.new_tracker(), lexer, 0

    def note_failure(self) -> None:
        self.lexer.has_failed = True
        self.grammar.on_change()

    def measure(self, now_s: float) -> None:
        """Claims the memory that the matcher has gained. Raises the errors of `Claim.grow`."""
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
        self._claim.grow_to(growth.parser_bytes + (self.sets.num_bytes if self.sets else 0) - PARSER_HEADROOM)

    def replay(self, spare_s: float) -> bool:
        """Replays the output on a lexer that has not failed. Returns False if that would take longer than `spare_s`."""
        grammar, deadline = self.grammar, time.thread_time() + spare_s
        if grammar.lexer.has_failed:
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

    def mask_duplicates(self, mask: NDArray[np.uint32]) -> str | None:
        """Masks the tokens that lead to a duplicate in a set. Returns the reason if the choice cannot continue."""
        if not self.sets:
            return None
        if not self.sets.follow(self.output):
            self.note_failure()
            return "its sets have become too much work to follow"
        self.sets.restrict(mask)
        return None if mask.any() else DEAD_END

    def mask_stops(self, mask: NDArray[np.uint32], matcher: LLMatcher, num_drafts: int) -> None:
        """Allows stop tokens only if the text may end and has reached `min_tokens`, or if no other token is allowed."""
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


class MaskRequest(NamedTuple):
    state: GrammarState
    row: int  # the mask row for the next token; the masks after each draft token are in the following rows
    drafts: Sequence[int] = ()


class MaskWriter:
    """Writes masks, mostly without the GIL. Use it from one thread, while the states' outputs do not change."""

    def __init__(self, masks: NDArray[np.uint32]) -> None:
        """`masks` is [rows, words]. Token t is bit t % 32 of word t // 32."""
        self._masks = masks
        self._executor = LLExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))
        self._spare_s = _RECOVERY_S
        self._clock_s = 0.0  # total time spent on masks
        self._measuring_s = 0.0  # total time spent measuring memory

    def write(self, due: Sequence[MaskRequest]) -> dict[int, Exception]:
        """Writes the requested masks. Returns the errors of the grammars that failed, by index in `due`."""
        started, new_tokens = time.perf_counter(), []
        for state, _, _ in due:
            if state.num_seen is None:
                state.begin()
            if state.num_seen != len(state.output):
                *earlier, token = state.output[state.num_seen :]
                if earlier:
                    state.matcher.consume_tokens(earlier)
                new_tokens.append((state.matcher, token))
                state.num_seen = len(state.output)
        if new_tokens:
            self._executor.consume_token_par(new_tokens)
        self._compute([(state.matcher, row) for state, row, _ in due])
        failed: dict[int, Exception] = {}
        self._spare_s = _RECOVERY_S
        for place, (state, row, _) in enumerate(due):
            # A failed matcher's mask allows EOS, which would look like a normal end.
            if state.matcher.is_error() and (error := self._recover(state, row)):
                failed[place] = error
            elif reason := state.mask_duplicates(self._masks[row]):
                failed[place] = _failure(reason)
            else:
                state.mask_stops(self._masks[row], state.matcher, 0)
        self._mask_drafts([each for place, each in enumerate(due) if each.drafts and place not in failed])
        self._clock_s += time.perf_counter() - started
        return self._measure_some(due) | failed

    def retire(self, state: GrammarState) -> None:
        """Measures the state of a finished choice one last time, because its lexer may stay in the cache."""
        if state.num_seen is not None and self._clock_s - state.lexer.measured_at_s > _NEGLIGIBLE_S:
            self._measure(state)

    def _measure_some(self, due: Sequence[MaskRequest]) -> dict[int, Exception]:
        failed: dict[int, Exception] = {}
        allowed_s = self._clock_s * _MEASURING_SHARE
        if self._measuring_s < allowed_s:
            for place in sorted(range(len(due)), key=lambda place: due[place].state.measured_at_s):
                started = time.perf_counter()
                if error := self._measure(due[place].state):
                    failed[place] = error
                self._measuring_s += time.perf_counter() - started
                if self._measuring_s >= allowed_s:
                    break
            self._measuring_s = max(self._measuring_s, allowed_s)  # unused time is not carried over
        return failed

    def _measure(self, state: GrammarState) -> Exception | None:
        try:
            state.measure(self._clock_s)
        except (Busy, InvalidRequest) as error:
            return _memory_error(error)
        return None

    def _recover(self, state: GrammarState, row: int) -> Exception | None:
        """Retries a failed matcher on a fresh lexer, because another request may have broken the shared one.

        Returns the error if the matcher fails again.
        """
        if not is_dead_end(state.matcher):
            state.note_failure()
            started = time.monotonic()
            try:
                if self._spare_s > 0 and state.replay(self._spare_s):
                    # Counts as recovery time, because this may be the mask that was too much work.
                    self._compute([(state.matcher, row)])
                    if not state.matcher.is_error():
                        return None
                    state.note_failure()
            except (Busy, InvalidRequest) as error:
                return _memory_error(error)
            finally:
                self._spare_s -= time.monotonic() - started
        return _failure(reason_of(state.matcher))

    def _mask_drafts(self, due: list[MaskRequest]) -> None:
        """Writes the mask after each draft token, while the grammar allows the drafts.

        The mask after a forbidden draft token is empty, which makes the sampler reject that token.
        """
        ahead = [
            (each, each.state.matcher if each.state.can_roll_back else each.state.matcher.deep_copy()) for each in due
        ]
        depths = dict.fromkeys((each.state for each in due), 0)
        for depth in range(1, len(due[0].drafts) + 1 if due else 0):
            for each, _ in ahead:
                self._masks[each.row + depth] = 0
            if not (ahead := [(each, matcher) for each, matcher in ahead if self._allows_draft(each, depth - 1)]):
                break
            self._executor.consume_token_par([(matcher, each.drafts[depth - 1]) for each, matcher in ahead])
            self._compute([(matcher, each.row + depth) for each, matcher in ahead])
            for (state, row, _), matcher in ahead:
                depths[state] = depth
                if matcher.is_error():  # reject the draft; the request fails only if a step gets here without drafts
                    self._masks[row + depth] = 0
                else:
                    if state.sets:
                        state.sets.restrict(self._masks[row + depth])
                    state.mask_stops(self._masks[row + depth], matcher, depth)
        for state, depth in depths.items():
            if depth and state.can_roll_back and not state.matcher.rollback(depth):
                state.can_roll_back, state.num_seen = False, None

    def _allows_draft(self, due: MaskRequest, index: int) -> bool:
        token = due.drafts[index]
        is_allowed = self._masks[due.row + index, token // 32] >> token % 32 & 1
        if (sets := due.state.sets) and not sets.stays_outside(token):
            return False  # a tracker cannot be rolled back
        return bool(is_allowed) and token not in due.state.request.stop_tokens

    def _compute(self, work: list[tuple[LLMatcher, int]]) -> None:
        masks = self._masks
        self._executor.unsafe_compute_mask_ptr(work, masks.ctypes.data, masks.strides[0], len(masks))


def _failure(reason: str) -> GrammarFailed:
    return GrammarFailed(f"the grammar could not be followed to its end: {reason}")


def _memory_error(error: Busy | InvalidRequest) -> Exception:
    """Returns a new error, because the traceback of the budget's error would keep the grammar alive."""
    return Busy(str(error)) if isinstance(error, Busy) else _failure(str(error))


def _bits(tokens: Sequence[int] | frozenset[int]) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    words: dict[int, int] = {}
    for token in tokens:
        words[token // 32] = words.get(token // 32, 0) | 1 << token % 32
    return np.array(list(words), np.int64), np.array(list(words.values()), np.uint32)
