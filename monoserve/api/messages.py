"""From a chat's messages to its prompt."""

import uuid
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from monoserve.api.bodies import decode_shallow
from monoserve.api.wire import ChatBody, ContentPart, FunctionTool, Message, TokenizeBody, ToolCall
from monoserve.core.errors import InvalidRequest
from monoserve.engine.loading import LoadedModel
from monoserve.text.encoder import UNLIMITED, Room
from monoserve.text.replies.form import Thinking
from monoserve.text.tool_prompt import describe_tools, spell_calls

# A template drops a role that it does not know without a word, so only these pass.
_ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatPrompt(NamedTuple):
    tokens: list[int]
    thinking: Thinking


def chat_prompt(model: LoadedModel, body: ChatBody | TokenizeBody, room: Room = UNLIMITED) -> ChatPrompt:
    template, variables = model.chat_template, body.chat_template_kwargs
    if isinstance(body, ChatBody) and (effort := body.reasoning_effort):
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    messages = [_for_template(message, template.knows_developer) for message in body.messages or ()]
    if not template.shows_tools:
        messages = spell_calls(messages)
    if tools := list(map(_tool_for_template, body.tools)):
        if template.shows_tools:
            variables = variables | {"tools": tools}
        elif model.dialect.name == "hermes":
            messages = describe_tools(messages, tools, template.shows_system)
        else:
            raise InvalidRequest("this chat template drops tools; give another with --chat-template", "tools")
    if body.continue_final_message:
        if body.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequest(message, "continue_final_message")
        text, continued = _render_unfinished(model, messages, variables), messages[-1]["content"]
    else:
        text, continued = template.render(messages, body.add_generation_prompt is not False, variables), None
    tokens = model.tokenizer.encode(text, bool(body.add_special_tokens), room.widened(1))
    if body.add_special_tokens and tokens[:2] == [model.tokenizer.bos_token] * 2:  # the template wrote its own
        del tokens[0]
    return ChatPrompt(room.truncate(tokens), model.dialect.thinking(text, continued))


def _render_unfinished(model: LoadedModel, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    """Up to the end of the last message's text, which a mark finds however the template splits it."""
    mark, last = uuid.uuid4().hex, messages[-1]
    marked = [*messages[:-1], last | {"content": f"{last['content']}{mark} "}]
    text, found, rest = model.chat_template.render(marked, False, variables).partition(mark)
    if not found:
        message = "the chat template leaves out the final message's text, so that cannot be continued"
        raise InvalidRequest(message, "continue_final_message")
    return text if rest.startswith(" ") else text.rstrip()  # a model whose template trims has never seen a space there


def _for_template(message: Message, knows_developer: bool) -> dict[str, Any]:
    if message.role not in _ROLES:
        raise InvalidRequest(f"a message's role must be one of {', '.join(_ROLES)}, not {message.role!r}", "messages")
    if message.function_call:
        raise InvalidRequest("a message's function_call is not supported; send it as tool_calls", "messages")
    role = "system" if message.role == "developer" and not knows_developer else message.role
    content = "\n".join(map(_text, message.content)) if isinstance(message.content, list) else message.content
    fields: dict[str, Any] = msgspec.to_builtins(message) | {"role": role, "content": content or ""}
    if reasoning := message.reasoning or message.reasoning_content:
        fields |= {"reasoning": reasoning, "reasoning_content": reasoning}
    fields.pop("tool_calls", None)  # templates ask whether the key is there
    if message.tool_calls:
        fields["tool_calls"] = list(map(_call_for_template, message.tool_calls))
    return fields


def _call_for_template(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):  # the wire has them as text, and templates want the object
        with suppress(ValueError, RecursionError):
            arguments = decode_shallow(arguments.encode())
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def _tool_for_template(tool: FunctionTool) -> dict[str, Any]:
    """Without `strict`, which models have not been trained on."""
    return {"type": "function", "function": msgspec.to_builtins(msgspec.structs.replace(tool.function, strict=None))}


def _text(part: ContentPart | str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in ("text", "input_text", "output_text") or part.text is None:
        raise InvalidRequest(
            f'a part of type {part.type!r} is not text; send {{"type": "text", "text": ...}}', "messages"
        )
    return part.text
