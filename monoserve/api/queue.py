"""The limit on choices that wait or run at once, so that an overloaded server refuses quickly and does not grow."""

from typing import Self

from monoserve.core.errors import Busy, InvalidRequest
from monoserve.observe.metrics import Metrics


class Queue:
    """Counts the choices that wait or run, so that an overloaded server refuses requests quickly instead of growing.

    Only the event loop's thread may use it.
    """

    def __init__(self, limit: int, metrics: Metrics) -> None:
        self.limit = limit
        self.metrics = metrics
        self.length = 0


class Place:
    """One request's share of the queue. It starts empty, and is released when the `with` block ends."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.length -= self.size

    def grow(self, size: int) -> None:
        """Grows the reservation to `size` choices in total."""
        queue = self._queue
        limit = f"{queue.limit} (--max-num-queued-reqs)"
        if size > queue.limit:
            raise InvalidRequest(f"{size} choices are over this server's limit of {limit}; split the request", "n")
        if queue.length + size - self.size > queue.limit:
            queue.metrics.queue_refusals += 1
            raise Busy(f"the server is busy: the choices that wait or run would be over {limit}; try again soon")
        queue.length += size - self.size
        self.size = size
