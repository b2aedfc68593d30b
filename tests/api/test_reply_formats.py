"""Gemma 4's and Qwen3.5's real templates on a tiny model, with no parser flag, through the official client."""

import json
from types import SimpleNamespace

import pytest

from tests.api.test_structured import ASK, CHAT, DIGIT, brief, formatted, record
from tests.api.test_tools import ROLL, WEATHER, Weather, both_ways, calls_of, with_markers
from tests.chats import real, says
from tests.pair.router import Growth
from tests.replies.texts import write_calls
from tests.scripted import script
from tests.servers import thread_server
from tests.whole import make_whole

# In each list of markers, the first ends the reasoning and the second begins a call.
FAMILIES = {
    "gemma4": SimpleNamespace(
        template="gemma4_v10",
        markers=["<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<turn|>", "<|tool_response>"],
        are_special=True,
        ends=("<turn|>", "<|tool_response>"),
        syntax="gemma",
        thought="<|channel>thought\nA die.\n<channel|>",
        result='response:roll{value:<|"|>4<|"|>}<tool_response|><|channel>thought\n',
    ),
    "qwen3.5": SimpleNamespace(
        template="qwen3_5_think",
        markers=["</think>", "<tool_call>", "</tool_call>", "<think>"],
        are_special=False,
        ends=("<|end|>", "<|end|>"),
        syntax="xml",
        thought="A die.\n</think>\n\n",
        result="<tool_response>\n4\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n",
    ),
}
CALLS = [("roll", {"sides": 6}), ("other", {"city": 'Zürich, {"a"}'})]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def served(family, tiny, tmp_path_factory):
    parent = tmp_path_factory.mktemp(family.syntax)
    folder = with_markers(tiny, parent, real(family.template), family.markers, family.are_special)
    with thread_server(folder, hf_overrides={"max_position_embeddings": 4096}) as server:
        yield server


def test_a_chat_reasons_calls_and_answers_the_result(served, family):
    options = {"tools": [ROLL], "reasoning_effort": "high"}
    with script(served, f"{family.thought}Rolling.\n{write_calls(family.syntax, CALLS)}"):
        [choice] = both_ways(served, **options).choices
    assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("A die.", "Rolling.", CALLS)
    assert choice.finish_reason == "tool_calls"
    del choice.message.tool_calls[1:]
    messages = [*ASK, choice.message, {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "4"}]
    with script(served, f"Even.{family.markers[0]}Four."):
        create = served.client().chat.completions.create
        reply = create(model="m", messages=messages, extra_body={"return_token_ids": True}, **options)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("Even.", "Four.")
    prompt = served.model.tokenizer.decode(reply.prompt_token_ids)
    assert prompt.index("A die.") < prompt.index("Rolling.") < prompt.index(write_calls(family.syntax, CALLS[:1]))
    assert prompt.endswith(family.result)


def test_a_response_reasons_calls_and_answers_the_result(served, family):
    responses = served.client().responses
    options = {"model": "m", "tools": [{"type": "function", **ROLL["function"]}], "reasoning": {"effort": "high"}}
    options["tools"][0]["strict"] = False  # a script cannot follow a grammar
    given = [*ASK, {"role": "developer", "content": "Be quick."}]
    with script(served, family.thought + write_calls(family.syntax, CALLS[:1])):
        whole = responses.create(input=given, instructions="Be fair.", **options)
        events = list(responses.create(input=given, stream=True, **options))
    thought, call = whole.output
    assert (thought.content[0].text, call.name, json.loads(call.arguments)) == ("A die.", *CALLS[0])
    for kind, text in {"reasoning_text": "A die.", "function_call_arguments": call.arguments}.items():
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == text
    given += [*whole.output, {"type": "function_call_output", "call_id": call.call_id, "output": "4"}]
    with script(served, f"Even.{family.markers[0]}Four."):
        assert responses.create(input=given, **options).output_text == "Four."


def test_without_thinking_the_reply_is_content(served):
    with script(served, "Four."):
        reply = both_ways(served, chat_template_kwargs={"enable_thinking": False})
    assert (reply.choices[0].message.content, reply.usage.completion_tokens_details.reasoning_tokens) == ("Four.", 0)


def test_calls_are_enforced(served, family):
    # Under `auto`, only a marker that is a special token commits the model to a call.
    for tool_choice in ["required", {"type": "function", "function": {"name": "Weather"}}] + [
        "auto"
    ] * family.are_special:
        bias = brief(served) | {"303": 4} | ({"301": 100, "399": 20} if tool_choice == "auto" else {})
        fields = {"tools": [WEATHER], "tool_choice": tool_choice, "parallel_tool_calls": False, "max_tokens": 300}
        for choice in both_ways(served, n=2, logit_bias=bias, reasoning_effort="none", **fields).choices:
            [(name, given)] = calls_of(choice)
            assert name == "Weather" and Weather(**given) and choice.message.content is None


def test_a_format_is_enforced_after_the_reasoning(served, family):
    bias = brief(served) | {"300": 4, "304": 100 * family.are_special}  # Qwen's prompt opens the block itself
    fields = {"reasoning_effort": "low", "max_tokens": 300} | formatted(record(a=DIGIT))
    choices = both_ways(served, n=4, logit_bias=bias, **fields).choices
    assert all(json.loads(choice.message.content)["a"] in range(10) for choice in choices)
    assert any(len(getattr(choice.message, "reasoning", "")) > 5 for choice in choices)


def test_a_turn_ends_after_text_and_after_calls(served, family):
    """The checkpoint names neither of Gemma's ends as an EOS token."""
    after_text, after_calls = family.ends
    for text, expected in {
        f"Four.{after_text}": ("Four.", "stop"),
        write_calls(family.syntax, CALLS) + after_calls: (None, "tool_calls"),
    }.items():
        with script(served, f"{text}More."):
            [choice] = both_ways(served, tools=[ROLL], reasoning_effort="none").choices
        assert (choice.message.content, choice.finish_reason) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_chats_hit_the_prefix_cache_of_the_familys_own_model_at_the_default_block_size(name, tmp_path):
    family, (whole, _) = FAMILIES[name], make_whole(tmp_path, name)
    folder = with_markers(whole, tmp_path, real(family.template), family.markers, family.are_special)
    with thread_server(folder, block_size=64) as server:

        def send(*messages, **fields):
            """Returns the prompt, and how many of its tokens were cached."""
            body = {"messages": messages, "max_tokens": 20, "return_token_ids": True} | fields
            reply = server.post(CHAT, body)
            return reply["prompt_token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        for effort in ("high", "none"):  # the next turn lacks the reasoning, and any tokens that opened or closed it
            empty, _ = send(says("user", effort), reasoning_effort=effort)
            question = says("user", effort + "?" * (4 * 64 + 1 - len(empty)))  # those tokens begin a block
            send(question, reasoning_effort=effort)
            answer = says("assistant", "Four.", reasoning="A die.")
            assert send(question, answer, *ASK, reasoning_effort=effort)[1] in (192, 256)
        system = says("system", "Be fair. " * 23)
        assert [send(system, says("user", letter * 150))[1] for letter in "abc"][2] == 192
        growth, (prompt, _) = Growth(server), send(says("user", "d" * 300), n=3)
        assert growth.computed < len(prompt) + 2 * 72
