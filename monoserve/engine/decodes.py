"""Decodes images again, if the tower needs one whose pixels were never made or have been dropped."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from monoserve.core.errors import InvalidRequest
from monoserve.scheduler.effects import Decode

log = logging.getLogger(__name__)

_THREADS = 4


class Decodes:
    def __init__(self, finish: Callable[[Decode, bytes | Exception], None]) -> None:
        self._finish, self._threads = finish, ThreadPoolExecutor(_THREADS, "images")
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, decode: Decode) -> None:
        self._tasks.add(task := asyncio.create_task(self._run(decode)))
        task.add_done_callback(self._tasks.remove)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _run(self, decode: Decode) -> None:
        try:
            pixels = await asyncio.wrap_future(self._threads.submit(decode.image.decode))
        except Exception as error:
            if not isinstance(error, InvalidRequest):
                log.exception("An image could not be decoded")
            self._finish(decode, error)
        else:
            self._finish(decode, pixels)
