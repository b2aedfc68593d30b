"""What a grammar may cost: the limits on its compile, who waits for it, and its share of the memory budget."""

import gc
import json
import os
import random
import signal
import socket
import string
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from monoserve import Busy, InvalidRequest, StructuredOutputsParams
from monoserve.core.heap import resident_bytes, trim_heap
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.text.grammars import masks
from monoserve.text.grammars.compiler import GrammarCompiler, GrammarText
from monoserve.text.grammars.masks import GrammarState, MaskRequest, MaskWriter
from monoserve.text.grammars.sources import source_of
from tests.servers import children, has_ended, thread_server, wait_until

MIB = 2**20
LETTERS = string.ascii_lowercase
TOKENS = [bytes([byte]) for byte in range(256)] + [f"{a}{b}".encode() for a in LETTERS for b in LETTERS] + [b"<end>"]
END = len(TOKENS) - 1
# Converting it takes minutes, in little memory.
ENDLESS = "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(30000)) + 'r30000 ::= "b"'


def doubling(levels, name="a"):
    """A small schema of plain keywords, whose compiled size doubles with each level."""

    def level(i):
        inner = {"$ref": f"#/$defs/d{i + 1}", "type": "object"}
        return {"type": "object", "properties": {name: inner, "b": inner}}

    return {"$defs": {f"d{i}": level(i) for i in range(levels)} | {f"d{levels}": {}}, "$ref": "#/$defs/d0"}


def unions(levels):
    """The same with anyOf beside properties."""
    branches = [{"required": ["a"]}, {"required": ["b"]}]
    return {"properties": {"a": unions(levels - 1)}, "anyOf": branches} if levels else {}


@contextmanager
def compiling(limit=2**30, timeout_s=120):
    tokenizer = SimpleNamespace(
        special_tokens=frozenset([END]), token_bytes=TOKENS.__getitem__, all_bytes=lambda _: TOKENS
    )
    budget = MemoryBudget(limit)
    with closing(GrammarCompiler(tokenizer, len(TOKENS), [END], timeout_s, budget)) as compiler:
        yield compiler, budget


def text_of(**fields):
    return GrammarText.of([source_of(StructuredOutputsParams(**fields), "field", compact=False)], "field")


def compiled(compiler, **fields):
    text = text_of(**fields)
    return text.wait_for(compiler.submit(text))


def helper_of(compiler):
    return compiler.helper._process.end.peek()[2][0].pid


def cpu_ticks(pid):
    try:
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15]))
    except (FileNotFoundError, ProcessLookupError):
        return 0


def slow_trial(compiler):
    """Waits for a trial that has outlasted the first lanes."""
    found = []
    wait_until(lambda: compiler.helper._process)
    helper = helper_of(compiler)
    wait_until(lambda: found.extend(pid for pid in children(helper) if cpu_ticks(pid) > 70) or found)
    return found[0]


def resident():
    gc.collect()
    return resident_bytes()


@pytest.mark.parametrize("schema", [doubling(28), unions(28)], ids=["references", "unions"])
def test_a_small_schema_that_explodes_is_stopped_outside_the_server(schema):
    with compiling(64 * MIB) as (compiler, _):
        assert len(json.dumps(schema)) < 4096
        with pytest.raises(InvalidRequest, match="field takes over 64 MiB of memory to compile"):
            compiled(compiler, json=schema)


def test_a_compile_has_a_time_limit():
    with compiling(timeout_s=0.2) as (compiler, _), pytest.raises(InvalidRequest, match=r"within 0\.2 s"):
        compiled(compiler, grammar=ENDLESS)


def test_600_small_grammars_at_once_all_compile_while_slow_ones_wait():
    with compiling(2**31) as (compiler, _):
        slow = [compiler.submit(text_of(grammar=ENDLESS + "\n" * i)) for i in range(6)]
        texts = [text_of(regex=f"{i}[a-z]+") for i in range(600)]
        for text, future in [(text, compiler.submit(text)) for text in texts]:
            assert not text.wait_for(future).lexer.start.is_error()
        assert not any(future.done() for future in slow)


def test_a_compile_stops_when_its_last_waiter_leaves():
    with compiling() as (compiler, budget):
        first, second = (compiler.submit(text_of(grammar=ENDLESS)) for _ in range(2))
        trial = slow_trial(compiler)
        queued = compiler.submit(text_of(grammar=ENDLESS + "\n"))
        wait_until(lambda: compiler._queues[-1])
        first.cancel()
        queued.cancel()
        compiled(compiler, regex="a")
        assert not has_ended(trial) and not any(compiler._queues)
        second.cancel()
        wait_until(lambda: has_ended(trial))
        wait_until(lambda: not budget.evict() and budget.used == 0)


def test_a_killed_helper_or_trial_is_replaced():
    with compiling() as (compiler, _):
        compiled(compiler, regex="a")
        for number, kills_helper in enumerate([True, False]):
            helper = helper_of(compiler)
            wait_until(lambda: children(helper))  # noqa: B023
            victims = [*children(helper), *[helper] * kills_helper]
            for pid in victims:
                if not has_ended(pid):
                    os.kill(int(pid), signal.SIGKILL)
            compiled(compiler, regex=f"b{number}")
            assert (helper_of(compiler) != helper) == kills_helper
    assert has_ended(helper)


