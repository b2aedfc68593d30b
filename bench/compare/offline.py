"""Runs the agents' workloads through an `LLM` class, monoserve's or vLLM's. Prints a line of JSON for each run.

  python -m bench offline monoserve 'Qwen3-8B shape=qwen3-8b' --results results
  python -m bench offline vLLM=vllm 'Qwen3-8B shape=qwen3-8b' --results results
  python -m bench compare results --render

Each turn of all agents is one call of `generate`, or of `chat` for `agents-chat`. In the results of `compare`, the rows
are named `agents-llm` and `agents-chat-llm`.
"""

import argparse
import importlib
import json
import random
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.compare.arguments import labelled, prompt_vocab_size
from bench.compare.folder import open_results, save
from bench.compare.results import LLM_SUFFIX, LLM_WORKLOADS, Entry
from bench.harness.arguments import add_run_flags
from bench.harness.load import Run
from bench.harness.script import Body, Prompts, Script, assistant, check_usage, prompt_tokens, run_seed
from bench.workloads import OUTPUT_RATE, SECONDS, sized


class _Batches:
    """Plays scripts whose lanes are of one length. The first bodies of all lanes are the first batch, and so on."""

    def __init__(self, module: ModuleType, checkpoint: str, settings: dict[str, Any]) -> None:
        self._params, self._llm = module.SamplingParams, module.LLM(checkpoint, **settings)

    def play(self, script: Script) -> Run:
        if script.primer:
            self._answer([script.primer])
        histories: list[list[Body]] = [[] for _ in script.lanes]
        started = time.monotonic()
        for turn in zip(*(lane.bodies for lane in script.lanes), strict=True):
            if "prompt" in turn[0]:
                self._answer(list(turn))
                continue
            chats = [body | {"messages": past + body["messages"]} for body, past in zip(turn, histories, strict=True)]
            replies = self._answer(chats)
            histories = [[*chat["messages"], assistant(reply)] for chat, reply in zip(chats, replies, strict=True)]
        seconds = time.monotonic() - started
        tokens = sum(body["max_tokens"] for lane in script.lanes for body in lane.bodies)
        return {SECONDS.key: round(seconds, 3), OUTPUT_RATE.key: round(tokens / seconds, 1)}

    def _answer(self, bodies: list[Body]) -> list[str]:
        """Returns the replies' texts. The bodies must differ only in their prompts."""
        params = self._params(**{key: value for key, value in bodies[0].items() if key not in ("prompt", "messages")})
        if "prompt" in bodies[0]:
            prompts = [{"prompt_token_ids": body["prompt"]} for body in bodies]
            outputs = self._llm.generate(prompts, params, use_tqdm=False)
        else:
            outputs = self._llm.chat([body["messages"] for body in bodies], params, use_tqdm=False)
        for body, output in zip(bodies, outputs, strict=True):
            counts = len(output.prompt_token_ids), len(output.outputs[0].token_ids)
            check_usage(prompt_tokens(body), body["max_tokens"], *counts)
        return [output.outputs[0].text for output in outputs]


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add = parser.add_argument
    add("module", type=labelled, metavar="[NAME=]MODULE", help="which has LLM and SamplingParams")
    add("model", type=labelled, metavar="[LABEL=]MODEL")
    add("--workloads", nargs="+", choices=LLM_WORKLOADS, default=LLM_WORKLOADS, help="(both)")
    add("--settings", type=json.loads, default={}, metavar="JSON", help="keyword arguments for LLM")
    add("--results", type=Path, metavar="FOLDER", help="a folder of `compare`, to add the rows to")
    add_run_flags(parser)
    args = parser.parse_args(arguments)
    (server, module), (model, checkpoint) = args.module, args.model
    try:
        results = open_results(args.results) if args.results else None
        batches = _Batches(importlib.import_module(module), checkpoint, args.settings)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(str(error))
    keywords = "".join(f", {key}={value!r}" for key, value in args.settings.items())
    command, vocab_size = f"{module}.LLM({{model}}{keywords})", prompt_vocab_size(checkpoint, args.vocab_size)
    failed = False
    for stretch in dict.fromkeys(args.stretch):
        for name in dict.fromkeys(args.workloads):
            row, workload = name + LLM_SUFFIX, sized(name, stretch)
            entry = Entry.now(server, model, row, command, checkpoint, workload, stretch)
            try:
                batches.play(workload.script(Prompts(vocab_size, random.Random())).shortened())
                for number in range(args.repeat):
                    prompts = Prompts(vocab_size, random.Random(run_seed(row, stretch, number)))
                    entry.runs.append(batches.play(workload.script(prompts)))
                    print(json.dumps({"workload": row, "stretch": stretch} | entry.runs[-1]), flush=True)
            except (RuntimeError, ValueError) as error:
                print(f"{row} failed: {error}", file=sys.stderr)
                entry.error, failed = str(error), True
            if results:
                results.put(entry)
                save(results, args.results)
    return int(failed)
