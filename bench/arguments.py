"""Flags that the benchmark commands share."""

import argparse
from urllib.parse import urlsplit

from bench.client import FIRST_PROMPT_ID
from bench.probes import DEFAULT_URL


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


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


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", type=_url, default=DEFAULT_URL, help="up to and including /v1 (%(default)s)")
    add("--vocab-size", type=_vocab_size, default=150000, help="prompt ids stay below this (%(default)s)")
    add("--repeat", type=positive, default=1, help="timed runs of each workload (%(default)s)")
    add("--timeout", type=positive, default=600, help="seconds that one run, or one start, may take (%(default)s)")
