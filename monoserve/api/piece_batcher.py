"""Tokenises the prompts of many requests in one call, on one thread, and leaves their pieces in the piece cache.

A busy server's event loop has no time to spare, and tokenising is most of the work on a short request. But a thread for
each request costs the loop more than it saves, because the GIL changes hands each time. A batch pays for that once.
"""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from monoserve.core.errors import Busy, InvalidRequest
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.core.piece_cache import PieceCache
from monoserve.text.encoder import Encoder, PromptLimits

_MAX_CHARACTERS = 2**15  # in a batch


class _Order(NamedTuple):
    pieces: list[str]
    size: int
    cache: PieceCache
    done: "asyncio.Future[None]"


class PieceBatcher:
    """Only the event loop's thread may use it. No request waits for a batch to fill: one starts when the last ends."""

    def __init__(self, encoder: Encoder, budget: MemoryBudget) -> None:
        self._encoder, self._limits = encoder, PromptLimits(claim=Claim(budget))
        self._thread = ThreadPoolExecutor(1, "pieces")
        self._waiting: deque[_Order] = deque()
        self._is_running = False

    async def cache(self, text: str, limits: PromptLimits, cache: PieceCache) -> bool:
        """Puts the pieces of a text into `cache`. Returns False, and does nothing, if no batch can take it."""
        if len(text) > _MAX_CHARACTERS or (pieces := self._encoder.uncached(text, limits, cache)) is None:
            return False
        if pieces:
            loop = asyncio.get_running_loop()
            self._waiting.append(order := _Order(pieces, sum(map(len, pieces)), cache, loop.create_future()))
            if not self._is_running:
                self._is_running = True
                loop.call_soon(self._start)  # so that the other requests of this iteration can join
            await order.done
        return True

    def _start(self) -> None:
        batch, size = list[_Order](), 0
        while self._waiting and (not batch or size + self._waiting[0].size <= _MAX_CHARACTERS):
            if not (order := self._waiting.popleft()).done.cancelled():
                batch.append(order)
                size += order.size
        self._is_running = bool(batch)
        if batch:
            encoding = asyncio.get_running_loop().run_in_executor(self._thread, self._encode, batch)
            encoding.add_done_callback(partial(self._finish, batch))

    def _encode(self, batch: list[_Order]) -> None:
        # After a failure, each request tokenises its own text, and so only the one at fault is refused.
        with suppress(InvalidRequest, Busy):
            wanted = [(order.cache, piece) for order in batch for piece in order.pieces]
            encoded = self._encoder.together([piece for _, piece in wanted], self._limits)
            for (cache, piece), tokens in zip(wanted, encoded, strict=True):
                cache.put(piece, tokens)

    def _finish(self, batch: list[_Order], _: object) -> None:
        for order in batch:
            if not order.done.cancelled():
                order.done.set_result(None)
        self._start()
