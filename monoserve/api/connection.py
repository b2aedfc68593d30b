"""A client's HTTP connection, with its time and memory limits.

The connection is closed if the client keeps the server waiting for longer than --client-timeout, or pipelines more
requests than the memory budget can hold.
"""

import asyncio
import itertools
import math
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import msgspec
from aiohttp import HttpVersion11, StreamReader, web

from monoserve.api.caller import header_bytes
from monoserve.api.encoding import Json, json_response
from monoserve.api.errors import Stalled, describe, is_disconnect
from monoserve.api.service import SERVICE, Service
from monoserve.core.errors import Busy, InvalidRequest
from monoserve.core.memory_budget import Claim

# The idle time allowed between requests. It must exceed the time for which routers keep a connection, or a router could
# send a request into a closing socket.
_KEEP_ALIVE_S = 3630
_MAX_LINE_BYTES = 8190
_MAX_HEADERS = 128
_READ_AHEAD_BYTES = 2**16  # reading pauses when twice this much of a body is waiting for its handler
_FREE_BYTES = 2**14  # header bytes that are exempt from the budget, so that health checks always get through


async def accept(
    runner: web.AppRunner, listener: socket.socket, timeout_s: float, tls: ssl.SSLContext | None
) -> asyncio.Server:
    loop, server = asyncio.get_running_loop(), runner.server
    assert server is not None
    # aiohttp has no public hook that runs before it handles Expect, so the server's handler is wrapped in place.
    server.request_handler = partial(_watch, server.request_handler)
    return await loop.create_server(
        lambda: _Connection(server, loop, timeout_s, runner.app[SERVICE]),
        sock=listener,
        backlog=4096,
        ssl=tls,
        ssl_handshake_timeout=timeout_s if tls else None,
    )


async def _watch(
    application: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], request: web.BaseRequest
) -> web.StreamResponse:
    """Runs the application for one request, and decides whether the connection stays open.

    This is not a middleware, because aiohttp handles the Expect header before middlewares run.
    """
    connection, body = cast(_Connection, request.protocol), request.content
    connection.begin(body)
    # Aiohttp would echo the value, or fail trying.
    if request.headers.get("Expect", "").lower() not in ("", "100-continue"):
        return connection.last_reply("the Expect header can only be 100-continue")
    response = await application(request)
    # HTTP/1.0 has no chunked encoding, so only closing the connection ends a stream. aiohttp would keep it open for a
    # client that asks for keep-alive.
    if request.version < HttpVersion11 and response.content_length is None:
        response.force_close()
    # An idle connection keeps its last request alive, and that memory is outside the budget.
    if header_bytes(request.raw_headers) > _FREE_BYTES:
        response.force_close()
        connection.close()
    # aiohttp would read the rest of the body, which logs an error for a broken body and decompresses a compressed one.
    if not body.is_eof() and (body.exception() or "Content-Encoding" in request.headers):
        response.force_close()
        connection.close()
        if body.exception():
            body.feed_eof()
    return response


def _drop_cancellation(task: asyncio.Task[None]) -> None:
    """A cancelled task keeps its error, with the frames, until someone asks for it."""
    if task.cancelled():
        with suppress(asyncio.CancelledError):
            task.result()


