"""Decides whether a checkpoint is served with images. A fault in its tower leaves its text model served."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from monoserve.core.errors import StartupError
from monoserve.core.settings import Settings
from monoserve.device.memory import Arena
from monoserve.device.offload import Offload
from monoserve.media.processor import UnusableOptions, read_processor
from monoserve.models.checkpoint import PROCESSOR_FILES, Checkpoint
from monoserve.models.config import ModelConfig, Vision, check_same_tower
from monoserve.models.matching import match_stored
from monoserve.models.names import is_in_tower
from monoserve.models.raw_config import RawConfig, apply_nested_overrides, read_raw_config
from monoserve.models.shards import Stored, index_shards
from monoserve.models.vision import TowerSpec, read_tower
from monoserve.models.weights import Weights

log = logging.getLogger(__name__)


def with_vision(config: ModelConfig, checkpoint: Checkpoint, settings: Settings) -> ModelConfig:
    """Returns the served model's config with its `vision`, or else with the reason in `why_no_images`.

    Only the tensors' headers show whether a tower can be read, so this fetches the files that hold them.
    """
    raw = apply_nested_overrides(read_raw_config(checkpoint.folder), settings.model.hf_overrides)
    if not raw.get("vision_config"):
        return config
    if not settings.images.max_images:
        flag = "--language-model-only" if settings.images.language_model_only else "a --limit-mm-per-prompt of 0"
        return replace(config, why_no_images=f"the server was started with {flag}")
    is_dummy = settings.model.load_format == "dummy"
    try:
        vision = _read_vision(config, raw, checkpoint.folder, settings, is_dummy)
    except UnusableOptions:
        raise
    except StartupError as error:
        return _without_vision(config, error)
    if not is_dummy:
        shards = index_shards(checkpoint.weight_files(is_in_tower))  # a failure here is no fault of the tower's
        try:
            _check_tensors(config, vision, shards)
        except StartupError as error:
            return _without_vision(config, error)
    return replace(config, vision=vision, why_no_images="")


def check_tower_of_update(served: ModelConfig, folder: Path, overrides: RawConfig) -> None:
    """Refuses a checkpoint whose tower's weights may fit, but are meant for other arithmetic."""
    assert served.vision
    raw = apply_nested_overrides(read_raw_config(folder), overrides)
    check_same_tower(served.vision.tower, _read_tower(served, raw, folder))


def _without_vision(config: ModelConfig, error: StartupError) -> ModelConfig:
    log.warning("Only text is served, because %s", error)
    return replace(config, why_no_images=str(error))


def _read_vision(config: ModelConfig, raw: RawConfig, folder: Path, settings: Settings, is_dummy: bool) -> Vision:
    tower, options = _read_tower(config, raw, folder), settings.images.mm_processor_kwargs
    for spec in config.attention:
        spec.rope.image_pairs()  # it refuses an M-RoPE that only text can do without
    processor = read_processor(folder, raw, options, needs_file=not is_dummy)
    if not processor:
        raise StartupError(f"the checkpoint has no image processor's settings, in {' or '.join(PROCESSOR_FILES)}")
    return Vision(tower, processor)


def _read_tower(config: ModelConfig, raw: RawConfig, folder: Path) -> TowerSpec:
    decoder = {"architectures": [config.architecture], "text_config": {"hidden_size": config.hidden_size}}
    if not (tower := read_tower(raw | decoder, folder / "config.json")):
        raise StartupError(f"monoserve has no tower for this {config.architecture}")
    return tower


def _check_tensors(config: ModelConfig, vision: Vision, shards: Mapping[str, Stored]) -> None:
    if not (own := {name: stored for name, stored in shards.items() if is_in_tower(name)}):
        raise StartupError("the checkpoint has no tensors for its tower")
    cpu = torch.device("cpu")
    weights = Weights(config, Arena(cpu), Offload(cpu, 0), torch.float32, config.quantization, torch.float32)
    with weights.only_if(False):
        vision.tower.build(weights, vision.processor.mean, vision.processor.std)
    match_stored(weights, own, whole=True)
