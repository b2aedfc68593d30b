"""From the prompts and chats that a caller of `LLM` may give, to token ids."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from monoserve.api import bodies, wire
from monoserve.api.messages import chat_prompt
from monoserve.core.errors import InvalidRequest
from monoserve.engine.loading import LoadedModel
from monoserve.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Mapping[str, Any]
Chat = Sequence[Mapping[str, Any]]

_FORMS = 'a prompt is a text, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}'


class Tokenized(NamedTuple):
    text: str | None
    tokens: list[int]
    cache_salt: str = ""


def tokenize_prompts(prompts: Prompt | Iterable[Prompt], tokenizer: Tokenizer) -> list[Tokenized]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [_tokenize(prompts, tokenizer)]
    listed: list[Any] = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if listed and isinstance(listed[0], Integral):
        listed = [listed]
    return [_tokenize(prompt, tokenizer) for prompt in listed]


def tokenize_chats(
    chats: Chat | Sequence[Chat], model: LoadedModel, add_generation_prompt: bool, variables: dict[str, Any]
) -> list[Tokenized]:
    if isinstance(chats, str) or not isinstance(chats, Sequence):
        raise InvalidRequest('messages is a list like [{"role": "user", "content": ...}], or a list of such lists')
    prompts = []
    for chat in [chats] if chats and isinstance(chats[0], Mapping) else chats:
        messages = bodies.convert({"messages": chat}, wire.ChatBody).messages
        tokens = chat_prompt(
            model, messages, add_generation_prompt=add_generation_prompt, add_special_tokens=False, variables=variables
        )
        prompts.append(Tokenized(model.tokenizer.decode(tokens), tokens))
    return prompts


def _tokenize(prompt: Any, tokenizer: Tokenizer) -> Tokenized:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str | bytes) else "prompt_token_ids": prompt}
    text, tokens, salt = prompt.get("prompt"), prompt.get("prompt_token_ids"), prompt.get("cache_salt") or ""
    if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise InvalidRequest(f"{_FORMS}; {unknown.pop()!r} is not supported", "prompt")
    try:
        str.encode(salt)  # it must be a text, and one that can be hashed
        if tokens is None:
            # With a tokenizer that adds a BOS, an empty text would pass for a prompt.
            tokens = tokenizer.encode(text, add_special_tokens=True) if str.encode(text) else []
        return Tokenized(text, list(map(operator.index, tokens)), salt)
    except (TypeError, UnicodeError) as error:
        raise InvalidRequest(f"{_FORMS} ({error})", "prompt") from None
