"""Closed-loop load on any server's streamed /v1/completions. Prints a line of JSON for each workload.

Requests are greedy and ignore EOS. Prompts are fresh random token ids, so no prefix cache helps, and each reply's usage
is checked against what was asked. Each workload follows an untimed round of one short request for each stream.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from threading import Barrier
from typing import Any, NamedTuple

import aiohttp


@dataclass(frozen=True)
class Workload:
    streams: int
    tokens_in: int
    tokens_out: int
    requests: int


WORKLOADS = {
    "latency": Workload(1, 128, 256, 4),
    "chat": Workload(64, 1024, 256, 256),
    "throughput": Workload(256, 128, 256, 1024),
    "prefill": Workload(8, 4096, 1, 48),
}


@dataclass(frozen=True)
class Target:
    url: str  # up to and including /v1
    model: str
    headers: dict[str, str]
    vocab_size: int


class Timing(NamedTuple):
    """On the monotonic clock, which all processes of a machine share."""

    sent: float
    first: float
    ended: float


async def _complete(session: aiohttp.ClientSession, target: Target, body: bytes, workload: Workload) -> Timing:
    sent, first, received = time.monotonic(), 0.0, bytearray()
    async with session.post(f"{target.url}/completions", data=body) as response:
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {await response.text()}")
        async for data in response.content.iter_any():
            received += data
            if not first and b'"text"' in received:
                first = time.monotonic()
    ended = time.monotonic()
    last_event = json.loads(received.rsplit(b"data:", 2)[-2])  # only this one is parsed, to keep the client light
    usage = last_event.get("usage") or {}
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (workload.tokens_in, workload.tokens_out):
        raise RuntimeError(f"asked for {workload}, but the stream ended with {last_event}")
    return Timing(sent, first, ended)


def _client(target: Target, workload: Workload, barrier: Barrier) -> tuple[list[Timing], float]:
    """One process's share. Returns its timings, and the CPU seconds that it used."""
    common = {"model": target.model, "max_tokens": workload.tokens_out, "temperature": 0, "ignore_eos": True}
    common |= {"stream": True, "stream_options": {"include_usage": True}}
    ids, rng = range(256, target.vocab_size), random.Random()
    prompts = (rng.choices(ids, k=workload.tokens_in) for _ in range(workload.requests))
    bodies = iter([json.dumps(common | {"prompt": prompt}).encode() for prompt in prompts])

    async def stream(session: aiohttp.ClientSession) -> list[Timing]:
        return [await _complete(session, target, body, workload) for body in bodies]

    async def run() -> list[list[Timing]]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=600)
        async with aiohttp.ClientSession(connector=connector, headers=target.headers, timeout=timeout) as session:
            return await asyncio.gather(*(stream(session) for _ in range(workload.streams)))

    barrier.wait()
    cpu = time.process_time()
    return [timing for part in asyncio.run(run()) for timing in part], time.process_time() - cpu


def measure(target: Target, workload: Workload) -> dict[str, Any]:
    processes = 4 if workload.streams >= 64 else 1  # one process cannot read that many streams as fast as they come
    share = replace(workload, streams=workload.streams // processes, requests=workload.requests // processes)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        barrier = manager.Barrier(processes)
        parts = [job.result() for job in [pool.submit(_client, target, share, barrier) for _ in range(processes)]]
    timings = [timing for part, _ in parts for timing in part]
    seconds = max(t.ended for t in timings) - min(t.sent for t in timings)
    decoding = statistics.median(t.ended - t.first for t in timings)
    return {
        "seconds": round(seconds, 2),
        "output_tokens_per_s": round(len(timings) * workload.tokens_out / seconds),
        "input_tokens_per_s": round(len(timings) * workload.tokens_in / seconds),
        "first_token_ms": round(1e3 * statistics.median(t.first - t.sent for t in timings), 1),
        "per_token_ms": round(1e3 * decoding / (workload.tokens_out - 1), 3) if workload.tokens_out > 1 else None,
        "client_cpu": round(max(cpu for _, cpu in parts) / seconds, 2),  # near 1, the client is what was measured
    }


def first_model(url: str, headers: dict[str, str]) -> str:
    with urllib.request.urlopen(urllib.request.Request(f"{url}/models", headers=headers), timeout=60) as response:
        return str(json.load(response)["data"][0]["id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)} (all)")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--api-key")
    parser.add_argument("--vocab-size", type=int, default=150000, help="prompt ids stay below this (%(default)s)")
    parser.add_argument("--repeat", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    )
    try:
        target = Target(args.url, args.model or first_model(args.url, headers), headers, args.vocab_size)
        for name in args.workloads:
            workload = WORKLOADS[name]
            measure(target, replace(workload, tokens_out=min(workload.tokens_out, 16), requests=workload.streams))
            for _ in range(args.repeat):
                print(json.dumps({"workload": name} | measure(target, workload)), flush=True)
    except (OSError, RuntimeError) as error:
        sys.exit(f"{args.url}: {error}")


if __name__ == "__main__":
    main()
