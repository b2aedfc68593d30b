"""Writes LoRA adapters of random weights, as peft saves them, for a checkpoint from `python -m bench checkpoint`."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bench.harness.arguments import positive, read_config
from bench.shapes import has_experts, layer_shapes


def write_adapter(folder: Path, config: dict[str, Any], rank: int, seed: int) -> None:
    """Adapts all seven projections. Unlike in a new adapter, B is not zero, so a server that ignores it is noticed."""
    if has_experts(config):
        raise ValueError("adapters are written for dense models only")
    projections = {name: shape for name, shape in layer_shapes(config).items() if name.endswith("_proj")}
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for index in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in projections.items():
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = torch.empty(shape).normal_(0, 0.02, generator=generator)
                tensors[f"base_model.model.model.layers.{index}.{name}.lora_{half}.weight"] = values.bfloat16()
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "bias": "none",
        "target_modules": [name.rpartition(".")[2] for name in projections],
    }
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(description, indent=1))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("checkpoint", type=Path, help="a folder, of which only config.json is read")
    parser.add_argument("folder", type=Path, help="gets a folder for each adapter")
    parser.add_argument("--count", type=positive, default=8)
    parser.add_argument("--rank", type=positive, default=16)
    args = parser.parse_args(arguments)
    try:
        config = read_config(args.checkpoint)
        for number in range(args.count):
            write_adapter(args.folder / f"adapter-{number}", config, args.rank, seed=number)
    except (OSError, ValueError) as error:
        parser.error(str(error))
