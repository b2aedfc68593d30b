"""A real model through the official client, against transformers, in fp32."""

from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import transformers

from tests.checkpoints import SMOLLM, Reference
from tests.servers import thread_server

SYSTEM = {"role": "system", "content": "You answer questions for a museum's visitors, plainly and in full sentences."}
QUESTIONS = [
    "What is the capital of France?",
    "Describe how a steam engine turns heat into motion, step by step.",
    "Say hello in Japanese (こんにちは) and add an emoji 🦜.",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
]
CHATS = [[SYSTEM, {"role": "user", "content": question}] for question in QUESTIONS]
MAX_TOKENS = 32


@pytest.fixture(scope="module")
def expected():
    reference, tokenizer = Reference(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    answers = []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        tokens = reference.greedy(prompt, MAX_TOKENS, eos_token_id=tokenizer.eos_token_id)
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        answers.append((prompt, tokens, text, reference.score(prompt + tokens).tolist()))
    return answers


def ask(client, number, expected, stream):
    """Checks the answer, and returns its cached tokens."""
    prompt, tokens, text, logprobs = expected[number]
    options = {"model": "m", "messages": CHATS[number], "max_tokens": MAX_TOKENS, "temperature": 0, "logprobs": True}
    options["extra_body"] = {"return_token_ids": True}
    if stream:
        first, *replies = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    else:
        [first] = replies = [client.chat.completions.create(**options)]
    choices = [choice for reply in replies for choice in reply.choices]
    assert first.prompt_token_ids == prompt
    assert [token for choice in choices for token in choice.token_ids] == tokens
    assert "".join((choice.delta if stream else choice.message).content for choice in choices) == text
    ours = [entry.logprob for choice in choices for entry in choice.logprobs.content]
    error = max(abs(a - b) for a, b in zip(ours, logprobs[len(prompt) - 1 :], strict=True))
    print(f"largest logprob error: {error:.1e}")
    assert error < 1e-3
    return replies[-1].usage.prompt_tokens_details.cached_tokens


def crowd(server, expected):
    client = server.client()
    with ThreadPoolExecutor(len(CHATS)) as pool:
        return list(pool.map(lambda number: ask(client, number, expected, number % 2), range(len(CHATS))))


@pytest.mark.parametrize("loop", ["overlap", "sync"])
def test_alone_and_then_with_prefix_hits(expected, loop):
    with thread_server(SMOLLM, engine_loop=loop) as server:
        assert ask(server.client(), 1, expected, stream=False) == 0
        cached = crowd(server, expected)
    assert min(cached) >= 16
    assert cached[1] == (len(expected[1][0]) - 1) // 16 * 16


def test_in_a_crowd(expected):
    with thread_server(SMOLLM, enable_prefix_caching=False, block_size=64) as server:
        assert crowd(server, expected) == [0] * len(CHATS)


def test_with_small_chunks(expected):
    with thread_server(SMOLLM, max_num_batched_tokens=7) as server:
        crowd(server, expected)
        prompt, _, _, logprobs = expected[2]
        echoed = server.client().completions.create(model="m", prompt=prompt, echo=True, max_tokens=0, logprobs=0)
    assert echoed.choices[0].logprobs.token_logprobs == pytest.approx([None, *logprobs[: len(prompt) - 1]], abs=1e-3)


def test_under_preemption(expected):
    with thread_server(SMOLLM, num_gpu_blocks_override=9) as server:
        crowd(server, expected)
        assert server.model.engine.scheduler.table.num_preemptions > 0


def test_a_real_tokenizer_under_a_schema():
    class Answer(pydantic.BaseModel):
        capital: str

    with thread_server(SMOLLM) as server:
        chat = server.client().chat.completions
        reply = chat.parse(model="m", messages=CHATS[0], response_format=Answer, temperature=0, max_tokens=60)
    assert "Paris" in reply.choices[0].message.parsed.capital
