"""A NIXL agent over the KV pool, and the one thread that touches it.

- A read cannot be cancelled. Its future completes only when the read can no longer write to the pool.
- Once a peer is removed, NIXL no longer reports on its reads, though they go on. So `detach` waits for those reads.
- NIXL removes a peer by itself only when the connection has failed, which also ends all reads from that peer.
- Destroying the agent ends all reads, in both directions. The agent lives exactly as long as the pool has memory.
"""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from monoserve.connectors.nixl.messages import Region
from monoserve.connectors.nixl.routes import Runs
from monoserve.core.errors import PeerError
from monoserve.core.page_map import PageMap
from monoserve.device.exportable import export, map_exported

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROGRESS_DELAY_US = 100_000  # NIXL's thread wakes for traffic, and after this long; its Python wrapper sets 0
_POLL_S = (20e-6, 0.05)  # the shortest and the longest interval between two polls of a read
_STOP_S = 5  # stopping takes milliseconds, unless the device is stuck


class Timing(NamedTuple):
    post_s: float
    total_s: float
    descriptors: int
    num_bytes: int


@dataclass(eq=False)
class _Read:
    handle: int
    started: float
    post_s: float
    runs: Runs
    future: Future[Timing]


@dataclass
class _Remote:
    unmap: Callable[[], object] | None
    reads: list[_Read] = field(default_factory=list)
    detaching: list[Future[None]] = field(default_factory=list)


