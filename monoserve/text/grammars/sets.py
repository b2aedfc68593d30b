"""Enforces uniqueItems, which no grammar can express, by removing tokens from the grammar's masks.

A tracker follows the reply byte by byte with a second matcher, whose grammar has probes (see probes.py). At each `[` it
asks that matcher whether a set begins. Inside a set it keeps a trie of the items so far. Each node knows which bytes
the grammar allows next, and which of those are used up, meaning that they lead only to items that the set already has.
Tokens that take a used-up byte are masked, so the model can neither finish a duplicate nor reach a point where it would
have to.

A token may also finish one item and run into the next, which the trie cannot judge yet. Such a token may include the
comma and an opening quote, if another item is certain to be available. Tokens that go further are rare, and are masked.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from monoserve.text.grammars.probes import NOT_JSON, SET_PROBE

_SPACE = b" \t\r\n"
_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'"\\,[]'
_ENDINGS = b",]" + _SPACE  # the bytes that end an unquoted item; the trie stores them all as a comma
_STARTS = b'"-0123456789tfn'
_NODE_BYTES = 600
_ITEM = rb'(?:"(?:[^"\\]|\\.)*"|-?\d[-+.\deE]*|true|false|null)'


def _bits(values: Iterable[int]) -> int:
    return sum(1 << value for value in values)


class _SortedTokens:
    """Token ids, sorted by the text that they add to an item, for prefix search."""

    def __init__(self, texts: dict[int, bytes]) -> None:
        tokens = sorted(texts, key=texts.__getitem__)
        self._texts = [texts[token] for token in tokens]
        self._tokens = np.array(tokens, np.int64)

    def any_starts_with(self, prefix: bytes) -> bool:
        place = bisect_left(self._texts, prefix)
        return place < len(self._texts) and self._texts[place].startswith(prefix)

    def starting_with(self, prefix: bytes) -> NDArray[np.int64]:
        return self._tokens[bisect_left(self._texts, prefix) : bisect_left(self._texts, prefix + b"\xff")]


class SetVocabulary:
    """The model's tokens, sorted and classified for SetTracker."""

    def __init__(self, texts: Sequence[bytes], special: Collection[int]) -> None:
        self.size = len(texts)  # in the second matcher's vocabulary, the single bytes follow the model's ids
        self.texts = {token: text for token, text in enumerate(texts) if token not in special}
        self.in_item = _SortedTokens(self.texts)
        trimmed = ((token, text.lstrip(_SPACE)) for token, text in self.texts.items())
        useful = {token: text for token, text in trimmed if text[:1] and text[0] in b"," + _STARTS}
        self.before_item = _SortedTokens(useful)
        commas = {token: text[1:].lstrip(_SPACE) for token, text in useful.items() if text[0] == _COMMA}
        self.after_item = _SortedTokens(commas)
        with_comma = {token: text for token, text in self.texts.items() if _COMMA in text}

        def matching(regex: bytes) -> NDArray[np.int64]:
            search = re.compile(regex, re.DOTALL).search
            return np.array([token for token, text in with_comma.items() if search(text)], np.int64)

        self.whole_first_item = matching(rb"\[\s*" + _ITEM + rb"\s*,")
        self.whole_later_item = matching(rb",\s*" + _ITEM + rb"\s*,")
        # Indexed by how far a token runs: to the comma, to the start of the next item, and past that item's opening
        # quote.
        self.past_string = [matching(rb'"\s*,' + rest) for rest in (b"", rb"\s*\S", rb'\s*(?:[^\s"]|".)')]
        self.past_bare = [matching(rb'^[^"\]]*,' + rest) for rest in (b"", rb"\s*\S")]


@dataclass(slots=True)
class _Node:
    open: int  # a bit for each byte that leads to a new item
    used_up: int = 0
    children: dict[int, "_Node"] = field(default_factory=dict)


class _State(Enum):
    OUTSIDE = auto()
    BEFORE_ITEM = auto()
    IN_STRING = auto()
    IN_ESCAPE = auto()
    IN_BARE = auto()  # an integer, a boolean or null
    AFTER_ITEM = auto()


