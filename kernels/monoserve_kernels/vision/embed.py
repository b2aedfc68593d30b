"""Looks up weighted sums of a table's rows, such as position embeddings that are interpolated."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, ceil_div, jit, tl

_BLOCK = 1024


@jit()
def _sum_rows(
    table: Pointer,
    indices: Pointer,
    shares: Pointer,
    out: Pointer,
    TERMS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    wait_for_previous()
    for term in tl.static_range(TERMS):
        index, share = tl.load(indices + row * STRIDE + term), tl.load(shares + row * STRIDE + term)
        total += share * tl.load(table + index.to(tl.int64) * WIDTH + column, mask=column < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + column, total, mask=column < WIDTH)


def _launch(table: Tensor, indices: Tensor, shares: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    sizes = {"TERMS": indices.shape[1], "STRIDE": indices.stride(0), "WIDTH": width, "BLOCK": _BLOCK}
    launch(_sum_rows, (rows, ceil_div(width, _BLOCK)), table, indices, shares, out, **sizes, pdl=True)


def _twin(table: Tensor, indices: Tensor, shares: Tensor, out: Tensor) -> None:
    """Writes to each row of `out` the sum of the table's rows at its `indices`, each times its float32 share.

    `indices` and `shares` are [rows, terms], and have the same strides.
    """
    out.copy_(torch.nn.functional.embedding_bag(indices, table.float(), mode="sum", per_sample_weights=shares))


sum_rows = Operation(_launch, _twin)
