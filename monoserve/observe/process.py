"""The usual `process_*` series.

prometheus_client has them too, but lists the open descriptors to count them: 7 ms of the loop at 5,000 connections.
"""

import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_DESCRIPTORS = "/proc/self/fd"


def _read_status() -> tuple[float, int, int]:
    """Returns the process's start time in seconds since boot, its virtual bytes and its resident bytes."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    ticks, virtual, pages = map(int, fields[19:22])
    return ticks / os.sysconf("SC_CLK_TCK"), virtual, pages * resource.getpagesize()


# Computed once, because a start time that varied would look like a restart.
_BOOTED = round(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME))


def process_metrics() -> Iterator[Metric]:
    yield CounterMetricFamily("process_cpu_seconds", "CPU time of all threads", time.process_time())
    yield GaugeMetricFamily(
        "process_max_fds", "The limit on descriptors", resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    )
    try:
        started, virtual, resident = _read_status()
        descriptors = os.stat(_DESCRIPTORS).st_size or len(os.listdir(_DESCRIPTORS))  # the size is 0 before Linux 6.2
    except OSError:  # for example when the process has run out of descriptors
        return
    yield GaugeMetricFamily("process_start_time_seconds", "Since the Unix epoch", _BOOTED + started)
    yield GaugeMetricFamily("process_virtual_memory_bytes", "Address space in use", virtual)
    yield GaugeMetricFamily("process_resident_memory_bytes", "Host memory in use", resident)
    yield GaugeMetricFamily("process_open_fds", "Open descriptors", descriptors)
