"""Mistral: Llama without biases, and with a sliding window unless the config sets it to null."""

from monoserve.models.variant import Architecture, RawConfig, Variant


def variant(config: RawConfig) -> Variant:
    window = config.get("sliding_window")
    return Variant(window=window, sliding_layers=tuple(range(config["num_hidden_layers"])) if window else ())


ARCHITECTURE = Architecture(variant, {"sliding_window": 4096})
