"""Lays out all matrices of a LoRA adapter in one run of memory, so that one copy fills a slot."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from monoserve.models.linear import Linear
from monoserve_kernels.operation import power_of_2
from monoserve_kernels.products.projection import Adapters

_SMALLEST_RANK = 16  # the least that tensor cores take. It also aligns every matrix to 16 bytes


class Place(NamedTuple):
    inputs: int
    outputs: int
    a: int  # the offsets of the A and B matrices
    b: int


class AdapterLayout:
    def __init__(self, linears: Sequence[Linear], max_rank: int) -> None:
        self.rank = rank = max(power_of_2(max_rank), _SMALLEST_RANK)
        self.modules: dict[str, Place] = {}
        self.size = 0
        self._linears = linears
        for linear in linears:
            inputs = linear.projection.weight.shape[-1]
            stacked = [module for modules in linear.modules for module in modules.items()]
            a, self.size = self.size, self.size + len(stacked) * rank * inputs
            for name, outputs in stacked:
                self.modules[name] = Place(inputs, outputs, a, self.size)
                a, self.size = a + rank * inputs, self.size + outputs * rank

    def matrices(self, packed: Tensor, module: str) -> tuple[Tensor, Tensor]:
        """Returns a module's A, [rank, inputs], and B, [outputs, rank]. They add `x @ a.T @ b.T` to its result."""
        inputs, outputs, a, b = self.modules[module]
        rank = self.rank
        return packed[a : a + rank * inputs].view(rank, inputs), packed[b : b + outputs * rank].view(outputs, rank)

    def attach(self, slots: Tensor) -> None:
        """Makes every projection read its adapters from `slots`, which is [slots, size]."""
        for linear in self._linears:
            *experts, rows, inputs = linear.projection.weight.shape
            parts, count = tuple(linear.modules[0].values()), len(linear.modules)
            first = self.modules[next(iter(linear.modules[0]))]
            a = slots[:, first.a : first.b].view(len(slots), *experts, -1, inputs)
            b = slots[:, first.b : first.b + count * rows * self.rank].view(len(slots), *experts, rows, self.rank)
            linear.projection = linear.projection._replace(adapters=Adapters(a, b, parts))
