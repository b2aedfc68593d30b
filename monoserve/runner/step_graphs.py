"""The graphs of a step's parts, and which of them a plan replays."""

from functools import partial
from typing import NamedTuple

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Plan
from monoserve.runner.graphs import Graphed
from monoserve.runner.step import Step


class StepGraphs(NamedTuple):
    forward: Graphed  # these three are one pass: for any members, for those of one token, and for those with drafts
    decode: Graphed
    narrow: Graphed
    sample: Graphed
    check: Graphed
    finish: Graphed
    collect: Graphed

    @classmethod
    def of(cls, step: Step, capacity: Capacity, adapted: bool, finishes: bool) -> "StepGraphs":
        tokens, rows = capacity.max_num_batched_tokens, capacity.max_num_seqs
        checks = capacity.max_checks if capacity.max_depth else 0
        return cls(
            Graphed(partial(step.forward, decoding=False, adapted=adapted), tokens),
            Graphed(partial(step.forward, decoding=True, adapted=adapted), rows),
            Graphed(partial(step.forward_narrow, adapted=adapted), checks),
            Graphed(partial(step.sample, adapted=adapted), rows),
            Graphed(partial(step.check, adapted=adapted), checks),
            Graphed(partial(step.finish_all, adapted=adapted), tokens if finishes else 0),
            Graphed(step.collect, tokens if step.hidden_layers else 0),
        )

    def forward_for(self, plan: Plan, num_tokens: int, narrow_tokens: int) -> Graphed:
        if num_tokens == len(plan.rows):
            return self.decode
        return self.narrow if num_tokens == plan.num_sampled and plan.drafting.depth < narrow_tokens else self.forward
