"""The threads that do a sink's blocking work, and the tasks that wait for them."""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_LAST_WAIT_S = 2  # at a shutdown, for partial files to be removed


class Writers:
    """A pool of daemon threads. Python joins a ThreadPoolExecutor at exit, and so would hang along with a disk."""

    def __init__(self, count: int, timeout_s: float, on_stuck: Callable[[], None]) -> None:
        self._count, self._timeout_s, self._on_stuck = count, timeout_s, on_stuck
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._overdue: set[Future[Any]] = set()
        for number in range(count):
            threading.Thread(target=self._serve, name=f"writer_{number}", daemon=True).start()

    @property
    def is_stuck(self) -> bool:
        return bool(self._overdue)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        return task

    async def run(self, work: Callable[[], T]) -> T:
        """Runs `work` on a thread. Waits even past the timeout, since the thread cannot be stopped and still reads."""
        if not self._count:  # closed already: this is for a reply that a shutdown cut off
            return work()
        done: Future[T] = Future()

        def call() -> None:
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(work())
                except Exception as error:
                    done.set_exception(error)

        def give_up() -> None:
            self._overdue.add(done)
            self._on_stuck()

        self._queue.put(call)
        alarm = asyncio.get_running_loop().call_later(self._timeout_s, give_up)
        try:
            return await asyncio.wrap_future(done)
        finally:
            alarm.cancel()
            self._overdue.discard(done)

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_LAST_WAIT_S)
        for task in self._tasks:
            task.cancel()
        self._count, count = 0, self._count
        for _ in range(count):
            self._queue.put(None)

    def _serve(self) -> None:
        while call := self._queue.get():
            call()
            del call  # or an idle thread would keep a request's tensor alive
