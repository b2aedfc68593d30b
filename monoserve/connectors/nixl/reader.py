"""Reads pages from one producer's pool, and measures the bandwidth."""

import asyncio
import logging
from collections.abc import Callable

import numpy as np
import torch

from monoserve.connectors.nixl.agent import Timing
from monoserve.connectors.nixl.agents import Agents
from monoserve.connectors.nixl.messages import Region
from monoserve.connectors.nixl.routes import NO_PAGE, Tables, has_same_head, merge_runs
from monoserve.connectors.protocol import EngineView
from monoserve.core.errors import PeerError

log = logging.getLogger(__name__)

_SLOWEST_RATE = 50e6  # bytes a second, under which a read counts as stuck
_TCP_RATE = 2e9  # GPU memory moves at a quarter of this over TCP, and well above it over anything else
_SET_UP_S = 0.02  # a first read, or a small one, takes up to this long on any transport


class Bandwidth:
    """Logs a peer's bandwidth. It goes by the fastest read, since any single read may have been delayed."""

    def __init__(self, url: str, between_gpus: bool) -> None:
        self._url = url
        self._may_warn = between_gpus
        self._logged_rate = 0.0

    def add(self, timing: Timing) -> None:
        rate = (num_bytes := timing.num_bytes) / timing.total_s
        if rate > 2 * self._logged_rate:
            self._logged_rate = rate
            about = self._url, rate / 1e9, num_bytes / 1e6, timing.total_s * 1e3
            log.info("KV from %s moves at %.3g GB/s (%.3g MB in %.3g ms)", *about)
        if rate > _TCP_RATE:
            self._may_warn = False
        elif self._may_warn and timing.total_s > _SET_UP_S + num_bytes / _TCP_RATE:
            self._may_warn = False
            log.warning(
                "GPU memory moves from %s at %.2g GB/s, so it probably goes over TCP. On one machine, each process "
                "must see the other's GPU, share its PID and IPC namespaces, and have cuda_ipc in any UCX_TLS. Between "
                "machines, both need an RDMA card that UCX_NET_DEVICES allows. UCX_PROTO_INFO=y shows the transport",
                self._url,
                rate / 1e9,
            )


class RemoteKVReader:
    def __init__(self, engine: EngineView, agents: Agents, url: str, regions: list[Region], timeout_s: float) -> None:
        self._engine, self._agents, self._producer, self._timeout_s = engine, agents, regions[0].agent, timeout_s
        pages, own = engine.rank_pool.pages, engine.rank_pool.page_map
        self._bandwidth = Bandwidth(url, pages.is_cuda and regions[0].gpu is not None)
        self._page_bytes = pages[0].nbytes * (engine.other_ranks.count + 1)  # about, if the stages are uneven
        self._lacks_head = bool(own.head_bytes) and not has_same_head(own, regions[0].page_map)
        self._pending_bytes = 0
        agents.meet(regions)
        if self._lacks_head:
            log.warning(
                "The prefill server at %s lacks this server's EAGLE-3 head, which will thus draft without seeing the "
                "prompt; for better drafts, give both the same --speculative-config and --decode-context-parallel-size",
                url,
            )

    async def read(
        self, wanted: Tables, sources: Tables, closed: asyncio.Future[str], close: Callable[[str], None]
    ) -> None:
        """Reads pages, and closes the link if the read fails or is late.

        However this call ends, the target pages stay held until the read itself has ended.
        """
        engine, figures = self._engine, self._engine.metrics.transfers
        targets = [page for table in wanted for page in table if page != NO_PAGE]
        num_bytes, quarantined = len(targets) * self._page_bytes, 0
        is_first_in_line = not self._pending_bytes  # otherwise its time includes that of earlier reads
        self._pending_bytes += num_bytes
        seconds = self._timeout_s + self._pending_bytes / _SLOWEST_RATE
        alarm = asyncio.get_running_loop().call_later(seconds, close, "a read is late; can UCX reach it?")

        def settle(reading: asyncio.Future[Timing]) -> None:
            alarm.cancel()
            engine.release(targets)
            figures.quarantined_blocks -= quarantined
            if error := reading.exception():
                close(f"a read has failed: {error}")
            else:
                self._observe(reading.result(), is_first_in_line)
            self._pending_bytes -= num_bytes
            settled.set_result(None)

        engine.share(targets)
        settled = asyncio.get_running_loop().create_future()
        asyncio.wrap_future(self._agents.read(self._producer, wanted, sources)).add_done_callback(settle)
        try:
            await asyncio.wait([settled, closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not settled.done():
                quarantined = len(targets)
                figures.quarantined_blocks += quarantined
        if closed.done():
            raise PeerError(closed.result())
        if self._lacks_head:
            engine.fence(engine.transfer(lambda: self._blank_head([page for page in wanted[0] if page != NO_PAGE])))

    def detach(self) -> asyncio.Future[object]:
        detached = asyncio.wrap_future(self._agents.detach(self._producer))
        # It fails only if a rank is lost, which the engine reports.
        detached.add_done_callback(asyncio.Future.exception)
        return detached

    def _blank_head(self, pages: list[int]) -> None:
        """Zeroes the EAGLE head's part of these pages. If that held NaN, no draft would ever be accepted."""
        pool = self._engine.rank_pool
        rests = pool.pages.view(torch.uint8)[:, pool.page_map.served_bytes :]
        for first, _, length in merge_runs(np.array([[page, page, 1] for page in pages])).tolist() if pages else ():
            rests[first : first + length].zero_()

    def _observe(self, timing: Timing, is_first_in_line: bool) -> None:
        metrics = self._engine.metrics
        metrics.post_time.observe(timing.post_s)
        metrics.read_time.observe(timing.total_s)
        metrics.read_bytes.observe(timing.num_bytes)
        metrics.descriptors.observe(timing.descriptors)
        if is_first_in_line:
            self._bandwidth.add(timing)
