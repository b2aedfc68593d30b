"""Where the ranks of a stage meet in a pass: they sum partial results, gather logits, and merge attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from monoserve.device.collectives import Collective
from monoserve.device.memory import Arena
from monoserve_kernels.attention.merge import merge_ranks
from monoserve_kernels.attention.work import Parts
from monoserve_kernels.products.partial import add_onto


class Stage(NamedTuple):
    """The ranks that divide each layer between them."""

    ranks: Collective
    partial: Tensor  # [tokens, hidden size]
    logits: Tensor  # flat, with room for the longest slice of each rank

    def sum(self, compute: Callable[[Tensor], None], out: Tensor, added: bool) -> None:
        """Has `compute` write this rank's part of a result, and writes or adds all parts' sum to `out`.

        The residual is added afterwards. Added to one part, it would be rounded again with every further part.
        """
        compute(partial := self.partial[: len(out)] if added else out)
        self.ranks.all_reduce(partial)
        if added:
            add_onto(out, partial)

    def gather(self, compute: Callable[[Tensor], None], widths: list[int], index: int, out: Tensor) -> None:
        """Has `compute` write the columns of the rank at `index`. Only the first rank gets all of them, in `out`."""
        count = len(out)
        slots = self.logits[: len(widths) * count * max(widths)].view(len(widths), -1)
        slices = [slot[: count * width].view(count, width) for slot, width in zip(slots, widths, strict=True)]
        compute(slices[index])
        self.ranks.all_gather(slots.view(-1), slots[index])
        if index == 0:
            torch.cat(slices, 1, out=out)


class Turns(NamedTuple):
    """The ranks that hold a KV head's blocks in turns. Each attends for the query heads of all, over its own blocks."""

    ranks: Collective
    attended: Tensor  # flat, as the next three are
    sent: Tensor  # for each rank, token and head of that rank: the result, and then its weight
    received: Tensor
    parts: Tensor
    of_tokens: Tensor  # as in `Parts`
    counting: Tensor

    @classmethod
    def allocate(
        cls, ranks: Collective, tokens: int, heads: int, size: int, dtype: torch.dtype, arena: Arena
    ) -> "Turns":
        """`heads` and `size` are the most query heads of all these ranks together, and the largest head size."""
        exchanged = (arena.empty((tokens * heads * (size + 1),), torch.float32) for _ in range(3))
        places = arena.empty((tokens, 2), torch.int32), arena.empty((tokens,), torch.int32)
        return cls._make([ranks, arena.empty((tokens * heads * size,), dtype), *exchanged, *places])

    def initialize(self) -> None:
        torch.arange(len(self.counting), out=self.counting)
        self.of_tokens[:, 0], self.of_tokens[:, 1] = self.counting * self.ranks.size, self.ranks.size

    def merge(self, attend: Callable[[Tensor], None], totals: Tensor, live: Tensor, out: Tensor) -> None:
        """Has `attend` write its result and its `totals`, and writes the whole result of this rank's heads to `out`."""
        (count, heads, size), ranks = out.shape, self.ranks.size
        attend(attended := self.attended[: ranks * out.numel()].view(count, ranks * heads, size))
        sent, received = (_front(each, ranks, count, heads, size + 1) for each in (self.sent, self.received))
        sent[..., :size].copy_(attended.view(count, ranks, heads, size).transpose(0, 1))
        sent[..., size].copy_(totals[:count].view(count, ranks, heads).transpose(0, 1))
        self.ranks.all_to_all(received, sent)
        sums = _front(self.parts, count, ranks, heads, size).copy_(received[..., :size].transpose(0, 1))
        weights = _front(self.parts[sums.numel() :], count, ranks, heads).copy_(received[..., size].transpose(0, 1))
        merge_ranks(out, Parts(self.of_tokens, sums.flatten(0, 1), weights.flatten(0, 1)), self.counting, live)


def _front(flat: Tensor, *shape: int) -> Tensor:
    return flat[: torch.Size(shape).numel()].view(shape)
