"""Captures a function of a batch size as CUDA graphs at a ladder of sizes, and replays the smallest that fits."""

import bisect
import gc
from collections.abc import Callable

import torch

_LARGEST = 8192  # beyond this a step takes so long that launching it eagerly costs nothing


def _buckets(limit: int) -> list[int]:
    """Returns sizes up to `limit`. Padding costs a small step nothing, and a large one under 7%."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1024, 32), *range(1024, 2048, 64)]
    sizes += [*range(2048, 4096, 128), *range(4096, _LARGEST, 256)]
    return [size for size in sizes if size < limit] + [min(limit, _LARGEST)]


class Graphed:
    """Wraps `function(size)`, which must work on fixed buffers and treat rows beyond the real batch as padding."""

    def __init__(self, function: Callable[[int], None], limit: int, is_eager: bool = False) -> None:
        """A `limit` of 0 is for a function that is never called. With `is_eager`, it is compiled but not captured."""
        self._function, self._limit = function, limit
        self.buckets = _buckets(limit) if limit and not is_eager else []
        self._sizes: list[int] = []
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def try_sizes(self) -> None:
        """Launches every kernel that any size needs. Kernels differ by the power of two that a count rounds up to."""
        for power in range((self._limit - 1).bit_length() + 1 if self._limit else 0):
            self._function(min(2**power, self._limit))

    def capture(self, size: int, pool: tuple[int, int]) -> None:
        """Captures one size. Call it in rising order, on the stream that will replay, once the kernels are compiled."""
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # a collection could free device memory, which is illegal during a capture
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                self._function(size)
            finally:
                graph.capture_end()  # even after an error, or a later wake could not use the stream
        finally:
            if collecting:
                gc.enable()
        self._sizes.append(size)
        self._graphs.append(graph)

    def clear(self) -> None:
        self._sizes, self._graphs = [], []

    def covers(self, size: int) -> bool:
        return bool(self._sizes) and size <= self._sizes[-1]

    def __call__(self, size: int) -> None:
        index = bisect.bisect_left(self._sizes, size)
        if index < len(self._graphs):
            self._graphs[index].replay()
        else:
            self._function(size)
