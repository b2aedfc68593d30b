"""What operators learn of each HTTP request, from the log and from /metrics."""

import asyncio
import json
import logging

import pytest

from monoserve.api import monitor
from monoserve.api.caller import SMALL_REPLY_BYTES, Caller
from tests.api.sockets import answer, connect, request
from tests.checkpoints import random_tokens
from tests.servers import thread_server, wait_until

SECRET = "zebra"
BODY = {"prompt": random_tokens(40), "max_tokens": 5, "ignore_eos": True}


@pytest.fixture
def server(tiny, caplog):
    caplog.set_level(logging.INFO, "monoserve")
    with thread_server(tiny, enable_log_requests=True, max_num_queued_reqs=4) as server:
        yield server


def lines(caplog, message):
    return [record.fields for record in caplog.records if record.msg == message]


def counts(server):
    prefix = "http_requests_total "
    return {name.removeprefix(prefix): value for name, value in server.metrics().items() if name.startswith(prefix)}


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_line_agrees_with_its_usage(server, caplog, stream):
    server.post("/v1/completions", BODY)
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = server.post("/v1/completions", BODY | {"n": 2} | options, {"X-Request-Id": "mine"})
    usage = (reply[-1] if stream else reply)["usage"]
    wait_until(lambda: len(lines(caplog, "Request")) == 2)
    line = lines(caplog, "Request")[1]
    assert 0 <= line.pop("queue_s") <= line.pop("first_token_s") <= line.pop("total_s") < 60
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (40, 10)
    about_http = {"method": "POST", "route": "/v1/completions", "status": 200, "client": "127.0.0.1"}
    tokens = {"prompt_tokens": 40, "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"]}
    assert line == about_http | tokens | {
        "id": "mine",
        "model": "m",
        "completion_tokens": 10,
        "finish_reason": "length",
    }


def test_no_line_and_no_label_has_a_clients_text(server, caplog):
    chat = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 2}
    server.post("/v1/chat/completions", chat)
    server.post("/v1/responses", {"input": SECRET, "max_output_tokens": 16})
    for path, body in [
        ("/v1/chat/completions", chat | {"response_format": {"type": SECRET}}),
        ("/v1/chat/completions", chat | {"model": SECRET}),
        (f"/v1/responses/{SECRET}", None),
        (f"/{SECRET}?{SECRET}", None),
    ]:
        assert server.call(path, body)[0] in (400, 404)
    for _ in range(2):
        assert server.call("/health")[0] == server.call("/ping", b"")[0] == server.call("/ping")[0] == 200
    assert counts(server) == {
        "200 /v1/chat/completions POST 2xx": 1,
        "200 /v1/responses POST 2xx": 1,
        "400 /v1/chat/completions POST 4xx": 1,
        "404 /v1/chat/completions POST 4xx": 1,
        "404 /v1/responses/{id} GET 4xx": 1,
        "404 none GET 4xx": 1,
    }
    found = server.metrics()
    assert found["http_request_duration_highr_seconds_count"] == len(lines(caplog, "Request")) == 6
    sums = [value for name, value in found.items() if name.startswith("http_request_duration_seconds_sum")]
    assert min(sums) > 0 and found["http_request_duration_highr_seconds_sum"] == pytest.approx(sum(sums))
    assert SECRET not in caplog.text + json.dumps(lines(caplog, "Request") + lines(caplog, "Refused"))
    assert [line["error"] for line in lines(caplog, "Refused")] == [
        "InvalidRequest (response_format)",
        "NotFound (model)",
    ]


def test_a_flood_of_refusals_takes_a_line_and_a_count(server, caplog, monkeypatch):
    for _ in range(20):
        assert server.call("/nowhere")[0] == 404
    assert len(lines(caplog, "Refused")) == 1
    monkeypatch.setattr(monitor, "QUIET_S", 0.2)

    def total():
        records = [record.fields for record in caplog.records if record.name == monitor.refusal_log.name]
        return sum(fields.get("count", 1) for fields in records if fields["status"] == 400)

    for _ in range(20):
        with connect(server, f"{SECRET}\r\n\r\n".encode()) as client:
            assert answer(client)[0] == 400
    wait_until(lambda: total() == 20)
    assert counts(server)["400 none none 4xx"] == 20


def test_load_a_full_queue_and_a_client_that_leaves(server, caplog):
    server.post("/pause")
    with connect(server, request(BODY | {"n": 4})):
        wait_until(lambda: server.post("/get_load", None) == {"load": 4})
        assert server.post("/load", None) == {"server_load": 1}
        assert server.call("/v1/completions", BODY)[0] == 503
    wait_until(lambda: "499 /v1/completions POST 4xx" in counts(server))
    assert server.post("/load", None) == {"server_load": 0}
    left = lines(caplog, "Request")[-1]
    assert (left["status"], left["finish_reason"], left["completion_tokens"]) == (499, "abort", 0)
    assert "first_token_s" not in left
    [refusal] = [record for record in caplog.records if record.msg == "Refused"]
    assert refusal.levelname == "WARNING" and "--max-num-queued-reqs" in refusal.fields["error"]


def test_a_client_that_hangs_up_on_a_large_last_event_has_not_left_early(server, monkeypatch):
    write = Caller.write

    async def slow_to_return(*arguments):
        await write(*arguments)
        await asyncio.sleep(0.2)  # it waits for a thread to learn that nothing more follows

    monkeypatch.setattr(Caller, "write", slow_to_return)
    body = {"input": "a", "max_output_tokens": 1, "stream": True, "metadata": {"a": "a" * SMALL_REPLY_BYTES}}
    with connect(server, request(body | {"ignore_eos": True}, "/v1/responses")) as client:
        received = b""
        while b"\n\n" not in received.partition(b"event: response.incomplete")[2]:
            data = client.recv(2**16)
            assert data
            received += data
    wait_until(lambda: counts(server))
    assert counts(server) == {"200 /v1/responses POST 2xx": 1}


def test_a_refusals_line_names_a_nested_or_unsupported_field_but_no_made_up_one(server, caplog):
    bad_format = {"text": {"format": {"type": "json_schema"}}}
    for fields in (bad_format, {"guided_json": {}}, {"text": {SECRET: 1}}):
        assert server.call("/v1/responses", {"input": "a"} | fields)[0] == 400
    errors = [line["error"] for line in lines(caplog, "Request")]
    assert errors == [f"InvalidRequest ({name})" for name in ("text", "guided_json", "text")]
