"""Anthropic's Messages API, over plain HTTP. tests/interop has its SDK and Claude Code."""

import json
import logging
import os

import msgspec
import pytest
import torch

from monoserve.api.chat_prompt import chat_prompt
from monoserve.api.errors import MAX_BODY_BYTES
from monoserve.api.messages.conversation import signature_of
from monoserve.api.messages.request import neutral
from monoserve.api.messages.wire import MessagesBody
from monoserve.text.encoder import UNLIMITED
from tests.api.sockets import answer, connect, head, load, paused, request
from tests.api.test_responses_tools import call
from tests.api.test_structured import DIGIT, record
from tests.api.test_tools import with_markers
from tests.chats import TEMPLATES, Chats, real, says
from tests.checkpoints import EOS, VOCAB, edit_json, make_checkpoint, write_tokenizer
from tests.harmony.test_serving import PREAMBLE, RESULT, ROLLED, THOUGHT
from tests.harmony.vocabulary import write_small_tokenizer
from tests.scripted import script, script_each
from tests.servers import thread_server, wait_until

ROUTE, COUNT, CONTEXT = "/v1/messages", "/v1/messages/count_tokens", 2048
ASK = says("user", "Roll a die.")
BODY = {"model": "m", "max_tokens": 400, "messages": [ASK]}
ROLL = {"name": "roll", "description": "Rolls a die", "input_schema": record(sides=DIGIT)}
FLIP = {"name": "flip", "description": "Flips a coin", "input_schema": record(), "defer_loading": True}
THINKS, NO_THINKING = "<think>\nA die, süß.\n</think>\n\n", {"thinking": {"type": "disabled"}}
KEEP_ALL = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def use(id="a", name="roll"):
    return {"type": "tool_use", "id": id, "name": name, "input": {"sides": 6}}


def result(content, id="a", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content} | fields


def after_call(*blocks):
    return [ASK, says("assistant", [use()]), says("user", list(blocks))]


def change(kind, **tool):
    return says("system", [{"type": f"tool_{kind}", "tool": tool}])


@pytest.fixture(scope="module")
def shared_server(tiny, tmp_path_factory):
    folder = with_markers(tiny, tmp_path_factory.mktemp("anthropic"), real("qwen3"), ["<think>", "</think>"])
    edit_json(folder / "config.json", max_position_embeddings=CONTEXT)
    with thread_server(folder, enable_log_requests=True, max_num_queued_reqs=2) as server:
        yield server


def read_events(response):
    assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
    *chunks, rest = response.read().decode().split("\n\n")
    events = [json.loads(chunk.partition("\ndata: ")[2]) for chunk in chunks]
    assert [chunk.partition("\n")[0] for chunk in chunks] == [f"event: {event['type']}" for event in events]
    assert rest == ""
    return events


def stream(server, body):
    with server.open(ROUTE, body | {"stream": True}) as response:
        return read_events(response)


def joined(events):
    """The message that a stream spells, if its events come in the right order."""
    start, *middle, ending, stop = events
    assert (start["type"], ending["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    message, block = start["message"], None
    assert (message["content"], message["stop_reason"], message["usage"]["output_tokens"]) == ([], None, 0)
    assert all(count == ending["usage"][name] for name, count in message["usage"].items() if name != "output_tokens")
    for event in middle:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            [field] = event["delta"].keys() - {"type"}
            assert event["delta"]["type"] == f"{field.replace('partial', 'input')}_delta"
            block[field] = block.get(field, "") + event["delta"][field]
        else:
            if block["type"] == "tool_use":
                block["input"] = json.loads(block.pop("partial_json"))
            message["content"].append(block)
            block = None
    assert block is None
    return message | ending["delta"] | {"usage": ending["usage"]}


def both_ways(server, **fields):
    """The whole reply, once the stream has matched it in all but its ids."""

    def without_ids(message):
        return message | {"id": None, "content": [block | {"id": None} for block in message["content"]]}

    body = BODY | {"seed": 0} | fields
    whole = server.post(ROUTE, body | {"cache_salt": os.urandom(8).hex()})
    streamed = joined(stream(server, body | {"cache_salt": os.urandom(8).hex()}))
    assert without_ids(streamed) == without_ids(whole)
    return whole


def prompt_of(server, **fields):
    with script_each(server, [""]) as prompts:
        server.post(ROUTE, BODY | fields)
    assert server.post(COUNT, BODY | fields)["input_tokens"] == len(prompts[0])
    return server.model.tokenizer.decode(prompts[0])


def error_of(status, reply):
    assert (reply.keys(), reply["type"], reply["error"].keys()) == ({"type", "error"}, "error", {"type", "message"})
    return status, reply["error"]["type"], reply["error"]["message"]


def test_a_reply_has_thinking_text_and_calls_in_order(server):
    said = f"{THINKS}Let me sée.\n{call('roll', sides=6)}\n{call('roll', sides=8)}"
    with script(server, said):
        reply = both_ways(server, tools=[ROLL], model="alias")
    ids = {block.pop("id") for block in reply["content"][2:]}
    assert len(ids) == 2 and reply.pop("id").startswith("msg_")
    encode = server.model.tokenizer.encode
    assert reply == {
        "type": "message",
        "role": "assistant",
        "model": "alias",
        "weight_version": "default",
        "content": [
            {"type": "thinking", "thinking": "A die, süß.", "signature": signature_of("")},
            text("Let me sée."),
            *({"type": "tool_use", "name": "roll", "input": {"sides": sides}} for sides in (6, 8)),
        ],
        "stop_reason": "tool_use",
        "stop_sequence": None,
        "usage": {
            "input_tokens": server.post(COUNT, {"messages": [ASK], "tools": [ROLL]})["input_tokens"],
            "cache_read_input_tokens": 0,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(encode(said, False)) + 1,
            "output_tokens_details": {"thinking_tokens": len(encode(THINKS.strip(), False))},
        },
    }


@pytest.mark.parametrize(
    ("said", "fields", "shown", "reason", "sequence"),
    [
        ("Four.", {}, "Four.", "end_turn", None),
        ("", {}, "", "end_turn", None),
        ("Four.", {"max_tokens": 2}, "Fo", "max_tokens", None),
        ("Four.", {"max_tokens": 0}, "", "max_tokens", None),
        ("Four, or five.", {"stop_sequences": ["x", ", or"]}, "Four", "stop_sequence", ", or"),
        ("Four.", {"stop_sequences": ["Four"]}, "", "stop_sequence", "Four"),
    ],
)
def test_why_a_reply_ends(server, said, fields, shown, reason, sequence):
    with script(server, said):
        reply = both_ways(server, **fields)
    assert reply["content"] == ([text(shown)] if shown else [])
    assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)


def test_the_end_of_the_context(server):
    def filled(length):
        framing = server.post(COUNT, {"messages": [says("user", "a")]})["input_tokens"] - 1
        return {"messages": [says("user", "a" * (length - framing))], "ignore_eos": True}

    reply = server.post(ROUTE, filled(CONTEXT - 3) | {"max_tokens": 64000})
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("model_context_window_exceeded", 3)
    assert server.post(ROUTE, filled(CONTEXT - 3) | {"max_tokens": 3})["stop_reason"] == "max_tokens"
    message = f"prompt is too long: {CONTEXT} tokens > {CONTEXT - 1} maximum"
    assert error_of(*server.call(ROUTE, filled(CONTEXT))) == (400, "invalid_request_error", message)
    words = error_of(*server.call(ROUTE, filled(100_000) | {"stream": True}))[2].split()
    assert words[:4] == message.split()[:4] and CONTEXT <= int(words[4]) <= 100_000
    assert server.post(COUNT, filled(100_000))["input_tokens"] == 100_000


def test_a_conversation_has_the_prompt_and_the_reply_of_a_chat(server):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "another server's"}
    turns = [
        says("user", [text("Roll"), text("twice.")]),
        says("assistant", [thought, {"type": "redacted_thinking", "data": "x"}, text("Yes.")]),
        says("assistant", [use("a"), use("b")]),
        says("user", [text("Hurry."), result([text("4"), text("pips")]), result("lost", "b", is_error=True)]),
        says("system", "Be brief."),
    ]
    function = {"name": "roll", "arguments": '{"sides": 6}'}
    chat = [
        says("system", "You roll\ndice."),
        says("user", "Roll\ntwice."),
        says("assistant", "Yes.", reasoning="Hm.", tool_calls=[{"id": id, "function": function} for id in "ab"]),
        says("tool", "4\npips", tool_call_id="a"),
        says("tool", "Error: lost", tool_call_id="b"),
        says("user", "Hurry."),
        says("system", "Be brief."),
    ]
    tool = {"name": "roll", "description": ROLL["description"], "parameters": ROLL["input_schema"]}
    sampling = {"seed": 3, "temperature": 0.7, "top_k": 50, "top_p": 0.9, "max_tokens": 12}
    body = {"messages": chat, "tools": [{"type": "function", "function": tool}], "return_token_ids": True}
    theirs = server.post("/v1/chat/completions", body | sampling)
    fields = {"system": [text("You roll") | CACHED, text("dice.")], "messages": turns, "tools": [ROLL | CACHED]}
    assert prompt_of(server, **fields) == server.model.tokenizer.decode(theirs["prompt_token_ids"])
    assert both_ways(server, **fields, **sampling)["content"] == [text(theirs["choices"][0]["message"]["content"])]


