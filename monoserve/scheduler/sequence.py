"""A request's progress, as the host knows it.

Only the scheduler writes to a `Sequence`. What other parts know of a request lies with them: its pages with the cache
manager, and how far its client has read with the engine's `Subscription`.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from monoserve.core.outputs import Logprobs
from monoserve.core.plan import NO_SLOT
from monoserve.core.request import Request
from monoserve.scheduler.hashes import BlockHashes

# A place in the order of prefills, which turns.py explains. It is a priority, a time on the clock, and the numbers of
# arrival of the sequence's leader, if it goes right behind one, and of itself.
Turn = tuple[int, float, int, int]


class State(Enum):
    WAITING = auto()
    HELD = auto()  # waiting, but not to be admitted
    REMOTE_LOOKUP = auto()  # outside the queue, while a connector finds out whether its KV can be loaded
    LOADING = auto()  # it has its row and pages, and awaits a connector that fills some of them, or the tower
    RUNNING = auto()
    PREEMPTED = auto()  # it keeps its row, and takes the tokens that come, until its steps in flight have landed
    DRAINING = auto()  # ended; it keeps its row until its steps in flight have landed, and their tokens are dropped
    DONE = auto()


NEXT = {
    State.WAITING: {State.HELD, State.REMOTE_LOOKUP, State.LOADING, State.RUNNING, State.DONE},
    State.HELD: {State.WAITING, State.DONE},
    State.REMOTE_LOOKUP: {State.WAITING, State.DONE},
    State.LOADING: {State.WAITING, State.RUNNING, State.DONE},
    State.RUNNING: {State.PREEMPTED, State.DRAINING, State.LOADING},  # the last only before its first step
    State.PREEMPTED: {State.WAITING, State.DRAINING},
    State.DRAINING: {State.DONE},
    State.DONE: set[State](),
}


class KVSource(Enum):
    """Where a sequence's next admission looks for the KV that the pool lacks."""

    TIERS = auto()
    REMOTE = auto()  # a connector has the whole prompt's
    NONE = auto()  # the tiers have just failed it


@dataclass(slots=True)
class PromptHits:
    """How many prompt tokens did not have to be computed when the sequence first ran."""

    cached: int = 0  # in the pool's prefix cache
    loaded: int = 0  # after those, by a connector
    is_from_tiers: bool = False  # then the loaded ones count as cached for the client
    tier_queries: int = 0  # tokens that the tiers were asked for


@dataclass(slots=True)
class HiddenCapture:
    """The tokens, from the first on, whose hidden states go to a connector."""

    wanted: int
    planned: int = 0  # those that will have gone once the steps in flight have landed


@dataclass(slots=True)
class DraftRecord:
    """How a sequence's draft tokens have fared since it took its row. The speculation package keeps it."""

    accepted: float = 0  # these two decay with each step
    verified: float = 0
    verified_in: int = 0  # the step of the latest result
    rejected_in: int = -1  # the latest step that rejected a draft token
    planned_in: int = -1  # the latest step that drafts
    in_flight: int = 0  # steps that draft
    is_barred: bool = False  # a step with its drafts had logits that were not finite
    num_caught_up: int = 0  # tokens whose KV a draft model has, at least


class Sequence:
    """The object's identity is the server's key for the request; an id from a client never is.

    A step visits hundreds of sequences, and each further object that it reads is a miss of the CPU's cache. So what
    every step needs is a field here, even if the request has it too.
    """

    __slots__ = (
        *("request", "order", "adapter_digest", "stop_tokens", "last_position", "state"),
        *("output", "num_tokens", "logprobs", "prompt_logprobs", "hashes", "hits", "num_cached"),
        *("waits_since", "turn", "num_uncached", "snapshot_blocks"),
        *("source", "exports_prompt", "capture"),
        *("row", "adapter_slot", "num_computed", "num_planned", "num_reserved", "steps_in_flight", "drafts"),
        *("last_step", "images_end"),
    )

    def __init__(self, request: Request, order: tuple[int, int], clock: int, block_size: int) -> None:
        self.request = request
        self.order = order  # its priority and its number of arrival; the lower is preempted last
        self.adapter_digest, self.stop_tokens = request.adapter_digest, request.stop_tokens
        self.last_position = len(request.prompt) + request.max_tokens - 1  # that token is never fed back
        self.images_end = request.images[-1].end if request.images else 0
        self.state = State.WAITING

        self.output: list[int] = []
        self.num_tokens = len(request.prompt)  # of the prompt and the output
        self.logprobs: list[Logprobs] = []  # one for each token of the output, if asked for
        self.prompt_logprobs: list[Logprobs] = []
        self.hashes = BlockHashes(request, self.output, block_size)
        self.hits = PromptHits()
        self.num_cached: int | None = None  # the hits that the client is told of; None until it first runs

        self.waits_since = clock  # it starts anew with a prefill, and then moves on unless another prompt passes
        self.turn: Turn = (order[0], math.inf, order[1], order[1])  # in the queue; last until it has been ranked
        self.num_uncached = 0  # the prompt's tokens that the cache lacked when it was last ranked
        self.snapshot_blocks: tuple[int, ...] = ()  # where its prompt is to leave snapshots of a recurrent state

        # What connectors have asked for.
        self.source = KVSource.TIERS
        self.exports_prompt = False
        self.capture: HiddenCapture | None = None

        # These hold while it has a row.
        self.row, self.adapter_slot = -1, NO_SLOT
        self.num_computed = 0  # tokens with KV now
        self.num_planned = 0  # tokens with KV once the steps in flight have landed, if all drafts are accepted
        self.num_reserved = 0  # tokens that have pages in every page table
        self.steps_in_flight = 0
        self.last_step = 0  # the number of the last step that it was a member of; counted only in a pipeline
        self.drafts = DraftRecord()

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    def move(self, state: State) -> None:
        assert state in NEXT[self.state], f"{self.state} -> {state}"
        self.state = state

    def begin(self) -> None:
        """Fixes the count of prefix hits, unless the sequence has run before."""
        if self.num_cached is None:
            self.num_cached = self.hits.cached + self.hits.loaded * self.hits.is_from_tiers

    def unbroken_run(self, position: int) -> range:
        """Returns the run of an image's tokens that has this position, or else that position alone."""
        runs = (run for each in self.request.images for run in each.runs if position in run)
        return next(runs, range(position, position + 1))

    @property
    def is_ranked(self) -> bool:
        return self.turn[1] != math.inf

    @property
    def has_begun(self) -> bool:
        return self.num_cached is not None

    @property
    def num_pending(self) -> int:
        """The tokens that the next step could compute: those known, or else the one that a step in flight samples."""
        known = self.num_tokens - self.num_planned
        return known if known > 0 else 1 if self.num_planned < self.last_position else 0

    @property
    def lacks_prompt_logprobs(self) -> bool:
        request = self.request
        return request.params.prompt_logprobs is not None and len(self.prompt_logprobs) < len(request.prompt) - 1

    @property
    def lacks_hidden_states(self) -> bool:
        return self.capture is not None and self.capture.planned < self.capture.wanted

    @property
    def max_skipped(self) -> int:
        """The most tokens whose KV may come from a cache. KV gives neither logprobs nor hidden states."""
        most = len(self.prompt_logprobs) if self.lacks_prompt_logprobs else self.num_tokens
        return min(most, self.capture.planned) if self.capture and self.lacks_hidden_states else most
