"""From a chat's messages to its prompt."""

from contextlib import suppress
from typing import Any

import msgspec

from monoserve.api.wire import Message, Part
from monoserve.core.errors import InvalidRequest
from monoserve.engine.loading import LoadedModel

# A template drops a role that it does not know without a word, so only these pass.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def chat_prompt(
    model: LoadedModel,
    messages: list[Message],
    *,
    add_generation_prompt: bool,
    add_special_tokens: bool,
    variables: dict[str, Any],
) -> list[int]:
    text = model.chat_template.render(
        [_for_template(message) for message in messages], add_generation_prompt, variables
    )
    tokens = model.tokenizer.encode(text, add_special_tokens)
    if add_special_tokens and tokens[:2] == [model.tokenizer.bos_token] * 2:  # the template wrote its own
        del tokens[0]
    return tokens


def _for_template(message: Message) -> dict[str, Any]:
    if message.role not in _ROLES:
        raise InvalidRequest(f"a message's role must be one of {', '.join(_ROLES)}, not {message.role!r}", "messages")
    if message.function_call:
        raise InvalidRequest("a message's function_call is not supported; send it as tool_calls", "messages")
    content = "\n".join(map(_text, message.content)) if isinstance(message.content, list) else message.content
    fields: dict[str, Any] = msgspec.to_builtins(message) | {"role": _ROLES[message.role], "content": content or ""}
    if reasoning := message.reasoning or message.reasoning_content:
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if not message.tool_calls:
        fields.pop("tool_calls", None)
    for call in fields.get("tool_calls", []):
        # The wire has arguments as text, and templates want the object.
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    return fields


def _text(part: Part | str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in ("text", "input_text", "output_text") or part.text is None:
        raise InvalidRequest(
            f'a part of type {part.type!r} is not text; send {{"type": "text", "text": ...}}', "messages"
        )
    return part.text
