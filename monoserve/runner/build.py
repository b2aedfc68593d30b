"""Builds an executor from a checkpoint. It is ready for its first step."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch

from monoserve.core.errors import StartupError
from monoserve.core.needs import Needs
from monoserve.core.settings import Settings
from monoserve.device.choice import choose_device
from monoserve.device.collectives import Mesh
from monoserve.device.memory import GIB, free_and_total
from monoserve.device.offload import Offload
from monoserve.device.streams import Streams
from monoserve.device.threads import on_this_device
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import ModelConfig
from monoserve.models.cost import CostModel
from monoserve.models.quantization import choose_quantization
from monoserve.models.registry import build_model
from monoserve.models.share import WHOLE, Share, divide
from monoserve.models.weights import Weights
from monoserve.observe.phases import end_phase
from monoserve.runner.adapter_loader import AdapterLoader
from monoserve.runner.budget import Budget
from monoserve.runner.cache_layout import lay_out_pool, map_pages
from monoserve.runner.executor import DeviceControl, Executor
from monoserve.runner.model_runner import ModelRunner
from monoserve.runner.pipeline import Pipeline
from monoserve.runner.pool import RankPool
from monoserve.runner.residency import Residency
from monoserve.runner.sampler import Sampler
from monoserve.runner.speculation.build import DrafterBuilder
from monoserve.runner.tower import build_encoder, declare_tower, longest_unbroken, tower_traits
from monoserve.runner.weight_store import WeightStore
from monoserve.runner.worker import Worker
from monoserve.scheduler.encodes import TowerTraits
from monoserve.scheduler.speculation.drafts import DrafterTraits
from monoserve_kernels.fp8 import FP8


class Built(NamedTuple):
    """An executor, with what the meter and the scheduler must know of the models."""

    executor: Executor
    cost: CostModel
    drafter: DrafterTraits | None
    tower: TowerTraits | None


def choose_share(config: ModelConfig, settings: Settings, drafter: DrafterBuilder) -> Share:
    """Returns the share of rank 0, or refuses the parallel sizes."""
    quantization = choose_quantization(config.quantization, settings.model.quantization, None)
    share = divide(config, settings.parallel, quantization, settings.capacity.block_size)
    return replace(share, whole_embedding=drafter.reads_embedding)


def build_executor(
    checkpoint: Checkpoint,
    config: ModelConfig,
    all_settings: Settings,
    needs: Needs,
    drafter_builder: DrafterBuilder,
    undo: ExitStack,
    defers_graphs: bool,
    share: Share = WHOLE,
    mesh: Mesh | None = None,
) -> Built:
    """Builds one rank's executor. Without a `mesh`, it computes its share alone.

    Closing `undo` gives back whatever was taken, as soon as the weights are no longer being read into it. With
    `defers_graphs`, graphs are captured only for as long as the weights take to read.
    """
    settings, adapters, sizes = all_settings.model, all_settings.adapters, all_settings.capacity
    device = choose_device(settings.device)
    dtype = _choose_dtype(settings.dtype, config, device)
    kv_dtype = _choose_kv_dtype(settings.kv_cache_dtype, config, dtype)
    tensor_names = None if settings.load_format == "dummy" else checkpoint.tensor_names
    quantization = choose_quantization(config.quantization, settings.quantization, tensor_names)
    free, _ = free_and_total(device)
    end_phase("device")
    mesh, delta_net = mesh or Mesh(share.rank, share.tp, share.pp, share.dcp), share.narrow(config).delta_net
    states = delta_net.shape(dtype, drafter_builder.depth) if delta_net else None
    vision = config.vision
    image_bytes = vision.tower.outputs * config.hidden_size * dtype.itemsize if vision else 0
    layout = lay_out_pool(
        config, drafter_builder.attention(kv_dtype), sizes.block_size, kv_dtype, states, share, image_bytes
    )
    budget, streams = Budget(sizes, config.max_positions, layout, device, mesh), Streams.on(device)
    offload = Offload(device, int(settings.cpu_offload_gb * GIB))
    taken, reading = ExitStack(), None
    undo.callback(lambda: reading.add_done_callback(lambda _: taken.close()) if reading else taken.close())
    for give_back in (offload.free, budget.release, streams.close):
        taken.callback(give_back)

    # All memory is taken before the model's weights are fetched or read, so that one that does not fit fails at once.
    try:
        weights = Weights(config, budget.new_arena(), offload, dtype, quantization, kv_dtype)
        model = build_model(config, weights, share)
        drafter_builder.declare(model, budget.arenas[0], kv_dtype, settings.load_format == "dummy")
        tower = declare_tower(config, weights, share)
        estimate, arena = budget.estimate(drafter_builder.depth, longest_unbroken(config)), budget.new_arena()
        taps = needs.hidden_layers, drafter_builder.taps
        runner = ModelRunner(model, weights, config, layout, estimate, *taps, adapters, arena, share, mesh)
        pipeline = Pipeline(runner, mesh, streams, estimate, arena) if share.pp > 1 else None
        head = Sampler(runner, estimate, settings.logprobs_mode, arena)
        drafter = drafter_builder.build(runner, head, layout.drafter, estimate, arena)
        encoder = build_encoder(config, tower, runner, estimate, arena) if tower else None
        capacity = budget.settle(estimate)
        pool = budget.new_arena(needs.exportable_pool).empty((capacity.num_blocks, layout.page_size), kv_dtype)
    except torch.OutOfMemoryError:
        slots = "--max-loras, --max-lora-rank, " if adapters.enable_lora else ""
        raise StartupError(
            f"the model, its buffers and the KV pool do not fit in the {free / GIB:.1f} GiB that are free; lower "
            f"{slots}--kv-cache-memory-bytes, --max-num-seqs or --max-num-batched-tokens, or try --quantization fp8, "
            f"{'--language-model-only, ' if vision else ''}--cpu-offload-gb or more GPUs (--tensor-parallel-size)"
        ) from None
    for kv in (runner.context.kv, *(drafter.caches if drafter else ())):
        kv.pool = pool
    weights.report()

    worker = Worker(runner, head, drafter, encoder, capacity)
    # On a CPU, a second thread that did tensor work would keep a second OpenMP team. With more threads than cores, they
    # sleep between operations instead of spinning, which makes a step much slower.
    stream = streams.copy if device.type == "cuda" else streams.compute

    def initialize() -> None:
        worker.initialize()
        if pipeline:
            pipeline.forget()

    callbacks = initialize, worker.follow_pool, lambda: drafter_builder.refill(stream)
    residency = Residency(budget.arenas[0], offload, budget.arenas[1:], streams, *callbacks)
    store = WeightStore(
        weights, stream, checkpoint, config, settings.hf_overrides, needs.checksum, adapters.enable_lora
    )
    control = DeviceControl(residency, store, AdapterLoader(worker, store, adapters.max_lora_rank))
    # A draft model's KV is not worth moving: it may lag behind, and the model can compute it from the tokens.
    connector_size = layout.served_size if drafter_builder.catches_up else layout.page_size
    page_map = map_pages(layout, config, share, capacity, moves_drafter=not drafter_builder.catches_up)
    rank_pool = RankPool(runner.context.kv, connector_size, page_map, streams.transfer)
    executor = Executor(worker, capacity, streams, control, rank_pool, mesh, pipeline)
    taken.callback(executor.close)
    drafter_builder.fill(stream)
    cost = CostModel(config, dtype.itemsize, weights.bytes_per_weight, kv_dtype.itemsize)
    built = Built(executor, cost, drafter_builder.traits(runner, capacity), tower_traits(config, encoder, device))
    end_phase("memory")
    if settings.load_format == "dummy":
        store.randomize(settings.seed or 0)
        end_phase("weights")
        executor.prepare(not settings.enforce_eager, lambda: defers_graphs)
        return built
    loader = ThreadPoolExecutor(1, "loader", on_this_device())
    update = store.check_checkpoint(checkpoint)
    reading = loader.submit(store.read, update)
    loader.shutdown(wait=False)  # if preparing fails, that is told without waiting for a slow disk
    end_phase("weights")
    executor.prepare(not settings.enforce_eager, lambda: defers_graphs and reading.done())
    reading.result()
    end_phase("weights")
    return built


def _choose_kv_dtype(name: str, config: ModelConfig, dtype: torch.dtype) -> torch.dtype:
    for size in (spec.head_size for spec in config.attention):
        if name != "auto" and size % 16:
            raise StartupError(f"--kv-cache-dtype {name} needs heads whose size is a multiple of 16, not {size}")
    return dtype if name == "auto" else FP8


def _choose_dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    overflows = config.overflows_float16
    if overflows and name in ("float16", "half"):
        raise StartupError(f"{config.architecture} overflows --dtype {name}; use bfloat16 or float32")
    if name == "auto" and device.type == "cpu":
        name = "float32"  # many CPUs only emulate 16-bit arithmetic, and far more slowly
    elif name == "auto":
        may_overflow = overflows or (config.quantization and config.quantization.hides_dtype)
        name = "float16" if config.dtype == "float16" and not may_overflow else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype
