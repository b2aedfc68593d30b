"""Runs a closed-loop workload through an `AsyncLLM`, monoserve's or vLLM's. Prints a line of JSON for each run.

  python -m bench streams monoserve qwen3-0.6b --repeat 3

Compare the figures with those of `python -m bench load`, which sends the same workload over HTTP.
"""

import argparse
import asyncio
import importlib
import json
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from bench.compare.arguments import prompt_vocab_size
from bench.harness.arguments import add_run_flags
from bench.harness.load import Run
from bench.harness.readings import p99_ms
from bench.harness.script import Body, Prompts, Script, check_usage, prompt_tokens
from bench.workloads import GAP, OUTPUT_RATE, SECONDS, sized

_KINDS = ("cumulative", "delta", "final_only")


async def _play(engine: Any, make_params: Callable[..., Any], is_delta: bool, script: Script) -> Run:
    [lane] = script.lanes
    times: list[list[float]] = []  # of each request's outputs

    async def stream(bodies: Iterator[tuple[int, Body]]) -> None:
        for number, body in bodies:
            params, count = make_params(**{key: value for key, value in body.items() if key != "prompt"}), 0
            times.append(own := [])
            async for output in engine.generate({"prompt_token_ids": body["prompt"]}, params, str(number)):
                count = count * is_delta + len(output.outputs[0].token_ids)
                own.append(time.monotonic())
            check_usage(prompt_tokens(body), body["max_tokens"], len(output.prompt_token_ids), count)

    started, bodies = time.monotonic(), enumerate(lane.bodies)
    await asyncio.gather(*(stream(bodies) for _ in range(lane.streams)))
    seconds, tokens = time.monotonic() - started, sum(body["max_tokens"] for body in lane.bodies)
    return {
        SECONDS.key: round(seconds, 3),
        OUTPUT_RATE.key: round(tokens / seconds, 1),
        GAP.key: p99_ms([later - earlier for own in times for earlier, later in pairwise(own)]),
        "tokens_per_output": round(tokens / sum(map(len, times)), 2),
    }


async def _measure(module: Any, engine: Any, args: argparse.Namespace) -> None:
    kinds = type(module.SamplingParams().output_kind)
    prompts = Prompts(prompt_vocab_size(args.model, args.vocab_size), random.Random())
    for stretch in args.stretch:
        workload = sized(args.workload, stretch)
        await _play(engine, module.SamplingParams, False, workload.script(prompts).shortened())
        for kind in args.kinds * args.repeat:
            make_params = partial(module.SamplingParams, output_kind=kinds[kind.upper()])
            run = await _play(engine, make_params, kind == "delta", workload.script(prompts))
            print(json.dumps({"workload": args.workload, "stretch": stretch, "kind": kind} | run), flush=True)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add = parser.add_argument
    add("module", help="which has AsyncLLMEngine, AsyncEngineArgs and SamplingParams")
    add("model")
    add("--workload", choices=["latency", "throughput", "sampled", "logprobs"], default="throughput")
    add("--kinds", nargs="+", choices=_KINDS, default=_KINDS, help="of output (all)")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="keyword arguments for AsyncEngineArgs")
    add_run_flags(parser)
    args = parser.parse_args(arguments)
    module = importlib.import_module(args.module)
    engine = module.AsyncLLMEngine.from_engine_args(module.AsyncEngineArgs(model=args.model, **args.settings))
    try:
        asyncio.run(_measure(module, engine, args))  # asyncio's own loop, as a script has
    finally:
        engine.shutdown()
