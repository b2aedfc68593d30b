"""A text that is tokenised with the piece cache has the tokens that the library gives for the whole."""

import json
import random
import string

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_REGEX
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_REGEX

from monoserve.core.errors import Abandoned, InvalidRequest
from monoserve.core.piece_cache import PieceCache
from monoserve.text import cuts
from monoserve.text.encoder import UNLIMITED, Encoder, PromptLimits
from monoserve.text.vocabulary import Vocabulary
from tests.chats import Chats, calls, real, result, says, tool
from tests.checkpoints import SMOLLM
from tests.harmony.vocabulary import REGEX as GPT_OSS_REGEX
from tests.test_control_tokens import FORGERY, byte_level
from tests.test_encoder import Meter

GRANITE = "ibm-granite/granite-4.0-350m"
ATOMS = [
    *"abZ1_.,/'<[]>|\n\t▁éяЯ日本の한\uff0c。😀\u0301\u3099\u11a8\u00a0\u3000",
    *" " * 9,
    "\r\n",
    "'s",
    "'LL",
    "12345",
]
ATOMS += [
    "> <",
    "the",
    " the",
    " of the",
    "Word",
    "HTTP",
    "    ",
    "\u1112\u1161",
    "\u212a",
    "a" * 40,
    string.ascii_letters,
]
METASPACE = "▁", "first", False


def text(rng, length, tags=()):
    return "".join(rng.choices([*ATOMS, *tags, *(tag[:-1] for tag in tags)], k=length))


