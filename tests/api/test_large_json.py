"""Large JSON is read and written in pieces, with the same result as in one."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monoserve.api import large_json
from monoserve.api.encoding import LazyList, encode, event_pieces, named_event, pieces
from monoserve.api.large_json import JsonText
from monoserve.core.errors import InvalidRequest

TEXTS = st.text('a"\\,:[]{}\0\u2028é', max_size=8)
VALUES = st.recursive(
    st.integers() | TEXTS | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12
)
IDS = st.lists(st.integers(0, 200_000))
NOT_IDS = st.sampled_from(
    [[1, [2]], [[1], 2], [[[1]]], [[1], [[2]], [3]], [1.5], [2**31], [None], [[1], None, [2]], ["1"]]
)


def count(value):
    """As the limit counts: each object and array, and each comma."""
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(len(inner) - 1, 0) + sum(map(count, inner)) if isinstance(inner, list) else 0


@given(IDS | st.lists(IDS), VALUES, st.integers(1, 9), st.sampled_from([None, 1]))
def test_a_body_is_read_alike_in_slices_of_any_size(ids, other, size, indent):
    body = {"other": other, "prompt": ids}
    data = json.dumps(body, indent=indent).encode()
    num_values = count(body) - json.dumps(ids).count(",")
    limit = max(num_values, data.count(b":"))
    with mock.patch.multiple(large_json, _SLICE=size, MAX_VALUES=limit):
        fields = large_json.decode_object(JsonText(data + b" " * limit))
    assert fields["other"] == other
    assert [each if isinstance(each, int) else list(each) for each in fields["prompt"].packed] == ids
    with mock.patch.multiple(large_json, _SLICE=size, MAX_VALUES=num_values - 1), pytest.raises(InvalidRequest):
        large_json.decode_object(JsonText(data))


@given(NOT_IDS)
def test_what_only_looks_like_token_ids_is_left_for_the_usual_checks(prompt):
    data = json.dumps({"prompt": prompt}).encode() + b" " * large_json.MAX_VALUES
    assert large_json.decode_object(JsonText(data)) == {"prompt": prompt}


@given(VALUES, st.integers(1, 3))
def test_a_reply_is_the_same_in_pieces(value, batch):
    def lazy(each):
        if isinstance(each, list):
            return LazyList(each, lazy, batch)
        return {key: lazy(inner) for key, inner in each.items()} if isinstance(each, dict) else each

    content = {"type": "news", "value": value}
    assert json.loads(b"".join(pieces(lazy(content)))) == json.loads(encode(lazy(content))) == content
    assert b"".join(event_pieces(lazy(content), is_named=True)) == named_event(content)


def test_long_lists_of_ids_are_checked_like_short_ones(server):
    for count in (3, 1000):
        ids = [299] * count
        reply = server.post("/v1/completions", {"prompt": [*ids, 7.0], "max_tokens": 1, "return_token_ids": True})
        assert reply["choices"][0]["prompt_token_ids"] == [*ids, 7]
        for wrong in (-1, 10**6, 2**31, 2**32 + 7, -(2**32), 10**30):
            status, message = server.refusal("/v1/completions", {"prompt": [*ids, wrong, 7]})
            assert status == 400 and f"has token id {wrong};" in message
        for wrong in (True, 7.5, None, "7", [7]):
            assert server.refusal("/v1/completions", {"prompt": [*ids, wrong]})[0] == 400


def test_only_token_ids_may_be_more_than_the_limit(server):
    many = large_json.MAX_VALUES + 1
    cut = {"max_tokens": 0, "truncate_prompt_tokens": 2}
    assert server.post("/v1/completions", cut | {"prompt": [[7] * many, [8]]})["usage"]["prompt_tokens"] == 3
    assert server.post("/v1/completions", cut | {"prompt": "a", "user": "[0]," * many})["usage"]["prompt_tokens"] == 1
    assert server.post("/detokenize", {"tokens": [64] * many})["prompt"] == "a" * many
    assert server.call("/detokenize", {"tokens": [[1]], "user": " " * many})[0] == 400
    for fields in ({"user": [0] * many}, {"user": [[]] * many}, {"prompt": [[]] * many}):
        status, message = server.refusal("/v1/completions", cut | {"prompt": "a"} | fields)
        assert status == 400 and "JSON values" in message
