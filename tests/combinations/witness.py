"""The two engine loops, with a witness between each and the engine.

It counts what the plans did to one request, and holds steps back so that a case takes the same course on any device.
It reports through /metrics, since its server may be another process.
"""

import asyncio
from collections import Counter

from prometheus_client.core import Metric

from monoserve.engine.loops import load_loop

# A request's `priority`, which means nothing to a first-come queue, and which a consumer passes on to its producer.
WATCHED, INTERRUPTED = 1, 2
INTERRUPTIONS = 2
_STEPS_BETWEEN = 3  # in which it samples, before each interruption
FACTS = (
    "chunks",  # steps that left some of its known tokens for later
    "samples",  # steps that sampled for it; a token that it brought along counts as one
    "drafts",  # steps that verified its draft tokens
    "returns",  # times that it took a row again, with output
    "overlaps",  # its steps that were launched while another was in flight
    "interruptions",  # times that the loop stopped until the test had the engine halt
)


class Witness:
    def __init__(self, engine):
        self._engine, self._facts = engine, Counter()
        self._request = self._row = None
        self._pending = self._in_flight = 0
        self._stops = []  # values of `samples`
        self.wait_for_work, self.plan, self.num_stages = engine.wait_for_work, engine.plan, engine.num_stages
        self._metrics = engine.meter.metrics
        collect = self._metrics.collect
        self._metrics.collect = lambda: [*collect(), self._report()]

    def launch(self, plan):
        for arrival in plan.arrivals:
            self._arrived(arrival)
        if self._row in plan.rows:
            member, facts = plan.rows.index(self._row), self._facts
            self._pending -= plan.num_tokens[member]
            facts["chunks" if self._pending > 0 else "samples"] += 1
            facts["drafts"] += member < plan.drafting.members
            facts["overlaps"] += self._in_flight > 0
        self._in_flight += 1
        return self._engine.launch(plan)

    async def commit(self, launched):
        engine = self._engine
        if self._stops and self._facts["samples"] >= self._stops[0] and engine.takes_work:
            del self._stops[0]
            self._facts["interruptions"] += 1
            await _while(lambda: engine.takes_work)
        # On a fast device, one request could run to its end while the other's KV is on its way.
        await _while(lambda: any(self._metrics.load().fetch_stages[:2]))
        await engine.commit(launched)
        self._in_flight -= 1
        await _while(lambda: self._metrics.load().hidden_usage > 0.5)  # or while the other is paused for the disk

    def _arrived(self, arrival):
        facts = self._facts
        [request] = [each.request for each in self._engine.scheduler.in_flight[-1].members if each.row == arrival.row]
        if not request.priority:
            self._row = None if arrival.row == self._row else self._row
            return
        if request is self._request:
            facts["returns"] += bool(arrival.output)
        else:
            count = INTERRUPTIONS if request.priority == INTERRUPTED else 0
            self._stops = [facts["samples"] + _STEPS_BETWEEN * turn for turn in range(1, count + 1)]
            facts["samples"] += len(arrival.output)
        self._request, self._row = request, arrival.row
        self._pending = len(request.prompt) + len(arrival.output) - arrival.num_computed

    def _report(self):
        family = Metric("witness", "What steps did to the watched requests", "gauge")
        for fact in FACTS:
            family.add_sample("witness", {"fact": fact}, self._facts[fact])
        return family


async def _while(condition):
    while condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


class Overlap:
    async def run(self, steps):
        await load_loop("overlap").run(Witness(steps))


class Sync:
    async def run(self, steps):
        await load_loop("sync").run(Witness(steps))
