"""Gives the tensors of a checkpoint or an update our names, and splits those that fuse a layer's experts.

A fused tensor is cut into equal matrices, each of which is one run of its memory. Usually those are our weights.
Where experts are transposed or interleaved they are whole experts, from which our weights are then *arranged*.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.names import Fused, as_fused, is_bound, is_in_tower, listed, our_names, tower_names
from monoserve.models.shards import Arrangement, Stored
from monoserve.models.weights import Weights

_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")  # of NVFP4


class _Cut(NamedTuple):
    """How a tensor becomes its parts: each of `runs` runs of its memory gives a part for each arrangement."""

    runs: int
    shape: tuple[int, ...]  # of a run
    arrangements: Sequence[Arrangement | None] = (None,)


@dataclass(frozen=True)
class _Rows:
    """Takes some rows of a matrix, or of its transpose."""

    rows: range
    transposed: bool

    def __call__(self, run: Tensor) -> Tensor:
        return (run.T if self.transposed else run)[self.rows.start : self.rows.stop : self.rows.step].contiguous()


def _gates_first(biases: Tensor) -> Tensor:
    return torch.cat([biases[..., 0::2], biases[..., 1::2]], -1)


def rename_stored(weights: Weights, shards: Mapping[str, Stored]) -> dict[str, Stored]:
    """Renames a checkpoint's tensors, splits fused experts, and drops the tensors that are not weights."""
    index: dict[str, Stored] = {}
    shown = {_shows_transpose(weights, given, stored.shape) for given, stored in shards.items()} - {None}
    for given, stored in shards.items():
        if not (names := _names(weights, given)):
            continue
        if repeated := [name for name in names if name in index]:
            raise StartupError(f"{listed(repeated)} is given twice, under different names")
        parts = [stored]
        if cut := _cut(weights, given, stored.shape, any(shown) if len(shown) == 1 else None):
            runs = stored.split(cut.runs, cut.shape)
            parts = [replace(run, arrangement=each) if each else run for run in runs for each in cut.arrangements]
        index |= zip(names, parts, strict=True)
    return index


def rename_pushed(weights: Weights, pair: object) -> Iterable[tuple[str, Tensor]]:
    """Does what `rename_stored` does for one pushed pair of a name and a tensor, but keeps KV scales."""
    given, tensor = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
    if not isinstance(given, str) or not isinstance(tensor, Tensor):
        raise StartupError("weights are a dict of names to tensors, or pairs of a name and a tensor")
    if not (names := weights.kv_scales.names_of(given) or _names(weights, given)):
        return ()
    if tensor.is_meta or type(tensor).__name__ == "DTensor":
        raise StartupError(f"{given} is sharded or has no data; gather it first, as with full_tensor()")
    if not (cut := _cut(weights, given, tuple(tensor.shape), None)):
        return [(name, tensor) for name in names]
    runs = tensor.detach().reshape(cut.runs, *cut.shape)
    return zip(names, (each(run) if each else run for run in runs for each in cut.arrangements), strict=True)


def _names(weights: Weights, given: str) -> list[str]:
    if weights.tower and is_in_tower(given):
        return tower_names(given, weights.tower)
    return [name for name in our_names(given, weights.mixture) if name.rpartition(".")[0] not in weights.unused]


def _cut(weights: Weights, given: str, shape: tuple[int, ...], others_transposed: bool | None) -> _Cut | None:
    """Returns None for a tensor that is taken as it is. Refuses one that cannot be cut.

    `others_transposed` is what the shapes of the checkpoint's other fused tensors show, if they agree.
    """
    if not shape and is_bound(given):
        return _Cut(1, (1,))
    if not (mixture := weights.mixture):
        return None
    if mixture.interleaved and given.endswith(".experts.gate_up_proj_bias") and shape:
        return _Cut(1, shape, [_gates_first])
    if not (fused := as_fused(given, mixture)):
        return None
    experts, parts = mixture.experts, len(fused.matrices)
    if fused.ending in _GLOBAL_SCALES or (fused.ending == "weight_scale" and len(shape) < 2):
        if (count := math.prod(shape)) not in (1, experts, experts * parts):
            raise StartupError(f"{given} is {list(shape)}, and should have one value, or one for each expert or matrix")
        return _Cut(count, (), [None] * (experts * parts // count))
    is_transposed, is_in_blocks = (mixture.interleaved and fused.ending == each for each in ("weight", "weight_packed"))
    if _may_lie_either_way(weights, given, shape):
        known = [each for each in (_shows_transpose(weights, given, shape), others_transposed) if each is not None]
        if not known and shape[1:] != (1, 1):
            raise StartupError(
                f"{given} is {list(shape)}, which does not show whether its inputs or its outputs come first, and this "
                f"model is stored both ways; give each expert's matrix alone, as {fused.module}.0.{fused.matrices[0]}"
            )
        is_transposed = any(known[:1])
    if len(shape) != 3 + is_in_blocks or shape[0] != experts or shape[1 + is_transposed] % parts or 0 in shape:
        sides = "inputs, outputs" if is_transposed else "outputs, blocks, 16" if is_in_blocks else "outputs, inputs"
        raise StartupError(f"{given} is {list(shape)}, and should be [{experts} experts, {sides}]")
    run, outputs = (shape[1], math.prod(shape[2:])), range(shape[1 + is_transposed])
    each = len(outputs) // parts
    if is_transposed or (mixture.interleaved and parts > 1):
        taken = (outputs[i::parts] if mixture.interleaved else outputs[i * each :][:each] for i in range(parts))
        return _Cut(experts, run, [_Rows(rows, is_transposed) for rows in taken])
    return _Cut(experts * parts, (each, run[1]))


def _may_lie_either_way(weights: Weights, given: str, shape: tuple[int, ...]) -> Fused | None:
    """Qwen3-VL's fused experts are published transposed, and transformers 5 holds and saves them upright."""
    mixture = weights.mixture
    if not mixture or not mixture.transposed or mixture.interleaved or len(shape) != 3:
        return None
    return as_fused(given, mixture)


def _shows_transpose(weights: Weights, given: str, shape: tuple[int, ...]) -> bool | None:
    """Returns whether fused experts are [experts, inputs, outputs], or None if the shape does not show that."""
    if not weights.mixture or not (fused := _may_lie_either_way(weights, given, shape)):
        return None
    hidden, inner, (_, rows, columns) = weights.hidden_size, weights.mixture.inner_size, shape
    outputs, inputs = (2 * inner, hidden) if len(fused.matrices) == 2 else (hidden, inner)
    if rows != columns and outputs in (rows, columns):  # inputs may be packed, or share a scale
        return columns == outputs
    # Scales for square blocks have the proportions of their weights.
    return None if rows == columns or outputs == inputs else (rows > columns) != (outputs > inputs)
