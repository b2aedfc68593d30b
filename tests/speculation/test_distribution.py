"""Tokens that come from verifying drafts follow the target's distribution, as transformers gives it."""

import pytest
import torch

from monoserve_kernels.sampling.verify import accept_drafts
from monoserve_kernels.state import members
from tests.checkpoints import random_tokens
from tests.engines import load, run
from tests.speculation.steps import LETTERS, assert_some_accepted_and_some_rejected, drafting, record_runs

BINS = 10
THRESHOLD = 27.88  # chi-squared with 9 degrees of freedom is above this once in 1,000 times
TEMPERATURE, BIAS = 0.6, 5.0
JOBS = [
    {"prompt": random_tokens(5, seed) + LETTERS, "max_tokens": 64, "temperature": TEMPERATURE, "seed": seed}
    | {"logit_bias": dict.fromkeys(LETTERS, BIAS)}
    for seed in range(32)
]


@pytest.fixture
def drafter(drafter, trained):
    """A near copy's own distribution is so like the target's that following it would take far more tokens to show."""
    return drafter | {"model": str(trained)} if drafter["method"] == "draft_model" else drafter


def statistic(tiny, reference, drafter):
    """Each token has a distribution of its own, so it is counted by where it lies in that, from the likeliest on.

    A point drawn evenly from the token's own share of the probability is uniform on [0, 1] if the sampling is right.
    """
    settings = {"max_num_seqs": len(JOBS), "num_gpu_blocks_override": 256, "engine_loop": "sync"}
    engine = load(tiny, **drafting(drafter, depth=2) | settings).engine
    runs, points, generator = record_runs(engine), [], torch.Generator().manual_seed(0)
    for job, output in zip(JOBS, run(engine, JOBS)[0], strict=True):
        own = [each for each in runs if each.sequence.request.seed == job["seed"]]
        checked = [each.start + i for each in own for i in range(len(each.tokens))]
        scores = reference.logprobs(job["prompt"] + output.tokens)[len(job["prompt"]) - 1 :][checked]
        scores[:, LETTERS] += BIAS
        shares = (scores / TEMPERATURE).softmax(1)
        share = shares[range(len(checked)), torch.tensor(output.tokens)[checked]]
        likelier = (shares * (shares > share[:, None])).sum(1)
        points.append(likelier + share * torch.rand(len(output.tokens), generator=generator)[checked])
    observed = torch.cat(points).clamp(max=1).histc(BINS, 0, 1)
    value = float(((observed - observed.mean()) ** 2 / observed.mean()).sum())
    print(f"{drafter['method']}: chi-squared {value:.1f} of {int(observed.sum())} tokens; the threshold is {THRESHOLD}")
    assert observed.sum() > 1200
    return value, engine


def test_sampled_output_follows_the_target(tiny, reference, drafter):
    value, engine = statistic(tiny, reference, drafter)
    assert value < THRESHOLD
    assert_some_accepted_and_some_rejected(engine)


def test_the_statistic_shows_a_rule_that_accepts_too_much(tiny, reference, drafter, monkeypatch):
    """The faulty rule accepts any draft token at every third position."""

    def accept_unchecked(sampled, batch, drafts, table, max_depth):
        for row, start, _ in members(batch)[: int(drafts.members)]:
            for at in range(start, start + int(table.num_drafted[row])):
                if (position := int(batch.positions[at + 1])) % 3 == 0:
                    sampled[at] = table.tokens[row, position] = batch.tokens[at + 1]
        accept_drafts(sampled, batch, drafts, table, max_depth)

    monkeypatch.setattr("monoserve.runner.sampler.accept_drafts", accept_unchecked)
    value, _ = statistic(tiny, reference, drafter)
    assert value > THRESHOLD
