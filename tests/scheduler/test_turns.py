"""Whose turn it is, and how long steps are, at the sizes of real models."""

import random
from collections import Counter, deque

import pytest

from monoserve.core.capacity import Capacity
from monoserve.core.plan import MAX_ARRIVING_TOKENS, StepResult
from monoserve.core.settings import SchedulerSettings
from monoserve.runner.step_time import Rates, StepTimeModel
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import State
from monoserve.scheduler.step_times import StepShape
from monoserve.scheduler.turns import PATIENCE
from tests.scheduler.harness import H100, TIMES, cost_of, make_request


class Server:
    """A scheduler with two steps in flight. Its device checks nothing, so that prompts can be long."""

    def __init__(self, rows=256, blocks=8000, times=TIMES, seed=0, **options):
        self.scheduler = Scheduler(Capacity(2**17, blocks, 64, rows, 8192, 20), SchedulerSettings(**options), times)
        self.rng, self.times, self.in_flight = random.Random(seed), times, deque()
        self.steps, self.prefill_seconds = [], []  # each step's token count by member, and the time of its chunks
        self.computed = Counter()

    def prompt(self, length):
        return [self.rng.randrange(2**30)] * length

    def add(self, prompt, max_tokens=1, **fields):
        prompt = self.prompt(prompt) if isinstance(prompt, int) else prompt
        return self.scheduler.add([make_request(prompt, max_tokens, **fields)])[0][0]

    def step(self):
        while len(self.in_flight) < 2 and (plan := self.scheduler.plan()[0]):
            counts = dict(zip(self.scheduler.in_flight[-1].members, plan.num_tokens, strict=True))
            self.steps.append(counts)
            self.computed.update(counts)
            chunks = [(each.num_planned - count, count) for each, count in counts.items() if count > 1]
            self.prefill_seconds.append(sum(self.times.of_chunk(*chunk) for chunk in chunks))
            self.in_flight.append([(1,) * (each.num_planned >= each.num_tokens) for each in counts])
        self.scheduler.commit(StepResult(self.in_flight.popleft()))

    def run_until_first_token(self, *sequences):
        """Returns how many steps that took."""
        count = 0
        while not all(each.output for each in sequences):
            self.step()
            count += 1
        return count

    def first_step_of(self, sequence):
        return next(number for number, counts in enumerate(self.steps) if sequence in counts)


@pytest.mark.parametrize("streams", [0, 8])
@pytest.mark.parametrize("cached", [0, 38400])
def test_a_short_prompt_passes_long_prefills_in_a_short_step(streams, cached):
    server = Server()
    text = server.prompt(cached)
    server.run_until_first_token(server.add([*text, 1]), *(server.add(100, 4000) for _ in range(streams)))
    long = [server.add(30000) for _ in range(3)]
    server.step()
    short = server.add(text + server.prompt(100))
    assert server.run_until_first_token(short) == 2 and not long[0].output
    assert sum(server.steps[server.first_step_of(short)].values()) <= 512
    server.run_until_first_token(*long)
    assert sorted(long, key=server.first_step_of) == long


def test_a_short_prompt_passes_a_prefill_that_has_queued_for_long():
    server = Server()
    server.run_until_first_token(server.add(100, 4000))
    *_, long = (server.add(30000) for _ in range(3))
    while not long.num_planned:
        server.step()
    assert server.run_until_first_token(server.add(100)) == 2 and not long.output


@pytest.mark.parametrize("loses", ["its leader", "its prefix hits"])
def test_a_short_prompt_passes_a_prefill_that_seemed_short_while_it_waited(loses):
    server = Server(rows=3)
    server.run_until_first_token(server.add(100, 4000))
    first = server.add(prompt := server.prompt(60000), 4000)
    server.step()
    others = [server.add(100, 4000)] if loses == "its prefix hits" else []
    if others:  # then no row is left, and the prompt is cached
        server.run_until_first_token(first, *others)
    long = server.add(prompt)
    server.step()
    for each in (first, *others):
        server.scheduler.end(each)
    server.scheduler.reset_prefix_cache(evicts=True)
    while long.num_planned < 10000:
        server.step()
    assert server.run_until_first_token(server.add(100)) == 2 and not long.output


def test_prompts_of_one_length_are_finished_one_after_another():
    server = Server()
    server.run_until_first_token(*(sequences := [server.add(1024, 300) for _ in range(64)]))
    chunks = [each for counts in server.steps for each in sorted(counts) if counts[each] > 1]
    assert chunks == sorted(chunks) and set(chunks) == set(sequences)


