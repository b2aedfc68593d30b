"""Adds a model's tower to a rank's executor. Each rank of the first stage has all of it, and encodes every image."""

import torch

from monoserve.core.capacity import Capacity
from monoserve.core.errors import StartupError
from monoserve.device.memory import Arena
from monoserve.models.config import ModelConfig
from monoserve.models.share import Share
from monoserve.models.vision import Tower
from monoserve.models.weights import Weights
from monoserve.runner.encoder import ImageEncoder
from monoserve.runner.model_runner import ModelRunner
from monoserve.runner.step_time import Rates
from monoserve.scheduler.encodes import TowerTraits

_BATCH_TOKENS = 1024  # a batch has room for images of so many tokens, even if each is smaller
_SPEED = 0.85  # of a tower's arithmetic, beside that of the decoder's wider products


def declare_tower(config: ModelConfig, weights: Weights, share: Share) -> Tower | None:
    """Returns None unless this rank runs a tower."""
    if not (vision := config.vision):
        return None
    if share.is_first and (layers := len(share.layers(config.num_layers))) < vision.tower.outputs:
        raise StartupError(
            f"images enter the first {vision.tower.outputs} layers, and the first stage has only {layers}; lower "
            "--pipeline-parallel-size, or add --language-model-only"
        )
    with weights.only_if(share.is_first):
        tower = vision.tower.build(weights, vision.processor.mean, vision.processor.std)
    return tower if share.is_first else None


def longest_unbroken(config: ModelConfig) -> int:
    """Returns `Capacity.max_unbroken`."""
    is_whole = any(spec.sees_images_whole for spec in config.attention)
    return config.vision.processor.largest.num_tokens if config.vision and is_whole else 0


def build_encoder(
    config: ModelConfig, tower: Tower, model: ModelRunner, capacity: Capacity, arena: Arena
) -> ImageEncoder:
    """Its buffers hold the largest image that fits the context."""
    assert config.vision and capacity.fixed
    largest = config.vision.processor.largest
    tokens = max(min(largest.num_tokens, capacity.max_model_len), min(capacity.max_num_batched_tokens, _BATCH_TOKENS))
    max_pixels = largest.num_pixels * tokens // largest.num_tokens
    return ImageEncoder(tower, max_pixels, model.image_pages, capacity.fixed.tokens_per_page, arena)


def tower_traits(config: ModelConfig, encoder: ImageEncoder | None, device: torch.device) -> TowerTraits | None:
    if not (config.vision and encoder):
        return None
    spec, limits, rate = config.vision.tower, encoder.limits, _SPEED * Rates.of(device).flops
    return TowerTraits(
        limits,
        seconds=lambda shape: spec.flops(shape) / rate,
        takes=lambda shape: spec.takes(shape) and shape.num_pixels <= limits.max_pixels,
    )
