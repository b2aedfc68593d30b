"""One caller's requests, as that caller reads them."""

from collections.abc import Callable

from monoserve.core.outputs import Delta, FinishReason
from monoserve.engine.delivery import Mailbox
from monoserve.scheduler.sequence import Sequence
from monoserve.text.transcript import Transcript

GROWTH_STEP = 64  # tokens


class Generation:
    """Yields lists of (index of the request, delta) until every request has finished or been stopped."""

    def __init__(
        self, sequences: list[Sequence], names: tuple[str, ...], end: Callable[[Sequence, FinishReason], None]
    ) -> None:
        self.sequences = sequences
        self.names = names  # by which an operator may abort it; they need not be unique
        self.mailbox = Mailbox()
        self.weight_versions: list[str] = []  # behind the deltas yielded so far, oldest first
        self.is_fetching = False  # a connector may yet fail it, before its first token
        # Gets the latest token whenever an output has grown by another GROWTH_STEP, whether or not that has been read.
        # If it raises Busy or InvalidRequest, the generation fails with that.
        self.on_growth: Callable[[int], None] | None = None
        self._open = dict(enumerate(sequences))
        self._end = end

    @property
    def has_begun(self) -> bool:
        return any(sequence.num_cached is not None for sequence in self.sequences)

    @property
    def is_over(self) -> bool:
        return not self._open

    def transcribe(self, deltas: list[tuple[int, Delta]], transcripts: list[Transcript]) -> list[int]:
        """Stops the requests whose text reaches a stop string. Returns those that have something new."""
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
        return [(index, self._catch_up(index, deltas)) for index, deltas in posted.items() if index in self._open]

    def _catch_up(self, index: int, posted: list[Delta]) -> Delta:
        """All that a request has gained, as one delta. Not all were posted, so the tokens are the sequence's."""
        sequence, first, last = self.sequences[index], posted[0], posted[-1]
        tokens, sequence.num_read = tuple(sequence.output[sequence.num_read :]), len(sequence.output)
        logprobs = tuple([entry for delta in posted for entry in delta.logprobs]) if first.logprobs else ()
        if last.finish_reason:
            del self._open[index]
        return Delta(tokens, logprobs, last.finish_reason, last.num_cached, first.prompt_logprobs)
