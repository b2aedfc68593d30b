"""gpt-oss's tokenizer.json, built from the vocabulary in oss-harmony, and a small one with the same markers."""

import functools
import json

from monoserve.text.replies.harmony_header import MARKERS
from monoserve.text.vocabulary import BYTE_OF

REGEX = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
NUM_ORDINARY, NUM_TOKENS = 199_998, 200_019
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


@functools.cache
def harmony():
    from openai_harmony import load_harmony_encoding  # not at the top: GPU tests run without it

    return load_harmony_encoding("HarmonyGptOss")


def write_real_tokenizer(folder):
    decode = harmony()._inner.decode_bytes
    words = [bytes(decode([token])).decode("latin-1").translate(_CHARACTER_OF) for token in range(NUM_ORDINARY)]
    return _write(folder, words, [harmony().decode([token]) for token in range(NUM_ORDINARY, NUM_TOKENS)])


def write_small_tokenizer(folder, size):
    """Has the bytes, the words of headers, fillers, and the markers last."""
    words = [*sorted(BYTE_OF), "analysis", "commentary", "final", "assistant", "json", "Ġto", "=functions"]
    words += [f"Ġ{token:x}" for token in range(len(words), size - len(MARKERS))]
    return _write(folder, words, MARKERS)


def _write(folder, words, specials):
    ranks = {word: rank for rank, word in enumerate(words)}
    halves = ((word[:at], word[at:]) for word in words for at in range(1, len(word)))
    merges = [pair for pair in halves if pair[0] in ranks and pair[1] in ranks]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": REGEX}, "behavior": "Isolated", "invert": False}
    options = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    stored = {
        "added_tokens": [{"id": token, "content": text} | options for token, text in enumerate(specials, len(words))],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
    }
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|return|>"}))
    return folder
