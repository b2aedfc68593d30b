"""Schemas from the request to the masks, without a model. jsonschema judges the texts that the masks let through."""

import itertools
import json
import random
import re
from contextlib import closing, suppress
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from monoserve import InvalidRequest, StructuredOutputsParams
from monoserve.core.errors import GrammarFailed
from monoserve.text.grammars import patterns
from monoserve.text.grammars.compiler import GrammarCompiler, GrammarText
from monoserve.text.grammars.masks import GrammarState, MaskRequest, MaskWriter
from monoserve.text.grammars.rewrite import rewrite
from monoserve.text.grammars.sources import source_of
from monoserve.text.replies.spec import ReplySpec, Tool
from tests.replies.texts import REPLY_FORMATS, gemma_value, read, write_calls
from tests.schemas.corpus import CORPUS, MODELS

# Tokens that cross from one item of an array into the next, as those of real models do, and some that go further.
CROSSING = [
    '["',
    '",',
    '","',
    '", "',
    '"]',
    '"],',
    '],"',
    '"}',
    '":',
    ' "',
    ',"',
    ", ",
    'a"',
    'a",',
    'b","',
    '"a"',
    '""',
]
CROSSING += [
    '"","',
    '","a',
    '["a","a"',
    "[1,1",
    "1,",
    "0]",
    ",1",
    "1,1",
    ',"a","a"',
    "ab",
    "-0",
    "true",
    "false",
    "null",
]
CROSSING += [".txt"]
MARKERS = sorted({marker for reply_format in REPLY_FORMATS.values() for marker in reply_format.markers})
TOKENS = [bytes([byte]) for byte in range(256)] + [text.encode() for text in [*CROSSING, *MARKERS, "<end>"]]
END = len(TOKENS) - 1
SPECIAL = {marker: TOKENS.index(marker.encode()) for marker in MARKERS}
WEIGHTS = np.array([30 if re.search(rb'["\]},.:@/ab01]', text) else 1 if text.isalnum() else 0.1 for text in TOKENS])
WORDS = np.zeros((3, (len(TOKENS) + 31) // 32), np.uint32)
TEXT = {"type": "string"}
# They need a lookahead in the middle of a pattern, or a set of objects.
REFUSED_IF_STRICT = {"pydantic set_of_models": "uniqueItems", "zod4 duration": "pattern"}


@pytest.fixture(scope="module")
def compiler():
    special = frozenset([END, *SPECIAL.values()])
    tokenizer = SimpleNamespace(special_tokens=special, token_bytes=TOKENS.__getitem__, all_bytes=lambda _: TOKENS)
    with closing(GrammarCompiler(tokenizer, len(TOKENS), [END], 60)) as compiler:
        yield compiler


def formatted(compiler, schema):
    text = GrammarText.of([source_of(StructuredOutputsParams(json=schema), "format", compact=False)], "format")
    return text.wait_for(compiler.submit(text))


def calling(compiler, schema, strict, syntax="hermes", must_call=True):
    spec = ReplySpec((Tool("first", None, True), Tool("save", schema, strict))[must_call:], must_call, parallel=False)
    text = GrammarText.of(REPLY_FORMATS[syntax].grammar(spec, SPECIAL.get), "tools")
    return text.wait_for(compiler.submit(text)), spec


class Choice:
    writer = MaskWriter(WORDS)

    def __init__(self, grammar):
        params = SimpleNamespace(ignore_eos=False, min_tokens=0, stop_token_ids=())
        self.state = GrammarState(SimpleNamespace(grammar=grammar, params=params, stop_tokens={END}), [])

    def allowed(self, drafts=()):
        if failed := self.writer.write([MaskRequest(self.state, 0, drafts)]):
            raise failed[0]
        return np.unpackbits(WORDS[len(drafts)].view(np.uint8), bitorder="little").nonzero()[0].tolist()


def random_text(grammar, rng):
    choice = Choice(grammar)
    while END not in (allowed := choice.allowed()):
        choice.state.output += rng.choices(allowed, WEIGHTS[allowed])
        assert len(choice.state.output) < 5000
    return b"".join(TOKENS[token] for token in choice.state.output).decode()


def accepts(grammar, text):
    """With the longest token at each place."""
    choice, rest = Choice(grammar), text.encode()
    while rest:
        if not (fitting := [token for token in choice.allowed() if token != END and rest.startswith(TOKENS[token])]):
            return False
        choice.state.output.append(token := max(fitting, key=lambda token: len(TOKENS[token])))
        rest = rest[len(TOKENS[token]) :]
    return END in choice.allowed()


def judge(value, schema):
    """Python's regexes lack some of JavaScript's spellings, so those are respelt."""
    text = json.dumps(schema).replace("[^]", "(?s:.)")
    text = re.sub(r"(?<=[(|])\\\\p\{\w+\}", r"[\g<0>]", text)
    schema = json.loads(re.sub(r"\\\\p\{\w+\}", r"#*0-9\\\\x80-\\\\U0010ffff", text))
    checker = jsonschema.FormatChecker(["uuid", "ipv4", "ipv6"])
    jsonschema.validators.validator_for(schema)(schema, format_checker=checker).validate(value)


@pytest.mark.parametrize("name", CORPUS)
def test_an_everyday_schema_is_enforced(compiler, name):
    schema, rng = CORPUS[name], random.Random(name)
    loose, spec = calling(compiler, schema, strict=False)
    [(_, arguments)] = read("hermes", spec, random_text(loose, rng))[2]
    if keyword := REFUSED_IF_STRICT.get(name):
        with pytest.raises(InvalidRequest, match=f"`{keyword}` at the property 'value' of the tool 'save'"):
            calling(compiler, schema, strict=True)
        assert "value" in arguments
        return
    judge(arguments, schema)
    grammar = formatted(compiler, schema)
    for _ in range(3):
        judge(json.loads(random_text(grammar, rng)), schema)


@pytest.mark.parametrize("name", [name for name in CORPUS if name not in REFUSED_IF_STRICT])
def test_an_everyday_schema_is_enforced_in_gemmas_spelling(compiler, name):
    grammar, spec = calling(compiler, CORPUS[name], True, "gemma")
    [(_, arguments)] = read("gemma", spec, random_text(grammar, random.Random(name)))[2]
    judge(arguments, CORPUS[name])


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True} | more


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


SMALL = {"type": "integer", "minimum": -1, "maximum": 11}
SETS = [
    set_of(TEXT, minItems=6),
    set_of({"type": "string", "pattern": "^[ab]{0,2}$"}, minItems=7),
    set_of({"type": "string", "pattern": r'^[\n",\\\]]$'}, minItems=5),
    set_of({"enum": ["a", "ab", "b", "", 1, 10, None]}, minItems=7),
    set_of({"enum": ["a", 1]}),
    set_of({"const": "a"}),
    set_of(SMALL, minItems=13),
    set_of({"type": "integer"}, minItems=9),
    set_of({"type": ["boolean", "null"]}),
    {"type": "array", "items": set_of({"enum": ["a", "b"]}, minItems=2), "minItems": 3, "maxItems": 4},
    {"allOf": [record(a=set_of(SMALL)), record(a={"items": {"type": "integer", "maximum": 1}, "minItems": 3})]},
    {"anyOf": [record(a=set_of(SMALL, minItems=5), b={"const": 1}), record(a={"type": "array"}, b={"const": 2})]},
]


@pytest.mark.parametrize("schema", SETS, ids=range(len(SETS)))
def test_a_set_has_no_duplicate_and_no_dead_end(compiler, schema):
    grammar, rng = formatted(compiler, schema), random.Random(0)
    for _ in range(40):
        judge(json.loads(random_text(grammar, rng)), schema)


@pytest.mark.parametrize("values", [["", "a", "ab", "b", 'a"', "a,b", "é\n"], [0, 1, 10, -1, 11]])
def test_a_set_takes_any_distinct_items_in_any_order_and_a_list_beside_it_takes_all(compiler, values):
    items = {"type": "string" if "" in values else "integer"}
    grammar = formatted(compiler, record(text=TEXT, set=set_of(items), list={"type": "array", "items": items}))
    for chosen, commas in zip(itertools.product(values, repeat=3), itertools.cycle([",", ", "]), strict=False):
        value = {"text": "[1,1]", "set": chosen, "list": chosen}
        assert accepts(grammar, json.dumps(value, separators=(commas, ":"), ensure_ascii=False)) == (
            len(set(chosen)) == 3
        )


def test_a_second_spelling_is_no_way_round_a_set(compiler):
    grammar = formatted(compiler, set_of({"type": ["string", "integer"]}))
    assert accepts(grammar, r'["\n",0]')
    assert not any(accepts(grammar, text) for text in (r'["\n","\u000a"]', "[0,-0]", "[-0,0]"))


def test_the_tokens_that_models_use_between_items_stay_allowed(compiler):
    choice = Choice(formatted(compiler, set_of(TEXT)))
    choice.state.output += b'["a","ab'
    assert {b'",', b'","', b'", "', b'"]'} <= {TOKENS[token] for token in choice.allowed()}


def test_a_set_with_too_few_values_fails_its_request(compiler):
    with pytest.raises(GrammarFailed, match="no text can follow"):
        random_text(formatted(compiler, set_of({"type": "boolean"}, minItems=3)), random.Random(0))


def test_drafts_are_followed_only_outside_sets(compiler):
    choice = Choice(formatted(compiler, record(a=set_of(TEXT))))
    assert choice.allowed(list(b'{"')) == [token for token, text in enumerate(TOKENS) if text in (b"a", b'a"')]
    choice.state.output += b'{"a":["a","'
    assert not choice.allowed(list(b"a"))


@pytest.mark.parametrize("syntax", REPLY_FORMATS)
@pytest.mark.parametrize("must_call", [True, False])
def test_sets_hold_in_every_syntax_of_calls(compiler, syntax, must_call):
    schema = record(path=TEXT | {"format": "path"}, tags=set_of(TEXT))
    grammar, _ = calling(compiler, schema, True, syntax, must_call)
    prose = "" if must_call else 'I see ["b", "b"] and ["\n'
    for tags, is_valid in ((["a", "b"], True), (["a", "b", "a"], False)):
        call = write_calls(syntax, [("save", {"path": '["b", "b"] ["', "tags": tags})])
        call = call.replace(gemma_value(tags), json.dumps(tags))  # Gemma must write a set as JSON
        assert accepts(grammar, prose + call) == is_valid


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("pydantic path", "/tmp/a b", 1),
        ("pydantic uuid4", "0f8fad5b-d9cb-469f-a165-70867728950e", None),
        ("pydantic dict_by_literal", {"b": 1}, {"c": 1}),
        ("pydantic dict_by_date", {"2024-02-29": True, "2023-12-31": False}, {"2023-02-29": True}),
        ("pydantic dict_by_length", {"a": True, "abc": False}, {"abcd": True}),
        ("pydantic tagged_by_default", {"kind": "tagged"}, {}),
        ("pydantic tagged_recursive", {"op": "not", "inner": {"op": "not", "inner": {"op": "leaf"}}}, {"op": "not"}),
        ("zod4 password", "aaaaaa1A", "aaaaaaaA"),
        ("zod4 record", {"any key": 1}, {"a": "b"}),
        ("mcp not_hidden", "a.b", ".ab"),
        ("mcp not_a_value", "c", "b"),
        ("mcp one_of_two_keys", {"name": "a"}, {"id": "a", "name": "b"}),
        ("mcp dependent", {"b": True}, {"a": True}),
        ("mcp conditional", {"mode": "b"}, {"mode": "a"}),
    ],
)
def test_a_rewritten_schema_keeps_its_good_values(compiler, name, good, bad):
    grammar = formatted(compiler, CORPUS[name])
    assert accepts(grammar, json.dumps({"value": good})) and not accepts(grammar, json.dumps({"value": bad}))
    if model := MODELS.get(name.removeprefix("pydantic ")):
        model.model_validate_json(json.dumps({"value": good}))


