"""Sizes and allocates the activations of the largest step."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.device.collectives import Collective
from monoserve.device.memory import Arena
from monoserve.models.across import Stage
from monoserve.models.config import ModelConfig
from monoserve.models.context import Context
from monoserve.models.kv_cache import KVCache
from monoserve.models.share import WHOLE, Share
from monoserve.runner.state import SLICE
from monoserve_kernels.experts.mix import ExpertScratch
from monoserve_kernels.pairs import Routing
from monoserve_kernels.products import lora
from monoserve_kernels.products.projection import Scratch, WeightFormat

_MIN_LOGITS_ROWS = 64  # prompt logprobs go through the logits buffer a slice at a time, however few sequences run
_MAX_GATE_UP_ROWS = 2048


class Uses(NamedTuple):
    """The features in use that need buffers of their own."""

    dtype: torch.dtype
    formats: tuple[WeightFormat, ...]
    adapter_rank: int  # 0 for no adapters
    taps: tuple[int, ...]
    stage: Collective | None = None  # the ranks that divide the layers, if there are several
    share: Share = WHOLE


def allocate(
    config: ModelConfig, capacity: Capacity, uses: Uses, kv: KVCache, arena: Arena
) -> tuple[Context, Tensor, Tensor]:
    """Returns the context, the logits and the scores. `config` has the sizes of the rank's share."""
    tokens, slice_rows, dtype = capacity.max_num_batched_tokens, min(capacity.max_sampled, SLICE), uses.dtype
    hidden, mixture = config.hidden_size, config.mixture
    queries = max(spec.heads * spec.head_size for spec in config.attention)
    qkv_size = max(spec.qkv_size for spec in config.attention)
    if delta := config.delta_net:
        queries, qkv_size = max(queries, delta.value_width), max(qkv_size, delta.projected_width)
    logits_rows = -(-slice_rows // _MIN_LOGITS_ROWS) * _MIN_LOGITS_ROWS
    mlp_size = max(spec.mlp_size for spec in config.feed_forward)
    layers, input_size = config.num_layers, config.feed_forward[-1].layer_input_size
    pairs, inner = (tokens * mixture.top_k, mixture.inner_size) if mixture else (0, 0)
    unfused = bool(uses.adapter_rank) or not all(each.fuses_gate for each in uses.formats)
    # The layers' buffers share memory with the logits, which the head writes only after the last layer has finished.
    # Likewise, a layer writes `branch` only after attention has read `qkv`. Nothing here outlives the step.
    (qkv_or_branch, gate_up, activated, *of_experts), (logits, scores) = arena.overlaid(
        [
            ((tokens * max(qkv_size, hidden),), dtype),
            ((tokens if unfused else min(tokens, _MAX_GATE_UP_ROWS), 2 * mlp_size), dtype),
            ((tokens, max(mlp_size, layers * input_size)), dtype),
            ((tokens, mixture.experts if mixture else 0), dtype),
            ((pairs, inner), dtype),
            ((pairs, hidden), dtype),
            ((pairs * unfused, 2 * inner), dtype),
        ],
        [((logits_rows, config.vocab_size), dtype), ((slice_rows, config.vocab_size), torch.float32)],
    )
    scratch, experts = Scratch(arena.empty((tokens, hidden), dtype), gate_up), None
    inputs = (tokens, max(hidden, queries, mlp_size, input_size)), (pairs, inner)
    scratch = scratch._replace(
        of_formats={each.name: each.allocate_scratch(arena.empty, inputs) for each in uses.formats}
    )
    if uses.adapter_rank:
        shrunk, partial = lora.room(tokens, uses.adapter_rank)
        scratch = scratch._replace(shrunk=arena.empty((shrunk,), dtype), partial=arena.empty((partial,), torch.float32))
    if mixture:
        routing = Routing.allocate(arena.empty, tokens, uses.share.experts(mixture)[0].held, mixture.top_k)
        experts = ExpertScratch(routing, *of_experts)
    stage = None
    if uses.stage:
        gathered = logits_rows * uses.share.tp * max(uses.share.widths(config.vocab_size))
        stage = Stage(uses.stage, arena.empty((tokens, hidden), dtype), arena.empty((gathered,), dtype))
    context = Context(
        kv=kv,
        residual=arena.empty((tokens, hidden), dtype),
        qkv=qkv_or_branch[: tokens * qkv_size].view(tokens, qkv_size),
        attended=arena.empty((tokens, queries), dtype),
        activated=activated,
        branch=qkv_or_branch[: tokens * hidden].view(tokens, hidden),
        layer_inputs=arena.empty((layers, tokens, input_size), dtype) if input_size else None,
        scratch=scratch,
        experts=experts,
        picked_residual=arena.empty((logits_rows, hidden), dtype),
        picked_attended=arena.empty((logits_rows, queries), dtype),
        picked_inputs=arena.empty((logits_rows, input_size), dtype) if input_size else None,
        picked_slots=arena.empty((logits_rows,), torch.int32),
        taps={layer: arena.empty((tokens, hidden), dtype) for layer in uses.taps},
        stage=stage,
    )
    return context, logits, scores


def initialize(context: Context) -> None:
    """Zeroes the counters that the first pass expects to be zero."""
    if context.experts:
        context.experts.routing.counts.zero_()
    for tensor in itertools.chain(*context.scratch.of_formats.values()):
        if not tensor.is_floating_point():
            tensor.zero_()
