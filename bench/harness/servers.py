"""Starts and stops servers. Each runs in a process group of its own, so that its children are ended with it."""

import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from bench.harness.calls import NO_ANSWER, TIMEOUT_S, complete_one_token, first_model, port_is_open, root

MONOSERVE = (sys.executable, "-m", "monoserve", "serve")
LOOPBACK_ONLY = {"UCX_NET_DEVICES": "lo"}  # keeps KV transfers on this machine
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_S = 0.02
_GRACE_S = 15  # between SIGTERM and SIGKILL
_RELEASE_S = 60  # a killed process can take long to give back a GPU's memory


class InTheWay(Exception):
    """Another server holds the URL, or a server would not end, so no later figure could be trusted."""


def free_ports(count: int) -> list[int]:
    """Returns unused ports below the range of outgoing connections, which could take a restarting server's port."""
    ports: list[int] = []
    with ExitStack() as stack:
        while len(ports) < count:
            with suppress(OSError):
                listener = stack.enter_context(socket.create_server(("127.0.0.1", random.randrange(10000, 16000))))
                ports.append(listener.getsockname()[1])
    return ports


def raise_open_file_limit() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def require_free(url: str) -> None:
    if port_is_open(url):
        raise InTheWay(f"something already answers at {url}")


@contextmanager
def _handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores one
    previous = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Turns SIGTERM and SIGHUP into KeyboardInterrupt. They would otherwise end this process and leave its servers."""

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
    """Returns the group's pids. Signal 0 would also count zombies, which some containers' first process never reaps."""
    pids = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # the process has just ended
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
    """A server command. Its owner must call `stop`, or use `with`, even if `start` fails. It can then start again."""

    def __init__(self, command: list[str], url: str, log: Path, environment: dict[str, str] | None = None) -> None:
        self._command, self.url, self.log, self._environment = command, url, log, environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._launched = 0.0
        self.model = ""  # the name that it serves under, once it has answered

    @classmethod
    def monoserve(cls, port: int, log: Path, *arguments: object, environment: dict[str, str] | None = None) -> Self:
        return cls([*MONOSERVE, *map(str, arguments), "--port", str(port)], f"{root(port)}/v1", log, environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def name(self) -> str:
        return self.log.stem

    @property
    def root(self) -> str:
        return self.url.removesuffix("/v1")

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or 80

    def start(self, timeout: float = TIMEOUT_S) -> float:
        """Returns the seconds from the start of the process to its first answer, or raises RuntimeError."""
        self.launch()
        return self.wait_for_answer(timeout)

    def launch(self) -> None:
        """Starts the process without waiting for it, so that several servers can start side by side."""
        require_free(self.url)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with _signals_deferred(), self.log.open("ab") as log:
            self._launched = time.monotonic()
            self._process = subprocess.Popen(
                ["env", *self._command],  # which lets the command begin with NAME=value, as in a shell
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | self._environment,
                start_new_session=True,
            )

    def wait_for_answer(self, timeout: float = TIMEOUT_S) -> float:
        """Returns the seconds from `launch` to the first answer. The timeout counts from this call."""
        assert self._process is not None
        process, deadline = self._process, time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._ask(left)
            except NO_ANSWER as error:
                if isinstance(error, urllib.error.HTTPError) and error.code < 500:  # waiting will not help
                    raise RuntimeError(f"the server refused its first request: {error}") from None
            else:
                return time.monotonic() - self._launched
            if process.poll() is not None:
                raise RuntimeError(f"the server exited with status {process.returncode}")
            time.sleep(_POLL_S)
        raise RuntimeError(f"the server gave no answer in {timeout} s")

    def pids(self) -> list[int]:
        return _living(self._process.pid) if self._process else []

    def send(self, number: signal.Signals) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def log_tail(self) -> str:
        return f"{self.log} ends with {self.log.read_text(errors='replace')[-1500:]}"

    def _ask(self, timeout: float) -> None:
        self.model = first_model(self.url, {}, timeout)
        complete_one_token(self.url, self.model, timeout)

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
            if not _comes_true(lambda: not port_is_open(self.url), _GRACE_S):
                raise InTheWay(f"the server has ended, but something still answers at {self.url}")


def start_all(servers: list[Server], stack: ExitStack) -> None:
    """Starts the servers side by side, and waits for all. The stack stops them in reverse order."""
    for server in servers:
        stack.enter_context(server).launch()
    for server in servers:
        try:
            server.wait_for_answer()
        except RuntimeError as error:
            raise RuntimeError(f"{error}; {server.log_tail()}") from None


@contextmanager
def temporary_server(port: int, *arguments: object) -> Iterator[Server]:
    """Runs monoserve with a log that is not kept. A RuntimeError ends this program, and prints that log."""
    with tempfile.NamedTemporaryFile("r") as log, Server.monoserve(port, Path(log.name), *arguments) as server:
        try:
            server.start()
            yield server
        except RuntimeError as error:
            sys.exit(f"{log.read()}{error}")