@pytest.mark.parametrize(
    "pattern",
    [r"^(?!\.)(?!.*\.\.)[a.]*$", r"^(?!a\.$)", r"^(?!ab)", r"^(?!^[.b]*$)a?", r"^(?!a+$)", r"^(?=.*a)(?!.*b).{2}"],
)
def test_patterns_without_their_lookaheads_match_the_same_texts(compiler, pattern):
    grammar = formatted(compiler, TEXT | {"pattern": pattern})
    for text in ("".join(letters) for length in range(5) for letters in itertools.product("ab.", repeat=length)):
        assert accepts(grammar, f'"{text}"') == bool(re.search(pattern, text)), text


def test_references_by_id_anchor_and_pointer(compiler):
    inner = {"$id": "inner.json", "$defs": {"x": {"const": 1}}, "$ref": "#/$defs/x"}
    schema = record(a={"$ref": "inner.json"}, b={"$ref": "#two"}, c={"$ref": "#/properties/b"}, d={"$ref": "#/$defs/x"})
    schema |= {
        "$id": "urn:example/outer.json",
        "$defs": {"i": inner, "j": {"$anchor": "two", "const": 2}, "x": {"const": 3}},
    }
    assert json.loads(random_text(formatted(compiler, schema), random.Random(0))) == {"a": 1, "b": 2, "c": 2, "d": 3}


