"""The collectives of one model's ranks, on torch.distributed: NCCL between GPUs, and gloo between CPUs.

On a GPU each call is queued on the current stream, and can be captured in a graph. On a CPU it blocks. The groups are
made directly, so a program that has a default process group of its own keeps it.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch
from torch import Tensor, distributed

_c10d: Any = distributed
_JOIN = timedelta(minutes=10)
_POLL_S = 0.005
_NCCL = {
    # A graph would register the memory that its collectives touch, and a sleep unmaps that memory.
    "NCCL_GRAPH_REGISTER": "0",
    # Connecting at first use would take memory after the pool has been sized, and make a capture wait for other ranks.
    "NCCL_RUNTIME_CONNECT": "0",
}
# torch would abort a group that fails or is late. Its kernels would then end, and their garbage would pass for a step's
# result. The engine notices a lost rank by itself. torch reads these when a group is made.
_TORCH = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",  # it is advice for programmers, in the user's log
}
# A pipeline's sends and receives wait beside a stage's steps, and each of their programs keeps a multiprocessor. A
# kernel with one program for every multiprocessor would then need two rounds. So they are few, and are left room.
_PIPELINE_PROGRAMS = {"onward": 2, "back": 2}
PIPELINE_MULTIPROCESSORS = sum(_PIPELINE_PROGRAMS.values())


class Collective:
    """Some ranks that call the same collectives in the same order. Tensors must be contiguous.

    Without a backend, every call does nothing.
    """

    def __init__(self, size: int = 1, backend: Any = None) -> None:
        self.size, self.backend = size, backend

    def all_reduce(self, tensor: Tensor) -> None:
        if self.backend:
            _finish(self.backend.allreduce([tensor], _in_stream(_c10d.AllreduceOptions())))

    def all_gather(self, out: Tensor, own: Tensor) -> None:
        """Both are flat."""
        if self.backend:
            _finish(self.backend._allgather_base(out, own, _in_stream(_c10d.distributed_c10d.AllgatherOptions())))

    def all_to_all(self, out: Tensor, own: Tensor) -> None:
        """Both have an entry for each rank."""
        if self.backend:
            _finish(self.backend.alltoall_base(out, own, [], [], _in_stream(_c10d.AllToAllOptions())))

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.backend:
            options = _in_stream(_c10d.BroadcastOptions())
            options.rootRank = source
            _finish(self.backend.broadcast([tensor], options))

    def send(self, tensor: Tensor, target: int) -> None:
        _finish(self.backend.send([tensor], target, 0))

    def receive(self, tensor: Tensor, source: int) -> None:
        _finish(self.backend.recv([tensor], source, 0))


def _in_stream(options: Any) -> Any:
    options.asyncOp = False
    return options


def _finish(work: Any) -> None:
    """On a GPU, it is the current stream that waits."""
    if work is not None:
        work.wait()


def open_store(host: str) -> tuple[Any, int]:
    """Returns the store in which ranks meet, and its port. Left to itself, it would listen on every address."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, options = listener.getsockname()[1], {"wait_for_workers": False, "use_libuv": False}
    return _c10d.TCPStore(host, port, None, True, _JOIN, master_listen_fd=listener.detach(), **options), port


def reach_store(host: str, port: int) -> Any:
    return _c10d.TCPStore(host, port, None, False, _JOIN)


