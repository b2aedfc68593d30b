"""Writes a tower's output to pages of the pool, and lays it over the residual stream from there."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, jit, power_of_2, tl


class ImagePages(NamedTuple):
    """A page begins with [tokens, outputs, hidden size]. A token's *place* is its page * `tokens` + its index there."""

    pool: Tensor  # [pages, elements], in the model's dtype
    tokens: int
    outputs: int  # the embedding, and then DeepStack's additions

    def rows(self, output: int, width: int) -> Tensor:
        return self.pool[:, : self.tokens * self.outputs * width].view(-1, self.tokens, self.outputs, width)[
            :, :, output
        ]


@jit("output")
def _move(
    rows: Pointer,
    pool: Pointer,
    places: Pointer,
    output: Value,
    PAGE_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STORES: tl.constexpr,
) -> None:
    release_next()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_previous()
    place = tl.load(places + token).to(tl.int64)
    if place >= 0:
        own, inside = rows + token * WIDTH + column, column < WIDTH
        paged = pool + place // TOKENS * PAGE_STRIDE + (place % TOKENS * OUTPUTS + output) * WIDTH + column
        if STORES:
            tl.store(paged, tl.load(own, mask=inside), mask=inside)
        else:
            values = tl.load(paged, mask=inside, other=0.0).to(tl.float32)
            values += tl.load(own, mask=inside & (output > 0), other=0.0).to(tl.float32)
            tl.debug_barrier()  # several warps may hold copies of a narrow row, and all must read before any writes
            tl.store(own, values, mask=inside)


def _launch(rows: Tensor, places: Tensor, pages: ImagePages, output: int, stores: bool) -> None:
    count, width = rows.shape
    sizes = {"PAGE_STRIDE": pages.pool.stride(0), "TOKENS": pages.tokens, "OUTPUTS": pages.outputs, "WIDTH": width}
    launch(_move, (count,), rows, pages.pool, places, output, **sizes, BLOCK=power_of_2(width), STORES=stores, pdl=True)


def _launch_store(rows: Tensor, places: Tensor, pages: ImagePages, output: int) -> None:
    _launch(rows, places, pages, output, stores=True)


def _launch_overlay(rows: Tensor, places: Tensor, pages: ImagePages, output: int) -> None:
    _launch(rows, places, pages, output, stores=False)


def _locate(rows: Tensor, places: Tensor, pages: ImagePages) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    placed = (places[: len(rows)] >= 0).nonzero()[:, 0]
    return placed, (places[placed] // pages.tokens, places[placed] % pages.tokens)


def _store_twin(rows: Tensor, places: Tensor, pages: ImagePages, output: int) -> None:
    """Writes each of the contiguous `rows` to its place, unless that is -1."""
    placed, at = _locate(rows, places, pages)
    pages.rows(output, rows.shape[1])[at] = rows[placed]


def _overlay_twin(rows: Tensor, places: Tensor, pages: ImagePages, output: int) -> None:
    """Replaces each row that has a place by output 0 from there, or adds a later output to it."""
    placed, at = _locate(rows, places, pages)
    values = pages.rows(output, rows.shape[1])[at]
    rows[placed] = rows[placed] + values if output else values


store_output = Operation(_launch_store, _store_twin)
overlay_output = Operation(_launch_overlay, _overlay_twin)
