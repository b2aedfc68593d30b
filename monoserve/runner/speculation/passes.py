"""What a draft model and an EAGLE head share: buffers of their own, and passes that each add a draft to some rows."""

import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.device.memory import Arena
from monoserve.models.config import ModelConfig
from monoserve.runner import buffers
from monoserve.runner.kv_buffers import allocate_kv, initialize_kv
from monoserve.runner.step import Step
from monoserve_kernels.products.projection import WeightFormat
from monoserve_kernels.sampling.adjust import adjust_logits
from monoserve_kernels.sampling.drafting import aim_pass
from monoserve_kernels.sampling.sample import sample
from monoserve_kernels.state import Batch


class Passes:
    def __init__(
        self,
        step: Step,
        config: ModelConfig,
        capacity: Capacity,
        formats: tuple[WeightFormat, ...],
        ids: Tensor | None,
        shift: int,
        arena: Arena,
    ) -> None:
        """`ids` has the target's token for each of the model's, unless they are the same.

        The model sees a row's token i at position i - `shift`.
        """
        state, rows, tokens = step.state, capacity.max_num_seqs, capacity.max_num_batched_tokens
        self._step, self._config, self._host_ids, self._shift = step, config, ids, shift
        self._ints = arena.empty((11, -(-tokens // 4) * 4), torch.int32)
        self._lengths, self._sampled, self._wanted, adjusted, lengths, last, live, *by_token = self._ints
        self._ids = None if ids is None else arena.empty((len(ids),), torch.int64)
        # One token of each drafting member.
        by_member = state.batch.rows, state.counting, lengths[:rows], last[:rows]
        self.batch = Batch._make([state.drafts.members, *by_member, *by_token, live[:1]])
        self._table = state.table._replace(num_computed=state.drafter_computed, adjusted=adjusted[:rows])
        known = state.table.tokens
        shifted = known.as_strided(known.shape, known.stride(), int(known.storage_offset()) + shift)
        uses = buffers.Uses(step.dtype, formats, adapter_rank=0, taps=())
        table = self._table._replace(tokens=shifted)
        kv = allocate_kv(config, capacity, step.dtype, self.batch, table, arena)
        self.context, self._logits, _ = buffers.allocate(config, capacity, uses, kv, arena)

    @property
    def logits(self) -> Tensor:
        """Where the model is to put them. The target's own buffer is idle while drafts are made."""
        return self._step.logits if self._ids is None else self._logits

    def initialize(self) -> None:
        self._ints.zero_()
        buffers.initialize(self.context)
        initialize_kv(self.context.kv)
        if self._ids is not None and self._host_ids is not None:
            self._ids.copy_(self._host_ids)

    def aim(self, members: int, batch: Batch) -> None:
        state = self._step.state
        aim_pass(self._lengths[:members], batch, state.drafts, state.table, self._table, self._shift)

    def draw(self, logits: Tensor) -> None:
        """With the request's own settings and noise, so that drafts stand in sampled text too."""
        step = self._step
        if self._ids is not None:
            own, logits = logits[:, : len(self._ids)], step.logits[: len(logits)]
            logits.fill_(-torch.inf).index_copy_(1, self._ids, own)
        batch = self.batch._replace(lengths=self._lengths)
        adjust_logits(logits, step.scores, batch, self._table)
        sample(logits, step.scores, batch, self._table, step.segments, self._sampled, self._wanted, advance=False)
