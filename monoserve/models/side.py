"""Which of a weight's rows, or of its columns, one rank holds."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monoserve_kernels.products.projection import Region


@dataclass(frozen=True)
class Side:
    """One dimension of a weight. The rank holds its `runs`, one after the other."""

    size: int
    runs: tuple[range, ...]

    @classmethod
    def of(cls, side: "int | Side") -> "Side":
        """A plain size stands for a side that is held whole."""
        return side if isinstance(side, Side) else cls(side, (range(side),))

    @property
    def held(self) -> int:
        return sum(map(len, self.runs))

    @property
    def first(self) -> int:
        return self.runs[0].start

    def __mul__(self, width: int) -> "Side":
        """Turns a count of heads, say, into one of rows."""
        return Side(self.size * width, tuple(range(run.start * width, run.stop * width) for run in self.runs))

    def __add__(self, other: "Side") -> "Side":
        """Stacks another side after this one."""
        if self.held == self.size and other.held == other.size:  # as one run, which has no seam to cut a scale's block
            return Side.of(self.size + other.size)
        later = (range(self.size + run.start, self.size + run.stop) for run in other.runs)
        return Side(self.size + other.size, (*self.runs, *later))

    def take(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Returns the held part of a tensor that has the whole side."""
        if self.held == self.size:
            return tensor
        return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in self.runs], dim)

    def within(self, part: slice) -> Iterator[slice]:
        for run in self.runs:
            if (start := max(run.start, part.start)) < (stop := min(run.stop, part.stop)):
                yield slice(start, stop)

    def place_of(self, part: slice) -> slice:
        """Returns where a part of one run is held."""
        start = sum(len(range(run.start, min(run.stop, part.start))) for run in self.runs)
        return slice(start, start + part.stop - part.start)


def held_regions(sides: Sequence[Side], region: Region) -> Iterator[Region]:
    """Yields the rectangles of a region that the rank holds."""
    return itertools.product(*map(Side.within, sides, region))
