"""The table of workloads: the requests that each one sends, and the figures that it is judged by.

An entry of `WORKLOADS` is a row of `compare`, and can be named in `load` and `speculation`.
"""

import random
import statistics
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

from bench.harness.script import Body, Lane, Prompts, Script, greedy


class Figure(NamedTuple):
    key: str  # in the result of `harness.load.measure`
    label: str
    is_rate: bool = False  # more is better

    def speed(self, values: list[float]) -> float:
        """Returns the median of a rate, or the inverse of the median of a time, so that more is better."""
        return statistics.median(values) if self.is_rate else 1 / statistics.median(values)


PER_TOKEN = Figure("per_token_ms", "ms a token")
FIRST_TOKEN = Figure("first_token_ms", "ms to the first token")
FIRST_TOKEN_P99 = Figure("first_token_p99_ms", "ms to the first token, p99")
MEAN_REPLY = Figure("mean_reply_ms", "ms for a reply, mean")
OUTPUT_RATE = Figure("output_tokens_per_s", "output tokens/s", is_rate=True)
INPUT_RATE = Figure("input_tokens_per_s", "input tokens/s", is_rate=True)
HEALTH = Figure("health_p99_ms", "ms for /health, p99")
GAP = Figure("gap_p99_ms", "ms between chunks, p99")
SECONDS = Figure("seconds", "seconds")
# The time to the first token of the requests that have the key as their tag.
COLD = Figure("cold_ms", "ms to the first token, cold")
CACHED = Figure("cached_ms", "ms to the first token, cached")
SHORT = Figure("short_ms", "ms for the short prompt")
LONG = Figure("long_ms", "ms for the long prompt")


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    figures: tuple[Figure, ...] = (PER_TOKEN,)  # the first is the one that servers are ranked by
    probe_health: bool = False

    lengths: ClassVar[tuple[str, ...]]  # the fields that `stretched` multiplies
    summary: ClassVar[str]  # for a table, with `parameters()` as its fields

    @abstractmethod
    def script(self, prompts: Prompts) -> Script:
        """Returns the requests of one run. Their lengths and times must not depend on the seed of `prompts`."""

    def stretched(self, factor: float) -> Self:
        """Multiplies the lengths. A reply of one token stays so, since it is there to time the prompt alone."""
        lengths = {name: getattr(self, name) for name in self.lengths}
        changes: dict[str, Any] = {name: max(1, round(old * factor)) for name, old in lengths.items() if old > 1}
        return replace(self, **changes)

    def parameters(self) -> dict[str, Any]:
        """Returns what must be equal for two runs to be comparable."""
        return {name: value for name, value in asdict(self).items() if name != "figures"}


@dataclass(frozen=True)
class ClosedLoop(Workload):
    """Each stream sends its next request when its last one has ended. No two prompts share anything."""

    streams: int
    tokens_in: int
    tokens_out: int
    requests: int
    sampling: Body = field(default_factory=dict)  # further request fields; without any, sampling is greedy

    lengths = ("tokens_in", "tokens_out")
    summary = "{requests:,} of {tokens_in:,} in and {tokens_out:,} out, {streams} at a time"

    def script(self, prompts: Prompts) -> Script:
        fields = greedy(self.tokens_out) | self.sampling
        return Script(
            [Lane([{"prompt": prompts.ids(self.tokens_in)} | fields for _ in range(self.requests)], self.streams)]
        )


@dataclass(frozen=True)
class Agents(Workload):
    """Agents with one cached system prompt. Each turn adds to an agent's context, of which the replies are no part."""

    agents: int
    system: int
    turns: int
    tokens_in: int
    tokens_out: int

    lengths: ClassVar[tuple[str, ...]] = ("system", "tokens_in", "tokens_out")
    summary = "{agents} share {system:,}; {turns} turns of {tokens_in:,} in and {tokens_out:,} out"

    def script(self, prompts: Prompts) -> Script:
        system, lanes = prompts.ids(self.system), []
        for own in self._own_tokens():
            context = system + prompts.ids(own + self.turns * self.tokens_in)
            ends = (self.system + own + turn * self.tokens_in for turn in range(1, self.turns + 1))
            lanes.append(Lane([greedy(self.tokens_out, prompt=context[:end]) for end in ends]))
        return Script(lanes, primer=greedy(1, prompt=system))

    def _own_tokens(self) -> list[int]:
        """Returns the tokens that each agent has between the system prompt and its first turn."""
        return [0] * self.agents


