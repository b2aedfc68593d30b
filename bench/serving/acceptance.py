"""Measures how many draft tokens are accepted, and the speed, with real models. Prints lines of JSON.

python -m bench acceptance HuggingFaceTB/SmolLM2-360M-Instruct results \\
  '{"method": "ngram"}' '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}'
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

from bench.harness.arguments import positive
from bench.harness.calls import DEFAULT_PORT, post, read_metric
from bench.harness.readings import show
from bench.harness.servers import Server

_NOTE = (
    "The harbour office opens at seven. Boats longer than twelve metres must book a berth two days ahead, and pay on "
    "arrival. Fuel is sold at the north quay until noon. In a storm the outer gate closes, and no boat may leave."
)
_CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""
TASKS = {
    "writing": [
        "Explain why the sky is blue.",
        "Write a short story about a lighthouse keeper.",
        "What should I think about before getting a dog?",
        "Write a Python function that checks whether a number is prime.",
    ],
    "editing": [
        f"Rewrite this notice so that the office opens at eight. Change nothing else.\n\n{_NOTE}",
        f"Turn this notice into a list, with one sentence in each item.\n\n{_NOTE}",
        f"Rename `total` to `result` in this function.\n\n{_CODE}",
        f"Add a docstring to this function.\n\n{_CODE}",
    ],
}


def _answer(prompts: list[str], args: argparse.Namespace) -> tuple[list[str], float]:
    """Sends the prompts one at a time. Returns the texts, and the tokens a second with prefill included."""
    started, texts, count = time.perf_counter(), [], 0
    for seed, prompt in enumerate(prompts):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": args.max_tokens, "seed": seed}
        reply = post(DEFAULT_PORT, "/v1/chat/completions", body | {"temperature": args.temperature})
        texts.append(reply["choices"][0]["message"]["content"])
        count += reply["usage"]["completion_tokens"]
    return texts, round(count / (time.perf_counter() - started), 1)


def _count() -> list[float]:
    names = ("drafts", "draft_tokens", "accepted_tokens")
    return [read_metric(DEFAULT_PORT, f"spec_decode_num_{name}_total") for name in names]


def _measure(config: dict[str, Any], args: argparse.Namespace, plain: dict[str, list[str]]) -> None:
    """Runs every task on one server. The first call has no `config`, and fills `plain` with the texts to compare."""
    flags = ("--speculative-config", json.dumps(config))
    with Server.monoserve(DEFAULT_PORT, args.results / "server.log", args.model, *flags) as server:
        server.start()
        for task, prompts in TASKS.items():
            before = _count() if config else []
            texts, speed = _answer(prompts, args)
            figures: dict[str, object] = {"same_texts": sum(map(str.__eq__, texts, plain.setdefault(task, texts)))}
            if config:
                drafts, drafted, accepted = map(float.__sub__, _count(), before)
                figures |= {"drafts": drafts, "drafted": drafted, "accepted": accepted}
            show(task, config=config, tokens_per_s=speed, **figures)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("model")
    parser.add_argument("results", type=Path, help="a folder for the servers' log")
    parser.add_argument("configs", nargs="+", type=json.loads, help="each runs at its full depth, and then adaptively")
    parser.add_argument("--max-tokens", type=positive, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    args, plain = parser.parse_args(arguments), dict[str, list[str]]()
    _measure({}, args, plain)
    for config, adaptive in itertools.product(args.configs, (False, True)):
        _measure(config | {"adaptive": adaptive}, args, plain)
