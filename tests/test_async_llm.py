"""`AsyncLLM`."""

import asyncio
import re
import subprocess
import sys
import threading
import time

import pytest

from monoserve import (
    AsyncEngineArgs,
    AsyncLLM,
    EngineStopped,
    InvalidRequest,
    RequestOutputKind,
    SamplingParams,
    StartupError,
    StructuredOutputsParams,
    WrongState,
)
from monoserve.offline import engine_task
from monoserve.text.tokenizer import Tokenizer
from tests.test_llm import PROMPTS, SIZES, expected, greedy, tokens_of


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def engine(tiny, runner):
    """It is made before any event loop runs."""
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny, device="cpu", **SIZES))
    yield engine
    engine.shutdown()


async def collect(outputs):
    return [output async for output in outputs]


async def last(outputs):
    return (await collect(outputs))[-1]


def is_idle(engine):
    return not list(engine._model.engine._subscribers) and not engine._calls


def test_it_streams_and_trains_on_the_callers_loop(tiny, device, reference, trained_reference, tmp_path):
    async def answers(engine):
        return await asyncio.gather(*(last(engine.generate(p, greedy(), str(i))) for i, p in enumerate(PROMPTS)))

    async def main():
        traces = {"profiler": "torch", "torch_profiler_dir": tmp_path}
        async with AsyncLLM(tiny, device=device, max_num_batched_tokens=64, profiler_config=traces, **SIZES) as engine:
            await engine.start_profile("mine")
            assert tokens_of(await answers(engine)) == expected(reference)
            assert "mine" in (await engine.stop_profile())["trace"]
            await engine.sleep(2)
            queued = asyncio.ensure_future(answers(engine))
            weights = {name: weight.to(device) for name, weight in trained_reference.model.state_dict().items()}
            with pytest.raises(InvalidRequest, match="No weight has changed"):
                await engine.update_weights(weights | {"x": weights["model.norm.weight"]})
            assert await engine.update_weights(weights, "new") == engine.weight_version == "new"
            assert (await engine.is_sleeping(), queued.done(), await engine.wake_up()) == (True, False, True)
            outputs = await queued
            assert (tokens_of(outputs), outputs[0].weight_versions) == (expected(trained_reference), ["new"])
            assert (await answers(engine))[2].num_cached_tokens and await engine.reset_prefix_cache()
            assert not (await answers(engine))[2].num_cached_tokens

    before = set(threading.enumerate())
    asyncio.run(main())
    assert {thread.name for thread in set(threading.enumerate()) - before if not thread.daemon} == set()


