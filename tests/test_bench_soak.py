"""The judgement of `bench soak` and `bench scaling`: each verdict can fail. No server is started."""

import asyncio
import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from bench.soak import scaling
from bench.soak.answers import Answer, Choice, compare, is_busy, read_answer
from bench.soak.cases import COMPLETIONS, LEAST_MARGIN, TRAITS, Case, make_cases, settle_cases
from bench.soak.gauge import read_gauges
from bench.soak.ledger import Kind, Ledger, Problem
from bench.soak.servers import one_thread_server
from bench.soak.verdicts import BEYOND_BUDGET_MB, HEALTH_MS, TOLERANCES, Wave, judge, judge_flood
from bench.soak.vitals import HOLDS, scan_log

RIGHT = Answer({0: Choice("one two", "stop", [-1.0, -2.0])})


def checkpoint(**changes):
    quiet = dict.fromkeys([*HOLDS, *TOLERANCES], 0) | {"pid": 1}
    return {"consumer": quiet, "producer": quiet | changes}


def failures(ledger=None, checkpoints=None, required=()):
    verdicts = judge(ledger or Ledger(), checkpoints or [checkpoint()] * 2, required, TOLERANCES)
    return [verdict.name for verdict in verdicts if not verdict.holds]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        *((Problem(kind, "why"), kind) for kind in Kind),
        (TimeoutError(), Kind.HANG),
        (aiohttp.ServerDisconnectedError(), Kind.SURPRISE),
    ],
)
def test_what_a_call_raises_fails_one_verdict(error, kind):
    ledger = Ledger()
    assert not failures(ledger)
    with ledger.watching("request"):
        raise error
    assert failures(ledger) == [kind.value]


def test_a_fault_that_never_occurred_fails():
    ledger = Ledger()
    ledger.counts["profile"] += 1
    assert not failures(ledger, required=["profile"])
    assert failures(ledger, required=["profile", "pause"]) == ["faults and features that never occurred"]


@pytest.mark.parametrize("name", [*HOLDS, "partial_files"])
def test_anything_held_at_any_checkpoint_fails(name):
    assert failures(checkpoints=[checkpoint(**{name: 0.01}), checkpoint()]) == ["held when quiet"]


@pytest.mark.parametrize(("name", "most"), TOLERANCES.items())
def test_growth_beyond_its_tolerance_fails(name, most):
    assert not failures(checkpoints=[checkpoint(), checkpoint(**{name: most})])
    slowly = [checkpoint(**{name: value}) for value in (0, most, most + 1)]
    assert failures(checkpoints=slowly) == [f"producer {name}"]


@pytest.mark.parametrize(
    "fault",
    [{"growth_mb": 100 + BEYOND_BUDGET_MB + 1}, {"health_worst_ms": HEALTH_MS + 1}, {"num_refused": 0}],
    ids=str,
)
def test_a_flood_fails_past_its_memory_or_its_pause_or_if_it_never_fills_the_budget(fault):
    ledger, wave = Ledger(), Wave("any", 100 + BEYOND_BUDGET_MB, 1, HEALTH_MS, 1)
    ledger.counts["answers compared in the flood"] = 1
    assert all(verdict.holds for verdict in judge_flood(ledger, [wave], 1, 100))
    assert sum(not verdict.holds for verdict in judge_flood(ledger, [wave._replace(**fault)], 1, 100)) == 1


def test_a_restarted_server_does_not_pass_for_flat():
    assert failures(checkpoints=[checkpoint(), checkpoint(pid=2)]) == ["producer is flat"]


def test_the_gauges_show_leaks_but_not_a_pool_that_fills():
    async def gauges():
        return read_gauges()

    before, meeting = asyncio.run(gauges()), threading.Barrier(9)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            pool.submit(meeting.wait)
        leak, pipes = [[] for _ in range(20_000)], [end for _ in range(8) for end in os.pipe()]
        after = asyncio.run(gauges())
        meeting.wait()
    for end in pipes:
        os.close(end)
    assert after["objects"] - before["objects"] > len(leak) / 2
    assert after["descriptors"] - before["descriptors"] > TOLERANCES["descriptors"]
    assert after["threads"] - before["threads"] < 8


def test_a_traceback_in_a_log_is_found(tmp_path):
    node, ledger = one_thread_server("consumer", 1, tmp_path, []), Ledger()
    node.log.write_text("The link to the prefill server has ended: the connection was lost\n")
    scan_log(node, ledger)
    assert not failures(ledger)
    node.log.write_text("A request failed\n  Traceback (most recent call last):\n")
    scan_log(node, ledger)
    assert failures(ledger) == [Kind.TRACEBACK.value]


def test_only_a_full_queue_excuses_a_5xx():
    assert is_busy(503, b"over 48 (--max-num-queued-reqs)") and not is_busy(400, b"")
    for status, body in ((503, b"the engine has failed"), (500, b"--max-num-queued-reqs")):
        with pytest.raises(Problem):
            is_busy(status, body)
    for event in (b'data: {"error": {"code": 500}}', b'event: e\ndata: {"response": {"error": {"code": "x"}}}'):
        with pytest.raises(Problem) as raised:
            read_answer(event + b"\n\n", is_stream=True)
        assert raised.value.kind is Kind.SERVER_ERROR


