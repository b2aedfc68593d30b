"""Llama 2 and 3, and SmolLM2."""

from monoserve.models.variant import Architecture, RawConfig, Variant


def variant(config: RawConfig) -> Variant:
    attention_bias = bool(config.get("attention_bias"))
    return Variant(qkv_bias=attention_bias, output_bias=attention_bias, mlp_bias=bool(config.get("mlp_bias")))


ARCHITECTURE = Architecture(variant, {})
