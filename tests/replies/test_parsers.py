import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monoserve.text.replies.parts import Arguments, Call, Content, Reasoning, join_parts
from monoserve.text.replies.spec import ReplySpec, Tool
from tests.replies.texts import REPLY_FORMATS, parse, read, text_of, write_calls

SCHEMA = {
    "type": "object",
    "properties": {
        "s": {"type": "string"},
        "n": {"$ref": "#/$defs/count"},
        "b": {"type": "boolean"},
        "o": {"anyOf": [{"type": "object"}, {"type": "null"}]},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "mixed": {"type": ["string", "integer"]},
        "any": {},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"count": {"type": "integer"}},
}
SPEC = ReplySpec((Tool("f", SCHEMA, False), Tool("g", None, False)))
MARKERS = sorted({marker for reply_format in REPLY_FORMATS.values() for marker in reply_format.markers})
SIGNS = [*'{}[]<>",:;\\ \n', "é", "😀", "word"]
FRAGMENTS = [
    *MARKERS,
    *SIGNS,
    *(
        '{"name": "f"',
        '"name":',
        '"g"',
        ', "arguments": ',
        '"parameters":',
        '{"s": "',
        "null",
        "12",
        "\\ud83d",
        "\\u00e9",
    ),
    *("<function=f>", "<parameter=s>", "<parameter=n>\n", "</parameter>", "</function>", "<tool", "</th", "[TOOL", "f"),
]


def texts(pieces, size=8):
    return st.lists(st.sampled_from(pieces), max_size=size).map("".join)


cuts = st.lists(st.integers(0, 300), max_size=12)
strings = texts([*MARKERS, *SIGNS, "x</parameter>x"])
nested = st.dictionaries(strings, texts(FRAGMENTS) | st.lists(st.floats(-9, 9), max_size=2), max_size=2)
arguments = st.fixed_dictionaries({}, optional={"s": strings, "n": st.integers(), "b": st.booleans(), "o": nested})
calls = st.lists(st.tuples(st.just("f"), arguments) | st.just(("g", {})), min_size=1, max_size=3)
words = texts(["word", " ", "\n", "<", "[", "<tool", "é"]).map(str.strip)
every_syntax = pytest.mark.parametrize("syntax", REPLY_FORMATS)


@every_syntax
@settings(max_examples=40)
@given(st.sampled_from(["may", "open", "closed"]), words, words, calls, st.booleans(), cuts)
def test_a_well_formed_reply_is_read_back(syntax, thinking, thought, prose, calls, parallel, cuts):
    block = {"may": f"<think>\n{thought}\n</think>\n\n", "open": f"{thought}\n</think>\n\n", "closed": ""}[thinking]
    text = f"{block}{prose}\n{write_calls(syntax, calls)}\n"
    spec = replace(SPEC, thinking=thinking, parallel=parallel)
    assert read(syntax, spec, text, cuts) == (thought if block else "", prose, calls if parallel else calls[:1])


@every_syntax
@settings(max_examples=60)
@given(st.sampled_from(["may", "open", "closed"]), texts(FRAGMENTS, 14), st.integers(0, 150), st.integers(0, 9), cuts)
def test_cuts_do_not_matter_in_a_damaged_reply(syntax, thinking, junk, at, gone, cuts):
    whole = "</think>" * (thinking == "open") + write_calls(syntax, [("f", {"s": "a\nb", "n": 1}), ("g", {})])
    spec = replace(SPEC, thinking=thinking)
    for text in (junk, whole[:at] + junk, whole[:at] + junk + whole[at + gone :]):
        parts = parse(syntax, spec, text)
        assert parse(syntax, spec, text, cuts) == parts == parse(syntax, spec, text, range(len(text)))
        kinds = [type(part) for part in parts]
        assert Arguments not in kinds or Call in kinds[: kinds.index(Arguments)]
        if Call not in kinds and "think>" not in text and thinking != "open":
            assert text_of(parts, Content) == text


@every_syntax
def test_nothing_is_lost_wherever_the_text_ends(syntax):
    whole = "Well.\n" + write_calls(syntax, [("f", {"s": "QQQQ", "n": 777, "o": {"Q": 7}})])
    full = text_of(parse(syntax, SPEC, whole), Arguments)
    for end in range(len(whole)):
        parts = parse(syntax, SPEC, whole[:end])
        if Call("f") not in parts:
            assert text_of(parts, Content) == whole[:end]
        said = text_of(parts, Content) + text_of(parts, Arguments)
        assert [said.count(sign) for sign in "Q7"] == [whole[:end].count(sign) for sign in "Q7"]
        assert full.startswith(re.split(r"\n|\\n|<", text_of(parts, Arguments))[0])  # but for a cut closing tag


