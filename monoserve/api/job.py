"""The base of all generating routes: turns a body into engine requests, and builds the common parts of the reply."""

import dataclasses
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Self

from monoserve.api.bodies import unsupported
from monoserve.api.caller import Caller
from monoserve.api.encoding import Json, LazyList, encode
from monoserve.api.footprint import Footprint
from monoserve.api.large_json import parsed_size
from monoserve.api.logprobs import LogprobsWriter
from monoserve.api.reply_spec import content_source
from monoserve.api.wire import GenerationBody, StreamOptions
from monoserve.connectors.nixl.params import prefill_request_sampling
from monoserve.connectors.protocol import Exchange
from monoserve.core.errors import InvalidRequest
from monoserve.core.outputs import Delta
from monoserve.core.piece_cache import PieceCache
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.text.encoder import PromptLimits
from monoserve.text.grammars.compiler import GrammarText
from monoserve.text.transcript import NO_MARKERS, Segment, Transcript

REQUEST_ID = re.compile(r"[ -~]{1,256}")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} & set(GenerationBody.__struct_fields__)
_SAMPLING_FIELDS.remove("structured_outputs")
_NO_RENAMING = nullcontext()
_REQUEST_IDS = random.Random()  # request ids are not secret, so they need no system call
_WORTH_DROPPING_BYTES = 2**16  # a smaller request keeps its body, which saves measuring what would remain
_PARSING_BYTES = 120  # parsing one token for reasoning or calls takes as long as encoding this much JSON


def renaming_fields(names: Mapping[str, str]) -> AbstractContextManager[None]:
    """Returns a context in which an InvalidRequest names its field as the client's route does."""
    return _renaming(names) if names else _NO_RENAMING


