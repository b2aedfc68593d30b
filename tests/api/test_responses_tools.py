"""The kinds of tool that Responses has beside functions: namespaces, custom tools, searches and hosted tools."""

import json
import re

import pytest
from openai.types.responses import Response

from tests.api import test_responses
from tests.api.test_responses import CITY, NO_THINKING, PATH, TOOLS, create, essence, stream
from tests.scripted import script

shared_server, responses, prompts = test_responses.shared_server, test_responses.responses, test_responses.prompts


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def custom(name, syntax=None, definition=None):
    grammar = {"format": {"type": "grammar", "syntax": syntax, "definition": definition}} if syntax else {}
    return {"type": "custom", "name": name} | grammar


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def shown(prompt):
    return re.findall(r"\[tool (\S+?)\]", prompt.partition("[user]")[0])


WEATHER, TIME = TOOLS
HI = {"role": "user", "content": "Hi"}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
DEFERRED = namespace("far", TIME | {"defer_loading": True})
CHOOSE_TIME = {"type": "function", "name": "time"}
HOSTED = [
    {"type": "web_search", "external_web_access": True},
    {"type": "web_search_preview_2025_03_11"},
    {"type": "file_search", "vector_store_ids": ["vs_1"]},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "image_generation"},
    {"type": "mcp", "server_label": "wiki"},
    {"type": "tool_search"},
]
EVERY_KIND = [WEATHER, namespace("sky", WEATHER, custom("draw")), custom("note"), SEARCH, *HOSTED[:1]]
NOTE = 'A "quoted" \\ line,\n\tand 世界\n'
# What the model writes, the item that the client gets, and the item with which the client answers.
KINDS = {
    "function in a namespace": (
        call("sky__weather", city="Oslo"),
        {"type": "function_call", "namespace": "sky", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "output": "Noted"},
    ),
    "its namesake outside": (
        call("weather", city="Oslo"),
        {"type": "function_call", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call_output", "output": "Noted"},
    ),
    "custom": (
        call("note", input=NOTE),
        {"type": "custom_tool_call", "name": "note", "input": NOTE},
        {"type": "custom_tool_call_output", "output": "Noted"},
    ),
    "custom in a namespace": (
        call("sky__draw", input=""),
        {"type": "custom_tool_call", "namespace": "sky", "name": "draw", "input": ""},
        {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "Noted"}]},
    ),
    "search": (
        call("tool_search", query="clocks"),
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "clocks"}},
        {"type": "tool_search_output", "execution": "client", "tools": [WEATHER | {"name": "Noted"}]},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_comes_back_as_its_own_kind_streamed_or_not(server, responses, kind):
    text, item, _ = KINDS[kind]
    fields = {"model": "m", "input": "Hi", "tools": EVERY_KIND}
    with script(server, f"Wait.\n{text}"):
        plain, streamed = server.post(PATH, fields), stream(server, **fields)[-1]["response"]
        with responses.stream(**fields) as events:
            helped = events.get_final_response()
    Response.model_validate(plain, strict=True)
    assert essence(plain) == essence(streamed)
    assert essence(plain)["output"][1:] == [item | {"status": "completed"}]
    assert item.items() <= helped.output[1].model_dump().items()
    assert plain["tools"] == EVERY_KIND[:-1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_round_trip_shows_the_model_the_call_that_it_wrote(server, responses, prompts, kind):
    text, _, result = KINDS[kind]
    with script(server, text):
        first = create(responses, tools=EVERY_KIND)
    [item] = first.output
    result, fields = result | {"call_id": item.call_id}, {"tools": EVERY_KIND, "max_output_tokens": 1}
    create(responses, [result], previous_response_id=first.id, **fields)
    for again in (item, {"type": "item_reference", "id": item.id}):
        create(responses, [HI, again, result], **fields)
    assert prompts[1] == prompts[2] == prompts[3]
    name, arguments = re.search(r'"name": "(.*?)", "arguments": (.*)}', text).groups()
    start, answer = prompts[1].split(f"<tool_call>{item.call_id} {name} {arguments}</tool_call>[tool {item.call_id}]")
    assert (start, "Noted" in answer) == (prompts[0], True)


@pytest.mark.parametrize(
    ("syntax", "definition", "pattern"),
    [
        ("regex", r'[a-c]{3}\n"\d\\', r'[a-c]{3}\n"[0-9]\\'),
        ("lark", 'start: "go" LF step~2\nstep: ("+" | "é") /[xy]/ LF\n%import common.LF', r"go\n([+é][xy]\n){2}"),
    ],
    ids=["regex", "lark"],
)
def test_a_random_model_keeps_to_the_grammar(responses, syntax, definition, pattern):
    tools = [WEATHER, namespace("n", custom("run", syntax, definition))]
    fields = {"tools": tools, "tool_choice": {"type": "custom", "name": "n__run"}} | NO_THINKING
    items = [item for seed in range(3) for item in create(responses, extra_body={"seed": seed}, **fields).output]
    assert [(item.type, item.namespace, item.name) for item in items] == [("custom_tool_call", "n", "run")] * 3
    assert all(re.fullmatch(pattern, item.input) for item in items)
    assert len({item.input for item in items}) > 1


@pytest.mark.parametrize(
    ("tool", "arguments"), [(custom("run", "regex", "[0-9]+"), {"input": "12a"}), (custom("run"), {"code": "12"})]
)
def test_a_custom_call_is_constrained_under_auto_too(server, tool, arguments):
    """A script overrides the mask, so a call that the grammar forbids fails the request."""
    with script(server, call("run", input="12")):
        assert server.post(PATH, {"input": "Hi", "tools": [tool]})["output"][0]["input"] == "12"
    with script(server, call("run", **arguments)):
        assert "grammar" in server.refusal(PATH, {"input": "Hi", "tools": [tool]})[1]


def test_a_cut_input_does_not_look_like_a_whole_one(server):
    """Codex runs a call whatever its status, and half of a command may do harm."""
    text = call("shell", input="rm -r build/tmp")
    with script(server, text):
        [item] = stream(server, tools=[custom("shell")], max_output_tokens=text.index("/tmp"))[-1]["response"]["output"]
    assert (item["status"], item["input"]) == ("incomplete", '{"input": "rm -r build')


def test_hosted_tools_are_passed_over(responses, prompts):
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [HOSTED[0], {"type": "function", "name": "time"}]}
    assert create(responses, tools=HOSTED, max_output_tokens=1).tools == []
    for choice in ("required", allowed):
        fields = {"tools": [*HOSTED, TIME], "tool_choice": choice, "parallel_tool_calls": False} | NO_THINKING
        assert [item.name for item in create(responses, extra_body={"seed": 1}, **fields).output] == ["time"]
    assert list(map(shown, prompts)) == [[], ["time"], ["time"]]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "time", "namespace": "b"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "b"}]},
    ],
)
def test_tool_choice_reaches_into_a_namespace(server, choice):
    tools = [TIME, namespace("a", TIME), namespace("b", TIME)]
    fields = {"input": "Hi", "tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "seed": 0}
    [item] = server.post(PATH, fields | NO_THINKING)["output"]
    assert (item["namespace"], item["name"]) == ("b", "time")


def test_a_deferred_tool_is_callable_once_found_and_the_prompt_keeps_its_start(server, responses, prompts):
    with script(server, call("tool_search", query="clocks")):
        first = create(responses, tools=[SEARCH, DEFERRED])
    found = {"type": "tool_search_output", "call_id": first.output[0].call_id, "tools": [DEFERRED]}
    fields = {"tools": [SEARCH, DEFERRED], "tool_choice": {"type": "function", "name": "far__time"}} | NO_THINKING
    [item] = create(responses, [found], previous_response_id=first.id, extra_body={"seed": 0}, **fields).output
    assert (item.namespace, item.name) == ("far", "time")
    assert (shown(prompts[0]), prompts[1].startswith(prompts[0])) == (["tool_search"], True)
    assert all(words in prompts[1] for words in ("far__time", "All about far.", "Oslo"))


def test_a_deferred_tool_is_shown_if_nothing_could_find_it(responses, prompts):
    create(responses, tools=[{"type": "tool_search"}, DEFERRED], max_output_tokens=1)
    assert shown(prompts[0]) == ["far__time"]


def test_items_add_tools_and_replace_earlier_ones(server, responses, prompts):
    def adding(*tools):
        return {"type": "additional_tools", "role": "developer", "tools": list(tools)}

    items = [adding(custom("run", "regex", "[0-9]+"), SEARCH, DEFERRED), HI, adding(WEATHER, custom("run"))]
    with script(server, call("run", input="words")):
        first = create(responses, items, tools=[WEATHER])
        second = create(responses, previous_response_id=first.id)
    assert first.output[0].input == second.output[0].input == "words"
    assert list(map(shown, prompts)) == [["weather", "run", "tool_search"], ["run", "tool_search", "weather"]]


def test_a_result_that_answers_no_call_and_a_message_from_another_agent(responses, prompts):
    unasked = {"type": "function_call_output", "namespace": "app", "name": "news", "output": "Rain."}
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Dig."}]
    relayed = {"type": "agent_message", "author": "/a", "recipient": "/a/b", "content": parts}
    create(responses, [relayed, unasked], max_output_tokens=1)
    expected = r"\[user]Task:\nDig.\[assistant]<tool_call>(\w+) app__news {}</tool_call>\[tool \1]Rain.\[assistant]"
    assert re.fullmatch(expected, prompts[0])


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": HOSTED[:1], "tool_choice": "required"}, "tool_choice", "hosted tool, 'web_search'"),
        ({"tools": [*HOSTED, TIME], "tool_choice": {"type": "web_search"}}, "tool_choice", "hosted tool"),
        (
            {"tools": [*HOSTED, TIME], "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": HOSTED}},
            "tool_choice",
            "hosted tool",
        ),
        ({"tools": [TIME], "tool_choice": {"type": "namespace", "name": "nowhere"}}, "tool_choice", "'nowhere'"),
        ({"tools": [namespace("empty")], "tool_choice": "required"}, "tool_choice", "no tool to call"),
        ({"tools": [namespace("near", TIME)], "tool_choice": CHOOSE_TIME}, "tool_choice", "`namespace`: 'near'"),
        ({"tools": [SEARCH, DEFERRED], "tool_choice": CHOOSE_TIME | {"namespace": "far"}}, "tool_choice", "deferred"),
        ({"tools": [{"type": "local_shell"}]}, "tools", "'local_shell'"),
        ({"tools": [{"type": "namespace", "tools": [TIME]}]}, "tools", "needs `name`"),
        ({"tools": [namespace("a", namespace("b", TIME))]}, "tools", "cannot hold another"),
        ({"tools": [namespace("a", TIME), TIME | {"name": "a__time"}]}, "tools", "'a__time'; rename one"),
        ({"tools": [TIME, custom("time")]}, "tools", "'time'; rename one"),
        ({"tools": [TIME, TIME | {"parameters": CITY | {"required": []}}]}, "tools", "'time'; rename one"),
        ({"tools": [custom("run", "lark")]}, "tools", "`definition`"),
        ({"tools": [custom("run", "ebnf", "a")]}, "tools", "ebnf"),
        ({"tools": [custom("run", "lark", "start: missing")]}, "tools", "'run'"),
        ({"tools": [custom("run", "regex", "a(?=b)")]}, "tools", "'run'"),
        ({"input": [HI, {"type": "custom_tool_call", "call_id": "c", "name": "run"}]}, "input", "needs `input`"),
        ({"input": [HI, {"type": "custom_tool_call_output", "call_id": "lost", "output": ""}]}, "input", "'lost'"),
        ({"input": [HI, {"type": "additional_tools", "tools": [{"type": "shell"}]}]}, "input", "'shell'"),
    ],
)
def test_refusals(server, fields, param, words):
    status, reply = server.call(PATH, {"input": "Hi"} | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]
