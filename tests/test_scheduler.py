"""The scheduler against a pretend device, which keeps its own rows and KV and so notices any block that is misused."""

import collections
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from monoserve.core.adapter import Adapter, AdapterId, AdapterSource
from monoserve.core.capacity import Capacity
from monoserve.core.plan import StepResult
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.core.settings import SchedulerSettings
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import State
from monoserve.scheduler.waiting import Waiting

BLOCK = 4
STOP = 0
A, B, C = (Adapter(AdapterId(name, 1, name.encode()), AdapterSource(name, ""), None) for name in "ABC")


def next_token(context):
    return hash(tuple(context)) % 11


def undisturbed_output(request):
    output = []
    while len(output) < request.max_tokens and not request.stop_tokens.intersection(output[-1:]):
        output.append(next_token([*request.prompt, *output]))
    return output


def make_request(prompt, max_tokens=4, scored=False, **fields):
    return Request(prompt, SamplingParams(prompt_logprobs=0 if scored else None), max_tokens, **fields)


def realm(request):
    """What its KV depends on, besides the tokens."""
    return request.cache_salt, request.adapter


class Harness:
    def __init__(
        self, blocks=8, seqs=4, budget=16, captures=False, has_tier=False, slots=2, depth=0, drafter=None, **options
    ):
        self.capacity = Capacity(blocks * BLOCK, blocks, BLOCK, seqs, budget, 20, depth)
        self.scheduler = Scheduler(self.capacity, SchedulerSettings(**options), captures, slots, drafter)
        self.num_slots, self.sequences, self.in_flight = slots, [], collections.deque()
        self.delivered, self.finished, self.aborted = collections.defaultdict(list), {}, set()
        self.rows, self.kv, self.slots = {}, {}, {}
        self.reads, self.leases = [], []  # what a connector holds: each has a sequence first, and blocks last
        self.ring, self.spans, self.states = {}, [], collections.defaultdict(list)
        self.cached, self.tier, self.recalls = set(), {}, []
        if has_tier:
            self.scheduler.prefixes.count_below = lambda hashes: len(
                list(itertools.takewhile(self.tier.__contains__, hashes))
            )

    def add(self, request, seeking=False):
        self.sequences.append(self.scheduler.roster.add(request, seeking))
        return self.sequences[-1]

    def plan(self):
        if plan := self.scheduler.plan():
            assert 0 < min(plan.num_tokens) <= sum(plan.num_tokens) <= self.capacity.max_num_batched_tokens
            assert len(set(plan.rows)) == len(plan.rows)
            owners = {sequence.row: sequence for sequence in self.sequences}
            self.in_flight.append((plan, [(owners[row], row, list(owners[row].blocks)) for row in plan.rows]))
        while self.scheduler.planner.to_load:
            sequence = self.scheduler.planner.to_load.pop()
            self.scheduler.pool.share(blocks := sequence.blocks[sequence.num_published : sequence.num_offered])
            self.reads.append((sequence, sequence.blocks, blocks))
        self.read_journal()
        while self.scheduler.planner.to_recall:
            sequence = self.scheduler.planner.to_recall.pop()
            places = range(sequence.num_published, sequence.num_offered)
            sources = {sequence.blocks[place]: self.tier[sequence.block_hash(place)] for place in places}
            self.scheduler.pool.share(list(sources))
            self.recalls.append((sequence, sequence.blocks, sources))
        return plan

    def read_journal(self):
        journal, self.scheduler.pool.journal = self.scheduler.pool.journal, []
        for kind, blocks in journal:
            if kind == "cleared":
                self.cached = set()
            for block, key in blocks.items():
                assert (key.hash in self.cached) == (kind != "stored")
                assert kind != "stored" or key.parent is None or key.parent in self.cached
                self.cached ^= {key.hash}
                if kind == "evicted":
                    self.tier[key.hash] = [self.kv[block, offset] for offset in range(BLOCK)]

    def end_recall(self, most=None):
        """It lands even if its sequence has moved on."""
        sequence, own, sources = self.recalls.pop(0)
        filled = list(sources)[:most]
        for block, offset in itertools.product(sources, range(BLOCK)):
            self.kv[block, offset] = sources[block][offset] if block in filled else "garbage"
        self.scheduler.release(list(sources))
        if sequence.state is State.LOADING and sequence.blocks is own:
            self.scheduler.recalled(sequence, len(filled))

    def write_span(self):
        """It is read as late as it could be, so that a run given away too soon is caught."""
        sequence, span = self.spans.pop(0)
        self.states[sequence].append(
            (span.position, [self.ring[at] for at in range(span.place.start, span.place.stop)])
        )
        self.scheduler.release_run(span.run)

    @property
    def holds(self):
        return [list(blocks) for *_, blocks in self.reads + self.leases + self.recalls]

    def end_read(self, index, is_good, with_token=False):
        """It lands even if its sequence has moved on."""
        sequence, own, blocks = self.reads.pop(index)
        is_wanted = sequence.state is State.LOADING and sequence.blocks is own
        for number, (block, offset) in enumerate(itertools.product(blocks, range(BLOCK))):
            position = sequence.num_published * BLOCK + number
            right = (realm(sequence.request), sequence.request.prompt[: position + 1])
            is_leased = position < len(sequence.request.prompt)
            self.kv[block, offset] = right if is_good and is_wanted and is_leased else "garbage"
        self.scheduler.release(blocks)
        if is_wanted and not is_good:
            self.scheduler.roster.offer([sequence], 0)
        elif is_wanted and with_token and sequence.request.max_tokens:
            self.deliver([(sequence, self.scheduler.loaded(sequence, next_token(sequence.request.prompt)))])
        elif is_wanted:
            assert not self.scheduler.loaded(sequence)

    def end_lease(self, index):
        sequence, blocks = self.leases.pop(index)
        assert len(blocks) == sequence.num_prompt_blocks
        for position in range(len(sequence.request.prompt)):
            slot = blocks[position // BLOCK], position % BLOCK
            assert self.kv[slot] == (realm(sequence.request), sequence.request.prompt[: position + 1])
        self.scheduler.release(blocks)

    def commit(self, failed=frozenset()):
        """The step runs only now, as late as it could, so that a block given away too soon is caught."""
        plan, _ = self.in_flight.popleft()
        for arrival in plan.arrivals:
            tokens = [*arrival.request.prompt, *arrival.output]
            self.rows[arrival.row] = [tokens, list(arrival.blocks), arrival.num_computed, arrival]
            if arrival.request.adapter:
                self.slots[arrival.adapter_slot] = arrival.request.adapter
        for new in plan.new_blocks:
            assert new.index == len(self.rows[new.row][1])
            self.rows[new.row][1].append(new.block)
        if capture := plan.capture:  # a token's state is all the tokens up to it
            members = [(self.rows[row], count) for row, count in zip(plan.rows, plan.num_tokens, strict=True)]
            states = [tokens[: start + i + 1] for (tokens, _, start, _), count in members for i in range(count)]
            self.ring.update(enumerate(states[capture.first : capture.first + capture.count], capture.target))
        sampled = self.run(plan)
        scored = {span.member: list(span.targets) for span in plan.prompt_spans}
        self.deliver(self.scheduler.commit(StepResult(sampled, failed, {}, scored)))

    def deliver(self, deltas):
        for sequence, delta in deltas:
            assert sequence not in self.finished and sequence not in self.aborted
            if not self.delivered[sequence] and delta.finish_reason != "error":
                is_scored = sequence.request.params.prompt_logprobs is not None
                assert list(delta.prompt_logprobs) == (sequence.request.prompt[1:] if is_scored else [])
            self.delivered[sequence] += delta.tokens
            if delta.finish_reason:
                self.finished[sequence] = delta.finish_reason
        self.leases += self.scheduler.progress.kept
        self.scheduler.progress.kept.clear()
        self.spans += self.scheduler.captured
        self.scheduler.captured.clear()

    def run(self, plan):
        return [self.compute(row, count) for row, count in zip(plan.rows, plan.num_tokens, strict=True)]

    def compute(self, row, count):
        tokens, blocks, start, arrival = self.rows[row]
        assert self.slots.get(arrival.adapter_slot) is arrival.request.adapter, "its slot holds another adapter"
        assert -1 <= arrival.adapter_slot < self.num_slots
        self.rows[row][2] = end = start + count
        assert end <= len(tokens)
        for position in range(end):
            slot, contents = (
                (blocks[position // BLOCK], position % BLOCK),
                (realm(arrival.request), tokens[: position + 1]),
            )
            if position >= start:
                leases = sum(slot[0] in held and position >= len(s.request.prompt) for s, held in self.leases)
                assert self.scheduler.pool.holders[slot[0]] == 1 + leases, "a shared block was written"
                self.kv[slot] = contents
            assert self.kv[slot] == contents, "attention would read another sequence's KV"
        if end < len(tokens):
            return ()
        tokens.append(next_token(tokens))
        return (tokens[-1],)

    def step(self, depth=2):
        while len(self.in_flight) < depth and self.plan():
            pass
        if not self.in_flight and (self.holds or self.spans):  # the last one running may just have given way to them
            self.plan()
        assert self.in_flight or not self.scheduler.has_work, "there is work, and nothing will ever run"
        if self.in_flight:
            self.commit()

    def drain(self):
        # Even served one at a time and a token a step, with a wait for blocks before each, all would be done by then.
        for _ in range(3 * self.capacity.max_model_len * (len(self.sequences) + 1)):
            while self.reads:
                self.end_read(0, is_good=True, with_token=len(self.reads) % 2)
            while self.leases:
                self.end_lease(0)
            while self.recalls:
                self.end_recall()
            while self.spans:
                self.write_span()
            if not self.scheduler.has_work:
                return
            self.step()
        raise AssertionError("a request starves")


class SchedulerMachine(RuleBasedStateMachine):
    make_harness = Harness

    @initialize(
        blocks=st.integers(3, 9),
        seqs=st.integers(1, 5),
        budget=st.integers(1, 20),
        enable_prefix_caching=st.sampled_from([True, True, False]),
        scheduling_policy=st.sampled_from(["fcfs", "priority"]),
        captures=st.booleans(),
        has_tier=st.booleans(),
        slots=st.integers(1, 2),
    )
    def start(self, **options):
        if options["captures"]:  # as start-up makes it; otherwise those that stood still might not all fit in a step
            options["seqs"] = min(options["seqs"], options["budget"])
        self.harness = self.make_harness(**options)
        self.scheduler = self.harness.scheduler

    def live(self, *states):
        return [sequence for sequence in self.harness.sequences if sequence.state in states]

    @rule(
        data=st.data(),
        fork=st.integers(0, 12),
        copies=st.integers(1, 3),
        scored=st.booleans(),
        priority=st.integers(-1, 1),
        cache_salt=st.sampled_from(["", "", "salt"]),
        adapter=st.sampled_from([None, None, None, A, B, C]),
        stop_tokens=st.sampled_from([frozenset(), frozenset([STOP])]),
        connector=st.sampled_from([None, None, "seeks", "keeps", "saves", "saves output"]),
    )
    def add(self, data, fork, copies, connector, **fields):
        limit = self.harness.capacity.max_model_len
        prompt = [1 if i < fork else 2 for i in range(data.draw(st.integers(1, limit)))]
        request = make_request(prompt, limit - len(prompt) - data.draw(st.integers(0, limit - len(prompt))), **fields)
        for number in range(copies):
            sequence = self.harness.add(request, seeking=connector not in (None, "keeps"))
            sequence.keeps_prompt = connector == "keeps"
            sequence.share_hashes(self.harness.sequences[-1 - number])
            if self.scheduler.ring and connector in ("saves", "saves output"):
                sequence.num_wanted = len(prompt) + (connector != "saves") * max(request.max_tokens - 1, 0)
            if connector in ("saves", "saves output"):
                self.scheduler.roster.offer([sequence], 0)

    @precondition(lambda self: self.harness.recalls)
    @rule(most=st.sampled_from([None, None, 0, 1]))
    def end_recall(self, most):
        self.harness.end_recall(most)

    @precondition(lambda self: self.harness.spans)
    @rule(count=st.integers(1, 6))
    def write_spans(self, count):
        for _ in self.harness.spans[:count]:
            self.harness.write_span()

    @precondition(lambda self: self.live(State.SEEKING))
    @rule()
    def offer(self):
        choices = [s for s in self.live(State.SEEKING) if s.request is self.live(State.SEEKING)[0].request]
        self.scheduler.roster.offer(
            choices, 0 if choices[0].request.params.prompt_logprobs == 0 else choices[0].num_prompt_blocks
        )

    @precondition(lambda self: self.live(State.LOADING))
    @rule(data=st.data())
    def give_up_load(self, data):
        self.scheduler.roster.offer([data.draw(st.sampled_from(self.live(State.LOADING)))], 0)

    @precondition(lambda self: self.harness.reads)
    @rule(index=st.sampled_from([0, -1]), is_good=st.booleans(), with_token=st.booleans())
    def end_read(self, index, is_good, with_token):
        self.harness.end_read(index, is_good, with_token)

    @precondition(lambda self: self.harness.leases)
    @rule(index=st.sampled_from([0, -1]))
    def end_lease(self, index):
        self.harness.end_lease(index)

    @precondition(lambda self: self.harness.sequences)
    @rule(data=st.data())
    def abort(self, data):
        sequence = data.draw(st.sampled_from(self.harness.sequences))
        self.scheduler.roster.end(sequence)
        self.harness.aborted.add(sequence)

    @precondition(lambda self: self.live(State.RUNNING))
    @rule(data=st.data())
    def preempt(self, data):
        self.scheduler.roster.preempt(data.draw(st.sampled_from(self.live(State.RUNNING))))

    @precondition(lambda self: not self.harness.in_flight)
    @rule()
    def drop_kv(self):
        self.scheduler.drop_kv()
        held = set(itertools.chain(*self.harness.holds))
        assert len(self.scheduler.pool.free) + len(held) == self.harness.capacity.num_blocks

    @rule(evicts=st.booleans())
    def reset_prefix_cache(self, evicts):
        self.scheduler.pool.evict_all() if evicts else self.scheduler.pool.forget_all()

    @rule(every=st.integers(0, 2))
    def hold_or_release(self, every):
        self.scheduler.roster.hold(self.harness.sequences[::every]) if every else self.scheduler.roster.release_held()

    @precondition(lambda self: len(self.harness.in_flight) < 4)
    @rule()
    def plan(self):
        self.harness.plan()

    @precondition(lambda self: self.harness.in_flight)
    @rule(failed=st.sampled_from([(), (), (), (0,), (1,)]))
    def commit(self, failed):
        self.harness.commit(frozenset(failed))

    @rule(count=st.integers(1, 8), depth=st.integers(1, 3))
    def run(self, count, depth):
        for _ in range(count):
            self.harness.step(depth)
            self.each_block_has_one_place()

    @invariant()
    def each_block_has_one_place(self):
        pool = self.scheduler.pool
        held = collections.Counter(block for sequence in self.harness.sequences for block in sequence.blocks)
        held.update(itertools.chain(*self.harness.holds))
        assert sorted([*held, *pool.free, *pool.cached]) == list(range(len(pool.holders)))
        assert pool.holders == [held[block] for block in range(len(pool.holders))]

    @invariant()
    def the_journal_tells_what_is_cached(self):
        self.harness.read_journal()
        assert self.harness.cached == set(self.scheduler.pool._by_hash)

    @invariant()
    def waiting_tokens_are_counted(self):
        assert self.scheduler.roster.waiting.num_tokens == sum(
            sequence.num_tokens for sequence in self.live(State.WAITING)
        )
        assert self.scheduler.roster.num_waiting == len(
            self.live(State.WAITING, State.HELD, State.SEEKING, State.LOADING)
        )

    @invariant()
    def a_step_in_flight_keeps_its_rows_and_blocks(self):
        for _, members in self.harness.in_flight:
            for sequence, row, blocks in members:
                assert (sequence.row, sequence.blocks[: len(blocks)]) == (row, blocks)
        rows = [sequence.row for sequence in self.live(State.RUNNING, State.YIELDING, State.DRAINING, State.LOADING)]
        assert len(set(rows)) == len(rows) <= self.harness.capacity.max_num_seqs

    def teardown(self):
        harness = getattr(self, "harness", None)
        if harness is None:
            return
        self.scheduler.roster.release_held()
        while self.live(State.SEEKING):
            self.offer()
        harness.drain()
        assert self.scheduler.pool.num_available == harness.capacity.num_blocks
        for sequence in harness.sequences:
            assert sequence.state is State.DONE
            expected, got = undisturbed_output(sequence.request), harness.delivered[sequence]
            cut_short = sequence in harness.aborted or harness.finished[sequence] == "error"
            assert got == (expected[: len(got)] if cut_short else expected)
            states, tokens = [], [*sequence.request.prompt, *got[:-1]][: sequence.num_wanted]
            for position, more in harness.states[sequence]:
                assert position in (0, len(states))
                states = states[:position] + more
            assert cut_short or states[: len(tokens)] == [tokens[: end + 1] for end in range(len(tokens))]
        assert not self.scheduler.ring or self.scheduler.ring.usage == 0


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=400, stateful_step_count=40)


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    harness = Harness()
    for number in range(150):
        harness.add(make_request([3 + number], 6))
        if number == 3:
            large = harness.add(make_request([1] * 20, 12))
        harness.step()
        if number > 3 and large in harness.finished:
            break
    assert number < 40
    assert harness.delivered[large] == undisturbed_output(large.request)


def test_a_long_prompt_is_chunked_beside_decoding():
    harness = Harness(budget=8)
    harness.add(make_request([5], 10))
    harness.step(depth=1)
    harness.add(make_request([1] * 17))
    assert [harness.plan().num_tokens for _ in range(4)] == [(1, 7), (1, 7), (1, 3), (1, 1)]


def test_no_step_is_spent_beyond_max_tokens():
    harness = Harness()
    harness.add(make_request([5], 2))
    assert [bool(harness.plan()) for _ in range(3)] == [True, True, False]


def test_choices_compute_their_prompt_once_and_hold_up_nobody():
    harness = Harness(blocks=20, budget=64)
    choices = [harness.add(make_request([1] * 13)) for _ in range(3)]
    harness.add(make_request([2] * 6))
    assert harness.plan().num_tokens == (13, 6)
    harness.drain()
    assert [choice.num_cached for choice in choices] == [0, 12, 12]


def test_choices_share_the_hashes_of_their_prompt_and_no_others():
    prompt, harness = [1] * 10, Harness(blocks=20)
    requests = [make_request(prompt, 8), make_request(prompt, 8), make_request(prompt, 8, cache_salt="salt")]
    requests += [make_request(prompt, 8, adapter=A), make_request([2] * 10, 8)]
    sharing, alone = ([harness.add(request) for request in requests] for _ in range(2))
    for sequence in sharing[1:]:
        sequence.share_hashes(sharing[0])
    for token, pair in enumerate(zip(sharing, alone, strict=True)):
        for sequence in pair:
            sequence.output += [token] * 6
        assert [pair[0].block_hash(index) for index in range(4)] == [pair[1].block_hash(index) for index in range(4)]
    assert sharing[0].block_hash(1) is sharing[1].block_hash(1)


def test_the_least_urgent_is_preempted_and_only_one():
    harness = Harness(blocks=3, scheduling_policy="priority")
    sequences = [harness.add(make_request([p + 5] * 3, 4, priority=p)) for p in (1, 2, 0)]
    while not harness.scheduler.roster.num_preemptions:
        harness.step()
    assert [sequence.state for sequence in sequences] == [State.RUNNING, State.WAITING, State.RUNNING]


def test_eviction_takes_the_oldest_prefix_from_its_end():
    harness = Harness(blocks=7)
    for prompt in ([1] * 13, [2] * 13, [3] * 5):
        harness.add(make_request(prompt, 1))
        harness.drain()
    hits = []
    for prompt in ([2] * 13, [1] * 13):
        sequence = harness.add(make_request(prompt, 1))
        harness.drain()
        hits.append(sequence.num_cached)
    assert hits == [12, 8]


def test_one_plan_takes_in_a_bounded_length_of_prompts():
    scheduler = Scheduler(Capacity(40000, 2000, 128, 64, 40000, 20), SchedulerSettings())
    for _ in range(20):
        scheduler.roster.add(make_request([1] * 32769, 1))
    arrivals = []
    while plan := scheduler.plan():
        arrivals.append(len(plan.arrivals))
        scheduler.commit(StepResult([(1,)] * len(plan.rows)))
    assert arrivals == [1, 4, 4, 4, 4, 3]


def test_prompts_ride_along_in_slices_only_while_others_decode():
    scheduler = Scheduler(Capacity(4096, 4000, 64, 256, 8192, 20), SchedulerSettings(enable_prefix_caching=False))

    def step():
        plan = scheduler.plan()
        scheduler.commit(StepResult([(1,) if count in (1, 3000) else () for count in plan.num_tokens]))
        return plan.num_tokens

    scheduler.roster.add(make_request([1] * 3000, max_tokens=100))
    assert step() == (3000,)
    scheduler.roster.add(make_request([1] * 2000))
    assert step() == (1, 511)
    backlog = [scheduler.roster.add(make_request([1] * 4000)) for _ in range(50)]
    assert sum(step()) == 3328, "a long queue is served in large steps"
    for sequence in backlog:
        scheduler.roster.end(sequence)
    scheduler.roster.add(make_request([1] * 2000))
    assert sum(step()) == 512


def test_no_backlog_that_waits_for_the_ring_holds_up_others():
    harness = Harness(blocks=500, captures=True)
    for number in range(300):  # far more tokens than one plan looks at
        sequence = harness.add(make_request([number] * 900), seeking=True)
        sequence.num_wanted = 900
        harness.scheduler.roster.offer([sequence], 0)
    other = None
    for _ in range(2):
        while harness.scheduler.has_work:
            harness.step()
        other = other or harness.add(make_request([1, 2]))
    assert list(harness.finished) == [other] and not harness.scheduler.is_starved


def test_no_block_is_cached_after_one_that_a_failure_took_out():
    harness = Harness(blocks=12)
    harness.add(make_request([1] * 9, 12))
    harness.step(depth=1)
    harness.add(make_request([1] * 9, 12))
    harness.plan()
    harness.commit(failed=frozenset([1]))
    harness.drain()
    assert sorted(harness.finished.values()) == ["error", "length"] and not harness.scheduler.pool.cached


def test_others_pass_a_sequence_that_waits_for_a_slot_but_one_adapter_drains():
    harness = Harness(blocks=64, seqs=8)
    for adapter in (A, A, B):
        harness.add(make_request([1], 20, adapter=adapter))
    harness.step()
    lacking, draining, staying, base = (harness.add(make_request([2], 40, adapter=each)) for each in (C, B, A, None))
    harness.step()
    assert [each.state for each in (lacking, draining, staying, base)] == [State.WAITING] * 2 + [State.RUNNING] * 2
    assert harness.scheduler.roster.adapter_names == ({"A", "B"}, {"B", "C"})
    while lacking.state is State.WAITING:
        harness.step()
    assert (draining.state, staying.state) == (State.WAITING, State.RUNNING)
    harness.drain()
    assert len(harness.finished) == 7


def test_busy_adapters_do_not_starve_another():
    harness = Harness(blocks=256, seqs=32, budget=64)
    for step in range(30):
        for adapter in (A, B, None):
            harness.add(make_request([1, step], 6, adapter=adapter))
        if step == 10:
            rare = harness.add(make_request([3], 2, adapter=C))
        harness.step()
    assert harness.finished[rare] == "length"


def test_adapters_that_alternate_in_the_queue_still_run_in_batches():
    harness = Harness(blocks=64, seqs=8, slots=1)
    first = [harness.add(make_request([1], 5, adapter=adapter)) for adapter in [A, B] * 4]
    harness.step()
    assert [each.state for each in first] == [State.RUNNING, State.WAITING] * 4
    late = harness.add(make_request([1], 5, adapter=A))
    while first[1].state is State.WAITING:
        harness.step()
    assert [each.state for each in (*first[1::2], late)] == [State.RUNNING] * 4 + [State.WAITING]


def test_an_adapter_comes_back_to_the_slot_that_it_had():
    harness, slots = Harness(), []
    for adapter in (A, B, B, A, C, A):
        harness.add(make_request([1], 1, adapter=adapter))
        slots.append(harness.plan().arrivals[0].adapter_slot)
        harness.drain()
    assert slots == [0, 1, 1, 0, 1, 0]


def test_a_long_queue_for_a_slot_is_not_walked_in_every_step(monkeypatch):
    harness = Harness(blocks=64, slots=1)
    for adapter in [A] + [B] * 500:
        harness.add(make_request([1], 20, adapter=adapter))
    looks, pop = [], harness.scheduler.roster.waiting.pop
    monkeypatch.setattr(harness.scheduler.roster.waiting, "pop", lambda **options: looks.append(1) or pop(**options))
    assert len(harness.plan().rows) == 1
    assert len(looks) == 3


def test_a_prompt_that_lacks_blocks_is_not_looked_up_in_every_step(monkeypatch):
    harness, looked_up = Harness(blocks=20), []
    harness.add(make_request([1] * 40, max_tokens=30))
    for _ in range(5):
        harness.step()
    late, find = harness.add(make_request([1] * 40 + [2] * 39, max_tokens=1)), harness.scheduler.prefixes.find
    monkeypatch.setattr(harness.scheduler.prefixes, "find", lambda each: looked_up.append(each) or find(each))
    harness.drain()
    assert harness.finished[late] == "length" and len(looked_up) <= 3


def test_the_adapters_that_wait_are_known_without_walking_the_queue(monkeypatch):
    harness = Harness(seqs=1)
    _, second, _ = (harness.add(make_request([1, 2], adapter=adapter)) for adapter in (A, B, A))
    harness.step()
    monkeypatch.delattr(Waiting, "__iter__")
    assert harness.scheduler.roster.adapter_names == ({"A"}, {"A", "B"})
    harness.scheduler.roster.end(second)
    assert harness.scheduler.roster.adapter_names == ({"A"}, {"A"})
