"""The FP8 weight format: E4M3 values, with a float32 scale for each row or for each square block.

A single token is multiplied by weights that `matvec` widens, so its inputs stay exact. The inputs of more tokens are
quantised to FP8, by a kernel that also applies the norm or the gate before the projection.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monoserve_kernels import fp8
from monoserve_kernels.fp8 import BLOCK, FP8
from monoserve_kernels.launch import is_hopper
from monoserve_kernels.operation import Operation, ceil_div
from monoserve_kernels.products.activation import activate
from monoserve_kernels.products.matmul import matmul
from monoserve_kernels.products.matvec import matvec
from monoserve_kernels.products.projection import (
    FITS_L2,
    LONGEST_SLAB_ROW,
    Cell,
    Empty,
    Matrix,
    Projection,
    Quantized,
    Scratch,
    Slab,
    Tile,
    WeightFormat,
)
from monoserve_kernels.products.quantize import dequantize_inputs, quantize

_ALIGNMENT = 4  # tokens: cuBLAS needs the scales of each run of inputs to start on 16 bytes
_CUBLAS_HAS_BLOCKS = [int(part) for part in (torch.version.cuda or "0").split(".")] >= [12, 9]

# For one token: plain, gated and added. With two tokens, widening the weights would take longer than reading them.
_SLABS = (Slab(16384, 8), Slab(32768, 8), Slab(32768, 8))
# For scales by row. A key is the most tokens for its row, and the columns are plain and added.
_ROW_TILES = {
    64: (Tile(64, 32, 128, 6), Tile(64, 32, 256, 4)),
    128: (Tile(128, 64, 128, 4), Tile(128, 32, 256, 4)),
    256: (Tile(128, 128, 128, 6), Tile(128, 64, 128, 6)),
    1024: (Tile(128, 128, 128, 3), Tile(128, 128, 128, 6)),
}
_ROWS_FOR_MORE = Tile(128, 256, 128, 3, 8, persistent=True)
_BLOCK_TILES = (Tile(64, 32, BLOCK, 5), Tile(64, 128, BLOCK, 4))  # up to 64 tokens, and more
_NARROW_ROWS = 2048  # with few tokens, cuBLAS's tiles leave most of the card idle on a small matrix of no more rows
_NARROW_TILES = (Tile(64, 16, BLOCK, 8), Tile(64, 32, BLOCK, 6))  # up to 64 tokens, and up to 256
_EXPERT_TILES = (Tile(16, 128, BLOCK, 3), Tile(64, 128, BLOCK, 4, span=4))  # up to 8 tokens an expert, and more


@dataclass(frozen=True)
class Fp8(WeightFormat):
    """A matrix can be rounded in blocks of any shape, but the kernels take only squares of `BLOCK`."""

    block: tuple[int, int] | None = None  # the rows and columns that share a scale; None is a whole row

    label = "FP8"
    fuses_gate = False

    @property
    def name(self) -> str:
        return "fp8_blocks" if self.block else "fp8_rows"

    def block_for(self, inputs: int) -> tuple[int, int]:
        """Returns the rows and columns that share a scale, in a matrix with this many inputs."""
        return self.block or (1, inputs)

    def cells(self, inputs: int) -> tuple[Cell, ...]:
        return Cell(1, 1, FP8), Cell(*self.block_for(inputs), torch.float32)

    def runs_on(self, device: torch.device) -> bool:
        return fp8.has_fp8(device)

    def suits(self, parts: Sequence[int], inputs: int) -> bool:
        if not self.block:
            return inputs % 16 == 0 and all(rows % 8 == 0 for rows in parts)
        return self.block == (BLOCK, BLOCK) and all(size % BLOCK == 0 for size in (inputs, *parts))

    def allocate_scratch(self, empty: Empty, inputs: Iterable[tuple[int, int]]) -> tuple[Tensor, ...]:
        """Allocates flat buffers for quantised inputs and for their scales."""
        shapes = [(_padded(tokens), width) for tokens, width in inputs]
        values = max(tokens * width for tokens, width in shapes)
        scales = max(tokens * ceil_div(width, BLOCK) for tokens, width in shapes)
        return empty((values,), FP8), empty((scales,), torch.float32)

    def quantize(self, values: Tensor) -> Matrix:
        return Matrix(self, tuple(values.shape), fp8.quantized(values, self.block_for(values.shape[1])))

    def dequantize(self, matrix: Matrix) -> Tensor:
        values, scales = matrix.tensors
        return fp8.dequantized(values, scales, self.block_for(matrix.shape[1]))

    def quantizes_inputs(self, count: int, projection: Projection) -> bool:
        shape = projection.weight.shape
        return count > 1 or len(shape) == 3 or shape[1] * (2 if projection.gate else 1) > LONGEST_SLAB_ROW

    def project(self, x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
        count, gate = x.shape[0], projection.gate
        if not self.quantizes_inputs(count, projection):
            matvec(x, projection, out, _SLABS[1 if gate else 2 if projection.added else 0])
            return
        inputs = self._quantize_inputs(x, projection, scratch)
        if gate:
            _scaled_matmul(product := scratch.gate_up[:count], inputs, projection._replace(gate=None), scratch.normed)
            activate(product, gate, out)
        else:
            _scaled_matmul(out, inputs, projection, scratch.normed)

    def expert_inputs(self, x: Tensor, projection: Projection, scratch: Scratch) -> Quantized:
        return self._quantize_inputs(x, projection, scratch)

    def expert_tile(self, tokens: int, projection: Projection, itemsize: int) -> Tile:
        return _EXPERT_TILES[tokens > 8] if is_hopper() else Tile(64, 64, BLOCK, 4)

    def _quantize_inputs(self, x: Tensor, projection: Projection, scratch: Scratch) -> Quantized:
        count, inputs, (values, scales) = x.shape[0], projection.weight.shape[-1], scratch.of_formats[self.name]
        padded, runs = _padded(count), inputs // BLOCK if self.block else 1
        out = Quantized(values[: padded * inputs].view(-1, inputs), scales[: runs * padded].view(runs, -1), count)
        quantize(x, projection.norm, projection.input_gate, out)
        return out


def _padded(tokens: int) -> int:
    return ceil_div(tokens, _ALIGNMENT) * _ALIGNMENT


def _choose_tile(count: int, projection: Projection, result: torch.dtype) -> Tile | None:
    """Chooses the tile of `matmul` for quantised inputs, or None for cuBLAS.

    cuBLAS is mostly faster with scales by block, but supports them only on Hopper and from CUDA 12.9 on.
    """
    if not is_hopper() or result.itemsize == 4:
        return Tile(64, 64, BLOCK, 3)
    if projection.weight.format.name == "fp8_rows":
        return next((row[projection.added] for most, row in _ROW_TILES.items() if count <= most), _ROWS_FOR_MORE)
    rows, inputs = projection.weight.shape
    if count <= 256 and rows <= _NARROW_ROWS and rows * inputs <= FITS_L2:
        return _NARROW_TILES[count > 64]
    in_cublas = count > 2 and _CUBLAS_HAS_BLOCKS and inputs % (4 * BLOCK) == 0
    return None if in_cublas else _BLOCK_TILES[count > 64]


def _launch(out: Tensor, x: Quantized, projection: Projection, spare: Tensor) -> None:
    if tile := _choose_tile(x.tokens, projection, out.dtype):
        matmul(x.values, projection, out, tile, x.scales)
        return
    values, scales = projection.weight.tensors
    # Padded inputs give a product that is too long for `out`. That is rare: only the largest graph may need padding.
    into = None if x.values.shape[0] > x.tokens else spare[: x.tokens] if projection.added else out
    # The public torch.nn.functional.scaled_mm has no `out`, so it would allocate its result in every step.
    product = torch._scaled_mm(x.values, values.T, x.scales.T, scales.T, out_dtype=out.dtype, out=into)
    _finish(product[: x.tokens] if into is None else into, projection, out)


def _twin(out: Tensor, x: Quantized, projection: Projection, spare: Tensor) -> None:
    """Multiplies quantised inputs by an FP8 weight, and applies the bias and the residual sum, but no norm or gate.

    If the projection is added, `spare` must be as wide as `out`.
    """
    _finish(dequantize_inputs(x) @ projection.weight.dequantize().T, projection, out)


def _finish(product: Tensor, projection: Projection, out: Tensor) -> None:
    if projection.bias is not None:
        product += projection.bias
    if product is not out:
        (out.add_ if projection.added else out.copy_)(product)


_scaled_matmul = Operation(_launch, _twin)
