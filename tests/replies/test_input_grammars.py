"""Tools whose one string, `input`, must match a grammar. The `regex` package, which has recursion, is the judge."""

import json
import random

import pytest
import regex
from llguidance import LLMatcher

from monoserve.core.errors import InvalidRequest
from monoserve.text.grammars.compiler import GrammarText
from monoserve.text.grammars.matchers import NO_FORCING
from monoserve.text.grammars.trial import Unusable, convert
from monoserve.text.replies.harmony import HarmonyFormat
from monoserve.text.replies.harmony_header import MARKERS as HARMONY_MARKERS
from monoserve.text.replies.parts import Arguments
from monoserve.text.replies.spec import InputGrammar, ReplySpec, Tool
from tests.replies.test_grammars import MARKERS, PHRASES, PLAIN, Vocabulary
from tests.replies.texts import REPLY_FORMATS, dumps, parse, read, write_calls
from tests.test_grammar_costs import compiling

PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
BITS = ['"', "\\", "\n", "\t", "\r", "\x01", "\x7f", "\\n", "/", " ", "a", "é", "漢", "😀", "}", "</parameter>", "<|"]
CLOSERS = ["\n</parameter>\n</function>", '<|"|>']


def noise(rng, without="", bits=BITS):
    return "".join(rng.choices([bit for bit in bits if not set(bit) & set(without)], k=rng.randrange(1, 5)))


def edit(rng):
    lines = "".join(rng.choice("+-") + noise(rng, "\n") * rng.randrange(2) + "\n" for _ in range(rng.randrange(1, 4)))
    name = noise(rng, "\n")
    return rng.choice(["", "\n"]) + f"edit {name}\n{lines}" + rng.choice(["done", "DONE\n"])


def nested(rng, depth=0):
    name, note = noise(rng, '"'), noise(rng, "\n")
    items = [lambda: f'"{name}"', lambda: f"#{note}\n", lambda: "-1.5", lambda: nested(rng, depth + 1)]
    return "(" + rng.choice([",", " ,\t"]).join(item() for item in rng.sample(items[: 4 - depth], 2)) + ")"


EDIT = r"""
// An edit, in which every line ends with a terminal that could go on.
?start: LF? "edit " name LF line+ "done"i LF?
name: /.+/
line.2: "+" /.*/ LF -> added
    | "-" /(.*)/ LF  # removed
%import common.LF
"""
NESTED = r"""
start: list
list: "(" [item ("," item)~0..3] ")"
item: list | "\"" /[^"]+/ "\"" | "#" /.*/ "\n" | NUMBER
%import common.SIGNED_NUMBER -> NUMBER
%import common (WS_INLINE, CR)
%ignore WS_INLINE
"""
_ITEM = r'(?:(?1)|"_[^"]+_"_|#_.*_\n_|[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?_)'
# The grammar, a regex for the same texts, and a writer of such texts.
CASES = {
    "lines": (InputGrammar("lark", EDIT), r"\n?edit .+\n([+-].*\n)+(?i:done)\n?", edit),
    "anything": (InputGrammar("regex", "(?s)^.*$"), "(?s).*", lambda rng: noise(rng, bits=BITS + CLOSERS * 2)[1:]),
    "recursive": (
        InputGrammar("lark", NESTED),
        rf"_(\(_(?:{_ITEM}(?:,_{_ITEM}){{0,3}})?\)_)".replace("_", r"[ \t]*"),
        nested,
    ),
}


class Converting(Vocabulary):
    def start(self, reply_format, spec):
        sources = reply_format.grammar(spec, self.full.token_to_id)
        for source in sources:
            convert(source, self.guide)
        matcher = LLMatcher(self.guide, json.dumps({"grammars": [*sources, NO_FORCING]}), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, start, text):
        matcher, tokens = start.deep_copy(), self.full.encode(text).ids
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


SPELT, SPECIAL = Converting([]), Converting(MARKERS)


def spec_of(grammar, *others, **options):
    return ReplySpec((Tool("edit", PARAMETERS, False, grammar), *others), **options)


