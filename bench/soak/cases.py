"""The requests that the traffic is drawn from, and their expected answers.

A plain server answers each case, and a case is kept only if no rounding could change its answer. The order of float32
sums depends on the batch, which moves a logit by about 1e-6. So a greedy case is kept only if each token leads the
next by far more. A server does not show a sampled case's noise. Such a case is kept if it gives the same text at a
slightly higher and a slightly lower temperature, which moves every near tie between two tokens both ways.
"""

import asyncio
import random
import string
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np
from numpy.typing import NDArray

from bench.soak.answers import Answer, Json, read_answer
from bench.soak.servers import ADAPTERS, MODEL

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
ROUTES = {"completion": COMPLETIONS, "chat": CHAT, "response": RESPONSES}
_SHARES = {
    "n > 1": 0.2,
    "logprobs": 0.6,
    "echo": 0.4,
    "grammar": 0.2,
    "adapter": 0.3,
    "stop string": 0.15,
    "seeded sampling": 0.3,
    "penalties": 0.15,
    "shared prefix": 0.35,
    "long prompt": 0.35,
}
TRAITS = (*ROUTES, *_SHARES)
_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "sure": {"type": "boolean"}},
    "required": ["name", "sure"],
    "additionalProperties": False,
}
# The last repeats itself, so that some draft tokens are accepted whatever the weights are.
_GRAMMARS = ({"json": _SCHEMA}, {"regex": "( [0-9a-f]{3,5}){20}"}, {"choice": ["yes", "no"]}, {"regex": "(xyz){12}"})
LEAST_MARGIN = 2e-4
_NUDGE = 2e-3  # of the temperature
_AT_ONCE = 8


@dataclass
class Case:
    name: str
    path: str
    body: Json
    traits: set[str]
    expected: Answer = field(default_factory=Answer)
    states: NDArray[np.float32] | None = None  # the hidden states, as they were first saved


def with_logprobs(path: str, body: Json, count: int) -> Json:
    spellings: dict[str, Json] = {
        COMPLETIONS: {"logprobs": count, "return_tokens_as_token_ids": True},  # or equal spellings would merge
        CHAT: {"logprobs": True, "top_logprobs": count},
        RESPONSES: {"include": ["message.output_text.logprobs"], "top_logprobs": count},
    }
    return body | spellings[path]


def make_cases(rng: random.Random, count: int, block_size: int) -> list[Case]:
    """Returns random cases whose lengths scale with the block size. Each character of a prompt is one token."""
    prefixes = [_text(rng, blocks * block_size) for blocks in (2, 5, 9)]
    return [_case(f"case {number}", rng, block_size, prefixes) for number in range(count)]


def _text(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_letters + string.digits + " ", k=length))


def _traits(rng: random.Random, route: str) -> set[str]:
    traits = {route} | {trait for trait, share in _SHARES.items() if rng.random() < share}
    if traits & {"grammar", "seeded sampling", "penalties"}:  # the plain server's logprobs come after these
        traits.discard("logprobs")
    if not traits >= {"completion", "logprobs"} or "stop string" in traits:
        traits.discard("echo")
    if route == "response":
        traits.discard("n > 1")
    return traits


def _case(name: str, rng: random.Random, block_size: int, prefixes: list[str]) -> Case:
    route = rng.choice(["completion", "completion", "chat", "response"])
    path, traits = ROUTES[route], _traits(rng, route)
    least, most = (6, 20) if "long prompt" in traits else (0, 2)
    prompt = rng.choice(prefixes) if "shared prefix" in traits else ""
    prompt += _text(rng, rng.randint(least * block_size + 1, most * block_size))
    num_tokens = rng.randint(block_size // 4, 3 * block_size)
    spellings: dict[str, Json] = {
        COMPLETIONS: {"prompt": prompt, "max_tokens": num_tokens},
        CHAT: {"messages": [{"role": "user", "content": prompt}], "max_completion_tokens": num_tokens},
        RESPONSES: {"input": prompt, "max_output_tokens": num_tokens},
    }
    # Random weights give flat logits, so at a usual temperature the noise alone would choose, and hide a wrong KV.
    options: dict[str, dict[str, Any]] = {
        "n > 1": {"n": rng.randint(2, 3)},
        "echo": {"echo": True},
        "grammar": {"structured_outputs": rng.choice(_GRAMMARS)},
        "adapter": {"model": rng.choice(ADAPTERS)},
        "seeded sampling": {"temperature": 0.1, "seed": rng.getrandbits(32), "top_k": rng.choice([0, 40])},
        "penalties": {"repetition_penalty": 1.2, "frequency_penalty": 0.1},
    }
    body = {"model": MODEL, "temperature": 0} | spellings[path]
    for trait, fields in options.items():
        body |= fields if trait in traits else {}
    if "logprobs" in traits:  # an echo is the bulky reply that fills the buffers of a client who does not read
        body = with_logprobs(path, body, 20 if "echo" in traits else rng.randint(1, 5))
    return Case(name, path, body, traits)


async def settle_cases(session: aiohttp.ClientSession, root: str, cases: list[Case]) -> list[Case]:
    """Fills in each case's expected answer, and returns the cases that have no near tie.

    The server must give processed logprobs, so that a margin is between the scores that chose the token.
    """
    turns = asyncio.Semaphore(_AT_ONCE)

    async def ask(case: Case, body: Json) -> Answer:
        async with turns, session.post(root + case.path, json=body) as response:
            if response.status != 200:
                raise RuntimeError(f"the plain server refused {case.name}: {await response.text()}")
            return read_answer(await response.read(), is_stream=False)

    async def settle(case: Case) -> bool:
        if "stop string" in case.traits:
            text = (await ask(case, case.body)).choices[0].text
            case.body["stop"] = text[len(text) // 2 :][:5]
        case.expected = await ask(case, case.body)
        if temperature := case.body["temperature"]:
            nudged = [case.body | {"temperature": temperature * (1 + sign * _NUDGE)} for sign in (-1, 1)]
            return [await ask(case, body) for body in nudged] == [case.expected] * 2
        scored = await ask(case, with_logprobs(case.path, case.body | {"echo": False}, 2))
        return all(margin >= LEAST_MARGIN for choice in scored.choices.values() for margin in choice.margins)

    return [case for case, is_clear in zip(cases, await asyncio.gather(*map(settle, cases)), strict=True) if is_clear]
