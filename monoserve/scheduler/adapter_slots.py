"""The device's slots for adapters. A sequence holds its adapter's slot for as long as it has a row.

Adapters go by their digests here, and the base model by an empty one, which needs no slot.
"""

import math
from collections import Counter, OrderedDict

from monoserve.core.plan import NO_SLOT


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._held: dict[bytes, int] = {}  # the oldest first
        self._arrived: dict[bytes, int] = {}  # how many sequences had, when each took its slot
        self._holders = Counter[bytes]()
        # What each idle slot held last, which need not be copied again if it comes back. The first is taken next.
        self._idle = OrderedDict.fromkeys(range(count), b"")

    def has_room_for(self, digest: bytes) -> bool:
        return not digest or digest in self._held or bool(self._idle)

    def may_overtake(self, priority: int) -> dict[bytes, tuple[float, int]]:
        """Whose sequences may pass one that waits for a slot, and the place in the order that they must come before.

        One adapter drains, so that its slot comes free. It still gets those that were there when its turn began, or
        two adapters that alternate in the queue would run one sequence at a time.
        """
        draining = min(self._held, key=self._holders.__getitem__)
        return dict.fromkeys([b"", *self._held], (math.inf, 0)) | {draining: (priority, self._arrived[draining])}

    def take(self, digest: bytes, num_arrived: int) -> int:
        if not digest:
            return NO_SLOT
        if digest not in self._held:
            slot = next((slot for slot, last in self._idle.items() if last == digest), next(iter(self._idle)))
            del self._idle[slot]
            self._held[digest], self._arrived[digest] = slot, num_arrived
        self._holders[digest] += 1
        return self._held[digest]

    def release(self, digest: bytes) -> None:
        if not digest:
            return
        self._holders[digest] -= 1
        if not self._holders[digest]:
            del self._holders[digest], self._arrived[digest]
            self._idle[self._held.pop(digest)] = digest
