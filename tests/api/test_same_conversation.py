"""One conversation gives the same prompt and the same reply through chat, Responses and Messages."""

import json

import pytest

from tests.api.test_tools import with_markers
from tests.chats import real
from tests.replies.texts import write_calls
from tests.scripted import script
from tests.servers import thread_server

ROLL = {"name": "roll", "description": "Rolls a die."}
SIDES = {"type": "object", "properties": {"sides": {"type": "integer"}}, "required": ["sides"]}
ASK, AGAIN = {"role": "user", "content": "Roll a die, señor."}, {"role": "user", "content": "Again."}
CALL = {"name": "roll", "arguments": '{"sides": 6}'}
BODIES = {
    "/v1/chat/completions": {
        "tools": [{"type": "function", "function": ROLL | {"parameters": SIDES}}],
        "messages": [
            {"role": "system", "content": "Be fair."},
            *(ASK, {"role": "assistant", "content": "Four."}, AGAIN),
            {
                "role": "assistant",
                "reasoning": "A die.",
                "content": "Rolling.",
                "tool_calls": [{"id": "c1", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "2"},
        ],
    },
    "/v1/responses": {
        "tools": [{"type": "function", **ROLL, "parameters": SIDES}],
        "instructions": "Be fair.",
        "input": [
            *(ASK, {"role": "assistant", "content": "Four."}, AGAIN),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "A die."}]},
            {"role": "assistant", "content": "Rolling."},
            {"type": "function_call", "call_id": "c1", **CALL},
            {"type": "function_call_output", "call_id": "c1", "output": "2"},
        ],
    },
    "/v1/messages": {
        "tools": [ROLL | {"input_schema": SIDES}],
        "system": "Be fair.",
        "messages": [
            *(ASK, {"role": "assistant", "content": "Four."}, AGAIN),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "A die.", "signature": ""},
                    {"type": "text", "text": "Rolling."},
                    {"type": "tool_use", "id": "c1", "name": "roll", "input": {"sides": 6}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "2"}]},
        ],
    },
}
# For each template, the spelling of its calls, and what a reply writes to begin its reasoning.
TEMPLATES = {"qwen3": ("hermes", "<think>\n"), "qwen3_5_think": ("xml", "")}


def said(reply):
    """Returns a reply's reasoning, its text and its calls."""
    if "choices" in reply:
        message = reply["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        thoughts, texts = [message.get("reasoning", "")], [message["content"] or ""]
    elif "output" in reply:
        calls = [item for item in reply["output"] if item["type"] == "function_call"]
        thoughts, texts = (
            [item["content"][0]["text"] for item in reply["output"] if item["type"] == kind]
            for kind in ("reasoning", "message")
        )
    else:
        uses = [block for block in reply["content"] if block["type"] == "tool_use"]
        calls = [use | {"arguments": json.dumps(use["input"])} for use in uses]
        thoughts, texts = ([it[kind] for it in reply["content"] if it["type"] == kind] for kind in ("thinking", "text"))
    return "".join(thoughts), "".join(texts), [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_api_gives_the_same_prompt_and_the_same_reply(tiny, tmp_path, monkeypatch, template):
    folder = with_markers(tiny, tmp_path, real(template), ["</think>", "<tool_call>", "</tool_call>", "<think>"], False)
    syntax, opener = TEMPLATES[template]
    with thread_server(folder, hf_overrides={"max_position_embeddings": 4096}) as server:
        prompts, admit = [], server.model.engine.admission.admit
        note = lambda given, *rest, **named: prompts.append(list(given[0])) or admit(given, *rest, **named)  # noqa: E731
        monkeypatch.setattr(server.model.engine.admission, "admit", note)
        sampled = [said(server.post(path, body | {"max_tokens": 40, "seed": 5})) for path, body in BODIES.items()]
        with script(server, f"{opener}Low.\n</think>\n\nOnce more.\n{write_calls(syntax, [('roll', {'sides': 8})])}"):
            scripted = [said(server.post(path, body | {"max_tokens": 200})) for path, body in BODIES.items()]
        text = server.model.tokenizer.decode(prompts[0])
    assert prompts == 6 * prompts[:1] and all(word in text for word in ("Be fair.", "Rolls a die.", "señor", "A die."))
    assert sampled == 3 * sampled[:1] and any(sampled[0])
    assert scripted == 3 * [("Low.", "Once more.", [("roll", {"sides": 8})])]
