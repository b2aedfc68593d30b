"""Drafts in the scheduler, against a pretend device: that they harm nothing, and how many are made."""

import itertools
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import settings

from monoserve.core.cache import Window
from monoserve.core.capacity import MAX_VERIFIED, Capacity
from monoserve.core.plan import StepResult
from monoserve.core.settings import SchedulerSettings
from monoserve.runner.step_time import StepTimeModel
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.speculation.drafts import DrafterTraits
from monoserve.scheduler.step_times import StepShape
from tests.scheduler.harness import ALL, H100, TIMES, Harness, cost_of, make_request, next_token, undisturbed_output
from tests.scheduler.machine import RECURRENT, SchedulerMachine

DRAFT_LIMIT = 30


class DraftingHarness(Harness):
    """Its draft model has KV of its own, and is wrong one time in four."""

    def __init__(self, seconds=None, depth=3, **options):
        drafter = DrafterTraits(DRAFT_LIMIT, True, bool(seconds), (depth, 2))
        times = SimpleNamespace(of_step=seconds, of_chunk=TIMES.of_chunk) if seconds else TIMES
        super().__init__(depth=depth, drafter=drafter, times=times, **options)
        self.draft_kv = {}

    def commit(self, failed=frozenset()):
        self.failed = failed
        super().commit(failed)

    def run(self, plan):
        drafting = plan.drafting
        assert [each.row for each in drafting.catch_ups[: drafting.members]] == list(plan.rows[: drafting.members])
        assert sum(each.count for each in drafting.catch_ups) <= self.capacity.max_catch_up
        assert not drafting.members or plan.num_sampled <= self.capacity.max_verified
        ends = {}
        for each in drafting.catch_ups:  # as in a layer: all write, and then all read
            start = len(self.rows[each.row].tokens) - each.count if each.start is None else each.start
            ends[each.row] = self.write_draft_kv(each.row, self.rows[each.row].tokens, start, start + each.count)
        for row, end in ends.items():
            self.read_draft_kv(row, self.rows[row].tokens[:end])
        verified = [
            self.verify(row, drafting.depth, i in self.failed) for i, row in enumerate(plan.rows[: drafting.members])
        ]
        others = list(zip(plan.rows, plan.num_tokens, strict=True))[drafting.members :]
        return verified + [self.compute(self.rows[row], count) for row, count in others]

    def write_draft_kv(self, row, tokens, start, end):
        assert 0 <= start < end <= min(len(tokens), DRAFT_LIMIT)
        for position in range(start, end):
            self.draft_kv[self.rows[row].slot(0, position)] = tokens[: position + 1]
        return end

    def read_draft_kv(self, row, tokens):
        for position in range(len(tokens)):
            assert self.draft_kv[self.rows[row].slot(0, position)] == tokens[: position + 1]

    def verify(self, row, depth, has_failed):
        tokens, start, request = self.rows[row].tokens, self.rows[row].num_computed, self.rows[row].request
        assert len(tokens) == start + 1
        assert start + depth < len(request.prompt) + request.max_tokens - 1
        for index in range(depth):
            if index:
                self.write_draft_kv(row, tokens, len(tokens) - 1, len(tokens))
            tokens.append(next_token(tokens) + (hash(tuple(tokens)) % 4 == 0))
        self.compute(self.rows[row], depth + 1, is_drafting=True)
        end = next(
            (at for at in range(start + 1, len(tokens)) if tokens[at] != next_token(tokens[:at])), len(tokens) - 1
        )
        end = start if has_failed else end
        tokens[end:] = [tokens[end] if has_failed else next_token(tokens[:end])]
        self.rows[row].num_computed = end
        return tuple(tokens[start + 1 :])


class AlwaysDrafting(SchedulerMachine):
    make_harness = DraftingHarness
    layouts = ((ALL,), (ALL, Window(3)), (ALL, Window(6), Window(6)))