@pytest.mark.parametrize("more", [{}, {"additionalProperties": False}, {"required": ["a"]}])
@pytest.mark.parametrize("most", [2, 5])
def test_a_count_that_the_listed_properties_cannot_exceed_is_taken(compiler, more, most):
    schema = {"type": "object", "properties": {"a": SMALL, "b": SMALL}, "maxProperties": most} | more
    grammar = formatted(compiler, schema)
    assert accepts(grammar, '{"a":1}') and accepts(grammar, '{"a":1,"b":1}')
    assert not accepts(grammar, json.dumps(dict.fromkeys("abcdef"[: most + 1], 1)))


def test_keys_may_be_uris(compiler):
    names = {"format": "uri", "minLength": 1, "maxLength": 2083}
    grammar = formatted(compiler, {"type": "object", "propertyNames": names})
    good = ["https://1.example.com:8080/a%20b?c=d#e", "http://127.0.0.1", "file:///a", "urn:isbn:1", "mailto:a@b.c"]
    assert all(accepts(grammar, json.dumps({key: 1})) for key in good)
    bad = ["", "example.com", "http://", "http://a b", "http://a/%zz", "http://a/" + "b" * 2083]
    assert not any(accepts(grammar, json.dumps({key: 1})) for key in bad)
    assert re._parser.parse(patterns.KEY_FORMATS["uri"]).getwidth()[1] <= patterns.KEY_LENGTHS["uri"][1]


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels else TEXT


