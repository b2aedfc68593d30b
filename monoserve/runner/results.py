"""Reads what a step left in its slot."""

import math
from collections.abc import Mapping, Sequence

from monoserve.core.plan import Plan, StepResult
from monoserve.runner.slot import Slot, read_logprobs
from monoserve_kernels.checks import NO_DRAFT
from monoserve_kernels.sample import NOT_FINITE


def read_result(plan: Plan, slot: Slot, starts: Sequence[int], num_logprobs: Mapping[int, int]) -> StepResult:
    """`starts` has each member's place in the batch, and `num_logprobs` those that want any."""
    sampled, run = slot.sampled.numpy()[: plan.num_sampled].tolist(), plan.drafting.depth + 1
    end = plan.drafting.members * run
    tokens = [tuple([token for token in sampled[at : at + run] if token >= 0]) for at in range(0, end, run)]
    tokens += [(token,) if token >= 0 else () for token in sampled[end:]]
    logprobs = {
        member: tuple(read_logprobs(slot.logprobs, plan.first_sampled(member), len(tokens[member]), count))
        for member, count in num_logprobs.items()
        if tokens[member]
    }
    scored = {}
    for span in plan.prompt_spans:
        first = starts[span.member] + span.offset
        scored[span.member] = read_logprobs(slot.prompt_logprobs, first, len(span.targets), span.num_logprobs)
    failed = [member for member, entries in scored.items() if any(math.isnan(e.logprob) for e in entries)]
    if NOT_FINITE in sampled:
        failed += [member for member in range(len(tokens)) if sampled[plan.first_sampled(member)] == NOT_FINITE]
    unmatched = frozenset(at // run for at in range(1, end, run) if sampled[at] == NO_DRAFT)
    return StepResult(tokens, frozenset(failed), logprobs, scored, unmatched)
