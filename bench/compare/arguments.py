"""Arguments that name the servers and the models of a comparison."""

import argparse
import re
import shlex
from pathlib import Path

from bench.harness.arguments import read_config

_NAME = re.compile(r"\w[\w .+()-]*")  # safe in a file name and in a table


def named_command(text: str) -> tuple[str, str]:
    name, _, command = text.partition("=")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{command!r}: {error}") from None
    if not _NAME.fullmatch(name) or not words:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COMMAND, with a name of letters, digits and ' .+()-'")
    return name, command


def labelled(text: str) -> tuple[str, str]:
    label, value = text.split("=", 1) if "=" in text else (Path(text).name, text)
    if not _NAME.fullmatch(label) or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not LABEL=VALUE, with a label of letters, digits and ' .+()-'")
    return label, value


def prompt_vocab_size(checkpoint: str | None, most: int) -> int:
    """Returns --vocab-size, or the model's own if the checkpoint is a folder that tells of a smaller one."""
    if checkpoint and Path(checkpoint, "config.json").exists():
        return min(most, int(read_config(Path(checkpoint)).get("vocab_size", most)))
    return most
