"""The soak's random model, and the five servers that run it."""

from pathlib import Path
from typing import Any

from bench.adapters import write_adapter
from bench.checkpoint import write_checkpoint
from bench.harness.servers import LOOPBACK_ONLY, Server, free_ports
from bench.shapes import SHAPES

MODEL = "base"
ADAPTERS = ("first", "second", "third")  # one more than there are slots
ROWS = 16
QUEUE = 48
CLIENT_TIMEOUT_S = 6
PEER_TIMEOUT_S = 3
FLOOD_CONTEXT = 8192
_POOL_BLOCKS, _TIER_BLOCKS, _CONTEXT_BLOCKS = 80, 400, 36
_TINY = {"vocab_size": 2048, "eos_token_id": 2047, "num_hidden_layers": 2, "hidden_size": 128, "head_dim": 32}
_TINY |= {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


def shape_for(device: str) -> dict[str, Any]:
    """Returns the model's config. Its embeddings are untied, since tied random weights only repeat the last token."""
    return (
        SHAPES["qwen3-0.6b"] | {"tie_word_embeddings": False} | (_TINY if device == "cpu" else {"num_hidden_layers": 8})
    )


def block_size_for(device: str) -> int:
    return 16 if device == "cpu" else 64


def one_thread_server(name: str, port: int, results: Path, arguments: list[object]) -> Server:
    """Returns a server that can share its cores with others. Its log starts empty, since the soak scans it."""
    (log := results / f"{name}.log").unlink(missing_ok=True)
    return Server.monoserve(port, log, *arguments, environment=LOOPBACK_ONLY | {"OMP_NUM_THREADS": "1"})


class Servers:
    """The five servers. Of the two producers only `victim` is ever killed, so the other's memory can be tracked."""

    def __init__(self, device: str, scratch: Path, results: Path, budget_mb: int) -> None:
        self.checkpoint, self.scratch, self.states = scratch / "model", scratch, scratch / "states"
        shape, block_size, ports = shape_for(device), block_size_for(device), free_ports(5)
        write_checkpoint(self.checkpoint, shape)
        for seed, name in enumerate(ADAPTERS):
            write_adapter(scratch / name, shape, 8, seed)
        block_bytes = 4 * 2 * block_size * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]

        def server(name: str, blocks: int, *flags: object) -> Server:
            common = [self.checkpoint, "--served-model-name", MODEL, "--device", device, "--dtype", "float32"]
            common += ["--block-size", block_size, "--num-gpu-blocks-override", blocks, "--max-num-seqs", ROWS]
            common += ["--max-model-len", _CONTEXT_BLOCKS * block_size, "--max-num-batched-tokens", 8 * block_size]
            common += ["--enable-lora", "--max-loras", 2, "--lora-modules", *(f"{a}={scratch / a}" for a in ADAPTERS)]
            return one_thread_server(name, ports.pop(), results, [*common, *flags])

        plain = ["--engine-loop", "sync", "--no-enable-prefix-caching", "--logprobs-mode", "processed_logprobs"]
        self.plain = server("plain", ROWS * _CONTEXT_BLOCKS, *plain)
        paired: list[object] = ["--connector", "bench.soak.gauge:Gauge", "--kv-peer-timeout", PEER_TIMEOUT_S]
        producing = [*paired, "--kv-role", "producer", "--kv-lease-duration", 5]
        self.producer, self.victim = (server(name, _POOL_BLOCKS, *producing) for name in ("producer", "victim"))
        consuming = [*paired, "--prefill-peer", self.producer.root, "--prefill-peer", self.victim.root]
        consuming += ["--remote-prefill-min-tokens", 4 * block_size, "--remote-prefill-timeout", 5]
        consuming += ["--kv-offload-gb", _TIER_BLOCKS * block_bytes / 2**30, "--allow-runtime-lora-updating"]
        consuming += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, "adaptive": false}']
        consuming += ["--hidden-states-dir", self.states, "--hidden-states-layers", "1,2"]
        consuming += ["--max-num-queued-reqs", QUEUE, "--client-timeout", CLIENT_TIMEOUT_S]
        consuming += ["--responses-store-bytes", 2**16]  # so small that it is full after the warm-up
        consuming += [f"--profiler-config.torch_profiler_dir={scratch / 'traces'}"]
        self.consumer = server("consumer", _POOL_BLOCKS, *consuming)
        flooded: list[object] = ["--max-model-len", FLOOD_CONTEXT, "--max-num-seqs", 4 * ROWS, *plain[-2:]]
        flooded += ["--request-memory-bytes", f"{budget_mb}M", "--scheduling-policy", "priority"]
        self.flooded = server("flooded", 4 * FLOOD_CONTEXT // block_size, *flooded)
        self.soaked = (self.consumer, self.producer, self.victim)
