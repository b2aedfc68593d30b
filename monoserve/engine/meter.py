"""Turns what the engine does into metrics. Each choice of a prompt counts as a request."""

import asyncio
import copy
import logging
import operator
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from monoserve.core.outputs import FinishReason
from monoserve.core.plan import Plan
from monoserve.models.cost import CostModel
from monoserve.observe.metrics import Metrics, log_line
from monoserve.scheduler.effects import Deliver
from monoserve.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

LOG_EVERY_S = 10
_TICK_S = 0.05


@dataclass(slots=True)
class Times:
    """A request's times on the monotonic clock. 0 means not yet. Only the meter writes them."""

    arrived: float
    is_stream: bool  # then its generation measures the gaps, as it writes the chunks
    admitted: float = 0  # to its first step
    first_token: float = 0
    last_token: float = 0
    starts: int = 0
    is_at_limit: bool = False  # it has reached max_tokens, but its text has yet to be searched for stop strings

    @classmethod
    def spanning(cls, each: list["Times"]) -> "Times":
        """Returns the times of requests that arrived together: the earliest of each beginning, and the last token."""
        if len(each) == 1:
            return each[0]
        admitted = min((times.admitted for times in each if times.admitted), default=0)
        first_token = min((times.first_token for times in each if times.first_token), default=0)
        return cls(each[0].arrived, each[0].is_stream, admitted, first_token, max(times.last_token for times in each))


class Meter:
    def __init__(self, metrics: Metrics, cost: CostModel, block_size: int, *, caching: bool, logs: bool) -> None:
        self.metrics = metrics
        self._cost, self._block_size = cost, block_size
        self._caching, self._logs = caching, logs
        self._open: dict[Sequence, Times] = {}

    def arrived(self, sequences: list[Sequence], is_stream: bool) -> list[Times]:
        """Returns the times of each sequence, which the meter keeps up to date until that sequence ends."""
        now = time.monotonic()
        times = [Times(now, is_stream) for _ in sequences]
        self._open.update(zip(sequences, times, strict=True))
        return times

    def planned(self, plan: Plan, members: list[Sequence]) -> None:
        totals, counts, lengths = self.metrics.totals, plan.num_tokens, [member.num_planned for member in members]
        if plan.encode and not plan.encode.first_block:
            totals.encoded_images += len(plan.encode.images)
        if not members:
            return
        tokens, context = sum(counts), sum(lengths)
        pairs = context
        if tokens > len(counts):  # each token attends to its sequence's whole length, less the tokens after it
            pairs = sum(map(operator.mul, counts, lengths)) - (sum(map(operator.mul, counts, counts)) - tokens) // 2
        for run in plan.shared:
            context -= run.saved_blocks * self._block_size
        logits = plan.num_sampled + plan.num_scored
        flops, read_bytes, write_bytes = self._cost.of_step(tokens, logits, context, pairs)
        totals.flops += flops
        totals.read_bytes += read_bytes
        totals.write_bytes += write_bytes
        self.metrics.step_tokens.observe(tokens)
        for sequence in members[len(members) - len(plan.arrivals) :]:
            times = self._open[sequence]
            times.starts += 1
            self._admit(sequence, times, time.monotonic())

    def committed(self, news: Deliver) -> None:
        now, gaps, times_of = time.monotonic(), self.metrics.token_gap, self._open.get
        since, run = now, 0  # most sequences share the time of their last token, so equal gaps are observed in runs
        for sequence in news.sequences:
            if (times := times_of(sequence)) is None:  # a connector has failed it since the step landed
                continue
            if not times.last_token:
                self._first_token(sequence, times, now)
            elif times.is_stream:
                pass
            elif times.last_token == since:
                run += 1
            else:
                gaps.observe(now - since, run)
                since, run = times.last_token, 1
            times.last_token = now
        gaps.observe(now - since, run)
        self.metrics.totals.generation_tokens += news.num_tokens
        for sequence, reason in news.finished.items():
            if reason == "length" and sequence.request.params.stop and (times := times_of(sequence)):
                times.is_at_limit = True
            else:
                self.ended(sequence, reason)

    def ended(self, sequence: Sequence, reason: FinishReason) -> None:
        """Records the end of a sequence. Only the first call for a sequence counts."""
        if not (times := self._open.pop(sequence, None)):
            return
        metrics, request, length = self.metrics, sequence.request, len(sequence.output)
        metrics.finished["length" if times.is_at_limit and reason != "stop" else reason] += 1
        metrics.request_time.observe((times.last_token if times.is_at_limit else time.monotonic()) - times.arrived)
        metrics.prompt_length.observe(len(request.prompt))
        metrics.output_length.observe(length)
        metrics.max_tokens.observe(request.max_tokens)
        metrics.preemptions.observe(max(times.starts - 1, 0))
        if times.last_token:
            metrics.inference_time.observe(times.last_token - times.admitted)
            metrics.decode_time.observe(times.last_token - times.first_token)
        if length > 1:
            metrics.mean_gap.observe((times.last_token - times.first_token) / (length - 1))

    def left(self, sequences: list[Sequence]) -> None:
        """Records a finished generation. `sequences` has the choices of each prompt in turn."""
        n = sequences[0].request.params.n
        for first in range(0, len(sequences), n):
            self.metrics.choices.observe(n)
            self.metrics.longest_choice.observe(max(len(choice.output) for choice in sequences[first : first + n]))

    async def run(self, wait_for_work: Callable[[], Awaitable[None]]) -> None:
        """Measures the event loop's lag and writes the log line. Both sleep while there is no work, to use no CPU."""
        await asyncio.gather(self._tick(wait_for_work), self._log(wait_for_work))

    async def _log(self, wait_for_work: Callable[[], Awaitable[None]]) -> None:
        while self._logs:
            before = copy.copy(self.metrics.totals)  # now, since the engine plans its first step before this wakes
            drafts = copy.deepcopy(self.metrics.drafts)
            await wait_for_work()
            started = time.monotonic()
            await asyncio.sleep(LOG_EVERY_S)
            log.info("%s", log_line(self.metrics, before, time.monotonic() - started, drafts))

    async def _tick(self, wait_for_work: Callable[[], Awaitable[None]]) -> None:
        while True:
            await wait_for_work()
            due = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self.metrics.loop_lag.observe(max(time.monotonic() - due, 0))

    def _admit(self, sequence: Sequence, times: Times, now: float) -> None:
        """Records a sequence's queue time and prefix hits. Only the first call for a sequence counts."""
        if times.admitted:
            return
        times.admitted, totals = now, self.metrics.totals
        self.metrics.queue_time.observe(now - times.arrived)
        if self._caching:
            totals.cache_queries += len(sequence.request.prompt)
            totals.cache_hits += sequence.hits.cached

    def _first_token(self, sequence: Sequence, times: Times, now: float) -> None:
        metrics, length, hits = self.metrics, len(sequence.request.prompt), sequence.hits
        self._admit(sequence, times, now)  # a token from a connector comes before any step
        times.first_token = now
        metrics.first_token.observe(now - times.arrived)
        metrics.prefill_time.observe(now - times.admitted)
        metrics.computed_length.observe(length - hits.cached - hits.loaded)
        metrics.totals.prompt_tokens += length
        metrics.totals.cached_tokens += hits.cached
        metrics.totals.external_queries += hits.tier_queries
        metrics.totals.fetched_tokens += hits.loaded
