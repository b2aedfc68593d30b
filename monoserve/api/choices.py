"""What the replies of completions and of chat completions share: an envelope, a list of choices, and the usage."""

import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from monoserve.api.encoding import GAP, Json, LazyList, event, in_event
from monoserve.api.job import Job
from monoserve.api.logprobs import LogprobsWriter
from monoserve.api.reply import Reply, TokenEncoder
from monoserve.api.wire import StreamOptions
from monoserve.text.transcript import Segment

_NO_STREAM_OPTIONS = StreamOptions()


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    last_line = b"data: [DONE]\n\n"

    def __init__(self, job: Job, is_echoing: bool = False) -> None:
        options = job.options
        envelope = {
            "id": f"{self.id_prefix}-{job.request_id}",
            "object": self.chunk_object if options.stream else self.whole_object,
            "created": int(time.time()),
            "model": job.model_name,
        }
        super().__init__(job, envelope, is_echoing or options.return_token_ids)
        self.logprobs = LogprobsWriter(job.model.tokenizer, options.return_tokens_as_token_ids)
        self._stream_options = options.stream_options or _NO_STREAM_OPTIONS
        self.no_usage: Json = {"usage": None} if self._stream_options.include_usage else {}  # in all chunks but one

    @abstractmethod
    def chunks(self, index: int) -> list[Json]:
        """Returns the stream chunks for one choice's new output, without the envelope."""

    @abstractmethod
    def choices(self) -> Json:
        """Returns the reply that is not streamed, without the envelope and the usage."""

    def whole(self, extra: Json) -> Json:
        return self.envelope | self.choices() | {"usage": self.usage()} | extra

    def stream_events(self, changed: list[int], extra: Json) -> Iterable[Json]:
        """A choice's events are built only after the previous ones are written."""
        usage = self.no_usage
        for index in changed:
            chunks = self.chunks(index)
            if extra and index == changed[-1]:
                chunks[-1] |= extra
            if usage and self._stream_options.continuous_usage_stats and index in (changed[0], changed[-1]):
                usage = {"usage": self.usage()}  # not recomputed for every choice, because it sums over all choices
            for chunk in chunks:
                yield self.envelope | chunk | usage

    def stream_end(self) -> list[Json]:
        return [self.envelope | {"choices": [], "usage": self.usage()}] if self.no_usage else []

    @property
    def has_only_text(self) -> bool:
        """Whether the chunks in a stream's middle have neither token ids nor counts."""
        return not (self.job.options.return_token_ids or self._stream_options.continuous_usage_stats)

    def text_encoder(self, content: Json) -> TokenEncoder:
        """Returns an encoder for chunks that differ only in their text, whose place in `content` is marked by GAP."""
        transcript, (head, tail) = self.job.transcripts[0], self.around_gap(content)
        return lambda tokens: head + in_event(transcript.pass_through(tokens)) + tail

    def around_gap(self, content: Json) -> list[bytes]:
        """Returns the bytes before and after GAP, in the chunk of the only choice of a stream that goes on."""
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": None, "stop_reason": None}
        return event(self.envelope | {"choices": [choice]} | self.no_usage).split(bytes(GAP))

    def choice(self, index: int, segment: Segment, content: Json, logprobs: Json | None) -> Json:
        choice = {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": segment.finish_reason,
            "stop_reason": segment.stop_reason,
        }
        if self.job.options.return_token_ids:
            choice["token_ids"] = segment.ids
        return choice

    def about_prompt(self, index: int) -> Json:
        """Returns the prompt's token ids and logprobs for a choice, if the request asked for them."""
        job, about = self.job, dict[str, Any]()
        prompt = job.requests[index].prompt
        if job.options.return_token_ids:
            about["prompt_token_ids"] = LazyList(prompt)
        if (count := job.options.prompt_logprobs) is not None:
            transcript = job.transcripts[index]
            about["prompt_logprobs"] = (
                self.logprobs.for_prompt(prompt, transcript.prompt_logprobs, count)
                if transcript.is_prompt_scored
                else None
            )
        return about

    def usage(self) -> Json:
        prompt, cached, output, reasoning = self.job.usage()
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self.job.parsers and self.job.model.reply_format.reasons:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage
