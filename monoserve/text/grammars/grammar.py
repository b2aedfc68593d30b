"""A compiled grammar, which all its requests share, and its share of the memory budget.

Copies of a matcher share its lexer, whatever the name `deep_copy` says. The lexer gains states with every new text, and
once it has too many, or one mask has been too much work, all copies fail for good. Only a new matcher cures that.
"""

import time
from collections.abc import Callable

from llguidance import LLTokenizer

from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.text.grammars.matchers import build, growth_of, trim_heap
from monoserve.text.grammars.trial import Cost

# Room that is claimed at the start. Usual replies stay within it, so a full budget cannot fail them half-way.
_LEXER_ROOM = 2**19
PARSER_ROOM = 2**17
_MAX_SHARED_GROWTH = 2**26
_WORTH_TRIMMING = 2**22  # less than this is soon used again


class LifelongClaim(Claim):
    """A claim that is given back when its owner is freed, for memory that no single request owns."""

    def grow_to(self, num_bytes: int) -> None:
        if num_bytes > self.size:
            self.grow(num_bytes - self.size)

    def __del__(self) -> None:
        if self.size > _WORTH_TRIMMING:
            trim_heap()
        self.release()


class Lexer:
    """One build of a grammar. Whoever holds a copy of `start` must hold this too, which keeps the memory claimed."""

    def __init__(self, vocabulary: LLTokenizer, text: bytes, cost: Cost, claim: LifelongClaim) -> None:
        self._fixed_bytes = max(cost.kept_bytes - cost.lexer_bytes, 0) + len(text)
        try:
            claim.grow(cost.peak_bytes + len(text) + _LEXER_ROOM)
            started = time.thread_time()
            self.start = build(vocabulary, text)  # only a copy is ever advanced
            self.build_s = time.thread_time() - started
            if cost.peak_bytes - cost.kept_bytes > _WORTH_TRIMMING:
                trim_heap()
            claim.shrink(cost.peak_bytes - cost.kept_bytes)
            # The first mask builds more states over the model's vocabulary than over the trial's.
            claim.grow_to(self._fixed_bytes + growth_of(self.start).lexer_bytes + _LEXER_ROOM)
        except BaseException:
            claim.release()  # the traceback would keep it
            raise
        claim.has_started = True  # from now on it grows for running requests
        self.claim = claim  # attributes are freed in the order in which they were set, so this outlasts the matcher
        self.first_bytes = claim.size
        self.is_spoilt = False  # a copy of `start` has failed in a way that may fail the others
        self.measured_at_s = 0.0  # by the mask writer's clock

    def charge(self, lexer_bytes: int) -> None:
        self.claim.grow_to(self._fixed_bytes + lexer_bytes)


class Grammar:
    def __init__(
        self, vocabulary: LLTokenizer, text: bytes, cost: Cost, budget: MemoryBudget, on_change: Callable[[], None]
    ) -> None:
        """Raises as `Claim.grow` does. `on_change` is called when the grammar has grown or is spoilt."""
        self._recipe = vocabulary, text, cost
        self._budget = budget
        self.on_change = on_change
        self.bytes_per_choice = cost.copy_bytes + PARSER_ROOM  # for the owner of a request to claim
        self.lexer = Lexer(*self._recipe, LifelongClaim(budget))

    @property
    def num_bytes(self) -> int:
        return self.lexer.claim.size

    @property
    def is_stale(self) -> bool:
        """Whether new requests should get a new build. A lexer that is never idle would otherwise only grow."""
        return self.lexer.is_spoilt or self.num_bytes > self.lexer.first_bytes + _MAX_SHARED_GROWTH

    def new_claim(self) -> LifelongClaim:
        """For memory that running requests need."""
        claim = LifelongClaim(self._budget)
        claim.has_started = True
        return claim

    def renew(self) -> None:
        self.lexer = Lexer(*self._recipe, self.new_claim())
