"""Finds the weight that each tensor of a checkpoint or an update is for, and refuses whatever does not fit."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.finite import check_finite
from monoserve.models.names import EMBEDDING, HEAD, is_fused, our_names, scaled_weight
from monoserve.models.shards import DTYPES, Stored
from monoserve.models.weights import Weights
from monoserve_kernels.fp8 import FP8, as_stored

_CURE = "check that config.json belongs to these weights"
_TOGETHER = "FP8 values and their scales must come together, and do not for"


class Given(NamedTuple):
    name: str
    values: Tensor
    scales: Tensor | None  # if those are FP8


def match_stored(weights: Weights, shards: Mapping[str, Stored], *, whole: bool) -> dict[str, Stored]:
    """Each weight's place in a checkpoint, all of which must fit. Unless `whole`, weights may be left out."""
    index: dict[str, Stored] = {}
    for given, stored in shards.items():
        if names := _names(weights, given, stored.shape):
            _check_new(names, index)
            index |= zip(names, stored.split(len(names)) if _splits(weights, given) else [stored], strict=True)
    for name in list(index):
        if (scaled := scaled_weight(name)) and _untie(weights, scaled) in weights.by_name:
            if scaled not in index:
                raise StartupError(f"{_TOGETHER} {scaled}")
            if index[scaled].scales:
                raise StartupError(f"the scales of {scaled} are given twice")
            index[scaled] = replace(index[scaled], scales=index.pop(name))
    if whole and (lacking := weights.by_name.keys() - index.keys()):
        raise StartupError(f"the checkpoint lacks {_list(lacking)}; {_CURE}")
    if extra := [name for name in index if _untie(weights, name) not in weights.by_name]:
        raise StartupError(f"the checkpoint has no place in the model for {_list(extra)}; {_CURE}")
    for name in filter(index.__contains__, dict.fromkeys([*weights.by_name, HEAD])):
        stored = index[name]
        scales = (DTYPES.get(stored.scales.dtype), stored.scales.shape) if stored.scales else None
        _check(weights, _untie(weights, name), DTYPES.get(stored.dtype, stored.dtype), stored.shape, scales)
    if HEAD in index and HEAD not in weights.by_name:
        head = index.pop(HEAD)
        if index.setdefault(EMBEDDING, head) is not head:
            check_repeat(weights, EMBEDDING, index[EMBEDDING].read(), head.read())
    return {name: index[name] for name in weights.by_name if name in index}


def match_tensors(weights: Weights, pairs: Iterable[object]) -> Iterator[Given]:
    """Each weight or KV scale, as soon as it is found to fit. FP8 values and their scales may come in any order."""
    values: dict[str, Tensor] = {}
    scales: dict[str, Tensor] = {}
    for name, tensor in (part for pair in pairs for part in _parts(weights, pair)):
        if weights.kv_scales.names_of(name):
            yield Given(name, weights.kv_scales.checked(name, tensor), None)
            continue
        scaled = scaled_weight(name)
        if (name := scaled or _untie(weights, name)) not in weights.by_name:
            raise StartupError(f"the model has no weight {name}; names are those of its checkpoint")
        if not scaled and tensor.dtype != FP8:
            _check(weights, name, tensor.dtype, tensor.shape, None)
            yield Given(name, tensor, None)
            continue
        (scales if scaled else values)[name] = tensor.clone()  # the caller may use its memory for the next
        if name in values and name in scales:
            _check(weights, name, FP8, values[name].shape, (scales[name].dtype, tuple(scales[name].shape)))
            yield Given(name, values.pop(name), scales.pop(name))
    if alone := values.keys() | scales.keys():
        raise StartupError(f"{_TOGETHER} {_list(alone)}")


def check_tensors(weights: Weights, pairs: Iterable[object]) -> None:
    seen: dict[str, Tensor] = {}
    for name, tensor, scales in match_tensors(weights, pairs):
        if name not in weights.by_name:  # a KV scale
            continue
        check_finite(name, tensor, scales, weights.dtype)
        if scales is None and seen.setdefault(name, tensor) is not tensor:
            check_repeat(weights, name, seen[name], tensor)


def check_repeat(weights: Weights, name: str, first: Tensor, second: Tensor) -> None:
    if torch.equal(as_stored(first), as_stored(second.to(first))):
        return
    for tensor in (first, second):  # NaN differs from itself, and is then the true cause
        check_finite(name, tensor, None, weights.dtype)
    if name == EMBEDDING and HEAD not in weights.by_name:
        raise StartupError(
            f"config.json ties {HEAD} to the embedding, but the checkpoint's differs from it; to use "
            "the checkpoint's, add --hf-overrides.tie_word_embeddings=false"
        )
    raise StartupError(f"{name} is given twice, with different values")


def _parts(weights: Weights, pair: object) -> Iterable[tuple[str, Tensor]]:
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
    return names


def _splits(weights: Weights, given: str) -> bool:
    return bool(weights.mixture) and is_fused(given)


def _check_new(names: list[str], index: Mapping[str, Stored]) -> None:
    if repeated := [name for name in names if name in index]:
        raise StartupError(f"{_list(repeated)} is given twice, under different names")


def _untie(weights: Weights, name: str) -> str:
    """Some checkpoints store a tied output head a second time."""
    return EMBEDDING if name == HEAD and HEAD not in weights.by_name else name


def _check(
    weights: Weights,
    name: str,
    dtype: torch.dtype | str,
    shape: tuple[int, ...],
    scales: tuple[torch.dtype | None, tuple[int, ...]] | None,
) -> None:
    weight, kind = weights.by_name[name], str(dtype).removeprefix("torch.")
    if shape != (wanted := weight.values.shape) or dtype not in DTYPES.values():
        raise StartupError(
            f"{name} is {kind} {list(shape)} in the checkpoint, but config.json "
            f"calls for {list(wanted)} in bfloat16, float16, float32 or FP8 (e4m3)"
        )
    if (dtype == FP8) != bool(scales):
        raise StartupError(f"{name} is {kind} {'with' if scales else 'without'} scales; FP8 alone has them, and must")
    if scales and (scales[0] not in DTYPES.values() or not weight.block_of(scales[1])):
        raise StartupError(f"the scales of {name}, {list(scales[1])}, are not floats for its rows or its blocks")


def _list(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