@pytest.mark.parametrize(
    ("choice", "is_whole", "may_abort", "is_right"),
    [
        (Choice("one two", "stop", [-1.0, -2.00001]), True, False, True),
        (Choice("one twa", "stop", [-1.0, -2.0]), True, True, False),
        (Choice("one two", "length", [-1.0, -2.0]), True, True, False),
        (Choice("one two", "stop", [-1.0, -2.01]), True, True, False),
        (Choice("one two", "stop", [-1.0]), True, True, False),
        (Choice("one", "stop", [-1.0]), False, True, False),
        (Choice("one", None, [-1.0]), False, False, True),
        (Choice("one", None, [-1.0]), True, True, False),
        (Choice("ona", None, [-1.0]), False, True, False),
        (Choice("one two EN", "abort", [-1.0]), True, True, True),
        (Choice("one two NO", "abort", [-1.0]), True, True, False),
        (Choice("one", "abort", [-1.0]), True, False, False),
    ],
)
def test_an_answer_is_the_expected_one_or_an_excused_beginning(choice, is_whole, may_abort, is_right):
    ledger = Ledger()
    with ledger.watching("request"):
        compare(Answer({0: choice}), RIGHT, " END", is_whole=is_whole, may_abort=may_abort)
    assert failures(ledger) == ([] if is_right else [Kind.WRONG_TEXT.value])


def test_an_abort_excuses_only_the_requests_that_it_overlaps():
    ledger = Ledger()
    earlier = ledger.mark()
    assert not ledger.has_aborted_since(earlier)
    with ledger.aborting():
        during = ledger.mark()
    assert ledger.has_aborted_since(earlier) and ledger.has_aborted_since(during)
    assert not ledger.has_aborted_since(ledger.mark())


def test_a_stream_that_is_cut_off_gives_its_whole_events():
    chunks = [{"index": 1, "delta": {"content": text}, "finish_reason": None, "logprobs": None} for text in "abc"]
    chat = b"".join(b"data: %s\n\n" % json.dumps({"choices": [chunk]}).encode() for chunk in chunks)
    assert read_answer(chat[:-5], is_stream=True) == Answer({1: Choice("ab")})
    delta = b'event: e\ndata: {"type": "response.output_text.delta", "delta": "a", "logprobs": []}\n\n'
    assert read_answer((delta * 3)[:-5], is_stream=True) == Answer({0: Choice("aa")})


def test_cases_are_seeded_and_have_every_trait():
    cases = make_cases(random.Random(0), 160, 16)
    assert cases == make_cases(random.Random(0), 160, 16)
    assert set().union(*(case.traits for case in cases)) == set(TRAITS)


def test_near_ties_are_left_out():
    async def complete(request):
        body = await request.json()
        top = {"a": -1, "b": -1 - LEAST_MARGIN * (0.5 if body["prompt"] == "close" else 2)}
        logprobs = body.get("logprobs") and {"token_logprobs": [-1], "top_logprobs": [top]}
        text = "b" if body["prompt"] == "close" and body["temperature"] > 1 else "a"
        choice = {"index": 0, "text": text, "finish_reason": "length", "logprobs": logprobs}
        return web.json_response({"choices": [choice]})

    async def kept():
        bodies = [{"prompt": prompt, "temperature": heat} for prompt in ("clear", "close") for heat in (0, 1)]
        app = web.Application()
        app.router.add_post(COMPLETIONS, complete)
        async with TestServer(app) as server, aiohttp.ClientSession() as session:
            cases = [Case("", COMPLETIONS, body, set()) for body in bodies]
            return await settle_cases(session, f"http://127.0.0.1:{server.port}", cases)

    assert [case.body["prompt"] for case in asyncio.run(kept())] == ["clear", "clear"]


@pytest.mark.parametrize(("seconds", "is_flat"), [(1, True), (10, True), (20, False), (100, False)])
def test_scaling_fails_if_the_cost_of_a_token_grows(seconds, is_flat):
    def costs(seconds, count):
        costs = scaling.Costs(iter([5, 5 + seconds]).__next__)
        with costs.charging("token", count):
            pass
        return costs

    assert scaling.show_growth("queue", 100, costs(1, 100), costs(seconds, 1000)) == is_flat


def test_scaling_counts_the_main_thread_alone():
    script = """
import threading, time
def spin():
    while time.thread_time() < 0.3: pass
(thread := threading.Thread(target=spin)).start(); thread.join()
print(flush=True); input(); spin(); print(flush=True); input()
"""
    with subprocess.Popen([sys.executable, "-S", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        seconds = []
        for _ in range(2):
            child.stdout.readline()
            seconds.append(scaling.main_thread_seconds(child.pid))
            os.write(child.stdin.fileno(), b"\n")
    assert seconds[0] < 0.2 < seconds[1]
