"""Graphs that are captured late, on a CPU. A stand-in for a graph runs its function at the padded size."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from monoserve.runner.graphs import Graphed
from tests.checkpoints import random_tokens
from tests.engines import generate, load, run

# Scoring takes 64 tokens at a time, so the long prompt's last slice is padded with entries of the slice before.
SETTINGS = {"max_num_seqs": 8, "max_num_batched_tokens": 100}
JOBS = [
    {"prompt": random_tokens(length, length), "max_tokens": 6, "prompt_logprobs": count}
    for length, count in ((150, 2), (20, None), (11, 0))
]


@pytest.fixture
def model(tiny, monkeypatch):
    """Has graphs turned on, and none captured."""
    model = load(tiny, **SETTINGS)

    def capture(graphed, size):
        assert model.engine.executor.control.residency.has_kv
        return graphed._graphs.setdefault(size, SimpleNamespace(replay=partial(graphed._function, size)))

    monkeypatch.setattr(Graphed, "capture", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 0))
    monkeypatch.setattr("monoserve.engine.engine._QUIET_S", 0)
    model.engine.executor._worker.capture(is_enough=lambda: True)
    yield model
    model.close()


def test_padded_steps_give_the_tokens_and_prompt_logprobs_of_eager_steps(tiny, model):
    num_missing = len((worker := model.engine.executor._worker).missing_graphs())
    [padded], [eager] = run(model.engine, JOBS), run(load(tiny, **SETTINGS).engine, JOBS)
    assert len(worker.missing_graphs()) < num_missing
    for ours, theirs in zip(padded, eager, strict=True):
        assert ours.tokens == theirs.tokens
        for one, other in zip(ours.prompt_logprobs, theirs.prompt_logprobs, strict=True):
            assert (one.top_tokens, one.logprob) == (other.top_tokens, pytest.approx(other.logprob, abs=1e-4))


def test_capturing_stops_for_a_sleep_and_goes_on_after_it(model, reference):
    engine, prompt = model.engine, random_tokens(20)

    async def main():
        async with engine.running(), asyncio.timeout(60):
            await model.control.sleep(1, "keep")
            await asyncio.sleep(0.05)
            assert engine.executor.lacks_graphs
            await model.control.wake()
            while engine.executor.lacks_graphs:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return await generate(engine, prompt, max_tokens=4)

    assert asyncio.run(main()).tokens == reference.greedy(prompt, 4)
