"""The XML form escapes nothing and shows no types: where its values end, and what types they get."""

from dataclasses import replace

import pytest

from monoserve.text.replies import schemas
from monoserve.text.replies.parts import Arguments, Call, Content
from monoserve.text.replies.spec import ReplySpec, Tool
from tests.replies.test_grammars import MARKERS, Vocabulary
from tests.replies.test_round_trip import SCHEMA, SPEC, STRICT, STRING
from tests.replies.texts import REPLY_FORMATS, parse, read, write_calls

INTEGER = {"type": "integer"}
END = "\n</parameter>\n</function>\n</tool_call>"
HEAD = "<tool_call>\n<function=save>\n<parameter=text>\n"
OPEN_SCHEMA = {"properties": SCHEMA["properties"]}


def spec_of(schema):
    return ReplySpec((Tool("save", schema, False),))


def assert_read_back(schema, arguments):
    calls = [("save", arguments)]
    [(_, found)] = read("xml", spec_of(schema), write_calls("xml", calls))[2]
    assert sorted(map(repr, found.items())) == sorted(map(repr, arguments.items()))  # 1 and True are equal


@pytest.mark.parametrize(
    "file",
    [
        '<job>\n  <parameter name="n">4</parameter>\n  <step/>\n</job>',
        '<function name="a">\n  <b/>\n</function>\n<c/>',
        "<function>\n<parameter>\n</parameter>\n</function>\n<more/>",
        "</parameter>",
        "</parameter>\n<parameter=</function></tool_call>\n<function=save>\n<",
        "a\n<parameter=path>\nb",
        "<parameter=a>\n1\n</parameter>\n<parameter=text>\nthe call has this key already",
        "a</parameter><parameter=path>b</parameter></function></tool_call>c",
        "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>",
        f"a{END}",
        f"a{END}\nand more",
        "<function=save>\n<parameter=text>\nan example that is never closed",
    ],
)
def test_a_file_with_the_tags_arrives_whole(file):
    assert_read_back(OPEN_SCHEMA, {"text": file, "path": "a.xml"})
    assert_read_back(OPEN_SCHEMA, {"count": 1, "text": file})


@pytest.mark.parametrize("schema", [OPEN_SCHEMA, SCHEMA], ids=["open", "closed"])
def test_a_key_that_is_not_listed_is_a_parameter_unless_the_value_has_one_open(schema):
    assert_read_back(schema, {"text": "a", "other": "b", "count": 1})
    assert_read_back(schema, {"count": 1, "other": "b"})
    assert_read_back(schema, {"text": "<parameter=a>\n1\n</parameter>\n<parameter=other>\nb"})


def test_a_repeated_key_does_not_join_the_value_before_it():
    text = f"{HEAD}a\n</parameter>\n<parameter=path>\nb\n</parameter>\n<parameter=text>\nc{END}"
    assert parse("xml", SPEC, text)[1:] == [Arguments('{"text": "a", "path": "b", "text": "c"}')]


@pytest.mark.parametrize("gap", ["", " "])
@pytest.mark.parametrize("value", ["a\n", ""])
@pytest.mark.parametrize("key", ["path", "other"])
def test_a_closing_tag_that_begins_a_line_needs_no_line_break_after_it(gap, value, key):
    call = f"{HEAD}{value}</parameter>{gap}<parameter={key}>\nb\n</parameter>{gap}</function>\n</tool_call>"
    calls = [("save", {"text": value.strip(), key: "b"})]
    assert read("xml", SPEC, f"{call}\nDone.") == ("", "Done.", calls)
    assert read("xml", SPEC, f"{call}\n{call}") == ("", "", calls * 2)
    assert read("xml", replace(SPEC, thinking="open"), f"Hm.\n{call}") == ("Hm.", "", calls)


