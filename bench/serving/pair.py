"""Times a prefill and a decode server on one GPU, against one server alone. Prints lines of JSON.

Memory is as the driver counts it for the whole card, so nothing else may use the card.
"""

import argparse
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench.harness.arguments import add_folders, positive
from bench.harness.calls import first_token_ms, post, read_metric, root
from bench.harness.readings import show, spread, timed_ms, used_mb
from bench.harness.script import Body
from bench.harness.turns import CheckpointBench

_ALONE, _PREFILL, _DECODE = 8000, 8100, 8200
_WARM_UPS = 3
_READ_METRICS = ("bytes_transferred", "xfer_time_seconds", "post_time_seconds", "num_descriptors")
_PREFILL_FIELDS = {"max_tokens": 1, "min_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


def routed_ms(body: Body) -> float:
    """Sends the prefill request and then the decode request, as a router does. Returns the time to the first token."""
    started = time.perf_counter()
    reply = post(_PREFILL, "/v1/completions", body | _PREFILL_FIELDS)
    prefill_ms = 1e3 * (time.perf_counter() - started)
    return round(prefill_ms + first_token_ms(_DECODE, body | {"kv_transfer_params": reply["kv_transfer_params"]}), 2)


class Bench(CheckpointBench):
    common_flags = ("--gpu-memory-utilization", "0.3")

    def long_body(self) -> Body:
        return self.body(self.args.tokens)

    def through(self, name: str, send: Callable[[Body], float], **fields: Any) -> None:
        """Times `send` in turns with the single server, since a card slows by a few percent as it warms up."""
        rows = []
        for _ in range(_WARM_UPS + self.args.requests):
            alone_ms = first_token_ms(_ALONE, self.long_body() | fields)
            before, ms = _read_sums(), send(self.long_body() | fields)
            size, seconds, post_s, descriptors = (now - then for now, then in zip(_read_sums(), before, strict=True))
            if not size:
                raise RuntimeError("no KV was read; the decode server's log says why")
            row = {"one_server_ms": alone_ms, "first_token_ms": ms, "over_ms": ms - alone_ms, "read_mb": size / 1e6}
            row |= {"read_ms": 1e3 * seconds, "post_ms": 1e3 * post_s, "read_gb_per_s": size / seconds / 1e9}
            rows.append(row | {"descriptors": descriptors})
        show(name, **{key: spread([round(row[key], 2) for row in rows[_WARM_UPS:]]) for key in rows[0]})

    def scatter(self) -> None:
        """Runs short requests side by side, which shuffles the free pages of both pools."""
        bodies = [self.body(random.randrange(self.args.tokens // 14, self.args.tokens // 6)) for _ in range(400)]
        with ThreadPoolExecutor(32) as threads:
            list(threads.map(lambda body: post(_DECODE, "/v1/completions", body), bodies))

    def idle(self) -> None:
        def cpu_seconds() -> list[float]:
            return [read_metric(port, "process_cpu_seconds_total") for port in (_PREFILL, _DECODE)]

        before = cpu_seconds()
        time.sleep(seconds := self.args.idle_seconds)
        shares = [round(100 * (now - then) / seconds, 2) for now, then in zip(cpu_seconds(), before, strict=True)]
        show("idle", prefill_percent_of_a_core=shares[0], decode_percent_of_a_core=shares[1])

    def sleep(self, name: str, port: int, others_mb: float) -> None:
        awake_mb, sleep_ms = used_mb(), timed_ms(lambda: post(port, "/sleep?level=1"))
        asleep_mb, wake_ms = used_mb(), timed_ms(lambda: post(port, "/wake_up"))
        before, next_ms = _read_sums()[0], first_token_ms(_DECODE, self.long_body())
        memory = {"awake_mb": round(awake_mb - others_mb), "asleep_mb": round(asleep_mb - others_mb)}
        after = {"next_first_token_ms": next_ms, "read_mb": round((_read_sums()[0] - before) / 1e6)}
        show("level 1", server=name, **memory, sleep_ms=sleep_ms, wake_ms=wake_ms, **after)


def _read_sums() -> list[float]:
    return [read_metric(_DECODE, f"nixl_{name}_sum") for name in _READ_METRICS]


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add_folders(parser)
    parser.add_argument("--tokens", type=positive, default=4096, help="in a prompt")
    parser.add_argument("--requests", type=positive, default=20)
    parser.add_argument("--idle-seconds", type=positive, default=10)
    bench = Bench(parser.parse_args(arguments))
    with (
        bench.server("alone", _ALONE),
        bench.server("decode", _DECODE, "--prefill-peer", root(_PREFILL)),
    ):
        others_mb = used_mb()
        with bench.server("prefill", _PREFILL, "--kv-role", "producer"):
            bench.through("no proxy", lambda body: first_token_ms(_DECODE, body))
            bench.through("routed", routed_ms)
            bench.through("routed, with logprobs", routed_ms, logprobs=0)
            bench.scatter()
            bench.through("no proxy, scattered pages", lambda body: first_token_ms(_DECODE, body))
            bench.idle()
            for _ in range(2):
                bench.sleep("prefill", _PREFILL, others_mb)
        time.sleep(1)
        show("prefill server gone", left_mb=round(used_mb() - others_mb))
