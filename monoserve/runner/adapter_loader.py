"""Reads adapters into pinned host memory, and gives that back once nothing uses them."""

import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from monoserve.core.adapter import Adapter, AdapterId, AdapterSource
from monoserve.core.errors import NotEnoughMemory, StartupError
from monoserve.core.settings import SourceSettings
from monoserve.device.memory import GIB
from monoserve.device.pinned import HostArray
from monoserve.device.threads import on_this_device
from monoserve.models.peft import PeftFolder
from monoserve.ranks.answering import changing_nothing, in_line
from monoserve.ranks.others import ALONE
from monoserve.runner.weight_store import WeightStore
from monoserve.runner.worker import Worker


class AdapterLoader:
    """Pinning and unpinning wait for the whole device, which would spoil a graph that is being captured."""

    def __init__(self, worker: Worker, store: WeightStore, max_rank: int) -> None:
        # Plans name adapters by their digests. An entry lasts as long as an `Adapter` or a step has its tensor.
        self.packed = weakref.WeakValueDictionary[bytes, Tensor]()
        self._worker, self._store, self._max_rank = worker, store, max_rank
        self._registering = threading.Lock()
        self._use_device = on_this_device()
        self.others, self._readings = ALONE, itertools.count()

    def read(self, source: AdapterSource, number: int, folder: PeftFolder) -> Adapter:
        """This blocks, and needs a thread of its own. Steps may go on meanwhile, and the engine may be asleep."""
        if not self.others.count:
            return self._read(source, number, folder)
        reading = next(self._readings)
        # A finaliser may run inside a call to the other ranks, so it leaves its own to a thread.
        forgetter = threading.Thread(target=self.others.tell, args=["adapters.forget", reading], name="forgetter")
        digests = self.others.call("adapters.read", reading, source.name, folder.address, returns=bytes)
        try:
            try:
                adapter = self._read(source, number, folder)
            finally:
                digests.exception()
            if {*digests.result()} != {adapter.id.digest}:
                raise StartupError("the ranks have read different files; give every machine the same adapter")
        except BaseException:
            forgetter.run()
            raise
        weakref.finalize(self.packed[adapter.id.digest], forgetter.start).atexit = False
        return adapter

    def _read(self, source: AdapterSource, number: int, folder: PeftFolder) -> Adapter:
        self._use_device()
        model, capturing, store = self._worker.model, self._worker.capturing, self._store
        layout = model.adapter_layout
        assert layout
        try:
            with capturing:
                host = HostArray((layout.size,), model.dtype, self._worker.device)
        except torch.OutOfMemoryError:
            raise NotEnoughMemory(
                f"the adapter {source.name!r} needs {layout.size * model.dtype.itemsize / GIB:.2f} GiB of pinned "
                "host memory, which is not free; unload another"
            ) from None
        free = partial(_free, host, capturing, self._use_device)
        try:
            weights, changes_tower = folder.pack(layout, self._max_rank, store.fingerprints, store.weights, host.tensor)
        except BaseException:
            free()
            raise
        packed = host.tensor.view(-1)  # a tensor that `host` does not keep alive
        # The last request lets go on the event loop, which must not wait for the device.
        unpinner = threading.Thread(target=free, name="unpinner", daemon=False)
        weakref.finalize(packed, unpinner.start).atexit = False
        # The name is in the digest, because subscribers to KV events take a block to be of one name.
        digest = hashlib.sha256(weights + source.name.encode()).digest()
        with self._registering:
            packed = self.packed.setdefault(digest, packed)
        return Adapter(AdapterId(source.name, number, digest), source, packed, changes_tower)


class RankAdapters:
    """Keeps another rank's part of each adapter for as long as rank 0 keeps its own."""

    def __init__(self, loader: AdapterLoader, hub: SourceSettings) -> None:
        self._loader, self._hub = loader, hub
        self._held: dict[int, Adapter] = {}

    def read(self, reading: int, name: str, path: str) -> bytes:
        with changing_nothing():
            self._held[reading] = self._loader.read(AdapterSource(name, path), reading, PeftFolder(path, self._hub))
        return self._held[reading].id.digest

    @in_line
    def forget(self, reading: int) -> None:
        self._held.pop(reading, None)


def _free(host: HostArray, capturing: threading.Lock, use_device: Callable[[], None]) -> None:
    use_device()
    with capturing:
        host.free()
