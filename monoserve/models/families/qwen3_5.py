"""The decoder of Qwen3.5, 3.6 and 3.8: gated delta nets, with gated attention in every fourth layer.

Norms multiply by 1 + weight, except for the one inside the delta net.
"""

from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.decoder import Decoder, Layer
from monoserve.models.delta_net import DeltaNet
from monoserve.models.family import Family, InSpecs
from monoserve.models.feed_forward import FeedForwardSpec, Mixture
from monoserve.models.layer_state import AttentionSpec, DeltaNetSpec
from monoserve.models.layers import MLP, Attention, Embedding, LMHead, MixtureWithSharedExpert, declare_qk_norm
from monoserve.models.linear import Builder
from monoserve.models.raw_config import RawConfig, convert, with_rope_defaults
from monoserve.models.rope import Rope

HeadSize = Literal[16, 32, 64, 128]


class _Fixed(Struct):
    """The keys that have these values in every release. Other values are refused."""

    attn_output_gate: bool = True
    output_gate_type: Literal["swish", "silu"] = "swish"
    linear_conv_kernel_dim: Literal[4] = 4
    mlp_only_layers: tuple[()] | None = None

    def __post_init__(self) -> None:
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate is false")


class Qwen35(Family, frozen=True, kw_only=True):
    head_dim: Count | None = 256
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: InSpecs[Count] = 4
    linear_num_key_heads: InSpecs[Count] = 16
    linear_num_value_heads: InSpecs[Count] = 32
    linear_key_head_dim: InSpecs[HeadSize] = 128
    linear_value_head_dim: InSpecs[HeadSize] = 128
    attention_bias: bool = False

    default_partial_rotary_factor = 0.25

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        convert(raw, _Fixed, "this kind of Qwen3.5 is not supported")
        family = super().read(with_rope_defaults(raw, mrope_section=(11, 11, 10)), path)
        if (family.layer_types and len(family.layer_types) < family.num_hidden_layers) or not family.attention_layers():
            raise StartupError(f"the layer_types of {path} must name every layer, and full_attention for at least one")
        if family.linear_num_value_heads % family.linear_num_key_heads:
            raise StartupError(f"the linear_num_value_heads of {path} must be a multiple of its linear_num_key_heads")
        return family

    def attention_layers(self) -> list[int]:
        layers, every = range(self.num_hidden_layers), self.full_attention_interval
        if self.layer_types:
            return [layer for layer in layers if self.layer_types[layer] == "full_attention"]
        return list(layers[every - 1 :: every])

    def attention_specs(self, rope: Rope) -> list[AttentionSpec]:
        return [replace(super().attention_specs(rope)[0], gated=True)] * len(self.attention_layers())

    def delta_net_spec(self) -> DeltaNetSpec | None:
        layers = tuple(sorted({*range(self.num_hidden_layers)} - {*self.attention_layers()}))
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        return DeltaNetSpec(layers, *heads, self.linear_key_head_dim, self.linear_value_head_dim) if layers else None

    def model(self, build: Builder) -> Decoder:
        embedding, layers = Embedding(build), self.layers(build)
        return Decoder(embedding, layers, LMHead(build, embedding, build.norm("model.norm", offset=1.0)), build.linears)

    def attention(self, build: Builder, name: str, index: int) -> Attention | DeltaNet:
        norm, bias = build.norm(f"{name}.input_layernorm", offset=1.0), self.attention_bias
        if index not in (layers := self.attention_layers()):
            return DeltaNet(build, f"{name}.linear_attn", index, norm)
        name, index = f"{name}.self_attn", layers.index(index)
        qk_norm = declare_qk_norm(build, name, index, offset=1.0)
        return Attention(build, name, index, norm, qkv_bias=bias, output_bias=bias, qk_norm=qk_norm)

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        attention = self.attention(build, name, index)
        norm = build.norm(f"{name}.post_attention_layernorm", offset=1.0)
        block = MixtureWithSharedExpert if build.config.feed_forward[index].mixture else MLP
        return Layer(attention, block(build, f"{name}.mlp", index, norm))


class Qwen35Moe(Qwen35, frozen=True, kw_only=True):
    """Every layer has experts, and one more that all tokens share."""

    intermediate_size: Count = 1  # no layer has it, so published configs leave it out
    num_experts: InSpecs[Count]
    num_experts_per_tok: InSpecs[Count]
    moe_intermediate_size: InSpecs[Count]
    shared_expert_intermediate_size: InSpecs[Count]

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        mixture = Mixture(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size, renormalize=True)
        return [FeedForwardSpec(self.shared_expert_intermediate_size, mixture)] * self.num_hidden_layers


ARCHITECTURES = {
    "Qwen3_5ForCausalLM": Qwen35.read,
    "Qwen3_5ForConditionalGeneration": Qwen35.read,
    "Qwen3_5MoeForCausalLM": Qwen35Moe.read,
    "Qwen3_5MoeForConditionalGeneration": Qwen35Moe.read,
}
