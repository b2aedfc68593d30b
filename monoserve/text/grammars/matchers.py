"""Builds llguidance matchers and reads their size and errors, for both the server and the trial compilations."""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

DEAD_END = "no text can follow"
_NO_TOKEN = 2**31
_STATE = "\n<state>\n"
_COUNTERS = re.compile(r"^Parser: (\{$.*?^\})", re.MULTILINE | re.DOTALL)
_BYTES_PER_FUEL = 24  # fuel is llguidance's unit of a lexer's work; growing lexers were measured at 4 to 20 bytes
_BYTES_PER_ROW = 64  # the parser keeps at most one row of items for each byte of text
_BYTES_PER_ITEM = 8

# llguidance allows a whole slice of the vocabulary at once where a lexeme plainly allows it. Its own slices are for
# JSON strings. This one is for free text, in which only a marker can be forbidden.
MARKER_INITIALS = r"<\["
PLAIN_TOKENS = rf'[^"\\\x00-\x1F\x7F{MARKER_INITIALS}]+'

# By default llguidance allows fixed text only in the tokens that the tokenizer would give it. For text such as
# "<|im_end|>" that is a special token, which would end the reply.
NO_FORCING = {"name": "options", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


@dataclass
class Tokens:
    """A vocabulary in the shape that llguidance's TokenizerWrapper expects."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance tokenises only to force tokens, which is turned off


class Growth(NamedTuple):
    """Estimates of the memory that a matcher gains as it is used."""

    lexer_bytes: int  # shared by all copies of the matcher
    parser_bytes: int


def byte_vocabulary(vocab_size: int, special: dict[int, str]) -> LLTokenizer:
    """Returns a vocabulary of the model's special tokens at their own ids, which a grammar may name, and the
    256 bytes.
    """
    tokens = [special.get(token, "").encode() for token in range(vocab_size)] + [bytes([byte]) for byte in range(256)]
    end = len(tokens)
    return LLTokenizer(TokenizerWrapper(Tokens([*tokens, b"<end of bytes>"], [*special, end], end)), slices=[])


def build(vocabulary: LLTokenizer, text: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, text, log_level=0, limits=LLParserLimits(verbose_errors=True))
    matcher.compute_bitmask()  # some errors show only here, and copies inherit the lexer states that this builds
    return matcher


def growth_of(*matchers: LLMatcher) -> Growth:
    """Returns the matchers' total growth, as of their latest masks."""
    return Growth(*map(sum, zip(*map(_growth_of_one, matchers), strict=True)))


def _growth_of_one(matcher: LLMatcher) -> Growth:
    """Reads a matcher's counters. llguidance shows them only in a verbose error, so this makes a copy of the matcher
    fail.
    """
    probe = matcher.deep_copy()
    probe.consume_token(_NO_TOKEN)
    if not (found := _COUNTERS.search(probe.get_error().partition(_STATE)[2])):
        return Growth(0, 0)
    counters = json.loads(found[1])
    row_bytes = _BYTES_PER_ROW + _BYTES_PER_ITEM * counters["all_items"] // max(counters["rows"], 1)
    return Growth(_BYTES_PER_FUEL * counters["lexer_cost"], row_bytes * counters["definitive_bytes"])


def is_dead_end(matcher: LLMatcher) -> bool:
    return matcher.get_error().startswith("NoExtensionBias")


def reason_of(matcher: LLMatcher) -> str:
    return DEAD_END if is_dead_end(matcher) else in_plain_words(matcher.get_error())


def in_plain_words(error: str) -> str:
    reason = error.partition(_STATE)[0].strip()
    if "coerce_one_of" in reason:  # llguidance's own message suggests an option that would weaken the schema
        return "its branches do not clearly exclude each other; use anyOf"
    return reason[:1000]
