"""A histogram without locks, which takes many equal values at once. A step observes one gap for hundreds of streams."""

import bisect
import itertools
from collections.abc import Sequence


class Histogram:
    def __init__(self, edges: Sequence[float]) -> None:
        self.edges = edges
        self.total = 0.0
        self._counts = [0] * (len(edges) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self.edges, value)] += times
        self.total += value * times

    def buckets(self) -> list[tuple[str, int]]:
        """Returns Prometheus's cumulative buckets: each upper edge, with the number of values up to that edge."""
        edges = [*(str(float(edge)) for edge in self.edges), "+Inf"]
        return list(zip(edges, itertools.accumulate(self._counts), strict=True))
