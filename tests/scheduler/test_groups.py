"""Several cache groups in the scheduler: sliding windows give their pages back, and still get prefix hits."""

import pytest
from hypothesis import settings

from monoserve.core.cache import Window
from monoserve.scheduler.sequence import State
from tests.scheduler.harness import ALL, BLOCK, Harness, make_request, undisturbed_output
from tests.scheduler.machine import SEVERAL_GROUPS, SchedulerMachine

GEMMA = (ALL, *[Window(8)] * 3)


class GroupsMachine(SchedulerMachine):
    layouts = SEVERAL_GROUPS


TestGroups = GroupsMachine.TestCase
TestGroups.settings = settings(max_examples=500, stateful_step_count=40)


def serve(harness, prompt, max_tokens=1):
    sequence = harness.add(make_request(prompt, max_tokens))
    harness.drain()
    assert harness.delivered[sequence] == undisturbed_output(sequence.request)
    return sequence


def test_more_contexts_run_at_once_than_would_fit_with_every_token_in_every_layer():
    harness = Harness(blocks=32, policies=GEMMA, budget=32)
    sequences = [harness.add(make_request([token] * 80, 16)) for token in range(3)]
    assert harness.capacity.num_blocks < 2 * 80 // BLOCK * len(GEMMA)
    while not sequences[-1].output:
        harness.step()
    assert [each.state for each in sequences] == [State.RUNNING] * 3
    harness.drain()
    assert not harness.scheduler.table.num_preemptions


def test_a_long_prefill_does_not_push_other_contexts_out_of_the_cache():
    harness, prompts = Harness(blocks=32, policies=GEMMA), [[token] * 81 for token in range(3)]
    assert [serve(harness, prompt).num_cached for prompt in prompts * 2] == [0] * 3 + [80] * 3


@pytest.mark.parametrize(("kept", "expected"), [(61 + 40, 100), (61, 60), (58, 56)])
def test_the_next_turn_hits_whether_it_keeps_the_reply_drops_it_or_rewrites_the_prompts_end(kept, expected):
    harness = Harness(blocks=24, policies=GEMMA)
    first = serve(harness, [1] * 61, 41)
    serve(harness, [2] * 30)  # which evicts most of what the windows left behind
    assert serve(harness, [*first.request.prompt, *first.output][:kept] + [3] * 5).num_cached == expected


def test_the_end_of_a_prompt_stays_cached_as_long_as_the_rest_of_its_context():
    harness = Harness(blocks=32, policies=GEMMA)
    first = harness.add(make_request([1] * 41, 60))
    while len(first.output) < 20:
        harness.step()
    other = harness.add(make_request([2] * 30, 1))  # it ends after the first has left its prompt's end behind
    harness.drain()
    taken = harness.pool.take(len(harness.pool.free) + len(harness.pool.spare) + 8)
    harness.apply(harness.scheduler.release_pages(taken))
    assert harness.finished[other] and serve(harness, [1] * 41 + [3]).num_cached == 40


def test_a_prefix_that_two_requests_shared_is_kept_for_the_third():
    harness, system = Harness(blocks=24, policies=GEMMA), [1] * 24
    hits = [serve(harness, system + [token] * 130).num_cached for token in (2, 3, 4)]
    assert hits == [0, 0, 24]


def test_any_prefix_hits_while_the_pool_has_room():
    harness = Harness(blocks=64, policies=GEMMA)
    serve(harness, [1] * 90)
    assert [serve(harness, [1] * length + [2]).num_cached for length in (5, 42, 77)] == [4, 40, 76]


def test_a_tier_is_given_and_gives_back_only_the_windows_that_a_request_resumes_from():
    harness = Harness(blocks=32, policies=GEMMA, has_tier=True)
    serve(harness, [1] * 81)
    harness.apply(harness.scheduler.reset_prefix_cache(evicts=True))
    assert len(harness.tier) == 20 + 3 * 3
    again = harness.add(make_request([1] * 81, 1))
    harness.plan()
    assert [len(load.pages) for load, _ in harness.recalls] == [20 + 3 * 2]
    harness.drain()
    assert again.num_cached == 80


def test_a_failure_takes_out_the_pages_behind_the_windows_too():
    harness = Harness(blocks=32, policies=GEMMA, budget=64)
    sequence = harness.add(make_request([1] * 41, 8))
    while not sequence.output:
        harness.step(depth=1)
    harness.plan()
    harness.commit(failed=frozenset([0]))
    assert harness.finished[sequence] == "error" and not harness.pool.by_hash


def test_a_recall_that_falls_short_computes_nothing_into_pages_that_another_sequence_holds():
    harness = Harness(blocks=32, policies=(ALL, Window(13)), has_tier=True, budget=64)
    holder = harness.add(make_request([1] * 13, 100))
    while len(holder.output) < 24:
        harness.step(1)
    for token in (2, 3, 4):  # these push the holder's first window out to the tier
        other = harness.add(make_request([token] * 100, 1))
        while other.state is not State.DONE:
            harness.step(1)
    again = harness.add(make_request([1] * 13, 1))
    harness.plan()
    assert set(harness.pages_of(again).values()) & set(harness.pages_of(holder).values())
    harness.end_recall(most=0)
    harness.drain()
    assert harness.delivered[again] == undisturbed_output(again.request)
