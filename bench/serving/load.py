"""Runs workloads against any server's streamed /v1/completions. Prints a line of JSON for each run of each workload.

Requests ignore EOS, and are greedy except in `sampled`. Prompts are fresh random token ids, so no prefix cache helps,
and each reply's usage is checked against what was asked. Each workload follows an untimed round of one short request
for each stream.
"""

import argparse
import json
import sys

from bench.harness.arguments import add_load_flags
from bench.harness.calls import NO_ANSWER, first_model
from bench.harness.load import Target, measure, warm_up
from bench.workloads import WORKLOADS


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--adapter", action="append", default=[], help="once for each; requests name them in turn")
    parser.add_argument("--api-key")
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
    for name in args.workloads:
        try:
            warm_up(target, WORKLOADS[name], args.timeout)
            for _ in range(args.repeat):
                print(json.dumps({"workload": name} | measure(target, WORKLOADS[name], args.timeout)), flush=True)
        except RuntimeError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed = True
    return int(failed)