class Mesh:
    """One rank's groups. Until `connect`, it computes its share alone, which is right only for the whole model."""

    def __init__(self, rank: int = 0, tp: int = 1, pp: int = 1, dcp: int = 1) -> None:
        self._rank, self._tp, self._dcp = rank, tp, dcp
        self.stage = Collective(tp)
        self.turns = Collective(dcp)  # the ranks that hold one KV head's blocks in turns
        # The ranks with this one's place in each stage. Each stream has its own group, which keeps its calls in order.
        self.onward, self.back = Collective(pp), Collective(pp)
        self.everyone = Collective(tp * pp)
        self._store: Any = None
        self._check_alive: Callable[[], None] = lambda: None
        self._rounds = 0

    def connect(self, store: Any, host: str, device: torch.device, timeout_s: float) -> None:
        """Blocks until all ranks have called it. `host` is this machine's address. Only gloo has a timeout."""
        rank, tp, dcp, everyone = self._rank, self._tp, self._dcp, range(self.everyone.size)
        members = {
            "stage": range(rank // tp * tp, rank // tp * tp + tp),
            "turns": range(rank // dcp * dcp, rank // dcp * dcp + dcp),
            "onward": everyone[rank % tp :: tp],
            "back": everyone[rank % tp :: tp],
            "everyone": everyone,
        }
        self._store = store
        for name, ranks in members.items():
            if len(ranks) > 1:
                own = _c10d.PrefixStore(f"{name} {ranks}", store), ranks.index(rank), len(ranks)
                getattr(self, name).backend = (
                    _nccl(*own, _PIPELINE_PROGRAMS.get(name)) if device.type == "cuda" else _gloo(*own, host, timeout_s)
                )
        self._warm_up(device)

    def least(self, values: Sequence[int]) -> list[int]:
        """Returns the smallest of each value among the ranks, which all call this during start-up."""
        if not self._store:
            return list(values)
        self._rounds += 1
        keys = [f"least {self._rounds} {rank}" for rank in range(self.everyone.size)]
        self._store.set(keys[self._rank], msgspec.json.encode(values))
        while not self._store.check(keys):
            self._check_alive()
            time.sleep(_POLL_S)
        return [min(each) for each in zip(*(msgspec.json.decode(self._store.get(key)) for key in keys), strict=True)]

    def watch(self, check_alive: Callable[[], None]) -> None:
        """`check_alive` raises once a rank has failed, for which `least` would otherwise wait for ever."""
        self._check_alive = check_alive

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Leaves the collectives out of the passes in the block, so that a rank can try its kernels alone."""
        backends = self.stage.backend, self.turns.backend
        self.stage.backend = self.turns.backend = None
        try:
            yield
        finally:
            self.stage.backend, self.turns.backend = backends

    def close(self) -> threading.Thread:
        """Ends the kernels that wait for other ranks, so no result may be used afterwards.

        The thread that does so ends only once no graph has a collective in it.
        """
        groups = self.stage, self.turns, self.onward, self.back, self.everyone
        backends, self._store = [group.backend for group in groups if group.backend], None
        for group in groups:
            group.backend = None

        def abort(backend: Any) -> None:
            with suppress(RuntimeError):
                backend.abort()

        def abort_all() -> None:  # side by side, since one group's kernel may be queued behind another's
            threads = [threading.Thread(target=abort, args=[each], name="abort", daemon=True) for each in backends]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

        (closing := threading.Thread(target=abort_all, name="abort", daemon=True)).start()
        return closing

    def _warm_up(self, device: torch.device) -> None:
        """NCCL makes a group's connections and buffers at its first call."""
        one, stage = torch.zeros(1, device=device), self._rank // self._tp
        for group in (self.stage, self.back, self.everyone):
            group.all_reduce(one)
        self.turns.all_to_all(*torch.zeros(2, self.turns.size, device=device))
        if stage:
            self.onward.receive(one, stage - 1)
        if stage + 1 < self.onward.size:
            self.onward.send(one, stage + 1)
        one.item()


def _gloo(store: Any, rank: int, size: int, host: str, timeout_s: float) -> Any:
    options = _c10d.ProcessGroupGloo._Options()
    options._devices = [_c10d.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = timedelta(seconds=timeout_s)
    return _c10d.ProcessGroupGloo(store, rank, size, options)


def _nccl(store: Any, rank: int, size: int, programs: int | None) -> Any:
    for name, value in _NCCL.items():
        os.environ.setdefault(name, value)
    options = _c10d.ProcessGroupNCCL.Options()
    options._timeout = timedelta(days=365)
    if programs:
        options.config.min_ctas, options.config.max_ctas = 1, programs
    before = {name: os.environ.get(name) for name in _TORCH}
    os.environ.update(_TORCH)
    try:
        return _c10d.ProcessGroupNCCL(store, rank, size, options)
    finally:
        for name, old in before.items():
            os.environ.pop(name) if old is None else os.environ.update({name: old})
