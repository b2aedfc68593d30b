"""Releases the device's memory for a sleep, and restores it. Every call blocks, and no step may be in flight.

Rank 0 has the other ranks make each call too.
"""

from collections.abc import Callable, Sequence

import torch

from monoserve.core.errors import NotEnoughMemory
from monoserve.device.memory import GIB, Arena, free_and_total
from monoserve.device.offload import Offload
from monoserve.device.pinned import PinnedBytes
from monoserve.device.streams import Streams
from monoserve.ranks.others import ALONE
from monoserve_kernels.upload import upload

_PIECE = GIB // 2


class Residency:
    """Tracks whether the weights and the KV pool have memory.

    The step's buffers are released and restored with the KV pool: both are rebuilt, and neither is saved.

    Offloaded weights keep their host memory through every sleep, since graphs hold its addresses.
    """

    def __init__(
        self,
        weights: Arena,
        offload: Offload,
        kv: Sequence[Arena],
        streams: Streams,
        initialize: Callable[[], None],
        follow_pool: Callable[[], None],
        refill_drafter: Callable[[], None],
    ) -> None:
        self.has_weights = self.has_kv = True
        self.others = ALONE
        self._weights, self._kv = weights, kv
        self._offload = offload
        self._streams = streams
        self._initialize, self._follow_pool = initialize, follow_pool
        self._refill_drafter, self._were_dropped = refill_drafter, False
        self._host: PinnedBytes | None = None  # kept from one sleep to the next
        self._host_is_current = False

    def weights_change(self) -> None:
        self.others.tell("residency.weights_change")
        self._host_is_current = False

    def save_weights(self) -> None:
        """Copies the weights to the host, so that they outlast `release`. On a CPU they are there already."""
        with self.others.alongside("residency.save_weights"):
            self._save_weights()

    def _save_weights(self) -> None:
        if self._weights.device.type == "cpu" or not self.has_weights or self._host_is_current:
            return
        try:
            host = self._host = self._host or PinnedBytes(self._weights.num_bytes)
        except torch.OutOfMemoryError:
            raise NotEnoughMemory(
                f"the weights need {self._weights.num_bytes / GIB:.1f} GiB of pinned host memory, which is not free; "
                "free some, or sleep at level 2"
            ) from None
        [on_device] = self._weights.pieces(self._weights.num_bytes)
        self._streams.copy.run(lambda: host.tensor.copy_(on_device, non_blocking=True)).synchronize()
        self._host_is_current = True

    def drop_weights(self) -> None:
        with self.others.alongside("residency.drop_weights"):
            self._drop_weights()

    def _drop_weights(self) -> None:
        self._release(weights=True, kv=False)
        self._weights.release()
        self._were_dropped = True
        if self._host:
            self._host.free()
        self._host, self._host_is_current = None, False

    def close(self) -> None:
        """Gives all of this rank's memory back for good."""
        self._release(weights=True, kv=True)
        self._drop_weights()
        self._offload.free()

    def release(self, weights: bool, kv: bool) -> None:
        with self.others.alongside("residency.release", weights, kv):
            self._streams.synchronize()  # a rank may still be taking note of the last step's tokens
            self._release(weights, kv)

    def _release(self, weights: bool, kv: bool) -> None:
        if kv:
            self.has_kv = False
            for arena in self._kv:
                arena.release()
        if weights:
            self.has_weights = False
        if self._weights.device.type == "cuda":
            if weights:
                self._weights.release()
            torch.cuda.empty_cache()

    def restore(self, weights: bool, kv: bool) -> None:
        """Restores all the memory that is asked for, or none. After `drop_weights`, only a drafter's are read again."""
        weights, kv = weights and not self.has_weights, kv and not self.has_kv
        try:
            with self.others.alongside("residency.restore", weights, kv):
                self._restore(weights, kv)
        except NotEnoughMemory:
            self.release(weights, kv)
            raise

    def _restore(self, weights: bool, kv: bool) -> None:
        arenas, events = [*([self._weights] if weights else []), *(self._kv if kv else [])], []
        try:
            if weights and self._host_is_current:
                events.append(self._streams.copy.run(self._upload))
            for arena in arenas:
                arena.restore()
            if kv:
                events.append(self._streams.compute.run(self._initialize))
            if (weights or self.has_weights) and (kv or self.has_kv):  # a launch checks that all its memory is mapped
                events.append(self._streams.compute.run(self._follow_pool))
        except torch.OutOfMemoryError:
            self._release(weights, kv)
            needed, (free, _) = sum(arena.num_bytes for arena in arenas), free_and_total(self._weights.device)
            raise NotEnoughMemory(
                f"waking needs {needed / GIB:.1f} GiB of GPU memory, and {free / GIB:.1f} GiB are free; the engine is "
                "still asleep, so free some and wake it again"
            ) from None
        for event in events:
            event.synchronize()
        if weights and self._were_dropped:
            self._refill_drafter()
            self._were_dropped = False
        self.has_weights |= weights
        self.has_kv |= kv

    def _upload(self) -> None:
        """Uploads each piece as soon as it is mapped, since mapping waits for the driver to wipe freed memory."""
        assert self._host
        for target, source in zip(self._weights.pieces(_PIECE), self._host.tensor.split(_PIECE), strict=True):
            upload(target.view(torch.int32), source.view(torch.int32))
