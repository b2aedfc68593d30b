"""Chooses who drafts in a step, and how many tokens: whatever promises the most tokens a second, which may be none."""

from collections.abc import Callable
from typing import NamedTuple

from monoserve.scheduler.acceptance import Acceptance
from monoserve.scheduler.sequence import DraftRecord, Sequence

_LEAST_RATE = 0.1  # under this, a sequence does not draft even where others do
_LEAST_GAIN = 1.03  # the estimates are rough
_PROBE_SHARE = 0.01  # of the time, which goes to finding out whether drafts have become better
_PROBE_RATE = 0.9  # a probe is made only under a load at which drafts this good would pay
_LEAST_PAUSE = 16  # steps between probes
_ROWS_A_REST = 16  # choosing takes the host time for each row, so a choice of none holds a step for each so many
_HORIZON = 128  # steps at most, over which catching up must pay for itself


class StepShape(NamedTuple):
    rows: int  # that decode
    context: int  # their tokens of KV
    prompts: int  # tokens that ride along
    members: int = 0
    depth: int = 0
    lag: float = 0  # tokens that a draft model catches up on


class Offer(NamedTuple):
    """What a step could do."""

    able: list[tuple[Sequence, int]]  # each with the most drafts that it has room for
    room: int  # for drafts in all
    max_depth: int
    shape: StepShape


Choice = tuple[list[Sequence], int]


def deepest(offer: Offer) -> Choice:
    """Without regard to what it gains."""
    depth = min(offer.max_depth, max(offer.room // len(offer.able), 1), max(most for _, most in offer.able))
    return [sequence for sequence, most in offer.able if most >= depth][: offer.room // depth], depth


class AdaptiveDepth:
    def __init__(
        self, acceptance: Acceptance, seconds: Callable[[StepShape], float], lag_of: Callable[[Sequence], int]
    ) -> None:
        self._acceptance, self._seconds, self._lag_of = acceptance, seconds, lag_of
        self._next_choice = self._next_probe = 0  # steps
        self._probed: tuple[DraftRecord, int] | None = None  # and since when

    @property
    def is_resting(self) -> bool:
        """It need not be made an offer."""
        step, may_pay = self._acceptance.step, self._acceptance.may_reach(_LEAST_RATE)
        return not self._probed and step < (self._next_choice if may_pay else self._next_probe)

    def choose(self, offer: Offer) -> Choice:
        rate_of, plain_s = self._acceptance.rate_of, self._seconds(offer.shape)
        rated = [(rate_of(sequence), sequence, most) for sequence, most in offer.able]
        hopeful = sorted((each for each in rated if each[0] >= _LEAST_RATE), key=lambda each: -each[0])
        lags = {sequence: self._lag_of(sequence) / min(most / 2, _HORIZON) for _, sequence, most in hopeful}
        best: Choice = ([], 0)
        best_gain = _LEAST_GAIN
        for depth in range(1, offer.max_depth + 1):
            if not (chosen := [each for each in hopeful if each[2] >= depth][: offer.room // depth]):
                break
            members = [sequence for _, sequence, _ in chosen]
            expected = sum(_expected(rate, depth) for rate, _, _ in chosen)
            shape = offer.shape._replace(members=len(members), depth=depth, lag=sum(map(lags.__getitem__, members)))
            if (gain := self._gain(shape, expected, plain_s)) > best_gain:
                best, best_gain = (members, depth), gain
        if best[0]:
            self._next_probe, self._probed = self._acceptance.step + _LEAST_PAUSE, None
            return best
        self._next_choice = self._acceptance.step + offer.shape.rows // _ROWS_A_REST
        return self._probe(offer, plain_s)

    def _gain(self, shape: StepShape, accepted: float, plain_s: float) -> float:
        return (1 + accepted / shape.rows) * plain_s / self._seconds(shape)

    def _probe(self, offer: Offer, plain_s: float) -> Choice:
        """One draft at a time of one sequence, until one falls. The pause after that is as long as it was dear."""
        lag = 0 if self._probed else self._begin_probe(offer, plain_s)
        if not self._probed:
            return [], 0
        record, since = self._probed
        chosen = [sequence for sequence, _ in offer.able if sequence.drafts is record]
        if not chosen or record.fell_in >= since:
            self._probed = None
        if not self._probed or record.in_flight:
            return [], 0
        dearer = self._seconds(offer.shape._replace(members=1, depth=1, lag=lag)) / plain_s - 1
        self._next_probe += round(dearer / _PROBE_SHARE)
        return chosen, 1

    def _begin_probe(self, offer: Offer, plain_s: float) -> int:
        """If one is due. Returns the tokens that it must catch up on, which can take several steps."""
        if (step := self._acceptance.step) < self._next_probe:
            return 0
        self._next_probe = step + _LEAST_PAUSE
        depths = range(1, offer.max_depth + 1)
        shapes = [offer.shape._replace(members=min(len(offer.able), offer.room // n), depth=n) for n in depths]
        if all(self._gain(s, s.members * _expected(_PROBE_RATE, s.depth), plain_s) < _LEAST_GAIN for s in shapes):
            return 0
        sequence, _ = min(offer.able, key=lambda each: each[0].drafts.judged_in)
        self._probed = sequence.drafts, step
        return self._lag_of(sequence)


def _expected(rate: float, depth: int) -> float:
    """Drafts that stand."""
    return depth if rate > 0.999 else rate * (1 - rate**depth) / (1 - rate)
