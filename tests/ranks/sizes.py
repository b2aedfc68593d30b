"""Parallel sizes in short, models that they fit, and the processes of the ranks."""

import functools
import re

import pytest

from tests.checkpoints import Reference, make_checkpoint
from tests.four_bit import make_packable, pack_checkpoint
from tests.servers import children

_NAMES = {"tp": "tensor", "pp": "pipeline", "dcp": "decode_context"}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LONG = {"num_hidden_layers": 4}


def sizes(text):
    """Turns "tp2 pp2 ep" into settings."""
    settings = {f"{_NAMES[kind]}_parallel_size": int(size) for kind, size in re.findall(r"([a-z]+)(\d+)", text)}
    return settings | ({"enable_expert_parallel": True} if "ep" in text.split() else {})


def on_cpu(*values):
    return pytest.param(*values, "cpu")


def on_gpu(*values):
    return pytest.param(*values, "cuda", marks=pytest.mark.gpu)


@functools.cache
def model(parent, kind, kv_heads=2, seed=0):
    """Returns a checkpoint and transformers' model of it."""
    folder, options = parent / f"{kind}-{kv_heads}-{seed}", {"num_key_value_heads": kv_heads, "seed": seed}
    if kind == "4-bit":
        source = make_packable(folder, intermediate_size=320, head_dim=64, **options)
        folder, exact = pack_checkpoint(source, "awq")
        return folder, Reference(exact)
    architecture, changes = {
        "dense": ("Llama", _LONG | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        "experts": ("Qwen3Moe", {"moe_intermediate_size": 80}),
        "recurrent": ("Qwen3_5Text", _DELTA),
        "Qwen3_5MoeText": (kind, _DELTA),
    }.get(kind, (kind, {}))
    return make_checkpoint(folder, architecture, **changes | options), Reference(folder)


def rank_processes(pid):
    """Returns the parent of a process's other ranks, and those in order."""
    [parent] = [int(child) for child in children(pid) if b"commands.node" in _command_of(child)]
    return parent, sorted(map(int, children(parent)))


def _command_of(pid):
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read()
    except OSError:
        return b""
