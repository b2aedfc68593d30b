"""The device's slots for adapters. A sequence holds its adapter's slot for as long as it has a row.

Adapters are named by their digests. The base model has an empty digest, and needs no slot.
"""

import math
from collections import Counter, OrderedDict

from monoserve.core.plan import NO_SLOT


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._held: dict[bytes, int] = {}  # the oldest first
        self._arrived: dict[bytes, int] = {}  # how many sequences had arrived when each adapter took its slot
        self._holders = Counter[bytes]()
        # Each idle slot's last adapter, which needs no new copy if it comes back. The first slot is taken next.
        self._idle = OrderedDict.fromkeys(range(count), b"")

    def has_room_for(self, digest: bytes) -> bool:
        return not digest or digest in self._held or bool(self._idle)

    def may_overtake(self, priority: int) -> dict[bytes, tuple[float, int]]:
        """Returns the adapters whose sequences may pass one that waits for a slot, each with a limit in the order.

        One adapter drains, so that its slot comes free. It still serves the sequences that had arrived when it took
        the slot, or two adapters that alternate in the queue would run one sequence at a time.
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
