"""Soaks a consumer and two producers in mixed traffic at twice their capacity, with faults. Then floods a server
with heavy requests. Exits with 1 if any check fails.

It makes its own model, of random weights, and needs no network. The results are written anew after each round.
"""

import argparse
import asyncio
import json
import tempfile
import traceback
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from pathlib import Path

import torch

from bench.harness.arguments import positive
from bench.harness.readings import show
from bench.harness.servers import Server, raise_open_file_limit, start_all
from bench.soak.flood import WAVES, Flood
from bench.soak.ledger import Kind, Ledger
from bench.soak.rounds import Soak
from bench.soak.servers import Servers
from bench.soak.verdicts import Verdict, judge_flood, judge_problems
from bench.soak.vitals import scan_log


def run_part(run: Callable[[], Coroutine[object, object, None]], servers: list[Server], ledger: Ledger) -> None:
    try:
        with ExitStack() as stack:
            start_all(servers, stack)
            asyncio.run(run())
    except (Exception, KeyboardInterrupt):  # what was found until then is still worth having
        ledger.problem(Kind.SURPRISE, f"the soak broke off: {traceback.format_exc()[-1800:]}")
    for server in servers:
        scan_log(server, ledger)
    show("counts", **dict(sorted(ledger.counts.items())))
    show("longest, in seconds", **ledger.longest_s)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add = parser.add_argument
    add("results", type=Path, help="a folder for soak.json, flood.json, the cases and the servers' logs")
    add(
        "--minutes", type=positive, default=20, help="of traffic; the measurements at rest take some more (%(default)s)"
    )
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seed", type=int, default=0, help="of the requests and the faults (%(default)s)")
    add("--deadline", type=positive, default=120, help="seconds that a request or a call may take (%(default)s)")
    add("--whole-card", action="store_true", help="nothing else uses the GPU, so all its used memory must be flat")
    add("--wave-seconds", type=positive, default=60, help="of each of the flood's five waves (%(default)s)")
    add("--budget", type=positive, default=2048, help="MiB of --request-memory-bytes in the flood (%(default)s)")
    add("--only", choices=["rounds", "flood"], help="leave the other part out")
    args = parser.parse_args(arguments)
    args.results.mkdir(parents=True, exist_ok=True)
    raise_open_file_limit()

    with tempfile.TemporaryDirectory(prefix="soak-") as scratch:
        servers, verdicts = Servers(args.device, Path(scratch), args.results, args.budget), list[Verdict]()
        if args.only != "flood":
            soak = Soak(args, servers)
            run_part(soak.run, [servers.plain, servers.victim, servers.producer, servers.consumer], soak.ledger)
            verdicts += soak.report()
        if args.only != "rounds":
            flood = Flood(args, servers.flooded, ledger := Ledger())
            run_part(flood.run, [servers.flooded], ledger)
            found = judge_problems(ledger) + judge_flood(ledger, flood.waves, len(WAVES) + 1, args.budget)
            content = {"verdicts": [each._asdict() for each in found], "waves": [w._asdict() for w in flood.waves]}
            (args.results / "flood.json").write_text(json.dumps(content | {"counts": ledger.counts}, indent=1))
            verdicts += found
    print(*verdicts, sep="\n")
    return 0 if all(verdict.holds for verdict in verdicts) else 1
