"""Mistral: Llama without biases, and with a sliding window in all layers, or in those that `layer_types` names."""

from collections.abc import Sequence

from monoserve.models.decoder import Layer
from monoserve.models.family import Family, Window, read_sliding_layers
from monoserve.models.layers import MLP, Attention
from monoserve.models.linear import Builder


class Mistral(Family, frozen=True, kw_only=True):
    sliding_window: Window = 4096

    def sliding_layers(self) -> Sequence[int]:
        if not self.sliding_window:
            return ()
        return read_sliding_layers(self.layer_types, self.num_hidden_layers, lambda layer: True)

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        attention = Attention(build, f"{name}.self_attn", index, build.norm(f"{name}.input_layernorm"))
        return Layer(attention, MLP(build, f"{name}.mlp", index, build.norm(f"{name}.post_attention_layernorm")))


ARCHITECTURES = {"MistralForCausalLM": Mistral.read}
