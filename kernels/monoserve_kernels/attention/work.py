"""Attention's work items, the sizes of their tiles, and the buffers for their partial results.

An *item* is one tile of queries against one range of KV. A tile's rows are (token, query head) pairs of one KV head.
*Narrow* tiles serve members with few tokens, as in decode, which are bound by reading KV. *Wide* tiles serve prefills
and shared prefixes, which are bound by arithmetic. A token that several items serve gets a *part* from each, and the
parts are merged afterwards.

An item is ITEM_WIDTH integers:

0, 1: the first token in the batch, and the number of tokens
2: the first token's position
3: the row whose page table is read
4, 5: the first KV tile and the end one
6: which of its tokens' parts it gives, or -1 if it gives their whole result
7: the number of tokens that have KV in that row
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.launch import has_gluon
from monoserve_kernels.operation import power_of_2
from monoserve_kernels.state import SharedPrefixes

ITEM_WIDTH = 8
_SPLIT_WAVES = 5  # wide items that were split fill the card at most this many times


class Parts(NamedTuple):
    of_tokens: Tensor  # [tokens, 2]: the place of the token's first part, and how many it has. Only for merged tokens
    sums: Tensor  # [places, query heads, head size] float32, each normalised
    weights: Tensor  # [places, query heads] float32: log2 of each softmax denominator


@dataclass(frozen=True)
class AttentionWork:
    group: int  # query heads per KV head
    scale: float  # of the scores
    window: int  # a token sees this many, itself included; 0 for all
    chunked: bool  # the windows do not slide: a token sees back to the last multiple of `window`
    ahead: Tensor | None  # [tokens]: how many later tokens each one sees. A token sees as far as any before it
    all_narrow: bool  # a promise: no member has more tokens than a narrow tile, and nothing is shared
    in_gluon: bool  # wide items go to Hopper's own kernel
    narrow_rows: int
    wide_rows: int
    block_size: int
    kv_tile: int  # tokens of KV read at a time; divides the block size
    wide_keys: int  # that a wide tile takes in one product; a multiple of `kv_tile`
    max_splits: int  # of a member
    sharing_splits: int  # of all narrow members together, in a step with shared runs
    wide_programs: int  # that the card runs at once
    split_places: int  # for the parts of wide items that were split
    shared: SharedPrefixes | None
    counts: Tensor  # [4]: narrow items, wide items, merged tokens, and a counter for handing out wide items
    narrow: Tensor  # [items, ITEM_WIDTH]
    wide: Tensor
    merges: Tensor  # the tokens that have parts
    parts: Parts
    totals: Tensor | None  # [tokens, query heads]: as `Parts.weights`, of the results, if other ranks have more keys

    @classmethod
    def allocate(
        cls,
        empty: Callable[[tuple[int, ...], torch.dtype], Tensor],
        *,
        heads: int,
        kv_heads: int,
        head_size: int,
        block_size: int,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        max_members: int,
        max_tokens: int,
        multiprocessors: int,
        scale: float | None = None,
        window: int = 0,
        chunked: bool = False,
        ahead: Tensor | None = None,
        most_tokens: int = 0,
        shared: SharedPrefixes | None = None,
        max_sharing: int = 0,
        max_shared: int = 0,
        ranks: int = 1,
        most_splits: int = 64,
    ) -> AttentionWork:
        """With `most_tokens`, all tiles are narrow, and hold that many tokens, within a limit on their size.

        At most `max_sharing` tokens of a step are in shared runs, or `max_shared` if each counts once for every run.
        `ranks` hold blocks of `block_size` tokens in turns, so the blocks that shared runs count are that much longer.
        """
        group, shared = heads // kv_heads, None if window else shared
        roomy = head_size <= 128 and dtype.itemsize == 2  # else full tiles overflow shared memory
        wide_rows = max(64 if roomy else 32, power_of_2(group))
        narrow_rows = min(max(16, power_of_2(group * max(most_tokens, 1))), wide_rows)
        kv_tile = min(block_size, 64 if roomy else 32 if head_size * dtype.itemsize <= 512 else 16)
        wide_keys, wide_programs = kv_tile, 2 * multiprocessors
        suits_gluon = dtype.itemsize == 2 and 64 <= head_size <= 512 and group <= 64 and ranks == 1
        if in_gluon := suits_gluon and multiprocessors > 1 and has_gluon():
            wide_rows, wide_programs = 128 if head_size <= 256 else 64, multiprocessors
            wide_keys = min(2**14 // power_of_2(head_size), 128)
            if narrow_rows == 16:  # shared memory then has room for 32 tokens of any head
                kv_tile = max(kv_tile, min(block_size, 32))
        max_splits = min(most_splits, max(4 * multiprocessors // kv_heads, 1))  # four narrow programs fit each
        split_places = 0 if most_tokens else _SPLIT_WAVES * wide_programs * wide_rows // heads
        sharing_places = max_shared + max_sharing if shared else 0  # a part from each run, and the token's own
        sharing_splits = 3 * max_splits if shared else max_splits
        split_items = 2 * sharing_splits if shared else max_splits  # rounding up can double them
        places = split_items * (narrow_rows // group) + split_places + sharing_places
        # An item is full, or the last of a member or a run, or takes at least one of the places for splits.
        wide_items = (max_tokens + sharing_places) // (wide_rows // group) + 2 * max_members + split_places
        return cls(
            group=group,
            scale=scale or head_size**-0.5,
            window=window,
            chunked=chunked and window > 0,
            ahead=ahead,
            all_narrow=bool(most_tokens),
            in_gluon=in_gluon,
            narrow_rows=narrow_rows,
            wide_rows=wide_rows,
            block_size=ranks * block_size,
            kv_tile=kv_tile,
            wide_keys=wide_keys,
            max_splits=max_splits,
            sharing_splits=sharing_splits,
            wide_programs=wide_programs,
            split_places=split_places,
            shared=shared,
            counts=empty((4,), torch.int32),
            narrow=empty((max_members + sharing_splits, ITEM_WIDTH), torch.int32),
            wide=empty((wide_items, ITEM_WIDTH), torch.int32),
            merges=empty((max_tokens,), torch.int32),
            parts=Parts(
                empty((max_tokens, 2), torch.int32),
                empty((places, heads, head_size), torch.float32),
                empty((places, heads), torch.float32),
            ),
            totals=empty((max_tokens, heads), torch.float32) if ranks > 1 else None,
        )

    @property
    def kv_heads(self) -> int:
        return self.parts.weights.shape[1] // self.group

    @property
    def narrow_tokens(self) -> int:
        return self.narrow_rows // self.group

    @property
    def wide_tokens(self) -> int:
        return self.wide_rows // self.group