@every_syntax
def test_arguments_stream_as_they_come(syntax):
    head, tail = write_calls(syntax, [("f", {"s": "@"})]).split("@")
    parser = REPLY_FORMATS[syntax].parser(SPEC)
    assert parser.add(head) == [Call("f"), Arguments('{"s": "')]
    assert parser.add("a long") == [Arguments("a long")]
    # In XML, only the end of the reply shows that the closing tags were not part of the string.
    assert (parser.add(tail), parser.finish())[syntax == "xml"] == [Arguments('"}')]


def test_only_what_may_frame_or_begin_a_marker_is_held_back():
    parser = REPLY_FORMATS["hermes"].parser(replace(SPEC, thinking="may"))
    assert (parser.add("<thi"), parser.is_reasoning) == ([], False)
    assert (parser.add("nk>\na < b\n</"), parser.is_reasoning) == ([Reasoning("a < b")], True)
    assert parser.add("p>") == [Reasoning("\n</p>")]
    assert (parser.add("</think>\n\nSo <to"), parser.is_reasoning) == ([Content("So")], False)
    assert parser.add("p") == [Content(" <top")]
    assert REPLY_FORMATS["llama"].parser(SPEC).add('{"answer": "lo') == [Content('{"answer": "lo')]


@given(st.lists(texts(FRAGMENTS, 3), max_size=4))
@settings(max_examples=20)
def test_without_tools_and_thinking_text_passes_untouched(pieces):
    parser = REPLY_FORMATS["hermes"].parser(ReplySpec())
    assert [parser.add(piece) for piece in pieces] == [[Content(piece)] if piece else [] for piece in pieces]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        ("may", "<think>\n\n</think>\n\nHi", "", "Hi"),
        ("may", "\n<think>a\n\nb </think> Hi\n", "a\n\nb", "Hi\n"),
        ("may", " Hi <think>a</think>", "", " Hi <think>a</think>"),
        ("may", " <thin", "", " <thin"),
        ("may", "<think>cut short\n</thi", "cut short\n</thi", ""),
        ("open", " goes on</think>a</think>", " goes on", "a</think>"),
        ("open", "<think>\nagain\n</think>", "again", ""),
        ("open", '<tool_call>{"name": "g"}</tool_call></think>', '<tool_call>{"name": "g"}</tool_call>', ""),
        ("closed", "<think>a</think>", "", "<think>a</think>"),
    ],
)
@pytest.mark.parametrize("tools", [(), SPEC.tools])
def test_reasoning(tools, thinking, text, reasoning, content):
    assert read("hermes", ReplySpec(tools, thinking=thinking), text) == (reasoning, content, [])


S = ("f", {"s": "x"})
G = ("g", {})


