"""Which kernel computes a projection, and in what pieces. The tables were measured on an H100, within whole steps."""

from typing import NamedTuple

from monoserve_kernels.launch import is_hopper, multiprocessors
from monoserve_kernels.operation import ceil_div, power_of_2
from monoserve_kernels.projection import Projection


class Slab(NamedTuple):
    """For `matvec`."""

    weights: int  # that a program holds, in whole rows
    warps: int


class Tile(NamedTuple):
    """For `matmul`."""

    tokens: int
    rows: int
    columns: int
    stages: int
    warps: int = 4
    persistent: bool = False  # one program to a multiprocessor, each taking many tiles


SMALL = 2**23  # weights: a matrix up to this size fits in L2 with room to spare
_HEAD_ROWS = 2**16
_LONGEST_SLAB_ROW = 2**15

# By the most tokens, a power of two: plain, gated, added, and a large output head. None is cuBLAS.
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
    32: (Tile(32, 32, 256, 4), Tile(32, 16, 256, 3), Tile(32, 32, 256, 4), Tile(32, 128, 128, 4)),
    64: (Tile(64, 32, 128, 4), Tile(64, 16, 128, 3), Tile(64, 32, 256, 4), Tile(64, 128, 64, 3)),
    128: (Tile(128, 64, 64, 8), Tile(128, 32, 64, 3), None, Tile(128, 128, 64, 4)),
    256: (Tile(128, 128, 64, 6), None, None, None),
}
_FOR_MORE = (None, Tile(128, 128, 64, 3, 8, persistent=True), None, None)


def choose(count: int, projection: Projection) -> Slab | Tile | None:
    """The choice changes only at powers of two, so that start-up can compile every kernel by trying those."""
    count, weight = power_of_2(count), projection.weight
    rows, inputs = weight.shape
    parts, is_small = 1 + projection.gated, weight.numel() <= SMALL
    kind = 1 if projection.gated else 2 if projection.added else 3 if rows >= _HEAD_ROWS and not is_small else 0
    table = _FOR_SMALL if is_small else _FOR_LARGE
    pieces = next((row for most, row in table.items() if count <= most), _FOR_MORE)[kind]
    if pieces is None or isinstance(pieces, Slab):
        return pieces if inputs * parts <= _LONGEST_SLAB_ROW else None
    # Tiles need Hopper's shared memory, and TMA needs every row to start on 16 bytes.
    if not is_hopper() or weight.dtype.itemsize != 2 or inputs % 8 or rows // parts % 8:
        return None
    if count > 64 and not is_small:  # bound by arithmetic, so a shape whose tiles leave the card idle is for cuBLAS
        tiles = ceil_div(count, pieces.tokens) * ceil_div(rows // parts, pieces.rows)
        at_once = multiprocessors(weight.device)
        if tiles < 0.7 * ceil_div(tiles, at_once) * at_once:
            return None
    return pieces
