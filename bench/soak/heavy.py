"""The heavy requests of the flood. Each is at least ten times the size of the rounds' largest of its kind."""

import gzip
import itertools
import json
import random
from collections.abc import Callable
from typing import NamedTuple

from bench.responsive import heavy_schema, words
from bench.soak.answers import Json
from bench.soak.cases import CHAT, COMPLETIONS, RESPONSES
from bench.soak.servers import FLOOD_CONTEXT

_HUGE = 31 * 2**20  # just under the limit on a body
_HELLO: Json = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
_TOP = {"logprobs": True, "top_logprobs": 20, "max_tokens": 550, "ignore_eos": True}


class Heavy(NamedTuple):
    name: str
    path: str
    statuses: set[int]  # that it may get, besides 503
    make: Callable[[], bytes]  # its body, compressed


def _fixed(name: str, path: str, statuses: set[int], body: Json) -> Heavy:
    data = _pack(body)
    return Heavy(name, path, statuses, lambda: data)


def _pack(body: Json) -> bytes:
    return gzip.compress(json.dumps(body, separators=(",", ":")).encode(), compresslevel=1)


def large_bodies(rng: random.Random) -> list[Heavy]:
    ids, text = rng.choices(range(100, 2000), k=1000), " ".join(words(200))
    results = [{"role": "tool", "tool_call_id": "a", "content": "done"}]
    return [
        _fixed("31 MiB of padding", COMPLETIONS, {200}, {"prompt": "Hello", "user": " " * _HUGE}),
        _fixed("31 MiB of one digit", COMPLETIONS, {400}, {"prompt": "1" * _HUGE}),
        _fixed("the same to /tokenize", "/tokenize", {400}, {"prompt": "1" * _HUGE}),
        _fixed("6 million token ids", COMPLETIONS, {400}, {"prompt": ids * 6000}),
        _fixed("10 million arrays", COMPLETIONS, {400}, {"prompt": "Hello", "user": [[]] * 10**7}),
        _fixed("60,000 tool messages", CHAT, {400}, {"messages": _HELLO["messages"] + results * 60_000}),
        _fixed("2 MB to /tokenize", "/tokenize", {200}, {"prompt": text * 1500, "return_token_strs": True}),
        _fixed(
            "5 MB, truncated", RESPONSES, {200}, {"input": text * 4000, "truncate_prompt_tokens": 64, "max_tokens": 4}
        ),
    ]


def big_logprobs(rng: random.Random) -> list[Heavy]:
    scored = {"prompt": rng.choices(range(100, 2000), k=4000), "n": 16, "max_tokens": 0, "echo": True, "logprobs": 20}
    return [
        _fixed("16 choices of logprobs", CHAT, {200}, _HELLO | _TOP | {"n": 16}),
        _fixed("the same, streamed", CHAT, {200}, _HELLO | _TOP | {"n": 16, "stream": True}),
        _fixed("1,024 choices of logprobs", CHAT, {200, 400}, _HELLO | _TOP | {"n": 1024}),
        _fixed("16 scored prompts", COMPLETIONS, {200}, scored),
    ]


def heavy_schemas(rng: random.Random) -> list[Heavy]:
    serial = itertools.count()

    def doubling(levels: int) -> bytes:
        """Its grammar doubles with each level. The key makes it new to every cache."""
        key = f"key{next(serial)}"
        inner = [{"$ref": f"#/$defs/level{level + 1}", "type": "object"} for level in range(levels)]
        defs: Json = {f"level{i}": {"properties": {key: each, "other": each}} for i, each in enumerate(inner)}
        schema = {"$defs": defs | {f"level{levels}": {"type": "object"}}, "$ref": "#/$defs/level0"}
        return _pack(_HELLO | {"structured_outputs": {"json": schema}})

    wide = [_pack(heavy_schema()) for _ in range(8)]
    return [
        Heavy("a schema of 12 doublings", CHAT, {200, 400}, lambda: doubling(12)),
        Heavy("a schema of 28 doublings", CHAT, {200, 400}, lambda: doubling(28)),
        Heavy("a schema of 6,000 alternatives", CHAT, {200, 400}, lambda: rng.choice(wide)),
    ]


def long_prompts(rng: random.Random) -> list[Heavy]:
    length = FLOOD_CONTEXT - 192
    prompts = [rng.choices(range(100, 2000), k=length) for _ in range(64)]
    chat = {"messages": [{"role": "user", "content": " ".join(words(length // 6))[: length - 100]}]}
    return [
        _fixed("64 long prompts", COMPLETIONS, {200}, {"prompt": prompts, "max_tokens": 4}),
        _fixed("a long prompt, echoed 64 times", COMPLETIONS, {200}, {"prompt": prompts[0], "n": 64, "echo": True}),
        _fixed("a long chat", CHAT, {200}, _HELLO | chat),
    ]


WAVES = {
    "large bodies": large_bodies,
    "big logprob replies": big_logprobs,
    "heavy schemas": heavy_schemas,
    "long prompts": long_prompts,
}
