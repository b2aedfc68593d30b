"""Translates a Messages body into the neutral request.

A message is translated without a look at later ones, so a growing conversation keeps its prefix in the cache.
"""

import base64
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

import msgspec

from monoserve.api.bodies import unsupported
from monoserve.api.messages.wire import InputBlock, InputMessage, MessagesBody, MessagesTool
from monoserve.api.neutral import Calls, Chat, NeutralRequest, describe_loaded, options_of
from monoserve.api.wire import Function, FunctionCall, JsonSchema, Message, ResponseFormat, ToolCall
from monoserve.core.errors import InvalidRequest

_SIGNATURE = "monoserve:"
_BILLING = "x-anthropic-billing-header"  # Claude Code's first line, which may differ in each request
_UNSUPPORTED = (
    *("compaction", "container", "mcp_servers", "output_format", "prefill", "resumption", "thread"),
    *("response_format", "return_token_ids"),
)
_MODES: dict[str, Literal["none", "auto", "required"]] = {"none": "none", "auto": "auto", "any": "required"}
# For each place, its types of block, and the fields that each needs.
_TEXT: dict[str, tuple[str, ...]] = {"text": ("text",)}
_BLOCKS: dict[str, dict[str, tuple[str, ...]]] = {
    "system prompt": _TEXT,
    "system message": _TEXT | {"tool_addition": ("tool",), "tool_removal": ("tool",)},
    "user message": _TEXT | {"tool_result": ("tool_use_id",)},
    "assistant message": _TEXT
    | {"thinking": ("thinking",), "redacted_thinking": (), "tool_use": ("id", "name", "input")},
    "tool_result": _TEXT | {"tool_reference": ("tool_name",)},
}


def signature_of(omitted_thinking: str) -> str:
    """Returns a thinking block's signature. Clients send it back, so it carries any text that they were not shown."""
    return _SIGNATURE + base64.b64encode(omitted_thinking.encode()).decode()


def neutral(body: MessagesBody, context: int) -> NeutralRequest:
    _check_supported(body)
    tools, wanted, thinking = _Tools(body.tools), body.output_config.format, body.thinking
    response_format = ResponseFormat("json_schema", JsonSchema(schema=wanted.schema)) if wanted else None
    turns = [*_History(tools).read(body.messages)]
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
    chat = Chat(
        messages=[*_system(body.system), *turns],
        tools=tools.shown,
        loaded_tools=[*tools.loaded.values()],
        calls=tools.calls(body),
        response_format=response_format,
        template_variables=variables,
        reasoning_effort=body.output_config.effort,
        continue_final_message=bool(turns) and turns[-1].role == "assistant" and not turns[-1].tool_calls,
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
    for edit in body.context_management.edits:
        if not edit.type.startswith("clear_thinking") or edit.keep not in ("all", {"type": "all"}):
            message = f"monoserve edits no context, so it cannot do {edit.type!r}; leave out the old blocks yourself"
            raise InvalidRequest(message, "context_management")


def _system(given: str | list[InputBlock]) -> list[Message]:
    texts = (str(block.text) for block in _blocks(given, "system prompt", "system"))
    text = "\n".join(filter(None, (it.partition("\n")[2] if it.startswith(_BILLING) else it for it in texts)))
    return [Message("system", text)] if text else []


def _blocks(content: str | list[InputBlock] | None, place: str, where: str) -> list[InputBlock]:
    """Returns the content as blocks, each of a type that `place` may have, and with the fields of that type."""
    if not isinstance(content, list):
        return [InputBlock("text", content or "")]
    field, known = where.partition("[")[0], _BLOCKS[place]
    for block in content:
        if block.type not in known:
            message = f"{where} has a block of type {block.type!r}; in a {place}, monoserve takes {', '.join(known)}"
            raise InvalidRequest(message, field)
        for name in known[block.type]:
            if getattr(block, name) is None:
                raise InvalidRequest(f"{where} has a block of type {block.type}, which needs `{name}`", field)
    return content


class _Tools:
    def __init__(self, given: list[MessagesTool]) -> None:
        # Anthropic's servers would run this search. The model gets all the tools instead.
        own = [tool for tool in given if not (tool.type or "").startswith("tool_search_tool")]
        functions = [*map(_function, own)]
        self._known = {function.name: function for function in functions}
        self.shown = [it for it, tool in zip(functions, own, strict=True) if not tool.defer_loading or own != given]
        self.loaded: dict[str, Function] = {}
        self._removed: set[str] = set()

    def load(self, name: str, definition: MessagesTool | None = None) -> str:
        """Makes a tool callable, and returns its description."""
        if not (function := _function(definition) if definition else self._known.get(name)):
            return f"The tool {name} is not available."  # a long session outlives some of its tools
        self.loaded[function.name] = function
        self._removed.discard(function.name)
        return describe_loaded([function])

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def calls(self, body: MessagesBody) -> Calls:
        choice = body.tool_choice
        if choice.type == "tool":
            if choice.name is None:
                raise InvalidRequest("a tool_choice of type tool needs `name`", "tool_choice")
            return Calls("required", [choice.name], is_named=True)
        names = [tool.name for tool in (*self.shown, *self.loaded.values()) if tool.name not in self._removed]
        return Calls(_MODES[choice.type], names, not choice.disable_parallel_tool_use)


def _function(tool: MessagesTool) -> Function:
    if tool.type not in (None, "custom"):
        message = f"tools has the type {tool.type!r}, which Anthropic defines; give the tool an `input_schema` instead"
        raise InvalidRequest(message, "tools")
    if tool.name is None or tool.input_schema is None:
        raise InvalidRequest("each of tools needs `name` and `input_schema`", "tools")
    description = tool.description
    if tool.input_examples:
        description = (
            f"{description or ''}\n\nExample inputs: {msgspec.json.encode(tool.input_examples).decode()}".strip()
        )
    fields = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    try:
        return msgspec.convert(fields, Function)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"one of tools is not valid: {error}".replace("`$.", "`"), "tools") from None


