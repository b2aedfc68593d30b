"""The examples of docs/extending.md, and a user's own tier."""

import asyncio
import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from monoserve import LLM, SamplingParams
from monoserve.connectors import Connector, Needs
from monoserve.core.errors import StartupError
from tests.checkpoints import random_tokens
from tests.connectors.states import assert_file, path_of
from tests.pair.router import PATH, Growth, ask, tokens, wait_until_quiet
from tests.servers import command_server

DOC = (Path(__file__).parents[2] / "docs/extending.md").read_text()


@pytest.fixture
def examples(tmp_path, monkeypatch):
    (tmp_path / "my_module.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", DOC, re.DOTALL)))
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def assert_mean(reply, reference, prompt, layer):
    mean = torch.tensor(reply["kv_transfer_params"]["mean_state"])
    torch.testing.assert_close(mean, reference.hidden_states(prompt)[:, layer].mean(0), atol=1e-4, rtol=1e-4)


def test_both_examples_from_the_command_line(examples, tiny, reference):
    flags = ("--device=cpu", "--engine-loop", "my_module:LoggingLoop", "--connector", "my_module:MeanState")
    environment = os.environ | {"PYTHONPATH": f"{examples}:{os.getenv('PYTHONPATH', '')}"}
    with command_server(tiny, *flags, env=environment, stderr=subprocess.PIPE) as server:
        reply = server.post(PATH, ask(prompt := random_tokens(600)))
        server.process.kill()
        assert "512 tokens for 1 rows" in server.process.stderr.read()
    assert reply["choices"][0]["token_ids"] == reference.greedy(prompt, 6)
    assert_mean(reply, reference, prompt, 1)


def test_the_connector_with_arguments_beside_one_that_saves_output_too(examples, start, reference, folder):
    config = json.loads(re.search(r"""'(\{"kv_connector": "MeanState".*?)'""", DOC, re.DOTALL)[1])
    server = start(kv_transfer_config=config, hidden_states_dir=str(folder), hidden_states_layers=2)
    body = ask(prompt := random_tokens(40), n=2, kv_transfer_params={"include_output_tokens": True})
    reply = server.post(PATH, body)
    assert_mean(reply, reference, prompt, 2)
    assert_file(path_of(reply), reference, prompt + reply["choices"][0]["token_ids"][:-1], [2])
    assert server.metrics()["hidden_states_pool_usage_perc"] == 0


class Attic(Connector):
    needs = Needs(evicted_blocks=True)
    mood = "willing"

    def attach(self, engine):
        self.engine, self.kept = engine, {}

    def evicting(self, blocks):
        pool = self.engine.pool
        self.kept |= (made := {key.hash: torch.empty_like(pool[0]) for key in blocks.values()})
        self.engine.fence(self.engine.transfer(lambda: [made[key.hash].copy_(pool[b]) for b, key in blocks.items()]))

    def count_blocks(self, hashes):
        return next((index for index, each in enumerate(hashes) if each not in self.kept), len(hashes))

    async def recall(self, hashes, blocks):
        count = self.count_blocks(hashes)
        hashes, blocks = hashes[:count], blocks[:count]

        def fill():
            for block_hash, block in zip(hashes, blocks, strict=True):
                self.engine.pool[block] = self.kept[block_hash] if self.mood == "willing" else torch.nan

        await self.engine.transfer(fill).wait()
        await asyncio.sleep(3600 * (self.mood == "silent"))
        return {"willing": len(blocks), "empty-handed": 0}[self.mood]


@pytest.mark.parametrize(("mood", "expected"), [("willing", 96), ("empty-handed", 32), ("broken", 32), ("silent", 32)])
def test_a_users_tier_goes_on_where_the_host_tier_ends(start, reference, monkeypatch, mood, expected):
    monkeypatch.setattr(Attic, "mood", mood)
    server = start(kv_offload_gb=2 * 8192 / 2**30, connector=f"{__name__}:Attic")
    if mood == "silent":  # for recalls alone, so that a slow step is no stall
        server.model.engine.connections.tiers._timeout_s = 1
    prompt = random_tokens(100)
    tokens(server, ask(prompt))
    server.post("/reset_prefix_cache")
    growth = Growth(server)
    assert tokens(server, ask(prompt)) == reference.greedy(prompt, 6)
    assert (growth["kv_offload_recalled_blocks_total"], growth.fetched) == (2, expected)
    wait_until_quiet(server)


class CannotStart(Connector):
    def running(self):
        raise ConnectionError("no store")


class FailsOnSeven(Connector):
    @contextmanager
    def attend(self, exchange, prompts):
        async def answer(outputs):
            exchange.reply["share"] = 1 / (prompts[0].request.prompt[0] - 7)

        exchange.before_reply.append(answer)
        yield


def test_an_llm_with_a_connector_that_fails(tiny, caplog):
    with pytest.raises(StartupError, match=r"CannotStart could not start.*no store"):
        LLM(tiny, device="cpu", connector=f"{__name__}:CannotStart")
    with LLM(tiny, device="cpu", connector=f"{__name__}:FailsOnSeven") as llm:
        failed, other = llm.generate([[7], [9]])
    assert failed.outputs[0].finish_reason == "error" and "ZeroDivisionError" in caplog.text
    assert other.kv_transfer_params == {"share": 0.5}


class HasNoRoomForSeven(Connector):
    def attach(self, engine):
        self.engine = engine

    @contextmanager
    def attend(self, exchange, prompts):
        def receive(pages):
            self.engine.release(pages)
            if prompts[0].request.prompt[0] == 7:
                prompts[0].fail(OSError("the store is full"))

        prompts[0].keep(receive)
        yield


def test_a_connector_fails_one_request_as_it_receives_its_pages(tiny, caplog):
    with LLM(tiny, device="cpu", connector=f"{__name__}:HasNoRoomForSeven") as llm:
        failed, other = llm.generate([[7], [9]], SamplingParams(ignore_eos=True))
    assert failed.outputs[0].finish_reason == "error" and "the store is full" in caplog.text
    assert other.outputs[0].finish_reason == "length"
