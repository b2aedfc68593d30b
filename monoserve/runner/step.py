"""What the device does in a step, on buffers that are all allocated here, once. Nothing in it waits for the device."""

import copy
from dataclasses import replace

import torch

from monoserve.core.capacity import Capacity
from monoserve.core.settings import AdapterSettings, LogprobsMode
from monoserve.device.memory import Arena, host_empty
from monoserve.models.adapters import AdapterLayout
from monoserve.models.config import ModelConfig
from monoserve.models.decoder import Decoder
from monoserve.models.weights import Weights
from monoserve.runner import buffers
from monoserve.runner.kv_buffers import allocate_kv, allocate_work, initialize_kv
from monoserve.runner.state import SLICE, DeviceState
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.sampling.adjust import adjust_logits
from monoserve_kernels.sampling.logprobs import top_logprobs
from monoserve_kernels.sampling.mask import mask_logits
from monoserve_kernels.sampling.process import process_scores
from monoserve_kernels.sampling.sample import Segments, sample
from monoserve_kernels.sampling.verify import accept_drafts, list_verified
from monoserve_kernels.state import Batch


class Step:
    def __init__(
        self,
        model: Decoder,
        weights: Weights,
        config: ModelConfig,
        capacity: Capacity,
        dtype: torch.dtype,
        logprobs_mode: LogprobsMode,
        hidden_layers: tuple[int, ...],
        drafter_layers: tuple[int, ...],
        adapters: AdapterSettings,
        arena: Arena,
    ) -> None:
        """The states of `hidden_layers` go to the host, and those of `drafter_layers` stay for an EAGLE head."""
        rows, tokens = capacity.max_sampled, capacity.max_num_batched_tokens
        slice_rows = min(rows, SLICE)
        self.num_layers = config.num_layers
        self.dtype = dtype
        self._model, self._config, self._max_depth = model, config, capacity.max_depth
        self._processed, self._normalize = logprobs_mode.startswith("processed"), logprobs_mode.endswith("logprobs")
        self.state = DeviceState(capacity, arena)
        self.sampled = arena.empty((rows,), torch.int32)
        self.logprobs = arena.empty((rows, 2, capacity.max_logprobs + 1), torch.int32)
        self.prompt_logprobs = arena.empty((tokens, 2, capacity.max_logprobs + 1), torch.int32)
        # One set is enough: a step's masks depend on the step before, so they are written once that has landed.
        self.masks = host_empty((rows, -(-config.vocab_size // 32)), torch.int32, arena.device)
        self._wanted = arena.empty((slice_rows,), torch.int32)
        self.segments = Segments.allocate(arena.empty, slice_rows, config.vocab_size)
        self.hidden_layers = hidden_layers
        shape = (tokens, len(hidden_layers), config.hidden_size)
        # A second copy of the taps, so that it can leave for the host while the next step fills those.
        self.hidden = arena.empty(shape, dtype) if hidden_layers else None
        self.adapter_layout = layout = (
            AdapterLayout(model.linears, adapters.max_lora_rank) if adapters.enable_lora else None
        )
        self.adapter_weights = arena.empty((adapters.max_loras, layout.size) if layout else (1, 1), dtype)
        if layout:
            layout.attach(self.adapter_weights)
        uses = buffers.Uses(
            dtype,
            formats=weights.formats,
            adapter_rank=layout.rank if layout else 0,
            taps=tuple(layer for layer in sorted({*hidden_layers, *drafter_layers}) if layer < config.num_layers),
        )
        batch, table = self.state.batch, self.state.table
        kv = allocate_kv(config, capacity, dtype, batch, table, arena)
        self.context, self.logits, self.scores = buffers.allocate(config, capacity, uses, kv, arena)
        # A member with drafts is bound by reading its KV, as any that decodes, so it gets narrow tiles that fit it.
        depth = capacity.max_depth
        self._narrow_work = allocate_work(config, capacity, dtype, arena, depth + 1) if depth else {}
        self.narrow_tokens = min((work.narrow_tokens for work in self._narrow_work.values()), default=0)

    def initialize(self) -> None:
        """Leaves an empty batch, which can be run and captured without touching any request or block."""
        self.state.clear()
        # Padding may name any slot, and one that held NaN would spoil its neighbours in a tile.
        self.adapter_weights.zero_()
        buffers.initialize(self.context)
        initialize_kv(self.context.kv)

    def abridged(self) -> "Step":
        """The same kernels on the same buffers, in far fewer launches."""
        short = copy.copy(self)
        short._model = self._model.abridged()
        short.context = replace(self.context, taps=dict(enumerate(self.context.taps.values())))  # at layers it has
        return short

    def forward(self, num_tokens: int, decoding: bool, adapted: bool = False) -> None:
        self._model.forward(self.context.kv.gather(num_tokens), self.context, decoding, adapted)

    def forward_narrow(self, num_tokens: int, adapted: bool = False) -> None:
        """For members of at most `narrow_tokens`."""
        reaches = {key: reach._replace(work=self._narrow_work[key]) for key, reach in self.context.kv.groups.items()}
        context = replace(self.context, kv=replace(self.context.kv, groups=reaches))
        self._model.forward(context.kv.gather(num_tokens), context, False, adapted)

    def sample(self, num_members: int, adapted: bool = False) -> None:
        for first in range(0, num_members, SLICE):
            self._sample(self.state.slice_from(first), first, min(num_members - first, SLICE), adapted, advance=True)

    def check(self, num_checks: int, adapted: bool = False) -> None:
        """Takes the place of `sample` in a step that drafts."""
        state = self.state
        list_verified(state.checks.last[:num_checks], state.checks, state.batch, state.drafts)
        self._sample(state.checks, 0, num_checks, adapted, advance=False)
        accept_drafts(self.sampled[:num_checks], state.batch, state.drafts, state.table, self._max_depth)

    def score_prompts(self, start: int, end: int, adapted: bool = False) -> None:
        """Fills `prompt_logprobs` for these tokens of the batch."""
        start -= start % 4  # a pointer off 16-byte alignment would compile the kernel anew
        for first in range(start, end, len(self.logits)):
            part = slice(first, min(first + len(self.logits), end))
            logits = self._model.logits(self.state.counting[part], None, self.context, adapted, into=self.logits)
            targets, wanted = self.state.targets[part], self.state.wanted[part]
            top_logprobs(logits, targets, wanted, self.prompt_logprobs[part], self._normalize)

    def finish_all(self, num_tokens: int, adapted: bool = False) -> None:
        """It comes after sampling, so the tokens are those of a server that needs no states."""
        self._model.finish_all(num_tokens, self.context, adapted)

    def collect(self, num_tokens: int) -> None:
        """Fills `hidden`. The last layer's states need `finish_all` first."""
        assert self.hidden is not None
        context = self.context
        for index, layer in enumerate(self.hidden_layers):
            copy_rows(self.hidden[:num_tokens, index], context.taps.get(layer, context.residual)[:num_tokens])

    def _sample(self, batch: Batch, first: int, count: int, adapted: bool, advance: bool) -> None:
        table, sampled = self.state.table, self.sampled[first:]
        logits = self._model.logits(batch.last[:count], batch.size, self.context, adapted, into=self.logits)
        adjust_logits(logits, self.scores, batch, table)
        mask_logits(logits, self.scores, batch, table, self.masks[first:])
        sample(logits, self.scores, batch, table, self.segments, sampled, self._wanted, advance)
        if self._processed:
            process_scores(logits, self.scores, batch, table, self.segments.floors, self._wanted)
            logits = self.scores[: len(logits)]
        top_logprobs(logits, sampled, self._wanted, self.logprobs[first:], self._normalize)
