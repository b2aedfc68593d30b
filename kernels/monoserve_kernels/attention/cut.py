"""Cuts a batch into attention's work items, once a step, on the device.

A *reader* is a range of the batch's tokens with a range of KV. Each shared run is one, for all its members' tokens.
Each member is one too, from the end of its shared runs on, or from the start of its window. Long reads are split along
the KV until the card is full:

- The narrow readers' KV is divided into even shares, and a reader with more than one share is split. Rounding up can
  add an item for each reader, so there are `max_splits` shares for one reader and one fewer for each further one, down
  to half. The readers that are split then have at most `max_splits` items between them, which the buffers rely on.
  Beside shared runs there are `sharing_splits` shares, so that programs which must wait for a multiprocessor are short.
- Wide items run in waves, and the longest reader is split into the number of parts that should end soonest. They run
  beside the narrow items, so they need not end before those do, and thus leave them most of the card.

No item may be empty, since Hopper's kernel always waits for a first tile. So a wide reader has no more parts than the
cached keys of any of its tiles fill, and one that crosses into a new chunk of a chunked window is not split.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.attention.window import first_seen, last_hidden
from monoserve_kernels.attention.work import ITEM_WIDTH, AttentionWork
from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, power_of_2, tl
from monoserve_kernels.state import Batch, members

# Times are counted in turns. In a turn, a wide program takes one product's keys.
_ITEM_TURNS = 2  # to begin an item and to write its result
_PARTS_A_TURN = 4  # that the merge reads
_LEAST_SHARE = 4  # in KV tiles, of a narrow reader beside shared runs
_PACE = 100  # a multiprocessor reads a narrow tile in this percentage of the time that it needs for a wide one


@jit()
def _first_tile(position: Value, WINDOW: tl.constexpr, CHUNKED: tl.constexpr, KV_TILE: tl.constexpr) -> Value:
    return tl.maximum(last_hidden(position, WINDOW, CHUNKED) + 1, 0) // KV_TILE if WINDOW else 0


@jit()
def _read_readers(batch: Batch, shared: Value, runs: Value, i: Value, real: Value, BLOCK_SIZE: tl.constexpr) -> Value:
    """Returns these readers' first members, first tokens, numbers of tokens, first keys and end keys."""
    first, end, skipped = i - runs, i - runs + 1, i * 0
    length = tl.load(batch.lengths + first, mask=real & (i >= runs), other=0)
    if shared is not None:
        run = shared.runs + 4 * i
        skipped = tl.load(shared.blocks + first, mask=real & (i >= runs) & (runs > 0), other=0)
        skipped = tl.load(run + 2, mask=i < runs, other=skipped) * BLOCK_SIZE
        length += tl.load(run + 3, mask=i < runs, other=0) * BLOCK_SIZE
        first, end = tl.load(run, mask=i < runs, other=first), tl.load(run + 1, mask=i < runs, other=end)
    start = tl.load(batch.starts + first, mask=real, other=0)
    return first, start, tl.load(batch.starts + end, mask=real, other=0) - start, skipped, length


