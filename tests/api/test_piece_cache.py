"""A prompt's known beginning is not parsed or tokenised again, but only for the same tenant and cache salt."""

import json
import random
import tracemalloc
from array import array

import pytest

from monoserve import LLM, SamplingParams
from monoserve.api import large_json
from monoserve.api.large_json import JsonText
from monoserve.core import piece_cache
from monoserve.core.piece_cache import PieceCache
from monoserve.text import cuts
from monoserve.text.encoder import Encoder
from monoserve.text.tokenizer import Tokenizer
from tests.chats import says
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


@pytest.fixture
def encoded(monkeypatch):
    """The lengths of the texts that are tokenised."""
    lengths, encode = [], Encoder._encodings
    monkeypatch.setattr(cuts, "PIECE", 32)
    monkeypatch.setattr(Encoder, "_encodings", lambda *given: (lengths.extend(map(len, given[1])), encode(*given))[1])
    return lengths


def words(seed):
    return " ".join(random.Random(seed).choices(["a", "bc", "def", "ghij"], k=100))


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


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_text_is_tokenised_once_for_each_tenant_and_salt(tenants, encoded, is_chat):
    text = words(is_chat)
    for end in (" one", " two"):
        prompt = {"messages": [says("user", text + end)]} if is_chat else {"prompt": text + end}
        expected = tenants.post("/tokenize", prompt, as_tenant("one"))["tokens"]
        for key, salt in [("one", ""), ("two", ""), ("one", "salt"), ("two", "salt")]:
            encoded.clear()
            body = prompt | {"cache_salt": salt, "max_tokens": 1, "return_token_ids": True}
            reply = tenants.post("/v1/chat/completions" if is_chat else "/v1/completions", body, as_tenant(key))
            assert (reply if is_chat else reply["choices"][0])["prompt_token_ids"] == expected
            assert sum(encoded) < 100 if end == " two" else sum(encoded) > len(text)


def test_an_llm_tokenises_a_text_once_for_each_salt(tiny, encoded):
    text, params = words(0), SamplingParams(max_tokens=1)
    with LLM(tiny, device="cpu", num_gpu_blocks_override=64) as llm:
        for salt, is_known in [("", False), ("", True), ("salt", False)]:
            encoded.clear()
            [output] = llm.generate({"prompt": text, "cache_salt": salt}, params)
            assert sum(encoded) == 0 if is_known else sum(encoded) > len(text)
            assert output.prompt_token_ids == Tokenizer(tiny).encode(text, True)
        for is_known in (False, True):
            encoded.clear()
            [output] = llm.chat([says("user", words(1))], params)
            assert sum(encoded) == 0 if is_known else sum(encoded) > len(words(1))
            assert output.prompt_token_ids == Tokenizer(tiny).encode(output.prompt, False)


def test_nothing_is_remembered_without_prefix_caching(tiny, parsed, encoded):
    with thread_server(tiny, enable_prefix_caching=False) as server:
        for _ in range(2):
            encoded.clear()
            server.post(RENDER, {"prompt": [299] * 1000})
            server.post(RENDER, {"prompt": words(0)})
    assert sum(parsed) > 2 * 4900 and sum(encoded) == len(words(0))


@pytest.mark.parametrize("unit", [b"1,", "a", "é", "😀"])
@pytest.mark.parametrize("length", [1, 1000])
def test_the_least_recently_used_pieces_go_and_memory_is_bounded(monkeypatch, unit, length):
    monkeypatch.setattr(piece_cache, "MAX_BYTES", 2**18)
    cache, computed = PieceCache(10), []

    def look_up(number):
        def compute(_):
            computed.append(number < 0)
            return [array("i", [number] * length)]

        assert cache.within(str(number).encode()).tokens([unit * (length + 1)], 0, compute)[0][0] == number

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
