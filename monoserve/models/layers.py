"""The parts of a decoder. They allocate nothing in a step: results go into the buffers of the `Context`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from monoserve.models.config import ModelConfig
from monoserve.models.weights import Weights
from monoserve_kernels.activation import gated_silu
from monoserve_kernels.attention import paged_attention
from monoserve_kernels.attention_work import AttentionWork
from monoserve_kernels.norm import add_rms_norm
from monoserve_kernels.rope import QKNorm, rope_and_store
from monoserve_kernels.state import Batch, RequestTable


@dataclass(frozen=True)
class Context:
    """All that a forward pass reads and writes, but for the weights."""

    batch: Batch
    table: RequestTable
    work: AttentionWork
    pool: Tensor  # [blocks, layers, K/V, KV heads, block size, head size]
    cos_sin: Tensor
    # Activations, with a row for each token of the largest step.
    hidden: Tensor
    residual: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    activated: Tensor


class Linear:
    def __init__(self, weights: Weights, outputs: Mapping[str, int], inputs: int, bias: bool) -> None:
        """Several `outputs` become one matrix product."""
        self._weight = weights.declare({f"{name}.weight": rows for name, rows in outputs.items()}, inputs).T
        self._bias = weights.declare({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None

    def __call__(self, x: Tensor, into: Tensor) -> Tensor:
        if self._bias is None:
            return torch.mm(x, self._weight, out=into[: len(x)])
        return torch.addmm(self._bias, x, self._weight, out=into[: len(x)])


class AddNorm:
    def __init__(self, weights: Weights, name: str, config: ModelConfig) -> None:
        self._weight = weights.declare({f"{name}.weight": config.hidden_size})
        self._eps = config.norm_eps

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to the residual stream, and overwrites it with the norm of the sum."""
        add_rms_norm(x, residual, self._weight, self._eps)
        return x


class Attention:
    def __init__(self, weights: Weights, name: str, config: ModelConfig, layer: int) -> None:
        size, variant = config.head_size, config.variant
        queries, keys = config.num_heads * size, config.num_kv_heads * size
        projections = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = Linear(weights, projections, config.hidden_size, variant.qkv_bias)
        self._output = Linear(weights, {f"{name}.o_proj": config.hidden_size}, queries, variant.output_bias)
        self._norm = None
        if variant.qk_norm:
            query, key = (weights.declare({f"{name}.{part}_norm.weight": size}) for part in "qk")
            self._norm = QKNorm(query, key, config.norm_eps)
        self._head_size = size
        self._layer = layer

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        by_head = (len(x), -1, self._head_size)
        qkv = self._qkv(x, into=context.qkv).view(by_head)
        attended = context.attended[: len(x)]
        rope_and_store(qkv, context.cos_sin, self._norm, context.batch, context.pool, self._layer)
        paged_attention(
            qkv, context.pool, self._layer, context.batch, context.table, context.work, attended.view(by_head)
        )
        return self._output(attended, into=context.hidden)


class MLP:
    def __init__(self, weights: Weights, name: str, config: ModelConfig) -> None:
        hidden, inner, bias = config.hidden_size, config.mlp_size, config.variant.mlp_bias
        self._gate_up = Linear(weights, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias)
        self._down = Linear(weights, {f"{name}.down_proj": hidden}, inner, bias)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        activated = context.activated[: len(x)]
        gated_silu(self._gate_up(x, into=context.gate_up), activated)
        return self._down(activated, into=context.hidden)
