"""A request's settings hold at each position of a draft."""

import collections

import pytest
import torch

from monoserve.runner.step_time import StepTimeModel
from tests.checkpoints import EOS, random_tokens
from tests.engines import load, run
from tests.speculation.steps import (
    LETTERS,
    assert_some_accepted_and_some_rejected,
    drafting,
    plain_outputs,
    record_runs,
)

PROMPT = random_tokens(20) + LETTERS * 3


def processed(raw, prompt, earlier, job):
    """One position's logprobs by the definitions. `raw` are logits, since the repetition penalty goes by their sign."""
    x = raw.clone()
    for token, value in job.get("logit_bias", {}).items():
        x[token] += value
    seen, penalty = list({*prompt, *earlier}), job.get("repetition_penalty", 1)
    x[seen] = torch.where(x[seen] > 0, x[seen] / penalty, x[seen] * penalty)
    for token, uses in collections.Counter(earlier).items():
        x[token] -= uses * job.get("frequency_penalty", 0) + job.get("presence_penalty", 0)
    if len(earlier) < job.get("min_tokens", 0):
        x[[EOS, *job.get("stop_token_ids", ())]] = -torch.inf
    x /= job.get("temperature") or 1
    x[x.softmax(0) < job.get("min_p", 0) * x.softmax(0).max()] = -torch.inf
    return x.log_softmax(0)


@torch.no_grad()
def expected_logprobs(reference, job, tokens, mode):
    prompt = job["prompt"]
    logits = reference.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    if mode == "raw_logprobs":
        return logits.log_softmax(1)
    return [processed(raw, prompt, tokens[:i], job) for i, raw in enumerate(logits)]


def assert_logprobs(output, expected, count):
    for token, entry, row in zip(output.tokens, output.logprobs, expected, strict=True):
        top = row.topk(min(count, int(row.isfinite().sum())))
        assert (entry.top_tokens, entry.rank) == (top.indices.tolist(), int((row >= row[token]).sum()))
        assert [entry.logprob, *entry.top_logprobs] == pytest.approx(
            [row[token].item(), *top.values.tolist()], abs=2e-4
        )


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_accepted_and_bonus_tokens_carry_the_targets_logprobs(tiny, reference, drafter, device, mode):
    common = {"prompt": PROMPT, "max_tokens": 40, "logit_bias": dict.fromkeys(LETTERS, 7.0)}
    jobs = [
        common | {"logprobs": 3},
        common | {"logprobs": None},  # so that a member's place among those that want any is not its own
        common | {"logprobs": 0, "temperature": 1.5, "seed": 1},
        common | {"logprobs": 5, "temperature": 0.8, "seed": 2, "min_p": 0.05, "presence_penalty": 0.4},
    ]
    engine = load(tiny, device=device, logprobs_mode=mode, **drafting(drafter, depth=2)).engine
    runs = record_runs(engine)
    for job, output in zip(jobs, run(engine, jobs)[0], strict=True):
        if job["logprobs"] is None:
            assert not output.logprobs
        else:
            assert_logprobs(output, expected_logprobs(reference, job, output.tokens, mode), job["logprobs"])
    scored = [each for each in runs if each.sequence.request.params.logprobs is not None]
    assert {len(each.tokens) for each in scored} == {1, 2, 3}  # the last: both drafts and the bonus


def test_bias_min_p_penalties_and_min_tokens_apply_at_every_draft_position(tiny, reference, drafter, device):
    a, b, _ = LETTERS
    common = {"prompt": PROMPT, "max_tokens": 30, "logprobs": 8, "logit_bias": {a: 9.0, b: 8.0}}
    held_off = {"logit_bias": {a: 9.0, EOS: 30.0, b: 40.0}, "ignore_eos": False, "stop_token_ids": [b]}
    jobs = [
        common,
        common | {"frequency_penalty": 0.3, "presence_penalty": -0.5},
        common | {"prompt": random_tokens(9), "repetition_penalty": 1.5},
        common | {"min_p": 0.2, "temperature": 1.3, "seed": 1},
        *(common | held_off | {"min_tokens": count} for count in range(9, 13)),  # it ends at each place in a draft
    ]
    settings = {"device": device, "logprobs_mode": "processed_logprobs"}
    engine = load(tiny, **drafting(drafter) | settings).engine
    runs = record_runs(engine)
    [outputs] = run(engine, jobs)
    for job, output, plain in zip(jobs, outputs, plain_outputs(tiny, jobs), strict=True):
        assert (output.tokens, output.finish_reason) == (plain.tokens, plain.finish_reason)
        assert_logprobs(output, expected_logprobs(reference, job, output.tokens, "processed_logprobs"), 8)
    assert [output.tokens.index(b) for output in outputs[4:]] == [job["min_tokens"] for job in jobs[4:]]
    assert len({each.sequence for each in runs if len(each.tokens) > 1}) == len(jobs)
    assert {len(each.tokens) for each in runs} == {1, 2, 3, 4}
    assert any(each.start < each.sequence.request.params.min_tokens < each.start + len(each.tokens) for each in runs)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("depth", [1, 3, 7])
def test_a_seeded_request_gives_the_same_text_at_any_depth(tiny, drafter, device, monkeypatch, depth, adaptive):
    # By the real estimate, a drafter as large as its tiny target never pays.
    monkeypatch.setattr(StepTimeModel, "of_step", lambda self, shape: 1 + 0.03 * shape.members * shape.depth)
    common = {"prompt": PROMPT, "max_tokens": 24, "logit_bias": dict.fromkeys(LETTERS, 6.0)}
    jobs = [
        common | {"temperature": 1.0, "seed": 1},
        common | {"temperature": 1.6, "seed": 2**64 - 1, "top_k": 30, "top_p": 0.9, "frequency_penalty": 0.1},
    ]
    engine = load(tiny, device=device, **drafting(drafter, depth, adaptive=adaptive)).engine
    [outputs] = run(engine, jobs)
    assert [output.tokens for output in outputs] == [output.tokens for output in plain_outputs(tiny, jobs)]
    assert_some_accepted_and_some_rejected(engine)
    assert adaptive or engine.scheduler.speculation.tally.drafted[depth - 1]
