"""Where an opener begins a call, and where it is only text: in sentences, in code and in reasoning."""

from dataclasses import replace

import pytest

from monoserve.text.replies.parts import Call, Content, Reasoning
from monoserve.text.replies.scanner import Scanner
from tests.replies.test_grammars import Vocabulary
from tests.replies.test_round_trip import SPEC, STRICT
from tests.replies.texts import REPLY_FORMATS, parse, read, write_calls

SAVE = ("save", {"text": "x"})
THINKING = replace(SPEC, thinking="open")
every_syntax = pytest.mark.parametrize("syntax", REPLY_FORMATS)
FENCES = [
    "Like this:\n```\n@\n```\nThat is all.",
    "```xml\n@\n@\n```",
    "Like this: ```json\n@\n```\n",
    "1. So:\n   ~~~ a title\n   @\n   ~~~",
    "````md\n```\n@\n```\n````",
    "```\n```python\n@\n```",
    "`````md\n````\n@\n````\n`````\nDone",
    "```md\nWrite ```a```\n@\n```\nDone",
    "> ~~~\n> @\n> ~~~\nDone",
]
MENTIONS = [
    "A call begins with `<function=NAME>`, `<tool_call>` or `[TOOL_CALLS]`, and then has its parameters.",
    "The tags <tool_call>, </tool_call>, <|python_tag|> and [TOOL_CALLS] mark calls, as does <function=save> here.",
    "<tool_call> is a tag.\n[TOOL_CALLS] is one too.",
]


def fill(syntax, text):
    """@ stands for a call as the model writes it, and % for the same on one line."""
    call = write_calls(syntax, [SAVE])
    return text.replace("@", call).replace("%", call.replace("\n", ""))


@every_syntax
@pytest.mark.parametrize(
    "text",
    [
        *FENCES,
        *MENTIONS,
        "Write `@` for that.",
        "Write ``a ` and @``",
        "You would write % to save it.",
        'The text "@"',
        *(f"The form {left}{call}{right} calls a tool." for left, right in ("[]", "“”", "«»", "「」") for call in "@%"),
        "Example:\n\n    %\n\nThat is the form.",
        "- A list\n\nExample:\n\n\tfirst\n\t%\nThat is the form.",
        "<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>",
        "<function=save> is how it begins.",
        '<tool_call>{"name": "save", "arguments": ...}</tool_call>',
    ],
)
def test_prose_and_code_stay_prose(syntax, text):
    text = fill(syntax, text)
    assert read(syntax, SPEC, text) == ("", text, [])
    assert read(syntax, SPEC, fill(syntax, f"{text}\n@")) == ("", text.rstrip(), [SAVE])


@every_syntax
@pytest.mark.parametrize("text", [*FENCES, *MENTIONS])
def test_a_grammar_leaves_prose_and_code_alone(syntax, text):
    text, vocabulary = fill(syntax, text).replace("text", "unknown"), Vocabulary([])
    assert vocabulary.accepts(syntax, STRICT, text) and read(syntax, STRICT, text) == ("", text, [])
    assert vocabulary.accepts(syntax, STRICT, fill(syntax, f"{text}\n@"))
    assert read(syntax, STRICT, fill(syntax, f"{text}\n@")) == ("", text.rstrip(), [SAVE])


@every_syntax
@pytest.mark.parametrize("text", ["Write `@` for that.", "You would write @ to save it.", "The form [@] calls."])
def test_a_grammar_does_not_force_a_call_that_a_sentence_shows(syntax, text):
    text = text.replace("@", write_calls(syntax, [("NAME", {"KEY": "VALUE"})]).replace("\n", ""))
    assert Vocabulary([]).accepts(syntax, STRICT, text) and read(syntax, STRICT, text) == ("", text, [])


@every_syntax
@pytest.mark.parametrize(
    "before",
    [
        "Saving.",
        "Saving. ",
        "I will do this: ",
        "A stray ` is no code.\n",
        "It`s done ",
        "Use ``` for code.\n",
        "```\ncode\n```",
        "```md\n```py\ncode\n```\nmore\n```\n",  # by Markdown's rules, the last line opens a fence
    ],
)
def test_a_real_call_is_not_lost_to_what_precedes_it(syntax, before):
    assert read(syntax, SPEC, fill(syntax, f"{before}@")) == ("", before.rstrip(), [SAVE])


@every_syntax
@pytest.mark.parametrize("spec", [SPEC, STRICT], ids=["free", "strict"])
@pytest.mark.parametrize(
    "before",
    [
        "> ```bash\n> ls\n> ```\n",
        "> > ```py a title\n> > x\n> > ```\n",
        "Code:\n```py\nx=1```\n",
        "1. Save it.\n\n    ",
        "Saving.\n    ",
    ],
)
def test_a_real_call_between_code_and_prose_is_read(syntax, spec, before):
    text = fill(syntax, f"{before}@\nDone.")
    assert read(syntax, spec, text) == ("", f"{before.rstrip()}\nDone.", [SAVE])


