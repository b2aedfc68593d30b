"""The table of workloads: the requests that each one sends, and the figures that it is judged by.

An entry of `WORKLOADS` is a row of `compare`, and can be named in `load` and `speculation`.
"""

import random
import statistics
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

FIRST_PROMPT_ID = 256  # special tokens often have lower ids

Body = dict[str, Any]  # of a request


def random_body(vocab_size: int, tokens_in: int, tokens_out: int, rng: random.Random | None = None) -> Body:
    """Returns a greedy completion request that ignores EOS. Its prompt is random, so no prefix cache has it."""
    prompt = (rng or random).choices(range(FIRST_PROMPT_ID, vocab_size), k=tokens_in)
    return {"prompt": prompt, "max_tokens": tokens_out, "temperature": 0, "ignore_eos": True}


class Figure(NamedTuple):
    key: str  # in the result of `harness.load.measure`
    label: str
    is_rate: bool = False  # more is better

    def speed(self, values: list[float]) -> float:
        """Returns the median of a rate, or the inverse of the median of a time, so that more is better."""
        return statistics.median(values) if self.is_rate else 1 / statistics.median(values)


PER_TOKEN = Figure("per_token_ms", "ms a token")
FIRST_TOKEN = Figure("first_token_ms", "ms to the first token")
OUTPUT_RATE = Figure("output_tokens_per_s", "output tokens/s", is_rate=True)
INPUT_RATE = Figure("input_tokens_per_s", "input tokens/s", is_rate=True)
HEALTH = Figure("health_p99_ms", "ms for /health, p99")
GAP = Figure("gap_p99_ms", "ms between chunks, p99")


@dataclass(frozen=True)
class Workload:
    """A closed loop: each stream sends its next request when its last one has ended."""

    streams: int
    tokens_in: int
    tokens_out: int
    requests: int
    figures: tuple[Figure, ...] = (PER_TOKEN,)  # the first is the one that servers are ranked by
    sampling: Body = field(default_factory=dict)  # further request fields; without any, sampling is greedy
    probe_health: bool = False

    def bodies(self, vocab_size: int) -> list[Body]:
        rng = random.Random()
        bodies = (random_body(vocab_size, self.tokens_in, self.tokens_out, rng) for _ in range(self.requests))
        return [body | self.sampling for body in bodies]

    def shares(self) -> list[Self]:
        """Returns a part for each client process. One process cannot read 64 streams as fast as they come."""
        count = 4 if self.streams >= 64 else 1
        return [replace(self, streams=self.streams // count, requests=self.requests // count)] * count

    def shortened(self) -> Self:
        """Returns the warm-up: one short request for each stream."""
        tokens_in, tokens_out = min(self.tokens_in, 4096), min(self.tokens_out, 16)
        return replace(self, tokens_in=tokens_in, tokens_out=tokens_out, requests=self.streams)

    def parameters(self) -> dict[str, Any]:
        """Returns what must be equal for two runs to be comparable."""
        return {name: value for name, value in asdict(self).items() if name != "figures"}


_THROUGHPUT = Workload(256, 128, 256, 1024, (OUTPUT_RATE, HEALTH, GAP), probe_health=True)
WORKLOADS = {
    "latency": Workload(1, 128, 256, 4, (PER_TOKEN, FIRST_TOKEN)),
    "chat": Workload(64, 1024, 256, 256, (OUTPUT_RATE, FIRST_TOKEN)),
    "throughput": _THROUGHPUT,
    "prefill": Workload(8, 4096, 1, 48, (INPUT_RATE,)),
    "sampled": replace(_THROUGHPUT, figures=(OUTPUT_RATE,), sampling={"temperature": 0.7, "top_p": 0.9, "top_k": 50}),
    "long": Workload(1, 32000, 256, 1),
    **{f"batch-{streams}": Workload(streams, 128, 256, streams) for streams in (2, 4, 8, 16)},
}
# Not a row of the table. It is short because a token takes a tenth of a second with weights in host memory.
OFFLOADED = Workload(1, 128, 16, 1)