def test_the_three_kinds_of_output_agree(engine, runner):
    def stream(kind, **more):
        params = SamplingParams(n=3, seed=1, max_tokens=40, logprobs=1, prompt_logprobs=0, output_kind=kind, **more)
        return runner.run(collect(engine.generate("Hi there", params, "same id")))

    text = stream(RequestOutputKind.FINAL_ONLY)[0].outputs[0].text
    stop = text[len(text) // 3 :][:4]
    [final], deltas, grown = (stream(RequestOutputKind(kind), stop=stop) for kind in (2, 1, 0))
    assert final.outputs[0].text == text[: text.index(stop)] and final.finished
    assert len(final.outputs[0].token_ids) < max(len(choice.token_ids) for choice in final.outputs)
    for outputs in (deltas, grown):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True] and len(outputs) > 5
    assert [len(each.prompt_logprobs) for each in deltas if each.prompt_logprobs] == [len(final.prompt_token_ids)]
    assert len(grown[-1].prompt_logprobs) == len(final.prompt_token_ids)
    for whole, latest in zip(final.outputs, grown[-1].outputs, strict=True):
        parts = [part for output in deltas for part in output.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == latest.text == whole.text
        assert [token for part in parts for token in part.token_ids] == latest.token_ids == whole.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [whole.finish_reason]
        assert sum(len(part.logprobs) for part in parts) == len(latest.logprobs) == len(whole.token_ids)
        totals = [parts[-1].cumulative_logprob, latest.cumulative_logprob]
        assert totals == pytest.approx([whole.cumulative_logprob] * 2, abs=1e-3)
        assert all(whole.text.startswith(output.outputs[whole.index].text) for output in grown)
    assert grown[0].outputs[0].token_ids is grown[-1].outputs[0].token_ids  # copies would cost quadratic time


def test_a_reader_that_is_behind_gets_the_rest_at_once(engine, runner, reference):
    async def main():
        stream = engine.generate(PROMPTS[0], greedy(30, output_kind=RequestOutputKind.DELTA), "0")
        first = await anext(stream)
        await engine.wait_for_requests_to_drain()
        return [first, *await collect(stream)]

    first, rest = tokens_of(runner.run(main()))
    assert first + rest == reference.greedy(PROMPTS[0], 30)


def test_abort_ends_a_request_at_any_stage_and_frees_its_id(engine, runner):
    async def main():
        running, other = (engine.generate([5], greedy(900, n=2), name) for name in ("running", "other"))
        await anext(running), await anext(other)
        with pytest.raises(InvalidRequest, match="'running' is still open"):
            await anext(engine.generate([5], greedy(), "running"))
        constrained = greedy(structured_outputs=StructuredOutputsParams(regex="a+"))
        early = asyncio.ensure_future(collect(engine.generate([5], constrained, "early")))
        await asyncio.sleep(0)
        await engine.abort(["running", "early", "unknown"])
        again = await last(engine.generate([5], greedy(), "running"))
        [ended], [unstarted] = await collect(running), await early
        assert [choice.finish_reason for choice in ended.outputs + unstarted.outputs] == ["abort"] * 3
        assert (ended.finished, unstarted.outputs[0].token_ids, again.outputs[0].finish_reason) == (True, [], "length")
        assert not (await anext(other)).finished
        await engine.abort("other")
        assert (await last(other)).outputs[0].finish_reason == "abort" and is_idle(engine)

    runner.run(main())


def test_cancelling_closing_or_dropping_the_generator_aborts(engine, runner):
    async def main():
        finished = engine._model.engine.meter.metrics.finished
        before, stream = finished["abort"], engine.generate([5], greedy(900), "0")
        await anext(stream)
        await stream.aclose()
        await anext(stream := engine.generate([5], greedy(900), "0"))
        reader = asyncio.ensure_future(collect(stream))
        await asyncio.sleep(0)
        reader.cancel()
        await asyncio.wait([reader])
        async for _ in engine.generate([5], greedy(900), "0"):
            break
        await last(engine.generate([5], greedy(), "0"))
        assert finished["abort"] == before + 3 and is_idle(engine)

    runner.run(main())


@pytest.mark.parametrize(("how", "reason"), [({}, "abort"), ({"mode": "keep"}, "length"), ({"mode": "wait"}, "length")])
def test_pause_and_resume(engine, runner, reference, how, reason):
    async def main():
        await anext(stream := engine.generate(PROMPTS[0], greedy(30), "0"))
        await engine.pause_generation(**how)
        queued = asyncio.ensure_future(last(engine.generate(PROMPTS[1], greedy(), "1")))
        with pytest.raises(TimeoutError):
            await asyncio.sleep(0)
            await engine.wait_for_requests_to_drain(0.03)
        assert await engine.is_paused()
        await engine.resume_generation()
        return (await last(stream)).outputs[0], await queued

    paused, queued = runner.run(main())
    assert (paused.finish_reason, tokens_of([queued])) == (reason, expected(reference)[1:2])
    assert paused.token_ids == reference.greedy(PROMPTS[0], 30)[: len(paused.token_ids)]


def test_long_prompts_and_grammars_are_prepared_off_the_loop(engine, runner, monkeypatch):
    encode, threads = Tokenizer.encode_prompt, []
    monkeypatch.setattr(Tokenizer, "encode_prompt", lambda *a: threads.append(threading.get_ident()) or encode(*a))
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    runner.run(last(engine.generate("a " * 2000, greedy(1), "0", tokenization_kwargs={"truncate_prompt_tokens": 5})))
    assert runner.run(last(engine.generate("a", choice, "0"))).outputs[0].text in ("yes", "no")
    assert len(threads) == 2 and threading.get_ident() not in threads


def test_bad_calls_are_refused_and_leave_nothing(engine, runner):
    broken = greedy(structured_outputs=StructuredOutputsParams(regex="("))
    for words, arguments, more in [
        ("zero tokens", ("", None, "0"), {}),
        ("a prompt is", (["a", "b"], None, "0"), {}),
        ("request_id must be a string", ("a", None, 0), {}),
        ("SamplingParams", ("a", {"n": 1}, "0"), {}),
        ("structured_outputs", ("a", broken, "0"), {}),
        ("data_parallel_rank", ("a", None, "0"), {"data_parallel_rank": 1}),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            runner.run(collect(engine.generate(*arguments, **more)))
    with pytest.raises(WrongState, match="event loop that first used it"):
        asyncio.run(engine.check_health())
    assert is_idle(engine) and runner.run(last(engine.generate("a", greedy(1), "0", trace_headers={}))).finished


def test_it_loads_in_the_background_and_shutdown_fails_what_is_open(tiny, monkeypatch):
    may_load, load = threading.Event(), engine_task.load_model
    monkeypatch.setattr(engine_task, "load_model", lambda *a, **k: may_load.wait(60) and load(*a, **k))

    async def main():
        engine = AsyncLLM(tiny, device="cpu", **SIZES)
        first = asyncio.ensure_future(anext(stream := engine.generate([5], greedy(900), "0")))
        await asyncio.sleep(0.01)
        assert engine.is_running and not first.done()
        may_load.set()
        await first
        engine.shutdown()
        for call in (collect(stream), engine.check_health(), engine.sleep()):
            with pytest.raises(EngineStopped, match="shut down"):
                await call
        return engine

    engine = asyncio.run(main())
    assert engine.errored and engine._engine_task._freed.done()


def test_a_failed_load_a_dead_engine_and_an_ended_loop_are_errors(tiny, tmp_path):
    async def generate(engine=None, model=tiny, **settings):
        engine = engine or AsyncLLM(model, device="cpu", **SIZES | settings)
        await last(engine.generate([5], greedy(), "0"))
        return engine

    for call in (lambda: AsyncLLM(tmp_path), lambda: asyncio.run(generate(model=tmp_path))):
        with pytest.raises(StartupError, match=r"config\.json"):
            call()
    with pytest.raises(EngineStopped, match="broken on purpose"):
        asyncio.run(generate(engine_loop="tests.loops:BrokenLoop"))
    with pytest.raises(EngineStopped, match=r"within one asyncio\.run"):
        asyncio.run(generate(asyncio.run(generate())))


def test_a_caller_that_blocks_its_loop_is_no_stall(tiny):
    async def main():
        async with AsyncLLM(tiny, device="cpu", stall_timeout=2, **SIZES) as engine:
            await anext(stream := engine.generate([5], greedy(20), "0"))
            time.sleep(2.1)  # noqa: ASYNC251
            return await last(stream)

    assert asyncio.run(main()).outputs[0].finish_reason == "length"


SCRIPT = """
import asyncio, sys
from monoserve import AsyncLLM, SamplingParams
engine = AsyncLLM(sys.argv[1], device="cpu", num_gpu_blocks_override=20)
stream = engine.generate([5], SamplingParams(max_tokens=200, ignore_eos=True), "0")
async def main():
    print((await anext(stream)).request_id)
asyncio.new_event_loop().run_until_complete(main())
"""


def test_a_script_that_leaves_everything_open_exits_quietly(tiny):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tiny], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, re.findall("Traceback|Task|Warning", done.stderr)) == (0, "0\n", [])
