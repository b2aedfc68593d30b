"""The parts of a decoder. They allocate nothing in a step: results go into the buffers of the `Context`."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from monoserve.models.config import ModelConfig
from monoserve.models.weights import Weights
from monoserve_kernels.attention import paged_attention
from monoserve_kernels.attention_work import AttentionWork
from monoserve_kernels.decode_attention import decode_attention
from monoserve_kernels.project import project
from monoserve_kernels.projection import Norm, Projection, Scratch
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
    residual: Tensor
    qkv: Tensor
    attended: Tensor
    activated: Tensor
    scratch: Scratch
    # Of the tokens that need logits, with a row for each row of those.
    picked_residual: Tensor
    picked_attended: Tensor
    taps: Mapping[int, Tensor]  # by layer id, for those that a connector wants: a copy of `residual` at that point


def declare_norm(weights: Weights, name: str, config: ModelConfig) -> Norm:
    return Norm(weights.declare({f"{name}.weight": config.hidden_size}), config.norm_eps)


def _declare_linear(
    weights: Weights, outputs: Mapping[str, int], inputs: int, bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Several `outputs` become one matrix."""
    weight = weights.declare({f"{name}.weight": rows for name, rows in outputs.items()}, inputs)
    return weight, weights.declare({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None


class Attention:
    def __init__(self, weights: Weights, name: str, config: ModelConfig, norm: Norm, layer: int) -> None:
        size, hidden, variant = config.head_size, config.hidden_size, config.variant
        queries, keys = config.num_heads * size, config.num_kv_heads * size
        qkv = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = Projection(*_declare_linear(weights, qkv, hidden, variant.qkv_bias), norm)
        output = _declare_linear(weights, {f"{name}.o_proj": hidden}, queries, variant.output_bias)
        self._output = Projection(*output, added=True)
        self._qk_norm = None
        if variant.qk_norm:
            query, key = (weights.declare({f"{name}.{part}_norm.weight": size}) for part in "qk")
            self._qk_norm = QKNorm(query, key, config.norm_eps)
        self._head_size = size
        self._layer = layer

    def attend(self, residual: Tensor, context: Context, decoding: bool) -> Tensor:
        count, c = len(residual), context
        qkv, attended = c.qkv[:count], c.attended[:count]
        project(residual, self._qkv, qkv, c.scratch)
        qkv, out = qkv.view(count, -1, self._head_size), attended.view(count, -1, self._head_size)
        if decoding:
            decode_attention(qkv, c.cos_sin, self._qk_norm, c.pool, self._layer, c.batch, c.table, c.work, out)
        else:
            rope_and_store(qkv, c.cos_sin, self._qk_norm, c.batch, c.pool, self._layer)
            paged_attention(qkv, c.pool, self._layer, c.batch, c.table, c.work, out)
        return attended

    def add_output(self, attended: Tensor, residual: Tensor, context: Context) -> None:
        project(attended, self._output, residual, context.scratch)


class MLP:
    def __init__(self, weights: Weights, name: str, config: ModelConfig, norm: Norm) -> None:
        hidden, inner, bias = config.hidden_size, config.mlp_size, config.variant.mlp_bias
        gate_up = _declare_linear(weights, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias)
        self._gate_up = Projection(*gate_up, norm, gated=True)
        self._down = Projection(*_declare_linear(weights, {f"{name}.down_proj": hidden}, inner, bias), added=True)

    def add_output(self, residual: Tensor, context: Context) -> None:
        activated = context.activated[: len(residual)]
        project(residual, self._gate_up, activated, context.scratch)
        project(activated, self._down, residual, context.scratch)
