"""Applies a landed step's result to each of its members: their counts, their output and the blocks that they filled."""

from monoserve.core.outputs import Delta, FinishReason, Logprobs
from monoserve.core.plan import StepResult
from monoserve.scheduler.cache.manager import CacheManager
from monoserve.scheduler.effects import Effect, Export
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

    def commit(self, step: PlanBuilder, result: StepResult) -> list[tuple[Sequence, Delta]]:
        running, draining, deltas = State.RUNNING, State.DRAINING, []  # looking up an enum's member is slow
        drafting, verified, computed = step.drafting.members, self._verified, self._computed
        for member, (sequence, count) in enumerate(zip(step.members, step.num_tokens, strict=True)):
            advance = verified if member < drafting else computed
            if sequence.state is not draining and (delta := advance(sequence, count, result, member)):
                deltas.append((sequence, delta))
                if delta.finish_reason:
                    self._table.end(sequence)
            sequence.steps_in_flight -= 1
            if sequence.state is not running:
                self._table.release_if_landed(sequence)
        return deltas

    def extend(self, sequence: Sequence, tokens: tuple[int, ...], logprobs: tuple[Logprobs, ...]) -> Delta:
        """Appends tokens to the sequence's output, as far as `max_tokens` allows."""
        prompt_logprobs: list[Logprobs] | tuple[()] = ()
        if not (output := sequence.output):
            prompt_logprobs = sequence.prompt_logprobs
            if sequence.exports_prompt:
                self._effects.append(Export(sequence, self._cache.export(sequence)))
        finish_reason: FinishReason | None = None
        if (num_tokens := sequence.num_tokens + len(tokens)) > sequence.last_position:
            num_tokens = sequence.last_position + 1
            room = num_tokens - sequence.num_tokens  # none if max_tokens is 0, which only scores the prompt
            tokens, logprobs, finish_reason = tokens[:room], logprobs[:room], "length"
        if tokens and tokens[-1] in sequence.stop_tokens:
            finish_reason = "stop"
        output += tokens
        sequence.num_tokens = num_tokens
        return Delta(tokens, logprobs, finish_reason, sequence.num_cached or 0, prompt_logprobs)

    def _computed(self, sequence: Sequence, count: int, result: StepResult, member: int) -> Delta | None:
        """Commits a member without drafts, all of whose `count` tokens now have KV."""
        if member in result.failed:
            self._cache.forget(sequence)
            return Delta((), finish_reason="error")
        sequence.num_computed += count
        if member in result.prompt_logprobs:
            sequence.prompt_logprobs += result.prompt_logprobs[member]
        tokens, logprobs = result.tokens[member], result.logprobs.get(member, ()) if result.logprobs else ()
        delta = self.extend(sequence, tokens, logprobs) if tokens else None
        if sequence.num_computed % self._block_size < count:
            self._filled_block(sequence)
        return delta

    def _verified(self, sequence: Sequence, count: int, result: StepResult, member: int) -> Delta | None:
        """Commits a member that drafted. It gains its accepted tokens and one more, up to a stop token."""
        assert self._speculation
        if member in result.failed:
            self._speculation.failed(sequence, count - 1)
            return None
        tokens, logprobs = result.tokens[member], result.logprobs.get(member, ())
        end = next((i for i, token in enumerate(tokens, 1) if token in sequence.stop_tokens), len(tokens))
        delta = self.extend(sequence, tokens[:end], logprobs[:end])
        sequence.num_computed += end
        if sequence.num_computed % self._block_size < end:
            self._filled_block(sequence)
        self._speculation.committed(sequence, count - 1, len(tokens) - 1, member in result.unmatched)
        return delta

    def _filled_block(self, sequence: Sequence) -> None:
        """Call this after `extend`: a block's hash needs its tokens, and an export needs the window before it moves."""
        self._cache.publish(sequence)
        self._cache.slide_windows(sequence)
