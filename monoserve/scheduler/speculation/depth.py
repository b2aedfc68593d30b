"""Chooses which sequences draft in a step, and how many tokens: whatever promises the most tokens a second.

That may be none. The scheduler then probes now and again, to notice when drafts have become better.
"""

from collections.abc import Callable
from typing import NamedTuple

from monoserve.scheduler.sequence import DraftRecord, Sequence
from monoserve.scheduler.step_times import StepShape

_OWN_DECAY = 0.9  # for each step, so that a sequence that stops drafting comes to be judged like any other again
_SHARED_DECAY = 0.97  # for each draft of any sequence
_SHARED_WEIGHT = 2  # in tokens
_MEMORY = 40  # steps after which a sequence's own record weighs next to nothing

_LEAST_RATE = 0.1  # under this acceptance rate, a sequence does not draft even where others do
_LEAST_GAIN = 1.03  # the estimates are rough
_PROBE_SHARE = 0.01  # the share of the time that goes to probes
_PROBE_RATE = 0.9  # a probe is made only under a load at which this acceptance rate would pay
_LEAST_PAUSE = 16  # steps between probes
_ROWS_A_REST = 16  # choosing costs host time for each row, so a choice of no drafts holds a step for each so many rows
_HORIZON = 128  # the most steps over which catching up must pay for itself


class Candidates(NamedTuple):
    """The drafts that a step has room for."""

    able: list[tuple[Sequence, int]]  # each sequence with the most draft tokens that it can take
    room: int  # for draft tokens in all
    max_depth: int
    shape: StepShape


Choice = tuple[list[Sequence], int]


def deepest(candidates: Candidates) -> Choice:
    """Returns the deepest drafts that fit, whether or not they pay."""
    able, room = candidates.able, candidates.room
    depth = min(candidates.max_depth, max(room // len(able), 1), max(most for _, most in able))
    return [sequence for sequence, most in able if most >= depth][: room // depth], depth


class AcceptanceRates:
    """Estimates how likely a sequence's next draft token is to be accepted, given that those before it were."""

    def __init__(self) -> None:
        self.step = 0
        self._accepted, self._verified = 2.0, 3.0  # a server starts with a rate at which it drafts
        self._last_accepted = 0  # a step

    def may_reach(self, rate: float) -> bool:
        """Returns False when no sequence can reach this acceptance rate."""
        return self._accepted >= rate * self._verified or self.step - self._last_accepted < _MEMORY

    def rate_of(self, sequence: Sequence) -> float:
        record, shared = sequence.drafts, self._accepted / self._verified
        weight = _OWN_DECAY ** (self.step - record.verified_in)
        return (record.accepted * weight + shared * _SHARED_WEIGHT) / (record.verified * weight + _SHARED_WEIGHT)

    def add(self, sequence: Sequence, depth: int, accepted: int) -> None:
        record, verified = sequence.drafts, min(accepted + 1, depth)  # the tokens after a rejected one tell nothing
        weight, record.verified_in = _OWN_DECAY ** (self.step - record.verified_in), self.step
        record.accepted, record.verified = record.accepted * weight + accepted, record.verified * weight + verified
        self._accepted = self._accepted * _SHARED_DECAY + accepted
        self._verified = self._verified * _SHARED_DECAY + verified
        if accepted < depth:
            record.rejected_in = self.step
        if accepted:
            self._last_accepted = self.step


class AdaptiveDepth:
    def __init__(
        self, rates: AcceptanceRates, seconds: Callable[[StepShape], float], lag_of: Callable[[Sequence], int]
    ) -> None:
        self._rates, self._seconds, self._lag_of = rates, seconds, lag_of
        self._next_choice = self._next_probe = 0  # steps
        self._probed: tuple[DraftRecord, int] | None = None  # with the step at which the probe began

    @property
    def is_resting(self) -> bool:
        """True if this step will not draft, so that its candidates need not be listed."""
        step, may_pay = self._rates.step, self._rates.may_reach(_LEAST_RATE)
        return not self._probed and step < (self._next_choice if may_pay else self._next_probe)

    def choose(self, candidates: Candidates) -> Choice:
        rate_of, plain = self._rates.rate_of, candidates.shape
        plain_s = self._seconds(plain)
        rated = [(rate_of(sequence), sequence, most) for sequence, most in candidates.able]
        hopeful = sorted((each for each in rated if each[0] >= _LEAST_RATE), key=lambda each: -each[0])
        lags = {sequence: self._lag_of(sequence) / min(most / 2, _HORIZON) for _, sequence, most in hopeful}
        best: Choice = ([], 0)
        best_gain = _LEAST_GAIN
        for depth in range(1, candidates.max_depth + 1):
            if not (chosen := [each for each in hopeful if each[2] >= depth][: candidates.room // depth]):
                break
            members = [sequence for _, sequence, _ in chosen]
            expected = sum(_expected(rate, depth) for rate, _, _ in chosen)
            shape = plain._replace(members=len(members), depth=depth, lag=sum(map(lags.__getitem__, members)))
            if (gain := self._gain(shape, expected, plain_s)) > best_gain:
                best, best_gain = (members, depth), gain
        if best[0]:
            self._next_probe, self._probed = self._rates.step + _LEAST_PAUSE, None
            return best
        self._next_choice = self._rates.step + plain.rows // _ROWS_A_REST
        return self._probe(candidates, plain_s)

    def _gain(self, shape: StepShape, accepted: float, plain_s: float) -> float:
        return (1 + accepted / shape.rows) * plain_s / self._seconds(shape)

    def _probe(self, candidates: Candidates, plain_s: float) -> Choice:
        """Drafts one token at a time for one sequence, until a token is rejected.

        The more time a probe costs, the later the next one comes.
        """
        lag = 0 if self._probed else self._begin_probe(candidates, plain_s)
        if not self._probed:
            return [], 0
        record, since = self._probed
        chosen = [sequence for sequence, _ in candidates.able if sequence.drafts is record]
        if not chosen or record.rejected_in >= since:
            self._probed = None
        if not self._probed or record.in_flight:
            return [], 0
        overhead = self._seconds(candidates.shape._replace(members=1, depth=1, lag=lag)) / plain_s - 1
        self._next_probe += round(overhead / _PROBE_SHARE)
        return chosen, 1

    def _begin_probe(self, candidates: Candidates, plain_s: float) -> int:
        """Begins a probe if one is due. Returns the tokens that it must catch up on, which can take several steps."""
        if (step := self._rates.step) < self._next_probe:
            return 0
        self._next_probe = step + _LEAST_PAUSE
        able, room, max_depth, plain = candidates
        shapes = [plain._replace(members=min(len(able), room // n), depth=n) for n in range(1, max_depth + 1)]
        if all(self._gain(s, s.members * _expected(_PROBE_RATE, s.depth), plain_s) < _LEAST_GAIN for s in shapes):
            return 0
        sequence, _ = min(able, key=lambda each: each[0].drafts.verified_in)
        self._probed = sequence.drafts, step
        return self._lag_of(sequence)


def _expected(rate: float, depth: int) -> float:
    """Returns the expected number of accepted tokens."""
    return depth if rate > 0.999 else rate * (1 - rate**depth) / (1 - rate)