@pytest.mark.parametrize("display", ["summarized", "omitted", "updates"])
def test_a_reply_that_is_sent_back_is_read_from_the_cache(server, display):
    def body(number, turns):
        system = f"x-anthropic-billing-header: build={number};\nYou roll dice."
        thinking = {"type": "adaptive", "display": display}
        return {"system": system, "messages": turns, "tools": [ROLL], "thinking": thinking, "cache_salt": display}

    said = THINKS + call("roll", sides=6)
    with script_each(server, [said, "Four."]) as prompts:
        first = joined(stream(server, BODY | body(1, [ASK])))
        thought, used = first["content"]
        turns = [ASK, says("assistant", first["content"]), says("user", [result("4", used["id"])])]
        usage = joined(stream(server, BODY | body(2, turns)))["usage"]
    assert thought["thinking"] == ("A die, süß." if display == "summarized" else "")
    before, after = map(server.model.tokenizer.decode, prompts)
    assert after.startswith(before + said) and "system\nYou roll dice." in before
    assert usage["cache_read_input_tokens"] > len(prompts[0]) + first["usage"]["output_tokens"] - 32
    assert usage["cache_read_input_tokens"] + usage["input_tokens"] == len(prompts[1])


def test_thinking_is_turned_off_or_given_a_budget(server, tiny):
    assert prompt_of(server, **NO_THINKING, output_config={"effort": "max"}).endswith("</think>\n\n")
    assert prompt_of(server, thinking={"type": "adaptive"}).endswith("assistant\n")
    [letter] = server.model.tokenizer.encode("a", False)
    endless = {"logit_bias": {letter: 100}, "max_tokens": 12}
    with thread_server(tiny, chat_template=real("qwen3_thinking_2507")) as thinker:  # its prompts open a think block
        thought, said = both_ways(thinker, **endless, thinking={"type": "enabled", "budget_tokens": 3})["content"]
        assert (thought["thinking"], said["text"]) == ("aa", "a")  # a line break and the marker's bytes are between
        assert both_ways(thinker, **endless, **NO_THINKING)["content"] == [text("aaaa")]
        assert [block.get("thinking") for block in both_ways(thinker, **endless)["content"]] == ["a" * 12]


def test_a_last_assistant_message_is_continued(server):
    turns = [ASK, says("assistant", "It shows")]
    assert prompt_of(server, messages=turns).endswith("It shows")
    with script(server, " four."):
        assert both_ways(server, messages=turns)["content"] == [text(" four.")]


@pytest.mark.parametrize(
    "choice", [{"type": "tool", "name": "roll"}, {"type": "any", "disable_parallel_tool_use": True}]
)
def test_a_call_is_forced(server, choice):
    unspaced = {"logit_bias": {server.model.tokenizer.encode(space, False)[0]: -20 for space in " \t\r\n"}}
    reply = both_ways(server, tools=[ROLL, FLIP], tool_choice=choice, **NO_THINKING, **unspaced)
    [used] = reply["content"]
    assert (reply["stop_reason"], used["name"], list(used["input"])) == ("tool_use", "roll", ["sides"])


def test_a_format_is_enforced_and_no_tool_may_be_chosen(server):
    config = {"format": {"type": "json_schema", "schema": record(sides=DIGIT)}}
    fields = {"tools": [ROLL], "tool_choice": {"type": "none"}, "logit_bias": {EOS: 100}, **NO_THINKING}
    reply = both_ways(server, output_config=config, **fields)
    assert (reply["stop_reason"], list(json.loads(reply["content"][0]["text"]))) == ("end_turn", ["sides"])


