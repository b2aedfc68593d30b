"""Gemma 3, without its images: most layers slide, and there is a norm on each side of attention and of the MLP."""

from typing import Literal

import msgspec

from monoserve.core.settings import Count
from monoserve.models.rope import Positive
from monoserve.models.variant import Architecture, RawConfig, Variant, convert, sliding_layers


class _Fields(msgspec.Struct):
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    rope_local_base_freq: Positive = 1e4
    attention_bias: bool = False
    # No release of Gemma 3 for generating has these.
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    def __post_init__(self) -> None:
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention is for embedding models")


def variant(config: RawConfig) -> Variant:
    fields = convert(config, _Fields, "this kind of Gemma 3 is not supported")
    return Variant(
        qkv_bias=fields.attention_bias,
        output_bias=fields.attention_bias,
        qk_norm=True,
        gate="gelu",
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config["hidden_size"] ** 0.5,
        attention_scale=fields.query_pre_attn_scalar**-0.5,
        window=fields.sliding_window,
        sliding_layers=sliding_layers(config, lambda layer: (layer + 1) % fields.sliding_window_pattern != 0),
        sliding_rope_theta=fields.rope_local_base_freq,
        length_is_scaled=True,
        overflows_float16=True,
    )


# The checkpoints that have images list only what differs from these.
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
ARCHITECTURE = Architecture(variant, _DEFAULTS)
