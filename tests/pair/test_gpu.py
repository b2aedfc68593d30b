"""A prefill and a decode server on one card. Memory is as the driver counts it for the whole card."""

from contextlib import ExitStack

import pytest
import torch

from bench.checkpoint import write_checkpoint
from bench.harness.servers import free_ports
from bench.shapes import SHAPES
from monoserve.device.exportable import _Allocation
from tests.checkpoints import random_tokens
from tests.operate.traffic import in_background
from tests.pair.router import Growth, ask, port_of, send_prefill_request, tokens, wait_until_quiet
from tests.servers import wait_until

pytestmark = pytest.mark.gpu

GIB = 2**30
SMALL = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 64}
TINY_BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4


def free():
    return torch.cuda.mem_get_info()[0]


def spawn_together(spawn, settings, *consumers):
    """Starts a producer and its consumers side by side, since nothing else runs beside a `whole_card` test."""
    [port] = free_ports(1)
    roles = [{"kv_role": "producer", "port": port}]
    roles += [{"prefill_peer": f"http://127.0.0.1:{port}"} | each for each in consumers]
    starts = [in_background(spawn, **settings | role) for role in roles]
    return [start.result() for start in starts]


def check_crowd(consumer, reference, seed, make_body=ask, computed_each=0):
    prompts, growth = [random_tokens(17 + 23 * n, seed + n) for n in range(12)], Growth(consumer)
    replies = [in_background(tokens, consumer, make_body(prompt)) for prompt in prompts]
    assert [reply.result() for reply in replies] == [reference.greedy(prompt, 6) for prompt in prompts]
    assert growth.fetched == sum(len(prompt) - computed_each for prompt in prompts)


@pytest.mark.whole_card
def test_tokens_are_right_and_a_producers_memory_comes_back(spawn, reference):
    pool = {"num_gpu_blocks_override": 4 * GIB // TINY_BLOCK_BYTES}
    producer, consumer = spawn_together(spawn, pool | SMALL, {"remote_prefill_min_tokens": 0})
    check_crowd(consumer, reference, 0)
    check_crowd(consumer, reference, 20, lambda prompt: send_prefill_request(producer, ask(prompt)))
    check_crowd(consumer, reference, 40, lambda prompt: ask(prompt, logprobs=0), computed_each=1)
    seeded = ask(random_tokens(64, 60), temperature=1, seed=7, frequency_penalty=1)
    assert tokens(consumer, seeded) == tokens(producer, seeded)
    for turn, (server, level) in enumerate([(producer, 1), (consumer, 1), (producer, 2), (consumer, 2)]):
        awake = free()
        server.post(f"/sleep?level={level}")
        assert free() - awake > 3.9 * GIB
        server.post("/wake_up")
        check_crowd(consumer, reference, 100 * (turn + 1))
    alive = free()
    producer.process.kill()
    wait_until(lambda: free() - alive > 4 * GIB)
    producer = spawn(kv_role="producer", port=port_of(producer), **SMALL)
    check_crowd(consumer, reference, 900)
    wait_until_quiet(producer, consumer)


def test_a_pool_that_wakes_at_another_address_has_its_graphs_captured_again(start, spawn, reference):
    producer = start(kv_role="producer", num_gpu_blocks_override=GIB // TINY_BLOCK_BYTES, **SMALL)
    consumer, pool = (
        spawn(prefill_peer=producer.url, remote_prefill_min_tokens=0, **SMALL),
        producer.model.engine.executor._worker.model.context.kv.pool,
    )
    check_crowd(consumer, reference, 0)
    address = pool.data_ptr()
    producer.post("/sleep")
    squatter = _Allocation(GIB)
    producer.post("/wake_up?tags=kv_cache")
    producer.post("/wake_up?tags=weights")
    assert pool.data_ptr() != address
    check_crowd(consumer, reference, 20)
    assert tokens(producer, ask([5, 6])) == reference.greedy([5, 6], 6)
    squatter.free()


@pytest.mark.whole_card
def test_gpu_memory_over_tcp_is_right_and_is_warned_of(spawn, tmp_path):
    write_checkpoint(tmp_path, SHAPES["qwen3-0.6b"] | {"num_hidden_layers": 4})
    settings = {"folder": tmp_path, "num_gpu_blocks_override": 1024, **SMALL}
    body, logs = ask(random_tokens(4000)), {each: tmp_path / f"{each}.log" for each in (None, "tcp,cuda_copy")}
    with ExitStack() as files:
        own = [{"transport": each, "stderr": files.enter_context(log.open("w"))} for each, log in logs.items()]
        producer, *consumers = spawn_together(spawn, settings, *own)
    for (transport, log), consumer in zip(logs.items(), consumers, strict=True):
        assert tokens(consumer, body) == tokens(producer, body)
        assert consumer.metrics()["external_prefix_cache_hits_total"] == 4000
        assert ("probably goes over TCP" in log.read_text()) == bool(transport)


def test_servers_with_both_roles_read_from_each_other_and_from_themselves(spawn, reference):
    one, other = (spawn(kv_role="both", enable_prefix_caching=False, **SMALL) for _ in range(2))
    for seed, (first, second) in enumerate([(one, other), (other, one), (one, one)] * 2):
        check_crowd(second, reference, 20 * seed, lambda prompt, first=first: send_prefill_request(first, ask(prompt)))
        if seed == 2:
            one.post("/sleep")
            one.post("/wake_up")
    wait_until_quiet(one, other)
