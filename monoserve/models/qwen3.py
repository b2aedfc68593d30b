"""Qwen3: each head's queries and keys are normalised before they are rotated."""

from monoserve.models import qwen2
from monoserve.models.variant import RawConfig, Variant


def variant(config: RawConfig) -> Variant:
    bias = bool(config.get("attention_bias"))
    return Variant(qkv_bias=bias, output_bias=bias, qk_norm=True, window=qwen2.window(config), head_size=128)
