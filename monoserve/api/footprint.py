"""Estimates the host memory that a job holds from admission until its reply ends, and claims it from the budget.

The output's length is rarely known in advance, and by default a chat may fill the whole context. So a job claims memory
for its prompts at once, and for its output as the output grows. The sizes are CPython's, and a test checks them against
tracemalloc.
"""

from monoserve.api.caller import BUFFER_BYTES
from monoserve.api.encoding import TOKEN_ID_BYTES
from monoserve.core.memory_budget import Claim
from monoserve.core.request import Request
from monoserve.engine.build import LoadedModel
from monoserve.engine.generation import GROWTH_STEP

_CHOICE_BYTES = 6144  # for a choice's sequence, transcript and parser
_PROMPT_TOKEN_BYTES = 4
_BLOCK_HASH_BYTES = 80
_ECHOED_TOKEN_BYTES = 200
_OUTPUT_TOKEN_BYTES = 200  # excluding the token's text
_TEXT_COPIES = 4
_LOGPROB_BYTES, _ALTERNATIVE_BYTES = 130, 8
# Sizes in the encoded reply:
_ENCODED_LOGPROB_BYTES = 96
_EVENT_BYTES = 300


class Footprint:
    def __init__(
        self,
        model: LoadedModel,
        requests: list[Request],
        claim: Claim,
        repeats_prompt: bool,
        is_stream: bool,
        reply_copies: int,
    ) -> None:
        """`reply_copies` is the number of copies of the whole reply that the job holds at once."""
        self._requests, self._tokenizer, self._is_stream = requests, model.tokenizer, is_stream
        params, block_size = requests[0].params, model.engine.executor.capacity.block_size
        num_prompt_tokens = self._num_tokens = self._max_tokens = 0  # each is a sum over the choices
        for request in requests:
            num_prompt_tokens += len(request.prompt)
            self._num_tokens += min(request.max_tokens, GROWTH_STEP)  # output tokens that are claimed so far
            self._max_tokens += request.max_tokens
        is_repeated = repeats_prompt or params.prompt_logprobs is not None
        self.prompt_reply_bytes = num_prompt_tokens * _encoded_size(params.prompt_logprobs) * is_repeated
        self.token_reply_bytes = _encoded_size(params.logprobs)

        stop_bytes = 8 * len(params.stop) + 4 * max(map(len, params.stop), default=0)
        self._held = (
            len(requests) * (_CHOICE_BYTES + stop_bytes)
            + (len(bans.allowed) + 4 * len(bans.bad_words) if (bans := requests[0].bans) else 0)
            + num_prompt_tokens // params.n * (_PROMPT_TOKEN_BYTES + _ECHOED_TOKEN_BYTES * is_repeated)
            + num_prompt_tokens // block_size * _BLOCK_HASH_BYTES
            + num_prompt_tokens * _held_size(params.prompt_logprobs)
        )
        self._token_bytes = _OUTPUT_TOKEN_BYTES + _held_size(params.logprobs) + reply_copies * self.token_reply_bytes
        self._claim, self._size = claim, self._size_with(self._num_tokens)

    def open(self, prompt_field: str, has_grammar: bool) -> None:
        """Adds the job's memory to the claim. Refuses the request if its output is certain not to fit."""
        claim, params = self._claim, self._requests[0].params
        claim.grow(self._size, "n" if params.n > 1 else prompt_field)
        runs_to_the_end = params.ignore_eos and not (params.stop or params.stop_token_ids or has_grammar)
        num_sure = self._max_tokens if runs_to_the_end else params.min_tokens * len(self._requests)
        claim.check_fits(self._size_with(num_sure) - self._size, "max_tokens" if runs_to_the_end else "min_tokens")

    def grow(self, token: int) -> None:
        """Claims memory for a choice's next GROWTH_STEP tokens, assuming that each is as long as `token`, its
        latest.
        """
        self._num_tokens += GROWTH_STEP
        self._held += GROWTH_STEP * _TEXT_COPIES * len(self._tokenizer.token_bytes(token))
        size = self._size_with(self._num_tokens)
        self._claim.grow(size - self._size, "max_tokens")
        self._size = size

    def _size_with(self, num_tokens: int) -> int:
        reply = self.prompt_reply_bytes + num_tokens * (self.token_reply_bytes + _EVENT_BYTES * self._is_stream)
        return self._held + num_tokens * self._token_bytes + min(reply, BUFFER_BYTES)


def _held_size(num_alternatives: int | None) -> int:
    return 0 if num_alternatives is None else _LOGPROB_BYTES + num_alternatives * _ALTERNATIVE_BYTES


def _encoded_size(num_alternatives: int | None) -> int:
    return TOKEN_ID_BYTES + (0 if num_alternatives is None else (num_alternatives + 1) * _ENCODED_LOGPROB_BYTES)
