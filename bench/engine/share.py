"""Times the steps of rank 0's share of a model on one GPU, with every collective left out.

That is the part of a tensor-parallel step that one card can show. A real step also waits for two sums over the ranks in
each layer. The floor is the time to read the share's weights once, at the card's peak bandwidth.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from bench.checkpoint import write_checkpoint
from bench.engine.step import kernel_ms, parse_mix, step_ms
from bench.harness.arguments import positive
from bench.shapes import SHAPES
from monoserve.core.flags import make_settings
from monoserve.core.needs import Needs
from monoserve.core.sampling import SamplingParams
from monoserve.device.peaks import peak_rates
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.names import EMBEDDING
from monoserve.models.registry import read_config
from monoserve.runner.build import build_executor, choose_share
from monoserve.runner.speculation.build import DrafterBuilder


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tp", type=positive, help="the tensor parallel size")
    parser.add_argument("steps", nargs="*", default=["1x256", "64x1152", "4096"], help="as for `step`")
    parser.add_argument("--settings", type=json.loads, default={}, help='such as {"quantization": "fp8"}')
    args = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), SHAPES[args.shape], weights=False)
        chosen = {"model": folder, "device": "cuda", "load_format": "dummy", "tensor_parallel_size": args.tp}
        settings, config, drafter = (
            make_settings(chosen | args.settings),
            read_config(Path(folder), {}),
            DrafterBuilder(),
        )
        share, checkpoint = choose_share(config, settings, drafter), Checkpoint(folder, settings.source)
        executor = build_executor(checkpoint, config, settings, Needs(), drafter, ExitStack(), True, share).executor
    read = [each for name, each in executor.control.weights.weights.held.items() if name != EMBEDDING or config.tied]
    size = sum(tensor.nbytes for weight in read for tensor in weight.matrix.tensors)
    floor_ms, params = 1e3 * size / peak_rates(executor.device)[1], SamplingParams(temperature=0)
    print(f"{torch.cuda.get_device_name()}, -tp {args.tp}: {size / 1e9:.2f} GB of weights, floor {floor_ms:.3f} ms")
    # Once it has run, the profiler slows every launch, so all timing comes first.
    times = {text: step_ms(executor, parse_mix(text), params) for text in args.steps}
    for text, ms in times.items():
        shares = ", ".join(f"{name} {part:.3f}" for name, part in kernel_ms(executor, parse_mix(text), params).items())
        print(f"{text}: {ms:.3f} ms, of which the floor is {100 * floor_ms / ms:.1f}%; {shares}", flush=True)
