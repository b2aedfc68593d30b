"""Turns the arguments of `LLM` and `AsyncLLM` into token ids, grammars and adapters."""

import dataclasses
import operator
import os
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

import msgspec

from monoserve.api import bodies, wire
from monoserve.api.chat_prompt import chat_prompt
from monoserve.api.images import ImagePart, tokenize_with_images, truncated
from monoserve.api.neutral import Chat as NeutralChat
from monoserve.api.neutral import chat_of
from monoserve.core.adapter import Adapter, AdapterSource, LoRARequest
from monoserve.core.errors import InvalidRequest, UnknownAdapter
from monoserve.core.images import PlacedImage
from monoserve.core.sampling import SamplingParams, StructuredOutputsParams
from monoserve.core.settings import AdapterSettings
from monoserve.core.vllm_arguments import refuse_unsupported
from monoserve.engine.adapters import Adapters
from monoserve.engine.build import LoadedModel
from monoserve.offline.images import CallImages, parts_of
from monoserve.text.encoder import PromptLimits
from monoserve.text.grammars.compiler import GrammarText
from monoserve.text.grammars.sources import source_of
from monoserve.text.replies.spec import ReplySpec, Thinking

Prompt = str | Sequence[int] | Mapping[str, Any]
Chat = Sequence[Mapping[str, Any]]

_PROMPT_TYPES = 'a prompt is a text, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}'
# vLLM's ids for images only spare it their hashing, so they are accepted and not read.
_PROMPT_KEYS = {
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "multi_modal_data",
    "mm_processor_kwargs",
    "multi_modal_uuids",
}
_FIELD = "lora_request"
_SHORT_PROMPT = 2048  # characters or tokens; a shorter prompt takes less time than a round trip to a thread


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only repeated in the output
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    mm_processor_kwargs: NotRequired[Mapping[str, Any] | None]


class _TokenizationKwargs(msgspec.Struct, forbid_unknown_fields=True):
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    # These are transformers' names.
    truncation: bool | Literal["longest_first", "do_not_truncate"] | None = None
    max_length: int | None = None
    padding: bool | None = None


class Tokenization(NamedTuple):
    limits: PromptLimits
    add_special_tokens: bool | None  # None adds them to a text, and not to a chat

    @classmethod
    def of(cls, tokenization_kwargs: Mapping[str, Any] | None, model: LoadedModel) -> Self:
        field, limit = "tokenization_kwargs", model.max_model_len
        try:
            asked = msgspec.convert(tokenization_kwargs or {}, _TokenizationKwargs)
        except msgspec.ValidationError as error:
            known = "add_special_tokens, truncate_prompt_tokens, truncation_side, and truncation with max_length"
            raise InvalidRequest(f"{field} is not usable: {error}; it takes {known}", field) from None
        keep = asked.truncate_prompt_tokens
        if asked.truncation in (True, "longest_first"):
            keep = -1 if asked.max_length is None else asked.max_length
        elif asked.max_length is not None:
            raise InvalidRequest(f"in {field}, max_length needs truncation=True", field)
        if asked.padding:
            raise InvalidRequest(f"prompts need no padding; remove it from {field}", field)
        if keep is None:
            return cls(PromptLimits(limit), asked.add_special_tokens)
        if keep < 1 and keep != -1:
            raise InvalidRequest(f"{field} must keep at least one token, or -1 for as many as fit", field)
        side: Literal["first", "last"] = "first" if asked.truncation_side == "right" else "last"
        return cls(PromptLimits(limit - 1 if keep == -1 else keep, side), asked.add_special_tokens)


class Tokenized(NamedTuple):
    text: str | None
    tokens: Sequence[int]
    cache_salt: str = ""
    starts_text: bool = False  # the reply starts a new text, as in a chat, instead of continuing the prompt
    thinking: Thinking | None = None  # where a chat's reply begins
    has_headers: bool = False  # the reply consists of messages with headers
    images: tuple[PlacedImage, ...] = ()


# A prompt with images is tokenised later, on a thread, once they have been opened.
_Begun = Tokenized | Callable[[CallImages], Tokenized]


