"""Engines that draft, requests for which any drafter is sometimes right, and a look at the steps that verify drafts."""

import asyncio
from typing import NamedTuple

from monoserve.scheduler.sequence import Sequence, State
from tests.checkpoints import random_tokens
from tests.engines import generate, load, run
from tests.speculation.drafts import make_head, make_near_copy

LETTERS = [64, 65, 66]  # a, b and c
LURE = dict.fromkeys(LETTERS, 4.0)  # they then come so often that even a random head or a lookup guesses some
JOBS = [
    {"prompt": random_tokens(length, length), "max_tokens": 30} | more
    for length, more in [
        (1, {"logit_bias": LURE}),
        (15, {}),
        (33, {"logit_bias": LURE, "logprobs": 2}),
        (48, {"logit_bias": LURE, "temperature": 1.0, "seed": 1, "top_k": 20}),
        (70, {"logit_bias": LURE, "repetition_penalty": 1.2, "prompt_logprobs": 1}),
    ]
]
SMALL = {"num_gpu_blocks_override": 64, "max_num_batched_tokens": 128, "max_num_seqs": 8}


def drafting(drafter, depth=3, **more):
    """Settings. The drafts do not adapt unless that is asked for, so that they are made however badly they fare."""
    return SMALL | {"speculative_config": drafter | {"num_speculative_tokens": depth, "adaptive": False} | more}


def make_drafter(method, target, folder):
    make = {"draft_model": make_near_copy, "eagle3": make_head}.get(method)
    return {"method": method, "model": str(make(target, folder)) if make else ""}


def plain_outputs(folder, jobs, **settings):
    return run(load(folder, **SMALL | settings).engine, jobs)[0]


def counts(engine):
    """Tokens drafted and accepted so far."""
    tally = engine.scheduler.speculation.tally
    return sum(tally.drafted), sum(tally.accepted)


def assert_some_accepted_and_some_rejected(engine):
    drafted, accepted = counts(engine)
    assert 0 < accepted < drafted


class Run(NamedTuple):
    """What a step that verified a sequence's drafts gave it, before any stop cut that."""

    sequence: Sequence
    start: int  # in the output
    tokens: tuple[int, ...]  # the accepted drafts, and one more
    depth: int
    company: list[Sequence]  # the step's members


def record_runs(engine):
    """Returns a list that grows as steps are committed."""
    scheduler, runs = engine.scheduler, []
    commit = scheduler.commit

    def record_and_commit(result):
        step = scheduler.in_flight[0]
        for member, sequence in enumerate(step.members[: step.drafting.members]):
            if sequence.state is not State.DRAINING and member not in result.unmatched:
                depth = step.drafting.depth
                runs.append(Run(sequence, len(sequence.output), result.tokens[member], depth, step.members))
        return commit(result)

    scheduler.commit = record_and_commit
    return runs


async def begin(engine, jobs, tokens):
    """Returns their tasks as soon as they have made that many tokens between them, however fast the device is."""
    totals, commit, reached = engine.meter.metrics.totals, engine.scheduler.commit, asyncio.Event()
    wanted = totals.generation_tokens + tokens

    def commit_and_tell(result):
        if totals.generation_tokens >= wanted:
            reached.set()
        return commit(result)

    engine.scheduler.commit = commit_and_tell
    tasks = [asyncio.create_task(generate(engine, **job)) for job in jobs]
    await engine.unless_stopped(reached.wait())
    engine.scheduler.commit = commit
    return tasks
