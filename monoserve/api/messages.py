"""Turns a chat's messages and tools into prompt tokens."""

import uuid
from array import array
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from monoserve.api.bodies import decode_shallow
from monoserve.api.wire import ChatBody, ContentPart, FunctionTool, Message, TokenizeBody, ToolCall
from monoserve.core.errors import InvalidRequest
from monoserve.core.piece_cache import NO_CACHE, PieceCache
from monoserve.engine.build import LoadedModel
from monoserve.text.control_tokens import unmarked
from monoserve.text.encoder import UNLIMITED, PromptLimits
from monoserve.text.history import Messages, calls_as_text, describe_tools
from monoserve.text.replies.spec import Thinking

# Other roles are refused, because a template silently drops a role that it does not know.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OPTIONAL_FIELDS = ("name", "tool_call_id", "reasoning", "reasoning_content")
_TEXT_PARTS = ("text", "input_text", "output_text")
# Fitting a history to its template copies each message, and each text that is merged with another, a few times.
_MESSAGE_BYTES, _NUM_TEXT_COPIES = 1500, 3
_JSON_VALUE_BYTES = 100


class ChatPrompt(NamedTuple):
    text: str
    tokens: "array[int]"
    thinking: Thinking


def chat_prompt(
    model: LoadedModel, body: ChatBody | TokenizeBody, limits: PromptLimits, cache: PieceCache = NO_CACHE
) -> ChatPrompt:
    template, controls = model.chat_template, model.control_tokens
    if body.continue_final_message and body.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true"
        raise InvalidRequest(message, "continue_final_message")
    variables, messages = _variables(model, body), _messages(model, body.messages or [], limits)
    if not template.shows_tools:
        messages = calls_as_text(messages, template.drops_thoughts)
    if tools := [_tool_for_template(model, tool, limits) for tool in body.tools]:
        if template.shows_tools:
            variables = variables | {"tools": tools}
        elif model.reply_format.name == "hermes":
            messages = describe_tools(messages, tools, template.shows_system)
        else:
            raise InvalidRequest("this chat template drops tools; give another with --chat-template", "tools")
    if body.continue_final_message:
        text = _render_unfinished(model, messages, variables, limits)
        continued = unmarked(messages[-1]["content"])
    else:
        text, continued = template.render(messages, body.add_generation_prompt is not False, variables, limits), None
    tokens = controls.encode(text, bool(body.add_special_tokens), limits.widened(1), cache)
    if body.add_special_tokens and list(tokens[:2]) == [model.tokenizer.bos_token] * 2:  # the template wrote one too
        del tokens[0]
    text = unmarked(text)
    return ChatPrompt(text, limits.truncate(tokens), model.reply_format.thinking(text, continued))


def _variables(model: LoadedModel, body: ChatBody | TokenizeBody) -> dict[str, Any]:
    variables = body.chat_template_kwargs
    if reserved := sorted(model.chat_template.reserved_names.intersection(variables)):
        message = f"chat_template_kwargs cannot set `{reserved[0]}`, which the server sets; remove it"
        raise InvalidRequest(message, "chat_template_kwargs")
    if effort := body.reasoning_effort:
        effort = model.chat_template.nearest_effort(effort)
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    return variables


def _messages(model: LoadedModel, given: list[Message], limits: PromptLimits) -> Messages:
    """Converts messages to the dicts that templates expect.

    A chat that cannot fit the context is refused here, because templates are slow on long chats.
    """
    template, controls = model.chat_template, model.control_tokens
    bound = limits if template.shows_every_turn else UNLIMITED
    bound.check_length(sum(1 for message in given if message.content or message.role == "tool"))
    limits.grow(sum(1 + len(message.tool_calls or ()) for message in given) * _MESSAGE_BYTES)
    messages = [_for_template(message, index, template.knows_developer, limits) for index, message in enumerate(given)]
    # Only a lower bound is checked, because a template may trim texts and remove an assistant's reasoning.
    model.tokenizer.check_length((m["content"].strip() for m in messages if m["role"] != "assistant"), bound)
    limits.grow(sum(_size(message["content"]) for message in messages) * _NUM_TEXT_COPIES)
    for message in messages:
        limits.check_client()
        if message["role"] in ("user", "tool"):
            message |= {key: controls.protect(value, limits) for key, value in message.items() if key != "role"}
        for call in message.get("tool_calls", ()):
            if "id" in call:  # the id must still equal the one in the call's result
                call["id"] = controls.protect(call["id"], limits)
    return messages


