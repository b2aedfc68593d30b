"""The outputs of `LLM` and `AsyncLLM`, which follow vLLM's classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from monoserve.core.adapter import LoRARequest
from monoserve.core.outputs import Candidates, FinishReason, Logprobs
from monoserve.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True)
class RequestStateStats:
    """A request's times, over all its choices. A name that ends in `_ts` is on the monotonic clock; 0 means not yet."""

    arrival_time: float = 0.0  # since the Unix epoch
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # seconds from `arrival_time`
    num_generation_tokens: int = 0
    is_corrupted: bool = False  # a choice has ended in an error


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # at each position the chosen token, then the likeliest
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    hidden_states: Tensor | None = field(default=None, compare=False, repr=False)  # [token, layer, hidden size]
    # vLLM's outputs have these, and leave them None unless a feature that monoserve lacks is on.
    routed_experts: ClassVar[None] = None
    lora_request: ClassVar[None] = None

    def finished(self) -> bool:
        return self.finish_reason is not None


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
    metrics: RequestStateStats = field(default_factory=RequestStateStats, compare=False)
    encoder_prompt: ClassVar[None] = None
    encoder_prompt_token_ids: ClassVar[None] = None

    @property
    def hidden_states(self) -> Tensor | None:
        """The hidden states of the first choice."""
        return self.outputs[0].hidden_states

    @property
    def weight_version(self) -> str:
        return self.weight_versions[-1]


def by_token(tokens: Sequence[int], entries: Sequence[Logprobs], tokenizer: Tokenizer) -> list[dict[int, Logprob]]:
    candidates = Candidates.of(tokens, entries)
    ids, logprobs, texts = candidates.tokens, candidates.logprobs, tokenizer.token_texts(candidates.tokens)
    return [
        {ids[at]: Logprob(logprobs[at], rank, texts[at]) for at, rank in candidates.ranked(first, candidates.width - 1)}
        for first in candidates.firsts
    ]
