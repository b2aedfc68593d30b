"""Qwen2 and Qwen2.5: biases on queries, keys and values, and perhaps a sliding window in the later layers."""

from monoserve.models.variant import Architecture, RawConfig, Variant, convert, sliding_layers


def variant(config: RawConfig) -> Variant:
    if not (config.get("use_sliding_window") and (window := config.get("sliding_window", 4096))):
        return Variant(qkv_bias=True)
    first = convert(config.get("max_window_layers", 28), int, "max_window_layers is not usable")
    return Variant(qkv_bias=True, window=window, sliding_layers=sliding_layers(config, lambda layer: layer >= first))


ARCHITECTURE = Architecture(variant, {})
