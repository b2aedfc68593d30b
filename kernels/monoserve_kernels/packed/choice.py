"""Chooses the kernel and the tile for a packed matrix. The tables were measured on an H200, within whole steps.

Start-up compiles kernels by trying each power of two of the token count. So any other count must get a tile that some
power of two up to it gets, or the same as the next one above.
"""

import functools

from monoserve_kernels.launch import has_gluon, is_hopper
from monoserve_kernels.operation import ceil_div, power_of_2
from monoserve_kernels.packed.widen import Encoding
from monoserve_kernels.products.projection import Tile

MOST_NORMED = 2  # tokens. Every program repeats the norm, so more tokens leave it to a kernel of its own
MOST_SPLITS, WIDEST_SPLIT = 4, 128  # of one tile, and the most tokens that such a tile has
MOST_PARTIALS = 2**23  # the sums that splits can leave for each other
_SHARED, _HALF_SHARED, _LEAST_SHARED = 212 * 1024, 106 * 1024, 96 * 1024  # bytes for stages; the last is on any card
_PLAIN = Tile(16, 64, 64, 2, slices=0)
_STEP_US = {32: 0.40, 64: 0.49, 128: 0.72, 256: 1.31}  # for 128 rows and 128 inputs in `hopper.py`, by a tile's tokens

# For up to 16 tokens: the rows, slices, stages and warps. The columns are for a matrix with many strips for each
# multiprocessor, with a few, with at most two, and with at most two that are long.
_FOR_FEW = {
    2: ((64, 4, 3, 8), (32, 8, 3, 8), (32, 8, 4, 8), (32, 16, 3, 16)),
    8: ((64, 2, 6, 4), (32, 4, 5, 4), (16, 4, 8, 4), (16, 8, 4, 8)),
    16: ((64, 2, 4, 4), (32, 4, 4, 4), (32, 4, 6, 8), (32, 8, 4, 8)),
}
_FOR_MORE = (Tile(128, 128, 64, 3), Tile(64, 128, 64, 4), Tile(64, 64, 128, 3), Tile(32, 64, 128, 4))  # in `sliced.py`
_FOR_SMALL = Tile(32, 32, 128, 3, slices=2)
# A key is the most tokens that an expert gets on average. The columns are gated and plain.
_FOR_FEW_PAIRS = {2: (Tile(8, 128, 128, 5), Tile(8, 64, 128, 4, 2)), 8: (Tile(16, 128, 128, 3),) * 2}


