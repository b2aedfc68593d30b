"""Compiles grammars on threads, and keeps the latest. Any thread may use it."""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec
from llguidance import LLTokenizer, TokenizerWrapper

from monoserve.core.errors import Busy, InvalidRequest
from monoserve.core.memory_budget import MemoryBudget
from monoserve.core.sampling import StructuredOutputsParams
from monoserve.text.grammars.grammar import Grammar, reason_of
from monoserve.text.grammars.sources import Source
from monoserve.text.grammars.trial import Tokens, Unusable, try_out
from monoserve.text.tokenizer import Tokenizer

MAX_BYTES = 2**20
_TRIALS = 4  # at a time
_TAME_BYTES = 4096
_TAME_GROWTH = 1000  # bytes of memory that each of those is taken to become
_WILD = (b'"pattern', b'"allOf"', b'"additionalProperties":{')  # keywords that can multiply the work
_CACHED_GRAMMARS = 256
_CACHED_BYTES = 2**30

# Left to itself, llguidance allows fixed text only as the tokenizer would encode it. For text such as "<|im_end|>"
# that is a special token, which would end the reply.
_NO_FORCING = {"name": "options", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}

Compiled = Grammar | str  # or why it cannot be


@dataclass(frozen=True)
class GrammarText:
    text: bytes
    field: str  # of the request, for errors
    is_tame: bool  # small, and with no regex or rule of the client's, so it needs no trial

    @classmethod
    def of(cls, sources: list[Source], field: str, asked: StructuredOutputsParams | None) -> "GrammarText":
        text = msgspec.json.encode({"grammars": [*sources, _NO_FORCING]})
        if len(text) > MAX_BYTES:
            raise InvalidRequest(f"{field} makes a grammar over the limit of {MAX_BYTES // 2**20} MiB", field)
        has_rules = asked and (asked.regex or asked.grammar is not None or asked.whitespace_pattern)
        return cls(text, field, len(text) <= _TAME_BYTES and not has_rules and not any(word in text for word in _WILD))

    def wait_for(self, compiling: Future[Compiled]) -> Grammar:
        """Waits for it."""
        try:
            compiled = compiling.result()
        except TimeoutError as error:
            raise InvalidRequest(f"{self.field} {error}", self.field) from None
        if isinstance(compiled, str):
            raise InvalidRequest(f"{self.field} cannot be enforced: {compiled}", self.field)
        return compiled


@dataclass
class _Entry:
    num_bytes: int
    future: Future[Compiled] = field(init=False)

    @property
    def is_stale(self) -> bool:
        if not self.future.done():
            return False
        return bool(self.future.exception()) or (isinstance(made := self.future.result(), Grammar) and made.is_spoilt)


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
        self._timeout_s = timeout_s
        self._vocab_size = vocab_size
        special = sorted(token for token in tokenizer.special_tokens.union(eos_tokens) if token < vocab_size)
        self._special = {token: tokenizer.token_bytes(token).decode(errors="replace") for token in special}
        self._tame = ThreadPoolExecutor(1, "tame-grammars")  # these never queue behind a slow one
        self._others = ThreadPoolExecutor(_TRIALS, "grammars")
        self._cache: OrderedDict[bytes, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        # Indexing it holds the GIL for tenths of a second, so that is done while the model loads.
        loader = ThreadPoolExecutor(1, "vocabulary")
        self.vocabulary = loader.submit(self._index, tokenizer, sorted(eos_tokens))
        loader.shutdown(wait=False)

    def submit(self, grammar: GrammarText) -> Future[Compiled]:
        """Other requests may wait for the same future, so never cancel it."""
        with self._lock:
            cache, entry = self._cache, self._cache.pop(grammar.text, None)
            if entry is None or entry.is_stale:
                entry, threads = _Entry(len(grammar.text)), self._tame if grammar.is_tame else self._others
                entry.future = threads.submit(self._compile, grammar, entry, time.monotonic() + self._timeout_s)
                while len(cache) >= _CACHED_GRAMMARS or sum(each.num_bytes for each in cache.values()) > _CACHED_BYTES:
                    cache.popitem(last=False)
            cache[grammar.text] = entry
            return entry.future

    def close(self) -> None:
        for threads in (self._tame, self._others):
            threads.shutdown()

    def _compile(self, grammar: GrammarText, entry: _Entry, start_by: float) -> Compiled:
        """Raises for what may go better another time."""
        if (vocabulary := self.vocabulary.result()) is None:
            return "this model names no EOS token, with which a grammar ends"
        if grammar.is_tame:
            text, size = grammar.text, _TAME_GROWTH * len(grammar.text)
        else:
            if time.monotonic() > start_by:
                raise Busy("the server is busy compiling other grammars; try again soon")
            try:
                text, size = try_out(grammar.text, self._vocab_size, self._special, self._timeout_s)
            except Unusable as error:
                return str(error)
            except TimeoutError:
                limit = f"{self._timeout_s:g} s (--grammar-timeout)"
                raise TimeoutError(f"did not compile within {limit}; simplify it") from None
        compiled = Grammar(vocabulary, text)
        if compiled.start.is_error():
            return reason_of(compiled.start)
        entry.num_bytes += size
        return compiled

    def _index(self, tokenizer: Tokenizer, eos_tokens: list[int]) -> LLTokenizer | None:
        """From the detokeniser's own bytes, so that the two cannot disagree."""
        if not eos_tokens:
            return None
        tokens = Tokens(tokenizer.all_bytes(self._vocab_size), list(self._special), eos_tokens[0])
        return LLTokenizer(TokenizerWrapper(tokens), eos_token=eos_tokens)
