"""The dense weight format: one tensor in the model's dtype."""

import functools
from dataclasses import dataclass

from torch import Tensor

from monoserve_kernels.launch import is_hopper, multiprocessors
from monoserve_kernels.operation import ceil_div, power_of_2
from monoserve_kernels.products.matmul import matmul
from monoserve_kernels.products.matvec import matvec
from monoserve_kernels.products.project import normalize, project_unfused
from monoserve_kernels.products.projection import (
    FITS_L2,
    LONGEST_SLAB_ROW,
    Cell,
    Matrix,
    Projection,
    Scratch,
    Slab,
    Tile,
    WeightFormat,
)

_HEAD_ROWS = 2**16
_ROUTER_ROWS = 256
_SHARED_BYTES = 228 * 1024  # of a multiprocessor of Hopper
_BYTES_BESIDE = 2048  # that a program takes of those, beside its tiles
_WIDEST_FOR_TWO = 2048  # in a wider model, the sums of a slab for two tokens fall behind Hopper's memory

# A key is the most tokens for its row. The columns are plain, gated, added, and a large output head. None is cuBLAS.
_Table = dict[int, tuple[Slab | Tile | None, ...]]
_FOR_SMALL: _Table = {
    1: (Slab(4096, 2), Slab(4096, 1), Slab(8192, 4)),
    2: (Slab(8192, 2), Slab(8192, 2), Slab(8192, 4)),
    4: (Tile(16, 32, 256, 6), Tile(16, 32, 128, 6), Slab(8192, 4)),
    64: (Tile(64, 32, 128, 4), Tile(64, 16, 128, 4), Tile(64, 16, 256, 4)),
    128: (Tile(64, 64, 128, 4), Tile(64, 64, 64, 5), Tile(64, 32, 256, 4)),
    256: (Tile(128, 64, 64, 6), Tile(128, 64, 64, 4), Tile(64, 32, 256, 4)),
}
_FOR_LARGE: _Table = {
    1: (Slab(8192, 8), Slab(16384, 8), Slab(32768, 16), Slab(8192, 4)),
    2: (Slab(16384, 8), Slab(16384, 4), Slab(16384, 8), Slab(8192, 4)),
    16: (Tile(16, 64, 256, 4), Tile(16, 16, 256, 4), Tile(16, 32, 256, 6), Tile(16, 64, 128, 5)),
    64: (Tile(64, 32, 128, 4), Tile(64, 32, 64, 4), Tile(64, 32, 256, 4), Tile(64, 128, 64, 3)),
    128: (Tile(128, 64, 64, 8), Tile(128, 32, 64, 3), None, Tile(128, 128, 64, 4)),
    256: (Tile(128, 128, 64, 6), None, None, None),
}
_FOR_MORE = (None, Tile(128, 128, 64, 3, 8, persistent=True), None, None)
_FOR_ROUTERS = Tile(64, 16, 256, 4)
_FOR_SHORT_ROUTERS = Slab(8192, 4)  # of up to 32 rows, which would make only two tiles
_FOR_BIASED_SUMS = Tile(128, 256, 64, 3, 8, persistent=True)  # cuBLAS would leave the bias to a kernel of its own
_FOR_ONE_ROW = Slab(4096, 4)  # such as a shared expert's gate, with any number of tokens

# A key is the most tokens that an expert gets on average. The columns are gated and plain.
_EXPERT_TILES = {
    8: (Tile(16, 32, 256, 3), Tile(16, 32, 256, 3)),
    16: (Tile(32, 64, 128, 3), Tile(32, 128, 128, 3)),
    64: (Tile(64, 64, 64, 4), Tile(64, 128, 64, 4)),
}
_EXPERTS_FOR_MORE = (Tile(128, 128, 64, 4, 8), Tile(128, 256, 64, 3, 8))


