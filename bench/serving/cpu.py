"""Times a monoserve process on the CPU, over HTTP, against transformers' `generate`, for one stream and for sixteen.

Both run in float32, greedily, on random prompts of the same length, and write the same number of tokens. Rates include
the time of prefill. The two take turns, so that noise on the machine falls on both, and medians are shown.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

from bench.harness.arguments import positive
from bench.harness.client import Target
from bench.harness.load import measure
from bench.harness.script import FIRST_PROMPT_ID
from bench.harness.servers import free_ports, temporary_server
from bench.workloads import ClosedLoop

_STREAMS = (1, 16)


class _Transformers:
    def __init__(self, name: str) -> None:
        self._generate = (model := AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).generate
        self.vocab_size: int = model.config.vocab_size

    def output_rate(self, workload: ClosedLoop) -> float:
        prompts = torch.randint(FIRST_PROMPT_ID, self.vocab_size, (workload.streams, workload.tokens_in))
        options = {"max_new_tokens": workload.tokens_out, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        started = time.monotonic()
        with torch.inference_mode():
            tokens = self._generate(prompts, attention_mask=torch.ones_like(prompts), repetition_penalty=1.0, **options)
        seconds = time.monotonic() - started
        if (written := tokens.shape[1] - workload.tokens_in) != workload.tokens_out:
            raise RuntimeError(f"asked transformers for {workload.tokens_out} tokens, but it wrote {written}")
        return workload.streams * workload.tokens_out / seconds


def _compare(target: Target, peer: _Transformers, workload: ClosedLoop, repeat: int) -> str:
    def rates(workload: ClosedLoop) -> tuple[float, float]:
        return measure(target, workload)["output_tokens_per_s"], peer.output_rate(workload)

    rates(replace(workload, tokens_out=min(workload.tokens_out, 4)))  # warm-up
    runs = []
    for _ in range(repeat):
        runs.append(rates(workload))
        print("monoserve {:.1f}, transformers {:.1f}".format(*runs[-1]), file=sys.stderr)
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    return f"monoserve {ours:.1f}, transformers {theirs:.1f} output tokens/s; ratio {ours / theirs:.2f}"


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(%(default)s)")
    parser.add_argument("--tokens-in", type=positive, default=128, help="(%(default)s)")
    parser.add_argument("--tokens-out", type=positive, default=64, help="(%(default)s)")
    parser.add_argument("--repeat", type=positive, default=5, help="timed runs of each (%(default)s)")
    args = parser.parse_args(arguments)
    with temporary_server(free_ports(1)[0], args.model, "--device", "cpu") as server:
        peer = _Transformers(args.model)
        target = Target(server.url, server.model, peer.vocab_size)
        for streams in _STREAMS:
            workload = ClosedLoop(streams, args.tokens_in, args.tokens_out, requests=streams)
            print(f"Batch of {streams}: {_compare(target, peer, workload, args.repeat)}", flush=True)
