"""Shows whether one heavy request holds up the others, on a server that it starts. Prints lines of JSON.

Each kind of request gets a line with its status and time, the slowest /health and the longest gap in a stream.
The first line has the same figures with no heavy request. Other flags go to the server.
"""

import argparse
import http.client
import itertools
import json
import random
import string
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from bench.harness.arguments import positive
from bench.harness.calls import DEFAULT_PORT, TIMEOUT_S, time_health
from bench.harness.readings import p99_ms, show
from bench.harness.servers import temporary_server

Json = dict[str, Any]

_PAUSE_S = 0.005  # between two health checks
_QUIET_S = 2
_AFTERWARDS_S = 0.3  # a request's memory is freed after its reply
_STREAM = {"prompt": "Hello", "max_tokens": 512, "ignore_eos": True, "stream": True}
_CHAT = "/v1/chat/completions"


def words(count: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=random.randint(2, 9))) for _ in range(count)]


def heavy_schema() -> Json:
    """Returns a chat request with a schema of 6,000 alternatives. Each is new, so that no cache has it."""
    kinds = [{"kind": {"const": f"{name}{number}"}} for number, name in enumerate(words(6000))]
    schema = {"oneOf": [{"type": "object", "properties": kind, "required": ["kind"]} for kind in kinds]}
    form = {"type": "json_schema", "json_schema": {"name": "heavy", "schema": schema}}
    return {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "response_format": form}


def cases(size: int) -> dict[str, tuple[str, Callable[[], Json]]]:
    """Returns each case's path and body. Prompts of `size` bytes are truncated, so that prefill takes no time."""
    text = " ".join(random.choices(words(5000), k=size // 6))[:size]
    tokens = random.choices(range(257, 357), k=size // 5)
    messages = [
        {"role": role, "content": text[start : start + 64]}
        for role, start in zip(itertools.cycle(["user", "assistant"]), range(0, size * 64 // 100, 64))
    ]
    cut = {"max_tokens": 1, "truncate_prompt_tokens": 8}
    return {
        "text": ("/v1/completions", lambda: cut | {"prompt": text}),
        "text, too long": ("/v1/completions", lambda: {"prompt": text}),
        "text, echoed": ("/v1/completions", lambda: cut | {"prompt": text, "echo": True}),
        "token ids": ("/v1/completions", lambda: cut | {"prompt": tokens}),
        "one message": (_CHAT, lambda: cut | {"messages": [{"role": "user", "content": text}]}),
        "many messages": (_CHAT, lambda: cut | {"messages": messages}),
        "tokenize": ("/tokenize", lambda: {"prompt": text}),
        "tokenize, spelled": ("/tokenize", lambda: {"prompt": text, "return_token_strs": True}),
        "detokenize": ("/detokenize", lambda: {"tokens": tokens}),
        "render": ("/v1/completions/render", lambda: {"prompt": text}),
        "heavy schema": (_CHAT, heavy_schema),
    }


@contextmanager
def post(port: int, path: str, data: bytes) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)) as connection:
        connection.request("POST", path, data, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def send(port: int, path: str, data: bytes) -> int:
    """Returns the status. Parsing the reply would hold up this process's own probes."""
    with post(port, path, data) as response:
        response.read()
        return response.status


def stream_gaps(port: int, body: Json, begun: threading.Event, done: threading.Event) -> list[float]:
    """Returns the gaps between chunks. When a stream ends another starts, and the wait for it counts as a gap."""
    times = []
    try:
        while True:
            with post(port, "/v1/completions", json.dumps(body).encode()) as response:
                if response.status != 200:
                    raise RuntimeError(f"the stream was refused: {response.read().decode()}")
                while response.read1():
                    times.append(time.monotonic())
                    if done.is_set():
                        return [later - earlier for earlier, later in itertools.pairwise(times)]
                    begun.set()
    finally:
        begun.set()


def watch(port: int, work: Callable[[], int | None], stream: Json | None = None) -> Json:
    """Times /health and a stream while `work` runs. The fields in `stream` replace those of the stream's request."""
    begun, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        try:
            gaps = pool.submit(stream_gaps, port, _STREAM | (stream or {}), begun, done)
            begun.wait()
            health = pool.submit(time_health, port, _PAUSE_S, done.is_set, TIMEOUT_S)
            started = time.monotonic()
            status = work()
            seconds = time.monotonic() - started
            time.sleep(_AFTERWARDS_S)
        finally:
            done.set()
    worst = {"worst_health_ms": max(health.result()), "worst_gap_ms": max(gaps.result())}
    figures = {"status": status, "seconds": round(seconds, 2), "health_p99_ms": p99_ms(health.result())}
    return figures | {name: round(s * 1000, 1) for name, s in worst.items()}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.allow_abbrev = False  # a server's flag must not be taken for one of these
    parser.add_argument("model", help="a Hugging Face name or a folder")
    parser.add_argument("--bytes", type=positive, default=5_000_000, help="of each prompt (%(default)s)")
    parser.add_argument("--port", type=positive, default=DEFAULT_PORT)
    parser.add_argument("--repeat", type=positive, default=1, help="runs of each case (%(default)s)")
    parser.add_argument("--only", action="append", metavar="CASE", help="a case to run (default: all)")
    args, flags = parser.parse_known_args(arguments)
    known, port = cases(args.bytes), args.port
    if set(args.only or []) - known.keys():
        parser.error(f"the cases are: {'; '.join(known)}")
    with temporary_server(port, args.model, *flags):
        show("nothing", **watch(port, partial(time.sleep, _QUIET_S)))
        for name in args.only or known:
            path, make_body = known[name]
            for _ in range(args.repeat):
                data = json.dumps(make_body()).encode()
                show(name, mb=round(len(data) / 1e6, 1), **watch(port, partial(send, port, path, data)))
