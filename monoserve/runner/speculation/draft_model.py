"""Drafts with a small model that has the target's tokenizer.

The draft model needs only tokens, so it computes nothing until a sequence first drafts, and then catches up. Its KV
lies at the end of the first page table's pages, and is not copied to the host tier or a peer.
"""

from dataclasses import replace

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Drafting
from monoserve.models.decoder import Decoder
from monoserve.runner.graphs import Graphed
from monoserve.runner.model_runner import ModelRunner
from monoserve.runner.speculation.drafter import Drafter
from monoserve.runner.speculation.passes import Passes
from monoserve_kernels.state import Batch


class ModelDrafter(Drafter):
    def __init__(self, target: ModelRunner, model: Decoder, passes: Passes, capacity: Capacity) -> None:
        self.passes, self._model, self.num_layers = passes, model, model.num_layers
        self._catch_up_batch = passes.batch._replace(**target.state.catch_up)
        self._lacks_tokens = len(model.embedding) < target.logits.shape[1]
        self._most_members = capacity.max_drafting
        self._catch_up = Graphed(self._run_catch_up, capacity.max_catch_up)
        self._finish = Graphed(self._run_finish, capacity.max_drafting)
        self._next = Graphed(self._run_next, capacity.max_drafting)
        self.graphs = [self._catch_up, self._finish, self._next]
        self.caches = [passes.context.kv]

    def initialize(self) -> None:
        self.passes.initialize()

    def draft(self, drafting: Drafting) -> None:
        self._catch_up(sum(each.count for each in drafting.catch_ups))
        if drafting.members:
            self._finish(drafting.members)
            for _ in range(drafting.depth - 1):
                self._next(drafting.members)

    def _run_catch_up(self, num_tokens: int) -> None:
        self._forward(num_tokens, self._catch_up_batch, decoding=False)

    def _run_next(self, members: int) -> None:
        self._forward(members, self.passes.batch, decoding=True)
        self._run_finish(members)

    def _forward(self, num_tokens: int, batch: Batch, decoding: bool) -> None:
        self.passes.aim(min(num_tokens, self._most_members), batch)
        context = replace(self.passes.context, kv=replace(self.passes.context.kv, batch=batch))
        tokens = context.kv.gather(num_tokens)
        if self._lacks_tokens:
            tokens.clamp_(max=len(self._model.embedding) - 1)
        self._model.forward(tokens, context, decoding, adapted=False)

    def _run_finish(self, members: int) -> None:
        passes, batch = self.passes, self.passes.batch
        passes.sample(self._model.logits(batch.last[:members], batch.size, passes.context, False, into=passes.logits))
