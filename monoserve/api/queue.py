"""The limit on choices that wait or run at once, so that an overloaded server refuses quickly and does not grow."""

from collections.abc import Iterator
from contextlib import contextmanager

from monoserve.core.errors import Busy, InvalidRequest
from monoserve.observe.metrics import Metrics


class Queue:
    """For the event loop's thread only."""

    def __init__(self, limit: int, metrics: Metrics) -> None:
        self.limit = limit
        self.metrics = metrics
        self.length = 0

    @contextmanager
    def place(self) -> Iterator["Place"]:
        """Holds room for one request, which counts as one choice until more is known."""
        place = Place(self)
        place.grow(1)
        try:
            yield place
        finally:
            self.length -= place.size


class Place:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.size = 0

    def grow(self, size: int) -> None:
        """To `size` choices in all."""
        queue = self._queue
        limit = f"{queue.limit} (--max-num-queued-reqs)"
        if size > queue.limit:
            raise InvalidRequest(f"{size} choices are over this server's limit of {limit}; split the request", "n")
        if queue.length + size - self.size > queue.limit:
            queue.metrics.queue_refusals += 1
            raise Busy(f"the server is busy: the choices that wait or run would be over {limit}; try again soon")
        queue.length += size - self.size
        self.size = size
