"""Times requests with images on servers that are up on this machine, in turns. Prints lines of JSON, then a table.

The checkpoint must come from `python -m bench checkpoint qwen3-vl-8b`. Every server gets the same requests, and must
count the same prompt tokens. No picture is sent in two runs, and all are encoded before the clock starts. Each row
follows a warm-up. `heavy` times /health and a stream of text from another process than the one that sends the images.

A row can also be any workload of `load`, which compares a server with one that has --language-model-only.
"""

import argparse
import secrets
import statistics
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product

from bench.harness.arguments import add_run_flags, positive
from bench.harness.calls import NO_ANSWER, TIMEOUT_S, first_model, root
from bench.harness.client import Target
from bench.harness.load import Run, measure, warm_up
from bench.harness.pictures import Kind, image_parts
from bench.harness.readings import show, spell, table_line
from bench.harness.script import Body, Lane, Prompts, Script, assistant, greedy, run_seed
from bench.harness.turns import take_turns
from bench.serving.responsive import watch
from bench.workloads import FIRST_TOKEN, HEALTH, OUTPUT_RATE, SECONDS, WORKLOADS, Figure, Workload

_LAST_TURN = Figure("last_turn_ms", "ms to the first token, last turn")
_WORST_HEALTH = Figure("worst_health_ms", "ms for /health, worst")
_WORST_GAP = Figure("worst_gap_ms", "ms between chunks, worst")
# The stream must outlast the images. A second one would wait behind them, and that is no gap in a running stream.
STREAM_TOKENS = 16384


def _question(picture: Body, text: str) -> Body:
    return {"role": "user", "content": [picture, {"type": "text", "text": text}]}


@dataclass(frozen=True)
class Pictures(Workload):
    """Each request has a picture of its own, and a question. Each kind of picture has its own streams and requests."""

    kinds: tuple[Kind, ...]
    streams: int
    requests: int
    tokens_out: int = 1
    question: int = 24

    lengths = ("question", "tokens_out")

    def script(self, prompts: Prompts) -> Script:
        def lane(kind: Kind) -> Lane:
            pictures = image_parts(kind, self.requests, prompts.rng)
            questions = [_question(picture, prompts.text(self.question)) for picture in pictures]
            return Lane([greedy(self.tokens_out, messages=[one]) for one in questions], self.streams, is_whole=True)

        return Script([lane(kind) for kind in self.kinds])


@dataclass(frozen=True)
class PictureChats(Workload):
    """Chats, one after another, that add a picture in each turn.

    The history has random text in place of the server's replies, so that all servers get the same prompts.
    """

    kind: Kind
    chats: int
    turns: int
    question: int = 24
    reply: int = 64

    lengths = ("question", "reply")

    def script(self, prompts: Prompts) -> Script:
        bodies = []
        for _ in range(self.chats):
            history: list[Body] = []
            for picture in image_parts(self.kind, self.turns, prompts.rng):
                history.append(_question(picture, prompts.text(self.question)))
                bodies.append(greedy(1, messages=list(history)))
                history.append(assistant(prompts.text(self.reply)))
        tags = (*[""] * (self.turns - 1), _LAST_TURN.key) * self.chats
        return Script([Lane(bodies, tags=tags, is_whole=True)])


_PHOTO, _SCREENSHOT = Kind(1024, 1024), Kind(3840, 2160, is_screenshot=True)
ROWS: dict[str, Workload] = {
    "thumbnail": Pictures((Kind(224, 224),), 1, 15, figures=(FIRST_TOKEN,)),
    "photo": Pictures((_PHOTO,), 1, 15, figures=(FIRST_TOKEN,)),
    "screenshot": Pictures((_SCREENSHOT,), 1, 3, figures=(FIRST_TOKEN,)),
    "turns": PictureChats(_PHOTO, 3, 10, figures=(_LAST_TURN,)),
    "streams": Pictures((_PHOTO,), 64, 256, 256, figures=(OUTPUT_RATE, FIRST_TOKEN)),
    "heavy": Pictures((_SCREENSHOT, Kind(6000, 4000)), 3, 3, figures=(_WORST_HEALTH, HEALTH, _WORST_GAP, SECONDS)),
}


def _server(text: str) -> tuple[str, int]:
    name, _, port = text.rpartition("=")
    with suppress(argparse.ArgumentTypeError):
        if name and positive(port) < 2**16:
            return name, int(port)
    raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PORT")


def _run_row(args: argparse.Namespace, row: str, stretch: float) -> dict[str, list[Run]]:
    """Returns the runs of each server. One that fails is reported, and lacks that run."""
    workload, ports, fresh = (WORKLOADS | ROWS)[row].stretched(stretch), dict(args.servers), secrets.token_hex()
    runs: dict[str, list[Run]] = {name: [] for name in ports}

    def run(name: str, is_first: bool) -> float | None:
        url, seed = f"{root(ports[name])}/v1", f"{fresh} {run_seed(row, stretch, len(runs[name]))}"
        try:
            target = Target(url, first_model(url, {}), args.vocab_size)
            if is_first:
                warm_up(target, workload, args.timeout)
            stream = greedy(STREAM_TOKENS, model=target.model)
            watcher = partial(watch, ports[name], stream=stream) if _WORST_GAP in workload.figures else None
            runs[name].append(figures := measure(target, workload, args.timeout, seed, watcher))
        except (*NO_ANSWER, RuntimeError) as error:
            show("failed", row=row, server=name, error=str(error))
            return None
        show(row, server=name, stretch=stretch, **figures)
        return float(figures[workload.figures[0].key])

    take_turns(ports, args.repeat, run)
    return runs


def _table_lines(label: str, figures: tuple[Figure, ...], runs: dict[str, list[Run]]) -> list[str]:
    """Gives each server's median, and how many times better the first server is than each of the others."""
    lines = []
    for figure in figures:
        ours, *others = values = [[run[figure.key] for run in own if run[figure.key]] for own in runs.values()]
        medians = [spell(statistics.median(own) if own else None) for own in values]
        ratios = [f"{figure.speed(ours) / figure.speed(own):.3f}" if ours and own else "-" for own in others]
        lines.append(table_line([label, figure.label, *medians, *ratios]))
    return lines


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add = parser.add_argument
    add("servers", type=_server, nargs="+", metavar="NAME=PORT", help="the first is compared with the others")
    add("--rows", nargs="+", choices=ROWS | WORKLOADS, default=ROWS, metavar="ROW", help=f"({' '.join(ROWS)})")
    add("--timeout", type=positive, default=TIMEOUT_S, help="seconds that one run may take (%(default)s)")
    add_run_flags(parser)
    args = parser.parse_args(arguments)
    names = list(dict(args.servers))
    head = ["Row", "Figure", *names, *(f"Times better than {name}" for name in names[1:])]
    table, failed = [table_line(head), table_line(["---"] * len(head))], False
    try:
        for stretch, row in product(args.stretch, args.rows):
            runs = _run_row(args, row, stretch)
            failed |= any(len(own) < args.repeat for own in runs.values())
            counts = {name: own[0]["prompt_tokens"] for name, own in runs.items() if own}
            if len(set(counts.values())) > 1:
                show("failed", row=row, error="the servers count different prompt tokens", prompt_tokens=counts)
                failed = True
            else:
                label = row if stretch == 1 else f"{row} x{stretch:g}"
                table += _table_lines(label, (WORKLOADS | ROWS)[row].figures, runs)
    finally:  # an interrupt keeps the finished rows
        print("\n".join(table))
    return int(failed)
