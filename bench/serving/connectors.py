"""Times servers with a connector against servers without, in turns on one GPU. Prints lines of JSON."""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bench.harness.arguments import add_folders, add_parts
from bench.harness.calls import first_token_ms, post, read_metric
from bench.harness.readings import show, spread
from bench.harness.script import Body
from bench.harness.turns import CheckpointBench
from bench.workloads import CLOSED_LOOPS

_PLAIN, _WHOLE, _CONNECTED = 8000, 8100, 8200
_PROMPT_TOKENS = 4096
_POOL_GIB, _TIER_GIB = 16, 32


class Bench(CheckpointBench):
    """Has a method for each part."""

    def hidden(self) -> None:
        workload = CLOSED_LOOPS["prefill"]
        with tempfile.TemporaryDirectory(dir=self.args.ram_disk) as folder, ExitStack() as stack:

            def check_files() -> None:
                sizes = [path.stat().st_size for path in Path(folder).glob("*.safetensors")]
                least = workload.tokens_in * 4 * self.config["hidden_size"] * 2  # four layers, in 16 bits
                if sum(size > least for size in sizes) < workload.requests:
                    raise RuntimeError(f"{len(sizes)} files were saved, of {set(sizes)} bytes")
                _empty(folder)

            saving = self._saving(folder)
            flags = {_PLAIN: (), _WHOLE: ("--engine-loop", "bench.engine.loops:WholeLastLayer"), _CONNECTED: saving}
            ports = {"plain": _PLAIN, "whole_last_layer": _WHOLE, "saving": _CONNECTED}
            for name, port in ports.items():
                stack.enter_context(self.server(name, port, "--gpu-memory-utilization", "0.3", *flags[port]))
            self.compare("prefill", ports, check_files)

    def output(self) -> None:
        ports, params = {"plain": _PLAIN, "saving": _CONNECTED}, {"include_output_tokens": True}
        with tempfile.TemporaryDirectory(dir=self.args.ram_disk) as folder, self._against_plain(*self._saving(folder)):
            self.compare("throughput", ports, lambda: _empty(folder), kv_transfer_params=params)

    def tier(self) -> None:
        with self._against_plain("--kv-offload-gb", str(_TIER_GIB)):
            self._loads_from_tier()
            self.compare("chat", {"plain": _PLAIN, "tier": _CONNECTED})
            show("tier", stored_blocks=read_metric(_CONNECTED, "kv_offload_stored_blocks_total"))

    def tokens(self) -> None:
        """Compares tokens after a load from the host tier with those of a recompute, in float32.

        In 16 bits, a step of one token rounds differently from a step of thousands, and random weights give near ties.
        """
        flags = ("--dtype", "float32", "--enforce-eager", "--max-num-seqs", "1", "--kv-cache-memory-bytes", "8G")
        with self.server("connected", _CONNECTED, *flags, "--kv-offload-gb", "8"):
            bodies = [self.body(_PROMPT_TOKENS) | {"max_tokens": 32} for _ in range(4)]
            computed = [_choice(_CONNECTED, body)["token_ids"] for body in bodies]
            post(_CONNECTED, "/reset_prefix_cache")
            with _expecting_tier_loads(len(bodies)):
                loaded = [_choice(_CONNECTED, body)["token_ids"] for body in bodies]
            show("float32", prompts=len(bodies), same_32_tokens=_count_equal(computed, loaded))

    def events(self) -> None:
        import zmq

        config = {"enable_kv_cache_events": True, "endpoint": f"ipc://{self.args.results.resolve()}/events", "hwm": 10}
        with (
            self._against_plain("--kv-events-config", json.dumps(config)),
            zmq.Context() as context,
            context.socket(zmq.SUB) as never_read,
        ):
            never_read.rcvhwm = 1
            never_read.subscribe(b"")
            never_read.connect(str(config["endpoint"]))
            self.compare("chat", {"plain": _PLAIN, "events": _CONNECTED})

    def _loads_from_tier(self) -> None:
        """Times loads from the host tier. The prompts overfill the pool, so each is evicted before it comes again."""
        slots = read_metric(_CONNECTED, "kv_offload_capacity_blocks")
        bodies = [self.body(_PROMPT_TOKENS) for _ in range(int(0.7 * slots * 64 / _PROMPT_TOKENS))]
        computed = [_choice(_CONNECTED, body)["token_ids"] for body in bodies]
        with _expecting_tier_loads(len(bodies)):
            times = [(first_token_ms(_PLAIN, body), first_token_ms(_CONNECTED, body)) for body in bodies]
            recompute_ms, from_tier_ms = (spread(list(each)) for each in zip(*times, strict=True))
        ratio = round(recompute_ms["median"] / from_tier_ms["median"], 2)
        show(
            "first token", prompts=len(bodies), recompute_ms=recompute_ms, from_tier_ms=from_tier_ms, times_sooner=ratio
        )
        with _expecting_tier_loads(len(bodies)):
            loaded = [_choice(_CONNECTED, body)["token_ids"] for body in bodies]
        firsts = _count_equal([tokens[0] for tokens in computed], [tokens[0] for tokens in loaded])
        show("against a recompute", same_first_token=firsts, same_8_tokens=_count_equal(computed, loaded))
        # With one token more, a hit in the pool and a load from the tier are followed by the same steps.
        longer = [self.body(_PROMPT_TOKENS + 1) | {"logprobs": 5} for _ in range(8)]
        hits = [_choice(_CONNECTED, body) for body in longer * 2][len(longer) :]
        post(_CONNECTED, "/reset_prefix_cache")
        with _expecting_tier_loads(len(longer)):
            same = _count_equal(hits, [_choice(_CONNECTED, body) for body in longer])
        show("against a hit in the pool", prompts=len(longer), same_tokens_and_logprobs=same)

    def _saving(self, folder: str) -> tuple[str, ...]:
        last = self.config["num_hidden_layers"]
        return "--hidden-states-dir", folder, "--hidden-states-layers", f"2,{last // 2},{last - 3},{last}"

    @contextmanager
    def _against_plain(self, *flags: str) -> Iterator[None]:
        pool = ("--kv-cache-memory-bytes", f"{_POOL_GIB}G")
        with self.server("plain", _PLAIN, *pool), self.server("connected", _CONNECTED, *pool, *flags):
            yield


def _empty(folder: str) -> None:
    for path in Path(folder).iterdir():
        path.unlink()


def _choice(port: int, body: Body) -> Any:
    return post(port, "/v1/completions", body | {"return_token_ids": True})["choices"][0]


def _count_equal(these: list[Any], those: list[Any]) -> int:
    return sum(this == that for this, that in zip(these, those, strict=True))


@contextmanager
def _expecting_tier_loads(num_prompts: int) -> Iterator[None]:
    """Fails unless every block of `num_prompts` prompts has come from the host tier."""
    name = "kv_offload_recalled_blocks_total"
    before = read_metric(_CONNECTED, name)
    yield
    if (count := read_metric(_CONNECTED, name) - before) != num_prompts * _PROMPT_TOKENS // 64:
        raise RuntimeError(f"{count:g} blocks came from the host tier for {num_prompts} prompts")


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add_folders(parser)
    add_parts(parser, ["hidden", "output", "tier", "tokens", "events"])
    parser.add_argument("--ram-disk", type=Path, default=Path("/dev/shm"), help="16 GB of it are used")
    args = parser.parse_args(arguments)
    for part in args.parts:
        getattr(Bench(args), part)()
