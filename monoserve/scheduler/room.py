"""Says how much prefill a step has room for. That is a time, since a token costs more the longer its context is."""

import bisect
import math

from monoserve.scheduler.plan_builder import PlanBuilder
from monoserve.scheduler.sequence import Sequence
from monoserve.scheduler.step_times import StepShape, StepTimes

# While sequences decode, prefills get a share of each step. The step reads the weights anyway, and a small share stalls
# no stream for long. It is at least half as long as the rest of the step, or prompts would queue behind a large batch.
# It is also as long as the reading that any prefill causes, which takes in all experts and offloaded weights.
_SHARE_S = 0.004
_BACKLOG_STEPS = 64  # the share grows until all the prefill on hand takes no more steps than this
# Each step also makes a prompt wait for the decoding, so a long one gets larger shares, as far as streams can bear.
_PROMPT_STEPS = 4
_PROMPT_SHARE_S = 0.034
# Even when nothing decodes, a step ends in time for a short prompt to pass. Much shorter steps would leave part of a
# large GPU idle in each kernel. On a slow device a step may be longer, so that reading the weights stays a small part.
_LONGEST_S = 0.2
_LONGEST_STEPS = 25  # in steps of one token
# A step that runs out of time is filled to a multiple of this, which fills a graph and whole tiles of a matrix product.
# Prefills never get fewer tokens, since about so many cost little more than reading the weights.
TILE = 256


class Room:
    """What is left of one step, once its decoding members are in."""

    def __init__(self, times: StepTimes, builder: PlanBuilder, block_size: int, backlog: int) -> None:
        self.tokens, decoding, taken = builder.budget, builder.members, sum(builder.num_tokens)
        self.lacking: tuple[Sequence, int] | None = None  # a sequence that got no token, and how many its image needs
        self._times, self._taken, self._least = times, taken, taken + TILE
        self._spent_s, self._is_shortened, self._budget = 0.0, False, builder.budget
        plain_s = times.of_step(StepShape(1, 0, 0))
        self._limit_s = max(_LONGEST_S, _LONGEST_STEPS * plain_s)
        if decoding:
            context = sum([each.num_planned for each in decoding])
            context -= sum([run.saved_blocks for run in builder.shared]) * block_size
            plain_s = times.of_step(StepShape(len(decoding), context, 0))
        self._share_s = max(_SHARE_S, plain_s / 2, times.of_step(StepShape(1, 0, TILE)))
        if decoding:
            self._limit_s = max(self._share_s, min(times.of_chunk(0, 1) * backlog / _BACKLOG_STEPS, self._limit_s))

    @property
    def tower_s(self) -> float:
        """The time that the tower gets besides."""
        return max(self._limit_s, _PROMPT_SHARE_S)

    def shorten(self) -> None:
        """Leaves prefills only their least share of the step."""
        self._is_shortened = True

    def take(self, sequence: Sequence, most: int, keeps_images_whole: bool = False) -> int:
        """Returns how many of a sequence's next `most` tokens have pages and fit, and counts them as taken."""
        start, of_chunk = sequence.num_planned, self._times.of_chunk
        most = min(most, sequence.num_reserved - start)
        count = min(most, self.tokens)
        if (seconds := of_chunk(start, count)) > (left_s := self._limit_for(sequence) - self._spent_s):
            sizes = range(
                -(-max(self._least, self._taken + 1) // TILE) * TILE - self._taken, self.tokens + 2 * TILE, TILE
            )
            fitting = bisect.bisect_right(sizes, left_s, key=lambda size: of_chunk(start, size))
            self.tokens = min(self.tokens, sizes[max(fitting - 1, 0)])
            count, self._spent_s = min(count, self.tokens), -math.inf  # from here on, only tokens count
        if keeps_images_whole and count:
            run = sequence.unbroken_run(start + count - 1)
            if run.stop - start <= min(most, self._budget):  # the step may then run over its time
                count = run.stop - start
            else:
                count = max(run.start - start, 0)
                if run.stop - start <= most:  # later prompts must not take the tokens that it waits for
                    self.tokens, self.lacking = 0, None if count else (sequence, run.stop - start)
        self._spent_s += seconds
        self._taken += count
        self._budget -= count
        self.tokens = max(self.tokens - count, 0)
        return count

    def _limit_for(self, sequence: Sequence) -> float:
        if self._is_shortened:
            return self._share_s
        prompt_s = self._times.of_chunk(sequence.num_tokens - sequence.num_uncached, sequence.num_uncached)
        return max(self._limit_s, min(prompt_s / _PROMPT_STEPS, _PROMPT_SHARE_S))
