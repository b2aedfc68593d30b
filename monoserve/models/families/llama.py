"""Llama 2 and 3, and SmolLM2."""

from monoserve.models.decoder import Layer
from monoserve.models.family import Family
from monoserve.models.layers import MLP, Attention
from monoserve.models.linear import Builder


class Llama(Family, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        norm, bias = build.norm(f"{name}.input_layernorm"), self.attention_bias
        attention = Attention(build, f"{name}.self_attn", index, norm, qkv_bias=bias, output_bias=bias)
        norm = build.norm(f"{name}.post_attention_layernorm")
        return Layer(attention, MLP(build, f"{name}.mlp", index, norm, bias=self.mlp_bias))


ARCHITECTURES = {"LlamaForCausalLM": Llama.read}
