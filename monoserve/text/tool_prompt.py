"""Tools as plain text in the Hermes form, for a chat template that would drop them without a word."""

import json
from typing import Any

Messages = list[dict[str, Any]]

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


def spell_calls(messages: Messages) -> Messages:
    """Calls join their message's text, and a run of results becomes one message of the user's."""
    spelled: Messages = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before.get("role") == "tool":
                spelled[-1]["content"] += "\n" + text
            else:
                spelled.append({"role": "user", "content": text})
        elif calls := message.get("tool_calls"):
            texts = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
            spelled.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *texts]))})
        else:
            spelled.append(message)
    return spelled


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
