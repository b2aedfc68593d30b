"""The program of the ranks other than 0. Each builds its share of the model, and then does as rank 0 says."""

import gc
import logging
import signal
import socket
import sys
from functools import partial
from typing import NoReturn

from monoserve.commands.process import STOP_SIGNALS, exit_now, prepare_interpreter
from monoserve.core.errors import EngineStopped
from monoserve.core.settings import Settings
from monoserve.observe import logs
from monoserve.ranks import wire
from monoserve.ranks.meeting import join_rank_0, ranks_of
from monoserve.ranks.node import end_with_parent, run_ranks
from monoserve.ranks.wire import LOOPBACK, Node

log = logging.getLogger(__name__)

_SPARE_S = 20  # beyond --stall-timeout, so that rank 0 is the first to give up, and can say why


def main(descriptor: str, parent: str) -> NoReturn:
    """Runs the other ranks of rank 0's own machine."""
    end_with_parent(int(parent))
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    uplink = socket.socket(fileno=int(descriptor))
    node: Node = wire.decoder(Node).decode(wire.receive(uplink).body)
    logs.configure(node.log_format, "error")
    _run(uplink, node, LOOPBACK, None)
    exit_now(0)


def run_headless(settings: Settings) -> None:
    """Runs the ranks of another machine, until rank 0 ends."""
    parallel, uplink = settings.parallel, join_rank_0(settings.parallel)
    node = Node(list(ranks_of(parallel, parallel.node_rank)), settings.source, settings.observe.log_format)
    log.info("Joined, with the ranks %s", ", ".join(map(str, node.ranks)))
    silence_s = min(settings.engine.stall_timeout, wire.LONGEST_WAIT_S) + _SPARE_S
    if trouble := _run(uplink, node, uplink.getsockname()[0], silence_s):
        raise EngineStopped(trouble)
    log.info("Stopped, because rank 0 has")


def _run(uplink: socket.socket, node: Node, host: str, silence_s: float | None) -> str | None:
    prepare_interpreter()
    gc.disable()

    import monoserve.commands.rank  # noqa: F401

    gc.freeze()  # which also keeps the ranks from copying the pages that they share
    gc.enable()
    return run_ranks(uplink, node.ranks, partial(_run_rank, node, host), silence_s)


def _run_rank(node: Node, host: str, link: socket.socket, rank: int) -> NoReturn:
    from monoserve.commands.rank import run_rank

    logging.getLogger("monoserve").setLevel(logging.ERROR)  # rank 0 says all the rest
    sys.stderr.isatty = lambda: False  # type: ignore[method-assign]  # and draws the progress bars
    run_rank(link, rank, node.source, host)
