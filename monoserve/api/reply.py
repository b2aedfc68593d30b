"""What an API supplies so that `respond` can answer in it: a job's output, spelled as one reply or as events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar, Self

from monoserve.api.encoding import Json
from monoserve.api.errors import openai_error
from monoserve.api.job import Job
from monoserve.core.outputs import Delta

_WORTH_DROPPING_BYTES = 2**16  # a smaller request keeps its input, which saves measuring what would remain
_PARSING_BYTES = 120  # parsing one token for reasoning or calls takes as long as encoding this much JSON

# Returns the encoded events for a stream's next tokens, which are neither its first nor its last.
TokenEncoder = Callable[[list[int]], bytes]


class Reply(ABC):
    """A subclass is made from a caller and a body. It must keep no large part of that body, which is to be freed."""

    names_events: ClassVar[bool] = False
    last_line: ClassVar[bytes] = b""  # ends a stream
    copies: ClassVar[int] = 0  # of the whole reply, which it holds at once
    error_shape = staticmethod(openai_error)

    def __init__(self, job: Job, envelope: Json, repeats_prompt: bool = False) -> None:
        """`envelope` has the fields that are known from the start, such as the `id`."""
        self.job, self.envelope, self.repeats_prompt = job, envelope, repeats_prompt

    def admit(self) -> Self:
        job, claim = self.job, self.job.caller.claim
        with job.naming_fields():
            input_bytes = job.admit(self.repeats_prompt, self.copies)
            self.prepare()
            if input_bytes > _WORTH_DROPPING_BYTES:
                kept_bytes = job.caller.overhead + job.drop_input() + self.kept_bytes()
                claim.resize(claim.size - input_bytes + kept_bytes)
            if job.grammar:
                claim.grow(len(job.grammar.text), job.grammar.field)
        return self

    def prepare(self) -> None:  # noqa: B027
        """Runs once the job has its requests, and before its input is dropped."""

    def kept_bytes(self) -> int:
        """Returns the memory of what this reply keeps from a large body."""
        return 0

    def note_versions(self, versions: list[str]) -> None:
        """Records in the envelope which weight versions produced the tokens so far."""
        self.envelope["weight_version"] = versions[-1]
        if len(versions) > 1:
            self.envelope["weight_versions"] = versions

    @abstractmethod
    def whole(self, extra: Json) -> Json:
        """Returns the reply that is not streamed. `extra` holds the fields that connectors add."""

    def whole_bytes(self) -> int:
        """Estimates the size of that reply, as a measure of the time needed to encode it."""
        num_tokens, footprint = sum(transcript.num_tokens for transcript in self.job.transcripts), self.job.footprint
        return num_tokens * (footprint.token_reply_bytes + _PARSING_BYTES) + footprint.prompt_reply_bytes

    def event_bytes(self, deltas: list[tuple[int, Delta]]) -> int:
        """Estimates the size of the stream events for `deltas`, in the same way as `whole_bytes`."""
        num_tokens, footprint, transcripts = 0, self.job.footprint, self.job.transcripts
        for _, delta in deltas:
            num_tokens += len(delta.tokens)
        size = num_tokens * (footprint.token_reply_bytes + _PARSING_BYTES)
        if footprint.prompt_reply_bytes and any(transcripts[i].num_tokens <= len(d.tokens) for i, d in deltas):
            size += footprint.prompt_reply_bytes
        return size

    def stream_start(self) -> list[Json]:
        return []

    @abstractmethod
    def stream_events(self, changed: list[int], extra: Json) -> Iterable[Json]:
        """Yields the events for the new output of the choices that changed."""

    def stream_end(self) -> list[Json]:
        return []

    def stream_failure(self, error_body: Json) -> Iterable[Json]:
        return [error_body]

    def token_encoder(self) -> TokenEncoder | None:
        """Returns a quicker way to the same events, if there is one. It serves until the weights' version changes.

        It is asked for only if the job has one choice, no stop strings and no logprobs.
        """
        return None
