"""A long text, encoded in pieces, has the tokens and spans that the library gives for the whole, at a bounded cost."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from monoserve.core.errors import Abandoned, InvalidRequest
from monoserve.core.memory_budget import Claim, MemoryBudget
from monoserve.text import encoder, tokenizer, vocabulary
from monoserve.text.encoder import PromptLimits
from monoserve.text.vocabulary import Vocabulary
from tests.checkpoints import write_sentencepiece, write_tokenizer

SPECIAL = ["<s>", "</s>", "<|end of turn|>"]
ATOMS = [*"ab1_.,/'\n\t 日。😀", *SPECIAL, " the", "'s", "e\u0301", "\r\n", "12345", "9" * 301, " " * 300, "a" * 299]
WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = {
    "bytes": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "words": (
        normalizers.NFC(),
        pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        ),
    ),
    "sentencepiece": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "metaspace": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
}


def text(seed):
    return "".join(random.Random(seed).choices(ATOMS, [len(atom) ** -0.7 for atom in ATOMS], k=12_000))


def template(form):
    return processors.TemplateProcessing(form, special_tokens=[("<s>", 0), ("</s>", 1)])


def trained(kind):
    whole = Tokenizer(models.BPE())
    whole.normalizer, whole.pre_tokenizer = KINDS[kind]
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=SPECIAL, max_token_length=16, show_progress=False)
    whole.train_from_iterator([text(0)], trainer)
    return whole


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(encoder, "_PIECE", 600)
    monkeypatch.setattr(encoder, "_SEARCH", 300)


def assert_same(whole, *samples):
    piecewise = encoder.Encoder(whole, Vocabulary(whole))
    for sample, added in samples:
        expected = whole.encode(sample, add_special_tokens=added)
        assert piecewise.tokens(sample, added) == expected.ids
        assert piecewise.spans(sample, added) == expected.offsets


def count_pieces(whole):
    piecewise = encoder.Encoder(whole, Vocabulary(whole))
    return len(list(piecewise._pieces(text(1), None, PromptLimits(), with_spans=False)))


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_change_nothing(kind):
    whole = trained(kind)
    whole.post_processor = template("<s> $A </s>")
    assert_same(whole, (text(1), True), (text(2), False), ("9" * 5000, True), ("", True))
    assert count_pieces(whole) > 10


@pytest.mark.parametrize(
    ("processor", "is_cut"),
    [
        (template("<s> $A </s>"), True),
        (processors.RobertaProcessing(("</s>", 1), ("<s>", 0)), True),
        (template("<s> $A </s> $A"), False),
    ],
)
def test_what_a_chain_of_processors_adds(processor, is_cut):
    whole = trained("bytes")
    whole.post_processor = processors.Sequence([processor, processors.ByteLevel(trim_offsets=False)])
    assert_same(whole, ("b the", True), ("", True), (text(1), True))
    assert (count_pieces(whole) > 1) == is_cut


def test_a_long_added_token_is_not_split():
    whole, long = trained("bytes"), "the a b. " * 80
    whole.add_tokens([long])
    assert_same(whole, ("b " * 150 + long + " a" * 500, True))


class Meter(Claim):
    """Notes how much is borrowed, which is in proportion to the text that the library is given."""

    def __init__(self, limit=2**28, leaves_after=None):
        super().__init__(MemoryBudget(limit))
        self.num_bytes_encoded, self._leaves_after = 0, leaves_after

    def borrow(self, num_bytes, field=None):
        self.is_abandoned = self._leaves_after is not None and self.num_bytes_encoded > self._leaves_after
        self.num_bytes_encoded += num_bytes // encoder._WORK_BYTES
        return super().borrow(num_bytes, field)


def ours(whole, folder):
    whole.save(str(folder / "tokenizer.json"))
    return tokenizer.Tokenizer(folder)


@pytest.fixture(params=["bytes", "sentencepiece"])
def small(request, tmp_path):
    write_tokenizer(tmp_path, 300) if request.param == "bytes" else write_sentencepiece(tmp_path)
    return tokenizer.Tokenizer(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_either_end_is_a_slice_of_the_whole(kind, tmp_path):
    whole = trained(kind)
    whole.post_processor = template("<s> $A </s>")
    made, sample = ours(whole, tmp_path), text(3)[:9000]
    for function in (made.encode, made.split):
        everything = function(sample, True)
        for count in (0, 1, 2, 300, len(everything) - 1, len(everything), len(everything) + 1):
            assert function(sample, True, PromptLimits(count, "first")) == everything[:count]
            assert function(sample, True, PromptLimits(count, "last")) == everything[max(len(everything) - count, 0) :]


def test_the_last_tokens_may_depend_on_the_first_character(tmp_path):
    vocab, merges = {"a": 0, " ": 1, " a": 2, " a a": 3}, [(" ", "a"), (" a", " a")]
    made = ours(Tokenizer(models.BPE(vocab, merges)), tmp_path)
    assert [made.encode(" a" * count, False, PromptLimits(1, "last")) for count in (3000, 3001)] == [[3], [2]]


@pytest.mark.parametrize("keep", ["first", "last"])
def test_little_more_than_the_kept_end_is_tokenised(small, keep):
    claim, words = Meter(), "a b ab " * 100_000
    expected = small.encode(words[:700], True)[:50] if keep == "first" else small.encode(words[-700:], True)[-50:]
    assert small.encode(words, True, PromptLimits(50, keep, claim)) == expected
    assert claim.num_bytes_encoded < 5000


@pytest.mark.parametrize("unit", ["1", "a", " ", "日", "a b "])
def test_a_text_that_cannot_fit_is_refused_untokenised(small, unit):
    claim = Meter()
    with pytest.raises(InvalidRequest, match=r"^This model's maximum context length is 131072 tokens") as refusal:
        small.encode(unit * 2**22, True, PromptLimits(2**17, claim=claim, field="input"))
    assert (refusal.value.field, claim.num_bytes_encoded) == ("input", 0)


def test_tokenising_stops_at_the_first_piece_too_many(small):
    claim = Meter()
    with pytest.raises(InvalidRequest, match="maximum context length is 100 tokens"):
        small.encode("a b " * 10_000, True, PromptLimits(100, claim=claim))
    assert claim.num_bytes_encoded < 5000


def test_a_text_that_cannot_be_cut_is_refused_by_the_budget(small):
    claim = Meter()
    with pytest.raises(InvalidRequest, match="memory budget"):
        small.encode("1" * 2**20, True, PromptLimits(claim=claim))
    assert claim.size == 0
    tokens = small.encode("a b " * 1000, True, PromptLimits(claim=claim))
    assert claim.size >= 8 * len(tokens)


def test_tokenising_stops_when_the_client_leaves(small):
    claim = Meter(leaves_after=3000)
    with pytest.raises(Abandoned):
        small.encode("a b " * 10_000, True, PromptLimits(claim=claim))
    assert claim.num_bytes_encoded < 5000


def bytes_with(normalizer=None, added=(), without=""):
    alphabet = [character for character in pre_tokenizers.ByteLevel.alphabet() if character not in without]
    whole = Tokenizer(models.BPE({character: token for token, character in enumerate(sorted(alphabet))}, []))
    whole.normalizer, whole.pre_tokenizer = normalizer, pre_tokenizers.ByteLevel(add_prefix_space=False)
    whole.add_tokens(list(added))
    return whole


@pytest.mark.parametrize(
    ("whole", "sample"),
    [
        (bytes_with(), "a日 " * 900),
        (bytes_with(without="x"), "x" * 3000 + "a"),
        (bytes_with(normalizers.Strip()), " " * 3000 + "a"),
        (bytes_with(normalizers.Replace(Regex("x+"), "x")), "x" * 3000),
        (bytes_with(normalizers.NFC()), "\u1100\u1161\u11a8" * 1000),
        (bytes_with(added=[AddedToken("<x>", rstrip=True)]), "<x>" + " \u3000\n" * 1000),
        (bytes_with(added=["<a long one>"]), "<a long one>" * 300),
        (Tokenizer(models.BPE({"?": 0, "a": 1}, [], unk_token="?", fuse_unk=True)), "x日 " * 1000),
        (Tokenizer(models.WordLevel({"?": 0, "a": 1}, unk_token="?")), "a" * 3000),
        *((kind, text(4)[:9000]) for kind in KINDS),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_text_that_fits_is_never_refused(whole, sample, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK", 700)
    monkeypatch.setattr(tokenizer, "CHUNK", 700)
    monkeypatch.setattr(tokenizer, "_PLAUSIBLE_WIDTH", 0)
    whole = trained(whole) if isinstance(whole, str) else whole
    expected = whole.encode(sample).ids
    assert ours(whole, tmp_path).encode(sample, True, PromptLimits(len(expected))) == expected
