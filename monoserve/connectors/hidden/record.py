"""Moves hidden states from the pinned pool to their sinks, and decides when each write happens.

A write takes the GIL from the event loop several times, so a decoding request's rows are gathered first. Hundreds of
such requests advance together, and writing all their rows at once would leave the GPU idle, so they take turns.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor

from monoserve.connectors.hidden.sinks import Bytes, Sink
from monoserve.connectors.hidden.writers import Writers
from monoserve.scheduler.hidden_ring import HiddenSpan

_WORTH_A_WRITE = 64  # tokens
_ROUND = 0.3  # every record has been flushed by the time this share of the pinned pool has arrived
_CROWDED = 0.5  # above this share of the pool nothing is gathered, since the oldest span blocks the whole ring
_QUIET_S = 0.25  # after this long without a flush, all records are flushed


class Record:
    """Holds one choice's spans of hidden states until they have been written to its sink."""

    def __init__(
        self,
        sink: Sink,
        pool: Bytes,
        writers: Writers,
        release: Callable[[HiddenSpan], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._sink, self._pool, self._writers, self._release, self._fail = sink, pool, writers, release, fail
        self._spans: list[HiddenSpan] = []
        self._end = 0  # the position after the last span
        self._turn = asyncio.Lock()
        self._is_open, self._is_dropped, self._is_flushing = True, False, False

    def add(self, span: HiddenSpan) -> None:
        if not self._is_open:  # the span is from a step that was in flight when the record closed
            self._release(span)
            return
        if not span.position:  # new weights make a prompt begin again
            self._release_all(self._take())
        assert span.position in (0, self._end)
        self._spans.append(span)
        self._end = span.position + span.num_tokens

    def flush(self) -> None:
        if self._spans and not self._is_flushing:
            self._is_flushing = True
            self._writers.spawn(self._flush())

    def finish(self, tokens: Sequence[int]) -> asyncio.Task[str | Tensor | None]:
        """Completes the sink. The task gives its path or tensor, or None if the record failed or was discarded."""
        assert self._is_dropped or self._end >= len(tokens)
        self._is_open = False
        self.flush()
        return self._writers.spawn(self._finish(tokens))

    def discard(self) -> None:
        if not self._is_dropped:
            self._is_open, self._is_dropped = False, True
            self._release_all(self._take())
            if self._end:
                self._writers.spawn(self._discard())

    async def _flush(self) -> None:
        async with self._turn:
            self._is_flushing = False
            if spans := self._take():
                pieces = [self._pool[span.place] for span in spans]
                await self._try(lambda: self._sink.write(spans[0].position, pieces))
                self._release_all(spans)

    async def _finish(self, tokens: Sequence[int]) -> str | Tensor | None:
        async with self._turn:
            return None if self._is_dropped else await self._try(lambda: self._sink.finish(tokens))

    async def _discard(self) -> None:
        async with self._turn:
            await self._writers.run(self._sink.discard)

    async def _try(self, work: Callable[[], str | Tensor | None]) -> str | Tensor | None:
        try:
            return await self._writers.run(work)
        except Exception as error:
            self._fail(error)
            return None

    def _take(self) -> list[HiddenSpan]:
        spans, self._spans = self._spans, []
        return spans

    def _release_all(self, spans: list[HiddenSpan]) -> None:
        for span in spans:
            self._release(span)


class FlushScheduler:
    """Flushes records that receive few tokens at a time in turns, the longest-waiting first."""

    def __init__(self, pool_tokens: int, usage: Callable[[], float]) -> None:
        self._round_tokens, self._usage = _ROUND * pool_tokens, usage
        self._gathering: OrderedDict[Record, None] = OrderedDict()
        self._credit = 0.0  # tokens that have arrived since the last flush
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