class SetTracker:
    """Tracks the sets in one choice's output."""

    def __init__(self, vocabulary: SetVocabulary, matcher: LLMatcher) -> None:
        self._vocabulary = vocabulary
        self.matcher = matcher
        self._num_seen = 0
        self._state = _State.OUTSIDE
        self._nodes: list[_Node] = []  # the path from the trie's root to the current item's text so far
        self._text = bytearray()
        self._first_fork: int | None = None  # the depth of the first node below the root that allowed several bytes
        self.num_bytes = 0  # the trie's memory
        self._is_lost = False

    def follow(self, output: Sequence[int]) -> bool:
        """Consumes the new output tokens. Returns False if the sets can no longer be enforced."""
        for token in output[self._num_seen :]:
            if (text := self._vocabulary.texts.get(token)) is None:
                self.matcher.consume_token(token)
            elif self._state is _State.OUTSIDE and _OPEN not in text:
                self.matcher.consume_tokens(self._byte_tokens(text))
            else:
                for byte in text:
                    self.matcher.consume_token(self._vocabulary.size + byte)
                    self._take(byte)
        self._num_seen = len(output)
        return not self._is_lost and not self.matcher.is_error()

    def stays_outside(self, token: int) -> bool:
        """Returns whether no set is open before or after `token`, so that `restrict` is also valid after it."""
        return self._state is _State.OUTSIDE and _OPEN not in self._vocabulary.texts.get(token, b"")

    def restrict(self, mask: NDArray[np.uint32]) -> None:
        tokens = np.concatenate([self._vocabulary.whole_first_item, *self._forbidden()])
        np.bitwise_and.at(mask, tokens // 32, ~(1 << tokens % 32).astype(np.uint32))

    def _forbidden(self) -> Iterator[NDArray[np.int64]]:
        vocabulary, state = self._vocabulary, self._state
        if state is _State.OUTSIDE:
            return
        yield vocabulary.whole_later_item
        root = self._nodes[0]
        if state is _State.AFTER_ITEM:
            yield from self._used_up(vocabulary.after_item) if root.open else [vocabulary.after_item.starting_with(b"")]
        elif state is _State.BEFORE_ITEM:
            yield from self._used_up(vocabulary.before_item)
            yield from (vocabulary.past_string[0], vocabulary.past_bare[0])
        else:
            yield from self._used_up(vocabulary.in_item)
            # Another item with the same start is available.
            has_twin = self._first_fork is not None or self._nodes[-1].open.bit_count() > 1
            has_other = has_twin or root.open.bit_count() > 1
            yield (
                vocabulary.past_bare[has_other]
                if state is _State.IN_BARE
                else vocabulary.past_string[has_other + has_twin]
            )

    def _used_up(self, tokens: _SortedTokens) -> Iterator[NDArray[np.int64]]:
        """Yields the tokens that take a used-up byte, from the current node or from a node below it."""
        waiting = [(self._nodes[-1], b"", bytes(self._text[:1]))]
        for node, prefix, first in waiting:
            used_up = node.used_up
            while used_up:
                byte = used_up.bit_length() - 1
                used_up ^= 1 << byte
                for each in _ENDINGS if byte == _COMMA and first != b'"' else [byte]:
                    yield tokens.starting_with(prefix + bytes([each]))
            for byte, child in node.children.items():
                if tokens.any_starts_with(longer := prefix + bytes([byte])):
                    waiting.append((child, longer, first or longer))

    def _take(self, byte: int) -> None:
        """Updates the state for a byte that the matcher has already consumed."""
        match self._state:
            case _State.OUTSIDE:
                if byte == _OPEN and self._accepts(SET_PROBE) and not self._accepts(NOT_JSON):
                    self._begin_set()
            case _State.IN_BARE if byte in _ENDINGS:
                self._finish_item(_COMMA)
                self._take(byte)
            case _State.IN_STRING if byte == _QUOTE:
                self._finish_item(byte)
            case _State.IN_STRING | _State.IN_ESCAPE | _State.IN_BARE:
                if self._state is not _State.IN_BARE:
                    is_escape = self._state is _State.IN_STRING and byte == _BACKSLASH
                    self._state = _State.IN_ESCAPE if is_escape else _State.IN_STRING
                self._descend(byte, self.matcher)
            case _State.BEFORE_ITEM if byte in _STARTS:
                self._state = _State.IN_STRING if byte == _QUOTE else _State.IN_BARE
                self._descend(byte, self.matcher)
            case _State.AFTER_ITEM if byte == _COMMA:
                self._state = _State.BEFORE_ITEM
            case _ if byte in b"]{[":  # the set ends, or the array belongs to another branch of a union
                self._state, self._nodes = _State.OUTSIDE, []
                self._take(byte)

    def _begin_set(self) -> None:
        self._nodes, self.num_bytes = [_Node(self._allowed(self.matcher) & _bits(_STARTS))], 0
        if self._accepts(b"-0"):  # -0 is a second encoding of 0, so mark it as used
            matcher = self.matcher.deep_copy()
            for byte in b"-0":
                matcher.consume_token(self._vocabulary.size + byte)
                self._descend(byte, matcher)
            self._finish_item(_COMMA)
        self._state = _State.BEFORE_ITEM

    def _descend(self, byte: int, matcher: LLMatcher) -> None:
        node = self._nodes[-1]
        self._is_lost |= bool(node.used_up >> byte & 1)
        if self._text and self._first_fork is None and node.open.bit_count() > 1:
            self._first_fork = len(self._text)
        self._text.append(byte)
        if byte not in node.children:
            allowed = self._allowed(matcher)
            if self._text[0] != _QUOTE and allowed & _bits(_ENDINGS):
                allowed = allowed & ~_bits(_ENDINGS) | 1 << _COMMA
            node.children[byte] = _Node(allowed)
            self.num_bytes += _NODE_BYTES
        self._nodes.append(node.children[byte])

    def _finish_item(self, ending: int) -> None:
        self._is_lost |= bool(self._nodes[-1].used_up >> ending & 1)
        for node, byte in zip(reversed(self._nodes), reversed([*self._text, ending]), strict=True):
            node.open &= ~(1 << byte)
            node.used_up |= 1 << byte
            node.children.pop(byte, None)
            if node.open:
                break
        del self._nodes[1:], self._text[:]
        self._state, self._first_fork = _State.AFTER_ITEM, None

    def _allowed(self, matcher: LLMatcher) -> int:
        words, shift = divmod(self._vocabulary.size, 8)
        return int.from_bytes(matcher.compute_bitmask()[words:], "little") >> shift & (1 << 256) - 1

    def _accepts(self, text: bytes) -> bool:
        return self.matcher.validate_tokens(self._byte_tokens(text)) == len(text)

    def _byte_tokens(self, text: bytes) -> list[int]:
        return [self._vocabulary.size + byte for byte in text]
