"""/v1/responses through the official client, whose types every reply and event must fit."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from monoserve.api.responses import conversation
from tests.checkpoints import edit_json
from tests.scripted import script
from tests.servers import thread_server, wait_until

PATH = "/v1/responses"
STORE_BYTES = 100_000
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
# It shows all that a message holds, and has the marks from which the parsers are chosen.
TEMPLATE = (
    "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}[{{ message.role }}{{ ' ' + message.tool_call_id if message.tool_call_id }}]"
    "{% if message.reasoning %}<think>{{ message.reasoning }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %}"
    "<tool_call>{{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}[assistant]{% if enable_thinking is false %}<think></think>{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [{"type": "function", "name": name, "parameters": CITY, "strict": False} for name in ("weather", "time")]
CALLS = (
    "<think>\nTwo places.\n</think>\n\nLooking.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "time", "arguments": {"city": "Rome"}}\n</tool_call>'
)
LOGPROBS = ["message.output_text.logprobs"]
NO_THINKING = {"reasoning": {"effort": "none"}}
ENDLESS = {"ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def shared_server(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("responses") / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    with thread_server(folder, responses_store_bytes=STORE_BYTES) as server:
        yield server


@pytest.fixture
def responses(server):
    with server.client() as client:
        yield client.responses


@pytest.fixture
def prompts(server, monkeypatch):
    """The texts that the template has made."""
    texts, template = [], server.model.chat_template
    render = template.render
    monkeypatch.setattr(template, "render", lambda *arguments: texts.append(render(*arguments)) or texts[-1])
    return texts


def create(responses, given="Hi", **fields):
    raw = responses.with_raw_response.create(**{"model": "m", "input": given} | fields)
    return Response.model_validate_json(raw.content, strict=True)


def stream(server, **fields):
    """The events, once their frames, types and order have been checked, and the deltas held against the items."""
    with server.open(PATH, {"input": "Hi", "stream": True} | fields) as reply:
        *frames, rest = reply.read().decode().split("\n\n")
    assert (reply.status, rest) == (200, "")
    events = []
    for number, frame in enumerate(frames):
        name, data = re.fullmatch(r"event: (.*)\ndata: (.*)", frame).groups()
        event = EVENT.validate_json(data, strict=True)
        assert (event.type, event.sequence_number) == (name, number)
        events.append(json.loads(data))
    order = "".join(event["type"].removeprefix("response.") + " " for event in events)
    text = r"content_part.added ((?P<kind>output_text|reasoning_text).delta )+(?P=kind).done content_part.done "
    call = r"(function_call_arguments.delta )*function_call_arguments.done "
    custom = "custom_tool_call_input.delta custom_tool_call_input.done "
    item = f"output_item.added ({text}|{call}|{custom})?output_item.done "
    assert re.fullmatch(f"created in_progress ({item})*{events[-1]['response']['status']} ", order)
    for index, item in enumerate(events[-1]["response"]["output"]):
        added, *inner, done = (event for event in events if event.get("output_index") == index)
        assert (added["item"]["id"], added["item"]["status"], done["item"]) == (item["id"], "in_progress", item)
        if item["type"] == "tool_search_call":
            assert not inner
            continue
        assert {event["item_id"] for event in inner} == {item["id"]}
        whole = item["content"][0] if "content" in item else {"text": item.get("arguments", item.get("input"))}
        deltas = [event for event in inner if "delta" in event]
        assert "".join(event["delta"] for event in deltas) == whole["text"]
        assert [entry for event in deltas for entry in event.get("logprobs", [])] == whole.get("logprobs", [])
    return events


def essence(response):
    """Without what differs between two runs."""
    output = [{name: item[name] for name in item.keys() - {"id", "call_id"}} for item in response["output"]]
    usage = response["usage"] | {"input_tokens_details": None}
    return response | {"output": output, "usage": usage, "id": None, "created_at": None, "completed_at": None}


@contextmanager
def failing_after(server, count):
    """The device then reports bad logits."""
    scheduler = server.model.engine.scheduler
    commit = scheduler.commit

    def failing(result):
        is_due = len(scheduler.in_flight[0].members[0].output) >= count
        return commit(replace(result, failed=frozenset({0})) if is_due else result)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "commit", failing)
        yield


def test_it_says_what_the_same_chat_says(server, responses):
    extra = {"seed": 5, "top_k": 20, "logit_bias": {"7": 3}, "ignore_eos": True, "cache_salt": "same chat"}
    text = "Tell me about the rivers of a country far away."
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    chat = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 12, "temperature": 0.7} | extra)
    response = create(
        responses, text, instructions="Be brief.", max_output_tokens=12, temperature=0.7, extra_body=extra
    )
    assert response.output_text == chat["choices"][0]["message"]["content"] != ""
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output[0].status == "incomplete"
    usage, length = response.usage, chat["usage"]["prompt_tokens"]
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (length, 12, length + 12)
    assert usage.input_tokens_details.cached_tokens == (length - 1) // 16 * 16 > 0
    assert (response.instructions, response.temperature, response.max_output_tokens) == ("Be brief.", 0.7, 12)


@pytest.mark.parametrize(
    ("text", "fields", "types", "status"),
    [
        ("Héllo,\n\nevent: 世界\u2028", {}, ["message"], "completed"),
        ("", {}, ["message"], "completed"),
        ("Yes. END no", {"stop": "END"}, ["message"], "completed"),
        ("<think>Hm.</think>Yes.", {}, ["reasoning", "message"], "completed"),
        ("<think>" + "Hm, " * 20, {"max_output_tokens": 15}, ["reasoning"], "incomplete"),
        (CALLS, {"tools": TOOLS}, ["reasoning", "message", "function_call", "function_call"], "completed"),
    ],
    ids=["text", "nothing", "stop", "reasoning", "cut", "calls"],
)
def test_the_plain_reply_is_the_collected_stream(server, text, fields, types, status):
    with script(server, text):
        plain, streamed = server.post(PATH, {"input": "Hi"} | fields), stream(server, **fields)[-1]["response"]
    Response.model_validate(plain, strict=True)
    assert essence(plain) == essence(streamed)
    assert ([item["type"] for item in plain["output"]], plain["status"]) == (types, status)
    assert server.post(f"{PATH}/{streamed['id']}", None) == streamed


def test_reasoning_is_an_item_and_is_counted(server, responses, prompts):
    with script(server, "<think>Hm.</think>Yes."):
        response = create(responses, reasoning={"effort": "high", "summary": "auto"})
    assert (response.output[0].content[0].text, response.output_text) == ("Hm.", "Yes.")
    thought = server.post("/tokenize", {"prompt": "<think>Hm.</think>"})["count"]
    assert response.usage.output_tokens_details.reasoning_tokens == thought
    create(responses, max_output_tokens=1, **NO_THINKING)
    create(responses, max_output_tokens=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert prompts == ["[user]Hi[assistant]", *["[user]Hi[assistant]<think></think>"] * 2]


def test_a_tool_round_trip_is_the_same_by_id_by_items_and_by_references(server, responses, prompts):
    with script(server, CALLS), responses.stream(model="m", input="Hi", tools=TOOLS) as events:
        snapshots = [event.snapshot for event in events if event.type == "response.function_call_arguments.delta"]
        first = events.get_final_response()
    oslo, rome = first.output[2:]
    assert [(call.name, json.loads(call.arguments)) for call in (oslo, rome)] == [
        ("weather", {"city": "Oslo"}),
        ("time", {"city": "Rome"}),
    ]
    assert snapshots[-1] == rome.arguments
    results = [
        {"type": "function_call_output", "call_id": oslo.call_id, "output": "cold"},
        {"type": "function_call_output", "call_id": rome.call_id, "output": [{"type": "input_text", "text": "noon"}]},
    ]
    outputs = [
        first.output,
        [item.model_dump() for item in responses.retrieve(first.id).output],
        [{"type": "item_reference", "id": item.id} for item in first.output],
        [{"id": item.id} for item in first.output],
    ]
    with script(server, "Cold."):
        answers = [create(responses, results, tools=TOOLS, previous_response_id=first.id)]
        answers += [create(responses, [{"role": "user", "content": "Hi"}, *o, *results], tools=TOOLS) for o in outputs]
    assert [answer.output_text for answer in answers] == ["Cold."] * 5
    expected = (
        "[tool weather][tool time][user]Hi[assistant]<think>Two places.</think>Looking."
        f'<tool_call>{oslo.call_id} weather {{"city": "Oslo"}}</tool_call>'
        f'<tool_call>{rome.call_id} time {{"city": "Rome"}}</tool_call>'
        f"[tool {oslo.call_id}]cold[tool {rome.call_id}]noon[assistant]"
    )
    assert prompts[1:] == [expected] * 5


def test_every_spelling_of_input(responses, prompts):
    parts = [{"type": "input_text", "text": "b"}, {"type": "input_text", "text": "c"}]
    items = [
        {"role": "developer", "content": "a"},
        {"type": "message", "role": "user", "content": parts},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "d"}]},
        {"role": "assistant", "id": "msg_1", "content": [{"type": "refusal", "refusal": "e"}]},
        {"role": "user", "content": ""},
        {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "opaque"},
        {"role": "system", "content": "f"},
    ]
    create(responses, items, instructions="Obey.", max_output_tokens=1)
    assert prompts == ["[system]Obey.\n\na[user]b\nc[assistant]<think>d</think>e[user][system]f[assistant]"]


def test_verbosity_ends_the_instructions(responses, prompts):
    for level in ("low", "medium", "high"):
        assert (
            create(responses, instructions="Obey.", text={"verbosity": level}, max_output_tokens=1).text.verbosity
            == level
        )
    low, medium, high = (prompt.partition("[user]")[0] for prompt in prompts)
    assert medium == "[system]Obey."
    assert (low.startswith(medium), "brief" in low, high.startswith(medium), "detail" in high) == (True,) * 4


def test_current_turn_drops_only_the_reasoning_of_earlier_turns(responses, prompts):
    def thought(text):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    asked, said = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    for context in ("auto", "all_turns", "current_turn"):
        items = [asked, thought("old"), said, asked, thought("new"), said]
        create(responses, items, reasoning={"context": context}, max_output_tokens=1)
    assert [re.findall("<think>(.*?)<", prompt) for prompt in prompts] == [["old", "new"], ["old", "new"], ["new"]]


def test_input_tokens_counts_what_a_response_would_read(server, responses):
    with script(server, "Yes."):
        first = create(responses)
    custom = {"type": "namespace", "name": "n", "description": "", "tools": [{"type": "custom", "name": "c"}]}
    counts = []
    for fields in (
        {},
        {"instructions": "Obey.", "text": {"verbosity": "low"}} | NO_THINKING,
        {"tools": [*TOOLS, custom, {"type": "web_search"}]},
        {"previous_response_id": first.id},
    ):
        counts.append(responses.input_tokens.count(model="m", input="Hi", **fields).input_tokens)
        assert counts[-1] == create(responses, max_output_tokens=1, **fields).usage.input_tokens
    assert len(set(counts)) == 4


def test_input_tokens_counts_beyond_the_context_and_generates_nothing(server, responses):
    before = server.metrics()["prompt_tokens_total"]
    assert responses.input_tokens.count(model="m", input="a" * 5000).input_tokens == len("[user][assistant]") + 5000
    assert server.metrics()["prompt_tokens_total"] == before
    with pytest.raises(openai.BadRequestError, match="input is missing"):
        responses.input_tokens.count(model="m")


def test_instructions_are_not_carried_over(server, responses, prompts):
    with script(server, "Yes."):
        first = create(responses, "a", instructions="Old.")
        second = create(responses, "b", previous_response_id=first.id)
        create(responses, "c", previous_response_id=second.id, instructions="New.")
    assert second.previous_response_id == first.id
    assert prompts[1:] == [
        "[user]a[assistant]Yes.[user]b[assistant]",
        "[system]New.[user]a[assistant]Yes.[user]b[assistant]Yes.[user]c[assistant]",
    ]


class Verdict(pydantic.BaseModel):
    is_true: bool
    is_new: bool


def test_parse_and_the_stream_helper_give_a_pydantic_model(server, responses):
    fields = {"model": "m", "input": "Hi", "text_format": Verdict, "extra_body": {"seed": 1}} | NO_THINKING
    parsed = responses.parse(**fields)
    with responses.stream(**fields) as events:
        assert events.get_final_response().output_parsed == parsed.output_parsed
    assert isinstance(parsed.output_parsed, Verdict)
    stored = Response.model_validate(server.post(f"{PATH}/{parsed.id}", None), strict=True)
    assert (stored.text.format.name, stored.text.format.schema_["required"]) == ("Verdict", ["is_true", "is_new"])


def test_other_ways_to_shape_the_text(responses):
    fields = {"max_output_tokens": 8} | NO_THINKING
    raw = responses.create(model="m", input="Hi", text={"format": {"type": "json_object"}}, **fields)
    assert raw.output_text.startswith("{")
    chosen = create(responses, extra_body={"structured_outputs": {"choice": ["red", "blue"]}}, **fields)
    assert chosen.output_text in ("red", "blue")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "time"}),
        ({"type": "function", "name": "weather"}, {"weather"}),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "time"}]}, {"time"}),
    ],
)
def test_a_call_is_enforced(responses, choice, names):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "extra_body": {"seed": 2}}
    response = create(responses, **fields, **NO_THINKING)
    [call] = response.output
    assert call.name in names
    assert json.loads(call.arguments)["city"] in ("Oslo", "Rome")
    assert (response.status, response.to_dict()["tool_choice"]) == ("completed", choice)


def test_tool_choice_none_leaves_a_call_as_text(server, responses):
    text = CALLS[CALLS.rindex("<tool_call>") :]
    with script(server, text):
        assert create(responses, tools=TOOLS, tool_choice="none").output_text == text


def test_logprobs_are_those_of_the_message(server):
    fields = {"include": LOGPROBS, "top_logprobs": 2}
    with script(server, "<think>Hm.</think>Yes."):
        replies = [server.post(PATH, {"input": "Hi"} | fields), stream(server, **fields)[-1]["response"]]
    for reply in replies:
        entries = Response.model_validate(reply, strict=True).output[1].content[0].logprobs
        assert "".join(entry.token for entry in entries) == "Yes.<|end|>"
        assert all(len(entry.top_logprobs) == 2 and entry.logprob < 0 for entry in entries)


def test_what_a_connector_adds_is_on_the_reply_and_the_last_event(tiny, tmp_path):
    with thread_server(tiny, hidden_states_dir=str(tmp_path), hidden_states_layers=(1,)) as server:
        plain = server.post(PATH, {"input": "Hi", "max_output_tokens": 3})
        streamed = stream(server, max_output_tokens=3)[-1]["response"]
    named = {reply["kv_transfer_params"]["hidden_states_path"] for reply in (plain, streamed)}
    assert named == set(map(str, tmp_path.glob("*.safetensors")))


def test_a_failure_in_mid_stream(server, responses):
    with script(server, "This is never finished."), failing_after(server, 4):
        failed = stream(server)[-1]["response"]
        with pytest.raises(openai.InternalServerError, match="logits"):
            create(responses)
    assert (failed["status"], failed["error"]["code"]) == ("failed", "server_error")
    assert "logits" in failed["error"]["message"]
    assert responses.retrieve(failed["id"]).status == "failed"


def test_an_abort_by_the_request_id_leaves_it_incomplete(server):
    with ThreadPoolExecutor(1) as thread:
        events = thread.submit(stream, server, request_id="mine", **ENDLESS)
        wait_until(lambda: server.model.engine.scheduler.has_work)
        server.post("/abort_requests", {"request_ids": ["mine"]})
    response = events.result()[-1]["response"]
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": None})


def test_a_client_that_leaves_stores_nothing(server, responses):
    with responses.create(model="m", input="Hi", stream=True, extra_body=ENDLESS) as events:
        created = next(events).response
    wait_until(lambda: not server.model.engine.scheduler.has_work)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(created.id)


def test_retrieve_and_delete(responses):
    response = create(responses, max_output_tokens=2, metadata={"topic": "é"})
    assert (responses.retrieve(response.id).to_dict(), response.metadata) == (response.to_dict(), {"topic": "é"})
    with pytest.raises(openai.BadRequestError, match="streamed again"):
        responses.retrieve(response.id, stream=True)
    responses.delete(response.id)
    unstored = create(responses, max_output_tokens=2, store=False)
    for gone in (response.id, unstored.id):
        for action in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone):
                action(gone)
    with pytest.raises(openai.NotFoundError, match="send the whole conversation") as refusal:
        create(responses, previous_response_id=response.id)
    assert refusal.value.param == "previous_response_id"
    with pytest.raises(openai.NotFoundError, match=r"input\[0\] refers"):
        create(responses, [{"type": "item_reference", "id": response.output[0].id}])


def test_the_client_has_no_say_in_an_id(responses):
    fields = {"model": "m", "input": "Hi", "max_output_tokens": 1, "extra_headers": {"X-Request-Id": "mine"}}
    first, second = responses.create(**fields), responses.create(**fields)
    assert re.fullmatch("resp_[0-9a-f]{32}", first.id)
    assert (first.id != second.id, first._request_id) == (True, "mine")


def test_a_chain_outlives_its_evicted_links(server, responses, prompts):
    chain, ballast = [None], {"ballast": "x" * (STORE_BYTES // 3)}
    with script(server, "Y"):
        for text in "abcd":
            chain.append(create(responses, text, previous_response_id=chain[-1], metadata=ballast).id)
        too_large = create(responses, metadata={"ballast": "x" * STORE_BYTES})
    assert [server.call(f"{PATH}/{name}")[0] for name in (*chain[1:], too_large.id)] == [404, 404, 200, 200, 404]
    assert too_large.store is False
    create(responses, "e", previous_response_id=chain[-1], max_output_tokens=1)
    assert prompts[-1] == "".join(f"[user]{text}[assistant]Y" for text in "abcd") + "[user]e[assistant]"


def test_what_a_small_body_recalls_is_bounded(server, responses, monkeypatch):
    with script(server, "Yes."):
        first = create(responses, "a" * 300)
    monkeypatch.setattr(conversation, "MAX_BODY_BYTES", 500)
    for fields in ({"previous_response_id": first.id}, {"input": [{"id": first.output[0].id}] * 5}):
        status, message = server.refusal(PATH, fields)
        assert (status, "of stored items" in message) == (400, True)


def test_harmless_fields_pass(responses):
    fields = {"include": ["reasoning.encrypted_content"], "user": "u", "service_tier": "auto", "background": False}
    fields |= {"truncation": "disabled", "prompt_cache_key": "k", "max_tool_calls": 3, "text": {"verbosity": "medium"}}
    fields |= {"stream_options": {"include_obfuscation": False}, "instructions": None, "top_logprobs": 2}
    assert create(responses, max_output_tokens=1, **fields).usage.output_tokens == 1


def user(*parts):
    return {"input": [{"role": "user", "content": list(parts)}]}


def schema_format(schema):
    return {"text": {"format": {"type": "json_schema", "name": "n", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": None}, "input", "missing"),
        ({"input": "word " * 2000}, "input", "maximum context length"),
        ({"input": [{"role": "user"}]}, "input", "needs `content`"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input", "input[0].role"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input", "web_search_call"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input", "needs `call_id`"),
        ({"input": [{"type": "function_call_output", "call_id": "lost", "output": ""}]}, "input", "'lost'"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input", "needs `call_id`"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input", "missing"),
        (user({"type": "input_image", "image_url": "data:,"}), "input", "cannot be read here: the model"),
        (user({"type": "input_audio"}), "input", "input_audio"),
        (user({"type": "input_file", "file_id": "f"}), "input", "input_file"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens must"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "max_output_tokens is"),
        ({"temperature": 3}, "temperature", "from 0 to 2"),
        ({"include": LOGPROBS, "top_logprobs": 99}, "top_logprobs", "at most"),
        ({"include": LOGPROBS, "tools": TOOLS}, "include", "/v1/chat/completions"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "beside `type`"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools", "`name`"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "'other'"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice", "`mode`"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "`schema`"),
        (schema_format({"type": "array", "uniqueItems": True}), "text.format", "uniqueItems"),
        ({"text": {"verbosity": "curt"}}, "text", "curt"),
        ({"reasoning": {"context": "some_turns"}}, "reasoning", "some_turns"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "remove it"),
        ({"response_format": {"type": "json_object"}}, "response_format", "text.format"),
        ({"reasoning": {"effort": "utmost"}}, "reasoning", "utmost"),
        *(
            ({name: value}, name, f"`{name}`")
            for name, value in {
                "background": True,
                "context_management": [{"type": "compaction"}],
                "conversation": "conv_1",
                "n": 2,
                "prompt": {"id": "pmpt_1"},
                "return_token_ids": True,
            }.items()
        ),
    ],
)
def test_refusals_name_this_routes_fields(server, fields, param, words):
    status, reply = server.call(PATH, {"input": "Hi", "stream": True} | fields)
    assert (status, reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]
