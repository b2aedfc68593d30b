"""Tokens to text, one at a time."""

import codecs
from collections.abc import Sequence

from monoserve.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes tokens one at a time. A character that spans tokens is returned with the token that completes it."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, kept: frozenset[int] = frozenset()) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._kept = kept
        self._unfinished = b""

    def add(self, token: int) -> str:
        if token in self._skipped and token not in self._kept:
            return ""
        data = self._unfinished + self._tokenizer.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def finish(self) -> str:
        """Returns U+FFFD if the tokens ended inside a character, and otherwise an empty string."""
        rest, self._unfinished = self._unfinished, b""
        return rest.decode(errors="replace")


def spell_prompt(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """Decodes a prompt that came as token ids into one piece of text for each token."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    pieces = [detokenizer.add(token) for token in tokens]
    pieces[-1] += detokenizer.finish()
    if not tokenizer.decode(tokens[:1]).startswith(pieces[0]):  # SentencePiece drops the space that a text begins with
        pieces[0] = pieces[0].removeprefix(" ")
    return pieces