def as_json(syntax, text):
    if syntax == "xml":
        return f"<tool_call>\n<function=edit>\n{dumps({'input': text})}\n</function>\n</tool_call>"
    if syntax == "gemma":
        return f"<|tool_call>call:edit{{input:{dumps(text)}}}<tool_call|>"
    return write_calls(syntax, [("edit", {"input": text})])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("syntax", "vocabulary"),
    [*((syntax, SPELT) for syntax in REPLY_FORMATS), ("xml", SPECIAL), ("gemma", SPECIAL)],
    ids=lambda value: value if isinstance(value, str) else "spelt" if value is SPELT else "special",
)
def test_a_call_can_hold_the_texts_of_the_grammar_and_no_others(syntax, vocabulary, case):
    grammar, pattern, write = CASES[case]
    spec, rng = spec_of(grammar, must_call=True), random.Random(0)
    start, num_refused = vocabulary.start(REPLY_FORMATS[syntax], spec), 0
    for number in range(60):
        text = write(rng)
        assert regex.fullmatch(pattern, text)
        if number % 2:
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *BITS]) + text[at + 1 :]
        if vocabulary is SPECIAL and CLOSERS[1] in text:  # the tokenizer would make a special token of it
            continue
        replies = {as_json(syntax, text)}
        if case != "recursive" and CLOSERS[0] not in text:
            replies.add(write_calls(syntax, [("edit", {"input": text})]))
        for reply in replies:
            is_allowed = vocabulary.allows(start, reply)
            assert is_allowed == bool(regex.fullmatch(pattern, text)), reply
            assert not is_allowed or read(syntax, spec, reply) == ("", "", [("edit", {"input": text})])
            num_refused += not is_allowed
    assert num_refused or case == "anything"
    phrases = [*PHRASES, *BITS, *CLOSERS, ")", "\\n", "done", '\\"', "<parameter=input>\n"]
    for _ in range(5):
        _, content, calls = read(syntax, spec, vocabulary.walk(start.deep_copy(), phrases, rng))
        assert calls and not content
        assert all(list(each) == ["input"] and regex.fullmatch(pattern, each["input"]) for _, each in calls), calls


@pytest.mark.parametrize("syntax", REPLY_FORMATS)
def test_text_and_other_tools_stay_free(syntax):
    odd = Tool("odd", {"type": "string", "not": {"$ref": "elsewhere"}}, False)
    spec = spec_of(CASES["lines"][0], Tool("lax", PLAIN, False), odd, thinking="may")
    start, good = SPECIAL.start(REPLY_FORMATS[syntax], spec), ("edit", {"input": "edit a\n+b\ndone"})
    for calls in ([good], [("lax", {"other": "x"}), good, ("odd", {"a": "b"})]):
        reply = "<think>\nHm.\n</think>\n\nHere.\n" + write_calls(syntax, calls)
        assert SPECIAL.allows(start, reply) and read(syntax, spec, reply) == ("Hm.", "Here.", calls)
    assert SPECIAL.allows(start, "Nothing to <b>edit</b>.")
    for arguments in ({"input": "edit"}, {}, {"patch": good[1]["input"]}, good[1] | {"more": "x"}):
        assert not SPECIAL.allows(start, "Here.\n" + write_calls(syntax, [("edit", arguments)]))


def test_another_tool_may_use_any_escape():
    start = SPELT.start(REPLY_FORMATS["hermes"], spec_of(CASES["lines"][0], Tool("lax", PLAIN, False)))
    assert SPELT.allows(start, f"<tool_call>{json.dumps({'name': 'lax', 'arguments': {'é': '😀'}})}</tool_call>")


def test_a_cut_input_stays_open():
    reply = "<tool_call>\n<function=edit>\n<parameter=input>\n\na\n</parameter>\n"
    parts = parse("xml", spec_of(CASES["anything"][0]), reply, is_cut=True)
    assert parts[-1] == Arguments('{"input": "\\na\\n</parameter>\\n')


