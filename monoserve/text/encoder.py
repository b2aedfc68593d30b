"""Tokenises text in bounded memory, and without holding the GIL for long.

The tokenizers library uses hundreds of bytes for each byte that it encodes. It releases the GIL while it encodes, but
not while it returns or frees the result, which can take seconds for megabytes of text. So a long text is encoded in
pieces, cut at places where the cut changes no token. Each such cut is tried on the text around it, so it serves any
tokenizer, but only for that text. The piece cache needs cuts that hold for every text, which `cuts.py` finds.
"""

import itertools
import math
import re
from array import array
from collections.abc import Iterator, MutableSequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from tokenizers import Encoding, Tokenizer

from monoserve.core.errors import InvalidRequest, PromptTooLong
from monoserve.core.memory_budget import Claim
from monoserve.core.piece_cache import PieceCache
from monoserve.core.request import pack_tokens
from monoserve.text import cuts
from monoserve.text.vocabulary import Vocabulary

Tokens = TypeVar("Tokens", bound=MutableSequence[Any])

_PIECE = 2**16  # characters
_BATCH = 32  # pieces of the piece cache
_MIN_CACHED = 256  # characters. A shorter text is encoded about as quickly as it is looked up and stored
_CONTEXT = 256  # characters on each side of a cut
_SEARCH = 2048
# A cut may only follow a short word. Inside a long run, such as digits, the tokens depend on where the run began.
_WORD = re.compile(r"\W\w{1,32}(?=\W)")
_WORD_BEFORE_SPACE = re.compile(r"\W[0-9A-Za-z]{1,32}(?= )")

# The library's peak memory for each byte of text. The worst case is one word for each byte, as in a run of digits.
_WORK_BYTES, _WORK_BYTES_WITH_SPANS = 350, 520
# Memory for each token of the result: a list slot with spare capacity, or a span and its piece of text.
_ID_BYTES, _SPAN_BYTES = 10, 200


@dataclass(frozen=True)
class PromptLimits:
    """A prompt's token and memory limits. A prompt over `max_tokens` is refused, or truncated if `keep` is set.

    A text that is cheap to tokenise is returned even if it is too long, so that admission can report its exact length.
    """

    max_tokens: int | None = None
    keep: Literal["first", "last"] | None = None
    claim: Claim | None = None
    field: str = "prompt"  # the request field that errors name

    def check_length(self, min_tokens: float) -> None:
        """Refuses a prompt that is known to have at least `min_tokens`, if that is too many."""
        if self.max_tokens is not None and not self.keep and min_tokens > self.max_tokens:
            raise PromptTooLong(math.ceil(min_tokens), self.max_tokens, self.field, is_exact=False)

    def grow(self, num_bytes: int) -> None:
        if self.claim:
            self.claim.grow(num_bytes, self.field)

    def borrow(self, num_bytes: int) -> AbstractContextManager[None]:
        return self.claim.borrow(num_bytes, self.field) if self.claim else nullcontext()

    def check_client(self) -> None:
        """Raises Abandoned if the client has disconnected."""
        if self.claim:
            self.claim.check()

    def widened(self, num_tokens: int) -> "PromptLimits":
        """Returns limits that keep `num_tokens` more tokens, if these limits truncate."""
        if self.max_tokens is None or not self.keep:
            return self
        return replace(self, max_tokens=self.max_tokens + num_tokens)

    def kept(self, length: int) -> slice:
        """Returns the slice that truncation keeps of `length` tokens."""
        count = length if self.max_tokens is None or not self.keep else min(self.max_tokens, length)
        return slice(0, count) if self.keep == "first" else slice(length - count, length)

    def truncate(self, tokens: Tokens) -> Tokens:
        """Truncates the tokens in place, and returns them."""
        kept = self.kept(len(tokens))
        del tokens[kept.stop :], tokens[: kept.start]
        return tokens


UNLIMITED = PromptLimits()


class _Cut(NamedTuple):
    place: int
    left: list[int]  # the tokens of the context before the cut
    right: list[int]


class Encoder:
    """Encodes text through the library's batch calls, because its other calls hold the GIL.

    A batch of one text runs on the calling thread. A larger one waits for a thread pool that all clients share, so it
    has at most _PIECE characters.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        sample = tokenizer.encode("a")
        of_text = [place for place, is_added in enumerate(sample.special_tokens_mask) if not is_added] or [len(sample)]
        before, after = self._added = sample.ids[: of_text[0]], sample.ids[of_text[-1] + 1 :]
        # Text cannot be cut if the post-processor does more than wrap it, or if a token is longer than a cut's context.
        bare, wrapped = (tokenizer.encode("b 12", add_special_tokens=added).ids for added in (False, True))
        longest = max((len(token.content) for token in tokenizer.get_added_tokens_decoder().values()), default=0)
        self._may_cut = wrapped == before + bare + after and longest < _CONTEXT
        self._cuts = cuts.Cuts(tokenizer, vocabulary)
        self._stand_in_length = len(tokenizer.encode(cuts.STAND_IN, add_special_tokens=False))

    def tokens(self, text: str, add_special_tokens: bool, limits: PromptLimits = UNLIMITED) -> list[int]:
        return self._collect(text, add_special_tokens, limits, with_spans=False)

    def packed(self, text: str, add_special_tokens: bool, limits: PromptLimits, cache: PieceCache) -> "array[int]":
        """Returns what `tokens` does, but encodes only the pieces that `cache` lacks. No other encoder may share it."""
        if not self._uses_cache(text, limits, cache):
            return pack_tokens(self.tokens(text, add_special_tokens, limits))
        before, after = self._added if add_special_tokens else ([], [])
        found, pieces = array("i", before), self._cuts.pieces(text)
        while batch := list(itertools.islice(pieces, _BATCH)):
            limits.check_length(len(found))
            known = cache.tokens([piece for piece, _ in batch], len(found), partial(self._encode_pieces, limits))
            limits.grow(sum(map(len, known)) * found.itemsize)
            for tokens, (_, has_stand_in) in zip(known, batch, strict=True):
                found += tokens[self._stand_in_length :] if has_stand_in else tokens
        found.extend(after)
        return found

    def uncached(self, text: str, limits: PromptLimits, cache: PieceCache) -> list[str] | None:
        """Returns the pieces that `packed` would encode, or None if it would encode the text without the cache."""
        if not self._uses_cache(text, limits, cache):
            return None
        return cache.lacking([piece for piece, _ in self._cuts.pieces(text)])

    def together(self, pieces: list[str], limits: PromptLimits) -> list["array[int]"]:
        """Encodes pieces in one call, since a thread must wait for the GIL after every call."""
        with self._encodings(pieces, limits) as encodings:
            return [pack_tokens(encoding.ids) for encoding in encodings]

    def spans(self, text: str, add_special_tokens: bool, limits: PromptLimits = UNLIMITED) -> list[tuple[int, int]]:
        """Returns each token's start and end in the text. Tokens that the post-processor adds get (0, 0)."""
        return self._collect(text, add_special_tokens, limits, with_spans=True)

    def _uses_cache(self, text: str, limits: PromptLimits, cache: PieceCache) -> bool:
        # Of a text that is truncated, `tokens` reads only the part that is kept.
        return len(text) > _MIN_CACHED and self._may_cut and cache.max_tokens > 0 and not limits.keep

    def _encode_pieces(self, limits: PromptLimits, pieces: list[str]) -> list["array[int]"]:
        short = [piece for piece in pieces if len(piece) <= _PIECE // _BATCH]
        found = dict(zip(short, self.together(short, limits), strict=True))
        return [found[piece] if piece in found else pack_tokens(self.tokens(piece, False, limits)) for piece in pieces]

    def _collect(self, text: str, add_special_tokens: bool, limits: PromptLimits, with_spans: bool) -> list[Any]:
        item_bytes = _SPAN_BYTES if with_spans else _ID_BYTES
        if len(text) <= _PIECE or not self._may_cut:
            _, whole = self._encode(text, limits, add_special_tokens, with_spans)
            limits.grow(len(limits.truncate(whole)) * item_bytes)
            return whole
        added = self._added if add_special_tokens else ([], [])
        before, after = ([(0, 0)] * len(ids) if with_spans else ids for ids in added)
        # Shares one int object for each id; otherwise freeing the list would hold the GIL for long.
        seen: dict[Any, Any] = {}
        num_claimed = 0
        for start in self._starts(text, limits):
            found: list[Any] = [] if start else [*before]
            for piece in self._pieces(text, start, limits, with_spans):
                limits.check_length(len(found) - len(before) + len(piece))
                if (num_more := len(found) + len(piece) - num_claimed) > 0:
                    limits.grow(num_more * item_bytes)
                    num_claimed += num_more
                found += piece if with_spans else map(seen.setdefault, piece, piece)
                if len(limits.truncate(found)) == limits.max_tokens and limits.keep == "first":
                    return found
            if len(found) == limits.max_tokens:
                break
        found += after
        return limits.truncate(found)

    def _starts(self, text: str, limits: PromptLimits) -> Iterator[_Cut | None]:
        """Yields the places to try encoding from.

        When only the last tokens are kept, these are cuts ever further from the end. The final place is None, the start
        of the text.
        """
        # With tokens that span words, a repetitive text's last token can depend on its first character.
        if limits.keep == "last" and limits.max_tokens is not None and not self._vocabulary.joins_words:
            distance = _PIECE + 4 * limits.max_tokens
            while distance < len(text) - _CONTEXT:
                if cut := self._cut_near(text, len(text) - distance, _WORD_BEFORE_SPACE, limits):
                    yield cut
                distance *= 2
        yield None

    def _pieces(self, text: str, first: _Cut | None, limits: PromptLimits, with_spans: bool) -> Iterator[list[Any]]:
        """Yields the tokens or spans of each piece.

        A piece is encoded with some context on each side, which is then dropped.
        """
        start, skipped = (first.place - _CONTEXT, len(first.left)) if first else (0, 0)
        for near in range((first.place if first else 0) + _PIECE, len(text), _PIECE):
            if not (cut := self._cut_near(text, near, _WORD, limits)):
                continue
            ids, piece = self._encode(text[start : cut.place + _CONTEXT], limits, False, with_spans, start)
            if ids[-len(cut.right) - 1 :] != cut.left[-1:] + cut.right:  # earlier text affects the tokens at this cut
                break
            yield piece[skipped : -len(cut.right)]
            start, skipped = cut.place - _CONTEXT, len(cut.left)
        yield self._encode(text[start:], limits, False, with_spans, start)[1][skipped:]

    def _cut_near(self, text: str, near: int, words: re.Pattern[str], limits: PromptLimits) -> _Cut | None:
        """Returns a cut after `near` that falls between two tokens of the surrounding text, or None."""
        for word in itertools.islice(words.finditer(text, near, near + _SEARCH), 8):
            place = word.end()
            left, both = (self._encode(text[place - _CONTEXT : end], limits)[0] for end in (place, place + _CONTEXT))
            if 0 < len(left) < len(both) and both[: len(left)] == left:
                return _Cut(place, left, both[len(left) :])
        return None

    def _encode(
        self,
        text: str,
        limits: PromptLimits,
        add_special_tokens: bool = False,
        with_spans: bool = False,
        start: int = 0,
    ) -> tuple[list[int], list[Any]]:
        """Returns the token ids, and either their spans, shifted by `start`, or the ids again."""
        with self._encodings([text], limits, add_special_tokens, with_spans) as [encoding]:
            ids = encoding.ids
            return ids, [(start + first, start + last) for first, last in encoding.offsets] if with_spans else ids

    @contextmanager
    def _encodings(
        self, texts: list[str], limits: PromptLimits, add_special_tokens: bool = False, with_spans: bool = False
    ) -> Iterator[list[Encoding]]:
        """Encodes the texts. Their memory is claimed until the block ends."""
        encode = self._tokenizer.encode_batch if with_spans else self._tokenizer.encode_batch_fast
        try:
            size = sum(len(text) if text.isascii() else len(text.encode()) for text in texts)
        except UnicodeEncodeError:  # only a Python caller can pass a lone surrogate this far
            raise InvalidRequest("the text has a lone surrogate; complete or remove it") from None
        with limits.borrow(size * (_WORK_BYTES_WITH_SPANS if with_spans else _WORK_BYTES)):
            try:
                encodings = encode(texts, add_special_tokens=add_special_tokens)
            except BaseException as error:
                if type(error).__name__ != "PanicException":  # Rust's panic cannot be imported, and is not an Exception
                    raise
                message = f"the tokenizer cannot split this text ({error}); shorten its longest run"
                raise InvalidRequest(message) from None
            yield encodings
