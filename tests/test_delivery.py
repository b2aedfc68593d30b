import asyncio
import json
import re
import socket
import statistics
from types import SimpleNamespace

import pytest
from aiohttp import web

from monoserve.api.event_stream import EventStream
from monoserve.api.plain_chunks import PlainChunks
from monoserve.core.sampling import SamplingParams
from monoserve.engine import delivery
from monoserve.engine.delivery import Flusher
from monoserve.engine.generation import GROWTH_STEP, Mailbox
from tests.api.sockets import answer, connect, request
from tests.engines import load, unpack
from tests.scripted import script
from tests.servers import thread_server, wait_until


class Readers:
    """Readers that each take `cost` seconds of a clock that nothing else moves."""

    def __init__(self, monkeypatch, count, cost):
        self.now, self.cost, self.called = 0.0, cost, []
        monkeypatch.setattr(delivery, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.flusher, self.mailboxes = Flusher(), [Mailbox() for _ in range(count)]

    async def start(self):
        self.tasks = [asyncio.create_task(box.serve(lambda n=n: self._read(n))) for n, box in enumerate(self.mailboxes)]
        await asyncio.sleep(0)

    def post(self, urgent=()):
        ordinary = [box for number, box in enumerate(self.mailboxes) if not box.indices and number not in urgent]
        for box in self.mailboxes:
            box.indices[0] = None
        self.flusher.post([self.mailboxes[number] for number in urgent], ordinary)

    def _read(self, number):
        self.called.append((number, self.now))
        self.mailboxes[number].indices.clear()
        self.mailboxes[number].waits_since = self.now
        self.now += self.cost


def test_the_engine_gets_a_turn_before_all_readers_have_and_urgent_ones_go_first(monkeypatch):
    readers = Readers(monkeypatch, 200, cost=20e-6)

    async def main():
        await readers.start()
        readers.post(urgent=[150, 7])
        await readers.flusher.give_way_until(SimpleNamespace(done=lambda: True))
        assert 2 < len(readers.called) < 30
        await readers.flusher.give_way_until(SimpleNamespace(done=lambda: False))

    asyncio.run(main())
    assert [number for number, _ in readers.called] == [150, 7, *(n for n in range(200) if n not in (150, 7))]


@pytest.mark.parametrize(
    ("count", "cost", "longest_gap", "share"),
    [(100, 20e-6, 0.012, 0.25), (1000, 20e-6, 0.08, 0.38), (128, 120e-6, 0.027, 0.82)],
)
def test_a_busy_host_serves_readers_by_their_deadline_in_a_share_of_its_time(
    monkeypatch, count, cost, longest_gap, share
):
    readers = Readers(monkeypatch, count, cost)

    async def main():
        await readers.start()
        while readers.now < 1:
            readers.post()
            readers.now += 1e-3  # to commit, plan and launch
            await readers.flusher.give_way_until(SimpleNamespace(done=lambda: True))

    asyncio.run(main())
    last, gaps = {}, []
    for number, now in readers.called:
        gaps.append(now - last.get(number, 0))
        last[number] = now
    assert len(last) == count and min(last.values()) > 1 - longest_gap and max(gaps) < longest_gap
    assert len(gaps) * readers.cost < share


def test_a_flood_of_urgent_readers_does_not_hold_up_an_overdue_one(monkeypatch):
    readers = Readers(monkeypatch, 1000, cost=100e-6)

    async def main():
        await readers.start()
        readers.post(urgent=range(1, 1000))
        await readers.flusher.give_way_until(SimpleNamespace(done=lambda: False))

    asyncio.run(main())
    assert 0.01 < dict(readers.called)[0] < 0.011


def test_a_reader_that_raises_fails_its_own_task_alone(monkeypatch):
    readers = Readers(monkeypatch, 2, cost=0)

    async def main():
        await readers.start()
        failing = asyncio.create_task((box := Mailbox()).serve(lambda: 1 / 0))
        await asyncio.sleep(0)
        box.indices[0] = None
        readers.flusher.post([box], [])
        readers.post()
        with pytest.raises(ZeroDivisionError):
            await failing

    asyncio.run(main())
    assert len(readers.called) == 2


@pytest.mark.parametrize(("overdue_seconds", "keeps_up"), [(-1, True), (1e9, False)])
def test_the_engine_gives_way_to_overdue_readers(tiny, monkeypatch, overdue_seconds, keeps_up):
    monkeypatch.setattr(delivery, "_OVERDUE_SECONDS", overdue_seconds)
    monkeypatch.setattr(delivery, "_TASK_SECONDS", 0)
    monkeypatch.setattr(delivery, "_TURN_SECONDS", 0)  # one reader a turn
    engine, sizes = load(tiny).engine, []
    launch = engine.launch

    def launch_and_land(plan):  # the device is always ahead of the host
        launched = launch(plan)
        launched.landed.synchronize()
        return launched

    async def read():
        params = SamplingParams(max_tokens=30, ignore_eos=True)
        with engine.generate(engine.admission.admit([[1]], params)) as stream:
            sizes.extend([len(delta.tokens) async for [(_, delta)] in stream])

    async def main():
        async with engine.running():
            await asyncio.gather(*(read() for _ in range(40)))

    engine.launch = launch_and_land
    asyncio.run(main())
    assert sum(sizes) == 40 * 30
    assert (statistics.median(sizes) == 1) == keeps_up


@pytest.mark.parametrize("logprobs", [None, 1])
def test_a_reader_that_falls_behind_loses_nothing(tiny, reference, logprobs):
    engine = load(tiny).engine

    async def main():
        params = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=logprobs)
        async with engine.running():
            with engine.generate(engine.admission.admit([[1], [2, 3]], params)) as stream:
                takes = []
                for length in (10, 20, 40):
                    while any(len(sequence.output) < length for sequence in stream.sequences):  # noqa: ASYNC110
                        await asyncio.sleep(0)
                    takes.append(dict(await anext(stream)))
                assert stream.is_over
                return takes

    takes = asyncio.run(main())
    for index, prompt in enumerate([[1], [2, 3]]):
        deltas = [take[index] for take in takes]
        assert [token for delta in deltas for token in delta.tokens] == reference.greedy(prompt, 40)
        assert [delta.finish_reason for delta in deltas] == [None, None, "length"]
        if logprobs:
            assert all([entry.top_tokens[0] for entry in unpack(delta.logprobs)] == delta.tokens for delta in deltas)


