import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st

from monoserve.core.errors import InvalidRequest, StartupError
from monoserve.core.outputs import Delta
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.core.settings import TextSettings
from monoserve.text.chat_template import ChatTemplate
from monoserve.text.generation_config import GenerationConfig
from monoserve.text.tokenizer import Tokenizer
from monoserve.text.transcript import Detokenizer, StopScanner, Transcript, decode_prompt
from tests.checkpoints import SMOLLM, edit_json, write_sentencepiece


@pytest.fixture(scope="module")
def smollm_folder():
    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json"]))


@pytest.fixture(scope="module")
def byte_level(smollm_folder):
    return Tokenizer(smollm_folder)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, byte_level, tmp_path_factory):
    if request.param == "byte-level":
        return byte_level
    return Tokenizer(write_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))


@given(st.lists(st.sampled_from([*"ab c\né世😀\ufffd\x04", "<s>", "<|im_end|>"]), min_size=1).map("".join))
def test_a_prompts_pieces_join_to_it(tokenizer, text):
    tokens, pieces = tokenizer.encode(text + "a", True), tokenizer.split(text + "a", True)
    assert ("".join(pieces), len(pieces)) == (text + "a", len(tokens))
    assert "".join(decode_prompt(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_each_piece_is_its_own_tokens(tokenizer):
    pieces = tokenizer.split("a b🦜 a", True)
    assert [piece for piece in pieces if piece] == ["a", " b", "🦜", " a"]
    assert pieces[-3:] == ["", "🦜", " a"]
    assert decode_prompt(tokenizer, tokenizer.encode("a b", False)) == ["a", " b"]


@given(st.lists(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=4)))
def test_any_tokens_decode_as_the_library_decodes_them(byte_level, runs):
    detokenizer = Detokenizer(byte_level, skip_special_tokens=False)
    shares = [share for run in runs for share in detokenizer.add(run)]
    assert "".join(shares) + detokenizer.finish() == byte_level.decode([token for run in runs for token in run])


def test_a_character_comes_once_and_whole(tokenizer):
    tokens = tokenizer.encode("a🦜 b", add_special_tokens=False)
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=True)
    pieces = detokenizer.add(tokens[1:])
    assert "" in pieces
    assert [piece for piece in pieces if piece] == ["🦜", " b"]
    assert b"".join(map(tokenizer.token_bytes, tokens[1:])) == "🦜 b".encode()
    assert (detokenizer.add(tokens[1:2]), detokenizer.finish()) == ([""], "\ufffd")


def test_all_bytes_are_those_found_one_by_one(smollm_folder, tmp_path):
    for folder, size in ((smollm_folder, 49200), (write_sentencepiece(tmp_path), 1000)):
        assert Tokenizer(folder).all_bytes(size) == list(map(Tokenizer(folder).token_bytes, range(size)))


def test_an_id_beyond_the_tokenizer_has_no_text(tokenizer):
    assert tokenizer.token_bytes(60000) == b""
    assert tokenizer.token_texts([60000]) == [""]


def test_stored_truncation_is_ignored(editable):
    stored = tokenizers.Tokenizer.from_file(str(editable / "tokenizer.json"))
    stored.enable_truncation(2)
    stored.save(str(editable / "tokenizer.json"))
    assert len(Tokenizer(editable).encode("abcdef", True)) == 6


def test_tokens_that_only_the_config_has_are_read_as_in_transformers(editable):
    added = {
        "401": {"content": "<x>", "special": True, "rstrip": True},
        "400": {"content": "<think>", "special": False},
    }
    edit_json(editable / "tokenizer_config.json", added_tokens_decoder=added, bos_token="q")
    ours, theirs = Tokenizer(editable), transformers.AutoTokenizer.from_pretrained(editable)
    tokens = ours.encode("qa<think> b<x> c", True)
    assert tokens == theirs.encode("qa<think> b<x> c")
    assert "".join(Detokenizer(ours, True).add(tokens)) == theirs.decode(tokens, skip_special_tokens=True)
    edit_json(editable / "tokenizer_config.json", added_tokens_decoder={"400": "<x>"})
    with pytest.raises(StartupError, match="added_tokens_decoder"):
        Tokenizer(editable)


def test_a_text_that_makes_the_library_panic_is_refused(editable):
    """Qwen's and Llama's patterns give up in the same way, but only at ten million spaces."""
    stored = tokenizers.Tokenizer.from_file(str(editable / "tokenizer.json"))
    stored.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"(a|aa)+(?!\S)"), "isolated")
    stored.save(str(editable / "tokenizer.json"))
    tokenizer = Tokenizer(editable)
    with pytest.raises(InvalidRequest, match="tokenizer cannot"):
        tokenizer.encode("a" * 60 + "b", True)
    assert len(tokenizer.encode("aab", True)) == 3


def up_to_stop(text, stops, include):
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ended, key=len)
            return text[: end if include else end - len(stop)], stop
    return text, None


STOPS = st.lists(st.text("ab ", min_size=1, max_size=5), min_size=1, max_size=3)


@given(st.lists(st.text("ab ", max_size=4)), STOPS, st.booleans())
def test_stops_do_not_depend_on_the_pieces_and_hold_back_the_least(pieces, stops, include):
    scanner, shown, seen, stop = StopScanner(stops, include), "", "", None
    for piece in pieces:
        text, stop = scanner.add(piece)
        shown, seen = shown + text, seen + piece
        if stop:
            break
        could_begin = [i for i in range(len(seen) + 1) if any(s.startswith(seen[i:]) for s in stops)]
        assert shown == seen[: could_begin[0]]
    assert (shown + scanner.finish(), stop) == up_to_stop("".join(pieces), stops, include)


