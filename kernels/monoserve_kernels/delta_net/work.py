"""The delta net's work items for one step, and the scratch that all its layers share.

A member is *short* if it has at most SHORT tokens, which then pass through the recurrence one by one. A *long* member
is cut into *chunks* of at most CHUNK tokens, for the tensor cores. A chunk also ends wherever the matrix is saved.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.delta_net.layout import DeltaShape

SHORT = 8
CHUNK = 64


class Item(NamedTuple):
    """A member. All fields but the first two are positions in its sequence."""

    row: int
    start: int  # its first token's place in the batch
    begin: int
    end: int
    old: int  # the checkpoint before this step
    new: int  # the checkpoint after it
    snapshot: int  # or 0, unless this step writes it


class DeltaWork(NamedTuple):
    counts: Tensor  # [3]: short members, long members and chunks
    short: Tensor  # [members, the fields of an Item]
    long: Tensor
    chunks: Tensor  # [chunks, 3]: the index in `long`, the first position and the end one
    probes: Tensor  # [members, value heads, 2, key size + value size] float32: see crowd.py
    q: Tensor  # [tokens, key heads, key size], convolved and normalised
    k: Tensor
    v: Tensor  # [tokens, value heads, value size], convolved
    decays: Tensor  # [value heads, tokens, 2] float32: from its chunk's start to the token, and from there to the end
    solved: Tensor  # [tokens, value heads, CHUNK]: the weights of its chunk's values in the token's update
    scores: Tensor  # [tokens, value heads, CHUNK]: the weights of its chunk's updates in the token's output

    @classmethod
    def allocate(
        cls,
        empty: Callable[[tuple[int, ...], torch.dtype], Tensor],
        shape: DeltaShape,
        *,
        max_members: int,
        max_tokens: int,
    ) -> DeltaWork:
        """Nothing needs a first value. The tensors from `probes` on hold nothing between one layer and the next."""
        assert shape.max_depth < CHUNK, "all that a step adds to the log must lie in one chunk"
        heads, dtype = shape.value_heads, shape.operand_dtype
        return cls(
            counts=empty((3,), torch.int32),
            short=empty((max_members, len(Item._fields)), torch.int32),
            long=empty((max_members, len(Item._fields)), torch.int32),
            chunks=empty((most_chunks(max_tokens, max_members), 3), torch.int32),
            probes=empty((max_members, heads, 2, shape.key_size + shape.value_size), torch.float32),
            q=empty((max_tokens, shape.key_heads, shape.key_size), dtype),
            k=empty((max_tokens, shape.key_heads, shape.key_size), dtype),
            v=empty((max_tokens, heads, shape.value_size), dtype),
            decays=empty((heads, max_tokens, 2), torch.float32),
            solved=empty((max_tokens, heads, CHUNK), dtype),
            scores=empty((max_tokens, heads, CHUNK), dtype),
        )


def most_long(tokens: int, members: int) -> int:
    return min(tokens // (SHORT + 1), members)


def most_chunks(tokens: int, members: int) -> int:
    """A member can have a partial chunk before its snapshot, before its checkpoint and at its end."""
    return tokens // CHUNK + 3 * max(most_long(tokens, members), 1)
