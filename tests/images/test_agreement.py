"""Every family against transformers: pictures of mixed sizes in one batch, in chunks, preempted and after hits."""

from contextlib import closing

import pytest
import torch

from tests.engines import load, run
from tests.images.checkpoints import FAMILIES, make_seeing
from tests.images.jobs import OTHER, SMALL, TALL, WIDE, chat, check, crowd_with_hits, job, own_logprobs
from tests.images.reference import ImageReference

# The fewest tokens in a step with which Gemma's images still fit into one.
STEP_TOKENS = {"gemma4": 72, "gemma4_unified": 72}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_crowd_in_chunks_and_after_hits(seeing, image_reference, family, device):
    sizes = {"max_num_batched_tokens": STEP_TOKENS.get(family, 23), "max_num_seqs": 4}
    with closing(load(seeing(family), device=device, **sizes)) as served:
        crowd_with_hits(served, image_reference(family))
        assert served.engine.meter.metrics.totals.encoded_images == 5


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_preempted_prompts_whose_pictures_have_been_evicted(seeing, image_reference, family):
    reference, chats = image_reference(family), [chat((seed, 120, 100), before="") for seed in range(3)]
    blocks, count = {"qwen3_vl": (9, 85), "gemma3": (11, 100)}[family]
    with closing(load(seeing(family), num_gpu_blocks_override=blocks, max_num_batched_tokens=72)) as served:
        [outputs] = run(served.engine, [job(served, reference, each, count) for each in chats])
        assert served.engine.scheduler.table.num_preemptions
        assert served.engine.meter.metrics.totals.encoded_images > len(chats)
    for messages, output in zip(chats, outputs, strict=True):
        check(reference, messages, output)


def test_pictures_that_take_the_tower_several_steps(seeing, image_reference, monkeypatch, device):
    monkeypatch.setattr("monoserve.runner.tower._SPEED", 1e-9)
    with closing(load(seeing("qwen3_vl"), device=device, max_num_batched_tokens=96, max_num_seqs=4)) as served:
        plans, launch = [], served.engine.executor.launch
        monkeypatch.setattr(served.engine.executor, "launch", lambda *a, **k: plans.append(a[0]) or launch(*a, **k))
        crowd_with_hits(served, image_reference("qwen3_vl"))
    assert {bool(plan.rows) for plan in plans if plan.encode} == {False, True}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4", "idefics3", "llama4"])
def test_in_bfloat16_the_error_is_at_most_twice_that_of_transformers(tmp_path, family):
    """Heads of 64 and more go to the kernel in Gluon."""
    text = {"gemma3": {"head_dim": 256}, "gemma4": {"head_dim": 256}, "llama4": {"head_dim": 128}}.get(family)
    folder = make_seeing(tmp_path, family, text=text)
    exact, rounded = ImageReference(folder), ImageReference(folder, torch.bfloat16)
    chats = [chat(WIDE, TALL), chat(SMALL, OTHER, before="Hm"), chat(TALL, WIDE, OTHER)]
    with closing(load(folder, device="cuda", dtype="bfloat16", max_num_batched_tokens=160, max_num_seqs=4)) as served:
        [outputs] = run(served.engine, [job(served, exact, each, prompt_logprobs=0) for each in chats])
    ours, theirs = [], []
    for messages, output in zip(chats, outputs, strict=True):
        tokens = exact.prompt(messages) + output.tokens
        wanted, got = (own_logprobs(each.logprobs(messages, output.tokens), tokens) for each in (exact, rounded))
        ours.append(torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs]) - wanted)
        theirs.append(got - wanted)
    print(errors := [float(torch.cat(each).abs().mean()) for each in (ours, theirs)])
    assert errors[0] <= 2 * errors[1]