def _render_unfinished(model: LoadedModel, messages: Messages, variables: dict[str, Any], limits: PromptLimits) -> str:
    """Renders the chat up to the end of the last message's text.

    A random mark appended to that text locates the end, however the template splits the text.
    """
    mark, last = uuid.uuid4().hex, messages[-1]
    marked = [*messages[:-1], last | {"content": f"{last['content']}{mark} "}]
    text, found, rest = model.chat_template.render(marked, False, variables, limits).partition(mark)
    if not found:
        message = "the chat template leaves out the final message's text, so that cannot be continued"
        raise InvalidRequest(message, "continue_final_message")
    return text if rest.startswith(" ") else text.rstrip()  # if the template trims, the model never saw a space there


def _for_template(message: Message, index: int, knows_developer: bool, limits: PromptLimits) -> dict[str, Any]:
    _check(message, index)
    texts, thoughts = _read_content(message)
    role = "system" if message.role == "developer" and not knows_developer else message.role
    fields: dict[str, Any] = {"role": role, "content": "\n".join(texts)}
    # Templates test whether a key exists, so absent fields are left out instead of set to None.
    fields |= {key: value for key in _OPTIONAL_FIELDS if (value := getattr(message, key)) is not None}
    if reasoning := "\n".join(thoughts):
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if message.tool_calls:
        fields["tool_calls"] = [_call_for_template(call, limits) for call in message.tool_calls]
    return fields


def _check(message: Message, index: int) -> None:
    """Validates a message.

    An assistant message needs no content, because a reply that was cut off during reasoning has none.
    """
    role = message.role
    if role not in _ROLES:
        raise InvalidRequest(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r}", "messages")
    if message.function_call:
        raise InvalidRequest("a message's function_call is not supported; send it as tool_calls", "messages")
    if role == "assistant":
        return
    if message.content is None or (message.content == [] and role != "tool"):
        raise InvalidRequest(f"messages[{index}] has the role {role}, so it needs `content`", "messages")
    if message.tool_calls or message.refusal:
        field = "tool_calls" if message.tool_calls else "refusal"
        raise InvalidRequest(f"messages[{index}] has `{field}`, so its role must be assistant, not {role}", "messages")


def _read_content(message: Message) -> tuple[list[str], list[str]]:
    """Returns a message's texts and its reasoning.

    Clients may send either one twice, as a content part and as a field.
    """
    texts, thoughts, is_assistant = list[str](), list[str](), message.role == "assistant"
    for part in [message.content] if isinstance(message.content, str) else message.content or ():
        if isinstance(part, str):
            texts.append(part)
        elif is_assistant and part.type == "refusal" and part.refusal is not None:
            texts.append(part.refusal)
        elif is_assistant and part.type == "thinking" and part.thinking is not None:
            thoughts += [part.thinking] if isinstance(part.thinking, str) else map(_text, part.thinking)
        else:
            texts.append(_text(part))
    if message.refusal and message.refusal not in texts:
        texts = [*filter(None, texts), message.refusal]
    if (reasoning := message.reasoning or message.reasoning_content) and reasoning != "\n".join(thoughts):
        thoughts.insert(0, reasoning)
    return texts, thoughts


def _text(part: ContentPart) -> str:
    if part.type not in _TEXT_PARTS or part.text is None:
        raise InvalidRequest(
            f'a part of type {part.type!r} is not text; send {{"type": "text", "text": ...}}', "messages"
        )
    return part.text


def _call_for_template(call: ToolCall, limits: PromptLimits) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):  # the API sends arguments as text, and templates expect an object
        num_values = sum(map(arguments.count, "[{,"))
        limits.grow(num_values * _JSON_VALUE_BYTES + _size(arguments) * _NUM_TEXT_COPIES)
        with suppress(ValueError, RecursionError):
            arguments = decode_shallow(arguments.encode())
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def _tool_for_template(model: LoadedModel, tool: FunctionTool, limits: PromptLimits) -> dict[str, Any]:
    """Converts a tool to the dict that templates expect, without `strict`, which models were not trained on."""
    fields = msgspec.to_builtins(msgspec.structs.replace(tool.function, strict=None))
    function = {key: model.control_tokens.protect(value, limits) for key, value in fields.items()}
    missing = {key: value for key, value in model.chat_template.tool_defaults.items() if key not in function}
    properties = function.get("parameters", {}).get("properties")
    if model.chat_template.refuses_boolean_schemas and isinstance(properties, dict):
        properties |= {key: {} if it else {"not": {}} for key, it in properties.items() if isinstance(it, bool)}
    return {"type": "function", "function": function | missing}


def _size(text: str) -> int:
    return len(text) * (1 if text.isascii() else 4)