def tokenize_prompts(
    prompts: Prompt | Iterable[Prompt], model: LoadedModel, how: Tokenization, image_options: object = None
) -> list[Tokenized]:
    """`image_options` are the call's mm_processor_kwargs."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        prompts = [prompts]
    listed: list[Any] = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if listed and isinstance(listed[0], Integral):
        listed = [listed]
    return _finish([_begin(prompt, model, how) for prompt in listed], model, image_options)


def tokenize_prompt(prompt: Any, model: LoadedModel, how: Tokenization, image_options: object = None) -> Tokenized:
    return _finish([_begin(prompt, model, how)], model, image_options)[0]


def _finish(begun: list[_Begun], model: LoadedModel, image_options: object) -> list[Tokenized]:
    def finish(number: int) -> Tokenized:
        try:
            return prompt if isinstance(prompt := begun[number], Tokenized) else prompt(images)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error} (at index {number})", error.field) from None

    if len(done := [prompt for prompt in begun if isinstance(prompt, Tokenized)]) < len(begun):
        with CallImages(model, image_options) as images:
            done = images.map(finish, range(len(begun)))
            images.decode(placed for prompt in done for placed in prompt.images)
    return done


def tokenize_chats(
    chats: Chat | Sequence[Chat], model: LoadedModel, how: Tokenization, options: dict[str, Any]
) -> list[Tokenized]:
    """Tokenises one chat or a list of chats. `options` holds fields of a chat body."""
    if isinstance(chats, str) or not isinstance(chats, Sequence):
        raise InvalidRequest('messages is a list like [{"role": "user", "content": ...}], or a list of such lists')
    limits, cache = dataclasses.replace(how.limits, field="messages"), model.pieces.for_text("")
    options = options | {"add_special_tokens": how.add_special_tokens}

    def tokenize(chat: NeutralChat, images: CallImages | None = None) -> Tokenized:
        if images:
            images.open(chat.images(), "messages")
        text, tokens, thinking, placed = chat_prompt(model, chat, limits, cache)
        has_headers = model.reply_format.header_end is not None
        return Tokenized(text, tokens, "", not chat.continue_final_message, thinking, has_headers, placed)

    begun: list[_Begun] = []
    for chat in [chats] if chats and isinstance(chats[0], Mapping) else chats:
        fields = {name: value for name, value in options.items() if value is not None} | {"messages": chat}
        neutral = chat_of(bodies.convert(fields, wire.ChatBody))
        begun.append(partial(tokenize, neutral) if neutral.images() else tokenize(neutral))
    return _finish(begun, model, options.get("mm_processor_kwargs"))


def grammar_text(asked: object, prompt: Tokenized, model: LoadedModel) -> GrammarText:
    field = "structured_outputs"
    if not isinstance(asked, StructuredOutputsParams):
        raise InvalidRequest(f"{field} must be monoserve's StructuredOutputsParams, not {type(asked)}", field)
    checked = bodies.convert({field: vars(asked)}, wire.GenerationBody).structured_outputs
    assert checked
    sources = [source := source_of(checked, field, model.compact_json)]
    if prompt.thinking and prompt.has_headers:  # such a model cannot answer without a header
        spec = ReplySpec(content=source, thinking=prompt.thinking)
        sources = model.reply_format.grammar(spec, model.tokenizer.special_token) or sources
    return GrammarText.of(sources, field)


def frozen_params(params: object, max_model_len: int) -> SamplingParams:
    """Returns a revalidated copy of `params`, which the caller may have changed since creation and may change again."""
    if not isinstance(params, SamplingParams):
        raise InvalidRequest(f"sampling_params must be monoserve's SamplingParams, not {type(params)}")
    for each in (params, params.structured_outputs):
        if dataclasses.is_dataclass(each):  # Python lets a script assign any name, such as vLLM's `guided_decoding`
            declared = {field.name for field in dataclasses.fields(each)}
            refuse_unsupported({name: value for name, value in vars(each).items() if name not in declared})
    frozen = dataclasses.replace(params)
    if frozen.max_tokens is not None and frozen.max_tokens > max_model_len:
        frozen.max_tokens = None
    return frozen


class RequestedAdapters:
    """Loads the adapters that `lora_request` names, and caches only the latest few.

    A trainer may ask for a new adapter at every step, and has no way to unload one.
    """

    def __init__(self, settings: AdapterSettings) -> None:
        self._limit = settings.max_cpu_loras or settings.max_loras
        self._latest: OrderedDict[tuple[AdapterSource, int], Adapter] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def numbers(self) -> set[int]:
        """The `lora_int_id` of each cached adapter."""
        return {number for _, number in list(self._latest)}

    def resolve(self, asked: Sequence[LoRARequest | str | None], model: LoadedModel) -> list[Adapter | None]:
        """Returns the adapter for each entry. This blocks, and reads each distinct adapter at most once."""
        found = {each: self._find(each, model.engine.adapters) for each in dict.fromkeys(asked) if each is not None}
        return [None if each is None else found[each] for each in asked]

    def remove(self, number: int) -> bool:
        with self._lock:
            return bool([self._latest.pop(key) for key in list(self._latest) if key[1] == number])

    def close(self) -> None:
        self._latest.clear()

    def _find(self, asked: LoRARequest | str, adapters: Adapters) -> Adapter:
        if isinstance(asked, str):
            if not (adapter := adapters.named(asked)):
                raise UnknownAdapter(f"lora_modules has no {asked!r}; to give a path, use a LoRARequest", _FIELD)
            return adapter
        key = AdapterSource(asked.lora_name, os.fspath(asked.lora_path)), asked.lora_int_id
        with self._lock:
            if asked.load_inplace or not (adapter := self._latest.get(key)):
                adapter = self._latest[key] = adapters.read(*key).result()
            self._latest.move_to_end(key)
            if len(self._latest) > self._limit:
                self._latest.popitem(last=False)
        return adapter


def check_lora_request(asked: object) -> LoRARequest | str | None:
    if asked is not None and not isinstance(asked, LoRARequest | str):
        raise InvalidRequest(f"{_FIELD} must be monoserve's LoRARequest, or a name, not {type(asked)}", _FIELD)
    return asked


def is_short(prompt: Any) -> bool:
    if isinstance(prompt, Mapping) and parts_of(prompt.get("multi_modal_data")):
        return False
    parts = prompt.values() if isinstance(prompt, Mapping) else [prompt]
    return sum(map(operator.length_hint, parts)) <= _SHORT_PROMPT


def _begin(prompt: Any, model: LoadedModel, how: Tokenization) -> _Begun:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str | bytes) else "prompt_token_ids": prompt}
    text, tokens, salt = prompt.get("prompt"), prompt.get("prompt_token_ids"), prompt.get("cache_salt") or ""
    # Trainers give empty media with every prompt.
    given = {key for key, value in prompt.items() if not (value is None or (isinstance(value, dict) and not value))}
    if unknown := given - _PROMPT_KEYS:
        raise InvalidRequest(f"{_PROMPT_TYPES}; {unknown.pop()!r} is not supported", "prompt")
    parts = parts_of(prompt.get("multi_modal_data"))
    later = partial(_with_images, model, how, parts, prompt.get("mm_processor_kwargs"))
    try:
        str.encode(salt)  # raises unless the salt is a string that can be encoded for hashing
        if tokens is not None:  # a list shares the caller's int objects with the output's `prompt_token_ids`
            listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
            whole = Tokenized(text, ids := list(map(operator.index, listed)), salt)
            return partial(later, whole) if parts else whole._replace(tokens=how.limits.truncate(ids))
        if not str.encode(text):  # if the tokenizer adds a BOS token, an empty text would pass as a prompt
            return Tokenized(text, [], salt)
        if parts:
            return partial(later, Tokenized(text, [], salt))
        adds, cache = how.add_special_tokens is not False, model.pieces.for_text(salt)
        return Tokenized(text, model.tokenizer.encode_prompt(text, adds, how.limits, cache), salt)
    except (TypeError, UnicodeError) as error:
        raise InvalidRequest(f"{_PROMPT_TYPES} ({error})", "prompt") from None


def _with_images(
    model: LoadedModel, how: Tokenization, parts: list[ImagePart], options: object, given: Tokenized, call: CallImages
) -> Tokenized:
    """`given` has tokens, or only a text, with a placeholder for each image. Tokens may be expanded already."""

    def encode(text: str, limits: PromptLimits) -> "array[int]":
        adds, cache = how.add_special_tokens is not False, model.pieces.for_text(given.cache_salt)
        tokens = model.tokenizer.encode_prompt(text, adds, limits, cache)
        # A prompt with placeholders usually comes from a chat template, which may have written a BOS token itself.
        return tokens[1:] if adds and list(tokens[:2]) == [model.tokenizer.bos_token] * 2 else tokens

    placeholders = call.open(parts, "multi_modal_data", given.cache_salt, options).reader.placeholders
    images, text = [part.image for part in parts], given.text or ""
    if not given.tokens:
        tokens, placed = tokenize_with_images(placeholders, text, images, encode, how.limits)
    else:
        ids = model.engine.admission.check_tokens(given.tokens, "prompt")
        tokens, placed = truncated(placeholders.place(ids, images), how.limits)
    return given._replace(tokens=tokens, images=placed)
