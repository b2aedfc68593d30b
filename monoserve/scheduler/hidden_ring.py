"""Allocates the pinned host memory into which hidden states are downloaded, as a ring.

A step's states arrive in one copy, so each step takes one run. Runs are reused in the order they were taken.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

RING_STEPS = 4  # of the largest size: two in flight, and two on their way to a disk


@dataclass(slots=True, eq=False)
class Run:
    start: int
    end: int
    holders: int = 1


class HiddenSpan(NamedTuple):
    """The hidden states of consecutive tokens of one choice."""

    position: int  # of the first, in the prompt and then the output
    place: slice  # in the pinned pool
    run: Run

    @property
    def num_tokens(self) -> int:
        return int(self.place.stop - self.place.start)

    def before(self, end: int) -> "HiddenSpan":
        """Returns the part of the span before that position."""
        count = min(max(end - self.position, 0), self.num_tokens)
        return self._replace(place=slice(self.place.start, self.place.start + count))


class HiddenStateRing:
    """Sizes are in tokens."""

    def __init__(self, largest_step: int) -> None:
        self._largest, self._size = largest_step, RING_STEPS * largest_step
        self._runs: deque[Run] = deque()

    @property
    def has_room(self) -> bool:
        return self._find(self._largest) is not None

    @property
    def usage(self) -> float:
        if not self._runs:
            return 0
        return ((self._runs[-1].end - self._runs[0].start - 1) % self._size + 1) / self._size

    def take(self, count: int) -> Run:
        start = self._find(count)
        assert start is not None
        self._runs.append(run := Run(start, start + count))
        return run

    def release(self, run: Run) -> None:
        assert run.holders > 0
        run.holders -= 1
        while self._runs and not self._runs[0].holders:
            self._runs.popleft()

    def _find(self, count: int) -> int | None:
        if not self._runs:
            return 0
        oldest, end = self._runs[0].start, self._runs[-1].end
        if end <= oldest:
            return end if end + count <= oldest else None
        return end if end + count <= self._size else 0 if count <= oldest else None
