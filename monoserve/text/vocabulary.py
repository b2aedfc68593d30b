"""Derives facts about a long text from the tokenizer's vocabulary, without tokenising the text."""

import json
import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

CHUNK = 2**16  # characters
_EDGE_BYTES = 32  # at most this much of a chunk is normalised together with its neighbours
SPACE = "▁"  # as SentencePiece spells it
_JOINED_WORDS = re.compile(rb"[0-9A-Za-z](?: |\xe2\x96\x81)")


class Vocabulary:
    """Reads the vocabulary only when the first long text arrives, so that start-up does not wait for it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._steps = [*steps_of(tokenizer.normalizer), *steps_of(tokenizer.pre_tokenizer)]
        self._kinds = {step["type"] for step in self._steps}

    @cached_property
    def joins_words(self) -> bool:
        """Whether a token may reach from the end of a word into the space after it."""
        return not self._keeps_text or any(map(_JOINED_WORDS.search, self._spellings()))

    def min_tokens(self, text: str) -> Iterator[float]:
        """Yields a lower bound on the number of tokens in each chunk of the text."""
        for start in range(0, len(text), CHUNK):
            chunk = text[start : start + CHUNK]
            if "NFC" in self._kinds and not unicodedata.is_normalized("NFC", chunk):
                yield 0
                continue
            counts = np.bincount(np.frombuffer(chunk.encode(errors="ignore"), np.uint8), minlength=256)
            yield max(float((counts * self._shares).sum()) - _EDGE_BYTES, 0)

    @cached_property
    def _shares(self) -> np.ndarray:
        """The smallest fraction of a token that each byte can be: one over the length of the longest token that
        contains it.

        The fractions of one token's bytes add up to at most 1. A byte that the tokenizer might drop has the fraction 0.
        """
        if not self._keeps_text:
            return np.zeros(256)
        by_length: dict[int, set[int]] = {}
        for spelling in self._spellings():
            by_length.setdefault(len(spelling), set()).update(spelling.replace(SPACE.encode(), f"{SPACE} ".encode()))
        shares = np.ones(256)
        for length in sorted(by_length.keys() - {0}):
            shares[list(by_length[length])] = 1 / length
        shares[list(self._droppable_bytes())] = 0
        return shares

    @property
    def _keeps_text(self) -> bool:
        """Whether every character reaches the model. An unknown kind of step is assumed to drop some."""
        model = self._tokenizer.model
        is_plain = isinstance(model, models.BPE) and not (model.continuing_subword_prefix or model.end_of_word_suffix)
        return is_plain and all(map(_keeps_text, self._steps))

    def _spellings(self) -> Iterator[bytes]:
        added = self._tokenizer.get_added_tokens_decoder()
        for entry in added.values():  # a normalised one matches a space in either spelling
            yield entry.content.replace(" ", SPACE).encode()
            yield entry.content.encode()
        for token in range(self._tokenizer.get_vocab_size(with_added_tokens=False)):
            spelling = self._tokenizer.model.id_to_token(token) or ""
            if "ByteLevel" in self._kinds:
                yield bytes(BYTE_OF[character] for character in spelling if character in BYTE_OF)
            else:
                yield spelling.encode()

    def _droppable_bytes(self) -> set[int]:
        """Returns the bytes that may not count towards any token.

        A character without a token is dropped or fused with others, and an added token may swallow whitespace.
        """
        model = self._tokenizer.model

        def has(spelling: str) -> bool:
            return model.token_to_id(spelling) is not None

        if "ByteLevel" in self._kinds:
            missing = {byte for character, byte in BYTE_OF.items() if not has(character)}
        else:
            missing = {byte for byte in range(256) if not (model.byte_fallback and has(f"<0x{byte:02X}>"))}
            if missing & set(range(128, 256)):
                missing |= {*range(128, 256), *([] if has(SPACE) else b" ")}
            missing -= {byte for byte in range(33, 128) if has(chr(byte))}
        if any(entry.lstrip or entry.rstrip for entry in self._tokenizer.get_added_tokens_decoder().values()):
            missing |= set("".join(filter(str.isspace, map(chr, range(0x10000)))).encode())
        return missing


def steps_of(component: Any) -> list[dict[str, Any]]:
    """Returns the settings of a normaliser or a pre-tokenizer, in order, with sequences flattened."""
    pending, steps = [json.loads(component.__getstate__())] if component is not None else [], []
    while pending:
        if (step := pending.pop())["type"] == "Sequence":
            pending += reversed(step.get("normalizers") or step.get("pretokenizers") or [])
        else:
            steps.append(step)
    return steps


def _keeps_text(step: dict[str, Any]) -> bool:
    match step["type"]:
        case "Replace":
            return bool(step["pattern"] == {"String": " "} and step["content"] == SPACE)
        case "Metaspace":
            return bool(step["replacement"] == SPACE)
        case "Split" | "Punctuation":
            return bool(step["behavior"] != "Removed")
    return step["type"] in ("NFC", "Prepend", "ByteLevel", "Digits")
