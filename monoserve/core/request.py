from collections.abc import Sequence
from dataclasses import dataclass

from monoserve.core.sampling import SamplingParams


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
