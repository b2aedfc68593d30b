"""Builds a model's executor on every rank. Each does as one GPU would, with its own share."""

import os
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from monoserve.core.errors import EngineStopped, StartupError
from monoserve.core.needs import Needs
from monoserve.core.settings import (
    AdapterSettings,
    CapacitySettings,
    ImageSettings,
    ModelSettings,
    Settings,
    SourceSettings,
)
from monoserve.device.choice import choose_device
from monoserve.device.collectives import PIPELINE_MULTIPROCESSORS, Mesh, open_store, reach_store
from monoserve.device.threads import on_this_device, start_thread
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import ModelConfig
from monoserve.models.find_vision import with_vision
from monoserve.models.registry import read_config
from monoserve.models.share import Share
from monoserve.ranks.answering import Answerer
from monoserve.ranks.meeting import gather_ranks
from monoserve.ranks.wire import JOIN_S, LONGEST_WAIT_S
from monoserve.runner.adapter_loader import RankAdapters
from monoserve.runner.build import Built, build_executor
from monoserve.runner.executor import Executor
from monoserve.runner.parallel.steps import RankSteps
from monoserve.runner.parallel.weights import RankWeights
from monoserve.runner.speculation.build import DrafterBuilder
from monoserve_kernels.launch import spare_multiprocessors

# For tests. NCCL refuses two ranks on one GPU of one host, so each rank then claims to be a host of its own.
SHARED_GPU = "MONOSERVE_RANKS_SHARE_GPU"


@dataclass(frozen=True)
class Setup:
    """All that the other ranks learn of rank 0's settings."""

    checkpoint: tuple[str, str | None]
    model: ModelSettings
    adapters: AdapterSettings
    capacity: CapacitySettings
    images: ImageSettings
    needs: Needs
    share: Share  # rank 0's
    drafter: tuple[int, tuple[int, ...]]  # its depth, and the layers that it reads
    store: tuple[str, int]
    num_nodes: int
    first_gpu: int  # on machine 0
    timeout_s: float
    is_local: bool  # NCCL has no other machine to reach


class RankZero:
    """Starts the other ranks, which then import their libraries while this one prepares its own part."""

    def __init__(self, settings: Settings, share: Share, undo: ExitStack) -> None:
        self._settings, self._share = settings, share
        self._device, parallel = choose_device(settings.model.device), settings.parallel
        self._first_gpu = torch.cuda.current_device() if self._device.type == "cuda" else 0
        # NCCL chooses its network once for each process, and a trainer may be on another machine.
        self._is_local = parallel.nnodes == 1 and not settings.engine.weight_transfer_config
        _prepare_process(self._device, share.num_ranks // parallel.nnodes, self._first_gpu, self._is_local)
        self.others = gather_ranks(settings)
        undo.callback(self.others.close)
        self._built: Future[Any] = Future()
        self._timeout_s = min(settings.engine.stall_timeout, LONGEST_WAIT_S)
        self.others.watch(self._timeout_s, self._built)

    def build(
        self, checkpoint: Checkpoint, config: ModelConfig, needs: Needs, drafter: DrafterBuilder, undo: ExitStack
    ) -> Built:
        settings, share, others = self._settings, self._share, self.others
        store, port = open_store(others.host)
        setup = Setup(
            checkpoint.address,
            replace(settings.model, device=self._device.type, seed=(settings.model.seed or 0) % 2**64),  # type: ignore[arg-type]
            settings.adapters,
            settings.capacity,
            settings.images,
            needs,
            share,
            (drafter.depth, drafter.taps),
            (others.host, port),
            settings.parallel.nnodes,
            self._first_gpu,
            self._timeout_s,
            self._is_local,
        )
        mesh, building = Mesh(0, share.tp, share.pp, share.dcp), others.call("rank.build", setup)
        mesh.watch(others.check_alive)
        connected = Future[None]()
        try:
            start_thread(connected, lambda: _connect(mesh, store, others.host, self._device, setup), on_this_device())
            others.unless_lost(connected)
            built = build_executor(checkpoint, config, settings, needs, drafter, undo, False, share, mesh)
            building.result()
            built.executor.lead(others)
        except EngineStopped as error:
            raise StartupError(str(error)) from None
        finally:
            if not building.done() or building.exception():
                others.close()
                mesh.close()
        self._built.set_result(None)
        return built


def build_other_rank(
    setup: Setup, rank: int, source: SourceSettings, host: str, answerer: Answerer, undo: ExitStack
) -> Executor:
    """Builds the executor, and offers its parts to rank 0."""
    share, each = replace(setup.share, rank=rank), setup.share.num_ranks // setup.num_nodes
    try:
        device, first_gpu = choose_device(setup.model.device), setup.first_gpu if rank < each else 0
        _prepare_process(device, each, first_gpu, setup.is_local)
        if device.type == "cuda":
            torch.cuda.set_device(first_gpu + (0 if os.getenv(SHARED_GPU) else rank % each))
            answerer.prepare_thread = on_this_device()
        mesh = Mesh(rank, share.tp, share.pp, share.dcp)
        _connect(mesh, reach_store(*setup.store), host, device, setup)
        checkpoint = Checkpoint(setup.checkpoint[0], source, setup.checkpoint[1])
        config, drafter = read_config(checkpoint.folder, setup.model.hf_overrides), DrafterBuilder()
        drafter.depth, drafter.taps = setup.drafter
        settings = Settings(
            source=source, model=setup.model, adapters=setup.adapters, capacity=setup.capacity, images=setup.images
        )
        config = with_vision(config, checkpoint, settings)
        executor = build_executor(checkpoint, config, settings, setup.needs, drafter, undo, False, share, mesh).executor
    except StartupError as error:  # an answer would reach rank 0 only with those of the ranks that wait for this one
        answerer.end(f"cannot start: {error}")
    control = executor.control
    answerer.offer("steps", RankSteps(executor, answerer))
    answerer.offer("residency", control.residency)
    answerer.offer("weights", RankWeights(control.weights, mesh.everyone, device, rank))
    answerer.offer("adapters", RankAdapters(control.adapters, source))
    return executor


def _connect(mesh: Mesh, store: Any, host: str, device: torch.device, setup: Setup) -> None:
    if setup.share.pp > 1 and device.type == "cuda":
        spare_multiprocessors(PIPELINE_MULTIPROCESSORS)
    try:
        mesh.connect(store, host, device, setup.timeout_s + JOIN_S)
    except RuntimeError as error:
        raise StartupError(
            f"the ranks could not connect: {str(error).strip()[:500]}. In a container, NCCL needs a /dev/shm of 1 GiB "
            "or more. Between machines, NCCL_SOCKET_IFNAME chooses the network. NCCL_DEBUG=WARN shows the cause"
        ) from None


def _prepare_process(device: torch.device, ranks: int, first_gpu: int, is_local: bool) -> None:
    """`ranks` counts those on this machine."""
    if device.type == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
        return
    if is_local:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if os.getenv(SHARED_GPU):
        os.environ.update(NCCL_HOSTID=f"monoserve-{os.getpid()}", NCCL_NET="Socket")
    elif (visible := torch.cuda.device_count() - first_gpu) < ranks:
        raise StartupError(
            f"this machine is to run {ranks} ranks, and has {visible} GPUs for them; lower --tensor-parallel-size or "
            "--pipeline-parallel-size, check CUDA_VISIBLE_DEVICES, or add machines with --nnodes"
        )
