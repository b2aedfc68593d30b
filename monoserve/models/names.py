"""Maps the other names of weights to ours.

Ours are the names in a text model's published checkpoint. A tower's are those of its modules in transformers 5, without
the leading `model.`.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from monoserve.models.feed_forward import Mixture

HEAD_MODULE = "lm_head"
HEAD = f"{HEAD_MODULE}.weight"
EMBEDDING = "model.embed_tokens.weight"

# Tensors that are not weights: rotary frequencies, which config.json decides; static activation scales, since
# activations are scaled dynamically or not quantised at all; a packed weight's shape, which config.json gives; and the
# KV scales, which `KvScales` holds.
_NO_WEIGHTS = re.compile(
    r"\.(inv_freq|(activation|output|q|k|v|kv|prob|prob_output)_scale)$"
    r"|(\.|_proj_)(weight_shape|input(_global)?_scale)$|_proj_shape$"
)
_TOWER = re.compile(
    r"\b(vision_tower|vision_model|visual|vision_embedder|embed_vision|multi_modal_projector|connector)\..*"
)
_NEVER_SERVED = re.compile(r"\b(audio_tower|embed_audio|mtp)\.")
# The starts of a tower's names in published checkpoints, and ours for them. The last two are Gemma 4 12B's.
_TOWER_PREFIXES = {
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    "embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection.",
}
_BOUND = re.compile(r"\.(in|out)put_(min|max)$")
_UNUSED_IN_TOWER = re.compile(r"^vision_tower\.head\.|\.position_ids$")  # SigLIP's pooling head, and an old buffer
_KV_SCALE = re.compile(r"(.+\.self_attn)\.(?:(?:attn\.|[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)")
_PREFIXES = {
    "language_model.model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.": "",
}
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\.?\w*)")
# What may follow the name of a tensor of fused experts, and the last part of the name of each expert's share.
_ENDINGS = {"": "weight", ".weight": "weight"} | {
    f"{joint}{last}": f"weight_{last}"
    for joint in ("_", "_weight_", ".weight_")
    for last in ("packed", "zero_point", "scale", "scale_inv", "scale_2", "global_scale")
}
_INTERLEAVED_ENDINGS = {"": "weight", "_blocks": "weight_packed", "_scales": "weight_scale"}


class Fused(NamedTuple):
    module: str
    matrices: tuple[str, ...]  # that it holds of each expert
    ending: str  # of our names for its parts


def is_beside_text(name: str) -> bool:
    """Returns whether a tensor belongs to a tower, an audio encoder or an MTP head."""
    return is_in_tower(name) or bool(_NEVER_SERVED.search(name))


def is_in_tower(name: str) -> bool:
    """Returns whether a tensor belongs to the image encoder, or to the projector that follows it."""
    return bool(_TOWER.search(name))


def is_bound(name: str) -> bool:
    """Returns whether a tensor is a bound of a clipped linear layer: a single value, which may be infinite."""
    return bool(_BOUND.search(name))


def tower_names(given: str, declared: Collection[str]) -> list[str]:
    """Does what `our_names` does, for a tensor of the tower whose weights are `declared`."""
    found = _TOWER.search(given)
    assert found
    name = found[0]
    for theirs, ours in _TOWER_PREFIXES.items():
        if name.startswith(theirs) and f"{theirs}weight" not in declared:  # the other Gemma 4s keep that name
            name = ours + name.removeprefix(theirs)
    return [] if _NO_WEIGHTS.search(name) or _UNUSED_IN_TOWER.search(name) else [name]


def without_image_prefix(name: str) -> str:
    """Removes the prefix that a multimodal checkpoint gives to its text model."""
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None)
    return _PREFIXES[prefix] + name.removeprefix(prefix) if prefix else name


def our_names(given: str, mixture: Mixture | None) -> list[str]:
    """Returns our names for the parts of a tensor, in order. transformers fuses a layer's experts into one tensor."""
    if _NO_WEIGHTS.search(given) or is_beside_text(given):
        return []
    name = without_image_prefix(given)
    if not mixture:
        return [name]
    name = name.replace(".mlp.", f".{mixture.module}.")
    if not (fused := as_fused(name, mixture)):
        return [name]
    return [f"{fused.module}.{i}.{matrix}.{fused.ending}" for i in range(mixture.experts) for matrix in fused.matrices]


def kv_scale_names(given: str) -> list[str]:
    """Returns our names for the KV scales that a tensor holds, if any. A `kv_scale` serves both keys and values.

    compressed-tensors puts a scale on the attention module, ModelOpt on its projection, and vLLM on an inner `attn`.
    Older checkpoints call it the projection's `output_scale`.
    """
    found = None if is_beside_text(given) else _KV_SCALE.fullmatch(without_image_prefix(given))
    return [f"{found[1]}.{part}_scale" for part in found[2] or found[3]] if found else []


def spellings(module: str) -> set[str]:
    """Returns the names by which a quantisation config may refer to one of our modules."""
    if is_in_tower(name := f"{module}."):
        older = (theirs + name.removeprefix(ours) for theirs, ours in _TOWER_PREFIXES.items() if name.startswith(ours))
        return {f"{prefix}{each[:-1]}" for each in (name, *older) for prefix in ("", "model.")}
    inner = module.removeprefix("model.")
    in_transformers = module.replace(".block_sparse_moe.", ".mlp.")
    within = f"language_model.{module}", f"model.language_model.{inner}", f"model.text_model.{inner}"
    return {module, in_transformers, *within}


def as_fused(name: str, mixture: Mixture) -> Fused | None:
    """Returns what a tensor holds if it fuses the matrices of a layer's experts, and otherwise None."""
    found, endings = _FUSED.fullmatch(name), _INTERLEAVED_ENDINGS if mixture.interleaved else _ENDINGS
    if not found or found[3] not in endings:
        return None
    return Fused(found[1], mixture.matrices[:2] if found[2] == "gate_up" else mixture.matrices[2:], endings[found[3]])


def listed(names: Collection[str]) -> str:
    """Returns the first few of some names, for a message."""
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
