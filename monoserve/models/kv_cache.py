"""One model's view of the KV pool, through which its attention layers and its recurrent layers write and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.models.across import Turns
from monoserve.models.layer_state import AttentionSpec
from monoserve_kernels.attention.cut import cut_attention_work
from monoserve_kernels.attention.decode import decode_attention
from monoserve_kernels.attention.form import HeadForm
from monoserve_kernels.attention.layer_kv import Interleave, LayerKV, MRope, PageLayout
from monoserve_kernels.attention.paged import paged_attention
from monoserve_kernels.attention.rope import QKNorm, rope_and_store
from monoserve_kernels.attention.work import AttentionWork
from monoserve_kernels.delta_net.copy_pages import copy_pages
from monoserve_kernels.delta_net.cut import cut_delta_work
from monoserve_kernels.delta_net.layer import delta_net
from monoserve_kernels.delta_net.layout import DeltaInputs, DeltaRows, DeltaShape, DeltaWeights, LayerState
from monoserve_kernels.delta_net.work import DeltaWork
from monoserve_kernels.gather import gather_inputs
from monoserve_kernels.state import Batch, Drafts, ImageInputs, RequestTable


class LayerPlace(NamedTuple):
    """Where the runner has put one layer's KV."""

    spec: AttentionSpec  # of the layer that stores the KV, which may be an earlier one
    form: HeadForm  # the layer's own
    table: int  # the page table
    layout: PageLayout
    first_row: int
    dtype: torch.dtype  # the pool's
    interleave: Interleave = Interleave()


class AttentionGroup(NamedTuple):
    """What the layers with one `AttentionSpec` share in a step."""

    work: AttentionWork
    cos_sin: Tensor | None  # None for layers without rope


class StatePlace(NamedTuple):
    """How the runner has laid the recurrent layers' states out."""

    shape: DeltaShape
    usable: int  # the bytes at the start of a page that they may fill


class RecurrentGroup(NamedTuple):
    """What the recurrent layers share in a step."""

    place: StatePlace
    rows: DeltaRows
    drafts: Drafts | None  # None if the server never drafts
    work: DeltaWork


@dataclass
class KVCache:
    batch: Batch
    table: RequestTable
    places: Sequence[LayerPlace]  # one for each attention layer
    groups: Mapping[AttentionSpec, AttentionGroup]
    pool: Tensor  # [pages, elements]. It is empty at first, since the pool takes the memory that all else leaves
    recurrent: RecurrentGroup | None = None
    turns: Turns | None = None  # None if this rank holds every block of its KV heads
    images: ImageInputs | None = None  # None if the model takes no images here

    def gather(self, num_tokens: int, attends: bool = True) -> Tensor:
        """Derives the batch from the request table, and returns its tokens.

        `attends` adds the layers' work items. It moves recurrent states on, so exactly one forward pass must follow.
        """
        tokens, place = self.batch.tokens[:num_tokens], self.places[0]
        gather_inputs(tokens, self.batch, self.table, place.layout.block_size * place.interleave.ranks, self.images)
        for group in self.groups.values() if attends else ():
            cut_attention_work(tokens, self.batch, group.work)
        if attends and (recurrent := self.recurrent):
            cut_delta_work(tokens, self.batch, recurrent.drafts, recurrent.rows, recurrent.work)
        return tokens

    def attend(
        self,
        layer: int,
        qkv: Tensor,
        out: Tensor,
        norm: QKNorm | None,
        scales: Tensor | None,
        sinks: Tensor | None,
        decoding: bool,
    ) -> None:
        """Rotates the queries and keys, stores the keys and values, and writes attention's result to `out`."""
        (work, cos_sin), kv = self.groups[self.places[layer].spec], self.of_layer(layer, scales, sinks)
        if decoding and not self.turns:
            decode_attention(qkv, cos_sin, norm, kv, self.batch, work, out)
            return
        rope_and_store(qkv, cos_sin, norm, self.batch, kv)
        if self.turns:
            assert work.totals is not None
            self.turns.merge(partial(paged_attention, qkv, kv, self.batch, work), work.totals, self.batch.live, out)
        else:
            paged_attention(qkv, kv, self.batch, work, out)

    def store(self, layer: int, qkv: Tensor, norm: QKNorm | None, scales: Tensor | None) -> None:
        """Rotates and stores the keys and values alone. `qkv` may have no query heads."""
        cos_sin = self.groups[self.places[layer].spec].cos_sin
        rope_and_store(qkv, cos_sin, norm, self.batch, self.of_layer(layer, scales))

    def recur(self, layer: int, inputs: DeltaInputs, weights: DeltaWeights, out: Tensor, decoding: bool) -> None:
        """Passes the tokens through the state of a layer, which counts among the recurrent ones."""
        assert self.recurrent
        (shape, usable), rows, _, work = self.recurrent
        delta_net(
            out, inputs, weights, LayerState(shape, self.pool.view(torch.uint8), usable, rows, layer), work, decoding
        )

    def restore(self, pairs: Tensor) -> None:
        """Copies the pages of snapshots to those of states. `pairs` has a source and a target in each row."""
        assert self.recurrent
        copy_pages(self.pool.view(torch.uint8), self.recurrent.place.usable, pairs)

    def of_layer(self, layer: int, scales: Tensor | None = None, sinks: Tensor | None = None) -> LayerKV:
        """Makes the view anew each time, since a pool that peers read may move at a wake."""
        spec, form, table, layout, first_row, _, interleave = self.places[layer]
        rows = self.pool.view(-1, spec.head_size)
        pages, indices = self.table.pages[table], self.batch.kv_indices[table]
        mrope = MRope(self.images.positions, *pairs) if self.images and (pairs := spec.rope.image_pairs()) else None
        return LayerKV(rows, layout, first_row, pages, indices, scales, form, sinks, interleave, mrope)