class NowAndThenDrafting(AlwaysDrafting):
    make_harness = staticmethod(
        partial(DraftingHarness, lambda shape: 1 + shape.depth * (0.1 if shape.context % 3 else 9))
    )


class RecurrentDrafting(NowAndThenDrafting):
    layouts, more_blocks = RECURRENT, 12


TestRecurrentDrafting = RecurrentDrafting.TestCase
TestRecurrentDrafting.settings = settings(max_examples=150, stateful_step_count=40)
TestAlwaysDrafting, TestNowAndThenDrafting = AlwaysDrafting.TestCase, NowAndThenDrafting.TestCase
TestAlwaysDrafting.settings = TestNowAndThenDrafting.settings = settings(max_examples=250, stateful_step_count=40)


@pytest.mark.parametrize("budget", [5, 64])
def test_a_draft_model_computes_a_shared_prompt_once_however_long_it_is(budget):
    harness, caught_up = DraftingHarness(blocks=30, budget=budget, seqs=2), 0
    for _ in range(2):
        sequence = harness.add(make_request([1] * 17, 12))
        while harness.scheduler.has_work:
            while len(harness.in_flight) < 2 and (plan := harness.plan()):
                caught_up += sum(each.count for each in plan.drafting.catch_ups if each.count != 2 or each.start)
            harness.commit()
        assert harness.delivered[sequence] == undisturbed_output(sequence.request)
    assert 16 <= caught_up < 2 * 16 and sum(harness.scheduler.speculation.tally.accepted) > 4


def test_a_draft_model_does_not_catch_up_while_the_length_is_in_doubt():
    is_cheap = itertools.cycle([False, True])
    harness = DraftingHarness(lambda shape: 1 + shape.depth * (0.01 if cheap else 9), blocks=30, budget=64)
    sequences = [harness.add(make_request([token], 28)) for token in range(4)]
    while harness.scheduler.has_work:
        cheap = next(is_cheap)
        harness.step(depth=4)
    assert [harness.delivered[each] for each in sequences] == [undisturbed_output(each.request) for each in sequences]
    assert sum(harness.scheduler.speculation.tally.drafted) > 20


def make_scheduler(drafter, target="qwen3-8b", blocks=40000):
    step_time = StepTimeModel(H100, cost_of(target), cost_of(drafter) if drafter else None)
    capacity, traits = (
        Capacity(8192, blocks, 64, 1024, 8192, 20, 4),
        DrafterTraits(8192, bool(drafter), True, (4, 3)),
    )
    return Scheduler(
        capacity, SchedulerSettings(enable_prefix_caching=False), step_time, drafter=traits
    ), step_time.of_step


def result_of(scheduler, plan, accepts):
    tokens = [(1,) * (member.num_planned >= member.num_tokens) for member in scheduler.in_flight[-1].members]
    for index, row in enumerate(plan.rows[: plan.drafting.members]):
        tokens[index] *= 1 + min(accepts(row), plan.drafting.depth)
    return StepResult(tokens)


def simulate(streams, accepts, drafter=None, target="qwen3-8b", steps=400, prompt=128):
    """Each step's drafting, once all decode, and the tokens a second by the scheduler's own estimate.

    `accepts` says by the step and the row how many draft tokens would be accepted.
    """
    scheduler, step_time = make_scheduler(drafter, target)
    sequences, _ = scheduler.add([make_request([1] * prompt, 4000) for _ in range(streams)])
    draftings, seconds, count = [], 0.0, 0
    while len(draftings) < steps:
        is_decoding = all(sequence.output for sequence in sequences)
        drafting, members = (plan := scheduler.plan()[0]).drafting, scheduler.in_flight[-1].members
        result = result_of(scheduler, plan, partial(accepts, len(draftings)))
        if is_decoding:
            context, lag = sum(each.num_computed for each in members), sum(each.count for each in drafting.catch_ups)
            seconds += step_time(StepShape(streams, context, 0, drafting.members, drafting.depth, lag))
            count += sum(map(len, result.tokens))
            draftings.append(drafting)
        scheduler.commit(result)
    return draftings, count / seconds


