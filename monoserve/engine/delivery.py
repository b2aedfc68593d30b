"""Carries deltas from a commit to their readers without delaying the next launch.

asyncio runs every woken task before it looks at the engine again, and writing a chunk to each of a few hundred streams
takes longer than a small model's step. So readers are woken a few at a time. One that is not reached before the next
commit gets both steps' tokens at once. If the host cannot keep up with the device, readers would never be reached, so
the engine gives way to one that is overdue.
"""

import asyncio
import time
from collections import OrderedDict

from monoserve.core.outputs import Delta
from monoserve.observe.labels import label

_TURN_SECONDS = 200e-6  # for readers, between two looks at the engine and the sockets
_OVERDUE_SECONDS = 0.1


class Mailbox:
    """The deltas that one reader has yet to take, each with its choice's index."""

    def __init__(self) -> None:
        self.deltas: list[tuple[int, Delta]] = []
        self.weight_versions: list[str] = []  # behind all deltas so far; the list is replaced, never changed
        self.error: Exception | None = None
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wake()

    async def until_filled(self) -> None:
        """Takes nothing."""
        await self._woken.wait()
        if self.error:
            raise self.error

    async def take(self) -> list[tuple[int, Delta]]:
        while True:
            await self._woken.wait()
            self._woken.clear()
            if self.error:
                raise self.error
            if self.deltas:
                deltas, self.deltas = self.deltas, []
                return deltas


class Courier:
    def __init__(self) -> None:
        # Each has its readers in order of arrival, with the time of that.
        self._urgent: OrderedDict[Mailbox, float] = OrderedDict()
        self._ordinary: OrderedDict[Mailbox, float] = OrderedDict()
        self._seconds_per_reader = 25e-6
        self.busy = False

    @property
    def overdue(self) -> bool:
        due = time.monotonic() - _OVERDUE_SECONDS
        return any(next(iter(queue.values())) < due for queue in (self._urgent, self._ordinary) if queue)

    @property
    def is_urgent_and_brief(self) -> bool:
        """A reader is urgent, and one turn serves all who wait."""
        return bool(self._urgent) and len(self._urgent) + len(self._ordinary) <= self._readers_per_turn

    @property
    def _readers_per_turn(self) -> int:
        return max(1, int(_TURN_SECONDS / self._seconds_per_reader))

    def post(self, mailbox: Mailbox, urgent: bool) -> None:
        if mailbox not in self._urgent:
            if urgent:
                self._ordinary.pop(mailbox, None)
            (self._urgent if urgent else self._ordinary).setdefault(mailbox, time.monotonic())
        if not self.busy:
            self.busy = True
            asyncio.get_running_loop().call_soon(self._wake_some)

    def _wake_some(self) -> None:
        # Callbacks run in the order they were scheduled, so these two bracket exactly the readers woken between them.
        loop, started = asyncio.get_running_loop(), []
        count = min(len(self._urgent) + len(self._ordinary), self._readers_per_turn)
        labelled = label("deliver")

        def begin() -> None:
            labelled.__enter__()
            started.append(time.perf_counter())

        def end() -> None:
            labelled.__exit__(None, None, None)
            self._end_turn((time.perf_counter() - started[0]) / count)

        loop.call_soon(begin)
        for _ in range(count):
            (self._urgent or self._ordinary).popitem(last=False)[0].wake()
        loop.call_soon(end)

    def _end_turn(self, seconds_per_reader: float) -> None:
        self._seconds_per_reader += (max(seconds_per_reader, 1e-6) - self._seconds_per_reader) / 8
        self.busy = bool(self._urgent or self._ordinary)
        if self.busy:
            self._wake_some()
