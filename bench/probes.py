"""Single, blocking requests to a server. None goes through a proxy, as the streams do not."""

import http.client
import json
import socket
import time
import urllib.request
from typing import Any
from urllib.parse import urlsplit

DEFAULT_URL = "http://127.0.0.1:8000/v1"
NO_ANSWER = (OSError, http.client.HTTPException)

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url: str, body: dict[str, Any] | None, headers: dict[str, str], timeout: float) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"} | headers)
    with _OPENER.open(request, timeout=timeout) as response:
        return bytes(response.read())


def call(url: str, body: dict[str, Any] | None, headers: dict[str, str], timeout: float) -> Any:
    return json.loads(fetch(url, body, headers, timeout))


def read_metric(root: str, name: str) -> float:
    """One that has a single series."""
    with _OPENER.open(f"{root}/metrics", timeout=60) as response:
        return next(float(line.split()[-1]) for line in response.read().decode().splitlines() if line.startswith(name))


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
    """Times /health over one kept-alive connection, and gives up at the first failure."""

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
