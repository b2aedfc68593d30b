"""`bench images`, and the checkpoint that it runs on. No test depends on how long anything takes."""

import asyncio
import base64
import json
import random
from dataclasses import replace

import aiohttp
import pytest
import transformers
from aiohttp import web
from aiohttp.test_utils import TestServer

from bench.__main__ import main
from bench.checkpoint import write_checkpoint
from bench.harness.client import Request, Target, complete
from bench.harness.pictures import Kind, image_parts
from bench.harness.script import greedy
from bench.serving import images
from bench.shapes import SHAPES
from tests.servers import thread_server

VOCAB = 400


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    shape = SHAPES["qwen3-vl-8b"]
    sizes = {"vocab_size": VOCAB, "eos_token_id": VOCAB - 1, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    sizes |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    tower = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 32}
    sizes["vision_config"] = shape["vision_config"] | tower | {"deepstack_visual_indexes": [0]}
    write_checkpoint(folder := tmp_path_factory.mktemp("tiny"), shape | sizes, merges=True)
    return folder


def serve(folder, most_pixels):
    kwargs = {"size": {"shortest_edge": most_pixels, "longest_edge": most_pixels}}
    return thread_server(folder, mm_processor_kwargs=kwargs, num_gpu_blocks_override=256)


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, 64 * 64) as server:
        yield server


@pytest.fixture
def run(monkeypatch, capsys):
    photo, screenshot = Kind(64, 64), Kind(96, 64, is_screenshot=True)
    small = {"kind": photo, "kinds": (photo, screenshot), "chats": 1, "turns": 3, "streams": 2, "requests": 2}
    for name, row in images.ROWS.items():
        changes = {key: value for key, value in small.items() if hasattr(row, key)}
        monkeypatch.setitem(images.ROWS, name, replace(row.stretched(1 / 8), **changes))
    monkeypatch.setattr(images, "STREAM_TOKENS", 1000)

    def run(servers, *rows):
        names = [f"{name}={server.url.rpartition(':')[2]}" for name, server in servers.items()]
        status = main(["images", *names, "--vocab-size", str(VOCAB - 4), "--rows", *rows])
        lines = capsys.readouterr().out.splitlines()
        table = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")][2:]
        return status, [json.loads(line) for line in lines if line.startswith("{")], table

    return run


def test_transformers_finds_every_weight_of_the_checkpoint(tiny):
    _, report = transformers.Qwen3VLForConditionalGeneration.from_pretrained(tiny, output_loading_info=True)
    assert not any(report.values())


def test_a_seed_gives_the_same_photos_which_are_distinct_and_of_a_real_size():
    urls = [part["image_url"]["url"] for _ in range(2) for part in image_parts(Kind(1024, 1024), 2, random.Random(0))]
    assert urls[:2] == urls[2:] and urls[0] != urls[1]
    assert all(200e3 < len(base64.b64decode(url.partition(",")[2])) < 400e3 for url in urls)


def test_each_kind_of_row_gets_its_figures(run, server):
    status, (_, turns, _), table = run({"ours": server}, "streams", "turns", "heavy")
    assert status == 0
    assert [row for row, *_ in table] == ["streams"] * 2 + ["turns"] + ["heavy"] * 4
    assert all(float(value.replace(",", "")) > 0 for *_, value in table)
    # A role's bytes, a colon and an end surround each message, and two marks surround a picture's 4 tokens.
    question, reply = 6 + 6 + 3, 11 + 8
    assert turns["prompt_tokens"] == sum(turn * question + (turn - 1) * reply + 10 for turn in (1, 2, 3))


def test_servers_that_resize_differently_are_not_compared(run, server, tiny):
    with serve(tiny, 128 * 128) as other:
        status, lines, table = run({"ours": server, "other": other}, "photo")
    assert (status, table) == (1, [])
    assert lines[-1]["prompt_tokens"]["ours"] < lines[-1]["prompt_tokens"]["other"]


def test_a_role_that_is_sent_early_is_not_the_first_token(monkeypatch):
    async def chat(_):
        role, token = ({"choices": [{"delta": {"content": text}, "finish_reason": None}]} for text in ("", "a"))
        events = [role, token, {"usage": {"prompt_tokens": 1, "completion_tokens": 1}}]
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    async def ask():
        (app := web.Application()).router.add_post("/v1/chat/completions", chat)
        request = Request.of(greedy(1, messages=[{"role": "user", "content": "a"}]))
        async with TestServer(app) as server, aiohttp.ClientSession() as session:
            return await complete(session, Target(str(server.make_url("/v1")), "m", VOCAB), request)

    monkeypatch.setattr(aiohttp.StreamReader, "iter_any", aiohttp.StreamReader.__aiter__)  # a line at a time
    timing, _ = asyncio.run(ask())
    assert len(timing.chunks) == 1
