"""Applies a step's changes to the device state. The kernel reads them straight from pinned host memory."""

from __future__ import annotations

from torch import Tensor

from monoserve_kernels.launch import launch
from monoserve_kernels.operation import Operation, Pointer, Value, ceil_div, jit, tl


@jit("count")
def _scatter(state: Pointer, addresses: Pointer, values: Pointer, count: Value, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < count
    tl.store(state + tl.load(addresses + i, mask=inside, other=0), tl.load(values + i, mask=inside), mask=inside)


def _launch(state: Tensor, addresses: Tensor, values: Tensor) -> None:
    count = addresses.shape[0]
    # Most steps make this launch outside any graph, and naming all its arguments would add 8% to its host time.
    launch(_scatter, (ceil_div(count, 256),), state, addresses, values, count, BLOCK=256, pdl=False)


def _twin(state: Tensor, addresses: Tensor, values: Tensor) -> None:
    """Writes each value at its address. `addresses` (int64) must be distinct, as the kernel's writes have no order."""
    state[addresses] = values


scatter = Operation(_launch, _twin)
