"""The base of the codecs whose weights the device holds in a packed format: 4 bits, or FP8 with unrounded inputs.

Such a codec says how each of its tensors is laid out, and unpacks them into `Codes`. It never rounds again: a weight
that the device cannot hold packed is decoded and held dense.

A model may have 30,000 matrices of a few shapes, so `unpack` takes a *batch*: the same region of several weights, with
each tensor stacked along a new first dimension. A batch needs as many calls into torch as one weight does.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.models.codecs.codec import SCALES, VALUES, Header, QuantizedCodec
from monoserve_kernels.formats.dense import DENSE, dense
from monoserve_kernels.formats.packed import Codes, Int4, Packed
from monoserve_kernels.operation import ceil_div
from monoserve_kernels.packed.layout import STRIP
from monoserve_kernels.products.projection import Matrix, Region, WeightFormat

MOST_WEIGHTS = 2**24  # that are repacked at a time. Each takes about ten bytes of temporary memory
WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
ALL = 2**31  # as a number of rows or of columns: all that the weight has
TRANSPOSED = (1, 0)

_COLUMN_STEP = 128  # a multiple of every format's group


class Layout(NamedTuple):
    """How a checkpoint stores one of a weight's tensors."""

    suffix: str  # the last part of its name
    dtypes: Collection[torch.dtype]
    cell: tuple[int, int]  # the rows and columns of weights that one element stands for
    axes: tuple[int, ...] = (0, 1)  # the dimension of the weight along which each of the tensor's runs
    is_redundant: bool = False  # it may be absent, and `check_contents` refuses it unless it adds nothing

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(ceil_div(shape[axis], self.cell[axis]) for axis in self.axes)

    def covering(self, region: Region) -> Region:
        sides = ((region[axis], self.cell[axis]) for axis in self.axes)
        return tuple(slice(part.start // side, ceil_div(part.stop, side)) for part, side in sides)


class PackedCodec(QuantizedCodec):
    takes_floats: ClassVar[bool] = False

    @property
    @abstractmethod
    def label(self) -> str:
        """What messages call the encoding, such as "AWQ in groups of 128"."""

    @property
    @abstractmethod
    def format(self) -> Packed: ...

    @abstractmethod
    def lay_out(self) -> Mapping[str, Layout]:
        """Returns the layout of each tensor, by its role."""

    @abstractmethod
    def unpack(self, batch: Mapping[str, Tensor], region: Region) -> Codes:
        """Returns the codes of a batch, with its first dimension, and with the scales of the checkpoint's groups.

        They may have more rows and columns than the region, where the checkpoint pads its words.
        """

    @cached_property
    def layouts(self) -> Mapping[str, Layout]:
        return self.lay_out()

    @cached_property
    def roles(self) -> Mapping[str, str]:
        return {layout.suffix: role for role, layout in self.layouts.items()}

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(role for role, layout in self.layouts.items() if not layout.is_redundant)

    @property
    def description(self) -> str:
        return f"encoding is {self.label}"

    def incomplete(self, names: str) -> StartupError:
        suffixes = " and ".join(layout.suffix for layout in self.layouts.values() if not layout.is_redundant)
        return StartupError(f"in {self.label}, a weight's {suffixes} must come together, and do not for {names}")

    def check(self, name: str, shape: tuple[int, ...], headers: Mapping[str, Header]) -> Self:
        if self.required - headers.keys() or len(shape) != 2:
            raise self.incomplete(name)
        self.check_headers(name, shape, headers)
        return self

    def check_headers(self, name: str, shape: tuple[int, ...], headers: Mapping[str, Header]) -> None:
        for role, header in headers.items():
            wanted = (layout := self.layouts[role]).shape_for(shape)
            fits = header.shape == wanted if wanted else math.prod(header.shape) == 1
            if not fits or header.dtype not in layout.dtypes:
                types = " or ".join(str(dtype).removeprefix("torch.") for dtype in layout.dtypes)
                raise StartupError(
                    f"{name.removesuffix('weight')}{layout.suffix} is {header.type_name} {list(header.shape)}, but "
                    f"config.json calls for {types} {list(wanted)}, in {self.label}"
                )

    def split(self, shape: tuple[int, ...], most_weights: int, row_step: int) -> Iterator[Region]:
        most_weights = min(most_weights, MOST_WEIGHTS)
        if self.layouts[VALUES].axes != TRANSPOSED:
            return super().split(shape, most_weights, math.lcm(row_step, STRIP))
        rows, columns = shape
        step = max(most_weights // (rows * _COLUMN_STEP), 1) * _COLUMN_STEP
        return ((slice(0, rows), slice(first, min(first + step, columns))) for first in range(0, columns, step))

    def locate(self, region: Region, headers: Mapping[str, Header]) -> dict[str, Region]:
        cover = self._cover(region)
        return {role: _within(self.layouts[role].covering(cover), header.shape) for role, header in headers.items()}

    def repack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, ...], region: Region, wanted: WeightFormat
    ) -> Matrix:
        return self.repack_batch({role: tensor[None] for role, tensor in tensors.items()}, shape, region, wanted)

    def repack_batch(
        self, batch: Mapping[str, Tensor], shape: tuple[int, ...], region: Region, wanted: WeightFormat
    ) -> Matrix:
        """Does what `repack` does for a batch. The matrix has the rows of one weight after those of another."""
        cover = _within(self._cover(region), shape)
        rows, columns = (part.stop - part.start for part in cover)
        fits = common_format({wanted, self.format}) == wanted and cover == region and wanted.suits([rows], columns)
        packed = wanted if fits and isinstance(wanted, Packed) else None
        held = packed or self.format
        given = self.unpack(batch, cover)
        scales = self._regrouped(given.scales[:, :rows], cover[1], held.group)
        zeros = None if given.zeros is None else self._regrouped(given.zeros[:, :rows], cover[1], held.group)
        if held.has_zeros and zeros is None:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        factors = None if given.factors is None else given.factors.expand(-1, rows).flatten()
        codes = Codes(given.codes[:, :rows, :columns].flatten(0, 1), scales, zeros, factors)
        if packed:
            return packed.pack(codes)
        inner = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, cover, strict=True))
        return dense(held.decode(codes).unflatten(0, (-1, rows))[:, *inner].flatten(0, 1))

    def _cover(self, region: Region) -> Region:
        """Widens a region to whole words of the checkpoint and whole cells of the format."""
        sides = zip(region, (STRIP, self.format.column_step), strict=True)
        return tuple(slice(part.start // side * side, ceil_div(part.stop, side) * side) for part, side in sides)

    def _regrouped(self, by_group: Tensor, columns: slice, group: int) -> Tensor:
        """Repeats a batch's scales or zero points for the device's groups, each of which lies within a stored one."""
        stored, count = self.layouts[SCALES].cell[1], ceil_div(columns.stop - columns.start, group)
        by_group = by_group.flatten(0, 1)
        if stored == group:
            return by_group
        if by_group.shape[1] == 1:
            return by_group.expand(-1, count)
        return by_group.repeat_interleave(stored // group, 1)[:, columns.start % stored // group :][:, :count]


def common_format(formats: Collection[WeightFormat]) -> WeightFormat:
    """Returns the smallest format that holds weights of all these formats exactly."""
    if len(formats) == 1:
        return next(iter(formats))
    integers = [each for each in formats if isinstance(each, Int4)]
    if len(integers) < len(formats):
        return DENSE
    return Int4(min(each.group for each in integers), any(each.has_zeros for each in integers))


def nibbles(words: Tensor) -> Tensor:
    """Turns each integer along the last dimension into its runs of four bits, from the low end, as bytes."""
    pairs = words.contiguous().view(-1).view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), 1).view(*words.shape[:-1], -1)


def _within(region: Region, shape: tuple[int, ...]) -> Region:
    return tuple(slice(part.start, min(part.stop, size)) for part, size in zip(region, shape, strict=False))
