"""Rank 0's hold on the other ranks. It calls their methods, and notices when one dies or falls silent.

Every rank gets its calls in the order in which they were made, from whatever thread. No call blocks on a slow rank.
With one GPU there are no others, and every call returns at once.
"""

import itertools
import logging
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import Raw

from monoserve.core import errors
from monoserve.core.errors import EngineStopped
from monoserve.ranks import wire
from monoserve.ranks.wire import EVERY_RANK, NO_ANSWER, Answer, Call

log = logging.getLogger(__name__)
T = TypeVar("T")

_ANSWERS = wire.decoder(Answer)
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_PINGS = 10  # in one timeout
_LONGEST_PAUSE_S = 10  # between pings
_GRACE_S = 1  # this process may itself have been stopped, with the answers waiting to be read
_CLOSED = "the ranks have been shut down"


class _Link:
    """The socket to one machine's ranks. What it cannot take at once is left to a thread."""

    def __init__(self, connection: socket.socket, ranks: range) -> None:
        self.connection, self.ranks = connection, ranks
        self._writer = ThreadPoolExecutor(1, "ranks-writer")
        self._written: Future[None] | None = None

    def send(self, data: bytes) -> None:
        try:
            sent = 0 if self._written and not self._written.done() else self.connection.send(data, _DONT_WAIT)
        except OSError:  # it is full, or it has ended, which its reader reports
            sent = 0
        if sent < len(data):
            with suppress(RuntimeError):  # it has been closed
                self._written = self._writer.submit(self.connection.sendall, data[sent:])

    def close(self) -> None:
        with suppress(OSError):
            # A reset reaches the other machine even if it has stopped reading.
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.shutdown(socket.SHUT_RDWR)
        self._writer.shutdown(wait=False, cancel_futures=True)


@dataclass
class _Pending:
    silent: set[int]
    returns: Any
    future: Future[list[Any]] = field(default_factory=Future)
    answers: dict[int, Answer] = field(default_factory=dict)


