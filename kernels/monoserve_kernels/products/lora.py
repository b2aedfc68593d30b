"""Adds each token's own LoRA adapter to a projection: `shrink` multiplies by A, and `expand` multiplies by B.

Tokens are not sorted by adapter. A tile of tokens is multiplied once for each slot that occurs in it, with the other
tokens masked. A prefill's tiles have one slot, and decode tokens are too few for the waste to matter. Masked tokens are
multiplied as zeros, so an adapter that is not finite would corrupt the other tokens of its tile.
"""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import is_hopper, launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.products.activation import activated, gated
from monoserve_kernels.products.projection import Adapters, Gate, Tile
from monoserve_kernels.state import places_by_value

_MOST_PARTS = 4
# Few tokens give too few programs to fill the card. So `shrink` splits the inputs among programs (split-K), and also
# divides the slots of a tile among several programs, which are called lanes.
_SPLIT_UP_TO = 1024  # tokens
_SPLITS = 8
_LANES = 8
_SHRINK = Tile(64, 64, 128, 4)
_EXPAND = Tile(32, 128, 0, 3)


def room(tokens: int, rank: int) -> tuple[int, int]:
    """Returns the numbers of elements that `Scratch.shrunk` and `Scratch.partial` need."""
    return tokens * _MOST_PARTS * rank, _SPLITS * min(tokens, _SPLIT_UP_TO) * _MOST_PARTS * rank


@jit()
def _either(a: Value, b: Value) -> Value:
    return a | b


@jit()
def _survey(slot_of: Value) -> Value:
    """Returns a 64-bit mask of the slots that occur in a tile, the lowest of those slots, and the highest."""
    present = tl.reduce((slot_of >= 0).to(tl.int64) << tl.maximum(slot_of, 0).to(tl.int64), 0, _either)
    return present, tl.min(tl.where(slot_of >= 0, slot_of, 63)), tl.max(slot_of)


