"""What Gemma 4 does unlike the other formats: its spelling of values, and its reasoning channel."""

import random
from dataclasses import replace

import pytest

from monoserve.text.replies.json_text import is_json_object
from monoserve.text.replies.parts import Arguments
from monoserve.text.replies.spec import ReplySpec, Tool
from tests.replies.test_grammars import GET, JSON, OPENINGS, PHRASES, REGEX, SPECS, Vocabulary, check
from tests.replies.texts import GEMMA, parse, read, text_of, write_calls

SYNTAX = "gemma_channel"
SPEC = ReplySpec((Tool("f", None, False),), thinking="may")
STRING = {"type": "string"}


def call(arguments):
    """A `~` stands for the marker around a string."""
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("~", '<|"|>')


@pytest.fixture(scope="module", params=[[], sorted(GEMMA.markers)], ids=["spelt", "special"])
def vocabulary(request):
    return Vocabulary(request.param)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("{}", {}),
        ('{a:~x,y:{"z\\n"}\n<tool_call|>~,b:~~,c:~12~}', {"a": 'x,y:{"z\\n"}\n<tool_call|>', "b": "", "c": "12"}),
        ("{a:-1.5e3,b:true,c:null,d:[[],{e:[1,~x~]}]}", {"a": -1500, "b": True, "c": None, "d": [[], {"e": [1, "x"]}]}),
        ("{ first name : 1 ,\n ~a:b~: [ 2 , ] , }", {"first name": 1, "a:b": [2]}),
        ("""{"a": "x\\n\\"", 'b': 'it\\'s', c=None, d:True}""", {"a": 'x\n"', "b": "it's", "c": None, "d": True}),
        ("{a:New York,b:007}", {"a": "New York", "b": "007"}),
    ],
)
def test_values(written, expected):
    assert read(SYNTAX, SPEC, call(written)) == ("", "", [("f", expected)])


@pytest.mark.parametrize("written", ["{a}", "{a:}", "{a:~x}", "{a:[1}", "{a:~x~ b:1}", "{a:1"])
def test_a_broken_call_does_not_look_whole(written):
    arguments = text_of(parse(SYNTAX, SPEC, call(written)), Arguments)
    assert arguments.startswith("{") and not is_json_object(arguments)


def test_depth_is_not_limited_by_the_stack():
    nested = "[" * 5000 + "]" * 5000
    assert text_of(parse(SYNTAX, SPEC, call(f"{{a:{nested}}}")), Arguments) == f'{{"a": {nested}}}'


def test_a_call_without_its_marker_must_come_first_and_name_a_tool():
    assert read(SYNTAX, SPEC, "<|channel>thought\n<channel|>call:f{a:1}") == ("", "", [("f", {"a": 1})])
    for text in ("call:g{a:1}", "I recall:f{a:1}", "call: me"):
        assert read(SYNTAX, SPEC, text) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("may", "<|channel>thought\nA thought.\n<channel|>Yes.", ("A thought.", "Yes.", [])),
        ("may", "<|channel>thought\n<channel|>Yes.", ("", "Yes.", [])),
        ("may", "<|channel>thousands<channel|>Yes.", ("thousands", "Yes.", [])),
        ("may", "thought\n<think>a</think>", ("", "thought\n<think>a</think>", [])),
        ("open", "thoughts<channel|>" + call("{}"), ("thoughts", "", [("f", {})])),
        ("open", "Hm." + call("{}"), ("Hm.", "", [("f", {})])),
    ],
)
def test_reasoning(thinking, text, expected):
    assert read(SYNTAX, replace(SPEC, thinking=thinking), text) == expected


@pytest.mark.parametrize(
    ("prompt", "continued", "thinking"),
    [
        ("<|turn>model\n", None, "may"),
        ("<tool_response|><|channel>thought\n", None, "open"),
        ("<|turn>model\n<|channel>thought\n<channel|>", None, "closed"),
        ("<|turn>model\n<|channel>thought\nSo", "<|channel>thought\nSo", "open"),
        ("<|turn>model\nSo", "So", "closed"),
    ],
)
def test_where_the_prompt_leaves_the_channel(prompt, continued, thinking):
    assert GEMMA.thinking(prompt, continued) == thinking


@pytest.mark.parametrize("spec", [*SPECS.values(), *(ReplySpec(content=it, thinking="may") for it in (JSON, REGEX))])
def test_random_replies_with_a_channel_parse_as_the_grammar_demands(vocabulary, spec):
    start, rng = vocabulary.matcher(SYNTAX, spec), random.Random(0)
    phrases = PHRASES + [*OPENINGS["gemma"], "<|channel>thought\n", "<channel|>", "<channel|>", "call:n"] * 3
    for _ in range(6):
        check(SYNTAX, spec, vocabulary.walk(start.deep_copy(), phrases, rng))


def test_a_grammar_starts_after_the_channel(vocabulary):
    thought, calls = "<|channel>thought\nHm.\n<channel|>", write_calls("gemma", [GET])
    for name, answer in {"required": calls, "json_or_calls": '{"name":"now"}', "regex_or_calls": " a"}.items():
        assert vocabulary.accepts(SYNTAX, SPECS[name], thought + answer)
        assert vocabulary.accepts(SYNTAX, SPECS[name], answer)
        assert not vocabulary.accepts(SYNTAX, SPECS[name], thought + "Hm.")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"minLength": 1, "maxLength": 2}, ["~é\n~"], ["~~", "~abc~", "1"]),
        ({"enum": ["a", "", 1]}, ["~a~", "~~", "1"], ["~1~", "a"]),
        ({"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}, ["[~a~,~b~]"], ["[]", "[~a~,~a~,~a~]"]),
        ({"type": "object", "properties": {"b": STRING, "a": {}}}, ["{}", "{b:~~}", "{a:[{c:1}],b:~~}"], ["{b:1}"]),
        ({"type": "object", "additionalProperties": STRING}, ["{a b:~~,~:~:~~}"], ["{a:1}"]),
        (STRING | {"pattern": "^a+$"}, ['"aa"'], ['"b"', "~b~"]),
    ],
)
def test_a_schema_is_enforced_in_gemmas_spelling_or_else_as_json(vocabulary, schema, good, bad):
    spec = ReplySpec((Tool("f", {"type": "object", "properties": {"v": schema}}, True),), must_call=True)
    assert [value for value in good + bad if vocabulary.accepts(SYNTAX, spec, call(f"{{v:{value}}}"))] == good