def test_the_compiler_translates_a_grammar_or_names_its_tool():
    def compile_for(definition):
        spec = spec_of(InputGrammar("lark", definition), Tool("lax", PLAIN, False), must_call=True)
        text = GrammarText.of(REPLY_FORMATS["hermes"].grammar(spec, {}.get), "tools")
        return text.wait_for(compiler.submit(text))

    with compiling() as (compiler, _):
        assert not compile_for(EDIT).lexer.start.is_error()
        with pytest.raises(InvalidRequest, match="tools cannot be enforced: in the grammar of the tool 'edit', `a` is"):
            compile_for("start: a")


def test_harmony():
    vocabulary = Converting(HARMONY_MARKERS)
    start = vocabulary.start(HarmonyFormat(vocabulary.full.token_to_id), spec_of(CASES["lines"][0], thinking="may"))
    header = "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>"
    assert vocabulary.allows(start, header + '{"input":"edit \\"a\\"\\n+\\\\\\ndone"}')
    assert not vocabulary.allows(start, header + '{"input":"edit a\\ndone"}')
    assert vocabulary.allows(start, "<|channel|>final<|message|>No.")


@pytest.mark.parametrize(
    ("syntax", "definition", "matching", "others"),
    [
        ("regex", r"^\d{2}$|^\p{Greek}+?$", ["12", "αβ"], ["1", "١٢", "a"]),
        ("regex", r"(?i)a\n(?-i:b)(?P<c>c{1,2})", ["A\nbCc"], ["A\nBc", "a\\nbc"]),
        ("regex", r"[[:alpha:]\\]/\S}", ['\\/"}', "a/é}"], ["a/\t}", '"/a}']),
        ("regex", "", [""], ["a"]),
        ("lark", 'start: ("a".."c")~2 /x.y/is "\\u00e9"', ["acX\nYé"], ["adx yé"]),
        ("lark", 'start: A A\nA: "a" "b"\n%ignore " "', ["abab", " ab  ab "], ["a bab"]),
        ("lark", 'start: NEWLINE "\\t" start | /.{1,3}/ "\\n"\n%import common.NEWLINE', ['\n\r\n\t"\n'], ["\tb\nc"]),
        (
            "lark",
            "start: ESCAPED_STRING C_COMMENT\n%import common (ESCAPED_STRING, C_COMMENT)",
            [r'"\""/***/'],
            ['"""/**/'],
        ),
    ],
)
def test_syntax(syntax, definition, matching, others):
    start = SPELT.start(REPLY_FORMATS["hermes"], spec_of(InputGrammar(syntax, definition), must_call=True))
    assert [text for text in matching + others if SPELT.allows(start, as_json("hermes", text))] == matching


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("regex", "(?=a)a", r"`\(\?=` is not supported"),
        ("regex", r"(a)\1", r"`\\1` is not supported"),
        ("regex", "a^b", r"`\^` is not supported"),
        ("regex", "a)|(b", r"`\)` is not supported"),
        ("regex", "(a", r"`\)` is missing"),
        ("regex", "(?x)a b", "flag `x`"),
        ("regex", "[z-a]", "not valid"),
        ("regex", "a{3,1}", "range"),
        ("regex", "(" * 2000 + ")" * 2000, "nested too deeply"),
        ("lark", "", "`start` is not defined"),
        ("lark", "start: a", "`a` is not defined"),
        ("lark", 'start: "a"\nstart: "b"', "defined twice"),
        ("lark", 'start: A\nA: "a" A?', "`A` refers to itself"),
        ("lark", 'start: "a" | b\nb: "b" b+', "`b` can never end"),
        ("lark", 'start: A\nA: b\nb: "b"', "refers to the rule `b`"),
        ("lark", 'start[lazy]: "a"', "not a plain rule"),
        ("lark", "start: %json {}", "`%json` is not supported"),
        ("lark", "start: A\n%import common.A", "common.A is not known"),
        ("lark", r'start: "\x41"', "an escape that JSON lacks"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_enforced_is_refused(syntax, definition, cause):
    with pytest.raises(Unusable, match=f"the tool 'edit', .*{cause}"):
        SPELT.start(REPLY_FORMATS["hermes"], spec_of(InputGrammar(syntax, definition), must_call=True))
