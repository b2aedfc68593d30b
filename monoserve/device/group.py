"""A group of processes that broadcast bytes to each other: over NCCL on GPUs, and over gloo on CPUs.

The ranks meet as those of vLLM's weight transfer do. Rank 0 listens with torch's TCPStore and publishes NCCL's id
there. Every rank then makes its communicator, and all sum one float.

NCCL has no deadlines, and a communicator may be aborted only while no other thread uses it. So a group has a thread
that makes all its calls. A caller that stops waiting closes the group for good, and that thread aborts once it can.
"""

import pickle
import pickletools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, distributed

from monoserve.core.errors import StartupError
from monoserve.device.threads import on_this_device

_ID_KEY = "broadcast_from/0/0"
_ID_BYTES = 128
_GLOO_ID = b"gloo".ljust(_ID_BYTES)
_POLL_S = 5e-4


class GroupFailed(StartupError):
    """A peer has gone, is late or does not fit. The group is closed."""


class Group:
    """`join` and `broadcast` block for at most `timeout_s`. Any thread may `close` the group, which ends them."""

    def __init__(self, device_type: str, timeout_s: float) -> None:
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if device_type == "cuda" else device_type)
        self.store: Any = None
        self._timeout = timedelta(seconds=timeout_s)
        self._backend: _Nccl | _Gloo | None = None
        self._closed: Future[None] = Future()
        self._calls: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=[on_this_device()], name="group", daemon=True)
        self._thread.start()

    @property
    def is_closed(self) -> bool:
        return self._closed.done()

    def when_closed(self, call: Callable[[], None]) -> None:
        self._closed.add_done_callback(lambda _: call())

    def join(self, host: str, port: int, rank: int, size: int) -> None:
        self._call(lambda: self._join(host, port, rank, size), f"joining the group at {host}:{port}")

    def broadcast(self, data: Tensor, source: int) -> None:
        """Sends or fills `data`, a contiguous tensor of bytes, after the work on the caller's stream."""

        def work() -> None:
            assert self._backend
            self._backend.broadcast(data, source)

        if data.is_cuda:
            torch.cuda.current_stream(data.device).synchronize()
        self._call(work, "a broadcast")

    def close(self, wait_s: float = 0) -> None:
        with suppress(InvalidStateError):
            self._closed.set_result(None)
        self._calls.put(None)
        self._thread.join(wait_s)

    def _call(self, work: Callable[[], None], what: str) -> None:
        done, seconds = Future[None](), self._timeout.total_seconds()
        self._calls.put((work, done))
        try:
            wait([done, self._closed], seconds, FIRST_COMPLETED)
            if not done.done():
                raise GroupFailed(f"{what} was broken off" if self.is_closed else f"{what} took over {seconds:g} s")
            if error := done.exception():
                cause = str(error).partition("\n")[0]  # torch appends a C++ stack
                raise GroupFailed(f"{what} failed: {cause}")
        except BaseException:
            self.close()
            raise

    def _serve(self, use_device: Callable[[], None]) -> None:
        use_device()
        while (call := self._calls.get()) and not self.is_closed:
            work, done = call
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error.with_traceback(None))
            del call, work  # they hold a buffer
        if isinstance(self._backend, _Nccl):
            self._backend.abort()
        self._backend = self.store = None

    def _join(self, host: str, port: int, rank: int, size: int) -> None:
        on_gpu = self.device.type == "cuda"
        # Left to itself, the store would listen on every address.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = None if rank else socket.create_server((host, port), family=family).detach()
        self.store = distributed.TCPStore(  # type: ignore[attr-defined]
            host, port, size, not rank, self._timeout, master_listen_fd=listener, use_libuv=False
        )
        if not rank:
            self.store.set(_ID_KEY, pickle.dumps(import_nccl().get_unique_id() if on_gpu else _GLOO_ID))
        group_id = _read_id(self.store.get(_ID_KEY))
        if on_gpu == (group_id == _GLOO_ID):
            raise GroupFailed("one side is on a GPU and the other on a CPU")
        if not on_gpu:
            self._backend = _Gloo(self.store, rank, size, self._timeout)
            return
        self._backend = nccl = _Nccl(group_id, rank, size, self._closed)
        nccl.sum_one_float()


def import_nccl() -> Any:
    """Returns CuPy's bindings, which call the NCCL that torch has loaded."""
    with suppress(ImportError):
        import cupy
        from cupy.cuda import nccl

        if nccl.available and int(cupy.__version__.partition(".")[0]) >= 14:  # before that, an id was a tuple
            return nccl
    major = (torch.version.cuda or "13").split(".")[0]
    raise StartupError(f"weights travel over NCCL through CuPy: pip install 'cupy-cuda{major}x>=14'")


def _read_id(pickled: bytes) -> bytes:
    """Finds the id among a pickle's constants. vLLM pickles an object around it, and loading that could run code."""
    constants = [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, bytes)]
    if [len(value) for value in constants] != [_ID_BYTES]:
        raise GroupFailed("what rank 0 has published is not an id of NCCL's")
    return constants[0]


class _Nccl:
    def __init__(self, group_id: bytes, rank: int, size: int, closed: Future[None]) -> None:
        self._nccl, self._stream, self._closed = import_nccl(), torch.cuda.Stream(), closed
        self._communicator = self._nccl.NcclCommunicator(size, group_id, rank)
        self.abort = self._communicator.abort

    def sum_one_float(self) -> None:
        with torch.cuda.stream(self._stream):
            value = torch.zeros(1, dtype=torch.float32, device="cuda")
        at, nccl = value.data_ptr(), self._nccl
        self._communicator.allReduce(at, at, 1, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.cuda_stream)
        self._wait()

    def broadcast(self, data: Tensor, source: int) -> None:
        data.record_stream(self._stream)  # after a failure the kernel may write until the abort, so no reuse before
        at = data.data_ptr()  # NCCL broadcasts any type as bytes, so the other ranks may name another
        self._communicator.broadcast(at, at, len(data), self._nccl.NCCL_UINT8, source, self._stream.cuda_stream)
        self._wait()

    def _wait(self) -> None:
        while True:
            is_done = self._stream.query()
            self._communicator.check_async_error()
            if is_done:
                return
            if wait([self._closed], _POLL_S).done:
                raise GroupFailed("the group was closed")


class _Gloo:
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._group: Any = distributed.ProcessGroupGloo(store, rank, size, timeout)

    def broadcast(self, data: Tensor, source: int) -> None:
        size = torch.tensor([len(data)])  # gloo ends the process if more bytes come than it expects
        self._group.broadcast(size, source).wait()
        if size != len(data):
            raise GroupFailed(f"rank {source} sends {int(size):,} bytes, where {len(data):,} were announced")
        self._group.broadcast(data, source).wait()
