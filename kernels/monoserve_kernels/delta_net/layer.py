"""One delta net layer, from its projected tokens to the input of its last projection."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.delta_net.cells import Sizes
from monoserve_kernels.delta_net.crowd import step_crowd
from monoserve_kernels.delta_net.layout import DeltaInputs, DeltaWeights, LayerState
from monoserve_kernels.delta_net.long import step_long
from monoserve_kernels.delta_net.short import step_short
from monoserve_kernels.delta_net.tiles import Tiles, choose_tiles
from monoserve_kernels.delta_net.twin import delta_net_twin
from monoserve_kernels.delta_net.work import DeltaWork
from monoserve_kernels.operation import Operation


def launch_delta_net(
    out: Tensor,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    state: LayerState,
    work: DeltaWork,
    decoding: bool = False,
    tiles: Tiles | None = None,
) -> None:
    tiles = tiles or choose_tiles(out.dtype)
    arguments = {
        "inputs": inputs,
        "weights": weights,
        "pool": state.pool[:, : state.shape.checkpoint_bytes].view(out.dtype),
        "rows": state.rows,
        "work": work,
        "layer": state.layer,
        "S": Sizes.of(state, inputs),
    }
    is_crowd = decoding and not state.shape.max_depth and len(out) * state.shape.value_heads >= tiles.crowd_cells
    (step_crowd if is_crowd else step_short)(out, work, arguments, tiles)
    if not decoding:
        step_long(out, work, arguments, tiles)


delta_net = Operation(launch_delta_net, delta_net_twin)
