"""The gated activation of the MLP: silu(gate) * up."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, ceil_div, jit, tl


@jit()
def _gated_silu(gate_up: Pointer, out: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    release_next()
    wait_for_previous()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=inside)


def _launch(gate_up: Tensor, out: Tensor) -> None:
    tokens, width = out.shape
    launch(_gated_silu, (tokens, ceil_div(width, 1024)), gate_up, out, width, 1024)


def _twin(gate_up: Tensor, out: Tensor) -> None:
    """`gate_up` is [tokens, 2 * width], the gate first; `out` is [tokens, width]."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    torch.mul(torch.nn.functional.silu(gate), up, out=out)


gated_silu = Operation(_launch, _twin)
