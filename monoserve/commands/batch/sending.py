"""Sends a batch's requests through the server's own application, so that each route behaves as it does when served."""

import asyncio
import resource
import socket
import uuid
from collections.abc import Callable, Iterator
from io import BytesIO

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.client_proto import ResponseHandler

from monoserve.api.access import Access
from monoserve.api.app import make_app
from monoserve.api.server import make_runner
from monoserve.api.service import Service
from monoserve.commands.batch.lines import Line
from monoserve.commands.batch.results import Response, Results


class _Pairs(aiohttp.BaseConnector):
    """Each connection is a socket pair: there is no port or path that another process could reach, or to clean up."""

    def __init__(self, server: web.Server) -> None:
        super().__init__(limit=0, force_close=True)
        self._server = server

    async def _create_connection(self, *_: object, **__: object) -> ResponseHandler:
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        await loop.connect_accepted_socket(self._server, theirs)
        return (await loop.create_unix_connection(lambda: ResponseHandler(loop), sock=ours))[1]


async def send_all(service: Service, lines: Iterator[Line], results: Results, progressed: Callable[[], object]) -> None:
    """Raises EngineStopped if the engine fails. What was in flight then, or at a cancellation, gets no result."""
    engine = service.model.engine
    runner = make_runner(make_app(service, Access(service.settings, "127.0.0.1")), 1)
    await runner.setup()
    assert runner.server

    async def work(session: aiohttp.ClientSession) -> None:
        for line in lines:
            try:
                response = await _send(session, line)
            except aiohttp.ClientError as error:
                results.add_lost(line, f"the server gave no reply: {error!r}")
            else:
                engine.check_alive()
                results.add_reply(line, response)
            progressed()

    async with (
        engine.running(),
        aiohttp.ClientSession(connector=_Pairs(runner.server), timeout=aiohttp.ClientTimeout()) as session,
    ):
        workers = [asyncio.create_task(work(session)) for _ in range(_width(engine.runner.capacity.max_num_seqs))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
    await runner.cleanup()


def _width(max_num_seqs: int) -> int:
    """As many wait as run, so that a row is filled the moment that it is free."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(1, min(2 * max_num_seqs, (descriptors - 128) // 4))  # a pair each, and one that is still closing


async def _send(session: aiohttp.ClientSession, line: Line) -> Response:
    request_id = uuid.uuid4().hex
    headers = {"Content-Type": "application/json", "X-Request-Id": request_id}
    async with session.post(f"http://localhost{line.url}", data=BytesIO(line.body), headers=headers) as reply:
        return Response(reply.status, reply.headers.get("X-Request-Id", request_id), msgspec.Raw(await reply.read()))