@pytest.mark.parametrize(
    ("syntax", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>{"arguments": {"s": "x"}, "name": "f"}</tool_call>', "", [S]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call><tool_call>{"name":"g","arguments":null}', "", [G, G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": ""}</tool_call>', "", [G]),
        ("hermes", '<tool_call>{"why": [1, "]"], "name": "other", "arguments": {}}', "", [("other", {})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "x"}\n</tool_call>', "", [S]),
        ("hermes", 'A\n<tool_call>{"name": "g"}</tool_call>\nB', "A\nB", [G]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>\nB', "B", [G]),
        ("hermes", 'Use <tool_call> so: <tool_call>{"name": "g"}</tool_call>', "Use <tool_call> so:", [G]),
        ("hermes", '<tool_call>{"name": 3}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "\\ud83d"}</tool_call>', None, []),
        ("llama", '\n{"name": "f", "parameters": {"s": "x"}};{"name": "g", "arguments": {}};', "", [S, G]),
        ("llama", '{"type": "function", "name": "f", "parameters": {"s": "x"}}\n{"name": "g"}', "", [S, G]),
        ("llama", '{"name": "g"}; {"name": "Ada"}', '{"name": "Ada"}', [G]),
        ("llama", ' {"name": "Ada", "parameters": {}}', None, []),
        ("llama", '{"name": "f", "description": "a tool"}', None, []),
        ("llama", 'Write {"name": "g", "parameters": {}}', None, []),
        ("llama", "<|python_tag|>print(1)", None, []),
        ("mistral_list", '[TOOL_CALLS] [{"name": "f", "arguments": {"s": "x"}} , {"name": "g"} ] Done', "Done", [S, G]),
        ("mistral_list", '[TOOL_CALLS]f[ARGS]{"s": "x"}[TOOL_CALLS]g{}', "", [S, G]),
        ("mistral_args", "[TOOL_CALLS][TOOL_CALLS]g[ARGS] {}", "[TOOL_CALLS]", [G]),
        ("mistral_args", "[TOOL_CALLS] is a marker {}", None, []),
        ("mistral_args", "[TOOL_CALLS][1, 2]", None, []),
        ("xml", "<function=f><parameter=s>x</parameter></function>\n</tool_call>", "", [S]),
        ("xml", '<tool_call>\n<function=f>\n{"s": "x"}\n</function>\n</tool_call>', "", [S]),
        ("xml", "<function=f>\n<parameter=s>\nx</parameter>\n</tool_call>", "", [S]),
        ("xml", "<function=f>\n<parameter=s>\nx\n<parameter=n>\n1\n</function>", "", [("f", {"s": "x", "n": 1})]),
        ("xml", "<tool_call>\n<function=a b>", None, []),
    ],
)
def test_as_models_write(syntax, text, content, calls):
    assert read(syntax, SPEC, text) == ("", text if content is None else content, calls)


@given(arguments, st.booleans(), cuts)
@settings(max_examples=30)
def test_arguments_in_a_string_are_unwrapped(arguments, escaped, cuts):
    call = json.dumps({"name": "f", "arguments": json.dumps(arguments, ensure_ascii=False)}, ensure_ascii=escaped)
    assert read("hermes", SPEC, f"<tool_call>{call}</tool_call>", cuts) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "12", "12"),
        ("s", "null", "null"),
        ("s", "\n  indented\n", "\n  indented\n"),
        ("n", " 12 ", 12),
        ("n", "twelve", "twelve"),
        ("n", "NaN", "NaN"),
        ("b", "True", True),
        ("o", "None", None),
        ("o", "{'a': [True, '\\d']}", {"a": [True, "\\d"]}),
        ("o", "[" * 2000, "[" * 2000),
        ("maybe", "null", None),
        ("maybe", "nullify", "nullify"),
        ("maybe", "12", "12"),
        ("mixed", "12", 12),
        ("mixed", "12 Elm St", "12 Elm St"),
        ("mixed", "true", "true"),
        ("any", "[1]", [1]),
        ("any", "text", "text"),
        ("loop", "1", 1),
        ("unknown", "1", "1"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_xml_values_are_typed_by_the_schema(key, text, value):
    assert read("xml", SPEC, write_calls("xml", [("f", {key: text})])) == ("", "", [("f", {key: value})])


@given(
    st.recursive(
        st.sampled_from([None, 1, "#", "string", "#/properties/s", "#/x/y"]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from(["type", "$ref", "anyOf", "allOf", "enum", "properties"]), inner, max_size=3
            )
        ),
        max_leaves=6,
    )
)
@settings(max_examples=50)
def test_a_broken_schema_does_not_break_the_parser(schema):
    spec = ReplySpec((Tool("f", {"properties": {"s": schema}}, False),))
    assert read("xml", spec, write_calls("xml", [S])) == ("", "", [S])


@every_syntax
def test_constrained_content_stays_as_it_was_matched(syntax):
    inside = f" \n<think>a</think>{write_calls(syntax, [G])} "
    spec = replace(SPEC, content={"lark_grammar": "start: /(?s:.*)/"}, thinking="may")
    assert read(syntax, spec, inside) == ("", inside, [])
    assert read(syntax, spec, f"<think>a</think>\n\n{inside}") == ("a", inside, [])
    assert read(syntax, spec, f"<think>a</think>\n\n{write_calls(syntax, [G])}") == ("a", "", [G])
    like_a_call = '{"name": "g", "parameters": {}}'
    spec = replace(spec, content={"json_schema": {}})
    assert read(syntax, spec, f"<think>a</think>\n{like_a_call}") == ("a", like_a_call, [])


def test_joining_keeps_calls_apart():
    parts = [Content("a"), Content("b"), Call("f"), Call("f"), Arguments("{"), Arguments("}"), Content("c")]
    assert join_parts(parts) == [Content("ab"), Call("f"), Call("f"), Arguments("{}"), Content("c")]