@given(st.text("ab 🦜", min_size=1), STOPS, st.booleans(), st.data())
def test_segments_join_to_the_plain_reply(byte_level, text, stops, include, data):
    tokens = byte_level.encode(text, False)
    request = Request([1], SamplingParams(stop=tuple(stops), include_stop_str_in_output=include), len(tokens))
    transcript, segments = Transcript(byte_level, request), []
    while not transcript.finish_reason:
        count = data.draw(st.integers(1, 3))
        transcript.add(Delta(tuple(tokens[:count]), finish_reason=None if tokens[count:] else "length"))
        tokens = tokens[count:]
        if transcript.finish_reason or data.draw(st.booleans()):
            segments.append(transcript.take())
    joined, runs = "".join(s.text for s in segments), [run for s in segments for run in s.split(2)]
    taken = [pair for run in runs for pair in zip(run.shares, run.offsets(), strict=True)]
    assert (joined, segments[-1].stop_reason) == up_to_stop(text, stops, include)
    assert "".join(share for share, _ in taken) == joined
    assert all(joined[offset:].startswith(share) for share, offset in taken)
    assert len(taken) == transcript.num_tokens


def test_a_stop_string_waits_for_min_tokens(byte_level):
    tokens = byte_level.encode("one. two. three.", False)
    transcript = Transcript(byte_level, Request([1], SamplingParams(stop=(".",), min_tokens=2), 16))
    transcript.add(Delta(tuple(tokens)))
    assert (transcript.take().text, transcript.num_tokens) == ("one. two", 4)


MESSAGES = [{"role": "user", "content": "<é> & 1"}, {"role": "assistant", "content": "2"}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if loop.index > 5 %}{% break %}{% endif %}
    {%- generation -%} {{ message | tojson }} {%- endgeneration %}
    {{ message | tojson(true, 1) }}
    {% if tools is not none or documents %}tools{% endif %}{{ strftime_now("%Y") }}{{ mood }}
{% endfor %}
"""


@pytest.mark.parametrize("source", [None, TEMPLATE])
def test_templates_render_as_in_transformers(smollm_folder, byte_level, source):
    settings = TextSettings(chat_template=source, default_chat_template_kwargs={"mood": "calm"})
    ours = ChatTemplate(smollm_folder, byte_level.named_tokens, settings).render(MESSAGES, True, {})
    assert ours == transformers.AutoTokenizer.from_pretrained(smollm_folder).apply_chat_template(
        MESSAGES, chat_template=source, add_generation_prompt=True, tokenize=False, mood="calm"
    )


def test_where_a_template_comes_from(editable):
    def render(**settings):
        return ChatTemplate(editable, {}, TextSettings(**settings)).render(MESSAGES, True, {})

    edit_json(editable / "tokenizer_config.json", chat_template=...)
    with pytest.raises(InvalidRequest, match="--chat-template"):
        render()
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    edit_json(editable / "tokenizer_config.json", chat_template=named)
    assert render() == "listed"
    (editable / "chat_template.jinja").write_text("beside")
    assert render() == "beside"
    (editable / "mine").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    assert render(chat_template=str(editable / "mine")) == "a\nb"
    with pytest.raises(StartupError, match=r"cannot read typo\.jinja"):
        render(chat_template="typo.jinja")
    with pytest.raises(StartupError, match="line 2"):
        render(chat_template="\n{% if %}")
    with pytest.raises(InvalidRequest, match="must alternate"):
        render(chat_template="{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InvalidRequest, match="unsafe"):
        render(chat_template="{{ messages.clear() }}")


def test_a_template_for_tools_is_found_where_transformers_saves_it(editable):
    theirs = transformers.AutoTokenizer.from_pretrained(editable)
    theirs.chat_template = {"default": "plain", "tool_use": "{{ tools[0].function.name }}"}
    theirs.save_pretrained(editable)
    template, tools = ChatTemplate(editable, {}, TextSettings()), [{"function": {"name": "look"}}]
    assert [template.render(MESSAGES, True, given) for given in ({}, {"tools": tools})] == ["plain", "look"]


def test_sampling_defaults(tmp_path):
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "top_k": 20, "max_new_tokens": 50})
    )

    def params(given, **settings):
        made = GenerationConfig(tmp_path, TextSettings(**settings), 400).sampling_params(given, 16, 100)
        return made.temperature, made.top_k, made.max_tokens

    assert params({}) == (0.6, 20, 50)
    assert params({"temperature": 0, "max_tokens": 99}) == (0, 20, 99)
    assert params({}, generation_config="vllm") == (1, 0, 16)
    assert params({"max_tokens": 99}, generation_config=str(tmp_path)) == (0.6, 20, 50)
    assert params({"max_tokens": 99}, override_generation_config={"top_k": 3, "max_new_tokens": 7}) == (0.6, 3, 7)
    assert params({}, override_generation_config={"max_new_tokens": 2048}) == (0.6, 20, 100)
    with pytest.raises(StartupError, match="no key temprature"):
        params({}, override_generation_config={"temprature": 0})
    with pytest.raises(StartupError, match="top_p"):
        params({}, override_generation_config={"top_p": 3})