def test_a_reader_that_falls_behind_hears_of_each_version_of_the_weights(tiny):
    engine = load(tiny).engine

    async def main():
        async with engine.running():
            with engine.generate(
                engine.admission.admit([[1]], SamplingParams(max_tokens=99, ignore_eos=True))
            ) as stream:
                for length, version in enumerate("abc", 1):
                    engine.store.version = version
                    while len(stream.sequences[0].output) < 5 * length:  # noqa: ASYNC110
                        await asyncio.sleep(0)
                [(_, delta)] = await anext(stream)
                return len(delta.tokens), stream.weight_versions

    assert asyncio.run(main()) == (15, ["a", "b", "c"])


@pytest.mark.parametrize(("stop", "is_woken_often"), [((), False), (("never said",), True)])
def test_a_reply_that_is_not_streamed_is_read_seldom_unless_it_has_stop_strings(tiny, stop, is_woken_often):
    engine = load(tiny).engine

    async def main():
        params = SamplingParams(max_tokens=GROWTH_STEP + 20, ignore_eos=True, stop=stop)
        async with engine.running():
            with engine.generate(engine.admission.admit([[1]], params), is_stream=False) as generation:
                return [len(delta.tokens) async for [(_, delta)] in generation]

    sizes = asyncio.run(main())
    assert sum(sizes) == GROWTH_STEP + 20
    assert len(sizes) > 20 if is_woken_often else len(sizes) == 2


def test_a_client_that_does_not_read_holds_little_and_the_gaps_are_those_of_its_chunks(tiny, monkeypatch):
    transports, open_stream = [], EventStream.open

    def open_narrow(stream):
        transports.append(transport := stream._protocol.transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return open_stream(stream)

    monkeypatch.setattr(EventStream, "open", open_narrow)
    body = {"prompt": [1], "max_tokens": 300, "ignore_eos": True, "temperature": 0, "logprobs": 20}
    with thread_server(tiny) as server, connect(server, request(body | {"stream": True})) as client:
        wait_until(lambda: server.metrics()["generation_tokens_total"] == 300)
        assert 2**16 < transports[0].get_write_buffer_size() < 2**16 + 2**14
        *events, done, _ = answer(client)[2].split(b"\n\n")
        assert server.metrics()["inter_token_latency_seconds_count"] == len(events) - 1 < 200
        [whole] = server.post("/v1/completions", body)["choices"]
    chunks = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    assert done == b"data: [DONE]" and "".join(chunk["text"] for chunk in chunks) == whole["text"]
    for name, values in whole["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == values


ASK, SCHEMA = [{"role": "user", "content": "a"}], {"type": "object"}
STREAMS = {
    "completion": ("/v1/completions", {"prompt": "a"}),
    "ids": ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {}}),
    "chat": ("/v1/chat/completions", {"messages": ASK}),
    "chat with tools": ("/v1/chat/completions", {"messages": ASK, "tools": [{"function": {"name": "f"}}]}),
    "response": ("/v1/responses", {"input": "a", "tools": [{"type": "function", "name": "f"}]}),
    "message": ("/v1/messages", {"messages": ASK, "tools": [{"name": "f", "input_schema": SCHEMA}]}),
}


