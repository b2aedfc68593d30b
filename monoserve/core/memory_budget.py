"""One thread-safe budget, in bytes, for the host memory that open requests hold.

Not every claim may fill the whole budget. Requests that have not started cannot use the last quarter, so a long queue
does not fail the requests that are generating. Large claims cannot use a further eighth, so they do not shut out small
ones.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from monoserve.core.errors import Abandoned, Busy, InvalidRequest

_LARGE = 256  # a claim is large if the budget has room for fewer than this many of its size


class MemoryBudget:
    def __init__(self, limit: int = sys.maxsize) -> None:
        self.limit = limit
        self.used = 0
        self.transient = 0  # the part of `used` that work on threads gives back soon, whatever any client does
        self.turnover = 0  # the total of all bytes ever released
        self.num_refusals = 0
        # Set by a cache that holds claims. It evicts one unused entry, or returns False if there is none.
        self.evict: Callable[[], bool] = lambda: False
        self._lock = threading.RLock()  # a finaliser may release a claim on a thread that already holds the lock

    def take(self, num_bytes: int, ceiling: int) -> bool:
        while True:
            with self._lock:
                if self.used + num_bytes <= ceiling:
                    self.used += num_bytes
                    return True
            if not self.evict():
                self.num_refusals += 1
                return False

    def count_transient(self, change: int) -> None:
        with self._lock:
            self.transient += change

    def give(self, num_bytes: int) -> None:
        with self._lock:
            self.used -= num_bytes
            self.turnover += num_bytes


class Claim:
    """The share of the budget that one request or one grammar holds. Grow the claim before allocating.

    Only one thread at a time may change its size. A claim without a budget has no limit.
    """

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self.budget = budget or MemoryBudget()
        self.size = 0
        self.has_started = False  # its request has been given to the engine
        self.is_abandoned = False  # its client has disconnected

    def grow(self, num_bytes: int, field: str | None = None) -> None:
        """Raises InvalidRequest, naming `field`, if the claim could never fit, and Busy if it does not fit now."""
        self.check()
        ceiling = self._ceiling(total := self.size + num_bytes)
        if total > ceiling or not self.budget.take(num_bytes, ceiling):
            self.check_fits(num_bytes, field)
            raise Busy(f"the server is busy: open requests fill {self._limit}; try again soon")
        self.size += num_bytes

    def has_room(self, num_bytes: int) -> bool:
        """Returns whether the claim could grow now, without anything being evicted."""
        return self.budget.used + num_bytes <= self._ceiling(self.size + num_bytes)

    def shrink(self, num_bytes: int) -> None:
        self.size -= num_bytes
        self.budget.give(num_bytes)

    def resize(self, num_bytes: int, field: str | None = None) -> None:
        if num_bytes > self.size:
            self.grow(num_bytes - self.size, field)
        else:
            self.shrink(self.size - num_bytes)

    def release(self) -> None:
        self.shrink(self.size)

    @contextmanager
    def borrow(self, num_bytes: int, field: str | None = None) -> Iterator[None]:
        """Grows the claim for the duration of the `with` block."""
        self.grow(num_bytes, field)
        try:
            yield
        finally:
            self.shrink(num_bytes)

    def check(self) -> None:
        """Raises Abandoned if the client has disconnected. Long work on a thread calls this regularly."""
        if self.is_abandoned:
            raise Abandoned

    def check_fits(self, num_bytes: int, field: str | None = None) -> None:
        """Refuses a claim that, with `num_bytes` more, would not fit even on an idle server."""
        total = self.size + num_bytes
        if total > (most := self._ceiling(total)):
            needs = f"this request needs {total:,} bytes, and one may take {most:,}"
            hint = f"ask for less in `{field}`" if field else "send less"
            raise InvalidRequest(f"{needs} of {self._limit}; {hint}", field)

    def _ceiling(self, size: int) -> int:
        """Returns how full the budget may be when this claim has `size` bytes."""
        limit = self.budget.limit
        return limit - (0 if self.has_started else limit // 4) - (limit // 8 if size > limit // _LARGE else 0)

    @property
    def _limit(self) -> str:
        return f"the memory budget of {self.budget.limit / 2**20:,.0f} MiB (--request-memory-bytes)"
