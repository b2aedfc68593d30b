"""Where each sequence is. Every move between states is made here, with the row and the pages that go with it.

A sequence gives up its row and its pages only when it has no step in flight.
"""

import bisect
from collections import Counter, deque
from collections.abc import Iterable

from monoserve.core.capacity import Capacity
from monoserve.core.request import Request
from monoserve.core.settings import SchedulerSettings
from monoserve.scheduler.adapter_slots import AdapterSlots
from monoserve.scheduler.cache.manager import CacheManager
from monoserve.scheduler.leaders import Leaders
from monoserve.scheduler.sequence import DraftRecord, KVSource, Sequence, State
from monoserve.scheduler.sharing import PrefixTree
from monoserve.scheduler.turns import running_turn
from monoserve.scheduler.waiting import WaitingQueue


class SequenceTable:
    def __init__(
        self, capacity: Capacity, cache: CacheManager, settings: SchedulerSettings, adapter_slots: int
    ) -> None:
        self.waiting = WaitingQueue()
        self.leaders = Leaders(capacity.block_size, settings.enable_prefix_caching)
        self.clock = 0  # the tokens of all steps so far; a small step counts as a tile, which takes about as long
        self.held: set[Sequence] = set()
        self.looking_up: set[Sequence] = set()
        self.loading: set[Sequence] = set()
        self.loaded: deque[Sequence] = deque()  # those of `loading` whose pages are filled, and that await a step
        self.running: list[Sequence] = []  # sorted
        self.tree = PrefixTree(capacity, cache)  # of the running ones
        self.num_leaving = 0  # preempted or draining
        self.num_preemptions = 0
        self.free_rows = list(reversed(range(capacity.max_num_seqs)))
        self.adapter_slots = AdapterSlots(adapter_slots)
        self._capacity, self._cache, self._uses_priority = capacity, cache, settings.scheduling_policy == "priority"
        self._num_arrived = 0
        self._by_adapter = Counter[str]()  # sequences that have not ended, so that a scrape need not walk the queue

    @property
    def num_waiting(self) -> int:
        return len(self.waiting) + len(self.held) + len(self.looking_up) + len(self.loading)

    @property
    def fetch_stages(self) -> tuple[int, int, int]:
        """How many sequences are being looked up, are loading, and have loaded."""
        filled = sum([each.hits.loaded > 0 for each in self.loaded])  # the others wait only for the tower
        return len(self.looking_up), len(self.loading) - len(self.loaded), filled

    @property
    def adapter_names(self) -> tuple[set[str], set[str]]:
        """The adapters of the sequences that run, and of those that wait."""
        running = Counter(adapter.id.name for sequence in self.running if (adapter := sequence.request.adapter))
        return set(running), set(self._by_adapter - running)

    @property
    def backlog(self) -> int:
        """The tokens that are known and have yet to be planned."""
        return self.waiting.num_tokens + sum(sequence.num_pending for sequence in self.running)

    def add(self, request: Request, looks_up: bool) -> Sequence:
        assert 0 < len(request.prompt) <= self._capacity.max_model_len - request.max_tokens
        priority = request.priority if self._uses_priority else 0
        sequence = Sequence(request, (priority, self._num_arrived), self.clock, self._capacity.block_size)
        self._num_arrived += 1
        self._count_adapter(sequence, 1)
        if looks_up:
            sequence.move(State.REMOTE_LOOKUP)
            self.looking_up.add(sequence)
        else:
            self.waiting.add(sequence)
        return sequence

    def enqueue(self, sequence: Sequence, source: KVSource) -> None:
        """Queues a sequence that is being looked up. One that is loading gives its pages up and queues again."""
        sequence.source = source
        if sequence.state is State.LOADING:
            self._stop_loading(sequence)
            self._requeue(sequence)
        elif sequence.state is State.REMOTE_LOOKUP:
            self.looking_up.remove(sequence)
            self._requeue(sequence)

    def hold(self, sequences: Iterable[Sequence]) -> None:
        """Sets waiting sequences aside until `release_held`. They keep their place in the order."""
        for sequence in sequences:
            if sequence.state is State.LOADING:
                self.enqueue(sequence, KVSource.TIERS)
            if sequence.state is State.WAITING:
                self.waiting.leave(sequence, State.HELD)
                self.held.add(sequence)
        self.waiting.sweep()

    def release_held(self) -> None:
        while self.held:
            self._requeue(self.held.pop())

    def take_row(self, sequence: Sequence, loads: bool) -> None:
        """Gives a row to a sequence that was popped from `waiting` and has its pages. It runs after `start`."""
        self.waiting.leave(sequence, State.LOADING if loads else State.RUNNING)
        sequence.row, sequence.drafts = self.free_rows.pop(), DraftRecord()
        sequence.adapter_slot = self.adapter_slots.take(sequence.adapter_digest, self._num_arrived)
        if loads:
            self.loading.add(sequence)

    def postpone(self, sequence: Sequence) -> None:
        """Has a sequence that has just taken its row wait among the loaded ones, since the step has no token for it."""
        if sequence.state is State.RUNNING:
            sequence.move(State.LOADING)
            self.loading.add(sequence)
            self.loaded.append(sequence)

    def start(self, sequence: Sequence) -> None:
        if sequence.state is State.LOADING:
            self.loaded.remove(sequence)
            self.loading.remove(sequence)
            sequence.move(State.RUNNING)
        bisect.insort(self.running, sequence)
        self.tree.add(sequence)
        sequence.waits_since = self.clock  # however long it has queued, a short prompt may pass its prefill
        sequence.begin()

    def preempt(self, sequence: Sequence) -> None:
        """Sends a running sequence back to wait. It keeps its tokens, and recomputes the KV that is gone by then."""
        self.num_preemptions += 1
        self._leave(sequence, State.PREEMPTED)

    def preempt_all(self) -> None:
        """Leaves no page held by a sequence. No step may be in flight."""
        for sequence in list(self.loading):
            self.enqueue(sequence, KVSource.TIERS)
        while self.running:
            assert not self.running[-1].steps_in_flight
            self._leave(self.running[-1], State.PREEMPTED)

    def end(self, sequence: Sequence) -> None:
        """Ends a sequence in any state. It does nothing to one that has ended."""
        if sequence.state in (State.DRAINING, State.DONE):
            return
        self._count_adapter(sequence, -1)
        self.leaders.remove(sequence)
        if sequence.state is State.WAITING:
            self.waiting.leave(sequence, State.DONE)
        elif sequence.state is State.HELD:
            self.held.remove(sequence)
            sequence.move(State.DONE)
        elif sequence.state is State.REMOTE_LOOKUP:
            self.looking_up.remove(sequence)
            sequence.move(State.DONE)
        elif sequence.state is State.LOADING:
            self._stop_loading(sequence)
            sequence.move(State.DONE)
        else:
            self._leave(sequence, State.DRAINING)

    def release_if_landed(self, sequence: Sequence) -> None:
        """Frees the row and the pages of a preempted or draining sequence, once it has no step in flight."""
        if sequence.steps_in_flight:
            return
        self.num_leaving -= 1
        self._give_up_row(sequence)
        if sequence.state is State.PREEMPTED:
            if sequence.output:  # its stream stalls from now on, so later prompts may not pass it
                sequence.turn = running_turn(sequence)
            self._requeue(sequence)
        else:
            sequence.move(State.DONE)

    def _count_adapter(self, sequence: Sequence, change: int) -> None:
        if adapter := sequence.request.adapter:
            self._by_adapter[adapter.id.name] += change
            if not self._by_adapter[adapter.id.name]:
                del self._by_adapter[adapter.id.name]

    def _requeue(self, sequence: Sequence) -> None:
        sequence.move(State.WAITING)
        self.waiting.add(sequence)

    def _stop_loading(self, sequence: Sequence) -> None:
        self.loading.remove(sequence)
        if sequence in self.loaded:
            self.loaded.remove(sequence)
        self._give_up_row(sequence)

    def _leave(self, sequence: Sequence, state: State) -> None:
        if sequence.state is State.RUNNING:
            del self.running[bisect.bisect_left(self.running, sequence)]
            self.tree.remove(sequence)
            self.num_leaving += 1
        sequence.move(state)
        self.release_if_landed(sequence)

    def _give_up_row(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        self.free_rows.append(sequence.row)
        self.adapter_slots.release(sequence.adapter_digest)
        sequence.row = -1