@pytest.mark.parametrize(("path", "prompt"), STREAMS.values(), ids=STREAMS)
def test_plain_chunks_are_the_same_bytes_as_ordinary_ones(tiny, monkeypatch, path, prompt):
    """The text has characters that span tokens or need escapes, and the weights' version changes halfway."""
    text, taken, write = 'Tab\t"é"\\ \0 \u2028 🦜 and so on, ' * 3, [], PlainChunks.write
    text += '<tool_call>\n{"name": "f", "arguments": {"a": "é b"}}\n</tool_call> Done.'
    varying = rb'"(created|\w+_at|cached_tokens|\w*input_tokens)":\d+|"(id|item_id|call_id)":"[^"]*"'
    body = prompt | {"max_tokens": 300, "request_id": "r", "stream": True, "stream_options": {"include_usage": True}}
    monkeypatch.setattr(delivery, "_OVERDUE_SECONDS", 0)  # so that each token has a chunk
    monkeypatch.setattr(delivery, "_PLAIN_SHARE", 0.999)
    with thread_server(tiny) as server, script(server, text):
        engine, result = server.model.engine, server.model.engine.executor.result

        def renaming(launched):
            engine.store.version = "ab"[len(engine.scheduler.in_flight[0].members[0].output) > 30]
            return result(launched)

        def stream():
            with connect(server, request(body, path)) as client:
                return re.sub(varying, b"", answer(client)[2])

        monkeypatch.setattr(engine.executor, "result", renaming)
        monkeypatch.setattr(PlainChunks, "write", lambda self: taken.append(write(self)) or taken[-1])
        plain = stream()
        monkeypatch.setattr(PlainChunks, "write", lambda self: False)
        assert plain == stream()
    assert sum(taken) > 40 and taken.count(False) == 2 and b'"weight_versions":["a","b"]' in plain


def test_on_a_quiet_engine_only_the_first_token_goes_out_before_the_next_launch(tiny, monkeypatch):
    monkeypatch.setattr(delivery, "_TURN_SECONDS", 1e9)
    engine, events = load(tiny).engine, []
    launch = engine.launch

    def note_launch(plan):
        events.append("launch")
        return launch(plan)

    async def main():
        params = SamplingParams(max_tokens=6, ignore_eos=True)
        async with engine.running():
            with engine.generate(engine.admission.admit([[1]], params)) as stream:
                async for _ in stream:
                    events.append("read")

    engine.launch = note_launch
    asyncio.run(main())
    assert events[:6] == ["launch", "launch", "read", "launch", "launch", "read"]


def test_an_idle_engine_launches_before_a_streams_headers_are_written(tiny, monkeypatch):
    prepare, steps = web.StreamResponse.prepare, []

    async def note_steps(response, request):
        steps.append(len(server.model.engine.scheduler.in_flight))
        return await prepare(response, request)

    with thread_server(tiny) as server:
        server.post("/v1/completions", {"prompt": [1], "max_tokens": 1})
        monkeypatch.setattr(web.StreamResponse, "prepare", note_steps)
        server.post("/v1/completions", {"prompt": [1], "max_tokens": 1, "stream": True})
    assert steps[0] == 1


def test_a_generation_has_the_times_of_all_its_requests(tiny):
    engine = load(tiny, max_num_seqs=1).engine  # so the second request runs after the first

    async def main():
        requests = engine.admission.admit([[1], [2]], SamplingParams(max_tokens=3, ignore_eos=True))
        async with engine.running():
            with engine.generate(requests) as stream:
                assert stream.times.arrived and not stream.times.admitted
                await anext(stream)
                early = stream.times
                async for _ in stream:
                    pass
        return early, stream.times

    early, times = asyncio.run(main())
    assert times.arrived < times.admitted < times.first_token <= early.last_token < times.last_token
    assert (early.admitted, early.first_token) == (times.admitted, times.first_token)
