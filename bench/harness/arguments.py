"""Arguments that several benchmarks take."""

import argparse
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from bench.harness.calls import DEFAULT_URL, TIMEOUT_S
from bench.harness.script import FIRST_PROMPT_ID

FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def above_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def checkpoint_folder(text: str) -> Path:
    if not Path(text, "config.json").exists():
        raise argparse.ArgumentTypeError(f"{text} holds no checkpoint")
    return Path(text)


def read_config(checkpoint: Path) -> dict[str, Any]:
    config = dict(json.loads((checkpoint / "config.json").read_text()))
    return config | dict(config.get("text_config") or {})


def _vocab_size(text: str) -> int:
    if positive(text) <= FIRST_PROMPT_ID:
        raise argparse.ArgumentTypeError(f"prompt ids begin at {FIRST_PROMPT_ID}, so it must be above that")
    return int(text)


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL like {DEFAULT_URL}")
    return text.rstrip("/")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--vocab-size", type=_vocab_size, default=150000, help="prompt ids stay below this (%(default)s)")
    add("--stretch", type=above_zero, nargs="+", default=[1], metavar="FACTOR", help="of the lengths; each is run (1)")
    add("--repeat", type=positive, default=1, help="timed runs of each workload (%(default)s)")


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", type=_url, default=DEFAULT_URL, help="up to and including /v1 (%(default)s)")
    add_run_flags(parser)
    add("--timeout", type=positive, default=TIMEOUT_S, help="seconds that one run may take (%(default)s)")


def add_folders(parser: argparse.ArgumentParser, results_hold: str = "the servers' logs") -> None:
    parser.add_argument("checkpoint", type=checkpoint_folder, help="a folder, as `python -m bench checkpoint` writes")
    parser.add_argument("results", type=Path, help=f"a folder for {results_hold}")


def add_parts(parser: argparse.ArgumentParser, parts: list[str]) -> None:
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--repeat", type=positive, default=4, help="runs of a workload on each side")