UNENFORCEABLE = [
    ("contains", {"type": "array", "contains": TEXT}),
    ("uniqueItems", set_of({"type": "number"})),
    ("not", {"not": {"minimum": 3}}),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
    ("pattern", TEXT | {"pattern": r"(a)\1"}),
    ("propertyNames", {"type": "object", "propertyNames": {"pattern": "a", "maxLength": 3}}),
    ("patternProperties", {"type": "object", "patternProperties": {"a": TEXT, "b": TEXT}}),
    ("minProperties", {"type": "object", "minProperties": 2}),
    ("minProperties", {"type": "object", "properties": {"a": TEXT, "b": TEXT}, "minProperties": 1}),
    ("maxProperties", {"type": "object", "properties": dict.fromkeys("abc", TEXT), "maxProperties": 2}),
    ("minLength", TEXT | {"minLength": 3, "maxLength": 2}),
    ("required", {"type": "object", "required": True}),
    ("type", {"type": "str"}),
    ("enum", {"enum": [2**60]}),
    ("$ref", {"$ref": "other.json"}),
    ("items", nested(70)),
]


@pytest.mark.parametrize("syntax", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize(("keyword", "part"), UNENFORCEABLE, ids=[keyword for keyword, _ in UNENFORCEABLE])
def test_a_strict_tool_is_refused_by_name_and_any_other_keeps_the_rest(compiler, syntax, keyword, part):
    schema = record(count=SMALL, outer=record(inner={"$ref": "#/$defs/it"})) | {"$defs": {"it": part}}
    with pytest.raises(
        InvalidRequest, match=re.escape(f"`{keyword}` at the property 'outer.inner' of the tool 'save'")
    ):
        calling(compiler, schema, True, syntax)
    grammar, spec = calling(compiler, schema, False, syntax)
    [(_, arguments)] = read(syntax, spec, random_text(grammar, random.Random(0)))[2]
    judge(arguments, schema | {"$defs": {"it": {}}})


def test_a_tool_that_is_not_strict_is_called_even_if_its_schema_is_too_much_work(compiler):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(15000)} | {"d15000": {}}
    schema = record(a={"$ref": "#/$defs/d0"}) | {"$defs": links}
    with pytest.raises(InvalidRequest, match="too long a chain"):
        calling(compiler, schema, strict=True)
    assert accepts(calling(compiler, schema, strict=False)[0], write_calls("hermes", [("save", {"a": 1})]))
    assert accepts(calling(compiler, schema, False, "gemma")[0], '<|tool_call>call:save{"a":1}<tool_call|>')


