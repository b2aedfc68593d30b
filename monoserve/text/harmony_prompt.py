"""Renders a chat as Harmony, in place of gpt-oss's Jinja template.

That template loses all calls of a message but the first, later system messages and preambles, and it quotes results.
"""

import itertools
from collections.abc import Iterator
from datetime import date
from typing import Any, NamedTuple

import msgspec

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.settings import TextSettings
from monoserve.text.chat_template import nearest_effort
from monoserve.text.control_tokens import ControlTokens
from monoserve.text.encoder import PromptLimits
from monoserve.text.history import Message, Messages, is_system, with_results
from monoserve.text.replies.harmony_header import (
    ANALYSIS,
    CALL,
    CHANNEL,
    CHANNELS,
    COMMENTARY,
    CONSTRAIN,
    END,
    FINAL,
    FUNCTIONS,
    MESSAGE,
    START,
)
from monoserve.text.template_sandbox import Cost
from monoserve.text.typescript import write_namespace

IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_EFFORTS = ("low", "medium", "high")


class AnswerSchema(NamedTuple):
    name: str | None
    description: str | None
    schema: dict[str, Any]


class HarmonyChat(NamedTuple):
    messages: Messages  # the arguments of calls are text
    functions: list[dict[str, Any]]
    answer_schema: AnswerSchema | None
    variables: dict[str, Any]
    add_generation_prompt: bool
    is_continued: bool


class _Message(NamedTuple):
    """A message in Harmony's sense. An assistant's message in a chat may become several."""

    author: str
    text: str
    channel: str = ""
    recipient: str = ""


class HarmonyTemplate:
    def __init__(self, settings: TextSettings, controls: ControlTokens) -> None:
        self._controls = controls
        self._date = settings.system_start_date
        self._defaults = {"model_identity": IDENTITY, "reasoning_effort": "medium"}
        self._defaults |= settings.default_chat_template_kwargs
        try:
            self._system_text({}, has_tools=False)
        except InvalidRequest as error:
            raise StartupError(f"--default-chat-template-kwargs is not usable: {error}") from None

    def render(self, chat: HarmonyChat, limits: PromptLimits) -> str:
        """Returns the prompt for `ControlTokens.encode`. Whoever wrote a text, it cannot become a control token."""
        cost, given = Cost(limits), chat.messages
        if chat.is_continued and "tool_calls" in given[-1]:
            raise InvalidRequest("a message with tool_calls cannot be continued", "continue_final_message")
        instructions, rest = (given[0]["content"], given[1:]) if is_system(given[0]) else ("", given)
        developer_text = _developer_text(instructions, chat.functions, chat.answer_schema, cost)
        messages = [_Message("system", self._system_text(chat.variables, bool(chat.functions)))]
        messages += [_Message("developer", developer_text)] if developer_text else []
        messages += _without_old_reasoning(list(_history(rest, chat.is_continued)), chat.is_continued)
        text = "".join(cost.hold(self._write(message, limits)) for message in messages)
        if chat.is_continued:
            return text.removesuffix(END)
        return f"{text}{START}assistant" if chat.add_generation_prompt else text

    def _system_text(self, variables: dict[str, Any], has_tools: bool) -> str:
        variables = self._defaults | variables
        identity, effort = variables["model_identity"], nearest_effort(variables["reasoning_effort"], _EFFORTS)
        if effort not in _EFFORTS:
            message = f"reasoning_effort must be low, medium or high for this model, not {effort!r:.50}"
            raise InvalidRequest(message, "reasoning_effort")
        if not isinstance(identity, str):
            raise InvalidRequest("model_identity must be a text", "chat_template_kwargs")
        if variables.get("builtin_tools"):
            raise InvalidRequest("builtin_tools is not supported; send functions in `tools`", "chat_template_kwargs")
        lines = [identity, "Knowledge cutoff: 2024-06", f"Current date: {self._date or date.today()}", ""]
        lines += [f"Reasoning: {effort}", ""]
        lines += [f"# Valid channels: {', '.join(CHANNELS)}. Channel must be included for every message."]
        lines += ["Calls to these tools must go to the commentary channel: 'functions'."] if has_tools else []
        return "\n".join(lines)

    def _write(self, message: _Message, limits: PromptLimits) -> str:
        limits.check_client()
        author, text, channel, recipient = message
        header = self._controls.protect(author, limits) + (CHANNEL + channel if channel else "")
        header += f" to={self._controls.protect(recipient, limits)}" if recipient else ""
        kind, end = (f" {CONSTRAIN}json", CALL) if recipient and author == "assistant" else ("", END)
        return f"{START}{header}{kind}{MESSAGE}{self._controls.protect(text, limits)}{end}"


