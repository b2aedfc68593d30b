"""Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional sliding window in the later layers."""

from collections.abc import Sequence

from monoserve.models.decoder import Layer
from monoserve.models.family import Family, InSpecs, Window, read_sliding_layers
from monoserve.models.layers import MLP, Attention
from monoserve.models.linear import Builder
from monoserve.models.raw_config import convert


class Qwen2(Family, frozen=True, kw_only=True):
    sliding_window: Window = 4096
    use_sliding_window: InSpecs[bool] = False
    max_window_layers: InSpecs[int | None] = 28  # despite its name, the first layer that slides

    def sliding_layers(self) -> Sequence[int]:
        if not (self.use_sliding_window and self.sliding_window):
            return ()
        first = convert(self.max_window_layers, int, "max_window_layers is not usable")
        return read_sliding_layers(self.layer_types, self.num_hidden_layers, lambda layer: layer >= first)

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        attention = Attention(build, f"{name}.self_attn", index, build.norm(f"{name}.input_layernorm"), qkv_bias=True)
        return Layer(attention, MLP(build, f"{name}.mlp", index, build.norm(f"{name}.post_attention_layernorm")))


ARCHITECTURES = {"Qwen2ForCausalLM": Qwen2.read}
