"""Causal attention over the paged KV pool, for any mix of prefill chunks and decoding sequences.

A page may hold anything beyond its sequence's end, NaN included, so both keys and values are masked there. The pages
behind a sliding window belong to other sequences, and are never read.

An image's token may also see later tokens of its own step. Its window still begins where a causal token's would.

Where ranks hold the blocks in turns, items still count the whole sequence's tiles. Each rank reads those that it has,
and also gives the weight of its result, by which the ranks' results are then merged.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from monoserve_kernels.attention.hopper import attend_wide
from monoserve_kernels.attention.layer_kv import LayerKV, key_row
from monoserve_kernels.attention.merge import merge_parts, place_of, sink_of, write_result
from monoserve_kernels.attention.window import first_seen, last_hidden
from monoserve_kernels.attention.work import ITEM_WIDTH, AttentionWork, Parts
from monoserve_kernels.fp8 import as_stored, widen
from monoserve_kernels.launch import is_hopper, launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, tl
from monoserve_kernels.state import Batch, members


@jit()
def add_tile(
    query: Value, keys: Value, values: Value, visible: Value, scale: Value, top: Value, total: Value, weighted: Value
) -> Value:
    """Adds one tile of keys and values to the online softmax, in base 2."""
    IN_FOURS: tl.constexpr = keys.shape[0] >= 32 and keys.shape[1] >= 32  # a smaller tile is repeated to fill a product
    keys, values = widen(keys, query.dtype, IN_FOURS), widen(values, query.dtype, IN_FOURS)
    scores = tl.dot(query, keys.T, input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_top[:, None])
    decay = tl.exp2(top - new_top)
    weighted = tl.dot(weights.to(query.dtype), values, weighted * decay[:, None], input_precision="ieee")
    return new_top, total * decay + tl.sum(weights, 1), weighted


@jit()
def _held_before(tile: Value, TILES: tl.constexpr, RANKS: tl.constexpr, RANK: tl.constexpr) -> Value:
    """Returns how many of a sequence's tiles before this one the rank holds. A block has TILES tiles."""
    return tile // (RANKS * TILES) * TILES + tl.minimum(tl.maximum(tile % (RANKS * TILES) - RANK * TILES, 0), TILES)


