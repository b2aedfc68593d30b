"""Times speculative decoding on random weights: the cost of a step with drafts, and the loss if all are rejected.

Random weights say nothing about acceptance, which `python -m bench acceptance` measures. Prints lines of JSON.
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.checkpoint import write_checkpoint, write_head_config
from bench.harness.arguments import positive
from bench.harness.calls import DEFAULT_PORT, post, read_metric
from bench.harness.client import Target
from bench.harness.load import measure, warm_up
from bench.harness.readings import show, spread
from bench.harness.servers import Server
from bench.harness.turns import take_turns
from bench.shapes import SHAPES
from bench.workloads import WORKLOADS

_METHODS = ("ngram", "eagle3", "draft_model")
_STEPS = ["1x256", "1x256:1", "1x256:4", "1x8000", "1x8000:4", "16x256", "16x256:4", "64x1152", "64x1152:3", "256x256"]


def _write_models(folder: Path, shape: str) -> dict[str, dict[str, object]]:
    """Returns each method's --speculative-config."""
    write_checkpoint(folder / "target", SHAPES[shape], weights=False)
    write_checkpoint(folder / "draft_model", SHAPES["qwen3-0.6b"], weights=False)
    write_head_config(folder / "eagle3", SHAPES[shape])
    # Random weights soon repeat themselves, which would help lookup. No match in their output is this long.
    lookup = {"method": "ngram", "prompt_lookup_min": 32}
    return {method: lookup if method == "ngram" else {"model": str(folder / method)} for method in _METHODS}


def time_steps(args: argparse.Namespace, configs: dict[str, dict[str, object]]) -> None:
    for method in args.methods:
        settings = {"speculative_config": {"method": "ngram"} if method == "ngram" else configs[method]}
        show("steps", method=method)
        command = [sys.executable, "-m", "bench", "step", args.shape, *_STEPS, "--settings", json.dumps(settings)]
        subprocess.run(command, check=True)


def time_workloads(args: argparse.Namespace, configs: dict[str, dict[str, object]]) -> None:
    """Runs the workloads in turns. Each server takes the whole card by default, so it sleeps while another runs."""
    servers = {}
    with ExitStack() as stack:
        for port, name in enumerate(["plain", *args.methods], DEFAULT_PORT):
            flags = ("--load-format", "dummy", "--speculative-config", json.dumps(configs.get(name, {})))
            server = Server.monoserve(port, args.results / f"{name}.log", args.results / "target", *flags)
            servers[name] = stack.enter_context(server)
            show("start", server=name, seconds=round(server.start(), 1))
            post(port, "/sleep?level=2")
        for workload in args.workloads:
            figure = WORKLOADS[workload].figures[0]
            runs = take_turns(servers, args.repeat, partial(_run, servers, SHAPES[args.shape]["vocab_size"], workload))
            speeds = {name: figure.speed(each) for name, each in runs.items()}
            for name, each in runs.items():
                share = round(100 * speeds[name] / speeds["plain"], 2)
                show(workload, server=name, figure=figure.key, **spread(each), percent_of_plain_speed=share)


def _run(servers: dict[str, Server], vocab_size: int, workload: str, name: str, is_first: bool) -> float:
    port, target = servers[name].port, Target(servers[name].url, servers[name].model, vocab_size)

    def count() -> list[float]:
        kinds = ("draft", "accepted") if name != "plain" else ()
        return [read_metric(port, f"spec_decode_num_{kind}_tokens_total") for kind in kinds]

    post(port, "/wake_up")
    if is_first:
        warm_up(target, WORKLOADS[workload])
    before, value = count(), float(measure(target, WORKLOADS[workload])[WORKLOADS[workload].figures[0].key])
    drafts = dict(zip(("drafted", "accepted"), map(float.__sub__, count(), before), strict=False))
    show("run", workload=workload, server=name, value=value, **drafts)
    post(port, "/sleep?level=2")
    return value


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("shape", choices=SHAPES, help="of the target; the draft model has the shape qwen3-0.6b")
    parser.add_argument("results", type=Path, help="a folder for the models' configs and the servers' logs")
    parser.add_argument("parts", nargs="+", choices=["steps", *WORKLOADS], metavar="part")
    parser.add_argument("--methods", nargs="+", choices=_METHODS, default=_METHODS)
    parser.add_argument("--repeat", type=positive, default=2, help="runs of a workload on each server")
    args = parser.parse_args(arguments)
    args.workloads = [part for part in args.parts if part != "steps"]
    configs = _write_models(args.results, args.shape)
    if "steps" in args.parts:
        time_steps(args, configs)
    if args.workloads:
        time_workloads(args, configs)
