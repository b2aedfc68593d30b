"""Drafts with an EAGLE-3 head.

The target's hidden states are gone after a step, so the head writes its KV in every step, drafting or not. That KV lies
at the end of the first page table's pages, and goes with them to the prefix cache, the host tier and a peer.

Position i pairs the target's states at token i with token i + 1. The last position of a cached prefix may thus have
been paired with another request's next token, which can only make a draft a little worse.
"""

from dataclasses import replace

import torch

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Drafting
from monoserve.device.memory import Arena
from monoserve.models.eagle import EagleHead
from monoserve.runner.graphs import Graphed
from monoserve.runner.model_runner import ModelRunner
from monoserve.runner.speculation.drafter import Drafter
from monoserve.runner.speculation.passes import Passes
from monoserve_kernels.sampling.drafting import carry_over


class EagleDrafter(Drafter):
    def __init__(
        self, target: ModelRunner, head: EagleHead, passes: Passes, capacity: Capacity, max_length: int, arena: Arena
    ) -> None:
        layers, hidden = head.config.target_layers, head.config.layers.hidden_size
        self.passes, self._target, self._head = passes, target, head
        self.num_layers = head.config.layers.num_layers
        self._max_length = max_length if max_length < capacity.max_model_len else None
        self._wide = arena.empty((capacity.max_num_batched_tokens * max(len(layers), 2) * hidden,), target.dtype)
        self._carried = arena.empty((capacity.max_num_seqs, hidden), target.dtype)  # each row's last state
        self._follow = Graphed(self._run_follow, capacity.max_num_batched_tokens)
        self._next = Graphed(self._run_next, capacity.max_drafting)
        self.graphs = [self._follow, self._next]
        self.caches = [passes.context.kv]

    def initialize(self) -> None:
        self.passes.initialize()

    def draft(self, drafting: Drafting) -> None:
        count, passes = drafting.members, self.passes
        torch.index_select(self._carried, 0, passes.batch.rows[:count], out=passes.context.residual[:count])
        for _ in range(drafting.depth):
            self._next(count)

    def follow(self, num_tokens: int) -> None:
        self._follow(num_tokens)

    def _run_follow(self, num_tokens: int) -> None:
        passes, target = self.passes, self._target.context
        batch = passes.batch._replace(size=target.kv.batch.size, starts=target.kv.batch.starts)
        context = replace(passes.context, kv=replace(passes.context.kv, batch=batch))
        states = [target.taps.get(layer, target.residual)[:num_tokens] for layer in self._head.config.target_layers]
        blended = self._head.blend(states, self._wide, context)
        carry_over(blended, target.kv.batch, target.kv.table, context.kv.table.num_computed, self._carried)
        tokens = context.kv.gather(num_tokens, attends=self.num_layers > 1)
        if self._max_length:
            beyond = batch.positions[:num_tokens] >= self._max_length
            batch.kv_indices[0, :num_tokens].masked_fill_(beyond, -1)
        self._head.store(tokens, self._wide, context)

    def _run_next(self, members: int) -> None:
        passes = self.passes
        passes.aim(members, passes.batch)
        tokens = passes.context.kv.gather(members)
        passes.sample(self._head.logits(tokens, self._wide, passes.context, into=passes.logits))
