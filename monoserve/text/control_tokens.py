"""Keeps the spelling of a control token, such as <|im_end|>, as plain text where a user or a tool wrote it.

A template returns one string, which no longer shows who wrote what. So `protect` inserts a mark into each spelling
before rendering, and `encode` tokenises a marked spelling as ordinary text. A prompt without a marked spelling goes to
the usual tokenizer unchanged.

Marks are random runs of lower-case letters. They pass unchanged through `tojson`, `trim` and normalisers, no
pre-tokenizer splits them, and no client can guess them. The sandbox makes `upper` and `dictsort` ignore them.
"""

import itertools
import re
import secrets
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

from tokenizers import normalizers, pre_tokenizers

from monoserve.core.piece_cache import PieceCache
from monoserve.text.encoder import Encoder, PromptLimits
from monoserve.text.history import TOOL_TAGS
from monoserve.text.tokenizer import Tokenizer
from monoserve.text.trie import by_first, trie_pattern
from monoserve.text.vocabulary import CHUNK

# None of these letters begins a contraction such as 's, which pre-tokenizers split off.
_MARK, _JOIN, _SPLIT = ("".join(secrets.choice("bcfghjknpqwxz") for _ in range(16)) for _ in range(3))
_MARK_BYTES = 400  # for the mark and the pieces of text around it, in each copy that is made
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_PIPED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
# Templates look these up in a tool's schema, and would not find them with a mark.
_SCHEMA_WORDS = {"type", "properties", "required", "description", "items", "enum", "object", "array", "string"}


def has_marks(text: str) -> bool:
    return _MARK in text or _SPLIT in text


def unmarked(text: str) -> str:
    return text.replace(_MARK, "").replace(_SPLIT, "")


def upper_but_marks(text: str) -> str:
    return text.upper().replace(_MARK.upper(), _MARK).replace(_SPLIT.upper(), _SPLIT)


