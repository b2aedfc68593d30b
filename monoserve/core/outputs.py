"""The engine's outputs for a request. They are made for every chunk, so they are Structs, which are cheap to build."""

import math
from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct

FinishReason = Literal["stop", "length", "abort", "error"]

# The logprobs at one position, as --logprobs-mode defines them, in pairs of an int32 and a float32. The first pair is
# the token's rank and logprob. The others are the likeliest tokens with theirs, best first. Bytes take a tenth of the
# memory of objects, and a step's or a reply's are converted in one call.
Logprobs = bytes

FILTERED = -math.inf  # the logprob of a pair that lists no token, because filters left fewer than were asked for


def own_logprobs(entries: Sequence[Logprobs]) -> list[float]:
    """Returns the logprob of the token itself at each position. The entries must be of one size."""
    return memoryview(b"".join(entries)).cast("f")[1 :: len(entries[0]) // 4].tolist() if entries else []  # type: ignore[return-value]


class Candidates(Struct, frozen=True, gc=False):
    """A run of positions' logprobs as flat lists. A position has `width` places: its token, then the likeliest."""

    width: int
    tokens: list[int]
    logprobs: list[float]
    ranks: list[int]  # one for each position, that of its own token

    @classmethod
    def of(cls, tokens: Sequence[int], entries: Sequence[Logprobs]) -> Self:
        """Unpacks one entry for each token. The entries must be of one size."""
        width, view = len(entries[0]) // 8 if entries else 1, memoryview(b"".join(entries))
        listed = view.cast("i")[::2].tolist()
        ranks, listed[::width] = listed[::width], tokens
        return cls(width, listed, view.cast("f")[1::2].tolist(), ranks)  # type: ignore[arg-type]

    @property
    def firsts(self) -> range:
        """The first place of each position."""
        return range(0, len(self.tokens), self.width)

    def likeliest(self, first: int, count: int) -> range:
        """Returns the places of up to `count` of the likeliest tokens, at the position that begins at `first`."""
        last = first + count
        while self.logprobs[last] == FILTERED:  # the token's own logprob is always finite
            last -= 1
        return range(first + 1, last + 1)

    def ranked(self, first: int, count: int) -> list[tuple[int, int]]:
        """Returns the place and rank of a position's own token, and then of those that `likeliest` gives."""
        return [(first, self.ranks[first // self.width]), *[(at, at - first) for at in self.likeliest(first, count)]]


class Delta(Struct, frozen=True, gc=False):
    """The output that one or more steps added to a request."""

    tokens: Sequence[int]
    logprobs: Sequence[Logprobs] = ()  # one for each token, if asked for
    finish_reason: FinishReason | None = None
    num_cached: int = 0  # prompt tokens that came from the prefix cache, or from a tier below it
    prompt_logprobs: Sequence[Logprobs] = ()  # in the first delta: one for each prompt token but the first
