"""Sleeping, pausing and waking, over HTTP."""

import functools
import http.client
import threading
import time

import pytest
import torch

from tests.checkpoints import random_tokens
from tests.operate.traffic import (
    PROMPT,
    begin,
    cached_in,
    complete,
    generated,
    in_background,
    is_sleeping,
    queue,
    tokens_of,
)
from tests.servers import Server, thread_server, wait_until

OTHER = random_tokens(23, 1)
SAMPLED = {"temperature": 1.0, "seed": 5, "repetition_penalty": 1.2, "max_tokens": 150}


@functools.cache
def undisturbed(url):
    return tokens_of(complete(Server(url), OTHER, **SAMPLED))


@pytest.mark.parametrize(
    ("stop", "start"),
    [*((f"/sleep?level={level}", "/wake_up") for level in range(3)), ("/pause", "/resume"), ("/pause", "/wake_up")],
)
def test_no_request_is_lost_and_none_runs_meanwhile(server, reference, stop, start):
    running, drawn = begin(server), begin(server, OTHER, **SAMPLED)
    server.post(stop)
    assert not server.model.engine.scheduler.in_flight
    so_far, late = generated(server), queue(server, OTHER)
    assert server.call("/health")[0] == 200
    assert (is_sleeping(server), server.post("/is_paused", None)) == (True, {"is_paused": True})
    time.sleep(0.05)
    assert generated(server) == so_far
    assert not running.done()
    server.post(start)
    assert not is_sleeping(server)
    assert tokens_of(running.result()) == reference.greedy(PROMPT, 150)
    assert tokens_of(drawn.result()) == undisturbed(server.url)
    assert tokens_of(late.result()) == reference.greedy(OTHER, 12)


@pytest.mark.parametrize(
    ("stop", "cached"),
    [("/sleep?level=0", 32), ("/sleep", 0), ("/sleep?level=2", 0), ("/pause", 0), ("/pause?clear_cache=false", 32)],
)
def test_the_prefix_cache_goes_with_the_kv(server, stop, cached):
    before = complete(server)
    server.post(stop)
    assert server.post("/wake_up") == {"status": "awake", "tags": None}
    after = complete(server)
    assert (tokens_of(after), cached_in(after)) == (tokens_of(before), cached)


def test_wait_finishes_those_that_have_begun_and_holds_the_others(server, reference):
    begun = [begin(server, max_tokens=100 + i) for i in range(3)]
    begun.append(begin(server, OTHER, 30, n=3))  # there is one row for its three choices
    waiting = queue(server)
    sleeping = in_background(server.post, "/sleep?mode=wait")
    wait_until(lambda: server.model.engine.scheduler.table.held)
    late = in_background(complete, server)
    assert sleeping.result() == {"status": "sleeping", "level": 1}
    assert [reply.result()["usage"]["completion_tokens"] for reply in begun] == [100, 101, 102, 90]
    wait_until(lambda: server.model.engine.scheduler.table.num_waiting == 2)
    server.post("/wake_up")
    assert tokens_of(waiting.result()) == tokens_of(late.result()) == reference.greedy(PROMPT, 12)


def test_abort_ends_requests_with_what_they_have_and_a_repeat_spares_later_ones(server, reference):
    running = begin(server, max_tokens=900)
    server.post("/sleep?mode=abort")
    tokens = tokens_of(running.result())
    assert (tokens, running.result()["choices"][0]["finish_reason"]) == (reference.greedy(PROMPT, len(tokens)), "abort")
    late = queue(server)
    server.post("/sleep?mode=abort")
    server.post("/wake_up")
    assert late.result()["choices"][0]["finish_reason"] == "length"
    server.post("/pause?mode=abort")
    late = queue(server)
    server.post("/sleep?mode=abort")
    assert late.result()["choices"][0]["finish_reason"] == "abort"


def test_abort_requests_by_id_or_all(server):
    first, second = (begin(server, max_tokens=900, request_id=name) for name in "ab")
    streamed = begin(server, max_tokens=900, stream=True, n=2)
    server.post("/pause?clear_cache=false")
    scored = queue(server, echo=True, logprobs=1, prompt_logprobs=1)
    assert server.refusal("/abort_requests", {"request_id": "a"})[0] == 400
    assert server.post("/abort_requests", {"request_ids": ["a", "cmpl-b", "c"]}) == {"status": "aborted", "aborted": 2}
    assert [reply.result()["choices"][0]["finish_reason"] for reply in (first, second)] == ["abort"] * 2
    assert server.post("/abort_requests")["aborted"] == 2
    assert [c["finish_reason"] for e in streamed.result() for c in e["choices"] if c["finish_reason"]] == ["abort"] * 2
    [choice] = scored.result()["choices"]
    assert (choice["token_ids"], choice["prompt_logprobs"]) == ([], None)
    assert choice["logprobs"]["token_logprobs"] == [None] * len(PROMPT)


