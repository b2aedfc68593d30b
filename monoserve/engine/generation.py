"""One caller's requests, as that caller reads them.

Tokens and logprobs stay in their sequences until the caller takes them. So a step costs the same however far behind a
caller is, and the caller then gets all that it has missed as one delta.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from monoserve.core.outputs import Delta, FinishReason
from monoserve.engine.meter import Times
from monoserve.observe.metrics import Histogram
from monoserve.scheduler.sequence import Sequence, State
from monoserve.text.transcript import Transcript

T = TypeVar("T")

GROWTH_STEP = 64  # tokens


class Mailbox:
    """Says which of one caller's requests have output that it has yet to take, and calls its reader."""

    __slots__ = ("_read", "_result", "error", "indices", "waits_since", "weight_versions")

    def __init__(self) -> None:
        self.indices: dict[int, None] = {}
        self.waits_since = 0.0  # on the monotonic clock
        self.weight_versions: list[str] = []  # behind all output so far; the list is replaced, never changed
        self.error: Exception | None = None
        self._read: Callable[[], Any] | None = None
        self._result: asyncio.Future[Any] | None = None

    async def serve(self, read: Callable[[], T | None]) -> T:
        """Has `read` called whenever there is mail, until it raises or returns something other than None.

        The calling task sleeps meanwhile, so `read` runs outside it and must not block.
        """
        if self.error:
            raise self.error
        if self.indices and (result := read()) is not None:
            return result
        self._read, self._result = read, asyncio.get_running_loop().create_future()
        try:
            last: T = await self._result
            return last
        finally:
            self._read = self._result = None

    async def until_filled(self) -> None:
        """Waits for mail or an error, but takes nothing."""
        await self.serve(lambda: True)

    def call_reader(self) -> bool:
        """Returns whether that woke the reader's task. A reader that is busy finds its mail when it comes back."""
        if not (self._read and self._result and self.indices) or self._result.done():
            return False
        try:
            if (result := self._read()) is None:
                return False
            self._result.set_result(result)
        except Exception as error:
            self._wake_with(error)
        return True

    def clear(self) -> float:
        """Returns the time, from which the reader waits anew."""
        self.indices.clear()
        self.waits_since = time.monotonic()
        return self.waits_since

    def fail(self, error: Exception) -> None:
        self.error = error
        self._wake_with(error)

    def _wake_with(self, error: Exception) -> None:
        if self._result and not self._result.done():
            self._result.set_exception(error)


@dataclass(slots=True)
class Subscription:
    """Where news of one sequence goes, and how far its caller has read."""

    mailbox: Mailbox
    index: int  # of the sequence in its generation
    output: list[int]  # the sequence's
    chunk_gaps: Histogram | None
    is_timely: bool  # each token is posted; if not, only each GROWTH_STEP and the end are
    wants_token: bool  # it is timely, and has read what was posted
    next_growth: int = GROWTH_STEP  # a length of the output
    weight_version: str | None = None  # behind the latest token
    finish_reason: FinishReason | None = None
    num_read: int = 0  # tokens of the output
    read_at: float = 0  # on the monotonic clock

    @property
    def num_unread(self) -> int:
        return len(self.output) - self.num_read

    def take_tokens(self, now: float) -> list[int]:
        tokens = self.output[self.num_read :]
        if self.num_read and tokens and self.chunk_gaps:
            self.chunk_gaps.observe(now - self.read_at)
        self.num_read, self.read_at, self.wants_token = len(self.output), now, self.is_timely
        return tokens


class Generation:
    """Yields lists of (index of the request, delta) until every request has finished or been stopped."""

    def __init__(
        self,
        sequences: list[Sequence],
        names: tuple[str, ...],
        times: list[Times],
        end: Callable[[Sequence, FinishReason], None],
        chunk_gaps: Histogram | None,
    ) -> None:
        """A stream has `chunk_gaps`, which gets the time between each two deltas of a request, as they are taken."""
        self.sequences = sequences
        self.names = names  # by which an operator may abort it; they need not be unique
        self.mailbox = Mailbox()
        # Only a stream, and a text that may reach a stop string, must be read as the tokens come.
        is_timely = chunk_gaps is not None or bool(sequences[0].request.params.stop)
        self.subscriptions = [
            Subscription(self.mailbox, index, sequence.output, chunk_gaps, is_timely, wants_token=is_timely)
            for index, sequence in enumerate(sequences)
        ]
        self.weight_versions: list[str] = []  # behind the deltas taken so far, oldest first
        self.is_fetching = False  # a connector may yet fail it, before its first token
        # Gets the latest token whenever an output has grown by another GROWTH_STEP, whether or not that has been read.
        # If it raises Busy or InvalidRequest, the generation fails with that.
        self.on_growth: Callable[[int], None] | None = None
        self._open = set(range(len(sequences)))
        self._times = times
        self._end = end

    @property
    def times(self) -> Times:
        """The times so far of all its requests together. They can still be read after the generation has ended."""
        return Times.spanning(self._times)

    @property
    def has_begun(self) -> bool:
        return any(sequence.has_begun for sequence in self.sequences)

    @property
    def has_ended(self) -> bool:
        """Whether no step will add to it. It `is_over` once its caller has taken everything."""
        return all(sequence.state is State.DONE for sequence in self.sequences)

    @property
    def is_over(self) -> bool:
        return not self._open

    def take(self) -> list[tuple[int, Delta]]:
        """Empties the mailbox, and returns all that each of its requests has gained as one delta."""
        indices, deltas = [index for index in self.mailbox.indices if index in self._open], []
        now, self.weight_versions = self.mailbox.clear(), self.mailbox.weight_versions
        for index in indices:
            sequence, subscription = self.sequences[index], self.subscriptions[index]
            start, reason = subscription.num_read, subscription.finish_reason
            tokens, logprobs = subscription.take_tokens(now), sequence.logprobs[start:]
            if reason:
                self._open.remove(index)
            # A request that ends before its prompt is computed has only some of the prompt's logprobs.
            prompt_logprobs = sequence.prompt_logprobs if not start and (tokens or reason == "length") else ()
            deltas.append((index, Delta(tokens, logprobs, reason, sequence.num_cached or 0, prompt_logprobs)))
        return deltas

    def transcribe(self, deltas: list[tuple[int, Delta]], transcripts: list[Transcript]) -> list[int]:
        """Stops the requests whose text reaches a stop string. Returns the requests that have something new."""
        changed = []
        for index, delta in deltas:
            transcript = transcripts[index]
            transcript.add(delta)
            changed.append(index)
            if transcript.finish_reason:
                self._open.discard(index)
                self._end(self.sequences[index], transcript.finish_reason)
        return changed

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[tuple[int, Delta]]:
        if not self._open:
            raise StopAsyncIteration
        return await self.mailbox.serve(self.take)
