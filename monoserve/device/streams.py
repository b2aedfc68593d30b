"""Three queues of device work, ordered among themselves by events that asyncio can await.

On a GPU a stream is a CUDA stream, and work is launched at once by the caller's thread. On a CPU it is one worker
thread, and work runs later: so work must not read host values that its caller goes on to change.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import torch

from monoserve.device.threads import on_this_device
from monoserve.observe import labels

# A profiler records every poll of an event. Without this interval, polls would be four fifths of a trace.
_PROFILED_POLL_S = 100e-6


class Event(Protocol):
    """Marks the end of queued work. `synchronize` and `wait` raise if that work failed."""

    def done(self) -> bool: ...

    def synchronize(self) -> None: ...

    async def wait(self, poll_s: float = 0) -> None:
        """Waits for the work. On a GPU, polls on every turn of the event loop for `poll_s`, then waits on a thread."""


class Stream(Protocol):
    def run(self, work: Callable[[], object], after: Event | None = None) -> Event:
        """Queues `work` behind this stream's earlier work and behind `after`. The event marks its end."""

    def close(self) -> None:
        """Ends the stream's thread."""


@dataclass(frozen=True)
class Streams:
    compute: Stream  # steps
    copy: Stream  # tokens and weights between host and device
    transfer: Stream  # KV pages

    @classmethod
    def on(cls, device: torch.device) -> "Streams":
        kind = _CudaStream if device.type == "cuda" else _CpuStream
        return cls(kind("compute"), kind("copy"), kind("transfer"))

    def synchronize(self) -> None:
        for stream in (self.compute, self.copy, self.transfer):
            stream.run(lambda: None).synchronize()

    def close(self) -> None:
        for stream in (self.compute, self.copy, self.transfer):
            stream.close()


@dataclass
class _CudaEvent:
    event: torch.cuda.Event
    waiter: ThreadPoolExecutor
    polled_at: float = 0

    def done(self) -> bool:
        if labels.labeller:
            if (now := time.perf_counter()) < self.polled_at + _PROFILED_POLL_S:
                return False
            self.polled_at = now
        return bool(self.event.query())

    def synchronize(self) -> None:
        self.event.synchronize()

    async def wait(self, poll_s: float = 0) -> None:
        deadline = time.perf_counter() + poll_s
        while not self.done():
            if time.perf_counter() < deadline:
                await asyncio.sleep(0)
            else:
                await asyncio.wrap_future(self.waiter.submit(self.event.synchronize))
                return


class _CudaStream:
    def __init__(self, name: str) -> None:
        self._stream = torch.cuda.Stream()
        self._waiter = ThreadPoolExecutor(1, f"{name}-waiter", on_this_device())

    def run(self, work: Callable[[], object], after: Event | None = None) -> Event:
        if after is not None:
            assert isinstance(after, _CudaEvent)
            self._stream.wait_event(after.event)
        # `with stream` would keep the outer stream on the stream object, which threads share.
        outer = torch.cuda.current_stream(self._stream.device_index)
        torch.cuda.set_stream(self._stream)
        try:
            work()
        finally:
            torch.cuda.set_stream(outer)
        event = torch.cuda.Event(blocking=True)  # the waiter sleeps instead of spinning
        event.record(self._stream)
        return _CudaEvent(event, self._waiter)

    def close(self) -> None:
        self._waiter.shutdown()


@dataclass(frozen=True)
class _CpuEvent:
    future: Future[None]

    def done(self) -> bool:
        return self.future.done()

    def synchronize(self) -> None:
        self.future.result()

    async def wait(self, poll_s: float = 0) -> None:
        # As on a GPU, cancelling a wait does not cancel the work.
        await asyncio.shield(asyncio.wrap_future(self.future))


class _CpuStream:
    def __init__(self, name: str) -> None:
        self._worker = ThreadPoolExecutor(1, name)
        self._fault: Exception | None = None

    def run(self, work: Callable[[], object], after: Event | None = None) -> Event:
        return _CpuEvent(self._worker.submit(self._execute, work, after))

    def close(self) -> None:
        self._worker.shutdown()

    def _execute(self, work: Callable[[], object], after: Event | None) -> None:
        if self._fault:  # as on a GPU, a fault fails all later work, whose inputs may be corrupt
            raise self._fault
        try:
            if after is not None:
                after.synchronize()
            with torch.inference_mode():
                work()
        except Exception as error:
            self._fault = error
            raise
