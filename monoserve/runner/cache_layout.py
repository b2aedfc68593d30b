"""Forms the cache groups from what the models declare, and lays their layers out in the pool's pages.

Pages are all of one size, so a group with many layers is cut into several page tables. Gemma-3-27B, for example, has
one table for its 10 full-attention layers and five for its 52 sliding-window layers, with room for 11 layers in a page.

A drafter's layers are a group of their own. They keep all tokens, as the first page table does, so they lie at the end
of that table's pages. A page of their own would be nearly empty: an EAGLE head has one layer, and its target dozens.
The served model's part of a page is thus the same with any drafter or none, and peers that differ in that can still
exchange it.

Within a page, a group's part is [KV head, layer, K/V, token, head size]. Any run of heads is then one run of bytes.

A layer that reads an earlier layer's KV takes no room, and is in no group.

Recurrent layers have no page table. A sequence's states fill the served model's part of a list of pages. So
does a tower's output for an image.

With several GPUs, every rank has the same page tables and page numbers, and keeps its own heads and layers in them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from monoserve.core.cache import DRAFTER, AllTokens, CacheGroup, Fixed, Policy, Recurrent, Window
from monoserve.core.capacity import Capacity
from monoserve.core.page_map import LayerKV, PageMap, States
from monoserve.core.speculation import MAX_DEPTH
from monoserve.models.config import ModelConfig
from monoserve.models.kv_cache import LayerPlace, StatePlace
from monoserve.models.layer_state import AttentionSpec
from monoserve.models.share import WHOLE, Share
from monoserve_kernels.attention.layer_kv import PageLayout
from monoserve_kernels.delta_net.layout import DeltaShape
from monoserve_kernels.operation import ceil_div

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
    whole: ModelConfig,
    drafter: Sequence[AttentionSpec],
    block_size: int,
    dtype: torch.dtype,
    states: DeltaShape | None = None,
    share: Share = WHOLE,
    image_token_bytes: int = 0,
) -> PoolLayout:
    """The served model's part does not depend on the drafter. `states` has the heads of the share.

    `image_token_bytes` is the size of a tower's output for one token, if there is a tower.
    """
    config, stage = share.narrow(whole), share.layers(whole.num_layers)
    held = {index for index, layer in enumerate(config.attention_layers) if layer in stage}
    delta_layers = config.delta_net.layers if config.delta_net else ()
    served_groups = _group_layers(config.attention, longest=config.max_positions)
    drafter_groups = _group_layers(drafter, longest=0)  # a draft model may catch up from any position
    drafter_block = block_size * share.dcp  # it runs on one rank, which holds all its tokens
    unit = block_size * math.lcm(*(spec.head_size for spec in (*config.attention, *drafter)))  # whole blocks of rows

    # The numbers of pages are those of a stage with all layers. A shorter stage has smaller pages.
    least = max(states.checkpoint_bytes, replace(states, max_depth=MAX_DEPTH).log_bytes) if states else 0
    least = max(least // dtype.itemsize, *(need.layer_size(block_size) for need in served_groups))
    served_size = max(_choose_page_size(served_groups, block_size), least)
    tables = {
        need: ceil_div(len(each), served_size // need.layer_size(block_size)) for need, each in served_groups.items()
    }
    recurrent = _count_pages(StatePlace(states, served_size * dtype.itemsize), len(delta_layers)) if states else None
    if share.pp > 1:
        own = {need: len(held.intersection(layers)) for need, layers in served_groups.items()}
        served_size = max(least, *(ceil_div(own[need], tables[need]) * need.layer_size(block_size) for need in own))
        if states and recurrent:
            cells = states.value_heads * sum(layer in stage for layer in delta_layers)
            sizes = (recurrent.snapshot_pages, states.checkpoint_bytes), (recurrent.log_pages, states.log_bytes)
            served_size = max(served_size, *(ceil_div(cells, pages) * size // dtype.itemsize for pages, size in sizes))
    served_size = max(served_size, image_token_bytes // dtype.itemsize)  # only a toy model's pages are smaller
    offsets, page_size = [], ceil_div(served_size, unit) * unit
    for need, layers in drafter_groups.items():
        offsets.append(page_size)
        page_size += ceil_div(need.layer_size(drafter_block) * len(layers), unit) * unit

    def place(spec: AttentionSpec, table: int, offset: int, index: int, count: int, tokens: int) -> LayerPlace:
        """Places one of `count` layers that share a page, from `offset` on."""
        layout = PageLayout(
            kv_heads=spec.kv_heads,
            block_size=tokens,
            page_stride=page_size // spec.head_size,
            head_stride=count * 2 * tokens,
            value_stride=tokens,
        )
        return LayerPlace(spec, spec.form, table, layout, offset // spec.head_size + index * 2 * tokens, dtype)

    groups: list[CacheGroup] = []
    served: dict[int, LayerPlace] = {}
    for need, layers in served_groups.items():
        first, per_page = groups[-1].tables.stop if groups else 0, served_size // need.layer_size(block_size)
        policy = AllTokens() if drafter and not first else need.policy
        name = "sliding-window attention" if isinstance(need.policy, Window) else "full attention"
        groups.append(CacheGroup(name, policy, range(first, first + tables[need])))
        indices = {layer: index for index, layer in enumerate(filter(held.__contains__, layers))}
        for layer in layers:
            table, index = divmod(indices.get(layer, 0), per_page)  # another stage's layer is never run here
            at = place(config.attention[layer], first + table, 0, index, per_page, block_size)
            served[layer] = at._replace(interleave=share.interleave)
    if recurrent:
        groups.append(CacheGroup("the delta net", recurrent, range(0)))
    if image_token_bytes:
        groups.append(CacheGroup("the tower", Fixed(served_size * dtype.itemsize // image_token_bytes), range(0)))
    drafting: dict[int, LayerPlace] = {}
    for offset, layers in zip(offsets, drafter_groups.values(), strict=True):
        groups.append(CacheGroup(DRAFTER, AllTokens(), range(1)))
        drafting |= {
            layer: place(drafter[layer], 0, offset, index, len(layers), drafter_block)
            for index, layer in enumerate(layers)
        }
    places = _of_each_layer(config.attention, served), _of_each_layer(drafter, drafting)
    state_place = StatePlace(states, served_size * dtype.itemsize) if states else None
    return PoolLayout(tuple(groups), dtype, page_size, offsets[0] if offsets else page_size, *places, state_place)


def map_pages(
    layout: PoolLayout, config: ModelConfig, share: Share, capacity: Capacity, moves_drafter: bool
) -> PageMap:
    """`config` is the whole model's."""
    stage, itemsize, layers, states = share.layers(config.num_layers), layout.dtype.itemsize, [], None

    def ends(heads: int) -> tuple[int, int]:
        return (own := share.heads(heads)).first, own.first + own.held

    for layer, spec, place in zip(config.attention_layers, config.attention, layout.served, strict=True):
        if layer in stage and spec.kv_from is None:
            sizes = (rows * spec.head_size * itemsize for rows in (place.first_row, place.layout.head_stride, 1))
            layers.append(LayerKV(layer, place.table, ends(spec.kv_heads), *sizes))
    if layout.states and (delta := config.delta_net):
        first, end = (sum(layer < bound for layer in delta.layers) for bound in (stage.start, stage.stop))
        size = layout.states.shape.checkpoint_bytes
        states = States((first, end), ends(delta.value_heads), size, layout.states.usable // size)
    return PageMap(
        capacity.block_size // share.dcp,
        share.interleave,
        tuple(each.lookback(capacity.block_size) if isinstance(each, Window) else None for each in capacity.policies),
        capacity.recurrent.snapshot_pages if capacity.recurrent else 0,
        tuple(layers),
        states,
        layout.served_size * itemsize,
        (layout.page_size - layout.served_size) * itemsize * moves_drafter,
    )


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
