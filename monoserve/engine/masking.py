"""Writes a step's masks while its forward pass runs: for grammars on a thread, and then for thinking budgets."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from monoserve.core.plan import Plan
from monoserve.scheduler.sequence import Sequence, State
from monoserve.text.grammars.masks import GrammarState, MaskRequest, MaskWriter
from monoserve.text.replies.thinking_budget import BudgetState

# While the event loop writes to streams, the mask thread gets the GIL only once all are served, and the device may go
# idle meanwhile. So the loop blocks on the thread for up to this long, which is less than a slow grammar can take.
_RIGHT_OF_WAY_S = 5e-3


class Masking:
    def __init__(self, masks: NDArray[np.uint32]) -> None:
        self._masks = masks
        self._states: dict[Sequence, GrammarState] = {}
        self._budgets: dict[Sequence, BudgetState] = {}
        # The members that sample under a mask: of each plan not yet launched, and of each launch that lacks masks.
        self._planned: deque[dict[int, Sequence]] = deque()
        self._launched: deque[dict[int, Sequence]] = deque()
        self._thread = ThreadPoolExecutor(1, "masks")
        self._writer: MaskWriter | None = None  # created on first use, since it starts threads of its own

    def arrived(self, sequences: list[Sequence]) -> None:
        self._states |= {each: GrammarState(each.request, each.output) for each in sequences if each.request.grammar}
        for each in sequences:
            if budget := each.request.thinking_budget:
                self._budgets[each] = BudgetState(budget, each.output)

    def left(self, sequence: Sequence) -> None:
        self._budgets.pop(sequence, None)
        if (state := self._states.pop(sequence, None)) and self._writer:
            self._thread.submit(self._writer.retire, state)

    def planned(self, members: list[Sequence]) -> None:
        states, budgets = self._states, self._budgets
        self._planned.append(
            {
                i: each
                for i, each in enumerate(members if states or budgets else ())
                if (each in states or (each in budgets and budgets[each].may_bind(_position(each))))
                and each.num_planned >= each.num_tokens
            }
        )

    def launched(self) -> list[int]:
        """Returns the members of the plan that is being launched whose masks need `write`."""
        if due := self._planned.popleft():
            self._launched.append(due)
        return list(due)

    async def write(self, plan: Plan, drafts: list[list[int]]) -> dict[Sequence, Exception]:
        """Writes the masks of the oldest step in flight. Returns the errors of grammars that failed."""
        members = [(i, each) for i, each in self._launched.popleft().items() if each.state is not State.DRAINING]
        failed = await self._write_grammars(plan, [(i, each) for i, each in members if each in self._states], drafts)
        for i, each in members:
            if budget := self._budgets.get(each):
                masks = self._masks[plan.first_sampled(i) : plan.first_sampled(i + 1)]
                if not each.request.grammar:
                    masks[:] = 2**32 - 1
                budget.restrict(masks)
        return failed

    async def _write_grammars(
        self, plan: Plan, members: list[tuple[int, Sequence]], drafts: list[list[int]]
    ) -> dict[Sequence, Exception]:
        if not members:
            return {}
        self._writer = self._writer or MaskWriter(self._masks)
        due = [
            MaskRequest(self._states[each], plan.first_sampled(i), drafts[i] if i < len(drafts) else ())
            for i, each in members
        ]
        writing = self._thread.submit(self._writer.write, due)
        failed = writing.result() if wait([writing], _RIGHT_OF_WAY_S).done else await asyncio.wrap_future(writing)
        return {members[place][1]: error for place, error in failed.items()}

    def close(self) -> None:
        self._thread.shutdown()
        self._writer = None


def _position(sequence: Sequence) -> int:
    """Returns the place in the output of the last token that a planned step may sample."""
    return sequence.num_planned - len(sequence.request.prompt)