class Agent:
    """Queues each call for the agent's thread. Calls return at once, and take effect in the order they were made."""

    def __init__(self, page_map: PageMap) -> None:
        self._page_map = page_map
        # Not a SimpleQueue: on Python 3.11, its `get` can block for ever when a very short timeout runs out inside it.
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name="nixl", daemon=True)
        # Only the thread uses the fields below. Any other reference to `_nixl` would keep `close` from destroying it.
        self._nixl: Any = None
        self._api: Any = None
        self._region: Region | None = None
        self._remotes: dict[str, _Remote] = {}

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Blocks until NIXL can no longer touch the pool, or for 5 s. It is safe to repeat, and before `start`."""
        if self._thread.is_alive():
            self.close()
            self._jobs.put(None)
            self._thread.join(_STOP_S)
            if self._thread.is_alive():
                log.error("NIXL has not stopped in %d s, and may still be using the KV pool", _STOP_S)

    def open(self, pool: Tensor, readable: bool) -> Future[Region]:
        return self._submit(lambda future: future.set_result(self._region or self._open(pool, readable)))

    def close(self) -> Future[None]:
        return self._submit(self._close)

    def read(self, region: Region, runs: Runs) -> Future[Timing]:
        return self._submit(partial(self._post, region, runs))

    def detach(self, region: Region) -> Future[None]:
        """Removes a peer and unmaps its pool, once the reads from it have ended. Until then, new reads from it fail."""
        return self._submit(partial(self._detach, region.agent))

    def _submit(self, job: Callable[[Future[T]], None]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # so that nobody can cancel it

        def run() -> None:
            try:
                job(future)
            except Exception as error:
                future.set_exception(error if isinstance(error, PeerError) else PeerError(f"NIXL says {error}"))

        self._jobs.put(run)
        return future

    def _run(self) -> None:
        while True:
            ages = [time.perf_counter() - read.started for remote in self._remotes.values() for read in remote.reads]
            with suppress(queue.Empty):
                job = self._jobs.get(timeout=min(max(min(ages) / 16, _POLL_S[0]), _POLL_S[1]) if ages else None)
                if job is None:
                    return
                job()
            for name, remote in list(self._remotes.items()):
                remote.reads = [read for read in remote.reads if not self._settle(read)]
                if remote.detaching and not remote.reads:
                    self._forget(name)

    def _open(self, pool: Tensor, readable: bool) -> Region:
        # The public wrapper fixes the progress delay at 0, with which an idle agent spins a whole core.
        from nixl import _bindings as api

        gpu = pool.device.index if pool.is_cuda else None
        if pool.is_cuda:
            torch.cuda.set_device(pool.device)
            torch.cuda.synchronize()  # this also gives the thread the CUDA context
        config, name = api.nixlAgentConfig(), f"monoserve-{secrets.token_hex(8)}"
        config.useProgThread, config.useListenThread, config.pthrDelay = True, False, _PROGRESS_DELAY_US
        self._api, self._nixl = api, api.nixlAgent(name, config)
        self._nixl.createBackend("UCX", {})
        stride = pool.stride(0) * pool.itemsize
        self._nixl.registerMem(api.nixlRegDList(self._kind(gpu), [(pool.data_ptr(), len(pool) * stride, gpu or 0, "")]))
        exported = export(pool) if readable and pool.is_cuda else b""
        sizes = len(pool), stride, self._page_map
        self._region = Region(name, self._nixl.getLocalMD(), pool.data_ptr(), *sizes, gpu, exported)
        return self._region

    def _close(self, future: Future[None]) -> None:
        reads = [read for remote in self._remotes.values() for read in remote.reads]
        for read in reads:
            self._release(read.handle)
        self._nixl = None
        self._finish_copies()
        for name in list(self._remotes):
            self._forget(name)
        self._region = None
        for read in reads:
            read.future.set_exception(PeerError("the read was given up"))
        future.set_result(None)

    def _post(self, region: Region, runs: Runs, future: Future[Timing]) -> None:
        if not (own := self._region):
            raise PeerError("this server has no KV pool just now")
        remote = self._remotes.get(region.agent) or self._attach(region, own)
        if remote.detaching:
            raise PeerError("an earlier read from it is still stuck")
        started = time.perf_counter()
        targets, sources = self._describe(own, runs[:, 1:].tolist()), self._describe(region, runs[:, ::2].tolist())
        handle = self._nixl.createXferReq(self._api.NIXL_READ, targets, sources, region.agent)
        try:
            self._nixl.postXferReq(handle)  # between two CPUs, this call does the whole read
        except Exception:
            self._release(handle)
            self._finish_copies()
            raise
        remote.reads.append(_Read(handle, started, time.perf_counter() - started, runs, future))

    def _attach(self, region: Region, own: Region) -> _Remote:
        self._nixl.loadRemoteMD(region.metadata)
        remote = self._remotes[region.agent] = _Remote(None if own.gpu is None else map_exported(region.exported))
        return remote

    def _settle(self, read: _Read) -> bool:
        """Returns whether the read has ended, and if so completes its future."""
        try:
            status = self._nixl.getXferStatus(read.handle)
        except Exception as error:
            status = str(error)
        if status == self._api.NIXL_IN_PROG:
            return False
        timing = Timing(read.post_s, time.perf_counter() - read.started, len(read.runs), int(read.runs[:, 2].sum()))
        self._release(read.handle)
        if status == self._api.NIXL_SUCCESS:
            read.future.set_result(timing)
        else:
            self._finish_copies()
            read.future.set_exception(PeerError(f"NIXL says {status}"))
        return True

    def _detach(self, name: str, future: Future[None]) -> None:
        if remote := self._remotes.get(name):
            remote.detaching.append(future)
        else:
            future.set_result(None)

    def _forget(self, name: str) -> None:
        remote = self._remotes.pop(name)
        if self._nixl:
            with suppress(Exception):  # NIXL may have dropped a lost peer by itself
                self._nixl.invalidateRemoteMD(name)
        if remote.unmap:
            remote.unmap()
        for future in remote.detaching:
            future.set_result(None)

    def _release(self, handle: int) -> None:
        with suppress(Exception):  # this call reports a lost peer once more
            self._nixl.releaseXferReq(handle)

    def _finish_copies(self) -> None:
        """Waits for the GPU, because UCX may abandon a read while copies that it has queued are still to run."""
        if self._region and self._region.gpu is not None:
            with suppress(RuntimeError):  # a lost device is for the engine to report
                torch.cuda.synchronize()

    def _describe(self, region: Region, runs: list[list[int]]) -> Any:
        """Returns NIXL's descriptors for runs, each of which is an offset in the pool and a number of bytes."""
        spans = [(region.address + offset, size, region.gpu or 0) for offset, size in runs]
        return self._api.nixlXferDList(self._kind(region.gpu), spans)

    def _kind(self, gpu: int | None) -> Any:
        return self._api.DRAM_SEG if gpu is None else self._api.VRAM_SEG
