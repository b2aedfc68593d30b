"""Converts a Responses body to the equivalent chat body."""

from operator import attrgetter
from typing import Any

import msgspec

from monoserve.api.bodies import unsupported
from monoserve.api.responses_wire import ResponsesBody, ResponsesTool, ResponsesToolChoice, TextFormat
from monoserve.api.wire import (
    AllowedTools,
    ChatBody,
    Function,
    FunctionTool,
    GenerationBody,
    Message,
    ResponseFormat,
    ToolChoice,
)
from monoserve.core.errors import InvalidRequest

_LOGPROBS = "message.output_text.logprobs"
# Unsupported fields, each with the values that have no effect and are therefore accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (None, 1),
    "prompt_logprobs": (None,),
    "reasoning.context": (None, "auto"),
    "reasoning.experimental": (None, {}),
    "reasoning.mode": (None, "standard"),
    "return_token_ids": (False,),
    "text.verbosity": (None, "medium"),
    "truncation": ("disabled",),
}


def check_supported(body: ResponsesBody) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if attrgetter(name)(body) not in harmless:
            raise unsupported(name)
    if body.response_format:
        raise InvalidRequest("this route spells response_format as text.format; send that", "response_format")
    if _LOGPROBS in body.include and body.tools and body.tool_choice != "none":
        message = f"{_LOGPROBS} cannot tell a message's tokens from a call's; drop it, or use /v1/chat/completions"
        raise InvalidRequest(message, "include")


def as_chat(body: ResponsesBody, messages: list[Message]) -> ChatBody:
    shared = {name: getattr(body, name) for name in GenerationBody.__struct_fields__}
    shared |= {"response_format": _response_format(body.text.format), "stream_options": None}
    has_logprobs = _LOGPROBS in body.include
    return ChatBody(
        **shared,
        messages=messages,
        max_completion_tokens=body.max_output_tokens,
        logprobs=has_logprobs,
        top_logprobs=body.top_logprobs if has_logprobs else 0,
        tools=[_tool(tool, "tools") for tool in body.tools],
        tool_choice=body.tool_choice if isinstance(body.tool_choice, str) else _tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=body.chat_template_kwargs,
        reasoning_effort=body.reasoning.effort,
    )


def _response_format(wanted: TextFormat | None) -> ResponseFormat | None:
    if wanted and wanted.type == "json_schema" and (wanted.name is None or wanted.schema is None):
        raise InvalidRequest("a text.format of type json_schema needs `name` and `schema` beside `type`", "text.format")
    return ResponseFormat(wanted.type, wanted) if wanted else None


def _tool_choice(choice: ResponsesToolChoice) -> ToolChoice:
    if choice.type != "allowed_tools":
        return ToolChoice("function", _tool(ResponsesTool(choice.type, choice.name), "tool_choice").function)
    if choice.mode is None or choice.tools is None:
        raise InvalidRequest("a tool_choice of type allowed_tools needs `mode` and `tools`", "tool_choice")
    tools = [_tool(tool, "tool_choice") for tool in choice.tools]
    return ToolChoice("allowed_tools", allowed_tools=AllowedTools(choice.mode, tools))


def _tool(tool: ResponsesTool, field: str) -> FunctionTool:
    if tool.type != "function":
        raise InvalidRequest(f"{field} has the type {tool.type!r}; monoserve has only tools of type function", field)
    if tool.name is None:
        raise InvalidRequest(f"a function in {field} needs `name` beside `type`, not inside `function`", field)
    try:
        return FunctionTool(function=msgspec.convert(tool, Function, from_attributes=True))
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"a function in {field} is not valid: {error}".replace("`$.", "`"), field) from None
