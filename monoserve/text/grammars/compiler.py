"""Compiles and caches grammars on threads, each after a trial compilation in another process. It is thread-safe.

A grammar's text does not reveal how long it will take to compile. So each grammar starts in a lane with small limits,
and moves to the next lane if it exceeds them. A slow grammar thus delays fast ones only for the first lane's few
milliseconds.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from llguidance import LLTokenizer, TokenizerWrapper

from monoserve.core.errors import Abandoned, Busy, InvalidRequest
from monoserve.core.memory_budget import MemoryBudget
from monoserve.text.grammars.grammar import Grammar, LifelongClaim, Vocabularies
from monoserve.text.grammars.helper import Canceller, Helper, OutOfMemory, OutOfTime
from monoserve.text.grammars.matchers import NO_FORCING, PLAIN_TOKENS, Tokens, byte_vocabulary, reason_of
from monoserve.text.grammars.sets import SetVocabulary
from monoserve.text.grammars.sources import Source, check_size, loosened
from monoserve.text.grammars.trial import Limits, Unusable
from monoserve.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 256
_CACHED_BYTES = 2**28
_CACHED_SHARE = 1 / 8  # the cache's share of the memory budget, if that is less than _CACHED_BYTES
_ENTRY_BYTES = 1024  # for the objects around a cached refusal


class _Lane(NamedTuple):
    num_trials: int  # how many run at a time
    cpu_s: float  # 0 for no limit; unlike wall time, CPU time does not depend on the machine's load
    num_bytes: int


_LANES = (_Lane(2, 0.03, 2**26), _Lane(2, 0.5, 2**27), _Lane(1, 0, 2**30))


@dataclass
class Refusal:
    """The reason why a grammar was not compiled.

    It is not an exception, because a cached exception would accumulate a traceback each time that it is raised.
    """

    reason: str
    is_busy: bool = False
    is_permanent: bool = True  # a retry would fail in the same way
    claim: LifelongClaim = field(default_factory=LifelongClaim)
    is_stale: ClassVar[bool] = False

    @property
    def num_bytes(self) -> int:
        return self.claim.size


Compiled = Grammar | Refusal


@dataclass(frozen=True)
class GrammarText:
    text: bytes
    fallback: bytes  # the same grammar with looser schemas for non-strict tools, or empty if there are none
    digest: bytes
    field: str  # the request field that errors name

    @classmethod
    def of(cls, sources: list[Source], field: str) -> "GrammarText":
        text = msgspec.json.encode({"grammars": [*sources, NO_FORCING]})
        check_size(len(text), field)
        looser = list(map(loosened, sources))
        fallback = b"" if looser == sources else msgspec.json.encode({"grammars": [*looser, NO_FORCING]})
        return cls(text, fallback, hashlib.sha256(text).digest(), field)

    def wait_for(self, compiling: Future[Compiled]) -> Grammar:
        """Blocks until the compilation ends, and returns the grammar or raises.

        An interrupt cancels the compilation.
        """
        try:
            compiled = compiling.result()
        finally:
            compiling.cancel()
        if isinstance(compiled, Grammar):
            return compiled
        if compiled.is_busy:
            raise Busy(compiled.reason)
        raise InvalidRequest(f"{self.field} {compiled.reason}", self.field)


@dataclass
class _Compile:
    """A compilation that is queued or running."""

    grammar: GrammarText
    claim: LifelongClaim
    waiters: set[Future[Compiled]] = field(default_factory=set)
    canceller: Canceller = field(default_factory=Canceller)
    has_fallen_back: bool = False


class GrammarCompiler:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_tokens: Collection[int],
        timeout_s: float,
        budget: MemoryBudget | None = None,
    ) -> None:
        self._budget = budget or MemoryBudget()
        self._budget.evict = self._evict
        self._timeout_s = timeout_s
        special = sorted(token for token in tokenizer.special_tokens.union(eos_tokens) if token < vocab_size)
        spellings = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in special}
        self.helper = Helper(vocab_size, spellings)
        self._index_sets = cache(partial(_index_sets, tokenizer, vocab_size, spellings))
        self._indexing_sets = threading.Lock()
        self._threads = [ThreadPoolExecutor(lane.num_trials, "grammars") for lane in _LANES]
        self._lock = threading.RLock()  # growing a claim under the lock may call `_evict`
        # These tables are all keyed by the digest of the grammar's text.
        self._queues: list[OrderedDict[bytes, _Compile]] = [OrderedDict() for _ in _LANES]
        self._compiles: dict[bytes, _Compile] = {}
        self._cache: OrderedDict[bytes, Compiled] = OrderedDict()
        self._alive: WeakValueDictionary[bytes, Compiled] = WeakValueDictionary()  # cached, or held by a request
        # Indexing the vocabulary holds the GIL for tenths of a second, so it is done while the model loads.
        loader = ThreadPoolExecutor(1, "vocabulary")
        self.vocabulary = loader.submit(_index, tokenizer, vocab_size, special, sorted(eos_tokens))
        loader.shutdown(wait=False)

    def submit(self, grammar: GrammarText) -> Future[Compiled]:
        """Returns a new future for the compiled grammar. A compilation stops once all of its futures are cancelled."""
        waiter, digest, has_grown = Future[Compiled](), grammar.digest, False
        with self._lock:
            if (compiled := self._alive.get(digest)) and not compiled.is_stale:
                has_grown = self._keep(digest, compiled)
                waiter.set_result(compiled)
            else:
                if digest not in self._compiles:
                    claim = LifelongClaim(self._budget)
                    claim.grow(len(grammar.text) + len(grammar.fallback), grammar.field)
                    self._enqueue(_Compile(grammar, claim), 0)
                self._compiles[digest].waiters.add(waiter)
                waiter.add_done_callback(partial(self._forget, digest))
        if has_grown:
            self._trim()
        return waiter

    def close(self) -> None:
        with self._lock:
            for waiter in [waiter for each in self._compiles.values() for waiter in each.waiters]:
                waiter.cancel()
        for threads in self._threads:
            threads.shutdown()
        self.helper.close()
        with self._lock:
            self._cache.clear()

    def _enqueue(self, work: _Compile, level: int) -> None:
        # An item cannot be removed from the executor's queue, so the executor gets only a call to pop our own queue.
        self._threads[level].submit(self._compile_next, level)
        self._compiles[work.grammar.digest] = self._queues[level][work.grammar.digest] = work

    def _forget(self, digest: bytes, waiter: Future[Compiled]) -> None:
        with self._lock:
            if (work := self._compiles.get(digest)) and waiter in work.waiters:
                work.waiters.remove(waiter)
                if not work.waiters:
                    work.canceller.stop()
                    for table in (self._compiles, *self._queues):
                        table.pop(digest, None)

    def _compile_next(self, level: int) -> None:
        with self._lock:
            if not self._queues[level]:
                return
            digest, work = self._queues[level].popitem(last=False)
        outcome: Compiled | BaseException | None
        try:
            outcome = self._compile(work, level)
        except BaseException as error:  # a Rust panic is not an Exception, and the waiters must still get it
            outcome = None if isinstance(error, Abandoned) else error
        with self._lock:
            if not work.canceller.is_stopped:
                if outcome is None:
                    self._enqueue(work, level + 1)
                    return
                is_refused = isinstance(outcome, Refusal) and not outcome.is_busy
                if is_refused and work.grammar.fallback and not work.has_fallen_back:
                    work.has_fallen_back = True
                    self._enqueue(work, 0)
                    return
                del self._compiles[digest]
            work.claim.release()
            if isinstance(outcome, Grammar) or (isinstance(outcome, Refusal) and self._can_keep(outcome)):
                self._keep(digest, outcome)
        self._trim()
        for waiter in work.waiters:
            if outcome and waiter.set_running_or_notify_cancel():
                waiter.set_exception(outcome) if isinstance(outcome, BaseException) else waiter.set_result(outcome)

    def _compile(self, work: _Compile, level: int) -> Compiled | None:
        """Compiles a grammar in one lane. Returns None if it exceeds the lane's limits and a later lane exists."""
        if (vocabulary := self.vocabulary.result()) is None:
            return Refusal("cannot be enforced: this model names no EOS token, with which a grammar ends")
        lane, is_last = _LANES[level], level == len(_LANES) - 1
        num_bytes = min(lane.num_bytes, max(self._budget.limit, _LANES[0].num_bytes))
        niceness = 10 if level else 0  # slow compilations run at low priority
        limits = Limits(self._timeout_s, lane.cpu_s, num_bytes, niceness)
        try:
            text = work.grammar.fallback if work.has_fallen_back else work.grammar.text
            result, for_sets = self.helper.run_trial(text, limits, work.canceller), None
            if result.probed_text:
                with self._indexing_sets:
                    for_sets = self._index_sets()
            grammar = Grammar(Vocabularies(vocabulary, for_sets), result, self._budget, self._trim)
        except Unusable as error:
            return Refusal(f"cannot be enforced: {error}")
        except OutOfTime:
            reason = f"did not compile within {self._timeout_s:g} s (--grammar-timeout); simplify it"
            return Refusal(reason, is_permanent=False) if is_last else None
        except OutOfMemory:
            reason = f"takes over {limits.num_bytes // 2**20:,} MiB of memory to compile; simplify it"
            return Refusal(reason) if is_last else None
        except InvalidRequest as error:
            return Refusal(f"is too large once compiled: {error}")
        except Busy as error:
            return Refusal(str(error), is_busy=True, is_permanent=False)
        start = grammar.lexer.start
        return Refusal(f"cannot be enforced: {reason_of(start)}") if start.is_error() else grammar

    def _can_keep(self, refusal: Refusal) -> bool:
        if not refusal.is_permanent:
            return False
        refusal.claim = LifelongClaim(self._budget)
        try:
            refusal.claim.grow(_ENTRY_BYTES + len(refusal.reason.encode()))
        except Busy:
            return False
        return True

    def _keep(self, digest: bytes, compiled: Compiled) -> bool:
        """Caches a result, and returns whether it is new, in which case the caller must trim the cache."""
        is_new = self._cache.get(digest) is not compiled
        self._alive[digest] = self._cache[digest] = compiled
        self._cache.move_to_end(digest)
        return is_new

    def _trim(self) -> None:
        """Evicts entries until the cache is within its limits.

        Call it without the lock: freeing a large grammar takes a tenth of a second, during which the event loop would
        wait for the lock.
        """
        room = min(_CACHED_BYTES, self._budget.limit * _CACHED_SHARE)
        with self._lock:
            kept = self._cache
            unfit = [digest for digest, each in kept.items() if each.num_bytes > room or each.is_stale]
            dropped = list(map(kept.pop, unfit))
            while len(kept) > _CACHED_GRAMMARS or sum(each.num_bytes for each in kept.values()) > room:
                dropped.append(kept.popitem(last=False)[1])
        dropped.clear()

    def _evict(self) -> bool:
        """Evicts the oldest entry, and returns whether there was one.

        An evicted grammar that requests still hold is not freed yet, and new requests can still share it.
        """
        with self._lock:
            dropped = self._cache.popitem(last=False) if self._cache else None
        return dropped is not None


def _index(tokenizer: Tokenizer, vocab_size: int, special: list[int], eos_tokens: list[int]) -> LLTokenizer | None:
    """Builds llguidance's vocabulary from the detokeniser's bytes, so that the two cannot disagree."""
    if not eos_tokens:
        return None
    tokens = Tokens(tokenizer.all_bytes(vocab_size), special, eos_tokens[0])
    return LLTokenizer(
        TokenizerWrapper(tokens), eos_token=eos_tokens, slices=[*LLTokenizer.general_slices(), PLAIN_TOKENS]
    )


def _index_sets(tokenizer: Tokenizer, vocab_size: int, special: dict[int, str]) -> tuple[LLTokenizer, SetVocabulary]:
    """Builds the vocabularies for uniqueItems.

    This runs for the first grammar that needs them; most servers see none.
    """
    return byte_vocabulary(vocab_size, special), SetVocabulary(tokenizer.all_bytes(vocab_size), special)
