"""The real matcher, with a tokenizer that has tokens for the markers and with one that must spell them."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from monoserve.core.errors import InvalidRequest
from monoserve.text.replies.spec import ReplySpec, Tool
from tests.replies.texts import REPLY_FORMATS, dumps, format_of, read, write_calls

WALKS = 10
MARKERS = sorted({marker for reply_format in REPLY_FORMATS.values() for marker in reply_format.markers})
PLAIN = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "anything"},
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["text", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "12", 'é"\n']}},
}
FUSSY = {
    "properties": {"code": {"type": "string", "pattern": "^[a-c]{2}$"}, "next": {"$ref": "#"}},
    "required": ["code"],
    "additionalProperties": False,
}
TOOLS = (Tool("get", PLAIN, True), Tool("get_more", FUSSY, True), Tool("now", None, True), Tool("lax", PLAIN, False))
GET = ("get", {"text": "a <b>\n c", "unit": "12", "note": None, "days": 3, "units": ["C"]})
NOW = ("now", {})
ANSWER = {"properties": {"name": {"const": "now"}}, "required": ["name"], "additionalProperties": False}
JSON = {"json_schema": ANSWER | {"type": "object"}}
PATTERN = r"[ \n]?(<think>|<tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]|a){1,2}"
REGEX = {"lark_grammar": f"start: /{PATTERN}/"}
SPECS = {
    "required": ReplySpec(TOOLS, must_call=True, thinking="may"),
    "named": ReplySpec(TOOLS[:1], must_call=True, parallel=False, content=REGEX, thinking="open"),
    "auto": ReplySpec(TOOLS, thinking="may"),
    "auto_once": ReplySpec(TOOLS, parallel=False),
    "json_or_calls": ReplySpec(TOOLS, content=JSON, thinking="may"),
    "regex_or_calls": ReplySpec(TOOLS, content=REGEX, thinking="may"),
}


class Vocabulary:
    def __init__(self, markers):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        self.plain = tokenizers.Tokenizer(tokenizers.models.BPE({sign: at for at, sign in enumerate(alphabet)}, []))
        self.plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.plain.decoder = tokenizers.decoders.ByteLevel()
        self.full = tokenizers.Tokenizer.from_str(self.plain.to_str())
        self.full.add_special_tokens(["<|end|>", *markers])
        self.end = self.full.token_to_id("<|end|>")
        self.guide = LLTokenizer(self.full.to_str(), eos_token=self.end)

    def matcher(self, syntax, spec):
        grammars = format_of(syntax).grammar(spec, self.full.token_to_id)
        matcher = LLMatcher(self.guide, json.dumps({"grammars": grammars}), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, syntax, spec, text):
        matcher, tokens = self.matcher(syntax, spec), self.full.encode(text).ids
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, matcher, phrases, rng):
        """A random reply. It tries whole phrases, as tokens and spelt out, or it would never stumble on a marker."""
        moves = [tokenizer.encode(phrase).ids for phrase in phrases for tokenizer in (self.plain, self.full)]
        tokens = []
        while not matcher.is_accepting() or not (matcher.is_stopped() or rng.randrange(400) < len(tokens)):
            assert len(tokens) < 20_000, self.full.decode(tokens, False)
            fitting = [move for move in rng.sample(moves, 12) if matcher.validate_tokens(move) == len(move)]
            if not fitting or rng.random() < 0.2:
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                assert not matcher.is_error(), (matcher.get_error(), self.full.decode(tokens, False))
                fitting = [[token] for token in allowed if token != self.end] or [[]]
            move = rng.choice(fitting)
            assert matcher.consume_tokens(move), matcher.get_error()
            tokens += move
        return self.full.decode(tokens, skip_special_tokens=False)


@pytest.fixture(scope="module", params=[[], MARKERS], ids=["spelt", "special"])
def vocabulary(request):
    return Vocabulary(request.param)


every_syntax = pytest.mark.parametrize("syntax", REPLY_FORMATS)


def check(syntax, spec, text):
    """Parses a reply that the grammar let through, checks it against the spec, and returns its calls."""
    _, content, calls = read(syntax, spec, text)
    assert spec.parallel or len(calls) <= 1
    assert calls or not spec.must_call
    for name, arguments in calls:
        (tool,) = [tool for tool in spec.tools if tool.name == name]
        assert isinstance(arguments, dict)
        if tool.strict or spec.must_call:
            jsonschema.Draft202012Validator(tool.parameters or {"maxProperties": 0}).validate(arguments)
    if calls and (spec.must_call or spec.content):
        assert content == ""
    elif spec.content is JSON:
        assert json.loads(content) == {"name": "now"}
    elif spec.content is REGEX:
        assert re.fullmatch(PATTERN, content)
    elif not calls and not re.search("`|~~~", content):  # no call was begun and then taken for prose
        assert not any(f"\n{opening}" in content for opening in OPENINGS[syntax.partition("_")[0]])
    return calls


OPENINGS = {
    "hermes": ["<tool_call>{"],
    "xml": ["<tool_call><function=g", "<function=n"],
    "gemma": ["<|tool_call>call:g"],
    "llama": ["<|python_tag|>{"],
    "mistral": ["[TOOL_CALLS][{", "[TOOL_CALLS]now[ARGS]"],
}
PHRASES = [
    *sorted(MARKERS),
    *['"', "}", "]", "\n", " ", "</think>", "\n</parameter>\n", "</parameter>", "</function>", "<function=", "null"],
    "</parameter>\n<parameter=",
    "</parameter>\n</function>\n</tool_call>",
    *['{"name": "get"', '{"name":"now"}', '{"parameters": 1, "name": "get"}', '; {"name": "now", "parameters": '],
]


@every_syntax
@pytest.mark.parametrize("spec", SPECS)
def test_random_replies_parse_as_the_form_demands(vocabulary, syntax, spec):
    spec, rng = SPECS[spec], random.Random(0)
    start = vocabulary.matcher(syntax, spec)
    phrases = PHRASES + OPENINGS[syntax.partition("_")[0]] * 3
    calls = [check(syntax, spec, vocabulary.walk(start.deep_copy(), phrases, rng)) for _ in range(WALKS)]
    assert any(calls)


@pytest.mark.parametrize("content", [JSON, REGEX], ids=["json", "regex"])
@pytest.mark.parametrize("thinking", ["may", "open"])
def test_random_content_follows_random_reasoning(vocabulary, content, thinking):
    spec, rng = ReplySpec(content=content, thinking=thinking), random.Random(0)
    start = vocabulary.matcher("hermes", spec)
    for _ in range(2 * WALKS):
        assert check("hermes", spec, vocabulary.walk(start.deep_copy(), PHRASES, rng)) == []


@every_syntax
@pytest.mark.parametrize("spec", SPECS)
def test_a_model_may_write_as_it_was_trained_to(vocabulary, syntax, spec):
    spec = SPECS[spec]
    thought = {"may": "<think>\nHm.\n</think>\n\n", "open": "Hm.\n</think>\n\n", "closed": ""}[spec.thinking]

    def accepts(text):
        return vocabulary.accepts(syntax, spec, thought + text)

    assert accepts(write_calls(syntax, [GET]))
    assert accepts(write_calls(syntax, [GET, NOW])) == spec.parallel
    assert accepts(write_calls(syntax, [("lax", {"other": "x"})])) == (not spec.must_call)
    assert not accepts(write_calls(syntax, [("get", GET[1] | {"days": 31})]))
    assert not accepts(write_calls(syntax, [("get", {"text": "a"})]))
    assert not accepts(write_calls(syntax, [("unknown", {})]))
    free = not spec.must_call and not spec.content
    assert accepts("Let me look.\n" + write_calls(syntax, [GET])) == free
    assert accepts(" " * 40 + write_calls(syntax, [GET])) == free
    assert accepts('{"name": "Ada", "is": "<tool"}') == accepts("") == free
    assert accepts('{"name": "now"}') == (spec.content is JSON or (free and syntax != "llama"))
    assert accepts(" a") == (free or spec.verbatim)


@pytest.mark.parametrize("spec", ["required", "auto"])
def test_llama_needs_no_tag(vocabulary, spec):
    for start in ("{", '\n{"type": "function", '):
        assert vocabulary.accepts("llama", SPECS[spec], start + '"name": "now", "parameters": {}}')


@pytest.mark.parametrize(
    ("change", "native"),
    [
        ({}, True),
        ({"properties": {"a": {"type": ["string", "null"], "enum": ["x", None]}}}, True),
        ({"properties": {"a": {"type": "string", "maxLength": 3}}}, False),
        ({"properties": {"a": {"$ref": "#/$defs/a", "maxLength": 3}}, "$defs": {"a": {"type": "string"}}}, False),
        ({"properties": {"a": {"type": ["string", "integer"]}}}, False),
        ({"properties": {"a": {"enum": ["x", "</parameter>"]}}}, False),
        ({"properties": {"a": {"type": "string"}, "b>": {"type": "string"}}}, False),
        ({"properties": {"a": {"type": "string"}, "b": {"type": "array", "items": {"$ref": "#"}}}}, False),
        ({"additionalProperties": {"type": "integer"}}, False),
        ({"anyOf": [{"required": ["a"]}]}, False),
    ],
)
def test_xml_falls_back_on_json_where_it_would_not_be_exact(vocabulary, change, native):
    spec = ReplySpec((Tool("f", {"type": "object", "properties": {"a": {"type": "string"}}} | change, True),), True)
    assert vocabulary.accepts("xml", spec, write_calls("xml", [("f", {"a": "x"})])) == native
    as_json = f"<tool_call>\n<function=f>\n{dumps({'a': 'x'})}\n</function>\n</tool_call>"
    assert vocabulary.accepts("xml", spec, as_json) != native


def test_no_more_grammar_than_is_needed():
    grammar = REPLY_FORMATS["hermes"].grammar
    assert grammar(ReplySpec(TOOLS[-1:], thinking="open"), {}.get) is None
    assert grammar(ReplySpec(content=JSON), {}.get) == [JSON]


def test_what_cannot_be_called_is_refused():
    spec = ReplySpec(must_call=True)
    with pytest.raises(InvalidRequest, match="tools must not be empty"):
        REPLY_FORMATS["hermes"].grammar(spec, {}.get)
    with pytest.raises(InvalidRequest, match='"type": "object"'):
        REPLY_FORMATS["hermes"].grammar(replace(spec, tools=(Tool("f", {"type": "string"}, True),)), {}.get)
    with pytest.raises(InvalidRequest, match="without spaces"):
        REPLY_FORMATS["xml"].grammar(replace(spec, tools=(Tool("a b", None, False),)), {}.get)
