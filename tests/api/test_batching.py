"""While other requests are open, short prompts are tokenised in batches. That must change no prompt and no error."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from monoserve.api.piece_batcher import PieceBatcher
from monoserve.core.errors import InvalidRequest
from monoserve.core.memory_budget import MemoryBudget
from monoserve.core.piece_cache import PieceCache
from monoserve.text.encoder import UNLIMITED
from tests.api.sockets import connect, head
from tests.servers import wait_until

BRIEF = {"max_tokens": 1, "return_token_ids": True}


@contextmanager
def crowded(server):
    """Keeps another request open, whose body never comes."""
    with connect(server, head(100)):
        wait_until(lambda: server.post("/load", None)["server_load"])
        yield


def text(number, num_words=60):
    return " ".join(f"w{number}é{word}"[word % 3 :] for word in range(num_words))


def chat(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.fixture
def threads(server, monkeypatch):
    """The names of the threads that call the tokenizer."""
    encoder, names = server.model.tokenizer.encoder, []
    encodings = encoder._encodings

    def noted(texts, *rest):
        names.extend([threading.current_thread().name.partition("_")[0]] if texts else [])
        return encodings(texts, *rest)

    monkeypatch.setattr(encoder, "_encodings", noted)
    return names


def test_a_crowd_gets_the_prompts_that_tokenize_gives(server, threads):
    bodies = [chat(text(n)) if n % 2 else {"prompt": text(n)} for n in range(24)]

    def prompt_of(body):
        if "prompt" in body:
            return server.post("/v1/completions", body | BRIEF)["choices"][0]["prompt_token_ids"]
        return server.post("/v1/chat/completions", body | BRIEF)["prompt_token_ids"]

    with crowded(server), ThreadPoolExecutor(12) as pool:
        prompts = list(pool.map(prompt_of, bodies))
    assert set(threads) == {"pieces"}
    assert prompts == [server.post("/tokenize", body)["tokens"] for body in bodies]


@pytest.mark.parametrize("reason", ["a control token", "truncation"])
def test_a_prompt_that_no_batch_takes_keeps_its_tokens(server, threads, reason):
    spelling = server.model.tokenizer.named_tokens["eos_token"]
    fields = chat(text(50)) | {"truncate_prompt_tokens": 1000} if reason == "truncation" else chat(text(51) + spelling)
    with crowded(server):
        reply = server.post("/v1/chat/completions", fields | BRIEF | {"user": " " * 3000})
    assert "pieces" not in threads
    assert reply["prompt_token_ids"] == server.post("/tokenize", {"messages": fields["messages"]})["tokens"]


def test_a_larger_body_that_no_batch_takes_is_not_tokenised_on_the_event_loop(server, threads):
    with crowded(server):
        server.post("/v1/completions", {"prompt": [text(52), text(53)], "user": " " * 3000} | BRIEF)
    assert set(threads) == {"bodies"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", chat(text(54, 600))),
        ("/v1/chat/completions", {"messages": [{"role": "nobody", "content": text(55)}]}),
        ("/v1/responses", {"input": text(56, 600)}),
        ("/v1/messages", chat(text(57, 600))),
    ],
)
def test_a_refusal_is_the_same_in_a_crowd(server, path, body):
    with crowded(server):
        status, refusal = server.call(path, body)
    assert (status, refusal) == (400, server.call(path, body)[1])


class Batches:
    """A batcher whose first batch waits until the test lets it go on."""

    def __init__(self, server, monkeypatch, budget=None):
        encoder, self.sizes, self.may_go_on = server.model.tokenizer.encoder, [], threading.Event()
        self.batcher, self.cache = PieceBatcher(encoder, budget or MemoryBudget()), PieceCache(10_000)
        together = encoder.together

        def held(pieces, limits):
            self.sizes.append(len(pieces))
            self.may_go_on.wait(60)
            return together(pieces, limits)

        monkeypatch.setattr(encoder, "together", held)

    async def order(self, *texts):
        tasks = [asyncio.create_task(self.batcher.cache(each, UNLIMITED, self.cache)) for each in texts]
        for _ in range(3):
            await asyncio.sleep(0)
        return tasks


def test_those_who_wait_share_the_next_batch_and_those_who_leave_are_left_out(server, monkeypatch):
    batches, texts = Batches(server, monkeypatch), [text(n) for n in range(6)]

    async def main():
        tasks = await batches.order(*texts[:2]) + await batches.order(*texts[2:])
        tasks.pop(0).cancel()
        tasks.pop().cancel()
        batches.may_go_on.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [True] * 4
    assert (batches.sizes, batches.cache.lacking(texts)) == ([2, 3], texts[-1:])


def test_a_batch_is_bounded_and_claims_its_memory_only_while_it_runs(server, monkeypatch):
    batches = Batches(server, monkeypatch, budget := MemoryBudget())

    async def main():
        batches.may_go_on.set()
        return await asyncio.gather(*await batches.order(*(f"{n:01000}" for n in range(40))))

    assert all(asyncio.run(main()))
    assert (batches.sizes, budget.used, budget.turnover > 40_000) == ([32, 8], 0, True)


def test_a_text_that_fails_its_batch_fails_no_other(server, monkeypatch):
    batches, good, bad = Batches(server, monkeypatch), text(0), text(1) + "\ud800"
    encoder = server.model.tokenizer.encoder

    async def main():
        batches.may_go_on.set()
        return await asyncio.gather(*await batches.order(good, bad))

    assert all(asyncio.run(main()))
    assert encoder.packed(good, False, UNLIMITED, batches.cache).tolist() == encoder.tokens(good, False)
    with pytest.raises(InvalidRequest, match="surrogate"):
        encoder.packed(bad, False, UNLIMITED, batches.cache)
