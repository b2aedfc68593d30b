"""Times experts, FP8, adapters and weight offload over HTTP, on random weights. Prints lines of JSON.

  python -m bench checkpoint qwen3-8b qwen3-8b --no-weights
  python -m bench checkpoint qwen3-30b-a3b qwen3-30b-a3b --no-weights
  python -m bench adapters qwen3-8b adapters
  python -m bench features results fp8 lora offload moe --dense qwen3-8b --moe qwen3-30b-a3b --adapters adapters/*

For vLLM, whose Rust server has no --lora-modules:

  VLLM_USE_RUST_FRONTEND=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 VLLM_RUNTIME_LORA_ALLOWED_PATH_PREFIXES=$PWD
    python -m bench features ... --label vllm --skip fp8-blocks --load-by-route --command 'vllm serve {model}
    --host 127.0.0.1 --gpu-memory-utilization 0.1
    --load-format normal --worker-extension-cls bench.vllm_weights.Extension'

The servers of a part share the GPU, and need up to 72 GiB. Parts joined as in fp8+lora start together.
Compiling kernels leaves host memory in use, so `offload` should follow a part that has filled Triton's cache.
"""

import argparse
import json
import random
import shlex
import urllib.error
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness.arguments import FP8_BLOCKS, checkpoint_folder, positive, read_config
from bench.harness.calls import DEFAULT_PORT, NO_ANSWER, TIMEOUT_S, call, fetch, root
from bench.harness.client import Target
from bench.harness.load import measure, warm_up
from bench.harness.readings import query_gpus, show, sizes_mib
from bench.harness.script import random_body
from bench.harness.servers import MONOSERVE, Server
from bench.harness.turns import take_turns
from bench.workloads import OFFLOADED, WORKLOADS

_MODEL = "base"
_COMMAND = f"{shlex.join(MONOSERVE)} {{model}} --load-format dummy"
_PROMPTS = 3
_LOG_LINES, _LOG_WIDTH = 20, 200
_RESIDENT = {"VmRSS": "resident", "RssAnon": "anonymous", "RssShmem": "shared", "RssFile": "files"}


class Setup(NamedTuple):
    name: str
    kv_gib: int  # holds its part's workloads without preemption, and one sequence of the model's full length
    flags: tuple[str, ...] = ()


ADAPTED = Setup("adapted", 12, ("--enable-lora", "--max-loras", "8", "--max-lora-rank", "16"))
# The servers that each part compares. The first is the part's baseline.
PARTS = {
    "moe": [Setup("moe", 10)],
    "fp8": [
        Setup("bf16", 6),
        Setup("fp8", 6, ("--quantization", "fp8")),
        Setup("fp8-blocks", 6, ("--hf-overrides", json.dumps({"quantization_config": FP8_BLOCKS}))),
    ],
    "lora": [Setup("plain", 12), ADAPTED],
    "offload": [Setup("on-gpu", 6), Setup("offloaded", 6, ("--cpu-offload-gb", "4"))],
}


