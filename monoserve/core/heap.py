"""Keeps the heap small and its pauses short, by deciding when to return freed memory and when to collect garbage."""

import ctypes
import gc
import itertools
import resource
import time
from pathlib import Path

from monoserve.core.memory_budget import MemoryBudget

_SLACK_BYTES = 2**27
_MAX_DELAY_S = 600
# Every stream waits for a collection, so the young objects are kept to about a millisecond of work. With fewer
# objects, those that live for one step would trigger a collection in every step. A request has about 130.
_YOUNG_OBJECTS, _YOUNG_REQUESTS = 2500, 20
_ended_requests = itertools.count(1)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def trim_heap() -> None:
    if _malloc_trim:
        _malloc_trim(0)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def pace_collections(budget: MemoryBudget) -> None:
    """Postpones full garbage collections, by up to _MAX_DELAY_S, while open requests hold much memory.

    A full collection stops the server while it walks everything that open requests hold, and requests leave almost no
    reference cycles.
    """
    heavy_since: float | None = None

    def set_thresholds(phase: str, info: dict[str, int]) -> None:
        nonlocal heavy_since
        now, is_heavy = time.monotonic(), budget.used > budget.limit // 32 and info["generation"] < 2
        heavy_since = (heavy_since or now) if is_heavy else None
        # The negative threshold has each collection take both young generations, so that survivors are walked once.
        gc.set_threshold(_YOUNG_OBJECTS, -1, 2**30 if heavy_since and now < heavy_since + _MAX_DELAY_S else 1000)

    gc.freeze()  # a full collection would otherwise walk all of torch
    gc.callbacks.append(set_thresholds)
    gc.collect(0)


def note_ended_request() -> None:
    """Brings the next collection forward after every few requests, if collections are paced.

    Python counts new objects less freed ones. So while new requests replace old ones it collects nothing, and its next
    collection would walk all the open requests at once.
    """
    young, *others = gc.get_threshold()
    if young == _YOUNG_OBJECTS and not next(_ended_requests) % _YOUNG_REQUESTS:
        gc.set_threshold(1, *others)  # the collection sets it back


class Trimmer:
    """Trims the heap when resident memory has grown by more than the budget's claims explain.

    The allocator keeps freed memory for the thread and the size class that first used it. So different kinds of
    request, each within the budget, could together leave several times the budget resident. Trimming more often would
    only make busy threads fault their pages in again.
    """

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._least_unclaimed = self._unclaimed()
        self._checked_at = 0  # the budget's turnover at the last check

    def is_due(self) -> bool:
        """Returns True once each time that enough memory has been released to make a `check` worthwhile."""
        if is_due := self._budget.turnover > self._checked_at + _SLACK_BYTES // 4:
            self._checked_at = self._budget.turnover
        return is_due

    def check(self) -> None:
        """Trims the heap if needed. This blocks, but releases the GIL."""
        self._least_unclaimed = min(self._least_unclaimed, unclaimed := self._unclaimed())
        if unclaimed > self._least_unclaimed + _SLACK_BYTES:
            trim_heap()
            self._least_unclaimed = self._unclaimed()

    def _unclaimed(self) -> int:
        return resident_bytes() - self._budget.used
