"""Sends and receives named tensors over a group, laid out in broadcasts as vLLM lays them out.

Nothing on the wire says where a tensor ends. Both sides derive that from the list of tensors and the packing.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from monoserve.core.flags import read_json_flag
from monoserve.core.settings import JsonObject, Seconds
from monoserve.device.collectives import Collective
from monoserve.device.group import Group, GroupFailed
from monoserve.ranks.others import OtherRanks
from monoserve_kernels.operation import ceil_div

NamedTensors = Iterable[tuple[str, Tensor]]

BUFFER_BYTES = 2**30  # vLLM's default
ALIGNMENT = 16  # bytes


class WeightTransferConfig(Struct, forbid_unknown_fields=True):
    backend: Literal["nccl"] = "nccl"
    timeout: Seconds = 120
    packing: Literal["whole", "split"] | None = None  # that of a trainer whose requests do not show it


class Packing(NamedTuple):
    """The default gives each tensor a broadcast of its own."""

    buffer_bytes: int = 0
    # False: a broadcast ends after the tensor that takes it over `buffer_bytes`. True, as from vLLM 0.35 on: tensors
    # are aligned, and one that does not fit continues in the next broadcast.
    splits: bool = False


Spelled = tuple[str, str, list[int]]  # an `Announced`, for other ranks


class Announced(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Sequence[int]

    @classmethod
    def of(cls, spelled: Spelled) -> "Announced":
        return cls(spelled[0], getattr(torch, spelled[1]), spelled[2])

    @property
    def spelled(self) -> Spelled:
        return self.name, str(self.dtype).removeprefix("torch."), list(self.shape)

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Piece(NamedTuple):
    """The bytes of a tensor that one broadcast carries."""

    number: int  # of the tensor
    start: int  # in the tensor
    offset: int  # in the broadcast
    size: int


def read_weight_transfer(given: JsonObject) -> WeightTransferConfig | None:
    example = '{"backend": "nccl"}'
    return read_json_flag(given, WeightTransferConfig, "--weight-transfer-config", example) if given else None


def lay_out(sizes: Iterable[int], packing: Packing) -> Iterator[list[Piece]]:
    """Yields the pieces of each broadcast, without reading further in `sizes` than that broadcast needs."""
    alignment = ALIGNMENT if packing.splits else 1
    full = packing.buffer_bytes // alignment * alignment if packing.splits else packing.buffer_bytes + 1
    pieces: list[Piece] = []
    used = 0
    for number, size in enumerate(sizes):
        start = 0
        while True:
            taken = min(size - start, full - used) if packing.splits else size
            pieces.append(Piece(number, start, used, taken))
            start, used = start + taken, ceil_div(used + taken, alignment) * alignment
            if used >= full:
                yield pieces
                pieces, used = [], 0
            if start == size:
                break
    if pieces:
        yield pieces


def send(group: Group, tensors: Iterable[Tensor], buffer_bytes: int) -> None:
    """Sends whole tensors as rank 0. Each is copied at once, since a trainer may gather the next in its place."""
    held: list[Tensor] = []

    def hold(tensor: Tensor) -> int:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=group.device).copy_(tensor.detach())
        held.append(copy.view(-1).view(torch.uint8))
        return copy.nbytes

    for _ in lay_out(map(hold, tensors), Packing(buffer_bytes)):
        data = torch.cat(held)
        held.clear()
        if len(data):
            group.broadcast(data, 0)


def receive(group: Group, tensors: Sequence[Announced], packing: Packing, source: int) -> Iterator[tuple[str, Tensor]]:
    for pieces in lay_out((tensor.num_bytes for tensor in tensors), packing):
        data = _allocate(group, max((piece.offset + piece.size for piece in pieces if piece.size), default=0))
        if len(data):
            group.broadcast(data, source)
        for number, start, offset, size in pieces:
            tensor = tensors[number]
            if not start:  # a view of `data` could be misaligned for its type
                values = _allocate(group, tensor.num_bytes)
            values[start : start + size] = data[offset : offset + size]
            if start + size == len(values):
                yield tensor.name, values.view(tensor.dtype).view(tuple(tensor.shape))
        del data


class Arriving:
    """Tensors that a trainer broadcasts, and that every rank receives for itself."""

    def __init__(
        self, group: Group, others: OtherRanks, tensors: Sequence[Announced], packing: Packing, source: int
    ) -> None:
        self._others, self._arguments = others, ([each.spelled for each in tensors], packing, source)
        self._own, self._has_begun = receive(group, tensors, packing, source), False

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self._own

    @contextmanager
    def on_all_ranks(self, writes: bool = True) -> Iterator[NamedTensors]:
        """Every broadcast is matched, even if the block fails: the trainer reads a refusal only after its last one."""
        self._has_begun = True
        with self._others.alongside("weights.receive", *self._arguments, writes):
            try:
                yield self._own
            finally:
                with suppress(GroupFailed):
                    deque(self._own, 0)

    def discard(self) -> None:
        if not self._has_begun:
            with self.on_all_ranks(writes=False):
                pass


@contextmanager
def relayed(
    tensors: NamedTensors, is_checked: bool, others: OtherRanks, everyone: Collective, device: torch.device
) -> Iterator[NamedTensors]:
    """Passes each tensor on to the other ranks once the block has accepted it, by asking for the next."""

    def relay() -> Iterator[tuple[str, Tensor]]:
        for pair in tensors:
            yield pair
            if type(tensor := pair[1]).__name__ != "DTensor" and not tensor.is_meta and tensor.numel():  # else ignored
                data = tensor.detach().to(device).contiguous().view(-1).view(torch.uint8)
                others.tell("weights.announce", Announced(pair[0], tensor.dtype, tensor.shape).spelled)
                others.check_alive()
                everyone.broadcast(data, 0)

    with others.alongside("weights.write", is_checked):
        is_whole = False
        try:
            yield relay()
            is_whole = True
        finally:
            others.tell("weights.announce", is_whole)


def _allocate(group: Group, size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device=group.device)
    except torch.OutOfMemoryError:
        group.close()  # the sender's broadcasts can no longer be matched
        raise GroupFailed(
            f"there is no room for {size / 2**30:.1f} GiB of arriving weights; lower --gpu-memory-utilization"
        ) from None
