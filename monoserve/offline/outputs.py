"""The outputs that `LLM` returns, which follow vLLM's classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from monoserve.core.adapter import LoRARequest
from monoserve.core.outputs import Candidates, FinishReason, Logprobs, own_logprobs
from monoserve.text.tokenizer import Tokenizer
from monoserve.text.transcript import Transcript


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # at each position the chosen token, then the likeliest
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    hidden_states: Tensor | None = field(default=None, compare=False, repr=False)  # [token, layer, hidden size]


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    weight_versions: list[str]  # more than one if the weights were updated while it ran
    finished: bool = True
    kv_transfer_params: dict[str, Any] | None = None
    lora_request: LoRARequest | str | None = None

    @property
    def hidden_states(self) -> Tensor | None:
        """The hidden states of the first choice."""
        return self.outputs[0].hidden_states

    @property
    def weight_version(self) -> str:
        return self.weight_versions[-1]


def completion_output(index: int, transcript: Transcript, tokenizer: Tokenizer, scored: bool) -> CompletionOutput:
    segment = transcript.take()
    tokens, entries = segment.ids, segment.logprobs
    return CompletionOutput(
        index,
        segment.text,
        list(tokens),
        sum(own_logprobs(entries)) if scored else None,
        by_token(tokens, entries, tokenizer) if scored else None,
        segment.finish_reason,
        segment.stop_reason,
    )


def by_token(tokens: Sequence[int], entries: Sequence[Logprobs], tokenizer: Tokenizer) -> list[dict[int, Logprob]]:
    candidates = Candidates.of(tokens, entries)
    ids, logprobs, texts = candidates.tokens, candidates.logprobs, tokenizer.token_texts(candidates.tokens)
    return [
        {ids[at]: Logprob(logprobs[at], rank, texts[at]) for at, rank in candidates.ranked(first, candidates.width - 1)}
        for first in candidates.firsts
    ]
