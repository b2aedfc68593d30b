"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from monoserve.models.variant import RawConfig, Variant


def variant(config: RawConfig) -> Variant:
    return Variant(qkv_bias=True, window=window(config))


def window(config: RawConfig) -> int | None:
    if config.get("layer_types"):
        any_layer_slides = "sliding_attention" in config["layer_types"]
    else:
        any_layer_slides = config.get("max_window_layers", 28) < config["num_hidden_layers"]
    return config.get("sliding_window", 4096) if config.get("use_sliding_window") and any_layer_slides else None
