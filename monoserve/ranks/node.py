"""The parent of one machine's ranks. It forks them, passes frames between them and rank 0, and ends them.

Rank 0 thus writes each plan once for a machine, however many GPUs that has. The parent has done the imports, and has
not touched CUDA, so a fork is quick and safe.
"""

import ctypes
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from monoserve.ranks import wire
from monoserve.ranks.wire import EVERY_RANK, NO_ANSWER, Answer

_PR_SET_PDEATHSIG = 1


def end_with_parent(parent: int) -> None:
    """Has Linux kill this process when the thread that started it ends, even if this one is stopped or stuck."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def run_ranks(
    uplink: socket.socket, ranks: Sequence[int], run: Callable[[socket.socket, int], NoReturn], silence_s: float | None
) -> str | None:
    """Returns once the ranks have ended, with the reason unless rank 0 has closed the link.

    `silence_s` is for a link to another machine, which can vanish without a word.
    """
    links, processes, parent = dict[int, socket.socket](), dict[int, int](), os.getpid()
    for rank in ranks:
        links[rank], theirs = socket.socketpair()
        if not (process := os.fork()):
            for inherited in (uplink, *links.values()):
                inherited.close()
            end_with_parent(parent)
            for number in (signal.SIGINT, signal.SIGTERM):  # a supervisor may signal all processes, and rank 0 drains
                signal.signal(number, signal.SIG_IGN)
            run(theirs, rank)
        processes[rank] = process
        theirs.close()
    troubles: list[str] = []
    threading.Thread(target=_pass_down, args=[uplink, links, silence_s, troubles], name="down", daemon=True).start()
    try:
        with suppress(OSError):
            troubles += _pass_up(uplink, links, processes)
        return troubles[0] if troubles else None
    finally:
        for process in processes.values():
            os.kill(process, signal.SIGKILL)
        for process in processes.values():
            os.waitpid(process, 0)


def _pass_down(
    uplink: socket.socket, links: dict[int, socket.socket], silence_s: float | None, troubles: list[str]
) -> None:
    try:
        while True:
            data = bytes(frame := wire.receive(uplink))
            if uplink.gettimeout() != silence_s:
                for link in (uplink, *links.values()):
                    link.settimeout(silence_s)
            for rank, link in links.items():
                if frame.rank in (rank, EVERY_RANK):
                    with suppress(ConnectionError):  # `_pass_up` reports that
                        link.sendall(data)
    except OSError as error:
        if isinstance(error, TimeoutError):
            troubles.append("rank 0 has fallen silent, or a rank here is stuck")
        with suppress(OSError):
            uplink.shutdown(socket.SHUT_RDWR)


def _pass_up(uplink: socket.socket, links: dict[int, socket.socket], processes: dict[int, int]) -> list[str]:
    """Returns when the uplink or a rank has ended. In the second case, it says so."""
    watched, ranks = select.poll(), {link.fileno(): rank for rank, link in links.items()}
    watched.register(uplink, select.POLLRDHUP)
    for link in links.values():
        watched.register(link, select.POLLIN)
    while True:
        for descriptor, _ in watched.poll():
            if descriptor not in ranks:
                return []
            try:
                frame = wire.receive(links[rank := ranks[descriptor]])
            except OSError:
                code = os.waitstatus_to_exitcode(os.waitpid(processes.pop(rank), 0)[1])
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"has exited with status {code}"
                with suppress(OSError):
                    wire.send(uplink, rank, Answer(NO_ANSWER, message=how))
                return [f"rank {rank} {how}"]
            uplink.sendall(bytes(frame))
