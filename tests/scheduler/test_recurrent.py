"""Recurrent state in the scheduler: where snapshots are left, that they hit, and that they do no harm."""

import pytest
from hypothesis import settings

from monoserve.core.cache import Recurrent
from monoserve.scheduler.sequence import State
from tests.scheduler.harness import ALL, BLOCK, Harness, make_request, undisturbed_output
from tests.scheduler.machine import RECURRENT, SchedulerMachine
from tests.scheduler.test_groups import serve

POLICY = Recurrent(snapshot_pages=6, log_pages=2, margin=2)
QWEN = (ALL, POLICY)


class RecurrentMachine(SchedulerMachine):
    layouts, more_blocks = RECURRENT, 12


TestRecurrent = RecurrentMachine.TestCase
TestRecurrent.settings = settings(max_examples=300, stateful_step_count=40)


def roomy(**options):
    return Harness(**{"blocks": 400, "policies": QWEN, "budget": 64, "seqs": 16} | options)


def count_steps(harness):
    steps = 0
    while harness.scheduler.has_work:
        harness.step(depth=1)
        steps += 1
    return steps


def test_a_prompt_far_smaller_than_a_snapshot_hits():
    harness = roomy()
    assert [serve(harness, [1] * 7).num_cached for _ in range(2)] == [0, BLOCK]


@pytest.mark.parametrize("length", range(40, 44))
def test_the_next_turn_hits_although_the_template_drops_the_reasoning_and_the_tokens_that_opened_it(length):
    harness = roomy()
    serve(harness, [1] * length + [7, 7], 60)
    assert serve(harness, [1] * length + [3] * 9).num_cached == 40


def test_a_next_turn_that_keeps_a_long_reply_hits_near_its_end_and_takes_one_step():
    harness = roomy()
    first = serve(harness, [1] * 41, 90)
    second = harness.add(make_request([*first.request.prompt, *first.output, 3, 3, 3], 1))
    assert count_steps(harness) == 1 and second.num_cached >= 131 - 5 * BLOCK


def test_an_earlier_turn_still_hits_after_a_loop_of_tool_calls():
    harness, context = roomy(), [1] * 42
    for _ in range(4):
        context = [*context, *serve(harness, context, 12).output, *[2] * 10]
    assert serve(harness, [1] * 40 + [3] * 30).num_cached == 40


def test_a_shared_prefix_gets_a_snapshot_although_the_only_one_lies_past_it():
    harness = roomy()
    assert [serve(harness, [1] * 25 + [token] * 30).num_cached for token in (2, 3, 4)] == [0, 0, 24]


def test_the_second_request_with_a_long_shared_prefix_finds_most_of_it():
    harness = roomy()
    assert [serve(harness, [1] * 300 + [token] * 90).num_cached for token in (2, 3)] == [0, 256]


@pytest.mark.parametrize("budget", [16, 512])
def test_requests_that_arrive_together_compute_each_branch_of_their_tree_once(budget):
    harness = roomy(budget=budget)
    tasks = [[1] * 32 + [task] * 42 for task in (2, 3, 4)]
    for prompt in tasks:
        harness.add(make_request(prompt, 3), copies=3)
    harness.drain()
    assert [each.num_cached for each in harness.sequences] == [0, 72, 72] + [32, 72, 72] * 2
    assert all(harness.delivered[each] == undisturbed_output(each.request) for each in harness.sequences)


def test_a_lone_prompt_is_not_cut_for_its_snapshot():
    harness = roomy()
    harness.add(make_request([1] * 63, 1))
    assert count_steps(harness) == 1 and serve(harness, [1] * 63).num_cached == 60


def test_the_snapshots_of_short_prompts_do_not_push_a_long_context_out():
    harness = roomy(blocks=200)
    serve(harness, [1] * 102)
    for token in range(2, 100):  # their snapshots would fill the pool almost three times
        serve(harness, [token] * 6)
    assert serve(harness, [99] * 6).num_cached == BLOCK
    assert serve(harness, [1] * 102).num_cached == 100


def test_all_kinds_of_snapshot_together_leave_a_quarter_of_the_pool_to_kv():
    policy = Recurrent(snapshot_pages=24, log_pages=2, margin=2)
    harness, system = roomy(blocks=1000, policies=(ALL, policy)), [1] * 100
    for token in range(2, 50):
        for prompt in ([token] * 6, [token] * 30, system + [token] * 6, system + [token] * 10):
            serve(harness, prompt)
    harness.pool.take(2 * policy.snapshot_pages + 64)  # as a further request does
    kept = [page for page in harness.pool.cached if harness.pool._keys[page].table]
    assert 0.6 < len(kept) / harness.capacity.num_blocks <= 0.75


