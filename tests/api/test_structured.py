"""Structured output over HTTP. The model is random, so whatever is right about its text is the grammar's doing."""

import enum
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.checkpoints import EOS
from tests.servers import thread_server

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Go on."}]
WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, ok={"type": "boolean"}),
    record(a=DIGIT, b=WORD, c={"type": "null"}) | {"required": ["b"]},
    record(**{'é"\n': record(inner=record(deep=DIGIT))}),
    record(text={"type": "string"}, number={"type": "number"}),
    {"type": "string", "minLength": 3, "maxLength": 9},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"type": "integer", "exclusiveMinimum": -40, "maximum": 1234, "multipleOf": 7},
    {"type": "number", "minimum": 0.25, "exclusiveMaximum": 3},
    {"type": ["boolean", "null"]},
    {"enum": ["red", "<|end|>", "你好", 3, None, [1], {"a": 2}]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, {"const": 7}], "items": False, "minItems": 2},
    {"anyOf": [record(x=DIGIT), WORD, {"type": "array", "maxItems": 0}]},
    {"oneOf": [record(kind={"const": "a"}, a=DIGIT), record(kind={"const": "b"}, b=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, DIGIT]})}, "$ref": "#/$defs/node"},
    {"type": "object", "patternProperties": {"^k[0-9]$": DIGIT}, "additionalProperties": False, "maxProperties": 3},
    {"type": "array", "items": DIGIT, "uniqueItems": True, "minItems": 9},
    {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": WORD | {"format": "path"}},
]


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


def brief(server):
    """A bias against padding and for closing marks, so that replies end soon."""
    biases = dict.fromkeys(" \t\n", -5) | dict.fromkeys('"]},', 4)
    return {str(server.model.tokenizer.encode(mark, False)[0]): bias for mark, bias in biases.items()} | {str(EOS): 3}


def texts(server, **fields):
    reply = server.post(CHAT, {"messages": ASK, "seed": 0, "logit_bias": brief(server)} | fields)
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [choice["message"]["content"] for choice in reply["choices"]]


def test_sampled_replies_under_varied_schemas_all_validate(server):
    with ThreadPoolExecutor(5) as threads:
        replies = list(threads.map(lambda schema: texts(server, n=10, **formatted(schema)), SCHEMAS))
    for schema, its_replies in zip(SCHEMAS, replies, strict=True):
        for text in its_replies:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    everything = [text for its_replies in replies for text in its_replies]
    assert len(everything) == 10 * len(SCHEMAS) and len(set(everything)) > 140


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: Annotated[int, pydantic.Field(ge=0, le=30)] | None


class Owner(pydantic.BaseModel):
    name: str
    colour: Colour
    pets: Annotated[list[Pet], pydantic.Field(min_length=1, max_length=2)]


def test_parse_and_the_streaming_helper_give_the_same_pydantic_model(server):
    chat = server.client().chat.completions
    options = {"model": "m", "messages": ASK, "response_format": Owner, "seed": 1, "logit_bias": brief(server)}
    parsed = chat.parse(**options).choices[0].message.parsed
    with chat.stream(**options) as stream:
        [done] = [event for event in stream if event.type == "content.done"]
    assert isinstance(parsed, Owner) and done.parsed == parsed


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+\n\."}, r"[0-9]{3}/[a-c]+\n\."),
        ({"choice": ["yes", "yes please", "", 'a"\\\x7f']}, r'yes|yes please||a"\\\x7f'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= [a-z]{1,4}'}, "SELECT [a-z]{1,4}"),
        ({"json": json.dumps(record(a=DIGIT)), "disable_any_whitespace": True}, r'\{"a":\d\}'),
        ({"json": {"const": [1]}, "whitespace_pattern": "_"}, r"\[_?1_?\]"),
        ({"json": {"type": "object", "properties": {}}, "disable_additional_properties": True}, r"\{\s*\}"),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
)
def test_structured_outputs_on_both_routes(server, asked, pattern):
    body = {"prompt": "a", "max_tokens": 900, "seed": 0, "logit_bias": brief(server), "structured_outputs": asked}
    completed = server.post("/v1/completions", body)["choices"][0]["text"]
    for text in [completed, *texts(server, n=4, structured_outputs=asked)]:
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"exclusiveMinimum": 1, "minimum": -3, "exclusiveMaximum": 1.5},
        {"minimum": -1.5, "exclusiveMaximum": -1},
        {"type": "integer", "minimum": 2**60 + 1, "maximum": 2**60 + 10**6},
    ],
)
def test_a_model_that_wants_to_stop_on_a_bound_cannot(server, bounds):
    zero, schema = str(server.model.tokenizer.encode("0", False)[0]), {"type": "number"} | bounds
    for text in texts(server, n=4, logit_bias={str(EOS): 100, zero: 12}, frequency_penalty=2, **formatted(schema)):
        jsonschema.validate(json.loads(text), schema)


