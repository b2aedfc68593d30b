"""Whatever happens to a request meanwhile, drafts change none of its output."""

import asyncio

import pytest
import torch

from monoserve import LLM, SamplingParams
from tests.checkpoints import VOCAB, Reference, random_tokens
from tests.engines import generate, load, run
from tests.quantized import read_all
from tests.speculation.steps import (
    JOBS,
    LURE,
    SMALL,
    assert_some_accepted_and_some_rejected,
    begin,
    counts,
    drafting,
    plain_outputs,
    record_runs,
)
from tests.test_engine import assert_same

DEEP = "tests.loops:DeepLoop"
TIGHT = {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 40}
SITUATIONS = {
    "overlap": {},
    "sync": {"engine_loop": "sync"},
    "deep": {"engine_loop": DEEP},
    "chunks": {"max_num_batched_tokens": 13},
    "preemption": TIGHT,
    "preemption-deep-uncached": TIGHT | {"engine_loop": DEEP, "enable_prefix_caching": False},
}


@pytest.fixture(scope="module")
def plain(tiny, reference):
    outputs = plain_outputs(tiny, JOBS, engine_loop="sync", enable_prefix_caching=False)
    for job, output in zip(JOBS[:3], outputs, strict=False):
        bias = {(token,): value for token, value in job.get("logit_bias", {}).items()} or None
        assert output.tokens == reference.greedy(job["prompt"], job["max_tokens"], sequence_bias=bias)
    return outputs


def assert_all_same(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same(output, wanted)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_output_equals_plain_decoding(tiny, drafter, plain, device, situation):
    engine = load(tiny, device=device, **drafting(drafter) | SITUATIONS[situation]).engine
    [outputs] = run(engine, JOBS)
    assert_all_same(outputs, plain)
    assert_some_accepted_and_some_rejected(engine)
    assert (engine.scheduler.table.num_preemptions > 0) == situation.startswith("preemption")


def test_blocks_that_drafts_filled_serve_as_a_prefix(tiny, drafter, plain, device):
    first = JOBS[2]
    later = first | {"prompt": first["prompt"] + plain[2].tokens + [7, 8]}
    engine = load(tiny, device=device, **drafting(drafter)).engine
    _, [again, continued] = run(engine, [first | {"max_tokens": 40}], [first, later])
    assert (again.num_cached, continued.num_cached) == (32, 48)
    assert_all_same([again, continued], [plain[2], *plain_outputs(tiny, [later])])
    assert_some_accepted_and_some_rejected(engine)


def test_aborts_in_mid_draft_leave_the_others_and_the_rows_unharmed(tiny, drafter, plain):
    engine = load(tiny, engine_loop=DEEP, **drafting(drafter) | {"max_num_seqs": 3}).engine
    doomed = [job | {"max_tokens": 500, "cache_salt": "doomed"} for job in JOBS[2:4]]

    async def main():
        async with engine.running():
            first, second, *others = await begin(engine, [*doomed, *JOBS[:3]], tokens=20)
            assert any(sequence.drafts.in_flight for sequence in engine.scheduler.table.running[:2])
            assert first.cancel() and second.cancel()
            outputs = await asyncio.gather(*others)
            await engine.halt()
            return outputs

    assert_all_same(asyncio.run(main()), plain[:3])
    assert_some_accepted_and_some_rejected(engine)
    assert not any(engine.scheduler.cache.pool.holders)


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleep_in_mid_generation_changes_neither_output_nor_agreement(tiny, drafter, plain, device, level):
    model = load(tiny, device=device, **drafting(drafter))
    engine = model.engine

    async def agreement(salt):
        before = counts(engine)
        await generate(engine, cache_salt=salt, **JOBS[2])
        return [now - then for now, then in zip(counts(engine), before, strict=True)]

    async def main():
        async with engine.running():
            drafted, accepted = await agreement("before")
            assert 0 < accepted < drafted
            tasks = await begin(engine, JOBS[:3], tokens=10)
            await model.control.sleep(level, "keep")
            assert engine.scheduler.table.num_waiting >= 2  # on a GPU, one that repeats itself may have ended by then
            assert await model.control.wake() == []
            assert_all_same(await asyncio.gather(*tasks), plain[:3])
            assert await agreement("after") == [drafted, accepted]

    asyncio.run(main())


@pytest.mark.parametrize("loop", ["overlap", "sync"])
def test_nan_fails_a_request_only_where_it_would_without_drafts(tiny, editable, near_copy, reference, device, loop):
    prompt = JOBS[1]["prompt"]
    expected = reference.greedy(prompt, 30)
    model, unmet = Reference(tiny).model, sorted(set(range(VOCAB)) - {*prompt, *expected})
    model.get_input_embeddings().weight.data[unmet] = torch.nan
    model.save_pretrained(editable, max_shard_size="150KB")
    engine = load(editable, device=device, engine_loop=loop, **drafting({"model": str(near_copy)})).engine
    runs, job = record_runs(engine), {"prompt": prompt, "max_tokens": 30}
    [[spared, doomed]] = run(engine, [job, job | {"logit_bias": {unmet[0]: 100}}])
    assert (spared.tokens, spared.finish_reason) == (expected, "length")
    assert (doomed.tokens, doomed.finish_reason) == (unmet[:1], "error")
    assert len({each.sequence for each in runs if not each.tokens}) == 2


def test_after_a_weight_update_the_output_is_the_new_models(tiny, trained, drafter):
    prompts = [job["prompt"] for job in JOBS[1:3]]
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logit_bias=LURE)
    jobs = [{"prompt": prompt, "max_tokens": 20, "logit_bias": LURE} for prompt in prompts]
    old, new = ([output.tokens for output in plain_outputs(folder, jobs)] for folder in (tiny, trained))
    with LLM(tiny, device="cpu", block_size=16, **drafting(drafter)) as llm:
        assert [reply.outputs[0].token_ids for reply in llm.generate(prompts, params)] == old
        drafted, accepted = counts(llm._model.engine)
        llm.update_weights(read_all(trained))
        assert [reply.outputs[0].token_ids for reply in llm.generate(prompts, params)] == new != old
        all_drafted, all_accepted = counts(llm._model.engine)
    assert 0 < all_accepted - accepted < all_drafted - drafted


def test_several_choices_offline(tiny, drafter):
    params = SamplingParams(n=3, seed=4, max_tokens=20, ignore_eos=True, logit_bias=LURE)

    def choices(llm):
        return [(each.token_ids, each.text) for each in llm.generate([random_tokens(40)], params)[0].outputs]

    with LLM(tiny, device="cpu", block_size=16, **SMALL) as llm:
        expected = choices(llm)
    with LLM(tiny, device="cpu", block_size=16, **drafting(drafter)) as llm:
        assert choices(llm) == expected
        assert_some_accepted_and_some_rejected(llm._model.engine)
    assert len({text for _, text in expected}) == 3
