"""Mistral: Llama without biases, and with a sliding window, in all layers or in those that `layer_types` says."""

from monoserve.models.variant import Architecture, RawConfig, Variant, sliding_layers


def variant(config: RawConfig) -> Variant:
    window = config.get("sliding_window")
    return Variant(window=window, sliding_layers=sliding_layers(config, lambda layer: True) if window else ())


ARCHITECTURE = Architecture(variant, {"sliding_window": 4096})
