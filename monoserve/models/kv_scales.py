"""The scales of an FP8 KV cache. Keys and values are divided by them before they are stored, so as to fit its range."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.device.memory import Arena
from monoserve.models.codecs.plain import FLOATS
from monoserve.models.names import kv_scale_names
from monoserve.models.shards import Stored
from monoserve.models.side import Side

NamedScales = list[tuple[str, Tensor]]  # each is float32 on the host, with a value for each KV head


class KvScales:
    """Holds the scales on the device, where kernels read them, so that CUDA graphs stay valid after an update.

    The host keeps a copy, because a trainer sends no scales with its weights and a level 2 sleep drops the device's.
    """

    def __init__(self, arena: Arena, is_fp8: bool) -> None:
        self.by_name: dict[str, Tensor] = {}  # the host's copy, which stays empty unless the KV cache is FP8
        self._on_device: dict[str, tuple[Tensor, Side]] = {}
        self._unused: set[str] = set()
        self._arena, self._is_fp8 = arena, is_fp8

    def declare(self, attention: str, kv_heads: Side) -> Tensor | None:
        """Allocates the scales of one attention module, as [K/V, the KV heads that this rank holds]."""
        if not self._is_fp8:
            return None
        scales = self._arena.empty((2, max(kv_heads.held, 1)), torch.float32)
        for name, row in zip(kv_scale_names(f"{attention}.kv_scale"), scales, strict=True):
            self._on_device[name], self.by_name[name] = (row, kv_heads), torch.ones(kv_heads.size, dtype=torch.float32)
        return scales

    def pass_over(self, attention: str) -> None:
        """Ignores any scales of an attention module that stores no KV."""
        self._unused.update(kv_scale_names(f"{attention}.kv_scale"))

    def names_of(self, given: str) -> list[str]:
        """Returns the names of the scales that a tensor of this name sets."""
        return [name for name in kv_scale_names(given) if name not in self._unused] if self._is_fp8 else []

    def checked(self, name: str, tensor: Tensor) -> Tensor:
        """Returns a copy in the form of `NamedScales`, or refuses the tensor."""
        if name not in self.by_name:
            raise StartupError(f"the model has no layer for the KV scale {name}")
        kv_heads = len(self.by_name[name])
        if not tensor.is_floating_point() or tensor.numel() not in (1, kv_heads):
            raise StartupError(
                f"the KV scale {name} is {list(tensor.shape)}, and must be one float, or one for each of the "
                f"{kv_heads} KV heads"
            )
        scales = tensor.detach().to("cpu", torch.float32).flatten().expand(kv_heads).clone()
        if not (scales.isfinite() & (scales >= torch.finfo(torch.float32).tiny)).all():
            raise StartupError(f"the KV scale {name} is {scales.unique().tolist()}, and must be finite and positive")
        return scales

    def read(self, shards: Mapping[str, Stored]) -> NamedScales:
        """Reads and checks the scales among a checkpoint's tensors."""
        return [(name, self.checked(name, stored.read())) for name, stored in self._find(shards)]

    def fill(self, given: Iterable[tuple[str, Tensor]], keep_others: bool) -> None:
        """Writes all scales to the device. A scale that is not given becomes 1, unless `keep_others` is set."""
        new: dict[str, Tensor] = {}
        for name, scales in given:  # if a scale comes under two names, the larger value saturates less
            new[name] = torch.maximum(scales, new.get(name, scales))
        for name, old in self.by_name.items():
            self.by_name[name] = new.get(name, old if keep_others else torch.ones_like(old))
            row, kv_heads = self._on_device[name]
            if kv_heads.runs:
                row.copy_(kv_heads.take(self.by_name[name]))

    def _find(self, shards: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
        for given, stored in shards.items():
            for name in self.names_of(given):
                if stored.dtype not in FLOATS or 0 in stored.shape:
                    raise StartupError(f"the KV scale {given} is {stored.dtype} {list(stored.shape)}, and not a float")
                yield name, stored
