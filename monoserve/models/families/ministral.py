"""Ministral, which computes what Mistral does, and Ministral 3, whose queries grow with their position."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from torch import Tensor

from monoserve.core.settings import Count
from monoserve.models.context import Context, Rows
from monoserve.models.decoder import Layer
from monoserve.models.families.mistral import Mistral
from monoserve.models.family import Family
from monoserve.models.layers import MLP, Attention
from monoserve.models.linear import Builder
from monoserve.models.raw_config import RawConfig
from monoserve_kernels.attention.query_scale import scale_queries


class QueryScaledAttention(Attention):
    """Attention with q *= 1 + beta * ln(1 + position // period). The scaling commutes with rope, so it comes first.

    Positions count from `first`.
    """

    def __init__(
        self, build: Builder, name: str, layer: int, beta: float, period: int, first: int = 0, bias: bool = False
    ) -> None:
        norm = build.norm(f"{name}.input_layernorm")
        super().__init__(build, f"{name}.self_attn", layer, norm, qkv_bias=bias, output_bias=bias)
        self._scaling = beta, period, first

    def project_qkv(self, rows: Rows, context: Context) -> Tensor:
        qkv = super().project_qkv(rows, context)
        scale_queries(qkv[:, : self.spec.heads].flatten(1), context.kv.batch.positions, *self._scaling)
        return qkv


class Ministral3(Family, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    llama_4_scaling_beta: float
    llama_4_scaling_period: Count

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        """Takes the query scaling out of `rope_parameters`, where config.json keeps it."""
        rope, beta, length = dict(raw["rope_parameters"]), "llama_4_scaling_beta", "original_max_position_embeddings"
        period = raw.get(length) or rope.get(length) or raw.get("max_position_embeddings")
        scaling = {beta: rope.pop(beta)} if beta in rope else {}
        return super().read(raw | scaling | {"llama_4_scaling_period": period, "rope_parameters": rope}, path)

    def sliding_layers(self) -> Sequence[int]:
        return range(self.num_hidden_layers) if self.sliding_window else ()

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        attention = QueryScaledAttention(build, name, index, self.llama_4_scaling_beta, self.llama_4_scaling_period)
        return Layer(attention, MLP(build, f"{name}.mlp", index, build.norm(f"{name}.post_attention_layernorm")))


ARCHITECTURES = {"MinistralForCausalLM": Mistral.read, "Ministral3ForCausalLM": Ministral3.read}
