"""Prefill and decode servers whose ranks divide the model differently, over real NIXL."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from monoserve.connectors.nixl.routes import NO_PAGE, Routes, count_pages
from monoserve.core.capacity import Capacity
from monoserve.models.registry import read_config
from monoserve.runner.cache_layout import lay_out_pool, map_pages
from tests.checkpoints import make_checkpoint, random_tokens
from tests.lora.adapters import assert_greedy
from tests.operate.traffic import in_background
from tests.pair.router import PATH, Growth, ask, send_prefill_request, tokens, wait_for_metric, wait_until_quiet
from tests.ranks.sizes import on_cpu, on_gpu, rank_processes, sizes
from tests.ranks.test_shares import shares_of
from tests.servers import command_server, thread_server

SMALL = {"max_num_batched_tokens": 48, "max_num_seqs": 4}


@pytest.mark.parametrize(  # the last has mark.gpu
    ("kind", "prefill", "decode", "device"),
    [
        on_cpu("dense", "tp2 dcp2", "pp2"),
        on_cpu("4-bit", "", "tp4 dcp2"),
        on_cpu("recurrent", "pp2", "tp2 dcp2"),
        on_cpu("Gemma3Text", "tp2 pp2", ""),
        on_gpu("dense", "pp2", "tp2 dcp2"),
    ],
)
def test_sides_of_different_sizes(models, stack, kind, prefill, decode, device):
    folder, reference = models(kind, 2 if kind in ("4-bit", "Gemma3Text") else 1)
    blocks = {"block_size": 32} if kind == "recurrent" else {}  # its snapshots must lie where the other side's do
    flags = SMALL | {"device": device, "dtype": "float32", "block_size": 16, "num_gpu_blocks_override": 128}
    flags |= sizes(prefill) | blocks | {"kv_role": "producer", "served_model_name": "m"}
    if device == "cuda":  # a process cannot map its own pool
        producer = stack.enter_context(command_server(folder, *(f"--{name}={value}" for name, value in flags.items())))
    else:
        producer = stack.enter_context(thread_server(folder, **flags))
    settings = {"prefill_peer": producer.url, "remote_prefill_min_tokens": 0, "kv_load_failure_policy": "fail"}
    consumer = stack.enter_context(thread_server(folder, device=device, **SMALL, **settings, **sizes(decode)))
    growth, shared = Growth(consumer), random_tokens(100)
    prompts = [random_tokens(n, n) for n in (49, 64, 97, 150)] + [shared]

    def check(prompt, is_routed=False):
        body = send_prefill_request(producer, ask(prompt)) if is_routed else ask(prompt)
        assert_greedy(reference, prompt, tokens(consumer, body))

    with ThreadPoolExecutor() as threads:
        list(threads.map(check, prompts))
    assert growth.fetched >= sum(map(len, prompts)) - (50 * len(prompts) if kind == "recurrent" else 0)
    for server in (producer, consumer):
        server.post("/sleep?level=1")
        server.post("/wake_up")
    for prompt in (shared, shared + random_tokens(70, 1)):  # the second has some of its pages already
        fetched = growth.fetched
        check(prompt, is_routed=True)
        assert growth.fetched > fetched
    wait_until_quiet(producer, consumer)
    assert not growth.failed


def test_a_read_is_finished_only_when_every_rank_says_so(models, stack):
    folder, reference = models("dense")
    producer = stack.enter_context(thread_server(folder, kv_role="producer"))
    consumer = stack.enter_context(thread_server(folder, kv_role="consumer", kv_peer_timeout=60, **sizes("pp2")))
    body, [rank] = send_prefill_request(producer, ask(prompt := random_tokens(64), 1)), rank_processes(os.getpid())[1]
    os.kill(rank, signal.SIGSTOP)
    reply = in_background(consumer.post, PATH, body)
    wait_for_metric(consumer, "kv_cache_usage_perc", 4 / 512)
    with pytest.raises(TimeoutError):
        reply.result(0.5)
    assert producer.metrics()["nixl_leased_blocks"] == 4
    os.kill(rank, signal.SIGCONT)
    assert_greedy(reference, prompt, reply.result()["choices"][0]["token_ids"])
    wait_until_quiet(producer, consumer)


class Side:
    """The pools of a server's ranks, in which each row of KV and each cell of a state holds a number that names it."""

    def __init__(self, folder, divided, block_size, length, rng):
        config, self.maps, self.pools = read_config(folder, {}), [], []
        for share in shares_of(folder, divided):
            delta = share.narrow(config).delta_net
            layout = lay_out_pool(config, (), block_size, torch.float32, delta and delta.shape(torch.float32), share)
            capacity = Capacity(1024, 1, block_size * share.dcp, 1, 1, 0, groups=layout.groups)
            self.maps.append(map_pages(layout, config, share, capacity, True))
            counts = count_pages(self.maps[0], length, length)
            self.pools.append(np.zeros((sum(counts), layout.page_size), np.int32))
        pages = iter(rng.sample(range(sum(counts)), sum(counts)))
        self.tables, self.length = [[next(pages) for _ in range(count)] for count in counts], length

    def places(self):
        for layout, pool in zip(self.maps, self.pools, strict=True):
            end = -(-self.length // layout.page_tokens)
            for kv in layout.layers:
                for block, page in enumerate(self.tables[kv.table], end - len(self.tables[kv.table])):
                    first = block * layout.page_tokens + layout.turn[1] * layout.block_size
                    count = max(min(self.length - first, layout.block_size), 0)
                    for head in range(*kv.heads):
                        rows = pool[page, (kv.offset + (head - kv.heads[0]) * kv.head_stride) // 4 :]
                        rows = rows[: 2 * layout.block_size * kv.token_bytes // 4].reshape(2, layout.block_size, -1)
                        names = ((kv.layer * 9 + head) * 2 + np.arange(2))[:, None] * 1024 + first + np.arange(count)
                        yield rows[:, :count], 1 + names[..., None]
            if states := layout.states:
                for index, cell in enumerate(np.ndindex(np.diff(states.layers)[0], np.diff(states.heads)[0])):
                    page = self.tables[len(layout.lookbacks) + index // states.cells][0]
                    cells = pool[page, : states.cells * states.cell_bytes // 4].reshape(states.cells, -1)
                    yield cells[index % states.cells], -1 - (states.layers[0] + cell[0]) * 9 - states.heads[0] - cell[1]


@pytest.mark.parametrize("architecture", ["Llama", "Gemma3Text", "Qwen3_5Text"])
def test_every_byte_takes_the_right_route(tmp_path, architecture):
    options = {
        "num_attention_heads": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 8,
        "intermediate_size": 128,
    }
    folder = make_checkpoint(tmp_path, architecture, **options, num_hidden_layers=3)
    rng, kinds = random.Random(0), ["", "tp2", "pp3", "tp4", "tp4 dcp2", "tp8 pp2 dcp2", "tp8 dcp4"]
    for _ in range(25):
        length, sides = rng.randrange(70, 300), []
        for divided in rng.choices(kinds, k=2):
            dcp = sizes(divided).get("decode_context_parallel_size", 1)
            sides.append(Side(folder, divided, 16 if architecture == "Llama" else 64 // dcp, length, rng))
        theirs, ours = sides
        for place, name in theirs.places():
            place[:] = name
        for rank, (layout, pool) in enumerate(zip(ours.maps, ours.pools, strict=True)):
            routes, strides = Routes(layout, theirs.maps, rank), [each.strides[0] for each in theirs.pools]
            assert not routes.runs([[NO_PAGE] * len(each) for each in ours.tables], theirs.tables, 1, strides)
            for source, runs in routes.runs(ours.tables, theirs.tables, pool.strides[0], strides).items():
                for at, to, size in runs // 4:
                    pool.reshape(-1)[to : to + size] = theirs.pools[source].reshape(-1)[at : at + size]
        assert all((place == name).all() for place, name in ours.places())


def test_equal_layouts_are_read_in_one_run(tiny):
    side = Side(tiny, "tp2", 16, 100, random.Random(0))
    pages, stride = [list(range(7))], side.pools[0].strides[0]
    runs = Routes(side.maps[1], side.maps, 1).runs(pages, pages, stride, [stride] * 2)
    assert {rank: each.tolist() for rank, each in runs.items()} == {1: [[0, 0, 7 * stride]]}
