"""Gives the tensors of a checkpoint or an update our names, and splits those that fuse a layer's experts."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.names import is_fused, listed, our_names
from monoserve.models.shards import Stored
from monoserve.models.weights import Weights


def rename_stored(weights: Weights, shards: Mapping[str, Stored]) -> dict[str, Stored]:
    """Renames a checkpoint's tensors, splits fused experts, and drops the tensors that are not weights."""
    index: dict[str, Stored] = {}
    for given, stored in shards.items():
        if names := _names(weights, given, stored.shape):
            if repeated := [name for name in names if name in index]:
                raise StartupError(f"{listed(repeated)} is given twice, under different names")
            index |= zip(names, stored.split(len(names)) if _splits(weights, given) else [stored], strict=True)
    return index


def rename_pushed(weights: Weights, pair: object) -> Iterable[tuple[str, Tensor]]:
    """Does what `rename_stored` does for one pushed pair of a name and a tensor, but keeps KV scales."""
    given, tensor = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
    if not isinstance(given, str) or not isinstance(tensor, Tensor):
        raise StartupError("weights are a dict of names to tensors, or pairs of a name and a tensor")
    kv_scales = weights.kv_scales.names_of(given)
    if not (names := kv_scales or _names(weights, given, tensor.shape)):
        return ()
    if tensor.is_meta or type(tensor).__name__ == "DTensor":
        raise StartupError(f"{given} is sharded or has no data; gather it first, as with full_tensor()")
    parts = tensor.reshape(len(names), -1, tensor.shape[2]) if _splits(weights, given) else [tensor] * len(names)
    return zip(names, parts, strict=True)


def _names(weights: Weights, given: str, shape: tuple[int, ...]) -> list[str]:
    names = our_names(given, weights.mixture)
    if names and weights.mixture and is_fused(given):
        experts = weights.mixture.experts
        if len(shape) != 3 or shape[0] != experts or shape[1] * experts % len(names) or 0 in shape:
            raise StartupError(f"{given} is {list(shape)}, and should be [{experts} experts, outputs, inputs]")
    return [name for name in names if name.rpartition(".")[0] not in weights.unused]


def _splits(weights: Weights, given: str) -> bool:
    return bool(weights.mixture) and is_fused(given)