def split_spellings(value: Any, spellings: Iterable[str], limits: PromptLimits) -> Any:
    """Returns a copy of a JSON value in which none of the spellings can become a token, whoever wrote them."""

    def split(text: str) -> str:
        for spelling in spellings:
            if count := text.count(spelling):
                limits.grow(count * _MARK_BYTES)
                text = text.replace(spelling, spelling[0] + _SPLIT + spelling[1:])
        return text

    return _map_strings(value, split)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(inner, change) for key, inner in value.items()}
    return [_map_strings(inner, change) for inner in value] if isinstance(value, list | tuple) else value


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, markup: Iterable[str], is_parsed: bool) -> None:
        """`markup` holds the tags that structure this model's chats. If `is_parsed` is True, nothing is protected.

        Checkpoints list many such tags as added tokens without marking them special. Other added tokens, such as runs
        of newlines or HTML tags, are ordinary text.
        """
        self._tokenizer = tokenizer
        tags = "\n".join([*markup, *TOOL_TAGS])
        controls = {
            token: entry
            for token, entry in ({} if is_parsed else tokenizer.added_tokens).items()
            if len(text := entry.content.strip()) > 1
            and (
                token in tokenizer.special_tokens
                or _PIPED.fullmatch(text)
                or (_BRACKETED.fullmatch(text) and text in tags)
            )
        }
        self._ids = frozenset(controls)
        spellings = {entry.content for entry in controls.values()}
        self._spellings = _Spellings(spellings)
        self._normalized = {entry.content for entry in controls.values() if entry.normalized}
        # A normaliser may turn other characters into a spelling. SentencePiece's normaliser also prepends a space.
        normalized = {tokenizer.normalize(text).lstrip("▁") for text in self._normalized if tokenizer.normalizes}
        self._after_normalizing = _Spellings(normalized) if normalized else None
        self._beginnings = {text[:end] for text in spellings for end in range(1, len(text))}
        self._endings = {text[start:] for text in spellings for start in range(1, len(text))}
        self._brackets = re.compile(_any_of({text[place] for text in spellings for place in (0, -1)}))
        self._punctuation = "".join({c for text in spellings for c in text if not c.isalnum()}) + " \t\r\n"
        self._names = {text.strip(self._punctuation) for text in spellings} - _SCHEMA_WORDS - {""}
        self._separators: dict[str, str] = {}

    def protect(self, value: Any, limits: PromptLimits) -> Any:
        """Returns a copy of a JSON value with marks inserted into its strings and keys."""
        return _map_strings(value, partial(self._protect_text, limits=limits))

    def encode(self, text: str, add_special_tokens: bool, limits: PromptLimits, cache: PieceCache) -> "array[int]":
        """Tokenises a text that a template rendered from protected values."""
        if _MARK in text:
            text = self._settle_marks(text, limits)
        if _JOIN not in text and _SPLIT not in text:
            return self._tokenizer.encode_prompt(text, add_special_tokens, limits, cache)
        self._tokenizer.check_length([unmarked(text).replace(_JOIN, "")], limits)
        return self._encoder.packed(text, add_special_tokens, limits, cache.within(b"marked"))

    def _protect_text(self, text: str, limits: PromptLimits) -> str:
        if (name := text.strip(self._punctuation)) in self._names:  # a template may write brackets around it
            text = text.replace(name, name[0] + _MARK + name[1:], 1)
        # A long text is not searched here, because a search holds the GIL.
        if len(text) > CHUNK or self._brackets.search(text):
            starts = (start + 1 for start, _ in self._spellings.find(text, limits))
            text = _insert(text, _MARK, itertools.chain(starts, self._edges(text)), limits)
        return _insert(text, _SPLIT, self._disguised(text, limits), limits) if self._after_normalizing else text

    def _edges(self, text: str) -> Iterator[int]:
        """Yields mark positions for partial spellings at the text's ends, which adjacent text might complete."""
        reach, start, end = self._spellings.longest, len(text) - len(text.lstrip()), len(text.rstrip())
        for bracket in self._brackets.finditer(text, start, start + reach):
            if text[start : bracket.end()] in self._endings:
                yield bracket.start()
        for bracket in self._brackets.finditer(text, max(end - reach, 0), end):
            if text[bracket.start() : end] in self._beginnings:
                yield bracket.end()

    def _disguised(self, text: str, limits: PromptLimits) -> Iterator[int]:
        """Yields mark positions for text that becomes a spelling only after normalisation."""
        assert self._after_normalizing
        for start in range(0, len(text), CHUNK):
            chunk = text[start : start + 2 * CHUNK]
            if any(self._after_normalizing.find(self._tokenizer.normalize(chunk), limits)):
                borrowed = PromptLimits(claim=limits.claim, field=limits.field)
                tokens, spans = (
                    self._encoder.tokens(chunk, False, borrowed),
                    self._encoder.spans(chunk, False, borrowed),
                )
                for token, (first, last) in zip(tokens, spans, strict=True):
                    if token in self._ids:
                        yield start + last - len(chunk[first:last].lstrip()) + 1

    def _settle_marks(self, marked: str, limits: PromptLimits) -> str:
        """Drops the marks that have not ended up inside a spelling, and turns the others into separators."""
        limits.grow(marked.count(_MARK) * _MARK_BYTES)  # a template may repeat a text
        first, *parts = marked.split(_MARK)
        text = "".join([first, *parts])
        spellings = self._spellings.find(text, limits)
        settled, place, start, end = [first], len(first), 0, 0
        for part in parts:
            while end <= place:
                start, end = next(spellings, (len(text), len(text) + 1))
            settled += [self._separator(text[start:end]) if start < place else "", part]
            place += len(part)
        return "".join(settled)

    def _separator(self, spelling: str) -> str:
        """Returns the separator that keeps a spelling from becoming its control token.

        _JOIN is preferred, because it gives the tokens that the text would have if it were not a control token. But
        _JOIN is removed before normalised tokens are matched and before BPE merges, so some spellings need _SPLIT.
        """
        if spelling not in self._separators:
            tokens = self._encoder.tokens(spelling[0] + _JOIN + spelling[1:], add_special_tokens=False)
            is_enough = spelling not in self._normalized and self._ids.isdisjoint(tokens)
            self._separators[spelling] = _JOIN if is_enough else _SPLIT
        return self._separators[spelling]

    @cached_property
    def _encoder(self) -> Encoder:
        """An encoder that removes _JOIN before normalising, and replaces _SPLIT with a token boundary just before the
        model.
        """
        return self._tokenizer.encoder_with(normalizers.Replace(_JOIN, ""), pre_tokenizers.Split(_SPLIT, "removed"))


class _Spellings:
    """Finds any of many spellings, in a time that does not depend on how many there are."""

    def __init__(self, spellings: set[str]) -> None:
        self.longest = max(map(len, spellings), default=0)
        # A match takes only the first character, so that spellings which overlap are all found.
        branches = [f"{re.escape(first)}(?=({trie_pattern(rests)}))" for first, rests in by_first(spellings)]
        self._pattern = re.compile("|".join(branches) or "(?!)")

    def find(self, text: str, limits: PromptLimits) -> Iterator[tuple[int, int]]:
        """Yields the start and end of each spelling. The text is searched in chunks, because a search holds the GIL."""
        for start in range(0, len(text), CHUNK):
            limits.check_client()
            for found in self._pattern.finditer(text, start, start + CHUNK + self.longest):
                if found.start() < start + CHUNK:
                    yield found.start(), found.end(found.lastindex or 0)


def _any_of(characters: set[str]) -> str:
    return f"[{re.escape(''.join(sorted(characters)))}]" if characters else "(?!)"


def _insert(text: str, mark: str, places: Iterable[int], limits: PromptLimits) -> str:
    found: set[int] = set()
    for place in places:
        limits.grow(_MARK_BYTES)
        found.add(place)
    if not found:
        return text
    return mark.join(text[start:end] for start, end in itertools.pairwise([0, *sorted(found), len(text)]))