@dataclass(frozen=True)
class LongAgents(Agents):
    """Most of an agent's context is its own, so little is shared. The first turn computes that part, on the clock."""

    least_own: int
    most_own: int

    lengths = (*Agents.lengths, "least_own", "most_own")
    summary = Agents.summary.replace(";", " and own {least_own:,} to {most_own:,};")

    def _own_tokens(self) -> list[int]:
        spread = self.most_own - self.least_own
        return [self.least_own + spread * number // (self.agents - 1) for number in range(self.agents)]


@dataclass(frozen=True)
class ChatAgents(Agents):
    """The agents send text as chats, and each reply becomes a message of the next turn."""

    def script(self, prompts: Prompts) -> Script:
        system = {"role": "system", "content": prompts.text(self.system)}

        def turn(number: int) -> Body:
            user = {"role": "user", "content": prompts.text(self.tokens_in)}
            return greedy(self.tokens_out, messages=[user] if number else [system, user])

        lanes = [Lane([turn(number) for number in range(self.turns)]) for _ in range(self.agents)]
        return Script(lanes, primer=greedy(1, messages=[system]))


@dataclass(frozen=True)
class Rollouts(Workload):
    """Samples for reinforcement learning. They are separate requests, since vLLM's Rust server takes only n=1."""

    prompts: int
    samples: int
    tokens_in: int
    tokens_out: int

    lengths = ("tokens_in", "tokens_out")
    summary = "{prompts} prompts of {tokens_in:,}, each with {samples} samples of {tokens_out:,}"

    def script(self, prompts: Prompts) -> Script:
        fields = greedy(self.tokens_out, temperature=1, logprobs=0, stream=False)
        distinct = [{"prompt": prompts.ids(self.tokens_in)} | fields for _ in range(self.prompts)]
        bodies = [body for body in distinct for _ in range(self.samples)]
        return Script([Lane(bodies, len(bodies))])


@dataclass(frozen=True)
class Arrivals(Workload):
    """An open loop: requests come as a Poisson process, and their lengths are log-normal."""

    rate: float  # requests a second
    seconds: float
    median_in: int
    most_in: int
    median_out: int
    most_out: int

    lengths = ("median_in", "most_in", "median_out", "most_out")
    summary = "{rate:g} a second"

    def script(self, prompts: Prompts) -> Script:
        # A p99 depends on the few longest prompts, so every run has the same times and lengths, and even the same ids.
        # Only the order of the ids is the run's own, which keeps them out of the prefix cache.
        plan = random.Random("arrivals")

        def length(median: int, sigma: float, most: int) -> int:
            return max(1, round(min(median * plan.lognormvariate(0, sigma), most)))

        lanes, start_s = [], 0.0
        while (start_s := start_s + plan.expovariate(self.rate)) < self.seconds:
            prompt = Prompts(prompts.vocab_size, plan).ids(length(self.median_in, 1.1, self.most_in))
            prompts.rng.shuffle(prompt)
            body = greedy(length(self.median_out, 0.6, self.most_out), prompt=prompt, temperature=0.6, top_p=0.9)
            lanes.append(Lane([body], start_s=start_s))
        return Script(lanes)


@dataclass(frozen=True)
class Document(Workload):
    """A text alone, and then questions on it, one at a time. Each reply is one token."""

    text: int
    questions: int
    question: int
    multiple: int = 1  # the text is cut to a multiple of this, so that it can fill whole blocks of any server

    lengths = ("text", "question")
    summary = "A text of {text:,}, then {questions} questions of {question:,}"

    def script(self, prompts: Prompts) -> Script:
        text = prompts.ids(max(1, self.text // self.multiple) * self.multiple)
        questions = [greedy(1, prompt=text + prompts.ids(self.question)) for _ in range(self.questions)]
        return Script([Lane([greedy(1, prompt=text), *questions], tags=(COLD.key, *[CACHED.key] * self.questions))])


@dataclass(frozen=True)
class Behind(Workload):
    """A short prompt comes 0.1 s after a long one, while other streams decode."""

    long: int
    short: int
    streams: int
    tokens_out: int  # of those streams, which must still run when the two prompts come

    lengths = ("long", "short")
    summary = "{short:,} in, 0.1 s after {long:,}, beside {streams} streams"

    def script(self, prompts: Prompts) -> Script:
        decoding = [greedy(self.tokens_out, prompt=prompts.ids(self.short)) for _ in range(self.streams)]
        long = Lane([greedy(1, prompt=prompts.ids(self.long))], start_s=0.3, tags=(LONG.key,))
        short = Lane([greedy(1, prompt=prompts.ids(self.short))], start_s=0.4, tags=(SHORT.key,))
        return Script([Lane(decoding, self.streams), long, short])


_THROUGHPUT = ClosedLoop(256, 128, 256, 1024, figures=(OUTPUT_RATE, HEALTH, GAP), probe_health=True)
_PENALISED = {"logprobs": 5, "temperature": 0.7, "presence_penalty": 0.5, "repetition_penalty": 1.1}
CLOSED_LOOPS = {
    "logprobs": ClosedLoop(128, 128, 256, 128, _PENALISED, figures=(OUTPUT_RATE, GAP)),
    "scoring": ClosedLoop(64, 1000, 1, 64, {"echo": True, "logprobs": 1, "stream": False}, figures=(SECONDS,)),
    "latency": ClosedLoop(1, 128, 256, 4, figures=(PER_TOKEN, FIRST_TOKEN)),
    "chat": ClosedLoop(64, 1024, 256, 256, figures=(OUTPUT_RATE, FIRST_TOKEN)),
    "throughput": _THROUGHPUT,
    "prefill": ClosedLoop(8, 4096, 1, 48, figures=(INPUT_RATE,)),
    "sampled": replace(_THROUGHPUT, figures=(OUTPUT_RATE,), sampling={"temperature": 0.7, "top_p": 0.9, "top_k": 50}),
    "long": ClosedLoop(1, 32000, 256, 1),
    **{f"batch-{streams}": ClosedLoop(streams, 128, 256, streams) for streams in (2, 4, 8, 16)},
}
DEFAULT_RATE = 14.0
WORKLOADS: dict[str, Workload] = {
    "agents": Agents(48, 12000, 5, 400, 200, figures=(OUTPUT_RATE,)),
    "agents-chat": ChatAgents(48, 12000, 5, 400, 200, figures=(OUTPUT_RATE,)),
    "agents-long": LongAgents(8, 6000, 2, 400, 200, 8000, 30000, figures=(OUTPUT_RATE,)),
    "rollouts": Rollouts(16, 16, 4000, 512, figures=(OUTPUT_RATE,)),
    "follow_up": Document(38000, 5, 24, multiple=128, figures=(CACHED,)),
    "document": Document(30000, 5, 200, figures=(CACHED, COLD)),
    "behind": Behind(30000, 100, 8, 400, figures=(SHORT, LONG)),
    "arrivals": Arrivals(DEFAULT_RATE, 15, 700, 16000, 150, 500, figures=(FIRST_TOKEN_P99, MEAN_REPLY)),
    **CLOSED_LOOPS,
}
# Not a row of the table. It is short because a token takes a tenth of a second with weights in host memory.
OFFLOADED = ClosedLoop(1, 128, 16, 1)


def sized(name: str, stretch: float, rate: float = DEFAULT_RATE) -> Workload:
    """Returns the named workload with its lengths multiplied, and with that rate if it has one."""
    workload = WORKLOADS[name].stretched(stretch)
    return replace(workload, rate=rate) if isinstance(workload, Arrivals) else workload