def test_a_call_that_is_cut_off_keeps_its_text(server):
    said = '<tool_call>\n{"name": "roll", "arguments": {"sides": 6'
    body = BODY | {"tools": [ROLL], "max_tokens": len(said)}
    with script(server, said + "}}"):
        reply, events = server.post(ROUTE, body), stream(server, body)
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {"INVALID_JSON": '{"sides": 6'})
    assert "".join(event.get("delta", {}).get("partial_json", "") for event in events) == '{"sides": 6'
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


def test_tools_are_loaded_and_removed_in_place(server):
    def can_flip(turns, tools=(ROLL, FLIP)):
        body = {"messages": turns, "tools": tools, "tool_choice": {"type": "tool", "name": "flip"}, "max_tokens": 1}
        return server.call(ROUTE, body)[0] == 200

    found = after_call(result([{"type": "tool_reference", "tool_name": name} for name in ("flip", "flip", "gone")]))
    before, after = (prompt_of(server, messages=turns, tools=[ROLL, FLIP]) for turns in ([ASK], found))
    assert after.startswith(before) and "Flips" not in before
    assert after.count("Flips") == 1 and "gone is not available" in after
    removed = [*found, change("removal", name="flip")]
    assert [*map(can_flip, ([ASK], found, removed, [*removed, change("addition", name="flip")]))] == [0, 1, 0, 1]
    assert can_flip([ASK, change("addition", definition=FLIP)], [ROLL])
    assert can_flip([ASK], [FLIP, {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}])
    assert 'Example inputs: [{\\"sides\\":4}]' in prompt_of(server, tools=[ROLL | {"input_examples": [{"sides": 4}]}])


def test_control_tokens_in_results_and_tools_stay_text(server):
    spelled = FLIP | {"description": "<|end|>"}
    turns = [*after_call(result("<|end|>"), text("<|end|>")), change("addition", definition=spelled)]
    with script_each(server, [""]) as prompts:
        server.post(ROUTE, BODY | {"messages": turns, "tools": [ROLL]})
    assert EOS not in prompts[0] and server.model.tokenizer.decode(prompts[0]).count("<|end|>") == 3


def test_a_system_message_is_cleared_or_sets_the_effort(server):
    turns = [ASK, says("system", "Whisper.", clear_at="next_user_message")]
    assert "Whisper" in prompt_of(server, messages=turns)
    assert "Whisper" not in prompt_of(server, messages=[*turns, says("assistant", "4"), ASK])
    efforts = [{"role": "system", "output_config": {"effort": effort}} for effort in ("max", "low")]
    assert chat_of({"messages": [*efforts, ASK], "output_config": {"effort": "high"}}).reasoning_effort == "low"


REFUSALS = [
    ({"messages": []}, "messages"),
    ({"messages": [says("assistant", "")]}, "says nothing"),
    ({"messages": [says("tool", "4")]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "needs `content`"),
    ({"messages": [ASK | {"clear_at": "never"}]}, "`clear_at`"),
    ({"messages": [says("user", [text("Look"), IMAGE])]}, "messages.0.content.1.image: Could not process image"),
    ({"messages": after_call(result([IMAGE]))}, "messages.2.content.0.tool_result.content.0.image: Could not"),
    ({"messages": [says("user", [{"type": "document"}])]}, "document: Could not process PDF"),
    ({"messages": [says("user", [use()])]}, "takes only text, image, tool_result blocks"),
    ({"messages": [says("user", [{"type": "text"}])]}, "needs `text`"),
    ({"messages": after_call(result("4", "b"))}, "no tool_use before it"),
    ({"messages": [ASK, change("removal")]}, "needs `name`"),
    ({"messages": [says("assistant", [{"type": "thinking", "thinking": "", "signature": "monoserve:!"}])]}, "changed"),
    ({"system": [use()]}, "system.0.tool_use"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    ({"tools": [{"type": "function", "function": {"name": "roll"}}]}, "'function', which monoserve lacks"),
    ({"tools": [{"name": "roll"}]}, "`input_schema`"),
    ({"tools": [ROLL | {"name": "a b"}]}, "`name`"),
    ({"tools": [FLIP, FLIP]}, "same name"),
    ({"tool_choice": {"type": "any"}}, "no tool to call"),
    ({"tools": [ROLL], "tool_choice": {"type": "tool"}}, "needs `name`"),
    ({"tools": [ROLL], "tool_choice": {"type": "tool", "name": "flip"}}, "not among"),
    ({"tools": [FLIP], "tool_choice": {"type": "tool", "name": "flip"}}, "deferred"),
    ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"stop_sequences": [""]}, "stop_sequences"),
    ({"stop_sequences": ["a"], "stop": "b"}, "not both"),
    ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
    ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clear_tool_uses"),
    ({"parallel_tool_calls": False}, "disable_parallel_tool_use"),
    ({"safeguards": [{"type": "a"}]}, "`safeguards`"),
    ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
    ({"n": 2}, "`n`"),
]