@every_syntax
@pytest.mark.parametrize("call", "@%")
def test_a_call_that_a_colon_announces_need_not_end_its_line(syntax, call):
    assert read(syntax, SPEC, fill(syntax, f"Saving it now: {call} Done.")) == ("", "Saving it now: Done.", [SAVE])
    assert read(syntax, SPEC, fill(syntax, f"First: {call} and then: {call}")) == ("", "First: and then:", [SAVE] * 2)


@pytest.mark.parametrize("syntax", ["hermes", "xml"])
@pytest.mark.parametrize("spec", [SPEC, STRICT], ids=["free", "strict"])
def test_a_line_break_after_the_opener_makes_a_call_in_a_sentence(syntax, spec):
    assert read(syntax, spec, fill(syntax, "I run @ and wait.")) == ("", "I run and wait.", [SAVE])


@every_syntax
def test_a_reply_that_is_cut_does_not_turn_an_example_into_a_call(syntax):
    fenced, thought = fill(syntax, "```\n@"), fill(syntax, "Perhaps\n@\nor\n@")
    assert parse(syntax, SPEC, fenced, is_cut=True) == [Content(fenced)]
    assert parse(syntax, THINKING, thought, is_cut=True) == [Reasoning(thought)]


@every_syntax
@pytest.mark.parametrize(
    ("text", "reasoning", "content", "num_calls"),
    [
        ("I should save it.\n@", "I should save it.", "", 1),
        ("Twice.@\n@\n", "Twice.", "", 2),
        ("So:\n@\nDone.", "So:\n@\nDone.", "", 1),
        ("Not @ but\n@", "Not @ but", "", 1),
        ("```\n@\n```\nNo.", "```\n@\n```\nNo.", "", 0),
        ("Perhaps\n@\n</think>No.", "Perhaps\n@", "No.", 0),
        ("Perhaps\n@\nYes.</think>@", "Perhaps\n@\nYes.", "", 1),
        ("It ends with `</think>`.</think>Yes.", "It ends with `</think>`.", "Yes.", 0),
        ("So:\n```\n</think>\n```\n</think>Yes.", "So:\n```\n</think>\n```", "Yes.", 0),
        ("So:\n```\nopen\n</think>Yes.", "So:\n```\nopen", "Yes.", 0),
        ("```py\nx=1```\n</think>\n\nThe tag </think> ends it.", "```py\nx=1```", "The tag </think> ends it.", 0),
        ("It`s so.</think>Yes, `a`.", "It`s so.", "Yes, `a`.", 0),
    ],
)
def test_calls_and_markers_in_reasoning(syntax, text, reasoning, content, num_calls):
    assert read(syntax, THINKING, fill(syntax, text)) == (fill(syntax, reasoning), content, [SAVE] * num_calls)


@every_syntax
def test_a_call_that_the_reasoning_abandons_does_not_swallow_the_answer(syntax):
    begun = write_calls(syntax, [("save", {"text": "@"})]).partition("@")[0] + "no"
    assert read(syntax, THINKING, f"{begun}\n</think>\nNo.") == (begun, "No.", [])
    assert read(syntax, THINKING, fill(syntax, f"{begun}\n</think>\n@")) == (begun, "", [SAVE])


def test_a_grammar_lets_the_reasoning_quote_its_closing_marker():
    spec, thought = replace(STRICT, must_call=True, thinking="open"), "It is `<think>a</think>`.\n```\nleft open"
    text = fill("hermes", f"{thought}\n</think>\n@")
    assert Vocabulary([]).accepts("hermes", spec, text) and read("hermes", spec, text) == (thought, "", [SAVE])


@every_syntax
def test_text_after_an_example_streams_again(syntax):
    for spec, kind, text in ((SPEC, Content, "```\n@\n```\nSo"), (THINKING, Reasoning, "Perhaps\n@\nSo")):
        parser = REPLY_FORMATS[syntax].parser(spec)
        assert parser.add(fill(syntax, text)) == [kind(fill(syntax, text))]
        assert parser.add(" on") == [kind(" on")]


@every_syntax
def test_a_call_after_prose_streams_at_once(syntax):
    head = write_calls(syntax, [SAVE]).partition('x"' if syntax != "xml" else "x\n")[0]
    for before in ("Saving.", "Saving:\n"):
        assert REPLY_FORMATS[syntax].parser(SPEC).add(before + head)[:2] == [Content(before.strip()), Call("save")]


@pytest.mark.parametrize("thinking", ["closed", "open"])
@pytest.mark.parametrize(
    ("syntax", "unit"),
    [
        ("hermes", 'a <tool_call>{"name": "save", "arguments": ["\\'),
        ("hermes", "`</think>"),
        ("llama", '\n{"type": [{'),
        ("mistral_args", "a [TOOL_CALLS]save[ARGS]{"),
        ("xml", "a <tool_call>\n<function=save>\n<parameter=text>\n"),
        ("xml", write_calls("xml", [("save", {"text": "<function=a>\n<parameter=b>"})]) + "\n"),
        ("xml", write_calls("xml", [SAVE]) + "\nand\n"),
    ],
)
def test_looking_ahead_stays_linear(monkeypatch, syntax, unit, thinking):
    counts, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda feed, count: counts.append(len(piece := take(feed, count))) or piece)
    parse(syntax, replace(SPEC, thinking=thinking), unit * 200)
    assert sum(counts) <= 14 * len(unit) * 200
