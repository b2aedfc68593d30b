"""Has the masks of constrained sequences written, on a thread, while their step's forward pass runs."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from torch import Tensor

from monoserve.core.plan import Plan
from monoserve.scheduler.sequence import Sequence, State
from monoserve.text.grammars.masks import GrammarState, MaskRequest, MaskWriter

# Beside an event loop that is writing to streams, the thread gets the GIL only when all are served, and the device
# may run dry meanwhile. So the loop stands still for it, but not for as long as a slow grammar can take.
_RIGHT_OF_WAY_S = 5e-3


class Masking:
    def __init__(self, masks: Tensor) -> None:
        self._masks = masks
        self._guides: dict[Sequence, GrammarState] = {}
        # For each plan not yet launched, the members that sample under a grammar; and for each launch that lacks masks.
        self._planned: deque[dict[int, Sequence]] = deque()
        self._launched: deque[dict[int, Sequence]] = deque()
        self._thread = ThreadPoolExecutor(1, "masks")
        self._writer: MaskWriter | None = None  # it starts threads of its own, so not before it is needed

    def arrived(self, sequences: list[Sequence]) -> None:
        self._guides |= {each: GrammarState(each.request, each.output) for each in sequences if each.request.grammar}

    def left(self, sequence: Sequence) -> None:
        if (guide := self._guides.pop(sequence, None)) and self._writer:
            self._thread.submit(self._writer.retire, guide)

    def planned(self, members: list[Sequence]) -> None:
        guides, numbered = self._guides, enumerate(members if self._guides else ())
        self._planned.append(
            {i: each for i, each in numbered if each in guides and each.num_planned >= each.num_tokens}
        )

    def launched(self) -> list[int]:
        """The members of the oldest plan, which is now launched, that need `write`."""
        if due := self._planned.popleft():
            self._launched.append(due)
        return list(due)

    async def write(self, plan: Plan, drafts: list[list[int]]) -> dict[Sequence, Exception]:
        """For the oldest step in flight. Returns the sequences whose grammars have failed, with the errors."""
        members = [(i, each) for i, each in self._launched.popleft().items() if each.state is not State.DRAINING]
        if not members:
            return {}
        self._writer = self._writer or MaskWriter(self._masks.numpy().view(np.uint32))
        due = [
            MaskRequest(self._guides[each], plan.first_sampled(i), drafts[i] if i < len(drafts) else ())
            for i, each in members
        ]
        writing = self._thread.submit(self._writer.write, due)
        failed = writing.result() if wait([writing], _RIGHT_OF_WAY_S).done else await asyncio.wrap_future(writing)
        return {members[place][1]: error for place, error in failed.items()}

    def close(self) -> None:
        self._thread.shutdown()
        self._writer = None
