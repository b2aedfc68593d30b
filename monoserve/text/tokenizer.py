"""A checkpoint's tokenizer.json. Its settings never change after loading, so any number of threads may use it."""

import itertools
import re
from array import array
from collections.abc import Iterable, Sequence
from operator import itemgetter
from pathlib import Path

import msgspec
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from monoserve.core.errors import StartupError
from monoserve.core.files import read_json, read_text
from monoserve.core.piece_cache import PieceCache
from monoserve.text.encoder import UNLIMITED, Encoder, PromptLimits
from monoserve.text.vocabulary import BYTE_OF, CHUNK, Vocabulary

_PLAUSIBLE_WIDTH = 8  # characters for each token; ordinary text has fewer
_BATCH = 2**13  # tokens
_NEIGHBOURS = 8  # extra tokens beyond those that are kept, needed to find where the outermost token's text ends


class _Added(msgspec.Struct, omit_defaults=True):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # defaults to True unless the token is special


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise StartupError(f"{folder} has no tokenizer.json; name a model or folder that has with --tokenizer")
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        config = read_json(folder / "special_tokens_map.json", optional=True)
        config |= {key: v for key, v in read_json(folder / "tokenizer_config.json", optional=True).items() if v}
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        self.named_tokens = {
            key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)
        }
        self._add_missing(config.get("added_tokens_decoder", {}), folder)
        self._vocabulary = Vocabulary(self._tokenizer)
        self.encoder = Encoder(self._tokenizer, self._vocabulary)
        self.bos_token = self._named_id("bos_token")
        self.eos_tokens = frozenset([] if (eos := self._named_id("eos_token")) is None else [eos])
        self.added_tokens: dict[int, tokenizers.AddedToken] = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = self.eos_tokens | {token for token, entry in self.added_tokens.items() if entry.special}
        self.normalizes = self._tokenizer.normalizer is not None

        self._anchor = self.encode("a", add_special_tokens=False)[-1:]
        self._anchor_length = len(self.decode(self._anchor))
        self._bytes: dict[int, bytes] = {}
        self._texts = [""] * self._tokenizer.get_vocab_size()  # each is filled in when it is first needed
        # SentencePiece adds a space before a text's first word, and its decoder removes that space.
        self.adds_first_space = any(
            self.token_bytes(token) == b" " + self.decode([token]).encode()
            for token in self.encode("a a", add_special_tokens=False)
        )

    def encode(self, text: str, add_special_tokens: bool, limits: PromptLimits = UNLIMITED) -> list[int]:
        self.check_length([text], limits)
        return self.encoder.tokens(text, add_special_tokens, limits)

    def encode_prompt(
        self, text: str, add_special_tokens: bool, limits: PromptLimits, cache: PieceCache
    ) -> "array[int]":
        """Returns the same tokens as `encode`, but tokenises only the pieces of the text that `cache` lacks."""
        self.check_length([text], limits)
        return self.encoder.packed(text, add_special_tokens, limits, cache)

    def split(self, text: str, add_special_tokens: bool, limits: PromptLimits = UNLIMITED) -> list[str]:
        """Splits the text into one piece for each token. A character belongs to the token that completes it."""
        self.check_length([text], limits)
        spans = self.encoder.spans(text, add_special_tokens, limits.widened(_NEIGHBOURS))
        pieces, cut = [], 0
        for (_, end), (next_start, next_end) in itertools.pairwise(spans):
            start, cut = cut, max(cut, min(end, next_start) if next_end >= end else end)
            pieces.append(text[start:cut])
        pieces.append(text[cut:])
        return limits.truncate(pieces)

    def check_length(self, texts: Iterable[str], limits: PromptLimits) -> None:
        """Refuses a prompt if its long texts alone cannot fit, without tokenising them.

        Texts no longer than an ordinary prompt are let through, since this check costs more than a cached text does.
        """
        long = [text for text in texts if len(text) > CHUNK]
        if limits.max_tokens is None or limits.keep or sum(map(len, long)) <= _PLAUSIBLE_WIDTH * limits.max_tokens:
            return
        for count in itertools.accumulate(count for text in long for count in self._vocabulary.min_tokens(text)):
            limits.check_length(count)

    def normalize(self, text: str) -> str:
        """Applies the normaliser, holding the GIL. Call it only if `normalizes` is True."""
        normalized: str = self._tokenizer.normalizer.normalize_str(text)
        return normalized

    def encoder_with(self, first: normalizers.Normalizer, last: pre_tokenizers.PreTokenizer) -> Encoder:
        """Returns an encoder with an extra normaliser and an extra pre-tokenizer. It shares the vocabulary's memory."""
        own, other = self._tokenizer, tokenizers.Tokenizer(self._tokenizer.model)
        other.normalizer = first if own.normalizer is None else normalizers.Sequence([first, own.normalizer])
        other.pre_tokenizer = last if own.pre_tokenizer is None else pre_tokenizers.Sequence([own.pre_tokenizer, last])
        other.post_processor = own.post_processor
        other.add_tokens([self.added_tokens[token] for token in sorted(self.added_tokens)])  # so they get the same ids
        return Encoder(other, self._vocabulary)

    def decode(self, tokens: Sequence[int]) -> str:
        """Decodes a whole text, including its special tokens."""
        text: str = self._tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def spelling(self, token: int) -> str:
        """Returns the tokenizer's internal string for a token, or "" for a model's ids beyond the tokenizer's
        vocabulary.
        """
        return self._tokenizer.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds in the middle of a text, which may be part of a character."""
        try:
            return self._bytes[token]
        except KeyError:
            text = self._tokenizer.decode([*self._anchor, token], skip_special_tokens=False)
            return self._bytes.setdefault(token, self._bytes_in(text, token))

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """Returns each token's bytes as text. Part of a character becomes U+FFFD."""
        known = self._texts
        try:  # itemgetter's loop is so tight that its cache misses overlap, which makes it three times as fast
            texts = list(itemgetter(*tokens)(known)) if len(tokens) > 1 else [known[token] for token in tokens]
        except IndexError:  # a model may have more ids than its tokenizer
            texts = [""]
        return texts if all(texts) else list(map(self._find_text, tokens))

    def all_bytes(self, vocab_size: int) -> list[bytes]:
        """Returns every token's bytes. This also fills the caches, so a fresh server streams as fast as a warm one."""
        for first in range(0, vocab_size, _BATCH):  # only a batch is decoded without the GIL
            tokens = [token for token in range(first, min(first + _BATCH, vocab_size)) if token not in self._bytes]
            texts = self._tokenizer.decode_batch([[*self._anchor, t] for t in tokens], skip_special_tokens=False)
            self._bytes.update(zip(tokens, map(self._bytes_in, texts, tokens), strict=True))
        listed = [self._bytes[token] for token in range(vocab_size)]
        self._texts[:vocab_size] = [data.decode(errors="replace") for data in listed]
        return listed

    def special_token(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token if token in self.special_tokens else None

    def _add_missing(self, listed: object, folder: Path) -> None:
        """Adds the tokens that tokenizer_config.json lists and tokenizer.json lacks, because the model was trained with
        them.
        """
        try:
            by_id = msgspec.convert(listed, dict[int, _Added], str_keys=True)
        except msgspec.ValidationError as error:
            raise StartupError(
                f"added_tokens_decoder in {folder / 'tokenizer_config.json'} is wrong: {error}"
            ) from None
        named = [text for text in self.named_tokens.values() if self._tokenizer.token_to_id(text) is not None]
        known = {entry.content for entry in self._tokenizer.get_added_tokens_decoder().values()}
        missing = []
        for entry in [*(by_id[token] for token in sorted(by_id)), *(_Added(text, special=True) for text in named)]:
            if entry.content not in known:
                known.add(entry.content)
                missing.append(tokenizers.AddedToken(**msgspec.to_builtins(entry)))
        if missing:
            self._tokenizer.add_tokens(missing)

    def _bytes_in(self, decoded: str, token: int) -> bytes:
        """Takes a token's text as decoded after the anchor, since SentencePiece drops the space that starts a text."""
        text = decoded[self._anchor_length :]
        if "\ufffd" in text:
            spelling = self.spelling(token)
            if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(fallback[1])
            if all(character in BYTE_OF for character in spelling):
                return bytes(BYTE_OF[character] for character in spelling)
        return text.encode()

    def _find_text(self, token: int) -> str:
        if (is_listed := token < len(self._texts)) and (text := self._texts[token]):
            return text
        text = self.token_bytes(token).decode(errors="replace")
        if is_listed:
            self._texts[token] = text
        return text

    def _named_id(self, name: str) -> int | None:
        return self._tokenizer.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None