class _History:
    def __init__(self, tools: _Tools) -> None:
        self._tools = tools
        self._called: dict[str | None, str | None] = {}  # the tool's name for each call's id

    def read(self, given: list[InputMessage]) -> Iterator[Message]:
        """Consecutive messages of one role are one turn in this API."""
        for role, run in groupby(enumerate(given), lambda each: each[1].role):
            blocks = [b for i, message in run for b in _blocks(message.content, f"{role} message", f"messages[{i}]")]
            yield from {"user": self._user, "assistant": self._assistant, "system": self._system}[role](blocks)

    def _user(self, blocks: list[InputBlock]) -> Iterator[Message]:
        """Results come first, because templates want them straight after their calls."""
        results = [block for block in blocks if block.type == "tool_result"]
        yield from map(self._result, results)
        if (text := _text(blocks)) or not results:
            yield Message("user", text)

    def _result(self, block: InputBlock) -> Message:
        if (call_id := block.tool_use_id) not in self._called:
            message = f"messages has a tool_result for {call_id!r}, but no tool_use before it has that id"
            raise InvalidRequest(message, "messages")
        parts = _blocks(block.content, "tool_result", "messages")
        text = "\n".join(str(it.text) if it.type == "text" else self._tools.load(str(it.tool_name)) for it in parts)
        return Message("tool", f"Error: {text}" if block.is_error else text, self._called[call_id], call_id)

    def _assistant(self, blocks: list[InputBlock]) -> Iterator[Message]:
        uses = [block for block in blocks if block.type == "tool_use"]
        self._called |= {use.id: use.name for use in uses}
        calls = [ToolCall(id=use.id, function=FunctionCall(str(use.name), use.input)) for use in uses]
        thoughts = "\n".join(filter(None, (_thought(block) for block in blocks if block.type == "thinking")))
        if (text := _text(blocks)) or calls or thoughts:
            yield Message("assistant", text, tool_calls=calls or None, reasoning=thoughts or None)

    def _system(self, blocks: list[InputBlock]) -> Iterator[Message]:
        if text := _text(blocks):
            yield Message("system", text)
        changes = []
        for block in blocks:
            if block.type == "tool_addition" and block.tool:
                changes.append(self._tools.load(str(block.tool.name), block.tool.definition))
            elif block.type == "tool_removal" and block.tool:
                changes.append(self._tools.remove(str(block.tool.name)))
        if changes:  # a tool's description may come from anyone, and only in a user's text do control tokens stay text
            yield Message("user", "\n".join(changes))


def _text(blocks: list[InputBlock]) -> str:
    return "\n".join(str(block.text) for block in blocks if block.type == "text")


def _thought(block: InputBlock) -> str:
    if block.thinking or not (block.signature or "").startswith(_SIGNATURE):
        return block.thinking or ""
    try:
        return base64.b64decode(str(block.signature).removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise InvalidRequest("a thinking block's signature has been changed; send it as it came", "messages") from None
