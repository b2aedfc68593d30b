"""Builds a model of any size without memory, and matches transformers' tensors to it."""

from pathlib import Path

import torch
import transformers

from monoserve.device.offload import Offload
from monoserve.models.matching import match_stored
from monoserve.models.names import HEAD
from monoserve.models.registry import build_model, parse_config
from monoserve.models.shards import Stored
from monoserve.models.weights import Weights


class _MetaArena:
    device = torch.device("meta")

    def empty(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device=self.device)


def tensor_shapes(raw):
    """Returns the shape of each tensor in transformers' model for this config.json, with any encoders."""
    with torch.device("meta"):
        model = getattr(transformers, raw["architectures"][0])(transformers.AutoConfig.for_model(**raw))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def assert_every_tensor_has_its_place(raw, shapes=None):
    """Checks the tensors as start-up would: none may be missing, left over or of another shape. Returns our config."""
    config, arena = parse_config(raw, {}, Path("config.json")), _MetaArena()
    weights = Weights(config, arena, Offload(arena.device, 0), torch.bfloat16, None, torch.bfloat16)
    build_model(config, weights)
    shards = {name: Stored(Path(), 0, "BF16", shape) for name, shape in (shapes or tensor_shapes(raw)).items()}
    if config.tied:  # a second copy would be compared by its values
        shards.pop(HEAD, None)
    match_stored(weights, shards, whole=True)
    return config
