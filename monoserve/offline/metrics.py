"""The series of /metrics as Python values, in the classes of vLLM's `get_metrics()`."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import Metric as Family

from monoserve.observe.metrics import Metrics


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]  # a counter for each position in a draft


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # each upper edge, with the number of values up to it


def snapshot(metrics: Metrics) -> list[Metric]:
    """Call it on the engine's thread."""
    return [each for family in metrics.collect() if family.name.startswith("vllm:") for each in _values(family)]


def _values(family: Family) -> Iterator[Metric]:
    name, samples = family.name, family.samples
    if family.type == "histogram":
        buckets = {}
        for sample in samples:  # each series has its buckets, then its count, then its sum
            if edge := sample.labels.get("le"):
                buckets[edge] = int(sample.value)
            elif sample.name.endswith("_sum"):
                yield Histogram(name, dict(sample.labels), buckets["+Inf"], sample.value, buckets)
                buckets = {}
    elif name.endswith("_per_pos") and samples:
        labels = {key: value for key, value in samples[0].labels.items() if key != "position"}
        yield Vector(name, labels, [int(sample.value) for sample in samples])
    elif family.type == "counter":
        yield from (Counter(name, dict(sample.labels), int(sample.value)) for sample in samples)
    else:
        yield from (Gauge(name, dict(sample.labels), sample.value) for sample in samples)
