"""Reads what a step left in its host buffers."""

import math

from monoserve.core.plan import StepResult
from monoserve.runner.host_buffers import read_logprobs
from monoserve.runner.launched import Launched
from monoserve_kernels.sampling.sample import NOT_FINITE
from monoserve_kernels.sampling.verify import NO_DRAFT


def read_result(launched: Launched) -> StepResult:
    plan, host = launched.plan, launched.host
    sampled, run = host.sampled.numpy()[: plan.num_sampled].tolist(), plan.drafting.depth + 1
    end = plan.drafting.members * run
    tokens = [tuple([token for token in sampled[at : at + run] if token >= 0]) for at in range(0, end, run)]
    tokens += [(token,) if token >= 0 else () for token in sampled[end:]]
    logprobs = {
        member: tuple(read_logprobs(host.logprobs, plan.first_sampled(member), len(tokens[member]), count))
        for member, count in launched.num_logprobs.items()
        if tokens[member]
    }
    scored = {}
    for span in plan.prompt_spans:
        first = launched.starts[span.member] + span.offset
        scored[span.member] = read_logprobs(host.prompt_logprobs, first, len(span.targets), span.num_logprobs)
    failed = [member for member, entries in scored.items() if any(math.isnan(e.logprob) for e in entries)]
    if NOT_FINITE in sampled:
        failed += [member for member in range(len(tokens)) if sampled[plan.first_sampled(member)] == NOT_FINITE]
    unmatched = frozenset(at // run for at in range(1, end, run) if sampled[at] == NO_DRAFT)
    return StepResult(tokens, frozenset(failed), logprobs, scored, unmatched)
