"""Mixtral: Mistral with experts in every layer. A sliding window, if there is one, is also in every layer."""

from collections.abc import Sequence

from monoserve.core.settings import Count
from monoserve.models.decoder import Layer
from monoserve.models.family import Family, InSpecs
from monoserve.models.feed_forward import FeedForwardSpec, Mixture
from monoserve.models.layers import Attention, MixtureOfExperts
from monoserve.models.linear import Builder


class Mixtral(Family, frozen=True, kw_only=True):
    num_local_experts: InSpecs[Count]
    num_experts_per_tok: InSpecs[Count]

    default_rope_theta = 1e6

    def sliding_layers(self) -> Sequence[int]:
        return range(self.num_hidden_layers) if self.sliding_window else ()

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        mixture = Mixture(
            experts=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            inner_size=self.intermediate_size,
            renormalize=True,
            module="block_sparse_moe",
            matrices=("w1", "w3", "w2"),
        )
        return [FeedForwardSpec(mixture=mixture)] * self.num_hidden_layers

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        attention = Attention(build, f"{name}.self_attn", index, build.norm(f"{name}.input_layernorm"))
        norm = build.norm(f"{name}.post_attention_layernorm")
        return Layer(attention, MixtureOfExperts(build, f"{name}.block_sparse_moe", index, norm))


ARCHITECTURES = {"MixtralForCausalLM": Mixtral.read}
