"""Carries deltas from a commit to their readers without delaying the next launch.

asyncio runs every woken task before it looks at the engine again, and writing a chunk to each of a few hundred streams
takes longer than a small model's step. So readers are woken a few at a time. One that is not reached before the next
commit gets both steps' tokens at once. If the host cannot keep up with the device, readers would never be reached, so
the engine gives way to one that is overdue.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterator

from monoserve.core.outputs import Delta
from monoserve.device.streams import Event
from monoserve.engine.generation import GROWTH_STEP, Generation, Mailbox, Subscription
from monoserve.observe.labels import label
from monoserve.scheduler.sequence import Sequence

_TURN_SECONDS = 200e-6  # for readers, between two looks at the engine and the sockets
_OVERDUE_SECONDS = 0.1


class Subscribers:
    """The open generations, and which of them reads each sequence."""

    def __init__(self) -> None:
        self._generations: dict[Mailbox, Generation] = {}
        self._subscriptions: dict[Sequence, Subscription] = {}
        self._flusher = Flusher()

    def __iter__(self) -> Iterator[Generation]:
        return iter(self._generations.values())

    def add(self, generation: Generation) -> None:
        self._generations[generation.mailbox] = generation
        self._subscriptions.update(zip(generation.sequences, generation.subscriptions, strict=True))

    def remove(self, generation: Generation) -> None:
        del self._generations[generation.mailbox]
        for sequence in generation.sequences:
            del self._subscriptions[sequence]

    def of(self, sequence: Sequence) -> Generation | None:
        subscription = self._subscriptions.get(sequence)
        return self._generations[subscription.mailbox] if subscription else None

    def deliver(self, deltas: list[tuple[Sequence, Delta]], weight_version: str) -> list[Sequence]:
        """Posts the deltas. Returns the unfinished sequences whose output has passed a multiple of GROWTH_STEP."""
        grown, subscriptions = [], self._subscriptions
        for sequence, delta in deltas:
            length, subscription = len(sequence.output), subscriptions[sequence]
            num_earlier = length - len(delta.tokens)
            if length - length % GROWTH_STEP > num_earlier and not delta.finish_reason:
                grown.append(sequence)
            is_behind = subscription.num_read < num_earlier and subscription.weight_version == weight_version
            # Readers fall behind when the host is busy. One that is due to wake finds bare tokens in the sequence.
            if not is_behind or delta.finish_reason or delta.logprobs:
                mailbox = subscription.mailbox
                mailbox.deltas.append((subscription.index, delta))
                if not (versions := mailbox.weight_versions) or (delta.tokens and versions[-1] != weight_version):
                    mailbox.weight_versions = [*versions, weight_version]
                subscription.weight_version = weight_version
                self._flusher.post(mailbox, urgent=not num_earlier or delta.finish_reason is not None)
        return grown

    async def give_way_until(self, landed: Event) -> None:
        """Lets readers run while the device does, and for longer only if one is overdue."""
        await asyncio.sleep(0)  # when the device is ahead of the host, nothing else would yield
        # A busy event loop keeps the GIL from the thread that waits for the device, so look between the readers' turns.
        while self._flusher.busy and (self._flusher.overdue or not landed.done()):  # noqa: ASYNC110
            await asyncio.sleep(0)

    async def give_way_if_urgent(self) -> None:
        """Lets a first or last token go out before the next launch if that is quick. The device has a step queued."""
        if self._flusher.is_urgent_and_brief:
            while self._flusher.busy:  # noqa: ASYNC110
                await asyncio.sleep(0)


class Flusher:
    """Wakes the readers that have mail, a few in each turn of the event loop. First and last tokens go first."""

    def __init__(self) -> None:
        # Each queue has its readers in the order of their mail, with the time at which that came.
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
        """True if a reader is urgent, and one turn serves all who wait."""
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
