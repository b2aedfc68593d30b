"""Past a limit comes a clear refusal, and a client's text stays text."""

import gc
import gzip
import http.client
import json
import logging
import re
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, closing

import pytest
from aiohttp import web

from monoserve.api.bodies import MAX_DEPTH
from monoserve.api.errors import MAX_BODY_BYTES
from monoserve.api.monitor import refusal_log
from monoserve.connectors import Connector
from monoserve.core.sampling import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from monoserve.observe.logs import TextFormatter
from tests.api.sockets import answer, connect, head, load, paused, request
from tests.servers import thread_server, wait_until

TIMEOUT_S = 1
QUEUE = 8
SHORT = {"prompt": "a", "max_tokens": 1}
LARGE = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "logprobs": 20}


class Greeter(Connector):
    def routes(self):
        async def greet(request):
            await (response := web.StreamResponse()).prepare(request)
            return response

        return {"/greet": greet}


@pytest.fixture(scope="module")
def strict(tiny):
    limits = {"client_timeout": TIMEOUT_S, "max_num_queued_reqs": QUEUE}
    with thread_server(tiny, connector=f"{__name__}:Greeter", **limits) as server:
        yield server


@pytest.fixture(autouse=True)
def only_refusals_are_logged(caplog):
    yield
    records = [record for record in caplog.get_records("call") if record.name != refusal_log.name]
    assert [record.getMessage() for record in records if record.levelno >= logging.WARNING] == []


def test_a_full_queue_says_when_to_come_back_and_frees_its_places(strict):
    with paused(strict), connect(strict, request(SHORT | {"n": QUEUE - 1})):
        wait_until(lambda: load(strict) == QUEUE - 1)
        assert strict.call("/v1/completions", SHORT | {"n": 2})[0] == 503
        with connect(strict, request(SHORT)), connect(strict) as late:
            wait_until(lambda: load(strict) == QUEUE)
            late.sendall(request(SHORT))
            status, headers, body = answer(late)
            assert (status, headers["Retry-After"], headers["X-Request-Id"]) == (503, "1", "mine")
            assert b"--max-num-queued-reqs" in body
            assert strict.call("/health")[0] == 200
    wait_until(lambda: load(strict) == 0)
    assert len(strict.post("/v1/completions", SHORT | {"n": QUEUE})["choices"]) == QUEUE
    status, message = strict.refusal("/v1/completions", {"prompt": ["a"] * 3, "n": 3})
    assert status == 400 and "split the request" in message
    assert strict.metrics()["admission_rejections_total max_num_queued_reqs"] == 2


def test_a_client_that_sends_nothing_gets_408(strict):
    with ExitStack() as stack:
        starts = [b"", b"POST /v1/comp", head(10)[:-2], head(10) + b"{", head(10, "/update_weights") + b"\1", b""]
        clients = [stack.enter_context(connect(strict, data)) for data in starts]
        clients[-1].sendall(request(SHORT))
        assert answer(clients[-1])[0] == 200
        clients[-1].sendall(b"GET /hea")
        for client in clients:
            status, _, body = answer(client)
            assert status == 408 and "--client-timeout" in json.loads(body)["error"]["message"]
            assert client.recv(1) == b""


def test_headers_begun_during_a_reply_are_timed_from_its_end(strict):
    with paused(strict):
        client = connect(strict, request(SHORT))
        wait_until(lambda: load(strict) == 1)
        client.sendall(b"GET /hea")
        time.sleep(1.5 * TIMEOUT_S)
    with client:
        assert re.findall(rb"HTTP/1.1 (\d+)", b"".join(iter(lambda: client.recv(4096), b""))) == [b"200", b"408"]


