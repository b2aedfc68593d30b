"""What the scheduler asks of one step, and what the step gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from monoserve.core.outputs import Logprobs
from monoserve.core.request import Request

# Arriving prompts are hashed and uploaded whole, on the event loop, even where the cache spares computing them. A plan
# stops looking at further ones once it has seen this many tokens.
MAX_ARRIVING_TOKENS = 2**17
NO_SLOT = -1


@dataclass(frozen=True, slots=True)
class Arrival:
    """A request takes a row, for the first time or after a preemption."""

    row: int
    request: Request
    output: Sequence[int]  # generated before the preemption
    num_computed: int  # found in the prefix cache
    blocks: Sequence[int]
    adapter_slot: int = NO_SLOT  # no other row's adapter is in it, for as long as the request has this row


@dataclass(frozen=True, slots=True)
class NewBlock:
    row: int
    index: int
    block: int


@dataclass(frozen=True, slots=True)
class PromptSpan:
    """A run of a member's tokens whose next prompt tokens need logprobs."""

    member: int
    offset: int  # within the member's tokens in this step
    targets: Sequence[int]
    num_logprobs: int


@dataclass(frozen=True, slots=True)
class Capture:
    """A run of the step's tokens whose hidden states go to the host."""

    first: int  # in the batch
    count: int
    target: int  # in the pinned pool


@dataclass(frozen=True, slots=True)
class CatchUp:
    """Known tokens that a draft model computes before it drafts."""

    row: int
    count: int
    start: int | None = None  # None for a member that drafts: they are then its last, wherever the device has those


@dataclass(frozen=True, slots=True)
class Drafting:
    """The plan's first members each have their last token and as many drafts, and a token is sampled after each."""

    members: int = 0
    depth: int = 0
    catch_ups: tuple[CatchUp, ...] = ()  # one for each of those members, in order, and then any of other rows


@dataclass(frozen=True, slots=True)
class Plan:
    """A step's members: the row of each, and at most how many of its tokens to compute."""

    rows: tuple[int, ...]
    num_tokens: tuple[int, ...]
    arrivals: tuple[Arrival, ...] = ()
    new_blocks: tuple[NewBlock, ...] = ()
    prompt_spans: tuple[PromptSpan, ...] = ()
    capture: Capture | None = None
    drafting: Drafting = Drafting()

    @property
    def num_sampled(self) -> int:
        return len(self.rows) + self.drafting.members * self.drafting.depth

    def first_sampled(self, member: int) -> int:
        """Where a member's tokens begin among those that the step samples."""
        return member + min(member, self.drafting.members) * self.drafting.depth


@dataclass(frozen=True, slots=True)
class StepResult:
    """Keyed by member: the place in the plan."""

    tokens: Sequence[tuple[int, ...]]  # none for a member that is still inside its prompt
    failed: frozenset[int] = frozenset()  # logits were not finite
    logprobs: Mapping[int, tuple[Logprobs, ...]] = field(default_factory=dict)
    prompt_logprobs: Mapping[int, Sequence[Logprobs]] = field(default_factory=dict)
    unmatched: frozenset[int] = frozenset()  # they were to draft, and prompt lookup found nothing
