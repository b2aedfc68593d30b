"""Tokens to text, one at a time."""

import codecs
from collections.abc import Sequence

from monoserve.text.tokenizer import Tokenizer


class Detokenizer:
    """A character whose bytes span tokens comes out once, with the token that completes it."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._unfinished = b""

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._unfinished + self._tokenizer.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        rest, self._unfinished = self._unfinished, b""
        return rest.decode(errors="replace")


def prompt_pieces(tokenizer: Tokenizer, tokens: Sequence[int], text: str | None) -> list[str]:
    """Each prompt token's share of the echoed prompt. `text` is what was tokenised, if the client sent text."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    pieces = [detokenizer.add(token) for token in tokens]
    pieces[-1] += detokenizer.finish()
    # Leave out what the tokenizer put in front: a BOS, and SentencePiece's space.
    first = 0
    if (
        text is not None
        and len(tokens) > 1
        and tokens[0] in tokenizer.special_tokens
        and not text.startswith(pieces[0])
    ):
        pieces[0], first = "", 1
    if _leading_spaces("".join(pieces)) > _leading_spaces(tokenizer.decode(tokens) if text is None else text):
        pieces[first] = pieces[first].removeprefix(" ")
    return pieces


def _leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
