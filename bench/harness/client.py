"""Sends the lanes of a script over HTTP from one process, times their replies, and checks each reply's usage.

It parses as little of a reply as it can, so that it keeps up with the server.
"""

import asyncio
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from bench.harness.script import Body, assistant, check_usage, prompt_tokens

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_CONTENT = re.compile(rb'"content": ?"((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class Target:
    url: str  # up to and including /v1
    model: str
    vocab_size: int
    headers: dict[str, str] = field(default_factory=dict)
    adapters: tuple[str, ...] = ()  # if there are any, requests name them in turn instead of the model


class Request(NamedTuple):
    """An encoded request, and what its reply must show."""

    data: bytes
    is_chat: bool
    is_streamed: bool
    has_logprobs: bool
    tokens_in: range
    tokens_out: int
    tag: str

    @classmethod
    def of(cls, body: Body, tag: str = "") -> "Request":
        is_streamed = body.get("stream", True)
        data = json.dumps(body | _STREAMED if is_streamed else body).encode()
        return cls(
            data, "messages" in body, is_streamed, "logprobs" in body, prompt_tokens(body), body["max_tokens"], tag
        )


class Queue(NamedTuple):
    """A lane that is ready to be sent. Only a chat's turns are left to encode, since they hold the earlier replies."""

    requests: list[Request]
    turns: list[Body]
    streams: int
    start_s: float


class Timing(NamedTuple):
    """One request. Its times are on the monotonic clock, which all processes of a machine share."""

    sent: float
    chunks: list[float]  # a reply that is not streamed has one
    ended: float
    tokens_in: int
    tokens_out: int
    tag: str


async def send_all(target: Target, queues: list[Queue]) -> list[Timing]:
    timings: list[Timing] = []
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()  # the caller keeps the deadline
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:

        async def stream(queue: Queue, unsent: Iterator[Request]) -> None:
            await asyncio.sleep(queue.start_s)
            for request in unsent:
                timings.append((await complete(session, target, request))[0])
            history: list[Body] = []
            for turn in queue.turns:
                history += turn["messages"]
                timing, reply = await complete(session, target, Request.of(turn | {"messages": history}))
                timings.append(timing)
                history.append(assistant(json.loads(b'"%b"' % b"".join(_CONTENT.findall(reply)))))

        lanes = [(queue, iter(queue.requests)) for queue in queues]
        await asyncio.gather(*(stream(queue, unsent) for queue, unsent in lanes for _ in range(queue.streams)))
    return timings


async def complete(session: aiohttp.ClientSession, target: Target, request: Request) -> tuple[Timing, bytearray]:
    """Sends one request, and returns its times and its reply. Raises RuntimeError unless that is what was asked for."""
    route, mark = ("chat/completions", b'"delta"') if request.is_chat else ("completions", b'"text"')
    headers = {"Content-Type": "application/json"} | target.headers
    sent, chunks, reply = time.monotonic(), list[float](), bytearray()
    async with session.post(f"{target.url}/{route}", data=request.data, headers=headers) as response:
        if response.status != 200:
            hint = f"; prompt ids go up to --vocab-size, now {target.vocab_size}" if response.status == 400 else ""
            raise RuntimeError(f"the server answered {response.status}: {await response.text()}{hint}")
        async for data in response.content.iter_any():
            reply += data
            if request.is_streamed and mark in (data if chunks else reply):
                chunks.append(time.monotonic())
    ended = time.monotonic()
    if request.is_streamed and (not chunks or reply.count(b"data:") < 2):
        raise RuntimeError(f"asked for a stream of text, but got {bytes(reply[:300])!r}")
    if request.has_logprobs and b'"token_logprobs"' not in reply:
        raise RuntimeError(f"asked for logprobs, but got {bytes(reply[:300])!r}")
    usage = _usage(reply)
    tokens_in, tokens_out = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
    check_usage(request.tokens_in, request.tokens_out, tokens_in, tokens_out)
    return Timing(sent, chunks or [ended], ended, tokens_in, tokens_out, request.tag), reply


def _usage(reply: bytearray) -> dict[str, Any]:
    _, found, rest = reply.rpartition(b'"usage":')
    if not found or not (usage := json.JSONDecoder().raw_decode(rest.decode().lstrip())[0]):
        raise RuntimeError(f"asked for usage, but the reply ended with {bytes(reply[-300:])!r}")
    return dict(usage)
