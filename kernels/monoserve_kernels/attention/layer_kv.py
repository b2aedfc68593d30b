"""Where one layer's keys and values lie in the KV pool.

Kernels see the pool as rows, each of which is one head's key or value for one token. They get strides and an offset,
so they know nothing of the other layers and models that share a page.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from monoserve_kernels.attention.form import USUAL_FORM, HeadForm
from monoserve_kernels.fp8 import as_stored
from monoserve_kernels.operation import Pointer, TensorDescriptor, Value, jit, power_of_2, tl


class PageLayout(NamedTuple):
    """The strides are in rows. A block's tokens are consecutive rows."""

    kv_heads: int
    block_size: int
    page_stride: int
    head_stride: int
    value_stride: int  # from a key to its value

    @property
    def constants(self) -> dict[str, Any]:
        """The layout as keywords of a launch."""
        return {name.upper(): value for name, value in self._asdict().items()}


class Interleave(NamedTuple):
    """Several ranks hold a KV head in turns, a block each. An entry of a page table then stands for a block of each."""

    ranks: int = 1
    rank: int = 0


class MRope(NamedTuple):
    """Rope whose pairs take their angles from a token's time, height and width in rotation.

    Once the height or the width has had its number of pairs, its further turns go to the time.
    """

    positions: Tensor  # [3, tokens]
    height_pairs: int
    width_pairs: int


class LayerKV(NamedTuple):
    pool: Tensor  # [rows, head size]
    layout: PageLayout
    first_row: int  # of the layer, within a page
    pages: Tensor  # [request rows, max blocks]: the layer's page table
    indices: Tensor  # [tokens]: the layer's part of `Batch.kv_indices`
    scales: Tensor | None = (
        None  # [K/V, KV heads] float32, all positive. FP8 keys and values are stored divided by these
    )
    form: HeadForm = USUAL_FORM  # of the layer that writes or reads here
    sinks: Tensor | None = None  # [query heads]: each head's further logit in the softmax, which has no value
    interleave: Interleave = Interleave()
    mrope: MRope | None = None  # its positions replace the batch's, for rope alone

    def descriptor(self, kv_tile: int) -> Value:
        """Returns a descriptor that loads tiles of the pool, by TMA on Hopper. Its row index has 32 bits."""
        return TensorDescriptor.from_tensor(as_stored(self.pool), [kv_tile, max(16, power_of_2(self.pool.shape[1]))])

    def rows_of(self, pages: Tensor, offsets: Tensor) -> Tensor:
        """Returns the pool's rows for tokens at these offsets in these pages, as [..., K/V, KV heads]. For twins."""
        layout = self.layout
        within = torch.arange(2)[:, None] * layout.value_stride + torch.arange(layout.kv_heads) * layout.head_stride
        return (pages.long() * layout.page_stride + self.first_row + offsets)[..., None, None] + within


@jit()
def key_row(
    pages: Pointer, position: Value, head_row: Value, PAGE_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> Value:
    """Returns the pool's row of a sequence's key. `head_row` is where the layer's head begins within a page."""
    return tl.load(pages + position // BLOCK_SIZE) * PAGE_STRIDE + head_row + position % BLOCK_SIZE
