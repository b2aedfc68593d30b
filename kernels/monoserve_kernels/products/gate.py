"""Multiplies values by the activation of gates that lie in another tensor."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, ceil_div, jit, tl
from monoserve_kernels.products.activation import gated, gated_in_torch
from monoserve_kernels.products.projection import Gate

Opening = Gate | Literal["sigmoid"]


@jit()
def _apply_gates(
    values: Pointer,
    gates: Pointer,
    out: Pointer,
    OPENING: tl.constexpr,
    ADDED: tl.constexpr,
    STRIDES: tl.constexpr,  # of the gates
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    release_next()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, at = column < WIDTH, token * WIDTH + column
    gates_at = gates + token * STRIDES[0] + column // RUN * STRIDES[1] + column % RUN * STRIDES[2]
    wait_for_previous()
    gate = tl.load(gates_at, mask=inside, other=0.0).to(tl.float32)
    value = tl.load(values + at, mask=inside, other=0.0).to(tl.float32)
    result = tl.sigmoid(gate) * value if OPENING == "sigmoid" else gated(gate, value, OPENING)
    if ADDED:
        result += tl.load(out + at, mask=inside, other=0.0)
    tl.debug_barrier()  # `out` may be an input, and every thread that holds a copy must read before any writes
    tl.store(out + at, result, mask=inside)


def _launch(values: Tensor, gates: Tensor, opening: Opening, out: Tensor, added: bool = False) -> None:
    tokens, width = values.shape
    launch(
        _apply_gates,
        (tokens, ceil_div(width, 1024)),
        values=values,
        gates=gates,
        out=out,
        OPENING=opening,
        ADDED=added,
        STRIDES=gates.stride(),
        RUN=gates.shape[2],
        WIDTH=width,
        BLOCK=1024,
    )


def _twin(values: Tensor, gates: Tensor, opening: Opening, out: Tensor, added: bool = False) -> None:
    """Writes or adds opening(gates) * values to `out`, which may be the memory of either input.

    values, out: [tokens, width], contiguous
    gates: [tokens, runs, width / runs], with any strides
    """
    exact = gates.float().flatten(1)
    result = torch.sigmoid(exact) * values if opening == "sigmoid" else gated_in_torch(exact, values.float(), opening)
    (out.add_ if added else out.copy_)(result)


apply_gates = Operation(_launch, _twin)
