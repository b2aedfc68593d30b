"""The server's side of trial compilations: keeps the helper process of trial.py alive, and sends grammars to it."""

import json
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from monoserve.core.errors import Abandoned
from monoserve.text.grammars import trial
from monoserve.text.grammars.trial import HEADER_BYTES, Limits, TrialResult, Unusable

# With the server's own import path, the helper runs the same copy of monoserve.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {trial.__name__} import main; main()"
_TRIES = 3  # the helper or its child may have been killed from outside


class OutOfTime(Exception):
    pass


class OutOfMemory(Exception):
    pass


class Canceller:
    """Lets any thread cancel a grammar's running trial, which another thread is waiting for, and all its later
    trials.
    """

    def __init__(self) -> None:
        self.is_stopped = False
        self._connection: socket.socket | None = None
        # Keeps `stop` from shutting down a closed socket, whose descriptor may have been reused.
        self._lock = threading.Lock()

    def stop(self) -> None:
        with self._lock:
            self.is_stopped = True
            if self._connection:
                with suppress(OSError):
                    self._connection.shutdown(socket.SHUT_WR)

    def watch(self, connection: socket.socket | None) -> None:
        with self._lock:
            self._connection = connection
            if self.is_stopped:
                raise Abandoned


class Helper:
    """A thread-safe handle to the helper process."""

    def __init__(self, vocab_size: int, special: dict[int, str]) -> None:
        self._description = json.dumps([vocab_size, list(special.items())]).encode()
        self._lock = threading.RLock()
        self._process: _Process | None = None

    def start(self) -> None:
        """Asks the helper to fork a child for the next trial, without waiting.

        Otherwise the trial would wait for the fork.
        """
        with self._lock:
            if not (self._process and self._process.spares):
                self._fork()

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._process.end()
            self._process = None

    def run_trial(self, text: bytes, limits: Limits, canceller: Canceller) -> TrialResult:
        """Runs a trial compilation. Raises Unusable, OutOfTime, OutOfMemory or Abandoned."""
        for _ in range(_TRIES):
            outcome = self._exchange(text, limits, canceller)
            if isinstance(outcome, list):
                return TrialResult(*outcome)
            if isinstance(outcome, str):
                raise Unusable(outcome)
            if outcome in (-signal.SIGALRM, -signal.SIGPROF):
                raise OutOfTime
            if outcome == -signal.SIGABRT:
                raise OutOfMemory
            if outcome == -signal.SIGSEGV:
                raise Unusable("its definitions refer to each other in too long a chain; simplify it")
        raise RuntimeError(f"a grammar's trial ended with status {outcome}")

    def _exchange(self, text: bytes, limits: Limits, canceller: Canceller) -> Any:
        """Sends a grammar to a child, and returns the child's answer, its exit code, or None if neither arrived."""
        with self._lock:
            self.start()
            assert self._process
            connection = self._process.spares.pop()
        with connection, connection.makefile("rb") as lines:
            try:
                canceller.watch(connection)
                connection.sendall(b"%b\n%b\n" % (json.dumps(limits).encode(), text))
                return json.loads(lines.readline())
            except (ConnectionError, ValueError):
                return None
            finally:
                self.start()
                canceller.watch(None)

    def _fork(self) -> None:
        if self._process:
            with suppress(ConnectionError):
                self._process.fork()
                return
            self._process.end()
        self._process = _Process(self._description)
        self._process.fork()


class _Process:
    def __init__(self, description: bytes) -> None:
        self._control, theirs = _socket_pair()
        self.spares: list[socket.socket] = []  # each is connected to a child that is waiting for a grammar
        with theirs:
            command, nowhere = [sys.executable, "-P", "-c", _PROGRAM, *map(str, sys.path)], subprocess.DEVNULL
            # Its own process group shields the helper from Ctrl-C, so it keeps working while the server drains.
            process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=nowhere, stderr=nowhere, process_group=0)
        self.end = weakref.finalize(self, _end, process, self._control, self.spares)
        self._control.sendall(len(description).to_bytes(HEADER_BYTES) + description)

    def fork(self) -> None:
        ours, theirs = _socket_pair()
        with theirs:
            self.spares.append(ours)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.settimeout(None)  # a program that embeds the engine may have set a default
    return pair


def _end(process: subprocess.Popen[bytes], control: socket.socket, spares: list[socket.socket]) -> None:
    for connection in (*spares, control):
        connection.close()
    process.kill()
    process.wait()