@pytest.mark.parametrize(("fields", "words"), REFUSALS)
def test_a_bad_request_is_refused_before_its_stream(server, fields, words):
    for route in (ROUTE, COUNT):
        status, kind, message = error_of(*server.call(route, BODY | {"stream": True} | fields))
        assert (status, kind) == (400, "invalid_request_error") and words in message


def test_other_statuses_have_anthropics_shape(server):
    assert error_of(*server.call(ROUTE, b"{"))[:2] == (400, "invalid_request_error")
    assert error_of(*server.call(ROUTE, BODY, {"Origin": "https://example.com"}))[:2] == (403, "permission_error")
    assert error_of(*server.call(f"{ROUTE}?beta=true", BODY | {"model": "other"}))[:2] == (404, "not_found_error")
    refusal = server.call(ROUTE, BODY | {"thread": {"type": "create"}})[1]["error"]
    assert refusal["details"] == {"error_code": "thread_unsupported_request"}
    with connect(server, head(MAX_BODY_BYTES + 1, ROUTE)) as client:
        status, _, body = answer(client)
    assert error_of(status, json.loads(body))[:2] == (413, "request_too_large")
    with paused(server), connect(server, request(BODY, ROUTE)), connect(server, request(BODY, ROUTE)):
        wait_until(lambda: load(server) == 2)
        with server.open(ROUTE, BODY) as response:
            assert error_of(response.status, json.load(response))[:2] == (503, "overloaded_error")
            assert response.headers["Retry-After"] == "1"


def test_a_stream_that_fails_ends_with_an_error_and_leaves_its_call_open(server):
    scheduler, norm = server.model.engine.scheduler, server.model.engine.store.weights.by_name["model.norm.weight"]
    said, saved = '<tool_call>\n{"name": "roll", "arguments": {"sides": ', norm.values.clone()
    with script(server, said + "6" * 100), torch.inference_mode():
        commit = scheduler.commit

        def spoil_midway(step):
            if len(scheduler.in_flight[0].members[0].output) == len(said):
                with torch.inference_mode():
                    norm.values.fill_(torch.nan)
            return commit(step)

        scheduler.commit = spoil_midway
        try:
            *events, last = stream(server, BODY | {"tools": [ROLL]})
            whole = server.call(ROUTE, BODY)
        finally:
            norm.values.copy_(saved)
    assert {event["type"] for event in events} == {"message_start", "content_block_start", "content_block_delta"}
    assert error_of(500, last) == error_of(*whole) and last["error"]["type"] == "api_error"


def test_an_aborted_turn_is_paused(server):
    with paused(server), server.open(ROUTE, BODY | {"stream": True}) as response:
        server.post("/abort_requests")
        reply = joined(read_events(response))
    assert (reply["content"], reply["stop_reason"]) == ([], "pause_turn")


def test_x_api_key_names_a_tenant_and_opens_no_control_route(tiny):
    body = {"messages": [says("user", "a" * 40)], "max_tokens": 1}
    with thread_server(tiny, api_key=("one", "two"), admin_key=("boss",)) as server:
        for route in (ROUTE, COUNT):
            for headers in ({}, {"X-Api-Key": "three"}, {"X-Api-Key": "boss"}):
                assert error_of(*server.call(route, body, headers))[:2] == (401, "authentication_error")
        keys = [{"Authorization": "Bearer one"}, {"X-Api-Key": "one"}, {"X-Api-Key": "two"}]
        keys += [{"Authorization": "Bearer wrong", "X-Api-Key": "two"}]
        usages = [server.post(ROUTE, body, headers)["usage"] for headers in keys]
        assert [usage["cache_read_input_tokens"] > 0 for usage in usages] == [False, True, False, True]
        assert server.call("/v1/models", None, {"X-Api-Key": "one"})[0] == 200
        assert [server.call("/pause", b"", {"X-Api-Key": key})[0] for key in ("one", "boss")] == [401, 401]


