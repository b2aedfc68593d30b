"""Captures a function of a batch size as CUDA graphs at a ladder of sizes, and replays the smallest that fits."""

import bisect
import threading
from collections.abc import Callable

import torch

from monoserve_kernels.launch import repeating, without_garbage_collection

_LARGEST = 8192  # beyond this a step takes so long that launching it eagerly costs nothing


def _buckets(limit: int) -> list[int]:
    """Returns sizes up to `limit`. Padding costs a small step nothing, and a large one under 7%."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 32), *range(1024, 2048, 64)]
    sizes += [*range(2048, 4096, 128), *range(4096, _LARGEST, 256)]
    return [size for size in sizes if size < limit] + [min(limit, _LARGEST)]


class Graphed:
    """Wraps `function(size)`, which must work on fixed buffers and treat rows beyond the real batch as padding.

    It runs eagerly until `enable`. After that, a size that has no graph yet is captured when it is first needed.
    """

    def __init__(self, function: Callable[[int], None], limit: int) -> None:
        """A `limit` of 0 is for a function that is never called."""
        self._function, self._limit = function, limit
        self._sizes: list[int] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def try_sizes(self) -> None:
        """Launches every kernel that any size needs. Kernels differ by the power of two that a count rounds up to."""
        for power in range((self._limit - 1).bit_length() + 1 if self._limit else 0):
            self._function(min(2**power, self._limit))

    def enable(self, pool: tuple[int, int], capturing: threading.Lock) -> None:
        """Drops any earlier graphs. The kernels must be compiled."""
        self._pool, self._capturing = pool, capturing
        self._sizes, self._graphs = _buckets(self._limit) if self._limit else [], {}

    def drop(self) -> None:
        """Destroys the graphs for good."""
        for graph in self._graphs.values():
            graph.reset()

    @property
    def missing(self) -> list[int]:
        return [size for size in self._sizes if size not in self._graphs]

    def capture(self, size: int) -> torch.cuda.CUDAGraph:
        """Call this on the stream that will replay, and on a thread that has run `try_sizes`."""
        graph = torch.cuda.CUDAGraph()
        # A collection could free device memory, which is illegal during a capture.
        with self._capturing, repeating(), without_garbage_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                self._function(size)
            finally:
                graph.capture_end()  # even after an error, or a later wake could not use the stream
        self._graphs[size] = graph
        return graph

    def covers(self, size: int) -> bool:
        return bool(self._sizes) and size <= self._sizes[-1]

    def __call__(self, size: int) -> None:
        if (index := bisect.bisect_left(self._sizes, size)) < len(self._sizes):
            (self._graphs.get(padded := self._sizes[index]) or self.capture(padded)).replay()
        else:
            self._function(size)
