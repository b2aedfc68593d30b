"""Drafting passes, each of which adds one draft token, and their buffers. A draft model and an EAGLE head use these."""

from collections.abc import Sequence

import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.device.memory import Arena
from monoserve.models.config import ModelConfig
from monoserve.models.kv_cache import LayerPlace
from monoserve.runner import buffers
from monoserve.runner.kv_buffers import allocate_kv, initialize_kv
from monoserve.runner.model_runner import ModelRunner
from monoserve.runner.sampler import Sampler
from monoserve_kernels.products.projection import WeightFormat
from monoserve_kernels.sampling.adjust import adjust_logits
from monoserve_kernels.sampling.drafting import aim_pass
from monoserve_kernels.sampling.sample import sample
from monoserve_kernels.state import Batch


class Passes:
    def __init__(
        self,
        target: ModelRunner,
        sampler: Sampler,
        config: ModelConfig,
        places: Sequence[LayerPlace],
        capacity: Capacity,
        formats: tuple[WeightFormat, ...],
        ids: Tensor | None,
        shift: int,
        arena: Arena,
    ) -> None:
        """`ids` maps each of the drafter's token ids to the target's. It is None if they are the same.

        The drafter sees a row's token i at position i - `shift`.
        """
        state, rows, tokens = target.state, capacity.max_num_seqs, capacity.max_num_batched_tokens
        self._target, self._segments, self._host_ids, self._shift = target, sampler.segments, ids, shift
        self._ints = arena.empty((11, -(-tokens // 4) * 4), torch.int32)
        self._lengths, self._sampled, self._wanted, adjusted, lengths, last, live, *by_token = self._ints
        by_token[2] = by_token[2][None]  # `kv_indices`, for the one page table that holds the drafter's KV
        self._ids = None if ids is None else arena.empty((len(ids),), torch.int64)
        # One token of each drafting member.
        by_member = state.batch.rows, state.counting, lengths[:rows], last[:rows]
        self.batch = Batch._make([state.drafts.members, *by_member, *by_token, live[:1]])
        self._table = state.table._replace(num_computed=state.drafter_computed, adjusted=adjusted[:rows])
        known = state.table.tokens
        shifted = known.as_strided(known.shape, known.stride(), int(known.storage_offset()) + shift)
        uses = buffers.Uses(target.dtype, formats, adapter_rank=0, taps=())
        table = self._table._replace(tokens=shifted)
        kv = allocate_kv(places, capacity, target.dtype, self.batch, table, arena)
        self.context, self._logits, _ = buffers.allocate(config, capacity, uses, kv, arena)

    @property
    def logits(self) -> Tensor:
        """The buffer for the drafter's logits. The target's buffer is free to use while drafts are made."""
        return self._target.logits if self._ids is None else self._logits

    def initialize(self) -> None:
        self._ints.zero_()
        buffers.initialize(self.context)
        initialize_kv(self.context.kv)
        if self._ids is not None and self._host_ids is not None:
            self._ids.copy_(self._host_ids)

    def aim(self, members: int, batch: Batch) -> None:
        state = self._target.state
        aim_pass(self._lengths[:members], batch, state.drafts, state.table, self._table, self._shift)

    def sample(self, logits: Tensor) -> None:
        """Samples a draft with the request's own settings and noise, so that it is accepted in sampled text too."""
        target = self._target
        if self._ids is not None:
            own, logits = logits[:, : len(self._ids)], target.logits[: len(logits)]
            logits.fill_(-torch.inf).index_copy_(1, self._ids, own)
        batch = self.batch._replace(lengths=self._lengths)
        adjust_logits(logits, target.scores, batch, self._table)
        sample(logits, target.scores, batch, self._table, self._segments, self._sampled, self._wanted, advance=False)
