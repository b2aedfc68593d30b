"""Divides the decoding sequences among the steps that a pipeline's stages run at once.

A sequence's next token is known only when its step has left the last stage. So each step takes a part of the sequences,
and a sequence is *due* once as many steps have begun since its last one as there are stages. Prefill chunks need no
token, and follow each other directly.
"""

from operator import attrgetter

from monoserve.scheduler.sequence import Sequence


class MicroBatches:
    def __init__(self, stages: int) -> None:
        self._stages, self._step = stages, 0
        self._overlaps = False  # an engine loop that runs one step at a time is better off with whole batches

    def choose(self, decoding: list[Sequence], in_flight: int, has_prefills: bool) -> list[Sequence]:
        self._overlaps |= in_flight > 0
        if not self._overlaps:
            return decoding
        due = [each for each in decoding if not each.steps_in_flight or each.last_step <= self._step - self._stages]
        if not due and not has_prefills:  # a step that waits on the device still starts sooner than one planned later
            once = [each for each in decoding if each.steps_in_flight == 1]
            oldest = min((each.last_step for each in once), default=0)
            due = [each for each in once if each.last_step == oldest]
        return sorted(due, key=attrgetter("last_step"))[: -(-len(decoding) // self._stages)]

    def lag_of(self, chosen: list[Sequence], in_flight: int) -> int:
        """Returns `Plan.lag`. A step that has landed is never lagged behind, since its rows may have new owners."""
        needed = max((each.last_step for each in chosen if each.steps_in_flight), default=-self._stages)
        return min(self._stages - 1, in_flight, self._step - 1 - needed)

    def planned(self, members: list[Sequence]) -> None:
        for each in members:
            each.last_step = self._step
        self._step += 1
