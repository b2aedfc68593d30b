"""Sends a batch's requests through the server's own application, so that each route behaves as it does when served."""

import asyncio
import resource
import socket
import uuid
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from io import BytesIO
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.client_proto import ResponseHandler

from monoserve.api.access import Access
from monoserve.api.app import make_app
from monoserve.api.server import make_runner
from monoserve.api.service import Service
from monoserve.commands.batch.lines import Line
from monoserve.commands.batch.provenance import digest
from monoserve.commands.batch.results import Response, Results

_BUSY = 503
_SUCCESSES_PER_WIDENING = 4
# Retry delays for a request that runs alone, which is refused only while the server cleans up after earlier requests.
_PAUSES_S = (0.01, 0.1, 0.5, 1, 2, 4, 8, 16, 32)


class _Usage(msgspec.Struct):
    total_tokens: int = 0


class _Reply(msgspec.Struct):
    usage: _Usage | None = None


class _Truncation(msgspec.Struct):
    truncate_prompt_tokens: Any = None


class _Window:
    """Limits the requests in flight to what the server has memory for.

    Each 503 lowers the limit by one, down to a single request. So if no request succeeds, one soon runs alone, and then
    either fits or gets a 400.
    """

    def __init__(self, width: int) -> None:
        self._most = self.width = width
        self._places = asyncio.Semaphore(width)
        self._num_successes = 0

    async def send(self, attempt: Callable[[], Awaitable[Response]]) -> Response:
        """Retries `attempt` for as long as the server answers 503."""
        pauses = iter(_PAUSES_S)
        await self._places.acquire()
        try:
            while (response := await attempt()).status_code == _BUSY:
                if self.width > 1:  # shrink the window by keeping this permit and acquiring another
                    self.width -= 1
                    await self._places.acquire()
                elif pause_s := next(pauses, None):
                    await asyncio.sleep(pause_s)
                else:
                    return response
            self._num_successes += 1
            if self.width < self._most and self._num_successes % _SUCCESSES_PER_WIDENING == 0:
                self.width += 1
                self._places.release()
            return response
        finally:
            self._places.release()


class _Pairs(aiohttp.BaseConnector):
    """Connects the client to the server through socket pairs, so there is no port or path to expose or clean up.

    It overrides aiohttp's private `_create_connection`, because every public connector needs an address.
    """

    def __init__(self, server: web.Server) -> None:
        super().__init__(limit=0, force_close=True)
        self._server = server

    async def _create_connection(self, *_: object, **__: object) -> ResponseHandler:
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        await loop.connect_accepted_socket(self._server, theirs)
        return (await loop.create_unix_connection(lambda: ResponseHandler(loop), sock=ours))[1]


async def send_all(
    service: Service, lines: Iterator[Line], results: Results, seed: int | None, progressed: Callable[[], object]
) -> None:
    """Sends all lines and records their results.

    Raises EngineStopped if the engine fails. Requests in flight at a failure or a cancellation get no result.
    """
    engine = service.model.engine
    runner = make_runner(make_app(service, Access(service.settings, "127.0.0.1")), 1)
    await runner.setup()
    assert runner.server

    window = _Window(_width(engine.executor.capacity.max_num_seqs))

    async def attempt(session: aiohttp.ClientSession, url: str, body: bytes) -> Response:
        response = await _send(session, url, body)
        engine.check_alive()
        return response

    async def work(session: aiohttp.ClientSession) -> None:
        for line in lines:
            body = line.body if seed is None else _seeded(line, seed)
            try:
                response = await window.send(partial(attempt, session, line.url, body))
            except aiohttp.ClientError as error:
                results.add_lost(line, f"the server gave no reply: {error!r}")
            else:
                results.add_reply(line, response, _fills_context(line, response, service.model.max_model_len))
            progressed()

    async with (
        engine.running(),
        aiohttp.ClientSession(connector=_Pairs(runner.server), timeout=aiohttp.ClientTimeout()) as session,
    ):
        workers = [asyncio.create_task(work(session)) for _ in range(window.width)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
    await runner.cleanup()


def _width(max_num_seqs: int) -> int:
    """Returns how many requests to keep in flight: twice as many as can run, so that a free row is refilled at once."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Each has a socket pair, and another that is still closing.
    return max(1, min(2 * max_num_seqs, (descriptors - 128) // 4))


def _seeded(line: Line, seed: int) -> bytes:
    """Returns the line's body with a seed derived from its custom_id.

    The server assigns seeds in order of arrival, which retries and resumed runs would change.
    """
    body = msgspec.json.decode(line.body, type=dict[str, Any])
    prompt = body.get("prompt")
    has_several = isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[0], str | list)
    if body.get("seed") is not None or has_several:  # one seed for several equal prompts would give them equal samples
        return line.body
    return msgspec.json.encode(body | {"seed": int(digest([seed, line.custom_id], 15), 16)})


def _fills_context(line: Line, response: Response, max_model_len: int) -> bool:
    """Returns whether the prompt or the reply may have been truncated to fit the context."""
    usage = msgspec.json.decode(response.body, type=_Reply).usage or _Usage()
    kept = msgspec.json.decode(line.body, type=_Truncation).truncate_prompt_tokens
    return usage.total_tokens >= max_model_len or kept in (-1, "-1")


async def _send(session: aiohttp.ClientSession, url: str, body: bytes) -> Response:
    request_id = uuid.uuid4().hex
    headers = {"Content-Type": "application/json", "X-Request-Id": request_id}
    async with session.post(f"http://localhost{url}", data=BytesIO(body), headers=headers) as reply:
        return Response(reply.status, reply.headers.get("X-Request-Id", request_id), msgspec.Raw(await reply.read()))
