"""Turns a neutral request into the engine's requests, and holds the text and the parsers of their output."""

import dataclasses
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from monoserve.api.bodies import unsupported
from monoserve.api.caller import Caller
from monoserve.api.chat_prompt import RenderedChat, chat_prompt, render_chat
from monoserve.api.encoding import encode
from monoserve.api.footprint import Footprint
from monoserve.api.image_decoder import Pixels
from monoserve.api.images import Images, undecoded
from monoserve.api.large_json import parsed_size
from monoserve.api.neutral import Chat, NeutralRequest, Prompts
from monoserve.api.reply_spec import callable_tools, content_source
from monoserve.api.truncation import latest_that_fit
from monoserve.api.wire import GenerationBody
from monoserve.connectors.nixl.params import prefill_request_sampling
from monoserve.connectors.protocol import Exchange
from monoserve.core.errors import InvalidRequest, PromptTooLong
from monoserve.core.images import PlacedImage
from monoserve.core.piece_cache import PieceCache
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.text.choice_parser import ChoiceParser
from monoserve.text.control_tokens import has_marks
from monoserve.text.encoder import PromptLimits
from monoserve.text.grammars.compiler import GrammarText
from monoserve.text.replies.reply_format import markers_of
from monoserve.text.replies.spec import ReplySpec
from monoserve.text.transcript import NO_MARKERS, Transcript

REQUEST_ID = re.compile(r"[ -~]{1,256}")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} & set(GenerationBody.__struct_fields__)
_SAMPLING_FIELDS.remove("structured_outputs")
_NO_RENAMING = nullcontext()
_NO_INPUT = Prompts(())
_REQUEST_IDS = random.Random()  # request ids are not secret, so they need no system call


class Usage(NamedTuple):
    """Counts of tokens."""

    prompt: int
    cached: int  # of the prompt
    output: int
    reasoning: int  # of the output