@jit()
def _wide_share(tokens: Value, tiles: Value, turns: Value, cached: Value, beside: Value, LIMITS: tl.constexpr) -> Value:
    """Returns the most turns that a wide item should spend on cached keys. `beside` is the narrow items' time."""
    KV_HEADS: tl.constexpr = LIMITS[0]
    PROGRAMS: tl.constexpr = LIMITS[1]
    PLACES: tl.constexpr = LIMITS[2]
    ITEM_TURNS: tl.constexpr = LIMITS[3]
    PARTS_A_TURN: tl.constexpr = LIMITS[4]
    longest = tl.max(turns)
    n = 1 + tl.arange(0, 64).to(tl.int64)
    share = tl.cdiv(longest, n)
    # An item of half the longest one's length counts as a whole one, since two of those do not fit its time.
    load = tl.sum(tiles.to(tl.int64) * tl.minimum(2 * turns, longest))
    waves = tl.cdiv(load * n * KV_HEADS, longest * PROGRAMS)
    time = tl.maximum(waves * (share + ITEM_TURNS), beside) * PARTS_A_TURN + n
    places = tl.minimum(tl.sum(tl.where(cached > 1, tokens, 0)) * n, 2 * tl.sum(tokens.to(tl.int64) * cached) // share)
    best = tl.min(tl.where((n == 1) | (places <= PLACES), time * 128 + n, 2**62)) % 128
    return tl.cdiv(longest, best.to(tl.int32))


@jit()
def _cut(
    batch: Batch,
    shared: Value,
    ahead: Pointer,
    counts: Pointer,
    narrow: Pointer,
    wide: Pointer,
    merges: Pointer,
    token_parts: Pointer,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_TILE: tl.constexpr,
    TURN: tl.constexpr,  # in KV tiles
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    SHARING: tl.constexpr,
    LIMITS: tl.constexpr,
    PACE: tl.constexpr,
    ITEM: tl.constexpr,
    READERS: tl.constexpr,
) -> None:
    """Every program sizes up the whole batch, to learn where its own reader's items go. Shared runs come first."""
    reader = tl.program_id(0)
    runs = 0 if shared is None else tl.load(shared.size)
    size = runs + tl.load(batch.size)
    if reader >= tl.maximum(size, 1):
        return
    i = tl.arange(0, READERS)
    _, starts, tokens, skips, lengths = _read_readers(batch, shared, runs, i, i < size, BLOCK_SIZE)
    member, start, count, skip, length = _read_readers(batch, shared, runs, reader, reader < size, BLOCK_SIZE)
    positions = tl.where(i < runs, lengths, lengths - tokens)
    spans = tl.cdiv(lengths - skips, KV_TILE) - _first_tile(positions, WINDOW, CHUNKED, KV_TILE)
    is_wide = (i < runs) | (tokens > NARROW)

    narrow_spans = tl.where(is_wide, 0, spans)
    narrow_total = tl.sum(narrow_spans)
    shares = tl.maximum(MAX_SPLITS + 1 - tl.sum((narrow_spans > 0).to(tl.int32)), (MAX_SPLITS + 1) // 2)
    share = tl.maximum(tl.cdiv(narrow_total, shares), 1)
    if runs > 0:
        share = tl.maximum(tl.cdiv(narrow_total, SHARING[0]), SHARING[1])
    splits = tl.cdiv(narrow_spans, share)
    tiles = tl.where(is_wide, tl.cdiv(tokens, WIDE), 1)
    if tl.max(is_wide.to(tl.int32)) > 0:
        if CHUNKED:
            cached = tl.maximum(positions - 1 - last_hidden(lengths - 1, WINDOW, CHUNKED), 0) // (TURN * KV_TILE)
        else:
            cached = ((tl.minimum(positions, WINDOW) if WINDOW else positions) - skips) // (TURN * KV_TILE)
        cached = tl.where(is_wide, cached, 0)
        turns = tl.where(is_wide, tl.cdiv(cached + tl.cdiv(spans, TURN), 2), 0)  # of the reader's middle tile
        beside = narrow_total.to(tl.int64) * LIMITS[0] * PACE // (100 * LIMITS[1] * TURN)
        share = _wide_share(tl.where(is_wide, tokens, 0), tiles, turns, cached, beside, LIMITS)
        splits = tl.where(is_wide, tl.maximum(tl.cdiv(cached, share), 1), splits)

    has_parts = (i < runs) | (skips > 0) | (splits > 1)
    is_merged = has_parts & (i >= runs)
    if reader == 0:
        tl.store(counts, tl.sum(tl.where(is_wide, 0, splits)))
        tl.store(counts + 1, tl.sum(tl.where(is_wide, tiles * splits, 0)))
        tl.store(counts + 2, tl.sum(tl.where(is_merged, tokens, 0)))
        tl.store(counts + 3, 0)
    if reader < size:
        n = tl.sum(tl.where(i == reader, splits, 0))
        goes_wide = (reader < runs) | (count > NARROW)
        j, first_part = tl.arange(0, 256), -1
        if (reader < runs) | (skip > 0) | (n > 1):
            first_part = tl.sum(tl.where((starts <= start) & (start < starts + tokens) & (skips < skip), splits, 0))
            if reader >= runs:
                earlier = tl.minimum(tl.maximum(start - starts, 0), tokens)
                place = tl.sum(tl.where(has_parts, splits * earlier, 0))
                merged = merges + tl.sum(tl.where(is_merged, earlier, 0))
                for done in range(0, count, 256):
                    k = done + j
                    tl.store(merged + k, start + k, mask=k < count)
                    tl.store(token_parts + 2 * (start + k), place + k * (first_part + n), mask=k < count)
                    tl.store(token_parts + 2 * (start + k) + 1, first_part + n, mask=k < count)

        items = wide if goes_wide else narrow
        items += ITEM * tl.sum(tl.where((i < reader) & (is_wide == goes_wide), tiles * splits, 0))
        height, unit = tl.where(goes_wide, WIDE, NARROW), tl.where(goes_wide, TURN, 1)
        down, row = tl.cdiv(count, height), tl.load(batch.rows + member)
        for done in range(0, down * n, 256):
            k = done + j
            split, before = k // down, (down - 1 - k % down) * height  # the tile with the most KV to read goes first
            held = tl.minimum(count - before, height)
            position = tl.where(reader < runs, length, length - count + before)
            low = skip // KV_TILE + _first_tile(position, WINDOW, CHUNKED, KV_TILE)
            end = position + held
            if ahead is not None:
                end += tl.load(ahead + start + before + held - 1)
            high = tl.cdiv(tl.minimum(end, length), KV_TILE)
            units = tl.cdiv(high - low, unit)
            low, high = low + split * units // n * unit, tl.minimum(low + (split + 1) * units // n * unit, high)
            fields = (start + before, held, position, row, low, high, first_part + split, length)
            for field in tl.static_range(ITEM):
                tl.store(items + k * ITEM + field, fields[field], mask=k < down * n)


def _launch(tokens: Tensor, batch: Batch, work: AttentionWork) -> None:
    readers = 2 if work.shared else 1  # for each member, since there are fewer runs than members
    launch(
        _cut,
        (readers * min(len(tokens), len(batch.rows)),),
        batch=batch,
        shared=work.shared,
        ahead=work.ahead,
        counts=work.counts,
        narrow=work.narrow,
        wide=work.wide,
        merges=work.merges,
        token_parts=work.parts.of_tokens,
        NARROW=work.narrow_tokens,
        WIDE=work.wide_tokens,
        BLOCK_SIZE=work.block_size,
        KV_TILE=work.kv_tile,
        TURN=work.wide_keys // work.kv_tile,
        WINDOW=work.window,
        CHUNKED=work.chunked,
        MAX_SPLITS=work.max_splits,
        SHARING=tl.constexpr((work.sharing_splits, _LEAST_SHARE)),
        LIMITS=tl.constexpr((work.kv_heads, work.wide_programs, work.split_places, _ITEM_TURNS, _PARTS_A_TURN)),
        PACE=_PACE,
        ITEM=ITEM_WIDTH,
        READERS=power_of_2(readers * len(batch.rows)),
        num_warps=8,
        pdl=False,
    )


class _Reader(NamedTuple):
    is_run: bool
    row: int
    start: int
    tokens: int
    skip: int  # the keys before this are another reader's
    length: int

    def position(self, before: int = 0) -> int:
        """A shared run's queries all lie beyond its keys."""
        return self.length if self.is_run else self.length - self.tokens + before

    def tiles(self, before: int, held: int, work: AttentionWork) -> range:
        """Returns the KV tiles that `held` of its tokens read."""
        position = self.position(before)
        first = max(first_seen(position, work.window, work.chunked), 0) if work.window else self.skip
        end = position + held + (0 if work.ahead is None else int(work.ahead[self.start + before + held - 1]))
        return range(first // work.kv_tile, ceil_div(min(end, self.length), work.kv_tile))

    def cached(self, work: AttentionWork) -> int:
        """Returns how many keys of earlier steps each of its tiles reads at least."""
        if work.chunked:
            return max(self.position() - first_seen(self.length - 1, work.window, True), 0)
        return min(self.position(), work.window or self.length) - self.skip


def _readers(batch: Batch, work: AttentionWork) -> list[_Reader]:
    runs = work.shared.runs[: int(work.shared.size)].tolist() if work.shared else []
    own, size = members(batch), work.block_size
    skips = work.shared.blocks.tolist() if work.shared and runs else [0] * len(own)
    return [
        _Reader(True, own[first][0], own[first][1], own[end - 1][2] - own[first][1], low * size, high * size)
        for first, end, low, high in runs
    ] + [
        _Reader(False, row, start, end - start, skip * size, length)
        for (row, start, end), skip, length in zip(own, skips, batch.lengths.tolist(), strict=False)
    ]


def _split_wide(readers: list[_Reader], narrow_tiles: int, work: AttentionWork) -> list[int]:
    turn = work.wide_keys // work.kv_tile
    cached = [r.cached(work) // work.wide_keys for r in readers]
    spans = [ceil_div(len(r.tiles(0, r.tokens, work)), turn) for r in readers]
    turns = [ceil_div(first + last, 2) for first, last in zip(cached, spans, strict=True)]
    longest, beside = max(turns), narrow_tiles * work.kv_heads * _PACE // (100 * work.wide_programs * turn)
    load = sum(ceil_div(r.tokens, work.wide_tokens) * min(2 * t, longest) for r, t in zip(readers, turns, strict=True))
    tokens = sum(r.tokens for r, each in zip(readers, cached, strict=True) if each > 1)
    pairs = sum(r.tokens * each for r, each in zip(readers, cached, strict=True))

    def time(n: int) -> int:
        waves = ceil_div(load * n * work.kv_heads, longest * work.wide_programs)
        return max(waves * (ceil_div(longest, n) + _ITEM_TURNS), beside) * _PARTS_A_TURN + n

    fitting = [n for n in range(2, 65) if min(tokens * n, 2 * pairs // ceil_div(longest, n)) <= work.split_places]
    share = ceil_div(longest, min([1, *fitting], key=time))
    return [max(ceil_div(each, share), 1) for each in cached]


def _twin(tokens: Tensor, batch: Batch, work: AttentionWork) -> None:
    """`gather_inputs` must have run, with the same `tokens`."""
    readers = _readers(batch, work)
    wide_readers = [r for r in readers if r.is_run or r.tokens > work.narrow_tokens]
    spans = {r: len(r.tiles(0, r.tokens, work)) for r in readers if not r.is_run and r.tokens <= work.narrow_tokens}
    shares = max(work.max_splits + 1 - len(spans), (work.max_splits + 1) // 2)
    share = max(ceil_div(sum(spans.values()), shares), 1)
    if runs := [r for r in readers if r.is_run]:
        share = max(ceil_div(sum(spans.values()), work.sharing_splits), _LEAST_SHARE)
    splits = {reader: ceil_div(span, share) for reader, span in spans.items()}
    if wide_readers:
        splits |= zip(wide_readers, _split_wide(wide_readers, sum(spans.values()), work), strict=True)

    narrow: list[tuple[int, ...]] = []
    wide: list[tuple[int, ...]] = []
    merges, parts, place = [], [], 0
    for r in readers:
        n, first_part = splits[r], -1
        if r.is_run or r.skip or n > 1:
            first_part = sum(splits[run] for run in runs if 0 <= r.start - run.start < run.tokens and run.skip < r.skip)
        for token in range(r.start, r.start + r.tokens) if first_part >= 0 and not r.is_run else ():
            merges.append(token)
            parts.append((place, first_part + n))
            place += first_part + n
        items, height = (narrow, work.narrow_tokens) if r in spans else (wide, work.wide_tokens)
        unit = 1 if r in spans else work.wide_keys // work.kv_tile
        for split in range(n):
            for before in reversed(range(0, r.tokens, height)):
                tiles = r.tiles(before, held := min(r.tokens - before, height), work)
                units = ceil_div(len(tiles), unit)
                own = tiles[split * units // n * unit : (split + 1) * units // n * unit]
                where = r.position(before), r.row, own.start, own.stop
                items.append((r.start + before, held, *where, first_part + split, r.length))
    assert place <= len(work.parts.sums)
    work.counts.copy_(torch.tensor([len(narrow), len(wide), len(merges), 0]))
    work.narrow[: len(narrow)] = torch.tensor(narrow).view(-1, ITEM_WIDTH)
    work.wide[: len(wide)] = torch.tensor(wide).view(-1, ITEM_WIDTH)
    work.merges[: len(merges)] = torch.tensor(merges)
    work.parts.of_tokens[merges] = torch.tensor(parts, dtype=torch.int32).view(-1, 2)


cut_attention_work = Operation(_launch, _twin)
