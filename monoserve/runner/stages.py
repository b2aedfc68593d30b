"""A step from top to bottom: `begin`, `forward` and `sample` on the compute stream, then `download` on the copy stream.

Each stage replays the graphs that its plan calls for. None waits for the device.
"""

from monoserve.core.capacity import Capacity
from monoserve.device.memory import copy_across
from monoserve.device.pinned import HostArray
from monoserve.observe.labels import label
from monoserve.runner.launched import Launched
from monoserve.runner.speculation.drafter import Drafter
from monoserve.runner.step import Step
from monoserve.runner.step_graphs import StepGraphs
from monoserve_kernels.scatter import scatter


class Stages:
    def __init__(self, step: Step, drafter: Drafter | None, capacity: Capacity, hidden_pool: HostArray | None) -> None:
        self._step, self._drafter, self._hidden_pool = step, drafter, hidden_pool
        # Whether the last layer's output is needed for all tokens: in every step, and in any.
        self._always_finishes = bool(drafter and drafter.needs_last_layer)
        self.finishes = self._always_finishes or step.num_layers in step.hidden_layers
        # By whether a member has an adapter. If none has, the graphs are those of a server without adapters.
        variants = (False, True) if step.adapter_layout else (False,)
        self.graphs = {adapted: StepGraphs.of(step, capacity, adapted, self.finishes) for adapted in variants}

    def begin(self, launched: Launched) -> None:
        """Applies the plan's changes to the device's state, and drafts."""
        step, plan, host = self._step, launched.plan, launched.host
        # A kernel reads the changes from the host. Sent on the copy stream, they would queue behind the download of the
        # step before, which waits for that step to end, and the GPU would idle between the two.
        if host.staging:
            with label("compute: changes"):
                scatter(step.state.buffer, *host.staging.writes())
        if self._drafter and (plan.drafting.members or plan.drafting.catch_ups):
            with label("compute: draft"):
                self._drafter.draft(plan.drafting)
        if launched.shows_drafts:
            count = plan.first_sampled(plan.drafting.members)
            copy_across(host.drafts[:count], step.context.kv.gather(launched.num_tokens, attends=False)[:count])

    def forward(self, launched: Launched) -> None:
        step, num_tokens = self._step, launched.num_tokens
        if not launched.shows_drafts:  # or `begin` was queued apart, so that the host can wait for it alone
            self.begin(launched)
        with label("compute: forward"):
            for slot, adapter in launched.adapter_copies.items():
                copy_across(step.adapter_weights[slot], adapter.packed)
            self.graphs[launched.is_adapted].forward_for(launched.plan, num_tokens, step.narrow_tokens)(num_tokens)

    def sample(self, launched: Launched) -> None:
        """Hidden states come after the logits, which cannot be had once the last layer is finished for all tokens."""
        plan, graphs = launched.plan, self.graphs[launched.is_adapted]
        with label("compute: sample"):
            (graphs.check if plan.drafting.members else graphs.sample)(plan.num_sampled)
            for span in plan.prompt_spans:
                first = launched.starts[span.member] + span.offset
                self._step.score_prompts(first, first + len(span.targets), launched.is_adapted)
        if self._drafter:
            with label("compute: draft"):
                if self._always_finishes:
                    graphs.finish(launched.num_tokens)
                self._drafter.follow(launched.num_tokens)
        if capture := plan.capture:
            with label("compute: hidden states"):
                if self.finishes and not self._always_finishes:
                    graphs.finish(capture.first + capture.count)
                graphs.collect(capture.first + capture.count)

    def download(self, launched: Launched) -> None:
        step, plan, host = self._step, launched.plan, launched.host
        size, num_tokens = plan.num_sampled, launched.num_tokens
        with label("copy: download"):
            host.sampled[:size].copy_(step.sampled[:size], non_blocking=True)
            if launched.num_logprobs:
                host.logprobs[:size].copy_(step.logprobs[:size], non_blocking=True)
            if plan.prompt_spans:
                host.prompt_logprobs[:num_tokens].copy_(step.prompt_logprobs[:num_tokens], non_blocking=True)
            if capture := plan.capture:
                assert self._hidden_pool and step.hidden is not None
                target = self._hidden_pool.tensor.narrow(0, capture.target, capture.count)
                copy_across(target, step.hidden.narrow(0, capture.first, capture.count))
