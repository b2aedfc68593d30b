"""A prompt's known beginning is not parsed or tokenised again, but only for the same tenant and cache salt."""

import json
import random
import tracemalloc
from array import array

import pytest

from monoserve.api import large_json
from monoserve.api.large_json import JsonText
from monoserve.core import piece_cache
from monoserve.core.piece_cache import PieceCache
from tests.servers import thread_server

RENDER = "/v1/completions/render"


@pytest.fixture(scope="module")
def tenants(tiny):
    with thread_server(tiny, api_key=("one", "two")) as server:
        yield server


@pytest.fixture
def parsed(monkeypatch):
    """The lengths of the pieces of JSON that are parsed as ids."""
    lengths, parse_ids = [], large_json._parse_ids
    monkeypatch.setattr(large_json, "_SLICE", 256)
    monkeypatch.setattr(large_json, "_parse_ids", lambda numbers: (lengths.append(len(numbers)), parse_ids(numbers))[1])
    return lengths


def as_tenant(key):
    return {"Authorization": f"Bearer {key}"}


def test_lists_that_share_a_beginning_keep_their_own_ids(parsed):
    rng, cache, ids, num_bytes = random.Random(0), PieceCache(10_000), [], 0
    for _ in range(50):
        ids = ids[: rng.randint(len(ids) // 2, len(ids))] + rng.choices([1, 11, 111, 150_000], k=1000)
        data = json.dumps({"prompt": ids}).encode()
        assert large_json.decode_object(JsonText(data), cache)["prompt"].packed.tolist() == ids
        num_bytes += len(data)
    assert sum(parsed) < num_bytes / 2


def test_ids_are_parsed_once_for_each_tenant_and_salt(tenants, parsed):
    ids = random.Random(0).choices(range(257, 300), k=1000)
    for is_known in (False, True):
        for key, salt in [("one", ""), ("two", ""), ("one", "salt"), ("two", "salt")]:
            parsed.clear()
            body = {"prompt": [*ids, is_known + 1], "cache_salt": salt}
            assert tenants.post(RENDER, body, as_tenant(key))[0]["token_ids"] == body["prompt"]
            assert sum(parsed) < 300 if is_known else sum(parsed) > 4900


def test_nothing_is_remembered_without_prefix_caching(tiny, parsed):
    with thread_server(tiny, enable_prefix_caching=False) as server:
        for _ in range(2):
            server.post(RENDER, {"prompt": [299] * 1000})
    assert sum(parsed) > 2 * 4900


@pytest.mark.parametrize("unit", [b"1,", "a", "é", "😀"])
@pytest.mark.parametrize("length", [1, 1000])
def test_the_least_recently_used_pieces_go_and_memory_is_bounded(monkeypatch, unit, length):
    monkeypatch.setattr(piece_cache, "MAX_BYTES", 2**18)
    cache, computed = PieceCache(10), []

    def look_up(number):
        def compute():
            computed.append(number < 0)
            return array("i", [number] * length)

        assert cache.within(str(number).encode()).tokens(unit * (length + 1), 0, compute)[0] == number

    tracemalloc.start()
    try:
        for number in range(2000):
            look_up(number)
            look_up(-1)
        held = tracemalloc.get_traced_memory()[0] - 8 * len(computed)
    finally:
        tracemalloc.stop()
    assert 2**16 < held < 2**18 and sum(computed) == 1
    look_up(0)
    assert len(computed) == 2002
