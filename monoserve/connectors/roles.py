"""The roles that a connector can play. The engine tells each event to the connectors that have its role.

Every method does nothing unless it is overridden, and runs on the event loop unless it says otherwise. Connectors are
called whether or not steps run. One that holds pages must give each back by a deadline of its own, because sequences
wait for them meanwhile.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from monoserve.connectors.protocol import EngineView, Exchange, Params, Prompt
from monoserve.core.cache import BlockKey, CacheChange
from monoserve.core.needs import Needs

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler


class BaseConnector:
    """The life cycle that all connectors share."""

    needs = Needs()
    open_paths: frozenset[str] = frozenset()  # those of `routes` whose handlers authenticate the caller themselves

    def attach(self, engine: EngineView) -> None:
        """Is called once, before the event loop runs. It may block, and may raise StartupError."""

    def routes(self) -> Mapping[str, "Handler"]:
        """Returns aiohttp handlers of GET routes, by path. All but `open_paths` need the API key. An LLM has none."""
        return {}

    def running(self) -> AbstractAsyncContextManager[None]:
        """Is entered for as long as the engine runs."""
        return nullcontext()

    async def drain(self) -> None:
        """The server is shutting down, and waits for the handlers of `routes` to return."""

    def close(self) -> None:
        """An LLM has been closed, or start-up has failed, perhaps before `attach`. It may block.

        A server's process ends without this call, so whatever must happen at any end belongs in `running`.
        """


class RequestHandler(BaseConnector):
    """Acts on requests: it may load a prompt's KV, keep that KV, read hidden states, or add to the reply."""

    keys: frozenset[str] = frozenset()  # the keys of `kv_transfer_params` that ask something of it

    def check(self, exchange: Exchange, num_prompts: int) -> None:
        """Raises InvalidRequest if the connector cannot do as asked. Any thread may call this."""

    def attend(self, exchange: Exchange, prompts: Sequence[Prompt]) -> AbstractContextManager[None]:
        """Is entered for as long as a request that passed `check` is open."""
        return nullcontext()

    def refused(self, params: Params) -> None:
        """A request has ended before `attend`. Its `params` may be anything."""


class PoolUser(BaseConnector):
    """Holds pages or maps the pool, and so must hear when that is in the engine's way."""

    def starved(self) -> None:
        """`EngineView.is_starved` has just been found true."""

    def paused(self) -> None:
        """No step will run until an operator says so."""

    def kv_dropped(self) -> None:
        """Nothing that is in the pool now may be used again."""

    async def release_pool(self) -> None:
        """The pool's memory goes when this returns, so nothing may read or write it any more. It may be repeated."""

    async def restore_pool(self) -> None:
        """The pool has memory again. It may be repeated."""


class CacheObserver(BaseConnector):
    """Follows what the prefix cache and the tiers below it hold."""

    def cache_changed(self, change: CacheChange) -> None:
        """A connector that keeps KV must drop the keys that are "forgotten", and all keys at "cleared"."""


class Tier(CacheObserver):
    """Keeps the pages that the pool evicts, and brings them back. It is called only with `Needs.evicted_blocks`.

    It reads and writes the pool through `EngineView.transfer` alone, whose order keeps its copies apart.
    """

    needs = Needs(evicted_blocks=True)
    # Spare pages lay behind a sliding window, where few requests will ever resume. With False, `evicting` leaves
    # them out. That is safe only for a tier that copies no page before `evicting` or `next_evictions` has named it.
    takes_spare_pages = True

    def evicting(self, blocks: Mapping[int, BlockKey]) -> None:
        """This is the last chance to copy these pages. A copy that has not ended by the return needs a `fence`."""

    def pool_moved(self) -> None:
        """`EngineView.next_evictions` may have changed."""

    async def spill(self) -> None:
        """All cached pages are evicted when this returns, so it can copy them without holding up the event loop."""

    def count_blocks(self, hashes: Sequence[bytes]) -> int:
        """Returns how many of these hashes, from the first on, the tier could bring back."""
        return 0

    async def recall(self, hashes: Sequence[bytes], blocks: Sequence[int]) -> int:
        """Fills as many of these pages as it can, from the first on, and returns how many. The rest is computed.

        Steps go on meanwhile. It may return a moment before its copies end, behind a `fence`, and is cancelled at
        --stall-timeout.
        """
        return 0


class Connector(RequestHandler, PoolUser, Tier):
    """Has every role, so that a subclass need only override what it uses."""

    needs = Needs()
