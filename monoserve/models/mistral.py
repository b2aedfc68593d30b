"""Mistral: Llama without biases, and with a sliding window unless the config sets it to null."""

from monoserve.models.variant import RawConfig, Variant


def variant(config: RawConfig) -> Variant:
    return Variant(window=config.get("sliding_window", 4096))
