"""How a rank other than 0 runs the calls that reach it.

A call names a public method of an object that the rank has offered, and its arguments are decoded by that method's
annotations. Each object runs its calls in order, on a thread of its own, unless a method is marked `in_line`.
"""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NoReturn, TypeVar, get_type_hints

from msgspec import Raw

from monoserve.core import errors
from monoserve.ranks import wire
from monoserve.ranks.wire import NO_ANSWER, Answer, Call

log = logging.getLogger(__name__)
F = TypeVar("F", bound=Callable[..., Any])

# These leave the rank as it was, so rank 0 can act on them. After any other error, the rank ends.
_ANSWERED = (
    errors.AdapterMissing,
    errors.StartupError,
    errors.NotEnoughMemory,
    errors.WrongState,
    errors.ProfileFailed,
    errors.PeerError,
)


def in_line(method: F) -> F:
    """Marks a method that runs on the rank's main thread, and so in order with the steps. It may return a future."""
    method.is_in_line = True  # type: ignore[attr-defined]
    return method


@contextmanager
def changing_nothing() -> Iterator[None]:
    """Any error in the block is answered, since it leaves the rank as it was."""
    try:
        yield
    except _ANSWERED:
        raise
    except Exception as error:
        raise errors.StartupError(repr(error)) from error


class Answerer:
    def __init__(self, link: socket.socket, rank: int) -> None:
        self.prepare_thread: Callable[[], None] = lambda: None  # puts a thread on the rank's GPU
        self._link, self._rank, self._prepared_by = link, rank, self.prepare_thread
        self._sending = threading.Lock()
        self._offered: dict[str, tuple[object, ThreadPoolExecutor]] = {}

    def offer(self, name: str, target: object) -> None:
        self._offered[name] = target, ThreadPoolExecutor(1, name, lambda: self.prepare_thread())

    def run(self) -> NoReturn:
        calls = wire.decoder(Call)
        try:
            while True:
                self._start(calls.decode(wire.receive(self._link).body))
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> NoReturn:
        if not isinstance(error, ConnectionError):
            log.error("Rank %d has failed", self._rank, exc_info=error)
        self.end(f"has failed: {error!r}")

    def end(self, how: str) -> NoReturn:
        """Tells rank 0, which ends all ranks, and exits. A thread may be stuck in a collective, so none is joined."""
        with suppress(OSError):
            self._send(Answer(NO_ANSWER, message=_encodable(how)))
        os._exit(1)

    def _start(self, call: Call) -> None:
        name, _, method_name = call.method.partition(".")
        target, thread = self._offered[name]
        method = getattr(target, method_name)
        work = partial(self._answer, call.number, partial(method, *_decoder_of(method.__func__).decode(call.arguments)))
        if getattr(method, "is_in_line", False):
            if self._prepared_by is not self.prepare_thread:
                self._prepared_by = self.prepare_thread
                self._prepared_by()
            work()
        else:
            thread.submit(work)

    def _answer(self, number: int, work: Callable[[], object]) -> None:
        try:
            if isinstance(value := work(), Future):
                value.add_done_callback(lambda done: self._answer(number, done.result))
            elif number != NO_ANSWER:
                self._send(Answer(number, Raw(wire.encode(value))))
        except Exception as error:
            if number == NO_ANSWER or not isinstance(error, _ANSWERED):
                self.fail(error)
            kind = next(kind for kind in _ANSWERED if isinstance(error, kind))
            self._send(Answer(number, error=kind.__name__, message=_encodable(str(error))))

    def _send(self, answer: Answer) -> None:
        with self._sending:
            wire.send(self._link, self._rank, answer)


def _encodable(message: str) -> str:
    return message.encode(errors="backslashreplace").decode()  # it may quote a path or a file with lone surrogates


@cache
def _decoder_of(function: Callable[..., Any]) -> Any:
    hints = [hint for name, hint in get_type_hints(function).items() if name != "return"]
    return wire.decoder(tuple[*hints] if hints else tuple[()])  # type: ignore[valid-type]
