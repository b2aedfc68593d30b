"""A plan while it is being made. It stays with the scheduler, to tell whose results the step brings."""

from dataclasses import dataclass, field

from monoserve.core.plan import Arrival, NewBlock, Plan, PromptSpan
from monoserve.scheduler.sequence import Sequence


@dataclass
class Draft:
    budget: int
    members: list[Sequence] = field(default_factory=list)
    num_tokens: list[int] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    new_blocks: list[NewBlock] = field(default_factory=list)
    prompt_spans: list[PromptSpan] = field(default_factory=list)

    def add(self, sequence: Sequence, count: int) -> None:
        request, start = sequence.request, sequence.num_planned
        if (num_logprobs := request.params.prompt_logprobs) is not None:
            first = max(start, len(sequence.prompt_logprobs))  # after a preemption, some are there already
            if targets := request.prompt[first + 1 : start + count + 1]:
                self.prompt_spans.append(PromptSpan(len(self.members), first - start, targets, num_logprobs))
        self.members.append(sequence)
        self.num_tokens.append(count)
        self.budget -= count
        sequence.num_planned += count
        sequence.steps_in_flight += 1

    def add_decoding(self, sequences: list[Sequence]) -> None:
        """As `add` with a count of 1, for hundreds in every step. A last known token has no prompt logprob to give."""
        self.members += sequences
        self.num_tokens += [1] * len(sequences)
        self.budget -= len(sequences)
        for sequence in sequences:
            sequence.num_planned += 1
            sequence.steps_in_flight += 1

    def freeze(self) -> Plan:
        rows = tuple([sequence.row for sequence in self.members])
        return Plan(
            rows, tuple(self.num_tokens), tuple(self.arrivals), tuple(self.new_blocks), tuple(self.prompt_spans)
        )
