"""Runs the benchmark table against server commands, and compares the first with its peer.

  python -m bench compare results --model 'Qwen3-8B shape=qwen3-8b' \\
      --server 'monoserve=monoserve serve {model}' --server 'vLLM=vllm serve {model} --host 127.0.0.1'

The folder gets results.json, results.md and logs/, and once there is a peer, the charts results.svg and headlines.svg.
Each --stretch other than 1 has a table and charts of its own. Every row is saved as it ends. Results already in the
folder are kept, except for the rows, servers and models that run again. All servers get the same requests.

In a command, {model} stands for a checkpoint, {cache} for the folder that holds the server's compile caches, {port} for
its port, and {kv_bytes} for its model's --kv-gib.

Servers run one after the other, each with the whole card. With --side-by-side, all start at once, on the port of --url
and those after it, and then take turns row by row. That is quicker, but each must keep to a share of the memory:

  --side-by-side --kv-gib 30 \\
  --server 'monoserve=monoserve serve {model} --port {port} --kv-cache-memory-bytes {kv_bytes}' \\
  --server 'vLLM=vllm serve {model} --host 127.0.0.1 --port {port} --kv-cache-memory-bytes {kv_bytes}
      --gpu-memory-utilization 0.1'

`start` times a start with empty compile caches, and then one with filled caches. If an earlier command has filled those
in --caches, it times only the second. So a command with --side-by-side can make all the slow starts at once.

`rollouts` needs the most KV: 212,000 tokens times the stretch, which at the Qwen3-8B shape is 30 GiB.
"""

import argparse
import importlib.util
import ipaddress
import sys
import tempfile
from itertools import cycle, product
from pathlib import Path
from urllib.parse import urlsplit

from bench.compare.arguments import labelled, named_command, prompt_vocab_size
from bench.compare.folder import open_results, save
from bench.compare.results import Entry, Results
from bench.compare.table import markdown
from bench.compare.trial import Comparison, Model, Trial, run_together
from bench.harness.arguments import above_zero, add_load_flags, positive
from bench.harness.servers import require_free
from bench.workloads import DEFAULT_RATE, WORKLOADS


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    add, rows = parser.add_argument, ["start", *WORKLOADS]
    add("folder", type=Path, help="for the output")
    add("--server", type=named_command, action="append", default=[], metavar="NAME=COMMAND", help="ours, then the peer")
    add("--model", type=labelled, action="append", default=[], metavar="[LABEL=]MODEL", help="once for each checkpoint")
    add("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help=f"of {', '.join(rows)} (all)")
    each = "one value, or one for each model"
    add("--rate", type=above_zero, nargs="+", default=[DEFAULT_RATE], help=f"of `arrivals`; {each} ({DEFAULT_RATE:g})")
    add("--kv-gib", type=above_zero, nargs="+", default=[None], metavar="GIB", help=f"for {{kv_bytes}}; {each}")
    add("--side-by-side", action="store_true", help="keep all servers up at once")
    add("--settle", type=above_zero, metavar="SECONDS", help="to leave servers idle between their start and the rows")
    add("--caches", type=Path, metavar="FOLDER", help="keep compile caches here between commands")
    add("--first", metavar="NAME", help="the server to compare with the others, if it did not run first")
    add("--render", action="store_true", help="run nothing, and rewrite the table and the chart from results.json")
    add_load_flags(parser)
    add("--start-timeout", type=positive, help="seconds that one start may take (as --timeout)")
    args = parser.parse_args(arguments)
    if args.render == bool(args.server):
        parser.error("give either --server or --render")
    for flag, pairs in (("--server", args.server), ("--model", args.model)):
        if len(dict(pairs)) < len(pairs):
            parser.error(f"each {flag} needs a name of its own")
    for name, command in args.server:
        if "{model}" in command and not args.model:
            parser.error(f"the command of {name} has {{model}}, so give --model")
        if "{model}" not in command and len(args.model) > 1:
            parser.error(f"the command of {name} needs {{model}}, to tell the models apart")
        if "{port}" not in command and args.side_by_side:
            parser.error(f"the command of {name} needs {{port}}, to run side by side")
        if "{kv_bytes}" in command and None in args.kv_gib:
            parser.error(f"the command of {name} has {{kv_bytes}}, so give --kv-gib")
    for flag, values in (("--rate", args.rate), ("--kv-gib", args.kv_gib)):
        if len(values) not in (1, len(args.model)):
            parser.error(f"{flag} takes {each}")
    if not _is_loopback(args.url):
        parser.error("the servers start on this machine, so --url must be on loopback")
    return args


def _open_results(args: argparse.Namespace) -> Results:
    results = Results.read(args.folder / "results.json") if args.render else open_results(args.folder)
    names = [name for name, _ in args.server]
    if args.first:
        if args.first not in results.servers + names:
            raise ValueError(f"--first: no server is named {args.first}")
        results.put_first(args.first)
    elif len(names) > 1:
        results.put_first(names[0])
    return results


def _models(args: argparse.Namespace) -> list[Model]:
    named = args.model or [("Model", None)]
    return [
        Model(label, checkpoint, prompt_vocab_size(checkpoint, args.vocab_size), rate, kv_gib)
        for (label, checkpoint), rate, kv_gib in zip(named, cycle(args.rate), cycle(args.kv_gib), strict=False)
    ]


def _urls(args: argparse.Namespace, count: int) -> list[str]:
    if not args.side_by_side:
        return [args.url] * count
    parts = urlsplit(args.url)
    host = parts.netloc.removesuffix(f":{parts.port}")
    return [parts._replace(netloc=f"{host}:{(parts.port or 80) + number}").geturl() for number in range(count)]


def _measure(args: argparse.Namespace, results: Results) -> bool:
    errors = []

    def record(entry: Entry) -> None:
        results.put(entry)
        save(results, args.folder)
        errors.append(entry.error)

    subjects, logs = list(product(_models(args), args.server)), args.folder / "logs"
    for url in (urls := _urls(args, len(subjects))):
        require_free(url)
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        rows, stretches = list(dict.fromkeys(args.rows)), list(dict.fromkeys(args.stretch))
        timeouts = args.timeout, args.start_timeout or args.timeout
        comparison = Comparison(
            rows, stretches, args.repeat, *timeouts, args.settle or 0, logs, args.caches or Path(scratch)
        )
        trials = [
            Trial(comparison, name, command, model, url)
            for (model, (name, command)), url in zip(subjects, urls, strict=True)
        ]
        for group in [trials] if args.side_by_side else [[trial] for trial in trials]:
            run_together(comparison, group, record)
    return not any(errors)


def _render(results: Results, folder: Path) -> None:
    save(results, folder)
    if len(results.servers) < 2:
        return
    if importlib.util.find_spec("matplotlib"):
        from bench.compare.chart import write_charts

        write_charts(results, folder)
    else:
        print("For the charts, pip install -e '.[bench]', and then use --render.", file=sys.stderr)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    args = _parse(parser, arguments)
    try:
        results = _open_results(args)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    try:
        succeeded = args.render or _measure(args, results)
    except OSError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Interrupted. The rows that had ended are saved.", file=sys.stderr)
        return 130
    finally:
        if results.entries:
            _render(results, args.folder)
    print(f"\n{markdown(results)}", end="")
    return 0 if succeeded else 1
