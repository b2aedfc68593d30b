"""A model's weights, by their names in the checkpoint."""

from collections.abc import Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.device.memory import Arena
from monoserve.models.shards import DTYPES, Stored

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"


class Weights:
    def __init__(self, arena: Arena, dtype: torch.dtype) -> None:
        self._arena = arena
        self._dtype = dtype
        self._by_name: dict[str, Tensor] = {}

    def declare(self, rows: Mapping[str, int], *columns: int) -> Tensor:
        """One tensor that stacks the named tensors of the checkpoint, each with its number of rows."""
        stacked = self._arena.empty((sum(rows.values()), *columns), self._dtype)
        self._by_name |= zip(rows, stacked.split(list(rows.values())), strict=True)
        return stacked

    def match(self, index: Mapping[str, Stored]) -> list[tuple[Stored, Tensor]]:
        """Pairs each weight with its place in a checkpoint, which must fit the model exactly."""
        self._check_names(set(index))
        for name, weight in self._by_name.items():
            stored = index[name]
            if stored.shape != weight.shape or stored.dtype not in DTYPES:
                raise StartupError(
                    f"{name} is {stored.dtype} {list(stored.shape)} in the checkpoint, but config.json "
                    f"calls for {list(weight.shape)} in bfloat16, float16 or float32"
                )
        if HEAD in index and HEAD not in self._by_name:
            head, embedding = (safe_open(index[name].path, "pt").get_tensor(name) for name in (HEAD, EMBEDDING))
            if not torch.equal(head, embedding):
                raise StartupError(
                    f"config.json ties {HEAD} to the embedding, but the checkpoint's differs from it; to use "
                    "the checkpoint's, add --hf-overrides.tie_word_embeddings=false"
                )
        return [(index[name], weight) for name, weight in self._by_name.items()]

    def randomize(self, seed: int) -> None:
        generator = torch.Generator(next(iter(self._by_name.values())).device).manual_seed(seed % 2**64)
        for name, weight in self._by_name.items():
            weight.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.02, generator=generator)

    def _check_names(self, stored: set[str]) -> None:
        # Some checkpoints also store rotary frequencies, and a tied output head a second time.
        extra = {name for name in stored - {*self._by_name, HEAD} if not name.endswith(".inv_freq")}
        for names, problem in ((self._by_name.keys() - stored, "lacks"), (extra, "has no place in the model for")):
            if names:
                listed = ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
                raise StartupError(
                    f"the checkpoint {problem} {listed}; check that config.json belongs to these weights"
                )
