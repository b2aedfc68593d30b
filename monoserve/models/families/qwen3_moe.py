"""Qwen3-MoE: Qwen3 with experts in some or all layers. A sliding window, if there is one, is in every layer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from monoserve.core.settings import Count
from monoserve.models.decoder import Layer
from monoserve.models.families.qwen3 import Qwen3
from monoserve.models.family import InSpecs
from monoserve.models.feed_forward import FeedForwardSpec, Mixture
from monoserve.models.layers import MLP, MixtureOfExperts
from monoserve.models.linear import Builder
from monoserve.models.raw_config import RawConfig


class Qwen3Moe(Qwen3, frozen=True, kw_only=True):
    head_dim: Count | None = None
    num_experts: InSpecs[Count]
    num_experts_per_tok: InSpecs[Count]
    moe_intermediate_size: InSpecs[Count]
    norm_topk_prob: InSpecs[bool] = False
    decoder_sparse_step: InSpecs[Count] = 1
    mlp_only_layers: InSpecs[list[int] | None] = None

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        newer = {"num_experts": raw["num_local_experts"]} if "num_local_experts" in raw else {}
        return super().read(newer | raw, path)

    def sliding_layers(self) -> Sequence[int]:
        return range(self.num_hidden_layers) if self.use_sliding_window and self.sliding_window else ()

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        mixture = Mixture(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size, self.norm_topk_prob)
        sparse, dense = FeedForwardSpec(mixture=mixture), FeedForwardSpec(self.intermediate_size)
        return [
            dense if (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ()) else sparse
            for layer in range(self.num_hidden_layers)
        ]

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        attention = self.attention(build, name, index)
        block = MixtureOfExperts if build.config.feed_forward[index].mixture else MLP
        return Layer(attention, block(build, f"{name}.mlp", index, build.norm(f"{name}.post_attention_layernorm")))


ARCHITECTURES = {"Qwen3MoeForCausalLM": Qwen3Moe.read}
