"""gpt-oss: attention with sinks, which slides in every other layer, and experts with a clamped gate. All have biases.

An expert computes down((u + 1) * g * sigmoid(1.702 * g)), where g = min(gate(h), 7) and u is up(h) clamped to ±7.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.decoder import Layer
from monoserve.models.family import Family, InSpecs, Window, read_sliding_layers
from monoserve.models.feed_forward import FeedForwardSpec, Mixture
from monoserve.models.layers import Attention, MixtureOfExperts, Router
from monoserve.models.linear import Builder
from monoserve.models.raw_config import RawConfig
from monoserve_kernels.experts.routing import Weighing
from monoserve_kernels.products.activation import CLAMP_LIMIT, CLAMP_SLOPE


class GptOss(Family, frozen=True, kw_only=True):
    head_dim: Count | None = 64
    num_key_value_heads: Count | None = 8
    sliding_window: Window = 128
    attention_bias: bool = True
    num_local_experts: InSpecs[Count]
    num_experts_per_tok: InSpecs[Count]

    default_rope_theta = 150_000
    overflows_float16 = True

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        for key, value in (("swiglu_limit", CLAMP_LIMIT), ("swiglu_alpha", CLAMP_SLOPE)):
            if raw.get(key, value) != value:
                raise StartupError(f"{path} has {key} {raw[key]!r}; only {value} is supported")
        if "rope_type" not in raw["rope_parameters"]:  # transformers would then assume YaRN, or not, by the keys' form
            raise StartupError(f"{path} has no rope_scaling, which gpt-oss needs; give it in --hf-overrides")
        return super().read(raw, path)

    def sliding_layers(self) -> Sequence[int]:
        return read_sliding_layers(self.layer_types, self.num_hidden_layers, lambda layer: layer % 2 == 0)

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        mixture = Mixture(*sizes, renormalize=True, interleaved=True, transposed=True)
        return [FeedForwardSpec(mixture=mixture, gate="clamped")] * self.num_hidden_layers

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        norm, bias = build.norm(f"{name}.input_layernorm"), self.attention_bias
        attention = Attention(build, f"{name}.self_attn", index, norm, qkv_bias=bias, output_bias=bias, sinks=True)
        norm = build.norm(f"{name}.post_attention_layernorm")
        router = Router(build.router(f"{name}.mlp.router", self.num_local_experts, norm, bias=True), Weighing(True))
        return Layer(attention, MixtureOfExperts(build, f"{name}.mlp", index, norm, router=router, bias=True))


ARCHITECTURES = {"GptOssForCausalLM": GptOss.read}