@contextmanager
def _renaming(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        if not error.field or error.field not in names:
            raise
        raise InvalidRequest(str(error).replace(error.field, names[error.field], 1), names[error.field]) from None


class Job(ABC):
    """The work of one HTTP request. Each route has a subclass that supplies its prompts and its reply format."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str]
    default_max_tokens: ClassVar[int | None]
    names_events: ClassVar[bool] = False
    last_line: ClassVar[bytes] = b"data: [DONE]\n\n"  # ends a stream
    reply_copies: ClassVar[int] = 0  # copies of the whole reply that the job holds at once

    def __init__(self, caller: Caller, body: GenerationBody, given: Json, field_names: Mapping[str, str]) -> None:
        """`given` holds the sampling values that this route reads from fields of its own.

        `field_names` maps a field to this route's name for it, so that errors name what the client sent.
        """
        self.field_names = field_names
        self.markers = NO_MARKERS
        self.starts_text = False  # whether the reply starts a new text, instead of continuing the prompt
        self.transcripts: list[Transcript] = []  # empty until `start`
        with renaming_fields(self.field_names):
            self._read(caller, body, given)

    def _read(self, caller: Caller, body: GenerationBody, given: Json) -> None:
        service, headers = caller.service, caller.http.headers
        if body.best_of not in (None, body.n or 1):
            raise unsupported("best_of")
        if body.stream_options and not body.stream:
            raise InvalidRequest("stream_options needs stream: true", "stream_options")
        if body.prompt_logprobs and body.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed; drop `stream`", "prompt_logprobs")
        self.caller = caller
        self.body = body
        self.model = service.model
        self.adapter = service.adapter_for(body.model)
        self.params = self._sampling_params(given)
        self.logprobs = LogprobsWriter(self.model.tokenizer, body.return_tokens_as_token_ids)
        self.request_id = headers.get("X-Request-Id") or body.request_id or f"{_REQUEST_IDS.getrandbits(128):032x}"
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

    def limits(self, must_fit: bool = True) -> PromptLimits:
        """Returns the token and memory limits for each of the job's prompts."""
        limit, keep = self.model.max_model_len, self.body.truncate_prompt_tokens
        if keep == -1:
            keep = max(limit - (1 if self.params.max_tokens is None else self.params.max_tokens), 1)
        if keep is None or (must_fit and keep > limit):
            return PromptLimits(limit if must_fit else None, None, self.caller.claim, self.prompt_field)
        return PromptLimits(
            keep, "first" if self.body.truncation_side == "right" else "last", self.caller.claim, self.prompt_field
        )

    @property
    def pieces(self) -> PieceCache:
        return self.caller.pieces.for_text(self.body.cache_salt)

    def admit(self) -> Self:
        """Tokenises the prompts and checks them against the model and the memory budget.

        The job can run afterwards, once its grammar, if any, has compiled.
        """
        body, engine, claim, tenant = self.body, self.model.engine, self.caller.claim, self.caller.tenant
        with renaming_fields(self.field_names):
            prompts = self.tokenize(self.limits())
            self.requests: list[Request] = engine.admission.admit(
                prompts,
                self.params,
                priority=self.priority,
                cache_salt=f"{tenant}:{body.cache_salt}" if tenant else body.cache_salt,
                adapter=self.adapter,
                field=self.prompt_field,
            )
            self.grammar = self.make_grammar()
            input_bytes, repeats_prompt = claim.size, body.return_token_ids or self.is_echoing
            self.footprint = Footprint(self.model, self.requests, claim, repeats_prompt, body.stream, self.reply_copies)
            self.footprint.open(self.prompt_field, has_grammar=self.grammar is not None)
            self.exchange = Exchange(body.kv_transfer_params, body.stream)
            engine.connections.check(self.exchange, len(prompts))
            self.prepare_reply()
            if input_bytes > _WORTH_DROPPING_BYTES:
                kept_bytes = self.caller.overhead + self.drop_input()
                claim.resize(claim.size - input_bytes + kept_bytes)
            if self.grammar:
                claim.grow(len(self.grammar.text), self.grammar.field)
        return self

    def start(self) -> None:
        """Creates the transcripts, which turn deltas into text.

        A job with several choices calls this only when its first deltas arrive, because every object in a long queue
        lengthens a full garbage collection.
        """
        tokenizer = self.model.tokenizer
        self.transcripts = [Transcript(tokenizer, request, self.markers, self.starts_text) for request in self.requests]

    def note_growth(self, token: int) -> None:
        with renaming_fields(self.field_names):
            self.footprint.grow(token)

    @property
    def is_echoing(self) -> bool:
        return False

    def drop_input(self) -> int:
        """Frees the parts of the body that have become tokens or a grammar. Returns the memory that the rest takes."""
        self.body.response_format = self.body.structured_outputs = None
        return parsed_size(encode(self.body))

    def make_grammar(self) -> GrammarText | None:
        source, field = content_source(self.body, self.model.compact_json)
        return GrammarText.of([source], field) if source else None

    @abstractmethod
    def tokenize(self, limits: PromptLimits) -> Sequence[Sequence[int]]:
        """Returns the token ids of each prompt."""

    @abstractmethod
    def prepare_reply(self) -> None:
        """Sets up the state that is needed to turn transcripts into choices."""

    @abstractmethod
    def chunks(self, index: int) -> list[Json]:
        """Returns the stream chunks for one choice's new output, without the envelope."""

    @abstractmethod
    def choices(self) -> Json:
        """Returns the non-streaming reply, without the envelope and the usage."""

    def reply(self, extra: Json) -> Json:
        """Returns the whole non-streaming reply. `extra` holds the fields that connectors add."""
        return self.envelope | self.choices() | {"usage": self.usage()} | extra

    def reply_bytes(self) -> int:
        """Estimates the size of the non-streaming reply, as a measure of the time needed to encode it."""
        num_tokens, footprint = sum(transcript.num_tokens for transcript in self.transcripts), self.footprint
        return num_tokens * (footprint.token_reply_bytes + _PARSING_BYTES) + footprint.prompt_reply_bytes

    def event_bytes(self, deltas: list[tuple[int, Delta]]) -> int:
        """Estimates the size of the stream events for `deltas`, in the same way as `reply_bytes`."""
        num_tokens, footprint = 0, self.footprint
        for _, delta in deltas:
            num_tokens += len(delta.tokens)
        size = num_tokens * (footprint.token_reply_bytes + _PARSING_BYTES)
        if footprint.prompt_reply_bytes and any(self.transcripts[i].num_tokens <= len(d.tokens) for i, d in deltas):
            size += footprint.prompt_reply_bytes
        return size

    def stream_start(self) -> list[Json]:
        return []

    def stream_events(self, changed: list[int], extra: Json) -> Iterable[Json]:
        """Yields the events for the changed choices.

        A choice's events are built only after the previous ones are written.
        """
        usage: Json = {}
        if (options := self.body.stream_options) and options.include_usage:
            usage["usage"] = None
        for index in changed:
            chunks = self.chunks(index)
            if extra and index == changed[-1]:
                chunks[-1] |= extra
            if options and options.continuous_usage_stats and usage and index in (changed[0], changed[-1]):
                usage["usage"] = self.usage()  # not recomputed for every choice, because it sums over all choices
            for chunk in chunks:
                yield self.envelope | chunk | usage

    @property
    def is_plain(self) -> bool:
        """Whether the chunks between the stream's first and last differ only in their text."""
        options, params = self.body.stream_options, self.params
        has_more = (
            params.logprobs is not None or self.body.return_token_ids or (options and options.continuous_usage_stats)
        )
        return len(self.requests) == 1 and not (has_more or params.stop)

    @abstractmethod
    def place_of_text(self, event: Json) -> tuple[Json, str]:
        """Returns the object and the key that have the text, in a plain stream's event."""

    def stream_end(self) -> list[Json]:
        if (self.body.stream_options or StreamOptions()).include_usage:
            return [self.envelope | {"choices": [], "usage": self.usage()}]
        return []

    def stream_failure(self, error_body: Json) -> Iterable[Json]:
        return [error_body]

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
        """Records in the envelope which weight versions produced the tokens so far."""
        self.envelope["weight_version"] = versions[-1]
        if len(versions) > 1:
            self.envelope["weight_versions"] = versions

    def about_prompt(self, index: int) -> Json:
        """Returns the prompt's token ids and logprobs for a choice, if the request asked for them."""
        prompt, about = self.requests[index].prompt, dict[str, Any]()
        if self.body.return_token_ids:
            about["prompt_token_ids"] = LazyList(prompt)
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
        fields |= prefill_request_sampling(body.kv_transfer_params, body.seed, body.min_tokens)
        present = {name: value for name, value in [*fields.items(), *given.items()] if value is not None}
        return self.model.generation_config.sampling_params(present, self.default_max_tokens, self.model.max_model_len)
