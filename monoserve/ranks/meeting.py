"""Brings the ranks together: rank 0 starts those of its own machine, and the other machines dial in."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress

import msgspec

from monoserve import __version__
from monoserve.core.errors import StartupError
from monoserve.core.settings import ParallelSettings, Settings
from monoserve.ranks import wire
from monoserve.ranks.others import OtherRanks
from monoserve.ranks.wire import JOIN_S, LOOPBACK, Join, Node

log = logging.getLogger(__name__)

# A new interpreter that runs none of the caller's code, so a script needs no `if __name__ == "__main__"`.
_PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; from monoserve.commands.node import main; main(*sys.argv[1:3])"
_GREETING_S = 5
_MOST_GREETING_BYTES = 2**12
_END_S = 20  # for killed ranks to give their GPUs back


def ranks_of(settings: ParallelSettings, node_rank: int) -> range:
    """Returns a machine's ranks, without rank 0."""
    each = settings.num_ranks // settings.nnodes
    return range(max(node_rank * each, 1), (node_rank + 1) * each)


def gather_ranks(settings: Settings) -> OtherRanks:
    """Returns the other ranks, which may still be starting."""
    parallel, links, host = settings.parallel, dict[range, socket.socket](), LOOPBACK
    end = None
    with ExitStack() as undo:
        if own := ranks_of(parallel, 0):
            links[own], end = _start_node(Node(list(own), settings.source, settings.observe.log_format))
            undo.callback(end)
            undo.enter_context(links[own])
        if parallel.nnodes > 1:
            with _listen(parallel) as listener:
                host = listener.getsockname()[0]
                links |= {ranks_of(parallel, node): link for node, link in _admit(listener, parallel, undo).items()}
        undo.pop_all()
    return OtherRanks(links, host, end)


def join_rank_0(parallel: ParallelSettings) -> socket.socket:
    """Dials machine 0 until it answers, since the machines may start in any order."""
    address, deadline = (parallel.master_addr, parallel.master_port), time.monotonic() + JOIN_S
    log.info("Joining machine 0 at %s:%d", *address)
    while True:
        try:
            link = socket.create_connection(address, _GREETING_S)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                message = f"machine 0 has not answered at {address[0]}:{address[1]} for {JOIN_S} s ({error})"
                raise StartupError(f"{message}; check --master-addr and --master-port") from None
            time.sleep(0.2)
    link.settimeout(JOIN_S)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        wire.send(link, 0, Join(parallel.node_rank, _agreed(parallel)))
        refusal = wire.decoder(str).decode(wire.receive(link, _MOST_GREETING_BYTES).body)
    except (OSError, msgspec.DecodeError):
        refusal = f"what listens at {address[0]}:{address[1]} is no monoserve that waits for machines"
    if refusal:
        raise StartupError(refusal)
    return link


def _agreed(parallel: ParallelSettings) -> dict[str, str]:
    """Every other setting of the model comes from machine 0."""
    sizes = "nnodes", "tensor_parallel_size", "pipeline_parallel_size"
    flags = {f"--{name.replace('_', '-')}": str(getattr(parallel, name)) for name in sizes}
    return {"monoserve's version": __version__} | flags


def _listen(parallel: ParallelSettings) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(parallel.master_addr, parallel.master_port)[0]
        if address[0] in ("0.0.0.0", "::"):
            raise OSError("the other machines cannot dial that")
        return socket.create_server(address, family=family)
    except OSError as error:
        raise StartupError(
            f"machine 0 cannot listen at {parallel.master_addr}:{parallel.master_port} ({error}); --master-addr must "
            "be its own address, and --master-port a free port"
        ) from None


def _admit(listener: socket.socket, parallel: ParallelSettings, undo: ExitStack) -> dict[int, socket.socket]:
    joined, ours, deadline = dict[int, socket.socket](), _agreed(parallel), time.monotonic() + JOIN_S
    log.info("Waiting at %s:%d for %d more machines", *listener.getsockname()[:2], parallel.nnodes - 1)
    while lacking := sorted({*range(1, parallel.nnodes)} - joined.keys()):
        try:
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            link = undo.enter_context(listener.accept()[0])
        except TimeoutError:
            raise StartupError(f"the machine with --node-rank {lacking[0]} has not joined in {JOIN_S} s") from None
        with suppress(OSError, msgspec.DecodeError):  # a health check or a port scan
            link.settimeout(_GREETING_S)
            join = wire.decoder(Join).decode(wire.receive(link, _MOST_GREETING_BYTES).body)
            differing = [name for name, value in ours.items() if join.agreed.get(name) != value]
            if name := next(iter(differing), None):
                refusal = (
                    f"{name} is {join.agreed.get(name)} on machine {join.node_rank}, and {ours[name]} on machine 0"
                )
            else:
                refusal = "" if join.node_rank in lacking else f"two machines have --node-rank {join.node_rank}"
            wire.send(link, 0, refusal)
            if not refusal:
                link.settimeout(None)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                joined[join.node_rank] = link
                continue
            log.warning("A machine is refused: %s", refusal)
        link.close()
    return joined


def _start_node(node: Node) -> tuple[socket.socket, Callable[[], None]]:
    """Returns the link to the parent of this machine's ranks, and a function that waits for it once that is closed."""
    ours, theirs = socket.socketpair()
    for each in (ours, theirs):
        each.settimeout(None)  # a program that embeds the engine may have set a default
    command = [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)]
    started: Future[subprocess.Popen[bytes]] = Future()

    def run() -> None:
        """The process is killed when this thread ends. Its own process group shields it from Ctrl-C."""
        try:
            with theirs:
                options = {"stdin": subprocess.DEVNULL, "stdout": 2, "pass_fds": [theirs.fileno()], "process_group": 0}
                started.set_result(process := subprocess.Popen(command, **options))  # type: ignore[call-overload]
        except OSError as error:
            started.set_exception(StartupError(f"the other ranks could not be started: {error}"))
        else:
            process.wait()

    def end() -> None:
        parent.join(_END_S)
        process.kill()

    (parent := threading.Thread(target=run, name="ranks-parent", daemon=True)).start()
    process = started.result()
    wire.send(ours, 0, node)
    return ours, end
