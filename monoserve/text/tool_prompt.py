"""Tools as plain text in the Hermes form, for a chat template that would drop them without a word."""

import itertools
import json
from typing import Any

from monoserve.text.history import END_OF_THOUGHT, Message, Messages

TAGS = ("<tools>", "</tools>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>

To call one, write this, once for each call:
<tool_call>
{{"name": the function's name, "arguments": its arguments as a JSON object}}
</tool_call>"""


def describe_tools(messages: Messages, tools: list[dict[str, Any]], may_add_system: bool) -> Messages:
    text = _INSTRUCTIONS.format("\n".join(map(_json, tools)))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if may_add_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def spell_calls(messages: Messages, drops_thoughts: bool) -> Messages:
    """Writes calls into their message's text, and turns each run of results into one user message.

    A template that `drops_thoughts` cuts an assistant's text at END_OF_THOUGHT, so that tag is JSON-escaped inside
    calls.
    """
    spelled: Messages = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            spelled.append({"role": "user", "content": "\n".join(results)})
        else:
            spelled += (_with_calls_as_text(message, drops_thoughts) for message in run)
    return spelled


def _with_calls_as_text(message: Message, drops_thoughts: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = "\n".join(f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"])
    if drops_thoughts:
        calls = calls.replace(END_OF_THOUGHT, END_OF_THOUGHT.replace("/", "\\/"))
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], calls]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
