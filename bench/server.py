"""A server command, run in a process group of its own, so that its children can be ended with it."""

import os
import signal
import subprocess
import time
import urllib.error
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.probes import NO_ANSWER, complete_one_token, first_model, port_is_open

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_S = 0.02
_GRACE_S = 15  # between SIGTERM and SIGKILL
_RELEASE_S = 60  # a killed process can take long to give back a GPU's memory


class InTheWay(Exception):
    """Another server holds the URL, or one would not end, so no later figure could be trusted."""


def require_free(url: str) -> None:
    if port_is_open(url):
        raise InTheWay(f"something already answers at {url}")


@contextmanager
def _handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    previous = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """SIGTERM and SIGHUP would otherwise end this process with no clean-up, and leave the server running."""

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt

    with _handling_signals(interrupt):
        yield


@contextmanager
def _signals_deferred() -> Iterator[None]:
    caught: list[int] = []
    with _handling_signals(lambda number, _: caught.append(number)):
        yield
    if caught:
        signal.raise_signal(caught[0])


def _living(group: int) -> list[int]:
    """Signal 0 would also count zombies, which stay for ever in a container whose first process reaps none."""
    pids = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # it has just gone
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            state, its_group, threads = fields[0], int(fields[2]), int(fields[17])
            if its_group == group and (state != b"Z" or threads > 1):
                pids.append(int(pid))
    return pids


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True


class Server:
    """It can be started again after `stop`, which its owner must call however `start` ends."""

    def __init__(self, command: list[str], url: str, log: Path, environment: dict[str, str] | None = None) -> None:
        self._command, self._url, self._log, self._environment = command, url, log, environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._launched = 0.0
        self.model = ""  # the name that it serves under, once it has answered

    def start(self, timeout: float) -> float:
        """Returns the seconds from the start of the process to its first answer, or raises RuntimeError."""
        self.launch()
        return self.wait_for_answer(timeout)

    def launch(self) -> None:
        """The first half of `start`, so that several servers can start side by side."""
        require_free(self._url)
        with _signals_deferred(), self._log.open("ab") as log:
            self._launched = time.monotonic()
            self._process = subprocess.Popen(
                ["env", *self._command],  # which lets the command begin with NAME=value, as in a shell
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | self._environment,
                start_new_session=True,
            )

    def wait_for_answer(self, timeout: float) -> float:
        """The timeout runs from this call, and the seconds returned from the launch."""
        assert self._process is not None
        process, deadline = self._process, time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._ask(left)
            except NO_ANSWER as error:
                if isinstance(error, urllib.error.HTTPError) and error.code < 500:  # waiting will not mend it
                    raise RuntimeError(f"the server refused its first request: {error}") from None
            else:
                return time.monotonic() - self._launched
            if process.poll() is not None:
                raise RuntimeError(f"the server exited with status {process.returncode}")
            time.sleep(_POLL_S)
        raise RuntimeError(f"the server gave no answer in {timeout} s")

    def pids(self) -> list[int]:
        return _living(self._process.pid) if self._process else []

    def _ask(self, timeout: float) -> None:
        self.model = first_model(self._url, {}, timeout)
        complete_one_token(self._url, self.model, timeout)

    def answers(self, timeout: float) -> bool:
        try:
            self._ask(timeout)
        except (*NO_ANSWER, RuntimeError):
            return False
        return True

    def stop(self) -> None:
        """Returns once the whole group is gone and the port is closed."""
        with _signals_deferred():
            process, self._process = self._process, None
            if process is None:
                return

            def gone() -> bool:
                return process.poll() is not None and not _living(process.pid)

            for number, seconds in ((signal.SIGTERM, _GRACE_S), (signal.SIGKILL, _RELEASE_S)):
                if not gone():  # afterwards, the id may be another group's
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, number)
                    _comes_true(gone, seconds)
            if not gone():
                raise InTheWay(f"process group {process.pid} outlived SIGKILL")
            if not _comes_true(lambda: not port_is_open(self._url), _GRACE_S):
                raise InTheWay(f"the server has ended, but something still answers at {self._url}")
