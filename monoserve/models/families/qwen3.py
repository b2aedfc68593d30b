"""Qwen3: Qwen2's sliding window, and an RMS norm on each head's queries and keys before rope."""

from monoserve.core.settings import Count
from monoserve.models.decoder import Layer
from monoserve.models.families.qwen2 import Qwen2
from monoserve.models.layers import MLP, Attention, declare_qk_norm
from monoserve.models.linear import Builder


class Qwen3(Qwen2, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention(self, build: Builder, name: str, index: int) -> Attention:
        norm, bias = build.norm(f"{name}.input_layernorm"), self.attention_bias
        qk_norm = declare_qk_norm(build, f"{name}.self_attn", index)
        return Attention(build, f"{name}.self_attn", index, norm, qkv_bias=bias, output_bias=bias, qk_norm=qk_norm)

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        attention = self.attention(build, name, index)
        return Layer(attention, MLP(build, f"{name}.mlp", index, build.norm(f"{name}.post_attention_layernorm")))


ARCHITECTURES = {"Qwen3ForCausalLM": Qwen3.read}