@pytest.mark.own_process
def test_heavy_grammars_stay_within_the_budget_and_leave_it_when_freed():
    with compiling(128 * MIB) as (compiler, budget):
        compiled(compiler, regex="a")
        trim_heap()
        before, held = resident(), []
        with pytest.raises(Busy):
            for name in LETTERS[2:]:
                held.append(compiled(compiler, json=doubling(9, name)))
        assert resident() - before < 1.25 * budget.used  # it may be far less, where holes in the heap are used again
        held.clear()
        assert budget.used <= 16 * MIB  # the cache's share
        request = Claim(budget)
        request.grow(80 * MIB)  # all that one request may have, so the cache must give way
        request.release()
        assert budget.used == 0 and resident() - before < 16 * MIB


def test_freeing_a_grammar_that_the_cache_drops_holds_up_no_other_request(monkeypatch):
    monkeypatch.setattr("monoserve.text.grammars.compiler._CACHED_GRAMMARS", 1)
    with compiling() as (compiler, _), ThreadPoolExecutor(1) as other:
        served = []

        def ask_meanwhile():
            served.append(bool(wait([other.submit(compiler.submit, text_of(regex="b"))], 10).done))

        weakref.finalize(compiled(compiler, regex="a"), ask_meanwhile)
        compiled(compiler, regex="b")
        wait_until(lambda: served)
    assert served == [True]


def test_a_grammar_that_could_never_fit_is_refused():
    with compiling(4 * MIB) as (compiler, _), pytest.raises(InvalidRequest, match="--request-memory-bytes"):
        compiled(compiler, json=doubling(9))


def test_refusals_are_cached_within_the_budget():
    with compiling() as (compiler, budget):
        with pytest.raises(InvalidRequest):
            compiled(compiler, regex="(")
        assert compiler.submit(text_of(regex="(")).done() and 0 < budget.used < 4096


def write_at_random(grammar, steps):
    """The grammar state after that many tokens, or the error that stopped it."""
    params = SimpleNamespace(ignore_eos=False, min_tokens=0, stop_token_ids=())
    state, rng = GrammarState(SimpleNamespace(grammar=grammar, params=params), []), random.Random(0)
    words = np.zeros((1, (len(TOKENS) + 31) // 32), np.uint32)
    writer = MaskWriter(words)
    for _ in range(steps):
        if failed := writer.write([MaskRequest(state, 0)]):
            return failed[0]
        allowed = np.unpackbits(words.view(np.uint8), bitorder="little")[:END].nonzero()[0]
        state.output.append(int(rng.choice(allowed[allowed >= 256] if allowed[-1] >= 256 else allowed)))
    writer.retire(state)
    return state


GROWING = "([a-z]*[a-f][a-z]{60}|[a-z]*[g-p][a-z]{70})!"  # its lexer has a new state for nearly every text


@pytest.mark.own_process
@pytest.mark.parametrize("measured", ["between steps", "at the end"])
def test_a_lexer_is_charged_as_it_grows(monkeypatch, measured):
    monkeypatch.setattr(masks, "_MEASURING_SHARE", 1e9 if measured == "between steps" else 0)
    monkeypatch.setattr(masks, "_NEGLIGIBLE_S", 1e9 if measured == "between steps" else 0)
    with compiling(128 * MIB) as (compiler, budget):
        grammar = compiled(compiler, regex=GROWING)
        trim_heap()
        before = resident()
        write_at_random(grammar, 1500)
        assert budget.used > 16 * MIB and budget.used > resident() - before > 4 * MIB
        del grammar
        assert budget.used == 0  # it has outgrown the cache


def test_a_lexer_that_outgrows_the_budget_fails_its_request_and_is_freed(monkeypatch):
    monkeypatch.setattr(masks, "_MEASURING_SHARE", 1e9)
    with compiling(16 * MIB) as (compiler, budget):
        other = Claim(budget)
        other.grow(8 * MIB)
        assert isinstance(write_at_random(compiled(compiler, regex=GROWING), 1500), Busy)
        assert budget.used == other.size


def test_a_parser_is_charged_as_it_grows(monkeypatch):
    monkeypatch.setattr(masks, "_MEASURING_SHARE", 1e9)
    rules = "start: word+\nword: " + " | ".join(f'"a" x{i}' for i in range(500))
    with compiling() as (compiler, budget):
        grammar = compiled(compiler, grammar=rules + "".join(f'\nx{i}: "b{i};"' for i in range(500)))
        state = write_at_random(grammar, 600)
        assert budget.used - grammar.num_bytes > MIB > grammar.bytes_per_choice
        del state
        assert budget.used == grammar.num_bytes


def test_over_http_a_client_that_leaves_stops_its_compile_and_nothing_stays_claimed(tiny):
    def body(**asked):
        return {"prompt": "a", "max_tokens": 8, "n": 2, "structured_outputs": asked}

    with thread_server(tiny, grammar_timeout=120) as server, ThreadPoolExecutor(4) as threads:
        data, budget = json.dumps(body(grammar=ENDLESS)).encode(), server.model.budget
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
            head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
            client.sendall(head + data)
            trial = slow_trial(server.model.grammars)
            list(threads.map(lambda i: server.post("/v1/completions", body(regex=f"a{i}")), range(8)))
        wait_until(lambda: has_ended(trial))
        gc.disable()  # a collection may be long in coming on a quiet server
        try:
            server.post("/v1/completions", body(regex="last"))
            wait_until(lambda: not budget.evict() and budget.used == 0)
        finally:
            gc.enable()
