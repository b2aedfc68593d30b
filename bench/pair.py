"""Times a prefill and a decode server on one GPU, against one server alone. Prints lines of JSON.

Memory is as the driver counts it for the whole card, so nothing else may be using that.
"""

import argparse
import http.client
import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.arguments import positive
from bench.client import FIRST_PROMPT_ID
from bench.probes import call, read_metric
from bench.readings import show, spread, timed_ms, used_mb
from bench.server import Server, signals_as_interrupts

_ALONE, _PREFILL, _DECODE = 8000, 8100, 8200
_WARM_UPS = 3
_READ_METRICS = ("bytes_transferred", "xfer_time_seconds", "post_time_seconds", "num_descriptors")
_FIRST_LEG = {"max_tokens": 1, "min_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}

Body = dict[str, Any]


def root(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def post(port: int, path: str, body: Body | None = None) -> Any:
    return call(root(port) + path, body or {}, {}, 600)


def first_token_ms(port: int, body: Body) -> float:
    data, connection = json.dumps(body | {"stream": True}), http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    started = time.perf_counter()
    connection.request("POST", "/v1/completions", data)
    with connection.getresponse() as response:
        event = response.readline()
        seconds = time.perf_counter() - started
        if b'"text"' not in event or not response.read().endswith(b"[DONE]\n\n"):
            raise RuntimeError(f"the server answered {event!r}")
    return round(1e3 * seconds, 2)


def two_legs_ms(body: Body) -> float:
    """As a router does it, less the router's own time."""
    started = time.perf_counter()
    reply = post(_PREFILL, "/v1/completions", body | _FIRST_LEG)
    first_leg_ms = 1e3 * (time.perf_counter() - started)
    return round(first_leg_ms + first_token_ms(_DECODE, body | {"kv_transfer_params": reply["kv_transfer_params"]}), 2)


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._ids = range(FIRST_PROMPT_ID, json.loads((args.checkpoint / "config.json").read_text())["vocab_size"])

    def body(self, length: int | None = None) -> Body:
        prompt = random.choices(self._ids, k=length or self._args.tokens)
        return {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}

    @contextmanager
    def server(self, name: str, port: int, *flags: str) -> Iterator[None]:
        command = [sys.executable, "-m", "monoserve", "serve", str(self._args.checkpoint), "--port", str(port), *flags]
        command += ["--gpu-memory-utilization", "0.3"]
        server = Server(command, f"{root(port)}/v1", self._args.results / f"{name}.log", {"UCX_NET_DEVICES": "lo"})
        try:
            show("start", server=name, seconds=round(server.start(600), 1))
            yield
        finally:
            server.stop()

    def through(self, name: str, send: Callable[[Body], float], **fields: Any) -> None:
        """Takes turns with the one server, since a card slows by a few percent as it warms up."""
        rows = []
        for _ in range(_WARM_UPS + self._args.requests):
            alone_ms = first_token_ms(_ALONE, self.body() | fields)
            before, ms = _read_sums(), send(self.body() | fields)
            size, seconds, post_s, descriptors = (now - then for now, then in zip(_read_sums(), before, strict=True))
            if not size:
                raise RuntimeError("no KV was read; the decode server's log says why")
            row = {"one_server_ms": alone_ms, "first_token_ms": ms, "over_ms": ms - alone_ms, "read_mb": size / 1e6}
            row |= {"read_ms": 1e3 * seconds, "post_ms": 1e3 * post_s, "read_gb_per_s": size / seconds / 1e9}
            rows.append(row | {"descriptors": descriptors})
        show(name, **{key: spread([round(row[key], 2) for row in rows[_WARM_UPS:]]) for key in rows[0]})

    def scatter(self) -> None:
        """Short requests side by side leave the free blocks of both pools in no order."""
        bodies = [self.body(random.randrange(self._args.tokens // 14, self._args.tokens // 6)) for _ in range(400)]
        with ThreadPoolExecutor(32) as threads:
            list(threads.map(lambda body: post(_DECODE, "/v1/completions", body), bodies))

    def idle(self) -> None:
        def cpu_seconds() -> list[float]:
            return [read_metric(root(port), "process_cpu_seconds_total") for port in (_PREFILL, _DECODE)]

        before = cpu_seconds()
        time.sleep(seconds := self._args.idle_seconds)
        shares = [round(100 * (now - then) / seconds, 2) for now, then in zip(cpu_seconds(), before, strict=True)]
        show("idle", prefill_percent_of_a_core=shares[0], decode_percent_of_a_core=shares[1])

    def sleep(self, name: str, port: int, others_mb: float) -> None:
        awake_mb, sleep_ms = used_mb(), timed_ms(lambda: post(port, "/sleep?level=1"))
        asleep_mb, wake_ms = used_mb(), timed_ms(lambda: post(port, "/wake_up"))
        before, next_ms = _read_sums()[0], first_token_ms(_DECODE, self.body())
        memory = {"awake_mb": round(awake_mb - others_mb), "asleep_mb": round(asleep_mb - others_mb)}
        after = {"next_first_token_ms": next_ms, "read_mb": round((_read_sums()[0] - before) / 1e6)}
        show("level 1", server=name, **memory, sleep_ms=sleep_ms, wake_ms=wake_ms, **after)


def _read_sums() -> list[float]:
    return [read_metric(root(_DECODE), f"vllm:nixl_{name}_sum") for name in _READ_METRICS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder, as bench.checkpoint writes")
    parser.add_argument("results", type=Path, help="a folder for the servers' logs")
    parser.add_argument("--tokens", type=positive, default=4096, help="in a prompt")
    parser.add_argument("--requests", type=positive, default=20)
    parser.add_argument("--idle-seconds", type=positive, default=10)
    args = parser.parse_args()
    if not (args.checkpoint / "config.json").exists():
        parser.error(f"{args.checkpoint} holds no checkpoint")
    args.results.mkdir(parents=True, exist_ok=True)
    bench = Bench(args)
    with (
        signals_as_interrupts(),
        bench.server("alone", _ALONE),
        bench.server("decode", _DECODE, "--prefill-peer", root(_PREFILL)),
    ):
        others_mb = used_mb()
        with bench.server("prefill", _PREFILL, "--kv-role", "producer"):
            bench.through("no proxy", lambda body: first_token_ms(_DECODE, body))
            bench.through("two legs", two_legs_ms)
            bench.through("two legs, with logprobs", two_legs_ms, logprobs=0)
            bench.scatter()
            bench.through("no proxy, scattered blocks", lambda body: first_token_ms(_DECODE, body))
            bench.idle()
            for _ in range(2):
                bench.sleep("prefill", _PREFILL, others_mb)
        time.sleep(1)
        show("prefill server gone", left_mb=round(used_mb() - others_mb))


if __name__ == "__main__":
    main()
