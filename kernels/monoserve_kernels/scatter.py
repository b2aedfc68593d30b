"""Applies a step's changes to the device state, reading them from pinned host memory in place."""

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
    launch(_scatter, (ceil_div(count, 256),), state, addresses, values, count, 256, pdl=False)


def _twin(state: Tensor, addresses: Tensor, values: Tensor) -> None:
    """`addresses` (int64) must be distinct: the kernel's writes have no order."""
    state[addresses] = values


scatter = Operation(_launch, _twin)
