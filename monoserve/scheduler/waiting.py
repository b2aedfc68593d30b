"""The sequences that wait for their turn, in order."""

import heapq
from collections.abc import Iterator, Mapping
from operator import attrgetter

from monoserve.scheduler.sequence import Sequence, State


class WaitingQueue:
    """Each adapter's sequences have a heap of their own, and so have those that want hidden states.

    The planner can thus pass over any number of them at no cost.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self._count = 0
        # By the adapter's digest and whether they capture. No heap is empty. An ended sequence leaves at the top.
        self._heaps: dict[tuple[bytes, bool], list[Sequence]] = {}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for heap in self._heaps.values() for sequence in heap if sequence.state is State.WAITING)

    def add(self, sequence: Sequence) -> None:
        self.put_back(sequence)
        self._count += 1
        self.num_tokens += sequence.num_tokens

    def pop(self, capturing_too: bool, adapters: Mapping[bytes, tuple[float, int]] | None = None) -> Sequence | None:
        """Returns the first sequence in order. It still counts as waiting, and must be put back unless it leaves.

        With `adapters`, the sequence must have one of those, and come before the place that is given for it.
        """
        heaps = self._heaps

        def is_open(digest: bytes, captures: bool) -> bool:
            may_go = adapters is None or (digest in adapters and heaps[digest, captures][0].order < adapters[digest])
            return may_go and (capturing_too or not captures)

        while keys := [key for key in heaps if is_open(*key)]:
            heap = heaps[key := min(keys, key=lambda key: heaps[key][0].order)]
            first = heapq.heappop(heap)
            while heap and heap[0].state is State.DONE:
                heapq.heappop(heap)
            if not heap:
                del heaps[key]
            if first.state is not State.DONE:
                return first
        return None

    def put_back(self, sequence: Sequence) -> None:
        heapq.heappush(self._heaps.setdefault(_heap_of(sequence), []), sequence)

    def leave(self, sequence: Sequence, state: State) -> None:
        """Moves a sequence out of the queue. `sweep` must follow, unless the sequence was popped or has ended."""
        sequence.move(state)
        self._count -= 1
        self.num_tokens -= sequence.num_tokens
        if state is State.DONE and sum(map(len, self._heaps.values())) > 2 * self._count:  # a sleep pops nothing
            self.sweep()

    def sweep(self) -> None:
        left, self._heaps = sorted(self, key=attrgetter("order")), {}
        for sequence in left:  # a sorted list is a heap, and sorting by key compares nothing in Python
            self._heaps.setdefault(_heap_of(sequence), []).append(sequence)


def _heap_of(sequence: Sequence) -> tuple[bytes, bool]:
    return sequence.adapter_digest, sequence.capture is not None
