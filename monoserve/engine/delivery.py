"""Tells readers of their new tokens, in time and without delaying the next launch.

Writing a chunk to each of a few hundred streams takes longer than a small model's step. So readers are called in short
turns while the device works, and one that is not reached before the next commit gets both steps' tokens at once. If the
host cannot keep up with the device, readers would never be reached, so the engine gives way to those that are overdue.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from operator import attrgetter

from monoserve.device.streams import Event
from monoserve.engine.generation import GROWTH_STEP, Generation, Mailbox, Subscription
from monoserve.observe.labels import label
from monoserve.scheduler.effects import Deliver
from monoserve.scheduler.sequence import Sequence

_TURN_SECONDS = 200e-6  # for readers, between two looks at the engine and the sockets
_TASK_SECONDS = 25e-6  # what a turn is charged for waking a task, which runs after it
# A reader is overdue this long after its last chunk, or later if the overdue would take too much of the host's time.
_OVERDUE_SECONDS = 0.01
# A chunk that takes longer than a plain one has many tokens or logprobs, and waiting saves less of that time. So plain
# chunks' time may fill one share of the host's, and all of it a larger share. Past the last limit, waiting is no use.
_PLAIN_SHARE, _WHOLE_SHARE = 1 / 3, 4 / 5
_PLAIN_CHUNK_SECONDS, _MAX_CHUNK_SECONDS = 30e-6, 150e-6
_BY_WAIT = attrgetter("waits_since")


class Subscribers:
    """The open generations, and which of them reads each sequence."""

    def __init__(self) -> None:
        self._generations: dict[Mailbox, Generation] = {}
        self._subscriptions: dict[Sequence, Subscription] = {}
        self.flusher = Flusher()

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

    def deliver(self, news: Deliver, weight_version: str) -> list[Sequence]:
        """Posts the news. Returns the unfinished sequences whose output has passed a multiple of GROWTH_STEP."""
        subscriptions, grown, urgent, ordinary = self._subscriptions, [], [], []
        for sequence in news.sequences:
            subscription = subscriptions[sequence]
            if subscription.weight_version != weight_version:
                subscription.weight_version, mailbox = weight_version, subscription.mailbox
                if mailbox.weight_versions[-1:] != [weight_version]:
                    mailbox.weight_versions = [*mailbox.weight_versions, weight_version]
            if subscription.wants_token:
                subscription.wants_token, mailbox = False, subscription.mailbox
                if not subscription.num_read:
                    urgent.append(mailbox)
                elif not mailbox.indices:
                    ordinary.append(mailbox)
                mailbox.indices[subscription.index] = None
            if len(sequence.output) >= subscription.next_growth and sequence not in news.finished:
                grown.append(sequence)
        for sequence in grown:  # a reply that is not streamed is also read now, so that little is left for its end
            subscription = subscriptions[sequence]
            subscription.next_growth += GROWTH_STEP
            if not (mailbox := subscription.mailbox).indices:
                mailbox.waits_since = time.monotonic()
                ordinary.append(mailbox)
            mailbox.indices[subscription.index] = None
        for sequence, reason in news.finished.items():
            subscription = subscriptions[sequence]
            subscription.finish_reason, mailbox = reason, subscription.mailbox
            mailbox.weight_versions = mailbox.weight_versions or [weight_version]
            mailbox.indices[subscription.index] = None
            urgent.append(mailbox)
        self.flusher.post(urgent, ordinary)
        return grown


class Flusher:
    """Calls the readers that have mail, a few in each iteration of the event loop. First and last tokens go first.

    A mailbox may be queued twice, or emptied while it is queued. Calling the reader of an empty one does nothing.
    """

    def __init__(self) -> None:
        self._urgent: deque[Mailbox] = deque()
        self._ordinary: deque[Mailbox] = deque()  # the one that has waited longest comes first
        self._num_waiting = 0  # just after the latest post, so that a deadline holds still while the queue is served
        self._seconds_per_reader = _TASK_SECONDS
        self._is_scheduled = False
        self._paused_at = 0.0  # when the next turn was scheduled

    def post(self, urgent: list[Mailbox], ordinary: list[Mailbox]) -> None:
        self._urgent.extend(dict.fromkeys(urgent))
        self._ordinary.extend(sorted(ordinary, key=_BY_WAIT))
        self._num_waiting = len(self._ordinary)
        self._schedule()

    async def give_way_until(self, landed: Event) -> None:
        """Lets readers run while the device does, and for longer only if one is overdue."""
        await asyncio.sleep(0)  # when the device is ahead of the host, nothing else would yield
        # A busy event loop keeps the GIL from the thread that waits for the device, so look between the readers' turns.
        while self._is_scheduled and (self._is_overdue(time.monotonic()) or not landed.done()):  # noqa: ASYNC110
            await asyncio.sleep(0)

    async def give_way_if_urgent(self) -> None:
        """Lets a first or last token go out before the next launch if that is quick. The device has a step queued."""
        if self._urgent and (len(self._urgent) + len(self._ordinary)) * _TASK_SECONDS <= _TURN_SECONDS:
            await asyncio.sleep(0)  # for the turn
            await asyncio.sleep(0)  # for the tasks that it wakes

    def _is_overdue(self, now: float) -> bool:
        while self._ordinary and not self._ordinary[0].indices:  # served as urgent, and would hide those behind it
            self._ordinary.popleft()
        if not self._ordinary:
            return False
        each = self._seconds_per_reader
        fair_seconds = self._num_waiting * max(min(each, _PLAIN_CHUNK_SECONDS) / _PLAIN_SHARE, each / _WHOLE_SHARE)
        return now - self._ordinary[0].waits_since > max(_OVERDUE_SECONDS, fair_seconds)

    def _schedule(self) -> None:
        if not self._is_scheduled and (self._urgent or self._ordinary):
            self._is_scheduled, self._paused_at = True, time.monotonic()
            asyncio.get_running_loop().call_soon(self._turn)

    def _turn(self) -> None:
        self._is_scheduled, now = False, time.monotonic()
        is_overdue = self._is_overdue(now)
        with label("deliver"):
            if self._urgent:
                self._call(self._urgent, _TURN_SECONDS)
            if is_overdue:  # a burst of arrivals makes the loop's iterations long, so the overdue's turns grow too
                fair_seconds = (now - self._paused_at) * _PLAIN_SHARE / (1 - _PLAIN_SHARE)
                self._call(self._ordinary, max(_TURN_SECONDS, fair_seconds))
            elif not self._urgent:
                self._call(self._ordinary, _TURN_SECONDS)
        self._schedule()

    def _call(self, queue: deque[Mailbox], seconds: float) -> None:
        """Calls readers for about `seconds`, and at least one."""
        started, count, spent, charged = time.monotonic(), 0, 0.0, 0.0
        while queue and spent <= seconds:
            if queue.popleft().call_reader():
                charged += _TASK_SECONDS
            count, spent = count + 1, time.monotonic() - started + charged
        if count and queue is self._ordinary:
            self._seconds_per_reader += (min(spent / count, _MAX_CHUNK_SECONDS) - self._seconds_per_reader) / 16
