"""From a checkpoint to a runner that is ready for its first step."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch

from monoserve.core.errors import StartupError
from monoserve.core.needs import Needs
from monoserve.core.settings import AdapterSettings, CapacitySettings, ModelSettings
from monoserve.device.choice import choose_device
from monoserve.device.memory import free_and_total
from monoserve.device.offload import Offload
from monoserve.device.streams import Streams
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import ModelConfig
from monoserve.models.quantization import choose_quantization
from monoserve.models.registry import build_model
from monoserve.models.weights import Weights
from monoserve.runner.budget import GIB, BlockLayout, Budget
from monoserve.runner.residency import Residency
from monoserve.runner.runner import Runner
from monoserve.runner.speculation.loading import DrafterLoader
from monoserve.runner.step import Step
from monoserve.runner.weight_store import WeightStore
from monoserve_kernels.fp8 import FP8


def load_runner(
    checkpoint: Checkpoint,
    config: ModelConfig,
    settings: ModelSettings,
    adapters: AdapterSettings,
    sizes: CapacitySettings,
    needs: Needs,
    drafter_loader: DrafterLoader,
    undo: ExitStack,
) -> tuple[Runner, Residency, WeightStore]:
    """Closing `undo` gives back whatever was taken, as soon as the weights are no longer being read into it."""
    device = choose_device(settings.device)
    dtype = _choose_dtype(settings.dtype, config, device)
    kv_dtype = _choose_kv_dtype(settings.kv_cache_dtype, config, dtype)
    quantization = choose_quantization(config.quantization, settings.quantization)
    free, _ = free_and_total(device)
    block = drafter_loader.lay_out(BlockLayout.of(config, sizes.block_size, kv_dtype))
    budget, streams = Budget(sizes, config, block, device), Streams.on(device)
    offload = Offload(device, int(settings.cpu_offload_gb * GIB))
    taken, reading = ExitStack(), None
    undo.callback(lambda: reading.add_done_callback(lambda _: taken.close()) if reading else taken.close())
    for give_back in (offload.free, budget.release, streams.close):
        taken.callback(give_back)

    # All memory is taken before the model's weights are fetched or read, so that one that does not fit fails at once.
    try:
        weights = Weights(config, budget.new_arena(), offload, dtype, quantization, kv_dtype)
        model = build_model(config, weights)
        drafter_loader.declare(model, budget.arenas[0], kv_dtype, settings.load_format == "dummy")
        estimate = budget.estimate(drafter_loader.depth)
        mode, taps, arena = settings.logprobs_mode, drafter_loader.taps, budget.new_arena()
        step = Step(model, weights, config, estimate, dtype, mode, needs.hidden_layers, taps, adapters, arena)
        drafter = drafter_loader.build(step, estimate, arena)
        num_blocks = budget.num_blocks()
        step.context.kv.pool = budget.new_arena(needs.exportable_pool).empty((num_blocks, *block.shape), kv_dtype)
        drafter_loader.take_pool(budget, num_blocks)
    except torch.OutOfMemoryError:
        slots = "--max-loras, --max-lora-rank, " if adapters.enable_lora else ""
        raise StartupError(
            f"the model, its buffers and the KV pool do not fit in the {free / GIB:.1f} GiB that are free; lower "
            f"{slots}--kv-cache-memory-bytes, --max-num-seqs or --max-num-batched-tokens, or try --quantization fp8 or "
            "--cpu-offload-gb"
        ) from None
    capacity = budget.settle(estimate, num_blocks)
    weights.report()

    runner = Runner(step, drafter, capacity, streams)
    taken.callback(runner.close)
    # On a CPU, a second thread that did tensor work would keep a second OpenMP team. With more threads than cores, they
    # sleep between operations instead of spinning, which makes a step much slower.
    stream = streams.copy if device.type == "cuda" else streams.compute
    callbacks = runner.initialize, runner.warm_up.follow_pool, lambda: drafter_loader.refill(stream)
    residency = Residency(budget.arenas[0], offload, budget.arenas[1:], streams, *callbacks)
    drafter_loader.fill(stream)
    store = WeightStore(
        weights, stream, checkpoint, config, settings.hf_overrides, needs.checksum, adapters.enable_lora
    )
    if settings.load_format == "dummy":
        store.randomize(settings.seed or 0)
        runner.prepare(graphs=not settings.enforce_eager)
        return runner, residency, store
    loader = ThreadPoolExecutor(1, "loader")
    update = store.check_checkpoint(checkpoint)
    reading = loader.submit(store.read, update)
    loader.shutdown(wait=False)  # if preparing fails, that is told without waiting for a slow disk
    runner.prepare(graphs=not settings.enforce_eager)  # compiling and capturing need the weights' addresses alone
    reading.result()
    return runner, residency, store


def _choose_kv_dtype(name: str, config: ModelConfig, dtype: torch.dtype) -> torch.dtype:
    if name != "auto" and config.head_size % 16:
        raise StartupError(
            f"--kv-cache-dtype {name} needs heads whose size is a multiple of 16, not {config.head_size}"
        )
    return dtype if name == "auto" else FP8


def _choose_dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    overflows = config.overflows_float16
    if overflows and name in ("float16", "half"):
        raise StartupError(f"{config.architecture} overflows --dtype {name}; use bfloat16 or float32")
    if name == "auto" and device.type == "cpu":
        name = "float32"  # many CPUs only emulate 16-bit arithmetic, and far more slowly
    elif name == "auto":
        name = "float16" if config.dtype == "float16" and not overflows else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype
