"""The sequences that wait for their turn."""

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from monoserve.scheduler.sequence import Sequence, State, Turn

# The adapter's digest, and whether the sequences capture, are ranked, and have images after their prefix hits.
_Key = tuple[bytes, bool, bool, bool]


@dataclass(slots=True)
class Followers:
    """The sequences that wait for one leader's blocks."""

    turn: Turn  # the earliest that any of them would have without a leader
    heap: list[tuple[int, Turn, Sequence]] = field(default_factory=list)  # by how many tokens each waits for


class WaitingQueue:
    """Each adapter's sequences have heaps of their own, and so have those that want hidden states or the tower.

    The planner can thus pass over any number of them at no cost. Followers are in none of those heaps.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self.num_uncached = 0  # of the ranked ones; a leader's tokens count once for each that waits for them
        self.num_ranked = self.num_ranked_tokens = 0
        self.followers: dict[Sequence, Followers] = {}  # by their leader
        self._count = 0
        self._heaps: dict[_Key, list[tuple[Turn, Sequence]]] = {}  # none is empty; an ended sequence leaves at the top

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        entries = (entry for heap in self._all_heaps() for entry in heap)
        return (sequence for *_, sequence in entries if sequence.state is State.WAITING)

    def add(self, sequence: Sequence) -> None:
        self.put_back(sequence)
        self._tally(sequence, 1)

    def pop(
        self,
        before: Turn | None,
        capturing_too: bool,
        adapters: Mapping[bytes, tuple[float, int]] | None,
        images_too: bool = True,
    ) -> Sequence | None:
        """Returns the next sequence. It still counts as waiting, and must be put back unless it leaves or follows.

        With `adapters`, the sequence must have one of those, and come before the place that is given for it.
        """

        def is_open(key: _Key) -> bool:
            (digest, captures, _, has_images), (turn, first) = key, self._heaps[key][0]
            may_go = adapters is None or (digest in adapters and first.order < adapters[digest])
            is_served = (capturing_too or not captures) and (images_too or not has_images)
            return may_go and is_served and (before is None or turn < before)

        return self._pop(is_open)

    def pop_unranked(self) -> Sequence | None:
        """Does what `pop` does, among the sequences that have yet to be ranked."""
        return self._pop(lambda key: not key[2])

    def put_back(self, sequence: Sequence) -> None:
        cached = sequence.num_tokens - sequence.num_uncached if (is_ranked := sequence.is_ranked) else 0
        key = sequence.adapter_digest, sequence.capture is not None, is_ranked, sequence.images_end > max(cached, 0)
        heapq.heappush(self._heaps.setdefault(key, []), (sequence.turn, sequence))

    def rank(self, sequence: Sequence, turn: Turn, num_uncached: int) -> None:
        """Gives a popped sequence its turn."""
        self._tally(sequence, -1)
        sequence.turn, sequence.num_uncached = turn, num_uncached
        self._tally(sequence, 1)

    def follow(self, sequence: Sequence, leader: Sequence, num_tokens: int, turn_alone: Turn) -> None:
        """Keeps a popped sequence aside, until its leader has computed this many tokens."""
        followers = self.followers.setdefault(leader, Followers(turn_alone))
        followers.turn = min(followers.turn, turn_alone)
        heapq.heappush(followers.heap, (num_tokens, sequence.turn, sequence))

    def pop_followers(self, leader: Sequence, num_computed: float) -> list[tuple[Sequence, int]]:
        """Pops the followers that wait for no more than this many tokens. Each comes with what it waited for."""
        heap, popped = self.followers[leader].heap, []
        while heap and heap[0][0] <= num_computed:
            num_tokens, _, sequence = heapq.heappop(heap)
            if sequence.state is not State.DONE:
                popped.append((sequence, num_tokens))
        if not heap:
            del self.followers[leader]
        return popped

    def leave(self, sequence: Sequence, state: State) -> None:
        """Moves a sequence out of the queue. `sweep` must follow, unless the sequence was popped or has ended."""
        sequence.move(state)
        self._tally(sequence, -1)
        if state is State.DONE and sum(map(len, self._all_heaps())) > 2 * self._count:  # a sleep pops nothing
            self.sweep()

    def sweep(self) -> None:
        """Drops the sequences that have left. Followers go back among the others, and find their leaders anew."""
        left, self._heaps, self.followers = list(self), {}, {}
        for sequence in left:
            self.put_back(sequence)

    def _pop(self, is_open: Callable[[_Key], bool]) -> Sequence | None:
        heaps = self._heaps
        while keys := list(filter(is_open, heaps)):
            heap = heaps[key := min(keys, key=lambda key: heaps[key][0][0])]
            _, first = heapq.heappop(heap)
            while heap and heap[0][1].state is State.DONE:
                heapq.heappop(heap)
            if not heap:
                del heaps[key]
            if first.state is not State.DONE:
                return first
        return None

    def _all_heaps(self) -> list[Collection[tuple[*tuple[object, ...], Sequence]]]:
        return [*self._heaps.values(), *(followers.heap for followers in self.followers.values())]

    def _tally(self, sequence: Sequence, sign: int) -> None:
        self._count += sign
        self.num_tokens += sign * sequence.num_tokens
        if sequence.is_ranked:
            self.num_ranked += sign
            self.num_ranked_tokens += sign * sequence.num_tokens
            self.num_uncached += sign * sequence.num_uncached
