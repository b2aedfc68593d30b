"""Times a pipeline on a CPU, where ranks are real processes with one thread each.

`loops` compares two stages under the default engine loop with the same under `sync`, and with one rank, over HTTP.
Under `sync`, each step has the whole batch. `plans` times what rank 0 spends on handing each plan to the other ranks.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bench.harness.arguments import positive
from bench.harness.client import Target
from bench.harness.load import measure, warm_up
from bench.harness.readings import show, spread
from bench.harness.servers import Server, free_ports, start_all
from bench.harness.turns import take_turns
from bench.workloads import ClosedLoop

_SERVERS = {"one rank": [], "sync": ["-pp", "2", "--engine-loop", "sync"], "overlap": ["-pp", "2"]}
_VOCABULARY = 400  # prompt ids stay below this


def _loops(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as logs, ExitStack() as stack:
        common = args.model, "--device", "cpu", "--max-num-seqs", str(max(args.streams))
        servers = {
            name: Server.monoserve(port, Path(logs, f"{name}.log"), *common, *flags)
            for (name, flags), port in zip(_SERVERS.items(), free_ports(len(_SERVERS)), strict=True)
        }
        start_all(list(servers.values()), stack)
        targets = {name: Target(server.url, server.model, _VOCABULARY) for name, server in servers.items()}
        for streams in args.streams:
            _compare(targets, ClosedLoop(streams, args.tokens_in, args.tokens_out, requests=2 * streams), args.repeat)


def _compare(targets: dict[str, Target], workload: ClosedLoop, repeat: int) -> None:
    for target in targets.values():
        warm_up(target, workload)
    runs = take_turns(targets, repeat, lambda name, _: measure(targets[name], workload)["output_tokens_per_s"])
    ratio = round(statistics.median(runs["overlap"]) / statistics.median(runs["sync"]), 2)
    show("loops", streams=workload.streams, **{name: spread(rates) for name, rates in runs.items()}, over_sync=ratio)


def _plans(args: argparse.Namespace) -> None:
    from monoserve import LLM, SamplingParams

    for ranks in args.ranks:
        settings = {"device": "cpu", "pipeline_parallel_size": ranks, "max_num_seqs": max(args.streams)}
        with LLM(args.model, **settings | args.settings) as llm:
            executor, seconds = llm._model.engine.executor, list[float]()

            def timed(*given: Any, hand_over: Any = executor._hand_over, seconds: list[float] = seconds) -> Any:
                started = time.perf_counter()
                events = hand_over(*given)
                seconds.append(time.perf_counter() - started)
                return events

            executor._hand_over = timed  # type: ignore[assignment]
            for streams in args.streams:
                prompts: Sequence[Any] = [{"prompt_token_ids": [first] * args.tokens_in} for first in range(streams)]
                llm.generate(prompts, SamplingParams(max_tokens=args.tokens_out, ignore_eos=True), use_tqdm=False)
                median, mean = (round(1e6 * each(seconds), 1) for each in (statistics.median, statistics.mean))
                show("plans", ranks=ranks, streams=streams, steps=len(seconds), median_us=median, mean_us=mean)
                seconds.clear()


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("part", choices=["loops", "plans"])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(%(default)s)")
    parser.add_argument("--streams", type=positive, nargs="+", default=[4, 32, 128], help="each is run (4 32 128)")
    parser.add_argument("--ranks", type=positive, nargs="+", default=[2, 8], help="for `plans`; each is run (2 8)")
    parser.add_argument("--settings", type=json.loads, default={}, help='for `plans`, such as {"device": "cuda"}')
    parser.add_argument("--tokens-in", type=positive, default=64, help="(%(default)s)")
    parser.add_argument("--tokens-out", type=positive, default=32, help="(%(default)s)")
    parser.add_argument("--repeat", type=positive, default=3, help="timed runs of each server (%(default)s)")
    args = parser.parse_args(arguments)
    os.environ["OMP_NUM_THREADS"] = "1"
    (_loops if args.part == "loops" else _plans)(args)
