"""A producer's end of one link: serves the consumer's requests, and ends its leases when the link ends."""

import asyncio
from dataclasses import dataclass

import msgspec

from monoserve.connectors.nixl import messages as m
from monoserve.connectors.nixl.leases import Leases, new_lease_id
from monoserve.connectors.protocol import EngineView, Prompt, WeightsId

_ASKS = msgspec.msgpack.Decoder(m.Ask)
_LOOKS = 10  # checks of a prompt's progress within one `patience_s`


@dataclass
class _Prefill:
    task: asyncio.Task[None]
    num_tokens: int


class ProducerSession:
    def __init__(self, engine: EngineView, leases: Leases, channel: m.Channel) -> None:
        self.ended = asyncio.get_running_loop().create_future()
        self.is_closing = False
        self._engine, self._leases, self._channel = engine, leases, channel
        self._lease_ids: dict[int, str] = {}  # by ticket
        self._prefills: dict[int, _Prefill] = {}

    async def serve(self) -> None:
        try:
            async for frame in self._channel.frames():
                self._answer(_ASKS.decode(frame))
        finally:
            for ticket in list(self._lease_ids):
                self._end(ticket)
            self._channel.stop()
            self.ended.set_result(None)

    def refuse_prefills(self, reason: str) -> None:
        for ticket in list(self._prefills):
            self._refuse(ticket, reason)

    def withdraw(self) -> None:
        self._channel.send(m.Withdraw())

    def _answer(self, ask: m.Ask) -> None:
        if isinstance(ask, m.Ping):
            for lease_id in self._lease_ids.values():
                self._leases.renew(lease_id)
            own = sum(prefill.num_tokens for prefill in self._prefills.values())
            self._channel.send(m.Pong(max(self._engine.backlog - own, 0)))
        elif isinstance(ask, m.Release):
            was_granted = ask.ticket in self._lease_ids and ask.ticket not in self._prefills
            was_held = self._end(ask.ticket)
            self._engine.metrics.transfers.late_releases += was_granted and not was_held
            self._channel.send(m.Released(ask.ticket, was_held))
        elif ask.ticket in self._lease_ids:
            raise msgspec.ValidationError(f"ticket {ask.ticket} is open already")
        elif isinstance(ask, m.Claim):
            self._lease_ids[ask.ticket] = ask.lease
            self._grant(ask.ticket, "its lease has ended, or never was")
        elif self.is_closing or not self._engine.is_awake:
            self._refuse(ask.ticket, "it is shutting down" if self.is_closing else "it is paused or asleep")
        elif ask.weights != self._engine.weights:
            self._refuse(ask.ticket, "it has other weights", self._engine.weights)
        else:
            self._lease_ids[ask.ticket] = lease_id = new_lease_id()
            self._prefills[ask.ticket] = _Prefill(asyncio.create_task(self._prefill(ask, lease_id)), len(ask.tokens))

    async def _prefill(self, ask: m.Prefill, lease_id: str) -> None:
        watchers, reason = [], "the prompt was aborted there, or failed"

        def attend(prompt: Prompt) -> None:
            self._leases.begin_when_computed(lease_id, prompt)
            watchers.append(asyncio.create_task(self._watch(ask, prompt)))

        try:
            await self._engine.prefill(
                ask.tokens, ask.params, ask.salt, ask.priority, attend, ask.adapter_digest, ask.images
            )
        except Exception as error:  # whatever it is, the consumer waits for an answer
            reason = str(error)
        except asyncio.CancelledError:
            self._leases.end(lease_id)  # the lease may have begun since the task was cancelled
            raise
        finally:
            for watcher in watchers:
                watcher.cancel()
        del self._prefills[ask.ticket]
        self._grant(ask.ticket, reason)

    async def _watch(self, ask: m.Prefill, prompt: Prompt) -> None:
        """Refuses a prefill that makes no progress. Pings alone would not show a stuck queue or a step that hangs."""
        best, idle_looks = 0, 0
        while idle_looks < _LOOKS:
            await asyncio.sleep(ask.patience_s / _LOOKS)
            best, idle_looks = max(best, prompt.progress), 0 if prompt.progress > best else idle_looks + 1
        if ask.ticket in self._prefills:
            self._refuse(ask.ticket, "it is too busy (--remote-prefill-timeout)")

    def _grant(self, ticket: int, or_else: str) -> None:
        if lease := self._leases.get(lease_id := self._lease_ids[ticket]):
            self._leases.renew(lease_id)
            self._channel.send(m.Granted(ticket, self._engine.weights, lease.digest, lease.pages, lease.sample))
        else:
            self._refuse(ticket, or_else, self._engine.weights)

    def _refuse(self, ticket: int, reason: str, weights: WeightsId | None = None) -> None:
        self._end(ticket)
        self._channel.send(m.Refused(ticket, weights, reason))

    def _end(self, ticket: int) -> bool:
        if prefill := self._prefills.pop(ticket, None):
            prefill.task.cancel()
        return self._leases.end(self._lease_ids.pop(ticket, ""))
