"""The interface of a codec, which turns the tensors that a checkpoint holds for one weight into a device matrix.

Shapes and regions count weights, as [outputs, inputs], however a checkpoint packs or transposes them. Each of a
weight's tensors has a *role*, such as the values or the scales.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import msgspec
import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.core.settings import Count
from monoserve_kernels.products.projection import Matrix, Region, WeightFormat

T = TypeVar("T")

VALUES = "values"  # the role of a weight's main tensor, which every codec has
SCALES = "scales"


class Unsupported(Exception):
    """Refuses a tool's settings. The arguments are a phrase that follows the tool's name, and what is supported."""


class Header(NamedTuple):
    """What is known of a tensor before its data is read."""

    dtype: torch.dtype | None  # None for a type that monoserve cannot read
    shape: tuple[int, ...]
    type_name: str  # for messages

    @classmethod
    def of(cls, tensor: Tensor) -> Header:
        return cls(tensor.dtype, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


class Scheme(msgspec.Struct, frozen=True):
    """The `weights` entry of a config group in compressed-tensors."""

    type: str = "int"
    num_bits: int = 8
    strategy: str | None = "tensor"
    symmetric: bool = True
    block_structure: tuple[Count, Count] | None = None
    group_size: int | None = None
    actorder: str | bool | None = None


def check_storage(settings: Mapping[str, Any], wanted: str) -> None:
    """Refuses a config group of compressed-tensors whose weights are stored in another `format`."""
    if (given := settings.get("format")) not in (None, "mixed-precision", wanted):
        raise Unsupported(f"to 4 bits in the format {given}", f"{wanted} is")


class Codec(ABC):
    """Subclasses are frozen dataclasses, so codecs compare by value."""

    @abstractmethod
    def check(self, name: str, shape: tuple[int, ...], headers: Mapping[str, Header]) -> Self:
        """Refuses tensors that do not encode a weight of `shape`. Returns the codec with the settings they imply."""

    @property
    def inspected(self) -> frozenset[str]:
        """The roles of the tensors that `check_contents` reads."""
        return frozenset()

    def check_contents(self, name: str, tensors: Mapping[str, Tensor], first_column: int = 0) -> None:  # noqa: B027
        """Refuses tensors that contradict the codec's settings. They may be the slices that `locate` named."""

    def check_finite(self, name: str, largest: Mapping[str, float], dtype: torch.dtype) -> None:
        """Refuses a weight that would not be finite in `dtype`. `largest` is as for `peak`."""
        if not math.isfinite(largest.get(VALUES, 0)):
            raise StartupError(f"{name} is not finite: it holds {largest[VALUES]}")
        if not torch.tensor(peak := self.peak(name, largest), dtype=torch.float64).to(dtype).isfinite():
            served = str(dtype).removeprefix("torch.")
            raise StartupError(f"{name} reaches {peak:.4g}, which is not finite in {served}, the served dtype")

    @abstractmethod
    def peak(self, name: str, largest: Mapping[str, float]) -> float:
        """Returns the largest magnitude of the decoded weight, given that of its scales and of each float tensor."""

    def split(self, shape: tuple[int, ...], most_weights: int, row_step: int) -> Iterator[Region]:
        """Cuts a weight into regions that are each one run of the file. Rows are cut at multiples of `row_step`."""
        step = max(most_weights // (math.prod(shape[1:]) * row_step), 1) * row_step
        for first in range(0, shape[0], step):
            yield slice(first, min(first + step, shape[0])), *whole(shape[1:])

    @abstractmethod
    def locate(self, region: Region, headers: Mapping[str, Header]) -> dict[str, Region]:
        """Returns the slice of each stored tensor that `repack` needs for a region of the weight."""

    @abstractmethod
    def repack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, ...], region: Region, wanted: WeightFormat
    ) -> Matrix:
        """Turns the slices that `locate` named into a matrix for that region of a weight of `shape`.

        For the whole weight, the tensors may come whole without `locate` being asked. The matrix is in the `wanted`
        format if that needs no rounding, and is dense otherwise.
        """

    def as_they_are(self, tensors: Mapping[str, Tensor], target: Matrix) -> tuple[Tensor, ...] | None:
        """Returns a whole weight's tensors in the order of the target's, if plain copies do what `repack` would."""
        return None


class QuantizedCodec(Codec):
    """A codec that a `quantization_config` can name, and that stores a module's weight in several tensors."""

    packed_dtype: ClassVar[torch.dtype]  # the type of the values, which tells them from plain floats of the same name
    takes_floats: ClassVar[bool] = True  # whether plain floats may come instead, and are then rounded

    @classmethod
    @abstractmethod
    def recognize(cls, method: str, settings: Mapping[str, Any]) -> Self | None:
        """Returns the codec for a `quant_method` and its settings, or None if they describe another encoding.

        For compressed-tensors, the settings are those of one config group.
        """

    @property
    @abstractmethod
    def roles(self) -> Mapping[str, str]:
        """The role of each of a module's tensors, by the last part of the tensor's name."""

    @property
    def required(self) -> frozenset[str]:
        """The roles of the tensors that a weight must have."""
        return frozenset(self.roles.values())

    @property
    @abstractmethod
    def format(self) -> WeightFormat:
        """The format in which the device holds these weights, if it can."""

    @property
    @abstractmethod
    def description(self) -> str:
        """A clause that tells this codec from others, such as "FP8 is in blocks of (64, 64)"."""

    @abstractmethod
    def incomplete(self, names: str) -> StartupError:
        """Returns the error for weights of which some tensors are missing."""


@dataclass(frozen=True)
class Encoded(Generic[T]):
    """One weight as a checkpoint or an update holds it: in memory, or as places in files."""

    codec: Codec  # as `Codec.check` returned it
    tensors: Mapping[str, T]  # by role


def whole(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)