class Stage:
    """Servers that start side by side on one GPU, and are measured one at a time once all have started.

    It has a method for each part. If a server fails, the others are still measured.
    """

    def __init__(self, args: argparse.Namespace, parts: list[str]) -> None:
        self._args, self._parts = args, parts
        self._adapters = {path.name: path.resolve() for path in args.adapters} if "lora" in parts else {}
        self._servers: dict[str, Server] = {}
        self._targets: dict[str, Target] = {}  # of the servers that have started
        self._succeeded = True

    def run(self) -> bool:
        with ExitStack() as stack:
            targets = {}
            for part in self._parts:
                checkpoint = self._args.moe if part == "moe" else self._args.dense
                for setup in PARTS[part]:
                    if setup.name not in self._args.skip:
                        targets[setup.name] = self._launch(stack, setup, checkpoint)
            for name, target in targets.items():
                with self._reporting_failure(name):
                    seconds = self._servers[name].wait_for_answer(self._args.start_timeout)
                    if name == ADAPTED.name and self._args.load_by_route:
                        self._load_adapters(target)
                    self._targets[name] = target
                    self._show("started", name, within_s=round(seconds))
                if name not in self._targets:
                    self._servers[name].stop()  # it may still be starting, which would disturb the others
            for part in self._parts:
                getattr(self, part)({s.name: self._targets[s.name] for s in PARTS[part] if s.name in self._targets})
        return self._succeeded

    def moe(self, targets: dict[str, Target]) -> None:
        for workload in ("latency", "throughput"):
            self._in_turns(workload, targets)

    def fp8(self, targets: dict[str, Target]) -> None:
        for workload in ("latency", "prefill"):
            self._in_turns(workload, targets)

    def lora(self, targets: dict[str, Target]) -> None:
        if base := targets.get(ADAPTED.name):
            with self._reporting_failure(ADAPTED.name):
                models = [_MODEL, *self._adapters]
                answers = {json.dumps(self._greedy(replace(base, model=model), 0, 2)) for model in models}
                if len(answers) < len(models):
                    raise RuntimeError(f"the model and {len(self._adapters)} adapters gave {len(answers)} answers")
            targets = targets | {f"{ADAPTED.name}, mixed": replace(base, adapters=tuple(self._adapters))}
        self._in_turns("chat", targets)

    def offload(self, targets: dict[str, Target]) -> None:
        answers, sizes = [], []
        for name, target in targets.items():
            with self._reporting_failure(name):
                answers.append([self._greedy(target, seed, OFFLOADED.tokens_out) for seed in range(_PROMPTS)])
                self._show("short", name, per_token_ms=measure(target, OFFLOADED, self._args.timeout)["per_token_ms"])
        if len(answers) == 2:
            pairs = list(zip(*answers, strict=True))
            same = {f"same_{key}": sum(this[key] == that[key] for this, that in pairs) for key in pairs[0][0]}
            self._show("greedy", " and ".join(targets), prompts=_PROMPTS, **same)
        for name in targets:
            with self._reporting_failure(name):
                sizes.append(_stop_and_measure_memory(self._servers[name]))
                self._show("MiB", name, **sizes[-1])
        if len(sizes) == 2:
            without, offloaded = sizes
            self._show("MiB", " less ".join(reversed(targets)), **{k: offloaded[k] - without[k] for k in without})

    def _launch(self, stack: ExitStack, setup: Setup, checkpoint: Path) -> Target:
        port = self._args.port + len(self._servers)
        command = [word.replace("{model}", str(checkpoint)) for word in shlex.split(self._args.command)]
        command += ["--port", str(port), "--served-model-name", _MODEL]
        command += ["--kv-cache-memory-bytes", str(setup.kv_gib * 2**30), *setup.flags]
        if setup is ADAPTED and not self._args.load_by_route:
            command += ["--lora-modules", *(f"{name}={path}" for name, path in self._adapters.items())]
        url = f"{root(port)}/v1"
        server = self._servers[setup.name] = Server(command, url, self._log(setup.name))
        stack.enter_context(server).launch()
        return Target(url, _MODEL, read_config(checkpoint)["vocab_size"])

    def _load_adapters(self, target: Target) -> None:
        for name, path in self._adapters.items():
            fetch(
                f"{target.url}/load_lora_adapter", {"lora_name": name, "lora_path": str(path)}, {}, self._args.timeout
            )

    def _in_turns(self, workload: str, targets: dict[str, Target]) -> None:
        """Runs the workload on the targets in turns, and compares each target with those before it."""
        figures = WORKLOADS[workload].figures

        def run_one(name: str, is_first: bool) -> float | None:
            with self._reporting_failure(name):
                if is_first:
                    warm_up(targets[name], WORKLOADS[workload], self._args.timeout)
                run = measure(targets[name], WORKLOADS[workload], self._args.timeout)
                self._show(workload, name, **{key: run[key] for key in (*(f.key for f in figures), "client_cpu")})
                return float(run[figures[0].key])
            return None

        runs = take_turns(targets, self._args.repeat, run_one)
        speeds = {name: figures[0].speed(each) for name, each in runs.items()}
        names = list(speeds)
        for index, name in enumerate(names[1:], 1):
            ratios = {other: round(speeds[name] / speeds[other], 3) for other in names[:index]}
            self._show(workload, name, times_as_fast_as=ratios)

    def _greedy(self, target: Target, seed: int, tokens: int) -> dict[str, Any]:
        body = random_body(target.vocab_size, OFFLOADED.tokens_in, tokens, random.Random(seed))
        body |= {"model": target.model, "logprobs": 5, "return_token_ids": True}
        choice = call(f"{target.url}/completions", body, {}, self._args.timeout)["choices"][0]
        return {"tokens": choice["token_ids"], "logprobs": choice["logprobs"]["top_logprobs"]}

    @contextmanager
    def _reporting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except (*NO_ANSWER, RuntimeError, LookupError, TypeError, ValueError) as error:
            self._succeeded = False
            reply = error.read().decode(errors="replace") if isinstance(error, urllib.error.HTTPError) else ""
            self._show("failed", name, error=f"{type(error).__name__}: {error} {reply}".strip())
            lines = self._log(name.partition(",")[0]).read_text(errors="replace").splitlines()
            print("\n".join(f"  {line[:_LOG_WIDTH]}" for line in lines[-_LOG_LINES:]), flush=True)

    def _log(self, name: str) -> Path:
        return Path(self._args.results, f"{self._args.label}-{name}.log")

    def _show(self, what: str, name: str, **figures: object) -> None:
        show(what, server=f"{self._args.label} {name}", **figures)


