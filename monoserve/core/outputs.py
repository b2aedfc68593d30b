"""The engine's outputs for a request. They are made for every token, so they are Structs, which are cheap to build."""

import itertools
from array import array
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "abort", "error"]


class Logprobs(Struct, frozen=True, gc=False):
    """One token's logprob, as --logprobs-mode defines it, and the likeliest tokens at its position, best first."""

    logprob: float
    rank: int
    top: bytes  # those tokens as int32, then their logprobs as float32; two lists would take ten times the memory

    @property
    def top_tokens(self) -> list[int]:
        return array("i", self.top[: len(self.top) // 2]).tolist()

    @property
    def top_logprobs(self) -> list[float]:
        return array("f", self.top[len(self.top) // 2 :]).tolist()

    def candidates(self, token: int, count: int | None = None) -> list[tuple[int, float, int]]:
        """Returns (token, logprob, rank) for `token` itself, and then for `count` of the likeliest tokens."""
        top = zip(self.top_tokens[:count], self.top_logprobs, itertools.count(1))
        return [(token, self.logprob, self.rank), *top]


class Delta(Struct, frozen=True, gc=False):
    """The output that one or more steps added to a request."""

    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...] = ()  # one for each token, if asked for
    finish_reason: FinishReason | None = None
    num_cached: int = 0  # prompt tokens that came from the prefix cache, or from a tier below it
    prompt_logprobs: Sequence[Logprobs] = ()  # in the first delta: one for each prompt token but the first