def test_the_log_has_none_of_a_clients_text(server, caplog):
    caplog.set_level(logging.INFO, "monoserve")
    for fields in [
        {"messages": [says("user", [{"type": "zebra"}])]},
        {"messages": after_call(result("zebra", "zebra"))},
        {"tools": [{"type": "zebra"}]},
        {"messages": [says("user", "zebra" * CONTEXT)]},
    ]:
        assert server.call(ROUTE, BODY | fields)[0] == 400
    lines = [record.fields for record in caplog.records if record.msg == "Request"]
    refusals = ["InvalidRequest (messages)"] * 2 + ["InvalidRequest (tools)", "PromptTooLong (messages)"]
    assert [line["error"] for line in lines] == refusals
    assert "zebra" not in str([vars(record) for record in caplog.records])


def test_gpt_oss_makes_a_call_and_reads_its_result(tmp_path):
    write_small_tokenizer(make_checkpoint(tmp_path, "GptOss", max_position_embeddings=CONTEXT), VOCAB)
    (tmp_path / "chat_template.jinja").write_text(real("gptoss"))
    fields = {"tools": [ROLL], "thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}} | KEEP_ALL
    turns = [ASK, says("system", "It is Monday.")]
    with thread_server(tmp_path) as server:
        with script(server, THOUGHT + PREAMBLE + ROLLED):
            thought, said, used = content = both_ways(server, messages=turns, **fields)["content"]
        assert (thought["thinking"], said["text"], used["input"]) == ("A die.", "Rolling.", {"sides": 6})
        before = prompt_of(server, messages=turns, **fields)
        turns += [says("assistant", content), says("user", [result("4", used["id"])])]
        after = prompt_of(server, messages=turns, **fields)
    assert "Reasoning: high" in before and after.startswith(before + THOUGHT + PREAMBLE) and after.endswith(RESULT)


def chat_of(body):
    return neutral(msgspec.convert(body, MessagesBody), CONTEXT).input


def agents_session():
    """The bodies that a coding agent sends in three turns. The user's words in each are `Task N`."""
    turns = []

    def body():
        *old, last = turns  # only the last message has the mark, and so only that has a list of blocks
        marked = last | {"content": [text(last["content"]) | CACHED]} if isinstance(last["content"], str) else last
        system = [text(f"x-anthropic-billing-header: turn={len(turns)};"), text("You write code.") | CACHED]
        tools = [ROLL, FLIP] if len(turns) > 2 else [ROLL]
        fields = {"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"}}
        return {"system": system, "messages": [*old, marked], "tools": tools} | fields | KEEP_ALL

    for number in range(3):
        turns += [says("user", f"Task {number}"), says("system", f"Reminder {number}")]
        yield body()
        for step, outcome in enumerate([[{"type": "tool_reference", "tool_name": "flip"}], f"Outcome {number}"]):
            thought = {"type": "thinking", "thinking": "", "signature": signature_of(f"Thought {number}")}
            id = f"call_{number}_{step}"
            turns += [says("assistant", [thought, use(id)]), says("user", [result(outcome, id)])]
            yield body()
        turns.append(says("assistant", [text(f"Answer {number}")]))


@pytest.fixture(scope="module")
def bytes_folder(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("bytes"), 300)
    return folder


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_agents_prompt_keeps_its_beginning(bytes_folder, name):
    model = Chats(bytes_folder, real(name))._model
    prompts = [chat_prompt(model, chat_of(body), UNLIMITED).text for body in agents_session()]
    assert all(f"{kind} 1" in prompts[-1] for kind in ("Task", "Reminder", "Outcome", "Answer"))
    assert "billing" not in prompts[-1] and "Flips a coin" in prompts[-1]
    keeps_thoughts = "Thought 0" in prompts[-1]
    assert keeps_thoughts or "preserve_thinking" not in real(name)
    for number in range(1, len(prompts)):
        old, new = prompts[number - 1 : number + 1]
        turn, is_new_turn = (number - 1) // 3, number % 3 == 0
        if is_new_turn and name in ("mistral_7b_v0_3", "mistral_nemo"):
            continue  # they move the tools and the system prompt to the user's last message
        if is_new_turn and "Thought" in old and not keeps_thoughts:
            last_kept = f"Reminder {turn}"  # the template drops the thinking of the turn that has ended
        else:
            last_kept = [f"Reminder {turn}", "flip", f"Outcome {turn}"][(number - 1) % 3]
        assert new.startswith(old[: old.rindex(last_kept) + len(last_kept)]), number
