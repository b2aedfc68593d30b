"""Decides when rows are written.

A write takes the GIL from the event loop several times, so a decoding request's rows are gathered first. Hundreds of
such requests go in step, and writing them all at once would leave the GPU idle: they take turns instead.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from monoserve.connectors.hidden.record import Record

_WORTH_A_WRITE = 64  # tokens
_ROUND = 0.3  # each has had its turn by the time this share of the pinned pool has come
_CROWDED = 0.5  # of the pool; beyond it nothing is gathered, since the oldest span holds up the whole ring
_QUIET_S = 0.25  # with no turn for this long, likewise


class Pacer:
    def __init__(self, pool_tokens: int, usage: Callable[[], float]) -> None:
        self._round_tokens, self._usage = _ROUND * pool_tokens, usage
        self._gathering: OrderedDict[Record, None] = OrderedDict()
        self._credit = 0.0  # tokens that have come since the last turn
        self._timer: asyncio.TimerHandle | None = None

    def received(self, record: Record, num_tokens: int) -> None:
        gathering = self._gathering
        if num_tokens >= _WORTH_A_WRITE:
            record.flush()
        else:
            gathering[record] = None
        self._credit += num_tokens
        while gathering and self._credit >= (price := min(self._round_tokens / len(gathering), _WORTH_A_WRITE)):
            self._credit -= price
            self._flush_next()
        if self._usage() > _CROWDED:
            self._flush_all()
        if not gathering:
            self._credit = 0
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_QUIET_S, self._flush_all)

    def _flush_all(self) -> None:
        while self._gathering:
            self._flush_next()

    def _flush_next(self) -> None:
        self._gathering.popitem(last=False)[0].flush()
        if self._timer:
            self._timer.cancel()
            self._timer = None