def test_an_urgent_prompt_passes_a_prefill_of_any_length_and_no_other_passes_it():
    server = Server(scheduling_policy="priority")
    usual = server.add(20000, priority=1)
    server.step()
    urgent = server.add(30000, priority=0)
    server.step()
    short = server.add(10, priority=1)
    server.run_until_first_token(urgent)
    assert not usual.output and server.first_step_of(short) >= max(i for i, s in enumerate(server.steps) if urgent in s)


def test_a_prompt_does_not_pass_a_prefill_of_like_length():
    server = Server()
    server.run_until_first_token(server.add(100, 4000))
    first = server.add(8000)
    server.step()
    second = server.add(2000)
    server.run_until_first_token(second)
    assert first.output


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize(("rows", "blocks"), [(256, 8000), (8, 8000), (256, 100)])
def test_an_endless_stream_of_short_prompts_starves_no_long_one(rows, blocks, is_running, seed):
    server, length = Server(rows, blocks, seed=seed), 6000
    server.run_until_first_token(server.add(10, 40))
    long, passed = server.add(length), []
    if is_running:
        server.step()
    clock, late = server.scheduler.table.clock, []
    while not long.output:
        is_late = server.scheduler.table.clock - clock > PATIENCE * length
        while server.scheduler.table.num_waiting < 20:  # more than a step or the rows can take
            (late if is_late else passed).append(server.add(server.rng.randint(20, 120), server.rng.randint(1, 8)))
        server.step()
        assert len(server.steps) < 1000
    assert sum(bool(each.output) for each in passed) > 5
    assert all(server.first_step_of(each) >= server.first_step_of(long) for each in late if each.output)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("rows", "blocks"), [(32, 8000), (256, 4 * (31 + 8 * 2))])
def test_the_samples_of_a_prompt_go_in_together_when_rows_or_pages_are_scarce(rows, blocks, seed):
    server = Server(rows, blocks, seed=seed)
    prompts = [server.prompt(2000) for _ in range(12)]
    numbers = server.rng.sample([*range(12)] * 8, 12 * 8)
    sequences = {server.add(prompts[number], 100): number for number in numbers}
    server.run_until_first_token(*sequences)
    starts = [(server.first_step_of(each), number) for each, number in sequences.items()]
    for number in range(12):  # no more than the neighbouring groups come between
        own = [step for step, each in starts if each == number]
        assert len({each for step, each in starts if min(own) < step < max(own)}) <= 5
    assert sum(each.num_cached == 0 for each in sequences) == 12
    assert max(len({sequences[each] for each in counts}) for counts in server.steps) <= 8


def test_followers_are_not_matched_while_they_wait_and_start_together(monkeypatch):
    server, matched = Server(), Counter()
    server.run_until_first_token(server.add(100, 4000))
    match, prompt = server.scheduler.cache.match, server.prompt(3000)
    monkeypatch.setattr(server.scheduler.cache, "match", lambda each: matched.update([each]) or match(each))
    leader, *followers = (server.add(prompt, 50) for _ in range(16))
    other = server.add(3000)
    server.run_until_first_token(other, *followers)
    assert max(matched.values()) == 4  # twice to rank it, to find its leader, and to admit it
    starts = [server.first_step_of(each) for each in followers]
    assert max(starts) - min(starts) <= 1 and server.computed[leader] > 3000 > server.computed[followers[0]]


def test_a_short_prompt_that_shares_a_long_ones_start_waits_for_that_start_alone():
    server = Server()
    system = server.prompt(6400)
    server.run_until_first_token(server.add(100, 4000))
    long = server.add(system + server.prompt(50000))
    server.step()
    short = server.add(system + server.prompt(50))
    server.run_until_first_token(short)
    assert short.num_cached == 6400 and long.num_computed < 12000


def test_followers_go_on_when_their_leader_ends():
    server = Server()
    prompt = server.prompt(20000)
    leader, *followers = (server.add(prompt) for _ in range(3))
    while not server.scheduler.table.waiting.followers:
        server.step()
    server.scheduler.end(leader)
    server.run_until_first_token(*followers)
    assert leader.state is State.DONE and server.computed.total() < 2 * len(prompt)
    assert not server.scheduler.table.leaders._by_hash


