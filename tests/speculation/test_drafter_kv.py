"""A drafter whose own KV is wrong spoils no output, so only its drafts can show that."""

import asyncio

import pytest
import torch

from tests.checkpoints import random_tokens
from tests.engines import load, run
from tests.speculation.drafts import record_drafts
from tests.speculation.steps import JOBS, begin, counts, drafting

TIGHT = {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 40}
SITUATIONS = {
    "chunks": {"max_num_batched_tokens": 13},
    "preemption": TIGHT | {"engine_loop": "tests.loops:DeepLoop"},
    "host-tier": TIGHT | {"kv_offload_gb": 0.001},
}
SHORT = [job | {"max_tokens": 20, "prompt_logprobs": None} for job in JOBS[1:]]


def go_through(situation, engine):
    _, again = run(engine, SHORT, SHORT)
    if situation == "chunks":
        assert [output.num_cached for output in again] == [0, 32, 32, 64]
    elif situation == "preemption":
        assert engine.scheduler.table.num_preemptions > 0
    else:
        assert engine.meter.metrics.totals.fetched_tokens > 0


@pytest.mark.parametrize("situation", SITUATIONS)
def test_the_target_as_its_own_draft_model_is_always_right(tiny, device, situation):
    engine = load(tiny, device=device, **drafting({"model": str(tiny)}) | SITUATIONS[situation]).engine
    go_through(situation, engine)
    drafted, accepted = counts(engine)
    assert accepted == drafted > 0


@pytest.mark.parametrize("level", [1, 2])
def test_it_is_still_always_right_about_requests_that_slept(tiny, device, level):
    model = load(tiny, device=device, **drafting({"model": str(tiny)}))

    async def main():
        async with model.engine.running():
            tasks = await begin(model.engine, [job | {"max_tokens": 50} for job in JOBS[2:4]], tokens=8)
            await model.control.sleep(level, "keep")
            before, _ = counts(model.engine)
            await model.control.wake()
            await asyncio.gather(*tasks)
            return before

    before = asyncio.run(main())
    drafted, accepted = counts(model.engine)
    assert accepted == drafted > before > 0


def test_a_draft_model_catches_up_on_a_prompt_longer_than_a_step(tiny, device):
    engine = load(tiny, device=device, **drafting({"model": str(tiny)}) | {"max_num_batched_tokens": 32}).engine
    run(engine, [{"prompt": random_tokens(300), "max_tokens": 30}])
    drafted, accepted = counts(engine)
    assert accepted == drafted > 0


def logits_by_context(seen):
    return {(tuple(tokens), depth): logits for tokens, logits, depth in seen}


@pytest.fixture(scope="module")
def undisturbed(tiny, head):
    engine = load(tiny, engine_loop="sync", **drafting({"model": str(head)})).engine
    with record_drafts(engine) as seen:
        run(engine, SHORT)
    return logits_by_context(seen)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_head_drafts_as_it_does_undisturbed(tiny, head, undisturbed, situation):
    engine = load(tiny, **drafting({"model": str(head)}) | SITUATIONS[situation]).engine
    with record_drafts(engine) as seen:
        go_through(situation, engine)
    compared = [(logits, undisturbed.get((tuple(tokens), depth))) for tokens, logits, depth in seen]
    compared = [(logits, expected) for logits, expected in compared if expected is not None]
    assert len(compared) > len(seen) / 2
    torch.testing.assert_close(*map(torch.stack, zip(*compared, strict=True)), atol=1e-4, rtol=0)
