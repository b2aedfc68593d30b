"""Runs a loaded server: listens, then drains open requests on a stop signal or an engine failure."""

import asyncio
import logging
import signal
import socket
import ssl
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from monoserve.api.access import Access
from monoserve.api.app import make_app
from monoserve.api.connection import accept
from monoserve.api.listener import cannot_listen, url_of
from monoserve.api.service import Service
from monoserve.core.errors import EngineStopped

log = logging.getLogger(__name__)

_LINGER_S = 2  # after a fault, so that a health check sees 503 and not only a closed port


class _Drainer:
    """Refuses new requests at shutdown, and waits for open ones. aiohttp's own draining stops reading, which would lose
    a request whose body is still arriving.
    """

    def __init__(self) -> None:
        self._is_closed = False
        self.num_open = 0
        self._request_ended = asyncio.Event()

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._is_closed:  # the request came over a keep-alive connection
            raise EngineStopped("the server is shutting down")
        self.num_open += 1
        try:
            return await handler(request)
        finally:
            self.num_open -= 1
            self._request_ended.set()

    async def close(self, port: asyncio.Server, runner: web.AppRunner) -> None:
        self._is_closed = True
        port.close()
        while self.num_open:
            self._request_ended.clear()
            await self._request_ended.wait()
        await runner.cleanup()


async def serve(
    service: Service, access: Access, listener: socket.socket, tls: ssl.SSLContext | None, ready: Callable[[], None]
) -> None:
    """Returns after SIGTERM or SIGINT, and raises EngineStopped if the engine fails."""
    engine, settings, loop = service.model.engine, service.settings, asyncio.get_running_loop()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    # The drain deadline is enforced below and not by aiohttp, so that a late request gets an error instead of a dropped
    # connection.
    app, drainer = make_app(service, access), _Drainer()
    app.middlewares.append(drainer.admit)
    runner = make_runner(app, settings.shutdown_timeout + 1)
    await runner.setup()
    async with engine.running():
        try:
            listener.listen()
        except OSError as error:  # another server took the port while this one was loading
            raise cannot_listen(url_of(listener, tls), error) from None
        port = await accept(runner, listener, settings.client_timeout, tls)
        ready()
        await _first(loop.create_task(signals.get()), loop.create_task(engine.stopped.wait()))
        if engine.error:
            log.error("Shutting down, because %s", engine.error)
            await asyncio.sleep(_LINGER_S)
        else:
            waiting = drainer.num_open, settings.shutdown_timeout
            log.info("Shutting down on a signal. Open requests: %d, which get %g s (--shutdown-timeout)", *waiting)
        profiled = loop.create_task(engine.finish_profile())
        draining = loop.create_task(engine.connections.drain())
        closed = loop.create_task(drainer.close(port, runner))
        await _first(
            loop.create_task(_drained(service, closed, profiled)),
            loop.create_task(signals.get()),
            loop.create_task(asyncio.sleep(settings.shutdown_timeout)),
        )
        fault = engine.error
        draining.cancel()
        log.info("Stopped. Requests that were cut short: %d", drainer.num_open)
    await asyncio.wait([closed], timeout=1)
    if fault:
        raise fault


def make_runner(app: web.Application, shutdown_timeout_s: float) -> web.AppRunner:
    # Handler cancellation is how a client's disconnect reaches the engine, even while nothing is being written.
    return web.AppRunner(app, handler_cancellation=True, shutdown_timeout=shutdown_timeout_s)


async def _drained(service: Service, closed: asyncio.Task[None], profiled: asyncio.Task[None]) -> None:
    # Do not wait for a sleeping engine. With the port closed nobody can wake it, and it must not wake itself, because a
    # trainer may be using the GPU.
    await _first(closed, asyncio.create_task(service.model.control.until_asleep()))
    await profiled


async def _first(*tasks: asyncio.Task[object]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
