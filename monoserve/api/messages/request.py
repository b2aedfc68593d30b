"""Translates a Messages body into the neutral request."""

from typing import Any

from monoserve.api.bodies import unsupported
from monoserve.api.messages.conversation import read_system, read_turns
from monoserve.api.messages.tools import Tools
from monoserve.api.messages.wire import MessagesBody
from monoserve.api.neutral import Chat, NeutralRequest, options_of
from monoserve.api.wire import JsonSchema, ResponseFormat
from monoserve.core.errors import InvalidRequest

_UNSUPPORTED = (
    *("compaction", "container", "mcp_servers", "output_format", "prefill", "resumption", "safeguards", "thread"),
    *("response_format", "return_token_ids"),
)


def neutral(body: MessagesBody, context: int) -> NeutralRequest:
    _check_supported(body)
    tools, wanted, thinking = Tools(body.tools), body.output_config.format, body.thinking
    response_format = ResponseFormat("json_schema", JsonSchema(schema=wanted.schema)) if wanted else None
    turns = [*read_turns(body.messages, tools)]
    variables, names = body.chat_template_kwargs, {"response_format": "output_config.format"}
    # This API has no default for max_tokens, so clients send a large one that is meant for another model.
    sampling: dict[str, Any] = {"max_tokens": body.max_tokens and min(body.max_tokens, context)}
    if body.stop_sequences:
        sampling["stop"], names["stop"] = body.stop_sequences, "stop_sequences"
    if thinking:
        variables = {"enable_thinking": thinking.type != "disabled"} | variables
        # A budget of 0 also serves a model whose template cannot turn its thinking off.
        sampling["thinking_token_budget"] = 0 if thinking.type == "disabled" else thinking.budget_tokens
        names["thinking_token_budget"] = "thinking.budget_tokens"
    if body.context_management.edits:  # they all ask to keep the thinking of earlier turns, which templates would drop
        variables = {"preserve_thinking": True} | variables
    configs = (*(message.output_config for message in reversed(body.messages)), body.output_config)
    chat = Chat(
        messages=[*read_system(body.system), *turns],
        tools=tools.shown,
        loaded_tools=[*tools.loaded.values()],
        calls=tools.calls(body.tool_choice),
        response_format=response_format,
        template_variables=variables,
        reasoning_effort=next((config.effort for config in configs if config and config.effort), None),
        continue_final_message=bool(turns) and turns[-1].role == "assistant" and not turns[-1].tool_calls,
        pins_system=True,
    )
    if not chat.messages:
        raise InvalidRequest("messages says nothing; send some text", "messages")
    return NeutralRequest(chat, options_of(body, response_format=response_format, stream_options=None), sampling, names)


def _check_supported(body: MessagesBody) -> None:
    for name in _UNSUPPORTED:
        if getattr(body, name):
            raise unsupported(name)
    if body.n not in (None, 1) or body.prompt_logprobs is not None:
        raise unsupported("n" if body.prompt_logprobs is None else "prompt_logprobs")
    if not body.parallel_tool_calls:
        raise unsupported("parallel_tool_calls")
    if body.stop and body.stop_sequences:
        raise InvalidRequest("send stop_sequences or stop, but not both", "stop_sequences")
    for edit in body.context_management.edits:
        if not edit.type.startswith("clear_thinking") or edit.keep not in ("all", {"type": "all"}):
            message = f"monoserve edits no context, so it cannot do {edit.type!r}; leave out the old blocks yourself"
            raise InvalidRequest(message, "context_management")
