"""Plans steps and commits their results, in the same order, with any number in flight between.

- A sequence's row and blocks are given up only when it has no step in flight.
- Decoding sequences are served first, then running prompts, then waiting ones, each in order. A later one never takes
  blocks that an earlier one lacks.
- The pool holds any one request, so the first in order can always finish, by preempting the others. Blocks that
  connectors hold can only delay that, since each such hold has a deadline.
- While the ring has no room for a step's hidden states, the sequences that want theirs stand still, and others go on.
- A sequence whose adapter finds no slot is passed by others, but for one adapter's latest, so that a slot comes free.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Iterable

from monoserve.core.capacity import Capacity
from monoserve.core.outputs import Delta, FinishReason, Logprobs
from monoserve.core.plan import MAX_ARRIVING_TOKENS, Arrival, Plan, StepResult
from monoserve.core.request import Request
from monoserve.core.settings import SchedulerSettings
from monoserve.scheduler.adapter_slots import AdapterSlots
from monoserve.scheduler.blocks import BlockPool
from monoserve.scheduler.prefixes import Prefixes
from monoserve.scheduler.ring import HiddenSpan, Ring, Run
from monoserve.scheduler.sequence import DraftRecord, Sequence, State
from monoserve.scheduler.sketch import Sketch
from monoserve.scheduler.speculation import DrafterTraits, Speculation
from monoserve.scheduler.waiting import Waiting

# While sequences decode, prompts ride along in slices: a step reads the weights anyway, and no stream stalls for long.
_MIN_SHARE = 256  # prompt tokens in such a step
_BACKLOG_PARTS = 64  # the share is at least one such part of all the prompt tokens on hand
_ROUND = 256  # the step's size is a multiple of this, which fills a graph and whole tiles of a matrix product


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        settings: SchedulerSettings,
        captures: bool = False,
        adapter_slots: int = 0,
        drafter: DrafterTraits | None = None,
    ) -> None:
        self.pool = BlockPool(capacity.num_blocks)
        self.prefixes = Prefixes(self.pool, capacity.block_size, settings.enable_prefix_caching)
        self.ring = Ring(capacity.max_num_batched_tokens) if captures else None
        self.speculation = Speculation(drafter, capacity, self.pool) if drafter else None
        self.num_preemptions = 0
        # News for the connectors, which the engine takes away after each plan and commit.
        self.to_load: list[Sequence] = []  # newly loading, by an offer
        self.to_recall: list[Sequence] = []  # newly loading, from the tiers below the pool
        self.captured: list[tuple[Sequence, HiddenSpan]] = []  # each with a hold on its run
        self.kept: list[tuple[Sequence, list[int]]] = []  # prompts' blocks, with one holder added
        self._capacity = capacity
        self._settings = settings
        self._num_arrived = 0
        self._waiting = Waiting()
        self._held: set[Sequence] = set()
        self._seeking: set[Sequence] = set()
        self._loading: set[Sequence] = set()
        self._loaded: deque[Sequence] = deque()  # those of them that lack only a step
        self._running: list[Sequence] = []  # sorted
        self._num_leaving = 0  # yielding or draining
        self._free_rows = list(reversed(range(capacity.max_num_seqs)))
        self._adapter_slots = AdapterSlots(adapter_slots)
        self._in_flight: deque[Sketch] = deque()
        self._is_blocked = False  # all wait for connectors, and nothing has changed since a plan found that
        self._is_queue_stuck = False  # the last plan had room for prompts, and yet some went on waiting
        self._is_throttled = False  # the last plan found no room in the ring

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight or ((self._running or self._loaded or self._waiting) and not self._is_blocked))

    @property
    def is_starved(self) -> bool:
        """Sequences wait, none has any block, and yet there are too few."""
        return self._is_blocked and not self._loading and not self._is_throttled

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting) + len(self._held) + len(self._seeking) + len(self._loading)

    @property
    def fetch_stages(self) -> tuple[int, int, int]:
        """How many sequences seek, load, and have loaded."""
        return len(self._seeking), len(self._loading) - len(self._loaded), len(self._loaded)

    @property
    def adapter_names(self) -> tuple[set[str], set[str]]:
        """Of the sequences that run, and of those that wait."""
        return _adapter_names(self._running), _adapter_names(self._waiting, self._held, self._seeking, self._loading)

    @property
    def backlog(self) -> int:
        """Tokens that are known and have yet to be planned."""
        return self._waiting.num_tokens + sum(sequence.num_pending for sequence in self._running)

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def last_members(self) -> list[Sequence]:
        """Of the latest plan, which must be in flight. Its arrivals come last."""
        return self._in_flight[-1].members

    def add(self, request: Request, seeking: bool = False) -> Sequence:
        """One that is seeking stays out of the queue until `offer`."""
        assert 0 < len(request.prompt) <= self._capacity.max_model_len - request.max_tokens
        priority = request.priority if self._settings.scheduling_policy == "priority" else 0
        sequence = Sequence(request, (priority, self._num_arrived), self._capacity.block_size)
        self._num_arrived += 1
        if seeking:
            sequence.move(State.SEEKING)
            self._seeking.add(sequence)
        else:
            self._enqueue(sequence)
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """Does nothing to a sequence that has already ended."""
        if sequence.state is State.WAITING:
            self._dequeue(sequence, State.DONE)
        elif sequence.state is State.HELD:
            self._held.remove(sequence)
            sequence.move(State.DONE)
        elif sequence.state is State.SEEKING:
            self._seeking.remove(sequence)
            sequence.move(State.DONE)
        elif sequence.state is State.LOADING:
            self._unload(sequence)
            sequence.move(State.DONE)
        elif sequence.state in (State.RUNNING, State.YIELDING):
            self._leave(sequence, State.DRAINING)

    def preempt(self, sequence: Sequence) -> None:
        """Sends a running sequence back to wait. It keeps its tokens, and recomputes the KV that is gone by then."""
        self.num_preemptions += 1
        self._leave(sequence, State.YIELDING)

    def hold(self, sequences: Iterable[Sequence]) -> None:
        """Sets waiting sequences aside. They are no work until `release_held`, and keep their place in the order."""
        for sequence in sequences:
            if sequence.state is State.LOADING:
                self.offer([sequence], 0)
            if sequence.state is State.WAITING:
                self._dequeue(sequence, State.HELD)
                self._held.add(sequence)
        self._waiting.sweep()

    def release_held(self) -> None:
        while self._held:
            self._requeue(self._held.pop())

    def offer(self, choices: list[Sequence], num_blocks: int) -> None:
        """Queues a prompt's choices. At its turn the first goes to `to_load`, unless nothing is offered.

        The others then find those blocks in the prefix cache. An offer of none takes an earlier offer back.
        """
        first = choices[0]
        first.num_offered = num_blocks
        if first.state is State.LOADING:
            self._unload(first)
            self._requeue(first)
        for sequence in choices:
            if sequence.state is State.SEEKING:
                self._seeking.remove(sequence)
                self._requeue(sequence)

    def loaded(self, sequence: Sequence, first_token: int | None = None) -> Delta | None:
        """The offered blocks now hold its KV, for certain. Without a first token, a step must still give logits."""
        assert sequence.state is State.LOADING and (first_token is None or not sequence.output)
        usable = sequence.num_tokens - (first_token is None)
        filled = max(min(sequence.num_offered * self._capacity.block_size, usable), sequence.num_computed)
        if sequence.num_cached is None:
            sequence.num_fetched = filled - sequence.num_computed
        sequence.num_planned, sequence.num_computed, sequence.num_offered = filled, filled, 0
        self.prefixes.publish(sequence)
        self._loaded.append(sequence)
        self._is_blocked = False
        if first_token is None:
            return None
        self._begin(sequence)
        if (delta := self._extend(sequence, (first_token,), ())).finish_reason:
            self.abort(sequence)
        return delta

    def recalled(self, sequence: Sequence, num_blocks: int) -> None:
        """As `loaded`, for one from `to_recall`. It may have been given fewer blocks than were offered."""
        sequence.num_offered = sequence.num_published + num_blocks
        self.loaded(sequence)
        if sequence.num_cached is None:
            sequence.num_recalled = sequence.num_fetched

    def release(self, blocks: list[int]) -> None:
        self.pool.release(blocks)
        self._is_blocked = False

    def release_run(self, run: Run) -> None:
        assert self.ring
        self.ring.release(run)
        if self._is_throttled and self.ring.has_room:
            self._is_blocked = False

    def preempt_all(self) -> None:
        """Leaves no block held by a sequence. They keep their tokens, and will compute what is gone by their turn."""
        assert not self._in_flight
        for sequence in list(self._loading):
            self.offer([sequence], 0)
        while self._running:
            self._leave(self._running[-1], State.YIELDING)

    def drop_kv(self) -> None:
        """Leaves no block cached either."""
        self.preempt_all()
        self.pool.forget_all()
        for sequence in itertools.chain(self._waiting, self._held):
            if not sequence.output:  # or what is told of one prompt could come from two versions of the weights
                sequence.prompt_logprobs.clear()
                sequence.num_captured = 0

    def plan(self) -> Plan | None:
        """None means that nothing can run until a step is committed, a request is added or a connector acts."""
        sketch = Sketch(self._capacity.max_num_batched_tokens)
        self._is_throttled = self.ring is not None and not self.ring.has_room
        decoding, prompting, had_blocks = self._sort_running(sketch)
        if self.speculation:
            decoding = self.speculation.plan(sketch, decoding, self._count_riders(prompting))
        sketch.add_decoding(decoding)  # they fit, since a step may have as many tokens as there are rows
        if sketch.members and (prompting or self._waiting or self._loaded):
            sketch.budget = min(sketch.budget, self._prompt_share(sum(sketch.num_tokens), prompting))
        for sequence in prompting:  # each has had the blocks for all its known tokens since it was admitted
            if sketch.budget:
                sketch.add(sequence, min(sequence.num_pending, sketch.budget))
        for sequence in list(self._loaded):
            if sketch.budget and not self._stands_still(sequence):
                self._loaded.remove(sequence)
                self._loading.remove(sequence)
                sequence.move(State.RUNNING)
                self._start(sequence, sketch)
        if had_blocks:
            self._admit_waiting(sketch)
        self._is_queue_stuck = bool(sketch.budget and self._waiting)
        self._is_blocked = bool(had_blocks and (self._waiting or self._is_throttled)) and not (
            sketch.members or self._in_flight
        )
        if not sketch.members:
            return None
        if self.ring:
            sketch.add_capture(self.ring)
        self._in_flight.append(sketch)
        return sketch.freeze()

    def commit(self, result: StepResult) -> list[tuple[Sequence, Delta]]:
        """Takes the result of the oldest step in flight."""
        sketch, deltas = self._in_flight.popleft(), []
        running, draining = State.RUNNING, State.DRAINING  # looking a member up is slow
        drafting = sketch.drafting.members
        for member, (sequence, count) in enumerate(zip(sketch.members, sketch.num_tokens, strict=True)):
            advance = self._advance_drafted if member < drafting else self._advance
            if sequence.state is not draining and (delta := advance(sequence, count, result, member)):
                deltas.append((sequence, delta))
                if delta.finish_reason:
                    self._leave(sequence, draining)
            sequence.steps_in_flight -= 1
            if sequence.state is not running:
                self._release_if_landed(sequence)
        if sketch.run:
            sketch.run.holders += len(sketch.hidden_spans)
            self.captured += sketch.hidden_spans
            self.release_run(sketch.run)
        return deltas

    def _stands_still(self, sequence: Sequence) -> bool:
        return self._is_throttled and sequence.lacks_hidden_states

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        self._is_blocked = False

    def _requeue(self, sequence: Sequence) -> None:
        sequence.move(State.WAITING)
        self._enqueue(sequence)

    def _dequeue(self, sequence: Sequence, state: State) -> None:
        self._waiting.leave(sequence, state)
        self._is_blocked = False

    def _sort_running(self, sketch: Sketch) -> tuple[list[Sequence], list[Sequence], bool]:
        """Those with one token pending, those with several, and whether the first had blocks without a preemption."""
        decoding, prompting, short, preemptions = [], [], False, self.num_preemptions
        block_size, is_throttled = self._capacity.block_size, self._is_throttled
        for sequence in self._running:  # a preemption takes from the end, which only ends this loop sooner
            count = 0 if is_throttled and sequence.lacks_hidden_states else sequence.num_pending
            if count == 1:
                if sequence.num_planned < len(sequence.blocks) * block_size or self._grow(sequence, sketch):
                    decoding.append(sequence)
                else:
                    short = True
            elif count:
                prompting.append(sequence)
        return decoding, prompting, not short and preemptions == self.num_preemptions

    def _count_riders(self, prompting: list[Sequence]) -> int:
        """About how many prompt tokens will join the decoding ones."""
        waiting = 0 if self._is_queue_stuck else self._waiting.num_tokens
        return min(waiting + len(self._loaded) + sum(sequence.num_pending for sequence in prompting), _MIN_SHARE)

    def _prompt_share(self, decoding: int, prompting: list[Sequence]) -> int:
        backlog = self._waiting.num_tokens + sum(sequence.num_pending for sequence in prompting)
        total = decoding + max(_MIN_SHARE, backlog // _BACKLOG_PARTS)
        return -(-total // _ROUND) * _ROUND - decoding

    def _grow(self, sequence: Sequence, sketch: Sketch) -> bool:
        while (taken := self.pool.take(1)) is None:
            if self._num_leaving:  # blocks are on their way back; one more victim could be one too many
                return False
            self.preempt(self._running[-1])
            if sequence.state is not State.RUNNING:
                return False
        sketch.add_blocks(sequence, taken)
        return True

    def _admit_waiting(self, sketch: Sketch) -> None:
        if not self._waiting:
            return
        # A sequence whose next block another is computing (n > 1, a shared prompt) lets that land first, and keeps a
        # row in reserve meanwhile. It does not hold up those behind it.
        next_block, moving = self.prefixes.next_block, itertools.chain(self._running, self._loading)
        coming = set(map(next_block, itertools.filterfalse(self._stands_still, moving)))
        followers: list[Sequence] = []
        seen, overtaking = 0, None
        while sketch.budget and len(followers) < len(self._free_rows) and seen < MAX_ARRIVING_TOKENS:
            if not (sequence := self._waiting.pop(capturing_too=not self._is_throttled, adapters=overtaking)):
                break
            if not self._adapter_slots.has_room_for(sequence.adapter_digest):
                self._waiting.put_back(sequence)
                overtaking = self._adapter_slots.may_overtake(sequence.order[0])
                continue
            seen += sequence.num_tokens
            hits, first_miss = self.prefixes.find(sequence)
            if first_miss and first_miss in coming:
                followers.append(sequence)
            elif self._admit(sequence, hits, sketch):
                coming.add(next_block(sequence))
            else:
                self._waiting.put_back(sequence)
                break
        for sequence in followers:
            self._waiting.put_back(sequence)

    def _admit(self, sequence: Sequence, hits: list[int], sketch: Sketch) -> bool:
        # Blocks for all its tokens at once: a prompt that stalled half-way would hold memory and give nothing.
        block_size = self._capacity.block_size
        num_tokens = sequence.num_tokens
        if sequence.num_offered and sequence.request.max_tokens > 1:
            num_tokens += 1  # its first token may come with its KV
        blocks = self.pool.take(-(-num_tokens // block_size) - len(hits), shared=hits)
        if blocks is None:
            return False
        below = 0 if sequence.num_offered else self.prefixes.find_below(sequence, len(hits))
        if self.prefixes.count_below and not sequence.num_offered and sequence.num_cached is None:
            sequence.num_sought = num_tokens - len(hits) * block_size
        self._dequeue(sequence, State.LOADING if sequence.num_offered or below else State.RUNNING)
        sequence.row, sequence.blocks, sequence.num_published = self._free_rows.pop(), blocks, len(hits)
        sequence.num_planned = sequence.num_computed = len(hits) * block_size
        sequence.era, sequence.drafts = self.pool.era, DraftRecord()
        sequence.adapter_slot = self._adapter_slots.take(sequence.adapter_digest, self._num_arrived)
        if below:
            sequence.num_offered = len(hits) + below
        if sequence.num_offered:
            self._loading.add(sequence)
            (self.to_recall if below else self.to_load).append(sequence)
        else:
            self._start(sequence, sketch)
        return True

    def _begin(self, sequence: Sequence) -> None:
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed - sequence.num_fetched

    def _start(self, sequence: Sequence, sketch: Sketch) -> None:
        bisect.insort(self._running, sequence)
        self._begin(sequence)
        output, blocks, slot = tuple(sequence.output), tuple(sequence.blocks), sequence.adapter_slot
        sketch.arrivals.append(Arrival(sequence.row, sequence.request, output, sequence.num_computed, blocks, slot))
        sketch.add(sequence, min(sequence.num_pending, sketch.budget))

    def _unload(self, sequence: Sequence) -> None:
        """A connector that may still write to its blocks has a hold of its own on them."""
        self._loading.remove(sequence)
        if sequence in self._loaded:
            self._loaded.remove(sequence)
        if sequence.num_cached is None:
            sequence.num_fetched = sequence.num_recalled = 0
        self._give_up_row(sequence)

    def _advance(self, sequence: Sequence, count: int, result: StepResult, member: int) -> Delta | None:
        if member in result.failed:
            self.prefixes.forget(sequence)
            return Delta((), finish_reason="error")
        sequence.num_computed += count
        if member in result.prompt_logprobs:
            sequence.prompt_logprobs += result.prompt_logprobs[member]
        if sequence.num_computed % self._capacity.block_size < count:
            self.prefixes.publish(sequence)
        tokens = result.tokens[member]
        return self._extend(sequence, tokens, result.logprobs.get(member, ())) if tokens else None

    def _advance_drafted(self, sequence: Sequence, count: int, result: StepResult, member: int) -> Delta | None:
        assert self.speculation
        if member in result.failed:
            self.speculation.spoiled(sequence, count - 1)
            return None
        tokens, logprobs = result.tokens[member], result.logprobs.get(member, ())
        end = next((i for i, token in enumerate(tokens, 1) if token in sequence.request.stop_tokens), len(tokens))
        delta = self._extend(sequence, tokens[:end], logprobs[:end])
        sequence.num_computed += end
        if sequence.num_computed % self._capacity.block_size < end:  # only now are the block's tokens known
            self.prefixes.publish(sequence)
        self.speculation.committed(sequence, count - 1, len(tokens) - 1, member in result.unmatched)
        return delta

    def _extend(self, sequence: Sequence, tokens: tuple[int, ...], logprobs: tuple[Logprobs, ...]) -> Delta:
        request, output = sequence.request, sequence.output
        if sequence.keeps_prompt and not output:
            self.pool.share(blocks := sequence.blocks[: sequence.num_prompt_blocks])
            self.kept.append((sequence, blocks))
        prompt_logprobs = () if output else sequence.prompt_logprobs
        finish_reason: FinishReason | None = None
        if len(tokens) >= (room := request.max_tokens - len(output)):  # max_tokens 0 only scores the prompt
            tokens, logprobs, finish_reason = tokens[:room], logprobs[:room], "length"
        if tokens and tokens[-1] in request.stop_tokens:
            finish_reason = "stop"
        output += tokens
        sequence.num_tokens += len(tokens)
        return Delta(
            tokens, logprobs, finish_reason, (sequence.num_cached or 0) + sequence.num_recalled, prompt_logprobs
        )

    def _leave(self, sequence: Sequence, state: State) -> None:
        if sequence.state is State.RUNNING:
            del self._running[bisect.bisect_left(self._running, sequence)]
            self._num_leaving += 1
        sequence.move(state)
        self._release_if_landed(sequence)

    def _release_if_landed(self, sequence: Sequence) -> None:
        if sequence.steps_in_flight:
            return
        self._num_leaving -= 1
        self._give_up_row(sequence)
        if sequence.state is State.YIELDING:
            self._requeue(sequence)
        else:
            sequence.move(State.DONE)

    def _give_up_row(self, sequence: Sequence) -> None:
        self.prefixes.release(sequence)
        self._is_blocked = False
        self._free_rows.append(sequence.row)
        self._adapter_slots.release(sequence.adapter_digest)
        sequence.row, sequence.blocks = -1, []


def _adapter_names(*groups: Iterable[Sequence]) -> set[str]:
    return {adapter.id.name for sequence in itertools.chain(*groups) if (adapter := sequence.request.adapter)}
