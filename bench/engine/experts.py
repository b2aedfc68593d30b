"""Counts the distinct experts that a layer reads in a step, with dummy weights and the prompts of two workloads."""

import argparse
import asyncio
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from bench.checkpoint import write_checkpoint
from bench.shapes import SHAPES, has_experts
from bench.workloads import CLOSED_LOOPS
from monoserve.core.flags import make_settings
from monoserve.core.sampling import SamplingParams
from monoserve.engine.build import load_model
from monoserve.engine.engine import Engine
from monoserve.models import layers
from monoserve_kernels.experts.mix import ExpertScratch, mix_experts

_WORKLOAD = CLOSED_LOOPS["throughput"]  # `latency` has the same lengths


async def _generate(engine: Engine, streams: int, vocab_size: int) -> None:
    prompts = torch.randint(vocab_size, (streams, _WORKLOAD.tokens_in)).tolist()
    params = SamplingParams(temperature=0, max_tokens=_WORKLOAD.tokens_out, ignore_eos=True)
    with engine.generate(engine.admission.admit(prompts, params)) as generation:
        async for _ in generation:
            pass


def count_experts(settings: dict[str, Any], streams: list[int]) -> dict[int, list[int]]:
    """Returns, for each number of streams, a count for each layer of each step in which all those streams decode."""
    model = load_model(make_settings(settings | {"enforce_eager": True, "load_format": "dummy"}))
    choices: dict[int, list[torch.Tensor]] = {count: [] for count in streams}
    now = 0

    def recorded(x: torch.Tensor, experts: Any, own: ExpertScratch, *rest: Any) -> None:
        mix_experts(x, experts, own, *rest)
        if len(x) == now:
            choices[now].append(own.routing.chosen[:now].clone())

    async def run() -> None:
        nonlocal now
        async with model.engine.running():
            for now in streams:
                await _generate(model.engine, now, model.config.vocab_size)

    with patch.object(layers, "mix_experts", recorded):
        asyncio.run(run())
    return {count: [len(chosen.unique()) for chosen in each] for count, each in choices.items()}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("shape", choices=[name for name, config in SHAPES.items() if has_experts(config)])
    parser.add_argument("streams", nargs="*", type=int, default=[1, 256])
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), SHAPES[args.shape], weights=False)
        counted = count_experts({"model": folder}, args.streams)
    for streams, counts in counted.items():
        print(f"{streams} streams: mean {statistics.mean(counts):.1f}, from {min(counts)} to {max(counts)}")
