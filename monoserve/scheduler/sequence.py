"""A request's progress, as the host knows it."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from monoserve.core.cache import BlockKey
from monoserve.core.outputs import Logprobs
from monoserve.core.plan import NO_SLOT
from monoserve.core.request import Request
from monoserve.scheduler.blocks import hash_block, hash_salt


class State(Enum):
    WAITING = auto()
    HELD = auto()  # waiting, but not to be admitted
    SEEKING = auto()  # a connector is finding out whether its KV can be had from elsewhere
    LOADING = auto()  # it has its row and blocks, and a connector fills some of them
    RUNNING = auto()
    YIELDING = auto()  # preempted: it keeps its row, and the tokens that come, until its steps in flight land
    DRAINING = auto()  # ended: the same, but what those steps bring is dropped
    DONE = auto()


NEXT = {
    State.WAITING: {State.HELD, State.SEEKING, State.LOADING, State.RUNNING, State.DONE},
    State.HELD: {State.WAITING, State.DONE},
    State.SEEKING: {State.WAITING, State.DONE},
    State.LOADING: {State.WAITING, State.RUNNING, State.DONE},
    State.RUNNING: {State.YIELDING, State.DRAINING},
    State.YIELDING: {State.WAITING, State.DRAINING},
    State.DRAINING: {State.DONE},
    State.DONE: set[State](),
}


@dataclass(slots=True)
class DraftRecord:
    """How a sequence's drafts have fared, since it took its row."""

    hits: float = 0  # these two fade
    tries: float = 0
    judged_in: int = 0  # the step of the latest result
    fell_in: int = -1  # that of the latest in which a draft fell
    planned_in: int = -1  # that of the latest drafts
    in_flight: int = 0  # steps with drafts
    is_barred: bool = False  # a step with its drafts had logits that were not finite
    num_caught_up: int = 0  # tokens whose KV a draft model has, at least


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    """Its identity is the server's key for the request; no id from a client is ever one."""

    request: Request
    order: tuple[int, int]  # the lower is served first and preempted last
    _block_size: int
    # From the request. A step goes through hundreds of sequences, and each further object is a miss of the CPU's cache.
    adapter_digest: bytes = field(init=False)
    stop_tokens: frozenset[int] = field(init=False)
    last_position: int = field(init=False)  # that token is never fed back

    state: State = State.WAITING
    output: list[int] = field(default_factory=list)
    num_tokens: int = field(init=False)  # of the prompt and the output
    num_read: int = 0  # tokens of the output that its reader has taken
    weight_version: str = ""  # behind the last of the output
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    num_cached: int | None = None  # prefix hits at the first admission
    num_fetched: int = 0  # tokens after those, whose KV a connector brought
    num_recalled: int = 0  # those of them that came from a tier below the prefix cache
    num_sought: int = 0  # tokens that such tiers were asked for
    num_offered: int = 0  # blocks, from the first on, that a connector can fill at its next admission
    keeps_prompt: bool = False  # its prompt's blocks go to a connector too, once they are computed
    num_wanted: int = 0  # tokens, from the first on, whose hidden states go to a connector
    num_captured: int = 0  # those that will have gone once the steps in flight have landed
    _hashes: list[bytes] = field(init=False)  # a prompt's choices share the list, until one goes past the prompt

    # These hold while it has a row.
    row: int = -1
    adapter_slot: int = NO_SLOT
    blocks: list[int] = field(default_factory=list)
    num_planned: int = 0  # tokens with KV once the steps in flight have landed, if all their drafts stand
    num_computed: int = 0  # tokens with KV now
    num_published: int = 0  # blocks offered to the prefix cache
    era: int = 0  # the pool's, when it took its blocks
    has_copies: bool = False  # of blocks that the prefix cache had already
    steps_in_flight: int = 0
    drafts: DraftRecord = field(default_factory=DraftRecord)

    def __post_init__(self) -> None:
        request = self.request
        self.adapter_digest, self.stop_tokens = request.adapter_digest, request.stop_tokens
        self.num_tokens = len(request.prompt)
        self.last_position = self.num_tokens + request.max_tokens - 1
        self._hashes = [hash_salt(request.cache_salt, self.adapter_digest)]

    def share_hashes(self, other: "Sequence") -> None:
        """If both are choices of one prompt, that is then hashed once. Neither may have been planned yet."""
        if self.request.prompt is other.request.prompt and self._hashes == other._hashes:
            self._hashes = other._hashes

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    def move(self, state: State) -> None:
        assert state in NEXT[self.state], f"{self.state} -> {state}"
        self.state = state

    def begin(self) -> None:
        """Notes its prefix hits, unless it has begun before."""
        if self.num_cached is None:
            self.num_cached = self.num_computed - self.num_fetched

    @property
    def num_pending(self) -> int:
        """Tokens that the next step could compute: those known, or else the one that a step in flight is sampling."""
        known = self.num_tokens - self.num_planned
        return known if known > 0 else 1 if self.num_planned < self.last_position else 0

    @property
    def lacks_prompt_logprobs(self) -> bool:
        request = self.request
        return request.params.prompt_logprobs is not None and len(self.prompt_logprobs) < len(request.prompt) - 1

    @property
    def lacks_hidden_states(self) -> bool:
        return self.num_captured < self.num_wanted

    @property
    def max_loaded_tokens(self) -> int:
        """KV gives no logits and no hidden states, so a token is computed if either is still wanted of it."""
        most = len(self.prompt_logprobs) if self.lacks_prompt_logprobs else self.num_tokens
        return min(most, self.num_captured) if self.lacks_hidden_states else most

    @property
    def max_cached_blocks(self) -> int:
        """The last token is always computed, and its KV must not be written to a block that others may hold."""
        return min(self.max_loaded_tokens, self.num_tokens - 1) // self._block_size

    @property
    def num_prompt_blocks(self) -> int:
        return -(-len(self.request.prompt) // self._block_size)

    def prompt_hash(self) -> bytes:
        """Stands for the adapter, the salt and the whole prompt."""
        earlier = self.num_prompt_blocks - 1
        return hash_block(self.block_hash(earlier - 1), self.request.prompt[earlier * self._block_size :])

    def block_hash(self, index: int) -> bytes:
        """Stands for the adapter, the salt and every token up to the end of that block, which must be known."""
        while len(self._hashes) <= index + 1:
            if (place := len(self._hashes) - 1) == len(self.request.prompt) // self._block_size:
                self._hashes = self._hashes.copy()
            self._hashes.append(hash_block(self._hashes[-1], self._block_tokens(place)))
        return self._hashes[index + 1]

    def block_key(self, index: int) -> BlockKey:
        parent, salt = (self.block_hash(index - 1), "") if index else (None, self.request.cache_salt)
        adapter = self.request.adapter.id if self.request.adapter else None  # the cache must not keep it loaded
        return BlockKey(self.block_hash(index), parent, self._block_tokens(index), salt, adapter)

    def _block_tokens(self, index: int) -> "array[int]":
        prompt, start, end = self.request.prompt, index * self._block_size, (index + 1) * self._block_size
        tokens, length = array("i", prompt[start:end]), len(prompt)
        if end > length:
            tokens.fromlist(self.output[max(start - length, 0) : end - length])
        return tokens
