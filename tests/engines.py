"""Engines without HTTP."""

import asyncio
from dataclasses import dataclass, field

import torch

from monoserve.core.flags import make_settings
from monoserve.core.outputs import Candidates
from monoserve.core.sampling import SamplingParams
from monoserve.engine.build import load_model


def load(folder, owns_process=False, **settings):
    defaults = {"model": str(folder), "device": "cpu", "dtype": "float32", "block_size": 16}
    if settings.get("device") == "cuda" and "max_num_batched_tokens" not in settings:
        # These are a CPU's limits. A GPU's would capture four times as many graphs, at sizes that the test never runs.
        defaults |= {"max_num_seqs": 64, "max_num_batched_tokens": max(512, settings.get("max_num_seqs", 0))}
    return load_model(make_settings(defaults | {"num_gpu_blocks_override": 512} | settings), owns_process=owns_process)


@dataclass
class Entry:
    logprob: float
    rank: int
    top_tokens: list
    top_logprobs: list


def unpack(logprobs):
    candidates, entries = Candidates.of([0] * len(logprobs), logprobs), []
    tokens, values = candidates.tokens, candidates.logprobs
    for first, rank in zip(candidates.firsts, candidates.ranks, strict=True):
        top = candidates.likeliest(first, candidates.width - 1)
        entries.append(Entry(values[first], rank, [tokens[at] for at in top], [values[at] for at in top]))
    return entries


@dataclass
class Output:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    num_cached: int = 0


async def generate(engine, prompt, priority=0, cache_salt="", grammar=None, adapter=None, images=(), **params):
    params = SamplingParams(**{"temperature": 0, "ignore_eos": True} | params)
    output = Output()
    fields = {"priority": priority, "cache_salt": cache_salt, "adapter": adapter, "images": images}
    requests = engine.admission.admit([prompt], params, **fields)
    with engine.generate(engine.admission.constrain(requests, grammar) if grammar else requests) as stream:
        async for deltas in stream:
            for _, delta in deltas:
                output.tokens += delta.tokens
                output.logprobs += unpack(delta.logprobs)
                output.prompt_logprobs += unpack(delta.prompt_logprobs)
                output.finish_reason, output.num_cached = delta.finish_reason, delta.num_cached
    return output


def run(engine, *rounds):
    """Each round is a list of `generate` arguments that start together. Returns a list of outputs for each."""

    async def main():
        async with engine.running():
            outputs = [
                await asyncio.gather(*(generate(engine, **job) for job in jobs), return_exceptions=True)
                for jobs in rounds
            ]
            while engine.scheduler.has_work and not engine.error:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return outputs

    outputs = asyncio.run(main())
    assert not any(engine.scheduler.cache.pool.holders)
    return outputs


def score(engine, prompts, max_tokens=12):
    """Each prompt with its greedy output, and the logprobs of all their tokens but the first ones."""
    jobs = [{"prompt": prompt, "max_tokens": max_tokens, "logprobs": 0, "prompt_logprobs": 0} for prompt in prompts]
    [outputs] = run(engine, jobs)
    logprobs = [entry.logprob for output in outputs for entry in output.prompt_logprobs + output.logprobs]
    return [prompt + output.tokens for prompt, output in zip(prompts, outputs, strict=True)], torch.tensor(logprobs)
