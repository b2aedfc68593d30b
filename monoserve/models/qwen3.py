"""Qwen3: each head's queries and keys are normalised before they are rotated."""

from dataclasses import replace

from monoserve.models import qwen2
from monoserve.models.variant import Architecture, RawConfig, Variant


def variant(config: RawConfig) -> Variant:
    bias = bool(config.get("attention_bias"))
    return replace(qwen2.variant(config), qkv_bias=bias, output_bias=bias, qk_norm=True)


ARCHITECTURE = Architecture(variant, {"head_dim": 128})
