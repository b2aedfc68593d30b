"""Translates a Responses body into the neutral request."""

from itertools import dropwhile
from operator import attrgetter
from typing import Any

from monoserve.api.bodies import unsupported
from monoserve.api.neutral import Chat, NeutralRequest, options_of
from monoserve.api.responses.conversation import Conversation
from monoserve.api.responses.tools import Tools
from monoserve.api.responses.wire import ResponsesBody, TextFormat
from monoserve.api.wire import Message, ResponseFormat
from monoserve.core.errors import InvalidRequest

_LOGPROBS = "message.output_text.logprobs"
# Unsupported fields, each with the values that have no effect and are therefore accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (None, 1),
    "prompt_logprobs": (None,),
    "reasoning.experimental": (None, {}),
    "reasoning.mode": (None, "standard"),
    "return_token_ids": (False,),
}
# Whether earlier turns show their reasoning is up to the template. Those that offer a choice read this variable.
_REASONING_CONTEXTS: dict[str | None, dict[str, Any]] = {
    "all_turns": {"preserve_thinking": True},
    "current_turn": {"preserve_thinking": False},
}
_FIELD_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "top_logprobs",
}


def neutral(body: ResponsesBody, conversation: Conversation, tools: Tools) -> NeutralRequest:
    for name, harmless in _UNSUPPORTED.items():
        if attrgetter(name)(body) not in harmless:
            raise unsupported(name)
    if body.response_format:
        raise InvalidRequest("this route spells response_format as text.format; send that", "response_format")
    response_format = _response_format(body.text.format)
    messages = conversation.messages(body.instructions, tools)  # which may add tools
    if body.reasoning.context == "current_turn":
        _drop_earlier_reasoning(messages)
    chat = Chat(
        messages=messages,
        tools=[*tools.shown.values()],
        loaded_tools=tools.loaded,
        input_grammars=tools.grammars,
        calls=tools.calls(body),
        response_format=response_format,
        template_variables=_REASONING_CONTEXTS.get(body.reasoning.context, {}) | body.chat_template_kwargs,
        reasoning_effort=body.reasoning.effort,
        verbosity=body.text.verbosity,
        drops_oldest=body.truncation == "auto",
    )
    if (has_logprobs := _LOGPROBS in body.include) and tools.names and body.tool_choice != "none":
        message = f"{_LOGPROBS} cannot tell a message's tokens from a call's; drop it, or use /v1/chat/completions"
        raise InvalidRequest(message, "include")
    sampling = {"max_tokens": body.max_output_tokens, "logprobs": body.top_logprobs if has_logprobs else None}
    names = _FIELD_NAMES | ({} if body.max_output_tokens is None else {"max_tokens": "max_output_tokens"})
    return NeutralRequest(chat, options_of(body, response_format=response_format, stream_options=None), sampling, names)


def _drop_earlier_reasoning(messages: list[Message]) -> None:
    for message in dropwhile(lambda message: message.role != "user", reversed(messages)):
        message.reasoning = None


def _response_format(wanted: TextFormat | None) -> ResponseFormat | None:
    if wanted and wanted.type == "json_schema" and (wanted.name is None or wanted.schema is None):
        raise InvalidRequest("a text.format of type json_schema needs `name` and `schema` beside `type`", "text.format")
    return ResponseFormat(wanted.type, wanted) if wanted else None
