"""The open generations, and which of them reads each sequence."""

import asyncio
from collections.abc import Iterator

from monoserve.core.outputs import Delta
from monoserve.device.streams import Event
from monoserve.engine.delivery import Courier, Mailbox
from monoserve.engine.generation import GROWTH_STEP, Generation
from monoserve.scheduler.sequence import Sequence


class Readers:
    def __init__(self) -> None:
        self._generations: dict[Mailbox, Generation] = {}
        self._addresses: dict[Sequence, tuple[Mailbox, int]] = {}  # with the sequence's index in its generation
        self._courier = Courier()

    def __iter__(self) -> Iterator[Generation]:
        return iter(self._generations.values())

    def add(self, generation: Generation) -> None:
        mailbox = generation.mailbox
        self._generations[mailbox] = generation
        self._addresses |= {sequence: (mailbox, index) for index, sequence in enumerate(generation.sequences)}

    def remove(self, generation: Generation) -> None:
        del self._generations[generation.mailbox]
        for sequence in generation.sequences:
            del self._addresses[sequence]

    def of(self, sequence: Sequence) -> Generation | None:
        address = self._addresses.get(sequence)
        return self._generations[address[0]] if address else None

    def deliver(self, deltas: list[tuple[Sequence, Delta]], weight_version: str) -> list[Sequence]:
        """Returns the unfinished sequences whose output has passed a multiple of GROWTH_STEP."""
        grown = []
        for sequence, delta in deltas:
            length = len(sequence.output)
            num_earlier = length - len(delta.tokens)
            if length - length % GROWTH_STEP > num_earlier and not delta.finish_reason:
                grown.append(sequence)
            is_behind = sequence.num_read < num_earlier and sequence.weight_version == weight_version
            # Readers fall behind when the host is busy. One that is due to come finds bare tokens in the sequence.
            if not is_behind or delta.finish_reason or delta.logprobs:
                mailbox, index = self._addresses[sequence]
                mailbox.deltas.append((index, delta))
                if not (versions := mailbox.weight_versions) or (delta.tokens and versions[-1] != weight_version):
                    mailbox.weight_versions = [*versions, weight_version]
                sequence.weight_version = weight_version
                self._courier.post(mailbox, urgent=not num_earlier or delta.finish_reason is not None)
        return grown

    async def give_way_until(self, landed: Event) -> None:
        """Lets readers run while the device does, and for longer only if one is overdue."""
        await asyncio.sleep(0)  # when the device is ahead of the host, nothing else would yield
        # A busy event loop keeps the GIL from the thread that waits for the device, so look between the readers' turns.
        while self._courier.busy and (self._courier.overdue or not landed.done()):  # noqa: ASYNC110
            await asyncio.sleep(0)

    async def give_way_if_urgent(self) -> None:
        """On a quiet server, a first or last token need not wait for a launch: the device has a step to go on with."""
        if self._courier.is_urgent_and_brief:
            while self._courier.busy:  # noqa: ASYNC110
                await asyncio.sleep(0)
