"""A compiled grammar, which all its requests share, and its claim on the memory budget.

Copies of a matcher share one lexer, despite the name `deep_copy`. The lexer gains states with every new text. Once it
has too many states, or one mask exceeds llguidance's work limit, all copies fail permanently, and the matcher must be
built again.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from monoserve.core.heap import trim_heap
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.text.grammars.matchers import build, growth_of
from monoserve.text.grammars.sets import SetTracker, SetVocabulary
from monoserve.text.grammars.trial import TrialResult

# Headroom that is claimed up front. Typical replies stay within it, so a full budget cannot fail them half-way.
_LEXER_HEADROOM = 2**19
PARSER_HEADROOM = 2**17
_MAX_SHARED_GROWTH = 2**26
_WORTH_TRIMMING = 2**22  # the allocator soon reuses smaller amounts


class LifelongClaim(Claim):
    """A claim that is released when it is garbage-collected, for memory that no single request owns."""

    def grow_to(self, num_bytes: int) -> None:
        if num_bytes > self.size:
            self.grow(num_bytes - self.size)

    def __del__(self) -> None:
        if self.size > _WORTH_TRIMMING:
            trim_heap()
        self.release()


class Vocabularies(NamedTuple):
    model: LLTokenizer
    for_sets: tuple[LLTokenizer, SetVocabulary] | None  # the single-byte vocabulary, and the index for SetTracker


class Lexer:
    """One build of a grammar.

    Whoever holds a copy of its matchers must also hold this object, which owns their claim.
    """

    def __init__(self, vocabularies: Vocabularies, result: TrialResult, claim: LifelongClaim) -> None:
        text_bytes = len(result.text) + len(result.probed_text or "")
        self._fixed_bytes = max(result.kept_bytes - result.lexer_bytes, 0) + text_bytes
        self._for_sets = vocabularies.for_sets
        try:
            claim.grow(result.peak_bytes + text_bytes + _LEXER_HEADROOM)
            started = time.thread_time()
            self._starts = [build(vocabularies.model, result.text)]  # only copies are ever advanced
            if self._for_sets and result.probed_text:
                self._starts.append(build(self._for_sets[0], result.probed_text))
            self.build_s = time.thread_time() - started
            if result.peak_bytes - result.kept_bytes > _WORTH_TRIMMING:
                trim_heap()
            claim.shrink(result.peak_bytes - result.kept_bytes)
            # The first mask builds more lexer states with the model's vocabulary than it did with the trial's.
            claim.grow_to(self._fixed_bytes + growth_of(*self._starts).lexer_bytes + _LEXER_HEADROOM)
        except BaseException:
            claim.release()  # the traceback would keep it
            raise
        claim.has_started = True  # from now on it grows for running requests
        self.claim = claim  # set after the matchers, so that it is freed after them
        self.first_bytes = claim.size
        self.has_failed = False  # a copy of a matcher has failed in a way that may break the other copies
        self.measured_at_s = 0.0  # on the MaskWriter's clock

    @property
    def start(self) -> LLMatcher:
        return self._starts[0]

    def new_tracker(self) -> SetTracker | None:
        return SetTracker(self._for_sets[1], self._starts[1].deep_copy()) if self._for_sets else None

    def charge(self, lexer_bytes: int) -> None:
        self.claim.grow_to(self._fixed_bytes + lexer_bytes)


class Grammar:
    def __init__(
        self, vocabularies: Vocabularies, result: TrialResult, budget: MemoryBudget, on_change: Callable[[], None]
    ) -> None:
        """Raises the errors of `Claim.grow`.

        `on_change` is called when the grammar has grown or its lexer has failed.
        """
        self._build_inputs = vocabularies, result
        self._budget = budget
        self.on_change = on_change
        self.bytes_per_choice = result.copy_bytes + PARSER_HEADROOM  # the request's owner claims this
        self.lexer = Lexer(*self._build_inputs, LifelongClaim(budget))

    @property
    def num_bytes(self) -> int:
        return self.lexer.claim.size

    @property
    def is_stale(self) -> bool:
        """Whether new requests should get a new build.

        Without this, a lexer that is always in use would grow forever.
        """
        return self.lexer.has_failed or self.num_bytes > self.lexer.first_bytes + _MAX_SHARED_GROWTH

    def new_claim(self) -> LifelongClaim:
        """Returns an empty claim for memory that running requests need."""
        claim = LifelongClaim(self._budget)
        claim.has_started = True
        return claim

    def renew(self) -> None:
        self.lexer = Lexer(*self._build_inputs, self.new_claim())
