"""The leases under which a producer holds pages for consumers."""

import asyncio
import secrets
from dataclasses import dataclass

from monoserve.connectors.nixl.messages import Sample
from monoserve.connectors.protocol import EngineView, Prompt


@dataclass
class Lease:
    digest: bytes
    pages: list[int]
    sample: Sample | None
    expiry: asyncio.TimerHandle


def new_lease_id() -> str:
    """Returns an id that cannot be guessed, since whoever has it may read the pages and end the lease."""
    return secrets.token_hex(16)


class Leases:
    def __init__(self, engine: EngineView, duration_s: float) -> None:
        self._engine, self._figures = engine, engine.metrics.transfers
        self._duration_s = duration_s
        self._by_id: dict[str, Lease] = {}
        self.none_left = asyncio.Event()
        self.none_left.set()

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, lease_id: str) -> Lease | None:
        return self._by_id.get(lease_id)

    def begin_when_computed(self, lease_id: str, prompt: Prompt) -> None:
        def begin(pages: list[int]) -> None:
            token, params = prompt.first_token, prompt.request.first_token_params()
            sample = Sample(token, params) if token is not None and params else None
            self._by_id[lease_id] = Lease(prompt.digest(), pages, sample, self._time(lease_id))
            self._figures.leased_blocks += len(pages)
            self.none_left.clear()

        prompt.keep(begin)

    def renew(self, lease_id: str) -> None:
        if lease := self._by_id.get(lease_id):
            lease.expiry.cancel()
            lease.expiry = self._time(lease_id)

    def end(self, lease_id: str) -> bool:
        """Ends a lease, and returns whether it was still valid."""
        if not (lease := self._by_id.pop(lease_id, None)):
            return False
        lease.expiry.cancel()
        self._engine.release(lease.pages)
        self._figures.leased_blocks -= len(lease.pages)
        if not self._by_id:
            self.none_left.set()
        return True

    def end_all(self) -> None:
        for lease_id in list(self._by_id):
            self.end(lease_id)

    def _time(self, lease_id: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._duration_s, self._expire, lease_id)

    def _expire(self, lease_id: str) -> None:
        self._figures.expired_leases += self.end(lease_id)
