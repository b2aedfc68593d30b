"""Requests from random prefix trees, which join, leave and are preempted, against transformers."""

import asyncio
import random

import pytest
import torch

from monoserve.core.plan import SharedRun
from monoserve.models.registry import read_config
from tests.checkpoints import Reference, make_checkpoint, random_tokens
from tests.engines import generate, load
from tests.lora.adapters import make_adapter, reference_for, serving
from tests.quantized import round_kv
from tests.scheduler.test_sharing import share_everything
from tests.speculation.steps import make_drafter

CROWDED = {"num_gpu_blocks_override": 40, "max_num_seqs": 12, "max_num_batched_tokens": 80}


def grow_jobs(seed, scale=1):
    """Returns the samples of two system prompts with a few tasks each, and one request that shares nothing."""
    rng = random.Random(seed)

    def text(least, most):
        return random_tokens(scale * rng.randint(least, most), rng.getrandbits(32))

    prompts = [text(5, 50)]
    for system in (text(40, 90), text(17, 40)):
        for task in [system + text(20, 60) for _ in range(rng.randint(2, 3))]:
            prompts += [task + text(0, 9) for _ in range(rng.randint(2, 4))]
    rng.shuffle(prompts)
    return [{"prompt": prompt, "max_tokens": rng.randint(3, 60), "logprobs": 0} for prompt in prompts]


def run_in_lanes(engine, jobs, monkeypatch, lanes=12):
    """A job starts when a lane is free. Returns the outputs, and the plans that had shared runs."""
    share_everything(monkeypatch)
    plans, launch, free = [], engine.executor.launch, asyncio.Semaphore(lanes)

    def recording(plan, *arguments, **keywords):
        plans.append(plan)
        return launch(plan, *arguments, **keywords)

    monkeypatch.setattr(engine.executor, "launch", recording)

    async def in_lane(job):
        async with free:
            return await generate(engine, **job)

    async def main():
        async with engine.running():
            return await asyncio.gather(*map(in_lane, jobs))

    return asyncio.run(main()), [plan for plan in plans if plan.shared]


def errors_of(job, output, reference):
    assert len(output.tokens) == job["max_tokens"]
    expected = reference.score(job["prompt"] + output.tokens)[len(job["prompt"]) - 1 :]
    return (torch.tensor([entry.logprob for entry in output.logprobs]) - expected).abs()


def assert_exact(job, output, reference):
    logprobs = reference.logprobs(job["prompt"] + output.tokens)[len(job["prompt"]) - 1 : -1]
    assert logprobs.argmax(-1).tolist() == output.tokens
    assert errors_of(job, output, reference).max() < 1e-4


@pytest.mark.parametrize(("architecture", "seed"), [("Llama", 0), ("Llama", 1), ("Gemma3Text", 2), ("GptOss", 0)])
def test_members_join_leave_and_are_preempted(tmp_path, monkeypatch, device, architecture, seed):
    folder, jobs = make_checkpoint(tmp_path, architecture), grow_jobs(seed)
    # Half of gpt-oss's layers give their pages back, so on some cards the usual pool never fills.
    pages = {"num_gpu_blocks_override": 34} if architecture == "GptOss" else {}
    engine, reference = load(folder, device=device, **CROWDED | pages).engine, Reference(folder)
    outputs, plans = run_in_lanes(engine, jobs, monkeypatch)
    for job, output in zip(jobs, outputs, strict=True):
        assert_exact(job, output, reference)
    assert engine.scheduler.table.num_preemptions > 0
    assert any(run.first_block for plan in plans for run in plan.shared), "some runs should continue others"
    assert any(max(plan.num_tokens) > 1 for plan in plans), "some steps should have prefills too"


def test_the_estimate_of_bytes_read_counts_a_shared_block_once(tiny, monkeypatch):
    def run():
        engine = load(tiny).engine
        _, plans = run_in_lanes(engine, grow_jobs(0), monkeypatch)
        return engine.meter.metrics.totals.read_bytes, sum(each.saved_blocks for plan in plans for each in plan.shared)

    together, saved_blocks = run()
    monkeypatch.setattr(SharedRun, "saved_blocks", 0)
    config = read_config(tiny, {})
    block_bytes = 16 * sum(2 * spec.kv_heads * spec.head_size * 4 for spec in config.attention)
    assert run()[0] - together == saved_blocks * block_bytes > 0


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3"])
def test_with_drafts(tiny, reference, tmp_path, monkeypatch, device, method):
    config, jobs = make_drafter(method, tiny, tmp_path) | {"adaptive": False}, grow_jobs(method)
    engine = load(tiny, device=device, speculative_config=config, **CROWDED).engine
    outputs, plans = run_in_lanes(engine, jobs, monkeypatch)
    for job, output in zip(jobs, outputs, strict=True):
        assert_exact(job, output, reference)
    assert any(plan.shared[0].first_member < plan.drafting.members and plan.drafting.depth for plan in plans)


def test_with_adapters(tiny, tmp_path, monkeypatch, device):
    """The same prompts under an adapter have other keys and values, so they form a tree of their own."""
    folder = make_adapter(tmp_path, tiny)
    engine = load(tiny, device=device, **serving({"a": folder}, max_num_seqs=32)).engine
    jobs = [job | {"adapter": adapter} for job in grow_jobs(3) for adapter in (None, engine.adapters.named("a"))]
    outputs, plans = run_in_lanes(engine, jobs, monkeypatch, lanes=24)
    for job, output in zip(jobs, outputs, strict=True):
        assert_exact(job, output, reference_for(tiny, job["adapter"] and folder))
    assert max(sum(not run.first_block for run in plan.shared) for plan in plans) == 4


def test_with_fp8_kv(tmp_path, monkeypatch, device):
    folder, jobs = make_checkpoint(tmp_path, head_dim=64), grow_jobs(4)
    outputs, plans = run_in_lanes(
        load(folder, device=device, kv_cache_dtype="fp8", **CROWDED).engine, jobs, monkeypatch
    )
    ours, unrounded = (
        torch.cat([errors_of(job, output, reference) for job, output in zip(jobs, outputs, strict=True)])
        for reference in (round_kv(Reference(folder)), Reference(folder))
    )
    assert plans and ours.mean() < unrounded.mean() / 10


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "size", "drafts"), [(8, 128, False), (14, 64, True), (4, 256, False)])
def test_in_bfloat16(tmp_path, monkeypatch, heads, size, drafts):
    """Hopper has a kernel of its own for 16-bit types. The bound is twice transformers' error in the same type."""
    shape = {"num_attention_heads": heads, "head_dim": size, "max_position_embeddings": 2048}
    folder, jobs = make_checkpoint(tmp_path, "Qwen3", **shape), grow_jobs(size, scale=8)
    settings = CROWDED | {"block_size": 64, "max_num_batched_tokens": 300}
    settings |= {"speculative_config": {"method": "ngram", "adaptive": False}} if drafts else {}
    outputs, plans = run_in_lanes(load(folder, device="cuda", dtype="bfloat16", **settings).engine, jobs, monkeypatch)
    exact, peer, ours, theirs = Reference(folder), Reference(folder, torch.bfloat16), [], []
    for job, output in zip(jobs, outputs, strict=True):
        text = job["prompt"] + output.tokens
        ours.append(errors_of(job, output, exact))
        theirs.append((peer.score(text) - exact.score(text))[len(job["prompt"]) - 1 :].abs())
    assert plans and torch.cat(ours).mean() <= 2 * torch.cat(theirs).mean()
    assert torch.cat(ours).max() <= 2 * torch.cat(theirs).max()
