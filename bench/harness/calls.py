"""Single, blocking requests to a server. Like the load's streams, they ignore any proxy in the environment."""

import http.client
import json
import re
import socket
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from bench.harness.script import Body

DEFAULT_PORT = 8000
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}/v1"
TIMEOUT_S = 600  # for a request, a run or a start
NO_ANSWER = (OSError, http.client.HTTPException)

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def root(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def fetch(url: str, body: Body | None, headers: dict[str, str], timeout: float) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"} | headers)
    with _OPENER.open(request, timeout=timeout) as response:
        return bytes(response.read())


def call(url: str, body: Body | None, headers: dict[str, str], timeout: float) -> Any:
    return json.loads(fetch(url, body, headers, timeout))


def post(port: int, path: str, body: Body | None = None) -> Any:
    return call(root(port) + path, body or {}, {}, TIMEOUT_S)


def first_token_ms(port: int, body: Body) -> float:
    """Streams a completion to its end, and returns the time to its first event."""
    data = json.dumps(body | {"stream": True})
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        started = time.perf_counter()
        connection.request("POST", "/v1/completions", data)
        with connection.getresponse() as response:
            event = response.readline()
            seconds = time.perf_counter() - started
            if b'"text"' not in event or not response.read().endswith(b"[DONE]\n\n"):
                raise RuntimeError(f"the server answered {event!r}")
    return round(1e3 * seconds, 2)


def parse_metrics(text: str) -> dict[str, float]:
    """Returns each metric's sum over its labels, by its name without `vllm:`."""
    sums = defaultdict[str, float](float)
    for name, value in re.findall(r"^(?:vllm:)?(\w+).* (\S+)$", text, re.MULTILINE):
        sums[name] += float(value)
    return dict(sums)


def read_metric(port: int, name: str) -> float:
    return parse_metrics(fetch(f"{root(port)}/metrics", None, {}, 60).decode())[name]


def first_model(url: str, headers: dict[str, str], timeout: float = 60) -> str:
    try:
        return str(call(f"{url}/models", None, headers, timeout)["data"][0]["id"])
    except (LookupError, TypeError, ValueError):
        raise RuntimeError(f"{url}/models lists no model") from None


def complete_one_token(url: str, model: str, timeout: float) -> None:
    try:
        call(f"{url}/completions", {"model": model, "prompt": "Hello", "max_tokens": 1}, {}, timeout)["choices"][0]
    except (LookupError, TypeError, ValueError):
        raise RuntimeError(f"{url}/completions answered without a completion") from None


def port_is_open(url: str) -> bool:
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or 80), timeout=2).close()
    except TimeoutError:  # a listener whose queue is full
        return True
    except OSError:
        return False
    return True


class HealthProbe:
    """Times /health over one kept-alive connection, and stops at the first failure."""

    def __init__(self, url: str, timeout: float) -> None:
        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._connection = kind(parts.netloc, timeout=timeout)
        self._path = parts.path.removesuffix("/v1") + "/health"
        self.seconds: list[float] = []
        self.failure: str | None = None

    def ask(self) -> None:
        if self.failure:
            return
        sent = time.monotonic()
        try:
            self._connection.request("GET", self._path)
            response = self._connection.getresponse()
            response.read()
        except NO_ANSWER as error:
            self.failure = repr(error)
            return
        self.seconds.append(time.monotonic() - sent)
        if response.status != 200:
            self.failure = f"status {response.status}"

    def close(self) -> None:
        self._connection.close()


def time_health(port: int, pause_s: float, is_over: Callable[[], bool], timeout: float) -> list[float]:
    """Asks for /health until `is_over()`, with a pause after each answer. Returns the seconds that each one took."""
    with closing(HealthProbe(root(port), timeout)) as probe:
        while not is_over():
            probe.ask()
            time.sleep(pause_s)
    if probe.failure:
        raise RuntimeError(f"/health failed: {probe.failure}")
    return probe.seconds
