"""Has the masks of constrained sequences written, on a thread, while their step's forward pass runs."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from torch import Tensor

from monoserve.scheduler.sequence import Sequence, State
from monoserve.text.grammars.masks import Guide, MaskWriter

# Beside an event loop that is writing to streams, the thread gets the GIL only when all are served, and the device
# may run dry meanwhile. So the loop stands still for it, but not for as long as a slow grammar can take.
_RIGHT_OF_WAY_S = 5e-3


class Masking:
    def __init__(self, masks: Tensor) -> None:
        self._masks = masks
        self._guides: dict[Sequence, Guide] = {}
        self._planned: deque[list[Sequence]] = deque()  # for each plan not yet launched, who samples under a grammar
        self._launched: deque[list[Sequence]] = deque()  # the same, for each launch that lacks masks
        self._thread = ThreadPoolExecutor(1, "masks")
        self._writer: MaskWriter | None = None  # it starts threads of its own, so not before it is needed

    def arrived(self, sequences: list[Sequence]) -> None:
        self._guides |= {each: Guide(each.request, each.output) for each in sequences if each.request.grammar}

    def left(self, sequence: Sequence) -> None:
        self._guides.pop(sequence, None)

    def planned(self, members: list[Sequence]) -> None:
        guides = self._guides
        self._planned.append([m for m in members if m in guides and m.num_planned >= m.num_tokens] if guides else [])

    def launched(self) -> bool:
        """Whether the oldest plan, which is now launched, needs `write`."""
        if due := self._planned.popleft():
            self._launched.append(due)
        return bool(due)

    async def write(self) -> dict[Sequence, str]:
        """For the oldest step in flight. Returns the sequences whose grammars have failed, with the reasons."""
        due = [sequence for sequence in self._launched.popleft() if sequence.state is not State.DRAINING]
        if not due:
            return {}
        self._writer = self._writer or MaskWriter(self._masks.numpy().view(np.uint32))
        guides, rows = [self._guides[sequence] for sequence in due], [sequence.row for sequence in due]
        writing = self._thread.submit(self._writer.write, guides, rows)
        failed = writing.result() if wait([writing], _RIGHT_OF_WAY_S).done else await asyncio.wrap_future(writing)
        return {due[place]: reason for place, reason in failed.items()}

    def close(self) -> None:
        self._thread.shutdown()
        self._writer = None
