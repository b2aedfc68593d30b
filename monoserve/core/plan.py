"""What the scheduler asks of one step, and what the step gives back.

A plan is plain data: numbers, bytes and containers of those. It refers to no request, grammar or tensor, so that it
can be sent to other ranks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from monoserve.core.images import ImageShape
from monoserve.core.outputs import Logprobs
from monoserve.core.request import Bans, Request, Tokens

# Arriving prompts are hashed and uploaded whole, on the event loop, even where the cache spares computing them. A plan
# stops looking at further ones once it has seen this many tokens.
MAX_ARRIVING_TOKENS = 2**17
NO_SLOT = -1


class RowSampling(Struct, frozen=True):
    """The part of a request's settings that the device needs to sample its tokens."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    num_logprobs: int | None
    penalties: tuple[float, float, float]  # repetition, frequency and presence
    logit_bias: Mapping[int, float]
    min_tokens: int
    banned_stops: tuple[int, ...]  # until the output has `min_tokens`
    bans: Bans | None

    @classmethod
    def of(cls, request: Request) -> "RowSampling":
        params = request.params
        return cls(
            temperature=params.temperature,
            top_k=min(max(params.top_k, 0), 2**31 - 1),
            top_p=params.top_p,
            min_p=params.min_p,
            seed=request.seed,
            num_logprobs=params.logprobs,
            penalties=(params.repetition_penalty, params.frequency_penalty, params.presence_penalty),
            logit_bias=params.logit_bias,
            min_tokens=params.min_tokens,
            # Under a grammar, the masks enforce min_tokens.
            banned_stops=tuple(sorted(request.stop_tokens)) if params.min_tokens and not request.grammar else (),
            bans=request.bans,
        )


class ImageLayout(Struct, frozen=True):
    shape: ImageShape
    runs: Sequence[tuple[int, int]]  # the start and the end of each run of the prompt's tokens that it replaces


class Arrival(Struct, frozen=True):
    """A request takes a row, for the first time or after a preemption."""

    row: int
    prompt: Tokens
    output: Sequence[int]  # generated before the preemption
    num_computed: int  # tokens whose KV is in the pool already
    sampling: RowSampling
    adapter_digest: bytes = b""  # empty for the base model
    adapter_slot: int = NO_SLOT  # no other adapter is put there while the request has this row
    state_pages: Sequence[int] = ()  # of recurrent layers: those of the state, and then those of its log
    restores: Sequence[int] = ()  # the snapshot after `num_computed` tokens, which is first copied to the state
    images: Sequence[ImageLayout] = ()


class PageWrite(Struct, frozen=True):
    """Consecutive entries of one of a row's page tables."""

    row: int
    table: int
    first_block: int
    pages: Sequence[int]


class Snapshot(Struct, frozen=True):
    """Asks for a copy of a row's recurrent state, in place of any that was asked for before.

    The first step that takes the state to this many tokens or beyond writes it. A member that drafts takes its state
    only as far as the tokens before the step.
    """

    row: int
    num_tokens: int  # a multiple of the block size
    pages: Sequence[int]


class PromptSpan(Struct, frozen=True):
    """A run of a member's tokens whose next prompt tokens need logprobs."""

    member: int
    offset: int  # within the member's tokens in this step
    targets: Tokens
    num_logprobs: int


class Capture(Struct, frozen=True):
    """A run of the step's tokens whose hidden states go to the host."""

    first: int  # in the batch
    count: int
    target: int  # in the pinned pool


class CatchUp(Struct, frozen=True):
    """Known tokens that a draft model computes before it drafts."""

    row: int
    count: int
    start: int | None = None  # None means the row's last tokens, since only the device knows a drafting row's length


class Drafting(Struct, frozen=True):
    """The plan's first `members` each compute their last token and `depth` draft tokens, and sample after each."""

    members: int = 0
    depth: int = 0
    catch_ups: tuple[CatchUp, ...] = ()  # one for each of those members, in order, and then any of other rows


NO_DRAFTS = Drafting()


class SharedRun(Struct, frozen=True):
    """Blocks whose KV neighbouring members have in common. It continues the members' earlier runs, or begins at 0."""

    first_member: int
    end_member: int
    first_block: int
    end_block: int

    @property
    def saved_blocks(self) -> int:
        """How many reads of a block it saves, since one read serves all its members."""
        return (self.end_member - self.first_member - 1) * (self.end_block - self.first_block)


class ImageToEncode(Struct, frozen=True):
    shape: ImageShape
    pixels: bytes  # as `Image.pixels`; empty unless the step begins with the tower's first block
    pages: Sequence[int]  # for the tower's output


class Encode(Struct, frozen=True):
    """Takes a batch of images through some of the tower's blocks, before the step's forward pass.

    Unless it ends with the last block, the next `Encode` has the same images, and goes on where this one ends.
    """

    images: tuple[ImageToEncode, ...]
    first_block: int
    end_block: int


class ImageChunk(Struct, frozen=True):
    """A member whose tokens begin before the end of its last image."""

    member: int
    start: int  # the position of its first token
    pages: Mapping[int, Sequence[int]]  # of the tower's output for each image among its tokens, by the image's index


class Plan(Struct, frozen=True):
    """A step's members: the row of each, and at most how many of its tokens to compute.

    A step that encodes images may have no members, and then does nothing else.
    """

    rows: tuple[int, ...]
    num_tokens: tuple[int, ...]
    arrivals: tuple[Arrival, ...] = ()
    page_writes: tuple[PageWrite, ...] = ()
    prompt_spans: tuple[PromptSpan, ...] = ()
    capture: Capture | None = None
    drafting: Drafting = NO_DRAFTS
    shared: tuple[SharedRun, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()
    # In a pipeline, it needs no token of this many steps before it, so it can follow them through the stages at once.
    lag: int = 0
    encode: Encode | None = None
    image_chunks: tuple[ImageChunk, ...] = ()

    @property
    def num_sampled(self) -> int:
        return len(self.rows) + self.drafting.members * self.drafting.depth

    @property
    def num_scored(self) -> int:
        """The tokens that get prompt logprobs."""
        return sum([len(span.targets) for span in self.prompt_spans])

    def first_sampled(self, member: int) -> int:
        """Returns where a member's tokens begin among those that the step samples."""
        return member + min(member, self.drafting.members) * self.drafting.depth


@dataclass(frozen=True, slots=True)
class StepResult:
    """What a step gave each member. A member is named by its place in the plan."""

    tokens: Sequence[tuple[int, ...]]  # empty for a member whose prefill is not done
    failed: frozenset[int] = frozenset()  # the members whose logits were not finite
    logprobs: Mapping[int, list[Logprobs]] = field(default_factory=dict)
    prompt_logprobs: Mapping[int, Sequence[Logprobs]] = field(default_factory=dict)
    unmatched: frozenset[int] = frozenset()  # the drafting members for which prompt lookup found nothing
