"""A real model drafts for its larger sibling, in fp32."""

import asyncio

from tests.checkpoints import SMOLLM
from tests.engines import load, run
from tests.speculation.steps import SMALL, begin, counts, drafting

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
OPENING = "A short guide for the visitors of a museum, written plainly and in full sentences, one topic at a time.\n"
TEXTS = [OPENING + "The steam engine", OPENING + "The capital of France"]
MAX_TOKENS = 16


def test_greedy_output_survives_preemption_a_prefix_hit_and_a_sleep():
    plain = load(TARGET, **SMALL)
    jobs = [{"prompt": plain.tokenizer.encode(text, False), "max_tokens": MAX_TOKENS} for text in TEXTS]
    [expected] = run(plain.engine, jobs)
    plain.control.close()
    # Both prompts fit, since they share a block, but only one of them can grow.
    model = load(TARGET, **drafting({"model": SMOLLM}) | {"num_gpu_blocks_override": 4})
    engine = model.engine

    async def main():
        async with engine.running():
            tasks = await begin(engine, jobs, tokens=3)
            await model.control.sleep(1, "keep")
            assert engine.scheduler.table.num_waiting == len(jobs)
            before = counts(engine)
            await model.control.wake()
            return await asyncio.gather(*tasks), before

    outputs, (drafted_before, accepted_before) = asyncio.run(main())
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]
    assert outputs[1].num_cached == 16 and engine.scheduler.table.num_preemptions > 0
    drafted, accepted = counts(engine)
    assert 0 < accepted - accepted_before < drafted - drafted_before
