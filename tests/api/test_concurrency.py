"""Clients that leave, stall, collide or send a great deal."""

import asyncio
import http.client
import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from monoserve.api.service import Throttle
from monoserve.scheduler import hashes
from tests.api.sockets import connect, load, paused, request
from tests.servers import wait_until

LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


def send(server, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def running(server, count):
    scheduler = server.model.engine.scheduler
    wait_until(
        lambda: (
            len(scheduler.table.running) == count and all(sequence.output for sequence in list(scheduler.table.running))
        )
    )
    return list(scheduler.table.running)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_every_choice(server, stream):
    connection = send(server, LONG | {"n": 3, "stream": stream})
    sequences = running(server, 3)
    connection.close()
    at_close = max(len(sequence.output) for sequence in sequences)
    scheduler = server.model.engine.scheduler
    wait_until(lambda: not scheduler.has_work and len(scheduler.table.free_rows) >= 48)
    assert max(len(sequence.output) for sequence in sequences) <= at_close + 5
    assert sorted(scheduler.table.free_rows) == list(range(48))


def test_a_client_that_reads_nothing_holds_up_nobody_and_loses_nothing(server):
    body = LONG | {"max_tokens": 250}
    stalled = send(server, body | {"stream": True, "logprobs": 20, "n": 32, "return_token_ids": True})
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    sequences = running(server, 32)
    assert server.call("/v1/completions", body)[1]["usage"]["completion_tokens"] == 250
    assert [len(sequence.output) for sequence in sequences] == [250] * 32
    events = stalled.getresponse().read().split(b"\n\n")[:-2]
    choices = [json.loads(event[6:])["choices"][0] for event in events]
    assert [token for choice in choices if choice["index"] == 7 for token in choice["token_ids"]] == sequences[7].output


def test_two_live_requests_with_one_id(server):
    body = LONG | {"request_id": "same", "max_tokens": 200, "temperature": 0}
    expected = server.call("/v1/completions", body)[1]["choices"]
    leaving, staying = send(server, body | {"prompt": "b"}), send(server, body)
    running(server, 2)
    leaving.close()
    assert json.load(staying.getresponse())["choices"] == expected


def test_a_huge_prompt_is_templated_and_tokenised_off_the_event_loop(server, monkeypatch):
    template, entered, release = server.model.chat_template, threading.Event(), threading.Event()
    render = template.render

    def held_render(*arguments):
        entered.set()
        assert release.wait(60)
        return render(*arguments)

    monkeypatch.setattr(template, "render", held_render)
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(server.call, "/tokenize", {"messages": [{"role": "user", "content": "word " * 600_000}]})
        assert entered.wait(60)
        assert server.call("/health")[0] == 200
        assert server.call("/v1/completions", LONG | {"max_tokens": 5, "stream": True})[0] == 200
        release.set()
        answered = 0
        while not huge.done():
            answered += server.call("/health")[0] == 200
    assert answered > 20, "the tokenizer held the GIL"
    assert huge.result()[1]["count"] > 600_000


def test_concurrent_tokenising_with_different_options(server):
    def count(number):
        fields = {"prompt": "a" * (3000 + number), "max_tokens": 1, "truncate_prompt_tokens": 1 + number}
        if number % 2:
            return server.call("/v1/completions", fields)[1]["usage"]["prompt_tokens"]
        return server.call("/tokenize", {"prompt": fields["prompt"]})[1]["count"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count, range(40))) == [number + (1 if number % 2 else 3000) for number in range(40)]


def test_a_huge_batch_does_not_hold_up_a_small_one(server, monkeypatch):
    tokenizer, entered = server.model.tokenizer, threading.Event()
    encode = tokenizer.encode_prompt
    monkeypatch.setattr(tokenizer, "encode_prompt", lambda *arguments: (entered.set(), encode(*arguments))[1])
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(server.call, "/v1/completions/render", {"prompt": ["word " * 100_000] * 4})
        assert entered.wait(60)
        answered = 0
        while not huge.done():
            answered += server.call("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 5000})[0] == 400
    assert answered > 20
    assert huge.result()[0] == 200


def test_a_prompt_is_hashed_once_for_all_its_choices(server, monkeypatch):
    hashed, hash_block = [], hashes.hash_block
    monkeypatch.setattr(hashes, "hash_block", lambda *given: (hashed.append(given), hash_block(*given))[1])
    block_size = server.model.engine.executor.capacity.block_size
    server.post("/v1/completions", {"prompt": [77] * (8 * block_size + 1), "n": 16, "max_tokens": 1})
    assert len(hashed) == 8


@pytest.mark.parametrize("rest", [0, 3])
def test_tasks_that_take_turns_leave_turns_of_the_event_loop_between_them(rest):
    async def main():
        turns, now, went_in = Throttle(1, rest), 0, []

        async def go():
            await turns.take()
            went_in.append(now)

        tasks = [asyncio.create_task(go()) for _ in range(5)]
        while not all(task.done() for task in tasks):
            await asyncio.sleep(0)
            now += 1
        return went_in

    assert min(later - earlier for earlier, later in itertools.pairwise(asyncio.run(main()))) > rest


def test_heavy_clients_that_all_leave_at_once_leave_nothing_behind(server, monkeypatch):
    """Some wait in the engine, some for the thread that parses, and some are still sending."""
    tokenizer, may_go_on, budget = server.model.tokenizer, threading.Event(), server.model.budget
    encode, large = tokenizer.encode_prompt, request({"prompt": "a", "user": " " * 2**21})
    with paused(server):
        with ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(connect(server, request(LONG | {"n": 200, "max_tokens": 2})))
            wait_until(lambda: load(server) == 800)
            before = budget.used
            monkeypatch.setattr(tokenizer, "encode_prompt", lambda *given: (may_go_on.wait(60), encode(*given))[1])
            for data in [large, large[:-1]] * 4:
                stack.enter_context(connect(server, data))
            wait_until(lambda: budget.used > before + 8 * 2**21)
        wait_until(lambda: not load(server))
        may_go_on.set()
        wait_until(lambda: not budget.evict() and not budget.used)