def test_under_a_grammar_the_line_break_must_follow_the_closing_tag():
    calls = [("save", {"text": "a\n</parameter><parameter=path>\nb\n</parameter></function></tool_call>"})]
    text = write_calls("xml", calls)
    assert Vocabulary([]).accepts("xml", STRICT, text) and read("xml", STRICT, text) == ("", "", calls)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"{HEAD}a{END}\nDone.", "Done.", [{"text": "a"}]),
        (f"{HEAD}a{END}\nThen:\n{HEAD}b{END}", "Then:", [{"text": "a"}, {"text": "b"}]),
        (f"{HEAD}a\n</function>\n</tool_call>\n{HEAD}b{END}", "", [{"text": "a"}, {"text": "b"}]),
        (f"{HEAD}a\n</parameter>\n</function>\nDone.", "Done.", [{"text": "a"}]),
        (f"{HEAD}a</parameter>\n\n<parameter=path>b</parameter></function>", "", [{"text": "a", "path": "b"}]),
        (f"<function=save>\n<parameter=path>\nb\n<parameter=text>\na{END}", "", [{"path": "b", "text": "a"}]),
        (f"<function=save>\n<parameter=count>\n1\n<parameter=path>\nb{END}", "", [{"count": 1, "path": "b"}]),
    ],
)
def test_prose_may_follow_and_a_tag_may_be_missing(text, content, calls):
    assert read("xml", SPEC, text) == ("", content, [("save", arguments) for arguments in calls])


def test_a_file_that_is_cut_after_an_example_does_not_look_whole():
    [call, arguments] = parse("xml", SPEC, f"{HEAD}So:\n{HEAD}a{END}\nand", is_cut=True)
    assert call == Call("save") and arguments.text.endswith("</tool_call>\\nand")
    assert parse("xml", SPEC, f"{HEAD}a{END}\nand", is_cut=True)[1:] == [Arguments('{"text": "a"}'), Content("and")]


def test_a_file_streams_past_tags_that_cannot_end_it():
    parser = REPLY_FORMATS["xml"].parser(SPEC)
    parser.add(HEAD)
    assert parser.add("4</parameter>\n<b/>\n</function>\nc") == [Arguments("4</parameter>\\n<b/>\\n</function>\\nc")]
    assert parser.add("\n</parameter>\n<parameter=path>\nd") == [Arguments('", "path": "d')]


@pytest.mark.parametrize("markers", [[], MARKERS], ids=["spelt", "special"])
def test_a_grammar_mends_a_call_that_ends_too_early_or_too_late(markers):
    vocabulary = Vocabulary(markers)
    spec = replace(STRICT, tools=(Tool("save", SCHEMA | {"required": ["text", "path"]}, True),))
    early = f"{HEAD}a{END}"
    assert not vocabulary.accepts("xml", spec, early) and not vocabulary.accepts("xml", spec, f"{early}\nmore{END}")
    late = f"{HEAD}a\n</parameter>\n<parameter=path>\nb\n</parameter>\n<parameter="
    assert not vocabulary.accepts("xml", spec, f"{late}other>\nc{END}")
    for text in (f"{early}\n<parameter=path>\nb{END}", f"{late}>\n</function>\n</tool_call>"):
        assert vocabulary.accepts("xml", spec, text)
        assert read("xml", spec, text) == ("", "", [("save", {"text": "a", "path": "b"})])


def branch(kind, value):
    return {"properties": {"kind": {"const": kind}, "value": value}}


UNION = {"oneOf": [{"$ref": "#/$defs/a"}, branch("b", INTEGER)], "$defs": {"a": branch("a", STRING)}}
CONDITION = {"if": {"properties": {"kind": {"const": "a"}}}, "then": branch("a", STRING), "else": branch("b", INTEGER)}
BY_PRESENCE = {
    "anyOf": [{"properties": {"id": kind}, "required": [key]} for key, kind in (("name", STRING), ("row", INTEGER))]
}
PATTERNS = {"patternProperties": {"^n_": INTEGER, "^s_[a-z]+$": STRING}, "additionalProperties": {"type": "boolean"}}


