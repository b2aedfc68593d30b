"""Brings adapters into pinned host memory, and gives that back once nothing uses them."""

import hashlib
import threading
import weakref

import torch

from monoserve.core.adapter import Adapter, AdapterId, AdapterSource
from monoserve.core.errors import NotEnoughMemory
from monoserve.device.pinned import HostArray
from monoserve.models.peft import PeftFolder
from monoserve.runner.budget import GIB
from monoserve.runner.runner import Runner
from monoserve.runner.weight_store import WeightStore


class AdapterReader:
    """Pinning and unpinning wait for the whole device, which would spoil a graph that is being captured."""

    def __init__(self, runner: Runner, store: WeightStore, max_rank: int) -> None:
        self._runner, self._store, self._max_rank = runner, store, max_rank

    def read(self, source: AdapterSource, number: int, folder: PeftFolder) -> Adapter:
        """It blocks. Steps may go on meanwhile, and the engine may be asleep."""
        runner, layout = self._runner, self._runner.step.adapter_layout
        assert layout
        try:
            with runner.warm_up.capturing:
                host = HostArray((layout.size,), runner.step.dtype, runner.device)
        except torch.OutOfMemoryError:
            raise NotEnoughMemory(
                f"the adapter {source.name!r} needs {layout.size * runner.step.dtype.itemsize / GIB:.2f} GiB of pinned "
                "host memory, which is not free; unload another"
            ) from None
        try:
            weights = folder.pack(layout, self._max_rank, self._store.fingerprints, host.tensor)
        except BaseException:
            _free(host, runner.warm_up.capturing)
            raise
        # With the name, because subscribers to KV events take a block to be of one name.
        digest = hashlib.sha256(weights + source.name.encode()).digest()
        adapter = Adapter(AdapterId(source.name, number, digest), source, host.tensor)
        # The last request lets go on the event loop, which must not wait for the device.
        unpinner = threading.Thread(target=_free, args=(host, runner.warm_up.capturing), name="unpinner", daemon=False)
        weakref.finalize(adapter, unpinner.start).atexit = False
        return adapter


def _free(host: HostArray, capturing: threading.Lock) -> None:
    with capturing:
        host.free()
