"""Text to tokens, in bounded memory and without holding the GIL for long.

The library takes hundreds of bytes for each byte that it encodes. It lets go of the GIL meanwhile, but not while it
hands over the result or frees it, which for megabytes of text takes up to seconds. So a long text is encoded in pieces,
cut where that changes no token.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

from tokenizers import Tokenizer

from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import Claim
from monoserve.text.vocabulary import Vocabulary

T = TypeVar("T")

_PIECE = 2**16  # characters
_CONTEXT = 256  # characters on each side of a cut
_SEARCH = 2048
# Only the end of a short word may be a cut. Within a long run, as of digits, tokens depend on where the run began.
_WORD = re.compile(r"\W\w{1,32}(?=\W)")
_WORD_BEFORE_SPACE = re.compile(r"\W[0-9A-Za-z]{1,32}(?= )")

# The library's peak for each byte of text. It is highest where every byte is a word, as in a run of digits.
_WORK_BYTES, _WORK_BYTES_WITH_SPANS = 350, 520
# For each token of the result: a list's slot with room to grow, or a span and the piece of text that is made of it.
_ID_BYTES, _SPAN_BYTES = 10, 200


@dataclass(frozen=True)
class Room:
    """What a prompt may take. With more than `max_tokens` it is refused, unless `keep` says which end to keep.

    A text that is cheap to tokenise is returned even if it is too long, so that admission can give its exact length.
    """

    max_tokens: int | None = None
    keep: Literal["first", "last"] | None = None
    claim: Claim | None = None
    field: str = "prompt"  # which a refusal names

    def check_length(self, min_tokens: float) -> None:
        """Refuses a prompt that is known to have at least `min_tokens`, if that is too many."""
        if self.max_tokens is not None and not self.keep and min_tokens > self.max_tokens:
            context = f"This model's maximum context length is {self.max_tokens} tokens"  # clients look for these words
            raise InvalidRequest(f"{context}, and the prompt has more than that; shorten it", self.field)

    def grow(self, num_bytes: int) -> None:
        if self.claim:
            self.claim.grow(num_bytes, self.field)

    def borrow(self, num_bytes: int) -> AbstractContextManager[None]:
        return self.claim.borrow(num_bytes, self.field) if self.claim else nullcontext()

    def check_client(self) -> None:
        """Raises Abandoned if the client has left."""
        if self.claim:
            self.claim.check()

    def widened(self, num_tokens: int) -> "Room":
        """A room that keeps so many more tokens, if this one truncates."""
        if self.max_tokens is None or not self.keep:
            return self
        return replace(self, max_tokens=self.max_tokens + num_tokens)

    def kept(self, length: int) -> slice:
        """The part of so many tokens that truncation leaves."""
        count = length if self.max_tokens is None or not self.keep else min(self.max_tokens, length)
        return slice(0, count) if self.keep == "first" else slice(length - count, length)

    def truncate(self, tokens: list[T]) -> list[T]:
        """Changes the list in place, and returns it."""
        kept = self.kept(len(tokens))
        del tokens[kept.stop :], tokens[: kept.start]
        return tokens


UNLIMITED = Room()


class _Cut(NamedTuple):
    place: int
    left: list[int]  # the tokens of the context before it
    right: list[int]


class Encoder:
    """It uses only the library's calls for batches, since the others keep the GIL. A batch of one runs on this thread;
    a larger one would wait for a pool that another client's texts can fill."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        sample = tokenizer.encode("a")
        of_text = [place for place, is_added in enumerate(sample.special_tokens_mask) if not is_added] or [len(sample)]
        before, after = self._added = sample.ids[: of_text[0]], sample.ids[of_text[-1] + 1 :]
        # A template may do more than wrap the text, and a cut cannot see a token that is longer than its context.
        bare, wrapped = (tokenizer.encode("b 12", add_special_tokens=added).ids for added in (False, True))
        longest = max((len(token.content) for token in tokenizer.get_added_tokens_decoder().values()), default=0)
        self._may_cut = wrapped == before + bare + after and longest < _CONTEXT

    def tokens(self, text: str, add_special_tokens: bool, room: Room = UNLIMITED) -> list[int]:
        return self._collect(text, add_special_tokens, room, with_spans=False)

    def spans(self, text: str, add_special_tokens: bool, room: Room = UNLIMITED) -> list[tuple[int, int]]:
        """Where in the text each token begins and ends; (0, 0) for those that are added."""
        return self._collect(text, add_special_tokens, room, with_spans=True)

    def _collect(self, text: str, add_special_tokens: bool, room: Room, with_spans: bool) -> list[Any]:
        item_bytes = _SPAN_BYTES if with_spans else _ID_BYTES
        if len(text) <= _PIECE or not self._may_cut:
            _, whole = self._encode(text, room, add_special_tokens, with_spans)
            room.grow(len(room.truncate(whole)) * item_bytes)
            return whole
        added = self._added if add_special_tokens else ([], [])
        before, after = ([(0, 0)] * len(ids) if with_spans else ids for ids in added)
        seen: dict[Any, Any] = {}  # one object for each id, or freeing the list would hold the GIL for long
        num_claimed = 0
        for start in self._starts(text, room):
            found: list[Any] = [] if start else [*before]
            for piece in self._pieces(text, start, room, with_spans):
                room.check_length(len(found) - len(before) + len(piece))
                if (num_more := len(found) + len(piece) - num_claimed) > 0:
                    room.grow(num_more * item_bytes)
                    num_claimed += num_more
                found += piece if with_spans else map(seen.setdefault, piece, piece)
                if len(room.truncate(found)) == room.max_tokens and room.keep == "first":
                    return found
            if len(found) == room.max_tokens:
                break
        found += after
        return room.truncate(found)

    def _starts(self, text: str, room: Room) -> Iterator[_Cut | None]:
        """Where to begin. For a text's last tokens these are cuts ever further from its end, and None is its start."""
        # With tokens that span words, a repetitive text's last token can depend on its first character.
        if room.keep == "last" and room.max_tokens is not None and not self._vocabulary.joins_words:
            distance = _PIECE + 4 * room.max_tokens
            while distance < len(text) - _CONTEXT:
                if cut := self._cut_near(text, len(text) - distance, _WORD_BEFORE_SPACE, room):
                    yield cut
                distance *= 2
        yield None

    def _pieces(self, text: str, first: _Cut | None, room: Room, with_spans: bool) -> Iterator[list[Any]]:
        """The tokens or spans of each piece. It is encoded with some of its neighbours' text, which is then dropped."""
        start, skipped = (first.place - _CONTEXT, len(first.left)) if first else (0, 0)
        for near in range((first.place if first else 0) + _PIECE, len(text), _PIECE):
            if not (cut := self._cut_near(text, near, _WORD, room)):
                continue
            ids, piece = self._encode(text[start : cut.place + _CONTEXT], room, False, with_spans, start)
            if ids[-len(cut.right) - 1 :] != cut.left[-1:] + cut.right:  # text from further back bears on this cut
                break
            yield piece[skipped : -len(cut.right)]
            start, skipped = cut.place - _CONTEXT, len(cut.left)
        yield self._encode(text[start:], room, False, with_spans, start)[1][skipped:]

    def _cut_near(self, text: str, near: int, words: re.Pattern[str], room: Room) -> _Cut | None:
        """A place that lies between two tokens of the text around it."""
        for word in itertools.islice(words.finditer(text, near, near + _SEARCH), 8):
            place = word.end()
            left, both = (self._encode(text[place - _CONTEXT : end], room)[0] for end in (place, place + _CONTEXT))
            if 0 < len(left) < len(both) and both[: len(left)] == left:
                return _Cut(place, left, both[len(left) :])
        return None

    def _encode(
        self, text: str, room: Room, add_special_tokens: bool = False, with_spans: bool = False, start: int = 0
    ) -> tuple[list[int], list[Any]]:
        """The tokens, and then either their spans, moved on by `start`, or the tokens again."""
        encode = self._tokenizer.encode_batch if with_spans else self._tokenizer.encode_batch_fast
        try:
            size = len(text) if text.isascii() else len(text.encode())
        except UnicodeEncodeError:  # only a Python caller can bring one this far
            raise InvalidRequest("the text has a lone surrogate; complete or remove it") from None
        with room.borrow(size * (_WORK_BYTES_WITH_SPANS if with_spans else _WORK_BYTES)):
            try:
                encoding = encode([text], add_special_tokens=add_special_tokens)[0]
            except BaseException as error:
                if type(error).__name__ != "PanicException":  # it cannot be imported, and is no Exception
                    raise
                message = f"the tokenizer cannot split this text ({error}); shorten its longest run"
                raise InvalidRequest(message) from None
            ids = encoding.ids
            return ids, [(start + first, start + last) for first, last in encoding.offsets] if with_spans else ids
