"""Compiles grammars on threads, and keeps the latest. Any thread may use it."""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from monoserve.core.errors import InvalidRequest
from monoserve.text.grammars.sources import Source, check_size
from monoserve.text.tokenizer import Tokenizer

_THREADS = 4
_CACHED_GRAMMARS = 256
_CACHED_BYTES = 2**22  # of source; what is compiled from it is a hundred times that, or more

# Left to itself, llguidance allows fixed text only as the tokenizer would encode it. For text such as "<|im_end|>"
# that is a special token, which would end the reply.
_NO_FORCING = {"name": "options", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}

Compiled = LLMatcher | str | None  # or why it cannot be; or that no thread was free in time


@dataclass(frozen=True)
class GrammarText:
    text: bytes
    field: str  # of the request, for errors

    @classmethod
    def of(cls, sources: list[Source], field: str) -> "GrammarText":
        text = msgspec.json.encode({"grammars": [*sources, _NO_FORCING]})
        check_size(len(text), field)
        return cls(text, field)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int], timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._threads = ThreadPoolExecutor(_THREADS, "grammars")
        self._cache: OrderedDict[bytes, Future[Compiled]] = OrderedDict()
        self._lock = threading.Lock()
        # Indexing it holds the GIL for tenths of a second, so that is done while the model loads.
        loader = ThreadPoolExecutor(1, "vocabulary")
        self.vocabulary = loader.submit(_index, tokenizer, vocab_size, sorted(eos_tokens))
        loader.shutdown(wait=False)

    def submit(self, grammar: GrammarText) -> Future[Compiled]:
        """Wait `timeout_s` for it, then call `result`. Others may be waiting too, so never cancel it."""
        with self._lock:
            future = self._cache.pop(grammar.text, None)
            if future is None or (future.done() and future.result() is None):
                future = self._threads.submit(self._compile, grammar.text, time.monotonic() + self.timeout_s)
                size = len(grammar.text) + sum(map(len, self._cache))
                while size > _CACHED_BYTES or len(self._cache) >= _CACHED_GRAMMARS:
                    size -= len(self._cache.popitem(last=False)[0])
            self._cache[grammar.text] = future
            return future

    def result(self, grammar: GrammarText, future: Future[Compiled]) -> LLMatcher:
        compiled, field = future.result() if future.done() else None, grammar.field
        if compiled is None:
            message = f"{field} did not compile within {self.timeout_s:g} s (--grammar-timeout); simplify it, or retry"
            raise InvalidRequest(message, field)
        if isinstance(compiled, str):
            raise InvalidRequest(f"{field} cannot be enforced: {compiled}", field)
        return compiled

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _compile(self, text: bytes, deadline: float) -> Compiled:
        """It cannot be interrupted, but llguidance's own limits end it."""
        if (vocabulary := self.vocabulary.result()) is None:
            return "this model names no EOS token, with which a grammar ends"
        if time.monotonic() > deadline:
            return None
        matcher = LLMatcher(vocabulary, text.decode(), log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some faults only show here, and copies inherit the states that it builds
        return reason_of(matcher) if matcher.is_error() else matcher


def reason_of(matcher: LLMatcher) -> str:
    reason = matcher.get_error().replace("<non-verbose/>", "").strip()
    if reason.startswith("oneOf"):  # its own advice is an option that would weaken the schema
        return "oneOf, unless its branches clearly exclude each other; use anyOf"
    return "no text can match it" if reason == "NoExtensionBias" else reason[:1000]


@dataclass
class _Tokens:
    """As llguidance wants to be told of a tokenizer. With the detokeniser's own bytes, the two cannot disagree."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing would need it


def _index(tokenizer: Tokenizer, vocab_size: int, eos_tokens: list[int]) -> LLTokenizer | None:
    if not eos_tokens:
        return None
    special = sorted(token for token in tokenizer.special_tokens.union(eos_tokens) if token < vocab_size)
    tokens = _Tokens(tokenizer.all_bytes(vocab_size), special, eos_tokens[0])
    return LLTokenizer(TokenizerWrapper(tokens), eos_token=eos_tokens)