class OtherRanks:
    def __init__(self, links: Mapping[range, socket.socket], host: str, end: Callable[[], None] | None = None) -> None:
        """`links` has the socket of each machine's ranks. `end` waits for the processes on this machine to end."""
        self.count = sum(map(len, links))
        self.host = host  # the address at which they reach this machine
        self.lost: Future[str] = Future()  # its result says why no more calls are answered
        self._links, self._end = [_Link(connection, ranks) for ranks, connection in links.items()], end
        self._lock = threading.Lock()
        self._numbers = itertools.count(NO_ANSWER + 1)
        self._pending: dict[int, _Pending] = {}
        self._reason = ""
        for link in self._links:
            threading.Thread(target=self._read, args=[link], name="ranks-reader", daemon=True).start()

    def tell(self, method: str, *arguments: object, rank: int = EVERY_RANK) -> None:
        """Makes a call that is not answered. If it fails, the rank ends."""
        if self._links:
            self._send(Call(NO_ANSWER, method, Raw(wire.encode(arguments))), rank)

    def call(self, method: str, *arguments: object, returns: Any = None) -> Future[list[Any]]:
        """The future ends only when every rank has answered, with their results in order or with the first error."""
        return self._call(method, arguments, returns).future

    @contextmanager
    def alongside(self, method: str, *arguments: object) -> Iterator[None]:
        """Has the others run a method while this rank runs the block, and then waits for them."""
        others = self.call(method, *arguments)
        try:
            yield
        finally:
            wait([others])
        others.result()

    def check_alive(self) -> None:
        if self._reason:
            raise EngineStopped(self._reason)

    def watch(self, timeout_s: float, has_started: Future[Any]) -> None:
        """Gives the ranks up if one leaves a ping unanswered for `timeout_s`. While they start, they get longer."""

        def run() -> None:
            while not wait([self.lost], min(timeout_s / _PINGS, _LONGEST_PAUSE_S)).done:
                seconds = timeout_s if has_started.done() else max(timeout_s, wire.JOIN_S)
                ping = self._call("rank.ping", (), None)
                if not any(wait([ping.future], each).done for each in (seconds, _GRACE_S)):
                    first = min(ping.silent.copy(), default="?")
                    self.lose(f"rank {first} has not answered for {seconds:g} s (--stall-timeout)")

        threading.Thread(target=run, name="ranks-watcher", daemon=True).start()

    def lose(self, reason: str) -> None:
        """Ends all other ranks, and fails every call."""
        with self._lock:
            if self._reason:
                return
            self._reason, pending, self._pending = reason, self._pending, {}
        self.lost.set_result(reason)
        for link in self._links:
            link.close()
        for each in pending.values():
            each.future.set_exception(EngineStopped(reason))

    def close(self) -> None:
        """Returns when the ranks on this machine have ended."""
        if self._links:
            self.lose(_CLOSED)
        if self._end:
            self._end()

    def unless_lost(self, done: Future[T]) -> T:
        """Returns the result of work that would wait for a lost rank for long, or raises as soon as one is lost."""
        either: list[Future[Any]] = [done, self.lost]
        wait(either, return_when=FIRST_COMPLETED)
        self.check_alive()
        return done.result()

    def _call(self, method: str, arguments: tuple[object, ...], returns: Any) -> _Pending:
        pending = _Pending({rank for link in self._links for rank in link.ranks}, returns)
        pending.future.set_running_or_notify_cancel()  # so that nobody can cancel it
        if not self._links:
            pending.future.set_result([])
            return pending
        encoded = Raw(wire.encode(arguments))  # which may fail, so it comes before the call is recorded
        with self._lock:
            if self._reason:
                pending.future.set_exception(EngineStopped(self._reason))
                return pending
            self._pending[number := next(self._numbers)] = pending
        self._send(Call(number, method, encoded), EVERY_RANK)
        return pending

    def _send(self, call: Call, rank: int) -> None:
        data = wire.framed(rank, wire.encode(call))
        with self._lock:
            for link in self._links:
                if rank == EVERY_RANK or rank in link.ranks:
                    link.send(data)

    def _read(self, link: _Link) -> None:
        try:
            while True:
                rank, body = wire.receive(link.connection)
                self._take(rank, _ANSWERS.decode(body))
        except Exception as error:
            self.lose(f"the machine or the parent process of rank {link.ranks[0]} has gone ({error})")
        with self._lock:
            link.connection.close()

    def _take(self, rank: int, answer: Answer) -> None:
        if answer.number == NO_ANSWER:
            return self.lose(f"rank {rank} {answer.message}")
        with self._lock:
            if not (pending := self._pending.get(answer.number)):
                return None
            pending.answers[rank] = answer
            pending.silent.remove(rank)
            if pending.silent:
                return None
            del self._pending[answer.number]
        answers = sorted(pending.answers.items())
        for rank, each in answers:
            if each.error:
                return pending.future.set_exception(getattr(errors, each.error)(f"on rank {rank}, {each.message}"))
        return pending.future.set_result([wire.decoder(pending.returns).decode(each.value) for _, each in answers])


ALONE = OtherRanks({}, wire.LOOPBACK)


def when_all_end(futures: Iterable[Future[Any]]) -> Future[list[Any]]:
    """Returns a future of all results, or of the first error. Either way, it ends only when all have ended."""
    futures, together = list(futures), Future[list[Any]]()
    together.set_running_or_notify_cancel()
    left = itertools.count(len(futures), -1)

    def count_down(_: object) -> None:
        if next(left):
            return
        if error := next(filter(None, map(Future.exception, futures)), None):
            together.set_exception(error)
        else:
            together.set_result([future.result() for future in futures])

    for future in futures:
        future.add_done_callback(count_down)
    count_down(None)
    return together
