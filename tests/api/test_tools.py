"""Tool calls and reasoning in chats, through the official client."""

import json
import shutil
from typing import Annotated, Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.api.test_structured import ASK, CHAT, DIGIT, brief, formatted, record
from tests.checkpoints import edit_json
from tests.scripted import script
from tests.servers import thread_server


class Weather(pydantic.BaseModel):
    city: Annotated[str, pydantic.Field(max_length=8)]
    unit: Literal["C", "F"]


WEATHER = openai.pydantic_function_tool(Weather)
ROLL = {"type": "function", "function": {"name": "roll", "parameters": record(sides=DIGIT)}}
TWO_CALLS = (
    'Let me look.\n<tool_call>\n{"name": "Weather", "arguments": {"city": "Zürich", "unit": "C"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "roll", "arguments": {"sides": 6}}\n</tool_call>'
)
# It shows tools, developers and thinking, and has Mistral's calls.
TEMPLATE = """{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}
{% for m in messages %}{{ 'DEV' if m.role == 'developer' else m.role }}:{{ m.content | trim }}
{% for call in m.tool_calls %}
[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def with_markers(tiny, parent, template, markers, special=True):
    """A copy of the checkpoint with another template, whose tokens from 300 on are the markers."""
    folder = shutil.copytree(tiny, parent / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    stored = json.loads((folder / "tokenizer.json").read_text())
    for token, marker in enumerate(markers, 300):
        stored["model"]["vocab"][marker] = stored["model"]["vocab"].pop(f"Ġ{token:x}")
        stored["added_tokens"].append(stored["added_tokens"][0] | {"id": token, "content": marker, "special": special})
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return folder


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    """Its markers are special tokens, which a plain reply would skip."""
    markers = ["<think>", "</think>", "[TOOL_CALLS]", "[ARGS]"]
    with thread_server(with_markers(tiny, tmp_path_factory.mktemp("thinker"), TEMPLATE, markers)) as server:
        yield server


def both_ways(server, **fields):
    """The plain reply, once it and every chunk have validated and the joined stream has matched it."""
    body = {"messages": ASK, "seed": 0} | fields
    plain = ChatCompletion.model_validate(server.post(CHAT, body), strict=True)
    events = server.post(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})
    *chunks, last = (ChatCompletionChunk.model_validate(event, strict=True) for event in events)
    assert (last.usage.completion_tokens, last.usage.completion_tokens_details) == (
        plain.usage.completion_tokens,
        plain.usage.completion_tokens_details,
    )
    for whole in plain.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [whole.finish_reason]
        for field in ("content", "reasoning"):
            joined = "".join(getattr(each.delta, field, None) or "" for each in own)
            assert joined == (getattr(whole.message, field, None) or "")
        calls = []
        for piece in (piece for each in own for piece in each.delta.tool_calls or ()):
            if piece.id:
                calls.append([piece.function.name, ""])
            calls[piece.index][1] += piece.function.arguments
        assert calls == [[call.function.name, call.function.arguments] for call in whole.message.tool_calls or ()]
    return plain


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def prompt_of(server, **fields):
    tokens = server.post(CHAT + "/render", fields)["token_ids"]
    assert tokens == server.post("/tokenize", fields)["tokens"]
    return server.model.tokenizer.decode(tokens)


def test_auto_reads_parallel_calls(server):
    with script(server, TWO_CALLS):
        [choice] = both_ways(server, tools=[ROLL]).choices
        [single] = both_ways(server, tools=[ROLL], parallel_tool_calls=False).choices
    assert calls_of(choice) == [("Weather", {"city": "Zürich", "unit": "C"}), ("roll", {"sides": 6})]
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2 and calls_of(single) == calls_of(choice)[:1]


def test_tool_calls_is_the_finish_reason_only_with_a_call(server):
    with script(server, "No need <tool"):
        [choice] = both_ways(server, tools=[ROLL]).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("No need <tool", None, "stop")
    with script(server, TWO_CALLS):
        [choice] = both_ways(server, tools=[ROLL], tool_choice="none").choices
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (TWO_CALLS, None, "stop")
        [choice] = both_ways(server, tools=[ROLL], stop=["Zür"]).choices
        assert choice.message.tool_calls[0].function.arguments == '{"city": "' and choice.stop_reason == "Zür"
        assert choice.finish_reason == "stop"


def test_a_broken_call_is_not_reported_as_finished(server):
    with script(server, '<tool_call>{"name":"a","arguments":{"a":b}}<tool_call>{"name":"a"}'):
        [choice] = both_ways(server, tools=[ROLL]).choices
        response = server.post("/v1/responses", {"input": "Roll.", "tools": [{"type": "function", **ROLL["function"]}]})
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("stop", 2)
    assert [item["status"] for item in response["output"]] == ["incomplete", "completed"]


def test_a_call_in_a_thought_that_is_never_closed_is_a_call(thinker):
    text = '<think>A die.\n[TOOL_CALLS]roll[ARGS]{"sides": 6}'
    with script(thinker, text):
        reply = both_ways(thinker, tools=[ROLL])
        [cut] = both_ways(thinker, tools=[ROLL], max_tokens=reply.usage.completion_tokens - 1).choices
    [choice] = reply.choices
    assert (choice.message.reasoning, calls_of(choice)) == ("A die.", [("roll", {"sides": 6})])
    assert choice.finish_reason == "tool_calls"
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("A die.\n") + 1
    assert (cut.message.reasoning, calls_of(cut), cut.finish_reason) == (text.removeprefix("<think>"), [], "length")


@pytest.mark.parametrize("name", ["server", "thinker"])
def test_required_is_enforced_on_any_model(request, name):
    server = request.getfixturevalue(name)
    fields = {"tools": [WEATHER, ROLL], "tool_choice": "required", "reasoning_effort": "none"}
    choices = both_ways(server, n=12, temperature=2, logit_bias=brief(server), **fields).choices
    assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}
    calls = [call for choice in choices for call in calls_of(choice)]
    assert {name for name, _ in calls} == {"Weather", "roll"}
    assert all(Weather(**given) if name == "Weather" else given["sides"] in range(10) for name, given in calls)
    for budget in (2, 12):
        assert both_ways(server, max_tokens=budget, **fields).choices[0].finish_reason == "length"


def test_a_named_or_allowed_tool_is_the_only_one_called(server):
    named = {"type": "function", "function": {"name": "roll"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    fields = {"tools": [WEATHER, ROLL], "n": 4, "logit_bias": brief(server)}
    for choice in both_ways(server, tool_choice=named, **fields).choices:
        assert ([name for name, _ in calls_of(choice)], choice.finish_reason) == (["roll"], "stop")
    for choice in both_ways(server, tool_choice=allowed, **fields).choices:
        assert ({name for name, _ in calls_of(choice)}, choice.finish_reason) == ({"roll"}, "tool_calls")


def test_a_strict_tool_is_enforced_once_the_model_begins_a_call(thinker):
    fields = {"tools": [WEATHER], "parallel_tool_calls": False, "reasoning_effort": "none", "n": 4}
    for choice in both_ways(thinker, logit_bias=brief(thinker) | {"302": 100, "399": 20}, **fields).choices:
        [(name, given)] = calls_of(choice)
        assert name == "Weather" and Weather(**given) and len(choice.message.tool_calls[0].id) == 9


def test_a_round_trip_with_the_clients_helpers(server):
    chat = server.client().chat.completions
    options = {"model": "m", "tools": [WEATHER], "seed": 2, "logit_bias": brief(server)}
    asked = chat.parse(messages=ASK, tool_choice="required", parallel_tool_calls=False, **options).choices[0].message
    with chat.stream(messages=ASK, tool_choice="required", parallel_tool_calls=False, **options) as stream:
        [done] = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
    [call] = asked.tool_calls
    assert isinstance(done.parsed_arguments, Weather) and done.parsed_arguments == call.function.parsed_arguments
    messages = [*ASK, asked, {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}]
    with script(server, "It is warm."):
        options["tools"] = [ROLL]  # a script cannot follow a strict tool's grammar
        answer = chat.create(messages=messages, extra_body={"return_token_ids": True}, **options)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("It is warm.", "stop")
    prompt = server.model.tokenizer.decode(answer.prompt_token_ids)
    spelt = json.dumps({"name": "Weather", "arguments": json.loads(call.function.arguments)}, ensure_ascii=False)
    assert prompt.index('"name": "roll"') < prompt.index(spelt) < prompt.index("<tool_response>\n21 degrees")


def test_a_template_that_knows_tools_is_given_them(thinker):
    call = {"id": "1", "type": "function", "function": {"name": "roll", "arguments": '{"sides":6}'}}
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "assistant", "tool_calls": [call]}]
    assert prompt_of(thinker, messages=messages, tools=[ROLL]) == (
        f'[TOOLS]{json.dumps([ROLL])}DEV:Be brief.\nassistant:\n[TOOL_CALLS]roll[ARGS]{{"sides": 6}}assistant:'
    )


def test_a_template_that_only_mentions_tools_and_has_no_system_role_loses_nothing(tiny):
    template = (
        "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}"
        "{{ m['tools'] }}{% if m.content is none %}{{ m.tool_calls }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    call = {"id": "1", "type": "function", "function": {"name": "roll", "arguments": '{"sides":6}'}}
    messages = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "4"}]
    with thread_server(tiny, chat_template=template) as server:
        prompt = prompt_of(server, messages=messages, tools=[ROLL])
    assert prompt.index(json.dumps(ROLL)) < prompt.index("Go on.][<tool_call>") < prompt.index('{"sides": 6}')
    assert prompt.endswith("[<tool_response>\n4\n</tool_response>]")


def test_continue_final_message(server, thinker):
    messages = [*ASK, {"role": "assistant", "content": "<think>So "}]
    assert prompt_of(server, messages=messages, continue_final_message=True).endswith("<think>So ")
    assert prompt_of(thinker, messages=messages, continue_final_message=True).endswith("<think>So")  # it trims
    with script(thinker, "it is.</think>Yes."):
        [choice] = both_ways(thinker, messages=messages, continue_final_message=True).choices
    assert (choice.message.reasoning, choice.message.content) == ("it is.", "Yes.")


def test_reasoning(server, thinker):
    text = '<think>\nA die.\n</think>\n\n[TOOL_CALLS]roll[ARGS]{"sides": 6}'
    with script(thinker, text):
        reply, hidden = both_ways(thinker, tools=[ROLL]), both_ways(thinker, tools=[ROLL], include_reasoning=False)
    [choice] = reply.choices
    assert (choice.message.reasoning, choice.message.content) == ("A die.", None)
    assert calls_of(choice) == calls_of(hidden.choices[0]) == [("roll", {"sides": 6})]
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("\nA die.\n") + 2
    assert not hasattr(hidden.choices[0].message, "reasoning")
    with script(server, "<think>a</think>b"):  # its template does not think
        assert both_ways(server).choices[0].message.content == "<think>a</think>b"


def test_a_grammar_starts_after_the_reasoning(thinker):
    bias = brief(thinker) | {"300": 100, "301": 4}
    reply = both_ways(thinker, n=4, logit_bias=bias, **formatted(record(a=DIGIT)))
    assert all(json.loads(choice.message.content)["a"] in range(10) for choice in reply.choices)
    assert any(len(getattr(choice.message, "reasoning", "")) > 5 for choice in reply.choices)
    [choice] = both_ways(thinker, logit_bias=bias, reasoning_effort="none", **formatted({"const": 1})).choices
    assert (choice.message.content, hasattr(choice.message, "reasoning")) == ("1", False)


def test_flags_override_the_template(tiny):
    flags = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3", "enable_auto_tool_choice": True}
    with thread_server(tiny, **flags) as server, script(server, "<think>a</think>b"):
        message = both_ways(server).choices[0].message
    assert (message.reasoning, message.content) == ("a", "b")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [ROLL], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": [ROLL], "tool_choice": {"type": "function"}}, "tool_choice"),
        ({"tools": [ROLL, ROLL]}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools"),
        ({"tools": [{"function": {"name": "a", "strict": True, "parameters": record(a={"not": {}})}}]}, "tools"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_refusals(server, fields, param):
    status, reply = server.call(CHAT, {"messages": ASK, "stream": True} | fields)
    assert (status, reply["error"]["param"]) == (400, param)
