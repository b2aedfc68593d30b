"""Which tokens each constrained choice may take next, as a bit for each token."""

import os
from collections.abc import Sequence

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from monoserve.core.request import Request
from monoserve.text.grammars.compiler import reason_of

_MAX_THREADS = 4  # most masks take microseconds, and waking more threads costs more than they save


class Guide:
    """One choice's place in its grammar. It follows the output, so a preemption leaves nothing to restore."""

    matcher: LLMatcher

    def __init__(self, request: Request, output: Sequence[int]) -> None:
        self.request = request
        self.output = output
        self.num_seen: int | None = None  # tokens of the output; None until it has a matcher of its own
        self._stops: tuple[NDArray[np.int64], NDArray[np.uint32]] | None = None

    def settle_stops(self, mask: NDArray[np.uint32]) -> None:
        """A stop token may come once the text could end and has its `min_tokens`, or when no other token may."""
        params = self.request.params
        is_early = params.ignore_eos or len(self.output) < params.min_tokens
        if not is_early and not params.stop_token_ids:
            return  # llguidance does the same for EOS
        may_end = self.matcher.is_accepting()
        if not may_end and not params.stop_token_ids:
            return
        places, bits = self._stops = self._stops or _bits(self.request.stop_tokens)
        allowed = mask[places]
        mask[places] = allowed & ~bits
        if not mask.any():
            mask[places] = allowed
        if may_end and len(self.output) >= params.min_tokens:
            places, bits = _bits(params.stop_token_ids) if params.ignore_eos else self._stops
            mask[places] |= bits


class MaskWriter:
    """Use it from one thread, while no output of the guides changes. The work itself is done without the GIL."""

    def __init__(self, masks: NDArray[np.uint32]) -> None:
        """`masks` is [rows, words]. Token t is bit t % 32 of word t // 32."""
        self._masks = masks
        self._executor = LLExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))))

    def write(self, guides: Sequence[Guide], rows: Sequence[int]) -> dict[int, str]:
        """Returns the guides that have failed, by their place, with the reasons."""
        masks, news = self._masks, []
        for guide in guides:
            if guide.num_seen is None:
                assert guide.request.grammar
                guide.matcher, guide.num_seen = guide.request.grammar.deep_copy(), 0
            if guide.num_seen < len(guide.output):
                *earlier, token = guide.output[guide.num_seen :]
                if earlier:
                    guide.matcher.consume_tokens(earlier)
                news.append((guide.matcher, token))
                guide.num_seen = len(guide.output)
        if news:
            self._executor.consume_token_par(news)
        work = [(guide.matcher, row) for guide, row in zip(guides, rows, strict=True)]
        self._executor.unsafe_compute_mask_ptr(work, masks.ctypes.data, masks.strides[0], len(masks))
        failed = {}
        for place, (guide, row) in enumerate(zip(guides, rows, strict=True)):
            if guide.matcher.is_error():  # its mask allows EOS, which would pass for a proper end
                failed[place] = reason_of(guide.matcher)
            else:
                guide.settle_stops(masks[row])
        return failed


def _bits(tokens: Sequence[int] | frozenset[int]) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    words: dict[int, int] = {}
    for token in tokens:
        words[token // 32] = words.get(token // 32, 0) | 1 << token % 32
    return np.array(list(words), np.int64), np.array(list(words.values()), np.uint32)