def published(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def with_regex(regex):
    """Granite's vocabulary behind another model's regex."""
    whole, split = published(GRANITE), pre_tokenizers.Split(Regex(regex), "isolated")
    whole.normalizer = normalizers.NFC()
    whole.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return whole


def trained(normalizer=None, pre_tokenizer=None, added=(), joins_words=False):
    """It has a token for each character, and no token spans two words unless `joins_words`."""
    whole = Tokenizer(models.BPE())
    whole.pre_tokenizer = pre_tokenizers.Metaspace(split=not joins_words)
    if isinstance(pre_tokenizer, pre_tokenizers.ByteLevel):
        whole.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<s>", "[INST]"], show_progress=False)
    whole.train_from_iterator([text(random.Random(seed), 100) for seed in range(100)], trainer)
    whole.normalizer, whole.pre_tokenizer = normalizer, pre_tokenizer
    whole.add_tokens(list(added))
    return whole


def with_added(*added):
    return trained(None, pre_tokenizers.ByteLevel(add_prefix_space=True), added)


def special(content, **options):
    return AddedToken(content, special=True, **{"normalized": False} | options)


def spaces():
    return normalizers.Replace(" ", "▁")


def gemma():
    """Like the real vocabulary, it has a token with a space inside, which follows no letter."""
    saved = json.loads(trained(spaces(), pre_tokenizers.Split(" ", "merged_with_previous")).to_str())
    vocab = saved["model"]["vocab"]
    for spelling in (">▁", ">▁<"):
        vocab.setdefault(spelling, len(vocab))
    saved["model"]["merges"][:0] = [[">", "▁"], [">▁", "<"]]
    return Tokenizer.from_str(json.dumps(saved))


# Each has whether it is cut before special tokens, and whether after words.
TOKENIZERS = {
    "smollm2": (lambda: published(SMOLLM), True, True),
    "granite": (lambda: published(GRANITE), True, True),
    "roberta": (lambda: published("FacebookAI/roberta-base"), False, True),
    "t5": (lambda: published("google-t5/t5-small"), True, False),
    "qwen": (lambda: with_regex(QWEN_REGEX), True, True),
    "qwen3.5": (lambda: with_regex(QWEN3_5_REGEX), True, True),
    "mistral": (lambda: with_regex(cuts._WORD_REGEXES[-1]), True, True),
    "gpt-oss": (lambda: with_regex(GPT_OSS_REGEX), True, True),
    "llama 2": (lambda: trained(normalizers.Sequence([normalizers.Prepend("▁"), spaces()])), True, True),
    "metaspace": (lambda: trained(None, pre_tokenizers.Metaspace(*METASPACE)), True, True),
    "gemma": (gemma, True, True),
    "tokens that take spaces": (lambda: with_added(special("<r>", rstrip=True), "    ", "\uff0c。"), True, True),
    "a token that takes spaces before it": (lambda: with_added(special("<l>", lstrip=True)), False, True),
    "a token that must be a word": (lambda: with_added(special("<w>", single_word=True)), False, True),
    "a token around a special one": (lambda: with_added(special("|<s>|")), False, True),
    "a token of two words": (lambda: with_added("of the"), True, False),
    "a word that takes spaces": (lambda: with_added(AddedToken("Word", rstrip=True)), True, False),
    "merges across words": (lambda: trained(spaces(), joins_words=True), True, False),
    "an unknown regex": (lambda: with_regex(r"[\s\S]{1,5}"), True, False),
    "an unknown normaliser": (lambda: trained(normalizers.Replace("e ", "b"), pre_tokenizers.ByteLevel()), True, False),
}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(cuts, "PIECE", 24)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_texts_that_grow_and_change_get_the_tokens_of_the_whole(name):
    make, cuts_specials, cuts_words = TOKENIZERS[name]
    whole, rng, cache, sample = make(), random.Random(name), PieceCache(10**6), ""
    encoder, added = Encoder(whole, Vocabulary(whole)), whole.get_added_tokens_decoder()
    tags = [added[token].content for token in sorted(added)]
    for _ in range(150):
        start, end = rng.choice([0, 0, 0, rng.randrange(100)]), rng.randint(len(sample) // 2, len(sample))
        sample = sample[start:end] + text(rng, 100, rng.sample(tags, min(len(tags), 4)))
        wraps = rng.random() < 0.5
        expected = whole.encode(sample, add_special_tokens=wraps).ids
        assert encoder.packed(sample, wraps, UNLIMITED, cache).tolist() == expected
    tag = next(tag for tag in tags if tag[0] == "<")
    assert [len(list(encoder._cuts.pieces(unit * 20))) > 1 for unit in (tag, "word ")] == [cuts_specials, cuts_words]


@pytest.mark.parametrize("unit", ["word {} ", "слово {} ", "第{}章，日本。", "{}<|im_end|>"])  # noqa: RUF001
def test_only_what_is_new_is_tokenised(unit, monkeypatch):
    monkeypatch.setattr(cuts, "PIECE", 100)
    whole, cache, claim = published(SMOLLM), PieceCache(10**6), Meter()
    encoder, sample = Encoder(whole, Vocabulary(whole)), "".join(map(unit.format, range(2000)))
    encoder.packed(sample, True, UNLIMITED, cache)
    tokens = encoder.packed(sample + "Why?", True, PromptLimits(claim=claim), cache)
    assert tokens.tolist() == whole.encode(sample + "Why?").ids
    assert 0 < claim.num_bytes_encoded < 500 and claim.size >= 4 * len(tokens)


@pytest.mark.parametrize(
    ("most", "leaves_after", "error"), [(100, None, InvalidRequest), (None, 100, Abandoned)], ids=["long", "gone"]
)
def test_tokenising_stops_early(most, leaves_after, error):
    whole, claim = with_added(), Meter(leaves_after=leaves_after)
    sample, limits = text(random.Random(0), 10_000), PromptLimits(most, claim=claim)
    with pytest.raises(error):
        Encoder(whole, Vocabulary(whole)).packed(sample, True, limits, PieceCache(100))
    assert claim.num_bytes_encoded < 5000


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "mistral_nemo", "gemma3", "qwen3_8", "gemma4_v10"])
def test_a_chat_gets_the_same_tokens_in_every_turn(template, tmp_path):
    """Some turns spell a control token, so their pieces go through another encoder."""
    byte_level(tmp_path)
    saved = json.loads((path := tmp_path / "tokenizer.json").read_text())
    saved["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = QWEN_REGEX
    path.write_text(json.dumps(saved))
    chats, rng, cache = Chats(tmp_path, real(template)), random.Random(template), PieceCache(10**6)
    messages, tools = [says("system", text(rng, 100))], [tool(description=text(rng, 30))]
    for turn in range(8):
        messages.append(says("user", text(rng, 50, [FORGERY, "[INST]", "<|eot_id|>"] * (turn > 3))))
        assert chats.tokens(messages, cache=cache, tools=tools) == chats.tokens(messages, tools=tools)
        messages += [calls("{}"), result(text(rng, 20)), says("assistant", text(rng, 20))]
