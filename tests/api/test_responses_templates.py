"""Conversations in the shape that Codex sends, under the real chat templates."""

import re

import msgspec
import pytest

from monoserve.api.response_store import ResponseStores
from monoserve.api.responses.conversation import Conversation
from monoserve.api.responses.request import neutral
from monoserve.api.responses.tools import Tools
from monoserve.api.responses.wire import ResponsesBody
from monoserve.core.memory_budget import Claim, MemoryBudget
from tests.chats import TEMPLATES, Chats, real

PARAMETERS = {"type": "object", "properties": {"line": {"type": "string", "description": "What to run."}}}
RUN = {"type": "function", "name": "run", "description": "Runs a line.", "parameters": PARAMETERS}
EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "regex", "definition": "GRAMMAR.*"}}
TOOLS = [{"type": "namespace", "name": "box", "description": "ABOUT", "tools": [RUN]}, EDIT, {"type": "web_search"}]


def says(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}


def thinks(text):
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


# Each numbered word must reach the model. Codex sends a request after each of these steps.
STEPS = [
    [says("developer", "word1"), says("developer", "word2", "word3"), says("user", "word4"), says("user", "word5")],
    [
        thinks("THOUGHT"),
        says("assistant", "word6"),
        {"type": "function_call", "call_id": "a", "namespace": "box", "name": "run", "arguments": '{"line":"word7"}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "edit", "input": "word8\n"},
        {"type": "function_call_output", "call_id": "a", "output": "word9"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "word10"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "word11"},  # a script may report twice
    ],
    [{"type": "function_call_output", "name": "news", "output": "word12"}],
    [says("developer", "word13"), says("developer", "word14"), says("user", "word15")],
    [says("assistant", "word16"), says("developer", "word17"), says("user", "word18"), says("developer", "word19")],
]


def prompt(chats, items, **fields):
    body = msgspec.convert({"input": items} | fields, ResponsesBody)
    conversation = Conversation(body, ResponseStores(0).of(""), Claim(MemoryBudget(2**30)))
    chat = neutral(body, conversation, Tools(body.tools)).input
    tools = [{"function": tool} for tool in msgspec.to_builtins(chat.tools)]
    return chats.text(msgspec.to_builtins(chat.messages), tools=tools, chat_template_kwargs=chat.template_variables)


def words(text):
    return sorted(re.findall(r"word\d+", text))


@pytest.mark.parametrize("name", [*TEMPLATES, "gptoss"])
def test_no_text_and_no_tool_is_lost(tiny, name):
    chats, items = Chats(tiny, real(name)), []
    for step in STEPS:
        items += step
        text = prompt(chats, items, tools=TOOLS)
        assert words(text) == words(str(items))
        assert all(each in text for each in ("box__run", "ABOUT", "edit", "GRAMMAR"))
    assert words(prompt(chats, items)) == words(str(items))  # it sends no tools when it asks for a summary


@pytest.mark.parametrize("name", ["qwen3_6", "qwen3_8"])
def test_reasoning_context_sets_the_switch_of_a_template_that_has_one(tiny, name):
    chats, items = Chats(tiny, real(name)), [item for step in STEPS for item in step]
    texts = [prompt(chats, items, reasoning={"context": context}) for context in ("all_turns", "current_turn")]
    assert ["THOUGHT" in text for text in texts] == [True, False]
