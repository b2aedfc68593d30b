"""Llama 4's decoder. Most layers have rope and attend within chunks. The others have no rope, and see everything.

A layer with experts computes shared_expert(h) + the sum of expert(sigmoid(logit) * h) over the chosen experts.
"""

from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve.models.decoder import Layer
from monoserve.models.families.ministral import QueryScaledAttention
from monoserve.models.family import Family, InSpecs
from monoserve.models.feed_forward import FeedForwardSpec, Mixture
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.layers import MLP, Attention, MixtureWithSharedExpert, Router
from monoserve.models.linear import Builder
from monoserve.models.raw_config import RawConfig
from monoserve.models.rope import Rope
from monoserve_kernels.attention.rope import QKNorm
from monoserve_kernels.experts.routing import Weighing


class Llama4(Family, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    num_key_value_heads: Count | None = 8
    layer_types: list[Literal["chunked_attention", "full_attention"]] | None = None
    attention_chunk_size: InSpecs[Count | None] = 8192
    no_rope_layers: InSpecs[list[bool | int] | None] = None  # despite its name, 1 for a layer that has rope
    no_rope_layer_interval: InSpecs[Count] = 4
    attention_bias: bool = False
    use_qk_norm: bool = True
    attn_temperature_tuning: bool = True
    attn_scale: float = 0.1
    floor_scale: Count = 8192
    intermediate_size_mlp: InSpecs[Count] = 16384
    num_local_experts: InSpecs[Count] = 16
    num_experts_per_tok: InSpecs[Count] = 1
    moe_layers: InSpecs[list[int] | None] = None
    interleave_moe_layer_step: InSpecs[Count] = 1

    default_rope_theta = 500_000

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        if isinstance(tuning := raw.get("attn_temperature_tuning"), int):  # older configs give a number
            raw = raw | {"attn_temperature_tuning": bool(tuning)}
        family = super().read(raw, path)
        for key in ("no_rope_layers", "layer_types"):
            if 0 < len(raw.get(key) or ()) < family.num_hidden_layers:
                raise StartupError(f"the {key} of {path} must have an entry for each layer")
        if "chunked_attention" in (family.layer_types or ()) and not family.attention_chunk_size:
            raise StartupError(f"the layer_types of {path} have chunked_attention, which needs an attention_chunk_size")
        return family

    def attention_specs(self, rope: Rope) -> list[AttentionSpec]:
        specs, every = [], self.no_rope_layer_interval
        for layer, spec in enumerate(super().attention_specs(rope)):
            rotates = bool(self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % every)
            is_local = self.layer_types[layer] == "chunked_attention" if self.layer_types else rotates
            window = self.attention_chunk_size if is_local else None
            specs.append(replace(spec, window=window, chunked=bool(window), rotates=rotates, adjacent_pairs=rotates))
        return specs

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        mixture = Mixture(*sizes, renormalize=False, module="feed_forward", transposed=True)
        sparse, dense = FeedForwardSpec(self.intermediate_size, mixture), FeedForwardSpec(self.intermediate_size_mlp)
        layers, every = range(self.num_hidden_layers), self.interleave_moe_layer_step
        with_experts = layers[every - 1 :: every] if self.moe_layers is None else self.moe_layers
        return [sparse if layer in with_experts else dense for layer in layers]

    def attention(self, build: Builder, name: str, index: int) -> Attention:
        spec, bias, qk_norm = build.config.attention[index], self.attention_bias, None
        if self.attn_temperature_tuning and not spec.rotates:
            return QueryScaledAttention(build, name, index, self.attn_scale, self.floor_scale, first=1, bias=bias)
        if self.use_qk_norm and spec.rotates:
            # The model normalises after rope, and the kernels before it. Rope keeps lengths, but for its amplitude.
            gain = 1 / spec.rope.amplitude()
            qk_norm = QKNorm(None, None, self.rms_norm_eps * gain**2, gain)
        norm = build.norm(f"{name}.input_layernorm")
        return Attention(build, f"{name}.self_attn", index, norm, qkv_bias=bias, output_bias=bias, qk_norm=qk_norm)

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        attention, block = self.attention(build, name, index), f"{name}.feed_forward"
        norm = build.norm(f"{name}.post_attention_layernorm")
        if not build.config.feed_forward[index].mixture:
            return Layer(attention, MLP(build, block, index, norm))
        router = Router(build.router(f"{block}.router", self.num_local_experts, norm), Weighing(False, on_inputs=True))
        return Layer(attention, MixtureWithSharedExpert(build, block, index, norm, router=router, gated=False))


ARCHITECTURES = {"Llama4ForCausalLM": Llama4.read, "Llama4ForConditionalGeneration": Llama4.read}
