"""How likely a sequence's next draft is to stand, given that those before it did."""

from monoserve.scheduler.sequence import Sequence

_OWN_DECAY = 0.9  # for each step, so that a sequence which rests comes to be judged as any other again
_SHARED_DECAY = 0.97  # for each draft of any sequence
_SHARED_WEIGHT = 2  # in tokens
_MEMORY = 40  # steps after which a sequence's own record weighs next to nothing


class Acceptance:
    def __init__(self) -> None:
        self.step = 0
        self._hits, self._tries = 2.0, 3.0  # a server starts out hopeful
        self._last_hit = 0

    def may_reach(self, rate: float) -> bool:
        """If not, no sequence need be asked."""
        return self._hits >= rate * self._tries or self.step - self._last_hit < _MEMORY

    def rate_of(self, sequence: Sequence) -> float:
        record, shared = sequence.drafts, self._hits / self._tries
        weight = _OWN_DECAY ** (self.step - record.judged_in)
        return (record.hits * weight + shared * _SHARED_WEIGHT) / (record.tries * weight + _SHARED_WEIGHT)

    def add(self, sequence: Sequence, depth: int, accepted: int) -> None:
        record, tries = sequence.drafts, min(accepted + 1, depth)  # what follows a draft that fell was never tried
        weight, record.judged_in = _OWN_DECAY ** (self.step - record.judged_in), self.step
        record.hits, record.tries = record.hits * weight + accepted, record.tries * weight + tries
        self._hits, self._tries = self._hits * _SHARED_DECAY + accepted, self._tries * _SHARED_DECAY + tries
        if accepted < depth:
            record.fell_in = self.step
        if accepted:
            self._last_hit = self.step
