"""From a checkpoint to a runner that is ready for its first step."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from monoserve.core.errors import StartupError
from monoserve.core.needs import Needs
from monoserve.core.settings import CapacitySettings, ModelSettings
from monoserve.device.memory import free_and_total
from monoserve.device.streams import Streams
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import ModelConfig
from monoserve.models.decoder import Decoder
from monoserve.models.weights import Weights
from monoserve.runner.budget import GIB, Budget
from monoserve.runner.residency import Residency
from monoserve.runner.runner import Runner
from monoserve.runner.step import Step
from monoserve.runner.weight_store import WeightStore


def load_runner(
    checkpoint: Checkpoint, config: ModelConfig, settings: ModelSettings, sizes: CapacitySettings, needs: Needs
) -> tuple[Runner, Residency, WeightStore]:
    device = choose_device(settings.device)
    dtype = _choose_dtype(settings.dtype, config, device)
    free, _ = free_and_total(device)
    budget, streams = Budget(sizes, config, dtype, device), Streams.on(device)

    def make_pool() -> Tensor:
        return budget.new_arena(needs.exportable_pool).empty((budget.num_blocks(), *budget.block_shape), dtype)

    # All memory is taken before any weight is fetched or read, so that a model that does not fit fails at once.
    try:
        weights = Weights(budget.new_arena(), dtype)
        model = Decoder(config, weights)
        estimate = budget.estimate()
        mode, arena = settings.logprobs_mode, budget.new_arena()
        step = Step(model, config, estimate, dtype, mode, needs.hidden_layers, arena, make_pool)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"the model, its buffers and the KV pool do not fit in the {free / GIB:.1f} GiB that are free; lower "
            "--kv-cache-memory-bytes, --max-num-seqs or --max-num-batched-tokens, or choose a smaller model or --dtype"
        ) from None
    capacity = budget.settle(estimate, len(step.context.pool))

    runner = Runner(step, capacity, streams)
    residency = Residency(budget.arenas[0], budget.arenas[1:], streams, step.initialize, runner.follow_pool)
    # On a CPU, a second thread that did tensor work would keep a second OpenMP team. With more threads than cores, they
    # sleep between operations instead of spinning, which makes a step much slower.
    stream = streams.copy if device.type == "cuda" else streams.compute
    store = WeightStore(weights, stream, checkpoint, config, settings.hf_overrides, needs.checksum)
    if settings.load_format == "dummy":
        store.randomize(settings.seed)
        runner.prepare(graphs=not settings.enforce_eager)
        return runner, residency, store
    loader = ThreadPoolExecutor(1, "loader")
    reading = loader.submit(store.read, store.check_checkpoint(checkpoint))
    loader.shutdown(wait=False)  # if preparing fails, that is told without waiting for a slow disk
    runner.prepare(graphs=not settings.enforce_eager)  # compiling and capturing need the weights' addresses alone
    reading.result()
    return runner, residency, store


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(
            f"--device cuda needs a GPU and a CUDA build of torch, but torch {torch.__version__} sees none"
        )
    if torch.cuda.get_device_capability() < (8, 0):
        raise StartupError(
            f"{torch.cuda.get_device_name()} is older than Ampere, which the kernels need; use --device cpu"
        )
    return torch.device("cuda")


def _choose_dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    if name == "auto":
        # Many CPUs only emulate 16-bit arithmetic, and far more slowly.
        name = "float32" if device.type == "cpu" else "float16" if config.dtype == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype
