"""The head of a language model: from logits to tokens and logprobs, and the verification of draft tokens."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from monoserve.core.capacity import Capacity
from monoserve.core.outputs import FILTERED, Logprobs
from monoserve.core.plan import Plan, StepResult
from monoserve.core.settings import LogprobsMode
from monoserve.device.memory import Arena, host_empty
from monoserve.runner.graphs import Graphed
from monoserve.runner.model_runner import ModelRunner
from monoserve.runner.state import SLICE
from monoserve_kernels.sampling.adjust import adjust_logits
from monoserve_kernels.sampling.logprobs import top_logprobs
from monoserve_kernels.sampling.mask import mask_logits
from monoserve_kernels.sampling.process import process_scores
from monoserve_kernels.sampling.sample import NOT_FINITE, Segments, sample
from monoserve_kernels.sampling.verify import NO_DRAFT, accept_drafts, list_verified
from monoserve_kernels.state import Batch


@dataclass
class _Outputs:
    """The device has one set of these, and the host has one for each step in flight."""

    sampled: Tensor
    logprobs: Tensor  # as `top_logprobs` writes them
    prompt_logprobs: Tensor


class _HostOutputs(_Outputs):
    @cached_property
    def sampled_array(self) -> NDArray[np.int32]:
        """Making this view takes longer than reading a step's tokens from it."""
        return self.sampled.numpy()

    @cached_property
    def logprobs_array(self) -> NDArray[np.int32]:
        return self.logprobs.numpy()


