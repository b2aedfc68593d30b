"""The servers that each part of bench.features compares. The first of a part is its baseline."""

import json
from typing import NamedTuple


class Setup(NamedTuple):
    name: str
    kv_gib: int  # holds its part's workloads without preemption, and one sequence of the model's full length
    flags: tuple[str, ...] = ()


_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
ADAPTED = Setup("adapted", 12, ("--enable-lora", "--max-loras", "8", "--max-lora-rank", "16"))
PARTS = {
    "moe": [Setup("moe", 10)],
    "fp8": [
        Setup("bf16", 6),
        Setup("fp8", 6, ("--quantization", "fp8")),
        Setup("fp8-blocks", 6, ("--hf-overrides", json.dumps({"quantization_config": _BLOCKS}))),
    ],
    "lora": [Setup("plain", 12), ADAPTED],
    "offload": [Setup("on-gpu", 6), Setup("offloaded", 6, ("--cpu-offload-gb", "4"))],
}
