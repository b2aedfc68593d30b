"""Measures several servers in turns on one GPU, so that the card's temperature favours none of them."""

import argparse
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bench.harness.arguments import read_config
from bench.harness.calls import root
from bench.harness.client import Target
from bench.harness.load import measure, warm_up
from bench.harness.readings import show, spread
from bench.harness.script import Body, random_body
from bench.harness.servers import LOOPBACK_ONLY, Server
from bench.workloads import CLOSED_LOOPS


def take_turns(
    names: Iterable[str],
    rounds: int,
    run: Callable[[str, bool], float | None],
    after_round: Callable[[], None] | None = None,
) -> dict[str, list[float]]:
    """Calls `run(name, is_first_round)` for each name in each round, and returns each name's values.

    Every other round is in reverse order, since a card slows as it warms up. A run that fails returns None, and a
    name whose first run fails is left out from then on.
    """
    values: dict[str, list[float]] = {}
    for number in range(rounds):
        for name in list(values if number else names)[:: -1 if number % 2 else 1]:
            if (value := run(name, not number)) is not None:
                values.setdefault(name, []).append(value)
        if after_round:
            after_round()
    return values


class CheckpointBench:
    """A benchmark whose servers all load `args.checkpoint`, and keep their logs in `args.results`."""

    common_flags: tuple[str, ...] = ()

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.config = args, read_config(args.checkpoint)

    def body(self, length: int) -> Body:
        return random_body(self.config["vocab_size"], length, 8)

    @contextmanager
    def server(self, name: str, port: int, *flags: str) -> Iterator[None]:
        log, flags = self.args.results / f"{name}.log", (*flags, *self.common_flags)
        with Server.monoserve(port, log, self.args.checkpoint, *flags, environment=LOOPBACK_ONLY) as server:
            show("start", server=name, flags=" ".join(flags), seconds=round(server.start(), 1))
            yield

    def compare(
        self, name: str, ports: dict[str, int], after_round: Callable[[], None] | None = None, **fields: Any
    ) -> None:
        """Runs the named workload on each port in turns, and prints the last port's figure as a share of the others'.

        The last port has the feature under test, and only its requests get `fields`.
        """
        vocab_size, model, key = self.config["vocab_size"], str(self.args.checkpoint), CLOSED_LOOPS[name].figures[0].key
        targets = {side: Target(f"{root(port)}/v1", model, vocab_size) for side, port in ports.items()}
        *others, featured = ports
        workloads = dict.fromkeys(others, CLOSED_LOOPS[name]) | {featured: replace(CLOSED_LOOPS[name], sampling=fields)}
        for side, target in targets.items():
            warm_up(target, workloads[side])

        def run(side: str, is_first: bool) -> float:
            return float(measure(targets[side], workloads[side])[key])

        runs = take_turns(ports, self.args.repeat, run, after_round)
        ours = statistics.median(runs[featured])
        shares = {f"percent_of_{other}": round(100 * ours / statistics.median(runs[other]), 2) for other in others}
        show(name, figure=key, **{side: spread(values) for side, values in runs.items()}, **shares)