@pytest.mark.parametrize("path", ["/reset_prefix_cache", "/reset_prefix_cache?reset_running_requests=true"])
def test_reset_prefix_cache(server, reference, path):
    complete(server, OTHER)
    running = begin(server)
    assert server.post(path) == {"success": True}
    assert cached_in(complete(server, OTHER)) == 0
    assert tokens_of(running.result()) == reference.greedy(PROMPT, 150)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize(("first", "second"), [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_nothing_runs_until_all_memory_is_back(server, reference, level, first, second):
    server.post(f"/sleep?level={level}")
    so_far, late = generated(server), queue(server)
    reply = server.post(f"/wake_up?tags={first}&tags=scheduling")
    assert reply == {"status": "sleeping", "tags": [first, "scheduling"], "waiting_for": [second, "scheduling"]}
    assert server.refusal("/resume") == (409, "the engine is asleep and has given its memory back; wake it instead")
    time.sleep(0.05)
    assert (is_sleeping(server), generated(server)) == (True, so_far)
    assert server.post(f"/wake_up?tags={second}")["status"] == "awake"
    assert tokens_of(late.result()) == reference.greedy(PROMPT, 12)


def test_repeated_and_concurrent_calls_do_no_harm(server, reference):
    running = begin(server)
    for paths, asleep in [(["/sleep"] * 3, True), (["/sleep?level=2", "/sleep?level=0", "/sleep"], True)] * 2:
        for calls, expected in ((paths, asleep), (["/wake_up"] * 3, False)):
            for reply in [in_background(server.post, path) for path in calls]:
                reply.result()
            assert is_sleeping(server) == expected
    assert tokens_of(running.result()) == reference.greedy(PROMPT, 150)


def test_a_sleep_whose_caller_leaves_is_completed(server, monkeypatch):
    residency, reached, go_on = server.model.control._residency, threading.Event(), threading.Event()
    monkeypatch.setattr(
        residency, "save_weights", lambda save=residency.save_weights: (reached.set(), go_on.wait(), save())
    )
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/sleep")
    reached.wait()
    connection.close()
    assert server.call("/health")[0] == 200
    go_on.set()
    wait_until(lambda: is_sleeping(server))
    assert not residency.has_kv


def test_clients_that_leave_during_a_sleep_leave_nothing_behind(server):
    server.post("/sleep")
    scheduler = server.model.engine.scheduler
    for _ in range(5):
        with server.open("/v1/completions", {"prompt": "a", "stream": True}):
            wait_until(lambda: scheduler.table.num_waiting == 1)
        wait_until(lambda: scheduler.table.num_waiting == 0)
    assert not any(scheduler.table.waiting._heaps)


def test_a_wake_that_finds_no_memory_is_undone(server, reference, monkeypatch):
    def no_memory():
        raise torch.OutOfMemoryError

    residency, running = server.model.control._residency, begin(server)
    server.post("/sleep")
    with monkeypatch.context() as patch:
        patch.setattr(residency._kv[-1], "restore", no_memory)
        status, message = server.refusal("/wake_up")
    assert (status, "still asleep" in message) == (503, True)
    assert (is_sleeping(server), residency.has_weights, residency.has_kv) == (True, False, False)
    server.post("/wake_up")
    assert tokens_of(running.result()) == reference.greedy(PROMPT, 150)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/sleep?level=3", "0, 1 or 2"),
        ("/sleep?level=deep", "`level`"),
        ("/sleep?levle=0", "`levle`"),
        ("/sleep?mode=drain", "keep, wait, abort"),
        ("/pause?clear_cache=maybe", "`clear_cache`"),
        ("/wake_up?tags=kv", "weights, kv_cache, scheduling"),
    ],
)
def test_bad_arguments(server, path, words):
    status, message = server.refusal(path)
    assert (status, words in message, is_sleeping(server)) == (400, True, False)


def test_a_sleep_is_no_stall_but_a_move_that_hangs_is(tiny, monkeypatch):
    with thread_server(tiny) as server:
        complete(server)
        server.model.engine.watchdog.timeout_s, released = 0.5, threading.Event()
        server.post("/sleep", {"level": 0})
        late = queue(server, max_tokens=1)
        time.sleep(0.7)
        server.post("/wake_up")
        assert len(tokens_of(late.result())) == 1
        monkeypatch.setattr(server.model.control._residency, "save_weights", released.wait)
        status, message = server.refusal("/sleep")
        released.set()
        assert (status, "stalled" in message, server.call("/health")[0]) == (503, True, 503)


def test_a_cpu_gives_its_memory_back(tiny):
    with thread_server(tiny) as server:
        engine = server.model.engine
        pool, weights = engine.executor._worker.model.context.kv.pool, engine.store.weights.by_name.values()
        for level in (0, 1, 2):
            complete(server)
            server.post(f"/sleep?level={level}")  # pages that were given back read as zeros
            assert (bool(pool.any()), any(weight.values.any() for weight in weights)) == (level < 1, level < 2)
            server.post("/wake_up")
