"""Gemma 3's text model: most layers slide, each block has a norm on both sides, and norms multiply by 1 + weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import torch
from msgspec import Struct
from torch import Tensor

from monoserve.core.settings import Count
from monoserve.models.context import Context, Rows
from monoserve.models.decoder import Decoder, Layer
from monoserve.models.family import Family, InSpecs, read_sliding_layers
from monoserve.models.feed_forward import FeedForwardSpec
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.layers import MLP, Attention, Embedding, LMHead, declare_qk_norm
from monoserve.models.linear import Builder
from monoserve.models.raw_config import RawConfig, convert
from monoserve.models.rope import Positive, Rope
from monoserve_kernels.products.norm import rms_norm
from monoserve_kernels.products.projection import Norm


@dataclass
class Gemma3Layer(Layer):
    """x += norm(attention(norm(x))), and then x += norm(mlp(norm(x)))."""

    after_attention: Norm
    after_mlp: Norm

    def finish(self, attended: Tensor, rows: Rows, context: Context) -> None:
        branch = context.branch[: len(attended)]
        self.attention.output(attended, rows, context, out=branch)
        rms_norm(branch, self.after_attention, rows.residual, added=True)
        self.mlp.output(rows, context, out=branch)
        rms_norm(branch, self.after_mlp, rows.residual, added=True)


def embedding_scale(build: Builder, width: int) -> float:
    """Returns the root of an embedding's width, rounded to the model's dtype as it was in training."""
    return float(torch.tensor(width**0.5, dtype=build.weights.dtype))


class _Fixed(Struct):
    """The keys that have these values in every generative release of Gemma 3. Other values are refused."""

    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is for embedding models")


class Gemma3(Family, frozen=True, kw_only=True):
    # The multimodal checkpoints list only the values that differ from these.
    vocab_size: Count = 262208
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    sliding_window: Count = 4096
    sliding_window_pattern: InSpecs[Count] = 6
    query_pre_attn_scalar: InSpecs[Positive] = 256
    rope_local_base_freq: InSpecs[Positive] = 1e4
    attention_bias: bool = False

    default_rope_theta = 1e6
    overflows_float16 = True

    @classmethod
    def read(cls, raw: RawConfig, path: Path) -> Self:
        convert(raw, _Fixed, "this kind of Gemma 3 is not supported")
        return super().read(raw, path)

    def sliding_layers(self) -> Sequence[int]:
        every = self.sliding_window_pattern
        return read_sliding_layers(self.layer_types, self.num_hidden_layers, lambda layer: (layer + 1) % every != 0)

    def attention_specs(self, rope: Rope) -> list[AttentionSpec]:
        local = Rope("default", self.rope_local_base_freq, self.max_position_embeddings)  # never scaled
        scale, specs = self.query_pre_attn_scalar**-0.5, super().attention_specs(rope)
        return [replace(it, scale=scale, rope=local if it.window else rope, sees_images_whole=True) for it in specs]

    def feed_forward_specs(self) -> list[FeedForwardSpec]:
        return [FeedForwardSpec(self.intermediate_size, gate="gelu")] * self.num_hidden_layers

    def max_positions(self, rope: Rope) -> int:
        return self.max_position_embeddings  # which already counts the rope's scaling

    def model(self, build: Builder) -> Decoder:
        embedding, layers = Embedding(build, embedding_scale(build, self.hidden_size)), self.layers(build)
        return Decoder(embedding, layers, LMHead(build, embedding, build.norm("model.norm", offset=1.0)), build.linears)

    def layer(self, build: Builder, name: str, index: int) -> Layer:
        norm = partial(build.norm, offset=1.0)
        attention = Attention(
            build,
            f"{name}.self_attn",
            index,
            norm(f"{name}.input_layernorm"),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=declare_qk_norm(build, f"{name}.self_attn", index, offset=1.0),
            added=False,
        )
        mlp = MLP(build, f"{name}.mlp", index, norm(f"{name}.pre_feedforward_layernorm"), added=False)
        after_attention = norm(f"{name}.post_attention_layernorm")
        return Gemma3Layer(attention, mlp, after_attention, after_mlp=norm(f"{name}.post_feedforward_layernorm"))


ARCHITECTURES = {"Gemma3ForCausalLM": Gemma3.read, "Gemma3ForConditionalGeneration": Gemma3.read}
