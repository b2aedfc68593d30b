"""One process's share of a workload: closed-loop streams of /v1/completions, timed as they are read."""

import asyncio
import json
import random
import signal
import time
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import aiohttp

FIRST_PROMPT_ID = 256  # special tokens often lie below


@dataclass(frozen=True)
class Workload:
    streams: int
    tokens_in: int
    tokens_out: int
    requests: int
    sampling: dict[str, Any] = field(default_factory=dict)  # request fields; greedy without any
    probe_health: bool = False


@dataclass(frozen=True)
class Target:
    url: str  # up to and including /v1
    model: str
    headers: dict[str, str]
    vocab_size: int
    adapters: tuple[str, ...] = ()  # if any, requests name these in turn instead of the model


class Timing(NamedTuple):
    """On the monotonic clock, which all processes of a machine share."""

    sent: float
    chunks: list[float]
    ended: float

    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunks)]


class Share(NamedTuple):
    timings: list[Timing]
    cpu_seconds: float


def _bodies(target: Target, workload: Workload) -> list[bytes]:
    common: dict[str, Any] = {"max_tokens": workload.tokens_out, "temperature": 0, "ignore_eos": True}
    common |= {"stream": True, "stream_options": {"include_usage": True}, **workload.sampling}
    ids, rng = range(FIRST_PROMPT_ID, target.vocab_size), random.Random()
    prompts = (rng.choices(ids, k=workload.tokens_in) for _ in range(workload.requests))
    models = cycle(target.adapters or [target.model])
    return [json.dumps(common | {"model": next(models), "prompt": prompt}).encode() for prompt in prompts]


async def _complete(session: aiohttp.ClientSession, target: Target, body: bytes, workload: Workload) -> Timing:
    sent, chunks, received = time.monotonic(), list[float](), bytearray()
    async with session.post(f"{target.url}/completions", data=body) as response:
        if response.status != 200:
            hint = f"; prompt ids go up to --vocab-size, now {target.vocab_size}" if response.status == 400 else ""
            raise RuntimeError(f"the server answered {response.status}: {await response.text()}{hint}")
        async for data in response.content.iter_any():
            received += data
            if b'"text"' in (data if chunks else received):
                chunks.append(time.monotonic())
    ended = time.monotonic()
    if not chunks or received.count(b"data:") < 2:
        raise RuntimeError(f"asked for a stream of text, but got {bytes(received[:300])!r}")
    last_event = json.loads(received.rsplit(b"data:", 2)[-2])  # only this one is parsed, to keep the client light
    usage = last_event.get("usage") or {}
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (workload.tokens_in, workload.tokens_out):
        asked = f"{workload.tokens_in} tokens in and {workload.tokens_out} out"
        raise RuntimeError(f"asked for {asked}, but the stream ended with {last_event}")
    return Timing(sent, chunks, ended)


async def _send_all(target: Target, workload: Workload, bodies: list[bytes]) -> list[Timing]:
    unsent = iter(bodies)
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()  # the parent keeps the deadline
    headers = {"Content-Type": "application/json"} | target.headers
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:

        async def stream() -> list[Timing]:
            return [await _complete(session, target, body, workload) for body in unsent]

        parts = await asyncio.gather(*(stream() for _ in range(workload.streams)))
    return [timing for part in parts for timing in part]


def run_share(target: Target, workload: Workload, parent: Connection) -> None:
    """Says when it is ready, and starts on the parent's word. Sends back a Share, or what went wrong as text."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process
    bodies = _bodies(target, workload)
    parent.send(None)
    parent.recv()
    cpu = time.process_time()
    try:
        timings = asyncio.run(_send_all(target, workload, bodies))
    except RuntimeError as error:
        parent.send(str(error))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        parent.send(f"{type(error).__name__}: {error}")
    else:
        parent.send(Share(timings, time.process_time() - cpu))
