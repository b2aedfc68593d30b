"""The gated activation of the MLP."""

from __future__ import annotations

import torch
from torch import Tensor

from monoserve_kernels.launch import launch, release_next, wait_for_previous
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, tl
from monoserve_kernels.products.projection import Gate

# Of the clamped gate. `gated` repeats the numbers, as a kernel cannot read a plain global.
CLAMP_LIMIT = 7.0
CLAMP_SLOPE = 1.702


@jit()
def _sigmoid(x: Value) -> Value:
    """Triton's own takes three times as many instructions, to keep subnormal numbers."""
    if tl.target_info.cuda_capability_geq(8, 0):
        CODE: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        result = tl.inline_asm_elementwise(CODE, "=f,f", [x * -1.4426950408889634], tl.float32, True, 1)
    else:
        result = tl.sigmoid(x)
    return result


@jit()
def gated(gate: Value, up: Value, GATE: tl.constexpr) -> Value:
    """Returns activation(gate) * up, for float32 values. GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.

    The clamped gate limits both values first, and adds one to `up`. A NaN must get through, so that its request fails.
    """
    if GATE == "clamped":
        gate = tl.minimum(gate, 7.0, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -7.0, 7.0, propagate_nan=tl.PropagateNan.ALL) + 1.0
        opening = _sigmoid(1.702 * gate)
    elif GATE == "gelu":
        opening = _sigmoid(gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate))
    else:
        opening = _sigmoid(gate)
    return gate * opening * up


@jit()
def _activate(gate_up: Pointer, out: Pointer, GATE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    release_next()
    wait_for_previous()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, gated(gate, up, GATE), mask=inside)


def _launch(gate_up: Tensor, gate: Gate, out: Tensor) -> None:
    tokens, width = out.shape
    launch(_activate, (tokens, ceil_div(width, 1024)), gate_up=gate_up, out=out, GATE=gate, WIDTH=width, BLOCK=1024)


def gated_in_torch(first: Tensor, up: Tensor, gate: Gate) -> Tensor:
    if gate == "clamped":
        first = first.clamp(max=CLAMP_LIMIT)
        return first * torch.sigmoid(CLAMP_SLOPE * first) * (up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1)
    functions = torch.nn.functional
    return (functions.gelu(first, approximate="tanh") if gate == "gelu" else functions.silu(first)) * up


def activated(gate_up: Tensor, gate: Gate) -> Tensor:
    """Returns the gated activation in float32, computed in torch."""
    first, up = gate_up.float().chunk(2, dim=-1)
    return gated_in_torch(first, up, gate)


def _twin(gate_up: Tensor, gate: Gate, out: Tensor) -> None:
    """Writes the activation of `gate_up`, [tokens, 2 * width] with the gate first, to `out`, [tokens, width]."""
    out.copy_(activated(gate_up, gate))


activate = Operation(_launch, _twin)
