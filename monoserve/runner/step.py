"""What the device does in a step, on buffers that are all allocated here, once. Nothing in it waits for the device."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.core.settings import AdapterSettings, LogprobsMode
from monoserve.device.memory import Arena, host_empty
from monoserve.models.adapters import AdapterLayout
from monoserve.models.config import ModelConfig
from monoserve.models.decoder import Decoder
from monoserve.runner.buffers import Uses, allocate
from monoserve.runner.state import SLICE, DeviceState
from monoserve_kernels.adjust import adjust_logits
from monoserve_kernels.attention_work import cut_attention_work
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.logprobs import top_logprobs
from monoserve_kernels.mask import mask_logits
from monoserve_kernels.process import process_scores
from monoserve_kernels.sample import Segments, sample


class Step:
    def __init__(
        self,
        model: Decoder,
        config: ModelConfig,
        capacity: Capacity,
        dtype: torch.dtype,
        logprobs_mode: LogprobsMode,
        hidden_layers: tuple[int, ...],
        adapters: AdapterSettings,
        arena: Arena,
        make_pool: Callable[[], Tensor],
    ) -> None:
        """`make_pool` is called last, so that the pool can be given all the memory that is left."""
        rows, tokens = capacity.max_num_seqs, capacity.max_num_batched_tokens
        slice_rows = min(rows, SLICE)
        self.num_layers = config.num_layers
        self.dtype = dtype
        self._model, self._config = model, config
        self._processed, self._normalize = logprobs_mode.startswith("processed"), logprobs_mode.endswith("logprobs")
        self.state = DeviceState(capacity, arena)
        self.sampled = arena.empty((rows,), torch.int32)
        self.logprobs = arena.empty((rows, 2, capacity.max_logprobs + 1), torch.int32)
        self.prompt_logprobs = arena.empty((tokens, 2, capacity.max_logprobs + 1), torch.int32)
        # One set is enough: a step's masks depend on the step before, so they are written once that has landed.
        self.masks = host_empty((rows, -(-config.vocab_size // 32)), torch.int32, arena.device)
        self._wanted = arena.empty((slice_rows,), torch.int32)
        self._places = arena.empty((tokens,), torch.int32)
        self._segments = Segments.allocate(arena.empty, slice_rows, config.vocab_size)
        self.hidden_layers = hidden_layers
        shape = (tokens, len(hidden_layers), config.hidden_size)
        # A second copy of the taps, so that it can leave for the host while the next step fills those.
        self.hidden = arena.empty(shape, dtype) if hidden_layers else None
        self.adapter_layout = layout = (
            AdapterLayout(model.linears, adapters.max_lora_rank) if adapters.enable_lora else None
        )
        self.adapters = arena.empty((adapters.max_loras, layout.size) if layout else (1, 1), dtype)
        if layout:
            layout.attach(self.adapters)
        uses = Uses(
            dtype,
            fp8=any(linear.projection.scales is not None for linear in model.linears),
            adapter_rank=layout.rank if layout else 0,
            taps=tuple(layer for layer in hidden_layers if layer < config.num_layers),
        )
        self.matrix_itemsize = 1 if uses.fp8 else dtype.itemsize
        self.context, self._logits, self._scores = allocate(config, capacity, uses, self.state, arena, make_pool)

    def initialize(self) -> None:
        """Leaves an empty batch, which can be run and captured without touching any request or block."""
        self.state.clear()
        self.adapters.zero_()  # padding may name any slot, and one that held NaN would spoil its neighbours in a tile
        torch.arange(len(self._places), out=self._places)
        for slides, (_, cos_sin) in self.context.reaches.items():
            cos_sin.copy_(self._config.rope_of(slides).cos_sin(cos_sin.shape[1], len(cos_sin)))
        if self.context.experts:
            self.context.experts.routing.counts.zero_()

    def abridged(self) -> "Step":
        """The same kernels on the same buffers, in far fewer launches."""
        short = copy.copy(self)
        short._model = self._model.abridged()
        return short

    def forward(self, num_tokens: int, decoding: bool, adapted: bool = False) -> None:
        context = self.context
        tokens = context.batch.tokens[:num_tokens]
        gather_inputs(tokens, context.batch, context.table, context.pool.shape[4])
        for reach in context.reaches.values():
            cut_attention_work(tokens, context.batch, reach.work)
        self._model.forward(tokens, context, decoding, adapted)

    def sample(self, num_members: int, adapted: bool = False) -> None:
        table = self.state.table
        for first in range(0, num_members, SLICE):
            batch, sampled = self.state.slice_from(first), self.sampled[first:]
            places = batch.last[: min(num_members - first, SLICE)]
            logits = self._model.logits(places, batch.size, self.context, adapted, into=self._logits)
            adjust_logits(logits, self._scores, batch, table)
            mask_logits(logits, self._scores, batch, table, self.masks)
            sample(logits, self._scores, batch, table, self._segments, sampled, self._wanted)
            if self._processed:
                process_scores(logits, self._scores, batch, table, self._segments.floors, self._wanted)
                logits = self._scores[: len(logits)]
            top_logprobs(logits, sampled, self._wanted, self.logprobs[first:], self._normalize)

    def score_prompts(self, start: int, end: int, adapted: bool = False) -> None:
        """Fills `prompt_logprobs` for these tokens of the batch."""
        start -= start % 4  # a pointer off 16-byte alignment would compile the kernel anew
        for first in range(start, end, len(self._logits)):
            part = slice(first, min(first + len(self._logits), end))
            logits = self._model.logits(self._places[part], None, self.context, adapted, into=self._logits)
            targets, wanted = self.state.targets[part], self.state.wanted[part]
            top_logprobs(logits, targets, wanted, self.prompt_logprobs[part], self._normalize)

    def finish_all(self, num_tokens: int, adapted: bool = False) -> None:
        self._model.finish_all(num_tokens, self.context, adapted)

    def collect(self, num_tokens: int, adapted: bool = False) -> None:
        """Fills `hidden`. It comes last in a step, so the tokens are those of a server that collects nothing."""
        assert self.hidden is not None
        context = self.context
        if self.num_layers in self.hidden_layers:
            self.finish_all(num_tokens, adapted)
        for index, layer in enumerate(self.hidden_layers):
            copy_rows(self.hidden[:num_tokens, index], context.taps.get(layer, context.residual)[:num_tokens])
