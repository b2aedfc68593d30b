"""Any arguments, written in each family's form and cut anywhere, are read back, also when they hold the form's tags."""

import random
import re
from dataclasses import replace

import pytest

from monoserve.text.replies.spec import ReplySpec, Tool
from tests.replies.test_grammars import MARKERS, Vocabulary
from tests.replies.texts import REPLY_FORMATS, read, write_calls

STRING = {"type": "string"}
SCHEMA = {
    "type": "object",
    "properties": {"text": STRING, "count": {"type": "integer"}, "data": {"type": "array"}, "path": STRING},
    "required": ["text"],
    "additionalProperties": False,
}
SPEC = ReplySpec((Tool("save", SCHEMA, False), Tool("now", None, False)))
STRICT = ReplySpec(tuple(Tool(tool.name, tool.parameters, True) for tool in SPEC.tools))
TAGS = [
    *MARKERS,
    *("<function=save>", "<function=other>", "</function>", "</parameter>", "</parameter>\n"),
    *("<parameter=text>", "<parameter=path>", "<parameter=other>", "<parameter=", '{"name": "now"}'),
]
PIECES = [*TAGS, *["\n"] * 9, *'"\\{}[]<>`; \té😀', "```", "word", "12", "null"]
# What docs/tools.md lists as ambiguous in XML: a whole end of a value, or the end of a call before another.
AMBIGUOUS = re.compile(
    r"(</parameter>\s*\n|\n</parameter>)\s*(<parameter=[^<>\n]*>|</function>\s*</tool_call>)"
    r"|(\n</function>|</parameter>\s*\n\s*</(function|tool_call)>)[\s\S]*<function=save>"
)
# A grammar cannot look ahead, so it also takes a tag without a key for a parameter, and wants an example to be closed.
UNWRITABLE = re.compile(r"</parameter>\s*\n\s*<parameter=|<function=[^>]+>\s*\n\s*<parameter=")
every_syntax = pytest.mark.parametrize("syntax", REPLY_FORMATS)


def random_text(rng, *avoided):
    while True:
        text = "".join(rng.choices(PIECES, k=rng.randrange(12)))
        if not any(pattern.search(f"\n{text}") for pattern in avoided):
            return text


def random_calls(rng, *avoided):
    def call():
        optional = {
            "count": rng.randrange(-99, 99),
            "data": [{random_text(rng): random_text(rng)}, None, 0.5],
            "path": random_text(rng, *avoided),
        }
        return "save", {"text": random_text(rng, *avoided)} | {k: v for k, v in optional.items() if rng.random() < 0.6}

    return [call() if rng.random() < 0.9 else ("now", {}) for _ in range(rng.randint(1, 3))]


def random_cuts(rng, text):
    return [rng.randrange(len(text)) for _ in range(rng.randrange(40))]


@every_syntax
def test_any_arguments_are_read_back(syntax):
    rng = random.Random(0)
    for _ in range(400 if syntax == "xml" else 40):
        calls, prose = random_calls(rng, *[AMBIGUOUS] * (syntax == "xml")), rng.choice(["", "Saving `it`."])
        text = f"<think>Hm.</think>{prose}\n{write_calls(syntax, calls)}"
        assert read(syntax, replace(SPEC, thinking="may"), text, random_cuts(rng, text)) == ("Hm.", prose, calls)


@every_syntax
def test_any_arguments_are_read_back_from_a_thought_that_is_never_closed(syntax):
    rng = random.Random(1)
    for _ in range(30):
        calls = random_calls(rng, *[AMBIGUOUS, UNWRITABLE] * (syntax == "xml"))
        text = f"Hm.\n{write_calls(syntax, calls)}"
        assert read(syntax, replace(SPEC, thinking="open"), text, random_cuts(rng, text)) == ("Hm.", "", calls)


@every_syntax
@pytest.mark.parametrize("must_call", [False, True])
def test_any_arguments_can_be_written_under_a_grammar(syntax, must_call):
    rng, spec, vocabulary = random.Random(2), replace(STRICT, must_call=must_call), Vocabulary([])
    start = vocabulary.matcher(syntax, spec)
    for _ in range(60 if syntax == "xml" else 10):
        calls = random_calls(rng, *[AMBIGUOUS, UNWRITABLE] * (syntax == "xml"))
        text, matcher = write_calls(syntax, calls), start.deep_copy()
        assert matcher.consume_tokens(vocabulary.plain.encode(text).ids) and matcher.is_accepting(), text
        assert read(syntax, spec, text, random_cuts(rng, text)) == ("", "", calls)


@every_syntax
@pytest.mark.parametrize("spec", [SPEC, STRICT], ids=["free", "strict"])
def test_a_file_that_shows_whole_calls_of_the_same_tool_arrives_whole(syntax, spec):
    example = write_calls(syntax, [("save", {"text": "a", "count": 1, "path": "b"})] * 2)
    for file in (example, f"# Calls\n```\n{example}\n```\nand again:\n{example}\n"):
        calls = [("save", {"text": file, "path": file}), ("now", {})]
        text = write_calls(syntax, calls)
        assert read(syntax, spec, text) == ("", "", calls)
        assert spec is SPEC or Vocabulary([]).accepts(syntax, spec, text)


@every_syntax
def test_the_grammar_and_the_parser_agree_on_what_is_prose(syntax):
    """A call that breaks its schema can be written exactly where the parser takes it for prose."""
    rng, vocabulary, verdicts = random.Random(3), Vocabulary([]), set()
    start, broken = vocabulary.matcher(syntax, STRICT), write_calls(syntax, [("save", {"count": 1})])
    for _ in range(150):
        prose = "".join(
            rng.choices(
                ["`", "```", "~~~", "~", "\n", "\n", " ", "py", "é", ".", "(", "<", "[", ">"], k=rng.randrange(12)
            )
        )
        tokens = vocabulary.plain.encode(prose + broken).ids
        is_prose = read(syntax, STRICT, prose + broken)[2] == []
        assert (start.validate_tokens(tokens) == len(tokens)) == is_prose, prose
        verdicts.add(is_prose)
    assert verdicts == {True, False}
