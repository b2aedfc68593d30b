"""The packed weight formats: 4-bit integers, 4-bit floats, and FP8 whose inputs are not rounded.

They share a layout (`packed/layout.py`) and their kernels, which widen the weights and leave activations in 16 bits.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from monoserve_kernels import fp8
from monoserve_kernels.fp8 import FP8, as_stored
from monoserve_kernels.launch import has_gluon, multiprocessors
from monoserve_kernels.operation import ceil_div
from monoserve_kernels.packed import choice, layout
from monoserve_kernels.packed.hopper import Partials
from monoserve_kernels.packed.layout import CHUNK, STRIP, WORDS, Code
from monoserve_kernels.packed.matmul import packed_matmul
from monoserve_kernels.packed.widen import Encoding
from monoserve_kernels.pairs import Routing
from monoserve_kernels.products.project import normalize
from monoserve_kernels.products.projection import Cell, Empty, Matrix, Projection, Scratch, Tile, WeightFormat

_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Codes(NamedTuple):
    """A matrix before it is packed. A weight is (its code's value - its zero point) * its scale * its row's factor."""

    codes: Tensor  # [rows, inputs] uint8
    scales: Tensor  # [rows, groups]. The last group may be partial
    zeros: Tensor | None = None  # [rows, groups] uint8
    factors: Tensor | None = None  # [rows] float32


class Packed(WeightFormat):
    """The tensors are the words and the scales, and then the zero points or the factors, if the format has those."""

    code: ClassVar[Code]
    scale_dtype: ClassVar[torch.dtype | None] = None  # None is the model's dtype
    has_factors: ClassVar[bool] = False
    run: ClassVar[int] = 1  # the scales of one row that lie together. If there are several, they fill a word
    group: int  # the inputs that share a scale
    has_zeros: bool = False

    @abstractmethod
    def encode(self, values: Tensor) -> Codes:
        """Rounds a matrix of floats to the nearest codes."""

    @abstractmethod
    def _values_of(self, codes: Tensor) -> Tensor:
        """Returns the codes' values, in float32."""

    def _scales_of(self, scales: Tensor) -> Tensor:
        return scales.float()

    @property
    def column_step(self) -> int:
        """A cut at a multiple of this many inputs goes through no scale and no word."""
        return max(self.group, CHUNK)

    @property
    def encoding(self) -> Encoding:
        return Encoding(*self.code, self.code.planes, self.group, self.run, self.has_zeros, self.has_factors)

    def decode(self, given: Codes) -> Tensor:
        """Returns the float32 weights of a matrix of any shape."""
        values = self._grouped(self._values_of(given.codes))
        if given.zeros is not None:
            values -= given.zeros[:, :, None]
        scales = self._scales_of(given.scales)
        values *= (scales if given.factors is None else scales * given.factors[:, None])[:, :, None]
        return values.flatten(1)[:, : given.codes.shape[1]]

    def pack(self, given: Codes) -> Matrix:
        assert (given.zeros is not None, given.factors is not None) == (self.has_zeros, self.has_factors)
        tensors = [layout.to_words(given.codes, self.code), layout.to_strips(as_stored(given.scales), self.run)]
        if given.zeros is not None:
            tensors.append(layout.to_strips(given.zeros, 1))
        if given.factors is not None:
            tensors.append(given.factors[:, None])
        return Matrix(self, tuple(given.codes.shape), tuple(tensors))

    def unpack(self, matrix: Matrix) -> Codes:
        words, scales, *rest = matrix.tensors
        groups = ceil_div(matrix.shape[1], self.group)
        zeros = layout.from_strips(rest[0], 1, groups) if self.has_zeros else None
        factors = rest[0][:, 0] if self.has_factors else None
        return Codes(layout.from_words(words, self.code), layout.from_strips(scales, self.run, groups), zeros, factors)

    def cells(self, inputs: int) -> tuple[Cell, ...]:
        words = Cell(STRIP, CHUNK, torch.int32, self.code.planes * STRIP * WORDS)
        zeros, factors = Cell(STRIP, self.group, torch.uint8, STRIP), Cell(1, inputs, torch.float32)
        scales = Cell(STRIP, self.group * self.run, self.scale_dtype, STRIP * self.run)
        return words, scales, *[zeros] * self.has_zeros, *[factors] * self.has_factors

    def suits(self, parts: Sequence[int], inputs: int) -> bool:
        return inputs % CHUNK == 0 and all(rows % STRIP == 0 for rows in parts)

    def quantize(self, values: Tensor) -> Matrix:
        return self.pack(self.encode(values))

    def dequantize(self, matrix: Matrix) -> Tensor:
        return self.decode(self.unpack(matrix)).contiguous()

    def allocate_scratch(self, empty: Empty, inputs: Iterable[tuple[int, int]]) -> tuple[Tensor, ...]:
        tiles = choice.MOST_PARTIALS // (128 * 32) if has_gluon() else 1  # of the smallest size. Only Hopper splits any
        return Partials(empty((tiles * 128 * 32,), torch.float32), empty((tiles,), torch.int32))

    def project(self, x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
        shape, has_norm = projection.weight.shape, projection.norm is not None
        tile = choice.for_tokens(len(x), shape, has_norm, self.encoding, x.itemsize, multiprocessors(x.device))
        if tile.tokens > choice.MOST_NORMED:
            x, projection = normalize(x, projection, scratch), projection._replace(norm=None)
        packed_matmul(x, projection, out, self.encoding, tile, partials=Partials(*scratch.of_formats[self.name]))

    def project_chosen(self, x: Tensor, projection: Projection, out: Tensor, routing: Routing) -> None:
        """Does one half of `expert_matvec`, in a 16-bit type."""
        top_k, at_once = routing.chosen.shape[1], multiprocessors(x.device)
        tile = choice.for_chosen(projection.weight.shape, bool(projection.gate), self.encoding, top_k, at_once)
        packed_matmul(x, projection, out, self.encoding, tile, routing=routing)

    def expert_tile(self, tokens: int, projection: Projection, itemsize: int) -> Tile:
        return choice.for_experts(tokens, projection.weight.shape, bool(projection.gate), self.encoding, itemsize)

    def _grouped(self, values: Tensor) -> Tensor:
        """Returns [rows, groups, group], with zeros after the last input."""
        lacking = -values.shape[1] % self.group
        padded = torch.nn.functional.pad(values, (0, lacking)) if lacking else values
        return torch.unflatten(padded, 1, (-1, self.group))


@dataclass(frozen=True)
class Int4(Packed):
    """Codes from 0 to 15, with a float scale for each group. Without zero points of its own, a group's is 8."""

    group: int = 128  # 16, 32, 64 or 128
    has_zeros: bool = False

    label = "4-bit"
    code = layout.INT4

    @property
    def name(self) -> str:
        return f"int4_{self.group}{'_zeros' * self.has_zeros}"

    def encode(self, values: Tensor) -> Codes:
        grouped = self._grouped(values.float())
        low, high = grouped.amin(2).clamp(max=0), grouped.amax(2).clamp(min=0)
        span = high - low if self.has_zeros else 2 * torch.maximum(high, -low)
        scales = (span / 15).to(values.dtype).clamp(min=torch.finfo(values.dtype).tiny)
        zeros = (-low / scales).round().clamp(max=15) if self.has_zeros else torch.full_like(low, 8)
        codes = (grouped / scales[:, :, None]).round_().add_(zeros[:, :, None]).clamp_(0, 15).to(torch.uint8)
        return Codes(codes.flatten(1)[:, : values.shape[1]], scales, zeros.to(torch.uint8) if self.has_zeros else None)

    def _values_of(self, codes: Tensor) -> Tensor:
        return codes.float() if self.has_zeros else codes.float().sub_(8)


class _Fp4(Packed):
    """E2M1 codes: a sign, and an index into `_E2M1_SIZES`."""

    code = layout.E2M1
    scale_dtype = torch.uint8
    run = 4

    def _values_of(self, codes: Tensor) -> Tensor:
        # With a code's bits in these places, a float16 is its value divided by 2 ** 14, for subnormals too.
        bits = codes.to(torch.int16)
        return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float().mul_(2.0**14)

    def _nearest(self, values: Tensor, scales: Tensor) -> Tensor:
        scaled = (self._grouped(values) / scales[:, :, None]).flatten(1)[:, : values.shape[1]]
        sizes = torch.tensor(_E2M1_SIZES, device=values.device)
        index = torch.bucketize(scaled.abs(), (sizes[1:] + sizes[:-1]) / 2, out_int32=True)
        return index.to(torch.uint8).add_(scaled < 0, alpha=8)


@dataclass(frozen=True)
class Nvfp4(_Fp4):
    """The scales are E4M3. A checkpoint has one factor for a matrix, but matrices are stacked, so each row has one."""

    label = "NVFP4"
    name = "nvfp4"
    has_factors = True
    group = 16

    def encode(self, values: Tensor) -> Codes:
        wanted = self._grouped(values.abs()).amax(2).float() / _E2M1_SIZES[-1]
        factor = (wanted.max() / fp8.LARGEST).clamp(min=fp8.SMALLEST_SCALE)
        scales = fp8.narrowed((wanted / factor).clamp(min=2.0**-9), FP8)
        return Codes(self._nearest(values, scales.float() * factor), scales, factors=factor.repeat(len(values)))

    def unpack(self, matrix: Matrix) -> Codes:
        codes = super().unpack(matrix)
        return codes._replace(scales=codes.scales.view(FP8))


@dataclass(frozen=True)
class Mxfp4(_Fp4):
    """A scale is a byte e, which stands for 2 ** (e - 127)."""

    label = "MXFP4"
    name = "mxfp4"
    group = 32
    largest_exponent: ClassVar[int] = 158  # of a scale's byte. The kernels cannot take more

    def encode(self, values: Tensor) -> Codes:
        wanted = self._grouped(values.abs()).amax(2).float() / _E2M1_SIZES[-1]
        scales = (wanted.log2().ceil() + 127).clamp(1, self.largest_exponent).to(torch.uint8)
        return Codes(self._nearest(values, self._scales_of(scales)), scales)

    def _scales_of(self, scales: Tensor) -> Tensor:
        return (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)  # 2 ** -127 is subnormal


@dataclass(frozen=True)
class Fp8Weights(Packed):
    """E4M3 codes, as bytes."""

    label = "weight-only FP8"
    name = "fp8_weights"
    code = layout.E4M3
    has_factors = True
    group = fp8.BLOCK

    def encode(self, values: Tensor) -> Codes:
        codes, factors = fp8.quantized(values, (1, values.shape[1]))
        return Codes(as_stored(codes), torch.ones_like(self._grouped(values)[:, :, 0]), factors=factors[:, 0])

    def pack(self, given: Codes) -> Matrix:
        """Moves the size of each row's scales into its factor, so that float16 holds them.

        That is a power of two, so a slice of the columns is rounded as the whole row would be.
        """
        largest = given.scales.abs().amax(1).float().clamp(min=torch.finfo(torch.float32).tiny).log2().ceil().exp2()
        factors = largest if given.factors is None else largest * given.factors
        return super().pack(Codes(given.codes, given.scales / largest[:, None], factors=factors))

    def _values_of(self, codes: Tensor) -> Tensor:
        return codes.view(FP8).float()
