"""Refuses new weights that are not finite, or that would not be once they are converted to the served dtype."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.shards import Stored, largest_magnitudes
from monoserve_kernels.fp8 import FP8, as_stored


def check_stored_finite(places: Mapping[str, Stored], dtype: torch.dtype) -> None:
    """Reads all the values once, on the host."""
    largest = largest_magnitudes([part for stored in places.values() for part in (stored, stored.scales) if part])
    for name, stored in places.items():
        _check(name, largest[stored], largest[stored.scales] if stored.scales else 1, dtype)


def check_finite(name: str, values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> None:
    _check(name, _largest(values), 1 if scales is None else _largest(scales), dtype)


def _largest(tensor: Tensor) -> float:
    if tensor.dtype == FP8:  # torch cannot compare these, but without the sign their bits are in order, with NaN on top
        return float((as_stored(tensor.detach()) & 0x7F).max().view(FP8))
    return float(torch.stack(tensor.detach().aminmax()).abs().max())


def _check(name: str, value: float, scale: float, dtype: torch.dtype) -> None:
    """Takes the largest magnitudes. Every block of FP8 has a value near the top, so their product does occur."""
    if not math.isfinite(value):
        raise StartupError(f"{name} is not finite: it holds {value}")
    if not scale <= torch.finfo(torch.float32).max:
        raise StartupError(f"the scales of {name} are not finite in float32: they hold {scale}")
    if not torch.tensor(value * scale, dtype=torch.float64).to(dtype).isfinite():
        served = str(dtype).removeprefix("torch.")
        raise StartupError(f"{name} reaches {value * scale:.4g}, which is not finite in {served}, the served dtype")
