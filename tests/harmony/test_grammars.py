"""Harmony's grammars, with the real matcher and the real vocabulary."""

import json

import pytest
from llguidance import LLMatcher

from monoserve.text.grammars.compiler import GrammarCompiler, GrammarText
from monoserve.text.replies.spec import ReplySpec, Tool
from tests.harmony.test_replies import NEXT, SAY, THINK, markup, plain
from tests.harmony.vocabulary import NUM_TOKENS

SIDES = {"type": "object", "properties": {"sides": {"type": "integer"}}, "required": ["sides"]}
TOOLS = (Tool("roll", SIDES | {"additionalProperties": False}, True), Tool("roll_many", SIDES, False))
THOUGHT, PREAMBLE = f"{THINK}Hm.{NEXT}", f"<|channel|>commentary<|message|>Wait.{NEXT}"
ROLL = '<|channel|>commentary to=functions.roll <|constrain|>json<|message|>{"sides": 6}'
REPLIES = {
    "text": f"{THOUGHT}{SAY}Six.",
    "text at once": f"{SAY}Six.",
    "json": f'{THOUGHT}{SAY}{{"sides": 6}}',
    "typed json": f'{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{"sides": 6}}',
    "call": THOUGHT + ROLL,
    "recipient first": ' to=functions.roll<|channel|>commentary json<|message|>{"sides":6}',
    "call in analysis": f'{THOUGHT}<|channel|>analysis to=functions.roll_many<|constrain|>json<|message|>{{"sides":6}}',
    "preamble": THOUGHT + PREAMBLE + ROLL,
    "lax call": "<|channel|>commentary to=functions.roll_many<|message|>{}",
    "wrong arguments": ROLL.replace("6", '"six"'),
    "unknown tool": ROLL.replace("roll", "toss"),
    "only reasoning": f"{THINK}Hm.",
    "no header": '{"sides": 6}',
}
ANSWERS, CALLS = {"json", "typed json"}, {"call", "recipient first", "call in analysis"}
TEXTS = ANSWERS | {"text", "text at once"}
JSON = {"json_schema": SIDES}


@pytest.fixture(scope="module")
def accepts(gpt_oss):
    compiler = GrammarCompiler(gpt_oss.tokenizer, NUM_TOKENS, frozenset(markup("<|return|><|call|>")), 60)

    def accepts(spec, tokens):
        text = GrammarText.of(gpt_oss.reply_format.grammar(spec, gpt_oss.tokenizer.special_token), "tools").text
        matcher = LLMatcher(compiler.vocabulary.result(), text.decode(), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    yield accepts
    compiler.close()


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"content": JSON}, ANSWERS),
        ({"content": JSON, "tools": TOOLS}, ANSWERS | CALLS | {"lax call"}),
        ({"tools": TOOLS}, TEXTS | CALLS | {"lax call", "preamble"}),
        ({"tools": TOOLS, "must_call": True}, CALLS),
        ({"tools": TOOLS[:1], "must_call": True, "content": JSON}, CALLS - {"call in analysis"}),
        ({"forbids_calls": True}, TEXTS),
    ],
    ids=["format", "format or call", "strict", "required", "named", "none"],
)
def test_what_a_grammar_allows(accepts, options, allowed):
    spec = ReplySpec(thinking="may", **options)
    assert {name for name, reply in REPLIES.items() if accepts(spec, markup(reply))} == allowed


def test_a_spelt_marker_is_text_to_the_grammar_too(accepts):
    spec, spelt = ReplySpec(content=JSON, thinking="may"), plain(f"Hm.{NEXT}{SAY}{json.dumps({'sides': 6})}")
    assert not accepts(spec, markup(THINK) + spelt)
    assert accepts(spec, markup(THINK) + spelt + markup(f'{NEXT}{SAY}{{"sides": 6}}'))


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"thinking": "open", "content": JSON}, f'Hm.{NEXT}{SAY}{{"sides": 6}}'),
        ({"content": JSON}, '{"sides": 6}'),
        ({"content": JSON, "tools": TOOLS}, NEXT + ROLL),
        ({"tools": TOOLS, "must_call": True}, NEXT + ROLL),
        ({"tools": TOOLS}, f"Six.{NEXT}{ROLL}"),
    ],
)
def test_a_reply_that_begins_inside_a_message(accepts, options, allowed):
    assert accepts(ReplySpec(**options), markup(allowed)) and not accepts(ReplySpec(**options), markup(ROLL))
