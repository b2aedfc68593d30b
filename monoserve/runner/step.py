"""What the device does in a step, on buffers that are all allocated here, once. Nothing in it waits for the device."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.core.settings import LogprobsMode
from monoserve.device.memory import Arena, host_empty
from monoserve.models.config import ModelConfig
from monoserve.models.decoder import Decoder
from monoserve.models.layers import Context
from monoserve.runner.state import SLICE, DeviceState
from monoserve_kernels.adjust import adjust_logits
from monoserve_kernels.attention_work import AttentionWork, cut_attention_work
from monoserve_kernels.copy_rows import copy_rows
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.launch import multiprocessors
from monoserve_kernels.logprobs import top_logprobs
from monoserve_kernels.mask import mask_logits
from monoserve_kernels.process import process_scores
from monoserve_kernels.projection import Scratch
from monoserve_kernels.sample import Segments, sample

_MIN_LOGITS_ROWS = 64  # prompt logprobs go through the logits buffer a slice at a time, however few sequences run
_MAX_GATE_UP_ROWS = 2048


class Step:
    def __init__(
        self,
        model: Decoder,
        config: ModelConfig,
        capacity: Capacity,
        dtype: torch.dtype,
        logprobs_mode: LogprobsMode,
        hidden_layers: tuple[int, ...],
        arena: Arena,
        make_pool: Callable[[], Tensor],
    ) -> None:
        """`make_pool` is called last, so that the pool can be given all the memory that is left."""
        rows, tokens = capacity.max_num_seqs, capacity.max_num_batched_tokens
        heads, kv_heads, head_size = config.num_heads, config.num_kv_heads, config.head_size
        slice_rows = min(rows, SLICE)
        self.num_layers = config.num_layers
        self._model = model
        self._processed, self._normalize = logprobs_mode.startswith("processed"), logprobs_mode.endswith("logprobs")
        self.state = DeviceState(capacity, arena)
        self.sampled = arena.empty((rows,), torch.int32)
        self.logprobs = arena.empty((rows, 2, capacity.max_logprobs + 1), torch.int32)
        self.prompt_logprobs = arena.empty((tokens, 2, capacity.max_logprobs + 1), torch.int32)
        # One set is enough: a step's masks depend on the step before, so they are written once that has landed.
        self.masks = host_empty((rows, -(-config.vocab_size // 32)), torch.int32, arena.device)
        self._wanted = arena.empty((slice_rows,), torch.int32)
        logits_rows = -(-slice_rows // _MIN_LOGITS_ROWS) * _MIN_LOGITS_ROWS
        # The head writes logits only once the last layer is done with these three, and nothing outlives the step.
        (qkv, gate_up, activated), (self._logits, self._scores) = arena.overlaid(
            [
                ((tokens, (heads + 2 * kv_heads) * head_size), dtype),
                ((min(tokens, _MAX_GATE_UP_ROWS), 2 * config.mlp_size), dtype),
                ((tokens, config.mlp_size), dtype),
            ],
            [((logits_rows, config.vocab_size), dtype), ((slice_rows, config.vocab_size), torch.float32)],
        )
        self._places = arena.empty((tokens,), torch.int32)
        self._segments = Segments.allocate(arena.empty, slice_rows, config.vocab_size)
        work = AttentionWork.allocate(
            arena.empty,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            block_size=capacity.block_size,
            dtype=dtype,
            max_members=rows,
            max_tokens=tokens,
            multiprocessors=multiprocessors(self.sampled.device),
        )
        self.hidden_layers = hidden_layers
        shape = (tokens, len(hidden_layers), config.hidden_size)
        # A second copy of the taps, so that it can leave for the host while the next step fills those.
        self.hidden = arena.empty(shape, dtype) if hidden_layers else None
        tapped = [layer for layer in hidden_layers if layer < config.num_layers]
        self.context = Context(
            batch=self.state.batch,
            table=self.state.table,
            work=work,
            cos_sin=arena.empty((capacity.max_model_len, head_size), torch.float32),
            residual=arena.empty((tokens, config.hidden_size), dtype),
            qkv=qkv,
            attended=arena.empty((tokens, heads * head_size), dtype),
            activated=activated,
            scratch=Scratch(arena.empty((tokens, config.hidden_size), dtype), gate_up),
            picked_residual=arena.empty((logits_rows, config.hidden_size), dtype),
            picked_attended=arena.empty((logits_rows, heads * head_size), dtype),
            taps={layer: arena.empty((tokens, config.hidden_size), dtype) for layer in tapped},
            pool=make_pool(),
        )
        self._rope = config.rope

    def initialize(self) -> None:
        """Leaves an empty batch, which can be run and captured without touching any request or block."""
        self.state.clear()
        torch.arange(len(self._places), out=self._places)
        positions, head_size = self.context.cos_sin.shape
        self.context.cos_sin.copy_(self._rope.cos_sin(head_size, positions))

    def abridged(self) -> "Step":
        """The same kernels on the same buffers, in far fewer launches."""
        short = copy.copy(self)
        short._model = self._model.abridged()
        return short

    def forward(self, num_tokens: int, decoding: bool) -> None:
        context = self.context
        tokens = context.batch.tokens[:num_tokens]
        gather_inputs(tokens, context.batch, context.table, context.pool.shape[4])
        cut_attention_work(tokens, context.batch, context.work)
        self._model.forward(tokens, context, decoding)

    def sample(self, num_members: int) -> None:
        table = self.state.table
        for first in range(0, num_members, SLICE):
            batch, sampled = self.state.slice_from(first), self.sampled[first:]
            logits = self._model.logits(batch.last[: min(num_members - first, SLICE)], self.context, into=self._logits)
            adjust_logits(logits, self._scores, batch, table)
            mask_logits(logits, self._scores, batch, table, self.masks)
            sample(logits, self._scores, batch, table, self._segments, sampled, self._wanted)
            if self._processed:
                process_scores(logits, self._scores, batch, table, self._segments.floors, self._wanted)
                logits = self._scores[: len(logits)]
            top_logprobs(logits, sampled, self._wanted, self.logprobs[first:], self._normalize)

    def score_prompts(self, start: int, end: int) -> None:
        """Fills `prompt_logprobs` for these tokens of the batch."""
        start -= start % 4  # a pointer off 16-byte alignment would compile the kernel anew
        for first in range(start, end, len(self._logits)):
            part = slice(first, min(first + len(self._logits), end))
            logits = self._model.logits(self._places[part], self.context, into=self._logits)
            targets, wanted = self.state.targets[part], self.state.wanted[part]
            top_logprobs(logits, targets, wanted, self.prompt_logprobs[part], self._normalize)

    def finish_all(self, num_tokens: int) -> None:
        self._model.finish_all(num_tokens, self.context)

    def collect(self, num_tokens: int) -> None:
        """Fills `hidden`. It comes last in a step, so the tokens are those of a server that collects nothing."""
        assert self.hidden is not None
        context = self.context
        if self.num_layers in self.hidden_layers:
            self.finish_all(num_tokens)
        for index, layer in enumerate(self.hidden_layers):
            copy_rows(self.hidden[:num_tokens, index], context.taps.get(layer, context.residual)[:num_tokens])