def _developer_text(instructions: str, functions: list[dict[str, Any]], answer: AnswerSchema | None, cost: Cost) -> str:
    sections = [_instructions(instructions)] if instructions else []
    if functions:
        sections += ["# Tools", "## functions", write_namespace(functions, cost)]
    if answer:
        comment = f"// {answer.description}\n" if answer.description else ""
        schema = msgspec.json.encode(answer.schema).decode()
        sections += ["# Response Formats", f"## {answer.name or 'response'}", comment + schema]
    return "\n\n".join(sections)


def _instructions(text: str) -> str:
    return f"# Instructions\n\n{text}"


def _history(messages: Messages, is_continued: bool) -> Iterator[_Message]:
    preambles, names = _preambles(messages), dict[str | None, str]()
    for message, results in with_results(messages):
        role, text, calls = message["role"], message["content"], message.get("tool_calls", [])
        has_text = bool(text) or (is_continued and message is messages[-1])
        if role == "tool":
            results = [message, *results]
        elif role == "user":
            yield _Message(f"user:{message['name']}" if message.get("name") else "user", text)
        elif role != "assistant":
            if has_text:
                yield _Message("developer", _instructions(text))
        else:
            if reasoning := message.get("reasoning"):
                yield _Message(role, reasoning, ANALYSIS)
            if has_text:
                yield _Message(role, text, COMMENTARY if id(message) in preambles else FINAL)
            for function in (call["function"] for call in calls):
                yield _Message(role, function["arguments"], COMMENTARY, FUNCTIONS + function["name"])
        names |= {call["id"]: call["function"]["name"] for call in calls if "id" in call}
        for name, result in _named_results(calls, results, names):
            yield _Message(FUNCTIONS + name, result, COMMENTARY, "assistant")


def _preambles(messages: Messages) -> set[int]:
    """Returns the `id` of each message whose text leads to calls. Some clients send the calls in the next message."""
    found, leads_to_calls = set(), False
    for message in reversed(messages):
        if leads_to_calls := message["role"] == "assistant" and (leads_to_calls or "tool_calls" in message):
            found.add(id(message))
    return found


def _named_results(calls: Messages, results: Messages, names: dict[str | None, str]) -> list[tuple[str, str]]:
    """Returns the tool's name and the text of each result. `names` has the tool for the id of each call so far.

    Harmony has no ids. So if one tool was called twice, only the order can show which result answers which call.
    """
    called = [call["function"]["name"] for call in calls]
    if len(set(called)) < len(called):
        places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
        if all(result.get("tool_call_id") in places for result in results):
            results = sorted(results, key=lambda result: places[result["tool_call_id"]])

    def name_of(result: Message, in_order: str) -> str:
        return names.get(result.get("tool_call_id")) or result.get("name") or in_order

    in_order = itertools.chain(called, itertools.repeat("unknown"))
    return [(name_of(result, next(in_order)), result["content"]) for result in results]


def _without_old_reasoning(messages: list[_Message], is_continued: bool) -> list[_Message]:
    """Drops the reasoning before the last finished answer. The model needs the rest, to go on after a call's result."""
    finished = messages[:-1] if is_continued else messages
    last = max((place for place, message in enumerate(finished) if message.channel == FINAL), default=0)
    return [message for place, message in enumerate(messages) if place >= last or message.channel != ANALYSIS]
