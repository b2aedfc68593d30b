"""One budget in bytes covers what open requests hold."""

import gc
import gzip
import json
import random
import threading
import tracemalloc
from contextlib import ExitStack, contextmanager, suppress

import pytest

from monoserve.api import respond
from monoserve.api.job import Job
from monoserve.text.transcript import Transcript
from tests.api.sockets import answer, connect, head, load, paused, request
from tests.servers import is_readable, thread_server, wait_until

BUDGET = 2 * 2**20
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
TOP = {"logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def small_server(tiny):
    with thread_server(tiny, request_memory_bytes=BUDGET) as server:
        yield server


@pytest.fixture
def small(small_server):
    yield small_server
    wait_until(lambda: not small_server.model.budget.used and not load(small_server))


def ids(count, seed=0):
    return random.Random(seed).choices(range(257, 300), k=count)


def fill(server, stack, data):
    """Sends a request, and leaves it open, until one is refused. Returns the clients and that reply."""
    clients = []
    while True:
        before = load(server)
        client = stack.enter_context(connect(server, data))
        wait_until(lambda: load(server) > before or is_readable(client))  # noqa: B023
        if load(server) == before:
            return clients, answer(client)
        clients.append(client)
        assert len(clients) < 400, "nothing was refused"


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, HELLO | TOP | {"n": 8, "max_tokens": 550, "ignore_eos": True}, "max_tokens"),
        (CHAT, HELLO | TOP | {"n": 8, "min_tokens": 550}, "min_tokens"),
        ("/v1/completions", {"prompt": ids(1000), "n": 8, "prompt_logprobs": 20}, "n"),
        ("/v1/completions", {"prompt": "a", "user": [{}] * 50_000}, None),
        ("/tokenize", {"prompt": "1" * 10_000}, "prompt"),
        ("/detokenize", {"tokens": ids(5000)}, "tokens"),
    ],
    ids=range(6),
)
def test_a_request_that_could_never_fit_gets_400_before_it_runs(small, path, body, field):
    before = small.metrics()["generation_tokens_total"]
    status, reply = small.call(path, body)
    assert (status, reply["error"]["param"]) == (400, field) and "--request-memory-bytes" in reply["error"]["message"]
    assert small.metrics()["generation_tokens_total"] == before


def test_an_output_that_a_grammar_ends_is_not_sure_to_be_long(tiny):
    body = HELLO | TOP | {"n": 16, "max_tokens": 900, "ignore_eos": True}
    with thread_server(tiny, request_memory_bytes=4 * BUDGET) as server:
        assert server.call(CHAT, body)[0] == 400
        reply = server.post(CHAT, body | {"structured_outputs": {"choice": ["yes"]}})
    assert {choice["message"]["content"] for choice in reply["choices"]} == {"yes"}


def test_queued_prompts_count_in_bytes_and_leave_room_for_their_output(small):
    body = {"prompt": ids(900), "max_tokens": 70, "ignore_eos": True, "stop": ["#" * 1000] * 64}
    with ExitStack() as stack:
        with paused(small):
            clients, (status, headers, text) = fill(small, stack, request(body))
            assert (status, headers["Retry-After"], b"--request-memory-bytes" in text) == (503, "1", True)
            metrics = small.metrics()
            assert 0.5 < metrics["request_memory_usage_perc"] <= 0.75
            assert metrics["admission_rejections_total request_memory_bytes"] >= 1
            assert small.call("/health")[0] == 200
        assert {answer(client)[0] for client in clients} == {200}