@jit("first_row")
def _attend(
    qkv: Pointer,
    pool: Pointer,
    tiles: Value,  # the pool's descriptor
    out: Pointer,
    items: Pointer,
    counts: Pointer,
    parts: Parts,
    pages: Pointer,
    max_blocks: Value,
    first_row: Value,
    scale: Value,
    kv_scales: Pointer,
    sinks: Pointer,
    totals: Pointer,
    ahead: Pointer,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    KV_PARTS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KV_TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    ITEM: tl.constexpr,
    RANKS: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDE: tl.constexpr,
    FIRST: tl.constexpr,  # the wide launch, or a narrow one that has none before it
) -> None:
    # Under PDL the narrow launch runs beside the wide one. It starts once that has waited, so its inputs are ready too.
    if WIDE:
        wait_for_previous()
    release_next()
    if FIRST and not WIDE:
        wait_for_previous()
    kv_head = tl.program_id(0)
    if kv_scales is not None:  # the keys' scale goes into that of the scores, and the values' into the result
        scale *= tl.load(kv_scales + kv_head)
    row = tl.arange(0, ROWS)
    column = tl.arange(0, DIM_BLOCK)[None, :]
    head = kv_head * GROUP + row % GROUP
    # Addresses that were hoisted out of these loops would take the registers that the tiles need.
    for index in tl.range(tl.program_id(1), tl.load(counts + WIDE), tl.num_programs(1), disable_licm=True):
        item = items + index * ITEM
        token = tl.load(item) + row // GROUP
        count = tl.load(item + 1)
        position = tl.load(item + 2)
        own_pages = pages + tl.load(item + 3) * max_blocks
        low = tl.load(item + 4)
        high = tl.load(item + 5)
        real = row // GROUP < count
        inside = real[:, None] & (column < DIM)
        source = qkv + (token * (GROUP * QUERY_STEP + KV_PARTS) * KV_HEADS + head * QUERY_STEP)[:, None] * DIM + column
        query = tl.load(source, mask=inside, other=0.0, cache_modifier=".cg")

        top = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees no key in its split stays zero
        total = tl.zeros([ROWS], tl.float32)
        if sinks is not None:
            top, total = sink_of(sinks, head, real, tl.load(item + 6)), total + 1.0
        weighted = tl.zeros([ROWS, DIM_BLOCK], tl.float32)
        edge = tl.minimum(high, tl.maximum(low, (position + 1) // KV_TILE))  # earlier tiles are seen whole by all rows
        if RANKS > 1:
            low = _held_before(low, BLOCK_SIZE // KV_TILE, RANKS, RANK)
            edge = _held_before(edge, BLOCK_SIZE // KV_TILE, RANKS, RANK)
            high = _held_before(high, BLOCK_SIZE // KV_TILE, RANKS, RANK)
        for masked in tl.static_range(2):
            for tile in tl.range(
                edge if masked else low,
                high if masked else edge,
                num_stages=1 if masked else None,
                disable_licm=masked == 1,
            ):
                first = tile * KV_TILE
                at = key_row(own_pages, first, first_row + kv_head * HEAD_STRIDE, PAGE_STRIDE, BLOCK_SIZE)
                if RANKS > 1:
                    first += (first // BLOCK_SIZE * (RANKS - 1) + RANK) * BLOCK_SIZE
                seen = first + tl.arange(0, KV_TILE)
                written = (seen < (position + count if ahead is None else tl.load(item + 7)))[:, None]
                if masked and not WIDE:  # a whole tile would be a tenth more to read, at a context of 300
                    source_rows = pool + at.to(tl.int64) * DIM + tl.arange(0, KV_TILE)[:, None] * DIM + column
                    written &= column < DIM
                    keys = tl.load(source_rows, mask=written, other=0, cache_modifier=".cg")
                    source_rows += VALUE_STRIDE * DIM
                    values = tl.load(source_rows, mask=written, other=0, cache_modifier=".cg")
                else:
                    keys = tiles.load([at, 0])
                    values = tiles.load([at + VALUE_STRIDE, 0])
                    if masked:
                        values = tl.where(written, values, tl.zeros_like(values))
                asking = (position + row // GROUP)[:, None]
                furthest = asking
                if masked and ahead is not None:
                    own = row[:, None] // GROUP
                    furthest += tl.load(ahead + tl.load(item) + own, mask=own < count, other=0)
                if WINDOW:
                    visible = (seen[None, :] <= furthest) & (seen[None, :] > last_hidden(asking, WINDOW, CHUNKED))
                else:
                    visible = seen[None, :] <= furthest if masked else None
                top, total, weighted = add_tile(query, keys, values, visible, scale, top, total, weighted)

        total = tl.where(total == 0, 1.0, total)
        weighted /= total[:, None]
        if kv_scales is not None:
            weighted *= tl.load(kv_scales + KV_HEADS + kv_head)
        # Read again: kept through the loop, the output's addresses would not fit in registers.
        token = tl.load(item, volatile=True) + row // GROUP
        real = row // GROUP < tl.load(item + 1, volatile=True)
        part = tl.load(item + 6)
        target = place_of(parts, token, real, part) * GROUP * KV_HEADS + head
        write_result(out, parts, part, target, real, column, weighted, top + tl.log2(total), DIM)
        if totals is not None:
            tl.store(totals + target, top + tl.log2(total), mask=real & (part < 0))
    if not FIRST and tl.program_id(0) + tl.program_id(1) == 0:
        wait_for_previous()


def attention_arguments(qkv: Tensor, kv: LayerKV, work: AttentionWork, out: Tensor, kv_tile: int) -> dict[str, Any]:
    """Returns the keywords that both attention kernels take."""
    tiles = kv.descriptor(kv_tile)
    return dict(
        qkv=qkv,
        pool=as_stored(kv.pool),
        tiles=tiles,
        out=out,
        counts=work.counts,
        parts=work.parts,
        pages=kv.pages,
        max_blocks=kv.pages.stride(0),
        first_row=kv.first_row,
        scale=math.log2(math.e) * work.scale,
        kv_scales=kv.scales,
        sinks=kv.sinks,
        **kv.layout.constants,
        GROUP=work.group,
        DIM=out.shape[2],
        DIM_BLOCK=tiles.block_shape[1],
        KV_TILE=kv_tile,
        WINDOW=work.window,
        CHUNKED=work.chunked,
        ITEM=ITEM_WIDTH,
    )


def needs_eight_warps(kv: LayerKV) -> bool:
    """Before Hopper, a tile's addresses take registers too, and fewer warps would spill them at heads above 128.

    Heads of 256 in the usual form keep their warps until eight have been timed on such a card.
    """
    size, is_usual = kv.pool.shape[1], kv.form.query_step == 1 and not kv.form.norms_values
    return not is_hopper() and size > (256 if is_usual else 128)


def holds_two_tiles(kv: LayerKV) -> bool:
    """Returns whether shared memory has room for two tiles. They take five stages, as addresses are loaded too."""
    return is_hopper() and kv.pool.shape[1] * kv.pool.itemsize <= 1024


def _launch(qkv: Tensor, kv: LayerKV, batch: Batch, work: AttentionWork, out: Tensor) -> None:
    tokens, arguments = len(out), attention_arguments(qkv, kv, work, out, work.kv_tile)

    def attend(items: Tensor, programs: int, rows: int, wide: int) -> None:
        launch(
            _attend,
            (kv.layout.kv_heads, programs),
            **arguments,
            QUERY_STEP=kv.form.query_step,
            KV_PARTS=kv.form.kv_parts,
            RANKS=kv.interleave.ranks,
            RANK=kv.interleave.rank,
            totals=work.totals,
            ahead=work.ahead,
            items=items,
            ROWS=rows,
            WIDE=wide,
            FIRST=bool(wide or work.all_narrow),
            num_warps=8 if needs_eight_warps(kv) else 4 if wide or rows > 16 or out.shape[2] > 256 else 2,
            num_stages=5 if wide and holds_two_tiles(kv) else 2,
        )

    # The grids fit the usual batch, since even an idle program takes time; programs stride over any further items.
    if work.in_gluon and not work.all_narrow:
        attend_wide(kv, work, arguments)
    elif not work.all_narrow:
        usual = ceil_div(tokens, work.wide_tokens) + min(tokens // 16, 64)
        attend(work.wide, max(usual, work.wide_programs // work.kv_heads), work.wide_rows, wide=1)
    attend(work.narrow, min(tokens + work.sharing_splits, 256 + work.max_splits), work.narrow_rows, wide=0)
    merge_parts(out, work, work.all_narrow)


def _twin(qkv: Tensor, kv: LayerKV, batch: Batch, work: AttentionWork, out: Tensor) -> None:
    """`qkv` is as `rope_and_store` left it, and `out` is [tokens, query heads, head size]."""
    kv_heads, block_size, dim = kv.layout.kv_heads, kv.layout.block_size, out.shape[2]
    pages, (ranks, rank) = kv.pages, kv.interleave
    if work.shared and int(work.shared.size):  # a shared run is read through its first member's page table
        pages = pages.clone()
        for first, end, low, high in work.shared.runs[: int(work.shared.size)].tolist():
            pages[batch.rows[first:end], low:high] = kv.pages[batch.rows[first], low:high]
    unit = 16  # tokens gathered in one piece; it divides every block size
    alike = defaultdict(list)  # members with as many tokens and pieces as each other are computed together
    for (row, start, end), length in zip(members(batch), batch.lengths[: int(batch.size)].tolist(), strict=True):
        first = first_seen(length - (end - start), work.window, work.chunked) if work.window else 0
        skipped = max(first, 0) // unit * unit
        alike[end - start, ceil_div(length, unit) * unit - skipped].append((row, start, skipped, length - skipped))
    for (count, padded), runs in alike.items():
        rows, starts, skips, lengths = torch.tensor(runs).T[:, :, None]
        firsts = skips + torch.arange(0, padded, unit)
        pieces = kv.rows_of(pages[rows, firsts // (ranks * block_size)], firsts % block_size) // unit
        pieces = pieces.permute(2, 0, 3, 1)  # K/V, member, KV head, piece
        held = as_stored(kv.pool).view(-1, unit * dim).index_select(0, pieces.flatten())
        held = held.view(2, len(runs), kv_heads, padded, dim)
        held[:, :, :, -unit:].masked_fill_((torch.arange(padded - unit, padded) >= lengths)[:, None, :, None], 0)
        places = starts + torch.arange(count)
        asking = (places - starts + lengths - count)[:, None, :, None]
        visible = torch.arange(padded) <= asking + (0 if work.ahead is None else work.ahead[places][:, None, :, None])
        if work.window:
            skip = skips[:, None, None]
            visible &= skip + torch.arange(padded) >= first_seen(skip + asking, work.window, work.chunked)
        if ranks > 1:
            is_foreign = ((skips + torch.arange(padded)) // block_size % ranks != rank)[:, None, None]
            held.masked_fill_(is_foreign.mT, 0)
            visible &= ~is_foreign
        queries = kv.form.queries(qkv, kv_heads)[places].transpose(1, 2).float()
        if count == 1:  # a KV head's query heads then serve as the rows of one product
            queries = queries.view(len(runs), kv_heads, -1, dim)
        widened = held.view(kv.pool.dtype).float()
        keys, values = widened if kv.scales is None else widened * kv.scales[:, None, :, None, None]
        if kv.sinks is not None:  # a further key and value of zeros, whose score is the mask's
            keys, values = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            sinks = kv.sinks.float().view(queries.shape[1], -1, 1).expand(*queries.shape[:3], 1)
            visible = torch.cat([visible.float().log().expand(*queries.shape[:3], -1), sinks], 3)
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=work.scale, enable_gqa=True
        )
        out[places] = attended.reshape(len(runs), -1, count, dim).transpose(1, 2).to(out.dtype)
        if work.totals is not None:
            scores = queries @ keys.repeat_interleave(queries.shape[1] // kv_heads, 1).mT * work.scale
            totals = (scores + (visible if kv.sinks is not None else visible.float().log())).logsumexp(3) / math.log(2)
            work.totals[places] = totals.clamp(min=-1e30).reshape(len(runs), -1, count).mT


paged_attention = Operation(_launch, _twin)
