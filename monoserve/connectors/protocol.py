"""What a connector is told, and what it may ask. All of it happens on the event loop, whether or not steps run,
unless a method says otherwise.

A connector may hold blocks, but must give each back by a deadline of its own: sequences wait for them meanwhile.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from monoserve.core.cache import BlockKey, CacheChange
from monoserve.core.capacity import Capacity
from monoserve.core.needs import Needs
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.device.streams import Event
from monoserve.observe.metrics import Metrics
from monoserve.scheduler.ring import HiddenSpan

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler

Params = Mapping[str, Any]


class WeightsId(NamedTuple):
    version: str
    checksum: str  # empty unless a connector needs it


@dataclass
class Exchange:
    """The `kv_transfer_params` of one HTTP request, and of its reply."""

    params: Params = field(default_factory=dict)
    is_streamed: bool = False
    address: tuple[str, int] = ("", 0)  # ours, as the request reached it
    reply: dict[str, Any] = field(default_factory=dict)
    # Each is awaited with every choice's tokens, once all have ended well. It may add to `reply`, or raise.
    before_reply: list[Callable[[Sequence[Sequence[int]]], Awaitable[None]]] = field(default_factory=list)
    was_answered: bool = False  # `reply` has been handed to the network


class Prompt(Protocol):
    """One prompt of a request, with all its choices."""

    @property
    def request(self) -> Request: ...

    @property
    def num_blocks(self) -> int:
        """The last of them may be partly filled."""

    @property
    def progress(self) -> int:
        """Grows while it is being computed."""

    @property
    def first_token(self) -> int | None:
        """Of its first choice, once there is one."""

    def count_missing(self) -> int:
        """How many of its tokens would have to be computed now, and could be loaded instead."""

    def digest(self) -> bytes:
        """Stands for its adapter, its cache salt and its tokens."""

    def keep(self, receive: Callable[[list[int]], None]) -> None:
        """Once it is computed, `receive` is given its blocks, and must release them.

        Its first choice may go on writing to the last of them, beyond the prompt's end.
        """

    def capture(self, receive: Callable[[int, HiddenSpan], None], with_output: bool = False) -> None:
        """`receive` is given a choice's index and its hidden states, in order, and must release each span.

        Without output, there are only the first choice's. With it, a few may follow a choice's end. They begin again at
        position 0 if the weights change within the prompt. This needs `Needs.hidden_layers`, and rules a fetch out.
        """

    def fail(self, error: Exception) -> None:
        """Ends the whole request with this error."""

    def fetch(self, work: Callable[[], Awaitable[None]]) -> None:
        """Keeps it out of the queue while `work` runs, unless an earlier connector has asked for that.

        Unless `work` calls `loaded`, the prompt is computed; if it raises, the request fails. It starts once the engine
        is awake, and is cancelled if the request ends, the engine pauses or KV is dropped.
        """

    async def reserve(self) -> dict[int, int]:
        """For `work`: waits for its turn, and returns the blocks to fill, by their place in the prompt.

        They are the prompt's until `work` ends. A write that could outlast that needs `share`.
        """

    def loaded(self, first_token: int | None = None) -> None:
        """For `work`: those blocks hold the right KV, for certain. The full ones enter the prefix cache.

        `first_token` saves a step. It must have been sampled with the request's `first_token_params`.
        """


class EngineView(Protocol):
    @property
    def pool(self) -> Tensor:
        """[block, layer, K/V, head, token, dim]. Its address holds until `release_pool`.

        With an EAGLE head, further layers follow the model's, and hold the head's KV in a shape of its own.
        """

    @property
    def hidden_pool(self) -> Tensor:
        """[token, layer, hidden size], on the host. A span's `place` is a slice of it."""

    @property
    def hidden_usage(self) -> float:
        """The share of that which is taken. Near 1, the requests that want hidden states stand still."""

    @property
    def capacity(self) -> Capacity:
        """Such as `block_size`, `num_blocks` and `max_model_len`."""

    @property
    def metrics(self) -> Metrics:
        """For monoserve's own connectors. Its fields may change in any release."""

    @property
    def weights(self) -> WeightsId: ...

    @property
    def is_awake(self) -> bool:
        """A request that came now would not have to wait for an operator."""

    @property
    def is_starved(self) -> bool:
        """Requests wait for nothing but blocks that connectors hold."""

    @property
    def backlog(self) -> int:
        """Tokens waiting to be computed."""

    def share(self, blocks: list[int]) -> None:
        """Takes a hold on blocks that someone holds already."""

    def release(self, blocks: list[int]) -> None:
        """Gives up one hold on each."""

    def release_span(self, span: HiddenSpan) -> None: ...

    def find(self, block_hash: bytes) -> int | None:
        """The block of the pool that holds this now."""

    def next_evictions(self, count: int) -> dict[int, BlockKey]:
        """The cached blocks that the next `count` to be taken would evict, in that order."""

    def transfer(self, work: Callable[[], object]) -> Event:
        """Queues copies on the transfer stream. On a CPU, `work` runs later, on another thread."""

    def fence(self, event: Event) -> None:
        """No step that is launched from now on, and no fetch, begins before this event of the transfer stream."""

    def announce(self, change: CacheChange) -> None:
        """Tells all connectors of a change in a tier of its own."""

    def end_fetches(self) -> None:
        """Cancels all `Prompt.fetch` work that has started."""

    async def prefill(
        self,
        tokens: list[int],
        params: SamplingParams,
        salt: str,
        priority: int,
        attend: Callable[[Prompt], None],
        adapter_digest: bytes = b"",
    ) -> None:
        """Computes a prompt for no client, and shows it to `attend` alone. Returns when that has ended, however.

        It raises InvalidRequest if the prompt is refused, as it is when no loaded adapter has that digest.
        """


