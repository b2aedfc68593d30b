"""The NIXL agents of all ranks. Each rank reads its own part of the pages, from those of a producer that have it.

Whatever is asked of them has ended only when it has on every rank, whether it succeeded or not.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from monoserve.connectors.interfaces import without_zone
from monoserve.connectors.nixl.agent import Agent, Timing
from monoserve.connectors.nixl.library import import_nixl
from monoserve.connectors.nixl.messages import Region
from monoserve.connectors.nixl.routes import Routes, Tables
from monoserve.connectors.protocol import EngineView
from monoserve.core.errors import PeerError, StartupError
from monoserve.core.settings import TransferSettings
from monoserve.ranks.answering import in_line
from monoserve.ranks.others import ALONE, when_all_end
from monoserve.runner.pool import RankPool

T = TypeVar("T")


class RankAgent:
    """One rank's agent. A producer is named by the agent of its rank 0."""

    def __init__(self, pool: RankPool, rank: int, host: str) -> None:
        self._pool, self._rank, self._host, self._agent = pool, rank, host, Agent(pool.page_map)
        self._producers: dict[str, tuple[list[Region], Routes | PeerError]] = {}

    def import_and_start(self, settings: TransferSettings, server: str) -> None:
        """Is for the other ranks. Rank 0 has imported NIXL before its weights."""
        import_nixl(self._pool.pages.is_cuda, settings, without_zone(server), without_zone(self._host))
        self.start()

    def start(self) -> None:
        self._agent.start()

    def stop(self) -> None:
        self._agent.stop()

    @in_line
    def open(self, readable: bool) -> Future[Region]:
        return self._agent.open(self._pool.pages, readable)

    @in_line
    def close(self) -> Future[None]:
        return self._agent.close()

    @in_line
    def meet(self, regions: list[Region]) -> None:
        routes: Routes | PeerError
        try:
            routes = Routes(self._pool.page_map, [region.page_map for region in regions], self._rank)
        except (PeerError, ArithmeticError) as error:
            routes = PeerError(f"its pages cannot be matched with ours: {error}")
        self._producers[regions[0].agent] = regions, routes

    @in_line
    def read(self, producer: str, targets: Tables, sources: Tables) -> Future[list[Timing]]:
        regions, routes = self._producers[producer]
        if isinstance(routes, PeerError):
            (refused := Future[list[Timing]]()).set_exception(routes)
            return refused
        pages = self._pool.pages
        runs = routes.runs(targets, sources, pages.stride(0) * pages.itemsize, [each.page_stride for each in regions])
        return when_all_end([self._agent.read(regions[rank], each) for rank, each in runs.items()])

    @in_line
    def detach(self, producer: str) -> Future[list[None]]:
        regions, _ = self._producers.pop(producer)
        return when_all_end(list(map(self._agent.detach, regions)))


class Agents:
    """Rank 0's hold on the agents of one role. Its futures fail with PeerError."""

    def __init__(self, role: str, settings: TransferSettings, server: str) -> None:
        self._role, self._settings, self._server = role, settings, server
        self._own: RankAgent | None = None
        self._others = ALONE

    def start(self, engine: EngineView) -> list[Region]:
        """Starts and opens the agents. This blocks."""
        self._others = engine.other_ranks
        self._own = RankAgent(engine.rank_pool, 0, self._others.host)
        with self._others.alongside(f"{self._role}.import_and_start", self._settings, self._server):
            self._own.start()
        try:
            return self.open().result()
        except PeerError as error:
            message = f"NIXL could not start ({error}); the lines above have the cause, often a UCX_ variable"
            raise StartupError(message) from None

    def stop(self) -> None:
        """Stops this rank's agent, as `Agent.stop` does. The others end with their processes."""
        if self._own:
            self._own.stop()

    def open(self) -> Future[list[Region]]:
        return self._on_all("open", (self._role == "producer",), Region, list)

    def close(self) -> Future[object]:
        return self._on_all("close", (), Any, list)

    def meet(self, regions: list[Region]) -> None:
        assert self._own
        self._others.tell(f"{self._role}.meet", regions)
        self._own.meet(regions)

    def read(self, producer: str, targets: Tables, sources: Tables) -> Future[Timing]:
        return self._on_all("read", (producer, targets, sources), list[Timing], _together)

    def detach(self, producer: str) -> Future[object]:
        return self._on_all("detach", (producer,), Any, list)

    def _on_all(
        self, method: str, arguments: tuple[object, ...], returns: Any, combine: Callable[[list[Any]], T]
    ) -> Future[T]:
        others, result = self._others.call(f"{self._role}.{method}", *arguments, returns=returns), Future[T]()
        result.set_running_or_notify_cancel()

        def settle(both: Future[list[Any]]) -> None:
            if error := both.exception():
                result.set_exception(PeerError(str(error)))
            else:
                own, theirs = both.result()
                result.set_result(combine([own, *theirs]))

        when_all_end([getattr(self._own, method)(*arguments), others]).add_done_callback(settle)
        return result


def _together(by_rank: list[list[Timing]]) -> Timing:
    """The reads run side by side."""
    posts, totals, descriptors, sizes = zip(
        Timing(0, 1e-9, 0, 0), *(each for own in by_rank for each in own), strict=True
    )
    return Timing(max(posts), max(totals), sum(descriptors), sum(sizes))