@pytest.mark.parametrize("schema", [UNION, CONDITION, {"allOf": [{"anyOf": UNION["oneOf"]}], "$defs": UNION["$defs"]}])
@pytest.mark.parametrize(("kind", "value"), [("a", "3"), ("b", 3)])
def test_another_parameter_decides_the_type_whichever_comes_first(schema, kind, value):
    assert_read_back(schema, {"kind": kind, "value": value})
    assert_read_back(schema, {"value": value, "kind": kind})


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        *(
            ({**OPEN_SCHEMA, keyword: [branch("a", {}), {"required": ["text"]}]}, {"count": 3, "data": [], "text": "3"})
            for keyword in ("anyOf", "oneOf", "allOf")
        ),
        ({"$ref": "#/$defs/a", "$defs": {"a": OPEN_SCHEMA}, "properties": {"n": INTEGER}}, {"count": 3, "n": 4}),
        ({"anyOf": [{"properties": {"a": STRING}}, {"properties": {"b": INTEGER}}]}, {"a": "1", "b": 2}),
        (BY_PRESENCE, {"id": "7", "name": "x"}),
        (BY_PRESENCE, {"id": 7, "row": "x"}),
        (PATTERNS, {"n_a": 1, "s_a": "1", "other": True}),
        ({"patternProperties": {"^(n_?)+$": INTEGER}}, {"n_n": 1}),
        ({"additionalProperties": True}, {"a": [1], "b": "text"}),
        ({"unevaluatedProperties": INTEGER, **OPEN_SCHEMA}, {"text": "1", "other": 1}),
        ({"dependentSchemas": {"a": {"properties": {"b": INTEGER}}}}, {"a": "1", "b": 1}),
    ],
)
def test_types_follow_the_shape_of_the_object(schema, arguments):
    assert_read_back(schema, arguments)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string", "nullable": True}, [None, "1"]),
        ({"enum": ["1", 2, "null", True]}, ["1", 2, "null", True]),
        ({"anyOf": [{"const": 0}, STRING]}, [0, "1", "false"]),
        ({"type": ["string", "integer"]}, [1, "1.5", "1\n", "1_000", "0x10"]),
        ({"allOf": [{"type": ["string", "number"]}, {"type": ["string", "null"]}]}, ["1", "null"]),
        ({"type": "string", "anyOf": [{"minLength": 1}, {"type": "integer"}]}, ["1"]),
        ({"pattern": "^[0-9]+$"}, ["1"]),
        ({}, ['"quoted"', "1, 2", {"a": 1}, 1.5]),
    ],
)
def test_types_follow_the_shape_of_the_value(schema, values):
    for value in values:
        assert_read_back({"properties": {"a": schema}}, {"a": value})


def chain(keyword, last):
    """28 definitions that each refer twice to the next."""
    links = {f"d{at}": {keyword: [{"$ref": f"#/$defs/d{at + 1}"} for _ in "ab"]} for at in range(28)}
    return {"$defs": links | {"d28": last}}


@pytest.mark.parametrize(
    "schema",
    [
        *({"$ref": "#/$defs/d0", **chain(keyword, branch("a", STRING))} for keyword in ("anyOf", "allOf")),
        {"properties": {"value": {"$ref": "#/$defs/d0"}}, **chain("oneOf", STRING)},
        {"anyOf": [{"$ref": "#"}, branch("a", STRING)]},
        {"properties": {"value": STRING}, "patternProperties": {"(a+)+$": {}, "a*" * 30 + "b": {}, "[": {}}},
    ],
)
def test_a_hostile_schema_still_gives_the_type(schema):
    assert_read_back(schema, {"kind": "a", "value": "3", "a" * 60 + "!": "x"})


def test_the_work_for_a_huge_schema_is_bounded_for_the_whole_reply(monkeypatch):
    steps, step = [], schemas.Parameters._step
    monkeypatch.setattr(schemas.Parameters, "_step", lambda *given: steps.append(1) or step(*given))
    spec = spec_of({"anyOf": [branch(str(at), STRING) for at in range(5000)]})
    text = write_calls("xml", [("save", {"kind": "x", "value": "y"})] * 50)
    assert parse("xml", spec, text) == [Call("save"), Arguments('{"kind": "x", "value": "y"}')] * 50
    assert len(steps) < 200_000


def test_a_grammar_takes_hundreds_of_parameters():
    schema = {"properties": {f"p{at}": STRING for at in range(400)}}
    text = write_calls("xml", [("save", {"p1": "a", "p399": "b"})])
    assert Vocabulary([]).accepts("xml", ReplySpec((Tool("save", schema, True),)), text)
