"""Applies a landed step's result to each of its members: their counts, their output and the blocks that they filled."""

from monoserve.core.outputs import Logprobs
from monoserve.core.plan import StepResult
from monoserve.scheduler.cache.manager import CacheManager
from monoserve.scheduler.effects import Deliver, Effect, Export
from monoserve.scheduler.plan_builder import PlanBuilder
from monoserve.scheduler.sequence import Sequence, State
from monoserve.scheduler.speculation.drafts import Speculation
from monoserve.scheduler.table import SequenceTable


class Committer:
    def __init__(
        self,
        table: SequenceTable,
        cache: CacheManager,
        block_size: int,
        speculation: Speculation | None,
        effects: list[Effect],
    ) -> None:
        self._table, self._cache, self._block_size = table, cache, block_size
        self._speculation, self._effects = speculation, effects

    def commit(self, step: PlanBuilder, result: StepResult) -> Deliver:
        running, draining, news = State.RUNNING, State.DRAINING, Deliver()  # looking up an enum's member is slow
        drafting, block_size, extend = step.drafting.members, self._block_size, self.extend
        failed, logprobs, prompt_logprobs = result.failed, result.logprobs, result.prompt_logprobs
        members = zip(range(len(step.members)), step.members, step.num_tokens, result.tokens, strict=True)
        for member, sequence, count, tokens in members:
            if sequence.state is draining:
                pass
            elif member < drafting:
                self._verified(sequence, count, result, member, news)
            elif member in failed:
                self._cache.forget(sequence)
                news.finished[sequence] = "error"
            else:  # all of its `count` tokens now have KV
                sequence.num_computed += count
                if prompt_logprobs:
                    sequence.prompt_logprobs += prompt_logprobs.get(member, ())
                if tokens:
                    extend(sequence, tokens, logprobs.get(member) if logprobs else None, news)
                if sequence.num_computed % block_size < count:
                    self._filled_block(sequence)
            if sequence in news.finished:
                self._table.end(sequence)
            sequence.steps_in_flight -= 1
            if sequence.state is not running:
                self._table.release_if_landed(sequence)
        return news

    def extend(
        self, sequence: Sequence, tokens: tuple[int, ...], logprobs: list[Logprobs] | None, news: Deliver
    ) -> None:
        """Appends tokens to the sequence's output, as far as `max_tokens` allows, and adds that to the news."""
        if not (output := sequence.output) and sequence.exports_prompt:
            self._effects.append(Export(sequence, self._cache.export(sequence)))
        room = sequence.last_position + 1 - sequence.num_tokens  # none if max_tokens is 0, which only scores the prompt
        if (count := len(tokens)) >= room:
            tokens, count, news.finished[sequence] = tokens[:room], room, "length"
        if count and tokens[-1] in sequence.stop_tokens:
            news.finished[sequence] = "stop"
        output += tokens
        if logprobs:
            sequence.logprobs += logprobs[:count]
        sequence.num_tokens += count
        news.sequences.append(sequence)
        news.num_tokens += count

    def _verified(self, sequence: Sequence, count: int, result: StepResult, member: int, news: Deliver) -> None:
        """Commits a member that drafted. It gains its accepted tokens and one more, up to a stop token."""
        assert self._speculation
        if member in result.failed:
            self._speculation.failed(sequence, count - 1)
            return
        tokens = result.tokens[member]
        end = next((i for i, token in enumerate(tokens, 1) if token in sequence.stop_tokens), len(tokens))
        self.extend(sequence, tokens[:end], result.logprobs.get(member), news)
        sequence.num_computed += end
        if sequence.num_computed % self._block_size < end:
            self._filled_block(sequence)
        self._speculation.committed(sequence, count - 1, len(tokens) - 1, member in result.unmatched)

    def _filled_block(self, sequence: Sequence) -> None:
        """Call this after `extend`: a block's hash needs its tokens, and an export needs the window before it moves."""
        self._cache.publish(sequence)
        self._cache.move_on(sequence)
