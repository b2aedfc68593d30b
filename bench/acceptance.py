"""Measures how many drafts stand, and the speed, with real models. Prints lines of JSON.

python -m bench.acceptance HuggingFaceTB/SmolLM2-360M-Instruct results \\
  '{"method": "ngram"}' '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}'
"""

import argparse
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

from bench.arguments import positive
from bench.pair import root
from bench.probes import call, read_metric
from bench.readings import show
from bench.server import Server, signals_as_interrupts

_URL = root(8000)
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
    """One at a time. Returns the texts, and the tokens a second with the prompts' time included."""
    started, texts, count = time.perf_counter(), [], 0
    for seed, prompt in enumerate(prompts):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": args.max_tokens, "seed": seed}
        reply = call(f"{_URL}/v1/chat/completions", body | {"temperature": args.temperature}, {}, 600)
        texts.append(reply["choices"][0]["message"]["content"])
        count += reply["usage"]["completion_tokens"]
    return texts, round(count / (time.perf_counter() - started), 1)


def _count() -> list[float]:
    names = ("drafts", "draft_tokens", "accepted_tokens")
    return [read_metric(_URL, f"vllm:spec_decode_num_{name}_total") for name in names]


def _measure(config: dict[str, Any], args: argparse.Namespace, plain: dict[str, list[str]]) -> None:
    """The first call, which has no `config`, fills `plain`."""
    command = [sys.executable, "-m", "monoserve", "serve", args.model, "--speculative-config", json.dumps(config)]
    server = Server(command, f"{_URL}/v1", args.results / "server.log")
    try:
        server.start(600)
        for task, prompts in TASKS.items():
            before = _count() if config else []
            texts, speed = _answer(prompts, args)
            figures: dict[str, object] = {"same_texts": sum(map(str.__eq__, texts, plain.setdefault(task, texts)))}
            if config:
                drafts, drafted, accepted = map(float.__sub__, _count(), before)
                figures |= {"drafts": drafts, "drafted": drafted, "accepted": accepted}
            show(task, config=config, tokens_per_s=speed, **figures)
    finally:
        server.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("results", type=Path, help="a folder for the servers' log")
    parser.add_argument("configs", nargs="+", type=json.loads, help="each runs at its full depth, and then adaptively")
    parser.add_argument("--max-tokens", type=positive, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    args, plain = parser.parse_args(), dict[str, list[str]]()
    args.results.mkdir(parents=True, exist_ok=True)
    with signals_as_interrupts():
        _measure({}, args, plain)
        for config, adaptive in itertools.product(args.configs, (False, True)):
            _measure(config | {"adaptive": adaptive}, args, plain)


if __name__ == "__main__":
    main()
