"""The pages of recurrent layers' states, and the blocks at which a sequence leaves a snapshot of its state.

Each token overwrites a recurrent state, so a sequence can resume only from a snapshot. The device writes one in
passing, at most one for each member of a step. A sequence leaves them where later requests are likely to resume:

| At | For |
|---|---|
| The last block that begins a few tokens before its prompt ends | The next turn, other samples, and a peer |
| The end of a prefix that it shares with another request | The requests that share it too |
| The end of a chunk of a long prompt | The second request with a shared prefix, of which the first could not know |
| Every few blocks of its reply | A next turn that keeps the reply, and itself after a preemption |

Only the first has pages from admission on. The others are left out if the pool is short of pages.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from monoserve.core.cache import Recurrent
from monoserve.core.capacity import Capacity
from monoserve.core.plan import Snapshot
from monoserve.scheduler.cache.pool import PagePool
from monoserve.scheduler.cache.snapshots import SnapshotCache
from monoserve.scheduler.sequence import Sequence, State

_REPLY_BLOCKS = 4  # between the snapshots of a reply
_PROMPT_BLOCKS = 32  # at least, between those at the ends of chunks
_MAX_WANTED = 8  # snapshots that a prompt owes to others. Each may cost it a step
_ROOMY_SHARE = 8  # a snapshot that nobody waits for leaves one part in this many of the pool available


class _Pending(NamedTuple):
    """A snapshot that a step or a load is to write."""

    block: int
    pages: list[int]
    due: int  # it is whole once the sequence has computed this many tokens
    is_wanted: bool  # otherwise it is spare


@dataclass(slots=True)
class _Pages:
    own: list[int]  # the state that the sequence's steps update
    source: list[int]  # the snapshot that it resumes from, until its first step is planned
    for_end: list[int]  # for the snapshot at its prompt's end, until that is planned
    exported: list[int]  # that same snapshot, if a connector is to get it
    latest: int  # the block of the last snapshot that it has resumed from or planned
    kept: list[int]  # the blocks of the snapshots that are to stay cached as long as its KV
    last_published: int = 0
    pending: list[_Pending] = field(default_factory=list)

    def all(self) -> list[int]:
        pending = [page for each in self.pending for page in each.pages]
        return [*self.own, *self.source, *self.for_end, *self.exported, *pending]


class RecurrentStates:
    """The part of the cache manager that serves recurrent layers."""

    def __init__(self, capacity: Capacity, policy: Recurrent, pool: PagePool, is_caching: bool) -> None:
        self.snapshots = SnapshotCache(capacity, policy, pool)
        self._policy, self._pool, self._is_caching = policy, pool, is_caching
        self._block_size, self._max_depth = capacity.block_size, capacity.max_depth
        self._held: dict[Sequence, _Pages] = {}
        self._replying: dict[Sequence, None] = {}  # those whose next snapshot is a block away

    def end_block(self, num_tokens: int) -> int:
        """Returns the block of the snapshot at the end of a prompt. No sequence resumes from a later one."""
        return max(num_tokens - self._policy.margin, 0) // self._block_size

    def pages_of(self, sequence: Sequence) -> list[int]:
        return held.all() if (held := self._held.get(sequence)) else []

    # Admission

    def count_new(self, sequence: Sequence, resumed: int) -> int:
        """Returns how many pages a sequence takes, beside the snapshot at the block from which it resumes."""
        policy = self._policy
        return policy.log_pages + policy.snapshot_pages * (1 + self._leaves_end(sequence, resumed))

    def admit(self, sequence: Sequence, resumed: int, shared: int, source: list[int], new: list[int]) -> None:
        """Takes pages over. The pool has the KV of the sequence's first `shared` blocks, so another had them too."""
        split, end = self._policy.snapshot_pages + self._policy.log_pages, self.end_block(sequence.num_tokens)
        wanted = {block for block in sequence.snapshot_blocks if resumed < block < end}
        if self._is_worth(resumed, shared):
            wanted.add(shared)
        if self._leaves_end(sequence, resumed):
            wanted.add(end)
        sequence.snapshot_blocks = tuple(sorted(wanted))
        held = self._held[sequence] = _Pages(new[:split], source, new[split:], [], resumed, [resumed] if source else [])
        self._hold_for_export(sequence, held, resumed, source)

    def loaded(self, sequence: Sequence) -> None:
        """Takes note that a load has filled the snapshot from which the sequence resumes."""
        if (held := self._held[sequence]).source:
            self._pool.share(held.source)
            held.pending.append(_Pending(held.latest, held.source, 0, is_wanted=True))

    def start(self, sequence: Sequence) -> tuple[list[int], list[int]]:
        """Returns the sequence's own pages, and the snapshot that its first step copies there.

        The caller releases the snapshot once that step has landed.
        """
        held = self._held[sequence]
        source, held.source = held.source, []
        return held.own, source

    def promise(self, leader: Sequence, after: int, upto: int) -> int:
        """Returns the last block up to `upto` at which a leader is yet to leave a snapshot, or else `after`.

        The leader adds one at `upto` if that is worth it, and not too late.
        """
        size, end, has_row = self._block_size, self.end_block(leader.num_tokens), leader in self._held
        if has_row:  # its reply has made it longer since
            end = max(leader.snapshot_blocks, default=0)
        computed, planned = (leader.num_computed, leader.num_planned) if has_row else (0, 0)
        coming = [block for block in (*leader.snapshot_blocks, end) if computed < block * size <= upto * size]
        best = max([after, *coming])
        has_room = len(leader.snapshot_blocks) < _MAX_WANTED
        if planned < upto * size < end * size and has_room and self._is_worth(best, upto):
            leader.snapshot_blocks = tuple(sorted([*leader.snapshot_blocks, upto]))
            return upto
        return best

    # Planning

    def max_chunk(self, sequence: Sequence) -> int:
        """Returns how many tokens the sequence's next chunk may have, so that it passes only one wanted snapshot."""
        ahead = self._ahead(sequence)
        return (ahead[1] - 1) * self._block_size - sequence.num_planned if len(ahead) > 1 else sequence.num_pending

    def plan_chunk(self, sequence: Sequence, count: int) -> list[Snapshot]:
        """Returns the snapshot, if any, that a chunk is to write. Call it before the chunk is added to the plan."""
        held, size, ahead = self._held[sequence], self._block_size, self._ahead(sequence)
        if not ahead:
            return []
        last = (sequence.num_planned + count) // size
        if ahead[0] <= last:
            if len(ahead) == 1:
                pages, held.for_end = held.for_end, []
                self._hold_for_export(sequence, held, ahead[0], pages)
            else:
                pages = self._pool.take(self._policy.snapshot_pages) or []
            return self._plan(sequence, _Pending(ahead[0], pages, ahead[0] * size, is_wanted=True))
        is_far = held.latest + _PROMPT_BLOCKS <= last <= ahead[0] - _PROMPT_BLOCKS // 2
        if self._is_caching and is_far and last * size > sequence.num_planned:
            return self._plan(sequence, _Pending(last, self._take_if_roomy(), last * size, is_wanted=False))
        return []

    def plan_replies(self) -> list[Snapshot]:
        """Returns the snapshots that replies are to write, in this step or a later one."""
        snapshots, size = [], self._block_size
        for sequence in self._replying:
            block = sequence.num_planned // size + 1
            is_ready = sequence.state is State.RUNNING and not self._held[sequence].pending
            if is_ready and not self._ahead(sequence) and block * size < sequence.last_position:
                # Draft tokens reach the state only in the step after the one that accepts them.
                due = block * size + (self._max_depth and self._max_depth + 1)
                snapshots += self._plan(sequence, _Pending(block, self._take_if_roomy(), due, is_wanted=False))
        self._replying.clear()
        return snapshots

    # Publishing and freeing

    def publish(self, sequence: Sequence, is_valid: bool) -> None:
        """Lets go of the snapshots that are whole, and offers them to the prefix cache if they are valid."""
        held = self._held[sequence]
        while held.pending and held.pending[0].due <= sequence.num_computed:
            block, pages, _, is_wanted = held.pending.pop(0)
            if is_valid:
                self.snapshots.publish(sequence, block, pages)
                held.last_published = block
                if is_wanted:
                    held.kept.append(block)
                    self.snapshots.keep(sequence, block, is_latest=not self._ahead(sequence))
            self._pool.release(pages)

    def filled_block(self, sequence: Sequence) -> None:
        is_far = sequence.num_computed // self._block_size + 1 >= self._held[sequence].latest + _REPLY_BLOCKS
        if is_far and self._is_caching and sequence.num_computed >= sequence.num_tokens - 1:
            self._replying[sequence] = None

    def export(self, sequence: Sequence) -> list[int]:
        """Returns the snapshot at the prompt's end, with a hold that the caller must release."""
        held = self._held[sequence]
        pages, held.exported = held.exported, []
        return pages

    def release(self, sequence: Sequence, is_valid: bool) -> None:
        held, sequence.snapshot_blocks = self._held.pop(sequence), ()
        self._replying.pop(sequence, None)
        self._pool.release(held.all())
        blocks = sorted({*held.kept, held.last_published} - {0}) if is_valid else []
        for block in blocks:
            self.snapshots.keep(sequence, block, is_latest=block >= max(held.kept, default=0))

    def forget(self, sequence: Sequence) -> None:
        self.snapshots.forget(sequence, sequence.num_computed // self._block_size)

    def _ahead(self, sequence: Sequence) -> list[int]:
        return [block for block in sequence.snapshot_blocks if block * self._block_size > sequence.num_planned]

    def _leaves_end(self, sequence: Sequence, resumed: int) -> bool:
        return (self._is_caching or _is_exporting(sequence)) and resumed < self.end_block(sequence.num_tokens)

    def _is_worth(self, earlier: int, block: int) -> bool:
        """Says whether a snapshot saves enough over an earlier one. A next turn is always near its last reply's."""
        return block > earlier and (block > 2 * earlier or block - earlier > _REPLY_BLOCKS + 1)

    def _hold_for_export(self, sequence: Sequence, held: _Pages, block: int, pages: list[int]) -> None:
        if _is_exporting(sequence) and block == self.end_block(sequence.num_tokens):
            self._pool.share(pages)
            held.exported = pages

    def _take_if_roomy(self) -> list[int]:
        pool, count = self._pool, self._policy.snapshot_pages
        return (pool.num_available - count >= len(pool.holders) // _ROOMY_SHARE and pool.take(count)) or []

    def _plan(self, sequence: Sequence, snapshot: _Pending) -> list[Snapshot]:
        if not snapshot.pages:
            return []
        held = self._held[sequence]
        held.latest = snapshot.block
        held.pending.append(snapshot)
        return [Snapshot(sequence.row, snapshot.block * self._block_size, tuple(snapshot.pages))]


def _is_exporting(sequence: Sequence) -> bool:
    return sequence.exports_prompt and not sequence.output
