"""Runs workloads against any OpenAI-compatible server. Prints a line of JSON for each run of each workload.

Prompts are random, and new in each run, so the prefix cache has only what a workload shares on purpose. Requests ignore
EOS, and each reply's usage is checked against what was asked. Each workload follows an untimed round of one short
request for each stream. `agents-chat` needs a checkpoint from `python -m bench checkpoint`, for its tokenizer.
"""

import argparse
import json
import sys
from itertools import product

from bench.harness.arguments import above_zero, add_load_flags
from bench.harness.calls import NO_ANSWER, first_model
from bench.harness.client import Target
from bench.harness.load import measure, warm_up
from bench.harness.script import run_seed
from bench.workloads import DEFAULT_RATE, WORKLOADS, sized


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--adapter", action="append", default=[], help="once for each; requests name them in turn")
    parser.add_argument("--api-key")
    parser.add_argument("--rate", type=above_zero, default=DEFAULT_RATE, help="of `arrivals`, a second (%(default)g)")
    parser.add_argument("--seed", help="gives two servers the same prompts; never give it to one server twice")
    add_load_flags(parser)
    args = parser.parse_args(arguments)
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    headers = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    try:
        model = args.model or first_model(args.url, headers)
    except (*NO_ANSWER, RuntimeError) as error:
        sys.exit(f"{args.url}: {error}")
    target, failed = Target(args.url, model, args.vocab_size, headers, tuple(args.adapter)), False
    for stretch, name in product(dict.fromkeys(args.stretch), dict.fromkeys(args.workloads)):
        workload = sized(name, stretch, args.rate)
        try:
            warm_up(target, workload, args.timeout)
            for number in range(args.repeat):
                seed = f"{args.seed} {run_seed(name, stretch, number)}" if args.seed else None
                run = measure(target, workload, args.timeout, seed)
                print(json.dumps({"workload": name, "stretch": stretch} | run), flush=True)
        except RuntimeError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed = True
    return int(failed)