def test_a_request_keeps_its_tokens_and_not_its_body(small):
    padded = gzip.compress(json.dumps({"prompt": ids(1000), "user": " " * (BUDGET // 8)}).encode())
    data = head(len(padded))[:-2] + b"Content-Encoding: gzip\r\n\r\n" + padded
    with ExitStack() as stack, paused(small):
        for count in range(1, 9):
            stack.enter_context(connect(small, data))
            wait_until(lambda: load(small) == count)  # noqa: B023
        assert small.model.budget.used < 8 * 2**16


@pytest.mark.parametrize(
    "start",
    [
        head(2**19) + b" " * 2**18,
        b"GET /health HTTP/1.1\r\n" + b"A: %b\r\n" % (b"a" * 8000) * 32,
        request({"prompt": "a"}) + request({"prompt": "a", "user": " " * 2**15}) * 8,
    ],
    ids=["body", "headers", "pipelined"],
)
def test_what_has_arrived_counts_before_it_is_read(small, start):
    budget = small.model.budget
    with ExitStack() as stack, paused(small):
        refusals = budget.num_refusals
        for count in range(1, 12):
            with suppress(ConnectionError):
                stack.enter_context(connect(small, start))
            wait_until(lambda: budget.used > count * 0.8 * len(start) or budget.num_refusals > refusals)  # noqa: B023
        assert budget.num_refusals > refusals and small.call("/health")[0] == 200
        stack.close()


@pytest.mark.parametrize("stream", [False, True])
def test_an_output_of_unknown_length_ends_when_it_outgrows_the_budget(small, stream):
    no_end = {"logit_bias": dict.fromkeys(map(str, small.model.tokenizer.eos_tokens), -100)}
    with connect(small, request(HELLO | TOP | no_end | {"n": 12, "stream": stream}, CHAT)) as unread:
        wait_until(lambda: load(small))
        wait_until(lambda: not load(small))
        status, _, text = answer(unread)
    assert status == (200 if stream else 400) and b"--request-memory-bytes" in text[-400:]


def test_a_reply_larger_than_the_budget_is_written_in_pieces(small):
    body = HELLO | TOP | {"n": 16, "max_tokens": 100, "ignore_eos": True, "temperature": 0}
    with small.open(CHAT, body) as response:
        assert response.headers["Transfer-Encoding"] == "chunked"
        text = response.read()
    assert len(text) > BUDGET
    [whole] = small.post(CHAT, body | {"n": 1, "max_tokens": 20})["choices"]
    for choice in json.loads(text)["choices"]:
        entries = choice["logprobs"]["content"]
        assert {len(entry["top_logprobs"]) for entry in entries} == {20} and len(entries) == 100
        assert [entry["bytes"] for entry in entries[:20]] == [entry["bytes"] for entry in whole["logprobs"]["content"]]


@contextmanager
def traced():
    """Without the garbage collector, whose full runs are too rare on a server to be relied on."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


SCHEMA = {"type": "object", "properties": {f"key{i}": {"description": "word " * 400} for i in range(200)}}
LONG = {"max_tokens": 65, "ignore_eos": True}
KINDS = {
    "choices": (CHAT, HELLO | {"n": 64, "max_tokens": 1, "tools": [{"function": {"name": "f"}}]}),
    "output": ("/v1/completions", LONG | {"prompt": "a", "n": 8}),
    "logprobs": (CHAT, HELLO | TOP | LONG | {"n": 4}),
    "echo": ("/v1/completions", {"prompt": ids(900), "echo": True, "logprobs": 5, "max_tokens": 0}),
    "tools": (CHAT, HELLO | {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "max_tokens": 1}),
    "response": ("/v1/responses", {"max_tokens": 1, "input": "word " * 20_000, "store": False}),
}


def live_jobs():
    return {id(each): each for each in gc.get_objects() if issubclass(type(each), Job | Transcript)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_claim_covers_what_its_request_holds_and_all_is_freed_at_once(server, monkeypatch, kind):
    path, body = KINDS[kind]
    data, seen, conclude = json.dumps(body | {"truncate_prompt_tokens": 900}).encode(), [], respond._conclude

    def look(*arguments):
        seen.append((tracemalloc.get_traced_memory()[0], server.model.budget.used))
        return conclude(*arguments)

    earlier = live_jobs()  # which other tests may have left
    server.open(path, data).read()  # fills the caches
    monkeypatch.setattr(respond, "_conclude", look)
    with traced():
        assert server.open(path, data).read().startswith(b'{"id"')
        wait_until(lambda: not server.model.budget.used)
        server.call("/health")
        left = tracemalloc.get_traced_memory()[0]
        assert not live_jobs().keys() - earlier.keys()
    [(held, claimed)] = seen
    assert held - left < claimed < 8 * held


def test_a_refused_body_is_freed_at_once(server):
    data = json.dumps({"prompt": ids(200_000)}).encode()
    with traced():
        assert "maximum context length" in server.refusal("/v1/completions", data)[1]
        server.call("/health")
        left, peak = tracemalloc.get_traced_memory()
    assert left < len(data) / 4 < peak


@pytest.mark.parametrize("path", ["/v1/completions", CHAT, "/v1/responses"])
def test_a_prompt_that_cannot_fit_is_refused_without_the_memory_to_tokenise_it(small, path):
    text = "1" * 2**18
    fields = {"completions": {"prompt": text}, "responses": {"input": text}}.get(path[4:])
    status, message = small.refusal(path, fields or {"messages": [{"role": "user", "content": text}]})
    assert status == 400 and "maximum context length is 1024 tokens" in message


def test_tokenising_stops_when_its_client_has_left(server, monkeypatch):
    encoder, pieces, has_left = server.model.tokenizer.encoder, [], threading.Event()
    encode = encoder._encode

    def held(text, *arguments):
        pieces.append(len(text))
        assert has_left.wait(60)
        return encode(text, *arguments)

    monkeypatch.setattr(encoder, "_encode", held)
    with connect(server, request({"prompt": "word " * 500_000}, "/tokenize")):
        wait_until(lambda: pieces)
    server.call("/health")  # by then the server has seen it go
    assert server.model.budget.used  # the thread still holds the text
    has_left.set()
    wait_until(lambda: not server.model.budget.used)
    assert sum(pieces) < 100_000


def test_a_list_of_prompts_is_not_tokenised_beyond_one_that_cannot_fit(server, monkeypatch):
    tokenizer, texts = server.model.tokenizer, []
    encode = tokenizer.encode_prompt
    monkeypatch.setattr(tokenizer, "encode_prompt", lambda text, *rest: (texts.append(text), encode(text, *rest))[1])
    assert "maximum context length" in server.refusal("/v1/completions", {"prompt": ["a", *["1" * 1100] * 50]})[1]
    assert len(texts) == 2


def test_a_large_reply_to_a_small_body_counts_until_it_is_read(server):
    body = {"prompt": [[1]] * 1024, "cache_salt": "\1" * 1024}
    with connect(server, request(body, "/v1/completions/render")) as client:
        assert is_readable(client, 60)
        server.call("/health")
        assert 2**16 < server.model.budget.used < 2**20
        assert len(json.loads(answer(client)[2])) == 1024


def test_a_connection_does_not_idle_with_large_headers(server):
    with connect(server, b"GET /health HTTP/1.1\r\nHost: a\r\n" + b"A: %b\r\n" % (b"a" * 8000) * 4 + b"\r\n") as client:
        assert answer(client)[0] == 200 and client.recv(1) == b""


def test_a_reference_claims_its_item_and_not_the_whole_response(small):
    brief = {"max_output_tokens": 1, "truncate_prompt_tokens": 8}
    [item] = small.post("/v1/responses", brief | {"input": "a", "metadata": {"a": "b" * 50_000}})["output"]
    small.post("/v1/responses", brief | {"input": [{"id": item["id"]}] * 100 + HELLO["messages"]})
