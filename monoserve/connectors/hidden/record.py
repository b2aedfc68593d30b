"""One choice's hidden states, from the pinned pool to their sink."""

import asyncio
from collections.abc import Callable, Sequence

from torch import Tensor

from monoserve.connectors.hidden.sinks import Bytes, Sink
from monoserve.connectors.hidden.writers import Writers
from monoserve.scheduler.hidden_ring import HiddenSpan


class Record:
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
        if not self._is_open:  # a step that was in flight when it ended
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
        """The task gives None if the record has failed or been discarded."""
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