class _Connection(web.RequestHandler):
    """Enforces the limits with at most one timer, which is never rescheduled, so writes cost nothing extra.

    It reads aiohttp's private `_messages`, the queue of pipelined requests, and `_task_handler`, the task that serves
    them, because no public call gives either.
    """

    def __init__(self, server: web.Server, loop: asyncio.AbstractEventLoop, timeout_s: float, service: Service) -> None:
        super().__init__(
            server,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=max(_KEEP_ALIVE_S, timeout_s),
            max_line_size=_MAX_LINE_BYTES,
            max_field_size=_MAX_LINE_BYTES,
            max_headers=_MAX_HEADERS,
            read_bufsize=_READ_AHEAD_BYTES,
        )
        self._timeout_s, self._monitor = timeout_s, service.monitor
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._awaits_headers = True
        self._answering: asyncio.Task[Any] | None = None
        self._body: StreamReader | None = None  # the body of the latest request
        self._parsed_body: StreamReader | None = None  # that of the latest headers, whose request may not have begun
        # Covers unfinished headers and pipelined requests; an active request has its own claim.
        self._claim = Claim(service.model.budget)
        self._header_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # Have the kernel close a connection whose peer accepts no data for this long. Only the kernel can detect that:
        # its buffers hold megabytes of an unread reply, even after the socket is closed.
        milliseconds = math.ceil(self._timeout_s * 1000)
        with suppress(OSError):  # some sandboxes lack the option
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._restart_clock()

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._claim.release()
        # These all refer back to this connection, and such cycles pile up for one long garbage collection.
        self._body = self._parsed_body = None
        if self._task_handler:
            self._task_handler.add_done_callback(_drop_cancellation)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._body and not self._body.is_eof():
            self._restart_clock()
        elif not self._awaits_headers and data.lstrip(b"\r\n"):
            self._awaits_headers = True
            self._restart_clock()  # only once for all headers, so that sending them slowly buys no time
        num_queued, is_body = len(self._messages), self._parsed_body and not self._parsed_body.is_eof()
        super().data_received(data)
        if has_new := len(self._messages) > num_queued:
            self._parsed_body = self._messages[-1][1]
        self._header_bytes = 0 if is_body or has_new else self._header_bytes + len(data)
        if self._header_bytes or len(self._messages) > (not self._answering):
            self._claim_unread()
        # aiohttp queues a parse error as the next request, behind the request that is still waiting for its body.
        if self._messages and (body := self._awaited_body()) and not body.exception():
            body.set_exception(InvalidRequest("a chunk of the body is malformed; check its size and line ends"))

    def begin(self, body: StreamReader) -> None:
        """Marks the start of a request. Call it from the request's task, which lasts until the reply is written."""
        self._body, self._awaits_headers = body, False
        self._answering = cast(asyncio.Task[Any], asyncio.current_task())
        self._answering.add_done_callback(self._end)
        if self._claim.size:
            self._claim_unread()
        if not body.is_eof():
            self._restart_clock()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        if isinstance(exc, Exception) and is_disconnect(exc, request):  # for example while writing 100 Continue
            return web.Response()
        if status != 400:
            return super().handle_error(request, status, exc, message)
        # aiohttp would put the client's bytes in the log.
        problem = (message or "").partition("\n")[0].partition(":")[0]
        return self.last_reply(f"this is not valid HTTP, or a line of it is over {_MAX_LINE_BYTES} bytes: {problem}")

    def last_reply(self, problem: str) -> web.Response:
        status, body = self._refuse(InvalidRequest(problem))
        response = json_response(body, status)
        response.force_close()
        return response

    def _refuse(self, error: Exception) -> tuple[int, Json]:
        status, body = describe(error)
        peer = self.transport.get_extra_info("peername") if self.transport else None
        self._monitor.unreadable(peer[0] if peer else None, status, error)
        return status, body

    def _end(self, task: asyncio.Task[Any]) -> None:
        if task is not self._answering:  # with eager tasks, a pipelined request may have begun already
            return
        self._answering = None
        if self._awaits_headers:  # a fast client has read its reply and begun the next request before this callback
            self._restart_clock()

    def _claim_unread(self) -> None:
        size = self._header_bytes - _FREE_BYTES
        for head, body in itertools.islice(self._messages, not self._answering, None):
            size += body.total_bytes + header_bytes(getattr(head, "raw_headers", ()))
        try:
            self._claim.resize(max(size, 0))
        except (Busy, InvalidRequest) as error:
            self._hang_up(error)

    def _hang_up(self, error: Exception) -> None:
        """Closes the connection, after sending the error unless another reply is being written."""
        if self.transport and not self._answering:
            status, body = self._refuse(error)
            content, line = msgspec.json.encode(body), f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
            head = f"{line}\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
            self.transport.write(f"{head}\r\n\r\n".encode() + content)
        self.force_close()

    def _awaited_body(self) -> StreamReader | None:
        return self._body if self._answering and self._body and not self._body.is_eof() else None

    def _restart_clock(self) -> None:
        self._deadline = self._loop.time() + self._timeout_s
        if not self._timer and self.transport:
            self._timer = self._loop.call_at(self._deadline, self._check)

    def _check(self) -> None:
        self._timer = None
        body = self._awaited_body()
        if not self.transport or not (body or (self._awaits_headers and not self._answering)):
            return
        limit = f"{self._timeout_s:g} s (--client-timeout)"
        if self._loop.time() < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._check)
        # The server paused reading, for example while an upload waits for the disk.
        elif not self.transport.is_reading():
            self._restart_clock()
        elif body:
            body.set_exception(Stalled(f"nothing more of the body came for {limit}; check its Content-Length"))
        else:
            self._hang_up(Stalled(f"a request's headers did not all come in {limit}"))
