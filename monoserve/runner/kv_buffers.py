"""Allocates what attention needs beside the pool: its work items and its rope tables."""

from collections.abc import Sequence

import torch

from monoserve.core.capacity import Capacity
from monoserve.device.memory import Arena
from monoserve.models.kv_cache import AttentionGroup, KVCache, LayerPlace
from monoserve.models.layer_state import AttentionSpec
from monoserve_kernels.attention.work import AttentionWork
from monoserve_kernels.launch import multiprocessors
from monoserve_kernels.state import Batch, ImageInputs, RequestTable, SharedPrefixes

_ROPE_ROWS = 2**16  # computed at a time, since a table for millions of positions would take many GB on the host


def allocate_kv(
    places: Sequence[LayerPlace],
    capacity: Capacity,
    dtype: torch.dtype,
    batch: Batch,
    table: RequestTable,
    arena: Arena,
    shared: SharedPrefixes | None = None,
    images: ImageInputs | None = None,
) -> KVCache:
    """Returns a model's view of the KV cache, which has no pool yet."""
    groups = {
        spec: AttentionGroup(
            allocate_work(spec, capacity, dtype, places[0], arena, shared=shared, images=images),
            arena.empty((capacity.max_model_len, spec.rope.rotated(spec.head_size)), torch.float32)
            if spec.rotates
            else None,
        )
        for spec in dict.fromkeys(place.spec for place in places)
    }
    return KVCache(batch, table, places, groups, torch.empty(0), images=images)


def allocate_work(
    spec: AttentionSpec,
    capacity: Capacity,
    dtype: torch.dtype,
    place: LayerPlace,
    arena: Arena,
    most_tokens: int = 0,
    shared: SharedPrefixes | None = None,
    images: ImageInputs | None = None,
) -> AttentionWork:
    """`place` is that of any of the model's layers."""
    return AttentionWork.allocate(
        arena.empty,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        block_size=place.layout.block_size,
        dtype=dtype,
        kv_dtype=place.dtype,
        max_members=capacity.max_num_seqs,
        max_tokens=capacity.max_num_batched_tokens,
        multiprocessors=multiprocessors(arena.device),
        scale=spec.scale,
        window=spec.window if spec.window and spec.window < capacity.max_model_len else 0,
        chunked=spec.chunked,
        ahead=images.ahead if images and spec.sees_images_whole else None,
        most_tokens=most_tokens,
        shared=shared,
        max_sharing=capacity.max_sampled,
        max_shared=capacity.max_shared,
        ranks=place.interleave.ranks,
        # The merge takes 64 parts at a time. More pay for a rank that must fill its card with one or two KV heads.
        most_splits=64 if capacity.stage_ranks == 1 else 512,
    )


def initialize_kv(kv: KVCache) -> None:
    """Fills the rope tables, and those of the merge over ranks."""
    if kv.turns:
        kv.turns.initialize()
    for spec, (_, cos_sin) in kv.groups.items():
        for index, rows in enumerate(() if cos_sin is None else cos_sin.split(_ROPE_ROWS)):
            rows.copy_(spec.rope.cos_sin(spec.head_size, len(rows), index * _ROPE_ROWS))
