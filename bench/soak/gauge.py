"""A connector that runs inside each soaked server, and reports what only that process can know about itself."""

import asyncio
import ctypes
import gc
import os
import re
import threading
from collections.abc import Mapping

import torch
from aiohttp import web
from aiohttp.typedefs import Handler

from monoserve.connectors import Connector
from monoserve.core.heap import resident_bytes, trim_heap

_FURTHER_WORKER = re.compile(r".+_[1-9][0-9]*")
_LIBC = ctypes.CDLL(None)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_size_t * 10),)


class Gauge(Connector):
    def routes(self) -> Mapping[str, Handler]:
        return {"/gauge": _answer}


async def _answer(http: web.Request) -> web.Response:
    return web.json_response(read_gauges())


def read_gauges() -> dict[str, float]:
    gc.collect()
    untrimmed_mb = _resident_mb()
    trim_heap()  # or the figure would be that of the worst moment
    # A pool of threads grows to its limit at its own pace, so it counts as one.
    further_workers = sum(bool(_FURTHER_WORKER.fullmatch(thread.name)) for thread in threading.enumerate())
    gauges = {
        "pid": os.getpid(),
        "resident_mb": _resident_mb(),
        "untrimmed_mb": untrimmed_mb,
        "objects": len(gc.get_objects()),  # without those from before the port opened, which are frozen
        "tasks": len(asyncio.all_tasks()),
        "threads": len(os.listdir("/proc/self/task")) - further_workers,
        "descriptors": len(os.listdir("/proc/self/fd")),
    }
    if hasattr(_LIBC, "mallinfo2"):  # from glibc 2.33 on
        gauges["malloc_mb"] = _malloc_mb()
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        gauges |= {"torch_gpu_mb": round(torch.cuda.memory_reserved() / 1e6), "card_mb": round((total - free) / 1e6)}
    return gauges


def _resident_mb() -> float:
    return round(resident_bytes() / 1e6, 1)


def _malloc_mb() -> float:
    """Returns the memory that is allocated and not freed, which tells a leak from a fragmented heap."""
    _LIBC.mallinfo2.restype = _MallocInfo
    *_, mapped, _, _, in_heaps, _, _ = _LIBC.mallinfo2().sizes
    return float(round((mapped + in_heaps) / 1e6, 1))
