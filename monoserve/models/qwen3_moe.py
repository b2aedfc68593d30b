"""Qwen3-MoE: Qwen3 with experts. If it has a sliding window, that is in every layer."""

from dataclasses import replace

import msgspec

from monoserve.core.settings import Count
from monoserve.models import qwen3
from monoserve.models.variant import Architecture, Mixture, RawConfig, Variant, convert


class _Fields(msgspec.Struct):
    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


def variant(config: RawConfig) -> Variant:
    newer = {"num_experts": config["num_local_experts"]} if "num_local_experts" in config else {}
    fields = convert(newer | config, _Fields)
    every, dense = fields.decoder_sparse_step, fields.mlp_only_layers or ()
    mixture = Mixture(
        experts=fields.num_experts,
        top_k=fields.num_experts_per_tok,
        inner_size=fields.moe_intermediate_size,
        renormalize=fields.norm_topk_prob,
        layers=tuple(layer for layer in range(every - 1, config["num_hidden_layers"], every) if layer not in dense),
    )
    plain = qwen3.variant(config | {"max_window_layers": 0, "layer_types": None})
    return replace(plain, mixture=mixture if mixture.layers else None)


ARCHITECTURE = Architecture(variant, {})