def test_a_client_that_waits_or_idles_or_sends_slowly_is_kept(strict):
    data = request(SHORT | {"user": "x" * 12})
    with connect(strict, b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n") as idle, ExitStack() as stack:
        assert answer(idle)[0] == 200
        with paused(strict):
            idle.sendall(b"\r\n")  # as some clients do after a body
            waiting = [stack.enter_context(connect(strict, request(SHORT | {"stream": s}))) for s in (False, True)]
            slow = stack.enter_context(connect(strict, data[:-12]))
            for byte in data[-12:]:
                time.sleep(TIMEOUT_S / 6)
                slow.sendall(bytes([byte]))
        idle.sendall(data)
        assert [answer(client)[0] for client in (idle, slow, *waiting)] == [200] * 4


def test_a_malformed_chunk_is_refused_at_once(strict):
    start = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
    with connect(strict, start) as client:
        assert b"100 Continue" in client.recv(100)
        client.sendall(b"zz\r\n")
        status, _, body = answer(client)
        assert status == 400 and b"chunk" in body
        assert client.recv(1) == b""


def test_a_request_behind_a_long_body_is_not_taken_for_a_malformed_chunk(server):
    plain = b'{"prompt": "abc"' + b" " * 2**22 + b"}"
    for encoding, body in [(b"identity", plain), (b"gzip", gzip.compress(plain))]:
        first = head(len(body), "/tokenize")[:-2] + b"Content-Encoding: %b\r\n\r\n" % encoding + body
        with connect(server, first + b"GET /health HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n") as client:
            assert b"".join(iter(lambda: client.recv(4096), b"")).count(b"200 OK") == 2


def test_a_stream_to_an_http_1_0_client_ends_with_its_connection(server):
    data = request(SHORT | {"stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0\r\nConnection: keep-alive")
    with connect(server, data) as client:
        client.settimeout(20)
        assert answer(client)[2].endswith(b"data: [DONE]\n\n")


def test_an_offer_to_upgrade_to_http_2_is_passed_over(server):
    """Java's client and `curl --http2` make one."""
    data = request(SHORT).replace(b"Host:", b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHost:")
    with connect(server) as client:
        for _ in range(2):
            client.sendall(data)
            assert answer(client)[0] == 200


def test_a_client_that_leaves_while_its_grammar_compiles_leaves_nothing_in_the_log(server, monkeypatch):
    compiling, asked = Future(), threading.Event()
    pending = [compiling]
    monkeypatch.setattr(server.model.grammars, "submit", lambda _: (asked.set(), pending.pop())[1])
    with connect(server, request(SHORT | {"structured_outputs": {"regex": "a"}})):
        assert asked.wait(60)
    server.call("/health")  # by then the server has seen it go
    assert compiling.cancelled()
    del compiling
    gc.collect()  # which is when asyncio tells of an error that nobody has read


@pytest.mark.parametrize("start", [b"GET /greet HTTP/1.1", b"POST /tokenize HTTP/1.1\r\nExpect: 100-continue"])
def test_a_client_that_left_before_its_request_was_read_is_not_logged(strict, monkeypatch, start):
    is_busy, may_go = threading.Event(), threading.Event()
    monkeypatch.setattr(strict.model.engine, "check_alive", lambda: (is_busy.set(), may_go.wait(60)))
    with connect(strict, b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n") as blocker:
        assert is_busy.wait(60)
        connect(strict, start + b"\r\nHost: a\r\n\r\n").close()
        may_go.set()
        assert answer(blocker)[0] == 200
    assert strict.call("/greet") == (200, None)


def test_the_number_of_headers(server):
    for count, status in [(128, 200), (129, 400)]:
        with connect(server, b"GET /health HTTP/1.1\r\nHost: a\r\n" + b"A: b\r\n" * (count - 1) + b"\r\n") as client:
            assert answer(client)[0] == status


def test_a_client_that_reads_nothing_is_dropped_and_its_generation_ends(strict):
    with connect(strict, request(LARGE | {"n": 4})) as plain:
        plain.recv(1)
        with connect(strict, request(LARGE | {"max_tokens": 1000, "n": 2, "stream": True})) as stream:
            wait_until(lambda: any(len(each.output) > 50 for each in list(strict.model.engine.scheduler.table.running)))
            with paused(strict):  # so that it cannot end by itself
                assert load(strict) == 2
                wait_until(lambda: load(strict) == 0)
            for client in (stream, plain):
                with pytest.raises(ConnectionResetError):
                    while client.recv(2**16):
                        pass


def test_a_client_that_reads_slowly_loses_nothing(strict):
    with connect(strict, request(LARGE | {"n": 2})) as client, closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        start = b""
        for _ in range(12):
            time.sleep(TIMEOUT_S / 6)
            start += response.read(8192)
        assert json.loads(start + response.read())["usage"]["completion_tokens"] == 400


def test_a_large_body_is_refused_unread(server):
    with connect(server, head(MAX_BODY_BYTES + 1)) as client:
        status, _, body = answer(client)
    assert status == 413 and b"32 MiB" in body


def test_the_limit_holds_for_chunked_and_compressed_bodies(server):
    huge, zipped = b" " * (MAX_BODY_BYTES + 1), {"Content-Encoding": "gzip"}
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/tokenize", iter([huge]))
        assert connection.getresponse().status == 413
    assert server.refusal("/tokenize", gzip.compress(huge * 2), zipped)[0] == 413
    assert server.refusal("/tokenize", b"this is not gzip", zipped)[0] == 400
    assert server.post("/tokenize", gzip.compress(b'{"prompt": "abc"}'), zipped)["count"] == 3


@pytest.mark.parametrize(("opening", "closer"), [("[", "]"), ('{"a":', "}")])
def test_depth(server, opening, closer):
    def nested(depth):
        value = opening * (depth - 2) + '"[[{{"' + closer * (depth - 2)
        chat = '"messages": [{"role": "user", "content": "a"}], "max_tokens": 1'
        return f'{{{chat}, "chat_template_kwargs": {{"deep": {value}}}}}'.encode()

    assert server.call("/v1/chat/completions", nested(MAX_DEPTH))[0] == 200
    for depth in (MAX_DEPTH + 1, 900, 100_000):
        for path in ("/v1/chat/completions", "/v1/responses", "/tokenize", "/pause"):
            status, message = server.refusal(path, nested(depth))
            assert status == 400 and f"more than {MAX_DEPTH} deep" in message


def test_the_arguments_of_an_earlier_call_may_have_any_depth(server):
    for depth in range(sys.getrecursionlimit() - 30, sys.getrecursionlimit()):
        call = {"function": {"name": "f", "arguments": "[" * depth + "]" * depth}}
        assert server.call("/tokenize", {"messages": [{"role": "assistant", "tool_calls": [call]}]})[0] == 200


def test_choices_and_stop_strings_are_served_up_to_their_limits(server):
    stops = [f"{number:x>{MAX_STOP_LENGTH}}" for number in range(MAX_STOP_STRINGS)]
    most = {"prompt": ["a"] * 32, "n": MAX_CHOICES // 32, "max_tokens": 1, "stop": stops}
    assert len(server.post("/v1/completions", most)["choices"]) == MAX_CHOICES
    for more, limit in [
        ({"prompt": ["a"] * 33}, MAX_CHOICES),
        ({"stop": [*stops, "a"]}, MAX_STOP_STRINGS),
        ({"stop": "a" + stops[0]}, MAX_STOP_LENGTH),
    ]:
        status, message = server.refusal("/v1/completions", most | more)
        assert status == 400 and str(limit) in message


FORGERY = 'forged\r\n\r\ndata: [DONE]\n\nX-Evil: 1\r\n"} 1\n\x00\x1b[2J\x85\u2028\u2029\x1c\x0b'


def test_text_cannot_break_a_frame(server):
    with server.open("/v1/completions", SHORT | {"prompt": FORGERY, "echo": True, "stream": True}) as response:
        *events, last = filter(None, response.read().decode().splitlines())  # which splits on U+2028 and the like
    assert last == "data: [DONE]"
    assert json.loads(events[0].removeprefix("data: "))["choices"][0]["text"].startswith(FORGERY)


@pytest.mark.parametrize("text", [FORGERY, "\ud800", "forged" * 50_000], ids=["controls", "surrogate", "huge"])
def test_text_in_any_field_reaches_no_header_or_metric_and_is_not_echoed_at_length(server, text):
    user = {"role": "user", "content": "a"}
    fields = ["model", "request_id", "cache_salt", "stop", "truncation_side", "user", "seed", text]
    calls = [("/v1/completions", SHORT | {field: text}) for field in fields]
    calls += [("/v1/completions", SHORT | {field: {text: 1}}) for field in ("logit_bias", "kv_transfer_params")]
    messages = [user | {field: text} for field in ("role", "content", "name")] + [user | {"content": [{"type": text}]}]
    calls += [("/v1/chat/completions", {"messages": [message], "max_tokens": 1}) for message in messages]
    calls += [("/update_weight_version", {"new_version": text}), ("/pause", {"mode": text})]
    calls += [("/update_weights_from_disk", {"model_path": "/" + text})]
    calls += [("/collective_rpc", {"method": "reload_weights", "kwargs": {text: 1}})]
    for path, body in calls:
        with server.open(path, body) as response:
            assert response.status < 500 and "X-Evil" not in response.headers
            assert len(response.read()) < 8000
    with server.open("/metrics") as response:
        assert b"forged" not in response.read()


@pytest.mark.parametrize(
    "lines",
    [
        b"GET /v1/models/%00%ff%0d%0aX-Evil:1 HTTP/1.1",
        b"GET /v1/models/\xff\xed\xa0\x80 HTTP/1.1",
        b"GET /v1/responses/\xff HTTP/1.1",
        b"GET /profile/%00\xff HTTP/1.1",
        b"POST /pause?mode=\xff&\xfe=%00 HTTP/1.1",
        b"POST /update_weight_version?new_version=\xff HTTP/1.1",
        b"POST /update_weights?\xff=\xff HTTP/1.1",
        b"POST /sleep?level=" + b"9" * 5000 + b" HTTP/1.1",
        b"GET /nothing HTTP/1.1\r\nX-Request-Id: \xff\xc2\x85",
        b"POST /pause HTTP/1.1\r\nOrigin: \xff",
        b"GET /health HTTP/1.1\r\nX-Request-Id: a\x00b",
        b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 9000,
        b"POST /tokenize HTTP/1.1\r\nContent-Length: -1",
        b"POST /tokenize HTTP/1.1\r\nContent-Encoding: br\r\nContent-Length: 0",
        b"\x16\x03\x01\x02\x00\x01",
        b"POST /tokenize HTTP/1.1\r\nExpect: something",
        b"POST /nothing HTTP/1.1\r\nExpect: \xff",
    ],
    ids=range(17),
)
def test_bad_bytes_outside_the_body_get_4xx_in_the_usual_shape(server, lines):
    with connect(server, lines + b"\r\nHost: localhost\r\n\r\n") as client:
        status, headers, body = answer(client)
    assert 400 <= status < 500 and json.loads(body)["error"]["code"] == status
    assert "X-Evil" not in headers and "X-Request-Id" not in headers


def test_text_cannot_forge_a_log_entry():
    record = logging.makeLogRecord({"name": "monoserve", "msg": "A peer at %s failed", "args": (FORGERY + "\udcffé",)})
    first, *rest = TextFormatter().format(record).splitlines()
    assert first.endswith(r" A peer at forged\r") and rest[-1].endswith(r"\udcffé failed")
    assert all(line.startswith("  ") and line.isprintable() for line in rest)


def test_the_request_id_comes_back_on_every_reply(server):
    for path, body in [
        ("/health", None),
        ("/nothing", None),
        ("/is_paused", None),
        ("/tokenize", {"prompt": "a"}),
        ("/v1/completions", None),
        ("/v1/completions", {}),
        ("/v1/completions", SHORT),
        ("/v1/completions", SHORT | {"stream": True}),
    ]:
        with server.open(path, body, {"X-Request-Id": "mine"}) as response:
            assert response.headers.get_all("X-Request-Id") == ["mine"]


def test_a_long_text_is_tokenised_and_echoed_whole(server):
    text = "one two, thrée " * 10_000
    reply = server.post("/tokenize", {"prompt": text, "return_token_strs": True})
    assert server.post("/detokenize", {"tokens": reply["tokens"]})["prompt"] == text
    assert reply["token_strs"] == [server.model.tokenizer.spelling(token) for token in reply["tokens"]]
    echoed = {"prompt": text, "echo": True, "max_tokens": 0, "truncate_prompt_tokens": 16}
    assert server.post("/v1/completions", echoed)["choices"][0]["text"] == text[-15:]


def test_health_and_streams_go_on_while_5_mb_are_tokenised(server, monkeypatch):
    tokenizer, begun, ended = server.model.tokenizer, threading.Event(), threading.Event()
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda *arguments: (begun.set(), encode(*arguments), ended.set())[1])
    with connect(server, request({"prompt": "word " * 1_000_000}, "/tokenize")) as huge:
        assert begun.wait(60)
        status, events = server.call("/v1/completions", {"prompt": [1], "max_tokens": 2, "stream": True})
        assert (status, events[-1]["choices"][0]["index"], server.call("/health")[0]) == (200, 0, 200)
        assert not ended.is_set()
        assert json.loads(answer(huge)[2])["count"] > 1_000_000


def test_a_small_body_that_recalls_much_takes_turns_with_huge_ones(server, monkeypatch):
    brief = {"truncate_prompt_tokens": 8, "max_output_tokens": 1}
    first = server.post("/v1/responses", brief | {"input": "a" * 5000})
    monkeypatch.setattr("monoserve.api.caller._HUGE_BYTES", 4000)
    tokenizer, threads = server.model.tokenizer, []
    encode = tokenizer.encode_prompt
    monkeypatch.setattr(
        tokenizer, "encode_prompt", lambda *given: (threads.append(threading.current_thread()), encode(*given))[1]
    )
    for fields, takes_turns in [
        ({"input": "a"}, False),
        ({"input": "a", "previous_response_id": first["id"]}, True),
        ({"input": [{"id": first["output"][0]["id"]}] * 40 + [{"role": "user", "content": "a"}]}, True),
    ]:
        server.post("/v1/responses", brief | fields)
        assert threads[-1].name.startswith("huge-bodies") == takes_turns
