"""A model's weights, by their names in the checkpoint."""

import hashlib
from collections.abc import Collection, Iterable, Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.device.memory import Arena
from monoserve.models.shards import DTYPES, Stored

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
_CURE = "check that config.json belongs to these weights"


class Weights:
    def __init__(self, arena: Arena, dtype: torch.dtype) -> None:
        self._arena = arena
        self._dtype = dtype
        self.by_name: dict[str, Tensor] = {}

    def declare(self, rows: Mapping[str, int], *columns: int) -> Tensor:
        """One tensor that stacks the named tensors of the checkpoint, each with its number of rows."""
        stacked = self._arena.empty((sum(rows.values()), *columns), self._dtype)
        self.by_name |= zip(rows, stacked.split(list(rows.values())), strict=True)
        return stacked

    def checksum(self, name: str) -> bytes:
        """Of the sums of each row and each column, so that a reordering shows. It is the same on any device."""
        rows = torch.atleast_2d(self.by_name[name])
        words = rows.view(torch.int64 if rows.shape[1] * rows.itemsize % 8 == 0 else torch.int16)
        sums = torch.cat([words.sum(dim, dtype=words.dtype) for dim in (0, 1)])  # these wrap around, and need no copy
        return hashlib.sha256(sums.cpu().numpy().tobytes()).digest()

    def match(self, index: Mapping[str, Stored], *, whole: bool) -> dict[str, Stored]:
        """Each weight's place in a checkpoint, all of which must fit. Unless `whole`, weights may be left out."""
        if whole and (lacking := self.by_name.keys() - index.keys()):
            raise StartupError(f"the checkpoint lacks {_list(lacking)}; {_CURE}")
        if extra := [name for name in index if (weight := self._resolve(name)) and weight not in self.by_name]:
            raise StartupError(f"the checkpoint has no place in the model for {_list(extra)}; {_CURE}")
        found = {self._resolve(given): stored for given, stored in index.items()}
        places = {name: index.get(name, found[name]) for name in self.by_name if name in found}
        for name, stored in places.items():
            self._check_shape(name, stored.dtype, stored.shape, stored.dtype in DTYPES)
        if HEAD in index and EMBEDDING in index and HEAD not in self.by_name:
            self.check_repeat(EMBEDDING, *(safe_open(index[n].path, "pt").get_tensor(n) for n in (HEAD, EMBEDDING)))
        if not places:
            raise StartupError("the update holds no weights")
        return places

    def check_all(self, pairs: Iterable[object]) -> None:
        seen: dict[str, Tensor] = {}
        for pair in pairs:
            name, tensor = self.check_pair(pair)
            if name and seen.setdefault(name, tensor) is not tensor:
                self.check_repeat(name, seen[name], tensor)

    def check_pair(self, pair: object) -> tuple[str | None, Tensor]:
        """The weight that it is for, or None if it is to be passed over; and its tensor."""
        given, tensor = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
        if not isinstance(given, str) or not isinstance(tensor, Tensor):
            raise StartupError("weights are a dict of names to tensors, or pairs of a name and a tensor")
        if name := self._resolve(given):
            if name not in self.by_name:
                raise StartupError(f"the model has no weight {name}; names are those of its checkpoint")
            if tensor.is_meta or type(tensor).__name__ == "DTensor":
                raise StartupError(f"{given} is sharded or has no data; gather it first, as with full_tensor()")
            self._check_shape(name, str(tensor.dtype), tensor.shape, tensor.dtype in DTYPES.values())
        return name, tensor

    def check_repeat(self, name: str, first: Tensor, second: Tensor) -> None:
        if torch.equal(first, second.to(first)):
            return
        if name == EMBEDDING and HEAD not in self.by_name:
            raise StartupError(
                f"config.json ties {HEAD} to the embedding, but the checkpoint's differs from it; to use "
                "the checkpoint's, add --hf-overrides.tie_word_embeddings=false"
            )
        raise StartupError(f"{name} is given twice, with different values")

    def randomize(self, seed: int) -> None:
        generator = torch.Generator(next(iter(self.by_name.values())).device).manual_seed(seed % 2**64)
        for name, weight in self.by_name.items():
            weight.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.02, generator=generator)

    def _resolve(self, name: str) -> str | None:
        # Some checkpoints also store rotary frequencies, and a tied output head a second time.
        if name.endswith(".inv_freq"):
            return None
        return EMBEDDING if name == HEAD and HEAD not in self.by_name else name

    def _check_shape(self, name: str, dtype: str, shape: tuple[int, ...], is_readable: bool) -> None:
        if shape != (wanted := self.by_name[name].shape) or not is_readable:
            raise StartupError(
                f"{name} is {dtype} {list(shape)} in the checkpoint, but config.json "
                f"calls for {list(wanted)} in bfloat16, float16 or float32"
            )


def _list(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
