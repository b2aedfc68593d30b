"""Mixtral: Mistral with experts in every layer. If it has a sliding window, that too is in every layer."""

from dataclasses import replace

import msgspec

from monoserve.core.settings import Count
from monoserve.models import mistral
from monoserve.models.variant import Architecture, Mixture, RawConfig, Variant, convert


class _Fields(msgspec.Struct):
    num_local_experts: Count
    num_experts_per_tok: Count


def variant(config: RawConfig) -> Variant:
    fields = convert(config, _Fields)
    mixture = Mixture(
        experts=fields.num_local_experts,
        top_k=fields.num_experts_per_tok,
        inner_size=config["intermediate_size"],
        renormalize=True,
        layers=tuple(range(config["num_hidden_layers"])),
        module="block_sparse_moe",
        matrices=("w1", "w3", "w2"),
    )
    return replace(mistral.variant(config | {"layer_types": None}), mixture=mixture)


ARCHITECTURE = Architecture(variant, {"rope_theta": 1e6})
