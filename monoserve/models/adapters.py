"""Lays out all matrices of a LoRA adapter in one run of memory, so that one copy fills a slot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from monoserve.models.linear import Linear
from monoserve.models.side import Side
from monoserve_kernels.operation import power_of_2
from monoserve_kernels.products.projection import Adapters

_SMALLEST_RANK = 16  # the least that tensor cores take. It also aligns every matrix to 16 bytes


class Place(NamedTuple):
    inputs: Side
    outputs: Side  # with no runs if the module is another rank's
    a: int  # the offsets of the A and B matrices
    b: int


class AdapterLayout:
    """A rank holds the columns of A and the rows of B that go with its part of each weight."""

    def __init__(self, linears: Sequence[Linear], max_rank: int) -> None:
        self.rank = rank = max(power_of_2(max_rank), _SMALLEST_RANK)
        self.modules: dict[str, Place] = {}
        self.size = 0
        self._linears = [linear for linear in linears if linear.is_held]
        for linear in linears:
            stacked = {name: rows for modules in linear.modules for name, rows in modules.items()}
            if not linear.is_held:
                stacked = {name: Side(rows.size, ()) for name, rows in stacked.items()}
            a, a_size = self.size, rank * linear.inputs.held
            self.size += a_size * sum(bool(rows.runs) for rows in stacked.values())
            for name, rows in stacked.items():
                self.modules[name] = Place(linear.inputs, rows, a, self.size)
                a, self.size = a + a_size * bool(rows.runs), self.size + rows.held * rank

    def write(self, packed: Tensor, module: str, a: Tensor, b: Tensor) -> None:
        """Writes a module's A, [rank, inputs], and B, [outputs, rank]. They add `x @ a.T @ b.T` to its result."""
        inputs, outputs, a_at, b_at = self.modules[module]
        if outputs.runs:
            packed.narrow(0, a_at, len(a) * inputs.held).view(len(a), -1).copy_(inputs.take(a, 1))
            packed.narrow(0, b_at, outputs.held * self.rank).view(-1, self.rank)[:, : len(a)] = outputs.take(b)

    def attach(self, slots: Tensor) -> None:
        """Makes every projection read its adapters from `slots`, which is [slots, size]."""
        for linear in self._linears:
            *experts, rows, inputs = linear.projection.weight.shape
            held = next(modules for modules in linear.modules if all(side.runs for side in modules.values()))
            parts, first = tuple(side.held for side in held.values()), self.modules[next(iter(held))]
            a = slots[:, first.a : first.b].view(len(slots), *experts, -1, inputs)
            b = slots.narrow(1, first.b, math.prod(experts) * rows * self.rank).view(len(slots), *experts, rows, -1)
            linear.projection = linear.projection._replace(adapters=Adapters(a, b, parts))