@functools.cache  # this runs in every eager launch
def for_tokens(
    count: int, shape: tuple[int, ...], has_norm: bool, encoding: Encoding, itemsize: int, at_once: int
) -> Tile:
    """Chooses for a matrix of `shape`, on a card with `at_once` multiprocessors."""
    (rows, inputs), tokens = shape, power_of_2(count)
    if itemsize == 4:
        return _PLAIN
    if tokens <= 16:
        strips, tokens = rows / 16 / at_once, 8 if tokens == 4 else tokens
        column = 0 if strips >= 5 else 1 if strips > 2 else 2 if inputs <= 4096 else 3
        tile_rows, slices, stages, warps = _FOR_FEW[max(tokens, 2)][column]
        tile = Tile(tokens, 16 if strips <= 1 else tile_rows, 128, stages, warps, slices=slices)
        return _fitted(tile, inputs, encoding, has_norm and tokens <= MOST_NORMED)
    if not has_gluon():
        large = (each for each in _FOR_MORE if ceil_div(rows, each.rows) * (tokens // each.tokens) >= at_once)
        return _fitted(next(large, _FOR_SMALL), inputs, encoding)
    across, steps = ceil_div(rows, 128), ceil_div(inputs, 128)
    # From this count on, tiles of 256 tokens fill the card. The count itself must take them, to have them compiled.
    filling = max(power_of_2(ceil_div(256 * at_once * 9 // 10, across)), 1024)
    sizes = [tokens] if count <= 128 else [64, 128] if count < filling else [256] if count == filling else [128, 256]
    size = min(sizes, key=lambda each: _best_split(each, count, across, steps, at_once))
    return _persistent(size, 128, encoding, size <= 64 and across > at_once)


def for_chosen(shape: tuple[int, ...], is_gated: bool, encoding: Encoding, top_k: int, at_once: int) -> Tile:
    """Chooses for experts that read one token each, without their lists."""
    _, rows, inputs = shape
    if not is_gated:
        return _fitted(Tile(1, 16, 128, 4, 16, slices=16), inputs, encoding, experts=power_of_2(top_k))
    return _fitted(Tile(1, 64 if rows * top_k >= 128 * at_once else 32, 128, 3, slices=4), inputs, encoding, True)


def for_experts(tokens: int, shape: tuple[int, ...], is_gated: bool, encoding: Encoding, itemsize: int) -> Tile:
    """Chooses for experts that get this many tokens each on average."""
    if itemsize == 4:
        return _PLAIN
    if few := next((row for most, row in _FOR_FEW_PAIRS.items() if tokens <= most), None):
        return _fitted(few[not is_gated], shape[2], encoding)
    size = min(power_of_2(2 * tokens), 128)
    if has_gluon():
        return _persistent(size, 128 if size == 32 else 256, encoding, size == 32)
    return _fitted(Tile(size, 128, 64, 3), shape[2], encoding)


def programs_together(tile: Tile, encoding: Encoding) -> int:
    """Returns how many programs of a persistent tile a multiprocessor takes."""
    has_few_sums = tile.tokens <= 64 and tile.rows == 128
    return 2 if has_few_sums and tile.stages * _stage_bytes(tile, encoding) <= _HALF_SHARED else 1


def splits_for(tile: Tile, count: int, across: int, steps: int, programs: int) -> int:
    return _best_split(tile.tokens, count, across, steps, programs)[1]


@functools.cache
def _best_split(tokens: int, count: int, across: int, steps: int, programs: int) -> tuple[float, int]:
    """Returns the least time that a product may take in tiles of `tokens`, and the splits of each tile for that."""
    down = ceil_div(count, tokens)
    ends_with_half = tokens > 64 and (count - 1) % tokens < tokens // 2  # such a tile is multiplied at half its width
    whole = down - ends_with_half

    def microseconds(splits: int) -> float:
        rounds, whole_rounds = (ceil_div(tiles * across * splits, programs) for tiles in (down, whole))
        step = whole_rounds * _STEP_US[tokens] + (rounds - whole_rounds) * _STEP_US[max(tokens // 2, 32)]
        return ceil_div(steps, splits) * step + rounds * (1 + (splits > 1) * (1.2 + splits * tokens / 128))

    most = min(MOST_SPLITS, steps, MOST_PARTIALS // (down * across * 128 * tokens)) if tokens <= WIDEST_SPLIT else 1
    return min((microseconds(splits), splits) for splits in range(1, max(most, 1) + 1))


def _stage_bytes(tile: Tile, encoding: Encoding) -> int:
    scales = 4 * ceil_div(tile.columns, encoding.group * encoding.run) * (1 + encoding.has_zeros)
    return tile.slices * (tile.rows * (tile.columns // 2 * encoding.planes + scales) + 2 * tile.tokens * tile.columns)


def _persistent(tokens: int, rows: int, encoding: Encoding, by_twos: bool) -> Tile:
    tile = Tile(tokens, rows, 64 if tokens == 256 else 128, 1, persistent=True)
    return tile._replace(stages=min((_HALF_SHARED if by_twos else _SHARED) // _stage_bytes(tile, encoding), 10))


@functools.cache
def _fitted(tile: Tile, inputs: int, encoding: Encoding, has_norm: bool = False, experts: int = 1) -> Tile:
    """Shrinks a tile of `sliced.py` for a short row, for larger scales or codes, and for a smaller card.

    It may take little more shared memory than it was measured with, or fewer programs would run at once.
    """
    measured = tile.stages * _stage_bytes(tile, encoding._replace(planes=1, group=128, run=1, has_zeros=False))
    room = (_SHARED if is_hopper() else _LEAST_SHARED) - has_norm * 2 * tile.tokens * inputs  # a norm keeps them all
    while tile.slices > experts and (
        tile.slices * 256 > inputs * experts or 3 * _stage_bytes(tile, encoding) > min(1.3 * measured, room)
    ):
        tile = tile._replace(slices=tile.slices // 2, stages=2 * tile.stages)
    size = _stage_bytes(tile, encoding)
    stages = min(max(int(1.1 * measured) // size, 3), max(room // size, 2), tile.stages)
    return tile._replace(stages=stages, warps=min(tile.warps, tile.slices * tile.rows // 16))
