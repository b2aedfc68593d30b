"""What a connector is told, and what it may ask. All of it happens on the event loop, whether or not steps run.

A connector may hold blocks, but must give each back by a deadline of its own: sequences wait for them meanwhile.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from monoserve.core.needs import Needs
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.observe.metrics import Metrics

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
        """Stands for its cache salt and its tokens."""

    def keep(self, receive: Callable[[list[int]], None]) -> None:
        """Once it is computed, `receive` is given its blocks, and must release them.

        Its first choice may go on writing to the last of them, beyond the prompt's end.
        """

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
        """[block, layer, K/V, head, token, dim]. Its address holds until `release_pool`."""

    @property
    def metrics(self) -> Metrics: ...

    @property
    def weights(self) -> WeightsId: ...

    @property
    def is_awake(self) -> bool: ...

    @property
    def is_starved(self) -> bool:
        """Requests wait for nothing but blocks that connectors hold."""

    @property
    def backlog(self) -> int:
        """Tokens waiting to be computed."""

    def share(self, blocks: list[int]) -> None:
        """Takes a hold on blocks that someone holds already."""

    def release(self, blocks: list[int]) -> None: ...

    def end_fetches(self) -> None:
        """Cancels all `Prompt.fetch` work that has started."""

    async def prefill(
        self, tokens: list[int], params: SamplingParams, salt: str, priority: int, attend: Callable[[Prompt], None]
    ) -> None:
        """Computes a prompt for no client, and shows it to `attend` alone. Returns when that has ended, however."""


class Connector:
    """Every method does nothing unless it is overridden."""

    needs = Needs()
    flags: frozenset[str] = frozenset()  # the keys of `kv_transfer_params` that ask something of it

    def attach(self, engine: EngineView) -> None:
        """Once, before the event loop runs. It may block, and may raise StartupError."""

    def routes(self) -> Mapping[str, "Handler"]:
        """GET routes by path. They need the API key."""
        return {}

    def running(self) -> AbstractAsyncContextManager[None]:
        """Is entered for as long as the engine runs."""
        return nullcontext()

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
        """No KV from before now may be used again."""

    async def release_pool(self) -> None:
        """The pool's memory goes when this returns, so nothing may read or write it any more. It may be repeated."""

    async def restore_pool(self) -> None:
        """The pool has memory again. It may be repeated."""

    async def drain(self) -> None:
        """The server is shutting down, and waits for the handlers of `routes` to return."""
