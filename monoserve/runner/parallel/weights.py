"""How a rank other than 0 gets new weights: from files, from rank 0, or straight from a trainer.

Rank 0 alone decides what is missing and what the version is.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.device.collectives import Collective
from monoserve.device.group import Group, GroupFailed
from monoserve.ranks.answering import changing_nothing, in_line
from monoserve.runner.weight_store import WeightStore
from monoserve.runner.weight_transfer import Announced, Packing, Spelled, receive


class RankWeights:
    def __init__(self, store: WeightStore, everyone: Collective, device: torch.device, rank: int) -> None:
        self._store, self._everyone, self._device, self._rank = store, everyone, device, rank
        self._announced: SimpleQueue[Spelled | bool] = SimpleQueue()
        self._trainer: tuple[int, Group] | None = None

    def check(self, address: tuple[str, str | None]) -> None:
        with changing_nothing():
            self._store.check_address(address)

    def read(self, address: tuple[str, str | None]) -> None:
        self._store.read(self._store.check_address(address))

    def randomize(self, seed: int) -> None:
        self._store.randomize(seed)

    def sums(self, names: list[str]) -> dict[str, dict[str, int]]:
        return self._store.own_sums(names)

    # From rank 0, which announces each tensor that it has accepted, and then whether that was all

    def write(self, is_checked: bool) -> None:
        relayed = self._relayed()
        try:
            self._store.write_part(relayed, is_checked)
        finally:  # rank 0's broadcasts must be matched
            deque(relayed, 0)

    @in_line
    def announce(self, tensor: Spelled | bool) -> None:
        self._announced.put(tensor)

    def _relayed(self) -> Iterator[tuple[str, Tensor]]:
        while not isinstance(given := self._announced.get(), bool):
            tensor = Announced.of(given)
            try:
                data = torch.empty(tensor.num_bytes, dtype=torch.uint8, device=self._device)
            except torch.OutOfMemoryError as error:  # the ranks cannot go on, so this must not pass for a refusal
                raise MemoryError(f"there is no room for the arriving {tensor.name}") from error
            self._everyone.broadcast(data, 0)
            yield tensor.name, data.view(tensor.dtype).view(tuple(tensor.shape))
        if not given:
            raise StartupError("the update was broken off")

    # From a trainer, whose group every rank joins

    @in_line
    def meet_trainer(self, number: int, timeout_s: float) -> None:
        self._trainer = number, Group(self._device.type, timeout_s)

    def join_trainer(self, host: str, port: int, first_rank: int, size: int) -> None:
        assert self._trainer
        self._trainer[1].join(host, port, first_rank + self._rank, size)

    @in_line
    def leave_trainer(self, number: int) -> None:
        if self._trainer and self._trainer[0] == number:
            self._trainer[1].close()

    def receive(self, tensors: list[Spelled], packing: Packing, source: int, writes: bool) -> None:
        assert self._trainer
        arriving = receive(self._trainer[1], list(map(Announced.of, tensors)), packing, source)
        try:
            if writes:
                self._store.write_part(arriving)
        finally:
            with suppress(GroupFailed):
                deque(arriving, 0)
