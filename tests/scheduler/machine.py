"""A state machine that does to the scheduler, in any order, all that the engine can."""

import collections
import itertools

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from monoserve.core.cache import Recurrent, Window
from monoserve.scheduler.sequence import State
from tests.scheduler.harness import ALL, BLOCK, A, B, C, Harness, first_seen, make_request, undisturbed_output

STOP = 0
SEVERAL_GROUPS = [
    (ALL, ALL),
    (ALL, Window(1)),
    (ALL, Window(5), Window(5)),
    (ALL, ALL, Window(4), Window(10)),
    (Window(6),),
    (Window(2), Window(9)),
]
RECURRENT = [(ALL, Recurrent(1, 1, margin=1)), (ALL, Recurrent(2, 1, margin=3)), (ALL, ALL, Recurrent(1, 0, margin=5))]


class SchedulerMachine(RuleBasedStateMachine):
    make_harness = Harness
    layouts = ((ALL,),)
    more_blocks = 0

    @initialize(
        data=st.data(),
        blocks=st.integers(3, 9),
        seqs=st.integers(1, 5),
        budget=st.integers(1, 20),
        enable_prefix_caching=st.sampled_from([True, True, False]),
        scheduling_policy=st.sampled_from(["fcfs", "priority"]),
        captures=st.booleans(),
        has_tier=st.booleans(),
        slots=st.integers(1, 2),
    )
    def start(self, data, **options):
        if options["captures"]:  # as start-up makes it; otherwise those that stood still might not all fit in a step
            options["seqs"] = min(options["seqs"], options["budget"])
        options["blocks"] += data.draw(st.integers(0, self.more_blocks))
        self.harness = self.make_harness(policies=data.draw(st.sampled_from(self.layouts)), **options)
        self.scheduler, self.apply = self.harness.scheduler, self.harness.apply

    def live(self, *states):
        return [sequence for sequence in self.harness.sequences if sequence.state in states]

    def with_images(self, request, data):
        return request

    @rule(
        data=st.data(),
        fork=st.integers(0, 12),
        copies=st.integers(1, 3),
        scored=st.booleans(),
        priority=st.integers(-1, 1),
        cache_salt=st.sampled_from(["", "", "salt"]),
        adapter=st.sampled_from([None, None, None, A, B, C]),
        stop_tokens=st.sampled_from([frozenset(), frozenset([STOP])]),
        connector=st.sampled_from([None, None, "looks up", "keeps", "saves", "saves output"]),
    )
    def add(self, data, fork, copies, connector, **fields):
        limit = self.harness.capacity.max_model_len
        prompt = [1 if i < fork else 2 for i in range(data.draw(st.integers(1, limit)))]
        request = make_request(prompt, limit - len(prompt) - data.draw(st.integers(0, limit - len(prompt))), **fields)
        request = self.with_images(request, data)
        self.harness.add(request, looks_up=connector not in (None, "keeps"), copies=copies)
        for sequence in self.harness.sequences[-copies:]:
            if connector == "keeps":
                self.scheduler.export_prompt(sequence)
            if self.scheduler.ring and connector in ("saves", "saves output"):
                self.scheduler.capture(sequence, len(prompt) + (connector != "saves") * max(request.max_tokens - 1, 0))
            if connector in ("saves", "saves output"):
                self.apply(self.scheduler.enqueue([sequence], is_remote=False))

    @precondition(lambda self: self.harness.recalls)
    @rule(most=st.sampled_from([None, None, 0, 1]))
    def end_recall(self, most):
        self.harness.end_recall(most)

    @precondition(lambda self: self.harness.spans)
    @rule(count=st.integers(1, 6))
    def write_spans(self, count):
        for _ in self.harness.spans[:count]:
            self.harness.write_span()

    @precondition(lambda self: self.live(State.REMOTE_LOOKUP))
    @rule()
    def promise_remote_kv(self):
        choices = [s for s in self.live(State.REMOTE_LOOKUP) if s.request is self.live(State.REMOTE_LOOKUP)[0].request]
        self.apply(self.scheduler.enqueue(choices, is_remote=choices[0].request.params.prompt_logprobs is None))

    @precondition(lambda self: self.live(State.LOADING))
    @rule(data=st.data())
    def give_up_load(self, data):
        self.apply(self.scheduler.enqueue([data.draw(st.sampled_from(self.live(State.LOADING)))], is_remote=False))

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
        self.apply(self.scheduler.end(sequence))
        self.harness.aborted.add(sequence)

    @precondition(lambda self: self.live(State.RUNNING))
    @rule(data=st.data())
    def preempt(self, data):
        self.scheduler.table.preempt(data.draw(st.sampled_from(self.live(State.RUNNING))))
        self.apply(self.scheduler.release_pages([]))  # only the planner preempts, so this has no call of its own

    @precondition(lambda self: not self.harness.in_flight)
    @rule()
    def drop_kv(self):
        self.apply(self.scheduler.drop_kv())
        held = set(itertools.chain(*self.harness.holds))
        assert len(self.scheduler.cache.pool.free) + len(held) == self.harness.capacity.num_blocks

    @rule(evicts=st.booleans())
    def reset_prefix_cache(self, evicts):
        self.apply(self.scheduler.reset_prefix_cache(evicts))

    @rule(every=st.integers(0, 2))
    def hold_or_release(self, every):
        self.apply(self.scheduler.hold(self.harness.sequences[::every]) if every else self.scheduler.release_held())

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
            self.each_page_has_one_place()

    @invariant()
    def each_page_has_one_place(self):
        pool = self.harness.pool
        held = collections.Counter(
            page for each in self.harness.sequences for page in self.harness.pages_of(each).values()
        )
        held.update(itertools.chain(*self.harness.holds))
        held.update(page for each in self.harness.sequences for page in self.harness.state_pages_of(each))
        held.update(page for plan, _ in self.harness.in_flight for each in plan.arrivals for page in each.restores)
        held.update(self.harness.image_holds())
        assert sorted([*held, *pool.free, *pool.cached, *pool.spare]) == list(range(len(pool.holders)))
        assert pool.holders == [held[page] for page in range(len(pool.holders))]
        assert pool.tainted <= held.keys()

    @invariant()
    def the_effects_tell_what_is_cached(self):
        assert self.harness.cached == {key for key in self.harness.pool.by_hash if len(key) != 36}  # not of an image

    @invariant()
    def no_sequence_holds_more_than_its_share_or_a_page_far_behind_its_window(self):
        capacity = self.harness.capacity
        for sequence in self.live(State.RUNNING):
            pages = self.harness.pages_of(sequence)
            assert len(pages) <= capacity.pages_for(capacity.max_model_len)
            for table, block in pages:
                assert block >= first_seen(capacity.policies[table], sequence.num_computed) // BLOCK - 2

    @invariant()
    def waiting_tokens_are_counted(self):
        assert self.scheduler.table.waiting.num_tokens == sum(
            sequence.num_tokens for sequence in self.live(State.WAITING)
        )
        assert self.scheduler.table.num_waiting == len(
            self.live(State.WAITING, State.HELD, State.REMOTE_LOOKUP, State.LOADING)
        )

    @invariant()
    def a_step_in_flight_keeps_its_rows_and_pages(self):
        for _, members in self.harness.in_flight:
            for sequence, row, pages in members:
                firsts = [first_seen(policy, sequence.num_computed) // BLOCK for policy in self.harness.policies]
                needed = {(table, block): page for (table, block), page in pages.items() if block >= firsts[table]}
                assert sequence.row == row and needed.items() <= self.harness.pages_of(sequence).items()
        rows = [sequence.row for sequence in self.live(State.RUNNING, State.PREEMPTED, State.DRAINING, State.LOADING)]
        assert len(set(rows)) == len(rows) <= self.harness.capacity.max_num_seqs

    def teardown(self):
        harness = getattr(self, "harness", None)
        if harness is None:
            return
        self.apply(self.scheduler.release_held())
        while self.live(State.REMOTE_LOOKUP):
            self.promise_remote_kv()
        harness.drain()
        assert self.scheduler.cache.pool.num_available == harness.capacity.num_blocks
        for sequence in harness.sequences:
            assert sequence.state is State.DONE
            expected, got = undisturbed_output(sequence.request), harness.delivered[sequence]
            cut_short = sequence in harness.aborted or harness.finished[sequence] == "error"
            assert got == (expected[: len(got)] if cut_short else expected)
            states, tokens = (
                [],
                [*sequence.request.prompt, *got[:-1]][: sequence.capture.wanted if sequence.capture else 0],
            )
            for position, more in harness.states[sequence]:
                assert position in (0, len(states))
                states = states[:position] + more
            assert cut_short or states[: len(tokens)] == [tokens[: end + 1] for end in range(len(tokens))]
        assert not self.scheduler.ring or self.scheduler.ring.usage == 0
