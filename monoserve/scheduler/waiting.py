"""The sequences that wait for their turn, in order."""

import heapq
from collections.abc import Iterator

from monoserve.scheduler.sequence import Sequence, State


class Waiting:
    """Those that want hidden states have a heap of their own, so that any number can be passed over at no cost."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self._count = 0
        self._heaps: tuple[list[Sequence], list[Sequence]] = ([], [])  # ended ones go when they reach the top

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for heap in self._heaps for sequence in heap if sequence.state is State.WAITING)

    def add(self, sequence: Sequence) -> None:
        self.put_back(sequence)
        self._count += 1
        self.num_tokens += sequence.num_tokens

    def pop(self, capturing_too: bool) -> Sequence | None:
        """The first in order. It still counts as waiting, and must be put back unless it leaves."""
        heaps = self._heaps if capturing_too else self._heaps[:1]
        for heap in heaps:
            while heap and heap[0].state is State.DONE:
                heapq.heappop(heap)
        first = min(filter(None, heaps), key=lambda heap: heap[0], default=None)
        return heapq.heappop(first) if first else None

    def put_back(self, sequence: Sequence) -> None:
        heapq.heappush(self._heaps[sequence.num_wanted > 0], sequence)

    def leave(self, sequence: Sequence, state: State) -> None:
        """Unless it was popped or has ended, `sweep` must follow."""
        sequence.move(state)
        self._count -= 1
        self.num_tokens -= sequence.num_tokens
        if state is State.DONE and sum(map(len, self._heaps)) > 2 * self._count:  # nothing is popped during a sleep
            self.sweep()

    def sweep(self) -> None:
        for heap in self._heaps:
            heap[:] = [sequence for sequence in heap if sequence.state is State.WAITING]
            heapq.heapify(heap)
