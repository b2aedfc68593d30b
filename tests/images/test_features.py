"""Images with the host tier, KV events, a pair, adapters, drafts, sleep and several ranks."""

from contextlib import ExitStack, closing

import peft
import pytest
import torch

from monoserve.runner.parallel.build import SHARED_GPU
from tests.connectors.subscriber import EVENTS, Subscriber
from tests.engines import load, run
from tests.images.checkpoints import user
from tests.images.jobs import OTHER, SMALL, TALL, WIDE, chat, check, crowd_with_hits, job
from tests.images.reference import ImageReference
from tests.lora.adapters import serving
from tests.operate.traffic import in_background
from tests.pair.router import Growth, prefill_body, wait_until_quiet
from tests.ranks.sizes import on_cpu, on_gpu, sizes
from tests.servers import thread_server
from tests.speculation.drafts import make_head

CHAT = "/v1/chat/completions"
FEW = {"max_num_batched_tokens": 48, "max_num_seqs": 4}


def ask(messages, **fields):
    return {"messages": messages, "max_tokens": 5, "temperature": 0, "return_token_ids": True} | fields


def assert_serves(server, reference, body):
    reply = server.post(CHAT, body)
    assert reply["prompt_token_ids"] == reference.prompt(body["messages"])
    tokens = reply["choices"][0]["token_ids"]
    assert len(tokens) == 5 and tokens == reference.logprobs(body["messages"], tokens)[-6:-1].argmax(-1).tolist()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_host_tier_events_and_sleep(seeing, image_reference):
    reference, first, second = image_reference("qwen3_vl"), ask(chat(WIDE)), ask(chat(OTHER))
    settings = {"num_gpu_blocks_override": 10, "kv_offload_gb": 0.01, "kv_events_config": EVENTS}
    with thread_server(seeing("qwen3_vl"), **settings) as server, ExitStack() as stack:
        growth, subscriber = Growth(server), Subscriber(server, stack)
        hits = [assert_serves(server, reference, body) for body in (first, second, ask(chat(TALL, before="?")), first)]
        [(_, [run])] = job(server.model, reference, first["messages"])["images"]
        assert hits[1] <= run.start and hits[3] >= run.stop
        assert growth["encoded_images_total"] == 3 and growth.fetched

        subscriber.catch_up()
        keys = [
            keys for event in subscriber.events if event.get("medium") == "GPU" for keys in event.get("extra_keys", ())
        ]
        assert len({digest for each in keys for digest, _ in each or ()}) == 3
        block = run.start // 16
        assert keys[:block] == [None] * block and keys[block + 1] == [[keys[block][0][0], run.start % 16 - 16]]

        for level in (1, 2):
            server.post(f"/sleep?level={level}")
            waiting = in_background(assert_serves, server, reference, ask(chat(WIDE, SMALL, before=str(level))))
            server.post("/wake_up")
            waiting.result()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_pair(seeing, image_reference, family):
    reference, after = image_reference(family), "Tell me all that there is to tell of these two, please."
    with ExitStack() as stack:
        producer = stack.enter_context(thread_server(seeing(family), kv_role="producer", **FEW))
        settings = {"prefill_peer": producer.url, "remote_prefill_min_tokens": 0, "kv_load_failure_policy": "fail"}
        consumer = stack.enter_context(thread_server(seeing(family), **settings, **FEW))
        growth, routed, other = Growth(consumer), *(ask(chat(each, SMALL, after=after)) for each in (WIDE, OTHER))
        assert_serves(consumer, reference, ask(chat(TALL, SMALL, after=after)))
        handover = [producer.post(CHAT, prefill_body(routed))["kv_transfer_params"] for _ in range(2)]
        status, message = consumer.refusal(CHAT, other | {"kv_transfer_params": handover[0]})[:2]
        assert status >= 500 and "another prompt" in message  # the tokens are the same, and the pictures are not
        assert_serves(consumer, reference, routed | {"kv_transfer_params": handover[1]})
        assert growth.fetched and not growth["encoded_images_total"]
        wait_until_quiet(producer, consumer)


def test_adapters(seeing, image_reference, tmp_path):
    references = {}
    for name, modules in (("text", r".*language_model.*_proj"), ("tower", r".*(q_proj|attn\.qkv)")):
        references[name] = reference = ImageReference(seeing("qwen3_vl"))
        config = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
        torch.manual_seed(0)
        peft.get_peft_model(reference.model, config).save_pretrained(tmp_path / name)
    with thread_server(seeing("qwen3_vl"), **serving({name: tmp_path / name for name in references})) as server:
        assert_serves(server, image_reference("qwen3_vl"), ask(chat(WIDE)))
        assert not assert_serves(server, references["text"], ask(chat(WIDE), model="text"))
        assert server.metrics()["encoded_images_total"] == 1
        assert_serves(server, references["tower"], ask([user("Hello")], model="tower"))
        assert "weights for the image tower" in server.refusal(CHAT, ask(chat(WIDE), model="tower"))[1]


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3"])
def test_drafts(seeing, image_reference, tmp_path, method, device):
    folder, reference = seeing("qwen3_vl"), image_reference("qwen3_vl")
    drafter = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    if method != "ngram":
        drafter["model"] = str(folder if method == "draft_model" else make_head(folder, tmp_path))
    with closing(load(folder, device=device, speculative_config=drafter, **FEW)) as served:
        chats = [chat(WIDE, SMALL), chat(TALL, before="")]
        [outputs] = run(served.engine, [job(served, reference, each, 20) for each in chats])
        assert sum(served.engine.scheduler.speculation.tally.drafted)
    for messages, output in zip(chats, outputs, strict=True):
        check(reference, messages, output)


@pytest.mark.parametrize(  # the last has mark.gpu
    ("family", "divided", "device"),
    [on_cpu("qwen3_vl", "tp2 pp2"), on_gpu("qwen3_vl", "tp2 pp2")],
)
def test_several_ranks(seeing, image_reference, monkeypatch, family, divided, device):
    monkeypatch.setenv(SHARED_GPU, "1")
    monkeypatch.setenv("NCCL_RAS_ENABLE", "0")
    monkeypatch.setattr("monoserve.runner.tower._SPEED", 1e-9)  # so that some steps have no members
    settings = sizes(divided) | {"pipeline_layer_partition": "4,2"}
    with closing(load(seeing(family), device=device, max_num_batched_tokens=96, max_num_seqs=4, **settings)) as served:
        crowd_with_hits(served, image_reference(family))
