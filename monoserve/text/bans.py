"""Turns `allowed_token_ids` and `bad_words` into the form that the sampler reads."""

from array import array
from collections.abc import Sequence

import numpy as np

from monoserve.core.errors import InvalidRequest
from monoserve.core.request import Bans
from monoserve.core.sampling import MAX_BAD_TOKENS
from monoserve.text.tokenizer import Tokenizer


class BanList:
    def __init__(self, allowed: Sequence[int], bad_words: Sequence[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        """`allowed` has valid ids, and is empty if all are allowed."""
        words = [word for word in _spell(bad_words, tokenizer) if max(word) < vocab_size]  # others are never sampled
        self._is_allowed = np.full(vocab_size, not allowed)
        self._is_allowed[np.asarray(allowed, int)] = True
        self._last_tokens = {word[-1] for word in words}
        self._whole_words = {word[0] for word in words if len(word) == 1}
        mask = np.packbits(self._is_allowed, bitorder="little").tobytes().ljust(-(-vocab_size // 32) * 4, b"\0")
        flat = array("i", [token for *first, last in words for token in (*first, ~last)])
        self.bans = Bans(mask if allowed else b"", flat)

    def check_leaves_a_token(self, early_stops: frozenset[int]) -> None:
        """Refuses bans that leave no first token. `early_stops` are the tokens that min_tokens forbids."""
        banned = list(self._whole_words | early_stops)
        if np.count_nonzero(self._is_allowed[banned]) == np.count_nonzero(self._is_allowed):
            message = "no token is left to sample: bad_words or min_tokens forbid all of allowed_token_ids"
            raise InvalidRequest(message, "allowed_token_ids")

    def field_against(self, token: int) -> str | None:
        """Returns a field that may forbid the token somewhere in the output."""
        if not self._is_allowed[token]:
            return "allowed_token_ids"
        return "bad_words" if token in self._last_tokens else None


def _spell(words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Returns each word's tokens at the start of a text, and after a space."""
    spellings, total = [], 0
    for text in dict.fromkeys(space + (word.lstrip() or word) for word in words for space in ("", " ")):
        try:
            text.encode()
        except UnicodeError:
            raise InvalidRequest("bad_words has a lone surrogate; send valid Unicode", "bad_words") from None
        spellings.append(tokens := tokenizer.encode(text, add_special_tokens=False))
        if (total := total + len(tokens)) > MAX_BAD_TOKENS:
            message = f"bad_words come to over {MAX_BAD_TOKENS} tokens, with and without a leading space; send fewer"
            raise InvalidRequest(message, "bad_words")
    return list(filter(None, spellings))
