"""Describes a projection: a linear layer, the format of its weight, and what is fused before and after it.

Nothing here launches a kernel. The formats themselves are in `monoserve_kernels.formats`.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.operation import ceil_div, power_of_2

Gate = Literal["silu", "gelu", "clamped"]  # gelu in its tanh form; `activation.gated` defines gpt-oss's clamped gate
Region = tuple[slice, ...]  # a slice of a tensor: its rows, and then its columns
Empty = Callable[[tuple[int, ...], torch.dtype], Tensor]  # allocates a tensor of a shape and a type

FITS_L2 = 2**23  # weights: a matrix up to this size fits in L2 with room to spare
LONGEST_SLAB_ROW = 2**15  # weights: a longer row does not fit in one program's registers
_THIN_SLAB = 2**13  # weights: up to this, a program has registers for twice as many


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weight


class Adapters(NamedTuple):
    """A projection's LoRA matrices in every slot. For experts, the second dimension is the expert."""

    a: Tensor  # [slots, parts * rank, inputs]
    b: Tensor  # [slots, the weight's rows, rank]
    parts: tuple[int, ...]  # the rows of each matrix that is stacked in the weight


class Matrix(NamedTuple):
    """A weight on the device. Only its format, and the kernels that the format chooses, know what the tensors hold."""

    format: WeightFormat
    shape: tuple[int, ...]  # [rows, inputs] or [experts, rows, inputs], in weights, however the tensors pack them
    tensors: tuple[Tensor, ...]  # one for each of the format's `cells`; the first holds the values

    def view(self, region: Region) -> Matrix:
        """Returns a slice that shares this matrix's memory. The slice must not start inside a cell."""
        spans = [range(size)[part] for size, part in zip(self.shape, region, strict=False)]
        cells = self.format.cells(self.shape[-1])
        tensors = (tensor[cell.covering(spans)] for tensor, cell in zip(self.tensors, cells, strict=True))
        return Matrix(self.format, (*map(len, spans), *self.shape[len(spans) :]), tuple(tensors))

    def as_experts(self, count: int) -> Matrix:
        """Returns a view that divides the rows equally among `count` experts."""
        tensors = tuple(tensor.unflatten(0, (count, -1)) for tensor in self.tensors)
        return Matrix(self.format, (count, self.shape[0] // count, self.shape[1]), tensors)

    def expert(self, index: int) -> Matrix:
        return Matrix(self.format, self.shape[1:], tuple(tensor[index] for tensor in self.tensors))

    def dequantize(self) -> Tensor:
        return self.format.dequantize(self)


class Projection(NamedTuple):
    """A linear layer with its fused operations. It is not both gated and added."""

    weight: Matrix  # with a gate, it has two rows for each output, and the gate's rows come first
    bias: Tensor | None = None  # [the weight's rows], or [experts, rows]
    norm: Norm | None = None  # RMS norm of the inputs
    gate: Gate | None = None  # the result is this activation of the product's first half, times its second half
    added: bool = False  # the result is added to what the output holds
    adapters: Adapters | None = None
    input_gate: Gate | None = None  # as `gate`, but of the inputs. Allowed only if the format `quantizes_inputs`


class Scratch(NamedTuple):
    """Buffers for the results between operations that are not fused."""

    normed: Tensor  # [tokens, inputs]
    gate_up: Tensor  # [tokens, 2 * outputs]. Fewer rows do, if there are no adapters and every format `fuses_gate`
    of_formats: Mapping[str, tuple[Tensor, ...]] = MappingProxyType({})  # by name, from `allocate_scratch`
    shrunk: Tensor | None = None  # flat, as is `partial`; `lora.room` gives their sizes
    partial: Tensor | None = None


class Quantized(NamedTuple):
    """Quantised inputs. The tokens are padded to the scales' alignment, and the padding holds arbitrary values."""

    values: Tensor  # [padded tokens, inputs]
    scales: Tensor  # [runs, padded tokens]: a run is the inputs of one token that share a scale
    tokens: int


class Slab(NamedTuple):
    """The launch shape of a matrix-vector kernel."""

    weights: int  # the weights that one program holds, in whole rows
    warps: int

    @functools.cache  # noqa: B019 (slabs are constants, and this runs in every eager launch)
    def fit(self, parts: int, inputs: int) -> tuple[int, int]:
        """Returns a program's rows and warps, if it loads `parts` runs of `inputs` weights for each row."""
        padded = power_of_2(parts) * power_of_2(inputs)
        # Threads that hold mostly padding would have too few loads in flight.
        is_sparse = parts * inputs < 0.7 * padded and padded <= self.weights <= _THIN_SLAB
        weights = self.weights * (2 if is_sparse else 1)
        rows = min(max(weights // padded, 1), 16)
        return rows, min(max(self.warps * rows * padded // weights, 1), 16)


class Tile(NamedTuple):
    """The launch shape of a tensor-core kernel."""

    tokens: int
    rows: int
    columns: int
    stages: int
    warps: int = 4
    persistent: bool = False  # each multiprocessor runs one program, which takes many tiles
    span: int = 1  # the most tiles of rows that a program of `grouped_matmul` takes, one after the other
    slices: int = 1  # the groups of warps that divide the inputs of a packed matrix between them


class Cell(NamedTuple):
    """The rectangle of weights that a run of elements in a format's tensor stands for, as values or as scales."""

    rows: int
    columns: int
    dtype: torch.dtype | None  # None is the model's dtype
    elements: int = 1

    def covering(self, spans: Sequence[range]) -> Region:
        """Returns the slice of the tensor whose elements cover the given rows and columns of weights."""
        sides = zip(spans, (self.rows, self.columns), (1, self.elements), strict=False)
        return tuple(slice(span.start // side * run, ceil_div(span.stop, side) * run) for span, side, run in sides)


class WeightFormat(ABC):
    """How a matrix is held on the device: its tensors, its scratch memory, its kernels and its dequantising twin.

    Subclasses are frozen dataclasses, so formats compare by value.
    """

    label: ClassVar[str]  # what messages call the format
    fuses_gate: ClassVar[bool] = True  # if False, a gated product passes through `Scratch.gate_up` whole
    expert_slabs: ClassVar[tuple[Slab, Slab]] = (Slab(8192, 4), Slab(16384, 4))  # for the up and the down projection

    @property
    @abstractmethod
    def name(self) -> str:
        """The value of the kernels' FORMAT argument, by which they select the code that reads the tensors."""

    @abstractmethod
    def cells(self, inputs: int) -> tuple[Cell, ...]:
        """Returns the layout of each tensor, for a matrix with this many inputs."""

    def runs_on(self, device: torch.device) -> bool:
        return True

    def suits(self, parts: Sequence[int], inputs: int) -> bool:
        """Returns whether the kernels can take a matrix that stacks parts with these numbers of rows."""
        return True

    def allocate(self, shape: tuple[int, int], dtype: torch.dtype, for_values: Empty, for_rest: Empty) -> Matrix:
        """Allocates a matrix for a model of `dtype`. The values have their own allocator, as they may be offloaded."""
        tensors: list[Tensor] = []
        for cell in self.cells(shape[1]):
            size = ceil_div(shape[0], cell.rows), ceil_div(shape[1], cell.columns) * cell.elements
            tensors.append((for_rest if tensors else for_values)(size, cell.dtype or dtype))
        return Matrix(self, shape, tuple(tensors))

    def allocate_scratch(self, empty: Empty, inputs: Iterable[tuple[int, int]]) -> tuple[Tensor, ...]:
        """Allocates the format's entry in `Scratch.of_formats`, large enough for inputs of each of these shapes.

        Its integers are counters, which the runner sets to zero.
        """
        return ()

    @abstractmethod
    def quantize(self, values: Tensor) -> Matrix:
        """Rounds a matrix of floats to this format."""

    @abstractmethod
    def dequantize(self, matrix: Matrix) -> Tensor:
        """Returns the exact floats that a two-dimensional matrix stands for. The twins multiply by them."""

    def quantizes_inputs(self, count: int, projection: Projection) -> bool:
        """Returns whether the inputs of `count` tokens are quantised before the product."""
        return False

    @abstractmethod
    def project(self, x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
        """Chooses and launches the kernels of a projection.

        If the inputs are quantised, this also runs on a CPU, so it must then call only operations that have twins.
        """

    def expert_inputs(self, x: Tensor, projection: Projection, scratch: Scratch) -> Tensor | Quantized:
        """Returns the inputs in the form that `grouped_matmul` needs for this format."""
        return x

    @abstractmethod
    def expert_tile(self, tokens: int, projection: Projection, itemsize: int) -> Tile:
        """Chooses the tile of `grouped_matmul`, for experts that get this many tokens each on average.

        `itemsize` is that of the model's dtype.
        """
