"""The requests that the benchmarks' workloads send."""

import json
import random
import re
from itertools import pairwise

import pytest
import tokenizers

from bench.__main__ import main
from bench.checkpoint import write_checkpoint, write_tokenizer
from bench.harness.calls import read_metric
from bench.harness.client import Target
from bench.harness.load import deal, measure
from bench.harness.script import Prompts
from bench.shapes import SHAPES
from bench.workloads import WORKLOADS, ChatAgents, sized
from tests.scheduler.test_sharing import share_everything
from tests.servers import command_server

VOCAB = 20000  # enough for words of four letters
BLOCK = 16


def script_of(name, seed, stretch=0.25):
    return sized(name, stretch).script(Prompts(VOCAB, random.Random(seed)))


def bodies_of(script):
    return [body for lane in script.lanes for body in lane.bodies]


@pytest.mark.parametrize("name", WORKLOADS)
def test_another_seed_gives_the_same_load_and_no_common_prefix(name):
    def prompt(body):
        return body.get("prompt") or body["messages"][0]["content"].split()

    def outline(script):
        sizes = [(len(prompt(body)), body["max_tokens"]) for body in bodies_of(script)]
        return sizes, [(lane.streams, lane.start_s, len(lane.bodies)) for lane in script.lanes]

    def first_blocks(script):
        return {tuple(prompt(body)[:BLOCK]) for body in bodies_of(script) if len(prompt(body)) >= BLOCK}

    one, other = script_of(name, 1), script_of(name, 2)
    assert one == script_of(name, 1) and outline(one) == outline(other)
    assert first_blocks(one) and first_blocks(one).isdisjoint(first_blocks(other))


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_clients_get_every_request_and_stream_once(name):
    script = script_of(name, 0, 0.02)
    queues = [queue for share in deal(Target("", "m", VOCAB), script.lanes) for queue in share]
    assert sum(queue.streams for queue in queues) == sum(lane.streams for lane in script.lanes)
    dealt = [body for queue in queues for body in (*(json.loads(r.data) for r in queue.requests), *queue.turns)]
    prompts = [sorted(str(b.get("prompt") or b["messages"]) for b in bodies) for bodies in (dealt, bodies_of(script))]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize(("name", "first_turns"), [("agents", {12400}), ("agents-long", {14400, 36400})])
def test_agents_share_only_the_primer_and_add_to_their_contexts(name, first_turns):
    script = script_of(name, 0, 1)
    system, firsts = script.primer["prompt"], [lane.bodies[0]["prompt"] for lane in script.lanes]
    assert {min(map(len, firsts)), max(map(len, firsts))} == first_turns
    assert all(first[: len(system)] == system for first in firsts)
    assert len({tuple(first[len(system) :][:BLOCK]) for first in firsts}) == len(firsts)
    assert all(b["prompt"][:-400] == a["prompt"] for lane in script.lanes for a, b in pairwise(lane.bodies))


@pytest.mark.parametrize("rate", [2, 14, 60])
def test_the_warm_up_of_arrivals_passes_through_the_batch_sizes_that_vllm_compiles_for(rate):
    warm_up = sized("arrivals", 1, rate).script(Prompts(VOCAB, random.Random(0))).shortened()
    lengths = [body["max_tokens"] for body in bodies_of(warm_up)]
    assert not any(lane.start_s for lane in warm_up.lanes)
    assert {sum(length > step for length in lengths) for step in range(max(lengths))} >= {1, 15, 16}


def test_a_stretch_keeps_single_tokens_and_fits_the_stated_context():
    assert {body["max_tokens"] for name in ("prefill", "scoring") for body in bodies_of(script_of(name, 0, 2))} == {1}
    assert [len(body["prompt"]) for body in bodies_of(script_of("follow_up", 0, 2))] == [75904, *[75952] * 5]


def test_a_text_has_the_tokens_asked_for_and_a_reply_encodes_as_itself(tmp_path):
    write_tokenizer(tmp_path, VOCAB, merges=True)
    tokenizer, prompts = (
        tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")),
        Prompts(VOCAB, random.Random(0)),
    )
    assert len(tokenizer.encode(" " + prompts.text(5000))) == 5000
    reply = list(range(256, VOCAB - 1))
    assert tokenizer.encode(tokenizer.decode(reply)).ids == reply


def test_a_chat_holds_the_earlier_replies(tmp_path):
    sizes = {"vocab_size": VOCAB, "eos_token_id": VOCAB - 1, "num_hidden_layers": 1, "hidden_size": 32}
    write_checkpoint(tmp_path, SHAPES["qwen3-8b"] | sizes | {"intermediate_size": 32}, merges=True)
    with command_server(tmp_path, "--device", "cpu", "--num-gpu-blocks-override", 64, "--served-model-name", "m") as up:
        measure(Target(f"{up.url}/v1", "m", VOCAB), ChatAgents(2, 100, 2, 10, 40), seed="0")
        sent = read_metric(int(up.url.rpartition(":")[2]), "prompt_tokens_total")
    # A message adds the bytes of its role, a colon and an end. The template ends with "assistant:".
    primer = 8 + 100 + 10
    first = primer + 6 + 10
    second = first + 11 + 40 + 6 + 10
    assert sent == pytest.approx(primer + 2 * (first + second), abs=10)  # a model also writes a stray byte or two


@pytest.mark.parametrize(("kv_cache_dtype", "status"), [("auto", 0), ("fp8", 1)])
def test_accuracy_fails_beyond_its_bound(tiny, monkeypatch, capsys, kv_cache_dtype, status):
    """Rounding the KV to 8 bits costs far more than float16 does."""
    share_everything(monkeypatch)
    settings = {"device": "cpu", "block_size": 16, "num_gpu_blocks_override": 200, "kv_cache_dtype": kv_cache_dtype}
    sizes = ["--system", "40", "--task", "30", "--reply", "8", "--dtype", "float16"]
    assert main(["accuracy", str(tiny), __file__, *sizes, "--settings", json.dumps(settings)]) == status
    assert re.search(r"steps, [1-9]\d* with shared runs", capsys.readouterr().out)
