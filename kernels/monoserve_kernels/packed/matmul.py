"""Launches the kernel that a tile calls for. A persistent tile is `hopper.py`'s, and one of no slices `plain.py`'s."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from monoserve_kernels.operation import ceil_div, constants, power_of_2
from monoserve_kernels.packed.hopper import Partials, launch_persistent
from monoserve_kernels.packed.plain import launch_plain
from monoserve_kernels.packed.sliced import launch_sliced
from monoserve_kernels.packed.tiles import Sizes
from monoserve_kernels.packed.widen import Encoding
from monoserve_kernels.pairs import Routing
from monoserve_kernels.products.projection import Projection, Tile


def packed_matmul(
    x: Tensor,
    projection: Projection,
    out: Tensor,
    encoding: Encoding,
    tile: Tile,
    *,
    partials: Partials | None = None,
    routing: Routing | None = None,
    listed: bool = False,
) -> None:
    """A tile's rows count both halves of a gated matrix. Only `sliced.py` applies a norm.

    With `listed`, the tokens come from the routing's lists, and `out` has a row for each pair.
    """
    (count, outputs), inputs, parts = out.shape, x.shape[1], 2 if projection.gate else 1
    top_k, slices = routing.chosen.shape[1] if routing else 1, max(tile.slices, 1)
    sharers = slices if listed or projection.gate else slices // power_of_2(top_k)
    steps = ceil_div(inputs, sharers * tile.columns)
    lists = tuple(routing.pairs.shape) if routing and listed else ()
    sizes = Sizes(
        inputs=inputs,
        outputs=outputs,
        parts=parts,
        gate=projection.gate,
        added=projection.added and not listed,
        tokens=tile.tokens,
        rows=tile.rows,
        columns=tile.columns,
        stages=tile.stages if tile.persistent else min(tile.stages, steps),
        slices=slices,
        sharers=sharers,
        steps=steps,
        across=ceil_div(parts * outputs, tile.rows),
        runs=ceil_div(tile.columns, encoding.group * encoding.run),
        top_k=top_k,
        lists=lists,
        experts=power_of_2(lists[0]) if lists else 0,
        shared_by=max(count // len(x), 1),
    )
    down = routing.most_tiles(count // top_k, tile.tokens) if routing and listed else ceil_div(count, tile.tokens)
    tasks = down * sizes.across
    arguments: dict[str, Any] = {"x": x, "weight": projection.weight.tensors, "bias": projection.bias, "out": out}
    arguments.update(routing=routing, count=count, E=constants(encoding), S=constants(sizes), num_warps=tile.warps)
    if not tile.slices:
        launch_plain(tasks, arguments)
    elif tile.persistent:
        launch_persistent(tasks, tile, encoding, sizes, partials, arguments)
    else:
        launch_sliced(tasks, projection.norm, arguments)
