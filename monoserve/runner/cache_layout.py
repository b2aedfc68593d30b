"""Forms the cache groups from what the models declare, and lays their layers out in the pool's pages.

Pages are all of one size, so a group with many layers is cut into several page tables. Gemma-3-27B, for example, has
one table for its 10 full-attention layers and five for its 52 sliding-window layers, with room for 11 layers in a page.

A drafter's layers are a group of their own. They keep all tokens, as the first page table does, so they lie at the end
of that table's pages. A page of their own would be nearly empty: an EAGLE head has one layer, and its target dozens.
The served model's part of a page is thus the same with any drafter or none, and peers that differ in that can still
exchange it.

Within a page, a group's part is [KV head, layer, K/V, token, head size]. Any run of heads is then one run of bytes.

A layer that reads an earlier layer's KV takes no room, and is in no group.

Recurrent layers have no page table. A sequence's states fill the served model's part of a list of pages.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from monoserve.core.cache import DRAFTER, AllTokens, CacheGroup, Policy, Recurrent, Window
from monoserve.core.speculation import MAX_DEPTH
from monoserve.models.config import ModelConfig
from monoserve.models.kv_cache import LayerPlace, StatePlace
from monoserve.models.layer_state import AttentionSpec
from monoserve_kernels.attention.layer_kv import PageLayout
from monoserve_kernels.delta_net.layout import DeltaShape

_TABLE_COST = 0.01  # a page table costs the host time for each block, so it must save this share of the memory
_LONG_CONTEXT = 4  # windows; the pages are sized for a context of this length
_MAX_CUTS = 16  # of one group


@dataclass(frozen=True)
class PoolLayout:
    groups: tuple[CacheGroup, ...]
    dtype: torch.dtype
    page_size: int  # in elements
    served_size: int  # the elements at the front of a page that hold the served model's layers
    served: tuple[LayerPlace, ...]  # one for each attention layer
    drafter: tuple[LayerPlace, ...]
    states: StatePlace | None

    @property
    def num_tables(self) -> int:
        return max(group.tables.stop for group in self.groups)

    @property
    def page_bytes(self) -> int:
        return self.page_size * self.dtype.itemsize

    @property
    def max_pages(self) -> int:
        """Attention counts the pool's rows in 32 bits."""
        return (2**31 - 1) // max(place.layout.page_stride for place in (*self.served, *self.drafter))


class _Need(NamedTuple):
    """What the layers of one group have in common."""

    policy: Policy
    kv_heads: int
    head_size: int

    def layer_size(self, block_size: int) -> int:
        """Returns the elements of one layer's block."""
        return 2 * self.kv_heads * block_size * self.head_size


def lay_out_pool(
    config: ModelConfig,
    drafter: Sequence[AttentionSpec],
    block_size: int,
    dtype: torch.dtype,
    states: DeltaShape | None = None,
) -> PoolLayout:
    """The served model's part depends only on the block size and the types, so that two servers agree on it."""
    served_groups = _group_layers(config.attention, longest=config.max_positions)
    drafter_groups = _group_layers(drafter, longest=0)  # a draft model may catch up from any position
    unit = block_size * math.lcm(*(spec.head_size for spec in (*config.attention, *drafter)))  # whole blocks of rows

    served_size = _choose_page_size(served_groups, block_size)
    if states:  # a page holds at least one head's state, or its log
        least = max(states.checkpoint_bytes, replace(states, max_depth=MAX_DEPTH).log_bytes)
        served_size = max(served_size, least // dtype.itemsize)
    offsets, page_size = [], -(-served_size // unit) * unit
    for need, layers in drafter_groups.items():
        offsets.append(page_size)
        page_size += -(-need.layer_size(block_size) * len(layers) // unit) * unit

    def place(spec: AttentionSpec, table: int, offset: int, index: int, count: int) -> LayerPlace:
        """Places one of `count` layers that share a page, from `offset` on."""
        layout = PageLayout(
            kv_heads=spec.kv_heads,
            block_size=block_size,
            page_stride=page_size // spec.head_size,
            head_stride=count * 2 * block_size,
            value_stride=block_size,
        )
        return LayerPlace(spec, spec.form, table, layout, offset // spec.head_size + index * 2 * block_size, dtype)

    groups: list[CacheGroup] = []
    served: dict[int, LayerPlace] = {}
    for need, layers in served_groups.items():
        first, per_page = groups[-1].tables.stop if groups else 0, served_size // need.layer_size(block_size)
        policy = AllTokens() if drafter and not first else need.policy
        name = "sliding-window attention" if isinstance(need.policy, Window) else "full attention"
        groups.append(CacheGroup(name, policy, range(first, first + math.ceil(len(layers) / per_page))))
        for index, layer in enumerate(layers):
            served[layer] = place(config.attention[layer], first + index // per_page, 0, index % per_page, per_page)
    state_place = StatePlace(states, served_size * dtype.itemsize) if states else None
    if state_place and config.delta_net:
        groups.append(CacheGroup("the delta net", _count_pages(state_place, len(config.delta_net.layers)), range(0)))
    drafting: dict[int, LayerPlace] = {}
    for offset, layers in zip(offsets, drafter_groups.values(), strict=True):
        groups.append(CacheGroup(DRAFTER, AllTokens(), range(1)))
        drafting |= {layer: place(drafter[layer], 0, offset, index, len(layers)) for index, layer in enumerate(layers)}
    places = _of_each_layer(config.attention, served), _of_each_layer(drafter, drafting)
    return PoolLayout(tuple(groups), dtype, page_size, served_size, *places, state_place)


def _group_layers(specs: Sequence[AttentionSpec], longest: int) -> dict[_Need, list[int]]:
    """Returns the layers with each need, those that keep all tokens first. A window counts if it is under `longest`."""
    layers: dict[_Need, list[int]] = defaultdict(list)
    for layer, spec in enumerate(specs):
        policy = Window(spec.window) if spec.window and spec.window < longest else AllTokens()
        if spec.kv_from is None:
            layers[_Need(policy, spec.kv_heads, spec.head_size)].append(layer)
    return dict(sorted(layers.items(), key=lambda each: isinstance(each[0].policy, Window)))


def _choose_page_size(groups: dict[_Need, list[int]], block_size: int) -> int:
    """Weighs the empty room in a long context's pages against the number of page tables."""
    shapes = [(need.layer_size(block_size), len(layers), need.policy) for need, layers in groups.items()]

    def cost(page_size: int) -> float:
        tables = [(math.ceil(count / (page_size // size)), policy) for size, count, policy in shapes]
        pages = sum(count if isinstance(policy, Window) else count * _LONG_CONTEXT for count, policy in tables)
        return pages * page_size * (1 + _TABLE_COST * sum(count for count, _ in tables))

    sizes = {size * math.ceil(count / cuts) for size, count, _ in shapes for cuts in range(1, _MAX_CUTS + 1)}
    return min(sorted(each for each in sizes if all(each >= size for size, _, _ in shapes)), key=cost)


def _count_pages(place: StatePlace, layers: int) -> Recurrent:
    shape, usable = place
    sizes = shape.checkpoint_bytes, shape.log_bytes
    snapshot_pages, log_pages = (math.ceil(layers * shape.value_heads / (usable // size)) for size in sizes)
    return Recurrent(snapshot_pages, log_pages)


def _of_each_layer(specs: Sequence[AttentionSpec], stored: dict[int, LayerPlace]) -> tuple[LayerPlace, ...]:
    return tuple(
        stored[layer] if spec.kv_from is None else stored[spec.kv_from]._replace(form=spec.form)
        for layer, spec in enumerate(specs)
    )