def usual_depth(draftings):
    return sorted(drafting.depth for drafting in draftings)[len(draftings) // 2]


def test_drafts_shrink_with_load_down_to_none():
    loads = [1, 32, 64, 128, MAX_VERIFIED, 400]
    runs = [simulate(streams, lambda step, row: 4, steps=30)[0] for streams in loads]
    each = [draftings[-1].members * draftings[-1].depth / load for draftings, load in zip(runs, loads, strict=True)]
    assert each == [4, 4, 3, 1, 0, 0]
    assert not any(drafting.members for drafting in runs[-1] + runs[-2])


def test_drafts_shrink_with_acceptance_when_they_cost_something():
    patterns = [[4], [0, 1, 2, 1], [0]]
    runs = [simulate(1, lambda step, row, each=each: each[step % len(each)], "qwen3-0.6b")[0] for each in patterns]
    deep, middling, none = map(usual_depth, runs)
    assert deep == 4 > middling > none == 0


@pytest.mark.parametrize("drafter", [None, "qwen3-0.6b"])
@pytest.mark.parametrize(("streams", "prompt"), [(1, 128), (16, 128), (64, 1024), (200, 128)])
def test_little_is_lost_when_no_draft_is_accepted(streams, prompt, drafter, monkeypatch):
    _, speed = simulate(streams, lambda step, row: 0, drafter, prompt=prompt, steps=600)
    monkeypatch.setattr("monoserve.scheduler.speculation.drafts.Speculation._candidates", lambda *_: None)
    assert speed > 0.97 * simulate(streams, lambda step, row: 0, drafter, prompt=prompt, steps=600)[1]


@pytest.mark.parametrize("drafter", [None, "qwen3-0.6b"])
def test_drafting_resumes_when_drafts_become_good(drafter):
    draftings, _ = simulate(1, lambda step, row: 4 * (step >= 200), drafter)
    assert usual_depth(draftings[100:200]) == 0 and usual_depth(draftings[260:300]) == 4


def test_a_probe_catches_up_on_a_long_prompt_without_pausing():
    scheduler = make_scheduler("qwen3-0.6b")[0]
    steps = []
    for prompt, accepts in [(128, 0), (8000, 4), (8000, 4), (8000, 4)]:
        scheduler.add([make_request([1] * prompt, 180)])
        steps.append(0)
        while plan := scheduler.plan()[0]:
            scheduler.commit(result_of(scheduler, plan, lambda row, accepts=accepts: accepts))
            steps[-1] += 1
    assert steps[-1] < steps[0] / 3


def test_a_request_that_waits_for_pages_does_not_shorten_the_drafts_of_others():
    scheduler, depths = make_scheduler(None, blocks=200)[0], []
    for _ in range(2):
        scheduler.add([make_request([1] * 7000, 200)])
    while not depths or scheduler.table.num_waiting:
        depths.append((plan := scheduler.plan()[0]).drafting.depth)
        scheduler.commit(result_of(scheduler, plan, lambda row: 4))
    assert depths.count(4) > 30


def test_only_sequences_whose_drafts_are_accepted_go_on_drafting():
    draftings, _ = simulate(40, lambda step, row: 4 * (row < 4), steps=200)
    assert all(each.members >= 4 and each.depth == 4 for each in draftings[50:])
    assert sum(each.members for each in draftings[50:]) < 0.7 * 40 * 150


def test_experts_make_drafts_cost_more():
    def half(step, row):
        return [0, 0, 1, 2][step % 4]

    assert usual_depth(simulate(1, half, target="qwen3-30b-a3b")[0]) < usual_depth(simulate(1, half)[0])