class Connector:
    """Every method does nothing unless it is overridden."""

    needs = Needs()
    keys: frozenset[str] = frozenset()  # the keys of `kv_transfer_params` that ask something of it
    open_paths: frozenset[str] = frozenset()  # those of `routes` whose handlers authenticate the caller themselves

    def attach(self, engine: EngineView) -> None:
        """Once, before the event loop runs. It may block, and may raise StartupError."""

    def routes(self) -> Mapping[str, "Handler"]:
        """aiohttp handlers of GET routes, by path. All but `open_paths` need the API key. An LLM serves no routes."""
        return {}

    def running(self) -> AbstractAsyncContextManager[None]:
        """Is entered for as long as the engine runs."""
        return nullcontext()

    def close(self) -> None:
        """An LLM has been closed, or start-up has failed, perhaps before `attach`. It may block.

        A server's process ends without this call, so what must happen at any end belongs in `running`.
        """

    def check(self, exchange: Exchange, num_prompts: int) -> None:
        """Raises InvalidRequest if it cannot do as asked. Any thread may call this."""

    def attend(self, exchange: Exchange, prompts: Sequence[Prompt]) -> AbstractContextManager[None]:
        """Is entered for as long as a request that passed `check` is open."""
        return nullcontext()

    def refused(self, params: Params) -> None:
        """A request has ended without being attended. Its `params` may be anything."""

    def starved(self) -> None:
        """`EngineView.is_starved` has just been found true."""

    def paused(self) -> None:
        """No step will run until an operator says so."""

    def kv_dropped(self) -> None:
        """Nothing that is in the pool now may be used again."""

    def cache_changed(self, change: CacheChange) -> None:
        """In any tier. One that keeps KV must drop the keys that are "forgotten", and all at "cleared"."""

    async def release_pool(self) -> None:
        """The pool's memory goes when this returns, so nothing may read or write it any more. It may be repeated."""

    async def restore_pool(self) -> None:
        """The pool has memory again. It may be repeated."""

    async def drain(self) -> None:
        """The server is shutting down, and waits for the handlers of `routes` to return."""

    # The rest is for a tier below the pool, and is called only with `Needs.evicted_blocks`. It reads and writes the
    # pool through `EngineView.transfer` alone, whose order keeps its copies apart.

    def evicting(self, blocks: Mapping[int, BlockKey]) -> None:
        """The last chance to copy them. They are written next, so a copy that has not ended needs a `fence`."""

    def pool_moved(self) -> None:
        """`EngineView.next_evictions` may have changed."""

    async def spill(self) -> None:
        """All cached blocks are evicted when this returns. It can copy them without holding up the event loop."""

    def count_blocks(self, hashes: Sequence[bytes]) -> int:
        """How many of these, from the first on, it could bring back."""
        return 0

    async def recall(self, hashes: Sequence[bytes], blocks: Sequence[int]) -> int:
        """Fills as many of these blocks as it can, from the first on, and returns how many. The rest are computed.

        Steps go on meanwhile. It may return a moment before its copies end, behind a `fence`, and is cancelled at
        --stall-timeout.
        """
        return 0