class Sampler:
    def __init__(self, model: ModelRunner, capacity: Capacity, logprobs_mode: LogprobsMode, arena: Arena) -> None:
        rows, tokens, width = capacity.max_sampled, capacity.max_num_batched_tokens, capacity.max_logprobs + 1
        slice_rows, vocab_size = min(rows, SLICE), model.logits.shape[1]
        self._model, self._max_depth, self._device = model, capacity.max_depth, arena.device
        self._processed, self._normalize = logprobs_mode.startswith("processed"), logprobs_mode.endswith("logprobs")
        self._shapes = (rows,), (rows, 2, width), (tokens, 2, width)
        self.outputs = _Outputs(*(arena.empty(shape, torch.int32) for shape in self._shapes))
        self.spare = [self._host_outputs(), self._host_outputs()]
        # One set of masks is enough: they depend on the step before, so they are written once that has landed.
        self._masks = host_empty((rows, -(-vocab_size // 32)), torch.int32, arena.device)
        self.masks = self._masks.numpy().view(np.uint32)
        self._wanted = arena.empty((slice_rows,), torch.int32)
        self._slice_logprobs = arena.empty((most_scored := min(len(model.logits), tokens), 2, width), torch.int32)
        self.segments = Segments.allocate(arena.empty, slice_rows, vocab_size)
        self._num_logprobs: dict[int, int] = {}  # by row, for the rows that want any

        # By whether a member has an adapter.
        variants, verified = model.variants, capacity.max_verified if capacity.max_depth else 0
        self.sample = {
            each: Graphed(partial(self._sample_all, adapted=each), capacity.max_num_seqs) for each in variants
        }
        self.verify = {each: Graphed(partial(self._verify, adapted=each), verified) for each in variants}
        self._score = {each: Graphed(partial(self._score_slice, adapted=each), most_scored) for each in variants}
        self.graphs = [*self.sample.values(), *self.verify.values(), *self._score.values()]

    def begin(self, plan: Plan) -> "_SamplerStep":
        by_row = self._num_logprobs
        for arrival in plan.arrivals:
            by_row.pop(arrival.row, None)
            if (count := arrival.sampling.num_logprobs) is not None:
                by_row[arrival.row] = count
        by_member = {member: by_row[row] for member, row in enumerate(plan.rows) if row in by_row} if by_row else {}
        return _SamplerStep(self, plan, by_member, self.spare.pop() if self.spare else self._host_outputs())

    def score_prompts(self, total: int, adapted: bool) -> None:
        """Fills `prompt_logprobs` for the tokens that the state lists as scored."""
        state, most = self._model.state, len(self._slice_logprobs)
        for first in range(0, total, most):
            count = min(total - first, most)
            state.scored_slice[:, :count].copy_(state.scored[:, first : first + count])
            if not first or count < most:
                state.scored_size.fill_(count)
            self._score[adapted](count)
            self.outputs.prompt_logprobs[first : first + count].copy_(self._slice_logprobs[:count])

    def _score_slice(self, count: int, adapted: bool) -> None:
        places, targets, wanted = self._model.state.scored_slice[:, :count]
        logits = self._model.compute_logits(places, self._model.state.scored_size, adapted)
        if self._model.share.samples:
            top_logprobs(logits, targets, wanted, self._slice_logprobs, self._normalize)

    def _sample_all(self, num_members: int, adapted: bool) -> None:
        for first in range(0, num_members, SLICE):
            batch = self._model.state.slice_from(first)
            self._sample(batch, first, min(num_members - first, SLICE), adapted, advance=True)

    def _verify(self, num_verified: int, adapted: bool) -> None:
        """Samples after every draft token, and accepts the drafts that equal the samples."""
        state = self._model.state
        list_verified(state.verified.last[:num_verified], state.verified, state.batch, state.drafts)
        self._sample(state.verified, 0, num_verified, adapted, advance=False)
        if self._model.share.samples:
            accept_drafts(self.outputs.sampled[:num_verified], state.batch, state.drafts, state.table, self._max_depth)

    def _sample(self, batch: Batch, first: int, count: int, adapted: bool, advance: bool) -> None:
        table, scores, sampled = self._model.state.table, self._model.scores, self.outputs.sampled[first:]
        logits = self._model.compute_logits(batch.last[:count], batch.size, adapted)
        if not self._model.share.samples:
            return
        adjust_logits(logits, scores, batch, table)
        mask_logits(logits, scores, batch, table, self._masks[first:])
        sample(logits, scores, batch, table, self.segments, sampled, self._wanted, advance)
        if self._processed:
            process_scores(logits, scores, batch, table, self.segments.floors, self._wanted)
            logits = scores[: len(logits)]
        top_logprobs(logits, sampled, self._wanted, self.outputs.logprobs[first:], self._normalize)

    def _host_outputs(self) -> _HostOutputs:
        return _HostOutputs(*(host_empty(shape, torch.int32, self._device) for shape in self._shapes))


@dataclass(slots=True)
class _SamplerStep:
    sampler: Sampler
    plan: Plan
    num_logprobs: dict[int, int]  # by member, for the members that want any
    host: _HostOutputs

    def run(self, adapted: bool) -> None:
        sampler, plan = self.sampler, self.plan
        (sampler.verify if plan.drafting.members else sampler.sample)[adapted](plan.num_sampled)
        if plan.prompt_spans:
            sampler.score_prompts(plan.num_scored, adapted)

    def downloads(self) -> list[tuple[Tensor, Tensor]]:
        host, device, size = self.host, self.sampler.outputs, self.plan.num_sampled
        pairs = [(host.sampled[:size], device.sampled[:size])]
        if self.num_logprobs:
            pairs.append((host.logprobs[:size], device.logprobs[:size]))
        if count := self.plan.num_scored:
            pairs.append((host.prompt_logprobs[:count], device.prompt_logprobs[:count]))
        return pairs

    def discard(self) -> None:
        self.sampler.spare.append(self.host)

    def result(self) -> StepResult:
        plan, host = self.plan, self.host
        self.discard()
        sampled, run = host.sampled_array[: plan.num_sampled].tolist(), plan.drafting.depth + 1
        end = plan.drafting.members * run
        tokens: list[tuple[int, ...]] = [(token,) if token >= 0 else () for token in sampled[end:]]
        if not (end or self.num_logprobs or plan.prompt_spans or NOT_FINITE in sampled):  # as most steps are
            return StepResult(tokens)
        tokens[:0] = [tuple([token for token in sampled[at : at + run] if token >= 0]) for at in range(0, end, run)]
        rows = host.logprobs_array[: plan.num_sampled]
        packed = {count: _pack(rows, count) for count in set(self.num_logprobs.values())}
        firsts = [*range(0, end, run), *range(end, plan.num_sampled)]
        logprobs = {
            member: packed[count][firsts[member] : firsts[member] + len(tokens[member])]
            for member, count in self.num_logprobs.items()
        }
        scored, failed, done = {}, [], 0
        for span in plan.prompt_spans:
            rows, done = host.prompt_logprobs.numpy()[done:][: len(span.targets)], done + len(span.targets)
            scored[span.member] = _pack(rows, span.num_logprobs)
            if np.isnan(rows[:, 1, 0].view(np.float32)).any():
                failed.append(span.member)
        if NOT_FINITE in sampled:
            failed += [member for member in range(len(tokens)) if sampled[plan.first_sampled(member)] == NOT_FINITE]
        unmatched = frozenset(at // run for at in range(1, end, run) if sampled[at] == NO_DRAFT)
        return StepResult(tokens, frozenset(failed), logprobs, scored, unmatched)


def _pack(rows: NDArray[np.int32], num_logprobs: int) -> list[Logprobs]:
    """Converts rows of `top_logprobs`, keeping that many of the likeliest tokens."""
    pairs = rows[:, :, : num_logprobs + 1].transpose(0, 2, 1).copy()
    own = pairs[:, 0, 1].view(np.float32)
    own[own == FILTERED] = -9999  # JSON has no infinity; OpenAI sends this for a token that is all but impossible
    entries: list[Logprobs] = pairs.reshape(-1).view(f"V{8 * (num_logprobs + 1)}").tolist()
    return entries
