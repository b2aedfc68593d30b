"""Splits a text into pieces whose tokens, one after another, are the whole text's, whatever surrounds each piece.

The piece cache relies on that, and nothing checks it at run time. So a cut is made only where the tokenizer's
definition proves it safe, and a tokenizer with a step that is not known here gets fewer cuts, or none.

- Before a special token. The library finds added tokens first, and tokenises each stretch between them by itself.
- After the last letter of a word, if no token can reach beyond it. Some steps treat the start of a text specially, so
  the piece after such a cut is tokenised behind a stand-in for the letter.
"""

import re
import string
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from monoserve.text.trie import by_first, trie_pattern
from monoserve.text.vocabulary import SPACE, Vocabulary, steps_of

STAND_IN = "a"
# In characters. A longer piece leaves more to tokenise again where a text changes, and a shorter one more to look up.
PIECE = 1024

# Latin, Cyrillic, kana, Han and Hangul. NFC leaves each a letter, and never joins it with the marks of a word's end.
_LETTERS = "A-Za-z\u0410-\u044f\u3041-\u3096\u4e00-\u9fa5\uac00-\ud7a3"
_WORD_ENDS = " \uff0c\u3002"  # a space, and the comma and full stop of scripts that have no spaces
_TOUCHES_WORD_END = re.compile(rf"[{_LETTERS}](?:[{_WORD_ENDS}]|\Z)")

# These regexes match every letter, and never a letter with the word's end after it. None looks behind, and none looks
# ahead from a letter. So they split at a word's end, and what they do on one side does not depend on the other.
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_REGEXES = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",  # gpt-oss
    rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",  # Qwen
    rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",  # Llama 3, Granite
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",  # Qwen3.5
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",  # Mistral
)


class Cuts:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary

    def pieces(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yields each piece, and whether it begins with the stand-in. Texts that begin alike are cut alike."""
        start, lead = 0, ""
        for near in range(PIECE, len(text), PIECE):
            if cut := self._pattern.search(text, near, near + PIECE):
                yield lead + text[start : cut.start()], bool(lead)
                start, lead = cut.start(), STAND_IN * (cut[0] in _WORD_ENDS)
        yield lead + text[start:], bool(lead)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Matches what follows a cut. It is made for the first long text, so that start-up does not wait for it."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        # No added token may reach across a cut, or have its match depend on what comes before the cut.
        unsafe = {c for token in added for c in token.content[0 if token.lstrip or token.single_word else 1 :]}
        openers = {"<", "["} - unsafe
        specials = {t.content for t in added if t.special and not t.normalized and t.content[:1] in openers}
        # The search is fast only if every branch begins with a plain character.
        branches = [re.escape(first) + trie_pattern(rests) for first, rests in by_first(specials)]
        if not any(_TOUCHES_WORD_END.search(unicodedata.normalize("NFC", token.content)) for token in added):
            steps = [*steps_of(self._tokenizer.normalizer), *steps_of(self._tokenizer.pre_tokenizer)]
            if _splits_words(steps):
                branches += [f"{end}(?<=[{_LETTERS}].)" for end in _WORD_ENDS]
            elif self._cannot_merge_words(steps):
                branches.append(" (?<=[A-Za-z].)")
        return re.compile("|".join(branches) or "(?!)")

    def _cannot_merge_words(self, steps: list[dict[str, Any]]) -> bool:
        """SentencePiece's BPE may get a whole text as one word. It still cannot merge what no token spells."""
        model = self._tokenizer.model
        return (
            all(map(_only_handles_spaces, steps))
            and any(step["type"] in ("Replace", "Metaspace") for step in steps)
            and not self._vocabulary.joins_words
            and not model.ignore_merges
            and None not in map(model.token_to_id, string.ascii_letters + SPACE)
        )


def _splits_words(steps: list[dict[str, Any]]) -> bool:
    match [step for step in steps if step["type"] not in ("NFC", "Digits")]:
        case [{"type": "ByteLevel", "use_regex": True}]:  # GPT-2's regex is like those above
            return True
        case [{"pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}, {"type": "ByteLevel"}]:
            return regex in _WORD_REGEXES and (behavior, invert) in (("Isolated", False), ("Removed", True))
    return False


def _only_handles_spaces(step: dict[str, Any]) -> bool:
    return step["type"] in ("Prepend", "Metaspace") or step.get("pattern") == {"String": " "}