@jit("count")
def _shrink(
    x: Pointer,
    a: Pointer,
    slots: Pointer,
    out: Pointer,
    count: Value,
    SLOT_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    release_next()
    STEPS: tl.constexpr = (INPUTS + SPLITS * COLUMNS - 1) // (SPLITS * COLUMNS)
    split, row = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS * ROWS + tl.arange(0, ROWS)
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    slot_of = tl.load(slots + token, mask=token < count, other=-1)
    present, lowest, highest = _survey(slot_of)
    first, start = lowest + tl.program_id(2), split * STEPS * COLUMNS
    if first <= highest:
        wait_for_previous()
        result = tl.zeros([TOKENS, ROWS], tl.float32)
        for turn in range(((highest - first) // LANES + 1) * STEPS):
            slot = first + turn // STEPS * LANES
            column = (start + turn % STEPS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
            inside = (column < INPUTS) & (present >> slot & 1 == 1)
            inputs = tl.load(x + token[:, None] * INPUTS + column, mask=(slot_of == slot)[:, None] & inside, other=0.0)
            matrix = a + slot.to(tl.int64) * SLOT_SIZE + row[:, None] * INPUTS
            weights = tl.load(matrix + column, mask=(row < WIDTH)[:, None] & inside, other=0.0)
            result = tl.dot(inputs, weights.T, result, input_precision="ieee")
        mine = (slot_of >= first) & ((slot_of - first) % LANES == 0)
        target = out + (split * count + token)[:, None] * WIDTH + row[None, :]
        tl.store(target, result, mask=mine[:, None] & (row < WIDTH)[None, :])
    elif tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        wait_for_previous()


@jit("count")
def _sum_splits(
    partial: Pointer,
    slots: Pointer,
    out: Pointer,
    count: Value,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    adapted = tl.load(slots + i // WIDTH, mask=i < count * WIDTH, other=-1) >= 0
    wait_for_previous()
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partial + split * count * WIDTH + i, mask=adapted, other=0.0)
    tl.store(out + i, total, mask=adapted)


def _launch_shrink(x: Tensor, adapters: Adapters, slots: Tensor, partial: Tensor, out: Tensor) -> None:
    (count, width), inputs, tile = out.shape, x.shape[1], _SHRINK
    rows, columns = min(power_of_2(width), tile.rows), tile.columns * 2 // x.itemsize
    splits = min(_SPLITS, ceil_div(inputs, columns)) if count <= _SPLIT_UP_TO else 1
    lanes = min(_LANES, adapters.a.shape[0])
    launch(
        _shrink,
        (splits * ceil_div(width, rows), ceil_div(count, tile.tokens), lanes),
        x=x,
        a=adapters.a,
        slots=slots,
        out=partial if splits > 1 else out,
        count=count,
        SLOT_SIZE=adapters.a.stride(0),
        INPUTS=inputs,
        WIDTH=width,
        SPLITS=splits,
        LANES=lanes,
        TOKENS=tile.tokens,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=tile.warps,
        num_stages=tile.stages if is_hopper() else 2,
    )
    if splits > 1:
        launch(
            _sum_splits,
            (ceil_div(count * width, 128),),
            partial=partial,
            slots=slots,
            out=out,
            count=count,
            WIDTH=width,
            SPLITS=splits,
            BLOCK=128,
        )


def _shrink_twin(x: Tensor, adapters: Adapters, slots: Tensor, partial: Tensor, out: Tensor) -> None:
    """Writes x @ A.T to `out`, [tokens, parts * rank]. The rows of tokens with no adapter are left alone."""
    for slot, tokens in places_by_value(slots[: len(x)]):
        out[tokens] = x[tokens] @ adapters.a[slot].T


@jit("count")
def _expand(
    shrunk: Pointer,
    b: Pointer,
    slots: Pointer,
    product: Pointer,
    out: Pointer,
    count: Value,
    SLOT_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    TOTAL: tl.constexpr,
    RANK: tl.constexpr,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program computes some rows of one part or, with a gate, the same rows of both parts."""
    release_next()
    WIDTH: tl.constexpr = len(PARTS) * RANK
    part, start, end, first = 0, 0, PARTS[0], tl.program_id(0) * ROWS
    if GATE is None:
        for later in tl.static_range(1, len(PARTS)):
            beyond = first - start - tl.cdiv(end - start, ROWS) * ROWS
            if beyond >= 0:
                part, start, end, first = later, end, end + PARTS[later], end + beyond
    row = first + tl.arange(0, ROWS)
    real = row < end
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    slot_of = tl.load(slots + token, mask=token < count, other=-1)
    present, lowest, highest = _survey(slot_of)
    inside = (token < count if GATE is not None else slot_of >= 0)[:, None] & real[None, :]
    rank = tl.arange(0, RANK)[None, :]
    wait_for_previous()

    at, small = product + token[:, None] * TOTAL + row[None, :], shrunk + token[:, None] * WIDTH + part * RANK + rank
    held = tl.load(at, mask=inside, other=0.0)
    result = tl.zeros([TOKENS, ROWS], tl.float32)
    if GATE is not None:
        up_held = tl.load(at + PARTS[0], mask=inside, other=0.0)
        up = tl.zeros([TOKENS, ROWS], tl.float32)
    for slot in range(lowest, highest + 1):
        matrix = b + tl.cast(slot, tl.int64) * SLOT_SIZE + row[:, None] * RANK + rank
        wanted_rows, mine = real[:, None] & (present >> slot & 1 == 1), (slot_of == slot)[:, None]
        weights = tl.load(matrix, mask=wanted_rows, other=0.0)
        result = tl.dot(tl.load(small, mask=mine, other=0.0), weights.T, result, input_precision="ieee")
        if GATE is not None:
            weights = tl.load(matrix + PARTS[0] * RANK, mask=wanted_rows, other=0.0)
            up = tl.dot(tl.load(small + RANK, mask=mine, other=0.0), weights.T, up, input_precision="ieee")
    if GATE is not None:
        result = gated(result + held, up + up_held, GATE)
        tl.store(out + token[:, None] * PARTS[0] + row[None, :], result, mask=inside)
    else:
        tl.store(at, result + held, mask=inside)


def _launch_expand(
    shrunk: Tensor, adapters: Adapters, slots: Tensor, product: Tensor, gate: Gate | None, out: Tensor
) -> None:
    count, rank, tile = out.shape[0], adapters.b.shape[2], _EXPAND
    tokens = tile.tokens if rank <= 64 and count > 16 else 16
    rows = max(min(tile.rows, 16384 // (rank * out.itemsize)) // (2 if gate else 1), 16)
    across = sum(ceil_div(part, rows) for part in adapters.parts[: 1 if gate else None])
    launch(
        _expand,
        (across, ceil_div(count, tokens)),
        shrunk=shrunk,
        b=adapters.b,
        slots=slots,
        product=product,
        out=out,
        count=count,
        SLOT_SIZE=adapters.b.stride(0),
        PARTS=adapters.parts,
        TOTAL=product.shape[1],
        RANK=rank,
        GATE=gate,
        TOKENS=tokens,
        ROWS=rows,
        num_warps=tile.warps,
        num_stages=tile.stages if rank <= 64 else 1,
    )


def _expand_twin(
    shrunk: Tensor, adapters: Adapters, slots: Tensor, product: Tensor, gate: Gate | None, out: Tensor
) -> None:
    """Adds shrunk @ B.T to the base model's `product`, and applies the gate. With no gate, `product` must be `out`."""
    result = product.to(torch.float32, copy=True)
    for slot, tokens in places_by_value(slots[: len(out)]):
        result[tokens] += expanded(shrunk[tokens], adapters.b[slot], adapters.parts)
    out.copy_(activated(result, gate) if gate else result)


def expanded(shrunk: Tensor, b: Tensor, parts: tuple[int, ...]) -> Tensor:
    """Returns shrunk @ B.T for each part of one adapter, side by side, computed in torch."""
    pairs = zip(shrunk.float().chunk(len(parts), 1), b.float().split(list(parts)), strict=True)
    return torch.cat([inputs @ weights.T for inputs, weights in pairs], 1)


shrink = Operation(_launch_shrink, _shrink_twin)
expand = Operation(_launch_expand, _expand_twin)
