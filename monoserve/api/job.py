"""What all generating routes share: from a body to requests for the engine, and the frame of the reply."""

import dataclasses
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeVar

from monoserve.api.encoding import Json, event
from monoserve.api.forms import content_source
from monoserve.api.logprobs import LogprobsWriter
from monoserve.api.service import Service
from monoserve.api.wire import GenerationBody, StreamOptions
from monoserve.connectors.nixl.params import first_leg_sampling
from monoserve.connectors.protocol import Exchange
from monoserve.core.errors import InvalidRequest
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.text.grammars.compiler import GrammarText
from monoserve.text.transcript import Segment, Transcript

T = TypeVar("T")

REQUEST_ID = re.compile(r"[ -~]{1,256}")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} & set(GenerationBody.__struct_fields__)
_SAMPLING_FIELDS.remove("structured_outputs")
_DONE = b"data: [DONE]\n\n"


@contextmanager
def in_words(words: Mapping[str, str]) -> Iterator[None]:
    """Has refusals name fields as the client did."""
    try:
        yield
    except InvalidRequest as error:
        if not error.field or error.field not in words:
            raise
        raise InvalidRequest(str(error).replace(error.field, words[error.field], 1), words[error.field]) from None


class Job(ABC):
    """One HTTP request's work. A subclass gives the spelling of its route."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str]
    default_max_tokens: ClassVar[int | None]
    own_words: Mapping[str, str] = {}  # fields that this route spells otherwise; set it before this __init__ runs
    markers: frozenset[int] = frozenset()  # special tokens that the text keeps
    starts_text = False  # whether a reply is a text of its own, and not the rest of the prompt's

    def __init__(self, service: Service, body: GenerationBody, headers: Mapping[str, str], given: Json) -> None:
        """`given` has the sampling fields that this route spells in its own way."""
        with in_words(self.own_words):
            self._read(service, body, headers, given)

    def _read(self, service: Service, body: GenerationBody, headers: Mapping[str, str], given: Json) -> None:
        if body.stream_options and not body.stream:
            raise InvalidRequest("stream_options needs stream: true", "stream_options")
        if body.prompt_logprobs and body.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed; drop `stream`", "prompt_logprobs")
        self.body = body
        self.model = service.model
        self.adapter = service.adapter_for(body.model)
        self.params = self._sampling_params(given)
        self.logprobs = LogprobsWriter(self.model.tokenizer, body.return_tokens_as_token_ids)
        self.request_id = headers.get("X-Request-Id") or body.request_id or uuid.uuid4().hex
        if not REQUEST_ID.fullmatch(self.request_id):
            raise InvalidRequest("a request id must be at most 256 printable ASCII characters", "request_id")
        self.envelope: Json = {
            "id": f"{self.id_prefix}-{self.request_id}",
            "object": self.chunk_object if body.stream else self.reply_object,
            "created": int(time.time()),
            "model": body.model or service.names[0],
        }
        priority = headers.get("X-Vllm-Priority")
        if priority is not None and not _INTEGER.fullmatch(priority):
            raise InvalidRequest("the X-Vllm-Priority header must be an integer", "priority")
        self.priority = body.priority if priority is None else int(priority)
        # Tuples, which the collector does not walk: it would stop all streams to do so for a long queue.
        self.prompts = [tuple(self.truncate(prompt)) for prompt in self.tokenize()]

    def admit(self) -> Self:
        """Checks it against the model. It is then ready to run, once any grammar has compiled."""
        body, engine = self.body, self.model.engine
        with in_words(self.own_words):
            self.requests: list[Request] = engine.admission.admit(
                self.prompts,
                self.params,
                priority=self.priority,
                cache_salt=body.cache_salt,
                adapter=self.adapter,
                field=self.prompt_field,
            )
            self.grammar = self.make_grammar()
        self.exchange = Exchange(body.kv_transfer_params, body.stream)
        engine.connections.check(self.exchange, len(self.requests) // self.params.n)
        self.transcripts = [
            Transcript(self.model.tokenizer, request, self.markers, self.starts_text) for request in self.requests
        ]
        return self

    def make_grammar(self) -> GrammarText | None:
        source, field = content_source(self.body, self.model.compact_json)
        return GrammarText.of([source], field) if source else None

    @abstractmethod
    def tokenize(self) -> Sequence[Sequence[int]]:
        """The prompts."""

    @abstractmethod
    def chunks(self, index: int) -> list[Json]:
        """The events of a stream for what is new in one choice, without the envelope."""

    @abstractmethod
    def choices(self) -> Json:
        """The plain reply, without the envelope and the usage."""

    def reply(self, extra: Json) -> Json:
        """`extra` is what connectors add."""
        return self.envelope | self.choices() | {"usage": self.usage()} | extra

    def stream_start(self) -> bytes:
        return b""

    def stream_news(self, changed: list[int], extra: Json) -> bytes:
        chunks, usage = [chunk for index in changed for chunk in self.chunks(index)], dict[str, Any]()
        chunks[-1] |= extra
        if (options := self.body.stream_options) and options.include_usage:
            usage["usage"] = self.usage() if options.continuous_usage_stats else None
        return b"".join(event(self.envelope | chunk | usage) for chunk in chunks)

    def stream_end(self) -> bytes:
        if (self.body.stream_options or StreamOptions()).include_usage:
            return event(self.envelope | {"choices": [], "usage": self.usage()}) + _DONE
        return _DONE

    def stream_failure(self, error_body: Json) -> bytes:
        return event(error_body) + _DONE

    def choice(self, index: int, segment: Segment, content: Json, logprobs: Json | None) -> Json:
        choice = {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": segment.finish_reason,
            "stop_reason": segment.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = segment.ids
        return choice

    def note_versions(self, versions: list[str]) -> None:
        """Of the weights that the tokens so far came from."""
        self.envelope["weight_version"] = versions[-1]
        if len(versions) > 1:
            self.envelope["weight_versions"] = versions

    def about_prompt(self, index: int) -> Json:
        """What was asked for about a choice's prompt."""
        prompt, about = self.requests[index].prompt, dict[str, Any]()
        if self.body.return_token_ids:
            about["prompt_token_ids"] = prompt
        if (count := self.body.prompt_logprobs) is not None:
            transcript = self.transcripts[index]
            about["prompt_logprobs"] = (
                self.logprobs.for_prompt(prompt, transcript.prompt_logprobs, count)
                if transcript.is_prompt_scored
                else None
            )
        return about

    def usage(self) -> Json:
        n = self.params.n  # a prompt counts once, however many choices it has
        prompt = sum(len(request.prompt) for request in self.requests[::n])
        completion = sum(transcript.num_tokens for transcript in self.transcripts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(first.num_cached for first in self.transcripts[::n])},
        }

    def _sampling_params(self, given: Json) -> SamplingParams:
        body = self.body
        if not all(_INTEGER.fullmatch(key) for key in body.logit_bias):
            raise InvalidRequest("logit_bias keys must be token ids; /tokenize gives them", "logit_bias")
        fields = {name: getattr(body, name) for name in _SAMPLING_FIELDS}
        fields["logit_bias"] = {int(key): bias for key, bias in body.logit_bias.items()}
        fields["stop"] = tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop))
        fields |= first_leg_sampling(body.kv_transfer_params, body.seed, body.min_tokens)
        present = {name: value for name, value in [*fields.items(), *given.items()] if value is not None}
        return self.model.generation_config.sampling_params(present, self.default_max_tokens, self.model.max_model_len)

    def truncate(self, prompt: Sequence[T]) -> Sequence[T]:
        keep = self.body.truncate_prompt_tokens
        if keep is None:
            return prompt
        if keep == -1:
            wanted = 1 if self.params.max_tokens is None else self.params.max_tokens
            keep = max(self.model.max_model_len - wanted, 1)
        return prompt[:keep] if self.body.truncation_side == "right" else prompt[max(len(prompt) - keep, 0) :]
