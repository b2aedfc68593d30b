"""One caller's requests, as that caller reads them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from monoserve.core.outputs import Delta, FinishReason
from monoserve.scheduler.sequence import Sequence
from monoserve.text.transcript import Transcript

GROWTH_STEP = 64  # tokens


class Mailbox:
    """The deltas that one caller has yet to take, each with its choice's index."""

    def __init__(self) -> None:
        self.deltas: list[tuple[int, Delta]] = []
        self.weight_versions: list[str] = []  # behind all deltas so far; the list is replaced, never changed
        self.error: Exception | None = None
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wake()

    async def until_filled(self) -> None:
        """Waits for a delta or an error, but takes nothing."""
        await self._woken.wait()
        if self.error:
            raise self.error

    async def take(self) -> list[tuple[int, Delta]]:
        while True:
            await self._woken.wait()
            self._woken.clear()
            if self.error:
                raise self.error
            if self.deltas:
                deltas, self.deltas = self.deltas, []
                return deltas


@dataclass(slots=True)
class Subscription:
    """Where one sequence's tokens go, and how far its caller has read."""

    mailbox: Mailbox
    index: int  # of the sequence in its generation
    num_read: int = 0  # tokens of the output
    weight_version: str = ""  # behind the last delta that was posted


class Generation:
    """Yields lists of (index of the request, delta) until every request has finished or been stopped."""

    def __init__(
        self, sequences: list[Sequence], names: tuple[str, ...], end: Callable[[Sequence, FinishReason], None]
    ) -> None:
        self.sequences = sequences
        self.names = names  # by which an operator may abort it; they need not be unique
        self.mailbox = Mailbox()
        self.subscriptions = [Subscription(self.mailbox, index) for index in range(len(sequences))]
        self.weight_versions: list[str] = []  # behind the deltas yielded so far, oldest first
        self.is_fetching = False  # a connector may yet fail it, before its first token
        # Gets the latest token whenever an output has grown by another GROWTH_STEP, whether or not that has been read.
        # If it raises Busy or InvalidRequest, the generation fails with that.
        self.on_growth: Callable[[int], None] | None = None
        self._open = dict(enumerate(sequences))
        self._end = end

    @property
    def has_begun(self) -> bool:
        return any(sequence.has_begun for sequence in self.sequences)

    @property
    def is_over(self) -> bool:
        return not self._open

    def transcribe(self, deltas: list[tuple[int, Delta]], transcripts: list[Transcript]) -> list[int]:
        """Stops the requests whose text reaches a stop string. Returns the requests that have something new."""
        changed: dict[int, None] = {}
        for index, delta in deltas:
            transcript = transcripts[index]
            if not transcript.finish_reason:
                transcript.add(delta)
                changed[index] = None
                if transcript.finish_reason:
                    self._open.pop(index, None)
                    self._end(self.sequences[index], transcript.finish_reason)
        return list(changed)

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[tuple[int, Delta]]:
        if not self._open:
            raise StopAsyncIteration
        posted: dict[int, list[Delta]] = {}
        for index, delta in await self.mailbox.take():
            posted.setdefault(index, []).append(delta)
        self.weight_versions = self.mailbox.weight_versions
        return [(index, self._merge(index, deltas)) for index, deltas in posted.items() if index in self._open]

    def _merge(self, index: int, posted: list[Delta]) -> Delta:
        """Returns all that a request has gained as one delta. Not all are posted, so the tokens are read here."""
        output, subscription, first, last = (
            self.sequences[index].output,
            self.subscriptions[index],
            posted[0],
            posted[-1],
        )
        tokens, subscription.num_read = tuple(output[subscription.num_read :]), len(output)
        logprobs = tuple([entry for delta in posted for entry in delta.logprobs]) if first.logprobs else ()
        if last.finish_reason:
            del self._open[index]
        return Delta(tokens, logprobs, last.finish_reason, last.num_cached, first.prompt_logprobs)
