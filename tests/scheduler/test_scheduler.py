"""The scheduler against the pretend device of harness.py."""

from types import SimpleNamespace

import msgspec
from hypothesis import settings

from monoserve.core.capacity import Capacity
from monoserve.core.plan import Plan, StepResult
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.core.settings import SchedulerSettings
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import State
from monoserve.scheduler.waiting import WaitingQueue
from tests.scheduler.harness import TIMES, A, B, C, Harness, make_request, undisturbed_output
from tests.scheduler.machine import SchedulerMachine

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
    assert harness.plan().num_tokens == (6, 13)
    harness.drain()
    assert [choice.num_cached for choice in choices] == [0, 12, 12]


def test_choices_share_the_hashes_of_their_prompt_and_no_others():
    prompt, harness = [1] * 10, Harness(blocks=20)
    requests = [make_request(prompt, 8), make_request(prompt, 8), make_request(prompt, 8, cache_salt="salt")]
    requests += [make_request(prompt, 8, adapter=A), make_request([2] * 10, 8)]
    sharing, alone = ([harness.add(request) for request in requests] for _ in range(2))
    for sequence in sharing[1:]:
        sequence.hashes.share(sharing[0].hashes)
    for token, pair in enumerate(zip(sharing, alone, strict=True)):
        for sequence in pair:
            sequence.output += [token] * 6
        assert pair[0].hashes.of_blocks(0, 4) == pair[1].hashes.of_blocks(0, 4)
    assert sharing[0].hashes.of_blocks(1, 2)[0] is sharing[1].hashes.of_blocks(1, 2)[0]


def test_the_least_urgent_is_preempted_and_only_one():
    harness = Harness(blocks=3, scheduling_policy="priority")
    sequences = [harness.add(make_request([p + 5] * 3, 4, priority=p)) for p in (1, 2, 0)]
    while not harness.scheduler.table.num_preemptions:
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
    instant = SimpleNamespace(of_step=lambda shape: 0, of_chunk=lambda start, count: 0)
    scheduler = Scheduler(Capacity(40000, 2000, 128, 64, 40000, 20), SchedulerSettings(), instant)
    for _ in range(20):
        scheduler.add([make_request([1] * 32769, 1)])
    arrivals = []
    while plan := scheduler.plan()[0]:
        arrivals.append(len(plan.arrivals))
        scheduler.commit(StepResult([(1,)] * len(plan.rows)))
    assert arrivals == [1, 4, 4, 4, 4, 3]


def test_prompts_ride_along_in_slices_only_while_others_decode():
    scheduler = Scheduler(
        Capacity(4096, 4000, 64, 256, 8192, 20), SchedulerSettings(enable_prefix_caching=False), TIMES
    )

    def step():
        plan, _ = scheduler.plan()
        scheduler.commit(StepResult([(1,) if count in (1, 3000) else () for count in plan.num_tokens]))
        return plan.num_tokens

    scheduler.add([make_request([1] * 3000, max_tokens=100)])
    assert step() == (3000,)
    scheduler.add([make_request([1] * 2000)])
    assert step() == (1, 511)
    backlog, _ = scheduler.add([make_request([1] * 4000) for _ in range(50)])
    assert [sum(step()) for _ in range(2)] == [1792, 2816], "a long queue is served in large steps, once it is ranked"
    for sequence in backlog:
        scheduler.end(sequence)
    scheduler.add([make_request([1] * 2000)])
    assert sum(step()) == 512


def test_no_backlog_that_waits_for_the_ring_holds_up_others():
    harness = Harness(blocks=500, captures=True)
    for number in range(300):  # far more tokens than one plan looks at
        sequence = harness.add(make_request([number] * 900), looks_up=True)
        harness.scheduler.capture(sequence, 900)
        harness.apply(harness.scheduler.enqueue([sequence], is_remote=False))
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
    assert sorted(harness.finished.values()) == ["error", "length"] and not harness.scheduler.cache.pool.cached


def test_others_pass_a_sequence_that_waits_for_a_slot_but_one_adapter_drains():
    harness = Harness(blocks=64, seqs=8)
    for adapter in (A, A, B):
        harness.add(make_request([1], 20, adapter=adapter))
    harness.step()
    lacking, draining, staying, base = (harness.add(make_request([2], 40, adapter=each)) for each in (C, B, A, None))
    harness.step()
    assert [each.state for each in (lacking, draining, staying, base)] == [State.WAITING] * 2 + [State.RUNNING] * 2
    assert harness.scheduler.table.adapter_names == ({"A", "B"}, {"B", "C"})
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
    looks, pop = [], harness.scheduler.table.waiting.pop
    monkeypatch.setattr(harness.scheduler.table.waiting, "pop", lambda *options: looks.append(1) or pop(*options))
    assert len(harness.plan().rows) == 1
    assert len(looks) == 4


def test_a_prompt_that_lacks_blocks_is_not_looked_up_in_every_step(monkeypatch):
    harness, looked_up = Harness(blocks=20), []
    harness.add(make_request([1] * 40, max_tokens=30))
    for _ in range(5):
        harness.step()
    late, find = harness.add(make_request([1] * 40 + [2] * 39, max_tokens=1)), harness.scheduler.cache.match
    monkeypatch.setattr(harness.scheduler.cache, "match", lambda each: looked_up.append(each) or find(each))
    harness.drain()
    assert harness.finished[late] == "length" and len(looked_up) <= 4  # one of them ranks it


def test_the_adapters_that_wait_are_known_without_walking_the_queue(monkeypatch):
    harness = Harness(seqs=1)
    _, second, _ = (harness.add(make_request([1, 2], adapter=adapter)) for adapter in (A, B, A))
    harness.step()
    monkeypatch.delattr(WaitingQueue, "__iter__")
    assert harness.scheduler.table.adapter_names == ({"A"}, {"A", "B"})
    harness.scheduler.end(second)
    assert harness.scheduler.table.adapter_names == ({"A"}, {"A"})


def test_a_plan_is_plain_data_even_with_a_grammar_and_an_adapter():
    harness = Harness(captures=True)
    params = SamplingParams(prompt_logprobs=1, logit_bias={3: 1.5}, min_tokens=2, extra_args={"kv_transfer_params": {}})
    sequence = harness.add(Request([1] * 9, params, 4, grammar=object(), adapter=A), looks_up=True)
    harness.scheduler.capture(sequence, 9)
    harness.apply(harness.scheduler.enqueue([sequence], is_remote=False))
    plan = harness.plan()
    sent = msgspec.msgpack.encode(plan)
    assert plan.arrivals and plan.page_writes and plan.prompt_spans and plan.capture
    assert msgspec.msgpack.encode(msgspec.msgpack.decode(sent, type=Plan)) == sent
