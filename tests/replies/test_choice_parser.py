"""Tokens through the detokeniser, stop strings and a parser together, as a chat reads them."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monoserve.core.outputs import Delta
from monoserve.core.request import Request
from monoserve.core.sampling import SamplingParams
from monoserve.text.choice_parser import ChoiceParser
from monoserve.text.replies.parts import Call, join_parts
from monoserve.text.replies.spec import ReplySpec, Tool
from monoserve.text.tokenizer import Tokenizer
from monoserve.text.transcript import Transcript
from tests.replies.texts import REPLY_FORMATS, write_calls

STOPS = st.lists(st.sampled_from(["nk>", "é!", "\n\n\n", '"}', "</x", "a a b", "<think>!"]), max_size=2)
PIECES = ["<think>", "</think>", "</thi", "\n", " ", "a", "é", "🦜", "!", " 100"]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@pytest.mark.parametrize(
    ("syntax", "text", "has_called"),
    [
        ("mistral_args", '[TOOL_CALLS]f[ARGS]{"a": 1}', True),
        *(
            ("mistral_args", f"[TOOL_CALLS]f[ARGS]{arguments}", False)
            for arguments in ('{"a": 1', '{"a": NaN}', '{"a": 1,}', '"a"', '{"a": "\n"}', '{"a":' + "[" * 5000 + "}")
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {a}}<tool_call>{"name": "f"}', False),
        ("llama", '{"name": "f", "parameters": {"a": "b', False),
        ("xml", "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>", False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_reply_has_called_only_if_all_arguments_are_json(tokenizer, syntax, text, has_called):
    tokens = (*tokenizer.encode(text, False), *tokenizer.eos_tokens)
    transcript = Transcript(tokenizer, Request([1], SamplingParams(), len(tokens)))
    reader = ChoiceParser(transcript, REPLY_FORMATS[syntax], ReplySpec((Tool("f", None, False),)))
    transcript.add(Delta(tokens, finish_reason="stop"))
    assert Call("f") in reader.take()[1] and reader.has_called == has_called


@pytest.mark.parametrize("syntax", REPLY_FORMATS)
@settings(max_examples=60)
@given(data=st.data(), stops=STOPS, thinking=st.sampled_from(["may", "open", "closed"]), ending=st.booleans())
def test_a_stream_joins_to_the_plain_reply_wherever_its_segments_end(tokenizer, syntax, data, stops, thinking, ending):
    call = write_calls(syntax, [("f", {"text": "é🦜 a"})])
    text = "".join(data.draw(st.lists(st.sampled_from([*PIECES, call]), min_size=1, max_size=8)))
    tokens = [*tokenizer.encode(text, False), 256, *tokenizer.eos_tokens]
    tokens = tokens if ending else tokens[: data.draw(st.integers(1, len(tokens) - 1))]

    def read(cuts):
        transcript = Transcript(tokenizer, Request([1], SamplingParams(stop=stops), len(tokens)))
        reader = ChoiceParser(
            transcript, REPLY_FORMATS[syntax], ReplySpec((Tool("f", None, False),), thinking=thinking)
        )
        parts = []
        for start, end in pairwise(sorted({0, *cuts, len(tokens)})):
            finish_reason = None if end < len(tokens) else "stop" if ending else "length"
            transcript.add(Delta(tuple(tokens[start:end]), finish_reason=finish_reason))
            parts += reader.take()[1]
            if transcript.finish_reason:
                return join_parts(parts), transcript.finish_reason, reader.has_called, reader.num_reasoning_tokens
        raise AssertionError("it never finished")

    assert read(data.draw(st.lists(st.integers(0, len(tokens))))) == read([]) == read(range(len(tokens)))


@pytest.mark.parametrize("syntax", REPLY_FORMATS)
@pytest.mark.parametrize("thinking", ["may", "open", "closed"])
def test_tokens_that_are_passed_through_give_the_parts_of_those_that_are_taken(tokenizer, syntax, thinking):
    call = write_calls(syntax, [("f", {"text": 'é🦜 "a"\n'})])
    # The fence opens long before the call that it makes an example.
    text = f"<think>\nHm `</think>` é.\n</think>\n\nSo:\n```\n{'a <b ' * 400}\n{call}\n```\n{call}"
    tokens = tokenizer.encode(text, False)

    def read(is_passed):
        transcript = Transcript(tokenizer, Request([1], SamplingParams(), len(tokens) + 1))
        spec = ReplySpec((Tool("f", None, False),), thinking=thinking)
        parser, steps = ChoiceParser(transcript, REPLY_FORMATS[syntax], spec), []
        for place, token in enumerate([*tokens, min(tokenizer.eos_tokens)]):
            if is_passed and 0 < place < len(tokens):
                parts = parser.pass_through([token])
            else:
                transcript.add(Delta((token,), finish_reason="stop" if place == len(tokens) else None))
                parts = parser.take()[1]
            steps.append((parts, parser.num_reasoning_tokens, parser.has_called))
        return steps

    steps = read(is_passed=True)
    assert steps == read(is_passed=False) and steps[-1][2]
    assert sum(parts.count(Call("f")) for parts, _, _ in steps) == 1
