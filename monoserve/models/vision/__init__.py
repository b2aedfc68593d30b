"""The towers, which turn an image's pixels into embeddings for the decoder."""

from pathlib import Path
from typing import Any

from monoserve.models.raw_config import RawConfig, convert
from monoserve.models.vision.gemma4 import Gemma4, Gemma4Unified
from monoserve.models.vision.llama4 import Llama4
from monoserve.models.vision.qwen3_vl import Qwen3VL, Qwen35
from monoserve.models.vision.siglip import Gemma3, Idefics3
from monoserve.models.vision.tower import Tower, TowerSpec

__all__ = ["Tower", "TowerSpec", "read_tower"]

_TOWERS: dict[str, type[TowerSpec]] = {
    "Gemma3ForConditionalGeneration": Gemma3,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Gemma4UnifiedForConditionalGeneration": Gemma4Unified,
    "Idefics3ForConditionalGeneration": Idefics3,
    "Llama4ForConditionalGeneration": Llama4,
    "Qwen3VLForConditionalGeneration": Qwen3VL,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VL,
    "Qwen3_5ForConditionalGeneration": Qwen35,
    "Qwen3_5MoeForConditionalGeneration": Qwen35,
    "SmolVLMForConditionalGeneration": Idefics3,
}


def read_tower(raw: RawConfig, path: Path) -> TowerSpec | None:
    """Reads the whole of a config.json. Returns None unless it has a tower that monoserve serves."""
    problem = f"the vision_config of {path} is not supported"
    named = convert(raw.get("architectures") or [""], list[str], problem)
    if named[0] not in _TOWERS or raw.get("vision_config") is None:
        return None
    own, text = (convert(raw.get(key) or {}, dict[str, Any], problem) for key in ("vision_config", "text_config"))
    outer = {key: raw.get(key) for key in ("scale_factor", "mm_tokens_per_image")}
    given = own | outer | {"text_width": text.get("hidden_size")}
    return convert({key: value for key, value in given.items() if value is not None}, _TOWERS[named[0]], problem)