class Job:
    """The work of one HTTP request, whichever API it came through."""

    def __init__(self, caller: Caller, request: NeutralRequest) -> None:
        self.caller, self.model = caller, caller.service.model
        self.input, self.options, self.field_names = request.input, request.options, request.field_names
        self.prompt_field = "messages" if isinstance(request.input, Chat) else "prompt"
        self.is_text_only = True  # whether the output is certain to have no reasoning and no calls
        self.transcripts: list[Transcript] = []  # empty until `start`
        self.parsers: list[ChoiceParser] = []  # likewise, and only for a chat
        self.images: Images | None = None  # these must be fetched before the job is tokenised
        self.pixels: Pixels | None = None  # once images have been decoded
        self._placed: tuple[PlacedImage, ...] = ()
        self._rendered: RenderedChat | None = None  # from `cache_prompt` until the chat is tokenised
        self._spec: ReplySpec | None = None
        self._markers = NO_MARKERS
        self._starts_text = False  # whether the reply starts a new text, instead of continuing the prompt
        with self.naming_fields():
            self._read(request)

    def _read(self, request: NeutralRequest) -> None:
        options, service, headers = self.options, self.caller.service, self.caller.http.headers
        if options.best_of not in (None, options.n or 1):
            raise unsupported("best_of")
        if options.stream_options and not options.stream:
            raise InvalidRequest("stream_options needs stream: true", "stream_options")
        if options.prompt_logprobs and options.stream:
            raise InvalidRequest("prompt_logprobs cannot be streamed; drop `stream`", "prompt_logprobs")
        self.model_name = options.model or service.names[0]
        self.adapter = service.adapter_for(options.model)
        self.params = self._sampling_params(request)
        self.request_id = headers.get("X-Request-Id") or options.request_id or f"{_REQUEST_IDS.getrandbits(128):032x}"
        if not REQUEST_ID.fullmatch(self.request_id):
            raise InvalidRequest("a request id must be at most 256 printable ASCII characters", "request_id")
        priority = headers.get("X-Vllm-Priority")
        if priority is not None and not _INTEGER.fullmatch(priority):
            raise InvalidRequest("the X-Vllm-Priority header must be an integer", "priority")
        self.priority = options.priority if priority is None else int(priority)
        if isinstance(self.input, Chat) and (parts := self.input.images()):
            if options.media_io_kwargs.get("image"):
                raise unsupported("media_io_kwargs")
            field, salt = self.field_names.get("messages", "messages"), self.caller.salted(options.cache_salt)
            self.images = Images(self.model, parts, field, options.mm_processor_kwargs, salt, self.caller.claim)

    def _sampling_params(self, request: NeutralRequest) -> SamplingParams:
        options, model = self.options, self.model
        if not all(_INTEGER.fullmatch(key) for key in options.logit_bias):
            raise InvalidRequest("logit_bias keys must be token ids; /tokenize gives them", "logit_bias")
        fields = {name: getattr(options, name) for name in _SAMPLING_FIELDS}
        fields["logit_bias"] = {int(key): bias for key, bias in options.logit_bias.items()}
        fields["stop"] = tuple(filter(None, [options.stop] if isinstance(options.stop, str) else options.stop))
        fields |= prefill_request_sampling(options.kv_transfer_params, options.seed, options.min_tokens)
        present = {name: value for name, value in [*fields.items(), *request.sampling.items()] if value is not None}
        return model.generation_config.sampling_params(present, request.default_max_tokens, model.max_model_len)

    def naming_fields(self) -> AbstractContextManager[None]:
        """Returns a context in which an InvalidRequest names its field as the client's API does."""
        return _renaming(self.field_names) if self.field_names else _NO_RENAMING

    def limits(self, must_fit: bool = True) -> PromptLimits:
        """Returns the token and memory limits for each of the job's prompts."""
        limit, keep, claim = self.model.max_model_len, self.options.truncate_prompt_tokens, self.caller.claim
        if keep == -1:
            keep = max(limit - (1 if self.params.max_tokens is None else self.params.max_tokens), 1)
        if keep is None or (must_fit and keep > limit):
            return PromptLimits(limit if must_fit else None, None, claim, self.prompt_field)
        return PromptLimits(
            keep, "first" if self.options.truncation_side == "right" else "last", claim, self.prompt_field
        )

    @property
    def _cache(self) -> PieceCache:
        return self.caller.pieces.for_text(self.options.cache_salt)

    async def cache_prompt(self) -> bool:
        """Has the prompt tokenised together with other requests', if it can be. Returns True if so, and `tokenize` then
        finds it in the piece cache.
        """
        match self.input:
            case Chat(drops_oldest=False):
                with self.naming_fields():
                    self._rendered = render_chat(self.model, self.input, self.limits())
                text = self._rendered.text
            case Prompts([str(text)]):
                pass
            case _:
                return False
        return not has_marks(text) and await self.caller.service.batcher.cache(text, self.limits(), self._cache)

    def tokenize(self, limits: PromptLimits) -> Sequence[Sequence[int]]:
        """Returns the token ids of each prompt."""
        if isinstance(self.input, Chat):
            return [self._tokenize_chat(self.input, limits)]
        prompts = self.input.each
        self.model.engine.admission.check_choices(len(prompts), self.params.n)
        if not isinstance(prompts[0], str):
            return [ids[limits.kept(len(ids))] for ids in prompts]
        if not all(prompts):  # if the tokenizer adds a BOS token, an empty text would pass as a prompt
            raise InvalidRequest("prompt is empty; send some text", "prompt")
        packed, cache = [], self._cache
        for text in prompts:
            packed.append(self.model.tokenizer.encode_prompt(text, self.input.add_special_tokens, limits, cache))
            if limits.max_tokens is not None and len(packed[-1]) > limits.max_tokens:
                break  # admission will refuse this prompt, so the rest need not be tokenised
        return packed

    def _tokenize_chat(self, chat: Chat, limits: PromptLimits) -> Sequence[int]:
        model, calls, rendered, self._rendered = self.model, chat.calls, self._rendered, None
        tools, must_call = callable_tools(chat), calls.mode == "required"
        content, content_field = content_source(self.options, model.compact_json)
        if chat.drops_oldest:
            prompt = latest_that_fit(model, chat, self.params.max_tokens, limits, self._cache)
        else:
            prompt = chat_prompt(model, chat, limits, self._cache, rendered)
        _, tokens, thinking, self._placed = prompt
        parallel, forbids_calls = calls.parallel and not calls.is_named, bool(chat.tools) and not tools
        self._spec = spec = ReplySpec(tools, must_call, parallel, content, thinking, forbids_calls)
        self._grammar_field = content_field if content and not must_call else "tools"
        # Under a grammar the first token's leading space is part of the match, so it must stay in the text.
        self._starts_text = not chat.continue_final_message and not spec.constrained
        self.is_text_only = not tools and thinking == "closed" and model.reply_format.header_end is None
        if not self.is_text_only:
            self._markers = markers_of(model.reply_format, model.tokenizer.special_token)
        return tokens

    def render(self) -> Sequence[Sequence[int]]:
        """Returns the prompts of a job that is not to run here, so they need not fit the context."""
        with self.naming_fields():
            prompts = self.tokenize(self.limits(must_fit=False))
            for prompt in prompts:
                self.model.engine.admission.check_prompt(prompt, self.prompt_field)
        return prompts

    def admit(self, repeats_prompt: bool, reply_copies: int) -> int:
        """Tokenises the prompts and checks them against the model and the memory budget.

        Returns the bytes that the input has claimed. The job can run once its grammar, if any, has compiled.
        """
        options, engine, claim = self.options, self.model.engine, self.caller.claim
        prompts = self.tokenize(self.limits())
        self.requests: list[Request] = engine.admission.admit(
            prompts,
            self.params,
            priority=self.priority,
            cache_salt=self.caller.salted(options.cache_salt),
            adapter=self.adapter,
            field=self.prompt_field,
            thinking=self._spec.thinking if self._spec else None,
            images=self._placed,
        )
        self.grammar = self._make_grammar()
        self._spec = self._spec and self._spec.for_reading()
        input_bytes = claim.size
        self.footprint = Footprint(self.model, self.requests, claim, repeats_prompt, options.stream, reply_copies)
        self.footprint.open(self.prompt_field, has_grammar=self.grammar is not None)
        self.exchange = Exchange(options.kv_transfer_params, options.stream)
        engine.connections.check(self.exchange, len(prompts))
        return input_bytes

    async def decode_images(self) -> None:
        """Decodes the admitted prompt's new images, so that a broken file is refused before the reply begins."""
        if self.images and (images := undecoded(self._placed)):
            self.pixels = Pixels(self.caller.claim)
            await self.caller.service.image_decoder.decode(self.images.reader, images, self.pixels)

    def _make_grammar(self) -> GrammarText | None:
        if self._spec:
            sources = self.model.reply_format.grammar(self._spec, self.model.tokenizer.special_token)
            return GrammarText.of(sources, self._grammar_field) if sources else None
        source, field = content_source(self.options, self.model.compact_json)
        return GrammarText.of([source], field) if source else None

    def drop_input(self) -> int:
        """Frees what has become tokens or a grammar. Returns the memory that the rest of the request takes."""
        given, self.input = self.input, _NO_INPUT
        self.options.response_format = self.options.structured_outputs = None
        kept: list[object] = [self.options]
        if isinstance(given, Chat) and self._spec and self._spec.tools:
            kept += [given.tools, given.loaded_tools, given.input_grammars]
        return parsed_size(encode(kept)) + (self.images.num_bytes if self.images else 0)

    def start(self) -> None:
        """Creates the transcripts, which turn deltas into text, and their parsers.

        A job with several choices calls this only when its first deltas arrive, because every object in a long queue
        lengthens a full garbage collection.
        """
        tokenizer, reply_format = self.model.tokenizer, self.model.reply_format
        self.transcripts = [Transcript(tokenizer, each, self._markers, self._starts_text) for each in self.requests]
        if self._spec:
            self.parsers = [ChoiceParser(transcript, reply_format, self._spec) for transcript in self.transcripts]

    def note_growth(self, token: int) -> None:
        if self.pixels:
            self.pixels.settle()
        with self.naming_fields():
            self.footprint.grow(token)

    def usage(self) -> Usage:
        n = self.params.n  # a prompt counts once, however many choices it has
        return Usage(
            sum(len(request.prompt) for request in self.requests[::n]),
            sum(first.num_cached for first in self.transcripts[::n]),
            sum(transcript.num_tokens for transcript in self.transcripts),
            sum(parser.num_reasoning_tokens for parser in self.parsers),
        )


@contextmanager
def _renaming(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        if error.field and error.field in names:
            if not isinstance(error, PromptTooLong):  # whose "prompt" is a plain word
                error.args = (str(error).replace(error.field, names[error.field], 1),)
            error.field = names[error.field]
        raise
