"""Runs the benchmark table against server commands, one after the other, and compares the first with its peer.

  python -m bench compare results --model 'Qwen3-8B shape=qwen3-8b' \\
      --server 'monoserve=monoserve serve {model}' --server 'vLLM=vllm serve {model} --host 127.0.0.1'

The folder gets results.json, results.md and logs/, and once there is a peer, the charts results.svg and headlines.svg.
Results already in it are kept, except for the rows, servers and models that run again. In a command, {model} stands
for a checkpoint, and {cache} for the folder that holds the server's compile caches.
"""

import argparse
import importlib.util
import ipaddress
import re
import shlex
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from bench.compare.results import ROWS, Entry, Results
from bench.compare.table import markdown
from bench.compare.trial import Comparison, Trial
from bench.harness.arguments import add_load_flags
from bench.harness.readings import query_gpus
from bench.harness.servers import require_free

_NAME = re.compile(r"\w[\w .+()-]*")  # safe in a file name and in a table


def _server(text: str) -> tuple[str, str]:
    name, _, command = text.partition("=")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{command!r}: {error}") from None
    if not _NAME.fullmatch(name) or not words:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COMMAND, with a name of letters, digits and ' .+()-'")
    return name, command


def _model(text: str) -> tuple[str, str]:
    label, checkpoint = text.split("=", 1) if "=" in text else (Path(text).name, text)
    if not _NAME.fullmatch(label) or not checkpoint:
        raise argparse.ArgumentTypeError(f"{text!r} is not LABEL=MODEL, with a label of letters, digits and ' .+()-'")
    return label, checkpoint


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    add = parser.add_argument
    add("folder", type=Path, help="for the output")
    add("--server", type=_server, action="append", default=[], metavar="NAME=COMMAND", help="ours, then the peer")
    add("--model", type=_model, action="append", default=[], metavar="[LABEL=]MODEL", help="once for each checkpoint")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=f"of {', '.join(ROWS)} (all)")
    add("--caches", type=Path, metavar="FOLDER", help="keep compile caches here between commands; `start` empties them")
    add("--first", metavar="NAME", help="the server to compare with the others, if it did not run first")
    add("--render", action="store_true", help="run nothing, and rewrite the table and the chart from results.json")
    add_load_flags(parser)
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
    if not _is_loopback(args.url):
        parser.error("the servers start on this machine, so --url must be on loopback")
    if not importlib.util.find_spec("matplotlib"):
        parser.error("the chart needs matplotlib: pip install -e '.[bench]'")
    return args


def _open_results(args: argparse.Namespace) -> Results:
    path = args.folder / "results.json"
    if args.render:
        results = Results.read(path)
    else:
        card = " and ".join(dict.fromkeys(query_gpus("name"))) or None
        results = Results.read(path) if path.exists() else Results(card)
        if results.card != card:
            found = f"{path} was measured on {results.card or 'no GPU'}, and this machine has {card or 'no GPU'}"
            raise ValueError(f"{found}; name another folder")
    names = [name for name, _ in args.server]
    if args.first:
        if args.first not in results.servers + names:
            raise ValueError(f"--first: no server is named {args.first}")
        results.put_first(args.first)
    elif len(names) > 1:
        results.put_first(names[0])
    return results


def _save(results: Results, folder: Path) -> None:
    results.write(folder / "results.json")
    (folder / "results.md").write_text(markdown(results))


def _measure(args: argparse.Namespace, results: Results) -> bool:
    def record(entry: Entry) -> None:
        results.put(entry)
        _save(results, args.folder)

    rows, logs = [row for row in ROWS if row in args.rows], args.folder / "logs"
    require_free(args.url)
    logs.mkdir(parents=True, exist_ok=True)
    succeeded = True
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        comparison = Comparison(
            rows, args.url, args.vocab_size, args.repeat, args.timeout, logs, args.caches or Path(scratch)
        )
        for model, checkpoint in args.model or [("Model", None)]:
            for server, command in args.server:
                succeeded &= Trial(comparison, server, command, model, checkpoint).run(record)
    return succeeded


def _render(results: Results, folder: Path) -> None:
    from bench.compare.chart import write_charts  # not at the top: `_parse` first checks for matplotlib

    _save(results, folder)
    if len(results.servers) > 1:
        write_charts(results, folder)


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
