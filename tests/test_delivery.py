import asyncio
import statistics
import time

import pytest
from aiohttp import web

from monoserve.core.outputs import Delta
from monoserve.core.sampling import SamplingParams
from monoserve.engine import delivery
from monoserve.engine.delivery import Flusher
from monoserve.engine.generation import Mailbox
from tests.engines import load
from tests.servers import thread_server


def test_the_engine_gets_a_turn_before_all_readers_have_and_the_late_ones_get_both_steps():
    taken = []

    async def read(number, mailbox):
        while True:
            taken.append((number, len(await mailbox.take())))
            time.sleep(0.0001)  # noqa: ASYNC251 - stands for writing a chunk

    async def main():
        flusher, mailboxes = Flusher(), [Mailbox() for _ in range(200)]
        readers = [asyncio.create_task(read(*pair)) for pair in enumerate(mailboxes)]
        for step in range(2):
            for number, mailbox in enumerate(mailboxes):
                mailbox.deltas.append((0, Delta((step,))))
                flusher.post(mailbox, urgent=(step, number) == (0, 150))
            for _ in range(4):
                await asyncio.sleep(0)
            assert 0 < len(taken) < 100
        while any(mailbox.deltas for mailbox in mailboxes):  # noqa: ASYNC110
            await asyncio.sleep(0)
        for reader in readers:
            reader.cancel()

    asyncio.run(main())
    assert taken[0] == (150, 1)
    assert (199, 2) in taken
    assert sum(count for _, count in taken) == 400


@pytest.mark.parametrize(("overdue_seconds", "keeps_up"), [(-1, True), (1e9, False)])
def test_the_engine_gives_way_to_overdue_readers(tiny, monkeypatch, overdue_seconds, keeps_up):
    monkeypatch.setattr(delivery, "_OVERDUE_SECONDS", overdue_seconds)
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
def test_a_reader_that_falls_behind_loses_nothing_and_is_posted_no_bare_token(tiny, reference, logprobs):
    engine = load(tiny).engine

    async def main():
        params = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=logprobs)
        async with engine.running():
            with engine.generate(engine.admission.admit([[1], [2, 3]], params)) as stream:
                takes, posted = [], []
                for length in (10, 20, 40):
                    while any(len(sequence.output) < length for sequence in stream.sequences):  # noqa: ASYNC110
                        await asyncio.sleep(0)
                    posted.append(len(stream.mailbox.deltas))
                    takes.append(dict(await anext(stream)))
                assert stream.is_over
                return takes, posted

    takes, posted = asyncio.run(main())
    assert posted == ([20, 20, 40] if logprobs else [2, 2, 4])
    for index, prompt in enumerate([[1], [2, 3]]):
        deltas = [take[index] for take in takes]
        assert [token for delta in deltas for token in delta.tokens] == reference.greedy(prompt, 40)
        assert [delta.finish_reason for delta in deltas] == [None, None, "length"]
        if logprobs:
            assert all(tuple(entry.top_tokens[0] for entry in delta.logprobs) == delta.tokens for delta in deltas)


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


def test_urgent_readers_keep_their_order_and_can_be_overdue(monkeypatch):
    monkeypatch.setattr(delivery, "_OVERDUE_SECONDS", -1)
    taken = []

    async def read(number, mailbox):
        await mailbox.take()
        taken.append(number)

    async def main():
        flusher, mailboxes = Flusher(), [Mailbox() for _ in range(20)]
        readers = [asyncio.create_task(read(*pair)) for pair in enumerate(mailboxes)]
        for mailbox in mailboxes:
            mailbox.deltas.append((0, Delta((0,))))
            flusher.post(mailbox, urgent=True)
        assert flusher.overdue
        await asyncio.gather(*readers)
        assert not flusher.overdue

    asyncio.run(main())
    assert taken == list(range(20))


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