def test_json_object(server):
    for text in texts(server, n=4, response_format={"type": "json_object"}):
        assert isinstance(json.loads(text), dict)


def test_padding_is_bounded_and_a_cut_reply_says_length(server):
    space = str(server.model.tokenizer.encode(" ", False)[0])
    [text] = texts(server, logit_bias={space: 100}, **formatted(record(a={"const": 1})))
    assert text == '{ "a" : 1 }'
    [choice] = server.post(CHAT, {"messages": ASK, "max_tokens": 3} | formatted(SCHEMAS[0]))["choices"]
    assert choice["finish_reason"] == "length"


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels > 1 else DIGIT


def chain(links):
    return {
        "$defs": {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(links)} | {f"d{links}": {}},
        "$ref": "#/$defs/d0",
    }


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (record(a={"type": "array", "uniqueItems": True}), "`uniqueItems` at the property 'a'"),
        (record(a={"not": DIGIT}), "`not`"),
        ({"if": DIGIT, "then": DIGIT}, "`if`"),
        ({"oneOf": [DIGIT, {"type": "number"}]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "#/elsewhere/0", "elsewhere": [{"type": "object", "minProperties": 2}]}, "minProperties"),
        ({"enum": [[2**60 + 1]]}, "enum"),
        ({"type": "array", "contains": DIGIT, "x-guidance": {"lenient": True}}, "contains"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"enum": []}, "Unsatisfiable"),
        (nested(65), "64 levels"),
        ({"const": "a" * 2**20}, "1 MiB"),
        (chain(15000), "too long a chain"),  # compiled in the server, it would overflow the stack
    ],
)
def test_what_cannot_be_enforced_is_named(server, schema, words):
    status, reply = server.call(CHAT, {"messages": ASK, "stream": True} | formatted(schema))
    assert (status, reply["error"]["param"]) == (400, "response_format") and words in reply["error"]["message"]


@pytest.mark.parametrize(
    "asked",
    [
        {"regex": "("},
        {"choice": []},
        {"grammar": "start: nowhere"},
        {"grammar": "root ::= ("},
        {"json": "{"},
        {"json": "[]"},
        {"regex": "a", "choice": ["a"]},
        {"disable_any_whitespace": True},
        {"structural_tag": "{}"},
    ],
)
def test_a_bad_structured_outputs_is_refused(server, asked):
    status, reply = server.call(CHAT, {"messages": ASK, "structured_outputs": asked})
    assert (status, reply["error"]["param"]) == (400, "structured_outputs")


@pytest.mark.parametrize("kind", ["json_object", "text"])
def test_a_schema_that_the_formats_type_would_ignore_is_refused(server, kind):
    wanted = {"name": "it", "schema": DIGIT}
    status, message = server.refusal(CHAT, {"messages": ASK, "response_format": {"type": kind, "json_schema": wanted}})
    assert status == 400 and f"response_format of type {kind} takes no schema" in message
    status, message = server.refusal("/v1/responses", {"input": "a", "text": {"format": {"type": kind} | wanted}})
    assert status == 400 and f"text.format of type {kind} takes no schema" in message


def test_the_deepest_schema_allowed_works(server):
    assert isinstance(json.loads(texts(server, **formatted(nested(64)))[0]), list)


def test_a_grammar_that_fails_in_mid_stream_ends_it_with_an_error(server):
    body = {"messages": ASK, "structured_outputs": {"grammar": 'start: "abc" loop\nloop: loop "x"'}}
    assert server.refusal(CHAT, body)[0] == 400
    assert "grammar" in server.post(CHAT, body | {"stream": True})[-1]["error"]["message"]


def test_the_servers_own_options(tiny):
    with thread_server(
        tiny, structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True}
    ) as server:
        space = str(server.model.tokenizer.encode(" ", False)[0])
        assert texts(server, logit_bias={space: 100}, **formatted(record(a={"const": 1}))) == ['{"a":1}']
