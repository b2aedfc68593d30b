"""The scheduler with a pretend device and pretend connectors, which keep their own KV and so notice a misused page.

The device sees nothing but plans. A token's KV is its page table, its salt and adapter, and all tokens and images up
to it.
"""

import collections
import dataclasses
import itertools
from pathlib import Path

from bench.shapes import SHAPES
from monoserve.core.adapter import Adapter, AdapterId, AdapterSource
from monoserve.core.cache import AllTokens, CacheGroup, Recurrent, Window
from monoserve.core.capacity import Capacity
from monoserve.core.plan import StepResult
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.core.settings import SchedulerSettings
from monoserve.models.cost import CostModel
from monoserve.models.registry import parse_config
from monoserve.runner.step_time import Rates, StepTimeModel
from monoserve.scheduler.effects import Deliver, Export, HiddenStates, Load, PagesChanged
from monoserve.scheduler.scheduler import Scheduler
from monoserve.scheduler.sequence import State

BLOCK = 4
ALL = AllTokens()
A, B, C = (Adapter(AdapterId(name, 1, name.encode()), AdapterSource(name, ""), None) for name in "ABC")
H100 = Rates(800e12, 3.1e12, 9e-6, 1.1)


def cost_of(shape):
    return CostModel(parse_config(SHAPES[shape], {}, Path(shape)), 2)


TIMES = StepTimeModel(H100, cost_of("qwen3-8b"))


def next_token(context):
    return hash(tuple(context)) % 11


def undisturbed_output(request):
    output = []
    while len(output) < request.max_tokens and not request.stop_tokens.intersection(output[-1:]):
        output.append(next_token([*request.prompt, *output]))
    return output


def make_request(prompt, max_tokens=4, scored=False, **fields):
    return Request(prompt, SamplingParams(prompt_logprobs=0 if scored else None), max_tokens, **fields)


def kv_of(request, table, tokens):
    images = [(each.image.digest, each.runs) for each in request.images if each.start < len(tokens)]
    return table, request.cache_salt, request.adapter_digest, list(tokens), images


def first_seen(policy, position):
    return max(position - policy.tokens + 1, 0) if isinstance(policy, Window) else 0


