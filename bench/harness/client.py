"""Sends the lanes of a script over HTTP from one process, times their replies, and checks each reply's usage.

It parses as little of a reply as it can, so that it keeps up with the server.
"""

import asyncio
import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from bench.harness.script import Body, assistant, check_usage, prompt_tokens

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
# The names of all APIs. Anthropic's counts the cached tokens apart.
_COUNTS_IN = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
_COUNTS_OUT = ("completion_tokens", "output_tokens")
_CONTENT = re.compile(rb'"content": ?"((?:[^"\\]|\\.)*)"')
# A server may send a chat's role before the model has run, so that chunk is not the first token.
_CHAT_TOKEN = re.compile(rb'"(?:content|reasoning|reasoning_content|finish_reason)": ?"[^"]|"tool_calls": ?\[\{')


class Request(NamedTuple):
    """An encoded request, and what its reply must show."""

    data: bytes
    route: str  # under /v1
    is_streamed: bool
    has_logprobs: bool
    tokens_in: range
    tokens_out: int
    tag: str

    @staticmethod
    def encode(body: Body) -> bytes:
        return json.dumps(body | _STREAMED if body.get("stream", True) else body).encode()

    @classmethod
    def of(cls, body: Body, tag: str = "") -> "Request":
        data, is_streamed = cls.encode(body), body.get("stream", True)
        route = "chat/completions" if "messages" in body else "completions"
        return cls(data, route, is_streamed, "logprobs" in body, prompt_tokens(body), body["max_tokens"], tag)


@dataclass(frozen=True)
class Target:
    url: str  # up to and including /v1
    model: str
    vocab_size: int
    headers: dict[str, str] = field(default_factory=dict)
    adapters: tuple[str, ...] = ()  # if there are any, requests name them in turn instead of the model
    spell: Callable[[Body, str], Request] = Request.of  # encodes a completion, perhaps as another API's request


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
    route, mark = request.route, b'"text"' if request.route == "completions" else b'"delta"'
    headers = {"Content-Type": "application/json"} | target.headers
    sent, chunks, reply = time.monotonic(), list[float](), bytearray()
    async with session.post(f"{target.url}/{route}", data=request.data, headers=headers) as response:
        if response.status != 200:
            hint = f"; prompt ids go up to --vocab-size, now {target.vocab_size}" if response.status == 400 else ""
            raise RuntimeError(f"the server answered {response.status}: {await response.text()}{hint}")
        async for data in response.content.iter_any():
            reply += data
            has_begun = chunks or route != "chat/completions" or _CHAT_TOKEN.search(reply)
            if request.is_streamed and has_begun and mark in (data if chunks else reply):
                chunks.append(time.monotonic())
    ended = time.monotonic()
    if request.is_streamed and (not chunks or reply.count(b"data:") < 2):
        raise RuntimeError(f"asked for a stream of text, but got {bytes(reply[:300])!r}")
    if request.has_logprobs and b'"token_logprobs"' not in reply:
        raise RuntimeError(f"asked for logprobs, but got {bytes(reply[:300])!r}")
    usage = _usage(reply)
    tokens_in, tokens_out = (sum(usage.get(name, 0) for name in names) for names in (_COUNTS_IN, _COUNTS_OUT))
    check_usage(request.tokens_in, request.tokens_out, tokens_in, tokens_out)
    return Timing(sent, chunks or [ended], ended, tokens_in, tokens_out, request.tag), reply


def _usage(reply: bytearray) -> dict[str, Any]:
    _, found, rest = reply.rpartition(b'"usage":')
    if not found or not (usage := json.JSONDecoder().raw_decode(rest.decode().lstrip())[0]):
        raise RuntimeError(f"asked for usage, but the reply ended with {bytes(reply[-300:])!r}")
    return dict(usage)