def _memory_in_use() -> Counter[str]:
    """Returns the MiB in use on the whole machine, and on its GPUs if it has any."""
    host = sizes_mib("/proc/meminfo")
    used = Counter(machine=round(host["MemTotal"] - host["MemAvailable"]))
    if cards := query_gpus("memory.used"):
        used["gpu"] = sum(map(int, cards))
    return used


def _stop_and_measure_memory(server: Server) -> dict[str, int]:
    """Returns the MiB that the server's processes had resident, and that the machine and the GPU got back.

    Pinned pages count as anonymous or as shared, depending on how they were made. Pages that a driver maps by itself
    count as neither. They show only in the machine's figure, which any other running program disturbs.
    """
    processes = [sizes_mib(f"/proc/{pid}/status") for pid in server.pids()]
    if not processes:
        raise RuntimeError("the server has exited")
    resident = {name: round(sum(sizes.get(key, 0) for sizes in processes)) for key, name in _RESIDENT.items()}
    freed = _memory_in_use()
    server.stop()
    freed.subtract(_memory_in_use())
    return resident | freed


def _parts(text: str) -> list[str]:
    parts = list(dict.fromkeys(text.split("+")))
    if unknown := set(parts) - set(PARTS):
        raise argparse.ArgumentTypeError(f"no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    return parts


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add, servers = parser.add_argument, [setup.name for setups in PARTS.values() for setup in setups]
    add("results", type=Path, help="a folder for the servers' logs")
    add("stages", type=_parts, nargs="+", metavar="part", help=f"of {', '.join(PARTS)}")
    add("--dense", type=checkpoint_folder, help="the checkpoint for every part but moe")
    add("--moe", type=checkpoint_folder, help="the checkpoint for moe")
    add("--adapters", type=Path, nargs="+", default=[], metavar="FOLDER", help="up to eight, of rank 16 at most")
    add("--command", default=_COMMAND, help="starts a server on {model}; vLLM's flags are added (monoserve)")
    add("--label", default="monoserve", help="the command's name in figures and logs")
    add("--skip", nargs="+", choices=servers, default=[], metavar="SERVER", help=f"of {', '.join(servers)}")
    add("--load-by-route", action="store_true", help="use /v1/load_lora_adapter instead of --lora-modules")
    add("--port", type=positive, default=DEFAULT_PORT, help="the first server's; the others follow it (%(default)s)")
    add("--repeat", type=positive, default=1, help="timed runs of each workload (%(default)s)")
    add("--timeout", type=positive, default=TIMEOUT_S, help="seconds that one run may take (%(default)s)")
    add("--start-timeout", type=positive, default=TIMEOUT_S, help="seconds to wait for each server (%(default)s)")
    args = parser.parse_args(arguments)
    for part in (part for parts in args.stages for part in parts):
        for flag in {"moe": ["moe"], "lora": ["dense", "adapters"]}.get(part, ["dense"]):
            if not getattr(args, flag):
                parser.error(f"{part} needs --{flag}")
    succeeded = [Stage(args, parts).run() for parts in args.stages]
    return 0 if all(succeeded) else 1
