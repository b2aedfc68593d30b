"""Turns the arguments of an `LLM` call into token ids, grammars and adapters."""

import operator
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from monoserve.api import bodies, wire
from monoserve.api.messages import chat_prompt
from monoserve.core.adapter import Adapter, AdapterSource, LoRARequest
from monoserve.core.errors import InvalidRequest, UnknownAdapter
from monoserve.core.request import Request
from monoserve.core.sampling import StructuredOutputsParams
from monoserve.engine.adapters import Adapters
from monoserve.engine.build import LoadedModel
from monoserve.text.encoder import PromptLimits
from monoserve.text.grammars.compiler import GrammarText
from monoserve.text.grammars.sources import source_of
from monoserve.text.replies.spec import ReplySpec, Thinking

Prompt = str | Sequence[int] | Mapping[str, Any]
Chat = Sequence[Mapping[str, Any]]

_PROMPT_TYPES = 'a prompt is a text, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}'
_FIELD = "lora_request"


class Tokenized(NamedTuple):
    text: str | None
    tokens: Sequence[int]
    cache_salt: str = ""
    starts_text: bool = False  # the reply starts a new text, as in a chat, instead of continuing the prompt
    thinking: Thinking | None = None  # where the reply begins, if it consists of messages with headers


def tokenize_prompts(prompts: Prompt | Iterable[Prompt], model: LoadedModel) -> list[Tokenized]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [_tokenize(prompts, model)]
    listed: list[Any] = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if listed and isinstance(listed[0], Integral):
        listed = [listed]
    return [_tokenize(prompt, model) for prompt in listed]


def tokenize_chats(chats: Chat | Sequence[Chat], model: LoadedModel, options: dict[str, Any]) -> list[Tokenized]:
    """Tokenises one chat or a list of chats. `options` holds fields of a chat body."""
    if isinstance(chats, str) or not isinstance(chats, Sequence):
        raise InvalidRequest('messages is a list like [{"role": "user", "content": ...}], or a list of such lists')
    prompts, limits, cache = [], PromptLimits(model.max_model_len, field="messages"), model.pieces.for_text("")
    for chat in [chats] if chats and isinstance(chats[0], Mapping) else chats:
        fields = {name: value for name, value in options.items() if value is not None} | {"messages": chat}
        text, tokens, thinking = chat_prompt(model, bodies.convert(fields, wire.ChatBody), limits, cache)
        starts_text, has_headers = not fields.get("continue_final_message"), model.reply_format.header_end is not None
        prompts.append(Tokenized(text, tokens, starts_text=starts_text, thinking=thinking if has_headers else None))
    return prompts


def constrain(requests: list[Request], asked: object, prompt: Tokenized, model: LoadedModel) -> list[Request]:
    field = "structured_outputs"
    if not isinstance(asked, StructuredOutputsParams):
        raise InvalidRequest(f"{field} must be monoserve's StructuredOutputsParams, not {type(asked)}", field)
    checked = bodies.convert({field: vars(asked)}, wire.GenerationBody).structured_outputs
    assert checked
    sources = [source := source_of(checked, field, model.compact_json)]
    if prompt.thinking:  # such a model cannot answer without a header
        spec = ReplySpec(content=source, thinking=prompt.thinking)
        sources = model.reply_format.grammar(spec, model.tokenizer.special_token) or sources
    grammar = GrammarText.of(sources, field)
    return model.engine.admission.constrain(requests, grammar.wait_for(model.grammars.submit(grammar)))


class RequestedAdapters:
    """Loads the adapters that `lora_request` names, and caches only the latest few.

    A trainer may ask for a new adapter at every step, and has no way to unload one.
    """

    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self._limit = adapters.settings.max_cpu_loras or adapters.settings.max_loras
        self._latest: OrderedDict[tuple[AdapterSource, int], Adapter] = OrderedDict()
        self._lock = threading.Lock()

    def resolve(self, asked: Sequence[LoRARequest | str | None]) -> list[Adapter | None]:
        """Returns the adapter for each entry. This blocks, and reads each distinct adapter at most once."""
        found = {each: self._find(each) for each in dict.fromkeys(asked) if each is not None}
        return [None if each is None else found[each] for each in asked]

    def close(self) -> None:
        self._latest.clear()

    def _find(self, asked: LoRARequest | str) -> Adapter:
        if isinstance(asked, str):
            if not (adapter := self._adapters.named(asked)):
                raise UnknownAdapter(f"lora_modules has no {asked!r}; to give a path, use a LoRARequest", _FIELD)
            return adapter
        key = AdapterSource(asked.lora_name, os.fspath(asked.lora_path)), asked.lora_int_id
        with self._lock:
            if asked.load_inplace or not (adapter := self._latest.get(key)):
                adapter = self._latest[key] = self._adapters.read(*key).result()
            self._latest.move_to_end(key)
            if len(self._latest) > self._limit:
                self._latest.popitem(last=False)
        return adapter


def check_lora_request(asked: object) -> LoRARequest | str | None:
    if asked is not None and not isinstance(asked, LoRARequest | str):
        raise InvalidRequest(f"{_FIELD} must be monoserve's LoRARequest, or a name, not {type(asked)}", _FIELD)
    return asked


def _tokenize(prompt: Any, model: LoadedModel) -> Tokenized:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str | bytes) else "prompt_token_ids": prompt}
    text, tokens, salt = prompt.get("prompt"), prompt.get("prompt_token_ids"), prompt.get("cache_salt") or ""
    if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise InvalidRequest(f"{_PROMPT_TYPES}; {unknown.pop()!r} is not supported", "prompt")
    try:
        str.encode(salt)  # raises unless the salt is a string that can be encoded for hashing
        if tokens is not None:  # a list shares the caller's int objects with the output's `prompt_token_ids`
            listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
            return Tokenized(text, list(map(operator.index, listed)), salt)
        if not str.encode(text):  # if the tokenizer adds a BOS token, an empty text would pass as a prompt
            return Tokenized(text, [], salt)
        limits, cache = PromptLimits(model.max_model_len), model.pieces.for_text(salt)
        return Tokenized(text, model.tokenizer.encode_prompt(text, True, limits, cache), salt)
    except (TypeError, UnicodeError) as error:
        raise InvalidRequest(f"{_PROMPT_TYPES} ({error})", "prompt") from None
