"""Times servers with a connector against servers without, in turns on one GPU. Prints lines of JSON."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bench.client import FIRST_PROMPT_ID
from bench.load import WORKLOADS
from bench.pair import Body, first_token_ms, post, root
from bench.probes import read_metric
from bench.readings import show, spread
from bench.turns import Turns, make_parser, run_parts

_PLAIN, _WHOLE, _CONNECTED = 8000, 8100, 8200
_PROMPT_TOKENS = 4096
_POOL_GIB, _TIER_GIB = 16, 32


class Bench(Turns):
    def hidden(self) -> None:
        workload = WORKLOADS["prefill"]
        with tempfile.TemporaryDirectory(dir=self._args.ram_disk) as folder, ExitStack() as stack:

            def check_files() -> None:
                sizes = [path.stat().st_size for path in Path(folder).glob("*.safetensors")]
                least = workload.tokens_in * 4 * self._config["hidden_size"] * 2  # four layers, in 16 bits
                if sum(size > least for size in sizes) < workload.requests:
                    raise RuntimeError(f"{len(sizes)} files were saved, of {set(sizes)} bytes")
                _empty(folder)

            saving = self._saving(folder)
            flags = {_PLAIN: (), _WHOLE: ("--engine-loop", "bench.loops:WholeLastLayer"), _CONNECTED: saving}
            for port, more in flags.items():
                stack.enter_context(self._server(port, "--gpu-memory-utilization", "0.3", *more))
            ports = {"plain": _PLAIN, "whole_last_layer": _WHOLE, "saving": _CONNECTED}
            self._in_turns("prefill", "input_tokens_per_s", ports, check_files)

    def output(self) -> None:
        ports, params = {"plain": _PLAIN, "saving": _CONNECTED}, {"include_output_tokens": True}
        with tempfile.TemporaryDirectory(dir=self._args.ram_disk) as folder, self._against_plain(*self._saving(folder)):
            self._in_turns(
                "throughput", "output_tokens_per_s", ports, lambda: _empty(folder), kv_transfer_params=params
            )

    def tier(self) -> None:
        with self._against_plain("--kv-offload-gb", str(_TIER_GIB)):
            self._recalls()
            self._in_turns("chat", "output_tokens_per_s", {"plain": _PLAIN, "tier": _CONNECTED})
            show("tier", stored_blocks=read_metric(root(_CONNECTED), "vllm:kv_offload_stored_blocks_total"))

    def tokens(self) -> None:
        """In 16 bits, a step of one token rounds otherwise than one of thousands, and random weights tie closely."""
        flags = ("--dtype", "float32", "--enforce-eager", "--max-num-seqs", "1", "--kv-cache-memory-bytes", "8G")
        with self._server(_CONNECTED, *flags, "--kv-offload-gb", "8"):
            bodies = [self._body(_PROMPT_TOKENS) | {"max_tokens": 32} for _ in range(4)]
            computed = [_choice(_CONNECTED, body)["token_ids"] for body in bodies]
            post(_CONNECTED, "/reset_prefix_cache")
            with _recalling(len(bodies)):
                recalled = [_choice(_CONNECTED, body)["token_ids"] for body in bodies]
            show("float32", prompts=len(bodies), same_32_tokens=_count_equal(computed, recalled))

    def events(self) -> None:
        import zmq

        config = {"enable_kv_cache_events": True, "endpoint": f"ipc://{self._args.results.resolve()}/events", "hwm": 10}
        with (
            self._against_plain("--kv-events-config", json.dumps(config)),
            zmq.Context() as context,
            context.socket(zmq.SUB) as never_read,
        ):
            never_read.rcvhwm = 1
            never_read.subscribe(b"")
            never_read.connect(str(config["endpoint"]))
            self._in_turns("chat", "output_tokens_per_s", {"plain": _PLAIN, "events": _CONNECTED})

    def _recalls(self) -> None:
        """The prompts are more than the pool holds, so each has been evicted when it comes again."""
        slots = read_metric(root(_CONNECTED), "vllm:kv_offload_capacity_blocks")
        bodies = [self._body(_PROMPT_TOKENS) for _ in range(int(0.7 * slots * 64 / _PROMPT_TOKENS))]
        computed = [_choice(_CONNECTED, body)["token_ids"] for body in bodies]
        with _recalling(len(bodies)):
            times = [(first_token_ms(_PLAIN, body), first_token_ms(_CONNECTED, body)) for body in bodies]
            recompute_ms, recall_ms = (spread(list(each)) for each in zip(*times, strict=True))
        ratio = round(recompute_ms["median"] / recall_ms["median"], 2)
        show("first token", prompts=len(bodies), recompute_ms=recompute_ms, recall_ms=recall_ms, times_sooner=ratio)
        with _recalling(len(bodies)):
            recalled = [_choice(_CONNECTED, body)["token_ids"] for body in bodies]
        firsts = _count_equal([tokens[0] for tokens in computed], [tokens[0] for tokens in recalled])
        show("against a recompute", same_first_token=firsts, same_8_tokens=_count_equal(computed, recalled))
        # With one token more, a hit in the pool and a recall are followed by the very same steps.
        longer = [self._body(_PROMPT_TOKENS + 1) | {"logprobs": 5} for _ in range(8)]
        hits = [_choice(_CONNECTED, body) for body in longer * 2][len(longer) :]
        post(_CONNECTED, "/reset_prefix_cache")
        with _recalling(len(longer)):
            same = _count_equal(hits, [_choice(_CONNECTED, body) for body in longer])
        show("against a hit in the pool", prompts=len(longer), same_tokens_and_logprobs=same)

    def _saving(self, folder: str) -> tuple[str, ...]:
        last = self._config["num_hidden_layers"]
        return "--hidden-states-dir", folder, "--hidden-states-layers", f"2,{last // 2},{last - 3},{last}"

    def _body(self, length: int) -> Body:
        prompt = random.choices(range(FIRST_PROMPT_ID, self._config["vocab_size"]), k=length)
        return {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}

    @contextmanager
    def _against_plain(self, *flags: str) -> Iterator[None]:
        pool = ("--kv-cache-memory-bytes", f"{_POOL_GIB}G")
        with self._server(_PLAIN, *pool), self._server(_CONNECTED, *pool, *flags):
            yield


def _empty(folder: str) -> None:
    for path in Path(folder).iterdir():
        path.unlink()


def _choice(port: int, body: Body) -> Any:
    return post(port, "/v1/completions", body | {"return_token_ids": True})["choices"][0]


def _count_equal(these: list[Any], those: list[Any]) -> int:
    return sum(this == that for this, that in zip(these, those, strict=True))


@contextmanager
def _recalling(num_prompts: int) -> Iterator[None]:
    """Fails unless every block of so many prompts has come from the host tier."""
    name = "vllm:kv_offload_recalled_blocks_total"
    before = read_metric(root(_CONNECTED), name)
    yield
    if (count := read_metric(root(_CONNECTED), name) - before) != num_prompts * _PROMPT_TOKENS // 64:
        raise RuntimeError(f"{count:g} blocks were recalled for {num_prompts} prompts")


def main() -> None:
    parser = make_parser(__doc__, ["hidden", "output", "tier", "tokens", "events"])
    parser.add_argument("--ram-disk", type=Path, default=Path("/dev/shm"), help="16 GB of it are used")
    run_parts(parser, Bench)


if __name__ == "__main__":
    main()
