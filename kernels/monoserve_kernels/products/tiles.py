"""Which kernel computes a projection, and in what pieces. The tables were measured on an H100, within whole steps."""

from typing import NamedTuple

import torch

from monoserve_kernels.fp8 import BLOCK
from monoserve_kernels.launch import is_hopper, multiprocessors
from monoserve_kernels.operation import ceil_div, power_of_2
from monoserve_kernels.products.projection import Projection


class Slab(NamedTuple):
    """For `matvec`."""

    weights: int  # that a program holds, in whole rows
    warps: int

    def fit(self, per_row: int) -> tuple[int, int]:
        """A program's rows and warps, for rows of this many weights."""
        return min(max(self.weights // per_row, 1), 16), min(self.warps * ceil_div(per_row, self.weights), 16)


class Tile(NamedTuple):
    """For `matmul` and `grouped_matmul`."""

    tokens: int
    rows: int
    columns: int
    stages: int
    warps: int = 4
    persistent: bool = False  # one program to a multiprocessor, each taking many tiles


SMALL = 2**23  # weights: a matrix up to this size fits in L2 with room to spare
_HEAD_ROWS = 2**16
_ROUTER_ROWS = 256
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
_FOR_ROUTERS = Tile(64, 16, 256, 4)

# In FP8. For one token: plain, gated and added. Widening the weights for a second takes longer than reading them.
_FP8_SLABS = (Slab(16384, 8), Slab(32768, 8), Slab(32768, 8))
# By the most tokens, with scales by row: plain, and added.
_FP8_TILES = {
    64: (Tile(64, 32, 128, 6), Tile(64, 32, 256, 4)),
    128: (Tile(128, 64, 128, 4), Tile(128, 32, 256, 4)),
    256: (Tile(128, 128, 128, 6), Tile(128, 64, 128, 6)),
    1024: (Tile(128, 128, 128, 3), Tile(128, 128, 128, 6)),
}
_FP8_FOR_MORE = Tile(128, 256, 128, 3, 8, persistent=True)
_BLOCK_TILES = (Tile(64, 32, BLOCK, 5), Tile(64, 128, BLOCK, 4))  # up to 64 tokens, and more

# For experts. By the most tokens that one gets on average: gated, and plain.
EXPERT_SLABS = (Slab(8192, 4), Slab(16384, 4))
_EXPERT_TILES = {
    8: (Tile(16, 32, 256, 3), Tile(16, 32, 256, 3)),
    16: (Tile(32, 64, 128, 3), Tile(32, 128, 128, 3)),
    64: (Tile(64, 64, 64, 4), Tile(64, 128, 64, 4)),
}
_EXPERTS_FOR_MORE = (Tile(128, 128, 64, 4, 8), Tile(128, 256, 64, 3, 8))
_FP8_EXPERT_TILES = (Tile(64, 64, BLOCK, 4), Tile(64, 128, BLOCK, 3))  # up to 16 tokens, and more
_MOST_FOR_EXPERT_SLABS = 2  # tokens


def quantizes_inputs(count: int, projection: Projection) -> bool:
    return projection.scales is not None and choose(count, projection) is None


def choose(count: int, projection: Projection) -> Slab | Tile | None:
    """The choice changes only at powers of two, so that start-up can compile every kernel by trying those."""
    count, weight = power_of_2(count), projection.weight
    rows, inputs = weight.shape
    parts, is_small = 2 if projection.gate else 1, weight.numel() <= (SMALL if count <= 64 else SMALL * 3 // 4)
    kind = 1 if projection.gate else 2 if projection.added else 0
    if projection.scales is not None:  # tiles need quantised inputs
        return _FP8_SLABS[kind] if count == 1 and inputs * parts <= _LONGEST_SLAB_ROW else None
    if kind == 0 and rows >= _HEAD_ROWS and not is_small:
        kind = 3
    table = _FOR_SMALL if is_small else _FOR_LARGE
    pieces = next((row for most, row in table.items() if count <= most), _FOR_MORE)[kind]
    if rows <= _ROUTER_ROWS and kind == 0 and 2 < count <= 256:
        pieces = _FOR_ROUTERS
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


def choose_for_fp8(count: int, projection: Projection, result: torch.dtype) -> Tile | None:
    """None is cuBLAS, whose products with scales by block are faster, but came with CUDA 12.9 and for Hopper alone."""
    if not is_hopper() or result.itemsize == 4:
        return Tile(64, 64, BLOCK, 3)
    if not projection.is_blocked:
        return next((row[projection.added] for most, row in _FP8_TILES.items() if count <= most), _FP8_FOR_MORE)
    cuda = [int(part) for part in (torch.version.cuda or "0").split(".")]
    in_cublas = count > 2 and cuda >= [12, 9] and projection.weight.shape[1] % (4 * BLOCK) == 0
    return None if in_cublas else _BLOCK_TILES[count > 64]


def suits_expert_slabs(count: int, top_k: int, up: Projection) -> bool:
    """Each token then reads its experts by itself, so few of them may be shared."""
    experts, rows, inputs = up.weight.shape
    count, longest = power_of_2(count), max(2 * inputs, power_of_2(top_k) * power_of_2(rows // 2))
    return (count == 1 or (count <= _MOST_FOR_EXPERT_SLABS and 2 * count * top_k <= experts)) and (
        longest <= _LONGEST_SLAB_ROW
    )


def choose_for_experts(count: int, top_k: int, projection: Projection) -> Tile:
    weight = projection.weight
    each = ceil_div(power_of_2(count) * top_k, len(weight))
    if projection.scales is not None:
        return _FP8_EXPERT_TILES[each > 16 and is_hopper()]
    if weight.itemsize == 4 or not is_hopper():  # these fit any card's shared memory
        return Tile(16 if each <= 16 else 64, 64, 128 // weight.itemsize, 3)
    return next((row for most, row in _EXPERT_TILES.items() if each <= most), _EXPERTS_FOR_MORE)[not projection.gate]