def test_rewriting_stays_linear_however_references_branch():
    def level(i):
        return {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2}

    definitions = {f"d{i}": level(i) for i in range(60)} | {"d60": TEXT}
    uses = {"a": set_of({"$ref": "#/$defs/d0"}), "b": {"propertyNames": {"$ref": "#/$defs/d0"}}}
    keyed = TEXT
    for _ in range(20):
        keyed = {"propertyNames": {"enum": list("abcdef")}, "additionalProperties": keyed}
    for schema in (record(**uses) | {"$defs": definitions}, keyed):
        assert len(json.dumps(rewrite(schema, "tools", "save", strict=False))) < 4 * len(json.dumps(schema))
    assert len(patterns.split_lookaheads("^" + "(?=a)" * 50_000 + "[" * 50_000)) == 50_001


def random_schema(rng, depth, junk=False):
    """Keywords in any mixture. With `junk`, some have values of the wrong kind."""

    def inner():
        return (
            random_schema(rng, depth - 1, junk) if depth else rng.choice([TEXT, SMALL, {"enum": ["a", "b", None]}, {}])
        )

    def keys():
        return rng.sample("ab", rng.randint(1, 2))

    makers = {
        "type": lambda: rng.choice(["object", "object", "array", "string", ["string", "null"]]),
        "enum": lambda: rng.sample(["a", "b", None, True], 2),
        "required": keys,
        "properties": lambda: {key: inner() for key in keys()},
        "propertyNames": lambda: rng.choice(
            [{"enum": keys()}, {"pattern": "^[ab]+$", "maxLength": 2}, {"minLength": 2}]
        ),
        "patternProperties": lambda: {"^a+$": inner()},
        "dependentRequired": lambda: {"a": ["b"]},
        "dependentSchemas": lambda: {"b": inner()},
        "uniqueItems": lambda: True,
        "minItems": lambda: 2,
        "pattern": lambda: "^(?!a$)[ab]{1,2}$",
        "$ref": lambda: "#/$defs/it",
        **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties", "not", "if", "then", "else"], inner),
        **dict.fromkeys(["anyOf", "allOf", "oneOf"], lambda: [inner(), inner()]),
    }
    wrong = [None, 1, True, "a", [], {}, [[]], [{}], {"a": 1}, {"a": []}]
    chosen = rng.sample(sorted(makers), rng.randint(1, 4))
    return {key: rng.choice(wrong) if junk and rng.random() < 0.3 else makers[key]() for key in chosen}


DEFINITIONS = {"$defs": {"it": {"properties": {"a": SMALL}, "additionalProperties": TEXT, "items": SMALL}}}


def test_a_random_schema_is_enforced_or_refused(compiler):
    rng, num_enforced = random.Random(0), 0
    for _ in range(100):
        schema = random_schema(rng, rng.randint(0, 1)) | DEFINITIONS
        with suppress(InvalidRequest):
            grammar = formatted(compiler, schema)
            num_enforced += 1
            for _ in range(5):
                jsonschema.Draft202012Validator(schema).validate(json.loads(random_text(grammar, rng)))
    assert num_enforced > 60


def test_no_junk_makes_a_tool_that_is_not_strict_fail(compiler):
    rng = random.Random(0)
    for _ in range(100):
        calling(compiler, record(a=random_schema(rng, 2, junk=True)) | DEFINITIONS, strict=False)
