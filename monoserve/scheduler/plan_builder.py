"""A plan while it is being made. The scheduler keeps it until the step lands, to know whose results those are."""

from dataclasses import dataclass, field

from monoserve.core.plan import (
    NO_DRAFTS,
    Arrival,
    Capture,
    Drafting,
    Encode,
    ImageChunk,
    ImageLayout,
    PageWrite,
    Plan,
    PromptSpan,
    RowSampling,
    SharedRun,
    Snapshot,
)
from monoserve.scheduler.cache.manager import PageTable
from monoserve.scheduler.hidden_ring import HiddenSpan, HiddenStateRing, Run
from monoserve.scheduler.sequence import Sequence


@dataclass(slots=True)
class PlanBuilder:
    budget: int  # tokens that the step still has room for
    members: list[Sequence] = field(default_factory=list)
    num_tokens: list[int] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    page_writes: list[PageWrite] = field(default_factory=list)
    prompt_spans: list[PromptSpan] = field(default_factory=list)
    capture: Capture | None = None
    drafting: Drafting = NO_DRAFTS
    shared: tuple[SharedRun, ...] = ()
    snapshots: list[Snapshot] = field(default_factory=list)
    lag: int = 0
    encode: Encode | None = None
    image_chunks: list[ImageChunk] = field(default_factory=list)
    held: list[int] = field(default_factory=list)  # the snapshots that the step copies from, and the tower's output
    run: Run | None = None  # the part of the hidden-state ring that the step holds
    hidden_spans: list[tuple[Sequence, HiddenSpan]] = field(default_factory=list)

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

    def add_arrival(
        self, sequence: Sequence, count: int, tables: list[PageTable], state: list[int], restores: list[int]
    ) -> None:
        """Adds a sequence whose row the device has yet to fill. Such members come last."""
        row, request = sequence.row, sequence.request
        self.arrivals.append(
            Arrival(
                row=row,
                prompt=request.prompt,
                output=tuple(sequence.output),
                num_computed=sequence.num_computed,
                sampling=RowSampling.of(request),
                adapter_digest=sequence.adapter_digest,
                adapter_slot=sequence.adapter_slot,
                state_pages=tuple(state),
                restores=tuple(restores),
                images=[ImageLayout(each.image.shape, each.bounds) for each in request.images],
            )
        )
        self.held += restores
        for index, table in enumerate(tables):
            self.page_writes.append(PageWrite(row, index, table.first, tuple(table.pages)))
        self.add(sequence, count)

    def add_decoding(self, sequences: list[Sequence]) -> None:
        """Does what `add` does for a count of 1, but fast. A last known token has no prompt logprob to give."""
        self.members += sequences
        self.num_tokens += [1] * len(sequences)
        self.budget -= len(sequences)
        for sequence in sequences:
            sequence.num_planned += 1
            sequence.steps_in_flight += 1

    def add_capture(self, ring: HiddenStateRing) -> None:
        """Plans the download of hidden states, once all members are in.

        One copy brings them all, so it also brings the unwanted tokens that lie between them.
        """
        wanted, end = [], 0  # each sequence with its capture, and the first and the end of its tokens in the batch
        for sequence, count in zip(self.members, self.num_tokens, strict=True):
            end += count
            if (capture := sequence.capture) and (last := min(sequence.num_planned, capture.wanted)) > capture.planned:
                assert capture.planned >= sequence.num_planned - count
                shift = end - sequence.num_planned
                wanted.append((sequence, capture, capture.planned + shift, last + shift))
        if not wanted:
            return
        first, count = wanted[0][2], wanted[-1][3] - wanted[0][2]
        self.run = run = ring.take(count)
        self.capture, shift = Capture(first, count, run.start), run.start - first
        for sequence, capture, start, end in wanted:
            self.hidden_spans.append((sequence, HiddenSpan(capture.planned, slice(start + shift, end + shift), run)))
            capture.planned += end - start

    def build(self) -> Plan:
        if not self.members:
            return Plan(rows=(), num_tokens=(), encode=self.encode)
        return Plan(
            rows=tuple([sequence.row for sequence in self.members]),
            num_tokens=tuple(self.num_tokens),
            arrivals=tuple(self.arrivals),
            page_writes=tuple(self.page_writes),
            prompt_spans=tuple(self.prompt_spans),
            capture=self.capture,
            drafting=self.drafting,
            shared=self.shared,
            snapshots=tuple(self.snapshots),
            lag=self.lag,
            encode=self.encode,
            image_chunks=tuple(self.image_chunks),
        )