def test_followers_of_a_load_that_stalls_hold_up_no_other_prompt():
    server = Server()
    scheduler, request = server.scheduler, make_request(server.prompt(MAX_ARRIVING_TOKENS // 4))
    scheduler.enqueue(scheduler.add([request] * 8, looks_up=True)[0], is_remote=True)
    other = server.add(len(request.prompt))
    for _ in range(4):
        assert scheduler.has_work
        scheduler.plan()
    assert other.state is State.RUNNING


@pytest.mark.parametrize("system", [0, 640])
def test_the_samples_of_a_long_prompt_count_as_short_once_it_runs(system):
    server = Server(rows=32)
    server.run_until_first_token(server.add(100, 4000))
    prompt = server.prompt(system) + server.prompt(20000)
    if system:  # then the samples' leader is a follower itself
        server.add(prompt[:system] + server.prompt(20000))
    leader, *followers = (server.add(prompt, 200) for _ in range(4))
    while not leader.num_planned:
        server.step()
    while not all(each.output for each in followers):
        while server.scheduler.table.num_waiting < 12:  # more than the rows can take
            server.add(200, 50)
        server.step()
    assert max(map(server.first_step_of, followers)) < server.first_step_of(leader) + 100


def test_no_later_prompt_passes_a_stream_that_was_preempted():
    server = Server(rows=64, blocks=560)
    server.run_until_first_token(*(older := [server.add(1000, 450) for _ in range(4)]))
    server.run_until_first_token(long := server.add(30000, 3000))
    while long.state is not State.WAITING:
        server.step()
    short = server.add(500, 300)
    while long.state is State.WAITING:
        assert not short.num_planned
        server.step()
    assert older[0].state is State.DONE


def test_a_long_queue_costs_a_plan_no_more_than_a_short_one(monkeypatch):
    server, matched = Server(rows=4), []
    for _ in range(6000):
        server.add(70, 200)
    for _ in range(10):
        server.step()
    monkeypatch.setattr(server.scheduler.cache, "match", matched.append)
    for _ in range(10):
        server.step()
    assert not matched and server.scheduler.table.waiting.num_ranked < 5000


@pytest.mark.parametrize(("streams", "longest_s"), [(8, 0.045), (0, 0.21)])
def test_chunks_shrink_as_their_context_grows(streams, longest_s):
    server = Server()
    server.run_until_first_token(*(server.add(100, 4000) for _ in range(streams)))
    server.run_until_first_token(long := server.add(50000))
    sizes = [counts[long] for counts in server.steps if long in counts]
    assert sizes[0] > 2 * sizes[-2] and max(server.prefill_seconds) < longest_s
    assert all(sum(counts.values()) % 256 == 0 for counts in server.steps[-len(sizes) : -2])


@pytest.mark.parametrize(
    ("shape", "rates", "offloaded_gib", "expected"),
    [
        ("qwen3-0.6b", H100, 0, range(1536, 2561)),
        ("qwen3-8b", H100, 0, range(512, 513)),
        ("qwen3-30b-a3b", H100, 0, range(1536, 3073)),  # a step reads all experts, and a token costs little
        ("gemma-3-27b", Rates(90e12, 0.3e12, 9e-6, 1.1), 0, range(512, 513)),
        ("qwen3-8b", H100, 4, range(4608, 4609)),
    ],
)
def test_the_share_beside_decoding_suits_the_model_and_the_device(shape, rates, offloaded_gib, expected):
    server = Server(times=StepTimeModel(rates, cost_of(shape), None, offloaded_gib))
    server.run_until_first_token(*(server.add(10, 4000) for _ in range(64)))
    for _ in range(6):  # more than any of these steps has room for
        server.add(1000)
    server.step()
    assert sum(server.steps[-1].values()) in expected


def test_a_prefix_that_the_streams_share_counts_once_towards_the_share():
    def step_beside(streams_share):
        server = Server(blocks=16000)
        system = server.prompt(16000)
        prompts = [(system if streams_share else server.prompt(16000)) + server.prompt(10) for _ in range(48)]
        server.run_until_first_token(*(server.add(prompt, 4000) for prompt in prompts))
        server.add(2000)
        server.step()
        return sum(server.steps[-1].values())

    assert step_beside(True) == 512 < step_beside(False)


def test_the_estimate_counts_query_key_pairs_within_windows():
    cost = cost_of("gemma-3-27b")  # 10 layers see all tokens, and 52 see 1,024
    for start, count in [(0, 700), (900, 300), (5000, 1), (5000, 256)]:
        pairs = sum(10 * seen + 52 * min(seen, 1024) for seen in range(start + 1, start + count + 1))
        keys = 10 * (start + count) + 52 * (min(start, 1023) + count)
        assert cost.of_attention(start, count) == (pairs * 4 * 32 * 128, keys * 2 * 16 * 128 * 2)
    times = StepTimeModel(H100, cost)
    assert times.of_step(StepShape(8, 8 * 30000, 0)) < times.of_step(StepShape(8, 8 * 1000, 0)) + 0.007
