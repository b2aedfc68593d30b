"""The runs of pages that a step's members share."""

import weakref
from array import array

import pytest
from hypothesis import settings

from monoserve.core.cache import Window
from monoserve.core.plan import StepResult
from monoserve.scheduler import sharing
from tests.scheduler.harness import ALL, BLOCK, Harness, make_request
from tests.scheduler.machine import SchedulerMachine
from tests.scheduler.test_turns import Server


def share_everything(monkeypatch):
    """Tiny prompts then have runs too."""
    for name in ("_MIN_LENGTH", "_MIN_RUN_SAVING", "_MIN_STEP_SAVING"):
        monkeypatch.setattr(sharing, name, 1)
    monkeypatch.setattr(sharing, "_MIN_SAVED_SHARE", 0)


class SharingHarness(Harness):
    def run(self, plan):
        """A run is read through its first member's pages, in each table that keeps all tokens."""
        rows, reached = [self.rows[row] for row in plan.rows], [0] * len(plan.rows)
        tables = [table for table, policy in enumerate(self.policies) if policy == ALL]
        for run in plan.shared:
            places = [(table, block) for table in tables for block in range(run.first_block, run.end_block)]
            members = range(run.first_member, run.end_member)
            held = [[self.kv[rows[member].pages[place], BLOCK - 1] for place in places] for member in members]
            assert len(members) > 1 and places and all(each == held[0] for each in held)
            for member in members:
                assert reached[member] == run.first_block and run.end_block * BLOCK <= rows[member].num_computed
                reached[member] = run.end_block
        tokens = [sum(plan.num_tokens[run.first_member : run.end_member]) for run in plan.shared]
        assert sum(tokens) <= self.capacity.max_shared
        return super().run(plan)


class SharingMachine(SchedulerMachine):
    make_harness = SharingHarness
    layouts = ((ALL,), (ALL,), (ALL, ALL, Window(5)), (Window(6),))


class TestSharing(SharingMachine.TestCase):
    settings = settings(max_examples=200, stateful_step_count=40)

    @pytest.fixture(autouse=True)
    def _share(self, monkeypatch):
        share_everything(monkeypatch)


def runs_while_decoding(prompts):
    """Returns the runs of a step in which all decode, as the prompts' numbers, the first token and the end one."""
    harness = SharingHarness(blocks=sum(map(len, prompts)), seqs=len(prompts), budget=2**15)
    numbers = {harness.add(make_request(prompt, 30)): number for number, prompt in enumerate(prompts)}
    while not all(sequence.output for sequence in numbers):
        harness.plan()
        harness.commit()
    plan = harness.plan()
    of_rows = {sequence.row: number for sequence, number in numbers.items()}
    members = [of_rows[row] for row in plan.rows]
    return sorted(
        (sorted(members[run.first_member : run.end_member]), run.first_block * BLOCK, run.end_block * BLOCK)
        for run in plan.shared
    )


def test_runs_are_found_at_every_depth_whatever_the_order_of_arrival(monkeypatch):
    share_everything(monkeypatch)
    system, one, other = [1] * 8, [2] * 12, [3] * 4
    prompts = [
        [*system, *one, 4],
        [9] * 30,
        [*system, *other, 5],
        [*system, *one, 6],
        [*system, 7],
        [*system, *other, 8],
    ]
    assert runs_while_decoding(prompts) == [([0, 2, 3, 4, 5], 0, 8), ([0, 3], 8, 20), ([2, 5], 8, 12)]


@pytest.mark.parametrize(("shared", "own", "is_worth_it"), [(64, 1, True), (12, 1, False), (32, 90, False)])
def test_a_step_that_would_save_little_has_no_runs(monkeypatch, shared, own, is_worth_it):
    share_everything(monkeypatch)
    monkeypatch.setattr(sharing, "_MIN_STEP_SAVING", 64)
    monkeypatch.setattr(sharing, "_MIN_SAVED_SHARE", 1 / 3)
    runs = runs_while_decoding([[0] * shared + [number + 1] * own for number in range(4)])
    assert runs == ([([0, 1, 2, 3], 0, shared)] if is_worth_it else [])


def test_an_idle_scheduler_keeps_no_prompt_of_its_last_step(monkeypatch):
    share_everything(monkeypatch)
    server, prompt = Server(), array("i", range(1000))
    server.run_until_first_token(*(sequences := [server.add(prompt, 50) for _ in range(2)]))
    while sequences:
        server.scheduler.end(sequences.pop())
    while server.in_flight:
        server.scheduler.commit(StepResult(server.in_flight.popleft()))
    scheduler, kept = server.scheduler, weakref.ref(prompt)
    del server, prompt
    assert not scheduler.has_work and kept() is None
