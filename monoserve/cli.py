"""The `monoserve` command, which passes its arguments to a module of `commands`."""

import argparse
import importlib
import logging
import sys
from typing import NoReturn

from monoserve import __version__
from monoserve.commands.process import exit_now
from monoserve.core.errors import EngineStopped, StartupError

log = logging.getLogger("monoserve")

_COMMANDS = {
    "serve": "serve a model over the OpenAI API",
    "chat": "chat with a running server",
    "run-batch": "run a file of requests in OpenAI's batch format",
}


def main() -> NoReturn:
    parser = argparse.ArgumentParser("monoserve", description="A language-model inference server.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(sys.argv[1:2]).command

    try:
        importlib.import_module(f"monoserve.commands.{command.replace('-', '_')}").main(sys.argv[2:])
    except (StartupError, EngineStopped) as error:
        log.error("monoserve: %s", error)
        exit_now(1)
    exit_now(0)
