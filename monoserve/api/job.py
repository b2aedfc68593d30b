"""The way down, shared by completions and chat: from a body and its prompts to requests for the engine."""

import dataclasses
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from monoserve.api.logprobs import LogprobsWriter
from monoserve.api.service import Service
from monoserve.api.wire import GenerationBody
from monoserve.connectors.nixl.params import first_leg_sampling
from monoserve.connectors.protocol import Exchange
from monoserve.core.errors import InvalidRequest
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.text.transcript import Segment, Transcript

Json = dict[str, Any]
T = TypeVar("T")

_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} & set(GenerationBody.__struct_fields__)


class Job(ABC):
    """One HTTP request's work. A subclass gives the spelling of its route."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str]
    default_max_tokens: ClassVar[int | None]

    def __init__(self, service: Service, body: GenerationBody, headers: Mapping[str, str], given: Json) -> None:
        """`given` has the sampling fields that this route spells in its own way."""
        if body.stream_options and not body.stream:
            raise InvalidRequest("stream_options needs stream: true", "stream_options")
        if body.prompt_logprobs and body.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed; drop `stream`", "prompt_logprobs")
        self.body = body
        self.model = service.model
        self.params = self._sampling_params(given)
        self.logprobs = LogprobsWriter(self.model.tokenizer, body.return_tokens_as_token_ids)
        self.request_id = headers.get("X-Request-Id") or body.request_id or uuid.uuid4().hex
        if not re.fullmatch(r"[ -~]{1,256}", self.request_id):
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
        self.prompts = [self.truncate(prompt) for prompt in self.tokenize()]

    def admit(self) -> Self:
        """Checks it against the model, and makes it ready to run."""
        body = self.body
        self.requests: list[Request] = self.model.engine.admission.admit(
            self.prompts, self.params, priority=self.priority, cache_salt=body.cache_salt, field=self.prompt_field
        )
        self.exchange = Exchange(body.kv_transfer_params, body.stream)
        self.model.engine.connections.check(self.exchange, len(self.requests) // self.params.n)
        self.transcripts = [Transcript(self.model.tokenizer, request) for request in self.requests]
        return self

    @abstractmethod
    def tokenize(self) -> list[list[int]]:
        """The prompts."""

    @abstractmethod
    def chunks(self, index: int, segment: Segment) -> list[Json]:
        """The events of a stream for one segment of one choice, without the envelope."""

    @abstractmethod
    def reply(self, segments: list[Segment]) -> Json:
        """The plain reply, from each choice's one segment, without the envelope and the usage."""

    def choice(self, index: int, segment: Segment, content: Json, logprobs: Json | None) -> Json:
        choice = {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": segment.finish_reason,
            "stop_reason": segment.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in segment.tokens]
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

    def truncate(self, prompt: list[T]) -> list[T]:
        keep = self.body.truncate_prompt_tokens
        if keep is None:
            return prompt
        if keep == -1:
            wanted = 1 if self.params.max_tokens is None else self.params.max_tokens
            keep = max(self.model.max_model_len - wanted, 1)
        return prompt[:keep] if self.body.truncation_side == "right" else prompt[max(len(prompt) - keep, 0) :]
