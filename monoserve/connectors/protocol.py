"""What a connector may ask of a request, of a prompt and of the engine. All of it is for the event loop alone.

A connector moves *pages*, which are opaque and of equal size, and are named by their index in `EngineView.pool`. A page
holds one block of tokens for some of the model's layers, or for all of them if they keep the same state. Wherever a
name here says "block", it means such a page.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from monoserve.core.cache import BlockKey, CacheChange
from monoserve.core.capacity import Capacity
from monoserve.core.images import PlacedImage
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.device.streams import Event
from monoserve.observe.metrics import Metrics
from monoserve.ranks.others import OtherRanks
from monoserve.runner.pool import RankPool
from monoserve.scheduler.hidden_ring import HiddenSpan

Params = Mapping[str, Any]

ONE_GPU_ONLY = (
    "a connector of your own cannot move pages of a model on several GPUs, since it would see only rank 0's part of "
    "each; use --kv-offload-gb or --kv-role, or one GPU"
)


class WeightsId(NamedTuple):
    version: str
    checksum: str  # empty unless a connector needs it


class ImageFile(NamedTuple):
    """One of a prompt's images, in the form in which another server can take it."""

    file: bytes
    options: bytes  # as in `Image`
    runs: list[tuple[int, int]]  # the start and the end of each run of tokens that it replaces

    @classmethod
    def of(cls, placed: PlacedImage) -> "ImageFile":
        return cls(placed.image.file, placed.image.options, placed.bounds)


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
    """One prompt of a request, with all its choices.

    Its KV is a list of pages: those that a server needs to go on from the prompt's end. That list has the same length
    and order on every server with the same cache groups. With recurrent layers, it reaches only to the prompt's last
    snapshot, and the server that loads it computes the tokens after that.
    """

    @property
    def request(self) -> Request: ...

    @property
    def num_blocks(self) -> int:
        """The length of that list. Some of the pages may be partly filled."""

    @property
    def progress(self) -> int:
        """A number that grows while the prompt is being computed."""

    @property
    def first_token(self) -> int | None:
        """The first choice's first token, once there is one."""

    def count_missing(self) -> int:
        """Returns how many of the prompt's tokens would have to be computed now, and could be loaded instead."""

    def digest(self) -> bytes:
        """Returns a hash of the prompt's adapter, cache salt, tokens and images."""

    def keep(self, receive: Callable[[list[int]], None]) -> None:
        """Has `receive` called with the prompt's pages once it is computed. `receive` must release them.

        The first choice may go on writing to a partly filled page, beyond the prompt's end. It may also need the
        room of the windows and snapshots that it has left behind, so their release must not wait for the request's end.
        """

    def capture(self, receive: Callable[[int, HiddenSpan], None], with_output: bool = False) -> None:
        """Has `receive` called with a choice's index and its hidden states, in order. It must release each span.

        Without output, only the first choice has states. With it, a few may follow a choice's end. They begin again at
        position 0 if the weights change within the prompt. This needs `Needs.hidden_layers`, and rules a fetch out.
        """

    def fail(self, error: Exception) -> None:
        """Ends the whole request with this error."""

    def fetch(self, work: Callable[[], Awaitable[None]]) -> None:
        """Keeps the prompt out of the queue while `work` runs, unless an earlier connector has asked for that.

        The prompt is computed unless `work` calls `loaded`. If `work` raises, the request fails. It starts once the
        engine is awake, and is cancelled if the request ends, the engine pauses or KV is dropped.
        """

    async def reserve(self) -> dict[int, int]:
        """For `work`: waits for the prompt's turn, and returns the pages to fill, by their place in its list.

        They are the prompt's until `work` ends. A write that could outlast that needs `EngineView.share`.
        """

    def loaded(self, first_token: int | None = None) -> None:
        """For `work`: the reserved pages hold the right KV, for certain. The full ones enter the prefix cache.

        `first_token` saves a step. It must have been sampled with the request's `first_token_params`.
        """


class EngineView(Protocol):
    # The engine

    @property
    def capacity(self) -> Capacity:
        """Sizes such as `block_size`, `num_blocks` and `max_model_len`."""

    @property
    def metrics(self) -> Metrics:
        """For monoserve's own connectors. Its fields may change in any release."""

    @property
    def weights(self) -> WeightsId: ...

    @property
    def is_awake(self) -> bool:
        """True if a request that came now would not have to wait for an operator."""

    @property
    def is_starved(self) -> bool:
        """True if requests wait for nothing but pages that connectors hold."""

    @property
    def backlog(self) -> int:
        """The tokens that wait to be computed."""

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
        images: Sequence[ImageFile] = (),
    ) -> None:
        """Computes a prompt for no client, and shows it to `attend` alone. Returns when that has ended, in any way.

        It raises InvalidRequest if the prompt is refused, as it is when no loaded adapter has that digest.
        """

    # Pages

    @property
    def pool(self) -> Tensor:
        """[page, element], in the KV cache's dtype. Each page is contiguous. The address holds until `release_pool`.

        The served model's KV comes first in a page, and an EAGLE head's follows it. With several GPUs, it raises.
        """

    @property
    def rank_pool(self) -> RankPool:
        """Rank 0's part of the pool. Like `other_ranks`, it is for monoserve's own connectors, and may change."""

    @property
    def other_ranks(self) -> OtherRanks: ...

    def share(self, blocks: list[int]) -> None:
        """Takes a hold on pages that someone holds already."""

    def release(self, blocks: list[int]) -> None:
        """Gives up one hold on each page."""

    def find(self, block_hash: bytes) -> int | None:
        """Returns the page that has this hash now."""

    def next_evictions(self, count: int) -> dict[int, BlockKey]:
        """Returns the pages that a tier would be offered if `count` were taken from the pool, in that order."""

    def transfer(self, work: Callable[[], object]) -> Event:
        """Queues copies on the transfer stream. On a CPU, `work` runs later, on another thread."""

    def fence(self, event: Event) -> None:
        """Makes all later steps and fetches wait for this event of the transfer stream."""

    def announce(self, change: CacheChange) -> None:
        """Tells all connectors of a change in the caller's own tier."""

    # Hidden states

    @property
    def hidden_pool(self) -> Tensor:
        """[token, layer, hidden size], on the host. A span's `place` is a slice of it."""

    @property
    def hidden_usage(self) -> float:
        """The share of `hidden_pool` that is taken. Near 1, the requests that want hidden states pause."""

    def release_span(self, span: HiddenSpan) -> None: ...