def test_short_chats_keep_their_latest_snapshots_in_a_full_pool():
    harness = roomy(blocks=200)
    for token in range(50, 60):
        serve(harness, [token] * 102)
    for before, blocks in [(0, 2), (2, 3), (3, 4), (4, 5)]:
        hits = [serve(harness, [token] * (blocks * BLOCK + 2), 1).num_cached for token in range(12)]
        assert hits == [before * BLOCK] * 12


def test_a_preempted_sequence_resumes_within_its_reply():
    harness = roomy()
    sequence = harness.add(make_request([1] * 10, 90))
    while len(sequence.output) < 70:
        harness.step(depth=1)
    harness.scheduler.table.preempt(sequence)
    assert harness.plan().arrivals[0].num_computed >= 80 - 5 * BLOCK
    harness.drain()
    assert harness.delivered[sequence] == undisturbed_output(sequence.request)


@pytest.mark.parametrize("steps", range(4))
def test_an_abort_gives_every_page_back(steps):
    harness = roomy(budget=16)
    serve(harness, [1] * 22)
    sequence = harness.add(make_request([1] * 50, 9))
    for _ in range(steps):
        harness.step()
    harness.apply(harness.scheduler.end(sequence))
    harness.drain()
    assert harness.pool.num_available == harness.capacity.num_blocks


def test_a_request_waits_while_leases_hold_every_snapshot():
    harness = Harness(blocks=8, policies=QWEN)
    for token in (1, 2):
        harness.scheduler.export_prompt(harness.add(make_request([token] * 7, 1)))
        count_steps(harness)
    late = harness.add(make_request([3] * 22, 4))
    assert not harness.plan() and harness.scheduler.is_starved and len(harness.leases) == 2
    harness.drain()
    assert harness.delivered[late] == undisturbed_output(late.request)


def test_a_running_sequence_goes_on_without_the_snapshots_for_which_no_page_is_left():
    harness = roomy(budget=16)
    serve(harness, [1] * 25 + [2] * 10)
    sequence = harness.add(make_request([1] * 25 + [3] * 36, 18))  # it wants one at 24, and one in its reply
    harness.step(depth=1)
    taken = harness.pool.take(harness.pool.num_available - 4)  # which its reply's KV needs
    harness.drain()
    assert harness.delivered[sequence] == undisturbed_output(sequence.request)
    harness.apply(harness.scheduler.release_pages(taken))
    assert not harness.scheduler.table.num_preemptions and not serve(harness, [1] * 25 + [4] * 10).num_cached


def test_a_tier_gives_back_the_kv_and_one_snapshot():
    harness = roomy(has_tier=True)
    serve(harness, [1] * 83)
    harness.apply(harness.scheduler.reset_prefix_cache(evicts=True))
    again = harness.add(make_request([1] * 83, 1))
    harness.plan()
    assert [len(load.pages) for load, _ in harness.recalls] == [20 + POLICY.snapshot_pages]
    harness.drain()
    assert again.num_cached == 80


def test_a_tier_is_not_flooded_with_the_snapshots_of_very_short_prompts():
    harness = roomy(blocks=200, has_tier=True)
    for token in range(2, 100):  # their snapshots would fill the pool almost three times
        serve(harness, [token] * 6)
    assert not harness.tier
    serve(harness, [1] * 14)
    for token in range(100, 150):
        serve(harness, [token] * 14)
    assert not harness.scheduler.cache.match(harness.add(make_request([1] * 14, 1))).blocks
    harness.drain()
    assert harness.sequences[-1].num_cached == 12


@pytest.mark.parametrize("with_token", [False, True])
def test_after_a_transfer_only_the_tokens_after_the_snapshot_are_computed(with_token):
    harness = roomy()
    sequence = harness.add(make_request([1] * 43, 5), looks_up=True)
    harness.apply(harness.scheduler.enqueue([sequence], is_remote=True))
    harness.plan()
    harness.end_read(0, is_good=True, with_token=with_token)
    assert harness.plan().num_tokens == (3 + with_token,)
    harness.drain()
    assert harness.delivered[sequence] == undisturbed_output(sequence.request)


def test_a_failure_takes_the_snapshots_out_too():
    harness = roomy()
    sequence = harness.add(make_request([1] * 43, 60))
    while len(sequence.output) < 40:
        harness.step(depth=1)
    harness.plan()
    harness.commit(failed=frozenset([0]))
    assert sequence.state is State.DONE and not harness.pool.by_hash