@dataclasses.dataclass(eq=False)
class Row:
    request: Request
    tokens: list
    num_computed: int
    adapter_slot: int
    pages: dict = dataclasses.field(default_factory=dict)  # by page table and block
    state_pages: tuple = ()
    state_at: int = 0  # the tokens that have gone into its recurrent state, which cannot forget them
    snapshot: object = None

    def slot(self, table, position):
        return self.pages[table, position // BLOCK], position % BLOCK


class Harness:
    tower, more_groups, max_unbroken = None, (), 0

    def __init__(
        self,
        blocks=8,
        seqs=4,
        budget=16,
        captures=False,
        has_tier=False,
        slots=2,
        depth=0,
        drafter=None,
        policies=(ALL,),
        times=TIMES,
        **options,
    ):
        """The pool has `blocks` pages for each page table. With windows, a sequence may be twice as long as that.

        A recurrent policy comes last, and adds the pages that one sequence needs for it.
        """
        self.recurrent = policies[-1] if isinstance(policies[-1], Recurrent) else None
        groups = tuple(
            CacheGroup(str(i), policy, range(i, i + (policy != self.recurrent))) for i, policy in enumerate(policies)
        )
        capacity = Capacity(2 * blocks * BLOCK, 0, BLOCK, seqs, budget, 20, depth, groups + self.more_groups)
        capacity = dataclasses.replace(capacity, max_unbroken=self.max_unbroken)
        policies = capacity.policies
        capacity = dataclasses.replace(capacity, num_blocks=blocks * len(policies) + capacity.state_pages)
        self.capacity, self.policies = dataclasses.replace(capacity, max_model_len=capacity.longest_context), policies
        lookup = self.count_in_tier if has_tier else None
        settings = SchedulerSettings(**options)
        self.scheduler = Scheduler(self.capacity, settings, times, captures, slots, drafter, lookup, self.tower)
        self.pool = self.scheduler.cache.pool
        self.num_slots, self.sequences, self.in_flight = slots, [], collections.deque()
        self.delivered, self.finished, self.aborted = collections.defaultdict(list), {}, set()
        self.rows, self.kv, self.slots = {}, {}, {}
        self.reads, self.recalls, self.leases = [], [], []  # what connectors hold
        self.given_up = set()  # the loads that their sequences have left
        self.ring, self.spans, self.states = {}, [], collections.defaultdict(list)
        self.cached, self.tier = set(), {}

    def count_in_tier(self, hashes):
        return len(list(itertools.takewhile(self.tier.__contains__, hashes)))

    def add(self, request, looks_up=False, copies=1):
        sequences, effects = self.scheduler.add([request] * copies, looks_up)
        self.sequences += sequences
        self.apply(effects)
        return sequences[0]

    def pages_of(self, sequence):
        tables = enumerate(self.scheduler.cache.page_tables(sequence))
        return {(i, block): page for i, table in tables for block, page in enumerate(table.pages, table.first)}

    def state_pages_of(self, sequence):
        return self.scheduler.cache.states.pages_of(sequence) if self.recurrent else []

    def image_holds(self):
        return []

    def plan(self):
        plan, effects = self.scheduler.plan()
        if plan:
            assert (plan.rows or plan.encode) and all(count > 0 for count in plan.num_tokens)
            assert sum(plan.num_tokens) <= self.capacity.max_num_batched_tokens
            assert len(set(plan.rows)) == len(plan.rows)
            owners = {sequence.row: sequence for sequence in self.sequences}
            self.in_flight.append((plan, [(owners[row], row, self.pages_of(owners[row])) for row in plan.rows]))
        self.apply(effects)
        return plan

    def apply(self, effects):
        for effect in effects:
            match effect:
                case Deliver():
                    self.deliver(effect)
                case PagesChanged():
                    self.follow_cache(*effect)
                case Load(is_remote=True):
                    self.reads.append((effect, {page: at for at, page in self.pages_of(effect.sequence).items()}))
                case Load():
                    self.recalls.append((effect, [self.tier[each.hash] for each in effect.pages]))
                case Export(sequence, pages):
                    self.leases.append((sequence, pages))
                case HiddenStates(spans):
                    self.spans += spans
        self.given_up |= {load for load, _ in self.reads + self.recalls if load.sequence.state is not State.LOADING}

    def follow_cache(self, kind, pages, are_spare):
        if kind == "cleared":
            self.cached = set()
        for page, key in pages.items():
            assert (key.hash in self.cached) == (kind != "stored")
            keeps_all = self.policies[key.table : key.table + 1] == (ALL,)
            assert kind != "stored" or not keeps_all or key.parent in (None, *self.cached)
            assert not (are_spare and keeps_all)
            self.cached ^= {key.hash}
            if kind == "evicted" and not are_spare:
                self.tier[key.hash] = [self.kv[page, offset] for offset in range(BLOCK)]

    def deliver(self, news):
        assert not any(each in self.finished or each in self.aborted for each in [*news.sequences, *news.finished])
        assert news.num_tokens == sum(len(each.output) - len(self.delivered[each]) for each in news.sequences)
        for sequence in news.sequences:
            if not self.delivered[sequence]:
                is_scored = sequence.request.params.prompt_logprobs is not None
                assert sequence.prompt_logprobs == (sequence.request.prompt[1:] if is_scored else [])
            self.delivered[sequence] += sequence.output[len(self.delivered[sequence]) :]
        self.finished |= news.finished

    # Connectors

    @property
    def holds(self):
        loads = [[each.page for each in load.pages] for load, _ in self.reads + self.recalls]
        return loads + [pages for _, pages in self.leases]

    def exported_blocks(self, prompt):
        """The page table and the block of each page that a peer needs, to compute the last token again or the next."""
        last = (len(prompt) - 1) // BLOCK
        if self.recurrent:  # a snapshot's pages follow, each as the last block of a further table
            end, tables = (len(prompt) - self.recurrent.margin) // BLOCK, range(len(self.policies))
            snapshot = [(len(tables) + i, end - 1) for i in range(self.recurrent.snapshot_pages) if end > 0]
            return [*itertools.product(tables, range(end)), *snapshot]
        firsts = [first_seen(policy, last * BLOCK - (policy == Window(1))) // BLOCK for policy in self.policies]
        return [(table, block) for table, first in enumerate(firsts) for block in range(first, last + 1)]

    def end_recall(self, most=None):
        """It lands even if its sequence has moved on."""
        load, contents = self.recalls.pop(0)
        filled = contents[:most]
        for (index, each), offset in itertools.product(enumerate(load.pages), range(BLOCK)):
            self.kv[each.page, offset] = filled[index][offset] if index < len(filled) else "garbage"
        self.apply(self.scheduler.finish_load(load, len(filled)))

    def end_read(self, index, is_good, with_token=False):
        """It lands even if its sequence has moved on."""
        load, places = self.reads.pop(index)
        request, is_wanted = load.sequence.request, load not in self.given_up
        for each, offset in itertools.product(load.pages, range(BLOCK)):
            table, block = self.exported_blocks(request.prompt)[each.place]
            assert (table, block) == places[each.page] if table < len(self.policies) else each.page not in places
            is_right = is_good and is_wanted and (end := block * BLOCK + offset + 1) <= len(request.prompt)
            self.kv[each.page, offset] = kv_of(request, table, request.prompt[:end]) if is_right else "garbage"
        if is_wanted and not is_good:
            self.apply(self.scheduler.enqueue([load.sequence], is_remote=False))
        token = next_token(request.prompt) if with_token and request.max_tokens else None
        effects = self.scheduler.finish_load(load, len(load.pages), token)
        assert any(isinstance(each, Deliver) for each in effects) == (is_wanted and is_good and token is not None)
        self.apply(effects)

    def end_lease(self, index):
        sequence, pages = self.leases.pop(index)
        prompt = sequence.request.prompt
        assert len(pages) == self.scheduler.cache.count_exported(len(prompt))
        for page, (table, block) in zip(pages, self.exported_blocks(prompt), strict=True):
            for position in range(block * BLOCK, min((block + 1) * BLOCK, len(prompt))):
                assert self.kv[page, position % BLOCK] == kv_of(sequence.request, table, prompt[: position + 1])
        self.apply(self.scheduler.release_pages(pages))

    def write_span(self):
        """It is read as late as it could be, so that a run given away too soon is caught."""
        sequence, span = self.spans.pop(0)
        states = [self.ring[at] for at in range(span.place.start, span.place.stop)]
        self.states[sequence].append((span.position, states))
        self.apply(self.scheduler.release_spans([span]))

    # The device

    def commit(self, failed=frozenset()):
        """The step runs only now, as late as it could, so that a page given away too soon is caught."""
        plan, members = self.in_flight.popleft()
        requests = {row: sequence.request for sequence, row, _ in members}
        for new in plan.arrivals:
            self.rows[new.row] = Row(requests[new.row], [*new.prompt, *new.output], new.num_computed, new.adapter_slot)
            if new.adapter_digest:
                self.slots[new.adapter_slot] = new.adapter_digest
        written = [
            ((write.row, write.table, block), page)
            for write in plan.page_writes
            for block, page in enumerate(write.pages, write.first_block)
        ]
        assert len(dict(written)) == len(written), "one kernel applies these, in any order"
        for (row, table, block), page in written:
            assert (table, block) not in self.rows[row].pages
            self.rows[row].pages[table, block] = page
        for new in plan.arrivals if self.recurrent else ():
            self.restore(self.rows[new.row], new)
        assert len({each.row for each in plan.snapshots}) == len(plan.snapshots)
        for each in plan.snapshots:
            row = self.rows[each.row]
            assert not row.snapshot and each.num_tokens > row.state_at, "a snapshot will never be written"
            row.snapshot = each
        if capture := plan.capture:  # a token's state is all the tokens up to it
            rows = [(self.rows[row], count) for row, count in zip(plan.rows, plan.num_tokens, strict=True)]
            states = [row.tokens[: row.num_computed + i + 1] for row, count in rows for i in range(count)]
            self.ring.update(enumerate(states[capture.first : capture.first + capture.count], capture.target))
        sampled = self.run(plan)
        scored = {span.member: list(span.targets) for span in plan.prompt_spans}
        self.apply(self.scheduler.commit(StepResult(sampled, failed, {}, scored)))

    def run(self, plan):
        return [self.compute(self.rows[row], count) for row, count in zip(plan.rows, plan.num_tokens, strict=True)]

    def state_of(self, row, num_tokens):
        """The contents of a snapshot, by the index of a page and the offset in it. They read like a block's KV."""
        return {
            (i, offset): kv_of(row.request, len(self.policies) + i, row.tokens[: num_tokens - BLOCK + offset + 1])
            for i in range(self.recurrent.snapshot_pages)
            for offset in range(BLOCK)
        }

    def restore(self, row, arrival):
        row.state_pages, row.state_at = arrival.state_pages, arrival.num_computed
        assert len(row.state_pages) == self.recurrent.snapshot_pages + self.recurrent.log_pages
        assert arrival.num_computed % BLOCK == 0 and bool(arrival.restores) == bool(arrival.num_computed)
        for (i, offset), contents in self.state_of(row, row.state_at).items() if row.state_at else ():
            assert self.pool.holders[arrival.restores[i]] and self.kv[arrival.restores[i], offset] == contents
        self.kv.update(dict.fromkeys(itertools.product(row.state_pages, range(BLOCK)), row))

    def advance_state(self, row, start, confirmed):
        assert row.state_at <= start, "a token would go into the state twice"
        for page in row.state_pages:
            assert self.pool.holders[page] == 1 and self.kv[page, 0] is row
        row.state_at = confirmed
        if row.snapshot and row.snapshot.num_tokens <= confirmed:
            for (i, offset), contents in self.state_of(row, row.snapshot.num_tokens).items():
                assert self.pool.holders[row.snapshot.pages[i]]
                self.kv[row.snapshot.pages[i], offset] = contents
            row.snapshot = None

    def compute(self, row, count, is_drafting=False):
        assert self.slots.get(row.adapter_slot, b"") == row.request.adapter_digest, "its slot holds another adapter"
        assert -1 <= row.adapter_slot < self.num_slots
        start, row.num_computed = row.num_computed, row.num_computed + count
        assert row.num_computed <= len(row.tokens)
        if self.recurrent:
            self.advance_state(row, start, start if is_drafting else row.num_computed)
        for table, policy in enumerate(self.policies):
            # A kernel loads the whole block in which a window begins.
            for position in range(first_seen(policy, start) // BLOCK * BLOCK, row.num_computed):
                slot, contents = row.slot(table, position), kv_of(row.request, table, row.tokens[: position + 1])
                if position >= start:
                    leases = sum(slot[0] in held and position >= len(s.request.prompt) for s, held in self.leases)
                    assert self.pool.holders[slot[0]] == 1 + leases, "a shared page was written"
                    self.kv[slot] = contents
                assert self.pool.holders[slot[0]], "a page was given back too soon"
                assert self.kv[slot] == contents, "attention would read another sequence's KV"
        if row.num_computed < len(row.tokens):
            return ()
        row.tokens.append(next_token(row.tokens))
        return (row.tokens[-1],)

    def step(self, depth=2):
        while len(self.in_flight) < depth and self.plan():
            pass
        if not self.in_flight and (self.holds or self.spans):  # the last one running may just have given way to them
            self.plan()
        assert self.in_flight or not self.scheduler.has_work, "there is work, and nothing will ever run"
        if self.in_flight:
            self.commit()

    def drain(self):
        # Even served one at a time and a token a step, with a wait for pages before each, all would be done by then.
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
