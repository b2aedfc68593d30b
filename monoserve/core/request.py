from collections.abc import Sequence
from dataclasses import dataclass, replace

from monoserve.core.sampling import SamplingParams

_AFTER_SAMPLING = (
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "detokenize",
)


@dataclass(frozen=True, slots=True)
class Request:
    """One choice for one prompt, checked against the model: nothing below `Admission` validates it again."""

    prompt: Sequence[int]
    params: SamplingParams
    max_tokens: int  # fits the context
    seed: int = 0  # 64 bits, unsigned
    stop_tokens: frozenset[int] = frozenset()  # the request's own and the model's EOS ids
    priority: int = 0
    cache_salt: str = ""

    def first_token_params(self) -> SamplingParams | None:
        """With these, any server samples its first token. None if this server must do that.

        Only what cannot alter that token is reset, so a new field keeps two requests apart until it is listed here.
        """
        params = self.params
        # Two servers draw the same series of seeds, so choices that took theirs from both could come out alike.
        if params.n > 1 or params.logprobs is not None or params.min_tokens or not self.max_tokens:
            return None
        unused = {name: getattr(SamplingParams, name) for name in _AFTER_SAMPLING}
        return replace(params, max_tokens=1, seed=self.seed, top_k=min(params.top_k, 2**31), **unused)