@dataclass(frozen=True)
class Dense(WeightFormat):
    label = "dense"
    name = "dense"

    def cells(self, inputs: int) -> tuple[Cell, ...]:
        return (Cell(1, 1, None),)

    def quantize(self, values: Tensor) -> Matrix:
        return dense(values)

    def dequantize(self, matrix: Matrix) -> Tensor:
        return matrix.tensors[0]

    def project(self, x: Tensor, projection: Projection, out: Tensor, scratch: Scratch) -> None:
        pieces = choose(x.shape[0], projection)
        if isinstance(pieces, Slab):
            matvec(x, projection, out, pieces)
        elif pieces:
            matmul(normalize(x, projection, scratch), projection, out, pieces)
        else:
            project_unfused(x, projection, projection.weight.tensors[0], out, scratch)

    def expert_tile(self, tokens: int, projection: Projection, itemsize: int) -> Tile:
        if itemsize == 4 or not is_hopper():  # these tiles fit any card's shared memory
            return Tile(16 if tokens <= 16 else 64, 64, 128 // itemsize, 3)
        tiles = next((row for most, row in _EXPERT_TILES.items() if tokens <= most), _EXPERTS_FOR_MORE)
        tile = tiles[not projection.gate]
        if tile.columns > 64 and projection.weight.shape[2] % 128:  # a short row would end with a half-empty load
            return Tile(tile.tokens, 64, 64, 5)
        return tile


DENSE = Dense()


def dense(values: Tensor) -> Matrix:
    """Wraps a tensor of floats as a matrix, without copying it."""
    return Matrix(DENSE, tuple(values.shape), (values,))


def choose(count: int, projection: Projection) -> Slab | Tile | None:
    """Chooses the kernel for `count` tokens: a slab for `matvec`, a tile for `matmul`, or None for cuBLAS."""
    count, (rows, inputs), values = power_of_2(count), projection.weight.shape, projection.weight.tensors[0]
    if count == 2 and min(rows, inputs) > _WIDEST_FOR_TWO and is_hopper():
        count = 4
    pieces, is_small = _look_up(count, rows, inputs, 1 if projection.gate else 2 if projection.added else 0)
    parts = 2 if projection.gate else 1
    if projection.added and projection.bias is not None and count > 1024:
        pieces = _FOR_BIASED_SUMS
    if not isinstance(pieces, Tile):
        return pieces if inputs * parts <= LONGEST_SLAB_ROW else None
    # Tiles need Hopper's shared memory, and TMA needs every row to start on 16 bytes.
    if not is_hopper() or values.itemsize != 2 or inputs % 8 or rows // parts % 8:
        return None
    if count > 64 and not is_small:  # compute-bound, so cuBLAS gets a shape whose tiles would leave the card idle
        tiles = ceil_div(count, pieces.tokens) * ceil_div(rows // parts, pieces.rows)
        at_once = multiprocessors(values.device)
        if tiles < 0.7 * ceil_div(tiles, at_once) * at_once:
            return None
    return _fitted(pieces, rows // parts, parts, multiprocessors(values.device)) if count <= 64 else pieces


@functools.cache
def _fitted(tile: Tile, outputs: int, parts: int, at_once: int) -> Tile:
    """Adjusts a tile for few tokens to a matrix that would give it too few programs, or just too many for one wave."""

    def held(each: Tile) -> int:
        """Returns how many programs a multiprocessor has shared memory for."""
        return _SHARED_BYTES // (2 * (each.tokens + parts * each.rows) * each.columns * each.stages + _BYTES_BESIDE)

    programs = ceil_div(outputs, tile.rows)
    if programs < 0.7 * at_once:  # each is alone on a multiprocessor, so it must keep more bytes in flight
        deeper = tile._replace(rows=max(tile.rows // (2 if 2 * programs <= at_once else 1), 16), columns=256)
        return deeper if held(deeper) else tile
    lighter = tile._replace(stages=tile.stages - 1), tile._replace(columns=max(tile.columns // 2, 64))
    return next((each for each in (tile, *lighter) if programs <= held(each) * at_once), tile)


@functools.cache  # this runs in every eager launch
def _look_up(count: int, rows: int, inputs: int, kind: int) -> tuple[Slab | Tile | None, bool]:
    """Returns the entry in column `kind` of the tables, and whether the matrix counts as small."""
    is_small = rows * inputs <= (FITS_L2 if count <= 64 else FITS_L2 * 3 // 4)
    if kind == 0 and rows >= _HEAD_ROWS and not is_small:
        kind = 3
    if rows == 1:
        return _FOR_ONE_ROW, is_small
    if rows <= 32 and kind == 0 and 2 < count <= 32:
        return _FOR_SHORT_ROUTERS, is_small
    if rows <= _ROUTER_ROWS and kind == 0 and 2 < count <= 256:
        return _FOR_ROUTERS, is_small
    table = _FOR_SMALL if is_small else _FOR_LARGE
    return next((row for most, row in table.items() if count <= most), _FOR_MORE)[kind], is_small
